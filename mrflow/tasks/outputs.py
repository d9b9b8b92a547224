"""The common interface of a job's outputs, and its implementations for a dataset directory and a single file."""

from __future__ import annotations

import io
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import luigi
import msgspec

from mrflow.commit import output_committer
from mrflow.commit.output_committer import OutputCommitter
from mrflow.commit.partition_committer import PartitionCommitter
from mrflow.errors import CallSite, OutputError, UsageError
from mrflow.filesystem.path import Location
from mrflow.filesystem.remote_map import RemoteMapperFactory
from mrflow.formats import FORMATS_WITH_SCHEMAS, create_writer
from mrflow.formats.csv.writer import has_header
from mrflow.formats.file_listing import format_location
from mrflow.formats.options import WriteOptions
from mrflow.plan import physical as ops
from mrflow.plan.physical import Operation
from mrflow.storage.artifacts import Artifact, compute_checksum
from mrflow.storage.lock import lock_directory
from mrflow.storage.manifest import BAD_RECORDS_NAME, MANIFEST_NAME, SUCCESS_NAME, Manifest, load_manifest
from mrflow.storage.metadata_files import compute_digest, load_document, save_document
from mrflow.tasks.ownership import OutputClaim
from mrflow.tasks.targets import DatasetTarget, get_file_write_options, get_target_location

WriteFactory = Callable[..., Operation]  # Creates the `Write` operation for a dataset or a table.
SchemaProvider = Callable[[], str]  # Returns the serialized schema propagated from the sources, which it must read.


@dataclass
class PublishRequest:
    """The result of a finished write step, to be published to one output."""

    write_operation: Operation
    partition_files: list[list[Artifact]]
    manifest: Manifest
    bad_records: list[Artifact]
    remote_mapper_factory: RemoteMapperFactory


class Output(ABC):
    """One target of a job's `output()`, with its manifest. `root` is the work directory."""

    write_options: WriteOptions
    is_directory = False
    allow_overwrite = False
    manifest_location: Location
    bad_records_location: Location

    def __init__(self, target: Any, root: Location) -> None:
        self.target, self.root = target, root
        self.location = get_target_location(target)
        if self.location:
            self.location.require_writable("an output")

    def __str__(self) -> str:
        return format_location(self.location) if self.location else str(self.target)

    @property
    def format(self) -> str:
        return self.write_options.format

    def get_logical_options(self) -> list[object]:
        """Return the options of the target that affect its files."""
        options, is_single_file = self.write_options, getattr(self.target, "single_file", False)
        return [
            options.format,
            options.compression,
            options.partition_by,
            options.schema,
            options.part_size,
            is_single_file,
        ]

    def exists(self) -> bool:
        return bool(self.target.exists())

    def list_written_locations(self) -> list[Location]:
        """Return what publishing changes, on which the job must not depend."""
        return [self.location] if self.location else []

    def prepare_result(self, result: Any, fingerprint: str) -> Any:
        """Return the dataset or table to write for the flow's `result`, which has the logical `fingerprint`."""
        return result

    def list_live_parts(self, manifest: Manifest) -> list[Artifact]:
        """Return the parts of `manifest` that must still exist."""
        return manifest.parts

    def build_sink(
        self,
        last_operation: Operation,
        make_write: WriteFactory,
        get_source_schema: SchemaProvider,
        has_keys: bool = True,
    ) -> Operation:
        """Return the root operation of the stage that writes the records of `last_operation`."""
        return make_write(
            call=CallSite("write_file"),
            inputs=(last_operation,),
            write_options=self._resolve_write_options(get_source_schema),
        )

    def _resolve_write_options(self, get_source_schema: SchemaProvider) -> WriteOptions:
        if self.format != "parquet" or self.write_options.is_schema_declared:
            return self.write_options
        return replace(self.write_options, schema=get_source_schema())

    @abstractmethod
    def load_complete_manifest(self) -> Manifest | None:
        """Return the manifest if the output exists and is complete, or else None."""

    @abstractmethod
    def validate_existing_files(self) -> None:
        """Raise if publishing would replace files that mrflow did not write."""

    @abstractmethod
    def publish_result(self, request: PublishRequest, claim: OutputClaim) -> Manifest | None:
        """Publish `request`, and return the manifest that it replaces."""

    def load_stored_manifest(self) -> Manifest | None:
        """Return the manifest, even if the output is incomplete."""
        return load_document(self.manifest_location, Manifest)

    def load_replaced_manifest(self, claim: OutputClaim) -> Manifest | None:
        """Return the manifest that publishing would replace. Raise if it is corrupt, unless `claim` may overwrite."""
        manifest = self.load_stored_manifest()
        if manifest is None and not claim.allow_overwrite and (self.is_directory or self.target.exists()):
            return load_manifest(self.manifest_location)
        return manifest

    def was_published(self) -> bool:
        """Return True if the output was complete when mrflow last changed it."""
        manifest = load_document(self.manifest_location, Manifest)
        return bool(
            manifest and manifest.fingerprint and (manifest.logical_fingerprints != [] or not self.is_directory)
        )

    def mark_outdated(self, manifest: Manifest) -> None:
        """Save `manifest` so that the job is incomplete, although the output stays readable."""
        save_document(self.manifest_location, msgspec.structs.replace(manifest, logical_fingerprints=[]), durable=True)

    def invalidate_manifest(self) -> None:
        if manifest := load_document(self.manifest_location, Manifest):
            save_document(
                self.manifest_location, msgspec.structs.replace(manifest, fingerprint="", sinks=[]), durable=True
            )


class TableTarget(luigi.Target):
    """The target of a Delta or Iceberg table. Its implementations are in `api`, because a merge uses `Table`."""

    path: str

    @abstractmethod
    def _create_output(self, job: luigi.Task, root: Location) -> Output: ...

    @abstractmethod
    def _scan_table(self) -> Any: ...

    @abstractmethod
    def read(self) -> Iterator[Any]: ...


class _LockedOutput(Output):
    """An output of plain files, which one publisher at a time replaces."""

    _lock_directory: Location

    @abstractmethod
    def _write_files(self, request: PublishRequest, overwrite: bool) -> None:
        """Replace the existing output with the files in `request`. The caller must hold the output lock."""

    def publish_result(self, request: PublishRequest, claim: OutputClaim) -> Manifest | None:
        """Files with identical data are not rewritten, because another run may be reading them."""
        new_manifest = request.manifest
        with lock_directory(self._lock_directory):
            stored_manifest = self.load_replaced_manifest(claim)
            claim.validate_replacement(stored_manifest, new_manifest)
            if stored_manifest and stored_manifest.has_same_data(new_manifest) and self.load_complete_manifest():
                save_document(self.manifest_location, stored_manifest.replace_provenance(new_manifest), durable=True)
            else:
                if stored_manifest and stored_manifest.sinks:
                    # Without this, a crash would be mistaken for a marker that the user deleted.
                    self.mark_outdated(stored_manifest)
                self._write_files(request, claim.allow_overwrite)
        return stored_manifest


class _DirectoryOutput(_LockedOutput):
    is_directory = True
    location: Location

    def __init__(self, target: DatasetTarget, root: Location, job: luigi.Task) -> None:
        super().__init__(target, root)
        self.write_options, self.allow_overwrite = target.layout, target.replace == "all"
        self._lock_directory = self.location
        is_script = job.task_namespace == "mrflow"  # All script writes to one path share a task ID.
        is_shared = target.replace == "partitions"
        self._committer = (
            PartitionCommitter(self.location, job.task_id, len(target.partition_by), is_script)
            if is_shared
            else OutputCommitter(self.location)
        )
        self.manifest_location, self.bad_records_location = map(
            self._committer.get_metadata_location, [MANIFEST_NAME, BAD_RECORDS_NAME]
        )

    def exists(self) -> bool:
        return self._committer.get_metadata_location(SUCCESS_NAME).get_info() is not None

    def build_sink(
        self,
        last_operation: Operation,
        make_write: WriteFactory,
        get_source_schema: SchemaProvider,
        has_keys: bool = True,
    ) -> Operation:
        if self.target.single_file:
            persisted = ops.Persist(
                call=CallSite("single_file"), inputs=(last_operation,), partitioner=last_operation.key_partitioner
            )
            last_operation = ops.Coalesce(call=CallSite("coalesce"), inputs=(persisted,), partitions=1)
        can_preserve_buckets = self.write_options == WriteOptions("records")
        is_hashed = (
            has_keys and last_operation.key_partitioner is not None and last_operation.key_partitioner.scheme == "hash"
        )
        infers_types = self.format == "parquet" and not self.write_options.is_schema_declared
        committer = self._committer if infers_types and isinstance(self._committer, PartitionCommitter) else None
        return make_write(
            call=CallSite(f"write_{self.format}"),
            fallback_types=committer and committer.load_column_types(),
            inputs=(last_operation,),
            partitioner=last_operation.key_partitioner if can_preserve_buckets and is_hashed else None,
            write_options=self._resolve_write_options(get_source_schema),
        )

    def load_complete_manifest(self) -> Manifest | None:
        return self._committer.load_verified_manifest()

    def validate_existing_files(self) -> None:
        self._committer.list_owned_files()

    def _write_files(self, request: PublishRequest, overwrite: bool) -> None:
        operation, manifest = request.write_operation, request.manifest
        assert isinstance(operation, ops.Write)
        operation.update_manifest(manifest)
        writer = create_writer(operation.write_options)
        parts = self._committer.assign_part_paths(
            request.partition_files,
            writer.suffix,
            sequential=bool(self.write_options.part_size or self.write_options.partition_by),
        )
        is_empty = not any(part.record_count or part.columns for part in parts.values())
        if is_empty and self.format in FORMATS_WITH_SCHEMAS and not operation.has_known_schema:
            parts = {}  # Other tools reject a file that has no columns.
        manifest.has_header = self.format == "csv" and any(has_header(part.columns) for part in parts.values())
        manifest.column_types = writer.get_column_types(next((part.columns for part in parts.values()), ""))
        self._committer.commit_output(
            self.root, parts, manifest, request.bad_records, overwrite, request.remote_mapper_factory
        )


class _FileOutput(_LockedOutput):
    """A single file. Its manifest is a hidden sibling file, or is in the work directory if fsspec has no access."""

    def __init__(self, target: Any, root: Location) -> None:
        super().__init__(target, root)
        self.write_options = get_file_write_options(target)
        base_location = self.location or root / "outputs" / compute_digest(type(target).__name__, target.path)
        self.manifest_location = base_location.parent / f".{base_location.name}.mrflow.json"
        self.bad_records_location = base_location.parent / f"_{base_location.name}{BAD_RECORDS_NAME}"
        self._lock_directory = base_location.parent

    def load_stored_manifest(self) -> Manifest | None:
        """Return the manifest, or None if the output file has been deleted, which makes the manifest obsolete."""
        return super().load_stored_manifest() if self.target.exists() else None

    def load_complete_manifest(self) -> Manifest | None:
        if (manifest := self.load_stored_manifest()) is None or self.location is None:
            return manifest
        info = self.location.get_info()
        if info is None or len(manifest.parts) != 1:
            return None
        (part,) = manifest.parts
        version_token = manifest.version_tokens.get(
            part.path, info.content_token
        )  # Format 1 has no version token or checksum.
        return manifest if output_committer.is_part_unchanged(self.location, info, part, version_token) else None

    def validate_existing_files(self) -> None:
        if self.target.exists() and not self.manifest_location.get_info():
            raise OutputError(
                f"The output {self} exists, and mrflow did not write it. Move it, or choose another output path."
            )

    def _write_files(self, request: PublishRequest, overwrite: bool) -> None:
        self.validate_existing_files()
        manifest, bad_record_files = request.manifest, request.bad_records
        previous_manifest = load_document(self.manifest_location, Manifest) or manifest
        save_document(self.manifest_location, msgspec.structs.replace(previous_manifest, fingerprint=""), durable=True)
        with self.target.open("w") as sink:
            for part in (file for files in request.partition_files for file in files):
                with (self.root / part.path).open() as source:
                    is_text = isinstance(sink, io.TextIOBase)
                    if is_text and self.format != "parquet" and not self.write_options.compression:
                        shutil.copyfileobj(io.TextIOWrapper(source, "utf-8", newline=""), sink)
                    else:
                        shutil.copyfileobj(source, sink.buffer if is_text else sink)
        self.bad_records_location.remove()
        if bad_record_files:
            output_committer.concatenate_files(self.root, bad_record_files, self.bad_records_location)
        if self.location and (info := self.location.get_info()):
            manifest.parts = [Artifact(path="", size=info.size, checksum=compute_checksum(self.location))]
            manifest.version_tokens = {"": info.content_token}
        save_document(self.manifest_location, manifest, durable=True)


def get_job_outputs(job: luigi.Task, root: Location) -> dict[Any, Output]:
    """Return the outputs of `job` by name. If `output()` returns a single target, its name is None."""
    targets = job.output()
    outputs: dict[Any, Output] = {}
    for name, target in (targets if isinstance(targets, dict) and targets else {None: targets}).items():
        if isinstance(target, TableTarget):
            outputs[name] = target._create_output(job, root)
        elif isinstance(target, DatasetTarget):
            outputs[name] = _DirectoryOutput(target, root, job)
        elif isinstance(target, luigi.target.FileSystemTarget):
            outputs[name] = _FileOutput(target, root)
        else:
            raise UsageError(
                f"{job.task_family}.output() must return a DatasetTarget, a Luigi file target, or a dict of them, "
                f"but returned {target!r}. A DeltaTarget or an IcebergTarget works too."
            )
    return outputs


def validate_no_overlap(
    outputs: list[Output], inputs: list[Location], files: list[Location], work_dir: Location
) -> None:
    """Raise `OutputError` if `outputs`, the patterns in `inputs` and `work_dir` overlap.

    An output must not contain one of the input `files`, another output or `work_dir`, and no input pattern may match
    an output or `work_dir`.
    """
    for pattern in inputs:
        if not work_dir.name.startswith((".", "_")) and pattern.contains_location(work_dir / "steps"):
            raise OutputError(
                f"The input {format_location(pattern)} includes the work_dir {format_location(work_dir)}. "
                "Set --mrflow-work-dir to a path outside the input."
            )
    for output in outputs:
        if (location := output.location) is None:
            continue
        other_locations = [other.location for other in outputs if other is not output and other.location]
        prefix = location.get_canonical_url() + "/"
        for nested in (
            path for path in [*files, *other_locations, work_dir] if (path.get_canonical_url() + "/").startswith(prefix)
        ):
            raise OutputError(
                f"The output {output} contains {format_location(nested)}, which the job requires. "
                "Choose another output path."
            )
        written_location = location / "part-00000" if isinstance(output, _DirectoryOutput) else location
        for pattern in inputs:
            if pattern.contains_location(written_location) and not location.name.startswith((".", "_")):
                raise OutputError(
                    f"The output {output} would be read as part of {format_location(pattern)}. "
                    "Choose an output path outside that input."
                )
