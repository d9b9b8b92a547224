"""Step progress on stderr: progress bars on a terminal, and log lines otherwise."""

from __future__ import annotations

import sys
import threading
import time
from typing import TYPE_CHECKING

from mrflow.cli.formatting import print_error
from mrflow.driver.progress import StepProgress

if TYPE_CHECKING:
    import rich.progress

_REPORT_INTERVAL_SECONDS = 10


class LineProgressDisplay:
    """A progress listener that prints a line when a step starts, periodically while it runs, and when it finishes."""

    def __init__(self) -> None:
        self._last_print_times: dict[int, float] = {}  # Keyed by the `id` of each step's `StepProgress`.

    def __call__(self, progress: StepProgress) -> None:
        label = f"{progress.job_name} {progress.name}"
        last_print_time = self._last_print_times.get(id(progress))
        if progress.is_finished:
            self._last_print_times.pop(id(progress), None)
            if progress.partition_count:
                print_error(f"{label}: done, {progress}, {time.monotonic() - progress.start_time:.1f} s")
        elif last_print_time is None or time.monotonic() - last_print_time > _REPORT_INTERVAL_SECONDS:
            print_error(f"{label}: {progress} ({progress.reason})")
            self._last_print_times[id(progress)] = time.monotonic()

    def close(self) -> None:
        pass


class BarProgressDisplay:
    """A progress listener that draws a bar for each step.

    Only the running step's bar is refreshed. A finished bar is printed once, so a job with many steps scrolls.
    """

    def __init__(self) -> None:
        self._bar: rich.progress.Progress | None = None
        self._current_progress: StepProgress | None = None
        self._job_name = ""
        self._lock = threading.Lock()

    def __call__(self, progress: StepProgress) -> None:
        with self._lock:  # The heartbeat thread also calls this listener.
            self._update_bar(progress)

    def _update_bar(self, progress: StepProgress) -> None:
        if self._current_progress is not progress:
            self.close()
            if progress.job_name != self._job_name:
                self._job_name = progress.job_name
                print_error(progress.job_name)
            self._bar, self._current_progress = _create_bar(), progress
            self._bar.add_task(progress.name, details="", count="")
            self._bar.start()
        assert self._bar
        if progress.partition_count:
            completed, total = progress.committed_count, progress.partition_count
            count, details = f"{completed}/{total}", _format_details(progress)
        else:  # A step with no partitions is drawn as a full bar.
            completed, total = progress.committed_count or 1, 1
            count, details = "", "no merge needed"
        self._bar.update(self._bar.task_ids[0], completed=completed, total=total, count=count, details=details)
        if progress.is_finished:
            self.close()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return LineProgressDisplay, ()  # A Luigi child process that is not forked prints lines instead.

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = self._current_progress = None


def _create_bar() -> rich.progress.Progress:
    # Deferred to save start-up time when stderr is not a terminal.
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    return Progress(
        TextColumn("  {task.description:<14}"),
        BarColumn(14),
        TextColumn("{task.fields[count]:>9}"),
        TimeElapsedColumn(),
        TextColumn("{task.fields[details]}"),
        console=Console(stderr=True),
        refresh_per_second=2,
        redirect_stdout=sys.stdout.isatty(),
    )


def _format_details(progress: StepProgress) -> str:
    details = []
    if progress.computed_count:
        elapsed_seconds = time.monotonic() - progress.start_time
        details.append(f"{_abbreviate_number(progress.record_count / elapsed_seconds)} records/s")
    if progress.running_attempts and time.time() - progress.running_attempts[0].started > _REPORT_INTERVAL_SECONDS:
        details.append(progress.running_attempts[0].format_age())
    if progress.reused_count:
        details.append(f"{progress.reused_count} reused")
    if progress.failed_attempt_count:
        details.append(f"{progress.failed_attempt_count} failed")
    return ", ".join(details)


def _abbreviate_number(number: float) -> str:
    if number >= 1e6:
        return f"{number / 1e6:.1f}M"
    if number >= 1e4:
        return f"{number / 1e3:.0f}k"
    return f"{number:.0f}"
