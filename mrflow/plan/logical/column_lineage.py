"""The Arrow types of the columns that come unchanged from Parquet files. Arrow distinguishes more types than Polars."""

from __future__ import annotations

from typing import Any

from mrflow.plan.graph import topological_sort
from mrflow.plan.logical import nodes
from mrflow.plan.logical.nodes import Node

_ArrowTypes = dict[str, Any]


def infer_source_arrow_schema(plan: Node) -> str:
    """Return the serialized Arrow schema of the columns of `plan` that come unchanged from files."""
    # Imported here because pyarrow is slow to import.
    from mrflow.formats.types.schemas import serialize_schema, unify_source_schemas

    types: dict[Node, _ArrowTypes] = {}
    for node in topological_sort([plan], lambda node: node.inputs):
        types[node] = node.scanner.get_arrow_types() if isinstance(node, nodes.Scan) else _propagate_types(node, types)
    return serialize_schema(
        unify_source_schemas([{name: types[plan][name] for name in plan.schema if name in types[plan]}])
    )


def _propagate_types(node: Node, types: dict[Node, _ArrowTypes]) -> _ArrowTypes:
    candidates: dict[str, list[Any]] = {}
    for input_node, sources in zip(node.inputs, _get_column_sources(node), strict=True):
        for name, source in sources.items():
            has_same_dtype = input_node.schema.get(source) == node.schema.get(name)
            candidates.setdefault(name, []).append(types[input_node].get(source) if has_same_dtype else None)
    return {name: dtypes[0] for name, dtypes in candidates.items() if dtypes[0] is not None and len(set(dtypes)) == 1}


def _get_column_sources(node: Node) -> list[dict[str, str]]:
    if isinstance(node, nodes.Sort | nodes.Limit | nodes.AddRowIds | nodes.Join):
        return [{name: name for name in input_node.schema} for input_node in node.inputs]
    if isinstance(node, nodes.PassthroughNode):
        return [{name: name for name in node.passthrough_columns}, *({} for _ in node.inputs[1:])]
    return node.get_pushdown_columns()
