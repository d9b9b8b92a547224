"""Frame operators that need complete groups, or the entire table, in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from mrflow.batch.base import iter_slices
from mrflow.batch.polars_batch import PolarsBatch, Schema, make_key_columns
from mrflow.batch.spill import SpilledBatches
from mrflow.errors import UsageError, truncated_repr
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.frame_functions import GroupAggregate, MethodCall
from mrflow.plan.logical.out_of_core import OutOfCorePlan, plan_out_of_core
from mrflow.plan.physical import frames as tables
from mrflow.worker.frames.batching import Frames, attach_keys, coalesce_input, get_max_batch_bytes, wrap_polars_errors
from mrflow.worker.frames.out_of_core import OutOfCoreEvaluator, spill_batches
from mrflow.worker.operator import Operator, implements
from mrflow.worker.shuffle.external_partitioning import (
    BufferedInput,
    buffer_batches,
    iter_key_ranges,
    iter_range_batches,
)

_MIN_BUFFER_BYTES = 1 << 20
_WORKING_MEMORY_FACTOR = 4  # A sort or a rank takes about this many times the size of its input.


@implements(tables.HashShuffle, tables.RangeShuffle)
def prepare_shuffle_input(operator: Operator[tables.KeyedFrameOperation], batches: Frames) -> Iterator[PolarsBatch]:
    return attach_keys(coalesce_input(operator, batches), operator.operation.keys)


def _buffer_frame(batches: Frames, schema: Schema, max_bytes: int) -> pl.DataFrame | Iterator[PolarsBatch]:
    """Return `batches` as one frame, or an iterator over them if they exceed `max_bytes`."""
    buffered = buffer_batches(batches, max_bytes)
    if not isinstance(buffered, BufferedInput):
        return buffered
    return buffered.batch.frame if buffered.batch else pl.DataFrame(schema=schema)


def _plan_out_of_core(operator: Operator[Any]) -> OutOfCorePlan | None:
    function, (schema, *other_schemas) = operator.function, operator.operation.schemas
    if isinstance(function, GroupAggregate):
        plan = plan_out_of_core(function.outputs, schema, is_window=False)
        return plan if plan and plan.is_scalar else None
    if isinstance(function, MethodCall) and function.name in ("select", "with_columns") and not other_schemas:
        return plan_out_of_core(list(function.arguments), schema, isinstance(operator.operation, tables.GroupedApply))
    return None


def _apply_out_of_core(operator: Operator[Any], plan: OutOfCorePlan, batches: Frames) -> Iterator[PolarsBatch]:
    function = operator.function
    slices = (chunk for batch in batches for chunk in iter_slices(batch, get_max_batch_bytes(operator)))
    rows = batches if isinstance(batches, SpilledBatches) else spill_batches(slices)
    is_with_columns = isinstance(function, MethodCall) and function.name == "with_columns"
    keys = function.keys if isinstance(function, GroupAggregate) else ()
    with wrap_polars_errors(operator):
        frames = OutOfCoreEvaluator(rows, operator.memory_budget // _WORKING_MEMORY_FACTOR).run_passes(plan)
    for frame in [next(frames).head(1)] if plan.is_scalar and not is_with_columns else frames:
        with wrap_polars_errors(operator):
            if is_with_columns:
                frame = frame.with_columns(plan.outputs).drop(next_pass.name for next_pass in plan.passes)
            else:
                frame = frame.select(*map(make_column_reference, keys), *plan.outputs)
        yield PolarsBatch(frame)


def _apply_function(operator: Operator[Any], inputs: Sequence[Frames], is_large: bool) -> Iterator[PolarsBatch] | None:
    """Return the result of the operator's function, or None if it needs `inputs` in memory and they do not fit."""
    plan = _plan_out_of_core(operator) if is_large else None
    max_bytes = max(operator.memory_budget, _MIN_BUFFER_BYTES)
    if plan:
        max_bytes = operator.memory_budget // _WORKING_MEMORY_FACTOR
    frames: list[Any] = [
        _buffer_frame(*pair, max_bytes) for pair in zip(inputs, operator.operation.schemas, strict=False)
    ]
    if all(isinstance(frame, pl.DataFrame) for frame in frames):
        with wrap_polars_errors(operator):
            return iter([PolarsBatch(operator.function(*frames))])
    if plan is None:
        return None
    return _apply_out_of_core(operator, plan, inputs[0] if isinstance(inputs[0], SpilledBatches) else frames[0])


@implements(tables.GroupedApply, tables.CogroupedApply)
def apply_to_groups(operator: Operator[tables.GroupedApply], *inputs: Frames) -> Iterator[PolarsBatch]:
    operation = operator.operation
    keyed_inputs = [
        attach_keys(batches, make_key_columns(keys)) for batches, keys in zip(inputs, operation.keys, strict=True)
    ]
    for input_ranges in iter_key_ranges(keyed_inputs, operator.memory_budget // _WORKING_MEMORY_FACTOR):
        is_large_group = isinstance(input_ranges[0], SpilledBatches)
        results = _apply_function(operator, list(map(iter_range_batches, input_ranges)), is_large_group)
        if results is None:
            first_batch = next(batch for key_range in input_ranges for batch in iter_range_batches(key_range))
            (key,) = first_batch.slice(0, 1).get_python_keys()
            raise UsageError(
                f"{operation.call} needs each group in memory, and the group of the key {truncated_repr(key)} exceeds "
                f"memory={operator.memory_budget:,} bytes. Increase --mrflow-memory, or use only aggregates such as "
                "sum, count, min, max, mean, first, last, median, quantile and n_unique."
            )
        yield from results


@implements(tables.SinglePartitionApply)
def apply_to_single_partition(
    operator: Operator[tables.SinglePartitionApply], batches: Frames
) -> Iterator[PolarsBatch]:
    results = _apply_function(operator, [batches, operator.read_broadcast_input()], is_large=True)
    if results is None:
        raise UsageError(
            f"{operator.operation.call}: the expression is not elementwise or decomposable, so it runs in one "
            f"partition, and its input exceeds memory={operator.memory_budget:,} bytes. Increase --mrflow-memory or "
            "add .over(keys). If the expression parses dates, specify their format."
        )
    yield from results
