"""Lowering of a logical plan to physical operations, which decides what is shuffled, persisted or broadcast."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import singledispatchmethod
from typing import Any

from mrflow.batch.polars_batch import Schema, make_key_columns
from mrflow.errors import CallSite
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.formats.scanner import ScanRequest
from mrflow.plan import physical as ops
from mrflow.plan.adaptive_joins import estimate_build_bytes, plan_joins
from mrflow.plan.graph import topological_sort
from mrflow.plan.logical import nodes
from mrflow.plan.logical.expansion import list_repeat_counts
from mrflow.plan.logical.nodes import Node
from mrflow.plan.logical.optimizer import optimize_plan
from mrflow.plan.logical.traversal import list_nodes
from mrflow.plan.partitioner import MAX_BUCKET_COUNT, Partitioner
from mrflow.plan.physical import Operation
from mrflow.plan.physical import frames as frame_ops

# Materializes a `Persist` and returns its bytes and its row count. For `explain` it computes nothing and returns None.
SizeMeasurer = Callable[[Operation], tuple[int, int] | None]

_MAX_SMALL_TABLE_BYTES = 32 << 20
_TARGET_BUCKET_BYTES = 16 << 20
_MIN_BUCKET_COUNT = 16
_MIN_AGGREGATE_BUCKET_COUNT, _MAX_AGGREGATE_BUCKET_BYTES = 32, 128 << 20
_MIN_SELECTIVITY = 1e-9
_MAX_EARLY_STOP_ROWS = 1_000_000  # Up to this, `head` runs a few partitions at a time until it has enough rows.


@dataclass(frozen=True)
class PhysicalPlan:
    """The physical operation that computes a logical node, with its size and partitioning."""

    operation: Operation
    size_bytes: float  # An estimate, unless the operation has been measured.
    hashed_by: tuple[str, ...] = ()  # The key columns of the partitioner of `operation`, if it has one.
    is_single_partition: bool = False
    is_grouped: bool = False  # Whether each group of the next keyed operation is in one partition, without a shuffle.
    broadcast_bytes: float = 0  # The total size of the broadcast inputs of its stage.

    def append_operation(self, cls: type[Operation], call: CallSite, **fields: Any) -> PhysicalPlan:
        """Return this plan followed by an operation of class `cls` that preserves keys and partitioning."""
        partitioner = self.operation.partitioner if self.hashed_by else None
        return replace(self, operation=cls(call=call, inputs=(self.operation,), partitioner=partitioner, **fields))

    def has_complete_groups(self, keys: tuple[str, ...]) -> bool:
        return self.is_single_partition or self.is_grouped or set() < set(self.hashed_by) <= set(keys)

    def drop_partitioning(self) -> PhysicalPlan:
        return replace(self, hashed_by=())

    def persist_output(self, call: CallSite) -> PhysicalPlan:
        if isinstance(self.operation, ops.Persist):
            return self
        persist = ops.Persist(call=call, inputs=(self.operation,), partitioner=self.operation.key_partitioner)
        return replace(self, operation=persist, broadcast_bytes=0)

    def persist_as_node(self, node: Node, call: CallSite) -> nodes.ExistingDataset:
        """Return a leaf that reads the persisted output of this plan, which computes `node`."""
        return nodes.ExistingDataset(
            call=call,
            schema=node.schema,
            code_calls=node.code_calls,
            operation=self.persist_output(call).operation,
            total_row_count=node.estimated_row_count,
            estimated_selectivity=max(node.filter_selectivity, _MIN_SELECTIVITY),
            hashed_by=self.hashed_by,
            is_ordered=node.has_order,
            is_single_partition=self.is_single_partition,
        )

    def to_single_partition(self, call: CallSite) -> PhysicalPlan:
        """Return this plan coalesced to one partition. It is persisted first, so that it still runs in parallel."""
        if self.is_single_partition:
            return self
        coalesced = ops.Coalesce(call=call, inputs=(self.persist_output(call).operation,), partitions=1)
        return PhysicalPlan(coalesced, self.size_bytes, is_single_partition=True)


def lower_plan(plan: Node, memory_bytes: int, measure_size: SizeMeasurer) -> PhysicalPlan:
    def lower_nodes(node: Node) -> PhysicalPlan:
        return _PlanLowerer(node, memory_bytes, measure_size).lower_nodes()

    def materialize_node(node: Node, should_measure: bool) -> nodes.ExistingDataset:
        leaf = lower_nodes(node).persist_as_node(node, node.call)
        if not should_measure:
            return leaf
        size_bytes, row_count = measure_size(leaf.operation) or (node.estimated_bytes, node.estimated_row_count)
        selectivity = min(1, max(row_count / max(1, node.unfiltered_row_count), _MIN_SELECTIVITY))
        return replace(leaf, measured_bytes=size_bytes, total_row_count=row_count, estimated_selectivity=selectivity)

    return lower_nodes(plan_joins(optimize_plan(plan), memory_bytes * 3 // 4, materialize_node))


class _PlanLowerer:
    """The state for lowering one plan, whose joins have strategies."""

    def __init__(self, plan: Node, memory_bytes: int, measure_size: SizeMeasurer) -> None:
        self._plan, self._memory_bytes, self._measure_size = plan, memory_bytes, measure_size
        self._small_table_bytes = min(_MAX_SMALL_TABLE_BYTES, memory_bytes // 8)  # Up to this, one partition sorts.
        self._nodes = list_nodes(plan)
        self._consumer_counts = Counter(input_node for node in self._nodes for input_node in node.inputs)
        self._lowered: dict[Node, PhysicalPlan] = {}
        self._narrow_chains: dict[Node, list[nodes.Narrow]] = {}  # Narrow nodes to fuse, keyed by the last one.

    def lower_nodes(self) -> PhysicalPlan:
        for node in self._nodes:
            if isinstance(node, nodes.Narrow):
                can_fuse = node.input in self._narrow_chains and self._consumer_counts[node.input] == 1
                # A method that expands its input starts a query, so that the size of its output can be computed.
                can_fuse &= not list_repeat_counts(node.to_method_calls()[0])
                chain = self._narrow_chains.pop(node.input) if can_fuse else []
                self._narrow_chains[node] = [*chain, node]
                continue
            lowered = self._lower_node(node)
            lowered = replace(lowered, operation=_attach_details(lowered.operation, [node]))
            self._set_lowered(node, replace(lowered, size_bytes=node.estimated_bytes))
        return self._get_lowered(self._plan)

    def _set_lowered(self, node: Node, lowered: PhysicalPlan) -> None:
        self._lowered[node] = lowered.persist_output(node.call) if self._consumer_counts[node] > 1 else lowered

    def _get_lowered(self, node: Node) -> PhysicalPlan:
        if node not in self._lowered:
            self._set_lowered(node, self._lower_narrow_chain(self._narrow_chains[node]))
        return self._lowered[node]

    def _lower_inputs(self, node: Node) -> list[PhysicalPlan]:
        return [self._get_lowered(input_node) for input_node in node.inputs]

    def _lower_narrow_chain(self, chain: list[nodes.Narrow]) -> PhysicalPlan:
        input_plan = self._get_lowered(chain[0].input)
        keys = input_plan.hashed_by
        for node in chain:
            new_names = {old_name: new_name for new_name, old_name in node.get_pushdown_columns()[0].items()}
            keys = tuple(new_names[key] for key in keys) if new_names.keys() >= set(keys) else ()
        methods = [method for node in chain for method in node.to_method_calls()]
        calls = tuple(node.call for node in chain for _ in node.to_method_calls())
        query = replace(input_plan, hashed_by=keys).append_operation(
            frame_ops.Query,
            calls[-1],
            function=SerializedFunction.from_value(methods, calls[-1]),
            calls=calls,
            has_python_udf=any(method.has_python_udf for method in methods),
        )
        operation = _attach_details(query.operation, list(chain))
        return replace(query, operation=operation, size_bytes=chain[-1].estimated_bytes)

    def _persist_and_measure(self, node: Node, call: CallSite) -> PhysicalPlan:
        persisted = self._get_lowered(node).persist_output(call)
        size = self._measure_size(persisted.operation)
        self._lowered[node] = persisted if size is None else replace(persisted, size_bytes=size[0])
        return self._lowered[node]

    def _shuffle_by_keys(
        self, plan: PhysicalPlan, keys: tuple[str, ...], partitioner: Partitioner, call: CallSite
    ) -> PhysicalPlan:
        if plan.hashed_by == keys and plan.operation.partitioner == partitioner:
            return plan
        shuffle = frame_ops.HashShuffle(
            call=call, inputs=(plan.operation,), partitioner=partitioner, keys=make_key_columns(keys)
        )
        return PhysicalPlan(shuffle, plan.size_bytes, keys)

    def _copartition_inputs(
        self, inputs: list[PhysicalPlan], input_keys: list[tuple[str, ...]], call: CallSite
    ) -> list[PhysicalPlan]:
        """Return `inputs` partitioned by `input_keys` with one partitioner, reusing that of an input if possible."""
        partitioned = [plan for plan, keys in zip(inputs, input_keys, strict=True) if plan.hashed_by == keys]
        largest = max(partitioned, key=lambda plan: plan.size_bytes, default=None)
        partitioner = (largest and largest.operation.partitioner) or _make_partitioner(
            "hash", sum(plan.size_bytes for plan in inputs)
        )
        return [
            self._shuffle_by_keys(plan, keys, partitioner, call) for plan, keys in zip(inputs, input_keys, strict=True)
        ]

    @singledispatchmethod
    def _lower_node(self, node: Node) -> PhysicalPlan:
        raise NotImplementedError

    @_lower_node.register
    def _lower_scan(self, node: nodes.Scan) -> PhysicalPlan:
        request = ScanRequest(node.scanner, node.schema, node.predicates)
        scan = frame_ops.ScanFiles(
            call=node.call,
            files=replace(node.files),
            format=node.scanner.format,
            options=SerializedFunction.from_value(request, node.call),
            include_path=node.files.include_path,
            grouped_by=node.grouped_by,
        )
        return PhysicalPlan(scan, node.estimated_bytes, is_grouped=bool(node.grouped_by))

    @_lower_node.register
    def _lower_existing_dataset(self, node: nodes.ExistingDataset) -> PhysicalPlan:
        return PhysicalPlan(node.operation, node.estimated_bytes, node.hashed_by, node.is_single_partition)

    @_lower_node.register
    def _lower_map_batches(self, node: nodes.MapBatches) -> PhysicalPlan:
        input_plan = self._get_lowered(node.input).drop_partitioning()
        return input_plan.append_operation(
            frame_ops.MapFrames,
            node.call,
            function=SerializedFunction.from_value(node.function, node.call),
            batch_size=node.batch_size,
        )

    @_lower_node.register
    def _lower_cache(self, node: nodes.Cache) -> PhysicalPlan:
        return self._get_lowered(node.input).persist_output(node.call)

    @_lower_node.register
    def _lower_summarize_contexts(self, node: nodes.SummarizeContexts) -> PhysicalPlan:
        return self._append_context_pass(node, frame_ops.SummarizeContexts)

    @_lower_node.register
    def _lower_apply_with_contexts(self, node: nodes.ApplyWithContexts) -> PhysicalPlan:
        summaries = self._get_lowered(node.inputs[1]).persist_output(node.call)
        return self._append_context_pass(node, frame_ops.ApplyWithContexts, broadcast_input=summaries.operation)

    def _append_context_pass(
        self, node: nodes.SummarizeContexts | nodes.ApplyWithContexts, cls: type[Operation], **fields: Any
    ) -> PhysicalPlan:
        function = SerializedFunction.from_value(node.functions, node.call)
        plan = self._get_lowered(node.inputs[0]).drop_partitioning()
        return plan.append_operation(cls, node.call, function=function, schema=node.inputs[0].schema, **fields)

    @_lower_node.register
    def _lower_add_row_ids(self, node: nodes.AddRowIds) -> PhysicalPlan:
        input_plan = self._get_lowered(node.input).drop_partitioning()
        return input_plan.append_operation(frame_ops.AddRowIds, node.call, column=node.column)

    @_lower_node.register
    def _lower_union(self, node: nodes.Union) -> PhysicalPlan:
        plans = self._lower_inputs(node)
        if sum(plan.broadcast_bytes for plan in plans) > self._memory_bytes:
            plans = [plan.persist_output(node.call) if plan.broadcast_bytes else plan for plan in plans]
        union = ops.Union(call=node.call, inputs=tuple(plan.operation for plan in plans))
        return PhysicalPlan(union, node.estimated_bytes, broadcast_bytes=sum(plan.broadcast_bytes for plan in plans))

    @_lower_node.register
    def _lower_aggregate(self, node: nodes.Aggregate) -> PhysicalPlan:
        input_plan, call, function = (
            self._get_lowered(node.input),
            node.call,
            SerializedFunction.from_value(node.aggregation, node.call),
        )
        if not node.keys:
            partials = input_plan.drop_partitioning().append_operation(
                frame_ops.PartialAggregate, call, function=function
            )
            partials = partials.to_single_partition(call)
        elif input_plan.has_complete_groups(node.keys):
            input_plan = replace(input_plan, is_grouped=False)
            partials = input_plan.append_operation(frame_ops.PartialAggregate, call, function=function)
        else:
            shuffle = frame_ops.HashShuffle(
                call=call,
                inputs=(input_plan.operation,),
                partitioner=_make_aggregate_partitioner(node.estimated_bytes),
                keys=make_key_columns(node.keys),
                combiner_spec=frame_ops.AggregateCombinerSpec(function),
            )
            partials = PhysicalPlan(shuffle, node.estimated_bytes, node.keys)
        return partials.append_operation(frame_ops.FinalAggregate, call, function=function)

    @_lower_node.register
    def _lower_grouped_apply(self, node: nodes.GroupedApply) -> PhysicalPlan:
        inputs = self._lower_inputs(node)
        is_grouped = inputs[0].is_grouped
        inputs = inputs if is_grouped else self._copartition_inputs(inputs, list(node.keys), node.call)
        cls = frame_ops.GroupedApply if len(inputs) == 1 else frame_ops.CogroupedApply
        operation = cls(
            call=node.call,
            inputs=tuple(plan.operation for plan in inputs),
            partitioner=inputs[0].operation.partitioner,
            function=SerializedFunction.from_value(node.function, node.call),
            keys=node.keys,
            schemas=tuple(input_node.schema for input_node in node.inputs),
        )
        return PhysicalPlan(
            operation, node.estimated_bytes, node.keys[0] if node.preserves_keys and not is_grouped else ()
        )

    @_lower_node.register
    def _lower_single_partition_apply(self, node: nodes.SinglePartitionApply) -> PhysicalPlan:
        first_input, *other_inputs = self._lower_inputs(node)
        return first_input.to_single_partition(node.call).append_operation(
            frame_ops.SinglePartitionApply,
            node.call,
            broadcast_input=other_inputs[0].persist_output(node.call).operation if other_inputs else None,
            function=SerializedFunction.from_value(node.function, node.call),
            schemas=tuple(input_node.schema for input_node in node.inputs),
        )

    @_lower_node.register
    def _lower_limit(self, node: nodes.Limit) -> PhysicalPlan:
        return _limit_rows(self._get_lowered(node.input), node.count, (), node.call)

    @_lower_node.register
    def _lower_sort(self, node: nodes.Sort) -> PhysicalPlan:
        input_plan, call, keys = self._get_lowered(node.input), node.call, node.keys
        if node.limit is not None:
            return _limit_rows(input_plan, node.limit, keys, call)
        can_probe = _can_probe(input_plan.operation) and input_plan.size_bytes > self._small_table_bytes
        if not can_probe and not input_plan.is_single_partition:
            input_plan = self._persist_and_measure(node.input, call)
        if input_plan.is_single_partition or (not can_probe and input_plan.size_bytes <= self._small_table_bytes):
            return input_plan.to_single_partition(call).append_operation(frame_ops.Sort, call, keys=keys)
        input_plan, partitioner = input_plan.drop_partitioning(), _make_partitioner("range", input_plan.size_bytes)
        sampler_cls = frame_ops.ProbeKeys if can_probe else frame_ops.SampleKeys
        sample = input_plan.append_operation(sampler_cls, call, keys=keys).to_single_partition(call)
        bounds = sample.append_operation(
            frame_ops.ComputeRangeBounds, call, keys=keys, buckets=partitioner.bucket_count
        ).persist_output(call)
        shuffle = frame_ops.RangeShuffle(
            call=call,
            inputs=(input_plan.operation,),
            partitioner=partitioner,
            broadcast_input=bounds.operation,
            keys=keys,
            ascending=True,
        )
        return PhysicalPlan(shuffle, input_plan.size_bytes).append_operation(frame_ops.SortBuckets, call, keys=keys)

    @_lower_node.register
    def _lower_join(self, node: nodes.Join) -> PhysicalPlan:
        if node.strategy == "broadcast":
            build_bytes = estimate_build_bytes(node.inputs[1])
            return self._append_broadcast(node, frame_ops.BroadcastJoin, build_bytes, **_get_join_fields(node))
        plans = self._copartition_inputs(self._lower_inputs(node), [node.left_keys, node.right_keys], node.call)
        inputs = tuple(plan.operation for plan in plans)
        join = frame_ops.Join(
            call=node.call, inputs=inputs, partitioner=inputs[0].partitioner, **_get_join_fields(node)
        )
        broadcast_bytes = sum(plan.broadcast_bytes for plan in plans)
        return PhysicalPlan(join, node.estimated_bytes, _get_output_hash_keys(node), broadcast_bytes=broadcast_bytes)

    @_lower_node.register
    def _lower_asof_join(self, node: nodes.AsofJoin) -> PhysicalPlan:
        right, function = node.inputs[1], SerializedFunction.from_value(node.function, node.call)
        fields: dict[str, Any] = {"function": function, "right_schema": right.schema}
        if node.strategy == "broadcast":
            return self._append_broadcast(node, frame_ops.BroadcastAsofJoin, estimate_build_bytes(right), **fields)
        plans = self._copartition_inputs(self._lower_inputs(node), [node.function.groups] * 2, node.call)
        inputs = tuple(plan.operation for plan in plans)
        join = frame_ops.AsofJoin(call=node.call, inputs=inputs, partitioner=inputs[0].partitioner, **fields)
        return PhysicalPlan(join, node.estimated_bytes)

    @_lower_node.register
    def _lower_key_filter(self, node: nodes.KeyFilter) -> PhysicalPlan:
        keys = node.inputs[1]
        key_schema = {node.key_column: keys.schema[node.key_column]}
        bitmap_bytes = min(frame_ops.MAX_BITMAP_BYTES, keys.estimated_row_count * frame_ops.MAX_BITMAP_BYTES_PER_KEY)
        return self._append_broadcast(
            node, frame_ops.KeyFilter, bitmap_bytes, column=node.column, key_schema=key_schema
        )

    def _append_broadcast(self, node: Node, cls: type[Operation], size_bytes: float, **fields: Any) -> PhysicalPlan:
        """Return the first input of `node`, followed by an operation that holds `size_bytes` of the second input."""
        plan, broadcast = self._lower_inputs(node)
        if plan.broadcast_bytes and plan.broadcast_bytes + size_bytes > self._memory_bytes:
            plan = plan.persist_output(node.call)
        if not node.schema.keys() >= set(plan.hashed_by):
            plan = plan.drop_partitioning()
        plan = replace(plan, broadcast_bytes=plan.broadcast_bytes + size_bytes)
        return plan.append_operation(
            cls, node.call, broadcast_input=broadcast.persist_output(node.call).operation, **fields
        )


def _get_join_fields(node: nodes.Join) -> dict[str, Any]:
    schemas: tuple[Schema, ...] = tuple(input_node.schema for input_node in node.inputs)
    key_fields = {"left_keys": node.left_keys, "right_keys": node.right_keys, "nulls_equal": node.nulls_equal}
    return key_fields | {"how": node.how, "columns": tuple(node.schema), "schemas": schemas}


def _get_output_hash_keys(node: nodes.Join) -> tuple[str, ...]:
    """Return the columns that partition the output of a shuffled join. The keys of a null-padded input do not."""
    candidates = {"inner": [node.left_keys, node.right_keys], "full": []}.get(node.how, [node.left_keys])
    return next((keys for keys in candidates if node.schema.keys() >= set(keys)), ())


def _limit_rows(plan: PhysicalPlan, count: int, keys: Any, call: CallSite) -> PhysicalPlan:
    if not plan.is_single_partition:
        can_stop_early = not keys and count <= _MAX_EARLY_STOP_ROWS and _reads_only_files(plan.operation)
        plan = plan.drop_partitioning().append_operation(frame_ops.LocalLimit, call, count=count, keys=keys)
        if can_stop_early:
            plan = replace(plan, operation=ops.Persist(call=call, inputs=(plan.operation,), limit=max(1, count)))
        plan = plan.to_single_partition(call)
    return plan.append_operation(frame_ops.LocalLimit, call, count=count, keys=keys)


def _reads_only_files(root: Operation) -> bool:
    operations = topological_sort([root], lambda operation: operation.inputs)
    return not any(isinstance(operation, ops.Shuffle | ops.Persist) for operation in operations)


def _make_partitioner(scheme: Any, size_bytes: float) -> Partitioner:
    """Return a partitioner whose bucket count is a power of 2 that grows with `size_bytes`.

    Each bucket costs one Polars call in every partition, so a small table gets few buckets.
    """
    bucket_count = 2 ** math.ceil(math.log2(max(size_bytes / _TARGET_BUCKET_BYTES, _MIN_BUCKET_COUNT)))
    return Partitioner(scheme, min(bucket_count, MAX_BUCKET_COUNT), None)


def _make_aggregate_partitioner(size_bytes: float) -> Partitioner:
    """Return a partitioner that seldom changes as the input grows, because then every map must run again."""
    bucket_count = _MIN_AGGREGATE_BUCKET_COUNT
    while size_bytes > bucket_count * _MAX_AGGREGATE_BUCKET_BYTES and bucket_count < MAX_BUCKET_COUNT:
        bucket_count *= 16
    return Partitioner("hash", min(bucket_count, MAX_BUCKET_COUNT), None)


def _can_probe(operation: Operation) -> bool:
    """Return True if `operation` can be sampled by reading small ranges of its files, without persisting its rows."""
    while operation.is_per_record:
        operation = operation.inputs[0]
    return isinstance(operation, frame_ops.ScanFiles)


def _attach_details(operation: Operation, logical_nodes: list[Node]) -> Operation:
    """Return `operation` with an `explain` line for each of `logical_nodes` that has a detail."""
    if isinstance(logical_nodes[0], nodes.ExistingDataset):
        return operation
    lines = [f"{node.call}: {detail}" for node in logical_nodes if (detail := node.format_detail())]
    return replace(operation, details=tuple(lines))
