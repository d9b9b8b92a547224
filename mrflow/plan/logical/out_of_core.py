"""Plans for evaluating expressions on one group, or one table, that does not fit in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from mrflow.batch.polars_batch import Schema
from mrflow.plan.logical.expression_tree import Tree, from_tree, get_function_name, split_node, to_tree
from mrflow.plan.logical.expressions import (
    get_arguments,
    get_referenced_columns,
    is_elementwise,
    is_rewritable,
    replace_with_column,
    resolve_schema,
)
from mrflow.plan.logical.partial_aggregation import decompose_aggregation, iter_aggregates

Algorithm = Literal["partial", "n_unique", "quantile", "rank"]
_MAX_PASSES = 256


@dataclass(frozen=True)
class Pass:
    """A pass over all rows that computes `expression` as the column `name`."""

    name: str
    expression: pl.Expr
    dtype: pl.DataType
    algorithm: Algorithm
    options: dict[str, Any]


@dataclass(frozen=True)
class OutOfCorePlan:
    passes: list[Pass]
    outputs: list[pl.Expr]  # Elementwise expressions on the input columns and those of `passes`.
    is_scalar: bool  # Whether the result has one row.


def plan_out_of_core(expressions: list[pl.Expr], schema: Schema, is_window: bool) -> OutOfCorePlan | None:
    """Return the plan of `expressions`, or None if one of them needs all rows in memory.

    If `is_window`, they are windows and the rows are one of their groups.
    """
    try:
        if not all(is_rewritable(output) and not output.meta.has_multiple_outputs() for output in expressions):
            return None
        outputs = list(map(_remove_window, expressions)) if is_window else expressions
        is_scalar = all(output.meta.is_scalar(schema=schema) for output in outputs)
        passes: list[Pass] = []
        scalar_names: set[str] = set()
        while aggregates := [aggregate for output in outputs for aggregate in iter_aggregates(output, schema)]:
            name, aggregate = f"\0pass {len(passes)}", aggregates[0]
            if len(passes) == _MAX_PASSES or (algorithm := _choose_algorithm(aggregate, schema)) is None:
                return None
            if any(_is_scalar(values, scalar_names, schema) for values in get_arguments(aggregate)[:1]):
                return None  # A pass would see the scalar once for each row.
            if aggregate.meta.is_scalar(schema=schema):
                scalar_names.add(name)
            (dtype,) = resolve_schema([aggregate], schema).values()
            passes.append(Pass(name, aggregate, dtype, *algorithm))
            outputs, schema = (
                [replace_with_column(output, aggregate, name) for output in outputs],
                schema | {name: dtype},
            )
        return (
            OutOfCorePlan(passes, outputs, is_scalar)
            if all(is_elementwise(output, schema) for output in outputs)
            else None
        )
    except pl.exceptions.PolarsError:  # A subexpression is invalid outside its context, such as `pl.element()`.
        return None


def _is_scalar(values: pl.Expr, scalar_names: set[str], schema: Schema) -> bool:
    return get_referenced_columns([values], schema) <= scalar_names


def _remove_window(expression: pl.Expr) -> pl.Expr:
    """Return the function of the aliased window `expression`, unless the window has `order_by`."""
    tag, window = split_node(to_tree(expression.meta.undo_aliases()))
    if tag != "Over" or window["order_by"] is not None:
        return expression
    return from_tree(window["function"]).alias(expression.meta.output_name())


def _choose_algorithm(aggregate: pl.Expr, schema: Schema) -> tuple[Algorithm, dict[str, Any]] | None:
    if decompose_aggregation({"value": aggregate}, (), schema):
        return "partial", {}
    tree: Tree = to_tree(aggregate)
    values, *parameters = get_arguments(aggregate) or [aggregate]
    if aggregate.meta.eq(values.n_unique()):
        return "n_unique", {}
    if aggregate.meta.eq(values.median()):
        return "quantile", {"quantile": pl.lit(0.5), "interpolation": "linear", "is_median": True}
    name = get_function_name(tree)
    if name == "Quantile" and not parameters[0].meta.root_names() and aggregate.meta.is_scalar(schema=schema):
        method = tree["Function"]["function"][name]["method"].lower()
        is_number = all(dtype.is_numeric() for dtype in resolve_schema(parameters, schema).values())
        return (
            ("quantile", {"quantile": parameters[0], "interpolation": method, "is_median": False})
            if is_number
            else None
        )
    if name == "Rank" and is_elementwise(values, schema):
        options = tree["Function"]["function"][name]["options"]
        method = options["method"].lower()
        return None if method == "random" else ("rank", {"method": method, "descending": options["descending"]})
    return None
