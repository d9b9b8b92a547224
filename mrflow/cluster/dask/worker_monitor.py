"""Monitoring and cancellation of attempts. Local workers accept signals, but shared workers accept only RPCs."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
from distributed import Client

from mrflow.cluster.dask import entry_point
from mrflow.cluster.local import local_cluster, worker_status
from mrflow.worker.attempt import get_worker_name
from mrflow.worker.stack_traces import extract_attempt_stack

_RPC_TIMEOUT_SECONDS = 1.5
_STACK_DUMP_WAIT_SECONDS = 0.2


class WorkerActivity(NamedTuple):
    key: str  # The key of the running attempt, or empty if the worker is known to be idle.
    start_time: float
    worker_name: str
    is_suspended: bool = False


class WorkerMonitor:
    """A monitor for a shared cluster's workers, which send an event when an attempt starts and when it ends."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._activities: dict[str, WorkerActivity] = {}

    def record_activity(self, address: str, key: str, name: str) -> None:
        self._activities[address] = WorkerActivity(key, time.time(), name)

    def get_activity(self, address: str) -> WorkerActivity | None:
        return self._activities.get(address)

    def was_running(self, address: str, key: str) -> bool | None:
        """Return whether the lost worker at `address` was running attempt `key`, or None if that is unknown.

        A worker may die before its start event is sent.
        """
        return True if (activity := self.get_activity(address)) and activity.key == key else None

    def get_stack_trace(self, address: str, key: str) -> str:
        responses = _call_with_timeout(
            lambda: self._client.run(entry_point.get_attempt_stack_trace, key, workers=[address])
        )
        return str(responses[address]) if responses else ""

    def read_stack_dump(self, address: str) -> str:
        return ""

    def cancel_attempt(self, address: str, key: str, force: bool) -> None:
        responses = _call_with_timeout(lambda: self._client.run(entry_point.interrupt_attempt, key, workers=[address]))
        if force and not (responses and responses[address]):
            _call_with_timeout(lambda: self._client.restart_workers([address]))


class LocalWorkerMonitor(WorkerMonitor):
    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._directory = local_cluster.ensure_private_directory()

    def get_activity(self, address: str) -> WorkerActivity | None:
        if (status := worker_status.read_status(self._directory, address)) is None:
            return None
        is_suspended = False
        with suppress(psutil.Error):
            is_suspended = psutil.Process(status.pid).status() == psutil.STATUS_STOPPED
        return WorkerActivity(status.key, status.start_time, get_worker_name(status.pid), is_suspended)

    def was_running(self, address: str, key: str) -> bool | None:
        return bool((activity := self.get_activity(address)) and activity.key == key)

    def get_stack_trace(self, address: str, key: str) -> str:
        """Return the stack trace of attempt `key`, from an RPC or else from a stack dump.

        A worker that is blocked in native code cannot respond to an RPC, but a signal still triggers a dump.
        """
        stack_trace = super().get_stack_trace(address, key)
        if stack_trace or (status := worker_status.read_status(self._directory, address)) is None:
            return stack_trace
        with suppress(OSError):
            os.truncate(worker_status.get_stack_dump_path(self._directory, status.pid), 0)
            if status.key == key:
                os.kill(status.pid, worker_status.STACK_DUMP_SIGNAL)
                time.sleep(_STACK_DUMP_WAIT_SECONDS)
        stack_trace = self.read_stack_dump(address)
        with suppress(OSError):
            os.truncate(worker_status.get_stack_dump_path(self._directory, status.pid), 0)
        return stack_trace

    def read_stack_dump(self, address: str) -> str:
        with suppress(FileNotFoundError):
            if status := worker_status.read_status(self._directory, address):
                return extract_attempt_stack(
                    worker_status.get_stack_dump_path(self._directory, status.pid).read_text(errors="replace")
                )
        return ""

    def cancel_attempt(self, address: str, key: str, force: bool) -> None:
        """Kill the worker at `address` if it is running attempt `key` or is suspended. The supervisor replaces it."""
        status, activity = worker_status.read_status(self._directory, address), self.get_activity(address)
        if status and activity and (status.key == key or activity.is_suspended):
            with suppress(ProcessLookupError):
                os.kill(status.pid, signal.SIGKILL)


def _call_with_timeout(send_request: Callable[[], Any]) -> Any:
    """Return the result of `send_request()`, or None if it raises or exceeds `_RPC_TIMEOUT_SECONDS`."""
    responses = []

    def store_response() -> None:
        with suppress(Exception):
            responses.append(send_request())

    thread = threading.Thread(target=store_response, daemon=True)
    thread.start()
    thread.join(_RPC_TIMEOUT_SECONDS)
    return responses[0] if responses else None
