"""The `mrflow plan` subcommand: a dry run that lists which steps would run and why."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from mrflow.api.job import Job
from mrflow.cli.formatting import format_table, print_reports
from mrflow.cli.jobs import collect_jobs, resolve_jobs
from mrflow.cli.run_summary import format_keep_finished_notice
from mrflow.commit.journal import Journal
from mrflow.driver.dry_run import plan_phases
from mrflow.errors import InputError, format_count
from mrflow.plan.steps import Step
from mrflow.tasks.flow_coroutine import Flow
from mrflow.tasks.freshness import allow_cache_writes, use_freshness_cache


def run_command(task: Any, options: Namespace) -> int:
    token = allow_cache_writes.set(False)
    try:
        with use_freshness_cache():
            is_complete = task.complete()
            if is_complete and not collect_jobs(task):  # A range task requires only its incomplete instances.
                report = {"job": str(task), "complete": True, "steps": [], "note": ""}
                print_reports([report], options.json, _format_report)
                return 0
            requested_jobs = resolve_jobs(task)
            jobs = [
                job for job in collect_jobs(task) if job in requested_jobs or (not is_complete and not job.complete())
            ]
            print_reports(map(build_report, jobs), options.json, _format_report)
    finally:
        allow_cache_writes.reset(token)
    return 1 if options.check and not is_complete else 0


def build_report(job: Job) -> dict[str, Any]:
    with closing(Flow(job, write_cache=False)) as flow:
        is_complete = job.complete()
        notice = ""
        required_steps = []
        try:
            required_steps = flow.run_until_blocked()
            if not flow.write_steps and not is_complete:
                notice = f"Later steps depend on the result of {required_steps[0].root.call}."
        except InputError as error:
            notice = str(error)
        if not is_complete and not notice:
            notice = _format_upstream_notice(job)
        journal = Journal.read(flow.settings.work_dir, job.task_id)
        pending_steps = [] if is_complete else flow.runner.list_pending_steps(required_steps)
        step_reports = [_build_step_report(flow, journal, step, step in pending_steps) for step in flow.steps.values()]
        if is_complete and not notice:
            notice = format_keep_finished_notice(flow)
    return {"job": str(job), "complete": is_complete, "steps": step_reports, "note": notice}


def _format_upstream_notice(job: Job) -> str:
    upstream_jobs = collect_jobs(job)[:-1]  # The last element is `job` itself.
    incomplete_jobs = [upstream_job for upstream_job in upstream_jobs if not upstream_job.complete()]
    if not incomplete_jobs:
        return ""
    return f"{incomplete_jobs[-1]} runs first, and may change this job's input."


def _build_step_report(flow: Flow, journal: Journal, step: Step, would_run: bool) -> dict[str, Any]:
    entry = journal.record_step(step, flow.get_changed_dependencies(step), force=True)
    phases = plan_phases(flow.runner, flow.settings, step, entry.previous_directories) if would_run else []
    return {
        "name": step.name,
        "kind": step.step_type,
        "does": entry.description if step.is_stage else "",
        "details": step.details if step.is_stage else [],
        "state": "would run" if would_run else "done",
        "why": entry.reason_code if would_run else "",
        "reason": entry.reason if would_run else "",
        "partitions": sum(len(phase.partitions) for phase in phases) if phases else None,
        "pending": sum(phase.pending_count for phase in phases) if phases else None,
    }


def _format_report(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['job']}: {_format_job_state(report)}"
    rows = [[step["name"], _format_step_state(step), step["reason"]] for step in report["steps"]]
    stage_number = 0
    for step, row in zip(report["steps"], format_table(rows, "    "), strict=True):
        if step["does"]:
            stage_number += 1
            yield f"  stage {stage_number}: {step['does']}"
            yield from (f"    | {line}" for line in step["details"])
        yield row
    if report["note"]:
        yield report["note"]


def _format_job_state(report: dict[str, Any]) -> str:
    if report["complete"]:
        return "complete"
    pending_steps = [step for step in report["steps"] if step["state"] != "done"]
    if pending_steps:
        return f"{format_count(len(pending_steps), 'step')} would run"
    return "not complete"


def _format_step_state(step_report: dict[str, Any]) -> str:
    if step_report["partitions"]:
        return f"{step_report['state']} {step_report['pending']} of {step_report['partitions']}"
    return str(step_report["state"])
