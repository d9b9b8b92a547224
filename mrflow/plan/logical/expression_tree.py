"""Polars expressions as the trees of their JSON serialization: traversal and rewriting that respect scopes."""

from __future__ import annotations

import io
import json
from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

Tree = Any  # A node: `{tag: content}`, or only the tag if it has no content, as in "Len".
Rewrite = Callable[[Tree, bool], Tree]

_LEAF_TAGS = frozenset({"Column", "Literal", "Selector", "Field"})
# The fields of a node's content that hold options, and no subexpressions.
_OPTION_FIELDS = frozenset({"dtype", "options", "op", "variant", "mapping", "fmt_str"})


def to_json(expression: pl.Expr) -> str:
    return expression.meta.serialize(format="json")


def to_tree(expression: pl.Expr) -> Tree:
    return json.loads(to_json(expression))


def from_tree(tree: Tree) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json")


def make_column_reference(name: str) -> pl.Expr:
    """Return an expression for the column named exactly `name`. `pl.col` would treat "*" or "^a$" as a pattern."""
    is_pattern = name == "*" or (name.startswith("^") and name.endswith("$"))
    return from_tree({"Column": name}) if is_pattern else pl.col(name)


def split_node(tree: Tree) -> tuple[str, Any]:
    """Return the tag and the content of `tree`."""
    return next(iter(tree.items())) if isinstance(tree, dict) else (tree, None)


def get_function_name(tree: Tree) -> str:
    """Return the name of a "Function" node with its namespace, such as "Boolean.IsNull", or "" for another node."""
    tag, content = split_node(tree)
    if tag != "Function":
        return ""
    name, options = split_node(content["function"])
    is_namespace = name == "Boolean" or name.endswith("Expr")
    return f"{name}.{split_node(options)[0]}" if is_namespace else name


def rewrite_tree(tree: Tree, rewrite: Rewrite, is_frame_scope: bool = True) -> Tree:
    """Return `tree` with `rewrite(node, is_frame_scope)` applied to each node, after it is applied to the children.

    `is_frame_scope` is False inside `list.eval` and the like, where an aggregate refers to one list's elements.
    """
    tag, content = split_node(tree)

    def rewrite_content(value: Any, scope: bool) -> Any:
        if isinstance(value, list):
            return [rewrite_content(item, scope) for item in value]
        if isinstance(value, str):
            return rewrite(value, scope) if value in ("Len", "Element") else value
        if not isinstance(value, dict):
            return value
        if len(value) == 1 and next(iter(value))[0].isupper():
            return rewrite_tree(value, rewrite, scope)
        return {
            field: item
            if field in _OPTION_FIELDS or (field == "function" and tag not in ("Over", "Rolling"))
            else rewrite_content(item, scope and not (tag == "Eval" and field == "evaluation"))
            for field, item in value.items()
        }

    if tag == "Alias":
        tree = {tag: [rewrite_tree(content[0], rewrite, is_frame_scope), content[1]]}
    elif content is not None and tag not in _LEAF_TAGS:
        tree = {tag: rewrite_content(content, is_frame_scope)}
    return rewrite(tree, is_frame_scope)


def iter_nodes(tree: Tree) -> Iterator[Tree]:
    nodes: list[Tree] = []

    def collect_node(node: Tree, is_frame_scope: bool) -> Tree:
        nodes.append(node)
        return node

    rewrite_tree(tree, collect_node)
    return iter(nodes)
