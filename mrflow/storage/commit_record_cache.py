"""The loading of many commit records at once. A step's directory has one file with a copy of all of them.

A copy is used only while the listing shows that its commit record is unchanged.
"""

from __future__ import annotations

import posixpath
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

from mrflow.filesystem.path import Location
from mrflow.storage.commit_records import CommitRecord
from mrflow.storage.layout import RECORD_CACHE_NAME
from mrflow.storage.metadata_files import load_document, save_document

_MIN_RECORD_COUNT = 32  # For fewer, reading each one is cheaper than a listing.
_Entries = dict[str, tuple[str, CommitRecord]]  # By path: the version token and the content of a commit record.


def load_commit_records(work_directory: Location, paths: Iterable[str]) -> list[CommitRecord | None]:
    """Return the commit record at each of `paths`, or None if it is missing or corrupt."""
    paths = list(paths)
    paths_by_directory: dict[str, list[str]] = {}
    for path in paths:
        paths_by_directory.setdefault(posixpath.dirname(path), []).append(path)
    records: dict[str, CommitRecord | None] = {}
    for directory, directory_paths in paths_by_directory.items():
        if len(directory_paths) >= _MIN_RECORD_COUNT:
            entries = _load_entries(work_directory, directory, directory_paths)[0]
            records |= {path: record for path, (_, record) in entries.items()}
        else:
            records |= zip(directory_paths, _load_individually(work_directory, directory_paths), strict=True)
    return list(map(records.get, paths))


def update_record_cache(work_directory: Location, directory: str, paths: Collection[str]) -> None:
    """Store a copy of the commit records at `paths`, which are in the step directory `directory`."""
    if len(paths) >= _MIN_RECORD_COUNT:
        with suppress(OSError):  # A failure to write the cache is harmless.
            entries, is_current = _load_entries(work_directory, directory, paths)
            if not is_current:
                stable_entries = {path: entry for path, entry in entries.items() if entry[0]}
                save_document(work_directory / directory / RECORD_CACHE_NAME, stable_entries)


def _load_individually(work_directory: Location, paths: list[str]) -> list[CommitRecord | None]:
    return work_directory.parallel_map(lambda path: load_document(work_directory / path, CommitRecord), paths)


def _load_entries(work_directory: Location, directory: str, paths: Collection[str]) -> tuple[_Entries, bool]:
    """Return the entries of those `paths` that exist, and whether the cache had all of them."""
    listing_time, listing = time.time(), (work_directory / directory).list_files()
    infos = {path: listing[name] for path in paths if (name := posixpath.basename(path)) in listing}
    cached = load_document(work_directory / directory / RECORD_CACHE_NAME, _Entries) if infos else None
    entries = {path: entry for path, entry in (cached or {}).items() if path in infos}
    entries = {path: entry for path, entry in entries.items() if entry[0] == infos[path].version_token}
    missing_paths = [path for path in infos if path not in entries]
    for path, record in zip(missing_paths, _load_individually(work_directory, missing_paths), strict=True):
        if record:
            entries[path] = infos[path].version_token if infos[path].has_stable_version(listing_time) else "", record
    return entries, not missing_paths
