"""Operations that end a stage by writing its records or passing them to a function."""

from __future__ import annotations

from typing import Any

from mrflow.formats.options import WriteOptions
from mrflow.plan.physical.base import Operation, node_dataclass
from mrflow.plan.physical.narrow import MapPartitions
from mrflow.storage.manifest import Manifest


@node_dataclass
class Persist(Operation):
    """A marker that makes the planner materialize its input. It is never part of a stage."""

    fingerprint_token = "persist"
    is_cheap_to_reread = True

    limit: int | None = None  # As for `Materialize`.


@node_dataclass
class Materialize(Operation):
    """A sink that writes one block, for an action or for downstream stages."""

    fingerprint_token = "store"
    is_native = True

    limit: int | None = None  # If set, only the first `limit` records are required.
    counts_as_output: bool = False

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return () if self.limit is None else (self.limit,)


@node_dataclass
class ForeachPartition(MapPartitions):
    """A sink that passes the records of each partition to `function` and writes nothing."""

    fingerprint_token = "send"
    has_side_effects = True

    job_id: str  # The job's ID. It is hashed, so that another job with the same records also runs its sink.
    sink_id: str = ""  # In a job: the logical identity of the sink without its input. It names the step's directory.

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.job_id,)


@node_dataclass
class Write(Operation):
    """A sink that writes the part files of an output."""

    fingerprint_token = "write"

    write_options: WriteOptions
    # For a shared table: its column types, for the columns that have only nulls in this task's records.
    fallback_types: dict[str, str] | None = None

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        options = self.write_options
        arguments = options.format, options.compression, options.partition_by
        # Format 1 inferred Parquet types from the values, so its parts must not be reused.
        if options.format == "parquet" or options.schema or options.part_size:
            return *arguments, options.schema, options.is_schema_declared, options.part_size
        return arguments

    @property
    def has_known_schema(self) -> bool:
        return self.write_options.is_schema_declared

    def update_manifest(self, manifest: Manifest) -> None:
        """Record in `manifest` the schema and partitioning that a downstream job needs to read the output."""
        if self.write_options.is_schema_declared and self.write_options.format == "parquet":
            manifest.table_schema = self.write_options.schema
        if self.partitioner:
            manifest.bucket_count, manifest.partition_count = (
                self.partitioner.bucket_count,
                self.partitioner.partition_count,
            )


def get_record_limit(root: Operation) -> int | None:
    """Return the maximum record count of the stage that ends in `root`, or None if it has no limit."""
    return root.limit if isinstance(root, Materialize) else None
