"""The methods of `Table` that combine it with another table."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

import polars as pl

from mrflow.api.table.base import TableLike, wrap_polars_errors
from mrflow.api.table.ordering import OrderMethods
from mrflow.api.validation import get_call_site, make_usage_error
from mrflow.batch.polars_batch import Schema
from mrflow.plan.lineage import UNION
from mrflow.plan.logical import join_builder, nodes
from mrflow.plan.logical.asof_builder import build_asof_join
from mrflow.plan.logical.builder import resolve_method_schema
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import (
    parse_expressions,
)
from mrflow.plan.logical.frame_functions import MethodCall
from mrflow.plan.logical.predicates import split_join_conditions

_MATCH_COLUMN = "\0is matched"


class JoinMethods(OrderMethods):
    def join(
        self,
        other: TableLike,
        on: Any = None,
        how: str = "inner",
        *,
        left_on: Any = None,
        right_on: Any = None,
        suffix: str = "_right",
        validate: str = "m:m",
        nulls_equal: bool = False,
        coalesce: bool | None = None,
        maintain_order: str | None = None,
        build_side: str = "auto",
        allow_parallel: bool = True,
        force_parallel: bool = False,
    ) -> Self:
        """Return the join with `other` on the keys `on`, or `left_on` and `right_on`.

        The parameters are as in Polars. `how` is the join type, `suffix` is appended to duplicate column names from
        `other`, `validate` checks the cardinality of the keys, `nulls_equal` makes null keys match, and `coalesce`
        merges the key columns. `maintain_order` keeps the order of one input. The last three parameters are not used.

        If the measured size of one input is small, it is broadcast, and the other input is not shuffled.
        """
        with wrap_polars_errors() as call_site:
            options = {"on": on, "how": how, "left_on": left_on, "right_on": right_on, "suffix": suffix}
            options |= {"validate": validate, "nulls_equal": nulls_equal, "coalesce": coalesce}
            options |= {"maintain_order": maintain_order}
            other = self._convert(other)
            node = join_builder.build_join(self._node, other._node, options, call_site)
            keys = {name: tuple(parse_expressions([options[name]])) for name in ("on", "left_on", "right_on")}
            return self._derive(node, "join", tuple((options | keys).items()), other)

    def join_asof(
        self,
        other: TableLike,
        *,
        left_on: Any = None,
        right_on: Any = None,
        on: Any = None,
        by_left: str | Sequence[str] | None = None,
        by_right: str | Sequence[str] | None = None,
        by: str | Sequence[str] | None = None,
        strategy: str = "backward",
        suffix: str = "_right",
        tolerance: str | float | timedelta | None = None,
        allow_parallel: bool = True,
        force_parallel: bool = False,
        coalesce: bool = True,
        allow_exact_matches: bool = True,
        check_sortedness: bool = True,
    ) -> Self:
        """Return each row with the row of `other` whose key `on` is the nearest, among those with equal `by` columns.

        The parameters are as in Polars. Neither table has to be sorted, so `check_sortedness` is not used.
        """
        with wrap_polars_errors() as call_site:
            options = {"on": on, "left_on": left_on, "right_on": right_on, "strategy": strategy, "suffix": suffix}
            options |= {"tolerance": tolerance, "coalesce": coalesce, "allow_exact_matches": allow_exact_matches}
            groups = {"by": by, "by_left": by_left, "by_right": by_right}
            options |= {
                name: value if isinstance(value, str | None) else list(value) or None for name, value in groups.items()
            }
            other = self._convert(other)
            node = build_asof_join(self._node, other._node, options, call_site)
            return self._derive(node, "join_asof", tuple(options.items()), other)

    def join_where(self, other: TableLike, *predicates: Any, how: str = "inner", suffix: str = "_right") -> Self:
        """Return the pairs of rows that satisfy all `predicates`. `suffix` marks the duplicate columns of `other`.

        Without an equality between the two tables it compares all pairs, and one table must fit in `memory`.
        """
        with wrap_polars_errors():
            other, conditions = self._convert(other), parse_expressions(predicates)
            method = MethodCall("join_where", tuple(conditions), {"how": how, "suffix": suffix})
            right_names = list(resolve_method_schema(method, self._node, other._node))[self.width :]
            return self._join_on_conditions(
                other.rename(dict(zip(other.columns, right_names, strict=True))), conditions, how
            )

    def _join_on_conditions(self, right: Self, conditions: list[pl.Expr], how: str) -> Self:
        """Return the join with `right`, which has different column names. `how` may also be "semi" or "anti"."""
        names = self.columns if how in ("semi", "anti") else [*self.columns, *right.columns]
        left, left_id = (self, "") if how in ("inner", "right") else self._add_row_ids("left row")
        right, right_id = right._add_row_ids("right row") if how in ("right", "full") else (right, "")
        left_keys, right_keys, others = split_join_conditions(conditions, left._node.schema, right._node.schema)
        keys: dict[str, Any] = {"left_on": left_keys, "right_on": right_keys, "coalesce": False}
        matches = left.join(right, **keys) if left_keys else left.join(right, how="cross")
        matches = matches.filter(others) if others else matches
        if how in ("semi", "anti"):
            return left.join(matches.select(left_id), on=left_id, how=how).drop(left_id)
        unmatched = [
            table.join(matches.select(row_id), on=row_id, how="anti")
            for table, row_id in [(left, left_id), (right, right_id)]
            if row_id
        ]
        schema = {name: matches._node.schema[name] for name in names}
        first, *rest = (table._conform_columns(schema) for table in [matches, *unmatched])
        return first.union(*rest) if rest else first

    def _conform_columns(self, schema: Schema) -> Self:
        """Return the table with exactly the columns of `schema`. A column that it lacks is null."""
        if list(schema.items()) == list(self._node.schema.items()):
            return self
        columns = {name: make_column_reference(name) if name in self else pl.lit(None) for name in schema}
        table = self.with_columns(
            columns[name].cast(dtype).alias(name)
            for name, dtype in schema.items()
            if self._node.schema.get(name) != dtype
        )
        return table.select(map(make_column_reference, schema))

    def update(
        self,
        other: TableLike,
        on: str | Sequence[str] | None = None,
        how: str = "left",
        *,
        left_on: str | Sequence[str] | None = None,
        right_on: str | Sequence[str] | None = None,
        include_nulls: bool = False,
        maintain_order: str | None = "left",
    ) -> Self:
        """Return the table with the values of the matching rows of `other`. Without keys, rows match by index.

        A null in `other` replaces a value only if `include_nulls` is true. `how` is "left", "inner" or "full".
        """
        with wrap_polars_errors():
            left, right = self, self._convert(other)
            options = {"how": how, "left_on": left_on, "right_on": right_on, "include_nulls": include_nulls}
            schema = resolve_method_schema(MethodCall("update", (on,), options), left._node, right._node)
            left_on, right_on = on or left_on, on or right_on
            if left_on is None:
                (left, left_on), (right, right_on) = left._add_row_index(), right._add_row_index()
            right_keys = right._resolve_column_names([right_on])
            if how != "full" and right.width == len(right_keys):
                return self
            new_names = {name: f"\0new {name}" for name in right.columns if name in self and name not in right_keys}
            new_values = (make_column_reference(name).alias(new_name) for name, new_name in new_names.items())
            right = right.select(*right_keys, *new_values, pl.lit(True).alias(_MATCH_COLUMN))
            joined = left.join(
                right, how=how, left_on=left_on, right_on=right_on, coalesce=True, maintain_order=maintain_order
            )
            columns = {name: make_column_reference(name) for name in schema}
            for name, new_name in new_names.items():
                is_updated = pl.col(_MATCH_COLUMN if include_nulls else new_name).is_not_null()
                columns[name] = pl.when(is_updated).then(new_name).otherwise(columns[name]).alias(name)
            return joined.select(columns.values())

    def gather(self, indices: Any, *, null_on_oob: bool = False) -> Self:
        """Return the rows at `indices`, in that order. A negative index counts from the end.

        An index that is out of bounds gives a row of nulls if `null_on_oob` is true, and is an error otherwise.
        """
        with wrap_polars_errors():
            if isinstance(indices, pl.Expr | str):
                indices = self.select(indices)
            elif not isinstance(indices, TableLike):
                indices = pl.Series([indices] if isinstance(indices, int) else indices, dtype=pl.Int64).to_frame()
            positions = self._convert(indices)
            resolve_method_schema(MethodCall("gather"), self._node, positions._node)
            rows, index = self._add_row_index()
            position, row_count = pl.col(index), pl.col("count")
            positions = positions.select(pl.first().cast(pl.Int64).alias(index))
            positions = positions.join(self.select(count=pl.len().cast(pl.Int64)), how="cross", maintain_order="left")
            if not null_on_oob:
                message = "an index is out of bounds. Pass null_on_oob=True to get a row of nulls."
                positions = positions._require_rows(position.is_between(-row_count, row_count, "left"), message)
            positions = positions.select(
                pl.when(position < 0).then(position + row_count).otherwise(position).alias(index)
            )
            return positions.join(rows, on=index, how="left", maintain_order="left").drop(index)

    def union(self, *others: TableLike) -> Self:
        """Return this table's rows followed by those of `others`. As for `pl.concat`, the schemas must be equal."""
        other_tables = list(map(self._convert, others))
        operands = [table._node for table in (self, *other_tables)]
        for operand in operands:
            if list(operand.schema.items()) != list(self._node.schema.items()):
                raise make_usage_error(f"the tables have different schemas: {self._node.schema} and {operand.schema}.")
        inputs = [
            child
            for operand in operands
            for child in (operand.inputs if isinstance(operand, nodes.Union) else [operand])
        ]
        node = nodes.Union(call=get_call_site(), schema=self._node.schema, inputs=tuple(inputs))
        return self._derive(node, UNION, None, *other_tables)

    def merge_sorted(self, other: TableLike, key: str | Sequence[str], *, maintain_order: bool = False) -> Self:
        """Return the rows of both tables sorted by `key`. Among equal keys, those of this table come first."""
        return self.union(other).sort(key, maintain_order=True)
