"""The job summary that `mrflow run` prints when it finishes."""

from __future__ import annotations

from collections.abc import Iterator

from mrflow.api.job import Job
from mrflow.cli.formatting import format_size, format_table
from mrflow.counters import COMBINER, FRAMEWORK, get_framework_counter
from mrflow.errors import format_count
from mrflow.formats.file_listing import format_location
from mrflow.storage.manifest import COUNTERS_NAME
from mrflow.tasks.flow_coroutine import Flow
from mrflow.tasks.history import JobHistory, get_job_counters

_MAX_LISTED_ITEMS = 5


def format_run_summary(job: Job, was_executed: bool, single_line: bool) -> list[str]:
    flow = Flow(job, write_cache=False)
    if single_line:
        return [_format_single_line(job, flow)]
    rows = [*_iter_output_rows(flow), *_iter_counter_rows(flow)]
    if not was_executed:
        return [f"{job.task_family} is up to date.", *format_table(rows)]
    history = JobHistory(flow)
    elapsed_seconds = history.journal.end_time - history.journal.start_time
    rows += _iter_execution_rows(history)
    return [f"{job.task_family} finished in {elapsed_seconds:.1f} s.", *format_table(rows)]


def _format_single_line(job: Job, flow: Flow) -> str:
    line = f"{job}: {', '.join(map(str, flow.outputs.values()))}"
    if skipped_count := get_framework_counter(get_job_counters(flow), "MAP_SKIPPED_RECORDS"):
        line += f", {skipped_count:,} skipped"
    return line


def _iter_output_rows(flow: Flow) -> Iterator[tuple[str, str]]:
    for output in flow.outputs.values():
        manifest = output.load_complete_manifest()
        parts = manifest.parts if manifest else []
        details = format_size(sum(part.size for part in parts))
        if output.is_directory:
            record_count = sum(part.record_count for part in parts)
            details = f"{format_count(record_count, 'record')}, {format_count(len(parts), 'part')}, {details}"
        yield "output", f"{output} ({details})"
    if notice := format_keep_finished_notice(flow):
        yield "", notice


def format_keep_finished_notice(flow: Flow) -> str:
    """Return a message with the number of partitions of `flow` that `keep_finished` retained, or "" if none."""
    manifests = [output.load_complete_manifest() for output in flow.outputs.values()]
    retained_count = max(manifest.retained_partition_count if manifest else 0 for manifest in manifests)
    if not retained_count:
        return ""
    return f"{format_count(retained_count, 'partition')} kept from older code by keep_finished"


def _iter_counter_rows(flow: Flow) -> Iterator[tuple[str, str]]:
    counters = get_job_counters(flow)
    output = next(iter(flow.outputs.values()))
    has_output_records = any(get_framework_counter(counters, f"{phase}_OUTPUT_RECORDS") for phase in ("MAP", "REDUCE"))
    for phase in "map", "combine", "reduce":
        input_count = get_framework_counter(counters, f"{phase.upper()}_INPUT_RECORDS")
        output_count = get_framework_counter(counters, f"{phase.upper()}_OUTPUT_RECORDS")
        if input_count and not output_count and has_output_records:  # Output consumed by an action is not counted.
            yield phase, f"{input_count:,} records in"
        elif input_count or output_count:
            yield phase, f"{input_count:,} records in, {output_count:,} out"
    if skipped_count := get_framework_counter(counters, "MAP_SKIPPED_RECORDS"):
        yield (
            "skipped",
            f"{format_count(skipped_count, 'bad record')}, in {format_location(output.bad_records_location)}",
        )
    user_counter_lines = [
        f"{group} / {name}: {count:,}"
        for group, counts in counters.items()
        if group not in (FRAMEWORK, COMBINER)
        for name, count in counts.items()
    ]
    for line in user_counter_lines[:_MAX_LISTED_ITEMS]:
        yield "counter", line
    if output.location and output.is_directory:
        yield "counters", format_location(output.manifest_location.parent / COUNTERS_NAME)


def _iter_execution_rows(history: JobHistory) -> Iterator[tuple[str, str]]:
    if not history.flow.settings.keep_artifacts:
        yield "artifacts", "removed"
        return
    commit_records = [commit_record for step in history.steps for commit_record in step.commit_records]
    steps_by_reason: dict[str, list[str]] = {}
    for step in history.steps:
        if any(map(history.is_from_latest_run, step.commit_records)):
            steps_by_reason.setdefault(step.entry.reason, []).append(step.entry.name)
    computed_count = sum(map(history.is_from_latest_run, commit_records))
    yield "partitions", f"{computed_count:,} computed, {len(commit_records) - computed_count:,} reused"
    for reason, step_names in list(steps_by_reason.items())[:_MAX_LISTED_ITEMS]:
        steps_label = ", ".join(step_names) if len(step_names) <= 3 else format_count(len(step_names), "step")
        yield "ran", f"{steps_label}: {reason}"
    artifact_bytes = sum(file.size for commit_record in commit_records for file in commit_record.list_artifacts())
    yield "artifacts", f"{format_size(artifact_bytes)} in {format_location(history.root)}"
