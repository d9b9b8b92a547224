"""The commit of a task's parts to a Delta or Iceberg table."""

from __future__ import annotations

import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from mrflow.commit.output_committer import concatenate_files
from mrflow.commit.table_markers import (
    Mode,
    find_effective_marker,
    get_part_name,
    get_task_key,
    load_task_manifest,
    locate_manifest,
)
from mrflow.errors import OutputError, TableConflictError
from mrflow.filesystem.path import Location
from mrflow.formats.hive_partitioning import decode_partition_values
from mrflow.formats.lakehouse.schemas import plan_layout
from mrflow.formats.lakehouse.snapshot import Layout, NewFile, Snapshot, SnapshotFile, read_footer, wrap_library_errors
from mrflow.storage.artifacts import Artifact
from mrflow.storage.manifest import BAD_RECORDS_NAME, TASK_OUTPUTS_DIRECTORY, Manifest
from mrflow.storage.metadata_files import save_document

_MAX_COMMIT_ATTEMPTS = 30


def validate_unused_directory(snapshot: Snapshot) -> None:
    """Raise if a new table would share its directory with other files, which its maintenance would delete."""
    names = snapshot.location.list_files() if snapshot.location and not snapshot.exists else ()
    for name in names:
        if not name.startswith((".", "_delta_log/", f"{TASK_OUTPUTS_DIRECTORY}/")) and not get_task_key(name):
            raise OutputError(f"Cannot create {snapshot.name}, because its directory has {name}. Choose another path.")


@dataclass
class TableCommitter:
    """One commit, whose parts were computed for `base` and `layout`."""

    base: Snapshot
    layout: Layout
    columns: Any  # The Arrow schema of the result.
    mode: Mode
    task_key: str
    merged_files: Sequence[SnapshotFile]  # For a merge: the files whose rows the parts replace.
    work_directory: Location
    marker: int = field(default_factory=lambda: secrets.randbits(63))
    _new_files: dict[int, NewFile] = field(default_factory=dict)

    def commit_parts(
        self,
        parts: list[Artifact],
        manifest: Manifest,
        bad_records: list[Artifact],
        validate_replacement: Callable[[Manifest | None], None],
    ) -> None:
        """Commit `parts` and `manifest`. Raise `TableConflictError` if another writer has made them obsolete."""
        location = locate_manifest(self.layout.location, self.task_key, self.marker)
        if bad_records:
            concatenate_files(self.work_directory, bad_records, location.parent / BAD_RECORDS_NAME)
        parts = [self._rename_partition_columns(part) for part in parts if part.record_count]
        for attempt in range(_MAX_COMMIT_ATTEMPTS):
            snapshot = self.base.load_latest()
            previous_marker = find_effective_marker(snapshot, self.task_key, self.mode)
            previous = load_task_manifest(snapshot, self.task_key, previous_marker)
            if previous and self._is_done_by_another_run(snapshot, previous, manifest):
                return
            validate_replacement(previous)
            self._validate_parts_are_current(snapshot)
            removed = self._list_replaced_files(snapshot, previous, parts)
            manifest.parts, added, removed = self._copy_changed_parts(parts, previous, removed)
            save_document(location, manifest, durable=True)
            with wrap_library_errors(f"Cannot commit to {snapshot.name}", OutputError):
                if snapshot.try_commit(self.layout, added, removed, self.task_key, self.marker):
                    return
            time.sleep(random.uniform(0, 0.05 * attempt))
        raise OutputError(
            f"Other writers changed {self.base.name} before each of {_MAX_COMMIT_ATTEMPTS} commits. Run again."
        )

    def _rename_partition_columns(self, part: Artifact) -> Artifact:
        pairs = zip(self.layout.partition_by, part.partition_values, strict=True)
        return replace(part, columns="", partition_values=[(name, dtype, text) for name, (_, dtype, text) in pairs])

    def _is_done_by_another_run(self, snapshot: Snapshot, previous: Manifest, manifest: Manifest) -> bool:
        is_new = snapshot.get_marker(self.task_key) != self.base.get_marker(self.task_key)
        is_same = (previous.logical_fingerprints, previous.dependencies) == (
            manifest.logical_fingerprints,
            manifest.dependencies,
        )
        return is_new and is_same and bool(previous.fingerprint)

    def _validate_parts_are_current(self, snapshot: Snapshot) -> None:
        layout = plan_layout(snapshot, self.columns, () if self.base.exists else self.layout.partition_by)
        is_current = layout.schema.equals(self.layout.schema, check_metadata=True)
        is_current &= layout.partition_by == self.layout.partition_by
        if self.mode == "merge":
            is_current &= {file.digest for file in snapshot.files} == {file.digest for file in self.base.files}
        if not is_current:
            raise TableConflictError(f"Other writers changed {snapshot.name} while the job ran. Run the same command.")

    def _list_replaced_files(
        self, snapshot: Snapshot, previous: Manifest | None, parts: list[Artifact]
    ) -> Sequence[SnapshotFile]:
        if self.mode == "merge":
            return self.merged_files
        if self.mode == "overwrite":
            return snapshot.files
        previous_parts = previous.parts if previous else []
        if self.mode == "overwrite_partitions":
            return self._list_partition_files(snapshot, previous_parts, parts)
        files = {file.location.name: file for file in snapshot.files} if previous_parts else {}
        for name in (
            name for name in map(get_part_name, previous_parts) if name not in files or files[name].has_deleted_rows
        ):
            raise OutputError(
                f"The task's rows have changed, but another writer has rewritten or rolled back {name}, which it "
                f'appended to {snapshot.name}. Its earlier rows cannot be found, so correct them with mode="merge" or '
                '"overwrite_partitions".'
            )
        return [files[get_part_name(part)] for part in previous_parts]

    def _list_partition_files(
        self, snapshot: Snapshot, previous_parts: list[Artifact], parts: list[Artifact]
    ) -> list[SnapshotFile]:
        files_by_partition: dict[object, list[SnapshotFile]] = {}
        for file in snapshot.files:
            if file.typed_partition_columns != self.layout.partition_by:
                raise OutputError(f"{file.display_name} has an earlier partitioning of {snapshot.name}. Rewrite it.")
            files_by_partition.setdefault(tuple(file.partition_values), []).append(file)
        partitions = {tuple(part.partition_values) for part in parts}
        for partition in (tuple(part.partition_values) for part in previous_parts):
            owners = {get_task_key(file.table_path) for file in files_by_partition.get(partition, [])} - {None}
            if not owners or self.task_key in owners:  # Otherwise another task has replaced the partition since.
                partitions.add(partition)
        return [file for partition, files in files_by_partition.items() if partition in partitions for file in files]

    def _copy_changed_parts(
        self, parts: list[Artifact], previous: Manifest | None, replaced_files: Sequence[SnapshotFile]
    ) -> tuple[list[Artifact], list[NewFile], list[SnapshotFile]]:
        """Copy changed `parts` to the table. Return all with their paths there, and the files to add and remove."""
        removed = {file.location.path: file for file in replaced_files}
        unchanged_paths: dict[str, list[str]] = {}
        for part in previous.parts if previous and previous.fingerprint else ():
            if (file := removed.get((self.layout.location / part.path).path)) and not file.has_deleted_rows:
                unchanged_paths.setdefault(part.checksum, []).append(part.path)
        paths: dict[int, str] = {}
        for index, part in enumerate(parts):
            if unchanged_paths.get(part.checksum):
                paths[index] = unchanged_paths[part.checksum].pop()
                del removed[(self.layout.location / paths[index]).path]
        new_indices = [index for index in range(len(parts)) if index not in paths]
        added = self.layout.location.parallel_map(lambda index: self._copy_part(index, parts[index]), new_indices)
        if added:
            (self.layout.location / added[0].path).parent.sync_directory()
        paths |= {index: file.path for index, file in zip(new_indices, added, strict=True)}
        return [replace(part, path=paths[index]) for index, part in enumerate(parts)], added, list(removed.values())

    def _copy_part(self, index: int, part: Artifact) -> NewFile:
        if index not in self._new_files:
            path = f"{self.base.data_directory}part-{self.task_key}-{self.marker:016x}-{index:05}.parquet"
            footer = read_footer(self.work_directory / part.path)
            # A hard link would have the artifact's age, and a vacuum deletes old files that are not yet committed.
            (self.work_directory / part.path).stream_to(self.layout.location / path)
            self._new_files[index] = NewFile(path, part.size, decode_partition_values(part.partition_values), footer)
        return self._new_files[index]
