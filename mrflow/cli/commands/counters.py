"""The `mrflow counters` subcommand: the counters of a job and of each step."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from mrflow.cli.formatting import format_table, print_reports
from mrflow.cli.jobs import load_histories
from mrflow.counters import COMBINER, COMBINER_SITES, FRAMEWORK, Counters, fill_missing_counters, get_framework_counter
from mrflow.tasks.history import JobHistory, StepHistory, get_job_counters

_COMBINER_PHASE_LABELS = dict(
    zip(COMBINER_SITES, ["at each spill", "at the spill merge", "at the reduce-side merge"], strict=True)
)


class CombinerCounts(NamedTuple):
    """The combiner's input and output record counts in one phase of the shuffle."""

    phase_label: str
    input_count: int
    output_count: int


def run_command(task: Any, options: Namespace) -> int:
    print_reports(map(build_report, load_histories(task)), options.json, _format_report)
    return 0


def build_report(history: JobHistory) -> dict[str, Any]:
    commit_records = [commit_record for step in history.steps for commit_record in step.commit_records]
    failed_count = sum(len(failures) for step in history.steps for failures in step.failures.values())
    superseded_count = sum(
        attempt.was_superseded
        for step in history.steps
        for attempts in step.unsuccessful_attempts.values()
        for attempt in attempts
    )
    return {
        "job": str(history.flow.job),
        "state": history.state,
        "counters": get_job_counters(history.flow),
        # These are nondeterministic, so they are not stored with the output's counters.
        "attempts": {
            "LAUNCHED_ATTEMPTS": len(commit_records) + failed_count + superseded_count,
            "FAILED_ATTEMPTS": failed_count,
            "CPU_MILLISECONDS": round(1000 * sum(commit_record.cpu_seconds for commit_record in commit_records)),
        },
        "reuse": {step.entry.name: _count_reuse(history, step) for step in history.steps},
        "steps": {step.entry.name: step.counters for step in history.steps},
        "cpu_milliseconds": {step.entry.name: round(1000 * step.cpu_seconds) for step in history.steps},
    }


def _count_reuse(history: JobHistory, step: StepHistory) -> dict[str, int]:
    """Return how many partitions of `step`, and how many of their records, the latest run computed and reused."""
    counts = dict.fromkeys(["COMPUTED_PARTITIONS", "REUSED_PARTITIONS", "REUSED_OUTPUT_RECORDS"], 0)
    for record in step.commit_records:
        if history.is_from_latest_run(record):
            counts["COMPUTED_PARTITIONS"] += 1
        else:
            counts["REUSED_PARTITIONS"] += 1
            counts["REUSED_OUTPUT_RECORDS"] += sum(file.record_count for file in record.files)
    return counts


def get_combiner_counts(counters: Counters) -> list[CombinerCounts]:
    group = counters.get(COMBINER, {})
    return [
        CombinerCounts(label, group.get(f"{phase}_INPUT_RECORDS", 0), group.get(f"{phase}_OUTPUT_RECORDS", 0))
        for phase, label in _COMBINER_PHASE_LABELS.items()
    ]


def explain_excess_combine_input(counters: Counters) -> str:
    """Return the reason that combine input exceeds map output in `counters`, or "" if it does not."""
    excess_count = get_framework_counter(counters, "COMBINE_INPUT_RECORDS") - get_framework_counter(
        counters, "MAP_OUTPUT_RECORDS"
    )
    if excess_count <= 0:
        return ""
    return f"Combine input exceeds map output by {excess_count:,}: the merges applied the combiner to its own output."


def _format_report(report: dict[str, Any]) -> Iterator[str]:
    counters = report["counters"]
    yield f"{report['job']}: {report['state']}"
    yield from _format_groups(
        {FRAMEWORK: fill_missing_counters(counters)[FRAMEWORK]} | counters | {"attempts": report["attempts"]}
    )
    if COMBINER in counters:
        yield "\nThe combiner ran"
        yield from format_table([("", "records in", "records out"), *get_combiner_counts(counters)])
        if explanation := explain_excess_combine_input(counters):
            yield explanation
    for step_name, step_counters in report["steps"].items():
        if step_counters:
            yield f"\n{step_name}"
            attempt_counters = {"CPU_MILLISECONDS": report["cpu_milliseconds"][step_name]}
            reuse_counters = {"reuse": counts} if (counts := report["reuse"][step_name])["REUSED_PARTITIONS"] else {}
            yield from _format_groups(step_counters | {"attempts": attempt_counters} | reuse_counters)


def _format_groups(counters: Counters) -> Iterator[str]:
    for group, counts in counters.items():
        if group != COMBINER:
            yield f"  {group}"
            yield from (f"    {name}={count}" for name, count in counts.items())
