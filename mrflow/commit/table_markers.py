"""The commit of a task that is in effect in a Delta or Iceberg table, and its manifest.

Each commit stores a marker in the table's own metadata, under the key of its task. The marker names the task's
manifest, which is written first, so the rows and the task's completeness become visible together. A rollback removes
the rows but not the marker, so the table's history is consulted too.
"""

from __future__ import annotations

import re
from typing import Literal

from mrflow.errors import CorruptManifestError, OutputError
from mrflow.filesystem.path import Location
from mrflow.formats.lakehouse.snapshot import Snapshot
from mrflow.storage.artifacts import Artifact
from mrflow.storage.manifest import MANIFEST_NAME, TASK_OUTPUTS_DIRECTORY, Manifest
from mrflow.storage.metadata_files import load_document

Mode = Literal["overwrite", "overwrite_partitions", "append", "merge"]
_FILE_NAME_PATTERN = re.compile(r"(?:^|/)part-([0-9a-f]{24})-[0-9a-f]{16}-\d+\.parquet$")


def locate_manifest(table: Location, task_key: str, marker: int) -> Location:
    return table / TASK_OUTPUTS_DIRECTORY / task_key / f"{marker:016x}" / MANIFEST_NAME


def get_task_key(path: str) -> str | None:
    """Return the key of the task that wrote the data file at `path`, or None if mrflow did not write it."""
    match = _FILE_NAME_PATTERN.search(path)
    return match[1] if match else None


def get_part_name(part: Artifact) -> str:
    return part.path.rpartition("/")[2]


def load_task_manifest(snapshot: Snapshot, task_key: str, marker: int | None) -> Manifest | None:
    if marker is None or snapshot.location is None:
        return None
    location = locate_manifest(snapshot.location, task_key, marker)
    if (manifest := load_document(location, Manifest)) is None:
        raise CorruptManifestError(
            f"The task has committed to {snapshot.name}, but its manifest {location.url} is missing or corrupt, so its "
            "rows are unknown. Restore that file."
        )
    return manifest


def find_effective_marker(snapshot: Snapshot, task_key: str, mode: Mode) -> int | None:
    """Return the marker of the last commit of `task_key` that no rollback has undone, or None if there is none."""
    if (stored_marker := snapshot.get_marker(task_key)) is None:
        return None
    undone_markers = set()
    for marker, is_in_effect in snapshot.iter_commits(task_key):
        if is_in_effect:
            return marker
        undone_markers.add(marker)
    if stored_marker not in undone_markers:
        return stored_marker
    # The other modes do not need to know which rows the task wrote before.
    needs_earlier_commit = mode in ("append", "overwrite_partitions")
    return _find_expired_marker(snapshot, task_key, undone_markers) if needs_earlier_commit else None


def _find_expired_marker(snapshot: Snapshot, task_key: str, undone_markers: set[int]) -> int | None:
    """Return the marker of a commit that has left the table's history, identified by its files."""
    assert snapshot.location
    directory = snapshot.location / TASK_OUTPUTS_DIRECTORY / task_key
    names = (name.partition("/") for name in directory.list_files())
    markers = sorted({int(marker, 16) for marker, _, name in names if name == MANIFEST_NAME} - undone_markers)
    live_names = {file.location.name for file in snapshot.files if get_task_key(file.table_path) == task_key}
    for marker in markers if live_names else ():
        manifest = load_task_manifest(snapshot, task_key, marker)
        if manifest and set(map(get_part_name, manifest.parts)) == live_names:
            return marker
    if markers:
        raise OutputError(
            f"A rollback has undone the task's last commit to {snapshot.name}, and the table's history no longer shows "
            f"whether it has rows of an earlier one. Delete any such rows, and then the directory {directory.url}."
        )
    return None
