"""The stored metadata of a step: its start record and its summary."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from mrflow.counters import FRAMEWORK, Counters, fill_missing_counters, sum_counters
from mrflow.filesystem.path import Location
from mrflow.storage.artifacts import Artifact
from mrflow.storage.commit_records import CommitRecord, ExecutionMetadata
from mrflow.storage.dependency_records import DependencyRecord
from mrflow.storage.layout import get_start_record_path, get_summary_path
from mrflow.storage.metadata_files import Document, load_document, save_document


class StepStartRecord(Document):
    """The paths of a step's planned commit records. It is written before any of them."""

    commit_record_paths: list[str] = msgspec.field(name="receipts")


class StepSummary(Document, omit_defaults=True):
    """The result of a step, written when all its partitions are committed and rebuildable from their commit records."""

    input_digests: list[str] = msgspec.field(name="inputs", default=[])  # One for each upstream step.
    digest: str = ""
    outputs: list[tuple[str, str]] = []  # The path and digest of each commit record of its result, in order.
    # Only the step's own commit records. `outputs` can also include reused ones of an upstream step.
    commit_record_paths: list[str] = msgspec.field(name="receipts", default=[])
    counters: Counters = {}
    # For the steps of a shuffle: the number of records that reducers must read, according to the counters so far.
    expected_record_count: int = msgspec.field(name="owed", default=0)
    # For a stage: the record count of each read of a shuffle, keyed by the shuffle's fingerprint.
    read_record_counts: dict[str, list[int]] = msgspec.field(name="delivered", default={})
    retained_count: int = msgspec.field(name="kept", default=0)  # The partitions that `keep_finished` retained.
    metadata: ExecutionMetadata = msgspec.field(name="notes", default_factory=ExecutionMetadata)
    # Those of its partitions and of all its transitive upstream steps.
    dependencies: list[DependencyRecord] = msgspec.field(name="observations", default=[])
    submitted_keys: list[str] = msgspec.field(name="sent_keys", default=[])  # For a sink: the keys of all its input.
    # The commit records that `outputs` references, once loaded. `save` omits them.
    output_commit_records: list[CommitRecord] = msgspec.field(name="output_receipts", default=[])

    @property
    def files(self) -> list[Artifact]:
        return [file for record in self.output_commit_records for file in record.files]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def record_count(self) -> int:
        return sum(file.record_count for file in self.files)

    def save(self, location: Location) -> None:
        save_document(location, msgspec.structs.replace(self, output_commit_records=[]))


def list_commit_record_paths(work_directory: Location, step_directory: str, fingerprint: str) -> list[str]:
    """Return the paths of a step's commit records, both existing and planned."""
    if summary := load_document(work_directory / get_summary_path(step_directory, fingerprint), StepSummary):
        return summary.commit_record_paths
    start_record = load_document(work_directory / get_start_record_path(step_directory, fingerprint), StepStartRecord)
    return start_record.commit_record_paths if start_record else []


def sum_job_counters(summaries: Iterable[StepSummary]) -> Counters:
    """Sum the counters of `summaries`. A shuffle's records count as reduce input once, however often they are read."""
    summaries = list(summaries)
    max_read_counts: dict[str, int] = {}
    for summary in summaries:
        for fingerprint, read_counts in summary.read_record_counts.items():
            max_read_counts[fingerprint] = max(max_read_counts.get(fingerprint, 0), *read_counts)
    counters = fill_missing_counters(sum_counters(summary.counters for summary in summaries))
    counters[FRAMEWORK]["REDUCE_INPUT_RECORDS"] = sum(max_read_counts.values())
    return counters
