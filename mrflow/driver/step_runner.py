"""Execution of one step: its uncommitted partitions, then the record count checks and the summary."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from mrflow.cluster.backends import has_remote_workers
from mrflow.commit.step_metadata import StepStartRecord, StepSummary
from mrflow.config import Settings
from mrflow.counters import get_expected_record_count, get_framework_counter, sum_counters
from mrflow.dependencies.static_dependencies import TrackingSpecProvider
from mrflow.driver.attempt_scheduler import format_step_failure, run_partitions
from mrflow.driver.cache_lookup import find_changed_dependencies, find_commit_records, refresh_dependencies
from mrflow.driver.heartbeat import emit_heartbeats
from mrflow.driver.progress import StepProgress
from mrflow.driver.run_context import RunContext
from mrflow.driver.sink_ledger import skip_submitted_input
from mrflow.driver.step_phases import EXTRA_PASS_LABELS, run_phases
from mrflow.errors import CorruptArtifactError, StepError
from mrflow.filesystem.local import LocalLocation
from mrflow.log import logger
from mrflow.plan.physical import ReadBlocks, Shuffle, get_record_limit
from mrflow.plan.steps import Step
from mrflow.storage.artifacts import Artifact
from mrflow.storage.commit_record_cache import update_record_cache
from mrflow.storage.commit_records import CommitRecord, publish_commit_record
from mrflow.storage.dependency_records import (
    PATH_DEPENDENCY_TYPES,
    DependencyRecord,
    DependencyType,
    describe_changes,
    get_written_paths,
    lists_written_path,
    merge_dependencies,
)
from mrflow.storage.layout import get_start_record_path, get_summary_path, make_failure_path
from mrflow.storage.metadata_files import compute_digest, save_document
from mrflow.worker.attempt import Attempt, PartitionProgram
from mrflow.worker.failures import AttemptFailure
from mrflow.worker.partition_spec import Partition, SpecT

_MAX_STALE_PASSES = 3


class StepRunner:
    """The executor of one step.

    `previous_directories` lists the step's directories under earlier code, or is None if `keep_finished` is not set.
    """

    def __init__(
        self,
        progress: StepProgress,
        upstream_results: Mapping[Step, StepSummary],
        settings: Settings,
        previous_directories: Sequence[str] | None,
        tracking_provider: TrackingSpecProvider,
    ) -> None:
        self._progress, self._step, self._upstream_results = progress, progress.step, upstream_results
        self._settings, self._work_directory = settings, settings.work_dir
        self._previous_directories, self._tracking_provider = previous_directories, tracking_provider
        self._run = RunContext.get_current()
        self._start_time = time.time()
        self._planned_paths: list[str] = []
        self._commit_records: dict[str, CommitRecord] = {}

    def run_step(self) -> StepSummary:
        step = self._step
        summary = self._build_summary(run_phases(step, self._upstream_results, self._settings, self._run_phase))
        update_record_cache(self._work_directory, step.directory, self._planned_paths)
        summary.save(self._work_directory / get_summary_path(step.directory, step.fingerprint))
        self._progress.is_finished = True
        self._run.notify_listeners(self._progress)
        return summary

    def _run_phase(
        self, function: Callable[[Attempt[SpecT]], list[Artifact]], partitions: list[Partition[SpecT]]
    ) -> list[CommitRecord]:
        if function not in EXTRA_PASS_LABELS:
            return self._run_partitions(function, partitions)
        main_progress = self._progress
        self._progress = StepProgress(
            main_progress.job_name, self._step, main_progress.reason, EXTRA_PASS_LABELS[function]
        )
        commit_records = self._run_partitions(function, partitions)
        self._progress.is_finished = True
        if self._progress.computed_count:
            self._run.notify_listeners(self._progress)
        self._progress = main_progress
        return commit_records

    def _run_partitions(
        self, function: Callable[[Attempt[SpecT]], list[Artifact]], partitions: list[Partition[SpecT]]
    ) -> list[CommitRecord]:
        step, progress = self._step, self._progress
        if step.has_side_effects and function not in EXTRA_PASS_LABELS:
            partitions = self._skip_sent_input(partitions)
        paths = [partition.get_commit_record_path(step.directory) for partition in partitions]
        self._planned_paths += paths
        lookup = find_commit_records(
            self._work_directory,
            partitions,
            step.directory,
            self._previous_directories,
            self._tracking_provider.resolver,
        )
        self._commit_records |= lookup.valid
        self._delete_stale_records(lookup.stale)
        for path, commit_record in lookup.retained.items():
            self._commit_records[path] = publish_commit_record(self._work_directory, commit_record, durable=True)
        progress.partition_count += len(partitions)
        progress.reused_count += len(partitions) - len(self._list_pending_partitions(partitions))
        stale_pass_count = 0
        while pending := self._list_pending_partitions(partitions):
            self._run.backends.prestart_backend(self._settings)
            if not progress.computed_count:
                logger.info("%s: running %s (%s)", progress.job_name, step.name, progress.reason)
            self._run.notify_listeners(progress)
            tracking_spec = self._tracking_provider.create_tracking_spec(step)
            program = PartitionProgram.from_step(function, step, self._settings, tracking_spec, self._run.run_id)
            self._compute_partitions(program, pending)
            self._refresh_written_listings(paths)
            # A dependency of the user code may have changed while the partitions ran.
            records_by_path = {path: self._commit_records[path] for path in paths}
            changes_by_path = find_changed_dependencies(records_by_path, self._tracking_provider.resolver)
            self._delete_stale_records(changes_by_path)
            progress.computed_count = max(0, progress.computed_count - len(changes_by_path))
            if changes_by_path and (stale_pass_count := stale_pass_count + 1) == _MAX_STALE_PASSES:
                raise make_unstable_dependency_error(progress.job_name, next(iter(changes_by_path.values())))
        return [self._commit_records[path] for path in paths]

    def _skip_sent_input(self, partitions: list[Partition[Any]]) -> list[Partition[Any]]:
        pending, commit_records = skip_submitted_input(
            self._work_directory,
            self._step.directory,
            partitions,
            self._planned_paths,
            self._previous_directories,
            self._tracking_provider.resolver,
        )
        self._commit_records |= {record.path: record for record in commit_records}
        self._planned_paths += [record.path for record in commit_records]
        self._progress.partition_count += len(commit_records)
        self._progress.reused_count += len(commit_records)
        return pending

    def _delete_stale_records(self, changes_by_path: dict[str, list[DependencyRecord]]) -> None:
        """Delete stale commit records. Leave their data files to `gc`, because another run may be reading them."""
        if dependencies := [dependency for changes in changes_by_path.values() for dependency in changes]:
            self._progress.reason = describe_changes(dependencies)
        for path in changes_by_path:
            self._commit_records.pop(path, None)
            (self._work_directory / path).remove()

    def _list_pending_partitions(self, partitions: list[Partition[SpecT]]) -> list[Partition[SpecT]]:
        directory = self._step.directory
        return [
            partition
            for partition in partitions
            if partition.get_commit_record_path(directory) not in self._commit_records
        ]

    def _compute_partitions(self, program: PartitionProgram[SpecT], partitions: list[Partition[SpecT]]) -> None:
        step, progress = self._step, self._progress
        sentinel_path = get_start_record_path(step.directory, step.fingerprint)
        save_document(self._work_directory / sentinel_path, StepStartRecord(commit_record_paths=self._planned_paths))
        backend = self._run.backends.get_backend(self._settings)
        with backend.open_phase(program, sentinel_path), emit_heartbeats(self._work_directory, progress, backend):
            failures = run_partitions(
                backend,
                partitions,
                self._settings,
                self._handle_outcome,
                allow_speculation=not step.has_side_effects,
                is_serial=bool(step.call_directories) and program.function not in EXTRA_PASS_LABELS,
            )
        if corrupt_paths := [failure.corrupt_path for failure in failures if failure.corrupt_path]:
            raise CorruptArtifactError(corrupt_paths[0])
        if failures:
            raise StepError(
                format_step_failure(
                    progress.job_name,
                    step,
                    failures,
                    progress.committed_count,
                    progress.partition_count,
                    self._settings.durable,
                )
            )

    def _handle_outcome(self, partition: Partition[Any], outcome: CommitRecord | AttemptFailure) -> None:
        progress = self._progress
        if isinstance(outcome, AttemptFailure):
            progress.failed_attempt_count += not outcome.was_superseded
            with suppress(OSError):  # The attempt may have failed because the storage is full.
                save_document(
                    self._work_directory / make_failure_path(self._step.directory, partition.fingerprint), outcome
                )
        else:
            self._commit_records[outcome.path] = self._reconcile_remote_dependencies(outcome)
            progress.computed_count += 1
            progress.running_attempts = [
                attempt for attempt in progress.running_attempts if attempt.partition != partition.index
            ]
            map_input_count = get_framework_counter(outcome.counters, "MAP_INPUT_RECORDS")
            input_count = map_input_count + sum(outcome.read_record_counts.values())
            progress.record_count += input_count or sum(file.record_count for file in outcome.files)
        self._run.notify_listeners(progress)

    def _reconcile_remote_dependencies(self, commit_record: CommitRecord) -> CommitRecord:
        """Return `commit_record` with the driver's state for each dependency that differs on a remote worker.

        Another host has different files and environment variables, so validating the worker's states would rerun the
        partition indefinitely.
        """
        resolver = self._tracking_provider.resolver
        if not has_remote_workers(self._settings) or commit_record.run_id != self._run.run_id:
            return commit_record
        mismatches = [
            dependency
            for dependency in resolver.find_changed_records(commit_record.dependencies)
            if not self._has_changed_during_step(dependency)
        ]
        if not mismatches:
            return commit_record
        self._run.warn_once(
            "dependency_mismatch",
            f"{self._progress.job_name}: the workers and the driver have different states for {mismatches[0]}. "
            "If it changes only on the workers, use `mrflow invalidate`.",
        )
        return self._refresh_commit_record(commit_record, mismatches)

    def _refresh_written_listings(self, paths: list[str]) -> None:
        """Refresh the listings of directories that user code also wrote to, so that they include all its writes."""
        commit_records = [self._commit_records[path] for path in paths]
        output_paths = get_written_paths(dependency for record in commit_records for dependency in record.dependencies)
        for record in commit_records if output_paths else ():
            if listings := [
                dependency for dependency in record.dependencies if lists_written_path(dependency, output_paths)
            ]:
                self._commit_records[record.path] = self._refresh_commit_record(record, listings)

    def _refresh_commit_record(self, commit_record: CommitRecord, dependencies: list[DependencyRecord]) -> CommitRecord:
        commit_record = refresh_dependencies(commit_record, dependencies, self._tracking_provider.resolver)
        save_document(self._work_directory / commit_record.path, commit_record, durable=self._settings.durable)
        return commit_record

    def _has_changed_during_step(self, dependency: DependencyRecord) -> bool:
        file_info = dependency.type_tag in PATH_DEPENDENCY_TYPES and LocalLocation(dependency.name).get_info()
        return dependency.type_tag is DependencyType.REQUIRED or bool(
            file_info and file_info.modified_time > self._start_time
        )

    def _build_summary(self, partial_summary: StepSummary) -> StepSummary:
        step, commit_records = self._step, [self._commit_records[path] for path in self._planned_paths]
        output_records = partial_summary.output_commit_records
        counters = sum_counters([partial_summary.counters, *(record.counters for record in commit_records)])
        upstream_summaries = [self._upstream_results[upstream] for upstream in step.upstream]
        expected_count = get_expected_record_count(counters)
        if not step.is_stage:
            expected_count += upstream_summaries[0].expected_record_count
        if isinstance(step.root, Shuffle):
            actual_count = sum(file.record_count for record in output_records for file in record.files)
            self._validate_record_count(expected_count, actual_count, "contains")
        outputs = [(record.path, record.compute_data_digest()) for record in output_records]
        return StepSummary(
            input_digests=[summary.digest for summary in upstream_summaries],
            digest=compute_digest([output_digest for _, output_digest in outputs]),
            outputs=outputs,
            submitted_keys=sorted(key for record in commit_records for key in record.metadata.submitted_keys),
            commit_record_paths=self._planned_paths,
            counters=counters,
            expected_record_count=expected_count,
            read_record_counts=self._count_shuffle_reads(commit_records),
            retained_count=sum(record.is_retained for record in commit_records),
            metadata=partial_summary.metadata,
            output_commit_records=output_records,
            dependencies=merge_dependencies(
                [
                    *(summary.dependencies for summary in upstream_summaries),
                    *(record.dependencies for record in commit_records),
                ]
            ),
        )

    def _count_shuffle_reads(self, commit_records: list[CommitRecord]) -> dict[str, list[int]]:
        """Return the validated record count of each read of a shuffle, keyed by the shuffle's fingerprint."""
        step = self._step
        read_counts: dict[str, list[int]] = {}
        for index, operation in enumerate(step.root.list_operations()):
            source = step.inputs[operation.input_index] if isinstance(operation, ReadBlocks) else None
            if isinstance(source, Step) and source.step_type == "Shuffle":
                read_count = sum(record.read_record_counts.get(str(index), 0) for record in commit_records)
                read_counts.setdefault(source.fingerprint, []).append(read_count)
                if get_record_limit(step.root) is None:
                    expected_count = self._upstream_results[source].expected_record_count
                    self._validate_record_count(expected_count, read_count, "read")
        return read_counts

    def _validate_record_count(self, expected_count: int, actual_count: int, action: str) -> None:
        if expected_count != actual_count:
            raise StepError(
                f"{self._progress.job_name}: {self._step.name} {action} {actual_count:,} records, but map output - "
                f"combine input + combine output is {expected_count:,}. This is a bug in mrflow: please report it."
            )


def make_unstable_dependency_error(job_name: str, changes: list[DependencyRecord]) -> StepError:
    return StepError(
        f"{job_name}: {describe_changes(changes)} while the job ran, in each of {_MAX_STALE_PASSES} passes, or this "
        "process has a stale copy cached. Rerun the job in a new process when the dependency is stable. If no result "
        "depends on it, list it in --mrflow-untracked."
    )
