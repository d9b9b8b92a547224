"""Pruning by statistics. Minimums and maximums skip a row group or a file only if it certainly has no match."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from typing import Any, TypeVar

import polars as pl
import pyarrow.parquet as pq

from mrflow.batch.polars_batch import Schema
from mrflow.formats.parquet.reader import RowGroup, get_leaf_indices

T = TypeVar("T")
_CLOSED_OPTIONS: Any = ("both", "left", "right", "none")


def prune_row_groups(
    file: pq.ParquetFile, groups: list[RowGroup], predicates: list[pl.Expr], schema: Schema
) -> list[RowGroup]:
    """Return the `groups` that may satisfy `predicates`. `schema` has the columns that are read without a cast."""
    leaf_indices = get_leaf_indices(file) if predicates else {}
    return prune_by_bounds(
        groups, predicates, schema, lambda group, name: get_min_max(group.metadata.column(leaf_indices[name]))
    )


def prune_by_bounds(
    items: list[T], predicates: list[pl.Expr], schema: Schema, get_bounds: Callable[[T, str], tuple[Any, Any]]
) -> list[T]:
    """Return the `items` that may satisfy `predicates`. `get_bounds` gives a column's limits, or None if unknown."""
    for predicate in predicates:
        if items and (statistics_filter := _build_statistics_filter(predicate, schema)):
            name, condition = statistics_filter
            bounds = [get_bounds(item, name) for item in items]
            with suppress(pl.exceptions.PolarsError):
                statistics = pl.DataFrame(bounds, schema={"min": schema[name], "max": schema[name]}, orient="row")
                items = list(compress(items, statistics.select(condition.fill_null(True)).to_series()))
    return items


def _build_statistics_filter(predicate: pl.Expr, schema: Schema) -> tuple[str, pl.Expr] | None:
    """Return (column name, condition) if `predicate` compares a column with constants, and None otherwise.

    The condition is true if a value in the range from its `min` column to its `max` column could satisfy `predicate`.
    """
    column, *constants = predicate.meta.pop()[::-1] or [predicate]
    if not column.meta.is_column() or any(constant.meta.root_names() for constant in constants):
        return None
    name, minimum, maximum = column.meta.output_name(), pl.col("min"), pl.col("max")
    if name not in schema or not all(_has_statistics_order(schema[name], constant) for constant in constants):
        return None
    if len(constants) == 2 and any(
        predicate.meta.eq(column.is_between(constants[0], constants[1], closed)) for closed in _CLOSED_OPTIONS
    ):
        return name, (maximum >= constants[0]) & (minimum <= constants[1])
    for value in constants if len(constants) == 1 else ():
        if predicate.meta.eq(column == value):
            return name, (maximum >= value) & (minimum <= value)
        comparisons = (operator.gt, maximum), (operator.ge, maximum), (operator.lt, minimum), (operator.le, minimum)
        for compare, bound in comparisons:
            if predicate.meta.eq(compare(column, value)):
                return name, compare(bound, value)
    return None


def _has_statistics_order(dtype: pl.DataType, constant: pl.Expr) -> bool:
    """Return True if a column of `dtype` is compared with `constant` in the order of its statistics.

    Floats and nanoseconds are excluded, because statistics omit NaN and Python's datetimes have no nanoseconds.
    """
    if dtype == pl.String:  # An Enum constant would impose the order of its categories.
        return pl.select(constant).dtypes == [pl.String]
    is_datetime = isinstance(dtype, pl.Datetime) and dtype.time_unit != "ns"
    return dtype.is_integer() or dtype.is_decimal() or dtype == pl.Date or is_datetime


def get_min_max(chunk: pq.ColumnChunkMetaData) -> tuple[Any, Any]:
    with suppress(OverflowError, ValueError):  # A date outside Python's range, or a truncated UTF-8 string.
        if chunk.is_stats_set and chunk.statistics.has_min_max:
            return chunk.statistics.min, chunk.statistics.max
    return None, None
