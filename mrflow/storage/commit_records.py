"""Commit records. A partition is committed by writing its record after its data files, and the first writer wins."""

from __future__ import annotations

import msgspec

from mrflow.counters import Counters
from mrflow.filesystem.path import Location
from mrflow.storage.artifacts import Artifact
from mrflow.storage.dependency_records import DependencyRecord
from mrflow.storage.metadata_files import Document, compute_digest, load_document, save_document


class ExecutionMetadata(Document, omit_defaults=True):
    """Runtime statistics and flags of a partition or step, for downstream steps and CLI commands."""

    hot_keys: dict[str, int] = {}  # The estimated record count of each hot key.
    # The combiner did not reduce the data size, so the merges skip it.
    is_combiner_ineffective: bool = msgspec.field(default=False, name="combining_is_futile")
    # CSV splits only: whether the split ends inside quotes if it starts outside quotes, and if it starts inside.
    ends_in_quotes: list[bool] = msgspec.field(default=[], name="ends_quoted")
    is_partial: bool = msgspec.field(default=False, name="partial")  # The step stopped at its record limit.
    is_extra_pass: bool = False  # The partition reread its step's input or result, before or after the stage.
    reducer_costs: list[int] = msgspec.field(default=[], name="reducer_weights")
    bucket_costs: list[int] = []  # Shuffles with wide blocks only.
    key_sketch: bytes = b""  # Shuffles with a combiner only: a sketch of the block's distinct keys.
    # The digests of the files that the partition read past the prefix that its fingerprint covers.
    whole_file_digests: list[str] = []
    # Sinks only: the keys of the input that the partition submitted.
    submitted_keys: list[str] = msgspec.field(default=[], name="sent_keys")


class CommitRecord(Document):
    """The data files, counters, timings and dependencies of a committed partition."""

    path: str
    files: list[Artifact]
    counters: Counters
    # The number of records read from each shuffled input of the stage, for the record count invariant.
    read_record_counts: dict[str, int] = msgspec.field(name="records_read")
    metadata: ExecutionMetadata = msgspec.field(name="notes")
    bad_records: Artifact | None
    worker: str
    start_time: float = msgspec.field(name="started")
    elapsed_seconds: float = msgspec.field(name="seconds")
    cpu_seconds: float
    # Older code computed the partition, and `keep_finished` retained it.
    is_retained: bool = msgspec.field(default=False, name="kept")
    # The record is valid only while these are unchanged.
    dependencies: list[DependencyRecord] = msgspec.field(default=[], name="observations")
    run_id: str = msgspec.field(default="", name="run")

    def compute_data_digest(self) -> str:
        """Return a digest that is equal for two commit records if and only if their data is equal."""
        return compute_digest([(file.checksum, file.index, file.partition_values) for file in self.files])

    def list_artifacts(self) -> list[Artifact]:
        return [*self.files, *filter(None, [self.bad_records])]


def publish_commit_record(root: Location, record: CommitRecord, *, durable: bool) -> CommitRecord:
    """Commit a partition by creating `record` under `root`, and return the committed record.

    If another attempt committed first, delete the files of `record` and return the other attempt's record.
    """
    location = root / record.path
    while True:
        try:
            save_document(location, record, exclusive=True, durable=durable)
        except FileExistsError:
            existing = load_document(location, CommitRecord)
            if existing is None:
                location.remove()
                continue
            if not record.is_retained:
                for path in {file.path for file in record.list_artifacts()} - {
                    file.path for file in existing.list_artifacts()
                }:
                    (root / path).remove()
            return existing
        return record
