"""The methods of `Table` that group or aggregate its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Self

import polars as pl

from mrflow.api.table.base import TableLike, wrap_polars_errors
from mrflow.api.table.groups import Cogroups, GroupBy, WindowGroupBy
from mrflow.api.table.joins import JoinMethods
from mrflow.api.validation import make_usage_error
from mrflow.plan.logical import builder
from mrflow.plan.logical.builder import resolve_method_schema
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import (
    make_empty_frame,
    parse_expressions,
    resolve_schema,
)
from mrflow.plan.logical.frame_functions import MethodCall
from mrflow.plan.logical.time_windows import TimeWindows

Duration = str | timedelta
_ORDER_COLUMN = "\0first row"
# The aggregate that leaves one partial result of each `pivot` function unchanged, and gives its value for no rows.
_PIVOT_MERGES = dict.fromkeys(["first", "last", "min", "max", "mean", "median"], "first") | {"sum": "sum", "len": "sum"}


class AggregateMethods(JoinMethods):
    def group_by(self, *by: Any, maintain_order: bool = False, **named_by: Any) -> GroupBy[Self]:
        """Return a `GroupBy` on the key expressions `by` and `named_by`.

        If `maintain_order` is true, the groups are in the order of their first rows.
        """
        with wrap_polars_errors():
            keys = parse_expressions(by, named_by)
            if not resolve_schema(keys, self._node.schema):
                raise make_usage_error("at least one grouping key is required.")
            return GroupBy(self, keys, maintain_order)

    def group_by_dynamic(
        self,
        index_column: Any,
        *,
        every: Duration,
        period: Duration | None = None,
        offset: Duration | None = None,
        include_boundaries: bool = False,
        closed: str = "left",
        label: str = "left",
        group_by: Any = None,
        start_by: str = "window",
    ) -> GroupBy[Self]:
        """Return the rows grouped by windows of `index_column` that start `every` apart and last for `period`.

        The parameters are as in Polars. The table does not have to be sorted.
        """
        options = {"every": every, "period": period, "offset": offset, "include_boundaries": include_boundaries}
        options |= {"closed": closed, "label": label, "start_by": start_by}
        return self._group_by_windows("group_by_dynamic", index_column, group_by, options)

    def rolling(
        self,
        index_column: Any,
        *,
        period: Duration,
        offset: Duration | None = None,
        closed: str = "right",
        group_by: Any = None,
    ) -> GroupBy[Self]:
        """Return a group for each row, with the rows whose `index_column` is within `period` of it.

        The parameters are as in Polars. Without `group_by`, the table must be sorted by `index_column`.
        """
        return self._group_by_windows(
            "rolling", index_column, group_by, {"period": period, "offset": offset, "closed": closed}
        )

    def _group_by_windows(self, method: str, index: Any, keys: Any, options: dict[str, Any]) -> GroupBy[Self]:
        with wrap_polars_errors():
            windows = TimeWindows(
                method, parse_expressions([index])[0], parse_expressions([] if keys is None else [keys]), options
            )
            windows.apply_to(make_empty_frame(self._node.schema)).agg().collect_schema()
            return WindowGroupBy(self, windows)

    def unique(self, subset: Any = None, *, keep: str = "any", maintain_order: bool = False) -> Self:
        """Return a table without duplicate rows, compared on the columns `subset`, which defaults to all columns.

        `keep` selects the duplicate to retain: "any", "first", "last" or "none". `maintain_order` preserves the input
        order.
        """
        with wrap_polars_errors() as call_site:
            resolve_method_schema(MethodCall("unique", (subset,), {"keep": keep}), self._node)
            keys = (
                list(map(make_column_reference, self._node.schema)) if subset is None else parse_expressions([subset])
            )
            return self._derive(
                builder.build_unique(self._node, keys, keep, maintain_order, call_site),
                "unique",
                (tuple(keys), keep, maintain_order),
            )

    def cogroup(self, other: TableLike, on: str | Sequence[str]) -> Cogroups[Self]:
        """Return the `Cogroups` of this table and `other` by the columns `on`, whose dtypes must match."""
        with wrap_polars_errors():
            other = self._convert(other)
            keys, inputs = [on] if isinstance(on, str) else list(on), (self._node, other._node)
            left, right = (resolve_schema(map(make_column_reference, keys), node.schema) for node in inputs)
            if left != right:
                raise make_usage_error(
                    f"the key dtypes of the two tables differ: {left} and {right}. Cast one of them."
                )
            return Cogroups(self, other, keys)

    def pivot(
        self,
        on: Any,
        on_columns: Any,
        *,
        index: Any = None,
        values: Any = None,
        aggregate_function: Any = None,
        maintain_order: bool = False,
        separator: str = "_",
        column_naming: str = "auto",
    ) -> Self:
        """Return one row for each value of `index`, with a column of `values` for each of the `on_columns` of `on`.

        The parameters are as in Polars. Unless `aggregate_function` is the name of an aggregate, the rows of one index
        value must fit in `memory`.
        """
        with wrap_polars_errors() as call_site:
            options = {"aggregate_function": aggregate_function, "separator": separator, "column_naming": column_naming}
            on_columns = on_columns if isinstance(on_columns, pl.DataFrame | pl.Series | str) else pl.Series(on_columns)
            method = MethodCall("pivot", (on, on_columns), options | {"index": index, "values": values})
            schema = resolve_method_schema(method, self._node)
            on, index, values = (
                None if names is None else self._resolve_column_names([names]) for names in (on, index, values)
            )
            other_names = [name for name in self.columns if name not in [*on, *(index or ()), *(values or ())]]
            index, values = (other_names if names is None else names for names in (index, values))
            table, order_columns = self, [_ORDER_COLUMN] * (maintain_order and bool(index))
            if order_columns:
                table, row_id = table._add_row_ids()
                table = table.rename({row_id: _ORDER_COLUMN})
            if (
                isinstance(aggregate_function, str)
                and aggregate_function in _PIVOT_MERGES
                and not {*on, *index} & {*values}
            ):
                aggregates = [getattr(make_column_reference(name), aggregate_function)() for name in values]
                table = table.group_by(dict.fromkeys([*index, *on])).agg(*aggregates, pl.col(order_columns).min())
                options["aggregate_function"] = _PIVOT_MERGES[aggregate_function]
            if order_columns:
                table = table.with_columns(pl.col(_ORDER_COLUMN).min().over(index))
            options |= {"index": [*index, *order_columns], "values": values, "maintain_order": True}
            node = builder.build_grouped_call(
                table._node, index, MethodCall("pivot", (on, on_columns), options), call_site
            )
            table = table._derive(node, "pivot", (on, on_columns, tuple(options.items())))
            return (table.sort(order_columns) if order_columns else table)._conform_columns(schema)

    def _aggregate_columns(self, method: str, *arguments: Any, accepts_dtype: Callable[[pl.DataType], bool]) -> Self:
        """Return one row with the aggregate `method` of each column, and null for the dtypes that Polars skips."""
        with wrap_polars_errors():
            schema = resolve_method_schema(MethodCall(method, arguments), self._node)
            names = [name for name, dtype in self._node.schema.items() if accepts_dtype(dtype)]
            aggregates = [getattr(make_column_reference(name), method)(*arguments) for name in names]
            return self.select(aggregates or pl.len().alias("\0row count"))._conform_columns(schema)

    def count(self) -> Self:
        """Return one row with the number of non-null values in each column."""
        return self.select(pl.all().count())

    def null_count(self) -> Self:
        """Return one row with the number of nulls in each column."""
        return self.select(pl.all().null_count())

    def sum(self) -> Self:
        """Return one row with the sum of each column."""
        return self._aggregate_columns("sum", accepts_dtype=lambda dtype: _is_number(dtype) or dtype == pl.Duration)

    def min(self) -> Self:
        """Return one row with the minimum of each column."""
        return self._aggregate_columns("min", accepts_dtype=lambda dtype: dtype != pl.Null)

    def max(self) -> Self:
        """Return one row with the maximum of each column."""
        return self._aggregate_columns("max", accepts_dtype=lambda dtype: dtype != pl.Null)

    def mean(self) -> Self:
        """Return one row with the mean of each column."""
        return self._aggregate_columns("mean", accepts_dtype=_is_number_or_time)

    def median(self) -> Self:
        """Return one row with the median of each column."""
        return self._aggregate_columns("median", accepts_dtype=_is_number_or_time)

    def quantile(self, quantile: Any, interpolation: str = "nearest") -> Self:
        """Return one row with the `quantile` of each column."""
        return self._aggregate_columns(
            "quantile", quantile, interpolation, accepts_dtype=lambda dtype: dtype.is_numeric() or dtype.is_temporal()
        )

    def std(self, ddof: int = 1) -> Self:
        """Return one row with the standard deviation of each column, with `ddof` delta degrees of freedom."""
        return self._aggregate_columns("std", ddof, accepts_dtype=_is_number)

    def var(self, ddof: int = 1) -> Self:
        """Return one row with the variance of each column, with `ddof` delta degrees of freedom."""
        return self._aggregate_columns("var", ddof, accepts_dtype=_is_number)


def _is_number(dtype: pl.DataType) -> bool:
    return dtype.is_numeric() or dtype == pl.Boolean


def _is_number_or_time(dtype: pl.DataType) -> bool:
    return _is_number(dtype) or dtype.is_temporal()
