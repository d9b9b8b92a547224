"""Commit of one task's output to a shared table, in which each task owns distinct partition directories.

A part's file name contains the task output id of its owner. A task therefore lists only its own directories, regardless
of how many tasks write the table.
"""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

from mrflow.commit.output_committer import OutputCommitter, is_part_unchanged, is_staged
from mrflow.errors import OutputError
from mrflow.filesystem.path import FileInfo, Location
from mrflow.formats.file_listing import format_location
from mrflow.storage.artifacts import Artifact
from mrflow.storage.manifest import (
    MANIFEST_NAME,
    SUCCESS_NAME,
    TASK_OUTPUTS_DIRECTORY,
    Manifest,
    load_manifest,
    make_task_output_id,
    parse_task_output_id,
)
from mrflow.storage.metadata_files import load_document


class PartitionCommitter(OutputCommitter):
    """The committer for one task's partitions of a shared table.

    If `is_incremental` is set, partition directories from earlier writes are retained unless this write replaces them.
    """

    def __init__(self, table_directory: Location, task_id: str, partition_depth: int, is_incremental: bool) -> None:
        super().__init__(table_directory)
        self._is_incremental = self.is_staging_required = is_incremental
        self._output_id = make_task_output_id(task_id, partition_depth)
        self.metadata_prefix, self.part_tag = f"{TASK_OUTPUTS_DIRECTORY}/{self._output_id}/", f"-task{self._output_id}"

    def _list_files(self, paths: Iterable[str]) -> dict[str, FileInfo]:
        subdirectories = sorted({self.metadata_prefix.rstrip("/"), *map(posixpath.dirname, paths)})
        listings = self.directory.parallel_map(
            lambda subdirectory: (self.directory / subdirectory).list_files(), subdirectories
        )
        return {
            f"{subdirectory}/{name}": file_info
            for subdirectory, files in zip(subdirectories, listings, strict=True)
            for name, file_info in files.items()
        }

    def list_owned_files(self) -> set[str]:
        self._raise_if_file()
        if root_manifest := load_manifest(self.directory / MANIFEST_NAME):
            raise OutputError(
                f"{format_location(self.directory)} is the exclusive output of "
                f"{root_manifest.display_name or root_manifest.job}, so it cannot be a shared table. "
                "Choose another path, or delete that directory."
            )
        # A job replaces its entire task output. That of a script also has the partitions of its earlier writes.
        manifest_file = self.get_metadata_location(MANIFEST_NAME)
        manifest = load_manifest(manifest_file) if self._is_incremental else load_document(manifest_file, Manifest)
        inherited_paths = set(manifest.previous_files if manifest else ())
        if manifest is None and manifest_file.get_info():  # The manifest is corrupt, so its parts could be anywhere.
            files = self.directory.list_files()
        else:
            files = self._list_files([*inherited_paths, *(part.path for part in manifest.parts)] if manifest else ())
        return {
            path
            for path in files
            if path.startswith(self.metadata_prefix)
            or path in inherited_paths
            or parse_task_output_id(path) == self._output_id
        }

    def prepare_commit(self, parts: dict[str, Artifact], manifest: Manifest, overwrite: bool) -> set[str]:
        previous_manifest = load_manifest(self.get_metadata_location(MANIFEST_NAME)) if self._is_incremental else None
        if previous_manifest:
            self._finish_renames(previous_manifest)
        replaced_paths = self.list_owned_files()
        other_paths = [path for path in self._list_files(parts) if path not in replaced_paths]
        replaced_paths.update(filter(is_staged, other_paths))
        conflicting_paths: dict[str, str] = {}  # One for each conflicting task output id.
        for path in (path for path in other_paths if not posixpath.basename(path).startswith(".")):
            if (output_id := parse_task_output_id(path)) is None:
                raise self._make_foreign_file_error(path)
            conflicting_paths[output_id] = path
        for output_id, path in conflicting_paths.items():
            replaced_paths |= self._resolve_conflict(output_id, path, parts, manifest, overwrite)
        manifest.column_types |= {
            column: dtype
            for part in manifest.parts
            for column, dtype, _ in part.partition_values
            if dtype != "NoneType"
        }
        for other in filter(None, [self._load_latest_other_manifest(overwrite), previous_manifest]):
            if not overwrite:
                self._validate_compatibility(manifest, other)
            manifest.column_types = (
                other.column_types | manifest.column_types
            )  # An all-null column gets its type from the other manifest.
        if previous_manifest:
            written_directories = set(map(posixpath.dirname, parts))
            retained_parts = [
                part for part in previous_manifest.parts if posixpath.dirname(part.path) not in written_directories
            ]
            manifest.version_tokens = self._get_version_tokens(retained_parts, previous_manifest)
            manifest.parts += [part for part in retained_parts if part.path in manifest.version_tokens]
        return replaced_paths

    def _finish_renames(self, manifest: Manifest) -> None:
        """Rename the files of an interrupted write to their final paths. All were staged before `manifest` existed."""
        for path, staged_path in manifest.staged_paths.items():
            if (self.directory / staged_path).get_info():
                (self.directory / staged_path).move_to(self.directory / path)

    def _get_version_tokens(self, parts: list[Artifact], manifest: Manifest) -> dict[str, str]:
        """Return the version tokens of those `parts` that exist. Raise if an interrupted write left one incomplete."""
        files, version_tokens = self._list_files(part.path for part in parts), {}
        for part in parts:
            file_info = files.get(part.path)
            if part.path in manifest.version_tokens:
                version_tokens.update({part.path: manifest.version_tokens[part.path]} if file_info else {})
            elif file_info and is_part_unchanged(self.directory / part.path, file_info, part, ""):
                version_tokens[part.path] = file_info.content_token
            else:
                raise OutputError(
                    f"A write of {format_location(self.directory / posixpath.dirname(part.path))} was interrupted, and "
                    "its new files are incomplete. Write that partition again first."
                )
        return version_tokens

    def _resolve_conflict(
        self, other_id: str, conflicting_path: str, parts: dict[str, Artifact], manifest: Manifest, overwrite: bool
    ) -> set[str]:
        """Return all files of the task output `other_id`, which the commit of `parts` replaces.

        Raise unless `overwrite` is set and `parts` cover all its directories, so that no partial output remains.
        """
        metadata_directory = self.directory / TASK_OUTPUTS_DIRECTORY / other_id
        other_manifest = load_manifest(metadata_directory / MANIFEST_NAME)
        other_paths = {conflicting_path, *(part.path for part in (other_manifest.parts if other_manifest else ()))}
        is_covered = set(map(posixpath.dirname, other_paths)) <= set(map(posixpath.dirname, parts))
        if not (overwrite and is_covered):
            hint = " To replace that task's entire output once, pass --mrflow-overwrite." if is_covered else ""
            raise OutputError(
                f"The partition {format_location(self.directory / posixpath.dirname(conflicting_path))} belongs to "
                f"{other_manifest.display_name if other_manifest else 'another task'}, and {manifest.display_name} "
                "would also write "
                "it. Make each task write distinct partition directories, by filtering its records or adding a column "
                f"to partition_by.{hint}"
            )
        part_paths = {path for path in self._list_files(parts) if parse_task_output_id(path) == other_id}
        return part_paths | {f"{TASK_OUTPUTS_DIRECTORY}/{other_id}/{name}" for name in metadata_directory.list_files()}

    def _list_other_outputs(self) -> dict[str, dict[str, FileInfo]]:
        """Return the metadata files of every other task output, keyed by task output id and file name."""
        files_by_output: dict[str, dict[str, FileInfo]] = {}
        for path, file_info in (self.directory / TASK_OUTPUTS_DIRECTORY).list_files().items():
            output_id, _, name = path.partition("/")
            files_by_output.setdefault(output_id, {})[name] = file_info
        files_by_output.pop(self._output_id, None)
        return files_by_output

    def load_column_types(self) -> dict[str, str]:
        manifest = self._load_latest_other_manifest(overwrite=True)  # The commit reports a corrupt manifest.
        return manifest.column_types if manifest else {}

    def _load_latest_other_manifest(self, overwrite: bool) -> Manifest | None:
        commit_times = {
            output_id: files[SUCCESS_NAME].modified_time
            for output_id, files in self._list_other_outputs().items()
            if SUCCESS_NAME in files
        }
        output_ids = sorted(commit_times, key=commit_times.__getitem__, reverse=True)
        locations = (self.directory / TASK_OUTPUTS_DIRECTORY / output_id / MANIFEST_NAME for output_id in output_ids)
        manifests = (
            load_document(location, Manifest) if overwrite else load_manifest(location) for location in locations
        )
        return next((manifest for manifest in manifests if manifest and manifest.parts), None)

    def _validate_compatibility(self, manifest: Manifest, other: Manifest) -> None:
        """Raise if `manifest` and `other` differ in format, `partition_by` or the type of a column.

        Readers apply the first file's schema to all files, and may round the values of the others when casting.
        """
        if not other.parts or not manifest.parts:
            return
        properties, other_properties = _get_table_properties(manifest), _get_table_properties(other)
        for name, value in properties.items():
            if other_properties.get(name, value) != value:
                raise OutputError(
                    f"{manifest.display_name} would write {name} as {value}, but in {format_location(self.directory)} "
                    f"{other.display_name} wrote it as {other_properties[name]}. Use the same schema=, format and "
                    "partition_by in all tasks. To change the table, rerun all tasks, the first with "
                    "--mrflow-overwrite."
                )

    def _remove_success_marker(self) -> None:
        (self.directory / SUCCESS_NAME).remove()
        super()._remove_success_marker()

    def _write_success_marker(self) -> None:
        """Write the table's marker before the task's, because a complete task is not rerun after a crash."""
        if all(SUCCESS_NAME in files for files in self._list_other_outputs().values() if MANIFEST_NAME in files):
            (self.directory / SUCCESS_NAME).write(b"")
        super()._write_success_marker()


def _get_table_properties(manifest: Manifest) -> dict[str, str]:
    """Return the properties on which all tasks of a table must agree, keyed by their names in error messages."""
    column_types = {f"the column {name!r}": dtype for name, dtype in manifest.column_types.items()}
    partition_columns = ", ".join(column for column, _, _ in manifest.parts[0].partition_values)
    return {"the format": manifest.format, "partition_by": partition_columns, **column_types}
