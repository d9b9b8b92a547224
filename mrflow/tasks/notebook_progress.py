"""The progress of actions in a Jupyter notebook."""

from __future__ import annotations

import html
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mrflow.driver.progress import StepProgress
from mrflow.driver.run_context import RunContext

_UPDATE_INTERVAL_SECONDS = 0.2


class _ProgressBar:
    """A progress listener that shows the running step in one output of the cell."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._next_update_time = 0.0

    def __call__(self, progress: StepProgress) -> None:
        if time.monotonic() < self._next_update_time:
            return
        self._next_update_time = time.monotonic() + _UPDATE_INTERVAL_SECONDS
        text = f"{progress.job_name} {progress.name}: {progress}"
        bar = f'<progress value="{progress.committed_count}" max="{max(1, progress.partition_count)}"></progress>'
        content = {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}
        if self._handle is None:
            self._handle = sys.modules["IPython.display"].display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)

    def clear_output(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": "", "text/html": ""}, raw=True)


@contextmanager
def show_notebook_progress() -> Iterator[None]:
    """Show a progress bar while the block runs steps, if this process is a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    if not hasattr(shell, "kernel"):
        yield
        return
    bar, listeners = _ProgressBar(), RunContext.get_current().listeners
    listeners.append(bar)
    try:
        yield
    finally:
        listeners.remove(bar)
        bar.clear_output()
