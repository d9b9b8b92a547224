"""Narrow frame operators, which need no shuffle."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import polars as pl

from mrflow.batch.base import iter_slices
from mrflow.batch.fork_safety import mark_fork_unsafe
from mrflow.batch.polars_batch import PolarsBatch, coalesce_batches
from mrflow.batch.row_batch import RowBatch
from mrflow.batch.row_sizes import compute_row_sizes, iter_spans
from mrflow.errors import MrflowError
from mrflow.formats.file_listing import InputFile
from mrflow.formats.types.series import validate_python_compatible
from mrflow.plan.logical.expansion import compute_output_sizes
from mrflow.plan.logical.frame_functions import MethodCall, collect_query
from mrflow.plan.physical import frames as tables
from mrflow.worker.failures import RecordError
from mrflow.worker.frames.batching import Frames, coalesce_input, get_max_batch_bytes, wrap_polars_errors
from mrflow.worker.operator import Operator, implements
from mrflow.worker.partition_spec import SplitsInput
from mrflow.worker.rows.pair_validation import Batches

_PROBE_BYTES = 1 << 20
_ROW_INDEX_BITS = 40  # The low bits of a row ID are its index in the partition. The high bits are the partition index.
_INITIAL_CHUNK_ROWS, _CHUNK_GROWTH = 64, 32


@implements(tables.ScanFiles)
def scan_files(operator: Operator[tables.ScanFiles]) -> Iterator[PolarsBatch]:
    attempt, partition_input = operator.attempt, operator.input
    assert isinstance(partition_input, SplitsInput)
    mark_fork_unsafe()
    batch_bytes = _PROBE_BYTES if attempt.is_probing else get_max_batch_bytes(operator)
    count_rows = partial(attempt.counters.add_framework_count, "MAP_INPUT_RECORDS")
    read_options = replace(attempt.read_options, batch_bytes=batch_bytes, on_filtered_rows=count_rows)
    for split in partition_input.splits:
        attempt.files_read.append(split.file)
        frames = _split_large_frames(operator.function.iter_frames(split, read_options), 2 * batch_bytes)
        yield from operator.count_records("MAP_INPUT_RECORDS", islice(frames, 1) if attempt.is_probing else frames)


def _split_large_frames(frames: Iterable[pl.DataFrame], max_bytes: int) -> Iterator[PolarsBatch]:
    """Yield `frames` in slices of at most `max_bytes`. Later operations copy strings that share a dictionary."""
    for frame in frames:
        is_small = frame.estimated_size() <= max_bytes
        for span in [slice(None)] if is_small else iter_spans(compute_row_sizes(frame), max_bytes):
            yield PolarsBatch(frame[span])


@implements(tables.FromRecords)
def convert_records_to_frames(operator: Operator[tables.FromRecords], batches: Batches) -> Iterator[PolarsBatch]:
    mark_fork_unsafe()
    for batch in batches:
        with wrap_polars_errors(operator):
            frame = operator.function(batch.to_records())
        yield PolarsBatch(frame)


@implements(tables.ToRecords)
def convert_frames_to_records(operator: Operator[tables.ToRecords], batches: Frames) -> Iterator[RowBatch]:
    for batch in batches:
        with wrap_polars_errors(operator):
            validate_python_compatible(batch.frame)
        for chunk in iter_slices(
            batch, operator.batch_sizer.max_bytes // 8
        ):  # Python objects need several times the memory.
            yield RowBatch(chunk.to_records())


@implements(tables.Query)
def run_query(operator: Operator[tables.Query], batches: Frames) -> Iterator[PolarsBatch]:
    """Run the query on `batches` in chunks whose output fits in a batch.

    The size of the output of `explode` and the like is computed. Otherwise the chunks start small and grow.
    """
    max_bytes, first_method = get_max_batch_bytes(operator), operator.function[0]
    scanned_batches: list[tuple[InputFile, PolarsBatch]] = []  # Those in the current batch.
    if isinstance(operator.operation.inputs[0], tables.ScanFiles):
        batches = _record_files(operator, batches, scanned_batches)
    for batch in coalesce_input(operator, batches):
        with wrap_polars_errors(operator, operator.operation.calls[0]):
            output_sizes = compute_output_sizes(first_method, batch.frame)
        for span in [slice(0, len(batch))] if output_sizes is None else iter_spans(output_sizes, 2 * max_bytes):
            start = span.start
            while start < span.stop:
                row_limit = operator.cached_state or _INITIAL_CHUNK_ROWS
                chunk = batch.slice(start, min(span.stop, start + row_limit))
                try:
                    result = PolarsBatch(_apply_methods(operator, chunk.frame))
                except RecordError as error:
                    raise _locate_error(operator, error, scanned_batches) from error.__cause__
                fitting_rows = len(chunk) * 2 * max_bytes // max(1, result.estimate_size())
                operator.cached_state = max(1, min(fitting_rows, max(row_limit, _CHUNK_GROWTH * len(chunk))))
                start += len(chunk)
                yield result
        scanned_batches.clear()


def _record_files(operator: Operator[Any], batches: Frames, pairs: list[tuple[InputFile, PolarsBatch]]) -> Frames:
    for batch in batches:
        pairs.append((operator.attempt.files_read[-1], batch))
        yield batch


def _locate_error(
    operator: Operator[tables.Query], error: RecordError, scanned_batches: list[tuple[InputFile, PolarsBatch]]
) -> RecordError:
    """Return `error`, or that of the first of `scanned_batches` that fails, with the name of its file."""
    for file, batch in scanned_batches:
        try:
            if len({id(other_file) for other_file, _ in scanned_batches}) == 1:
                raise error
            _apply_methods(operator, batch.frame)
        except RecordError as file_error:
            return RecordError(f"{file.display_name}: {file_error}")
    return error


def _apply_methods(operator: Operator[tables.Query], frame: pl.DataFrame) -> pl.DataFrame:
    methods: list[MethodCall] = operator.function
    try:
        with wrap_polars_errors(operator):
            query = frame.lazy()
            for method in methods:
                query = method.apply_to(query)
            return collect_query(query)
    except MrflowError:
        # Rerun the methods one at a time to find the call site that fails.
        for method, call_site in zip(methods, operator.operation.calls, strict=True):
            with wrap_polars_errors(operator, call_site):
                frame = method(frame)
        return frame


@implements(tables.MapFrames)
def map_frames(operator: Operator[tables.MapFrames], batches: Frames) -> Iterator[PolarsBatch]:
    for batch in coalesce_batches(batches, operator.batch_sizer.max_bytes):
        for chunk in batch.frame.iter_slices(operator.operation.batch_size or len(batch)):
            with wrap_polars_errors(operator):
                frame = operator.function(chunk)
            yield PolarsBatch(frame)


@implements(tables.AddRowIds)
def add_row_ids(operator: Operator[tables.AddRowIds], batches: Frames) -> Iterator[PolarsBatch]:
    next_row_id = operator.input.index << _ROW_INDEX_BITS
    for batch in coalesce_input(operator, batches):
        row_ids = pl.int_range(next_row_id, next_row_id + len(batch), dtype=pl.UInt64)
        next_row_id += len(batch)
        yield PolarsBatch(batch.frame.with_columns(row_ids.alias(operator.operation.column)))
