"""The backend that runs attempts in the driver process, for debuggers and tests."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mrflow.cluster.base import AttemptRequest, AttemptResult, AttemptStatus
from mrflow.dependencies import cache_tracking
from mrflow.fingerprint.hasher import compute_shallow_digest, has_digest
from mrflow.fingerprint.packages import is_user_file
from mrflow.fingerprint.variables import VariableSnapshot, ignore_inline_mutation
from mrflow.worker.attempt import PartitionProgram, get_worker_name, run_and_commit
from mrflow.worker.failures import AttemptFailure, AttemptInterrupted, format_timeout_message, interrupted_thread_ids
from mrflow.worker.stack_traces import format_thread_stack


class InlineBackend:
    """A synchronous backend for a single thread. An attempt blocks the thread, so SIGALRM enforces its timeout."""

    def __init__(self) -> None:
        self._programs: list[PartitionProgram[Any]] = []
        self._pending_request: AttemptRequest | None = None
        self._active_attempts: list[AttemptStatus] = []
        self._thread_id = threading.get_ident()

    @contextmanager
    def open_phase(self, program: PartitionProgram[Any], sentinel_path: str) -> Iterator[None]:
        """Set up this process as a worker would for `program`, and restore the process state on exit."""
        with ExitStack() as exit_stack:
            _apply_global_bindings(program, exit_stack)
            exit_stack.callback(_restore_environment, dict(os.environ))
            exit_stack.callback(_restore_imports, list(sys.path), set(sys.modules))
            program.tracking_spec.resolver.environment = dict(os.environ)
            cache_tracking.invalidate_stale_caches(program.tracking_spec.resolver)
            self._programs.append(program)
            exit_stack.callback(self._programs.pop)
            yield

    def has_capacity(self, pending_count: int) -> bool:
        return self._pending_request is None

    def submit_attempt(self, request: AttemptRequest) -> None:
        self._pending_request = request

    def wait_for_result(self) -> AttemptResult | None:
        assert self._pending_request
        request, self._pending_request = self._pending_request, None
        time.sleep(request.delay_seconds)
        program = self._programs[-1]
        self._active_attempts = [AttemptStatus(request, get_worker_name(), time.time())]
        try:
            with _enforce_timeout(program.settings.timeout):
                outcome = run_and_commit(program, request.partition)
        finally:
            self._active_attempts = []
        if isinstance(outcome, AttemptFailure) and outcome.was_interrupted:
            outcome.message, outcome.input = (
                format_timeout_message(program.settings.timeout or 0),
                request.partition.describe_input(),
            )
        return AttemptResult(request, outcome)

    def list_active_attempts(self) -> list[AttemptStatus]:
        return self._active_attempts

    def get_stack_trace(self, request: AttemptRequest) -> str:
        return format_thread_stack(self._thread_id)

    def cancel_attempt(self, request: AttemptRequest, force: bool) -> None:
        self._pending_request = None

    def close(self) -> None:
        pass


@contextmanager
def _enforce_timeout(timeout_seconds: float | None) -> Iterator[None]:
    """Interrupt the block after `timeout_seconds`. This works only in the main thread, which receives signals."""
    if timeout_seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_alarm(*_: object) -> None:
        interrupted_thread_ids.add(threading.get_ident())
        raise AttemptInterrupted

    previous_handler = signal.signal(signal.SIGALRM, handle_alarm)
    signal.setitimer(signal.ITIMER_REAL, timeout_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def _apply_global_bindings(program: PartitionProgram[Any], exit_stack: ExitStack) -> None:
    """Set global variables to the values captured with the functions of `program`, until `exit_stack` closes."""
    for serialized_function in program.serialized_functions:
        for binding in [*serialized_function.bindings, *serialized_function.driver_metadata.script_bindings]:
            if not binding.is_luigi_parameter and (restore_value := binding.set_value_if_different()):
                exit_stack.callback(restore_value)
        for variable in serialized_function.driver_metadata.variables:
            if has_digest(variable.namespace, variable.name, variable.get_current_value(), variable.digest):
                exit_stack.callback(_ignore_mutation_if_changed, variable)


def _ignore_mutation_if_changed(variable: VariableSnapshot) -> None:
    if (current_digest := compute_shallow_digest(variable.get_current_value())) != variable.digest:
        ignore_inline_mutation(variable, current_digest)


def _restore_environment(saved_variables: dict[str, str]) -> None:
    for name in os.environ.keys() - saved_variables.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in saved_variables.items() if os.environ.get(name) != value})


def _restore_imports(saved_path: list[str], saved_modules: set[str]) -> None:
    """Reset `sys.path` to `saved_path`, and unload the user modules that were imported from added directories.

    If those modules stayed loaded, the next fingerprint would differ from the previous one.
    """
    added_prefixes = tuple(os.path.join(os.path.abspath(entry), "") for entry in sys.path if entry not in saved_path)
    sys.path[:] = saved_path
    for name in sys.modules.keys() - saved_modules if added_prefixes else ():
        file = getattr(sys.modules[name], "__file__", None)
        if file and os.path.abspath(file).startswith(added_prefixes) and is_user_file(file):
            del sys.modules[name]
