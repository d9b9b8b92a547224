"""Decomposable aggregates. Partial aggregation is the combiner in the spill, spill merge and reduce merge phases."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import polars as pl

from mrflow.batch.base import concatenate_batches
from mrflow.batch.polars_batch import PolarsBatch, make_key_columns
from mrflow.errors import UsageError
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.frame_functions import aggregate_frame
from mrflow.plan.logical.partial_aggregation import Aggregation, to_key_expressions
from mrflow.plan.physical import Shuffle
from mrflow.plan.physical import frames as tables
from mrflow.worker.frames.batching import Frames, attach_keys, coalesce_input, get_max_batch_bytes, wrap_polars_errors
from mrflow.worker.operator import Operator, implements
from mrflow.worker.shuffle.combiner import Combiner, register_combiner
from mrflow.worker.shuffle.external_partitioning import iter_key_ranges, iter_range_batches

_MAX_DISTINCT_KEY_RATIO, _MAX_BATCH_KEY_RATIO = 0.75, 0.5  # For partial results, and for the rows of one batch.
_MIN_SAMPLE_ROWS = 100_000  # Fewer rows give an unreliable estimate of how often keys repeat.


def _aggregate_batch(operator: Operator[Any], batch: PolarsBatch, expressions: list[pl.Expr]) -> PolarsBatch:
    aggregation: Aggregation = operator.function
    with wrap_polars_errors(operator):
        frame = aggregate_frame(aggregation.keys, expressions, batch.frame, is_exact=aggregation.is_exact)
    return PolarsBatch(frame, make_key_columns(aggregation.keys))


def _estimate_distinct_ratio(batch: PolarsBatch) -> float:
    """Return the number of distinct keys per row of `batch`. The estimate is the same in every process."""
    keys = batch.select_keys().frame.with_columns(pl.selectors.categorical().cast(pl.String))
    return cast(int, keys.hash_rows().approx_n_unique()) / len(batch)


def _merge_partials(operator: Operator[Any], partials: Frames) -> Iterator[PolarsBatch]:
    """Yield `partials` merged into one partial result per key."""
    aggregation: Aggregation = operator.function
    if aggregation.keys:
        ranges = iter_key_ranges(
            [attach_keys(partials, make_key_columns(aggregation.keys))], operator.memory_budget // 2
        )
        inputs = (iter_range_batches(key_range) for (key_range,) in ranges)
    else:
        inputs = (batches for batches in [partials])
    for batches in inputs:
        merged: list[PolarsBatch] = []
        for batch in batches:
            merged = [_aggregate_batch(operator, concatenate_batches([*merged, batch]), aggregation.merge_expressions)]
        yield from merged


@register_combiner(tables.AggregateCombinerSpec)
class PartialAggregationCombiner(Combiner[PolarsBatch]):
    def __init__(self, operator: Operator[Shuffle], phase: str) -> None:
        super().__init__(operator, phase)
        self._aggregation: Aggregation = operator.function
        self._partials: list[PolarsBatch] = []
        self._merge_threshold_bytes = 2 * get_max_batch_bytes(operator)
        self._is_ineffective = False

    def add_batch(self, batch: PolarsBatch) -> Frames:
        self._update_counters(input_count=len(batch))
        is_mostly_distinct = (
            (self._is_ineffective or not self._partials)
            and len(batch) >= _MIN_SAMPLE_ROWS
            and _estimate_distinct_ratio(batch) > _MAX_BATCH_KEY_RATIO
        )
        partial = self._compute_partials(batch, should_group=not is_mostly_distinct)
        self._partials.append(partial)
        self.buffered_bytes += partial.estimate_size()
        if len(batch) >= _MIN_SAMPLE_ROWS and len(partial) > _MAX_BATCH_KEY_RATIO * len(batch):
            self._is_ineffective = True
        if self.buffered_bytes >= self._merge_threshold_bytes and not self._is_ineffective:
            self._is_ineffective = not self._try_merge_partials()
            self._merge_threshold_bytes = max(self._merge_threshold_bytes, 2 * self.buffered_bytes)
        if self._is_ineffective:
            self.operator.attempt.metadata.is_combiner_ineffective = True
            return self.drain_buffer()
        return ()

    def _compute_partials(self, batch: PolarsBatch, should_group: bool) -> PolarsBatch:
        aggregation = self._aggregation
        if aggregation.row_expressions is None or should_group:
            return _aggregate_batch(self.operator, batch, aggregation.partial_expressions)
        with wrap_polars_errors(self.operator):
            frame = batch.frame.select(*to_key_expressions(aggregation.keys), *aggregation.row_expressions)
        return PolarsBatch(frame, batch.keys)

    def _try_merge_partials(self) -> bool:
        """Merge the buffered partial results and return True, or return False if they share too few keys."""
        if len(self._partials) < 2:
            return True
        partials = concatenate_batches(self._partials)
        if len(partials) >= _MIN_SAMPLE_ROWS and _estimate_distinct_ratio(partials) > _MAX_DISTINCT_KEY_RATIO:
            return False
        self._partials = [_aggregate_batch(self.operator, partials, self._aggregation.merge_expressions)]
        self.buffered_bytes = self._partials[0].estimate_size()
        return True

    def drain_buffer(self) -> Frames:
        self._try_merge_partials()
        partials, self._partials, self.buffered_bytes = self._partials, [], 0
        return self._count_output(partials)

    def merge_bucket(self, batches: Frames) -> Frames:
        return self._count_output(_merge_partials(self.operator, self._count_input(batches)))


@implements(tables.PartialAggregate)
def compute_partial_aggregates(operator: Operator[tables.PartialAggregate], batches: Frames) -> Iterator[PolarsBatch]:
    aggregation: Aggregation = operator.function
    return (
        _aggregate_batch(operator, batch, aggregation.partial_expressions)
        for batch in coalesce_input(operator, batches)
    )


@implements(tables.FinalAggregate)
def finalize_aggregates(operator: Operator[tables.FinalAggregate], partials: Frames) -> Iterator[PolarsBatch]:
    aggregation: Aggregation = operator.function
    if aggregation.keys:
        merged = operator.count_records("REDUCE_INPUT_GROUPS", _merge_partials(operator, partials))
    else:  # A global aggregate of an empty input still has one row.
        empty_batch = PolarsBatch(pl.DataFrame(schema=aggregation.partial_schema))
        merged = iter(
            list(_merge_partials(operator, partials))
            or [_aggregate_batch(operator, empty_batch, aggregation.merge_expressions)]
        )
    keys = list(map(make_column_reference, aggregation.keys))
    for batch in merged:
        try:
            values = batch.frame.select(*keys, *aggregation.final_expressions)
        except pl.exceptions.InvalidOperationError:
            raise UsageError(
                f"{operator.operation.call}: a sum or count overflows the dtype of its column. Cast the column to a "
                "wider dtype first, as in pl.col('n').cast(pl.Int64).sum(), or to pl.Int128 or pl.Float64."
            ) from None
        with wrap_polars_errors(operator):
            frame = values.with_columns(aggregation.output_expressions)[[*aggregation.keys, *aggregation.output_names]]
        yield PolarsBatch(frame)
