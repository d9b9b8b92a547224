"""A job's `flow()` as a coroutine that suspends at each action whose steps have not run yet."""

from __future__ import annotations

import decimal
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, TypeVar

from greenlet import getcurrent, greenlet

from mrflow.batch.base import Batch
from mrflow.commit.step_metadata import StepSummary
from mrflow.dependencies import cache_tracking
from mrflow.dependencies.cache_detection import find_unhashed_cache_clearer
from mrflow.dependencies.collector import collect_dependencies
from mrflow.dependencies.library_setup import LibrarySetup
from mrflow.dependencies.static_dependencies import TrackingSpec
from mrflow.dependencies.tracker import DependencyTracker
from mrflow.driver.dag_scheduler import DagScheduler, StepHistoryGetter
from mrflow.driver.run_context import RunContext
from mrflow.errors import CorruptArtifactError
from mrflow.fingerprint.code_version import code_version_digest, hash_code_version, hash_pinned_symbols
from mrflow.fingerprint.hasher import FingerprintHasher, HashMode
from mrflow.fingerprint.serialized_function import is_building_flow
from mrflow.formats.file_listing import format_location
from mrflow.formats.metadata_cache import MetadataCache, metadata_cache
from mrflow.plan.graph import topological_sort
from mrflow.plan.lineage import LineageHasher, LineageNode
from mrflow.plan.logical_fingerprint import Digests, LogicalFingerprint
from mrflow.plan.physical import ForeachPartition, Operation
from mrflow.plan.stage_planner import Planner
from mrflow.plan.steps import Step, list_with_upstream
from mrflow.storage.dependency_records import DependencyRecord, merge_dependencies
from mrflow.storage.manifest import Manifest, SinkRecord
from mrflow.storage.metadata_files import compute_digest
from mrflow.tasks import sessions
from mrflow.tasks.config import load_settings
from mrflow.tasks.inputs import JobInputs, SourceState
from mrflow.tasks.outputs import Output, get_job_outputs
from mrflow.tasks.ownership import format_task_name

T = TypeVar("T")


class SinkCall(NamedTuple):
    """A call of `foreach_partition` in the flow."""

    branches: list[tuple[str, str]]
    patterns_digest: str
    fingerprint: Digests
    stored_record: SinkRecord | None  # The record in the manifests, if the sink has submitted exactly this input.


class Flow:
    """One call of a job's `flow()`, suspended in a greenlet between actions.

    Luigi restarts `run()` after every yield. Calling `flow()` again each time would make a loop of n iterations cost
    O(n^2). The suspended greenlet also survives Luigi's forks.

    A `Flow` only reads results. `JobExecution` runs the steps that it waits for.
    """

    def __init__(
        self, job: Any, *, write_cache: bool = True, history: StepHistoryGetter | None = None, check_only: bool = False
    ) -> None:
        """Create the flow of `job`.

        `write_cache` allows the digests of input files to be cached in the work directory. With `check_only`, the
        write steps are not planned if logical fingerprints can be compared instead.
        """
        self.job, self.submitter, self._check_only = job, job.task_id, check_only
        self._write_cache = write_cache
        self.has_submitted = self.has_marker_outputs = False
        self.settings = load_settings(job.mrflow_settings)
        self.outputs: dict[Any, Output] = get_job_outputs(job, self.settings.work_dir)
        output_locations = [
            location for output in self.outputs.values() for location in output.list_written_locations()
        ]
        self.inputs = JobInputs(job, self.settings, output_locations, write_cache)
        self.runner = DagScheduler(self.name, self.settings, self.inputs, *filter(None, [history]))
        self.steps: dict[str, Step] = {}  # The steps planned so far, in topological order, by fingerprint.
        self.actions: list[Step] = []
        self.action_summaries: dict[Step, StepSummary] = {}  # Each action's summary at the time its result was read.
        self.write_steps: dict[Output, Step] = {}  # Populated when `flow()` returns.
        self.corruption_error: CorruptArtifactError | None = None  # Set if the last action's result is unreadable.
        self.fingerprints: dict[Output, Digests] = {}  # Logical fingerprints. Populated when `flow()` returns.
        self.checkpoints: list[str] = []
        self.sinks: dict[Step, SinkCall] = {}
        self.uses_tables = False  # Whether the outputs can depend on a table.
        self._occurrence_counts: Counter[tuple[int, str]] = Counter()
        self._library_setup = LibrarySetup(job, self._get_flow_state)
        identify_source = self.inputs.listings.resolve_source
        self._hasher = LineageHasher(self.settings, identify_source)
        self._planner = Planner(
            self.settings, identify_source, self._library_setup.hash_statements, lambda: self._has_sink
        )
        self._coroutine = greenlet(self._call_flow)
        self._coroutine.gr_context = copy_context()  # Includes the decimal context that the job's module has set.
        self._tracker: DependencyTracker | None = None
        self._seeds = count(1 << 32)
        self.error: BaseException | None = None

    @property
    def name(self) -> str:
        """The job's name in messages. It includes the parameters if the run has other jobs of the same family."""
        family = self.job.task_family
        has_siblings = any(
            job.task_family == family and job != self.job for job in RunContext.get_current().jobs.values()
        )
        return format_task_name(self.job) if has_siblings else str(family)

    def run_until_blocked(self) -> list[Step]:
        """Run `flow()` as far as stored results allow. Return the write steps, or else the action that blocks it."""
        if self.error is not None:
            raise self.error
        if not self._coroutine.dead:
            self._coroutine.parent = getcurrent()
            if self._tracker is None:
                cache_tracking.invalidate_stale_caches(self.inputs.resolver)
                self._tracker = DependencyTracker(self.inputs.resolver)
                if not self._check_only:
                    self._tracker.watch_native_opens(self._create_tracking_spec(FingerprintHasher()))
            previous_read_count = len(self._tracker.reads)
            try:
                with self._tracker.track_reads():
                    self._coroutine.switch()
            except Exception as error:
                self.error = error
                raise
            if len(self._tracker.reads) > previous_read_count:
                # A cache may now contain the data that was read, and serve it to a later call of `flow()`.
                self.get_dependencies()
        return list(self.write_steps.values()) or self.actions[-1:]

    def close(self) -> None:
        if self._tracker:
            self._tracker.close()
        if self._coroutine:
            self._coroutine.parent = getcurrent()
            self._coroutine.throw()

    def _call_flow(self) -> None:
        sessions.active_session.set(self)
        metadata_cache.set(MetadataCache(self.settings.work_dir / "inputs", self._write_cache))
        code_version_digest.set(hash_code_version(self.job))
        is_building_flow.set(True)
        decimal.setcontext(decimal.getcontext().copy())
        outputs = list(self.outputs.values())
        results = self.job._mrflow_get_results(list(self.outputs)).values()
        self.uses_tables &= not self.has_marker_outputs
        for output, result in zip(outputs, results, strict=True):
            fingerprint = self._hasher.compute_fingerprint(result._lineage)
            self.uses_tables |= fingerprint.uses_tables
            output_context = output.get_logical_options(), self._library_setup.hash_statements(fingerprint.modules)
            self.fingerprints[output] = Digests(
                *(compute_digest(result_digest, output_context) for result_digest in fingerprint.result)
            )
        has_logical_fingerprints = all(
            manifest.logical_fingerprints is not None for manifest in self.load_stored_manifests()
        )
        if self._check_only and (has_logical_fingerprints or self.uses_tables):
            return
        steps = self._plan_steps(
            [
                output.prepare_result(result, self.fingerprints[output].unordered)._build_write_operation(
                    output.build_sink
                )
                for output, result in zip(outputs, results, strict=True)
            ]
        )
        self.write_steps = dict(zip(outputs, steps, strict=True))

    def hash_job(self, mode: HashMode = HashMode.EXACT) -> tuple[FingerprintHasher, str]:
        """Hash the entire job in `mode`, and return the hasher and the digest."""
        hasher = FingerprintHasher(mode)
        job_digest = hasher.hash_reachable(self.job)
        code_version = hash_code_version(self.job)
        if code_version is None:
            return hasher, job_digest
        return hasher, compute_digest(sorted(hash_pinned_symbols(code_version, self.job, hasher).items()))

    @cached_property
    def _has_sink(self) -> bool:
        return not {"foreach", "foreach_partition"}.isdisjoint(self.hash_job()[0].static_references.names)

    def compute_code_digest(self) -> str:
        """Return the digest of the entire job and its settings, for use if `flow()` cannot run to completion."""
        hasher, job_digest = self.hash_job(HashMode.RELOCATABLE)
        settings = self.settings
        plan_settings = (
            settings.split_size,
            settings.spill_records,
            settings.merge_factor,
            settings.min_spills_for_combine,
        )
        return compute_digest(
            job_digest,
            plan_settings,
            self._library_setup.hash_statements(hasher.static_references.modules, includes_flow=False),
        )

    def has_same_code(self, manifest: Manifest) -> bool:
        """Return True if this job wrote `manifest`, and none of its code has changed since."""
        if manifest.job != self.job.task_id:
            return False
        return manifest.code_digest == (
            self.hash_job(HashMode.FORMAT_2)[1] if manifest.logical_fingerprints is None else self.compute_code_digest()
        )

    def _get_flow_state(self) -> object:
        """Return the state on which a local variable of `flow()` can depend."""
        assert self._tracker
        return self.hash_job()[1], self._tracker.get_current_states()

    def _create_tracking_spec(self, hasher: FingerprintHasher) -> TrackingSpec:
        hasher.hash_reachable(self.job)
        return TrackingSpec.from_references(
            hasher.static_references, self.inputs.resolver, is_pinned=self.job.code_version is not None
        )

    def get_dependencies(self) -> list[DependencyRecord]:
        """Return the dependencies of `flow()` itself. The fingerprints cover them while `flow()` can be rerun."""
        assert self._tracker
        hasher = FingerprintHasher()
        tracking_spec = self._create_tracking_spec(hasher)
        tracking_spec.source_patterns = [listing.pattern for listing in self.inputs.sources]
        return merge_dependencies(
            [collect_dependencies(self._tracker, tracking_spec, set(), lambda: find_unhashed_cache_clearer(hasher))]
        )

    def load_stored_manifests(self) -> list[Manifest]:
        """Return the manifest of each output, or an empty list if any output has none."""
        manifests = [output.load_stored_manifest() for output in self.outputs.values()]
        return list(filter(None, manifests)) if all(manifests) else []

    def load_stored_sinks(self) -> list[SinkRecord]:
        """Return the sink records in the manifests, excluding those whose dependencies have changed."""
        manifests = self.load_stored_manifests()
        records = manifests[0].sinks if manifests and all(manifest.sinks for manifest in manifests) else []
        return [record for record in records if not self.inputs.find_changed(record.dependencies)]

    def is_same_sink(self, sink: SinkCall, record: SinkRecord) -> bool:
        """Return True if `sink` has the code of `record`, ignoring union branches that were added or removed."""

        def is_subset_or_superset(mode: int) -> bool:
            current, stored = ({branch[mode] for branch in branches} for branches in (sink.branches, record.branches))
            return current <= stored or stored <= current

        return is_subset_or_superset(0) or (
            is_subset_or_superset(1) and any(map(self.has_same_code, self.load_stored_manifests()))
        )

    def matches_manifest_digests(self, digests: Digests, stored_digests: Sequence[str] | None) -> bool:
        """Return True if `digests` match `stored_digests`, the exact and unordered digests in a manifest."""
        if not stored_digests:
            return False
        if digests.exact == stored_digests[0]:
            return True
        return digests.unordered == stored_digests[1] and any(map(self.has_same_code, self.load_stored_manifests()))

    def get_changed_dependencies(self, step: Step) -> list[DependencyRecord]:
        """Return the changed dependencies that force `step` to rerun although its fingerprint is unchanged.

        If the step's artifacts have been deleted, check the dependencies in the manifests instead.
        """
        changed = self.runner.get_changed_dependencies(step)
        return self._dependencies_changed_since_publish if changed is None else changed

    @cached_property
    def _dependencies_changed_since_publish(self) -> list[DependencyRecord]:
        manifests = filter(None, (output.load_stored_manifest() for output in self.outputs.values()))
        return self.inputs.resolver.find_changed_records(
            record for manifest in manifests for record in manifest.dependencies
        )

    def was_published_by_this_run(self) -> bool:
        manifests = [output.load_stored_manifest() for output in self.outputs.values()]
        return all(manifest and manifest.run_id == RunContext.get_current().run_id for manifest in manifests)

    def _plan_steps(self, sinks: list[Operation]) -> list[Step]:
        steps = self._planner.plan_steps(sinks)
        new_steps = topological_sort(
            steps, lambda step: [upstream for upstream in step.upstream if upstream.fingerprint not in self.steps]
        )
        for step in list(new_steps):
            step.preceding_step_names = [action.name for action in self.actions[-1:]]
            self.steps[step.fingerprint] = step
        return steps

    def generate_seed(self) -> int:
        return next(self._seeds)

    def record_checkpoint(self, lineage: LineageNode) -> LogicalFingerprint:
        fingerprint = self._hasher.compute_fingerprint(lineage)
        self.checkpoints.append(fingerprint.result.unordered)
        self.uses_tables |= fingerprint.uses_tables
        return fingerprint

    def run_sink(self, sink: ForeachPartition) -> None:
        fingerprint = self.record_checkpoint(sink)
        branches: list[tuple[str, str]] = sorted(fingerprint.branches)
        sink_id = self._hash_with_occurrence_count(Digests.from_exact(compute_digest([exact for exact, _ in branches])))
        result = self._hash_with_occurrence_count(fingerprint.result)
        (step,) = self._plan_steps([replace(sink, sink_id=sink_id.exact)])
        sources = [source for upstream in list_with_upstream([step]) for source in upstream.file_sources]
        patterns_digest = compute_digest(
            [format_location(listing.pattern) for source in sources for listing in source.listings]
        )
        stored_records = [
            record for record in self.load_stored_sinks() if self.matches_manifest_digests(result, record.fingerprint)
        ]
        # A legacy manifest has no sink records. The keys are migrated from the journal when the sink has new input.
        stored_records += [
            SinkRecord(
                branches=branches,
                patterns_digest=patterns_digest,
                fingerprint=result,
                submitted_keys=[],
                dependencies=manifest.dependencies,
            )
            for manifest in self.load_stored_manifests()
            if self._has_legacy_submission(step, manifest)
        ]
        self.sinks[step] = SinkCall(branches, patterns_digest, result, next(iter(stored_records), None))
        self.has_submitted = True
        if not stored_records:
            self._wait_for_action(step, lambda summary: None)

    def _hash_with_occurrence_count(self, digests: Digests) -> Digests:
        """Return `digests` combined with their occurrence count, because identical calls each submit their records."""
        self._occurrence_counts.update(enumerate(digests))
        return Digests(
            *(compute_digest(text, self._occurrence_counts[mode, text]) for mode, text in enumerate(digests))
        )

    def _has_legacy_submission(self, step: Step, manifest: Manifest) -> bool:
        if (
            manifest.logical_fingerprints is not None
            or not manifest.fingerprint
            or self.inputs.find_changed(manifest.dependencies)
        ):
            return False
        return step.fingerprint in manifest.actions or self.is_unchanged_since(manifest)

    def is_unchanged_since(self, manifest: Manifest) -> bool:
        """Return True if the job's code, the dependencies of `flow()` and all remaining inputs match `manifest`."""
        if not self.has_same_code(manifest) or self.inputs.compare_sources(manifest) is SourceState.CHANGED:
            return False
        changed = self.inputs.find_changed(manifest.flow_dependencies)
        return all(self.inputs.is_deleted_source(dependency, manifest) for dependency in changed)

    def collect_batches(self, sink: Operation) -> list[Batch]:
        self.record_checkpoint(sink)
        (step,) = self._plan_steps([sink])
        return self._wait_for_action(step, self.runner.load_batches)

    def stream_batches(self, sink: Operation) -> Iterator[Batch]:
        self.record_checkpoint(sink)
        (step,) = self._plan_steps([sink])
        return self._wait_for_action(step, self.runner.iter_batches)

    def measure_size(self, operation: Operation) -> tuple[int, int]:
        (step,) = self._plan_steps([operation])
        return self._wait_for_action(step, lambda summary: (summary.size, summary.record_count))

    def _wait_for_action(self, step: Step, read_result: Callable[[StepSummary], T]) -> T:
        """Suspend the flow until the action `step` has finished, and return `read_result` of its summary."""
        self.actions.append(step)
        while True:
            try:
                self.corruption_error = None
                if summary := self.runner.get_cached_result(step):
                    self.action_summaries[step] = summary
                    return read_result(summary)
            except CorruptArtifactError as error:
                self.corruption_error = error
            self._coroutine.parent.switch()
            if self.corruption_error:
                self.runner.clear_cache()  # Another process may have recomputed the corrupt file.
