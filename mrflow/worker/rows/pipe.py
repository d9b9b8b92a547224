"""Operators that pipe records through a subprocess: `pipe`, and the mapper, combiner and reducer of a `Streaming` job.

Between the commands of a `Streaming` job, a line is a (key, value) pair of bytes, split at the first tab.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from mrflow.batch.groups import TUPLE_TYPES
from mrflow.batch.row_batch import MAX_BATCH_RECORDS, RowBatch
from mrflow.errors import truncated_repr
from mrflow.formats.record_conversion import flatten_record
from mrflow.plan import physical as ops
from mrflow.worker.failures import RecordError
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.combiners import GroupingCombiner
from mrflow.worker.rows.group_by import iter_group_batches
from mrflow.worker.rows.pair_validation import Batches
from mrflow.worker.rows.tagged_lines import parse_constant_value_lines
from mrflow.worker.shuffle.combiner import register_combiner
from mrflow.worker.shuffle.external_partitioning import iter_key_ranges
from mrflow.worker.subprocess_pipe import pipe_through_command

_TAB, _LINE_FEED = b"\t\n"
_CHUNK_BYTES = 1 << 16


def _encode_lines(batch: RowBatch, has_fields: bool) -> bytes:
    """Encode each record of `batch` as a line. As in PySpark, a trailing line feed in a record is not duplicated."""
    records = batch.to_records()
    try:
        text = "\n".join([*records, ""])
    except TypeError:
        text = "".join(_format_record(record, has_fields) + "\n" for record in records)
    if text.count("\n") != len(records):
        text = "".join(_format_record(record, has_fields).rstrip("\n") + "\n" for record in records)
    return text.encode(errors="surrogateescape")


def _format_record(record: Any, has_fields: bool) -> str:
    if has_fields and isinstance(record, TUPLE_TYPES):
        return "\t".join(_format_record(field, False) for field in flatten_record(record))
    return record.decode(errors="surrogateescape") if isinstance(record, bytes) else str(record)


def _pipe_batches(operator: Operator[Any], batches: Batches, has_fields: bool) -> Iterator[bytes]:
    remaining = iter(batches)
    yield from pipe_through_command(
        operator, operator.function, (_encode_lines(batch, has_fields) for batch in remaining)
    )
    if operator.attempt.has_shuffle_input:  # The counter identity requires that every shuffled record is read.
        deque(remaining, maxlen=0)


def _decode_lines(chunk: bytes) -> RowBatch:
    return RowBatch(chunk.decode(errors="surrogateescape").split("\n")[:-1])


def _parse_pairs(chunk: bytes) -> RowBatch:
    byte_array = np.frombuffer(chunk, np.uint8)
    separators = byte_array[(byte_array == _TAB) | (byte_array == _LINE_FEED)].tobytes()
    if separators == b"\t\n" * (len(separators) // 2):  # Fast path: each line has exactly one tab.
        fields = chunk.replace(b"\t", b"\n").split(b"\n")
        return RowBatch(fields[1::2], fields[:-1:2])
    split_lines = [line.partition(b"\t") for line in chunk.split(b"\n")[:-1]]
    return RowBatch([value for _, _, value in split_lines], [key for key, _, _ in split_lines])


@implements(ops.Pipe)
def pipe_records(operator: Operator[ops.Pipe], batches: Batches) -> Iterator[RowBatch]:
    return map(_decode_lines, _pipe_batches(operator, batches, has_fields=False))


@implements(ops.StreamingMapper)
def run_streaming_mapper(operator: Operator[ops.StreamingMapper], batches: Batches) -> Iterator[RowBatch]:
    chunks, consumer = _pipe_batches(operator, batches, has_fields=True), operator.pair_consumer
    if isinstance(consumer, ops.Shuffle) and consumer.combiner_spec:
        return (parse_constant_value_lines(chunk) or _parse_pairs(chunk) for chunk in chunks)
    return map(_parse_pairs if consumer else _decode_lines, chunks)


def _encode_groups(groups: Batches) -> Iterator[bytes]:
    """Yield chunks with one tab-separated (key, value) line for each value in `groups`, in order."""
    buffered: list[bytes] = []
    buffered_bytes = 0
    for key, values in chain.from_iterable(groups):
        prefix = key + b"\t"
        for value_chunk in [values] if len(values) <= MAX_BATCH_RECORDS else _iter_value_chunks(values):
            buffered.append(lines := prefix + (b"\n" + prefix).join(value_chunk))
            if (buffered_bytes := buffered_bytes + len(lines)) >= _CHUNK_BYTES:
                yield b"\n".join([*buffered, b""])
                buffered, buffered_bytes = [], 0
    yield b"\n".join([*buffered, b""])


def _iter_value_chunks(values: Iterable[bytes]) -> Iterator[list[bytes]]:
    remaining = iter(values)
    while chunk := list(islice(remaining, MAX_BATCH_RECORDS)):
        yield chunk


@implements(ops.StreamingReducer)
def run_streaming_reducer(operator: Operator[ops.StreamingReducer], batches: Batches) -> Iterator[RowBatch]:
    def iter_input_chunks() -> Iterator[bytes]:
        for (key_range,) in iter_key_ranges([batches], operator.memory_budget):
            yield from _encode_groups(
                operator.count_records("REDUCE_INPUT_GROUPS", iter_group_batches(key_range, sort_keys=True))
            )

    input_chunks = iter_input_chunks()
    yield from map(_decode_lines, pipe_through_command(operator, operator.function, input_chunks))
    deque(input_chunks, maxlen=0)


@register_combiner(ops.StreamingCombinerSpec)
class StreamingCombiner(GroupingCombiner):
    def drain_buffer(self) -> Batches:
        return self._combine_groups(self._drain_groups(sort_keys=True)) if self.buffered_bytes else ()

    def merge_bucket(self, batches: Batches) -> Iterator[RowBatch]:
        for (key_range,) in iter_key_ranges([self._count_input(batches)], self.operator.memory_budget // 2):
            yield from self._combine_groups(iter_group_batches(key_range, sort_keys=True))

    def _combine_groups(self, groups: Batches) -> Iterator[RowBatch]:
        input_keys: set[bytes] = set()

        def record_keys(batch: RowBatch) -> RowBatch:
            input_keys.update(batch.get_keys())
            return batch

        input_chunks = _encode_groups(map(record_keys, groups))
        for batch in self._count_output(
            map(_parse_pairs, pipe_through_command(self.operator, self.operator.function, input_chunks))
        ):
            if not input_keys.issuperset(batch.get_keys()):
                unexpected_key = next(key for key in batch.get_keys() if key not in input_keys)
                raise RecordError(
                    f"The combiner `{self.operator.function}` wrote the key "
                    f"{truncated_repr(unexpected_key.decode(errors='replace'))}, which was not in its input. A "
                    "combiner must keep its keys, each followed by a tab, because it may run any number of times."
                )
            yield batch
