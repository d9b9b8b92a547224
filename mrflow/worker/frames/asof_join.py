"""The as-of joins that hold their right input, or some of its groups, in memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from mrflow.batch.polars_batch import PolarsBatch, make_key_columns
from mrflow.plan.logical.asof_function import AsofFunction
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.physical import frames as tables
from mrflow.worker.frames.batching import Frames, attach_keys, coalesce_input, wrap_polars_errors
from mrflow.worker.frames.join import prepare_broadcast
from mrflow.worker.operator import Operator, implements
from mrflow.worker.shuffle.external_partitioning import iter_join_ranges, iter_range_batches

_POSITION_COLUMN = "\0asof position"


@implements(tables.BroadcastAsofJoin)
def run_broadcast_asof_join(operator: Operator[tables.BroadcastAsofJoin], left: Frames) -> Iterator[PolarsBatch]:
    right = prepare_broadcast(operator, operator.operation.right_schema, partial(_SortedRightSide, operator.function))
    return _join_batches(operator, left, right)


@implements(tables.AsofJoin)
def run_asof_join(operator: Operator[tables.AsofJoin], left: Frames, right: Frames) -> Iterator[PolarsBatch]:
    keys, empty_frame = make_key_columns(operator.function.groups), pl.DataFrame(schema=operator.operation.right_schema)
    for left_batches, right_range in iter_join_ranges(
        attach_keys(left, keys), attach_keys(right, keys), operator.memory_budget // 4
    ):
        right_frame = pl.concat(
            [empty_frame, *(batch.frame for batch in iter_range_batches(right_range))], rechunk=True
        )
        yield from _join_batches(operator, left_batches, _SortedRightSide(operator.function, right_frame))


def _join_batches(operator: Operator[Any], left: Frames, right: _SortedRightSide) -> Iterator[PolarsBatch]:
    for batch in coalesce_input(operator, left):
        with wrap_polars_errors(operator):
            frame = right.join_frame(batch.frame)
        yield PolarsBatch(frame)


class _SortedRightSide:
    def __init__(self, function: AsofFunction, right: pl.DataFrame) -> None:
        self._function, self._key = function, make_column_reference(function.key)
        self._right = right if right[function.key].is_sorted() else right.sort(self._key, maintain_order=True)
        position, groups = pl.col(_POSITION_COLUMN), list(map(make_column_reference, function.groups))
        previous, following = position.shift(1, fill_value=-1), position.shift(-1, fill_value=right.height)
        if groups:
            previous, following = previous.over(groups), following.over(groups)
        neighbors = self._right.with_columns(pl.int_range(pl.len(), dtype=pl.Int32).alias(_POSITION_COLUMN))
        neighbors = neighbors.select(previous.alias("\0previous"), following.alias("\0next"), self._key, *groups)
        if function.options["strategy"] == "nearest":  # It matches the last of the rows that have the next key.
            neighbors = neighbors.with_columns(pl.col("\0previous").min().over(self._key, *groups))
        # For each row, the index of the previous and of the next row of its group.
        self._previous_indices, self._next_indices = (neighbors[name].to_numpy() for name in ("\0previous", "\0next"))

    def join_frame(self, left: pl.DataFrame) -> pl.DataFrame:
        keys = left[self._function.key]
        if keys.is_sorted():
            return self._function.join_frames(left, self._select_candidates(keys))
        sorted_left = left.with_row_index(_POSITION_COLUMN).sort(self._key)
        joined = self._function.join_frames(sorted_left, self._select_candidates(sorted_left[self._function.key]))
        return joined.sort(_POSITION_COLUMN).drop(_POSITION_COLUMN)

    def _select_candidates(self, sorted_keys: pl.Series) -> pl.DataFrame:
        """Return the right rows in the range of `sorted_keys`, and each group's nearest rows on both sides of it."""
        keys, right_keys = sorted_keys.drop_nulls(), self._right[self._function.key]
        if keys.is_empty() or right_keys.is_empty():
            return self._right.clear()
        start, stop = (
            right_keys.search_sorted(keys[:1], "left").item(),
            right_keys.search_sorted(keys[-1:], "right").item(),
        )
        earlier = np.flatnonzero(self._next_indices[:start] >= start)
        later = stop + np.flatnonzero(self._previous_indices[stop:] < stop)
        return pl.concat([self._right[earlier], self._right[start:stop], self._right[later]], rechunk=True)
