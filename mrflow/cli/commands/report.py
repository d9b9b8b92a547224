"""The `mrflow report` subcommand: the data and chart layout that the `report.html` template renders."""

from __future__ import annotations

import datetime as dt
import json
import math
from argparse import Namespace
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from mrflow.cli.commands import blocks, counters, status
from mrflow.cli.formatting import format_size, print_line
from mrflow.cli.graph_layout import assign_cells
from mrflow.cli.jobs import load_histories, load_pipeline_histories
from mrflow.cli.pipeline_graph import build_pipeline_graph
from mrflow.counters import Counters, get_framework_counter
from mrflow.errors import UsageError
from mrflow.tasks.history import JobHistory, StepHistory

_MAX_BAD_RECORDS = 100
_MAX_CHARTS = 12
_MAX_BARS = 250
_RUN_GAP_FRACTION = 0.02  # The gap between two runs, as a fraction of the timeline's width.


def run_command(task: Any, options: Namespace) -> int:
    histories = [history for history in load_pipeline_histories(task) if history.steps]
    if not histories:
        raise UsageError(f"{task} has no run in {load_histories(task)[0].root} to report on. Run the job first.")
    history = next((history for history in histories if history.state == "failed"), histories[-1])
    report_path = Path(options.to or f"{task.task_family}-report.html")
    report_path.parent.mkdir(parents=True, exist_ok=True)
    report_path.write_text(render_html(task, history), "utf-8", "backslashreplace")
    print_line(f"Wrote {report_path}")
    return 0


def render_html(task: Any, history: JobHistory) -> str:
    """Return a page with the pipeline of `task`, and the details of the job of `history`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mrflow.cli", "commands"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "format_size": format_size,
        "format_count": "{:,}".format,
        "format_float": "{:.3f}".format,
    }
    counter_report = counters.build_report(history)
    job_counters = counter_report["counters"]
    shuffles = blocks.build_report(history)["shuffles"]
    return environment.get_template("report.html").render(
        task_name=task.task_family,
        pipeline=build_pipeline_graph(task),
        job_name=history.flow.job.task_family,
        start_time=dt.datetime.fromtimestamp(history.journal.start_time).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
        status=status.build_report(history),
        counter_report=counter_report,
        graph=_build_step_graph(history),
        timeline=_build_timeline(history),
        executed_steps=[step for step in history.steps if step.commit_records],
        size_charts=list(islice(_iter_size_charts(history), _MAX_CHARTS)),
        record_counts=list(_iter_record_counts(job_counters)),
        combine_explanation=counters.explain_excess_combine_input(job_counters),
        hot_key_shuffles=[shuffle for shuffle in shuffles if shuffle["hot_keys"]][:_MAX_CHARTS],
        skipped_count=get_framework_counter(job_counters, "MAP_SKIPPED_RECORDS"),
        bad_records=list(islice(_read_bad_records(history), _MAX_BAD_RECORDS)),
    )


class _GraphNode(NamedTuple):
    step: StepHistory
    column: int
    row: int
    state_counts: Counter[str]  # The number of the step's partitions in each state.


def _build_step_graph(history: JobHistory) -> dict[str, Any]:
    cells = assign_cells(
        {step.entry.name: [*step.entry.upstream, *step.entry.preceding_step_names] for step in history.steps}
    )
    return {
        "nodes": [_GraphNode(step, *cells[step.entry.name], Counter(step.partition_states)) for step in history.steps],
        "edges": [(cells[name], cells[step.entry.name]) for step in history.steps for name in step.entry.upstream],
        "column_count": max(cell.column for cell in cells.values()) + 1,
        "row_count": max(cell.row for cell in cells.values()) + 1,
    }


@dataclass
class _TimelineAttempt:
    worker: str
    start_time: float
    duration_seconds: float
    css_class: str
    title: str


def _iter_attempts(step: StepHistory) -> Iterator[_TimelineAttempt]:
    for partition_index, (path, commit_record) in enumerate(step.partitions.items()):
        label = f"{step.entry.name} partition {partition_index}"
        for failure in step.unsuccessful_attempts[path]:
            css_class, suffix = (
                ("superseded", "") if failure.was_superseded else ("failed", f", attempt {failure.attempt}")
            )
            title = f"{label}{suffix}: {failure.message}"
            yield _TimelineAttempt(
                failure.worker or "died", failure.start_time, failure.elapsed_seconds, css_class, title
            )
        if commit_record:
            title = f"{label}: {commit_record.elapsed_seconds:.2f} s"
            yield _TimelineAttempt(
                commit_record.worker,
                commit_record.start_time,
                commit_record.elapsed_seconds,
                step.entry.step_type,
                title,
            )


class _AttemptBar(NamedTuple):
    left: float  # `left` and `width` are fractions of the timeline's width.
    width: float
    lane: int
    attempt: _TimelineAttempt


class _RunMarker(NamedTuple):
    left: float
    duration_seconds: float


def _group_attempts_by_run(history: JobHistory) -> list[list[_TimelineAttempt]]:
    """Return the attempts of each run in `history`, sorted by start time."""
    attempts = [attempt for step in history.steps for attempt in _iter_attempts(step)]
    attempts_by_run: dict[int, list[_TimelineAttempt]] = {}
    for attempt in sorted(attempts, key=lambda attempt: attempt.start_time):
        run_number = bisect_right(history.journal.run_start_times, attempt.start_time)
        attempts_by_run.setdefault(run_number, []).append(attempt)
    return list(attempts_by_run.values())


def _build_timeline(history: JobHistory) -> dict[str, Any]:
    """Lay out the attempts of `history` in one lane per worker, to scale, omitting the time between runs."""
    runs = _group_attempts_by_run(history)
    durations = [
        max(attempt.start_time + attempt.duration_seconds for attempt in run) - run[0].start_time for run in runs
    ]
    width_without_gaps = 1 - _RUN_GAP_FRACTION * (len(runs) - 1)
    width_per_second = width_without_gaps / (sum(durations) or 1)
    bars, run_markers = [], []
    run_left = 0.0
    lane_count = 1
    for run, duration in zip(runs, durations, strict=True):
        lane_by_worker: dict[str, int] = {}
        for attempt in run:
            lane = lane_by_worker.setdefault(attempt.worker, len(lane_by_worker))
            left = run_left + (attempt.start_time - run[0].start_time) * width_per_second
            bars.append(_AttemptBar(left, attempt.duration_seconds * width_per_second, lane, attempt))
        run_markers.append(_RunMarker(run_left, duration))
        run_left = run_left + duration * width_per_second + _RUN_GAP_FRACTION
        lane_count = max(lane_count, len(lane_by_worker))
    return {"bars": bars, "run_markers": run_markers, "lane_count": lane_count}


def _iter_size_charts(history: JobHistory) -> Iterator[dict[str, Any]]:
    """Yield a bar chart of the bytes written per partition for each step in `history`.

    With more than `_MAX_BARS` partitions, each bar is the maximum over a range of adjacent partitions.
    """
    for step in history.steps:
        sizes = [
            sum(file.size for file in commit_record.files) if commit_record else 0
            for commit_record in step.partitions.values()
        ]
        if any(sizes):
            bin_width = math.ceil(len(sizes) / _MAX_BARS)
            yield {
                "entry": step.entry,
                "bars": [(start, max(sizes[start : start + bin_width])) for start in range(0, len(sizes), bin_width)],
                "partition_count": len(sizes),
                "max_bytes": max(sizes),
                "total_bytes": sum(sizes),
            }


class _RecordCount(NamedTuple):
    label: str
    record_count: int
    css_class: str  # A step type, which determines the bar's color.


def _iter_record_counts(job_counters: Counters) -> Iterator[_RecordCount]:
    """Yield the record count in `job_counters` for each phase from map input to reduce output."""
    yield _RecordCount("map input", get_framework_counter(job_counters, "MAP_INPUT_RECORDS"), "Map")
    yield _RecordCount("map output", get_framework_counter(job_counters, "MAP_OUTPUT_RECORDS"), "Map")
    for counts in counters.get_combiner_counts(job_counters):
        if counts.input_count:
            yield _RecordCount(f"combine in, {counts.phase_label}", counts.input_count, "Shuffle")
            yield _RecordCount(f"combine out, {counts.phase_label}", counts.output_count, "Shuffle")
    yield _RecordCount("reduce input", get_framework_counter(job_counters, "REDUCE_INPUT_RECORDS"), "Reduce")
    yield _RecordCount("reduce output", get_framework_counter(job_counters, "REDUCE_OUTPUT_RECORDS"), "Reduce")


def _read_bad_records(history: JobHistory) -> Iterator[dict[str, Any]]:
    locations = [
        history.root / commit_record.bad_records.path
        for step in history.steps
        for commit_record in step.commit_records
        if commit_record.bad_records
    ]
    if not locations:  # The artifacts may have been removed, so fall back to the output's copy.
        first_output = next(iter(history.flow.outputs.values()))
        locations = [first_output.bad_records_location]
    for location in locations:
        if location.get_info():
            with location.open() as file:
                yield from map(json.loads, file)
