"""The choice of each join's strategy, from the measured sizes of its inputs.

The smaller input is computed first. Its keys then filter the other input, as close to the scan as possible. If either
input turns out to fit in memory, it is broadcast. Otherwise both are shuffled.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace

import polars as pl

from mrflow.errors import UsageError
from mrflow.plan.logical import nodes
from mrflow.plan.logical.asof_builder import expand_asof_join
from mrflow.plan.logical.builder import build_filter, build_group_by
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.nodes import Node, select_columns
from mrflow.plan.logical.traversal import find_shared_nodes, push_down_filter

# Lowers a plan whose joins have strategies, and persists it. With True, it also computes and measures it.
Materializer = Callable[[Node, bool], nodes.ExistingDataset]
# Yields each node whose joins it needs planned, and receives that planned node. A plan can be too deep for recursion.
_Planning = Generator[Node, Node, Node]

_INDEX_BYTES_PER_ROW = 32
_KEY_BYTES = 8
_MAX_FILTER_SELECTIVITY = 0.6
_MIN_FILTER_ROW_RATIO = 8  # The keys of an unfiltered input are a useful filter only for a much larger input.
_SMALL_FRACTION = 1 / 16  # Below this fraction of the broadcast limit, an input is not worth shrinking.
_FILTERED_ESTIMATE_ERROR, _UNFILTERED_ESTIMATE_ERROR = 4, 2  # How much too large an estimate can plausibly be.


def plan_joins(plan: Node, max_broadcast_bytes: int, materialize: Materializer) -> Node:
    """Return `plan` with a strategy for each join."""
    return _JoinPlanner(plan, max_broadcast_bytes, materialize).plan_nodes(plan)


def estimate_build_bytes(node: Node) -> float:
    return node.estimated_bytes + _INDEX_BYTES_PER_ROW * node.estimated_row_count


def _is_measured(node: Node) -> bool:
    return isinstance(node, nodes.ExistingDataset) and node.measured_bytes is not None


def _is_partitioned_by(node: Node, keys: tuple[str, ...]) -> bool:
    """Return True if `node` reads stored rows that are partitioned by `keys`."""
    while isinstance(node, nodes.Narrow):
        sources = node.get_pushdown_columns()[0]
        node, keys = node.input, tuple(sources.get(key, "") for key in keys)
    return isinstance(node, nodes.ExistingDataset) and bool(keys) and node.hashed_by == keys


def _is_in_row_id_order(node: Node, column: str) -> bool:
    """Return True if no operation since the row IDs `column` were added has reordered the rows."""
    while not isinstance(node, nodes.AddRowIds):
        if isinstance(node, nodes.Narrow):
            column = node.get_pushdown_columns()[0].get(column, "")
        elif not isinstance(node, nodes.KeyFilter) and getattr(node, "strategy", None) != "broadcast":
            return False
        node = node.inputs[0]
    return node.column == column


class _JoinPlanner:
    def __init__(self, plan: Node, max_broadcast_bytes: int, materialize: Materializer) -> None:
        self._max_bytes, self._materialize = max_broadcast_bytes, materialize
        self._shared_nodes = find_shared_nodes(plan)
        self._planned: dict[Node, Node] = {}

    def plan_nodes(self, plan: Node) -> Node:
        stack = [(plan, self._plan_node(plan))]
        result: Node | None = None
        while stack:
            node, planning = stack[-1]
            try:
                request = planning.send(result)  # type: ignore[arg-type]
            except StopIteration as stop:
                result = self._materialize(stop.value, False) if node in self._shared_nodes else stop.value
                self._planned[node] = self._planned[result] = result
                stack.pop()
            else:
                if (result := self._planned.get(request)) is None:
                    stack.append((request, self._plan_node(request)))
        return self._planned[plan]

    def _plan_node(self, node: Node) -> _Planning:
        if isinstance(node, nodes.Join) and node.strategy is None:
            return (yield from self._plan_join(node))
        inputs = []
        for input_node in node.inputs:
            inputs.append((yield input_node))
        if isinstance(node, nodes.AsofJoin):
            return self._plan_asof_join(node, *inputs)
        if (
            isinstance(node, nodes.Sort)
            and node.only_restores_order
            and _is_in_row_id_order(inputs[0], node.keys[0].column)
        ):
            return (
                inputs[0]
                if node.limit is None
                else nodes.Limit(call=node.call, schema=node.schema, inputs=(inputs[0],), count=node.limit)
            )
        return replace(node, inputs=tuple(inputs)) if inputs else node

    def _plan_asof_join(self, join: nodes.AsofJoin, left: Node, right: Node) -> Node:
        """Broadcast `right` if it fits, or else shuffle by the groups if each fits, or else sort both inputs."""
        right = self._measure_node(right)
        join = replace(join, inputs=(left, right))
        if self._may_fit_in_memory(right):
            return join
        if groups := list(map(make_column_reference, join.function.groups)):
            max_row_count = right.estimated_row_count * self._max_bytes / 4 / estimate_build_bytes(right)
            sizes = build_group_by(right, groups, [pl.len().alias("\0size")], False, join.call)
            large_groups = build_filter(sizes, [pl.col("\0size") > max_row_count], join.call)
            if not self._measure_node(large_groups).estimated_row_count:
                return replace(join, strategy="shuffle")
        return expand_asof_join(join)

    def _plan_join(self, join: nodes.Join) -> _Planning:
        join = join.swap_inputs() if join.how == "right" else join
        if join.preserves_left_order:
            return (yield replace(join, strategy="broadcast"))
        inputs = list(join.inputs)
        is_copartitioned = all(map(_is_partitioned_by, inputs, [join.left_keys, join.right_keys]))
        can_broadcast = join.how != "full" and not is_copartitioned
        if can_broadcast:
            yield from self._reduce_inputs(join, inputs)
        join = replace(join, inputs=((yield inputs[0]), (yield inputs[1])))
        is_symmetric = join.how in ("inner", "full")
        if is_symmetric and self._get_build_cost(join.inputs[0]) < self._get_build_cost(join.inputs[1]):
            join = join.swap_inputs()
        for _ in range(1 + is_symmetric) if can_broadcast else ():
            probe, build = join.inputs
            if self._may_fit_in_memory(build) or not join.left_keys:
                join = replace(join, inputs=(probe, self._measure_node(build)))
                if self._may_fit_in_memory(join.inputs[1]):
                    return replace(join, strategy="broadcast")
            join = join.swap_inputs() if is_symmetric else join
        if not join.left_keys:
            raise UsageError(
                f"{join.call}: both inputs of this cross join exceed {self._max_bytes:,} bytes, and "
                "one must fit. Filter one input first, join on a key, or increase --mrflow-memory."
            )
        should_swap = is_symmetric and join.inputs[0].estimated_bytes < join.inputs[1].estimated_bytes
        return replace(join.swap_inputs() if should_swap else join, strategy="shuffle")

    def _reduce_inputs(self, join: nodes.Join, inputs: list[Node]) -> Generator[Node, Node, None]:
        """Measure the smaller of `inputs` if it may be small, and filter the other by its keys. Update `inputs`."""
        index = self._choose_first_input(inputs)
        if not self._is_small(inputs[index]) and inputs[index].filter_selectivity > _MAX_FILTER_SELECTIVITY:
            inputs[1 - index] = yield inputs[1 - index]  # Its own joins may show that it is the smaller one.
            index = self._choose_first_input(inputs)
        source = inputs[index] = yield inputs[index]
        target = inputs[1 - index]
        is_target_preserved = index == 1 and join.how in ("left", "anti")
        if is_target_preserved or not self._is_useful_filter(source, target):
            return
        max_key_count = self._max_bytes / _KEY_BYTES
        if not self._may_fit_in_memory(source) and source.estimated_row_count > max_key_count:
            return
        source = inputs[index] = self._measure_node(source)
        if not self._is_useful_filter(source, target) or source.estimated_row_count > max_key_count:
            return
        key_pairs = list(zip(*[join.left_keys, join.right_keys][:: 1 - 2 * index], strict=True))
        selectivity = max(source.filter_selectivity, source.estimated_row_count / max(1, target.unfiltered_row_count))
        for source_key, target_key in key_pairs:
            if not source.schema[source_key].is_nested() and source.schema[source_key] != pl.Null:
                target = self._add_key_filter(target, target_key, source, source_key, min(1, selectivity), join)
                selectivity = 1  # The first filter accounts for all of them.
        inputs[1 - index] = target

    def _add_key_filter(
        self, target: Node, column: str, keys: Node, key_column: str, selectivity: float, join: nodes.Join
    ) -> Node:
        if keys.estimated_bytes > self._max_bytes / 4 and len(keys.schema) > 1:  # Every worker would read all of it.
            keys = self._measure_node(select_columns(keys, {key_column: key_column}))
        if keys.estimated_bytes > self._max_bytes:
            return target

        def add_filter(node: Node, names: dict[str, str]) -> Node:
            if self._is_small(node) or node.schema[names[column]] != keys.schema[key_column]:
                return node
            return nodes.KeyFilter(
                call=join.call,
                schema=node.schema,
                inputs=(node, keys),
                column=names[column],
                key_column=key_column,
                estimated_selectivity=selectivity,
            )

        return push_down_filter(target, {column: column}, add_filter, self._shared_nodes)

    def _choose_first_input(self, inputs: list[Node]) -> int:
        return int(estimate_build_bytes(inputs[1]) <= estimate_build_bytes(inputs[0]))

    def _is_useful_filter(self, source: Node, target: Node) -> bool:
        is_much_smaller = source.estimated_row_count * _MIN_FILTER_ROW_RATIO <= target.estimated_row_count
        return source.filter_selectivity <= _MAX_FILTER_SELECTIVITY or is_much_smaller

    def _is_small(self, node: Node) -> bool:
        return estimate_build_bytes(node) <= self._max_bytes * _SMALL_FRACTION

    def _may_fit_in_memory(self, node: Node) -> bool:
        is_filtered = node.filter_selectivity <= _MAX_FILTER_SELECTIVITY
        error_factor = _FILTERED_ESTIMATE_ERROR if is_filtered else _UNFILTERED_ESTIMATE_ERROR
        return estimate_build_bytes(node) <= self._max_bytes * (1 if _is_measured(node) else error_factor)

    def _get_build_cost(self, node: Node) -> float:
        return 0 if _is_measured(node) and self._is_small(node) else estimate_build_bytes(node)

    def _measure_node(self, node: Node) -> Node:
        return node if _is_measured(node) else self._materialize(node, True)
