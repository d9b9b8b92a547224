"""The context of a run, which owns all state that has the lifetime of one driver."""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, ClassVar, Protocol

from mrflow.cluster.backends import BackendRegistry, get_private_directory
from mrflow.driver.progress import ProgressListener, StepProgress
from mrflow.filesystem.local import LocalLocation
from mrflow.log import logger
from mrflow.process import get_driver_id, get_driver_pid
from mrflow.storage.metadata_files import compute_digest


class Closeable(Protocol):
    def close(self) -> None: ...


class RunContext:
    """The state of one run, which starts and ends with Luigi's `Worker.run`.

    Actions outside a job belong to the next run. If none starts, their context is closed at process exit.
    """

    _current: ClassVar[RunContext | None] = None
    _sequence_numbers: ClassVar[Iterator[int]] = count()

    def __init__(self) -> None:
        self._sequence_number = next(self._sequence_numbers)
        self._start_time: float | None = None
        self.backends = BackendRegistry()
        self._claimed_keys: set[str] = set()
        self.listeners: list[ProgressListener] = []
        # Both are keyed by task id. Luigi rebuilds a yielded task from strings, which omit a job's private parameters.
        self.jobs: dict[str, Any] = {}
        self.executions: dict[str, Closeable] = {}
        # Called in a spawned Luigi child process, to recreate the state that a forked one would inherit.
        self.child_initializers: list[Callable[[], object]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the run so that unpickling it in a spawned child process makes it the current run there."""
        return _restore_run, (self._sequence_number, self._start_time, self.listeners, self.child_initializers)

    @classmethod
    def get_current(cls) -> RunContext:
        if cls._current is None:
            cls._current = cls()
        return cls._current

    @property
    def run_id(self) -> str:
        """The identifier of the run, which is equal in all of Luigi's child processes."""
        return f"{get_driver_id()}-{self._sequence_number}"

    @property
    def is_active(self) -> bool:
        return self._start_time is not None

    @property
    def start_time(self) -> float:
        return self._start_time or time.time()

    @contextmanager
    def enter_scope(self) -> Iterator[None]:
        """Start the run, and close it on exit. A nested call, from a task that calls `luigi.build`, joins the run."""
        if self.is_active:
            yield
            return
        self._close_executions()
        self._start_time = time.time()
        try:
            yield
        finally:
            self.close()

    def notify_listeners(self, progress: StepProgress) -> None:
        for listener in self.listeners:
            listener(progress)

    def claim_first_failure(self, job_id: str, step_name: str) -> bool:
        """Record that `step_name` failed. Return True if it is the first such step of `job_id` in any process."""
        marker_file = LocalLocation(str(get_private_directory() / f"failed-{compute_digest(self.run_id, job_id)}"))
        with suppress(FileExistsError):
            marker_file.write(step_name.encode(), exclusive=True, durable=False)
        return marker_file.read() == step_name.encode()

    def claim_once(self, key: str) -> bool:
        """Return True for the first call with `key` in this run and process."""
        is_first = key not in self._claimed_keys
        self._claimed_keys.add(key)
        return is_first

    def warn_once(self, key: str, message: str) -> None:
        if self.claim_once(key):
            logger.warning("%s", message)

    def close(self) -> None:
        if get_driver_pid() != os.getpid():
            return
        RunContext._current = None
        self._close_executions()
        self.backends.close()

    def _close_executions(self) -> None:
        while self.executions:
            self.executions.popitem()[1].close()


def _restore_run(
    sequence_number: int,
    start_time: float | None,
    listeners: list[ProgressListener],
    initializers: list[Callable[[], object]],
) -> RunContext:
    run = RunContext.get_current()
    run._sequence_number, run._start_time, run.listeners = sequence_number, start_time, listeners
    for initializer in initializers:
        initializer()
    return run


atexit.register(lambda: RunContext.get_current().close())
