"""The export of frames through Arrow's C stream interface."""

from collections.abc import Iterable

import polars as pl
import pyarrow as pa

from mrflow.batch.polars_batch import Schema
from mrflow.formats.frame_writer import to_arrow_table


def export_stream(schema: Schema, frames: Iterable[pl.DataFrame], requested_schema: object) -> object:
    """Return the PyCapsule of a stream that converts one of `frames` at a time."""
    batches = (batch for frame in frames for batch in to_arrow_table(frame).to_batches())
    reader = pa.RecordBatchReader.from_batches(get_arrow_schema(schema), batches)
    return reader.__arrow_c_stream__(requested_schema)


def get_arrow_schema(schema: Schema) -> pa.Schema:
    return to_arrow_table(pl.DataFrame(schema=schema)).schema
