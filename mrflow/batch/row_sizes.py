"""The size of each row of a frame, so that an operation can divide its input by the size of its output."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

Sizes = NDArray[np.int64]
_FIXED_BYTES = 8
_VIEW_BYTES = 16


def compute_row_sizes(frame: pl.DataFrame) -> Sizes:
    """Return the approximate bytes of each row of `frame`, including all strings and list elements."""
    sizes = np.zeros(frame.height, np.int64)
    for column in frame:
        sizes += _compute_value_sizes(column)
    return sizes


def has_variable_size(dtype: pl.DataType) -> bool:
    return dtype in (pl.String, pl.Binary) or dtype.is_nested()


def _compute_value_sizes(column: pl.Series) -> Sizes | int:
    dtype, column = column.dtype, column.alias("")  # Series methods read a name such as "^a$" as a regular expression.
    if not has_variable_size(dtype):
        return _FIXED_BYTES
    if not dtype.is_nested():
        return _to_sizes(column.cast(pl.Binary).bin.size()) + _VIEW_BYTES
    if isinstance(dtype, pl.Struct):
        return compute_row_sizes(column.struct.unnest()) if dtype.fields else 0
    lists = column.arr.to_list() if isinstance(dtype, pl.Array) else column.to_physical()
    lengths = _to_sizes(lists.list.len())
    element_sizes = _compute_value_sizes(lists.explode(empty_as_null=False, keep_nulls=False))
    if isinstance(element_sizes, int):
        return lengths * element_sizes + _FIXED_BYTES
    end_offsets = np.cumulative_sum(element_sizes, include_initial=True)[lengths.cumsum()]
    sizes: Sizes = np.diff(end_offsets, prepend=0)
    return sizes + _FIXED_BYTES


def _to_sizes(counts: pl.Series) -> Sizes:
    return counts.fill_null(0).to_numpy().astype(np.int64)


def iter_spans(weights: NDArray[Any], max_weight: int) -> Iterator[slice]:
    """Divide `weights` into consecutive spans whose sums are at most `max_weight`, or that have a single item."""
    if weights.sum() <= max_weight:
        yield slice(0, len(weights))
        return
    cumulative_weights, start = weights.cumsum(), 0
    while start < len(weights):
        limit = cumulative_weights[start] - weights[start] + max_weight
        stop = max(start + 1, int(cumulative_weights.searchsorted(limit, "right")))
        yield slice(start, stop)
        start = stop
