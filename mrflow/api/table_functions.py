"""The functions that combine several tables."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

import polars as pl

from mrflow.api.table import Table
from mrflow.api.table.base import TableLike, wrap_polars_errors
from mrflow.api.table.sql import translate_query
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import make_empty_frame


def sql(query: str, /, **tables: TableLike) -> Table:
    """Return the result of `query`, in Polars' SQL dialect. Each keyword names a table or a Polars frame."""
    return translate_query(query, {name: Table._convert(table) for name, table in tables.items()}, Table._convert)


def concat(
    tables: Iterable[TableLike], *, how: Any = "vertical", rechunk: bool = False, parallel: bool = True
) -> Table:
    """Return `tables` combined as by `pl.concat`. They may include Polars frames.

    `how` is "vertical", "diagonal", either with "_relaxed", "horizontal", "horizontal_extend" or one of the "align"
    strategies. `rechunk` and `parallel` are not used.
    """
    with wrap_polars_errors():
        operands = list(map(Table._convert, tables))
        schema = pl.concat([make_empty_frame(table._node.schema) for table in operands], how=how).collect().schema
        if len(operands) == 1:
            return operands[0]
        if how.startswith("horizontal"):
            return reduce(lambda left, right: _zip_rows(left, right, must_align=how == "horizontal"), operands)
        if how.startswith("align"):
            keys = [name for name in schema if all(name in table for table in operands)]
            options: dict[str, Any] = {
                "how": how.partition("_")[2] or "full",
                "coalesce": True,
                "maintain_order": "right_left",
            }
            joined = reduce(lambda left, right: left.join(right, on=keys, **options), operands)
            return joined.sort(keys, maintain_order=True).select(map(make_column_reference, schema))
        first, *rest = (table._conform_columns(schema) for table in operands)
        return first.union(*rest)


def _zip_rows(left: Table, right: Table, must_align: bool) -> Table:
    (left, left_index), (right, right_index) = left._add_row_index(), right._add_row_index()
    indices = pl.col(left_index), pl.col("\0right index")
    right = right.rename({right_index: "\0right index"})
    joined = left.join(right, left_on=indices[0], right_on=indices[1], how="full")
    if must_align:
        message = "the tables have different heights. Pass how='horizontal_extend' to pad the shorter with nulls."
        joined = joined._require_rows(indices[0].eq_missing(indices[1]), message)
    return joined.sort(pl.coalesce(indices)).drop(left_index, "\0right index")
