"""The physical operations of tables, which process `PolarsBatch` objects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import polars as pl

from mrflow.batch.polars_batch import KeyColumn, Schema
from mrflow.errors import CallSite
from mrflow.formats.base import Reader
from mrflow.formats.file_listing import InputFile
from mrflow.formats.scanner import ScanRequest
from mrflow.formats.types.series import serialize_polars_schema
from mrflow.plan import physical as ops
from mrflow.plan.physical import node_dataclass
from mrflow.storage.manifest import Manifest

# The limits on the bitmap of a `KeyFilter`.
MAX_BITMAP_BYTES, MAX_BITMAP_BYTES_PER_KEY = 32 << 20, 256
CONTEXT_SUMMARY_SCHEMA: Schema = {
    "partition": pl.Int64(),
    "row_count": pl.Int64(),
    "preceding": pl.List(pl.Binary()),
    "following": pl.List(pl.Binary()),
}


def _serialize_keys(keys: tuple[KeyColumn, ...]) -> list[Any]:
    return [[key.column, key.descending, key.nulls_last] for key in keys]


class FrameOperationMixin:
    implementation_module: ClassVar[str] = "mrflow.worker.frames"
    uses_frames: ClassVar[bool] = True

    @property
    def is_native(self) -> bool:
        return True


@node_dataclass
class ScanFiles(FrameOperationMixin, ops.ReadFiles):
    """A table scan, whose `options` are a `ScanRequest`."""

    fingerprint_token = "scan"

    grouped_by: tuple[str, ...] = ()  # Partition columns. The files with equal values are read by one partition.

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (*super().get_fingerprint_arguments(), *self.grouped_by)

    def prune_files(self, files: list[InputFile]) -> list[InputFile]:
        request: ScanRequest = self.options.load()
        return request.prune_files(files)

    def group_files(self, files: list[InputFile]) -> list[list[InputFile]] | None:
        request: ScanRequest = self.options.load()
        return request.group_files(files, self.grouped_by) if self.grouped_by else None

    @property
    def read_speed_factor(self) -> int:
        return 8 if self.format == "parquet" else 1

    def create_reader(self) -> Reader:
        request: ScanRequest = self.options.load()
        return request.scanner.create_reader()


@node_dataclass
class FromRecords(FrameOperationMixin, ops.FunctionOperation):
    """A conversion whose `function` builds a frame from a list of records."""

    fingerprint_token = "to_frames"
    is_native = False


@node_dataclass
class ToRecords(FrameOperationMixin, ops.Operation):
    fingerprint_token = "to_records"
    is_native = False

    schema: Schema

    def get_source_dtypes(self) -> list[Mapping[str, Any]]:
        return [self.schema]


@node_dataclass
class Query(FrameOperationMixin, ops.FunctionOperation):
    """Fused narrow methods. `function` is a list of `MethodCall` objects that run as one lazy query per batch."""

    fingerprint_token = "query"
    is_per_record = True

    calls: tuple[CallSite, ...]  # The call site of each method.
    has_python_udf: bool

    @property
    def is_native(self) -> bool:
        return not self.has_python_udf

    @property
    def label(self) -> str:
        return " > ".join(dict.fromkeys(call.method for call in self.calls))


@node_dataclass
class MapFrames(FrameOperationMixin, ops.FunctionOperation):
    fingerprint_token = "map_frames"
    is_native = False

    batch_size: int | None = None

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return () if self.batch_size is None else (self.batch_size,)


@node_dataclass
class ContextPass(FrameOperationMixin, ops.FunctionOperation):
    """One of two passes over the same partitions. `function` is a list of `ContextFunction` objects."""

    requires_partition_index = requires_stable_partitions = True

    schema: Schema  # The schema of its input.


@node_dataclass
class SummarizeContexts(ContextPass):
    fingerprint_token = "summarize_contexts"


@node_dataclass
class ApplyWithContexts(ContextPass):
    """The second pass. `broadcast_input` is the output of `SummarizeContexts`."""

    fingerprint_token = "apply_with_contexts"


@node_dataclass
class AddRowIds(FrameOperationMixin, ops.Operation):
    fingerprint_token = "number_rows"
    requires_partition_index = True

    column: str

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.column,)


@node_dataclass
class KeyedFrameOperation(FrameOperationMixin, ops.Operation):
    keys: tuple[KeyColumn, ...]

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (*super().get_fingerprint_arguments(), _serialize_keys(self.keys))


@node_dataclass
class LocalLimit(KeyedFrameOperation):
    """The first `count` rows of each partition, ordered by `keys`, or in input order if there are no keys."""

    fingerprint_token = "first_rows"

    count: int

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return self.count, _serialize_keys(self.keys)


class AggregateCombinerSpec(ops.CombinerSpec):
    """A combiner whose `functions` are an `Aggregation`."""

    fingerprint_token = "aggregate"


@node_dataclass
class HashShuffle(KeyedFrameOperation, ops.Shuffle):
    """A shuffle by the hash of the `keys` columns."""


@node_dataclass
class RangeShuffle(KeyedFrameOperation, ops.RangeShuffle):
    requires_pairs = False


@node_dataclass
class PartialAggregate(FrameOperationMixin, ops.FunctionOperation):
    """The partial phase of an aggregation that has no shuffle combiner. `function` is an `Aggregation`."""

    fingerprint_token = "aggregate_partly"


@node_dataclass
class FinalAggregate(FrameOperationMixin, ops.FunctionOperation):
    """The merge and final phases of an aggregation. `function` is an `Aggregation`."""

    fingerprint_token = "finish_aggregates"
    requires_key_partitioning = True
    stage_type = "Reduce"


@node_dataclass
class GroupedApply(FrameOperationMixin, ops.FunctionOperation):
    """An operation whose `function` receives one frame of complete groups per input."""

    fingerprint_token = "on_groups"
    requires_key_partitioning = True
    stage_type = "Reduce"

    keys: tuple[tuple[str, ...], ...]
    schemas: tuple[Schema, ...]

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.keys,)


@node_dataclass
class CogroupedApply(GroupedApply):
    stage_type = "Cogroup"


@node_dataclass
class SinglePartitionApply(FrameOperationMixin, ops.FunctionOperation):
    """An operation whose `function` receives its entire single-partition input, and its `broadcast_input` if any."""

    fingerprint_token = "on_all_rows"

    schemas: tuple[Schema, ...]


@node_dataclass
class FrameJoinBase(FrameOperationMixin, ops.Operation):
    """The base class of table joins. A join without keys is a cross join."""

    left_keys: tuple[str, ...]
    right_keys: tuple[str, ...]
    nulls_equal: bool
    columns: tuple[str, ...]  # The output columns.
    schemas: tuple[Schema, Schema]

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (*super().get_fingerprint_arguments(), self.left_keys, self.right_keys, self.nulls_equal, self.columns)


@node_dataclass
class Join(FrameJoinBase, ops.Join):
    fingerprint_token = "join_frames"


@node_dataclass
class BroadcastJoin(FrameJoinBase, ops.BroadcastJoin):
    fingerprint_token = "broadcast_join_frames"
    requires_pairs = False


@node_dataclass
class AsofJoin(FrameOperationMixin, ops.FunctionOperation):
    """An as-of join of inputs that are partitioned by its groups. `function` is an `AsofFunction`."""

    fingerprint_token = "asof_join"
    requires_key_partitioning = True
    stage_type = "Cogroup"

    right_schema: Schema


@node_dataclass
class BroadcastAsofJoin(FrameOperationMixin, ops.FunctionOperation):
    """An as-of join with `broadcast_input`. `function` is an `AsofFunction`."""

    fingerprint_token = "broadcast_asof_join"

    right_schema: Schema


@node_dataclass
class KeyFilter(FrameOperationMixin, ops.Operation):
    """A filter that may drop the rows whose `column` is not in the column `key_schema` of `broadcast_input`."""

    fingerprint_token = "filter_by_keys"

    column: str
    key_schema: Schema

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return self.column, list(self.key_schema)

    @property
    def label(self) -> str:
        return "key filter"


@node_dataclass
class SampleKeys(KeyedFrameOperation):
    fingerprint_token = "draw_frame_keys"


@node_dataclass
class ProbeKeys(SampleKeys, ops.ProbeKeys):
    fingerprint_token = "probe_frame_keys"


@node_dataclass
class ComputeRangeBounds(KeyedFrameOperation, ops.ComputeRangeBounds):
    fingerprint_token = "frame_bounds"


@node_dataclass
class Sort(KeyedFrameOperation):
    """A sort of an input that has a single partition."""

    fingerprint_token = "sort_frames"


@node_dataclass
class SortBuckets(Sort):
    fingerprint_token = "sort_frame_buckets"
    is_per_bucket = True


@node_dataclass
class WriteTable(FrameOperationMixin, ops.Write):
    """The write of a table. The output has `schema` even if it has no rows."""

    fingerprint_token = "write_table"
    has_known_schema = True

    schema: Schema
    hashed_by: tuple[str, ...]  # The key columns of `partitioner`, if there is one.

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (*super().get_fingerprint_arguments(), str(self.schema), self.hashed_by)

    def update_manifest(self, manifest: Manifest) -> None:
        super().update_manifest(manifest)
        has_arrow_types = "Int128" not in str(self.schema)
        if (
            self.write_options.format not in ("text", "tsv")
            and has_arrow_types
            and not self.write_options.is_schema_declared
        ):
            manifest.table_schema = serialize_polars_schema(self.schema)
            manifest.hash_columns = list(self.hashed_by) if self.partitioner else []
