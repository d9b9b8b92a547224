"""The manifest of an output: the job, code and inputs that produced it, and the files that mrflow owns."""

from __future__ import annotations

import re

import msgspec
from msgspec.structs import replace

from mrflow.counters import Counters
from mrflow.errors import CorruptManifestError
from mrflow.filesystem.path import Location
from mrflow.storage.artifacts import Artifact
from mrflow.storage.dependency_records import DependencyRecord
from mrflow.storage.metadata_files import Document, compute_digest, load_document

PART_NAME_PATTERN = re.compile(r"part-\d{5,}[-.].*")
MANIFEST_NAME = "_mrflow.json"
SUCCESS_NAME = "_SUCCESS"
COUNTERS_NAME = "_counters.json"
BAD_RECORDS_NAME = "_bad_records.jsonl"
# In a shared table, each task stores those four files in a subdirectory of this one, named by its task output ID.
TASK_OUTPUTS_DIRECTORY = "_mrflow"
_SHARED_TABLE_PART_PATTERN = re.compile(r"(?:^|/)part-[\d-]+-task([0-9a-f]{12})\.[^/]+$")


class SinkRecord(Document):
    """The input that one `foreach_partition` call has submitted. The record outlives the artifacts."""

    branches: list[tuple[str, str]]  # Exact and unordered digests of its code, as in `LogicalFingerprint.branches`.
    # The digest of the file patterns that the sink reads.
    patterns_digest: str = msgspec.field(name="patterns")
    # The digests of its code and input. None once the sink has started to submit different input.
    fingerprint: tuple[str, str] | None
    # One key per split, block or bucket range.
    submitted_keys: list[str] = msgspec.field(name="sent_keys")
    dependencies: list[DependencyRecord] = msgspec.field(name="observations")


class Manifest(Document):
    """The provenance and the file list of one output. A legacy manifest is one without logical fingerprints."""

    job: str  # The task ID.
    fingerprint: str  # The fingerprint of the step that wrote the parts. Empty during publishing, and if invalidated.
    format: str
    parts: list[Artifact]  # Their paths are relative to the output directory.
    counters: Counters
    sources: dict[str, str]  # The digest of the files of each input pattern.
    actions: list[str]  # The physical fingerprints of the actions that `flow()` ran.
    # The digest of the entire job. It is compared if an input or the result of an action has been deleted.
    code_digest: str = msgspec.field(name="code")
    # The number of partitions that older code computed and `keep_finished` retained.
    retained_partition_count: int = msgspec.field(name="kept_finished")
    # The digest of the code that produced the records.
    lineage_digest: str = msgspec.field(default="", name="lineage")
    # Set for `records` output that is hash-partitioned by key.
    bucket_count: int = msgspec.field(default=0, name="buckets")
    partition_count: int | None = msgspec.field(default=None, name="partitions")
    # Whether `csv` parts have a header row.
    has_header: bool = msgspec.field(default=False, name="header")
    # During publishing: the files of the previous output, which may still exist.
    previous_files: list[str] = msgspec.field(default=[], name="owned")
    # The dependencies of all steps that contributed to the records.
    dependencies: list[DependencyRecord] = msgspec.field(default=[], name="observations")
    # The dependencies of `flow()`. They are compared if `flow()` cannot run to completion.
    flow_dependencies: list[DependencyRecord] = msgspec.field(default=[], name="flow_observations")
    sources_with_options: list[str] = []  # The sources that cannot be listed without storage options.
    # The version token of each part at the time of publishing.
    version_tokens: dict[str, str] = msgspec.field(default={}, name="stamps")
    # The job's name in messages.
    display_name: str = msgspec.field(default="", name="title")
    module: str = ""
    run_id: str = msgspec.field(default="", name="run")
    # The start time of that run.
    start_time: float = msgspec.field(default=0, name="started")
    table_schema: str = ""  # The schema of a table in `records` output.
    # The columns by which that table is hash-partitioned into buckets.
    hash_columns: list[str] = msgspec.field(default=[], name="hashed_by")
    # The dtype of each column, if the parts store dtypes. It must be equal for all tasks that share a table.
    column_types: dict[str, str] = msgspec.field(default={}, name="types")
    # The digest of the bytes that the write step produced.
    result_digest: str = msgspec.field(default="", name="result")
    # The exact and the unordered logical fingerprint. Empty while a sink submits different input.
    # None in a legacy manifest, which mrflow wrote up to commit d5accb4.
    logical_fingerprints: list[str] | None = msgspec.field(default=None, name="logical")
    checkpoints: list[str] = []  # The unordered logical fingerprint of each result that `flow()` computed.
    # By the ID of each required task: the unordered logical fingerprints of its outputs, if it is a job.
    required_tasks: dict[str, list[str]] = {}
    table_version: int | None = None  # `TABLE_VERSION`, if the records depend on a table.
    sinks: list[SinkRecord] = []
    # During publishing: the temporary path of each file whose rename is pending.
    staged_paths: dict[str, str] = msgspec.field(default={}, name="staged")

    def has_same_data(self, other: Manifest) -> bool:
        identity = self.job, self.fingerprint, self.result_digest, self.counters
        return identity == (other.job, other.fingerprint, other.result_digest, other.counters)

    def replace_provenance(self, new_manifest: Manifest) -> Manifest:
        """Return `new_manifest`, from a later run with identical data, with the file metadata of this manifest."""
        return replace(
            new_manifest,
            parts=self.parts,
            version_tokens=self.version_tokens,
            bucket_count=self.bucket_count,
            partition_count=self.partition_count,
            has_header=self.has_header,
            table_schema=self.table_schema,
            hash_columns=self.hash_columns,
            column_types=self.column_types,
        )


def load_manifest(location: Location) -> Manifest | None:
    """Return the manifest at `location`, or None if there is no such file. Raise if the file is corrupt."""
    manifest = load_document(location, Manifest)
    # Load again if the file exists, because another process may have created it after the first load.
    if manifest is None and location.get_info() and not (manifest := load_document(location, Manifest)):
        raise CorruptManifestError(
            f"The manifest {location.url} is corrupt, so mrflow cannot determine which files it may replace. "
            "Restore it from a backup, or delete the output. To replace a job's output anyway, "
            "pass --mrflow-overwrite."
        )
    return manifest


def make_task_output_id(task_id: str, partition_depth: int) -> str:
    """Return the ID of the output of `task_id` in a shared table.

    Its first hexadecimal digit is `partition_depth`, the number of `column=value` directories above a part.
    """
    return f"{partition_depth:x}{compute_digest(task_id)[:11]}"


def get_table_path(part_path: str, task_output_id: str) -> str:
    return part_path.rsplit("/", int(task_output_id[0], 16) + 1)[0]


def parse_task_output_id(path: str) -> str | None:
    """Return the task output ID in `path`, or None if `path` is not a part of a shared table."""
    match = _SHARED_TABLE_PART_PATTERN.search(path)
    return match[1] if match else None
