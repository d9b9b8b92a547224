"""Scheduling of attempts until every partition is committed or has exhausted its retries."""

from __future__ import annotations

import textwrap
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from mrflow.cluster.base import AttemptRequest, AttemptStatus, Backend
from mrflow.config import Settings
from mrflow.driver.speculation import StragglerDetector
from mrflow.errors import format_count
from mrflow.plan.steps import STEP_TYPE_NAMES, Step
from mrflow.storage.commit_records import CommitRecord
from mrflow.worker.failures import AttemptFailure, format_timeout_message
from mrflow.worker.partition_spec import Partition

_MAX_FAILED_PARTITIONS = 4  # With this many permanent failures, the cause is unlikely to be in the data.
_INITIAL_BACKOFF_SECONDS = 0.25
# Per partition. If workers die this often before its attempt starts, the problem is not transient.
_MAX_UNCOUNTED_FAILURES = 20
_SLOW_ATTEMPT_POLL_SECONDS = 0.1

OutcomeCallback = Callable[[Partition[Any], CommitRecord | AttemptFailure], None]


def run_partitions(
    backend: Backend,
    partitions: list[Partition[Any]],
    settings: Settings,
    on_outcome: OutcomeCallback,
    allow_speculation: bool,
    is_serial: bool = False,
) -> list[AttemptFailure]:
    """Run `partitions` on `backend`, and return the last failure of each partition that failed permanently.

    If `is_serial`, one attempt runs at a time, and the first permanent failure ends the step.
    """
    should_speculate = allow_speculation and settings.speculate and not is_serial
    scheduler = _AttemptScheduler(backend, partitions, settings, on_outcome, should_speculate, is_serial)
    return scheduler.run_attempts()


class _AttemptScheduler:
    def __init__(
        self,
        backend: Backend,
        partitions: list[Partition[Any]],
        settings: Settings,
        on_outcome: OutcomeCallback,
        is_speculation_enabled: bool,
        is_serial: bool,
    ) -> None:
        self._backend, self._settings, self._on_outcome = backend, settings, on_outcome
        self._is_speculation_enabled, self._is_serial = is_speculation_enabled, is_serial
        cost_threshold = 1.5 * sum(partition.cost for partition in partitions) / len(partitions)
        self._pending = deque(
            map(AttemptRequest, sorted(partitions, key=lambda partition: partition.cost <= cost_threshold))
        )
        self._running: dict[
            int, list[AttemptRequest]
        ] = {}  # By partition index. A speculated partition has two requests.
        self._failure_counts: Counter[int] = Counter()
        self._uncounted_failure_counts: Counter[int] = Counter()
        self._permanent_failures: list[AttemptFailure] = []
        self._straggler_detector = StragglerDetector()
        self._last_poll_time = 0.0

    def run_attempts(self) -> list[AttemptFailure]:
        while self._running or self._should_submit_more():
            while self._should_submit_more() and self._backend.has_capacity(len(self._pending)):
                self._submit_request(self._pending.popleft())
            if result := self._backend.wait_for_result():
                self._handle_outcome(*result)
            should_poll = self._settings.timeout or self._is_speculation_enabled
            if should_poll and time.monotonic() - self._last_poll_time > _SLOW_ATTEMPT_POLL_SECONDS:
                self._last_poll_time = time.monotonic()
                self._handle_slow_attempts()
        return sorted(self._permanent_failures, key=lambda failure: failure.partition)

    def _should_submit_more(self) -> bool:
        failures = self._permanent_failures
        should_stop = len(failures) >= _MAX_FAILED_PARTITIONS or any(failure.corrupt_path for failure in failures)
        return bool(self._pending) and not should_stop and not (self._is_serial and (failures or self._running))

    def _submit_request(self, request: AttemptRequest) -> None:
        self._running.setdefault(request.partition.index, []).append(request)
        self._backend.submit_attempt(request)

    def _handle_outcome(self, request: AttemptRequest, outcome: CommitRecord | AttemptFailure) -> None:
        partition = request.partition
        duplicates = [other for other in self._running.pop(partition.index) if other is not request]
        if isinstance(outcome, CommitRecord):
            self._straggler_detector.record_duration(partition.cost, outcome.elapsed_seconds)
            self._cancel_duplicates(duplicates)
            self._on_outcome(partition, outcome)
            return
        if duplicates:
            self._running[partition.index] = duplicates
        if outcome.is_uncounted and self._uncounted_failure_counts[partition.index] < _MAX_UNCOUNTED_FAILURES:
            self._uncounted_failure_counts[partition.index] += 1
            self._pending.extendleft([] if duplicates else [AttemptRequest(partition)])
            return
        self._failure_counts[partition.index] += 1
        outcome.partition, outcome.attempt = partition.index, self._failure_counts[partition.index]
        if outcome.is_retryable and outcome.attempt <= self._settings.retries:
            delay_seconds = (
                _INITIAL_BACKOFF_SECONDS * 2 ** min(outcome.attempt - 1, 7) if outcome.is_storage_error else 0
            )
            self._pending.extendleft([] if duplicates else [AttemptRequest(partition, delay_seconds)])
        elif not duplicates:
            self._permanent_failures.append(outcome)
        self._on_outcome(partition, outcome)

    def _cancel_duplicates(self, requests: list[AttemptRequest]) -> None:
        if not requests:
            return
        for duplicate in [attempt for attempt in self._backend.list_active_attempts() if attempt.request in requests]:
            self._backend.cancel_attempt(duplicate.request, force=False)
            failure = _make_cancellation_failure(duplicate, "Another attempt finished first.")
            failure.was_superseded = True
            self._on_outcome(duplicate.request.partition, failure)

    def _handle_slow_attempts(self) -> None:
        timeout = self._settings.timeout
        for attempt in sorted(self._backend.list_active_attempts(), key=lambda status: status.start_time):
            request, elapsed_seconds = attempt.request, time.time() - attempt.start_time
            if timeout and elapsed_seconds > timeout and (attempt.has_started or attempt.is_worker_suspended):
                failure = _make_cancellation_failure(attempt, format_timeout_message(timeout))
                failure.traceback, failure.input = (
                    self._backend.get_stack_trace(request),
                    request.partition.describe_input(),
                )
                failure.is_uncounted, failure.is_user_error = not attempt.has_started, True
                self._backend.cancel_attempt(request, force=True)
                self._handle_outcome(request, failure)
            elif self._should_speculate(attempt, elapsed_seconds) and self._backend.has_capacity(0):
                self._submit_request(AttemptRequest(request.partition))

    def _should_speculate(self, attempt: AttemptStatus, elapsed_seconds: float) -> bool:
        index = attempt.request.partition.index
        is_eligible = len(self._running[index]) == 1 and self._failure_counts[index] <= self._settings.retries
        return (
            self._is_speculation_enabled
            and not self._pending
            and is_eligible
            and self._straggler_detector.is_straggler(attempt, elapsed_seconds)
        )


def _make_cancellation_failure(attempt: AttemptStatus, message: str) -> AttemptFailure:
    seconds, index = time.time() - attempt.start_time, attempt.request.partition.index
    return AttemptFailure(
        message=message, partition=index, worker=attempt.worker, start_time=attempt.start_time, elapsed_seconds=seconds
    )


def format_step_failure(
    job_name: str,
    step: Step,
    failures: list[AttemptFailure],
    committed_count: int,
    partition_count: int,
    can_resume: bool,
) -> str:
    """Return the error message for `step`: the failed partitions, the cause, the committed count, and how to resume."""
    failure = failures[0]
    attempts = format_count(failure.attempt, "attempt")
    lines = [
        f"{job_name}: {STEP_TYPE_NAMES[step.step_type]} partition {failure.partition} failed after {attempts} (step "
        f"{step.name})",
        textwrap.indent(str(failure), "  "),
    ]
    if len(failures) > 1:
        lines.append(f"Also failed: {', '.join(f'partition {other.partition}' for other in failures[1:])}.")
    hint = "Fix it and run the same command"
    if failure.is_storage_error:
        hint = "Check the storage (free space, permissions and availability) and run the same command"
    if failure.is_skippable:
        hint += ", or allow skips with --mrflow-max-bad-records"
    lines.append(f"{committed_count} of {partition_count} partitions are committed. {hint}.")
    if committed_count and failure.is_user_error and can_resume:
        lines.append("If your fix cannot change their results, --mrflow-keep-finished keeps them.")
    return "\n".join(lines)
