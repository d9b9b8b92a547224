"""Operators that produce any number of records per input record: `flat_map`, and the hooks of a MapReduce job."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from mrflow.batch.pickling import ATOMIC_TYPES, take_snapshot
from mrflow.batch.row_batch import RowBatch
from mrflow.plan.physical import FlatMap, FlatMapValues, Mapper
from mrflow.worker.batch_sizer import SIZE_CHECK_INTERVAL
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.pair_validation import Batches, iter_pair_batches, validate_pair
from mrflow.worker.rows.udf_fast_paths import find_yielded_constant

_SMALL_RESULT_COUNT = 100  # Nearly every record has fewer results than this.
_MUTABLE_CONTAINER_TYPES = frozenset({dict, list, set})

Function = Callable[[Any], Iterable[Any]]
# Appends results to a batch, copying those that the user function could still mutate.
Collector = Callable[[Iterable[Any], RowBatch], None]


@implements(FlatMap)
def flat_map(operator: Operator[FlatMap], batches: Batches) -> Iterator[RowBatch]:
    for batch in batches:
        yield from _FlatMapper(operator, batch, operator.function, _collect_shallow_copies).iter_batches()


@implements(FlatMapValues)
def flat_map_values(operator: Operator[FlatMapValues], batches: Batches) -> Iterator[RowBatch]:
    def flat_map_pair(pair: tuple[Any, Any]) -> list[Any] | Iterator[Any]:
        key, values = pair[0], operator.function(pair[1])
        return [(key, value) for value in values] if type(values) is list else ((key, value) for value in values)

    for batch in iter_pair_batches(operator, batches):
        yield from _FlatMapper(operator, batch, flat_map_pair, _collect_shallow_copies).iter_batches()


@implements(Mapper)
def run_mapper(operator: Operator[Mapper], batches: Batches) -> Iterator[RowBatch]:
    _, function, _ = operator.function
    constant = find_yielded_constant(function) if operator.pair_consumer else None
    return run_with_hooks(operator, batches, function, True, constant and partial(_collect_constant_pairs, *constant))


def run_with_hooks(
    operator: Operator[Any],
    batches: Batches,
    function: Function,
    can_skip_records: bool,
    collector: Collector | None = None,
) -> Iterator[RowBatch]:
    """Run `function`, a MapReduce mapper or reducer, on `batches` between its `init_` and `final_` hooks."""
    init_hook, _, final_hook = operator.function
    collector = collector or (_collect_copied_pairs if operator.pair_consumer else _collect_copies)
    with operator.wrap_user_errors():
        init_hook()
    for batch in batches:
        yield from _FlatMapper(operator, batch, function, collector, can_skip_records).iter_batches()
    yield from run_final_hook(operator, final_hook)


def run_final_hook(operator: Operator[Any], final_hook: Callable[[], Iterable[Any] | None]) -> Iterator[RowBatch]:
    with operator.wrap_user_errors():
        yield from operator.batch_sizer.iter_batches(map(take_snapshot, final_hook() or ()))


class _FlatMapper:
    """A flat map of `function` over one input batch, with output batches of bounded size.

    The results of a record are buffered until its call ends, so that a bad record contributes no output. They are
    emitted earlier only if they exceed the buffer limit.
    """

    def __init__(
        self,
        operator: Operator[Any],
        batch: RowBatch,
        function: Function,
        collector: Collector,
        can_skip_records: bool = True,
    ) -> None:
        self._operator, self._batch, self._function, self._collector = operator, batch, function, collector
        self._can_skip_records = can_skip_records
        self._records = iter(batch)
        self._consumed_count = 0  # The number of input records that earlier output batches cover.
        self._result_offsets: list[int] = []  # For each later record, the offset of its results in the output batch.

    @property
    def _current_index(self) -> int:
        """The index of the input record whose call is in progress."""
        return self._consumed_count + len(self._result_offsets) - 1

    def iter_batches(self) -> Iterator[RowBatch]:
        while self._consumed_count < len(self._batch):
            self._result_offsets = []
            output = self._create_output(self._consumed_count, self._result_offsets)
            call_results = self._iter_call_results(output)
            # One loop consumes the results of many calls, because a loop per call would cost more than most calls.
            results = chain.from_iterable(call_results)
            if self._fill_output(output, results):
                if output:
                    yield self._operator.batch_sizer.record_output(len(output), output)
            else:
                call_results.close()
                yield from self._stream_remaining_results(output, results)
            self._consumed_count += len(self._result_offsets)

    def _create_output(self, first_index: int, result_offsets: list[int]) -> RowBatch:
        keys: list[Any] | None = None if self._collector in (_collect_shallow_copies, _collect_copies) else []
        return RowBatch([], keys, self._batch.remap_origin(partial(_get_input_index, first_index, result_offsets)))

    def _iter_call_results(self, output: RowBatch) -> Generator[Iterable[Any]]:
        """Call the function on successive records until `output` is full."""
        function, result_offsets, batch_sizer = self._function, self._result_offsets, self._operator.batch_sizer
        collected = output.values if output.keys is None else output.keys  # The values may be appended later.
        next_check_count = min(batch_sizer.batch_length, SIZE_CHECK_INTERVAL)
        can_extend_directly = self._collector is _collect_shallow_copies
        for record in self._records:
            result_offsets.append(len(collected))
            results = function(record)
            if can_extend_directly and (type(results) is list or type(results) is tuple):
                collected += results
            else:
                yield results
            if len(collected) >= next_check_count:
                if len(collected) >= batch_sizer.batch_length or batch_sizer.is_last_record_oversized(
                    output.values, output.keys
                ):
                    return
                next_check_count = min(batch_sizer.batch_length, len(collected) + SIZE_CHECK_INTERVAL)

    def _fill_output(self, output: RowBatch, results: Iterator[Any]) -> bool:
        """Collect `results` into `output` until they are exhausted or a call raises.

        Return False if the results of the current record exceed the buffer limit.
        """
        operator = self._operator
        max_bytes = (
            operator.memory_budget // 4 if operator.attempt.settings.max_bad_records else operator.batch_sizer.max_bytes
        )
        result_count = 0  # Of the current record.
        try:
            while result_count < _SMALL_RESULT_COUNT or _measure_tail(output, self._result_offsets[-1]) < max_bytes:
                if not self._collect_results(max(_SMALL_RESULT_COUNT, result_count), results, output):
                    return True
                result_count = len(output.values) - self._result_offsets[-1]
        except Exception as error:
            if not self._can_skip_records:
                # `__cause__` is already set.
                raise operator.wrap_error(_unwrap_user_error(error), self._batch, self._current_index)  # noqa: B904
            for column in output.values, output.keys or []:
                del column[self._result_offsets[-1] :]
            operator.handle_record_error(self._batch, self._current_index, _unwrap_user_error(error))
            return True
        return False

    def _collect_results(self, max_count: int, results: Iterator[Any], output: RowBatch) -> bool:
        """Collect up to `max_count` results, stopping early at an oversized one. Return False if they are exhausted."""
        values = output.values
        while True:
            previous_count, requested_count = len(values), min(max_count, SIZE_CHECK_INTERVAL)
            self._collector(islice(results, requested_count), output)
            if len(values) - previous_count < requested_count:
                return False
            max_count -= requested_count
            if not max_count or self._operator.batch_sizer.is_last_record_oversized(values, output.keys):
                return True

    def _stream_remaining_results(self, output: RowBatch, results: Iterator[Any]) -> Iterator[RowBatch]:
        """Yield `output`, then the remaining `results` of the current record.

        Emitted results cannot be rolled back, so an error fails the partition.
        """
        while output:
            yield self._operator.batch_sizer.record_output(len(output), output)
            output = self._create_output(self._current_index, [0])
            try:
                self._collect_results(self._operator.batch_sizer.batch_length, results, output)
            except Exception as error:
                raise self._operator.wrap_error(_unwrap_user_error(error), self._batch, self._current_index)  # noqa: B904


def _measure_tail(batch: RowBatch, start: int) -> int:
    """Return the bytes of `batch` from index `start`. It measures a copy, because a batch caches its size."""
    return RowBatch(batch.values[start:], batch.keys and batch.keys[start:]).estimate_size()


def _get_input_index(first_index: int, result_offsets: list[int], result_index: int) -> int:
    return first_index + bisect_right(result_offsets, result_index) - 1


def _unwrap_user_error(error: Exception) -> Exception:
    """Return the StopIteration that a generator wrapped in a RuntimeError, or otherwise `error`."""
    return error.__cause__ if isinstance(error.__cause__, StopIteration) else error


def copy_mutable_container(record: Any) -> Any:
    """Shallow-copy `record`, or the value of a pair, if it is a dict, list or set that a generator could reuse."""
    cls = type(record)
    if cls is tuple:
        if len(record) == 2 and type(record[1]) in _MUTABLE_CONTAINER_TYPES:
            return record[0], record[1].copy()
        return record
    return record.copy() if cls in _MUTABLE_CONTAINER_TYPES else record


def _collect_shallow_copies(records: Iterable[Any], output: RowBatch) -> None:
    values = output.values
    for record in records:
        values.append(record if type(record) is str else copy_mutable_container(record))


def _collect_copies(records: Iterable[Any], output: RowBatch) -> None:
    """Append a snapshot of each record to `output`. As in Hadoop, a hook may mutate a record after yielding it."""
    values = output.values
    for record in records:
        values.append(record if type(record) is str else take_snapshot(record))


def _collect_copied_pairs(records: Iterable[Any], output: RowBatch) -> None:
    keys, values = output.get_keys(), output.values
    for pair in records:
        try:
            key, value = pair if type(pair) is tuple else validate_pair(pair)
        except ValueError:  # This is cheaper than checking the length of every tuple.
            key, value = validate_pair(pair)
        values.append(value if type(value) is int or type(value) in ATOMIC_TYPES else take_snapshot(value))
        keys.append(key)


def _collect_constant_pairs(constant: object, pairs: Iterable[Any], output: RowBatch) -> None:
    """Append `pairs`, whose values are all `constant`, to `output` without running bytecode per pair."""
    keys, output.has_constant_value = output.get_keys(), True
    try:
        keys += map(itemgetter(0), pairs)
    finally:
        output.values += [constant] * (len(keys) - len(output.values))
