"""The backend that runs attempts on a local or shared Dask cluster."""

from __future__ import annotations

import os
import pickle
import queue
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import dask.config
from dask.system import CPU_COUNT
from distributed import Client, Future, KilledWorker, system
from distributed.client import done_callback

from mrflow.batch.pickling import dump_code
from mrflow.cluster.base import AttemptRequest, AttemptResult, AttemptStatus
from mrflow.cluster.dask.client import connect_to_scheduler, get_event_topic
from mrflow.cluster.dask.entry_point import AttemptMetadata, JobPayload, run_attempt
from mrflow.cluster.dask.worker_monitor import WorkerActivity, WorkerMonitor
from mrflow.cluster.local import local_cluster
from mrflow.config import Settings
from mrflow.durations import format_duration
from mrflow.errors import ClusterError
from mrflow.process import exit_if_orphaned, get_driver_pid
from mrflow.storage.commit_records import CommitRecord
from mrflow.worker.attempt import PartitionProgram
from mrflow.worker.failures import AttemptFailure

_RESULT_TIMEOUT_SECONDS = 10
_LOCAL_WORKER_TIMEOUT_SECONDS = 120
_WORKER_POLL_SECONDS = 0.25
_REMOTE_MAP_POLL_SECONDS = 0.02
_WORKER_BASE_BYTES = 150_000_000  # A worker uses at most this plus three times the setting `memory`.
_MAX_PLACEHOLDER_TASKS = 256


@dataclass
class _Submission:
    request: AttemptRequest
    key: str
    worker: str
    submit_time: float
    is_worker_lost: bool = False
    was_first_in_queue: bool = False  # When the worker was lost.


class DaskBackend:
    """A backend for the Dask scheduler at `address`, or for the local cluster if `address` is None.

    It assigns attempts to workers itself, in order to track which workers have the job payload and to avoid queueing
    an attempt behind a long-running one.
    """

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._connection: tuple[Client, WorkerMonitor] | None = None
        self._phase_lock = threading.Lock()  # Serializes the phases that a script's threads run.
        self._requested_worker_count: int | None = None  # For the local cluster only.
        self._workers: list[str] = []
        self._cancelled_key_by_worker: dict[str, str] = {}  # These attempts may still be running.
        self._last_poll_time = self._last_worker_seen_time = self._worker_timeout_seconds = 0.0
        self._submission_counter = count()
        # The remaining attributes are the state of the current phase.
        self._payload, self._payload_id = b"", ""
        self._max_queue_depth = 2
        self._workers_with_payload: set[str] = set()
        self._queue_depths: Counter[str] = Counter()
        self._submissions: dict[Future[Any], _Submission] = {}
        self._placeholder_futures: list[Future[Any]] = []
        self._completed_futures: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()

    @contextmanager
    def open_phase(self, program: PartitionProgram[Any], sentinel_path: str) -> Iterator[None]:
        with self._phase_lock:
            is_local, settings = self._address is None, program.settings
            self._payload = pickle.dumps(JobPayload.from_program(program, sentinel_path, is_local))
            self._payload_id = uuid.uuid4().hex
            self._workers_with_payload = set()
            self._queue_depths = Counter()
            self._completed_futures = queue.SimpleQueue()
            self._max_queue_depth = 1 if settings.speculate else 2
            self._ensure_connection(settings)
            try:
                yield
            finally:
                self._submissions.clear()
                self._placeholder_futures.clear()
                if get_driver_pid() != os.getpid():  # A Luigi child process exits without running cleanup handlers.
                    self.close()

    def _ensure_connection(self, settings: Settings) -> None:
        self._worker_timeout_seconds = settings.wait_for_workers if self._address else _LOCAL_WORKER_TIMEOUT_SECONDS
        if self._address is None:
            self._requested_worker_count = settings.workers or get_default_worker_count(settings.memory)
            local_cluster.start_cluster(self._requested_worker_count)
        if self._connection is None or self._client.status != "running":
            self._connection = connect_to_scheduler(self._address, self._worker_timeout_seconds)
        self._last_poll_time, self._last_worker_seen_time = 0, time.monotonic()

    def remote_map(self, settings: Settings, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Apply `function` to `items` on any workers. `function` must be part of mrflow, and idempotent."""
        with self._phase_lock:
            self._ensure_connection(settings)
            futures = self._client.map(function, list(items), pure=False)
            try:
                for future in futures:
                    while not future.done():
                        self._poll_workers()
                        time.sleep(_REMOTE_MAP_POLL_SECONDS)
                return list(self._client.gather(futures))
            except (CancelledError, KilledWorker) as error:
                raise self._make_connection_error(error) from None
            finally:
                for future in futures:
                    future.release()
                if get_driver_pid() != os.getpid():
                    self.close()

    @property
    def _client(self) -> Client:
        assert self._connection
        return self._connection[0]

    @property
    def _monitor(self) -> WorkerMonitor:
        assert self._connection
        return self._connection[1]

    def _poll_workers(self) -> None:
        """Refresh the worker list, at most once per poll interval, and cancel the attempts of lost workers."""
        now = time.monotonic()
        if now - self._last_poll_time < self._get_poll_interval():
            return
        exit_if_orphaned()
        try:
            if self._client.status != "running":
                raise OSError("the connection is closed")
            connected_workers = self._client.nthreads()
        except (OSError, AttributeError) as error:
            raise self._make_connection_error(error) from None
        self._last_poll_time = now
        self._workers = sorted(filter(self._is_worker_usable, connected_workers))[: self._requested_worker_count]
        for future, submission in self._submissions.items():
            # An attempt is pinned to its worker. Otherwise Dask would reschedule it, and it could crash every worker.
            if submission.worker not in connected_workers and not submission.is_worker_lost and not future.done():
                self._mark_worker_lost(submission)
                future.cancel()
        if self._workers:
            self._last_worker_seen_time = now
        elif self._address is None:
            local_cluster.raise_if_workers_cannot_start()
        if now - self._last_worker_seen_time > self._worker_timeout_seconds:
            raise ClusterError(
                f"The Dask cluster has had no workers for {format_duration(self._worker_timeout_seconds)}. Start "
                "workers with `dask worker`, or increase --mrflow-wait-for-workers, and run the same command."
            )

    def _is_worker_usable(self, worker: str) -> bool:
        activity = self._monitor.get_activity(worker) if worker in self._cancelled_key_by_worker else None
        return activity is None or activity.key != self._cancelled_key_by_worker[worker]

    def _mark_worker_lost(self, submission: _Submission) -> None:
        queue_head = next(queued for queued in self._submissions.values() if queued.worker == submission.worker)
        submission.is_worker_lost, submission.was_first_in_queue = True, queue_head is submission

    def _get_poll_interval(self) -> float:
        is_starting = self._requested_worker_count and len(self._workers) < self._requested_worker_count
        return 0.01 if is_starting else _WORKER_POLL_SECONDS

    def _make_connection_error(self, error: BaseException) -> ClusterError:
        return ClusterError(f"Lost the connection to the Dask scheduler ({error}). Run the same command to resume.")

    def has_capacity(self, pending_count: int) -> bool:
        self._poll_workers()
        # A second attempt in a worker's queue hides the round-trip latency, but near the end of a phase it could
        # leave another worker idle.
        worker_count = max(len(self._workers), self._requested_worker_count or 0)
        max_depth = self._max_queue_depth if pending_count > 2 * worker_count else 1
        has_free_slot = any(self._queue_depths[worker] < max_depth for worker in self._workers)
        if self._address:
            self._update_placeholder_tasks(min(_MAX_PLACEHOLDER_TASKS, max(0, pending_count - has_free_slot)))
        return has_free_slot

    def _update_placeholder_tasks(self, task_count: int) -> None:
        """Keep `task_count` unschedulable Dask tasks pending, so that an adaptive cluster scales up for the backlog."""
        del self._placeholder_futures[task_count:]
        if keys := [_generate_key() for _ in range(task_count - len(self._placeholder_futures))]:
            self._placeholder_futures += self._client.map(str, keys, key=keys, workers=["mrflow-nobody"])

    def submit_attempt(self, request: AttemptRequest) -> None:
        worker = min(self._workers, key=self._queue_depths.__getitem__)
        self._submit_to_worker(request, worker, include_payload=worker not in self._workers_with_payload)

    def _submit_to_worker(self, request: AttemptRequest, worker: str, include_payload: bool) -> None:
        key = _generate_key()
        topic = get_event_topic(self._client)
        metadata = AttemptMetadata(key, topic, os.getpid(), self._payload_id, request.delay_seconds)
        arguments = metadata, self._payload if include_payload else None, dump_code(request.partition)
        fifo_priority = -next(self._submission_counter)
        # Suppress Dask's large-graph warning, which is not actionable when the cause is a large closure.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            future = self._client.submit(run_attempt, *arguments, key=key, workers=[worker], priority=fifo_priority)
        self._workers_with_payload.add(worker)
        self._queue_depths[worker] += 1
        self._submissions[future] = _Submission(request, key, worker, time.time())
        assert self._client.loop
        # `Future.add_done_callback` uses a thread pool, which raises if the interpreter is exiting.
        self._client.loop.add_callback(done_callback, future, self._completed_futures.put)

    def wait_for_result(self) -> AttemptResult | None:
        try:
            future = self._completed_futures.get(timeout=self._get_poll_interval())
        except queue.Empty:
            self._poll_workers()
            return None
        if (submission := self._submissions.get(future)) is None:  # The attempt was cancelled.
            return None
        try:
            outcome = self._fetch_outcome(future, submission)
        finally:
            del self._submissions[future]
            self._queue_depths[submission.worker] -= 1
        if outcome is None:
            self._submit_to_worker(submission.request, submission.worker, include_payload=True)
            return None
        return AttemptResult(submission.request, outcome)

    def _fetch_outcome(self, future: Future[Any], submission: _Submission) -> CommitRecord | AttemptFailure | None:
        try:
            if submission.is_worker_lost:
                return self._handle_worker_loss(submission)
            outcome: CommitRecord | AttemptFailure | None = future.result(timeout=_RESULT_TIMEOUT_SECONDS)
            return outcome
        except KilledWorker:
            self._mark_worker_lost(submission)
            return self._handle_worker_loss(submission)
        except TimeoutError:  # The worker that holds the result left or stalled. The commit record also contains it.
            self._cancel_submission(future, submission, force=False)
            message = f"Its worker did not return the result within {_RESULT_TIMEOUT_SECONDS} s."
            return AttemptFailure(message=message, is_uncounted=True)
        except (CancelledError, OSError) as error:
            raise self._make_connection_error(error) from None
        except Exception as error:
            raise ClusterError(
                f"A Dask worker cannot call mrflow ({type(error).__name__}: {error}). "
                "Install the driver's version of mrflow on every worker."
            ) from None

    def _handle_worker_loss(self, submission: _Submission) -> AttemptFailure:
        self._last_poll_time = 0
        was_running = self._monitor.was_running(submission.worker, submission.key)
        return AttemptFailure(
            message="Its worker died or disconnected. Likely causes: out of memory, or a crash in a C extension.",
            input=submission.request.partition.describe_input(),
            traceback=self._monitor.read_stack_dump(submission.worker),
            worker_died=True,
            is_uncounted=not (submission.was_first_in_queue if was_running is None else was_running),
            start_time=submission.submit_time,
            elapsed_seconds=time.time() - submission.submit_time,
        )

    def list_active_attempts(self) -> list[AttemptStatus]:
        statuses = []
        for submission in list(self._submissions.values()):
            activity = self._monitor.get_activity(submission.worker) or WorkerActivity("", 0, submission.worker)
            is_running = activity.key == submission.key
            start_time = activity.start_time if is_running else submission.submit_time
            statuses.append(
                AttemptStatus(submission.request, activity.worker_name, start_time, is_running, activity.is_suspended)
            )
        return statuses

    def get_stack_trace(self, request: AttemptRequest) -> str:
        matches = [submission for submission in list(self._submissions.values()) if submission.request is request]
        return self._monitor.get_stack_trace(matches[0].worker, matches[0].key) if matches else ""

    def cancel_attempt(self, request: AttemptRequest, force: bool) -> None:
        future = next(future for future, submission in self._submissions.items() if submission.request is request)
        submission = self._submissions.pop(future)
        self._queue_depths[submission.worker] -= 1
        self._cancel_submission(future, submission, force)

    def _cancel_submission(self, future: Future[Any], submission: _Submission, force: bool) -> None:
        future.cancel()
        self._monitor.cancel_attempt(submission.worker, submission.key, force)
        self._cancelled_key_by_worker[submission.worker], self._last_poll_time = submission.key, 0

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(Exception):  # The scheduler may be down, and no result depends on a graceful disconnect.
                connection[0].close(timeout=2)


def get_default_worker_count(memory: int) -> int:
    """Return the CPU count, capped by how many workers with a budget of `memory` bytes fit in the host or container."""
    return max(1, min(CPU_COUNT, int(system.MEMORY_LIMIT) // (3 * memory + _WORKER_BASE_BYTES)))


def _generate_key() -> str:
    return f"mrflow-{uuid.uuid4().hex}"
