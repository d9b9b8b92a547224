"""The expressions that could fail, overflow or differ between processes if a table evaluated them as they are."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress

import polars as pl

from mrflow.batch.polars_batch import Schema
from mrflow.plan.logical.expression_tree import (
    Tree,
    from_tree,
    get_function_name,
    iter_nodes,
    rewrite_tree,
    split_node,
    to_json,
    to_tree,
)
from mrflow.plan.logical.expressions import (
    get_arguments,
    get_referenced_columns,
    is_rewritable,
    narrow_schema,
    resolve_schema,
)

_LOST_LITERAL = {"Literal": {"Dyn": {"Float": None}}}
_INFALLIBLE_TAGS = frozenset({"Column", "Literal", "Alias", "Ternary"})
_ARITHMETIC_OPERATORS = frozenset({"Plus", "Minus", "Multiply", "RustDivide", "TrueDivide", "FloorDivide", "Modulus"})
_INFALLIBLE_FUNCTIONS = frozenset(
    {"FillNull", "Coalesce", "Abs", "ListExpr.Length"}
    | {f"Boolean.Is{name}" for name in ("Null", "NotNull", "Nan", "NotNan", "Finite", "Infinite", "In", "Between")}
    | {f"Boolean.{name}" for name in ("Not", "AllHorizontal", "AnyHorizontal")}
    | {f"StringExpr.{name}" for name in ("StartsWith", "EndsWith", "Lowercase", "Uppercase", "LenBytes", "LenChars")}
    | {f"TemporalExpr.{name}" for name in ("Year", "Quarter", "Month", "Day", "WeekDay", "Hour", "Date")}
)
# These can raise only because of their options, so on all rows or on none if the options are constants.
_FUNCTIONS_WITH_OPTIONS = frozenset({"StringExpr.Contains", "StringExpr.Slice", "StringExpr.StripChars"})


def can_push_down(predicate: pl.Expr, schema: Schema) -> bool:
    """Return True if `predicate` is known not to raise on additional rows, and not to depend on column names."""
    if predicate.meta.has_multiple_outputs() or not is_rewritable(predicate):
        return False
    dtypes = [schema[name] for name in set(predicate.meta.root_names())]
    if '"Enum"' in to_json(predicate) or (pl.Enum in dtypes and len(dtypes) > 1):
        return False  # A comparison with an Enum strictly casts the other operand.
    has_decimals = any(dtype.is_decimal() for dtype in dtypes)

    def is_infallible(node: Tree) -> bool:
        tag, content = split_node(node)
        if tag == "BinaryExpr":  # Decimal arithmetic raises on overflow and on division by zero.
            return not (has_decimals and content["op"] in _ARITHMETIC_OPERATORS) or _is_constant(node)
        if get_function_name(node) in _FUNCTIONS_WITH_OPTIONS:
            return all(map(_is_constant, content["input"][1:]))
        return tag in _INFALLIBLE_TAGS or get_function_name(node) in _INFALLIBLE_FUNCTIONS or _is_constant(node)

    return all(map(is_infallible, iter_nodes(to_tree(predicate))))


def _is_constant(tree: Tree) -> bool:
    return not {split_node(node)[0] for node in iter_nodes(tree)} & {"Column", "Selector", "AnonymousFunction"}


def widen_integers(values: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return `values`, which have `dtype`, in a type in which their sum cannot wrap around."""
    if dtype in (pl.Int64, pl.UInt64):
        return values.cast(pl.Int128)
    should_widen = dtype == pl.Boolean or (dtype.is_integer() and dtype not in (pl.Int128, pl.UInt128))
    return values.cast(pl.Int64) if should_widen else values


def check_sum_overflow(expression: pl.Expr, schema: Schema) -> pl.Expr:
    """Return `expression` with each integer `sum` and `cum_sum` computed in a wider type and strictly cast back."""

    def widen_sum(node: Tree, is_frame_scope: bool) -> Tree:
        tag, content = split_node(node)
        if not is_frame_scope or (tag != "Sum" and get_function_name(node) != "CumSum"):
            return node
        with suppress(pl.exceptions.PolarsError):  # `pl.field` has no type outside its scope.
            values = from_tree(content if tag == "Sum" else content["input"][0])
            dtypes = set(resolve_schema([values], schema).values())
            if any(dtype.is_integer() for dtype in dtypes):
                if len(dtypes) > 1:
                    raise ValueError(
                        "this sum of columns with different dtypes cannot be checked for overflow. "
                        "Write one expression for each dtype."
                    )
                (sum_dtype,) = set(resolve_schema([values.sum()], schema).values())
                widened = to_tree(widen_integers(values, *dtypes))
                widened_sum = {"Agg": {tag: widened}} if tag == "Sum" else {tag: content | {"input": [widened]}}
                return to_tree(from_tree(widened_sum).cast(sum_dtype))
        return node

    def widen_node(node: Tree, is_frame_scope: bool) -> Tree:
        tag, content = split_node(node)
        if tag == "Agg":  # Its content names the aggregate, and is not an expression by itself.
            widened = widen_sum(content, is_frame_scope)
            return node if widened is content else widened
        return node if tag == "Sum" else widen_sum(node, is_frame_scope)

    if 'Sum"' not in to_json(expression):
        return expression
    tree = _to_tree_with_non_finite_literals(expression)
    with suppress(pl.exceptions.PolarsError):
        return expression if (widened_tree := rewrite_tree(tree, widen_node)) == tree else from_tree(widened_tree)
    raise ValueError(
        "an integer sum beside different NaN or infinite literals cannot be checked for overflow. "
        "Compute the sum in a separate call."
    )


def _to_tree_with_non_finite_literals(expression: pl.Expr) -> Tree:
    """Return the tree of `expression`. JSON has null for NaN or infinity, so one such value becomes a division."""

    def iter_lost_values(node: pl.Expr) -> Iterator[str]:
        if not is_rewritable(node):
            arguments = get_arguments(node)
            yield from (value for argument in arguments for value in iter_lost_values(argument))
            yield from () if arguments else re.findall(r"-?inf|NaN", str(node))

    lost_values = set(iter_lost_values(expression))
    numerator = {"inf": 1.0, "-inf": -1.0}.get(min(lost_values, default=""), 0.0)

    def restore_literal(node: Tree, is_frame_scope: bool) -> Tree:
        return to_tree(pl.lit(numerator) / 0.0) if node == _LOST_LITERAL and len(lost_values) == 1 else node

    return rewrite_tree(to_tree(expression), restore_literal)


def uses_categorical_codes(expression: pl.Expr, schema: Schema) -> bool:
    """Return True if `expression` exposes the codes of a Categorical, which each process assigns by itself."""
    schema = narrow_schema(expression, schema)
    if "Categorical" not in str(list(schema.values())) + to_json(expression):
        return False
    input_dtypes = [schema.get(name) for name in get_referenced_columns([expression], schema)]
    for node in iter_nodes(to_tree(expression)):
        tag, content = split_node(node)
        is_integer_cast = tag == "Cast" and "Int" in str(content["dtype"])
        if not is_integer_cast and get_function_name(node) not in ("ToPhysical", "Hash", "CategoricalExpr.Physical"):
            continue
        try:
            argument = from_tree(content["expr"] if is_integer_cast else content["input"][0])
            dtypes = str(list(resolve_schema([argument], schema).values()))
        except pl.exceptions.PolarsError:  # `pl.element()` or `pl.field`, which have no type outside their scope.
            dtypes = str(input_dtypes) + to_json(expression)
        if "Categorical" in dtypes:
            return True
    return False
