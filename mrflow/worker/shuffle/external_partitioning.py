"""External partitioning, shared by all keyed operations: it divides a bucket into key ranges that fit in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic

from mrflow.batch.base import B, concatenate_batches, iter_slices
from mrflow.batch.spill import SpilledBatches, SpillFile
from mrflow.worker.shuffle.range_bounds import choose_bounds, sample_evenly

_MAX_BOUNDS = 64
_MAX_SAMPLE_KEYS = 4096


@dataclass
class BufferedInput(Generic[B]):
    """All records of one input, in memory."""

    batch: B | None  # None if the input is empty.
    size_bytes: int


def buffer_batches(batches: Iterable[B], max_bytes: int) -> BufferedInput[B] | Iterator[B]:
    """Return `batches` concatenated if they fit in `max_bytes`, and otherwise an iterator over all of them."""
    remaining = iter(batches)
    buffered: list[B] = []
    size_bytes = 0
    for batch in remaining:
        buffered.append(batch)
        size_bytes += batch.estimate_size()
        if size_bytes > max_bytes:
            return chain(_drain_batches(buffered), remaining)
    return BufferedInput(concatenate_batches(buffered) if buffered else None, size_bytes)


def _drain_batches(batches: list[B]) -> Iterator[B]:
    """Yield `batches` in order, removing each from the list so that it can be freed once it is consumed."""
    batches.reverse()
    while batches:
        yield batches.pop()


def iter_key_ranges(
    inputs: Sequence[Iterable[B]], max_bytes: int, descending: bool = False
) -> Iterator[Sequence[B | SpilledBatches[B] | None]]:
    """Yield the records of `inputs` by key range, in key order, preserving the order of each key's records.

    A range has one item per input. Either the items are batches that together fit in `max_bytes`, with None for no
    records, or they are `SpilledBatches` that all contain the same single key.

    Inputs that exceed `max_bytes` are partitioned on disk at sampled keys. Each sampled key gets its own range, so a
    hot key is isolated in one pass, and every pass makes progress.
    """
    buffered: list[B | None] = []
    remaining_bytes = max_bytes
    for batches in inputs:
        current_input = buffer_batches(batches, remaining_bytes)
        if not isinstance(current_input, BufferedInput):
            earlier_inputs = [_drain_batches([batch] if batch else []) for batch in buffered]
            later_inputs = inputs[len(buffered) + 1 :]
            buffered.clear()
            yield from _partition_on_disk([*earlier_inputs, current_input, *later_inputs], max_bytes, descending)
            return
        buffered.append(current_input.batch)
        remaining_bytes -= current_input.size_bytes
    if any(buffered):
        yield buffered


def iter_join_ranges(
    left: Iterable[B], right: Iterable[B], max_bytes: int
) -> Iterator[tuple[Iterable[B], B | SpilledBatches[B] | None]]:
    """Yield key ranges for a join. Only `right` has to fit in `max_bytes`, because `left` is streamed."""
    right_input = buffer_batches(right, max_bytes)
    if isinstance(right_input, BufferedInput):
        yield left, right_input.batch
        return
    for left_range, right_range in iter_key_ranges([left, right_input], max_bytes):
        yield iter_range_batches(left_range), right_range


def iter_range_batches(key_range: B | SpilledBatches[B] | None) -> Iterable[B]:
    if key_range is None:
        return ()
    return key_range if isinstance(key_range, SpilledBatches) else [key_range]


def _partition_on_disk(
    inputs: list[Iterable[B]], max_bytes: int, descending: bool
) -> Iterator[Sequence[B | SpilledBatches[B] | None]]:
    spilled_inputs, sample = _spill_and_sample_inputs(inputs, max_bytes)
    total_bytes = sum(spilled.size for spilled in spilled_inputs)
    bounds = choose_bounds(sample, min(_MAX_BOUNDS, 2 * total_bytes // max_bytes + 1))
    # A key that equals a bound gets an odd range index. The keys between two bounds get the even index between them.
    spill_file = SpillFile()
    ranges = [[SpilledBatches[B](spill_file) for _ in spilled_inputs] for _ in range(2 * len(bounds) + 1)]
    while spilled_inputs:
        for batch in spilled_inputs.pop():
            range_indices = batch.searchsorted(bounds) + batch.searchsorted(bounds, inclusive=True)
            for range_index, range_batch in batch.partition_by(range_indices):
                ranges[range_index][len(spilled_inputs)].append(range_batch)
    for range_index in sorted(range(len(ranges)), reverse=descending):
        range_bytes = sum(spilled.size for spilled in ranges[range_index])
        is_single_key = range_index % 2 == 1
        if is_single_key and range_bytes > max_bytes:
            yield ranges[range_index]
        elif range_bytes:
            yield from iter_key_ranges(ranges[range_index], max_bytes, descending)


def _spill_and_sample_inputs(inputs: list[Iterable[B]], max_bytes: int) -> tuple[list[SpilledBatches[B]], B]:
    spill_file = SpillFile()
    spilled_inputs = [SpilledBatches[B](spill_file) for _ in inputs]

    def spill_and_yield_keys() -> Iterator[B]:
        for spilled, batches in zip(spilled_inputs, inputs, strict=True):
            for chunk in chain.from_iterable(iter_slices(batch, max_bytes // 16) for batch in batches):
                spilled.append(chunk)
                yield chunk.select_keys()

    sample = sample_evenly(spill_and_yield_keys(), _MAX_SAMPLE_KEYS)
    assert sample
    return spilled_inputs, sample.records
