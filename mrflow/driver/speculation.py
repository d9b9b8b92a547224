"""Straggler detection for speculative execution."""

from __future__ import annotations

from mrflow.cluster.base import AttemptStatus

_MIN_STRAGGLER_SECONDS = 1.0
_SPECULATION_MULTIPLIER = 2.0


class StragglerDetector:
    """Duration statistics of a phase's finished partitions.

    Durations are compared per byte, so a partition is not a straggler merely because it is large.
    """

    def __init__(self) -> None:
        self._partition_count = self._total_cost = 0
        self._total_seconds = 0.0

    def record_duration(self, cost: int, seconds: float) -> None:
        self._partition_count += 1
        self._total_cost += cost
        self._total_seconds += seconds

    def is_straggler(self, attempt: AttemptStatus, elapsed_seconds: float) -> bool:
        if elapsed_seconds < _MIN_STRAGGLER_SECONDS + attempt.request.delay_seconds:
            return False
        if attempt.is_worker_suspended or not attempt.has_started:
            return True
        if not self._partition_count:
            return False
        # Part of the duration is fixed overhead, so a small partition gets the same threshold as an average one.
        cost_ratio = (
            attempt.request.partition.cost * self._partition_count / self._total_cost if self._total_cost else 1
        )
        return (
            elapsed_seconds > _SPECULATION_MULTIPLIER * max(1, cost_ratio) * self._total_seconds / self._partition_count
        )
