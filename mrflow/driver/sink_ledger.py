"""The ledger of the input that a sink has sent.

Each split, block or bucket range that a sink reads has a key, and each commit record lists the keys that its
partition sent. An unchanged file is therefore skipped regardless of which other files are in its partition.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import compress

import msgspec

from mrflow.commit import garbage_collection
from mrflow.dependencies.resolver import DependencyResolver
from mrflow.driver.cache_lookup import find_changed_dependencies, refresh_dependencies
from mrflow.filesystem.path import Location
from mrflow.storage.commit_record_cache import load_commit_records
from mrflow.storage.commit_records import CommitRecord, ExecutionMetadata
from mrflow.storage.dependency_records import CODE_DEPENDENCY_TYPES, DependencyRecord
from mrflow.storage.layout import COMMIT_RECORD_SUFFIX, SUMMARY_SUFFIX, get_commit_record_path
from mrflow.storage.metadata_files import compute_digest, save_document
from mrflow.worker.partition_spec import Partition, PartitionInput, SplitsInput, StageSpec, UnionInput, UnionMember


def get_input_keys(partitions: list[Partition[StageSpec]]) -> set[str]:
    return {key for partition in partitions for key in partition.spec.input.get_all_keys()}


def record_submitted_keys(
    work_directory: Location, directory: str, keys: Collection[str], dependencies: list[DependencyRecord]
) -> None:
    """Write a commit record in `directory` for those of `keys` that no record there lists."""
    recorded_keys = {
        key for record in _load_records(work_directory, directory).values() for key in record.metadata.submitted_keys
    }
    if new_keys := sorted(set(keys) - recorded_keys):
        record = CommitRecord(
            path=get_commit_record_path(directory, compute_digest(new_keys)),
            files=[],
            counters={},
            read_record_counts={},
            metadata=ExecutionMetadata(submitted_keys=new_keys),
            bad_records=None,
            worker="",
            start_time=0,
            elapsed_seconds=0,
            cpu_seconds=0,
            dependencies=dependencies,
        )
        save_document(work_directory / record.path, record, durable=True)


def skip_submitted_input(
    work_directory: Location,
    directory: str,
    partitions: list[Partition[StageSpec]],
    protected_paths: Collection[str],
    previous_directories: Sequence[str] | None,
    resolver: DependencyResolver,
) -> tuple[list[Partition[StageSpec]], list[CommitRecord]]:
    """Return `partitions` without the input that has been sent, and the commit records of that input.

    Keys that are no longer in the input are dropped: new records may overwrite theirs, so they must be sent again if
    they reappear. `protected_paths` are the commit records of the step's other phases. `previous_directories` lists the
    step's directories under earlier code, or is None if `keep_finished` is not set.
    """
    current_keys = get_input_keys(partitions)
    valid_records: list[CommitRecord] = []
    for source_directory in [directory, *(previous_directories or ())]:
        records = _load_records(work_directory, source_directory)
        changes_by_path = find_changed_dependencies(records, resolver)
        for path, record in records.items():
            changes = changes_by_path.get(path, [])
            keys = [key for key in record.metadata.submitted_keys if key in current_keys]
            if not keys or any(
                previous_directories is None or dependency.type_tag not in CODE_DEPENDENCY_TYPES
                for dependency in changes
            ):
                continue
            updated_record = msgspec.structs.replace(
                refresh_dependencies(record, changes, resolver),
                path=f"{directory}/{path.rpartition('/')[2]}",
                metadata=ExecutionMetadata(submitted_keys=keys),
                is_retained=record.is_retained or source_directory != directory or bool(changes),
            )
            if updated_record != record:
                save_document(work_directory / updated_record.path, updated_record, durable=True)
            valid_records.append(updated_record)
            current_keys.difference_update(keys)
    valid_paths = {record.path for record in valid_records}
    existing_paths = {
        f"{directory}/{name}"
        for name in (work_directory / directory).list_files()
        if name.endswith((COMMIT_RECORD_SUFFIX, SUMMARY_SUFFIX))
    }
    garbage_collection.remove_files(work_directory, existing_paths - valid_paths - set(protected_paths))
    pending = []
    for partition in partitions:
        if unsent_input := _select_keys(partition.spec.input, current_keys):
            is_complete = unsent_input.get_all_keys() == partition.spec.input.get_all_keys()
            fingerprint = partition.fingerprint if is_complete else compute_digest(unsent_input.get_all_keys())
            while (
                get_commit_record_path(directory, fingerprint) in valid_paths
            ):  # In use by a record whose keys were pruned.
                fingerprint = compute_digest(fingerprint)
            pending.append(
                replace(partition, fingerprint=fingerprint, spec=replace(partition.spec, input=unsent_input))
            )
    return pending, valid_records


def _load_records(work_directory: Location, directory: str) -> dict[str, CommitRecord]:
    paths = sorted(
        f"{directory}/{name}"
        for name in (work_directory / directory).list_files()
        if name.endswith(COMMIT_RECORD_SUFFIX)
    )
    return {
        path: record for path, record in zip(paths, load_commit_records(work_directory, paths), strict=True) if record
    }


def _select_keys(input: PartitionInput, keys: set[str]) -> PartitionInput | None:
    """Return the part of `input` that has one of `keys`, or None if there is no such part."""
    if isinstance(input, UnionInput):
        members = [
            UnionMember(member.input_index, selected_input)
            for member in input.members
            if (selected_input := _select_keys(member.input, keys))
        ]
        return replace(input, members=members) if members else None
    mask = [key in keys for key in input.keys]
    if isinstance(input, SplitsInput) and any(mask):
        return replace(input, splits=list(compress(input.splits, mask)), keys=list(compress(input.keys, mask)))
    return input if any(mask) else None
