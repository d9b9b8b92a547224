"""Execution of steps in dependency order, with recomputation of lost or corrupt artifacts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet

from msgspec.structs import replace

from mrflow.batch.base import Batch
from mrflow.commit import garbage_collection
from mrflow.commit.step_metadata import StepSummary, list_commit_record_paths
from mrflow.config import Settings
from mrflow.dependencies.static_dependencies import TrackingSpecProvider
from mrflow.driver.bad_records import count_skipped_records, load_commits_with_bad_records, make_bad_record_limit_error
from mrflow.driver.progress import StepProgress
from mrflow.driver.run_context import RunContext
from mrflow.driver.step_runner import StepRunner
from mrflow.errors import CorruptArtifactError, StepError
from mrflow.log import logger
from mrflow.plan.graph import topological_sort
from mrflow.plan.steps import Step, list_with_upstream
from mrflow.storage.artifacts import Artifact, verify_artifact
from mrflow.storage.blocks import read_block
from mrflow.storage.commit_record_cache import load_commit_records
from mrflow.storage.dependency_records import DependencyRecord
from mrflow.storage.layout import get_summary_path
from mrflow.storage.metadata_files import load_document

T = TypeVar("T")
# Returns the reason why a step must run, and the step's directories under earlier code.
StepHistoryGetter = Callable[[Step], tuple[str, Sequence[str]]]
_MAX_RECOVERIES_PER_PATH = 4


class DagScheduler:
    """The scheduler of a job's steps. It caches which steps are complete, until a recovery invalidates the cache."""

    def __init__(
        self,
        job_name: str,
        settings: Settings,
        tracking_provider: TrackingSpecProvider,
        get_step_history: StepHistoryGetter = lambda step: ("requested", ()),
    ) -> None:
        self.tracking_provider = tracking_provider
        self.job_name, self._settings, self._get_step_history = job_name, settings, get_step_history
        self._work_directory = settings.work_dir
        # Weak references, so that a step's code and items are freed when a script drops its dataset.
        self._summaries: WeakKeyDictionary[Step, StepSummary] = WeakKeyDictionary()
        self._results: WeakKeyDictionary[Step, StepSummary] = WeakKeyDictionary()
        self._current_steps: WeakSet[Step] = WeakSet()
        self._dirty_steps: set[Step] = set()  # These must be rerun even though they have a summary.
        self._recovery_counts: Counter[str] = Counter()

    def clear_cache(self) -> None:
        self._summaries.clear()
        self._results.clear()
        self._current_steps.clear()

    def get_summary(self, step: Step) -> StepSummary | None:
        """Return the summary of `step`, or None if it has none or one of its recorded dependencies has changed."""
        if step not in self._summaries:
            summary = self._load_summary(step)
            if summary is None or self.tracking_provider.resolver.find_changed_records(summary.dependencies):
                return None
            self._summaries[step] = summary
        return self._summaries[step]

    def _load_summary(self, step: Step) -> StepSummary | None:
        return load_document(self._work_directory / get_summary_path(step.directory, step.fingerprint), StepSummary)

    def get_changed_dependencies(self, step: Step) -> list[DependencyRecord] | None:
        """Return the recorded dependencies of `step` that have changed, or None if it has no summary."""
        summary = self._summaries.get(step) or self._load_summary(step)
        return self.tracking_provider.resolver.find_changed_records(summary.dependencies) if summary else None

    def clear_cache_if_stale(self) -> None:
        """Clear the cache if a dependency of any cached summary has changed."""
        dependencies = {dependency for summary in self._summaries.values() for dependency in summary.dependencies}
        if self.tracking_provider.resolver.find_changed_records(dependencies):
            self.clear_cache()

    def is_current(self, step: Step) -> bool:
        """Return True if `step` is complete and no upstream step has produced a different result since."""

        def get_upstream_to_check(candidate: Step) -> list[Step]:
            return [] if candidate in self._current_steps or not self.get_summary(candidate) else candidate.upstream

        for candidate in topological_sort([step], get_upstream_to_check):
            if candidate not in self._current_steps and (summary := self.get_summary(candidate)):
                inputs = zip(candidate.upstream, summary.input_digests, strict=True)
                if all(self._is_upstream_valid(upstream, expected_digest) for upstream, expected_digest in inputs):
                    self._current_steps.add(candidate)
                else:
                    del self._summaries[candidate]  # Another process may be about to replace it.
                    return False
        return step in self._current_steps

    def _is_upstream_valid(self, step: Step, expected_digest: str) -> bool:
        """Return True if `step` has no summary (garbage-collected), or is current and matches `expected_digest`."""
        summary = self.get_summary(step)
        return summary is None or (step in self._current_steps and summary.digest == expected_digest)

    def list_pending_steps(self, steps: list[Step]) -> list[Step]:
        """Return the steps that must run to complete `steps`, in topological order."""
        required_steps = topological_sort(steps, lambda step: [] if self.get_summary(step) else step.upstream)
        return [step for step in required_steps if not self.get_summary(step)]

    def get_cached_result(self, step: Step) -> StepSummary | None:
        """Return the result of `step`, or None if the step would have to run."""
        if step not in self._results and step not in self._dirty_steps and self.is_current(step):
            summary = self._summaries[step]
            loaded_records = load_commit_records(self._work_directory, [path for path, _ in summary.outputs])
            commit_records = [record for record in loaded_records if record]
            if [(record.path, record.compute_data_digest()) for record in commit_records] == summary.outputs:
                self._results[step] = replace(summary, output_commit_records=commit_records)
        return self._results.get(step)

    def compute_result(self, step: Step) -> StepSummary:
        """Return the result of `step`, running it and its upstream steps as needed."""
        return self.call_with_recovery([step], lambda: self._run_with_upstream(step))

    def _run_with_upstream(self, target_step: Step) -> StepSummary:
        stack = [target_step]
        while stack:
            step = stack[-1]
            if self.get_cached_result(step):
                stack.pop()
            elif pending_steps := [upstream for upstream in step.upstream if not self.get_cached_result(upstream)]:
                stack.append(pending_steps[0])
            else:
                self._run_step(step)
        return self._results[target_step]

    def _run_step(self, step: Step) -> None:
        reason, previous_directories = self._get_step_history(step)
        previous_summary = self.get_summary(step)
        progress = StepProgress(
            self.job_name, step, "an artifact was missing or corrupt" if previous_summary else reason
        )
        upstream_results = {upstream: self._results[upstream] for upstream in step.upstream}
        reusable_directories = previous_directories if self._settings.keep_finished else None
        runner = StepRunner(progress, upstream_results, self._settings, reusable_directories, self.tracking_provider)
        result = runner.run_step()
        if step.has_side_effects:  # If the code is reverted, the sink must send all its input again.
            garbage_collection.clear_directories(self._work_directory, previous_directories)
        if self._recovery_counts or previous_summary:
            self.clear_cache()  # Downstream results were computed from the previous result of this step.
        self._summaries[step], self._results[step] = result, result
        self._current_steps.add(step)
        self._dirty_steps.discard(step)

    def call_with_recovery(self, steps: list[Step], function: Callable[[], T]) -> T:
        """Call `function`, and retry after recovering each corrupt artifact of `steps` or their upstream steps."""
        while True:
            try:
                return function()
            except CorruptArtifactError as error:
                self.recover_artifact(steps, error)

    def recover_artifact(self, steps: list[Step], error: CorruptArtifactError) -> None:
        """Recompute the partition that wrote `error.path`, and others whose files in that directory are lost too."""
        if not error.path.startswith("steps/"):
            raise error
        work_directory, directory = self._work_directory, error.path.rpartition("/")[0]
        file_sizes = {
            f"{directory}/{name}": info.size for name, info in (work_directory / directory).list_files().items()
        }
        self.clear_cache()
        self._count_recovery(error.path, error)
        producer_steps: dict[Step, None] = {}
        for step in list_with_upstream(steps):
            paths = list_commit_record_paths(work_directory, step.directory, step.fingerprint)
            if error.path in paths:
                producer_steps[step] = None
            for commit_record in filter(None, load_commit_records(work_directory, paths)):
                files = [file for file in commit_record.list_artifacts() if file.path.startswith(directory)]
                if any(file.path == error.path or file_sizes.get(file.path) != file.size for file in files):
                    if step not in producer_steps:
                        logger.warning(
                            "%s: an artifact of %s is missing or corrupt; recomputing it", self.job_name, step.name
                        )
                    self._count_recovery(commit_record.path, error)
                    (work_directory / commit_record.path).remove()
                    producer_steps[step] = None
        self._dirty_steps.update(producer_steps)
        for step in producer_steps:
            self.compute_result(step)

    def _count_recovery(self, path: str, error: CorruptArtifactError) -> None:
        self._recovery_counts[path] += 1
        if self._recovery_counts[path] > _MAX_RECOVERIES_PER_PATH:
            raise StepError(
                f"{self.job_name}: {error.path} is missing or corrupt after every recomputation. "
                f"Check that work_dir={self._work_directory} is on reliable storage that all workers share."
            )

    def collect_bad_record_files(self, steps: list[Step]) -> list[Artifact]:
        """Return the bad-record files of `steps`. Raise if the total record count exceeds `max_bad_records`."""
        summaries = list(filter(None, map(self.get_summary, steps)))
        commit_records = load_commits_with_bad_records(self._work_directory, summaries)
        if (skipped_count := count_skipped_records(summaries)) > self._settings.max_bad_records:
            # A record that failed in an earlier run may succeed in this one. Deleting the commit records of those runs
            # makes recovery recompute their partitions.
            if earlier_records := [
                record for record in commit_records if record.run_id != RunContext.get_current().run_id
            ]:
                for record in earlier_records:
                    (self._work_directory / record.path).remove()
                raise CorruptArtifactError(earlier_records[0].path)
            raise make_bad_record_limit_error(self.job_name, self._settings, skipped_count, commit_records[0])
        return [record.bad_records for record in commit_records if record.bad_records]

    def iter_batches(self, result: StepSummary) -> Iterator[Batch]:
        """Return a lazy form of `load_batches`. Verify all blocks first, as recovery is impossible mid-iteration."""
        for block in result.files:
            verify_artifact(self._work_directory, block)
        return (batch for block in result.files for batch in read_block(self._work_directory, block))

    def load_batches(self, result: StepSummary) -> list[Batch]:
        """Return all batches of `result`, which is the result of a step that ends in a `Store`."""
        return [batch for block in result.files for batch in read_block(self._work_directory, block, load_groups=True)]
