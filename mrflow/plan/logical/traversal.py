"""Traversal and rewriting of logical plans."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

from mrflow.plan.graph import topological_sort
from mrflow.plan.logical.nodes import Node

_MAX_PUSHDOWN_DEPTH = 100
# Receives a node and a mapping from the filter's columns to their names in that node. Returns the filtered node.
FilterFactory = Callable[[Node, dict[str, str]], Node]


def list_nodes(plan: Node) -> list[Node]:
    """Return the nodes of `plan` in topological order, inputs first."""
    return list(topological_sort([plan], lambda node: node.inputs))


def transform_bottom_up(plan: Node, rewrite_node: Callable[[Node, tuple[Node, ...]], Node]) -> Node:
    """Return `plan` rewritten by `rewrite_node`, which receives each node and its rewritten inputs."""
    rewritten: dict[Node, Node] = {}
    for node in list_nodes(plan):
        rewritten[node] = rewrite_node(node, tuple(rewritten[input_node] for input_node in node.inputs))
    return rewritten[plan]


def find_shared_nodes(plan: Node) -> set[Node]:
    consumer_counts = Counter(input_node for node in list_nodes(plan) for input_node in node.inputs)
    return {node for node, count in consumer_counts.items() if count > 1}


def push_down_filter(
    node: Node, names: dict[str, str], add_filter: FilterFactory, shared_nodes: Collection[Node], depth: int = 0
) -> Node:
    """Return `node` with a filter on the columns `names.values()` inserted as close to its leaves as possible."""
    mappings, columns = node.get_pushdown_columns(), set(names.values())
    input_indices = [index for index, mapping in enumerate(mappings) if columns and columns <= mapping.keys()]
    if not input_indices or node in shared_nodes or depth > _MAX_PUSHDOWN_DEPTH:
        return add_filter(node, names)
    inputs = list(node.inputs)
    for index in input_indices:
        input_names = {original_name: mappings[index][name] for original_name, name in names.items()}
        inputs[index] = push_down_filter(inputs[index], input_names, add_filter, shared_nodes, depth + 1)
    return replace(node, inputs=tuple(inputs))
