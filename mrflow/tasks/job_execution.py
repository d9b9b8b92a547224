"""The execution of one job in one run: its flow, its journal, and the publishing of its outputs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

from mrflow.commit import cleanup, garbage_collection
from mrflow.commit.journal import Journal
from mrflow.commit.step_metadata import StepSummary, sum_job_counters
from mrflow.driver.run_context import RunContext
from mrflow.driver.step_runner import make_unstable_dependency_error
from mrflow.errors import (
    CorruptArtifactError,
    MrflowError,
    StorageError,
    TableConflictError,
    UsageError,
    redact_credentials,
)
from mrflow.filesystem.remote_map import ParallelMapper
from mrflow.log import logger
from mrflow.plan.lineage import TABLE_VERSION
from mrflow.plan.steps import Step
from mrflow.storage.artifacts import Artifact, verify_artifact
from mrflow.storage.dependency_records import merge_dependencies
from mrflow.storage.layout import get_summary_path
from mrflow.storage.manifest import Manifest, SinkRecord
from mrflow.tasks.flow_coroutine import Flow
from mrflow.tasks.freshness import get_required_fingerprints
from mrflow.tasks.outputs import Output, PublishRequest, validate_no_overlap
from mrflow.tasks.ownership import OutputClaim, format_task_name, get_module_name
from mrflow.tasks.sinks import restore_submitted_keys

# Luigi's scheduling is quadratic in the number of pending tasks, and its summary recurses through their dependencies.
_MAX_STEPS_PER_BATCH = 64
_MAX_RESTARTS = 3
_MAX_CONFLICTS = 10


class JobExecution:
    def __init__(self, job: Any) -> None:
        self.job = job
        self.flow = Flow(job, history=self._prepare_step)
        self._root = self.flow.settings.work_dir
        self._journal: tuple[int, Journal] | None = None
        self._recorded_step_count = self._validated_source_count = -1
        self._restart_count = self._conflict_count = 0

    @classmethod
    def get_or_create(cls, job: Any) -> JobExecution:
        executions = RunContext.get_current().executions
        if job.task_id not in executions:
            executions[job.task_id] = cls(job)
        return cast(JobExecution, executions[job.task_id])

    def close(self) -> None:
        self.flow.close()
        RunContext.get_current().executions.pop(self.job.task_id, None)

    def get_step(self, fingerprint: str) -> Step:
        if fingerprint not in self.flow.steps:
            self.flow.run_until_blocked()
        if fingerprint not in self.flow.steps:
            raise UsageError(
                f"{self.job.task_family}: flow() produced different steps when it was called again. Either an input "
                "has just changed (run the same command again), or flow() depends on the current time or on random "
                "numbers (use a task parameter instead)."
            )
        return self.flow.steps[fingerprint]

    @property
    def journal(self) -> Journal:
        """The job's journal. It is reloaded after a fork, because another Luigi child process may have written it."""
        if self._journal is None or self._journal[0] != os.getpid():
            self._journal = os.getpid(), Journal.read(self._root, self.job.task_id)
        return self._journal[1]

    def _prepare_step(self, step: Step) -> tuple[str, Sequence[str]]:
        """Prepare `step`, which is about to run. Return the reason, and its directories under earlier code."""
        entry = self.journal.record_step(step)
        if step.has_side_effects:
            restore_submitted_keys(self.flow, step, entry)
            if entry.legacy_entry:
                entry.legacy_entry = None
                self.journal.write(self._root)
        return entry.reason, entry.previous_directories

    def _record_steps(self) -> None:
        """Validate the outputs and record the planned steps in the journal, before any of them writes a file."""
        flow, journal = self.flow, self.journal
        if len(flow.inputs.sources) != self._validated_source_count:
            listings = flow.inputs.sources
            files = [file.location for listing in listings for file in listing.files]
            files += [required.pattern for required in flow.inputs.required if required.pattern]
            validate_no_overlap(
                list(flow.outputs.values()), [listing.pattern for listing in listings], files, self._root
            )
            for output in flow.outputs.values():
                output.validate_existing_files()
                claim = self._create_claim(output)
                claim.validate_owner(output.load_replaced_manifest(claim))
            self._validated_source_count = len(listings)
        if len(flow.steps) != self._recorded_step_count or journal.state != "running":
            self._root.make_private_directory()
            journal.begin_run(RunContext.get_current().run_id)
            for step in flow.steps.values():
                changed = [] if step.name in journal.steps else flow.get_changed_dependencies(step)
                journal.record_step(step, changed)
                if changed:  # The summary is the step's Luigi output, so it would mark the step as complete.
                    (self._root / get_summary_path(step.directory, step.fingerprint)).remove()
            journal.write(self._root)
            self._recorded_step_count = len(flow.steps)

    def _create_claim(self, output: Output) -> OutputClaim:
        allow_overwrite = self.flow.settings.overwrite or output.allow_overwrite
        return OutputClaim(self.job, str(output), allow_overwrite, self.flow.inputs.resolver)

    @contextmanager
    def _record_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_storage_error = isinstance(error, OSError) and error is not self.flow.error
            reported_error = (
                StorageError.from_os_error(self.flow.name, cast(OSError, error)) if is_storage_error else error
            )
            self.record_failure(str(reported_error) or type(error).__name__)
            if self.flow.error is not None:  # If Luigi retries the job, it must call `flow()` again.
                self.close()
            if is_storage_error:
                raise reported_error from None
            raise

    def record_failure(self, message: str, reload_journal: bool = False) -> None:
        if reload_journal:
            self._journal = None
        with suppress(OSError):
            if self.journal.run_id == RunContext.get_current().run_id:
                self.journal.end_run(redact_credentials(message))
                self.journal.write(self._root)

    def run_step(self, step: Step) -> None:
        with self._record_errors():
            runner = self.flow.runner
            runner.compute_result(step)
            if self.flow.settings.max_bad_records:
                steps = list(self.flow.steps.values())
                runner.call_with_recovery(steps, lambda: runner.collect_bad_record_files(steps))

    def iter_step_batches(self) -> Iterator[list[Step]]:
        """Yield each batch of steps that Luigi must run next, until the outputs are published."""
        with self._record_errors():
            if not self.journal.steps:  # A job that has never run always requires workers.
                RunContext.get_current().backends.prestart_backend(self.flow.settings)
            self._invalidate_if_marker_deleted()
            while True:
                flow, runner = self.flow, self.flow.runner
                required_steps = flow.run_until_blocked()
                self._record_steps()
                if step_batch := runner.list_pending_steps(required_steps)[:_MAX_STEPS_PER_BATCH]:
                    yield step_batch
                    for step in step_batch:
                        if not runner.get_summary(step):  # The summary file exists, but is corrupt or outdated.
                            runner.compute_result(step)
                elif flow.corruption_error:
                    runner.recover_artifact(required_steps, flow.corruption_error)
                elif not flow.write_steps:
                    runner.compute_result(required_steps[0])
                elif runner.call_with_recovery(list(flow.steps.values()), self._publish_outputs):
                    return self.close()
                else:
                    flow.close()
                    self.flow, self._recorded_step_count = Flow(self.job, history=self._prepare_step), -1

    def _invalidate_if_marker_deleted(self) -> None:
        """Reset the job's sinks if an output was deleted. By Luigi convention, that requests a complete rerun."""
        entries = [*self.journal.steps.values(), *self.journal.previous_steps.values()]
        if not any(entry.has_side_effects for entry in entries) and not self.flow.load_stored_sinks():
            return
        missing_outputs = [output for output in self.flow.outputs.values() if not output.exists()]
        if missing_outputs and (
            self.journal.state == "done" or any(output.was_published() for output in missing_outputs)
        ):
            garbage_collection.clear_sink_ledgers(self._root, self.journal)
            for output in self.flow.outputs.values():
                output.invalidate_manifest()
            self.journal.state = "invalidated"
            self.journal.write(self._root)

    def _publish_outputs(self) -> bool:
        """Publish the outputs. Return False if an action result, dependency or table changed, to restart the flow."""
        flow, runner = self.flow, self.flow.runner
        results = {output: runner.compute_result(step) for output, step in flow.write_steps.items()}
        steps = list(flow.steps.values())
        bad_record_files = runner.collect_bad_record_files(steps)
        if not self._are_results_current([*flow.action_summaries.values(), *(result for result in results.values())]):
            return False
        for output, result in results.items():
            self._verify_parts(output, result)
        sinks = [self._create_sink_record(step) for step in flow.sinks]
        action_dependencies = [summary.dependencies for summary in flow.action_summaries.values()]
        action_dependencies += [record.dependencies for record in sinks]
        sources, required_fingerprints = flow.inputs.sources, get_required_fingerprints(self.job)
        summaries = {step.name: summary for step in steps if (summary := runner.get_summary(step))}
        replaced_job_ids = set()
        for output, step in flow.write_steps.items():
            manifest = Manifest(
                job=self.job.task_id,
                fingerprint=step.fingerprint,
                format=output.format,
                parts=[],
                counters=sum_job_counters(summaries.values()),
                sources=flow.inputs.get_source_digests(),
                sources_with_options=[source.pattern.url for source in sources if not source.is_resolvable_by_url],
                actions=[action.fingerprint for action in flow.actions],
                code_digest=flow.compute_code_digest(),
                retained_partition_count=sum(summary.retained_count for summary in summaries.values()),
                lineage_digest=step.code_id,
                result_digest=results[output].digest,
                dependencies=merge_dependencies([*action_dependencies, results[output].dependencies]),
                flow_dependencies=flow.get_dependencies(),
                display_name=format_task_name(self.job),
                module=get_module_name(self.job),
                run_id=RunContext.get_current().run_id,
                start_time=RunContext.get_current().start_time,
                logical_fingerprints=list(flow.fingerprints[output]),
                checkpoints=flow.checkpoints,
                required_tasks=required_fingerprints,
                table_version=TABLE_VERSION if flow.uses_tables else None,
                sinks=sinks,
            )
            files = [record.files for record in results[output].output_commit_records]
            request = PublishRequest(step.root, files, manifest, bad_record_files, self._get_remote_mapper)
            try:
                if replaced_manifest := output.publish_result(request, self._create_claim(output)):
                    replaced_job_ids.add(replaced_manifest.job)
            except TableConflictError:
                self._conflict_count += 1
                if self._conflict_count >= _MAX_CONFLICTS:
                    raise
                return False
        for name, summary in summaries.items():
            self.journal.steps[name].counters = summary.counters
        self.journal.end_run()
        self.journal.write(self._root)
        self._remove_artifacts(replaced_job_ids - {self.job.task_id})
        return True

    def _remove_artifacts(self, replaced_job_ids: set[str]) -> None:
        root, settings = self._root, self.flow.settings
        if not settings.keep_artifacts:
            running_journals = garbage_collection.load_running_journals(root)
            garbage_collection.remove_steps(root, self.journal.steps.values(), protected_journals=running_journals)
        try:
            cleanup.remove_superseded_artifacts(root, self.journal, replaced_job_ids)
            if settings.retention and RunContext.get_current().claim_once(f"retention {root.url}"):
                cleanup.remove_expired_artifacts(root, settings.retention)
        except (OSError, MrflowError) as error:  # The outputs are complete, and a later run tries again.
            logger.warning("%s: cannot remove old artifacts: %s", self.flow.name, redact_credentials(str(error)))

    def _create_sink_record(self, step: Step) -> SinkRecord:
        sink = self.flow.sinks[step]
        result = sink.stored_record or self.flow.action_summaries[step]
        return SinkRecord(
            branches=sink.branches,
            patterns_digest=sink.patterns_digest,
            fingerprint=sink.fingerprint,
            submitted_keys=result.submitted_keys,
            dependencies=result.dependencies,
        )

    def _are_results_current(self, summaries: list[StepSummary]) -> bool:
        """Return True if the dependencies in `summaries`, the action results and the write steps are all current."""
        flow, runner = self.flow, self.flow.runner
        runner.clear_cache()
        if changed := flow.inputs.resolver.find_changed_records(
            {record for summary in summaries for record in summary.dependencies}
        ):
            self._restart_count += 1
            if self._restart_count == _MAX_RESTARTS:
                raise make_unstable_dependency_error(flow.name, changed)
            return False
        for step, expected in flow.action_summaries.items():
            if (summary := runner.get_summary(step)) and not (
                runner.is_current(step) and summary.digest == expected.digest
            ):
                return False
        return all(runner.is_current(step) for step in flow.write_steps.values())

    def _verify_parts(self, output: Output, result: StepSummary) -> None:
        """Verify the sizes of the new parts of `result`, and the checksums of old ones that `output` does not have."""
        start_time = self.journal.start_time
        manifest = output.load_stored_manifest() if output.is_directory else None
        published_checksums = {part.checksum for part in manifest.parts} if manifest else set()
        old_records = [record for record in result.output_commit_records if record.start_time < start_time]
        old_files = [
            file for record in old_records for file in record.files if file.checksum not in published_checksums
        ]
        parallel_map = self._get_remote_mapper(sum(file.size for file in old_files)) or self._root.parallel_map
        parallel_map(partial(verify_artifact, self._root), old_files)

        def check_size(file: Artifact) -> None:
            if (info := (self._root / file.path).get_info()) is None or info.size != file.size:
                raise CorruptArtifactError(file.path)

        new_files = [
            file for record in result.output_commit_records if record.start_time >= start_time for file in record.files
        ]
        self._root.parallel_map(check_size, new_files)

    def _get_remote_mapper(self, total_bytes: int) -> ParallelMapper | None:
        return RunContext.get_current().backends.get_remote_mapper(self.flow.settings, total_bytes)
