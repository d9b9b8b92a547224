"""Periodic reporting of running attempts to progress listeners, the log, and a snapshot file for `mrflow status`."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mrflow.cluster.base import Backend
from mrflow.driver.progress import RunningAttempt, StepProgress
from mrflow.driver.run_context import RunContext
from mrflow.filesystem.path import Location
from mrflow.log import logger
from mrflow.storage.layout import get_running_attempts_path, get_stack_request_path
from mrflow.storage.lock import OwnerProcess
from mrflow.storage.metadata_files import Document, load_document, save_document

_HEARTBEAT_INTERVAL_SECONDS = 1.0
_LOG_INTERVAL_SECONDS = 25
_STACK_REQUEST_TIMEOUT_SECONDS = 15


class AttemptSnapshot(Document):
    owner: OwnerProcess
    attempts: list[RunningAttempt]


@contextmanager
def emit_heartbeats(work_directory: Location, progress: StepProgress, backend: Backend) -> Iterator[None]:
    """Report the active attempts of `backend` periodically while the block runs.

    Progress and snapshots each have a thread, because both the driver's main thread and the storage can hang.
    """
    step, run, stop_event = progress.step, RunContext.get_current(), threading.Event()
    snapshot_file = work_directory / get_running_attempts_path(step.directory, step.fingerprint)
    request_file = work_directory / get_stack_request_path(step.directory, step.fingerprint)
    saved_attempts: list[RunningAttempt] | None = None

    def list_attempts(include_stacks: bool) -> list[RunningAttempt]:
        statuses = sorted(
            (status for status in backend.list_active_attempts() if status.has_started or status.is_worker_suspended),
            key=lambda status: status.start_time,
        )
        return [
            RunningAttempt(
                partition=status.request.partition.index,
                started=status.start_time,
                worker=status.worker,
                input=status.request.partition.describe_input(),
                stack=backend.get_stack_trace(status.request) if include_stacks else "",
            )
            for status in statuses
        ]

    def report_progress() -> None:
        last_log_time = time.monotonic()
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            progress.running_attempts = list_attempts(include_stacks=False)
            run.notify_listeners(progress)
            if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                logger.info("%s %s: %s", progress.job_name, progress.name, progress)

    def write_snapshots() -> None:
        nonlocal saved_attempts
        while not stop_event.wait(_HEARTBEAT_INTERVAL_SECONDS):
            attempts = list_attempts(include_stacks=False)
            with suppress(OSError):  # The attempts will hit the same storage error, and report it.
                has_stack_request = request_file.get_info() is not None
                if has_stack_request or attempts != saved_attempts:
                    saved_attempts = attempts
                    snapshot = AttemptSnapshot(
                        owner=OwnerProcess.from_pid(os.getpid()), attempts=list_attempts(has_stack_request)
                    )
                    save_document(snapshot_file, snapshot)
                if has_stack_request:
                    request_file.remove()

    threads = [threading.Thread(target=target, daemon=True) for target in (report_progress, write_snapshots)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
        progress.running_attempts = []
        if saved_attempts is not None:
            with suppress(OSError):
                snapshot_file.remove()


def read_running_attempts(
    work_directory: Location, step_directory: str, fingerprint: str, include_stacks: bool
) -> list[RunningAttempt]:
    """Return the running attempts of a step whose driver is another process.

    If `include_stacks` is set, write a request file, which the driver handles at its next heartbeat.
    """
    snapshot_file = work_directory / get_running_attempts_path(step_directory, fingerprint)
    request_file = work_directory / get_stack_request_path(step_directory, fingerprint)
    snapshot = load_document(snapshot_file, AttemptSnapshot)
    if snapshot is None or snapshot.owner.is_dead():
        return []
    if include_stacks:
        request_file.write(b"", durable=False)
        deadline = time.monotonic() + _STACK_REQUEST_TIMEOUT_SECONDS
        while request_file.get_info() and snapshot_file.get_info() and time.monotonic() < deadline:
            time.sleep(0.05)
        request_file.remove()
        snapshot = load_document(snapshot_file, AttemptSnapshot)
    return snapshot.attempts if snapshot else []
