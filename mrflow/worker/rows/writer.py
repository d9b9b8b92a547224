"""The encoder of Python records for output part files."""

from __future__ import annotations

import datetime as dt
from typing import Any

from mrflow.batch.row_batch import RowBatch
from mrflow.errors import OutputError, truncated_repr
from mrflow.formats import hive_partitioning
from mrflow.formats.base import Chunk
from mrflow.formats.record_conversion import to_dicts
from mrflow.plan.physical import Write
from mrflow.worker.output_writer import HivePartitionGroup, PartEncoder, register_part_encoder
from mrflow.worker.rows.group_by import build_group_dict

# Equal values of these types map to the same partition directory, unlike 1 and 1.0.
_DIRECTLY_COMPARABLE_TYPES = {type(None), str, int, dt.date}


@register_part_encoder(Write)
class RowPartEncoder(PartEncoder[RowBatch]):
    def encode_chunk(self, batch: RowBatch, columns: str) -> Chunk:
        return self.writer.encode_batch(batch, columns)

    def group_by_partition_values(self, batch: RowBatch) -> list[HivePartitionGroup]:
        column_names, declared_schema = self.writer.options.partition_by, self.writer.schema_enforcer
        records = to_dicts(batch.to_records(), "partition_by", declared_schema.column_names if declared_schema else ())
        columns = [_get_partition_keys(name, records) for name in column_names]
        keys = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        groups = build_group_dict(RowBatch(list(range(len(batch))), keys)).values()
        return [
            HivePartitionGroup(tuple(records[indices[0]][name] for name in column_names), indices) for indices in groups
        ]


def _get_partition_keys(column_name: str, records: list[dict[str, Any]]) -> list[Any]:
    """Return a grouping key per record. Records with equal keys have the same directory for `column_name`."""
    try:
        values = [record[column_name] for record in records]
    except KeyError:
        invalid_record = next(record for record in records if column_name not in record)
        raise OutputError(
            f"partition_by column {column_name!r} is missing from the record {truncated_repr(invalid_record)}."
        ) from None
    if _DIRECTLY_COMPARABLE_TYPES.issuperset(map(type, values)):
        return values
    return [hive_partitioning.encode_partition_value(column_name, value) for value in values]
