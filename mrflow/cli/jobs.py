"""Resolution of the command-line task to the jobs and steps that a subcommand operates on."""

from __future__ import annotations

import luigi
from luigi.tools.range import RangeBase

from mrflow.api.job import Job
from mrflow.errors import MrflowError, UsageError
from mrflow.plan.graph import topological_sort
from mrflow.tasks.flow_coroutine import Flow
from mrflow.tasks.freshness import allow_cache_writes
from mrflow.tasks.history import JobHistory, StepHistory


def list_tasks(task: luigi.Task) -> list[luigi.Task]:
    """Return `task` and its transitive dependencies, in topological order."""
    return list(topological_sort([task], lambda node: node.deps()))


def collect_jobs(task: luigi.Task) -> list[Job]:
    """Return the jobs among `task` and its transitive dependencies, in topological order."""
    return [node for node in list_tasks(task) if isinstance(node, Job)]


def resolve_jobs(task: luigi.Task) -> list[Job]:
    """Return `[task]` if it is a job, or else the jobs that it requires, as for a wrapper or range task."""
    if isinstance(task, Job):
        return [task]
    jobs = collect_jobs(task)
    if not jobs and isinstance(task, RangeBase):
        raise UsageError(f"{task.task_family} has no work left, so it requires no job. Specify the job directly.")
    if not jobs:
        raise UsageError(f"{task.task_family} is not an mrflow job, and does not depend on one.")
    return jobs


def load_histories(task: luigi.Task) -> list[JobHistory]:
    return list(map(load_history, resolve_jobs(task)))


def load_history(job: Job) -> JobHistory:
    return JobHistory(Flow(job, write_cache=False))


def load_pipeline_histories(task: luigi.Task) -> list[JobHistory]:
    """Return the histories of `task` and of all the jobs that it requires, in topological order."""
    return list(map(load_history, collect_jobs(task) or resolve_jobs(task)))


def describe_job_state(history: JobHistory) -> str:
    """Return the state of the job's last run, or "out of date" if it succeeded and the job must run again."""
    token = allow_cache_writes.set(False)
    try:
        return "out of date" if history.state == "done" and not history.flow.job.complete() else history.state
    except MrflowError:
        return "cannot be checked"
    finally:
        allow_cache_writes.reset(token)


def load_single_history(task: luigi.Task) -> JobHistory:
    """Return the history of the job that `task` resolves to. Raise `UsageError` if it resolves to several."""
    history, *other_histories = load_histories(task)
    if other_histories:
        job_count = len(other_histories) + 1
        raise UsageError(f"{task.task_family} requires {job_count} jobs. Specify one, such as {history.flow.job}.")
    return history


def get_step(history: JobHistory, step_name: str) -> StepHistory:
    steps = {step.entry.name: step for step in history.steps}
    if step_name not in steps:
        hint = f"Its steps are: {', '.join(steps)}." if steps else f"It has no run in {history.root}."
        raise UsageError(f"{history.flow.job.task_family} has no step {step_name!r}. {hint}")
    return steps[step_name]
