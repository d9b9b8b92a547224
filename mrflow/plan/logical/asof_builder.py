"""Translation of Polars' `join_asof` to logical plan nodes."""

from __future__ import annotations

from typing import Any

import polars as pl

from mrflow.errors import CallSite
from mrflow.plan.logical import builder, nodes
from mrflow.plan.logical.asof_function import IS_RIGHT_COLUMN, AsofFunction
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import make_empty_frame, parse_expressions
from mrflow.plan.logical.frame_functions import MethodCall
from mrflow.plan.logical.nodes import Node, make_identity_mapping, select_columns


def build_asof_join(left: Node, right: Node, options: dict[str, Any], call: CallSite) -> Node:
    """Return the as-of join of `left` and `right`. `options` has every argument that affects the result."""
    empty_frames = (make_empty_frame(node.schema) for node in (left, right))
    schema = dict(
        MethodCall("join_asof", (), options | {"check_sortedness": False}).apply_to(*empty_frames).collect().schema
    )
    right_sources = {
        builder.make_temp_column_name(f"right {name}", left.schema): (
            name if name in right.schema else name.removesuffix(options["suffix"])
        )
        for name in list(schema)[len(left.schema) :]
    }
    outputs = dict(zip(schema, [*left.schema, *right_sources], strict=True))
    left, left_keys = builder.add_key_columns(left, _parse_keys(options, "left"), call)
    right, right_keys = builder.add_key_columns(right, _parse_keys(options, "right"), call)
    right = select_columns(right, dict(zip(left_keys, right_keys, strict=True)) | right_sources, call)
    right = builder.build_filter(right, [make_column_reference(left_keys[0]).is_not_null()], call)
    indexed, row_id_column = builder.add_row_ids(left, call)
    match_options = {name: options[name] for name in ("strategy", "tolerance", "allow_exact_matches")}
    joined = nodes.AsofJoin(
        call=call,
        schema=indexed.schema | right.schema,
        inputs=(indexed, right),
        function=AsofFunction(left_keys[0], left_keys[1:], tuple(right_sources), match_options),
        used_columns=frozenset(left_keys),
        passthrough_columns=frozenset(indexed.schema),
    )
    return select_columns(builder.restore_row_order(joined, [row_id_column], call), outputs, call)


def _parse_keys(options: dict[str, Any], side: str) -> list[pl.Expr]:
    key = options[f"{side}_on"] if options["on"] is None else options["on"]
    return parse_expressions([key, options["by"] or options[f"by_{side}"] or []])


def expand_asof_join(join: nodes.AsofJoin) -> Node:
    """Return a plan for `join` that needs neither input in memory: it sorts their union."""
    call, function = join.call, join.function
    schema = join.inputs[0].schema | join.inputs[1].schema
    branches = []
    for is_right, node in zip((False, True), join.inputs, strict=True):
        columns = [
            make_column_reference(name) if name in node.schema else pl.lit(None, dtype).alias(name)
            for name, dtype in schema.items()
        ]
        branches.append(builder.build_select(node, [*columns, pl.lit(is_right).alias(IS_RIGHT_COLUMN)], call))
    union = nodes.Union(call=call, schema=branches[0].schema, inputs=tuple(branches))
    keys = list(map(make_column_reference, [*function.groups, function.key]))
    rows = builder.build_sort(union, keys, [False], [False], True, call)
    return select_columns(builder.apply_context_functions(rows, [function], call), make_identity_mapping(join.schema))
