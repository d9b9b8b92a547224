"""The interface that each table format implements: one version of a table, and the commit of the next one."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mrflow.errors import InputError, MrflowError, UnreadableInputError, redact_credentials
from mrflow.filesystem.path import FileInfo, Location
from mrflow.formats.file_listing import InputFile, format_location
from mrflow.formats.hive_partitioning import encode_partition_value
from mrflow.storage.metadata_files import compute_digest

FIELD_ID_KEY = b"PARQUET:field_id"
STORED_NAMES_KEY = b"mrflow:stored_names"  # A JSON list of the names that a field can have in a file without IDs.


@dataclass
class SnapshotFile(InputFile):
    """An immutable data file of a table, with the rows that the table has deleted from it."""

    table_path: str = ""  # Its path as the table records it.
    record_count: int = 0
    bounds: dict[str, tuple[Any, Any]] = field(default_factory=dict)  # By column: limits of its non-null values.
    deleted_positions: bytes = b""  # An array of int64.
    position_delete_files: tuple[Location, ...] = ()

    @classmethod
    def create(
        cls, location: Location, size: int, identity: object, partition: Mapping[str, Any], **attributes: Any
    ) -> SnapshotFile:
        """Return the file at `location`. `identity` distinguishes it from an earlier file with that path."""
        file = cls(location, FileInfo(size, ""), compression="none", **attributes)
        delete_urls = [delete_file.url for delete_file in file.position_delete_files]
        file.digest = compute_digest(file.table_path, size, identity, file.deleted_positions, delete_urls)
        file.info = FileInfo(size, file.digest, etag=file.digest)
        file.set_typed_partition_values([encode_partition_value(*item) for item in partition.items()])
        return file

    @property
    def has_deleted_rows(self) -> bool:
        return bool(self.deleted_positions or self.position_delete_files)

    def load_deleted_positions(self) -> NDArray[np.int64]:
        """Return the sorted indices of the deleted rows."""
        arrays = [np.frombuffer(self.deleted_positions, np.int64)]
        for location in self.position_delete_files:
            with location.open() as stream:
                deletes = pq.read_table(stream, columns=["pos"], filters=[("file_path", "=", self.table_path)])
            arrays.append(deletes["pos"].to_numpy())
        return np.unique(np.concatenate(arrays))

    def raise_if_file_changed(self) -> None:
        if (info := self.location.get_info()) is None or info.size != self.info.size:
            raise InputError(
                f"{self.display_name} belongs to the table version that the job reads, but it is missing or has "
                "another size. If that version has expired, run the same command again."
            )


class NewFile(NamedTuple):
    """A data file that has been written to a table's directory, and is not yet part of the table."""

    path: str  # Relative to the table's location.
    size: int
    partition: dict[str, Any]
    footer: pq.FileMetaData


class Layout(NamedTuple):
    """The columns and partitioning with which a table takes new files."""

    schema: pa.Schema
    partition_by: tuple[str, ...]
    location: Location


class Snapshot(ABC):
    """One version of a table. If the table does not exist, it has no columns and no files."""

    format_name: str
    data_directory: str  # The prefix of the relative paths of new files.
    name: str  # The table's name in messages.
    location: Location | None  # None if the table has no location yet.
    exists: bool
    schema: pa.Schema
    partition_by: tuple[str, ...]
    catalog_files: tuple[Location, ...] = ()  # The local files that a commit changes outside `location`.
    unstored_columns: tuple[str, ...] = ()  # The columns whose values come only from the table's metadata.

    @cached_property
    def files(self) -> list[SnapshotFile]:
        """The data files, oldest first."""
        with wrap_library_errors(f"Cannot list the files of {self.name}"):
            return self._list_files() if self.exists else []

    @abstractmethod
    def _list_files(self) -> list[SnapshotFile]: ...

    @abstractmethod
    def load_latest(self) -> Snapshot: ...

    @abstractmethod
    def get_marker(self, task_key: str) -> int | None:
        """Return the marker of the last commit with `task_key`, even if it is undone, or None if there is none."""

    @abstractmethod
    def iter_commits(self, task_key: str) -> Iterator[tuple[int, bool]]:
        """Yield the marker of each commit with `task_key`, newest first, and False if a rollback has undone it.

        It omits the commits for which the table's history no longer shows that.
        """

    @abstractmethod
    def plan_layout(self, new_columns: pa.Schema, partition_by: tuple[str, ...]) -> Layout:
        """Return the table's layout with `new_columns` added. Raise if mrflow cannot write to the table."""

    @abstractmethod
    def try_commit(
        self, layout: Layout, added: Sequence[NewFile], removed: Sequence[SnapshotFile], task_key: str, marker: int
    ) -> bool:
        """Commit the version after this one. Return False, with no row changed, if the table is at a later version."""


def read_footer(location: Location) -> pq.FileMetaData:
    with location.open() as stream:
        return pq.read_metadata(stream)


def set_stored_names(field: pa.Field, names: Sequence[str], field_id: object = None) -> pa.Field:
    id_metadata = {} if field_id is None else {FIELD_ID_KEY: str(field_id)}
    return field.with_metadata({STORED_NAMES_KEY: json.dumps(list(names)), **id_metadata})


def format_table_name(format_name: str, name: Location | str) -> str:
    return f"the {format_name} table {format_location(name) if isinstance(name, Location) else name}"


@contextmanager
def wrap_library_errors(context: str, error_class: type[MrflowError] = UnreadableInputError) -> Iterator[None]:
    """Raise any error of a table format's library as `error_class`, without credentials."""
    try:
        yield
    except MrflowError:
        raise
    except Exception as error:
        raise error_class(redact_credentials(f"{context}: {type(error).__name__}: {error}")) from None
