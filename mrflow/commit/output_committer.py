"""Commit of parts to an output directory. A directory with `_SUCCESS` is always complete and from a single run."""

from __future__ import annotations

import json
import posixpath
import time
import unicodedata
import uuid
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath

import msgspec

from mrflow.errors import CorruptArtifactError, OutputError
from mrflow.filesystem.path import FileInfo, Location
from mrflow.filesystem.remote_map import ParallelMapper, RemoteMapperFactory, get_no_remote_mapper
from mrflow.formats import hive_partitioning
from mrflow.formats.file_listing import format_location
from mrflow.storage.artifacts import Artifact, compute_checksum, verify_artifact
from mrflow.storage.lock import LEASE_NAME
from mrflow.storage.manifest import (
    BAD_RECORDS_NAME,
    COUNTERS_NAME,
    MANIFEST_NAME,
    PART_NAME_PATTERN,
    SUCCESS_NAME,
    TASK_OUTPUTS_DIRECTORY,
    Manifest,
)
from mrflow.storage.metadata_files import load_document, save_document

_METADATA_FILES = {MANIFEST_NAME, SUCCESS_NAME, COUNTERS_NAME, BAD_RECORDS_NAME}
_STAGING_PREFIX = ".mrflow-"
_verified_part_versions: set[tuple[object, str, str]] = set()


def is_part_unchanged(location: Location, file_info: FileInfo, part: Artifact, published_version: str) -> bool:
    """Return True if the file at `location` matches `part`.

    The file is read only if its version token differs from `published_version`, as after a touch or a copy.
    """
    if file_info.size != part.size:
        return False
    if (
        file_info.content_token == published_version
        or (location.identity, file_info.version_token, part.checksum) in _verified_part_versions
    ):
        return True
    if compute_checksum(location) != part.checksum:
        return False
    if file_info.has_stable_version(time.time()):
        _verified_part_versions.add((location.identity, file_info.version_token, part.checksum))
    return True


class OutputCommitter:
    """The committer for a directory that contains the output of one task."""

    metadata_prefix = ""  # The path prefix of the manifest and the other metadata files, relative to `directory`.
    part_tag = ""
    is_staging_required = False

    def __init__(self, directory: Location) -> None:
        self.directory = directory

    def get_metadata_location(self, name: str) -> Location:
        return self.directory / (self.metadata_prefix + name)

    def _list_files(self, paths: Iterable[str]) -> dict[str, FileInfo]:
        """Return a listing that includes at least the metadata files and those of `paths` that exist."""
        return self.directory.list_files()

    def load_verified_manifest(self) -> Manifest | None:
        """Return the manifest if the output is committed and all its parts are unchanged, or else None."""
        manifest = load_document(self.get_metadata_location(MANIFEST_NAME), Manifest)
        if manifest is None:
            return None
        files = self._list_files(part.path for part in manifest.parts)
        success_info = files.get(self.metadata_prefix + SUCCESS_NAME)
        if success_info is None or any(part.path not in files for part in manifest.parts):
            return None

        def is_intact(part: Artifact) -> bool:
            file_info = files[part.path]
            # Format 1 has no version tokens. There, a part that is not newer than `_SUCCESS` counts as unmodified.
            default_version = file_info.content_token if file_info.modified_time <= success_info.modified_time else ""
            published_version = manifest.version_tokens.get(part.path, default_version)
            return is_part_unchanged(self.directory / part.path, file_info, part, published_version)

        return manifest if all(map(is_intact, manifest.parts)) else None

    def _raise_if_file(self) -> None:
        if self.directory.get_info():
            raise OutputError(
                f"The output path {format_location(self.directory)} is a file, but a DatasetTarget is a directory. "
                "Choose another path."
            )

    def list_owned_files(self) -> set[str]:
        """Return the paths of the files that mrflow wrote. Raise if there are other files, except dot files."""
        self._raise_if_file()
        files = self.directory.list_files()
        if any(path.startswith(f"{TASK_OUTPUTS_DIRECTORY}/") for path in files):
            raise OutputError(
                f"{format_location(self.directory)} is a shared table that multiple tasks write. "
                'Write to it with replace="partitions".'
            )
        ancestor = self.directory
        while "=" in ancestor.name:
            if ((ancestor := ancestor.parent) / TASK_OUTPUTS_DIRECTORY).is_directory():
                raise OutputError(
                    f"{format_location(self.directory)} is a partition of a shared table that multiple tasks write. "
                    f'Write to {format_location(ancestor)} with replace="partitions".'
                )
        basenames = {path: posixpath.basename(path) for path in files}
        owned_paths = set(filter(is_staged, files))
        if manifest := load_document(self.get_metadata_location(MANIFEST_NAME), Manifest):
            owned_paths |= _METADATA_FILES | {part.path for part in manifest.parts} | set(manifest.previous_files)
        elif (
            MANIFEST_NAME in files
        ):  # The manifest is corrupt, but its presence shows that mrflow wrote this directory.
            owned_paths |= _METADATA_FILES | {
                path for path, name in basenames.items() if PART_NAME_PATTERN.fullmatch(name)
            }
        if foreign_paths := sorted(
            path for path, name in basenames.items() if path not in owned_paths and not name.startswith(".")
        ):
            raise self._make_foreign_file_error(foreign_paths[0])
        return owned_paths & files.keys()

    def _make_foreign_file_error(self, path: str) -> OutputError:
        return OutputError(
            f"The output directory {format_location(self.directory)} contains files that mrflow did not write, such as "
            f"{path}. Choose an empty directory, or move those files."
        )

    def assign_part_paths(self, partitions: list[list[Artifact]], suffix: str, sequential: bool) -> dict[str, Artifact]:
        """Return the files of `partitions` keyed by their output paths.

        Parts are numbered by partition index, or consecutively within each directory if `sequential` is set.
        """
        parts_by_path: dict[str, Artifact] = {}
        stem_counts: Counter[str] = Counter()
        for index, files in enumerate(partitions):
            for file in files:
                directory = hive_partitioning.format_partition_path(file.partition_values)
                stem = directory if sequential else f"{directory}part-{index:05}"
                count = stem_counts[stem]
                number_text = f"part-{count:05}" if sequential else f"-{count}" if count else ""
                parts_by_path[stem + number_text + self.part_tag + suffix] = file
                stem_counts[stem] += 1
        return parts_by_path

    def prepare_commit(self, parts: dict[str, Artifact], manifest: Manifest, overwrite: bool) -> set[str]:
        """Return the paths of the files that `parts` replace. Raise if `parts` may not be committed.

        An override may add existing parts and their version tokens to `manifest`, and those parts are retained.
        """
        return self.list_owned_files()

    def _check_distinct_directories(self, part_paths: Iterable[str]) -> None:
        """Raise if the file system treats two partition directories, new or committed, as the same directory."""
        manifest = load_document(self.get_metadata_location(MANIFEST_NAME), Manifest)
        paths = [*part_paths, *(part.path for part in manifest.parts)] if manifest else part_paths
        directories_by_folded_name: dict[str, str] = {}
        for directory in {str(parent) for path in paths for parent in PurePosixPath(path).parents}:
            other = directories_by_folded_name.setdefault(unicodedata.normalize("NFC", directory).casefold(), directory)
            if other != directory and self._is_same_directory(directory, other):
                raise OutputError(
                    f"The partitions {min(directory, other)} and {max(directory, other)} differ only in letter case or "
                    f"Unicode form, and the file system of {format_location(self.directory)} is case-insensitive. "
                    "Normalize the values of the partition_by column, and delete the existing output if it has the "
                    "other variant."
                )

    def _is_same_directory(self, left: str, right: str) -> bool:
        probe_name = f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
        probe_path = f"{self.metadata_prefix}{probe_name}/{left}/{probe_name}"
        try:
            (self.directory / probe_path).write(b"", durable=False)
            return self.get_metadata_location(f"{probe_name}/{right}/{probe_name}").get_info() is not None
        finally:
            (self.directory / probe_path).remove()
            self.directory.remove_empty_parents([probe_path])

    def _remove_success_marker(self) -> None:
        self.get_metadata_location(SUCCESS_NAME).remove()

    def _write_success_marker(self) -> None:
        self.get_metadata_location(SUCCESS_NAME).write(b"")

    def _omit_published_parts(
        self, work_directory: Location, parts: dict[str, Artifact], manifest: Manifest
    ) -> dict[str, Artifact]:
        """Return those of `parts` that the output lacks. Add the version tokens of the others to `manifest`."""
        stored = load_document(self.get_metadata_location(MANIFEST_NAME), Manifest)
        checksums = {part.path: part.checksum for part in stored.parts} if stored else {}
        candidates = [path for path, part in parts.items() if checksums.get(path) == part.checksum]
        files = self._list_files(candidates) if candidates else {}
        intact_paths = {
            path
            for path in candidates
            if stored
            and path in files
            and is_part_unchanged(self.directory / path, files[path], parts[path], stored.version_tokens.get(path, ""))
        }
        manifest.version_tokens |= {path: files[path].content_token for path in intact_paths}
        new_parts = {path: part for path, part in parts.items() if path not in intact_paths}
        published_checksums = set(checksums.values())  # The caller has verified only the other parts.
        unverified_parts = [part for part in new_parts.values() if part.checksum in published_checksums]
        work_directory.parallel_map(partial(verify_artifact, work_directory), unverified_parts)
        return new_parts

    def commit_output(
        self,
        work_directory: Location,
        parts: dict[str, Artifact],
        manifest: Manifest,
        bad_record_files: list[Artifact],
        overwrite: bool,
        mapper_factory: RemoteMapperFactory = get_no_remote_mapper,
    ) -> None:
        """Commit `parts` and `manifest` to the output directory. The caller must hold the directory's lock.

        An existing output stays valid until every new part is staged. Only renames and deletions follow that.
        """
        directory, prefix = self.directory, self.metadata_prefix
        manifest.parts = [msgspec.structs.replace(file, path=path, columns="") for path, file in parts.items()]
        self._check_distinct_directories(parts)
        replaced_paths = self.prepare_commit(parts, manifest, overwrite)
        parts = self._omit_published_parts(work_directory, parts, manifest)
        replaced_paths -= {part.path for part in manifest.parts if part.path not in parts}
        destinations = {
            path: directory / path for path in [*parts, *[prefix + BAD_RECORDS_NAME] * bool(bad_record_files)]
        }
        staging_files = {
            path: self.get_metadata_location(f"{_STAGING_PREFIX}{uuid.uuid4().hex}") for path in destinations
        }
        # A copy within one store sends no bytes through the driver. Workers are only sure to reach an object store.
        is_upload = directory.is_object_store and not work_directory.has_same_filesystem(directory)
        remote_mapper = mapper_factory(sum(file.size for file in parts.values())) if is_upload else None
        # A worker may finish its copy after this run has ended, so it never writes to a part's final path.
        has_existing_files = any(not is_staged(path) and not path.endswith(MANIFEST_NAME) for path in replaced_paths)
        should_stage = remote_mapper or has_existing_files or self.is_staging_required
        if should_stage:
            _copy_output_files(
                work_directory, parts, bad_record_files, staging_files, remote_mapper or directory.parallel_map
            )
        self._remove_success_marker()
        renames = {path: prefix + location.name for path, location in staging_files.items()} if should_stage else {}
        pending_manifest = msgspec.structs.replace(
            manifest, fingerprint="", previous_files=sorted(replaced_paths), staged_paths=renames
        )
        save_document(self.get_metadata_location(MANIFEST_NAME), pending_manifest, durable=True)
        if should_stage:
            directory.parallel_map(lambda path: staging_files[path].move_to(destinations[path]), destinations)
        else:
            _copy_output_files(work_directory, parts, bad_record_files, destinations, directory.parallel_map)
        stale_paths = (
            replaced_paths
            - destinations.keys()
            - {prefix + name for name in (MANIFEST_NAME, SUCCESS_NAME, COUNTERS_NAME)}
        )
        directory.parallel_map(lambda path: (directory / path).remove(), stale_paths)
        for subdirectory in {posixpath.dirname(path) for path in parts}:
            (directory / subdirectory).sync_directory()
        directory.remove_empty_parents(stale_paths)
        self.get_metadata_location(COUNTERS_NAME).write(json.dumps(manifest.counters, indent=2).encode() + b"\n")
        manifest.version_tokens |= {
            path: info.content_token for path, info in self._list_files(parts).items() if path in parts
        }
        save_document(self.get_metadata_location(MANIFEST_NAME), manifest, durable=True)
        self._write_success_marker()


def is_staged(path: str) -> bool:
    name = posixpath.basename(path)
    return name.startswith(_STAGING_PREFIX) and not name.startswith(LEASE_NAME)


def _copy_output_files(
    work_directory: Location,
    parts: dict[str, Artifact],
    bad_record_files: list[Artifact],
    destinations: dict[str, Location],
    mapper: ParallelMapper,
) -> None:
    """Copy `parts` to `destinations`, and delete all copies on failure.

    If there are `bad_record_files`, they are concatenated into the last destination.
    """
    try:
        mapper(partial(_copy_part, work_directory), [(part.path, destinations[path]) for path, part in parts.items()])
        if bad_record_files:
            concatenate_files(work_directory, bad_record_files, [*destinations.values()][-1])
    except BaseException:
        for location in destinations.values():
            with suppress(Exception):
                location.remove()
        raise


def _copy_part(work_directory: Location, path_and_destination: tuple[str, Location]) -> None:
    path, destination = path_and_destination
    try:
        (work_directory / path).copy_to(destination)
    except FileNotFoundError:
        if (work_directory / path).get_info():
            raise
        raise CorruptArtifactError(path) from None


def concatenate_files(work_directory: Location, files: list[Artifact], destination: Location) -> None:
    with destination.create() as stream:
        for file in files:
            stream.write((work_directory / file.path).read())
