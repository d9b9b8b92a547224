"""Builders of the physical operations behind `Dataset` methods, including shuffles, joins and sorts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from mrflow.api.validation import get_call_site, validate_integer
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.plan import builtin_functions as functions
from mrflow.plan import physical as ops
from mrflow.plan.graph import topological_sort
from mrflow.plan.partitioner import BUCKET_BYTES, DEFAULT_BUCKET_COUNT, Partitioner
from mrflow.plan.physical import JoinType, Operation
from mrflow.plan.sources import FileSource

AnyOperation = TypeVar("AnyOperation", bound=Operation)
_PROBE_THRESHOLD_BYTES = 8 << 20


def serialize_function(function: object) -> SerializedFunction:
    return SerializedFunction.from_value(function, get_call_site())


def build_narrow(
    cls: type[AnyOperation], parent: Operation, *, keeps_keys: bool = False, **fields: Any
) -> AnyOperation:
    """Return an operation of class `cls` that needs no shuffle. `keeps_keys` preserves the partitioner of `parent`."""
    return cls(
        call=get_call_site(), inputs=(parent,), partitioner=parent.key_partitioner if keeps_keys else None, **fields
    )


def build_keyed(cls: type[Operation], parents: Sequence[Operation], partitions: int | None, **fields: Any) -> Operation:
    """Return an operation of class `cls` on each key's values.

    Only the `inputs` that are not yet co-partitioned are shuffled, and each of them only once.
    """
    partitioner = choose_hash_partitioner(parents, partitions)
    shuffled_inputs = {parent: build_shuffle(parent, partitioner) for parent in parents}
    inputs = tuple(shuffled_inputs[parent] for parent in parents)
    return cls(call=get_call_site(), inputs=inputs, partitioner=partitioner, **fields)


def build_union(operands: Sequence[Operation]) -> Operation:
    """Return the union of `operands`. Nested unions are flattened, so that a loop does not build a deep graph."""
    parents: list[Operation] = []
    for operand in operands:
        parents += operand.inputs if type(operand) is ops.Union else [operand]
    return ops.Union(call=get_call_site(), inputs=tuple(parents))


def build_persist(parent: Operation) -> Operation:
    return parent if isinstance(parent, ops.Persist) else build_narrow(ops.Persist, parent, keeps_keys=True)


def build_concurrent_map(parent: Operation, function: SerializedFunction, limits: ops.CallLimits) -> Operation:
    """Return a `MapConcurrent`. Its partitions run one at a time, so earlier work gets its own stage."""
    source = parent if isinstance(parent, ops.Leaf) else build_persist(parent)
    return build_narrow(ops.MapConcurrent, build_narrow(ops.PackPartitions, source), function=function, limits=limits)


def choose_hash_partitioner(parents: Sequence[Operation], partitions: int | None) -> Partitioner:
    """Return a hash partitioner for `partitions`. If that is None, prefer the partitioner of one of `inputs`."""
    if partitions is not None:
        return Partitioner.from_partition_count("hash", validate_integer("partitions", partitions))
    existing = [parent.key_partitioner for parent in parents if parent.key_partitioner]
    largest = max(existing, key=lambda partitioner: partitioner.partition_count or 0, default=None)
    sized = create_sized_partitioner(parents, "hash", None)
    return (
        largest
        if largest
        and (largest.partition_count or sized.bucket_count <= max(largest.bucket_count, DEFAULT_BUCKET_COUNT))
        else sized
    )


def create_sized_partitioner(
    parents: Sequence[Operation], scheme: Literal["hash", "range"], partitions: int | None
) -> Partitioner:
    """Return a new partitioner whose bucket count fits the input files or upstream shuffles of `inputs`."""
    file_bytes = shuffle_bytes = 0
    upstream = (
        topological_sort(parents, lambda node: () if node.partitioner else node.inputs) if partitions is None else ()
    )
    for operation in upstream:
        if operation.partitioner and not operation.partitioner.partition_count:
            shuffle_bytes = max(shuffle_bytes, operation.partitioner.bucket_count * BUCKET_BYTES)
        elif isinstance(operation, ops.Leaf) and isinstance(operation.source, FileSource):
            file_bytes += operation.source.estimated_bytes
    return Partitioner.from_partition_count(scheme, partitions, max(file_bytes, shuffle_bytes))


def _is_partitioned_by(operation: Operation, partitioner: Partitioner) -> bool:
    return operation.key_partitioner is not None and operation.key_partitioner.layout == partitioner.layout


def build_shuffle(parent: Operation, partitioner: Partitioner) -> Operation:
    """Return `parent` shuffled by `partitioner`, or `parent` itself if it already has that layout."""
    if _is_partitioned_by(parent, partitioner):
        return parent
    return ops.KeyShuffle(call=get_call_site(), inputs=(parent,), partitioner=partitioner)


def build_combine(
    parent: Operation, combine_functions: tuple[Callable[..., Any] | None, ...], partitions: int | None
) -> Operation:
    """Return the operation that folds each key's values, with a map-side combine if it needs a shuffle.

    `combine_functions` is `(create_combiner, merge_value, merge_combiners)`. If `create_combiner` is None, the first
    value is the accumulator.
    """
    call_site, partitioner, serialized_functions = (
        get_call_site(),
        choose_hash_partitioner([parent], partitions),
        serialize_function(combine_functions),
    )
    if _is_partitioned_by(parent, partitioner):
        return ops.Fold(call=call_site, inputs=(parent,), partitioner=partitioner, function=serialized_functions)
    shuffle = ops.KeyShuffle(
        call=call_site,
        inputs=(parent,),
        partitioner=partitioner,
        combiner_spec=ops.FoldCombinerSpec(serialized_functions),
    )
    return ops.Fold(
        call=call_site, inputs=(shuffle,), partitioner=partitioner, function=serialized_functions, is_combined=True
    )


def build_join(left: Operation, right: Operation, how: JoinType, partitions: int | None, broadcast: bool) -> Operation:
    if how in ("semi", "anti") and right is not left:
        right = build_narrow(ops.DropValues, right, keeps_keys=True)
    if not broadcast:
        return build_keyed(ops.Join, [left, right], partitions, how=how)
    broadcast_input = build_persist(right)

    def build_broadcast_join(join_type: JoinType) -> Operation:
        return build_narrow(ops.BroadcastJoin, left, keeps_keys=True, how=join_type, broadcast_input=broadcast_input)

    if how not in ("right", "full"):
        return build_broadcast_join(how)
    # No single partition knows which broadcast records are globally unmatched, so anti-join them with the matched
    # keys, which are few.
    matched_keys = build_narrow(ops.DropValues, build_broadcast_join("semi"), keeps_keys=True)
    distinct_keys = build_combine(matched_keys, (None, functions.keep_first, functions.keep_first), None)
    unmatched = build_join(broadcast_input, distinct_keys, "anti", None, broadcast=True)
    right_only = build_narrow(ops.MapValues, unmatched, function=serialize_function(functions.make_right_only_pair))
    return ops.Union(
        call=get_call_site(), inputs=(build_broadcast_join("left" if how == "full" else "inner"), right_only)
    )


def build_sort(parent: Operation, ascending: bool, partitions: int | None) -> Operation:
    """Return a sort by key: a range shuffle whose bounds are computed from a persisted sample of the keys."""
    partitioner = create_sized_partitioner([parent], "range", partitions and validate_integer("partitions", partitions))
    if _can_probe(parent):
        sample: Operation = build_narrow(ops.ProbeKeys, parent)
    else:
        parent = build_persist(parent)
        sample = build_narrow(ops.SampleKeys, parent)
    merged_sample = build_narrow(ops.Coalesce, build_persist(sample), partitions=1)
    bounds = build_persist(build_narrow(ops.ComputeRangeBounds, merged_sample, buckets=partitioner.bucket_count))
    shuffle = ops.RangeShuffle(
        call=get_call_site(), inputs=(parent,), partitioner=partitioner, broadcast_input=bounds, ascending=ascending
    )
    return build_narrow(ops.Sort, shuffle, ascending=ascending)


def _can_probe(operation: Operation) -> bool:
    """Return True if keys can be sampled by reading small ranges of the input files, without persisting all records."""
    while operation.is_per_record:
        operation = operation.inputs[0]
    if not isinstance(operation, ops.ReadFiles) or operation.format not in ("text", "jsonl") or not operation.files:
        return False
    files = operation.files.files
    is_large = sum(file.info.size for file in files) > _PROBE_THRESHOLD_BYTES
    return is_large and all(map(operation.files.reader.can_split, files))
