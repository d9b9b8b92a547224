"""Execution of one partition of a Map, Reduce or Cogroup step. The stage's root pulls batches from its leaves."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

from mrflow.batch.base import Batch
from mrflow.batch.kernels import add_expected_records
from mrflow.dependencies.tracker import DependencyTracker
from mrflow.plan import physical as ops
from mrflow.plan.physical import Operation, get_record_limit
from mrflow.storage.artifacts import Artifact
from mrflow.worker.attempt import Attempt
from mrflow.worker.block_reader import (
    BucketReader,
    get_nonempty_buckets,
    has_shuffle_input,
    read_broadcast_input,
    resolve_extents,
)
from mrflow.worker.block_writer import write_materialized_block
from mrflow.worker.operator import Operator
from mrflow.worker.output_writer import write_parts
from mrflow.worker.partition_spec import BucketsInput, PartitionInput, StageSpec, UnionInput
from mrflow.worker.shuffle.writer import write_spills
from mrflow.worker.skew_join import join_hot_slice

_SMALL_RECORD_BYTES = 8
_MAX_REPORTED_CHARACTERS = 4096


def run_stage(attempt: Attempt[StageSpec]) -> list[Artifact]:
    root, spec = attempt.program.root, attempt.partition.spec
    resolve_extents(attempt.work_directory, spec.input)
    executor = _StageExecutor(attempt)
    add_expected_records(attempt.partition.cost // _SMALL_RECORD_BYTES)
    (input_operation,) = root.inputs
    if isinstance(root, ops.Shuffle):
        operator = Operator(attempt, root, partial(read_broadcast_input, attempt, root))
        return write_spills(operator, operator.run(executor.iter_batches(input_operation, spec.input)))
    if isinstance(root, ops.ForeachPartition):
        deque(executor.iter_batches(root, spec.input), maxlen=0)
        attempt.metadata.submitted_keys = spec.input.get_all_keys()
        return []
    if root.partitioner:
        bucketed_batches = executor.iter_bucketed_batches(input_operation, spec.input)
    else:
        bucketed_batches = ((0, batch) for batch in executor.iter_batches(input_operation, spec.input))
    if isinstance(root, ops.Write):
        files = write_parts(Operator(attempt, root), bucketed_batches)
    else:
        assert isinstance(root, ops.Materialize)
        files = write_materialized_block(Operator(attempt, root), bucketed_batches)
    if isinstance(root, ops.Write) or root.counts_as_output:
        attempt.counters.add_framework_count(spec.output_counter, sum(file.record_count for file in files))
    return files


def _report_first_record(tracker: DependencyTracker, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Yield `batches`, and report the existing paths in the first record to `tracker`.

    The records may be paths that native code opens, and the first record indicates their directory.
    """
    for batch in islice(batches, 1):
        record_text = repr(batch.get_record(0))[:_MAX_REPORTED_CHARACTERS]
        tracker.add_strings(token for token in record_text.split("'") if os.path.lexists(token))
        yield batch
    yield from batches


class _StageExecutor:
    def __init__(self, attempt: Attempt[StageSpec]) -> None:
        self._attempt = attempt
        operations = attempt.program.root.list_operations()
        self._pair_consumers = {
            producer: consumer for consumer in operations if consumer.requires_pairs for producer in consumer.inputs
        }
        self._operators: dict[Operation, Operator[Operation]] = {}
        self._bucket_reader = BucketReader(attempt)
        attempt.has_shuffle_input = has_shuffle_input(attempt.partition.spec.input)
        attempt.is_probing = any(isinstance(operation, ops.ProbeKeys) for operation in operations)

    def _get_operator(self, operation: Operation, partition_input: PartitionInput) -> Operator[Operation]:
        if operation not in self._operators:
            # Not a bound method of `self`, because that reference cycle would keep the stage's buffers alive.
            broadcast_reader = partial(read_broadcast_input, self._attempt, operation)
            is_lazy = get_record_limit(self._attempt.program.root) is not None
            self._operators[operation] = Operator(self._attempt, operation, broadcast_reader, is_lazy)
            self._operators[operation].pair_consumer = self._pair_consumers.get(operation)
        self._operators[operation].input = partition_input
        return self._operators[operation]

    def iter_batches(self, operation: Operation, partition_input: PartitionInput) -> Iterator[Batch]:
        """Return the output batches of `operation` for the entire `partition_input`."""
        if isinstance(operation, ops.Union):
            assert isinstance(partition_input, UnionInput)
            return chain.from_iterable(
                self.iter_batches(operation.inputs[input_index], member_input)
                for input_index, member_input in partition_input.members
            )
        if operation.is_per_bucket:
            return (batch for _, batch in self.iter_bucketed_batches(operation, partition_input))
        operator = self._get_operator(operation, partition_input)
        batches = operator.run(*(self.iter_batches(node, partition_input) for node in operation.inputs))
        should_report = isinstance(operation, ops.ReadFiles) and self._attempt.dependency_tracker.native_open_watcher
        return _report_first_record(self._attempt.dependency_tracker, batches) if should_report else batches

    def iter_bucketed_batches(
        self, operation: Operation, partition_input: PartitionInput
    ) -> Iterator[tuple[int, Batch]]:
        """Yield (bucket, batch) for the output of `operation`, whose inputs must all be co-partitioned."""
        assert isinstance(partition_input, BucketsInput)
        for bucket in get_nonempty_buckets(partition_input):
            for batch in self._compute_bucket(operation, partition_input, bucket):
                yield bucket, batch

    def _compute_bucket(self, operation: Operation, bucket_input: BucketsInput, bucket: int) -> Iterator[Batch]:
        if isinstance(operation, ops.Leaf):
            return self._bucket_reader.read(operation, bucket_input, bucket)
        operator = self._get_operator(operation, bucket_input)
        if isinstance(operation, ops.Join) and bucket_input.hot_slice:
            return join_hot_slice(operator, self._bucket_reader, bucket_input, bucket)
        return operator.run(*(self._compute_bucket(node, bucket_input, bucket) for node in operation.inputs))
