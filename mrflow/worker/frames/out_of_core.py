"""Evaluation of medians, quantiles, distinct counts and ranks on rows that are spilled to disk."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl

from mrflow.batch.polars_batch import KeyColumn, PolarsBatch, coalesce_batches
from mrflow.batch.spill import SpilledBatches, SpillFile
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import get_arguments
from mrflow.plan.logical.frame_functions import aggregate_frame
from mrflow.plan.logical.out_of_core import OutOfCorePlan, Pass
from mrflow.plan.logical.partial_aggregation import decompose_aggregation
from mrflow.worker.frames.batching import Frames
from mrflow.worker.shuffle.external_partitioning import iter_key_ranges, iter_range_batches

_VALUE_COLUMN, _POSITION_COLUMN = "\0value", "\0pass position"
_KeyRange = PolarsBatch | SpilledBatches[PolarsBatch]


def spill_batches(batches: Frames) -> SpilledBatches[PolarsBatch]:
    spilled = SpilledBatches[PolarsBatch](SpillFile())
    for batch in batches:
        spilled.append(batch)
    return spilled


def _count_rows(key_range: _KeyRange) -> int:
    return len(key_range) if isinstance(key_range, PolarsBatch) else key_range.record_offsets[-1]


class OutOfCoreEvaluator:
    """An evaluator that reads the nonempty `rows` once or more for each pass, and sorts `max_bytes` at a time."""

    def __init__(self, rows: SpilledBatches[PolarsBatch], max_bytes: int) -> None:
        self._rows, self._max_bytes = rows, max_bytes
        self._constants: list[pl.Series] = []

    def run_passes(self, plan: OutOfCorePlan) -> Iterator[pl.DataFrame]:
        """Yield the rows with a column for each pass of `plan`."""
        for next_pass in plan.passes:
            if next_pass.algorithm == "rank":
                self._rows = spill_batches(self._restore_order(self._compute_ranks(next_pass)))
                continue
            compute = {
                "partial": self._merge_partials,
                "n_unique": self._count_distinct,
                "quantile": self._select_quantile,
            }
            self._constants.append(compute[next_pass.algorithm](next_pass).cast(next_pass.dtype).alias(next_pass.name))
        return self._iter_frames()

    def _iter_frames(self) -> Iterator[pl.DataFrame]:
        for batch in self._rows:
            yield batch.frame.with_columns(constant.new_from_index(0, len(batch)) for constant in self._constants)

    def _iter_sorted_ranges(self, frames: Iterable[pl.DataFrame], key: KeyColumn) -> Iterator[_KeyRange]:
        batches = (PolarsBatch(frame, (key,)) for frame in frames if frame.height)
        ranges = iter_key_ranges([coalesce_batches(batches, self._max_bytes // 4)], self._max_bytes)
        return (key_range for (key_range,) in ranges if key_range is not None)

    def _iter_values(self, next_pass: Pass) -> Iterator[pl.DataFrame]:
        values = get_arguments(next_pass.expression)[0].alias(_VALUE_COLUMN)
        return (frame.select(values) for frame in self._iter_frames())

    def _merge_partials(self, next_pass: Pass) -> pl.Series:
        schema = dict(next(self._iter_frames()).schema)
        aggregation = decompose_aggregation({next_pass.name: next_pass.expression}, (), schema)
        assert aggregation
        partials = pl.concat(
            aggregate_frame((), aggregation.partial_expressions, frame) for frame in self._iter_frames()
        )
        merged = aggregate_frame((), aggregation.merge_expressions, partials)
        return merged.select(aggregation.final_expressions).select(aggregation.output_expressions).to_series()

    def _count_distinct(self, next_pass: Pass) -> pl.Series:
        frames = (frame.unique() for frame in self._iter_values(next_pass))
        ranges = self._iter_sorted_ranges(frames, KeyColumn(_VALUE_COLUMN))
        counts = (
            key_range.frame.to_series().n_unique() if isinstance(key_range, PolarsBatch) else 1 for key_range in ranges
        )
        return pl.Series([sum(counts)])

    def _select_quantile(self, next_pass: Pass) -> pl.Series:
        """Find the two values next to the quantile, and let Polars interpolate between them."""
        quantile, interpolation = pl.select(next_pass.options["quantile"]).item(), next_pass.options["interpolation"]
        empty_frame = next(self._iter_values(next_pass)).clear()
        value = make_column_reference(_VALUE_COLUMN)
        value_count = sum(frame.to_series().count() for frame in self._iter_values(next_pass))
        if not value_count or quantile is None or not 0 <= quantile <= 1:  # Polars gives null, or its error.
            return empty_frame.select(value.quantile(next_pass.options["quantile"], interpolation)).to_series()
        position = (value_count - 1) * quantile
        if interpolation == "equiprobable":
            position = max(0, math.ceil(value_count * quantile) - 1)
        indices, neighbors, offset = sorted({math.floor(position), math.ceil(position)}), [], 0
        frames = (frame.drop_nulls() for frame in self._iter_values(next_pass))
        for key_range in self._iter_sorted_ranges(frames, KeyColumn(_VALUE_COLUMN)):
            while indices and indices[0] < offset + _count_rows(key_range):
                index = indices.pop(0) - offset
                is_in_memory = isinstance(key_range, PolarsBatch)
                batch = key_range.sort_by_key() if isinstance(key_range, PolarsBatch) else key_range.read_batch(0)
                neighbors.append(batch.frame[[index if is_in_memory else 0]])
            offset += _count_rows(key_range)
            if not indices:
                break
        result = value.median() if next_pass.options["is_median"] else value.quantile(position % 1, interpolation)
        return pl.concat(neighbors).select(result).to_series()

    def _compute_ranks(self, next_pass: Pass) -> Iterator[pl.DataFrame]:
        """Yield the rows with their positions and ranks, in the order of the ranked values."""
        method, descending = next_pass.options["method"], next_pass.options["descending"]
        value, offset = make_column_reference(_VALUE_COLUMN), 0
        values = get_arguments(next_pass.expression)[0].alias(_VALUE_COLUMN)
        frames = (
            frame.with_columns(values, pl.int_range(start, start + frame.height).alias(_POSITION_COLUMN))
            for frame, start in zip(self._iter_frames(), self._rows.record_offsets, strict=False)
        )
        for key_range in self._iter_sorted_ranges(frames, KeyColumn(_VALUE_COLUMN, descending, nulls_last=True)):
            row_count, start = _count_rows(key_range), 0
            for batch in iter_range_batches(key_range):
                rank: Any = value.rank(method, descending=descending)
                if key_range is not batch:  # All its rows have the same value.
                    ordinal = pl.int_range(start + 1, start + len(batch) + 1)
                    ties: Any = {
                        "min": 1,
                        "dense": 1,
                        "max": row_count,
                        "average": (row_count + 1) / 2,
                        "ordinal": ordinal,
                    }
                    rank = pl.when(value.is_not_null()).then(ties[method])
                frame = batch.frame.with_columns((rank + offset).cast(next_pass.dtype).alias(next_pass.name))
                start += len(batch)
                yield frame.drop(_VALUE_COLUMN)
            offset += batch.frame[_VALUE_COLUMN].n_unique() if method == "dense" else row_count

    def _restore_order(self, frames: Iterable[pl.DataFrame]) -> Iterator[PolarsBatch]:
        for key_range in self._iter_sorted_ranges(frames, KeyColumn(_POSITION_COLUMN)):
            for batch in iter_range_batches(key_range):
                yield PolarsBatch(batch.sort_by_key().frame.drop(_POSITION_COLUMN))
