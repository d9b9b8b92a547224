"""The optimizer rules. Each rule is a function from a logical plan to an equivalent, cheaper plan."""

from __future__ import annotations

from dataclasses import replace

import polars as pl

from mrflow.plan.logical import nodes
from mrflow.plan.logical.directory_grouping import group_scans_by_directory
from mrflow.plan.logical.expression_safety import can_push_down
from mrflow.plan.logical.expressions import rename_columns
from mrflow.plan.logical.join_order import reorder_joins
from mrflow.plan.logical.nodes import ColumnSet, Node, make_identity_mapping, select_columns
from mrflow.plan.logical.predicates import derive_implied_predicate
from mrflow.plan.logical.traversal import find_shared_nodes, list_nodes, push_down_filter, transform_bottom_up

_MAX_TOP_K_ROWS = 100_000


def optimize_plan(plan: Node) -> Node:
    for rule in RULES:
        plan = rule(plan)
    return plan


def duplicate_shared_scans(plan: Node) -> Node:
    """Copy a shared scan for each consumer, so that each copy gets separate projections and predicates.

    A node that calls a Python UDF is still computed only once.
    """

    def is_recomputable(node: Node) -> bool:
        return node.is_cheap and not (
            isinstance(node, nodes.Narrow) and any(method.has_python_udf for method in node.to_method_calls())
        )

    def copy_scan_chain(node: Node) -> Node:
        chain = [node]
        while chain[-1].inputs and is_recomputable(chain[-1]):
            chain.append(chain[-1].input)
        if not isinstance(chain[-1], nodes.Scan):
            return node
        copy = replace(chain.pop())
        for consumer in reversed(chain):
            copy = replace(consumer, inputs=(copy,))
        return copy

    def rewrite_node(node: Node, inputs: tuple[Node, ...]) -> Node:
        pairs = zip(node.inputs, inputs, strict=True)
        return replace(node, inputs=tuple(copy_scan_chain(new) if old in shared_nodes else new for old, new in pairs))

    shared_nodes = find_shared_nodes(plan)
    return transform_bottom_up(plan, rewrite_node) if shared_nodes else plan


def drop_unused_sorts(plan: Node) -> Node:
    """Remove each sort that restores row order, as after `over`, if no consumer depends on that order."""
    ordered_nodes = {plan}
    for node in reversed(list_nodes(plan)):
        if node.requires_input_order(node in ordered_nodes):
            ordered_nodes.update(node.inputs)

    def rewrite_node(node: Node, inputs: tuple[Node, ...]) -> Node:
        is_unused = isinstance(node, nodes.Sort) and node.only_restores_order and node not in ordered_nodes
        return inputs[0] if is_unused else replace(node, inputs=inputs)

    return transform_bottom_up(plan, rewrite_node)


def rewrite_top_k(plan: Node) -> Node:
    """Rewrite `sort().head(k)` so that each partition retains only its top k rows."""

    def rewrite_node(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node, nodes.Limit) and node.count <= _MAX_TOP_K_ROWS:
            chain = [inputs[0]]
            while isinstance(chain[-1], nodes.Project):
                chain.append(chain[-1].input)
            if isinstance(sort := chain.pop(), nodes.Sort) and sort.limit is None:
                top_k: Node = replace(sort, limit=node.count)
                for projection in reversed(chain):
                    top_k = replace(projection, inputs=(top_k,))
                return top_k
        return replace(node, inputs=inputs)

    return transform_bottom_up(plan, rewrite_node)


def push_down_predicates(plan: Node) -> Node:
    """Push filters below joins, sorts and aggregates, and add their predicates to scans for pruning.

    A predicate that can raise is not moved, because it could then fail on rows that the plan removes before it.
    """
    shared_nodes, rewritten_shared_nodes = find_shared_nodes(plan), set[Node]()

    def push_predicate(node: Node, filter_node: nodes.Filter, predicate: pl.Expr, is_implied: bool = False) -> Node:
        def add_filter(target: Node, names: dict[str, str]) -> Node:
            is_renamed = any(old_name != new_name for old_name, new_name in names.items())
            renamed = rename_columns(predicate, names) if is_renamed else predicate
            if isinstance(target, nodes.Scan) and target not in rewritten_shared_nodes and names:
                target = replace(target, predicates=(*target.predicates, renamed))
            elif isinstance(target, nodes.Join) and target not in rewritten_shared_nodes and not is_implied:
                for columns in target.get_pushdown_columns():
                    if (implied := derive_implied_predicate(renamed, columns.keys())) is not None:
                        target = push_predicate(target, filter_node, implied, is_implied=True)
            return replace(filter_node, schema=target.schema, inputs=(target,), predicate=renamed)

        names = make_identity_mapping(predicate.meta.root_names())
        return push_down_filter(node, names, add_filter, rewritten_shared_nodes)

    def rewrite_node(node: Node, inputs: tuple[Node, ...]) -> Node:
        if isinstance(node, nodes.Filter) and can_push_down(node.predicate, node.schema):
            new_node = push_predicate(inputs[0], node, node.predicate)
        else:
            new_node = replace(node, inputs=inputs)
        if node in shared_nodes:
            rewritten_shared_nodes.add(new_node)
        return new_node

    return transform_bottom_up(plan, rewrite_node)


def push_down_projections(plan: Node) -> Node:
    output_columns: dict[Node, ColumnSet] = {plan: set(plan.schema)}
    input_columns: dict[Node, list[ColumnSet]] = {}
    for node in reversed(list_nodes(plan)):
        # A frame without columns would lose its row count.
        requirements = zip(node.get_required_columns(output_columns[node]), node.inputs, strict=True)
        input_columns[node] = [columns or _select_cheapest_column(input_node) for columns, input_node in requirements]
        for input_node, columns in zip(node.inputs, input_columns[node], strict=True):
            output_columns.setdefault(input_node, set()).update(columns)

    def rewrite_node(node: Node, inputs: tuple[Node, ...]) -> Node:
        pruned_inputs = [
            select_columns(new_input, make_identity_mapping(name for name in old_input.schema if name in columns))
            for old_input, new_input, columns in zip(node.inputs, inputs, input_columns[node], strict=True)
        ]
        return node.prune_columns(output_columns[node], tuple(pruned_inputs))

    return select_columns(transform_bottom_up(plan, rewrite_node), make_identity_mapping(plan.schema))


def _select_cheapest_column(node: Node) -> ColumnSet:
    numeric_columns = [name for name, dtype in node.schema.items() if dtype.is_numeric()]
    return set([*numeric_columns, *node.schema][:1])


RULES = (
    duplicate_shared_scans,
    drop_unused_sorts,
    rewrite_top_k,
    push_down_predicates,
    reorder_joins,
    push_down_projections,
    group_scans_by_directory,
)
