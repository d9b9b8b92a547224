"""Translation of Polars' `join` to a `Join` node, whose inputs have disjoint column names."""

from __future__ import annotations

from typing import Any

import polars as pl

from mrflow.batch.polars_batch import Schema
from mrflow.errors import CallSite
from mrflow.plan.logical import nodes
from mrflow.plan.logical.builder import (
    add_key_columns,
    add_row_ids,
    build_with_columns,
    make_temp_column_name,
    resolve_method_schema,
    restore_row_order,
)
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import get_source_column, make_empty_frame, parse_expressions
from mrflow.plan.logical.frame_functions import MethodCall
from mrflow.plan.logical.nodes import Node, make_identity_mapping, select_columns

DEFAULT_JOIN_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(["on", "left_on", "right_on", "coalesce", "maintain_order"]),
    "how": "inner",
    "suffix": "_right",
    "validate": "m:m",
    "nulls_equal": False,
}


def build_join(left: Node, right: Node, options: dict[str, Any], call: CallSite) -> Node:
    """Return the join of `left` and `right`. `options` has every `LazyFrame.join` argument that affects the result."""
    method = MethodCall("join", (), options)
    schema = resolve_method_schema(method, left, right)
    if options["maintain_order"] not in (None, "none"):
        return _build_ordered_join(left, right, options, schema, call)
    how, on = options["how"], options["on"]
    left_on = [] if how == "cross" else parse_expressions([options["left_on"] if on is None else on])
    right_on = [] if how == "cross" else parse_expressions([options["right_on"] if on is None else on])
    keyed_left, left_keys = add_key_columns(left, left_on, call)
    keyed_right, right_keys = add_key_columns(right, right_on, call)
    temp_names = {name: make_temp_column_name(f"right {name}", keyed_left.schema) for name in keyed_right.schema}
    keyed_right = select_columns(keyed_right, {temp_name: name for name, temp_name in temp_names.items()}, call)
    right_keys = tuple(temp_names[key] for key in right_keys)

    is_coalesce_requested = how != "full" if options["coalesce"] is None else options["coalesce"]
    should_coalesce = is_coalesce_requested and all(key.meta.is_column_selection() for key in [*left_on, *right_on])
    coalesced_keys = dict(zip(left_keys, right_keys, strict=True)) if should_coalesce else {}
    outputs = _build_outputs(how, list(left.schema), [temp_names[name] for name in right.schema], coalesced_keys)

    keyed_left, keyed_right, left_keys, right_keys = _unify_key_dtypes(
        keyed_left, keyed_right, left_keys, right_keys, call
    )
    join_schema = keyed_left.schema if how in ("semi", "anti") else keyed_left.schema | keyed_right.schema
    inputs = keyed_left, keyed_right
    joined: Node
    if options["validate"] == "m:m":
        joined = nodes.Join(
            call=call,
            schema=join_schema,
            inputs=inputs,
            how="inner" if how == "cross" else how,
            left_keys=left_keys,
            right_keys=right_keys,
            nulls_equal=options["nulls_equal"],
        )
    else:  # To validate that keys are unique, Polars needs all rows of a key in one frame.
        key_options = {"on": None, "left_on": left_keys, "right_on": right_keys}
        validating_join = MethodCall(
            "join", (), options | key_options | {"coalesce": False, "maintain_order": "left_right"}
        )
        joined = nodes.GroupedApply(
            call=call, schema=join_schema, inputs=inputs, keys=(left_keys, right_keys), function=validating_join
        )
    if len(outputs) != len(schema):  # Polars coalesces the keys in a way that `_build_outputs` does not model.
        return nodes.SinglePartitionApply(call=call, schema=schema, inputs=(left, right), function=method)
    columns = {
        name: output if join_schema.get(get_source_column(output) or "") == dtype else output.cast(dtype)
        for (name, dtype), output in zip(schema.items(), outputs, strict=True)
    }
    return nodes.Project(call=call, schema=schema, inputs=(joined,), columns=columns)


def _build_ordered_join(left: Node, right: Node, options: dict[str, Any], schema: Schema, call: CallSite) -> Node:
    """Return the join without `maintain_order`, sorted by the positions of the rows in both inputs."""
    left, left_column = add_row_ids(left, call, "left position")
    right, right_column = add_row_ids(right, call, "right position")
    joined = build_join(left, right, options | {"maintain_order": None}, call)
    columns = [right_column, left_column] if options["maintain_order"][0] == "r" else [left_column, right_column]
    ordered = restore_row_order(joined, [name for name in columns if name in joined.schema], call)
    return select_columns(ordered, make_identity_mapping(schema), call)


def _build_outputs(
    how: str, left_columns: list[str], right_columns: list[str], coalesced_keys: dict[str, str]
) -> list[pl.Expr]:
    """Return the output columns of a join in Polars' order. `coalesced_keys` maps left keys to their right keys."""
    if how in ("semi", "anti"):
        return list(map(make_column_reference, left_columns))
    if how == "right":
        return [make_column_reference(name) for name in [*left_columns, *right_columns] if name not in coalesced_keys]
    outputs = [
        pl.coalesce(make_column_reference(name), make_column_reference(coalesced_keys[name]))
        if how == "full" and name in coalesced_keys
        else make_column_reference(name)
        for name in left_columns
    ]
    return outputs + [make_column_reference(name) for name in right_columns if name not in coalesced_keys.values()]


def _unify_key_dtypes(
    left: Node, right: Node, left_keys: tuple[str, ...], right_keys: tuple[str, ...], call: CallSite
) -> tuple[Node, Node, tuple[str, ...], tuple[str, ...]]:
    """Return `left`, `right` and their key columns, with each pair of keys cast to its supertype.

    Polars can join an Int32 to an Int64, but both inputs need the same dtype to be split into the same key ranges.
    """
    new_left_keys, new_right_keys = list(left_keys), list(right_keys)
    for index, (left_key, right_key) in enumerate(zip(left_keys, right_keys, strict=True)):
        if left.schema[left_key] != right.schema[right_key]:
            (dtype,) = merge_schemas([{"key": left.schema[left_key]}, {"key": right.schema[right_key]}]).values()
            new_left_keys[index] = make_temp_column_name("left key", left.schema, right.schema)
            new_right_keys[index] = make_temp_column_name("right key", left.schema, right.schema)
            left = build_with_columns(
                left, [make_column_reference(left_key).cast(dtype).alias(new_left_keys[index])], call
            )
            right = build_with_columns(
                right, [make_column_reference(right_key).cast(dtype).alias(new_right_keys[index])], call
            )
    return left, right, tuple(new_left_keys), tuple(new_right_keys)


def merge_schemas(schemas: list[Schema]) -> Schema:
    """Return the union of the columns of `schemas`, each with the supertype of its dtypes."""
    return dict(pl.concat(map(make_empty_frame, schemas), how="diagonal_relaxed").collect_schema()) if schemas else {}
