"""Hash joins of frames. The right input is the build side, and the left input is streamed as the probe side."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import polars as pl

from mrflow.batch.polars_batch import PolarsBatch, Schema, build_frame_from_columns, make_key_columns
from mrflow.batch.row_sizes import Sizes, compute_row_sizes, iter_spans
from mrflow.plan.physical import frames as tables
from mrflow.worker.frames.batching import Frames, attach_keys, coalesce_input, get_max_batch_bytes
from mrflow.worker.frames.key_index import NO_MATCH, KeyBitmap, KeyIndex, RowIndices
from mrflow.worker.operator import Operator, implements
from mrflow.worker.shuffle.external_partitioning import iter_join_ranges, iter_range_batches
from mrflow.worker.skew_join import JOIN_OUTPUT_FLAGS, JoinOutputFlags

T = TypeVar("T")
_MIN_OUTPUT_BYTES = 1 << 16
_ROW_PAIR_BYTES = 32  # The temporary arrays for one output row.
_MAX_USEFUL_PASS_RATE = 0.7  # A key filter that passes more rows costs more than it saves.
_SKIPPED_BATCH_COUNT = 3  # The batches that bypass a key filter after one in which it was not useful.


@implements(tables.Join)
def run_join(
    operator: Operator[tables.Join], left: Frames, right: Frames, output_flags: JoinOutputFlags | None = None
) -> Iterator[PolarsBatch]:
    operation = operator.operation
    flags = output_flags or JOIN_OUTPUT_FLAGS[operation.how]
    keyed_left = attach_keys(left, make_key_columns(operation.left_keys))
    keyed_right = attach_keys(right, make_key_columns(operation.right_keys))
    for left_batches, right_range in iter_join_ranges(keyed_left, keyed_right, operator.memory_budget // 4):
        # `right_range` has several batches only if they share a single key. `left_batches` can then be read again.
        right_frames = (batch.frame for batch in iter_range_batches(right_range))
        first_frame = next(right_frames, pl.DataFrame(schema=operation.schemas[1]))
        yield from _BuildSide(operation, first_frame).join_batches(operator, left_batches, flags)
        if not flags.omit_right_values:
            remaining_flags = JoinOutputFlags(flags.matched, right_unmatched=flags.right_unmatched)
            for frame in right_frames:
                yield from _BuildSide(operation, frame).join_batches(operator, left_batches, remaining_flags)


@implements(tables.BroadcastJoin)
def run_broadcast_join(operator: Operator[tables.BroadcastJoin], left: Frames) -> Iterator[PolarsBatch]:
    operation = operator.operation
    build_side = prepare_broadcast(operator, operation.schemas[1], lambda right: _BuildSide(operation, right))
    return build_side.join_batches(operator, left, JOIN_OUTPUT_FLAGS[operation.how])


@implements(tables.KeyFilter)
def filter_by_keys(operator: Operator[tables.KeyFilter], batches: Frames) -> Iterator[PolarsBatch]:
    operation, batches_to_skip = operator.operation, 0
    bitmap = prepare_broadcast(operator, operation.key_schema, lambda keys: KeyBitmap(keys.to_series()))
    for batch in batches:
        if batches_to_skip:
            batches_to_skip -= 1
        elif np.count_nonzero(mask := bitmap.test_keys(batch.frame[operation.column])) > _MAX_USEFUL_PASS_RATE * len(
            mask
        ):
            batches_to_skip = _SKIPPED_BATCH_COUNT
        else:
            batch = batch.take(np.flatnonzero(mask))
        yield batch


def prepare_broadcast(operator: Operator[Any], schema: Schema, prepare: Callable[[pl.DataFrame], T]) -> T:
    """Return `prepare` of the columns `schema` of the broadcast input. A worker calls it once in a phase."""
    cache = operator.attempt.program.worker_cache
    if operator.operation not in cache:
        frames = [_select_columns(batch.frame, list(schema)) for batch in operator.read_broadcast_input()]
        frame = pl.concat(frames or [pl.DataFrame(schema=schema)], rechunk=True)
        del frames
        cache[operator.operation] = prepare(frame)
    return cache[operator.operation]  # type: ignore[no-any-return]


def _select_columns(frame: pl.DataFrame, names: Any) -> pl.DataFrame:
    return build_frame_from_columns(map(frame.get_column, names)) if names else pl.DataFrame(height=frame.height)


def _select_keys(frame: pl.DataFrame, names: tuple[str, ...]) -> pl.DataFrame:
    """Return the key columns `names` of `frame`. All rows of a cross join have the same key."""
    if not names:
        return pl.DataFrame({"0": np.zeros(frame.height, np.int64)})
    return PolarsBatch(frame, make_key_columns(names)).select_keys().frame


def _gather_rows(frame: pl.DataFrame, rows: Any) -> list[pl.Series]:
    """Return the columns of `frame` at the indices `rows`, with nulls for `NO_MATCH`."""
    indices = pl.Series(rows).cast(pl.UInt32, strict=False)
    return [column.gather(indices) for column in frame]


class _BuildSide:
    def __init__(self, operation: tables.FrameJoinBase, right: pl.DataFrame) -> None:
        self._operation = operation
        right = right.rechunk()
        self._index = KeyIndex(_select_keys(right, operation.right_keys), operation.nulls_equal)
        self._left_columns, right_columns = (
            [name for name in operation.columns if name in schema] for schema in operation.schemas
        )
        self._right = _select_columns(right, right_columns)

    def join_batches(self, operator: Operator[Any], left: Frames, flags: JoinOutputFlags) -> Iterator[PolarsBatch]:
        """Yield the join with `left`, in the order of the left rows and then of the right rows."""
        max_bytes = max(2 * get_max_batch_bytes(operator), _MIN_OUTPUT_BYTES)
        is_group_matched = np.zeros(self._right.height + 1 if flags.right_unmatched else 0, np.bool_)
        for batch in coalesce_input(operator, left):
            groups = self._index.find_groups(_select_keys(batch.frame, self._operation.left_keys))
            frame, is_matched = _select_columns(batch.frame, self._left_columns), groups != NO_MATCH
            if flags.right_unmatched:
                is_group_matched[groups[is_matched]] = True
            if not (flags.matched and flags.left_unmatched):
                is_retained = is_matched & flags.matched | ~is_matched & flags.left_unmatched
                if not is_retained.all():
                    frame, groups = frame.filter(pl.Series(is_retained)), groups[is_retained]
            if flags.omit_right_values:
                yield PolarsBatch(frame)
            elif len(groups):
                yield from self._join_groups(frame, groups, max_bytes)
        if flags.right_unmatched:
            right_rows = np.flatnonzero(~is_group_matched[self._index.groups])
            empty_left = _select_columns(pl.DataFrame(schema=self._operation.schemas[0]), self._left_columns)
            yield self._build_output(list(empty_left.clear(len(right_rows))), right_rows)

    def _join_groups(self, left: pl.DataFrame, groups: RowIndices, max_bytes: int) -> Iterator[PolarsBatch]:
        """Yield each row of `left` with each row of its group, in batches whose computed size is within `max_bytes`."""
        if not self._index.has_duplicates:
            has_small_output = len(groups) * self._max_right_size <= max_bytes
            for span in [slice(None)] if has_small_output else iter_spans(self._right_sizes[groups], max_bytes):
                yield self._build_output([column[span] for column in left], groups[span])
            return
        left, left_sizes = left.rechunk(), compute_row_sizes(left)
        sorted_rows, group_starts, group_sizes = self._rows_by_group
        match_counts = group_sizes[groups]
        for left_span in iter_spans(match_counts, max_bytes // _ROW_PAIR_BYTES):
            counts = match_counts[left_span]
            left_rows = np.arange(left_span.start, left_span.stop).repeat(counts)
            offsets = (group_starts[groups[left_span]] - counts.cumsum() + counts).repeat(counts)
            right_rows = sorted_rows[offsets + np.arange(len(offsets))]
            for span in iter_spans(left_sizes[left_rows] + self._right_sizes[right_rows], max_bytes):
                yield self._build_output(_gather_rows(left, left_rows[span]), right_rows[span])

    def _build_output(self, left_columns: list[pl.Series], right_rows: Any) -> PolarsBatch:
        columns = {column.name: column for column in [*left_columns, *_gather_rows(self._right, right_rows)]}
        return PolarsBatch(build_frame_from_columns(columns[name] for name in self._operation.columns))

    # The last item of each of the following arrays is for `NO_MATCH`, which is one row of nulls.

    @cached_property
    def _right_sizes(self) -> Sizes:
        return np.append(compute_row_sizes(self._right), 8 * self._right.width)

    @cached_property
    def _max_right_size(self) -> int:
        return int(self._right_sizes.max())

    @cached_property
    def _rows_by_group(self) -> tuple[RowIndices, Sizes, RowIndices]:
        """The row indices sorted by group, and the start offset and the row count of each group."""
        groups = self._index.groups
        rows = np.flatnonzero(groups != NO_MATCH)
        sorted_rows = np.sort(groups[rows].astype(np.int64) << 32 | rows).astype(np.int32)  # Faster than a stable sort.
        sizes = np.append(np.bincount(groups[rows], minlength=len(groups)), 1).astype(np.int32)
        return np.append(sorted_rows, np.int32(NO_MATCH)), sizes.cumsum() - sizes, sizes
