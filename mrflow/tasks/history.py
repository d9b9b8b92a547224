"""The state of a job's latest run, read from its artifacts during the run, after a crash or after completion."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from mrflow.commit.journal import Journal, JournalEntry
from mrflow.commit.step_metadata import StepSummary, list_commit_record_paths
from mrflow.counters import Counters, fill_missing_counters, sum_counters
from mrflow.filesystem.path import Location
from mrflow.storage.commit_record_cache import load_commit_records
from mrflow.storage.commit_records import CommitRecord
from mrflow.storage.layout import FAILURE_FILE_PATTERN, get_summary_path, to_commit_record_path
from mrflow.storage.metadata_files import load_document
from mrflow.tasks.flow_coroutine import Flow
from mrflow.worker.failures import AttemptFailure


@dataclass
class StepHistory:
    root: Location
    entry: JournalEntry
    is_job_done: bool

    @property
    def summary_location(self) -> Location:
        return self.root / get_summary_path(self.entry.directory, self.entry.fingerprint)

    @cached_property
    def summary(self) -> StepSummary | None:
        return load_document(self.summary_location, StepSummary)

    @cached_property
    def partitions(self) -> dict[str, CommitRecord | None]:
        """The commit record of each partition by record path, or None if the partition is not committed."""
        paths = list_commit_record_paths(self.root, self.entry.directory, self.entry.fingerprint)
        return dict(zip(paths, load_commit_records(self.root, paths), strict=True))

    @property
    def commit_records(self) -> list[CommitRecord]:
        return [record for record in self.partitions.values() if record]

    @cached_property
    def output_commit_records(self) -> list[CommitRecord]:
        """The commit records whose files are the step's result."""
        paths = [path for path, _ in self.summary.outputs] if self.summary else []
        return (
            [record for record in load_commit_records(self.root, paths) if record]
            if self.summary
            else self.commit_records
        )

    @cached_property
    def failures(self) -> dict[str, list[AttemptFailure]]:
        return {
            path: [attempt for attempt in attempts if not attempt.was_superseded]
            for path, attempts in self.unsuccessful_attempts.items()
        }

    @property
    def cpu_seconds(self) -> float:
        return sum(record.cpu_seconds for record in self.commit_records)

    @cached_property
    def unsuccessful_attempts(self) -> dict[str, list[AttemptFailure]]:
        """The failed and superseded attempts, including those of earlier code, oldest first, by commit record path."""
        attempts_by_path: dict[str, list[AttemptFailure]] = {path: [] for path in self.partitions}
        for directory in (
            self.root / path for path in [self.entry.directory, *self.entry.previous_directories] if attempts_by_path
        ):
            files = [directory / name for name in directory.list_files() if FAILURE_FILE_PATTERN.search(name)]
            for file, failure in zip(
                files, directory.parallel_map(lambda file: load_document(file, AttemptFailure), files), strict=True
            ):
                path = to_commit_record_path(f"{self.entry.directory}/{file.name}")
                if failure and path in attempts_by_path:
                    attempts_by_path[path].append(failure)
        return {
            path: sorted(attempts, key=lambda attempt: attempt.start_time)
            for path, attempts in attempts_by_path.items()
        }

    @property
    def partition_states(self) -> list[str]:
        return [
            "committed" if record else "failed" if self.failures[path] else "pending"
            for path, record in self.partitions.items()
        ]

    @property
    def state(self) -> str:
        if self.summary:
            return "done"
        if self.is_job_done:
            return "cleaned"
        return "failed" if "failed" in self.partition_states else "started" if self.partitions else "pending"

    @property
    def counters(self) -> Counters:
        if self.summary:
            return self.summary.counters
        return self.entry.counters or sum_counters(record.counters for record in self.commit_records)


class JobHistory:
    def __init__(self, flow: Flow) -> None:
        self.flow, self.root = flow, flow.settings.work_dir
        self.journal = Journal.read(self.root, flow.job.task_id)
        is_done = self.journal.state == "done"
        self.steps = [StepHistory(self.root, entry, is_done) for entry in self.journal.steps.values()]

    def list_shuffles(self) -> list[list[StepHistory]]:
        """Return the three steps of each shuffle: the stage that spills, its SpillMerge and its Shuffle."""
        steps_by_name = {step.entry.name: step for step in self.steps}
        merges = [
            (steps_by_name[step.entry.upstream[0]], step) for step in self.steps if step.entry.step_type == "Shuffle"
        ]
        return [[steps_by_name[merge.entry.upstream[0]], merge, shuffle] for merge, shuffle in merges]

    def is_from_latest_run(self, commit_record: CommitRecord) -> bool:
        """Return True if the latest run computed `commit_record` instead of reusing it."""
        return commit_record.start_time >= self.journal.start_time

    def find_last_failure(self, step_name: str | None = None) -> tuple[str, AttemptFailure] | None:
        """Return the step name and latest failure of the first failed, uncommitted partition, or None.

        If `step_name` is not None, search only that step.
        """
        for step in self.steps:
            if step_name in (None, step.entry.name) and not step.summary:
                for path, failures in step.failures.items():
                    if failures and not step.partitions[path]:
                        return step.entry.name, failures[-1]
        return None

    @property
    def state(self) -> str:
        journal = self.journal
        if not journal.run_id:
            return (
                "done"
                if all(output.load_complete_manifest() for output in self.flow.outputs.values())
                else "not started"
            )
        return "interrupted" if journal.state == "running" and not journal.is_running else journal.state


def get_job_counters(flow: Flow) -> Counters:
    history = JobHistory(flow)
    manifest = next(iter(flow.outputs.values())).load_complete_manifest()
    if manifest and history.state == "done":
        return manifest.counters
    return fill_missing_counters(sum_counters(step.counters for step in history.steps))
