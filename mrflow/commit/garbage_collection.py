"""Deletion of artifacts. Only files under the work directory with names that mrflow generates are ever deleted."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Iterable
from functools import cache
from itertools import chain

from mrflow.commit.journal import Journal, JournalEntry
from mrflow.commit.step_metadata import list_commit_record_paths
from mrflow.errors import MrflowError
from mrflow.filesystem.path import Location
from mrflow.plan.steps import INPUT_FILES
from mrflow.storage.commit_record_cache import load_commit_records
from mrflow.storage.layout import (
    COMMIT_RECORD_SUFFIX,
    RECORD_CACHE_NAME,
    SUMMARY_SUFFIX,
    get_start_record_path,
    get_summary_path,
    to_commit_record_path,
)
from mrflow.storage.lock import OwnerProcess
from mrflow.storage.metadata_files import load_document

_ARTIFACT_PATTERN = re.compile(
    r"(scratch/[0-9a-f]{32}/)?(steps/[a-z]+-|calls/)[0-9a-f]{24}/[^/]+|scratch/[0-9a-f]{32}/owner.json"
)
_STAGED_INPUT_PATTERN = re.compile(r"inputs/[0-9a-f]{32}/[^/]+$")
_inactive_journal_versions: set[tuple[object, str]] = set()


def load_journals(work_directory: Location) -> list[Journal]:
    """Return the journals of all jobs. Raise if one is corrupt, as the artifacts that it references are unknown."""
    jobs_directory = work_directory / "jobs"

    def load_journal(name: str) -> Journal:
        if (journal := load_document(jobs_directory / name, Journal)) is None:
            raise MrflowError(f"The journal {jobs_directory / name} is corrupt. Rerun its job, or delete the file.")
        return journal

    return work_directory.parallel_map(
        load_journal, sorted(name for name in jobs_directory.list_files() if name.endswith(".json"))
    )


def load_running_journals(work_directory: Location) -> list[Journal]:
    """Return the journals of the running jobs. The journal of a job that has ended is reread only if it changes."""
    journals = []
    for name, file_info in (work_directory / "jobs").list_files().items():
        location = work_directory / "jobs" / name
        if (location.identity, file_info.version_token) not in _inactive_journal_versions and name.endswith(".json"):
            if (journal := load_document(location, Journal)) and journal.is_running:
                journals.append(journal)
            elif file_info.has_stable_version(time.time()):
                _inactive_journal_versions.add((location.identity, file_info.version_token))
    return journals


def list_step_files(work_directory: Location, steps: Iterable[tuple[str, str]]) -> list[str]:
    """Return the paths of all files of `steps`, each of which is a directory and a fingerprint."""
    steps = list(dict.fromkeys(steps))
    path_lists = work_directory.parallel_map(lambda step: list_commit_record_paths(work_directory, *step), steps)
    record_paths = list(dict.fromkeys(chain.from_iterable(path_lists)))
    records = filter(None, load_commit_records(work_directory, record_paths))
    return [
        *(get_path(*step) for step in steps for get_path in (get_summary_path, get_start_record_path)),
        *dict.fromkeys(f"{directory}/{RECORD_CACHE_NAME}" for directory, _ in steps),
        *record_paths,
        *(file.path for record in records for file in record.list_artifacts()),
    ]


def remove_files(root: Location, paths: Collection[str]) -> None:
    """Delete `paths` under `root`, summaries and commit records first, so that a crash leaves no dangling reference."""
    remaining_paths = set(paths)
    for suffix in SUMMARY_SUFFIX, COMMIT_RECORD_SUFFIX, "":
        matching_paths = {path for path in remaining_paths if path.endswith(suffix)}
        root.parallel_map(lambda path: (root / path).remove(), matching_paths)
        remaining_paths -= matching_paths
    root.remove_empty_parents(paths)


def remove_steps(
    work_directory: Location, entries: Iterable[JournalEntry], protected_journals: Iterable[Journal] = ()
) -> None:
    """Delete the artifacts of the steps in `entries`, except in directories that `protected_journals` reference."""
    protected_directories = {entry.directory for journal in protected_journals for entry in journal.steps.values()}
    steps = [(entry.directory, entry.fingerprint) for entry in entries if entry.directory not in protected_directories]
    remove_files(work_directory, list_step_files(work_directory, steps))


def _list_entries(journal: Journal) -> list[JournalEntry]:
    """Return the entries of `journal` whose artifacts it still has."""
    entries = [*journal.steps.values(), *journal.previous_steps.values()]
    entries += [entry.legacy_entry for entry in entries if entry.legacy_entry]
    return [entry for entry in entries if entry.has_side_effects or not journal.is_expired]


def _list_active_directories(journals: list[Journal]) -> set[str]:
    entries = [entry for journal in journals if journal.is_running for entry in _list_entries(journal)]
    return {directory for entry in entries for directory in [entry.directory, *entry.previous_directories]}


def find_superseded_files(
    work_directory: Location, directories: Collection[str], max_time: float, expired_journals: Collection[Journal] = ()
) -> dict[str, int]:
    """Return the size by path of each file in `directories` that is older than `max_time` and that no job needs.

    A job needs its latest two runs, unless it has one of `expired_journals`. As in `find_unreferenced_files`, the files
    are listed first.
    """
    candidates = {
        f"{directory}/{name}": file_info
        for directory in directories
        for name, file_info in (work_directory / directory).list_files().items()
    }
    expired_runs = {(journal.job, journal.run_id) for journal in expired_journals}
    journals = [
        journal for journal in load_journals(work_directory) if (journal.job, journal.run_id) not in expired_runs
    ]
    steps = [(entry.directory, entry.fingerprint) for journal in journals for entry in _list_entries(journal)]
    steps += [step for journal in journals for step in journal.previous_run]
    referenced_paths = set(list_step_files(work_directory, (step for step in steps if step[0] in directories)))
    # An unfinished job may have left earlier code's partitions for `keep_finished`.
    protected_directories = _list_active_directories(journals) | {
        directory
        for journal in journals
        if journal.state != "done"
        for entry in _list_entries(journal)
        for directory in entry.previous_directories
    }
    return {
        path: file_info.size
        for path, file_info in candidates.items()
        if _ARTIFACT_PATTERN.fullmatch(path)
        and file_info.modified_time < max_time
        and to_commit_record_path(path) not in referenced_paths
        and path.rpartition("/")[0] not in protected_directories
    }


def find_unreferenced_files(
    work_directory: Location, min_age_seconds: float, expired_journals: Collection[Journal] = ()
) -> dict[str, int]:
    """Return the size by path of each file that is at least `min_age_seconds` old and that no job's latest run needs.

    The files are listed before the journals are read. A job records a step before it writes any file for it, so every
    listed file of a running job has a journal entry that protects it.
    """
    candidates = {
        path: file_info
        for path, file_info in work_directory.list_files().items()
        if _ARTIFACT_PATTERN.fullmatch(path) or _STAGED_INPUT_PATTERN.match(path)
    }
    journals = load_journals(work_directory)
    expired_runs = {(journal.job, journal.run_id) for journal in expired_journals}
    entries = [
        entry
        for journal in journals
        for entry in _list_entries(journal)
        if entry.has_side_effects or (journal.job, journal.run_id) not in expired_runs
    ]
    referenced_paths = set(list_step_files(work_directory, ((entry.directory, entry.fingerprint) for entry in entries)))
    matches = (_STAGED_INPUT_PATTERN.search(name) for entry in entries for name in entry.causes[INPUT_FILES])
    referenced_paths.update(match[0] for match in matches if match)
    # Stored call results serve later inputs too, so they stay while a job uses their function.
    retained_directories = _list_active_directories(journals).union(*(entry.call_directories for entry in entries))
    if any(journal.is_running for journal in journals):  # A flow stages an input before it has a step that reads it.
        referenced_paths.update(filter(_STAGED_INPUT_PATTERN.match, candidates))

    @cache
    def is_orphaned(session_id: str) -> bool:
        owner = load_document(work_directory / "scratch" / session_id / "owner.json", OwnerProcess)
        return owner is None or owner.is_dead()

    def is_unreferenced(path: str) -> bool:
        if path.startswith("scratch/"):
            return is_orphaned(path.split("/")[1])
        return (
            to_commit_record_path(path) not in referenced_paths and path.rpartition("/")[0] not in retained_directories
        )

    current_time = time.time()
    return {
        path: file_info.size
        for path, file_info in candidates.items()
        if current_time - file_info.modified_time >= min_age_seconds and is_unreferenced(path)
    }


def clear_sink_ledgers(work_directory: Location, journal: Journal) -> None:
    """Clear the directories of the sinks in `journal`, so that they send all their input again.

    A sink's directories belong to one job, and contain the commit records of all input that it has ever sent.
    """
    sinks = [entry for entry in [*journal.steps.values(), *journal.previous_steps.values()] if entry.has_side_effects]
    clear_directories(
        work_directory, {directory for entry in sinks for directory in [entry.directory, *entry.previous_directories]}
    )
    for entry in sinks:
        entry.has_sent_keys, entry.legacy_entry = True, None


def clear_directories(work_directory: Location, directories: Iterable[str]) -> None:
    for directory in directories:
        remove_files(work_directory, [f"{directory}/{name}" for name in (work_directory / directory).list_files()])
