"""The optimizer rule that runs a keyed operation separately for each `column=value` directory of its input.

If the keys include partition columns, no group spans two of their values. So no shuffle is needed, and a change in one
directory reruns one partition.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from mrflow.plan.logical import nodes
from mrflow.plan.logical.nodes import Node
from mrflow.plan.logical.traversal import find_shared_nodes, list_nodes

_DIRECTORY_COUNT_RANGE = range(2, 10_001)
_MAX_DIRECTORY_BYTES = 128 << 20  # One worker processes all files of a directory.
_MAX_UNBALANCED_BYTES = 16 << 20  # A larger directory must be at most a quarter of the input.


def group_scans_by_directory(plan: Node) -> Node:
    shared_nodes, rewritten = find_shared_nodes(plan), dict[Node, Node]()
    for node in list_nodes(plan):
        rewritten[node] = replace(node, inputs=tuple(map(rewritten.__getitem__, node.inputs)))
        if isinstance(node, nodes.Aggregate | nodes.GroupedApply) and len(node.inputs) == 1:
            keys = node.keys if isinstance(node, nodes.Aggregate) else node.keys[0]
            if grouped_input := _try_group_scan(node.input, list(keys), shared_nodes):
                rewritten[node] = replace(node, inputs=(grouped_input,))
    return rewritten[plan]


def _try_group_scan(node: Node, keys: list[str], shared_nodes: set[Node]) -> Node | None:
    """Return the narrow chain `node` with its scan grouped by the partition columns among `keys`, if that is useful."""
    chain = []
    while isinstance(node, nodes.Narrow) and node not in shared_nodes:
        sources = node.get_pushdown_columns()[0]
        chain.append(node)
        node, keys = node.input, [sources[key] for key in keys if key in sources]
    if not isinstance(node, nodes.Scan) or node in shared_nodes:
        return None
    dtypes = node.scanner.partition_schema
    names = tuple(name for name in dtypes if name in keys and not dtypes[name].is_float())
    sizes: Counter[object] = Counter()
    for file in node.files.files if names else ():
        sizes[tuple(text for name, _, text in file.partition_values if name in names)] += max(0, file.info.size) * (
            4 if file.codec else 1
        )
    max_bytes = min(_MAX_DIRECTORY_BYTES, max(_MAX_UNBALANCED_BYTES, sizes.total() // 4))
    if len(sizes) not in _DIRECTORY_COUNT_RANGE or max(sizes.values()) > max_bytes:
        return None
    grouped: Node = replace(node, grouped_by=names)
    for narrow_node in reversed(chain):
        grouped = replace(narrow_node, inputs=(grouped,))
    return grouped
