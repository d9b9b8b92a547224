"""The methods of `Table` that change or depend on the order of its rows."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Sequence
from typing import Any, Self

import polars as pl
from polars._utils.slice import LazyPolarsSlice

from mrflow.api.table.base import wrap_polars_errors
from mrflow.api.table.columns import ColumnMethods
from mrflow.api.validation import get_call_site, validate_integer
from mrflow.plan.logical import builder, nodes
from mrflow.plan.logical.builder import resolve_method_schema
from mrflow.plan.logical.context_functions import RowIndex
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import (
    make_empty_frame,
    parse_expressions,
)
from mrflow.plan.logical.frame_functions import MethodCall

Flags = bool | Sequence[bool]
_MAX_HEAD_ROWS = 1_000_000  # `head` collects at most this many rows in one partition.


class OrderMethods(ColumnMethods):
    def sort(
        self,
        by: Any,
        *more_by: Any,
        descending: Flags = False,
        nulls_last: Flags = False,
        maintain_order: bool = False,
        multithreaded: bool = True,
    ) -> Self:
        """Return the rows sorted by `by` and `more_by`. The sort is stable and spans all partitions.

        `descending` and `nulls_last` are each one flag for all keys, or a sequence with one flag per key.
        `maintain_order` requires rows with equal keys to retain their input order. `multithreaded` is not used.
        """
        with wrap_polars_errors() as call_site:
            keys = parse_expressions([by, *more_by])
            resolve_method_schema(
                MethodCall("sort", (keys,), {"descending": descending, "nulls_last": nulls_last}), self._node
            )
            flags = _to_flag_list(descending), _to_flag_list(nulls_last)
            node = builder.build_sort(self._node, keys, *flags, maintain_order, call_site)
            return self._derive(node, "sort", (tuple(keys), *map(tuple, flags), maintain_order))

    def top_k(self, k: int, *, by: Any, reverse: Flags = False) -> Self:
        """Return the `k` rows that are largest by `by`, or smallest where `reverse` is true. Nulls sort last."""
        descending = not reverse if isinstance(reverse, bool) else [not flag for flag in reverse]
        return self.sort(by, descending=descending, nulls_last=True).head(k)

    def bottom_k(self, k: int, *, by: Any, reverse: Flags = False) -> Self:
        """Return the `k` rows that are smallest by `by`, or largest where `reverse` is true. Nulls sort last."""
        return self.sort(by, descending=reverse, nulls_last=True).head(k)

    def reverse(self) -> Self:
        """Return the rows in reverse order."""
        table, row_id = self._add_row_ids()
        return table.sort(row_id, descending=True).drop(row_id)

    def head(self, n: int | None = 5) -> Self:
        """Return a table of the first `n` rows."""
        if n is None:
            return self
        count = validate_integer("n", n, min_value=0)
        if count > _MAX_HEAD_ROWS:
            return self._filter_by_index(lambda index: index < count)
        node = nodes.Limit(call=get_call_site(), schema=self._node.schema, inputs=(self._node,), count=count)
        return self._derive(node, "head", count)

    def limit(self, n: int = 5) -> Self:
        """Return a table of the first `n` rows. This is an alias of `head`."""
        return self.head(n)

    def tail(self, n: int = 5) -> Self:
        """Return a table of the last `n` rows."""
        count = validate_integer("n", n, min_value=0)
        return self._filter_by_index(lambda index: index < count, is_reversed=True)

    def first(self) -> Self:
        """Return a table of the first row."""
        return self.head(1)

    def last(self) -> Self:
        """Return a table of the last row."""
        return self.tail(1)

    def slice(self, offset: int, length: int | None = None) -> Self:
        """Return `length` rows, by default all, from the row `offset`. A negative `offset` counts from the end."""
        offset = validate_integer("offset", offset, min_value=-sys.maxsize)
        stop = sys.maxsize if length is None else offset + validate_integer("length", length, min_value=0)
        if offset < 0:
            return self._filter_by_index(lambda index: (-1 - index).is_between(offset, stop, "left"), is_reversed=True)
        if offset == 0:
            return self.head(length)
        table = self.head(stop) if stop <= _MAX_HEAD_ROWS else self
        return table._filter_by_index(lambda index: index.is_between(offset, stop, "left"))

    __iter__ = None  # Otherwise Python would iterate through `__getitem__`.

    def __getitem__(self, item: builtins.slice) -> Self:
        if not isinstance(item, builtins.slice):
            raise TypeError("A Table can only be subscripted with a slice of rows. Use select or filter.")
        with wrap_polars_errors():
            return LazyPolarsSlice(self).apply(item)  # type: ignore[arg-type, return-value]

    def gather_every(self, n: int, offset: int = 0) -> Self:
        """Return every `n`th row, from the row `offset`."""
        step, start = validate_integer("n", n), validate_integer("offset", offset, min_value=0)
        return self._filter_by_index(lambda index: (index >= start) & (index % step == start % step))

    def clear(self, n: int = 0) -> Self:
        """Return a table with the same schema, and `n` rows of nulls."""
        return self._convert(make_empty_frame(self._node.schema).clear(n))

    def with_row_index(self, name: str = "index", offset: int = 0) -> Self:
        """Return a table whose first column, `name`, numbers the rows from `offset`."""
        with wrap_polars_errors():
            schema = resolve_method_schema(MethodCall("with_row_index", (name, offset)), self._node)
            table, index = self._add_row_index()
            numbers = (pl.col(index) + offset).cast(schema[name]).alias(name)
            return table.select(numbers, *map(make_column_reference, self.columns))

    def shift(self, n: Any = 1, *, fill_value: Any = None) -> Self:
        """Return the table with its values moved down by `n` rows. `fill_value` replaces those that are missing."""
        with wrap_polars_errors():
            return self.with_columns(pl.all().shift(n, fill_value=fill_value))

    def interpolate(self) -> Self:
        """Return a table with the nulls between two values interpolated linearly. It runs in one partition."""
        return self.with_columns(pl.all().interpolate())

    def _add_row_ids(self, purpose: str = "position") -> tuple[Self, str]:
        """Return this table with a temporary column that increases with each row, and the name of that column."""
        node, name = builder.add_row_ids(self._node, get_call_site(), purpose)
        return self._derive(node, "row_ids", name), name

    def _add_row_index(self, is_reversed: bool = False) -> tuple[Self, str]:
        """Return this table with a temporary column that numbers its rows from 0, and the name of that column."""
        name = builder.make_temp_column_name("index", self._node.schema)
        node = builder.apply_context_functions(self._node, [RowIndex(name, is_reversed)], get_call_site())
        return self._derive(node, "row_index", (name, is_reversed)), name

    def _filter_by_index(self, make_predicate: Callable[[pl.Expr], pl.Expr], is_reversed: bool = False) -> Self:
        table, index = self._add_row_index(is_reversed)
        return table.filter(make_predicate(pl.col(index))).drop(index)


def _to_flag_list(flags: Flags) -> list[bool]:
    return [flags] if isinstance(flags, bool) else list(flags)
