"""The logical plan leaves whose rows come from a frame in the driver, or from Python records."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import polars as pl

from mrflow.api.dataset import Dataset
from mrflow.api.dataset_readers import (
    from_sequence,
)
from mrflow.api.validation import get_call_site, make_usage_error, validate_integer
from mrflow.batch.base import get_even_span
from mrflow.batch.fork_safety import mark_fork_unsafe
from mrflow.batch.polars_batch import PolarsBatch, Schema
from mrflow.fingerprint.hasher import compute_shallow_digest
from mrflow.fingerprint.serialized_function import SerializedFunction, hash_unordered
from mrflow.plan.lineage import Lineage
from mrflow.plan.logical import frame_functions, nodes
from mrflow.plan.logical_fingerprint import Digests
from mrflow.plan.physical import frames as tables

_SLICE_BYTES = 8 << 20


def build_frame_source(frame: Any, partitions: int | None = None) -> tuple[nodes.Node, Lineage]:
    batch = PolarsBatch(to_polars_frame(frame))
    if not batch.frame.width:
        raise make_usage_error("frame has no columns. A Table requires at least one.")
    count = (
        batch.estimate_size() // _SLICE_BYTES + 1 if partitions is None else validate_integer("partitions", partitions)
    )
    encoded_slices = [batch.slice(*get_even_span(len(batch), index, count)).encode() for index in range(count)]
    schema, exact_digest = dict(batch.frame.schema), compute_shallow_digest(encoded_slices)
    lineage = Lineage(
        "from_frame", tuple(schema.items()), data=Digests(exact_digest, hash_unordered(batch.frame, exact_digest))
    )
    node = build_records_node(
        from_sequence(encoded_slices, count), frame_functions.deserialize_frames, schema, len(batch)
    )
    return replace(node, is_in_memory=True), lineage


def to_polars_frame(frame: Any) -> pl.DataFrame:
    mark_fork_unsafe()
    if isinstance(frame, pl.LazyFrame):
        return frame.collect()
    if not any(hasattr(frame, name) for name in ("__arrow_c_stream__", "__arrow_c_array__", "itertuples")):
        raise make_usage_error(f"frame must be a Polars, pandas or Arrow frame, got {type(frame).__name__}.")
    return frame if isinstance(frame, pl.DataFrame) else pl.DataFrame(frame)


def build_records_node(
    dataset: Dataset[Any], convert: Callable[..., pl.DataFrame], schema: Schema, row_count: float
) -> nodes.ExistingDataset:
    call_site = get_call_site()
    operation = tables.FromRecords(
        call=call_site, inputs=(dataset._operation,), function=SerializedFunction.from_value(convert, call_site)
    )
    return nodes.ExistingDataset(call=call_site, schema=schema, operation=operation, total_row_count=row_count)
