"""A job's output in a Delta or Iceberg table."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import luigi
import polars as pl

from mrflow.api.dataset import Dataset
from mrflow.api.lakehouse.merge import Merge
from mrflow.api.table import Table
from mrflow.commit import table_committer, table_markers
from mrflow.errors import OutputError
from mrflow.filesystem.path import Location
from mrflow.fingerprint.hasher import compute_shallow_digest
from mrflow.formats.frame_writer import to_arrow_table
from mrflow.formats.lakehouse import schemas
from mrflow.formats.lakehouse.scanner import to_polars_schema
from mrflow.formats.lakehouse.snapshot import Layout, Snapshot
from mrflow.formats.options import WriteOptions
from mrflow.formats.types.schemas import deserialize_schema, serialize_schema
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.storage.artifacts import Artifact
from mrflow.storage.manifest import BAD_RECORDS_NAME, Manifest
from mrflow.storage.metadata_files import compute_digest, save_document
from mrflow.tasks.outputs import Output, PublishRequest, TableTarget
from mrflow.tasks.ownership import OutputClaim


@dataclass(frozen=True)
class TableOptions:
    """The arguments that the targets of all table formats have."""

    mode: table_markers.Mode
    partition_by: tuple[str, ...]
    schema: str  # A serialized Arrow schema, or "".
    merge: Merge | None


class TableOutput(Output):
    write_options = WriteOptions("parquet")

    def __init__(
        self, target: TableTarget, options: TableOptions, snapshot: Snapshot, root: Location, job: luigi.Task
    ) -> None:
        super().__init__(target, root)
        self._options, self._job, self._is_script = options, job, job.task_namespace == "mrflow"
        self._task_key = compute_digest(job.task_id)
        self._set_snapshot(snapshot)

    def _set_snapshot(self, snapshot: Snapshot) -> None:
        self._snapshot, self.location = snapshot, snapshot.location
        self._marker = table_markers.find_effective_marker(snapshot, self._task_key, self._options.mode)
        table_location = self.location or self.root
        self.manifest_location = table_markers.locate_manifest(table_location, self._task_key, self._marker or 0)
        self.bad_records_location = self.manifest_location.parent / BAD_RECORDS_NAME

    def __str__(self) -> str:
        return str(self.target)

    def get_logical_options(self) -> list[object]:
        options, merge = self._options, self._options.merge
        merge_options = merge and [merge.keys, merge.order_by, compute_shallow_digest(merge.delete_when)]
        return [options.mode, options.partition_by, options.schema, merge_options]

    def exists(self) -> bool:
        return self._marker is not None

    def load_stored_manifest(self) -> Manifest | None:
        return table_markers.load_task_manifest(self._snapshot, self._task_key, self._marker)

    def load_complete_manifest(self) -> Manifest | None:
        return self.load_stored_manifest()

    def load_replaced_manifest(self, claim: OutputClaim) -> Manifest | None:
        return self.load_stored_manifest()

    def list_live_parts(self, manifest: Manifest) -> list[Artifact]:
        names = {file.location.name for file in self._snapshot.files}
        return [part for part in manifest.parts if table_markers.get_part_name(part) in names]

    def list_written_locations(self) -> list[Location]:
        return [*super().list_written_locations(), *self._snapshot.catalog_files]

    def validate_existing_files(self) -> None:
        table_committer.validate_unused_directory(self._snapshot)

    def prepare_result(self, result: Any, fingerprint: str) -> Table:
        options, snapshot = self._options, self._snapshot
        if self._is_script and options.mode in ("append", "overwrite_partitions"):
            # All writes from scripts have one task ID, but one must not replace the rows of another.
            self._task_key = compute_digest(self._job.task_id, fingerprint)
            self._set_snapshot(snapshot)
        declared_columns = deserialize_schema(options.schema)
        if isinstance(result, Dataset):
            result = result.to_table(to_polars_schema(declared_columns) or None)
        result_schema = result.collect_schema()
        for name in (name for name in result_schema if declared_columns and name not in declared_columns.names):
            raise OutputError(f"The rows have the column {name!r}, which schema= does not declare.")
        columns = declared_columns or to_arrow_table(pl.DataFrame(schema=result_schema)).schema
        layout = schemas.plan_layout(snapshot, columns, options.partition_by)
        self._validate_columns(list(result_schema), layout)
        if list(result_schema.items()) != list((schema := to_polars_schema(layout.schema)).items()):
            result = result.map_batches(partial(schemas.conform_frame, serialize_schema(layout.schema)), schema)
        result, merged_files = options.merge.merge_rows(result, snapshot) if options.merge else (result, [])
        self._committer = table_committer.TableCommitter(
            snapshot, layout, columns, options.mode, self._task_key, merged_files, self.root
        )
        return self._add_partition_keys(result, layout)

    def _validate_columns(self, names: list[str], layout: Layout) -> None:
        if self._options.mode == "overwrite_partitions" and not layout.partition_by:
            raise OutputError(f'mode="overwrite_partitions" needs partition_by, but {self._snapshot.name} has none.')
        required_names = [field.name for field in layout.schema if not field.nullable]
        if merge := self._options.merge:  # A merge would replace the values of a missing column with nulls.
            required_names = [*merge.keys, *merge.order_by, *layout.schema.names]
            if self._snapshot.exists and (new_keys := set(merge.keys) - set(self._snapshot.schema.names)):
                raise OutputError(f"The key {min(new_keys)!r} is not a column of {self._snapshot.name}.")
        for name in (name for name in required_names if name not in names):
            raise OutputError(f"The rows lack the column {name!r}, which {self._snapshot.name} needs.")

    def _add_partition_keys(self, result: Table, layout: Layout) -> Table:
        """Return `result` with a copy of each partition column, as the writer omits the columns that it splits by."""
        schema, copies = layout.schema, {}
        for index, name in enumerate(layout.partition_by):
            copy_name = f"partition key {index}"
            copies[copy_name] = make_column_reference(name)
            schema = schema.append(schema.field(name).with_name(copy_name))
        self.write_options = WriteOptions("parquet", None, tuple(copies), serialize_schema(schema), True)
        return result.with_columns(**copies) if copies else result

    def publish_result(self, request: PublishRequest, claim: OutputClaim) -> Manifest | None:
        manifest, stored_manifest = request.manifest, self.load_stored_manifest()
        # A script's other modes apply to the table as it is now.
        can_keep_rows = not self._is_script or self._options.mode == "append"
        if stored_manifest and can_keep_rows and stored_manifest.has_same_data(manifest):
            claim.validate_replacement(stored_manifest, manifest)
            save_document(self.manifest_location, stored_manifest.replace_provenance(manifest), durable=True)
            return None
        if (
            stored_manifest
            and self._is_script
            and can_keep_rows
            and stored_manifest.result_digest != manifest.result_digest
        ):
            raise OutputError(
                f"A script with the same code and input files has appended other rows to {self._snapshot.name}, so it "
                "is unclear whether these add to them or replace them. Append from a job, whose parameters decide that."
            )
        parts = [part for files in request.partition_files for part in files]
        self._committer.commit_parts(
            parts, manifest, request.bad_records, lambda previous: claim.validate_replacement(previous, manifest)
        )
        self._set_snapshot(self._snapshot.load_latest())
        return None
