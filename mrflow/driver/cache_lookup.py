"""Lookup and validation of the commit records of a step's partitions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from mrflow.dependencies.resolver import DependencyResolver
from mrflow.filesystem.path import Location
from mrflow.storage.commit_record_cache import load_commit_records
from mrflow.storage.commit_records import CommitRecord
from mrflow.storage.dependency_records import (
    CODE_DEPENDENCY_TYPES,
    DependencyRecord,
    get_written_paths,
    is_written_path,
)
from mrflow.worker.partition_spec import Partition, SpecT


@dataclass
class CacheLookupResult:
    """Commit records by validity. Each key is the partition's commit record path under the current code."""

    valid: dict[str, CommitRecord] = field(default_factory=dict)
    retained: dict[str, CommitRecord] = field(default_factory=dict)  # From older code, for `keep_finished` to publish.
    stale: dict[str, list[DependencyRecord]] = field(default_factory=dict)  # The values are the changed dependencies.


def find_commit_records(
    work_directory: Location,
    partitions: list[Partition[SpecT]],
    step_directory: str,
    previous_directories: Sequence[str] | None,
    resolver: DependencyResolver,
) -> CacheLookupResult:
    """Load the commit records of `partitions` and classify them by validity.

    `previous_directories` lists the step's directories under earlier code, or is None if `keep_finished` is not set.
    """
    result = CacheLookupResult()
    for directory in [step_directory, *(previous_directories or ())]:
        reusable_paths = result.valid.keys() | result.retained.keys()
        pending = [
            partition
            for partition in partitions
            if partition.get_commit_record_path(step_directory) not in reusable_paths
        ]
        loaded_records = load_commit_records(
            work_directory, [partition.get_commit_record_path(directory) for partition in pending]
        )
        records_by_path = {}
        for partition, record in zip(pending, loaded_records, strict=True):
            path = partition.get_commit_record_path(step_directory)
            if record and _has_same_files(record, partition):
                records_by_path[path] = record
            elif record and directory == step_directory:
                result.stale[path] = []
        changes_by_path = find_changed_dependencies(records_by_path, resolver)
        for path, commit_record in records_by_path.items():
            changes = changes_by_path.get(path, [])
            if directory == step_directory and not changes:
                result.valid[path] = commit_record
            elif previous_directories is not None and all(
                dependency.type_tag in CODE_DEPENDENCY_TYPES for dependency in changes
            ):
                refreshed_record = refresh_dependencies(commit_record, changes, resolver)
                result.retained[path] = replace(refreshed_record, path=path, is_retained=True)
            if directory == step_directory and changes:
                result.stale[path] = changes
    return result


def _has_same_files(record: CommitRecord, partition: Partition[SpecT]) -> bool:
    digests = record.metadata.whole_file_digests
    return not digests or {split.file.digest for split in partition.list_splits()}.issuperset(digests)


def find_changed_dependencies(
    records_by_path: dict[str, CommitRecord], resolver: DependencyResolver
) -> dict[str, list[DependencyRecord]]:
    """Return the changed dependencies of each commit record that has any, ignoring paths that the partitions wrote."""
    dependencies = {dependency for record in records_by_path.values() for dependency in record.dependencies}
    output_paths = get_written_paths(dependencies)
    changes = set(
        resolver.find_changed_records(
            dependency for dependency in dependencies if not is_written_path(dependency, output_paths)
        )
    )
    return {
        path: [dependency for dependency in record.dependencies if dependency in changes]
        for path, record in records_by_path.items()
        if not changes.isdisjoint(record.dependencies)
    }


def refresh_dependencies(
    commit_record: CommitRecord, dependencies: list[DependencyRecord], resolver: DependencyResolver
) -> CommitRecord:
    """Return a copy of `commit_record` in which `dependencies` have their current state, not the recorded one."""
    refreshed_dependencies = [
        resolver.create_record(dependency.type_tag, dependency.name) if dependency in dependencies else dependency
        for dependency in commit_record.dependencies
    ]
    return replace(commit_record, dependencies=refreshed_dependencies)
