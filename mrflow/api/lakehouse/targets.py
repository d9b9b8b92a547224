"""The Luigi targets of Delta and Iceberg tables."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast, get_args

import luigi
import polars as pl

from mrflow.api.lakehouse.extras import import_table_format
from mrflow.api.lakehouse.merge import Merge
from mrflow.api.lakehouse.output import TableOptions, TableOutput
from mrflow.api.lakehouse.readers import scan_version
from mrflow.api.table import Table
from mrflow.commit.table_markers import Mode
from mrflow.errors import UsageError, redact_credentials
from mrflow.filesystem.path import Location
from mrflow.formats.lakehouse.snapshot import Snapshot
from mrflow.formats.types.schemas import parse_declared_schema, serialize_schema
from mrflow.tasks.outputs import Output, TableTarget

Columns = str | Sequence[str] | None


def _parse_names(columns: Columns) -> tuple[str, ...]:
    return (columns,) if isinstance(columns, str) else tuple(columns or ())


class _SnapshotTarget(TableTarget):
    def __init__(
        self,
        path: str,
        mode: Mode,
        partition_by: Columns,
        schema: Any,
        keys: Columns,
        order_by: Columns,
        delete_when: pl.Expr | None,
    ) -> None:
        self.path = path
        if mode not in get_args(Mode):
            raise UsageError(f"mode={mode!r} is not one of {', '.join(get_args(Mode))}.")
        if mode == "merge" and not keys:
            raise UsageError('mode="merge" needs keys=, the columns that identify a row.')
        if mode != "merge" and (keys or order_by or delete_when is not None):
            raise UsageError(f'keys=, order_by= and delete_when= apply only to mode="merge", not to {mode!r}.')
        if not isinstance(delete_when, pl.Expr | None):
            raise UsageError(f"delete_when={delete_when!r} must be an expression, such as pl.col('op') == 'delete'.")
        merge = Merge(_parse_names(keys), _parse_names(order_by), delete_when) if keys else None
        declared_schema = "" if schema is None else serialize_schema(parse_declared_schema(schema))
        self._options = TableOptions(mode, _parse_names(partition_by), declared_schema, merge)

    @abstractmethod
    def _load_snapshot(self) -> Snapshot: ...

    def _create_output(self, job: luigi.Task, root: Location) -> Output:
        return TableOutput(self, self._options, self._load_snapshot(), root, job)

    def _scan_table(self) -> Table:
        return scan_version(self._load_snapshot)

    def exists(self) -> bool:
        """Return True if the table exists, whichever task wrote it."""
        return self._load_snapshot().exists

    def read(self) -> Iterator[dict[str, Any]]:
        """Return an iterator over the rows of the table's latest version."""
        return self._scan_table().rows().to_local_iterator()

    def __str__(self) -> str:
        return redact_credentials(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class DeltaTarget(_SnapshotTarget):
    """A Luigi target for a Delta table, to which a job makes one atomic commit. It needs the extra `delta`.

    Args:
        url: The path or fsspec URL of the table, which is created if it does not exist.
        mode: `"overwrite"`, `"overwrite_partitions"`, `"append"` or `"merge"`.
        partition_by: The partition columns of a new table.
        schema: The columns to write, as a dict of column name to dtype or as an Arrow schema.
        keys: For a merge, the columns that identify a row.
        order_by: For a merge, the columns whose greatest value selects the winner among the rows of a key.
        delete_when: For a merge, an expression that is true for a winner that deletes its key.
        storage_options: Keyword arguments for the fsspec filesystem, such as credentials.
    """

    def __init__(
        self,
        url: str | os.PathLike[str],
        mode: Mode,
        *,
        partition_by: Columns = None,
        schema: Any = None,
        keys: Columns = None,
        order_by: Columns = None,
        delete_when: pl.Expr | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(os.fspath(url), mode, partition_by, schema, keys, order_by, delete_when)
        self.storage_options = storage_options

    def _load_snapshot(self) -> Snapshot:
        return cast(Snapshot, import_table_format("delta").DeltaSnapshot(self.path, self.storage_options))


class IcebergTarget(_SnapshotTarget):
    """A Luigi target for an Iceberg table, to which a job makes one atomic commit. It needs the extra `iceberg`.

    `catalog` is a pyiceberg `Catalog`, and `identifier` is the table's name, such as `"sales.orders"`. The table is
    created if it does not exist, but its namespace is not. The other parameters are as for `DeltaTarget`.
    """

    def __init__(
        self,
        catalog: Any,
        identifier: str | tuple[str, ...],
        mode: Mode,
        *,
        partition_by: Columns = None,
        schema: Any = None,
        keys: Columns = None,
        order_by: Columns = None,
        delete_when: pl.Expr | None = None,
    ) -> None:
        if not isinstance(catalog, import_table_format("iceberg").Catalog):
            raise UsageError(f"catalog must be a pyiceberg Catalog, got {type(catalog).__name__}.")
        path = ".".join([catalog.name, *_parse_names(identifier)])
        super().__init__(path, mode, partition_by, schema, keys, order_by, delete_when)
        self.catalog, self.identifier = catalog, identifier

    def _load_snapshot(self) -> Snapshot:
        return cast(Snapshot, import_table_format("iceberg").IcebergSnapshot(self.catalog, self.identifier))
