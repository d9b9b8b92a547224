"""The encoder of frames for output part files."""

from __future__ import annotations

from typing import Any, cast

import polars as pl

from mrflow.batch.polars_batch import PolarsBatch, make_key_columns
from mrflow.errors import OutputError
from mrflow.formats.base import Chunk
from mrflow.formats.frame_writer import encode_frame
from mrflow.formats.types.series import has_nanoseconds
from mrflow.plan.physical.frames import WriteTable
from mrflow.worker.frames.batching import Frames, coalesce_input, get_max_batch_bytes
from mrflow.worker.operator import Operator
from mrflow.worker.output_writer import HivePartitionGroup, PartEncoder, register_part_encoder


@register_part_encoder(WriteTable)
class FramePartEncoder(PartEncoder[PolarsBatch]):
    operator: Operator[WriteTable]

    @property
    def chunk_bytes(self) -> int:
        return 2 * get_max_batch_bytes(self.operator)

    def get_initial_columns(self) -> str:
        partition_columns, schema = self.writer.options.partition_by, self.operator.operation.schema
        if missing_columns := [name for name in partition_columns if name not in schema]:
            raise OutputError(f"partition_by column {missing_columns[0]!r} is not in the table's schema.")
        if len(partition_columns) == len(schema):
            raise OutputError(
                f"partition_by={list(partition_columns)} includes every column. The output needs at least one other."
            )
        return self.encode_chunk(PolarsBatch(pl.DataFrame(schema=schema)), "").columns

    def coalesce_batches(self, batches: Frames) -> Frames:
        return coalesce_input(self.operator, batches)

    def group_by_partition_values(self, batch: PolarsBatch) -> list[HivePartitionGroup]:
        keys = batch.with_keys(make_key_columns(self.writer.options.partition_by)).select_keys().frame
        groups = keys.with_row_index("position").group_by(keys.columns, maintain_order=True).agg("position")
        if any(map(has_nanoseconds, groups)):
            raise OutputError(
                f"A value in partition_by={list(self.writer.options.partition_by)} has nanoseconds, which a directory "
                "name cannot hold. Truncate the column, or cast it to pl.Int64."
            )
        partition_values = groups.drop("position").rows()
        return [
            HivePartitionGroup(values, cast(Any, row_indices.to_numpy()))
            for values, row_indices in zip(partition_values, groups["position"], strict=True)
        ]

    def encode_chunk(self, batch: PolarsBatch, columns: str) -> Chunk:
        return encode_frame(batch.frame.drop(pl.selectors.by_name(self.writer.options.partition_by)), self.writer)
