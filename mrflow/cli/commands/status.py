"""The `mrflow status` subcommand: partition states, running attempts and the last failure."""

from __future__ import annotations

import textwrap
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import msgspec

from mrflow.cli.formatting import format_ranges, format_table, print_line, print_reports
from mrflow.cli.jobs import describe_job_state, load_pipeline_histories, resolve_jobs
from mrflow.cli.run_summary import format_keep_finished_notice
from mrflow.driver.heartbeat import read_running_attempts
from mrflow.durations import format_duration
from mrflow.tasks.freshness import use_freshness_cache
from mrflow.tasks.history import JobHistory


def run_command(task: Any, options: Namespace) -> int:
    requested_jobs = set(resolve_jobs(task))
    with use_freshness_cache():
        for history in load_pipeline_histories(task):
            if options.json or history.flow.job in requested_jobs or history.state not in ("done", "not started"):
                print_reports([build_report(history, options.stacks)], options.json, _format_report)
            else:
                print_line(f"{history.flow.job}: {describe_job_state(history)}")
    return 0


def build_report(history: JobHistory, include_stacks: bool = False) -> dict[str, Any]:
    error_message = history.journal.error
    last_failure = None
    if history.state != "done" and (step_and_failure := history.find_last_failure()):
        step_name, failure = step_and_failure
        error_message = error_message or str(failure)
        last_failure = {"step": step_name, "partition": failure.partition, "message": failure.message}
    return {
        "job": str(history.flow.job),
        "state": describe_job_state(history),
        "outputs": {
            str(output): output.load_complete_manifest() is not None for output in history.flow.outputs.values()
        },
        "note": format_keep_finished_notice(history.flow),
        "steps": [
            {
                "name": step.entry.name,
                "state": step.state,
                "reason": step.entry.reason,
                "partitions": step.partition_states,
                "failed_attempts": sum(map(len, step.failures.values())),
            }
            for step in history.steps
        ],
        "running": list(_iter_running_attempts(history, include_stacks)),
        "error": error_message,
        "last_failure": last_failure,
    }


def _iter_running_attempts(history: JobHistory, include_stacks: bool) -> Iterator[dict[str, Any]]:
    for entry in (step.entry for step in history.steps if history.state in ("running", "failed") and not step.summary):
        for attempt in read_running_attempts(history.root, entry.directory, entry.fingerprint, include_stacks):
            elapsed_seconds = round(time.time() - attempt.started, 1)
            yield {"step": entry.name, "seconds": elapsed_seconds, **msgspec.structs.asdict(attempt)}


def _format_uncommitted_partitions(partition_states: list[str]) -> str:
    """Format the uncommitted indices in `partition_states`, as in "failed partitions: 1; pending partitions: 2-5"."""
    descriptions = []
    for uncommitted_state in "failed", "pending":
        indices = [index for index, state in enumerate(partition_states) if state == uncommitted_state]
        if indices:
            descriptions.append(f"{uncommitted_state} partitions: {format_ranges(indices)}")
    return "; ".join(descriptions)


def _format_report(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['job']}: {report['state']}"
    rows: list[list[object]] = [["step", "state", "committed", "failed attempts", ""]]
    for step in report["steps"]:
        states = step["partitions"]
        committed = f"{states.count('committed')} of {len(states)}" if states else "-"
        uncommitted = _format_uncommitted_partitions(states)
        rows.append([step["name"], step["state"], committed, step["failed_attempts"], uncommitted])
    if report["steps"]:
        yield from format_table(rows)
    for attempt in report["running"]:
        duration, label = format_duration(attempt["seconds"]), f"{attempt['step']} partition {attempt['partition']}"
        yield f"  running: {label}, for {duration}, on {attempt['worker']}, reading {attempt['input']}"
        if attempt["stack"]:
            yield textwrap.indent(attempt["stack"], "  ")
    for output, is_complete in report["outputs"].items():
        yield f"  output {output}: {'present' if is_complete else 'not published'}"
    if report["note"]:
        yield f"  {report['note']}"
    if report["error"]:
        yield f"\nLast failure:\n{textwrap.indent(report['error'], '  ')}"
    if report["last_failure"]:
        yield "\n`mrflow replay --pdb`, with the same arguments, runs that partition in the debugger."
