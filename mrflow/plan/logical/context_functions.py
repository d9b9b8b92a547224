"""Functions whose result for a row depends on the rows before or after it, such as `shift` and `cum_sum`.

They run in two passes. The first reduces each partition to a *context*: the few rows that other partitions need from
it. The second lets Polars compute each batch between the contexts of all preceding and all following rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import polars as pl

from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.frame_functions import collect_query
from mrflow.tokens import fingerprint_token

VALUE_COLUMN = "\0context value"


class ContextFunction:
    """The base class. Both reductions must be associative, because they also merge concatenated contexts."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The input columns of `extract_context`."""
        raise NotImplementedError

    @property
    def needs_following_rows(self) -> bool:
        return True

    def extract_context(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame.select(map(make_column_reference, self.columns))

    def reduce_preceding(self, context: pl.DataFrame) -> pl.DataFrame:
        """Return the part of `context` that later rows need."""
        raise NotImplementedError

    def reduce_following(self, context: pl.DataFrame) -> pl.DataFrame:
        """Return the part of `context` that earlier rows need."""
        raise NotImplementedError

    def apply_to(self, frame: pl.DataFrame, preceding: pl.DataFrame, following: pl.DataFrame) -> pl.DataFrame:
        raise NotImplementedError


@fingerprint_token("RowIndex", "name is_reversed")
@dataclass(frozen=True)
class RowIndex(ContextFunction):
    """The function that adds the index of each row as the Int64 column `name`. Its context is a row count."""

    name: str
    is_reversed: bool = False  # Whether the last row has the index 0.

    @property
    def columns(self) -> tuple[str, ...]:
        return ()

    @property
    def needs_following_rows(self) -> bool:
        return self.is_reversed

    def extract_context(self, frame: pl.DataFrame) -> pl.DataFrame:
        return pl.DataFrame({VALUE_COLUMN: [frame.height]})

    def reduce_preceding(self, context: pl.DataFrame) -> pl.DataFrame:
        return context.sum()

    reduce_following = reduce_preceding

    def apply_to(self, frame: pl.DataFrame, preceding: pl.DataFrame, following: pl.DataFrame) -> pl.DataFrame:
        start = (following if self.is_reversed else preceding).item()
        indices = pl.int_range(start, start + frame.height, eager=True).alias(self.name)
        return frame.with_columns(indices.reverse() if self.is_reversed else indices)


@dataclass(frozen=True)
class _ColumnFunction(ContextFunction):
    """A function that adds the column `name`: `expression` with `source` as its `VALUE_COLUMN`."""

    name: str
    source: str
    expression: pl.Expr

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.source,)

    def extract_context(self, frame: pl.DataFrame) -> pl.DataFrame:
        return frame[self.source].to_frame(VALUE_COLUMN)

    def _evaluate_expression(self, values: pl.DataFrame) -> pl.DataFrame:
        return collect_query(values.lazy().select(self.expression.alias(VALUE_COLUMN)))

    def apply_to(self, frame: pl.DataFrame, preceding: pl.DataFrame, following: pl.DataFrame) -> pl.DataFrame:
        results = self._evaluate_expression(pl.concat([preceding, self.extract_context(frame), following]))
        return frame.with_columns(results.to_series().slice(preceding.height, frame.height).alias(self.name))


@fingerprint_token("BoundedFunction", "name source expression preceding_count following_count")
@dataclass(frozen=True)
class BoundedFunction(_ColumnFunction):
    """A function of at most `preceding_count` earlier and `following_count` later rows, such as `shift`."""

    preceding_count: int
    following_count: int

    @property
    def needs_following_rows(self) -> bool:
        return self.following_count > 0

    def reduce_preceding(self, context: pl.DataFrame) -> pl.DataFrame:
        return context.tail(self.preceding_count)

    def reduce_following(self, context: pl.DataFrame) -> pl.DataFrame:
        return context.head(self.following_count)


@fingerprint_token("CumulativeFunction", "name source expression is_reversed")
@dataclass(frozen=True)
class CumulativeFunction(_ColumnFunction):
    """A function whose last non-null result can replace all rows up to it, such as `cum_sum` or `forward_fill`."""

    is_reversed: bool

    @property
    def needs_following_rows(self) -> bool:
        return self.is_reversed

    def reduce_preceding(self, context: pl.DataFrame) -> pl.DataFrame:
        return context.clear() if self.is_reversed else self._evaluate_expression(context.drop_nulls()).tail(1)

    def reduce_following(self, context: pl.DataFrame) -> pl.DataFrame:
        return self._evaluate_expression(context.drop_nulls()).head(1) if self.is_reversed else context.clear()


@fingerprint_token("RollingAggregate", "index keys used_columns outputs options lookbehind lookahead")
@dataclass(frozen=True)
class RollingAggregate(ContextFunction):
    """`LazyFrame.rolling(...).agg(outputs)` on rows that are sorted by `keys`, and then by `index`."""

    index: str
    keys: tuple[str, ...]
    used_columns: tuple[str, ...]
    outputs: list[pl.Expr]
    options: dict[str, Any]
    # Upper bounds on the distance from a row to the ends of its window, in the physical unit of `index`.
    lookbehind: int
    lookahead: int

    @property
    def columns(self) -> tuple[str, ...]:
        return self.used_columns

    def _select_neighbors(self, context: pl.DataFrame, row_index: int, max_distance: int) -> pl.DataFrame:
        """Return the rows of `context` that have the keys of the row at `row_index`, and are near it."""
        if context.is_empty():
            return context
        positions = context[self.index].to_physical().cast(pl.Int128)
        is_near = (positions - positions[[row_index]]).abs() <= max_distance
        context = context.filter(is_near.fill_null(True))  # Polars reports a null in the index.
        for key in self.keys:
            context = context.filter(context[key].eq_missing(context[key][[row_index]]))
        return context

    def reduce_preceding(self, context: pl.DataFrame) -> pl.DataFrame:
        return self._select_neighbors(context, -1, self.lookbehind)

    def reduce_following(self, context: pl.DataFrame) -> pl.DataFrame:
        return self._select_neighbors(context, 0, self.lookahead)

    def apply_to(self, frame: pl.DataFrame, preceding: pl.DataFrame, following: pl.DataFrame) -> pl.DataFrame:
        rows = pl.concat([preceding, self.extract_context(frame), following], rechunk=True).lazy()
        keys = list(map(make_column_reference, self.keys))
        windows = rows.rolling(make_column_reference(self.index), group_by=keys or None, **self.options)
        return collect_query(windows.agg(self.outputs)).slice(preceding.height, frame.height)
