"""Analysis and rewriting of Polars expressions through their public API."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl

from mrflow.batch.fork_safety import mark_fork_unsafe
from mrflow.batch.polars_batch import Schema
from mrflow.plan.logical.expression_tree import (
    Tree,
    from_tree,
    make_column_reference,
    rewrite_tree,
    split_node,
    to_json,
    to_tree,
)

_MAX_UNNARROWED_COLUMNS = 32


def make_empty_frame(schema: Schema) -> pl.LazyFrame:
    """Return an empty lazy frame for type resolution, which may start Polars' threads."""
    mark_fork_unsafe()
    return pl.LazyFrame(schema=schema)


def parse_expressions(positional: Iterable[Any], named: Mapping[str, Any] | None = None) -> list[pl.Expr]:
    """Convert `positional` and `named` arguments as Polars does: a string is a column, and other values literals."""
    expressions: list[pl.Expr] = []
    for argument in positional:
        is_list = isinstance(argument, Iterable) and not isinstance(argument, str | bytes | pl.Series | np.ndarray)
        expressions += map(_to_expression, argument) if is_list else [_to_expression(argument)]
    return expressions + [_to_expression(value).alias(name) for name, value in (named or {}).items()]


def _to_expression(value: Any) -> pl.Expr:
    if isinstance(value, pl.selectors.Selector):
        return value.as_expr()
    if isinstance(value, pl.Expr):
        return value
    return pl.col(value) if isinstance(value, str) else pl.lit(value)


def get_arguments(expression: pl.Expr) -> list[pl.Expr]:
    """Return the direct subexpressions of `expression` in source order."""
    return [] if _is_selector(expression) else expression.meta.pop()[::-1]


def _is_selector(expression: pl.Expr) -> bool:
    return expression.meta.is_column_selection() and not expression.meta.is_column()


def _iter_selectors(expression: pl.Expr) -> Iterator[pl.Expr]:
    if _is_selector(expression):
        yield expression
    for argument in get_arguments(expression):
        yield from _iter_selectors(argument)


def resolve_schema(expressions: Iterable[pl.Expr], schema: Schema) -> Schema:
    """Return the output schema of `expressions` on a frame with `schema`."""
    return dict(make_empty_frame(schema).select(list(expressions)).collect_schema())


def get_referenced_columns(expressions: Iterable[pl.Expr], schema: Schema) -> set[str]:
    """Return the columns of `schema` that `expressions` read."""
    columns: set[str] = set()
    for expression in expressions:
        columns.update(expression.meta.root_names())
        for selector in _iter_selectors(expression):
            columns.update(resolve_schema([selector], schema))
    return columns


def get_source_column(expression: pl.Expr) -> str | None:
    """Return the column name if `expression` is a column reference, aliased or not, and None otherwise."""
    unaliased = expression.meta.undo_aliases()
    return unaliased.meta.output_name() if unaliased.meta.is_column() else None


def expand_selectors(expressions: list[pl.Expr], schema: Schema, selectable: Schema) -> dict[str, pl.Expr] | None:
    """Return one expression per output column of `expressions`, with selectors resolved against `selectable`.

    Return None if an expression has multiple outputs that do not come from a selector.
    """
    expanded: dict[str, pl.Expr] = {}
    for expression in expressions:
        if not expression.meta.has_multiple_outputs():
            has_derived_name = any(tag in to_json(expression) for tag in ('"KeepName"', '"RenameAlias"'))
            (name,) = (
                resolve_schema([expression], narrow_schema(expression, schema))
                if has_derived_name
                else [expression.meta.output_name()]
            )
            expanded[name] = expression
            continue
        if not is_rewritable(expression):
            return None
        selectors = {to_json(selector): selector for selector in _iter_selectors(expression)}.values()
        # Resolve the names here, because mrflow may add temporary columns that a selector would match.
        selections = [(selector, _resolve_selector(selector, schema, selectable)) for selector in selectors]
        resolved = expression
        for selector, columns in selections:
            resolved = _replace_subexpression(resolved, selector, pl.selectors.by_name(columns).as_expr())
        output_names = list(resolve_schema([resolved], schema))
        if len(selections) == 1 and len(selections[0][1]) == len(output_names):
            selector, columns = selections[0]
            column_expressions = [
                _replace_subexpression(expression, selector, make_column_reference(column)) for column in columns
            ]
            if any(len(resolve_schema([output], narrow_schema(output, schema))) != 1 for output in column_expressions):
                return None
            expanded.update(zip(output_names, column_expressions, strict=True))
        elif len(output_names) == 1 and selections:  # As in `sum_horizontal(pl.all())`.
            expanded[output_names[0]] = resolved
        else:
            return None
    return expanded


def _resolve_selector(selector: pl.Expr, schema: Schema, selectable: Schema) -> list[str]:
    try:
        return list(resolve_schema([selector], selectable))
    except pl.exceptions.ColumnNotFoundError:  # It explicitly names a group key, which wildcards exclude.
        return list(resolve_schema([selector], schema))


def is_elementwise(expression: pl.Expr, schema: Schema) -> bool:
    """Return True if `expression` produces one value per row that depends only on that row."""
    meta, schema = expression.meta, narrow_schema(expression, schema)
    if not meta.is_row_separable(schema=schema):
        return False
    return bool(meta.is_length_preserving(schema=schema) or meta.is_scalar(schema=schema))


def is_rewritable(expression: pl.Expr) -> bool:
    """Return True if `expression` round-trips through JSON, which cannot represent a literal NaN or infinity."""
    try:
        from_tree(to_tree(expression))
    except pl.exceptions.PolarsError:
        return False
    return True


def replace_with_column(expression: pl.Expr, subexpression: pl.Expr, column: str) -> pl.Expr:
    """Return `expression` with `subexpression` replaced by a reference to `column`.

    The reference keeps the output name of `subexpression`, which a struct would use as a field name.
    """
    name = subexpression.meta.output_name(raise_if_undetermined=False)
    return _replace_subexpression(expression, subexpression, pl.col(column).alias(name or column))


def get_window_keys(expression: pl.Expr) -> list[pl.Expr] | None:
    """Return `keys` if `expression` is `x.over(keys)` with the "group_to_rows" mapping, and None otherwise."""
    tag, window = split_node(to_tree(expression))
    if tag != "Over" or window["mapping"] != "GroupsToRows":
        return None
    return [from_tree(key) for key in window["partition_by"]]


def _replace_subexpression(expression: pl.Expr, old: pl.Expr, new: pl.Expr) -> pl.Expr:
    """Return `expression` with every `old` replaced by `new`, except where `old` would refer to a list's elements."""
    old_tree, new_tree = to_tree(old), to_tree(new)
    is_scope_independent = split_node(old_tree)[0] in ("Column", "Selector")

    def replace_node(node: Tree, is_frame_scope: bool) -> Tree:
        return new_tree if node == old_tree and (is_frame_scope or is_scope_independent) else node

    return from_tree(rewrite_tree(to_tree(expression), replace_node))


def rename_columns(expression: pl.Expr, mapping: Mapping[str, str]) -> pl.Expr:
    """Return `expression` with its column references renamed by `mapping`, from old name to new name."""
    return substitute_columns(expression, {old: make_column_reference(new) for old, new in mapping.items()})


def substitute_columns(expression: pl.Expr, replacements: Mapping[str, pl.Expr]) -> pl.Expr:
    """Return `expression` with each reference to a column in `replacements` replaced by its expression."""

    def replace_node(node: Tree, is_frame_scope: bool) -> Tree:
        tag, name = split_node(node)
        return to_tree(replacements[name]) if tag == "Column" and name in replacements else node

    return from_tree(rewrite_tree(to_tree(expression), replace_node))


def alias_expressions(columns: Mapping[str, pl.Expr]) -> list[pl.Expr]:
    return [expression.alias(name) for name, expression in columns.items()]


def narrow_schema(expression: pl.Expr, schema: Schema) -> Schema:
    """Return the part of `schema` that `expression` needs. A call to Polars takes time for each column of a schema."""
    if len(schema) <= _MAX_UNNARROWED_COLUMNS:
        return schema
    text = to_json(expression)
    if '"Selector"' in text or '"OfExpr"' in text:
        return schema
    return {name: schema[name] for name in expression.meta.root_names() if name in schema}
