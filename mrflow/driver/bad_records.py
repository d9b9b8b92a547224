"""Enforcement of `max_bad_records`, which applies to the job as a whole."""

import json

from mrflow.commit.step_metadata import StepSummary
from mrflow.config import Settings
from mrflow.counters import get_framework_counter
from mrflow.errors import CorruptArtifactError, StepError, format_count, truncated_repr
from mrflow.filesystem.path import Location
from mrflow.storage.artifacts import verify_artifact
from mrflow.storage.commit_record_cache import load_commit_records
from mrflow.storage.commit_records import CommitRecord


def count_skipped_records(summaries: list[StepSummary]) -> int:
    return sum(get_framework_counter(summary.counters, "MAP_SKIPPED_RECORDS") for summary in summaries)


def load_commits_with_bad_records(work_directory: Location, summaries: list[StepSummary]) -> list[CommitRecord]:
    """Return the commit records of the partitions that skipped records, after verifying their bad-record files."""
    paths = [path for summary in summaries if count_skipped_records([summary]) for path in summary.commit_record_paths]
    commit_records = []
    for path, commit_record in zip(paths, load_commit_records(work_directory, paths), strict=True):
        if commit_record is None:
            raise CorruptArtifactError(path)
        if commit_record.bad_records:
            verify_artifact(work_directory, commit_record.bad_records)
            commit_records.append(commit_record)
    return commit_records


def make_bad_record_limit_error(
    job_name: str, settings: Settings, skipped_count: int, commit_record: CommitRecord
) -> StepError:
    assert commit_record.bad_records
    first_entry = json.loads((settings.work_dir / commit_record.bad_records.path).read().partition(b"\n")[0])
    location_prefix = f"{first_entry['file']}, line {first_entry['line']}: " if first_entry["file"] else ""
    return StepError(
        f"{job_name}: {format_count(skipped_count, 'bad record')}, and max_bad_records is "
        f"{settings.max_bad_records:,}. "
        f"First bad record:\n  {location_prefix}{truncated_repr(first_entry['record'])}\n  {first_entry['error']}\n"
        "Fix the records or increase --mrflow-max-bad-records, and run the same command."
    )
