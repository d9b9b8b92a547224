"""Functions that create a `Table` from one version of a Delta or Iceberg table."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import polars as pl

from mrflow.api.dataset_readers import InMemoryInput, StorageOptions
from mrflow.api.lakehouse.extras import import_table_format
from mrflow.api.table import Table
from mrflow.api.table_readers import create_scan_table, from_frame, scan
from mrflow.api.validation import make_usage_error, validate_integer
from mrflow.driver.run_context import RunContext
from mrflow.errors import MissingInputError
from mrflow.formats.lakehouse.scanner import SnapshotScanner
from mrflow.formats.lakehouse.snapshot import Snapshot, SnapshotFile
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.sources import SnapshotListing
from mrflow.tasks import sessions
from mrflow.tasks.config import load_settings
from mrflow.tasks.outputs import TableTarget

FILE_COLUMN = "\0file"
_snapshots_by_session: WeakKeyDictionary[sessions.Session, dict[object, Snapshot]] = WeakKeyDictionary()


def scan_delta(url: Any, version: int | None = None, storage_options: StorageOptions = None) -> Table:
    """Return the rows of the Delta table at `url` as of `version`, which is by default the latest.

    `storage_options` are those of fsspec, such as credentials. It needs the extra `delta`.
    """
    if isinstance(url, TableTarget | InMemoryInput) and version is None:
        return scan([url])
    if not isinstance(url, str | os.PathLike):
        raise make_usage_error(f"url must be a path or URL, got {type(url).__name__}.")
    version = None if version is None else validate_integer("version", version, min_value=0)
    snapshot_class = import_table_format("delta").DeltaSnapshot
    return scan_version(lambda: snapshot_class(os.fspath(url), storage_options, version), version)


def scan_iceberg(table: Any, snapshot_id: int | None = None) -> Table:
    """Return the rows of an Iceberg table as of `snapshot_id`, which is by default the latest.

    `table` is a pyiceberg `Table`, or the path of a metadata file. It needs the extra `iceberg`.
    """
    if isinstance(table, TableTarget | InMemoryInput) and snapshot_id is None:
        return scan([table])
    if sessions.active_session.get() is None:  # The cluster can start during the second that pyiceberg takes to import.
        RunContext.get_current().backends.prestart_backend(load_settings())
    iceberg = import_table_format("iceberg")
    table = os.fspath(table) if isinstance(table, os.PathLike) else table
    if not isinstance(table, str | iceberg.Table):
        raise make_usage_error(f"table must be a pyiceberg Table or a metadata file, got {type(table).__name__}.")
    return scan_version(lambda: iceberg.IcebergSnapshot.from_table(table, snapshot_id), snapshot_id)


def scan_version(load_snapshot: Callable[[], Snapshot], version: int | None = None) -> Table:
    """Return the rows of the snapshot `version`. In one flow, all scans of a table's latest version are the same."""
    snapshot = load_snapshot()
    if not snapshot.exists or snapshot.location is None:
        raise MissingInputError(snapshot.location.url if snapshot.location else snapshot.name)
    if session := sessions.active_session.get():
        key = snapshot.location.identity, snapshot.name, version
        snapshot = _snapshots_by_session.setdefault(session, {}).setdefault(key, snapshot)
    return scan_files(snapshot, snapshot.files, version=version)


def scan_files(
    snapshot: Snapshot,
    files: Sequence[SnapshotFile],
    *,
    version: int | None = None,
    is_input: bool = True,
    include_file: bool = False,
) -> Table:
    """Return the rows of `files`. With `include_file`, each has its file's `table_path` in `FILE_COLUMN`."""
    assert snapshot.location
    scanner, names = SnapshotScanner.from_snapshot(snapshot), snapshot.schema.names
    if include_file:
        scanner = replace(scanner, partition_schema=scanner.partition_schema | {FILE_COLUMN: pl.String()})
        names.append(FILE_COLUMN)
        files = [
            replace(file, partition_values=[*file.partition_values, (FILE_COLUMN, "str", file.table_path)])
            for file in files
        ]
    if files:
        pattern = snapshot.location if version is None else snapshot.location / f"@{version}"
        listing = SnapshotListing(pattern, snapshot_files=list(files), is_input=is_input)
        table = create_scan_table([listing], scanner, snapshot.format_name, schema_details=[scanner.table_fields])
    else:
        table = from_frame(pl.DataFrame(schema=scanner.schema))
    return table if list(scanner.schema) == names else table.select(map(make_column_reference, names))
