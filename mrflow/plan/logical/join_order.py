"""The optimizer rule that orders a tree of inner joins.

A relation that is unique on its join keys is a lookup: joining it never adds rows. So lookups are joined first, the
smallest first, and the largest relation is read last. The remaining joins could multiply rows, and keep their order.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache

from mrflow.errors import CallSite
from mrflow.plan.logical import nodes
from mrflow.plan.logical.nodes import Node, select_columns
from mrflow.plan.logical.traversal import find_shared_nodes, list_nodes

_MAX_RELATIONS = 32
_Column = tuple[int, str]  # The index of a relation, and the name of one of its columns.


def reorder_joins(plan: Node) -> Node:
    shared_nodes = find_shared_nodes(plan)
    graphs: dict[Node, _JoinGraph] = {}
    absorbed_nodes: set[Node] = set()
    for node in reversed(list_nodes(plan)):
        if _is_inner_join(node) and node not in absorbed_nodes:
            graphs[node] = _JoinGraph(node, shared_nodes)
            absorbed_nodes |= graphs[node].inner_nodes
    rewritten: dict[Node, Node] = {}
    for node in list_nodes(plan):
        reordered = graphs[node].build_plan(rewritten) if node in graphs else None
        rewritten[node] = reordered or replace(node, inputs=tuple(map(rewritten.__getitem__, node.inputs)))
    return rewritten[plan]


def _is_inner_join(node: Node) -> bool:
    return isinstance(node, nodes.Join) and node.how == "inner" and bool(node.left_keys) and not node.nulls_equal


def is_unique_on(node: Node, columns: Iterable[str]) -> bool:
    """Return True if `node` appears to have at most one row for each value of `columns`. No result depends on it."""
    names = list(columns)
    while not isinstance(node, nodes.Aggregate | nodes.Scan):
        is_filtering_join = isinstance(node, nodes.Join) and node.how in ("semi", "anti")
        if not is_filtering_join and not isinstance(node, nodes.Project | nodes.Filter | nodes.Sort):
            return False
        sources = node.get_pushdown_columns()[0]
        node, names = node.inputs[0], [sources[name] for name in names if name in sources]
    if isinstance(node, nodes.Aggregate):
        return set(node.keys) <= set(names)
    return node.scanner.has_unique_sample(node.files.files, names)


@dataclass(eq=False)
class _Component:
    """A relation, or several that have been joined."""

    node: Node
    relations: list[int]  # If the first is unique on some columns, then so is the component.
    keys: dict[_Column, str]  # For each class of equal columns, the name of one of them in `node`.


class _JoinGraph:
    """The inputs of a tree of inner joins and renames, and the classes of columns that the joins make equal."""

    def __init__(self, root: Node, shared_nodes: set[Node]) -> None:
        self._root, self._shared_nodes = root, shared_nodes
        self.inner_nodes: set[Node] = set()
        self._relations: list[Node] = []
        self._written_joins: list[tuple[int, int, CallSite]] = []  # One relation from each side of each join.
        self._classes: dict[_Column, _Column] = {}  # From each key column to the representative of its class.
        self._outputs = self._add_node(root)
        self._is_unique_on = cache(lambda index, names: is_unique_on(self._relations[index], names))

    def _add_node(self, node: Node) -> dict[str, _Column]:
        """Add the joins and relations under `node`, and return the origin of each of its columns."""
        renames = []
        source = node
        while isinstance(source, nodes.Project) and source.is_rename and source not in self._shared_nodes:
            renames.append(source)
            source = source.input
        is_full = len(self.inner_nodes) >= _MAX_RELATIONS
        if is_full or not _is_inner_join(source) or (source in self._shared_nodes and source is not self._root):
            self._relations.append(node)
            return {name: (len(self._relations) - 1, name) for name in node.schema}
        assert isinstance(source, nodes.Join)
        self.inner_nodes.add(source)
        left, right = map(self._add_node, source.inputs)
        for left_key, right_key in zip(source.left_keys, source.right_keys, strict=True):
            new_class, old_class = (self._classes.setdefault(key, key) for key in (left[left_key], right[right_key]))
            self._classes = {key: new_class if value == old_class else value for key, value in self._classes.items()}
        self._written_joins.append((left[source.left_keys[0]][0], right[source.right_keys[0]][0], source.call))
        origins = left | right
        for rename in reversed(renames):
            origins = {name: origins[old_name] for name, old_name in rename.get_pushdown_columns()[0].items()}
        return origins

    def build_plan(self, rewritten: dict[Node, Node]) -> Node | None:
        """Return the reordered joins over the `rewritten` relations, or None if they must stay as they are."""
        has_equal_columns = len({(index, key) for (index, _), key in self._classes.items()}) < len(self._classes)
        if len(self._relations) < 3 or has_equal_columns:
            return None
        names = self._assign_unique_names()
        components = [
            _Component(
                select_columns(rewritten[relation], {names[index, name]: name for name in relation.schema}),
                [index],
                {key: names[column] for column, key in self._classes.items() if column[0] == index},
            )
            for index, relation in enumerate(self._relations)
        ]
        while pair := self._find_lookup(components):
            self._join_components(components, *pair)
        for left_index, right_index, _ in self._written_joins:
            left, right = (
                next(component for component in components if index in component.relations)
                for index in (left_index, right_index)
            )
            if left is not right:
                self._join_components(components, left, right)
        return select_columns(components[0].node, {name: names[self._outputs[name]] for name in self._root.schema})

    def _assign_unique_names(self) -> dict[_Column, str]:
        columns_by_name: dict[str, _Column] = {}
        for index, relation in enumerate(self._relations):
            for original_name in relation.schema:
                name = original_name
                while name in columns_by_name:
                    name += f"\0{index}"
                columns_by_name[name] = index, original_name
        return {column: name for name, column in columns_by_name.items()}

    def _find_lookup(self, components: list[_Component]) -> tuple[_Component, _Component] | None:
        """Return a component and the smallest lookup that can be joined to it. The largest one is the last choice."""
        *others, largest = sorted(components, key=lambda component: component.node.unfiltered_row_count)
        for position, lookup in enumerate(others):
            for target in [*reversed(others[position + 1 :]), largest]:
                index = lookup.relations[0]
                names = tuple(
                    name for (owner, name), key in self._classes.items() if owner == index and key in target.keys
                )
                if names and self._is_unique_on(index, names):
                    return target, lookup
        return None

    def _join_components(self, components: list[_Component], left: _Component, right: _Component) -> None:
        shared_keys = [key for key in left.keys if key in right.keys]
        calls = [call for *pair, call in self._written_joins if len(set(pair).intersection(right.relations)) == 1]
        left.node = nodes.Join(
            call=calls[0] if calls else self._root.call,
            schema=left.node.schema | right.node.schema,
            inputs=(left.node, right.node),
            how="inner",
            left_keys=tuple(left.keys[key] for key in shared_keys),
            right_keys=tuple(right.keys[key] for key in shared_keys),
        )
        left.relations += right.relations
        left.keys = right.keys | left.keys
        components.remove(right)
