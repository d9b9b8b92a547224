"""Division of a physical plan into steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from mrflow.config import Settings
from mrflow.errors import CallSite
from mrflow.plan.graph import topological_sort
from mrflow.plan.lineage import TABLE_VERSION
from mrflow.plan.physical import (
    ForeachPartition,
    Leaf,
    MapConcurrent,
    MapPartitions,
    Materialize,
    Operation,
    Persist,
    ProbeKeys,
    ReadBlocks,
    Shuffle,
    Union,
    get_record_limit,
)
from mrflow.plan.sources import FileListing, FileSource, ItemSource, Source
from mrflow.plan.steps import (
    LIBRARY_SETUP,
    SETTINGS,
    STEP_TYPE_NAMES,
    UPSTREAM_JOBS,
    CauseDigests,
    Step,
    StepType,
    list_with_upstream,
)
from mrflow.storage.metadata_files import compute_digest

# A stage is evaluated recursively, and a loop that extends one stage would recompute all previous iterations.
_MAX_STAGE_DEPTH = 40

# Lists the files of a source and sets their digests.
SourceResolver = Callable[[FileSource], None]
# Returns the digests, by name, of the statements that configure the named modules.
SetupHasher = Callable[[Collection[str]], dict[str, str]]


class Planner:
    """The planner that fuses operations into stages.

    A stage ends at a shuffle, at `persist`, and at an operation with multiple consumers.
    One planner serves a whole flow, so a later action reuses the steps of an earlier one.
    """

    def __init__(
        self,
        settings: Settings,
        resolve_source: SourceResolver,
        hash_setup: SetupHasher = lambda modules: {},
        has_sink: Callable[[], bool] = lambda: False,
    ) -> None:
        self._settings, self._resolve_source = settings, resolve_source
        self._hash_setup, self._has_sink = hash_setup, has_sink
        self._planned_steps: WeakKeyDictionary[Operation, Step] = WeakKeyDictionary()
        self._classes: dict[str, type] = {}
        self._step_counts: Counter[str] = Counter()
        self._occurrence_counts: Counter[str] = Counter()

    def invalidate_listing(self, listing: FileListing) -> None:
        """Drop the steps that depend on `listing`, so that their operations are planned again."""
        affected: set[Step] = set()
        for step in list_with_upstream(self._planned_steps.values()):
            if any(listing in source.listings for source in step.file_sources) or affected.intersection(step.upstream):
                affected.add(step)
        for operation in [operation for operation, step in self._planned_steps.items() if step in affected]:
            del self._planned_steps[operation]

    def plan_steps(self, sinks: Sequence[Operation]) -> list[Step]:
        """Return a step for each of `sinks`, which are `Materialize`, `Write` or `Persist` operations."""
        operations = list(
            topological_sort(
                [sink for sink in sinks if sink not in self._planned_steps],
                lambda operation: [input for input in operation.all_inputs if input not in self._planned_steps],
            )
        )
        consumer_counts = Counter(
            input for operation in operations if not isinstance(operation, ProbeKeys) for input in operation.all_inputs
        )
        for operation in operations:
            if isinstance(operation, Leaf) and isinstance(operation.source, FileSource):
                self._resolve_source(operation.source)
        depths: dict[Operation, int] = {}
        states: dict[Operation, dict[str, str]] = {}
        for operation in operations:
            states[operation] = self._merge_shared_state(operation, states)
            depth = operation.depth + max(
                (depths.get(input_operation, 0) for input_operation in operation.inputs), default=0
            )
            is_shared = consumer_counts[operation] > 1 and not operation.is_cheap_to_reread
            # Its partitions run one at a time, so later operations get their own stage unless a limit saves calls.
            ends_stage = isinstance(operation, MapConcurrent) and not any(
                operation in sink.inputs or get_record_limit(sink) for sink in sinks
            )
            if isinstance(operation, Shuffle):
                self._planned_steps[operation] = self._plan_shuffle(operation)
            elif isinstance(operation, Persist):
                self._planned_steps[operation] = self._plan_materialization(
                    operation.inputs[0], operation.call, operation.limit
                )
            elif operation not in sinks and (depth > _MAX_STAGE_DEPTH or is_shared or ends_stage):
                self._planned_steps[operation] = self._plan_materialization(operation)
            else:
                depths[operation] = depth
        return [self._planned_steps.get(sink) or self._plan_stage(sink) for sink in sinks]

    def _merge_shared_state(self, operation: Operation, states: dict[Operation, dict[str, str]]) -> dict[str, str]:
        """Return the global variables that the stage requires up to `operation`.

        An input that requires conflicting values is materialized in a separate stage.
        """
        if isinstance(operation, Shuffle):
            functions = operation.serialized_functions
        else:
            functions = [operation.serialized_function] if operation.serialized_function and operation.inputs else []
        state = {name: value for function in functions for name, value in function.shared_state.items()}
        for input_operation in operation.inputs:
            if input_operation in self._planned_steps:
                continue
            if any(state.get(name, value) != value for name, value in states[input_operation].items()):
                self._planned_steps[input_operation] = self._plan_materialization(input_operation)
            else:
                state |= states[input_operation]
        return state

    def _plan_materialization(
        self, operation: Operation, call: CallSite | None = None, limit: int | None = None
    ) -> Step:
        if operation in self._planned_steps and self._planned_steps[operation].is_stage:
            return self._planned_steps[operation]
        return self._plan_stage(
            Materialize(
                call=call or CallSite("persist"),
                inputs=(operation,),
                partitioner=operation.key_partitioner,
                limit=limit,
            ),
            True,
        )

    def _plan_shuffle(self, shuffle: Shuffle) -> Step:
        # The map side is independent of the reducer count, so changing that count does not rerun it.
        map_step = self._plan_stage(replace(shuffle, partitioner=replace(shuffle.partitioner, partition_count=None)))
        root = replace(shuffle, inputs=(), broadcast_input=None)
        merge_setting = self._get_setting("merge_factor")
        combiner_setting = self._get_setting("min_spills_for_combine")
        merge_step = self._create_step(
            "SpillMerge", root, [map_step], None, {SETTINGS: merge_setting | combiner_setting}
        )
        partition_setting = {"partitions": str(shuffle.partitioner.partition_count)}
        return self._create_step("Shuffle", root, [merge_step], None, {SETTINGS: merge_setting | partition_setting})

    def _get_setting(self, name: str) -> dict[str, str]:
        return {name: str(getattr(self._settings, name))}

    def _plan_stage(self, sink: Operation, is_persisted: bool = False) -> Step:
        inputs: list[Source | Step] = []
        root = self._copy_stage_subgraph(sink, inputs)
        operations = root.list_operations()
        functions = [function for operation in operations for function in operation.serialized_functions]
        functions += [chunk for source in inputs if isinstance(source, ItemSource) for chunk in source.slices]
        for function in functions:
            self._classes |= function.driver_metadata.unimportable_classes
        # With per-file partitions, a downstream sink can distinguish a new file's records from those it has processed.
        is_per_file = is_persisted and _is_narrow_over_files(operations[:-1], inputs) and self._has_sink()
        identity = [_get_identity(root), is_per_file] if is_per_file else _get_identity(root)
        step = self._create_step(
            _get_stage_type(operations, inputs),
            root,
            inputs,
            identity,
            self._collect_rerun_reason_digests(root, inputs),
        )
        step.packs_files = not is_per_file
        if isinstance(sink, ForeachPartition) and sink.sink_id:
            step.code_id = sink.sink_id
        return step

    def _collect_rerun_reason_digests(self, root: Operation, inputs: list[Source | Step]) -> CauseDigests:
        causes = {SETTINGS: self._get_setting("spill_records") if isinstance(root, Shuffle) else {}}
        for operation in root.list_operations():
            for function in operation.serialized_functions:
                digests = causes.setdefault(operation.rerun_reason_label, {})
                symbols = function.driver_metadata.symbol_digests
                digests.update({name: compute_digest(digests.get(name), value) for name, value in symbols.items()})
        functions = [function for operation in root.list_operations() for function in operation.serialized_functions]
        modules = {
            name for function in functions for name in function.driver_metadata.static_references.runtime_modules
        }
        causes[LIBRARY_SETUP] = self._hash_setup(modules)
        causes[UPSTREAM_JOBS] = {
            manifest.job: manifest.lineage_digest
            for source in inputs
            if isinstance(source, FileSource)
            for manifest in source.manifests
            if manifest.format == "records"  # Its records can be objects, whose methods are that job's code.
        }
        return causes

    def _copy_stage_subgraph(self, operation: Operation, inputs: list[Source | Step]) -> Operation:
        """Return a copy of `operation` whose subgraph ends at sources and planned steps. Append those to `inputs`."""
        input_operations = tuple(
            self._copy_stage_input(input_operation, inputs) for input_operation in operation.inputs
        )
        broadcast_input = operation.broadcast_input and self._copy_stage_input(operation.broadcast_input, inputs)
        return replace(operation, inputs=input_operations, broadcast_input=broadcast_input)

    def _copy_stage_input(self, operation: Operation, inputs: list[Source | Step]) -> Operation:
        def register_input(step_input: Source | Step) -> int:
            if step_input not in inputs:
                inputs.append(step_input)
            return inputs.index(step_input)

        if step := self._planned_steps.get(operation):
            return ReadBlocks(call=operation.call, input_index=register_input(step), partitioner=operation.partitioner)
        if isinstance(operation, Leaf) and operation.source:
            return operation.bind_input(register_input(operation.source))
        return self._copy_stage_subgraph(operation, inputs)

    def _create_step(
        self, step_type: StepType, root: Operation, inputs: list[Source | Step], identity: Any, causes: CauseDigests
    ) -> Step:
        upstream_ids = [step.code_id for step in inputs if isinstance(step, Step)]
        salts: list[object] = [causes[SETTINGS], list(causes.get(LIBRARY_SETUP, {}).values())]
        if any(operation.uses_frames for operation in root.list_operations()):
            salts.append([str(TABLE_VERSION)])
        code_id = compute_digest(
            step_type, identity, upstream_ids, salts, sorted(set(causes.get(UPSTREAM_JOBS, {}).values()))
        )
        input_digests = [input.fingerprint if isinstance(input, Step) else input.compute_digest() for input in inputs]
        if any(isinstance(source, FileSource) for source in inputs):
            causes[SETTINGS] = causes[SETTINGS] | self._get_setting("split_size")
            input_digests.append(str(self._settings.split_size))
        # Identical steps get distinct IDs and are computed separately, because their functions may use random numbers.
        base_fingerprint = compute_digest(code_id, input_digests)
        self._occurrence_counts[base_fingerprint] += 1
        code_id = compute_digest(code_id, self._occurrence_counts[base_fingerprint])
        self._step_counts[step_type] += 1
        name = f"{STEP_TYPE_NAMES[step_type]}-{self._step_counts[step_type]}"
        return Step(
            step_type, name, root, inputs, code_id, compute_digest(code_id, input_digests), causes, dict(self._classes)
        )


def _is_narrow_over_files(operations: list[Operation], inputs: list[Source | Step]) -> bool:
    """Return True if each record of a stage comes from one record of an input file."""
    is_narrow = all(
        isinstance(operation, Leaf | Union)
        or operation.is_per_record
        or isinstance(operation, MapPartitions | MapConcurrent)
        for operation in operations
    )
    has_calls = any(isinstance(operation, MapConcurrent) for operation in operations)  # Its input is a separate stage.
    return is_narrow and all(
        isinstance(source, FileSource) or (has_calls and isinstance(source, Step) and not source.packs_files)
        for source in inputs
    )


def _get_stage_type(operations: list[Operation], inputs: list[Source | Step]) -> StepType:
    stage_types = {operation.stage_type for operation in operations}
    if "Cogroup" in stage_types:
        return "Cogroup"
    reads_shuffle = any(isinstance(step, Step) and step.step_type == "Shuffle" for step in inputs)
    return "Reduce" if reads_shuffle or "Reduce" in stage_types else "Map"


def _get_identity(operation: Operation) -> list[Any]:
    """Return the values that the fingerprint of `operation` and its transitive inputs covers."""
    partitioner = operation.partitioner and [operation.partitioner.layout, operation.partitioner.partition_count]
    function_digest = operation.serialized_function and operation.serialized_function.digest
    inputs = [_get_identity(input) for input in operation.all_inputs]
    return [operation.fingerprint_token, operation.get_fingerprint_arguments(), function_digest, partitioner, inputs]
