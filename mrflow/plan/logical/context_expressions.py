"""Recognition of the expressions that a `ContextFunction` can compute in parallel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from mrflow.batch.polars_batch import Schema
from mrflow.plan.logical.context_functions import (
    VALUE_COLUMN,
    BoundedFunction,
    ContextFunction,
    CumulativeFunction,
    RowIndex,
)
from mrflow.plan.logical.expression_safety import widen_integers
from mrflow.plan.logical.expression_tree import Tree, from_tree, split_node, to_tree
from mrflow.plan.logical.expressions import get_arguments, narrow_schema, resolve_schema


class ContextExpression(NamedTuple):
    values: pl.Expr | None  # The input of the function, with one value for each row.
    create_function: Callable[[str, str], ContextFunction]  # From the names of its output and its input.
    finalize: Callable[[pl.Expr], pl.Expr] = lambda result: result


def iter_context_expressions(expression: pl.Expr, schema: Schema) -> Iterator[pl.Expr]:
    """Yield the outermost subexpressions of `expression` that `parse_context_expression` accepts."""
    schema = narrow_schema(expression, schema)
    if expression.meta.is_column() or expression.meta.is_row_separable(schema=schema):
        return
    tag, content = split_node(to_tree(expression))
    if parse_context_expression(expression, schema):
        yield expression
    elif tag == "Eval":
        yield from iter_context_expressions(from_tree(content["expr"]), schema)
    elif tag not in ("Over", "Rolling", "StructEval"):
        for argument in get_arguments(expression):
            yield from iter_context_expressions(argument, schema)


def parse_context_expression(expression: pl.Expr, schema: Schema) -> ContextExpression | None:
    """Return how to compute `expression`, or None unless its outermost function is a supported one."""
    tag, content = split_node(to_tree(expression))
    if tag != "Function" or expression.meta.has_multiple_outputs():
        return None
    (name, options), inputs = split_node(content["function"]), content["input"]
    if name == "Range":
        return _parse_row_index(inputs, options, *resolve_schema([expression], schema).values())
    values, *parameters = map(from_tree, inputs)
    if not _has_one_value_per_row(values, schema) or not all(_is_constant(value) for value in parameters):
        return None
    function = from_tree({tag: content | {"input": [{"Column": VALUE_COLUMN}, *inputs[1:]]}})
    if bounds := _get_bounds(name, options, parameters):
        counts: dict[str, Any] = {"preceding_count": max(0, bounds[0]), "following_count": max(0, bounds[1])}
        return ContextExpression(values, partial(BoundedFunction, expression=function, **counts))
    if name == "FillNullWithStrategy" and (strategy := split_node(options)[0]) in ("Forward", "Backward"):
        is_reversed = strategy == "Backward"
        return ContextExpression(values, partial(CumulativeFunction, expression=function, is_reversed=is_reversed))
    if name not in ("CumSum", "CumCount", "CumProd", "CumMin", "CumMax"):
        return None
    (dtype,) = resolve_schema([expression], schema).values()
    if name == "CumCount":
        values, function = values.is_not_null(), pl.col(VALUE_COLUMN).cum_sum(reverse=options["reverse"])
    values = widen_integers(values.cast(dtype), dtype) if name in ("CumSum", "CumCount") else values.cast(dtype)
    create_function = partial(CumulativeFunction, expression=function, is_reversed=options["reverse"])
    return ContextExpression(values, create_function, lambda result: result.cast(dtype))


def _parse_row_index(inputs: list[Tree], options: Tree, dtype: pl.DataType) -> ContextExpression | None:
    """Recognize `int_range(start, pl.len() + start)`."""
    name, parameters = split_node(options)
    if name != "IntRange" or parameters["step"] != 1 or not _is_constant(start_expression := from_tree(inputs[0])):
        return None
    start = pl.select(start_expression).item()
    stops = [pl.len()] if start == 0 else [pl.len() + start, start + pl.len()] if isinstance(start, int) else []
    if not any(map(from_tree(inputs[1]).meta.eq, stops)):
        return None
    return ContextExpression(None, lambda name, _: RowIndex(name), lambda index: (index + start).cast(dtype))


def _get_bounds(name: str, options: Tree, parameters: list[pl.Expr]) -> tuple[int, int] | None:
    """Return how many earlier and later rows the function `name` reads, or None if there is no such limit."""
    if name in ("Shift", "ShiftAndFill", "PctChange") or (name, options) == ("Diff", "Ignore"):
        count = pl.select(parameters[0]).item()
        return (count, -count) if isinstance(count, int) else None
    if name == "RollingExpr" and "Random" not in str(options):
        size = options["options"]["window_size"]
        return size, size * options["options"]["center"]
    if name == "FillNullWithStrategy":
        strategy, limit = split_node(options)
        if limit is not None:
            return (limit, 0) if strategy == "Forward" else (0, limit)
    return None


def _is_constant(expression: pl.Expr) -> bool:
    with suppress(pl.exceptions.PolarsError):
        return bool(expression.meta.is_row_separable(schema={}) and expression.meta.is_scalar(schema={}))
    return False


def _has_one_value_per_row(expression: pl.Expr, schema: Schema) -> bool:
    return bool(expression.meta.is_length_preserving(schema=schema) and not expression.meta.is_scalar(schema=schema))
