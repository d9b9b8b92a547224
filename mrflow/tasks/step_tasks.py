"""The Luigi tasks that run a job's steps. mrflow creates them, and Luigi shows them in its summary and events."""

from __future__ import annotations

import functools
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import luigi

from mrflow.batch.fork_safety import is_safe_to_fork
from mrflow.cluster.backends import import_dask_backend
from mrflow.driver.progress import StepProgress
from mrflow.driver.run_context import RunContext
from mrflow.errors import MainThreadError, MrflowError
from mrflow.plan.steps import Step
from mrflow.storage.layout import get_summary_path
from mrflow.storage.metadata_files import compute_digest
from mrflow.tasks.freshness import FreshnessCache, use_freshness_cache
from mrflow.tasks.job_execution import JobExecution
from mrflow.tasks.monkeypatches import (
    disable_forking_if,
    propagate_to_children,
    trigger_subclass_handlers,
    wrap_worker_method,
)
from mrflow.tasks.targets import FileTarget

_REPORT_INTERVAL_SECONDS = 0.5
FAILURE_EVENTS = luigi.Event.FAILURE, luigi.Event.PROCESS_FAILURE, luigi.Event.TIMEOUT


class ConciseFailureMixin:
    """A task mixin that reports an `MrflowError` to Luigi without a traceback, because its message is sufficient."""

    def on_failure(self, exception: BaseException) -> Any:
        base: Any = super()
        return str(exception) if isinstance(exception, MrflowError) else base.on_failure(exception)


def _make_job_property(name: str) -> Any:
    return property(lambda step: getattr(step.owner, name))


class StepTask(ConciseFailureMixin, luigi.Task):
    """The base class of the tasks that each run one step of a job.

    The task ID is unique to one run, so `luigid` never treats the task as done, failed or running because of another
    run. The task has its job's priority, resources, timeouts and retry policy.

    Args:
        name: The step's name in the job, as `mrflow plan` prints it.
        stamp: A digest of the step's fingerprint, the work directory and the run, which makes the task ID unique.
        job: The task ID of the job.
        fingerprint: The digest of the step's code and input.
        recipe: The job's module, family and parameters as JSON, from which an assistant worker loads the job.
    """

    task_namespace = "mrflow"

    name = luigi.Parameter()
    stamp = luigi.Parameter()
    job = luigi.Parameter(significant=False)
    fingerprint = luigi.Parameter(significant=False)
    recipe = luigi.Parameter(significant=False, visibility=luigi.parameter.ParameterVisibility.HIDDEN)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # An assistant worker has not loaded the job. The attribute transfers the job to a spawned child process.
        self.owner = RunContext.get_current().jobs.get(self.job) or luigi.task_register.load_task(
            *json.loads(self.recipe)
        )

    @staticmethod
    def from_step(execution: JobExecution, step: Step) -> StepTask:
        job = execution.job
        run_token = compute_digest(
            step.fingerprint, execution.flow.settings.work_dir.url, RunContext.get_current().run_id
        )[:12]
        serialized_job = json.dumps([job.task_module, job.task_family, job.to_str_params()])
        return _TASK_CLASSES[step.step_type](step.name, run_token, job.task_id, step.fingerprint, serialized_job)

    # The job's scheduling policies apply to its steps.
    priority = _make_job_property("priority")
    resources = _make_job_property("resources")
    worker_timeout = _make_job_property("worker_timeout")
    retry_count = _make_job_property("retry_count")
    disable_hard_timeout = _make_job_property("disable_hard_timeout")
    disable_window = _make_job_property("disable_window")
    owner_email = _make_job_property("owner_email")

    def process_resources(self) -> Any:
        return self.owner.process_resources()

    def trigger_event(self, event: Any, *arguments: Any, **options: Any) -> None:
        """Trigger `event`, and forward a failure to the job. Concurrent step failures are forwarded only once."""
        if event not in FAILURE_EVENTS:
            return super().trigger_event(event, *arguments, **options)  # type: ignore[no-any-return]
        if event != luigi.Event.FAILURE:  # The step's process died before it could record the failure.
            JobExecution.get_or_create(self.owner).record_failure(str(arguments[1]), reload_journal=True)
        trigger_subclass_handlers(self, StepTask, event, *arguments)
        if self._is_first_to_fail():
            self.owner.trigger_event(event, self.owner, *arguments[1:], **options)
        return None

    def on_failure(self, exception: BaseException) -> Any:
        return self.owner.on_failure(exception) if self._is_first_to_fail() else super().on_failure(exception)

    def _is_first_to_fail(self) -> bool:
        with suppress(OSError):  # If the disk is full, a duplicate report is better than none.
            return RunContext.get_current().claim_first_failure(self.job, self.name)
        return True

    def _resolve_step(self) -> tuple[JobExecution, Step]:
        execution = JobExecution.get_or_create(self.owner)
        return execution, execution.get_step(self.fingerprint)

    def requires(self) -> list[StepTask]:
        return self._upstream_tasks

    @functools.cached_property
    def _upstream_tasks(self) -> list[StepTask]:
        """The upstream tasks. They are cached, because Luigi's summary reads them after the flow has been closed."""
        execution, step = self._resolve_step()
        return [StepTask.from_step(execution, upstream) for upstream in step.upstream]

    def output(self) -> FileTarget:
        execution, step = self._resolve_step()
        return FileTarget.from_location(
            execution.flow.settings.work_dir / get_summary_path(step.directory, step.fingerprint)
        )

    def run(self) -> None:
        execution, step = self._resolve_step()
        self._last_report_time = 0.0
        RunContext.get_current().listeners.append(self._report_progress)
        try:
            execution.run_step(step)
        finally:
            RunContext.get_current().listeners.remove(self._report_progress)

    def _report_progress(self, progress: StepProgress) -> None:
        """Send `progress` to Luigi. Reports are rate-limited, because each one is a call to the scheduler."""
        task: Any = self
        if task.set_status_message and (
            progress.is_finished or time.monotonic() - self._last_report_time > _REPORT_INTERVAL_SECONDS
        ):
            self._last_report_time = time.monotonic()
            task.set_progress_percentage(
                100 * progress.committed_count // progress.partition_count if progress.partition_count else 100
            )
            task.set_status_message(f"{progress.job_name} {progress.name}: {progress} ({progress.reason})")


class Map(StepTask):
    """A step that reads input splits, applies the narrow operations, and spills their output into buckets.

    Its parameters are those of `StepTask`: `name`, `stamp`, `job`, `fingerprint` and `recipe`.
    """


class SpillMerge(StepTask):
    """A step that merges the spills of each map partition into one block.

    Its parameters are those of `StepTask`: `name`, `stamp`, `job`, `fingerprint` and `recipe`.
    """


class Shuffle(StepTask):
    """A step that measures the buckets, and merges blocks if a reducer would read more than `merge_factor` of them.

    Its parameters are those of `StepTask`: `name`, `stamp`, `job`, `fingerprint` and `recipe`.
    """


class Reduce(StepTask):
    """A step that groups the records of one shuffle by key, and applies the downstream operations.

    Its parameters are those of `StepTask`: `name`, `stamp`, `job`, `fingerprint` and `recipe`.
    """


class Cogroup(StepTask):
    """A step that groups the records of several inputs by key, and applies the downstream operations.

    Its parameters are those of `StepTask`: `name`, `stamp`, `job`, `fingerprint` and `recipe`.
    """


_TASK_CLASSES = {cls.__name__: cls for cls in StepTask.__subclasses__()}


def run_job(job: luigi.Task) -> Iterator[list[StepTask]]:
    RunContext.get_current().jobs[job.task_id] = job
    execution = JobExecution.get_or_create(job)
    for steps in execution.iter_step_batches():
        yield [StepTask.from_step(execution, step) for step in steps]


@contextmanager
def _enter_scheduling(worker: Any) -> Iterator[None]:
    with use_freshness_cache(_get_freshness_cache(worker)):
        yield


@contextmanager
def _enter_run(worker: Any) -> Iterator[None]:
    run = RunContext.get_current()
    if worker.worker_processes > 1 and run.jobs:
        import_dask_backend()  # Import it once, instead of in each child process.
    # Luigi's summary recurses through a chain of tasks that did not run, such as a failed backfill's.
    sys.setrecursionlimit(max(sys.getrecursionlimit(), len(run.jobs) + 500))
    _get_freshness_cache(worker).mark_jobs_running()
    with run.enter_scope(), use_freshness_cache(_get_freshness_cache(worker)):
        yield


def _get_freshness_cache(worker: Any) -> FreshnessCache:
    cache: FreshnessCache = vars(worker).setdefault("mrflow_freshness_cache", FreshnessCache())
    return cache


@contextmanager
def _explain_signal_error(worker: Any) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "main thread" not in str(error):
            raise
        raise MainThreadError(
            "luigi.build installs a signal handler, so it works only in the main thread. Call mrflow.run(task) instead."
        ) from error


wrap_worker_method("__init__", _explain_signal_error)
wrap_worker_method("add", _enter_scheduling)
wrap_worker_method("run", _enter_run)
disable_forking_if(lambda task: isinstance(task, ConciseFailureMixin) and not is_safe_to_fork())
propagate_to_children(RunContext.get_current)
