"""The removal of superseded and expired artifacts after a successful run."""

from __future__ import annotations

import time
from collections.abc import Collection

from mrflow.commit import garbage_collection
from mrflow.commit.journal import Journal
from mrflow.filesystem.path import Location


def remove_superseded_artifacts(work_directory: Location, journal: Journal, replaced_job_ids: Collection[str]) -> None:
    """Remove what neither the finished run of `journal` nor the run before it needs, nor any other job.

    The run has replaced outputs of the tasks `replaced_job_ids`, so their runs count as its earlier runs.
    """
    replaced_journals = [Journal.read(work_directory, job_id) for job_id in replaced_job_ids]
    replaced_journals = [other for other in replaced_journals if other.run_id and _is_disposable(other)]
    if replaced_journals:
        for other in replaced_journals:
            journal.adopt_earlier_runs(other)
        journal.write(work_directory)
        for other in replaced_journals:
            Journal.get_location(work_directory, other.job).remove()
    if journal.superseded_directories:
        files = garbage_collection.find_superseded_files(
            work_directory, journal.superseded_directories, journal.start_time
        )
        garbage_collection.remove_files(work_directory, files)
        journal.superseded_directories = []
        journal.write(work_directory)


def find_expired_journals(work_directory: Location, retention_seconds: float) -> list[Journal]:
    """Return the journals of the jobs that finished over `retention_seconds` ago, and still have artifacts."""
    deadline = time.time() - retention_seconds
    journals = garbage_collection.load_journals(work_directory)
    return [
        journal
        for journal in journals
        if journal.state == "done" and journal.end_time < deadline and journal.list_directories()
    ]


def remove_expired_artifacts(work_directory: Location, retention_seconds: float) -> None:
    """Remove the artifacts of the jobs that finished over `retention_seconds` ago, unless another job needs them."""
    if expired := find_expired_journals(work_directory, retention_seconds):
        directories = {directory for journal in expired for directory in journal.list_directories()}
        files = garbage_collection.find_superseded_files(work_directory, directories, time.time(), expired)
        garbage_collection.remove_files(work_directory, files)
        for journal in expired:
            if Journal.read(work_directory, journal.job) == journal:  # Otherwise its job has just started again.
                journal.is_expired, journal.previous_run, journal.superseded_directories = True, [], []
                journal.write(work_directory)


def _is_disposable(journal: Journal) -> bool:
    """Return True unless the job is running, or has a sink, whose ledger the journal locates."""
    return journal.state == "done" and not any(entry.has_side_effects for entry in journal.steps.values())
