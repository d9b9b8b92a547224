"""Iceberg tables, through the library `pyiceberg`."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.conversions import from_bytes
from pyiceberg.exceptions import CommitFailedException, NoSuchTableError, TableAlreadyExistsError
from pyiceberg.io.pyarrow import (
    compute_statistics_plan,
    data_file_statistics_from_parquet_metadata,
    parquet_path_to_id_mapping,
)
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import partition_record_value
from pyiceberg.table import FileScanTask, StaticTable, Table, TableProperties, Transaction
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import Record

from mrflow.errors import OutputError, UnreadableInputError
from mrflow.filesystem.path import Location
from mrflow.filesystem.urls import parse_location
from mrflow.formats.lakehouse.schemas import map_fields
from mrflow.formats.lakehouse.snapshot import (
    FIELD_ID_KEY,
    Layout,
    NewFile,
    Snapshot,
    SnapshotFile,
    format_table_name,
    set_stored_names,
    wrap_library_errors,
)

_OPTION_NAMES = {"access-key-id": "key", "secret-access-key": "secret", "session-token": "token"}


def _locate_file(url: str, properties: Mapping[str, Any]) -> Location:
    """Return the location of `url`, with the S3 options among the FileIO `properties` translated for fsspec."""
    if not url.startswith(("s3://", "s3a://")):
        return parse_location(re.sub("^file:/+", "/", url))
    values = {
        name: properties.get(f"s3.{name}") or properties.get(f"client.{name}") for name in [*_OPTION_NAMES, "region"]
    }
    options = {option: values[name] for name, option in _OPTION_NAMES.items()}
    options["endpoint_url"] = properties.get("s3.endpoint")
    options["client_kwargs"] = values["region"] and {"region_name": values["region"]}
    return parse_location(url, {name: value for name, value in options.items() if value})


class IcebergSnapshot(Snapshot):
    format_name = "Iceberg"
    data_directory = "data/"

    def __init__(self, catalog: Catalog | None, identifier: Any, snapshot_id: int | None = None) -> None:
        """Load the table `identifier` of `catalog`. Without a catalog, it is a static table or a metadata file."""
        self._catalog, self._identifier, self._snapshot_id = catalog, identifier, snapshot_id
        label = identifier.metadata_location if isinstance(identifier, Table) else identifier
        self.name = format_table_name(self.format_name, label if isinstance(label, str) else ".".join(label))
        self.exists, self.location, self.schema, self.partition_by = False, None, pa.schema([]), ()
        if catalog and (match := re.match(r"sqlite[^:]*:///([^?]+)", catalog.properties.get("uri", ""))):
            self.catalog_files = (parse_location(match[1]),)
        with wrap_library_errors(f"Cannot open {self.name}"), suppress(NoSuchTableError):
            if catalog is not None:
                self._table = catalog.load_table(identifier)
            else:
                self._table = identifier if isinstance(identifier, Table) else StaticTable.from_metadata(identifier)
            self._load_metadata()

    @classmethod
    def from_table(cls, table: Table | str, snapshot_id: int | None) -> Self:
        """Return a snapshot of `table`. A catalog's table is loaded again, as the object may be out of date."""
        if isinstance(table, StaticTable | str):
            return cls(None, table, snapshot_id)
        return cls(table.catalog, table.name(), snapshot_id)

    def _load_metadata(self) -> None:
        table = self._table
        if self._snapshot_id is not None and table.snapshot_by_id(self._snapshot_id) is None:
            raise UnreadableInputError(f"There is no snapshot_id={self._snapshot_id} in {self.name}.")
        self._scan = table.scan(snapshot_id=self._snapshot_id)
        self._iceberg_schema = self._scan.projection()
        stored_names: dict[int | None, list[str]] = {}
        mapped_fields = list(mapping.root) if (mapping := table.name_mapping()) else []
        for mapped_field in mapped_fields:
            stored_names[mapped_field.field_id] = mapped_field.names
            mapped_fields += mapped_field.fields

        def annotate_field(field: pa.Field) -> pa.Field:
            field_id = int(field.metadata[FIELD_ID_KEY])
            if self._iceberg_schema.find_field(field_id).initial_default is not None:
                raise UnreadableInputError(f"mrflow cannot read {self.name}: {field.name!r} has an initial default.")
            return set_stored_names(field, stored_names.get(field_id, []), field_id)

        self.schema = map_fields(self._iceberg_schema.as_arrow(), annotate_field)
        self.exists, self.location = True, _locate_file(table.location(), table.io.properties)
        self.partition_by = tuple(
            table.schema().find_column_name(field.source_id) or field.name for field in table.spec().fields
        )

    def load_latest(self) -> Snapshot:
        return IcebergSnapshot(self._catalog, self._identifier)

    @cached_property
    def _tasks(self) -> dict[str, FileScanTask]:
        return {task.file.file_path: task for task in reversed(list(self._scan.plan_files()))}

    def _list_files(self) -> list[SnapshotFile]:
        return list(map(self._create_file, self._tasks.values()))

    def _create_file(self, task: FileScanTask) -> SnapshotFile:
        data_file, properties = task.file, self._table.io.properties
        for file in (file for file in [data_file, *task.delete_files] if file.file_format != FileFormat.PARQUET):
            raise UnreadableInputError(f"mrflow reads only Parquet, but {self.name} has {file.file_format.name} files.")
        fields = {int(field.metadata[FIELD_ID_KEY]): field for field in self.schema}
        partition, bounds = {}, {}
        for field_id, field in fields.items():
            encoded_bounds = [
                (by_id or {}).get(field_id, b"") for by_id in (data_file.lower_bounds, data_file.upper_bounds)
            ]
            if _has_exact_bounds(field.type) and all(
                len(bound) * 8 == field.type.bit_width for bound in encoded_bounds
            ):
                dtype: Any = self._iceberg_schema.find_type(field_id)
                with suppress(OverflowError):
                    lower, upper = (pa.scalar(from_bytes(dtype, bound), field.type).as_py() for bound in encoded_bounds)
                    bounds[field.name] = lower, upper
        for index, partition_field in enumerate(self._table.specs()[data_file.spec_id].fields):
            field = fields.get(partition_field.source_id)
            if field and isinstance(partition_field.transform, IdentityTransform) and _is_partition_type(field.type):
                partition[field.name] = value = pa.scalar(data_file.partition[index], field.type).as_py()
                bounds[field.name] = value, value
        delete_paths = sorted(file.file_path for file in task.delete_files)
        return SnapshotFile.create(
            _locate_file(data_file.file_path, properties),
            data_file.file_size_in_bytes,
            [str(self._table.metadata.table_uuid), data_file.record_count, str(data_file.lower_bounds)],
            partition,
            table_path=data_file.file_path,
            record_count=data_file.record_count,
            bounds=bounds,
            position_delete_files=tuple(_locate_file(path, properties) for path in delete_paths),
        )

    def get_marker(self, task_key: str) -> int | None:
        value = self._table.properties.get(f"mrflow.{task_key}") if self.exists else None
        return None if value is None else int(value.partition(",")[0])

    def iter_commits(self, task_key: str) -> Iterator[tuple[int, bool]]:
        last_marker, _, sequence_number = self._table.properties[f"mrflow.{task_key}"].partition(",")
        for snapshot, is_ancestor in self._iter_history():
            if is_ancestor and snapshot.sequence_number < int(sequence_number or 0):
                yield int(last_marker), False  # The ancestry has skipped its snapshot, which may have expired.
            if marker := snapshot.summary and snapshot.summary[f"mrflow.{task_key}"]:
                yield int(marker), is_ancestor

    def _iter_history(self) -> Iterator[tuple[Any, bool]]:
        """Yield each snapshot, newest first, and whether it is an ancestor of the current one.

        It ends where an expired snapshot may have been an ancestor, which hides whether the earlier ones are.
        """
        snapshots = sorted(self._table.snapshots(), key=attrgetter("sequence_number", "timestamp_ms"))
        snapshot_ids = {snapshot.snapshot_id for snapshot in snapshots}
        ancestor_id, expected_sequence_number = self._table.metadata.current_snapshot_id, None
        for snapshot in reversed(snapshots):
            if ancestor_id not in snapshot_ids and snapshot.sequence_number != expected_sequence_number:
                return
            yield snapshot, snapshot.snapshot_id == ancestor_id
            ancestor_id = snapshot.parent_snapshot_id if snapshot.snapshot_id == ancestor_id else ancestor_id
            expected_sequence_number = (snapshot.sequence_number or 0) - 1

    def _begin_transaction(self, new_columns: pa.Schema, partition_by: tuple[str, ...]) -> Transaction:
        assert self._catalog
        if not self.exists:
            transaction: Transaction = self._catalog.create_table_transaction(self._identifier, new_columns)
            if partition_by:
                with transaction.update_spec() as update:
                    for name in partition_by:
                        update.add_identity(name)
            return transaction
        for field in self._table.spec().fields:
            if not isinstance(field.transform, IdentityTransform):
                raise OutputError(f"mrflow cannot write to {self.name}, which is partitioned by {field.transform}.")
        # The library's own retry would commit on top of a version that this snapshot has not seen.
        properties = self._table.properties | {TableProperties.COMMIT_NUM_RETRIES: "0"}
        self._table.metadata = self._table.metadata.model_copy(update={"properties": properties})
        transaction = self._table.transaction()
        if new_columns:
            with transaction.update_schema() as schema_update:
                schema_update.union_by_name(new_columns)
        return transaction

    def plan_layout(self, new_columns: pa.Schema, partition_by: tuple[str, ...]) -> Layout:
        assert self._catalog
        metadata = self._begin_transaction(new_columns, partition_by).table_metadata
        location = self.location or _locate_file(metadata.location, self._catalog.properties)
        return Layout(metadata.schema().as_arrow(), partition_by, location)

    def try_commit(
        self, layout: Layout, added: Sequence[NewFile], removed: Sequence[SnapshotFile], task_key: str, marker: int
    ) -> bool:
        new_columns = map_fields(pa.schema(list(layout.schema)[len(self.schema) :]), pa.Field.remove_metadata)
        try:
            transaction = self._begin_transaction(new_columns, layout.partition_by)
            metadata = transaction.table_metadata
            if _locate_file(metadata.location, {}).path != layout.location.path:  # A catalog may choose a new one.
                raise OutputError(f"The catalog chooses a new location for {self.name}. Create the table first.")
            transaction.set_properties({f"mrflow.{task_key}": f"{marker},{metadata.next_sequence_number()}"})
            update = transaction.update_snapshot({f"mrflow.{task_key}": str(marker)})
            with update.overwrite() if removed else update.fast_append() as producer:
                for file in removed:
                    producer.delete_data_file(self._tasks[file.table_path].file)
                for new_file in added:
                    producer.append_data_file(_create_data_file(new_file, metadata))
            transaction.commit_transaction()
        except (CommitFailedException, TableAlreadyExistsError):
            return False
        return True


def _has_exact_bounds(dtype: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(dtype) or dtype == pa.date32() or (pa.types.is_timestamp(dtype) and dtype.unit == "us")
    )


def _is_partition_type(dtype: pa.DataType) -> bool:
    is_number = pa.types.is_floating(dtype) or pa.types.is_decimal(dtype)
    return _has_exact_bounds(dtype) or is_number or dtype in (pa.bool_(), pa.string(), pa.large_string())


def _create_data_file(file: NewFile, metadata: TableMetadata) -> DataFile:
    schema, spec = metadata.schema(), metadata.spec()
    statistics = data_file_statistics_from_parquet_metadata(
        file.footer, compute_statistics_plan(schema, metadata.properties), parquet_path_to_id_mapping(schema)
    )
    partition_values = [
        partition_record_value(field, value, schema)
        for field, value in zip(spec.fields, file.partition.values(), strict=True)
    ]
    return DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=f"{metadata.location.rstrip('/')}/{file.path}",
        file_format=FileFormat.PARQUET,
        partition=Record(*partition_values),
        file_size_in_bytes=file.size,
        sort_order_id=None,
        spec_id=spec.spec_id,
        equality_ids=None,
        key_metadata=None,
        **statistics.to_serialized_dict(),
    )
