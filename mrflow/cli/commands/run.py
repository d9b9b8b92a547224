"""The `mrflow run` subcommand: execution of a Luigi task, with progress and a summary."""

from __future__ import annotations

import gc
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import luigi

from mrflow.api.job import Job
from mrflow.cli.commands import plan
from mrflow.cli.formatting import format_traceback, print_error, print_line
from mrflow.cli.logging_setup import configure_logging
from mrflow.cli.progress import BarProgressDisplay, LineProgressDisplay
from mrflow.cli.run_summary import format_run_summary
from mrflow.commit.journal import RunReason
from mrflow.driver.run_context import RunContext
from mrflow.errors import MissingInputError, MrflowError, redact_credentials
from mrflow.tasks.monkeypatches import get_tasks_by_status
from mrflow.tasks.ownership import format_task_name
from mrflow.tasks.step_tasks import FAILURE_EVENTS, StepTask
from mrflow.tasks.targets import Files

_SCHEDULER_OPTIONS = ("scheduler_host", "scheduler_port", "scheduler_url")


def run_command(task: Any, options: Namespace) -> int:
    core_config = luigi.interface.core()
    configure_logging(options, core_config)
    RunContext.get_current().child_initializers.append(partial(_initialize_child_process, options))
    display = BarProgressDisplay() if sys.stderr.isatty() and core_config.workers == 1 else LineProgressDisplay()
    gc.freeze()  # Imported modules are never freed, so spare the garbage collector from traversing them at exit.
    with closing(display), _install_handlers(display):
        use_local_scheduler = core_config.local_scheduler or not _has_central_scheduler(options)
        tasks_by_status = _run_task(task, display, use_local_scheduler)
    executed_jobs = sorted((job for job in tasks_by_status["completed"] if isinstance(job, Job)), key=str)
    for job in executed_jobs:
        print_line("\n".join(format_run_summary(job, was_executed=True, single_line=len(executed_jobs) > 3)))
    if isinstance(task, Job) and task in tasks_by_status["already_done"]:
        print_line("\n".join(format_run_summary(task, was_executed=False, single_line=False)))
    for missing_dependency in tasks_by_status["still_pending_ext"]:
        if isinstance(missing_dependency, Files):
            print_error(MissingInputError(redact_credentials(missing_dependency.pattern)))
        else:
            print_error(f"{missing_dependency} is missing.")
    sys.stdout.flush()
    for display_name in sorted({_get_display_name(failed_task) for failed_task in tasks_by_status["failed"]}):
        print_error(f"Failed: {display_name}")
    if _has_failures(tasks_by_status):
        return 1
    if blocked_tasks := sorted(tasks_by_status["not_run"], key=str):
        hint = f" It needs the resources {resources}." if (resources := blocked_tasks[0].process_resources()) else ""
        display_name = _get_display_name(blocked_tasks[0])
        print_error(f"Luigi's scheduler did not schedule {display_name}.{hint} Check its [resources] section.")
        return 1
    if task not in tasks_by_status["already_done"] and not task.complete():
        print_error(f"{task} ran, but is not complete. {_explain_incomplete_task(task)}")
        return 1
    if not isinstance(task, Job):
        print_line(f"{task} is complete.")
    return 0


def _get_display_name(task: Any) -> str:
    return format_task_name(task.owner if isinstance(task, StepTask) else task)


def _initialize_child_process(options: Namespace) -> None:
    configure_logging(options, luigi.interface.core())
    for event in FAILURE_EVENTS:
        luigi.Task.event_handler(event)(_print_failure)


def _print_failure(task: Any, error: BaseException | str) -> None:
    if isinstance(error, MrflowError):
        print_error(error)
    elif isinstance(error, str):
        print_error(f"{_get_display_name(task)}: {error}")
    else:
        print_error(f"{_get_display_name(task)} failed:\n{format_traceback(error)}")


def _run_task(
    task: Any, display: BarProgressDisplay | LineProgressDisplay, use_local_scheduler: bool
) -> dict[str, Any]:
    """Run `task` with `luigi.build` and return the tasks grouped by status.

    `luigi.build` returns if the central scheduler does not assign a task, so retry until `task` completes or fails.
    """
    last_message = ""
    while True:
        RunContext.get_current().listeners.append(display)
        result: Any = luigi.build([task], detailed_summary=True, local_scheduler=use_local_scheduler)
        tasks_by_status = get_tasks_by_status(result.worker)
        # Luigi also classifies a task whose yielded steps did not finish as an external dependency.
        tasks_by_status["still_pending_ext"] = {
            pending_task for pending_task in tasks_by_status["still_pending_ext"] if pending_task.run is None
        }
        if (
            use_local_scheduler
            or _has_failures(tasks_by_status)
            or task in tasks_by_status["completed"] | tasks_by_status["already_done"]
        ):
            return tasks_by_status
        message = _format_wait_message(task, tasks_by_status)
        if message != last_message:
            print_error(message)
            last_message = message
        time.sleep(1)


def _format_wait_message(task: Any, tasks_by_status: dict[str, Any]) -> str:
    running_tasks = sorted(map(str, tasks_by_status["run_by_other_worker"]))
    if running_tasks:
        return (
            f"Waiting for {running_tasks[0]}, which another worker is running. "
            "If that worker is dead, luigid releases the task in 2 minutes."
        )
    return (
        f"Waiting for luigid to release {task}. "
        "It does not assign a task that recently finished, is disabled, or requires an unavailable resource."
    )


def _explain_incomplete_task(task: Any) -> str:
    if not isinstance(task, Job):
        return "Its run() must create its output()."
    reasons = [
        step["reason"] for step in plan.build_report(task)["steps"] if step["why"] not in ("", RunReason.FIRST_RUN)
    ]
    if reasons:
        return f"Since the run started: {reasons[0]}."
    return "If it overrides run(), the override must `yield from super().run()`."


def _has_failures(tasks_by_status: dict[str, Any]) -> bool:
    return any(tasks_by_status[status] for status in ("failed", "scheduling_error", "still_pending_ext"))


def _has_central_scheduler(options: Namespace) -> bool:
    config = luigi.configuration.get_config()
    for name in _SCHEDULER_OPTIONS:
        alias = "default-" + name.replace("_", "-")
        if config.get("core", name, "") or config.get("core", alias, ""):
            return True
    return any(getattr(options.luigi, f"core_{name}") for name in _SCHEDULER_OPTIONS)


@contextmanager
def _install_handlers(display: BarProgressDisplay | LineProgressDisplay) -> Iterator[None]:
    """Handle SIGTERM and Luigi's failure events within the context. A failure closes `display` and is printed."""

    def handle_failure(task: Any, error: BaseException | str) -> None:
        display.close()
        _print_failure(task, error)

    previous_handler = signal.signal(signal.SIGTERM, _handle_sigterm)
    for event in FAILURE_EVENTS:
        luigi.Task.event_handler(event)(handle_failure)
    try:
        yield
    finally:
        for event in FAILURE_EVENTS:
            luigi.Task.remove_event_handler(event, handle_failure)
        signal.signal(signal.SIGTERM, previous_handler)


def _handle_sigterm(*_: object) -> None:
    raise KeyboardInterrupt  # The only exception that Luigi propagates.


def _reset_sigterm_handler() -> None:
    """Restore the default SIGTERM handler in a forked child process.

    Luigi terminates a timed-out task with SIGTERM, and would restart the task after a `KeyboardInterrupt`.
    """
    if signal.getsignal(signal.SIGTERM) is _handle_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_sigterm_handler)
