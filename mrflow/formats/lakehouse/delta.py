"""Delta Lake tables, through the library `deltalake`."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, Schema, Transaction
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from mrflow.batch.fork_safety import mark_fork_unsafe
from mrflow.errors import OutputError, UnreadableInputError
from mrflow.filesystem.local import LocalLocation
from mrflow.filesystem.path import Location
from mrflow.filesystem.urls import parse_location
from mrflow.formats.hive_partitioning import decode_partition_values
from mrflow.formats.lakehouse.delta_log import DeltaLog
from mrflow.formats.lakehouse.schemas import map_fields
from mrflow.formats.lakehouse.snapshot import (
    Layout,
    NewFile,
    Snapshot,
    SnapshotFile,
    format_table_name,
    set_stored_names,
    wrap_library_errors,
)
from mrflow.formats.parquet.statistics import get_min_max

_READER_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
_READER_FEATURES |= {"variantType"}  # `deltalake` enables it on tables that have no such column.
_WRITER_FEATURES = _READER_FEATURES | {"appendOnly", "changeDataFeed", "domainMetadata"}
_WRITER_FEATURES |= {"checkConstraints", "generatedColumns", "identityColumns", "invariants"}  # If they are unused.
_UNCHECKED_PROPERTY_PATTERN = re.compile(r"delta\.(constraints\.[^'\"]+|invariants|generationExpression|identity)")
_OPTION_NAMES = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "profile": "aws_profile",
    "anon": "aws_skip_signature",
}
_MAX_BOUND_LENGTH = 32
_UNESCAPED_CHARACTERS = "!$&'()+,/:;=@"  # Those that `deltalake` leaves in the path of a `RemoveAction`.


def translate_storage_options(url: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Return the options of `deltalake` for the fsspec `options`. Only those of S3 have other names."""
    if url.startswith(("s3://", "s3a://")):
        options = {**options.get("client_kwargs", {}), **options}
        options = {_OPTION_NAMES.get(name, name): value for name, value in options.items() if value is not None}
        if (options.get("aws_endpoint_url") or os.environ.get("AWS_ENDPOINT_URL", "")).startswith("http://"):
            options["aws_allow_http"] = True
    return {name: _format_value(value) for name, value in options.items() if isinstance(value, str | int)}


def _format_value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class DeltaSnapshot(Snapshot):
    format_name = "Delta"
    data_directory = ""
    location: Location

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, version: int | None = None) -> None:
        mark_fork_unsafe()
        self._url, self._storage_options = url, storage_options or {}
        self.location = parse_location(url, storage_options)
        self.name = format_table_name(self.format_name, self.location)
        self._library_url = self.location.path if isinstance(self.location, LocalLocation) else url
        self._library_options = translate_storage_options(url, self._storage_options)
        self.exists, self.schema, self.partition_by = False, pa.schema([]), ()
        self._unremovable_paths: set[str] = set()
        with wrap_library_errors(f"Cannot open {self.name}"):
            if not (self.location / "_delta_log").is_directory():
                return
            try:
                self._table = DeltaTable(self._library_url, version, self._library_options)
            except TableNotFoundError:
                return
            if features := set(self._table.protocol().reader_features or ()) - _READER_FEATURES:
                raise UnreadableInputError(f"mrflow cannot read {self.name}, which has the feature {min(features)}.")
            self._metadata = self._table.metadata()
            self._mapping_mode = self._metadata.configuration.get("delta.columnMapping.mode", "none")
            self.schema = map_fields(pa.schema(self._table.schema().to_arrow()), self._annotate_field)
        self.exists = True
        self.partition_by = self.unstored_columns = tuple(self._metadata.partition_columns)

    def _annotate_field(self, field: pa.Field) -> pa.Field:
        metadata = field.metadata or {} if self._mapping_mode != "none" else {}
        name = metadata.get(b"delta.columnMapping.physicalName", field.name.encode()).decode()
        field_id = metadata.get(b"delta.columnMapping.id") if self._mapping_mode == "id" else None
        return set_stored_names(field, [name], field_id and int(field_id))

    def load_latest(self) -> Snapshot:
        return DeltaSnapshot(self._url, self._storage_options)

    def _locate_file(self, path: str) -> Location:
        return parse_location(path, self._storage_options) if "://" in path else self.location / path

    def _list_files(self) -> list[SnapshotFile]:
        actions = pa.table(self._table.get_add_actions(flatten=True))
        # The bounds of other types can be truncated or rounded. With column mapping, they have the stored names.
        bounded_names = [
            field.name
            for field in self.schema
            if (pa.types.is_integer(field.type) or field.type == pa.date32()) and self._mapping_mode == "none"
        ]
        names = ["path", "size_bytes", "modification_time", "num_records"]
        names += [f"partition.{name}" for name in self.partition_by]
        names += [f"{bound}.{name}" for name in bounded_names for bound in ("min", "max")]
        deleted_positions = self._load_deletion_vectors()
        files = []
        rows = actions.select([name for name in names if name in actions.schema.names]).to_pylist()
        for action in sorted(rows, key=lambda action: (action["modification_time"], action["path"])):
            location = self._locate_file(path := unquote(action["path"]))
            if quote(path, _UNESCAPED_CHARACTERS) != action["path"]:
                self._unremovable_paths.add(path)
            files.append(
                SnapshotFile.create(
                    location,
                    action["size_bytes"],
                    [self._metadata.id, action["modification_time"]],
                    {name: action[f"partition.{name}"] for name in self.partition_by},
                    table_path=path,
                    record_count=action.get("num_records") or 0,
                    bounds={name: (action.get(f"min.{name}"), action.get(f"max.{name}")) for name in bounded_names},
                    deleted_positions=deleted_positions.pop(location.get_canonical_url(), b""),
                )
            )
        if deleted_positions:
            raise UnreadableInputError(f"{self.name} has a deletion vector for the unknown {min(deleted_positions)}.")
        return files

    def _load_deletion_vectors(self) -> dict[str, bytes]:
        if "deletionVectors" not in (self._table.protocol().reader_features or ()):
            return {}
        return {
            self._locate_file(unquote(path.as_py())).get_canonical_url(): np.flatnonzero(
                ~selection.values.to_numpy(zero_copy_only=False)
            ).tobytes()
            for batch in pa.RecordBatchReader.from_stream(self._table.deletion_vectors())
            for path, selection in zip(batch["filepath"], batch["selection_vector"], strict=True)
        }

    def get_marker(self, task_key: str) -> int | None:
        with wrap_library_errors(f"Cannot read {self.name}"):
            return self._table.transaction_version(f"mrflow-{task_key}") if self.exists else None

    def iter_commits(self, task_key: str) -> Iterator[tuple[int, bool]]:
        load_table = partial(DeltaTable, self._library_url, storage_options=self._library_options)
        log = DeltaLog(self.location, str(self._metadata.id), load_table)
        with wrap_library_errors(f"Cannot read the log of {self.name}"):
            yield from log.iter_commits(f"mrflow-{task_key}", self._table.version())

    def plan_layout(self, new_columns: pa.Schema, partition_by: tuple[str, ...]) -> Layout:
        if self.exists:
            features = set(self._table.protocol().writer_features or ()) - _WRITER_FEATURES
            features |= {"column mapping"} if self._mapping_mode != "none" else set()
            properties = f"{self._metadata.configuration} {self._table.schema().to_json()}"
            if features := features | {match[0] for match in _UNCHECKED_PROPERTY_PATTERN.finditer(properties)}:
                raise OutputError(f"mrflow cannot write to {self.name}, because it does not apply {min(features)}.")
        fields = [*self.schema, *pa.schema(Schema.from_arrow(new_columns).to_arrow())]
        return Layout(map_fields(pa.schema(fields), pa.Field.remove_metadata), partition_by, self.location)

    def try_commit(
        self, layout: Layout, added: Sequence[NewFile], removed: Sequence[SnapshotFile], task_key: str, marker: int
    ) -> bool:
        timestamp = int(time.time() * 1000)
        additions = [
            AddAction(
                file.path, file.size, _format_partition(file.partition), timestamp, True, _format_statistics(file)
            )
            for file in added
        ]
        if any(file.has_deleted_rows for file in removed):  # `RemoveAction` cannot name a deletion vector.
            raise OutputError(f"mrflow cannot replace the files of {self.name} that have deletion vectors. Purge them.")
        for path in self._unremovable_paths.intersection(file.table_path for file in removed):
            raise OutputError(
                f"mrflow cannot replace {path} in {self.name}, because `deltalake` escapes that path differently from "
                "its writer, so the file would stay in the table. Delete its rows with the tool that wrote it."
            )
        removals = [
            RemoveAction(
                file.table_path,
                True,
                timestamp,
                file.info.size,
                _format_partition(decode_partition_values(file.partition_values)),
            )
            for file in removed
        ]
        transactions = [Transaction(f"mrflow-{task_key}", marker)]
        properties = CommitProperties(max_commit_retries=0, app_transactions=transactions)
        schema, partition_by = Schema.from_arrow(layout.schema), list(layout.partition_by)
        try:
            if not self.exists:
                create_table_with_add_actions(
                    self._library_url,
                    schema,
                    additions,
                    partition_by=partition_by,
                    storage_options=self._library_options,
                    commit_properties=properties,
                )
            elif new_fields := schema.fields[len(self.schema) :]:  # An append cannot change the schema.
                self._table.alter.add_columns(new_fields, commit_properties=CommitProperties(max_commit_retries=0))
                return False
            else:
                self._table.create_write_transaction(
                    [*removals, *additions], "append", self._table.schema(), partition_by, commit_properties=properties
                )
        except (CommitFailedError, DeltaError):
            if self._is_latest():
                raise
            return False
        return True

    def _is_latest(self) -> bool:
        latest = DeltaSnapshot(self._url, self._storage_options)
        return not latest.exists or (self.exists and latest._table.version() == self._table.version())


def _format_partition(partition: dict[str, Any]) -> dict[str, str | None]:
    for name in (name for name, value in partition.items() if value == ""):
        raise OutputError(f"The partition column {name!r} has an empty string, which Delta reads as null. Replace it.")
    return {name: None if value is None else _format_value(value) for name, value in partition.items()}


def _format_statistics(file: NewFile) -> str:
    """Return the statistics of the columns of `file` whose bounds JSON holds exactly."""
    footer = file.footer
    statistics: dict[str, Any] = {"numRecords": footer.num_rows, "minValues": {}, "maxValues": {}, "nullCount": {}}
    types = {field.name: field.type for field in footer.schema.to_arrow_schema()}
    for index, leaf in enumerate(footer.schema):
        chunks = [footer.row_group(group).column(index) for group in range(footer.num_row_groups)]
        if leaf.path != leaf.name or leaf.name in file.partition or not all(chunk.is_stats_set for chunk in chunks):
            continue
        statistics["nullCount"][leaf.name] = sum(chunk.statistics.null_count for chunk in chunks)
        if pa.types.is_integer(types[leaf.name]) or types[leaf.name] in (pa.date32(), pa.string()):
            bounds = [bound for chunk in chunks if chunk.statistics.num_values for bound in get_min_max(chunk)]
            if bounds and all(bound is not None and len(str(bound)) <= _MAX_BOUND_LENGTH for bound in bounds):
                statistics["minValues"][leaf.name], statistics["maxValues"][leaf.name] = min(bounds), max(bounds)
    return json.dumps(statistics, default=str)
