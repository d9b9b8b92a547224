"""The grouped rows of a table, as returned by `group_by`, `group_by_dynamic`, `rolling` and `cogroup`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Self, TypeVar

import polars as pl

from mrflow.api.table.base import wrap_polars_errors
from mrflow.api.table.joins import JoinMethods
from mrflow.api.validation import make_usage_error, validate_callables
from mrflow.errors import CallSite
from mrflow.formats.types.series import to_polars_schema
from mrflow.plan.logical import builder, frame_functions, nodes
from mrflow.plan.logical.expressions import (
    parse_expressions,
)
from mrflow.plan.logical.nodes import Node
from mrflow.plan.logical.time_windows import TimeWindows, build_window_aggregate

T = TypeVar("T", bound=JoinMethods)


class GroupBy(Generic[T]):
    """The rows of a table grouped by key or by window. Its methods are those of Polars' `LazyGroupBy`."""

    def __init__(self, table: T, keys: list[pl.Expr], maintain_order: bool) -> None:
        self._table, self._node, self._keys, self._maintain_order = table, table._node, keys, maintain_order
        self._conditions: list[pl.Expr] = []

    def _derive(self, node: Node, token: str, arguments: object) -> T:
        return self._table._derive(node, token, (tuple(self._keys), self._maintain_order, arguments))

    def _aggregate(self, outputs: list[pl.Expr], call_site: CallSite) -> T:
        node = builder.build_group_by(self._node, self._keys, outputs, self._maintain_order, call_site)
        return self._derive(node, "group_by.agg", tuple(outputs))

    def agg(self, *aggs: Any, **named_aggs: Any) -> T:
        """Return a table with one row per group: its keys, then the aggregations `aggs` and `named_aggs`."""
        with wrap_polars_errors() as call_site:
            conditions = {f"\0having {index}": condition for index, condition in enumerate(self._conditions)}
            table = self._aggregate(parse_expressions(aggs, named_aggs | conditions), call_site)
            return table.filter(conditions.keys()).drop(conditions.keys()) if conditions else table

    def having(self, *predicates: Any) -> Self:
        """Return the groups for which all of the aggregate `predicates` are true."""
        groups = copy.copy(self)
        groups._conditions = self._conditions + parse_expressions(predicates)
        return groups

    def len(self, name: str | None = None) -> T:
        """Return a table with each group's keys and its row count, in the column `name` (default "len")."""
        return self.agg(pl.len().alias(name or "len"))

    def all(self) -> T:
        """Return each group's keys and a list of the values of each other column."""
        return self.agg(pl.all())

    def first(self, *, ignore_nulls: bool = False) -> T:
        """Return each group's keys and the first value of each other column."""
        return self.agg(pl.all().first(ignore_nulls=ignore_nulls))

    def last(self, *, ignore_nulls: bool = False) -> T:
        """Return each group's keys and the last value of each other column."""
        return self.agg(pl.all().last(ignore_nulls=ignore_nulls))

    def min(self) -> T:
        """Return each group's keys and the minimum of each other column."""
        return self.agg(pl.all().min())

    def max(self) -> T:
        """Return each group's keys and the maximum of each other column."""
        return self.agg(pl.all().max())

    def sum(self) -> T:
        """Return each group's keys and the sum of each other column."""
        return self.agg(pl.all().sum())

    def mean(self) -> T:
        """Return each group's keys and the mean of each other column."""
        return self.agg(pl.all().mean())

    def median(self) -> T:
        """Return each group's keys and the median of each other column."""
        return self.agg(pl.all().median())

    def n_unique(self) -> T:
        """Return each group's keys and the number of distinct values of each other column."""
        return self.agg(pl.all().n_unique())

    def quantile(self, quantile: float, interpolation: Any = "nearest") -> T:
        """Return each group's keys and the `quantile` of each other column."""
        return self.agg(pl.all().quantile(quantile, interpolation))

    def head(self, n: int = 5) -> T:
        """Return the first `n` rows of each group."""
        return self._explode_groups(pl.all().head(n))

    def tail(self, n: int = 5) -> T:
        """Return the last `n` rows of each group."""
        return self._explode_groups(pl.all().tail(n))

    def _explode_groups(self, values: pl.Expr) -> T:
        table = self.agg(values)
        names = table.columns[self.agg().width :]
        return table.explode(names, empty_as_null=True) if names else table

    def map_groups(self, function: Callable[[pl.DataFrame], pl.DataFrame], schema: Any) -> T:
        """Return a table of `function(frame)` for each group's `DataFrame`, which must fit in the `memory` setting.

        `schema` is the schema of the function's results, or None if it equals the table's schema.
        """
        validate_callables(function)
        if self._conditions or isinstance(self, WindowGroupBy):
            raise make_usage_error(
                "map_groups does not follow having, rolling or group_by_dynamic. Use agg, with "
                "pl.map_groups for a Python function."
            )
        with wrap_polars_errors() as call_site:
            output_schema = self._node.schema if schema is None else to_polars_schema(schema)
            keyed_node, keys = builder.add_key_columns(self._node, self._keys, call_site)
            group_function = partial(
                frame_functions.map_groups, function, output_schema, list(keys), list(self._node.schema)
            )
            node: Node = nodes.GroupedApply(
                call=call_site, schema=output_schema, inputs=(keyed_node,), keys=(keys,), function=group_function
            )
            if self._maintain_order:
                node = nodes.SinglePartitionApply(
                    call=call_site, schema=output_schema, inputs=(keyed_node,), function=group_function
                )
            return self._derive(node, "group_by.map_groups", (function, tuple(output_schema.items())))


class WindowGroupBy(GroupBy[T]):
    def __init__(self, table: T, windows: TimeWindows) -> None:
        super().__init__(table, windows.keys, maintain_order=True)
        self._windows = windows

    def _aggregate(self, outputs: list[pl.Expr], call_site: CallSite) -> T:
        windows = self._windows
        node = build_window_aggregate(self._node, windows, outputs, call_site)
        return self._derive(
            node, windows.method, (windows.index_column, tuple(windows.options.items()), tuple(outputs))
        )


class Cogroups(Generic[T]):
    """The rows of two tables grouped by the same keys, as returned by `Table.cogroup`."""

    def __init__(self, left: T, right: T, keys: list[str]) -> None:
        self._left, self._right, self._keys = left, right, keys

    def map_groups(self, function: Callable[[Any, pl.DataFrame, pl.DataFrame], pl.DataFrame], schema: Any) -> T:
        """Return a table of `function(key, left, right)` for each key that occurs in either table.

        `key` is a tuple, and `left` and `right` are the `DataFrame`s of that key's rows. `schema` is the schema of the
        function's results.
        """
        validate_callables(function)
        with wrap_polars_errors() as call_site:
            output_schema, keys = to_polars_schema(schema), tuple(self._keys)
            cogroup_function = partial(frame_functions.map_cogroups, function, output_schema, self._keys)
            inputs = self._left._node, self._right._node
            node = nodes.GroupedApply(
                call=call_site, schema=output_schema, inputs=inputs, keys=(keys, keys), function=cogroup_function
            )
            return self._left._derive(
                node, "cogroup.map_groups", (keys, function, tuple(output_schema.items())), self._right
            )
