"""The operator of `map_concurrent`, which keeps a window of records whose calls are in progress."""

from __future__ import annotations

import asyncio
import pickle
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xxhash

from mrflow.batch import pickling
from mrflow.batch.row_batch import MAX_BATCH_RECORDS, RowBatch
from mrflow.errors import format_count, is_transient_error
from mrflow.plan import physical as ops
from mrflow.worker.calls.executor import CallExecutor, Outcome
from mrflow.worker.calls.recorder import FLUSH_INTERVAL_SECONDS, ResultRecorder
from mrflow.worker.failures import RecordError
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.pair_validation import Batches

COUNTER_GROUP = "map_concurrent"
_SUBMITTED_CALLS_PER_SLOT = 8  # The others wait for a slot or back off, and keep the slots busy during a flush.
_MAX_WINDOW_RECORDS = 100_000
_MAX_SHUTDOWN_SECONDS = 60  # How long a failing attempt waits to store the calls in progress.
_SET_OPCODES = b"\x8f", b"\x91"


def _encode_value(value: Any) -> bytes:
    return pickling.dumps(([value],))


class _SortedSetPickler(pickling.ClassTokenPickler):
    def persistent_id(self, obj: Any) -> object:
        return (type(obj).__name__, sorted(map(_compute_key, obj))) if type(obj) in (set, frozenset) else None


def _compute_key(value: Any) -> bytes:
    """Return a digest of `value` that is equal in every process, which the pickle of a set is not."""
    payload = _encode_value(value)
    if any(opcode in payload for opcode in _SET_OPCODES):
        with suppress(pickle.PicklingError, RecursionError, ValueError):  # A cycle.
            payload = pickling.dump(value, _SortedSetPickler, memo=False)
    return xxhash.xxh3_128_digest(payload)


@dataclass
class _Call:
    """A call that records in the window wait for. The value of its outcome is the encoded result."""

    outcome: Outcome | None = None
    reference_count: int = 0


@implements(ops.MapConcurrent)
def map_concurrently(operator: Operator[ops.MapConcurrent], batches: Batches) -> Iterator[RowBatch]:
    window = _CallWindow(operator)
    operator.attempt.register_cleanup(window.close)  # A consumer with a limit abandons this generator.
    try:
        for batch in batches:
            for index in range(len(batch)):
                while window.is_full:
                    yield from window.pop_results(should_wait=True)
                window.add_record(batch, index)
                if index % operator.operation.limits.concurrency == 0:
                    yield from window.pop_results(should_wait=False)
        while window.entries:
            yield from window.pop_results(should_wait=True)
    except (Exception, GeneratorExit):
        raise
    except BaseException:  # A timeout or an interrupt, which must not wait for calls that hang.
        window.close(should_wait=False)
        raise
    window.close()
    yield window.take_batch()


class _CallWindow:
    def __init__(self, operator: Operator[ops.MapConcurrent]) -> None:
        self._operator, self._limits = operator, operator.operation.limits
        function, self._get_cache_key = operator.function
        # A call that outlives a timed-out attempt still holds its slot.
        slots = operator.attempt.program.worker_cache.setdefault(
            (operator.operation, "slots"), asyncio.Semaphore(self._limits.concurrency)
        )
        self._recorder = ResultRecorder(operator)
        self._executor = CallExecutor(function, self._limits, slots, _encode_value)
        self.entries: deque[tuple[RowBatch, int, _Call]] = deque()  # In input order.
        self._unfinished_calls: dict[bytes, _Call] = {}
        self._results: list[Any] = []
        self._buffered_bytes = self._result_bytes = self._reused_count = 0
        self._is_closed = False
        self._is_lazy = ops.get_record_limit(operator.attempt.program.root) is not None

    @property
    def is_full(self) -> bool:
        max_record_count = self._limits.concurrency if self._is_lazy else _MAX_WINDOW_RECORDS
        return bool(self.entries) and (
            len(self._unfinished_calls) >= _SUBMITTED_CALLS_PER_SLOT * self._limits.concurrency
            or len(self.entries) >= max_record_count
            or self._buffered_bytes > self._operator.memory_budget // 2
        )

    def add_record(self, batch: RowBatch, index: int) -> None:
        record = batch.get_record(index)
        try:
            key = _compute_key(self._get_cache_key(record) if self._get_cache_key else record)
        except Exception as error:
            self._operator.handle_record_error(batch, index, error)
            return
        if call := self._unfinished_calls.get(key):
            self._reused_count += 1
        elif (payload := self._recorder.find_result(key)) is not None:
            self._reused_count += 1
            call = self._finish_call(_Call(), Outcome(payload))
        else:
            call = self._unfinished_calls[key] = _Call()
            self._executor.submit_call(key, record)
        call.reference_count += 1
        self._buffered_bytes += batch.estimate_size() // len(batch)
        self.entries.append((batch, index, call))

    def _finish_call(self, call: _Call, outcome: Outcome) -> _Call:
        call.outcome = outcome
        self._buffered_bytes += len(outcome.value or b"")
        return call

    def _receive_outcomes(self, timeout_seconds: float) -> None:
        for key, outcome in self._executor.take_outcomes(timeout_seconds):
            self._finish_call(self._unfinished_calls.pop(key), outcome)
            if outcome.error is None:
                self._recorder.add_result(key, outcome.value)

    def pop_results(self, should_wait: bool) -> Iterator[RowBatch]:
        """Yield the results at the start of the window. If `should_wait` and there are none, wait for a call."""
        self._receive_outcomes(FLUSH_INTERVAL_SECONDS / 4 * (should_wait and self.entries[0][2].outcome is None))
        self._recorder.flush_if_due()
        while self.entries and (outcome := self.entries[0][2].outcome):
            batch, index, call = self.entries.popleft()
            call.reference_count -= 1
            self._buffered_bytes -= batch.estimate_size() // len(batch)
            self._buffered_bytes -= 0 if call.reference_count else len(outcome.value or b"")
            if outcome.error is not None:
                self._handle_error(batch, index, outcome.error)
                continue
            self._results.append(pickling.loads(outcome.value)[0][0])
            self._result_bytes += len(outcome.value)
            # Batch boundaries must not depend on timing, because they reach the stored bytes.
            if (
                self._is_lazy
                or len(self._results) == MAX_BATCH_RECORDS
                or self._result_bytes >= self._operator.batch_sizer.max_bytes // 4
            ):
                yield self.take_batch()

    def take_batch(self) -> RowBatch:
        results, self._results, self._result_bytes = self._results, [], 0
        return self._operator.batch_sizer.record_output(len(results), RowBatch(results))

    def _handle_error(self, batch: RowBatch, index: int, error: BaseException) -> None:
        if not isinstance(error, Exception):
            raise error
        try:
            self._operator.handle_record_error(batch, index, error)
        except RecordError as record_error:
            record_error.is_final = True  # Another attempt of the partition would multiply `retries`.
            if is_transient_error(error):
                record_error.message += (
                    f"\nThe call failed {format_count(self._limits.retries + 1, 'time')}. Finished calls are stored."
                )
            raise

    def close(self, should_wait: bool = True) -> None:
        """Stop calling, store the finished calls and update the counters."""
        if self._is_closed:
            return
        self._is_closed, executor = True, self._executor
        deadline = time.monotonic() + _MAX_SHUTDOWN_SECONDS * should_wait
        cancellation = executor.cancel_calls(include_started=False)
        while not cancellation.done() and time.monotonic() < deadline:
            self._receive_outcomes(0.005)
            self._recorder.flush_if_due()
        executor.close()
        self._receive_outcomes(0)
        self._recorder.flush_results(is_final=True)
        counts = {"CALLS": executor.call_count, "RETRIES": executor.retry_count, "REUSED_RESULTS": self._reused_count}
        for name, count in counts.items():
            self._operator.attempt.counters.add_user_count(COUNTER_GROUP, name, count)
