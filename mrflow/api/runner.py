"""`run`: the execution of a Luigi task from Python."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import luigi
import luigi.scheduler
import luigi.worker

from mrflow.api.job import Job
from mrflow.counters import Counters
from mrflow.errors import MissingInputError, MrflowError, UsageError, redact_credentials
from mrflow.tasks import sessions
from mrflow.tasks.config import load_settings, setting_overrides
from mrflow.tasks.monkeypatches import get_tasks_by_status
from mrflow.tasks.ownership import format_task_name
from mrflow.tasks.targets import Files

_run_lock = threading.RLock()  # A process has one current run.


def run(task: luigi.Task, **settings: Any) -> Counters | None:
    """Run `task` and everything that it requires, and return its counters if it is a `Job`.

    `settings` override the `[mrflow]` configuration, as in `run(task, memory="2GB")`. Any thread may call this, and
    concurrent calls run one at a time. It uses no `luigid`.

    Raises:
        MrflowError: A task failed, or an input is missing.
    """
    if not isinstance(task, luigi.Task):
        raise UsageError(f"run() needs an instance of a Luigi task, such as Report(day=...), got {task!r}.")
    if sessions.active_session.get() is not None:
        raise UsageError("flow() must have no side effects, so it cannot call run(). Return the task from requires().")
    token = setting_overrides.set(setting_overrides.get() | settings)
    try:
        load_settings()
        with _run_lock:
            _run_worker(task)
            return task.counters() if isinstance(task, Job) else None
    except MrflowError as error:
        raise error.to_script_error() from error.__cause__
    except Exception as error:
        raise _wrap_error(task, error) from error
    finally:
        setting_overrides.reset(token)


def _wrap_error(task: luigi.Task, error: Exception) -> MrflowError:
    return MrflowError(redact_credentials(f"{format_task_name(task)} failed: {type(error).__name__}: {error}"))


def _run_worker(task: luigi.Task) -> None:
    scheduler = luigi.scheduler.Scheduler(prune_on_get_work=True, record_task_history=False)
    options = {"no_install_shutdown_handler": True, "keep_alive": False}
    with _collect_errors() as errors, luigi.worker.Worker(scheduler=scheduler, **options) as worker:
        worker.add(task)
        worker.run()
    for failed_task, error in errors:
        if isinstance(error, MrflowError):
            raise error
        raise _wrap_error(failed_task, error) from error
    tasks_by_status = get_tasks_by_status(worker)
    for unchecked_task in tasks_by_status["scheduling_error"]:
        try:
            unchecked_task.complete()  # Luigi keeps only the text of its exception.
        except MrflowError:
            raise
        except Exception as error:
            raise _wrap_error(unchecked_task, error) from error
    for missing_task in (pending for pending in tasks_by_status["still_pending_ext"] if pending.run is None):
        if isinstance(missing_task, Files):
            raise MissingInputError(redact_credentials(missing_task.pattern))
        raise MrflowError(f"{format_task_name(task)} requires {format_task_name(missing_task)}, which is missing.")
    if task not in tasks_by_status["already_done"] and not task.complete():
        raise MrflowError(
            f"{format_task_name(task)} is not complete after its run. Its run() must create its output()."
        )


@contextmanager
def _collect_errors() -> Iterator[list[tuple[luigi.Task, Exception]]]:
    errors: list[tuple[luigi.Task, Exception]] = []
    thread_id = threading.get_ident()

    def record_error(task: luigi.Task, error: Exception) -> None:
        if threading.get_ident() == thread_id:
            errors.append((task, error))

    events = luigi.Event.FAILURE, luigi.Event.BROKEN_TASK
    for event in events:
        luigi.Task.event_handler(event)(record_error)
    try:
        yield errors
    finally:
        for event in events:
            luigi.Task.remove_event_handler(event, record_error)
