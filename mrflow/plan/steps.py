"""Steps. Each is one Luigi task, with the operations that its partitions run."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.fingerprint.static_references import StaticReferences
from mrflow.plan.graph import topological_sort
from mrflow.plan.physical import Leaf, MapConcurrent, Operation, ReadFiles
from mrflow.plan.sources import FileSource, ItemSource, Source
from mrflow.storage.metadata_files import compute_digest

StepType = Literal["Map", "SpillMerge", "Shuffle", "Reduce", "Cogroup"]
STEP_TYPE_NAMES: dict[StepType, str] = {
    "Map": "map",
    "SpillMerge": "spill-merge",
    "Shuffle": "shuffle",
    "Reduce": "reduce",
    "Cogroup": "cogroup",
}
# The digests that a step's `code_id` covers, by topic and then by name. A later run uses them to report what changed.
CauseDigests = dict[str, dict[str, str]]
# The fixed topics. Each operation with user code adds another.
SETTINGS, LIBRARY_SETUP, UPSTREAM_JOBS, INPUT_FILES = "settings", "library setup", "upstream job", "input files"


@dataclass(eq=False, repr=False)
class Step:
    step_type: StepType
    name: str  # Such as "map-1". It is stable across runs while the structure of the flow is unchanged.
    root: Operation  # The last operation of the stage. For SpillMerge and Shuffle, the shuffle without its inputs.
    inputs: list[Source | Step]  # Indexed by the `input_index` of the stage's leaves.
    code_id: str  # The digest of the code, the settings and the upstream `code_id`s, but not of the input data.
    fingerprint: str  # The digest of `code_id` and the input data.
    causes: CauseDigests
    classes: dict[str, type] = field(default_factory=dict)  # The classes that a worker cannot import, by token.
    preceding_step_names: list[str] = field(
        default_factory=list
    )  # The step name of the preceding action in the flow, if any.
    packs_files: bool = True  # Whether small input files share a partition.

    @property
    def upstream(self) -> list[Step]:
        return [step for step in self.inputs if isinstance(step, Step)]

    @property
    def file_sources(self) -> list[FileSource]:
        return [source for source in self.inputs if isinstance(source, FileSource)]

    @property
    def is_stage(self) -> bool:
        return self.step_type not in ("SpillMerge", "Shuffle")

    @property
    def directory(self) -> str:
        return f"steps/{self.step_type.lower()}-{self.code_id}"

    @property
    def serialized_functions(self) -> list[SerializedFunction]:
        return [function for operation in self.root.list_operations() for function in operation.serialized_functions]

    @property
    def has_user_code(self) -> bool:
        return any(
            operation.serialized_functions
            for operation in self.root.list_operations()
            if not isinstance(operation, ReadFiles)
        )

    @property
    def has_side_effects(self) -> bool:
        return any(operation.has_side_effects for operation in self.root.list_operations())

    @property
    def call_directories(self) -> dict[str, str]:
        """The directory of the stored results of each `map_concurrent` function, by the digest of that function."""
        operations = [operation for operation in self.root.list_operations() if isinstance(operation, MapConcurrent)]
        setup_digests = list(self.causes.get(LIBRARY_SETUP, {}).values())
        lambda_digests = {
            operation.function.digest: operation.function.driver_metadata.lambda_digests for operation in operations
        }
        return {
            digest: f"calls/{compute_digest(digest, lambdas, setup_digests)}"
            for digest, lambdas in lambda_digests.items()
        }

    @property
    def static_references(self) -> StaticReferences:
        """The static references of the step's functions and in-memory items, excluding strings in the items."""
        chunks = [chunk for source in self.inputs if isinstance(source, ItemSource) for chunk in source.slices]
        item_references = [replace(chunk.driver_metadata.static_references, strings=set()) for chunk in chunks]
        return StaticReferences.union(
            [*(function.driver_metadata.static_references for function in self.serialized_functions), *item_references]
        )

    @property
    def details(self) -> list[str]:
        """The `explain` lines of the step's optimized table methods."""
        return [line for operation in self.root.list_operations() for line in operation.details]

    def hash_structure(self) -> str:
        """Return a digest of everything that determines a partition's result, except its input and user functions."""
        signatures = []
        for operation in self.root.list_operations():
            partitioner = operation.partitioner
            buckets = partitioner and [partitioner.scheme, partitioner.bucket_count, partitioner.partition_count]
            options = operation.options.digest if isinstance(operation, ReadFiles) else None
            signatures.append([operation.fingerprint_token, operation.get_fingerprint_arguments(), buckets, options])
        return compute_digest(signatures, self.causes[SETTINGS])

    def format_description(self) -> str:
        """Return a summary of the step's operations, such as "read_text > flat_map > reduce_by_key"."""
        return " > ".join(self._collect_labels(self.root)) if self.is_stage else self.upstream[0].name

    def _collect_labels(self, operation: Operation) -> list[str]:
        if isinstance(operation, Leaf):
            step_input = self.inputs[operation.input_index]
            return [step_input.name if isinstance(step_input, Step) else operation.label]
        branches = [self._collect_labels(input_operation) for input_operation in operation.inputs]
        if len(branches) > 1:
            return [f"({', '.join(' > '.join(branch) for branch in branches)})", operation.label]
        (labels,) = branches
        # One API call can create several consecutive operations.
        return labels if len(labels) > 1 and labels[-1] == operation.label else [*labels, operation.label]


def list_with_upstream(steps: Iterable[Step]) -> list[Step]:
    """Return `steps` and their transitive upstream steps in topological order."""
    return list(topological_sort(steps, lambda step: step.upstream))


def format_plan(steps: Iterable[Step]) -> str:
    lines, stage_count = [], 0
    for step in list_with_upstream(steps):
        if step.is_stage:
            stage_count += 1
            lines.append(f"stage {stage_count}: {step.format_description()}")
            lines += [f"  | {line}" for line in step.details]
        lines.append(f"  {step.name} (mrflow.{step.step_type})")
    return "\n".join(lines)
