"""The journal: the steps that a job's latest run planned, and why each had to run. Inspection commands read it."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from enum import StrEnum
from typing import Literal

import msgspec

from mrflow.counters import Counters
from mrflow.errors import format_count
from mrflow.filesystem.path import Location
from mrflow.plan.physical import Write
from mrflow.plan.steps import INPUT_FILES, UPSTREAM_JOBS, Step
from mrflow.process import get_driver_pid
from mrflow.storage.dependency_records import DependencyRecord, describe_changes
from mrflow.storage.lock import OwnerProcess
from mrflow.storage.metadata_files import Document, escape_surrogates, load_document, save_document

_MAX_CODE_GENERATIONS = 8
_MAX_PREVIOUS_RUNS = 20


class RunReason(StrEnum):
    """The reason why a step has to run."""

    FIRST_RUN = "first run"
    UNFINISHED = "not finished before"
    INVALIDATED = "invalidated"
    CHANGED = "changed"


class JournalEntry(Document):
    """The journal's record of one step."""

    name: str
    step_type: str = msgspec.field(name="kind")
    description: str = msgspec.field(name="does")
    directory: str = msgspec.field(name="folder")
    fingerprint: str
    upstream: list[str]
    # The steps of the preceding action in the flow, whose value this step may depend on.
    preceding_step_names: list[str] = msgspec.field(name="after")
    # The digests that are compared to explain a rerun, by category and name.
    causes: dict[str, dict[str, str]]
    reason: str
    previous_directories: list[str] = msgspec.field(
        name="older"
    )  # Directories under earlier code, for `keep_finished`.
    is_invalidated: bool = msgspec.field(name="invalidated", default=False)
    counters: Counters = {}  # Set at the end of the run, so that they outlive the artifacts.
    reason_code: RunReason = msgspec.field(
        name="why", default=RunReason.FIRST_RUN
    )  # `reason` is the human-readable form.
    format: str = ""  # The format of the parts that the step writes, if any.
    shape: str = ""
    has_side_effects: bool = False
    captured_digests: dict[str, str] = msgspec.field(name="captured", default={})
    call_directories: list[str] = []  # Those of the stored results of its `map_concurrent` functions.
    # For a sink: whether its commit records list their input keys. Those written by commit d5accb4 do not.
    has_sent_keys: bool = False
    # For a sink: its entry as written by commit d5accb4, until its commit records have been migrated.
    legacy_entry: JournalEntry | None = msgspec.field(name="unmigrated", default=None)

    def differs_only_in_code(self, other: JournalEntry) -> bool:
        has_same_captures = all(
            other.captured_digests.get(name, value) == value for name, value in self.captured_digests.items()
        )
        has_same_upstream_jobs = self.causes.get(UPSTREAM_JOBS) == other.causes.get(UPSTREAM_JOBS)
        return self.shape == other.shape and has_same_captures and has_same_upstream_jobs


class Journal(Document):
    job: str
    run_id: str = msgspec.field(name="run", default="")
    owner: OwnerProcess | None = None
    state: Literal["running", "failed", "done", "invalidated"] = "running"
    start_time: float = msgspec.field(name="started", default=0)
    end_time: float = msgspec.field(name="ended", default=0)
    run_start_times: list[float] = msgspec.field(name="runs", default=[])  # Only the most recent runs.
    error: str = ""
    steps: dict[str, JournalEntry] = {}
    # The entries of earlier runs that the current run has not reached yet.
    previous_steps: dict[str, JournalEntry] = msgspec.field(name="earlier", default={})
    # The directory and fingerprint of each step of the last successful run, and of the unfinished runs after it.
    previous_run: list[tuple[str, str]] = []
    superseded_directories: list[str] = []  # Those that may have artifacts of runs before that one.
    is_expired: bool = False  # Whether `retention` has removed its artifacts.

    @staticmethod
    def get_location(work_directory: Location, job_id: str) -> Location:
        return work_directory / "jobs" / f"{re.sub(r'[^A-Za-z0-9_.]', '_', job_id)[-120:]}.json"

    @classmethod
    def read(cls, work_directory: Location, job_id: str) -> Journal:
        return load_document(cls.get_location(work_directory, job_id), cls) or cls(job=job_id)

    def write(self, work_directory: Location) -> None:
        save_document(self.get_location(work_directory, self.job), self)

    @property
    def is_running(self) -> bool:
        return self.state == "running" and self.owner is not None and not self.owner.is_dead()

    def begin_run(self, run_id: str) -> None:
        """Mark the job as running, and reset the journal for `run_id` unless it already belongs to that run."""
        if self.run_id != run_id:
            self.adopt_earlier_runs(self)
            self.is_expired = False
            self.run_id, self.owner = run_id, OwnerProcess.from_pid(get_driver_pid())
            self.start_time, self.end_time, self.error = time.time(), 0, ""
            self.run_start_times = [*self.run_start_times[-_MAX_PREVIOUS_RUNS:], self.start_time]
            self.steps, self.previous_steps = {}, self.previous_steps | self.steps
        self.state = "running"

    def list_disposable_steps(self) -> list[tuple[str, str]]:
        """Return the directory and fingerprint of each step that is not a sink, whose ledger must stay."""
        entries = [] if self.is_expired else self.steps.values()
        return [(entry.directory, entry.fingerprint) for entry in entries if not entry.has_side_effects]

    def list_directories(self) -> list[str]:
        """Return the directories that may have disposable artifacts of any run of the job."""
        steps = [*self.previous_run, *self.list_disposable_steps()]
        return list(dict.fromkeys([*self.superseded_directories, *(directory for directory, _ in steps)]))

    def adopt_earlier_runs(self, earlier: Journal) -> None:
        """Take responsibility for the artifacts of `earlier`, whose last successful run becomes `previous_run`."""
        directories = [*self.superseded_directories, *dict(self.previous_run), *earlier.list_directories()]
        self.superseded_directories = list(dict.fromkeys(directories))
        retained_steps = [] if earlier.state == "done" else self.previous_run
        self.previous_run = list(dict.fromkeys([*retained_steps, *earlier.list_disposable_steps()]))

    def end_run(self, error: str = "") -> None:
        self.state, self.end_time, self.error = "failed" if error else "done", time.time(), escape_surrogates(error)
        if not error:
            self.previous_steps = {}

    def invalidate_steps(self, step_names: set[str]) -> None:
        self.state, self.error = "invalidated", ""
        for name in step_names:
            entry = self.steps[name]
            entry.is_invalidated, entry.previous_directories, entry.counters, entry.legacy_entry = True, [], {}, None
            entry.has_sent_keys = True

    def record_step(
        self, step: Step, changed_dependencies: Sequence[DependencyRecord] = (), force: bool = False
    ) -> JournalEntry:
        """Return the entry of `step`, creating it unless one has the same fingerprint and `force` is False.

        A new entry gets its reason by comparison with the previous entry of the same name. `changed_dependencies` are
        those recorded dependencies of the previous step that have changed.
        """
        if (entry := self.steps.get(step.name)) and entry.fingerprint == step.fingerprint and not force:
            return entry
        previous = entry or self.previous_steps.pop(step.name, None)
        file_digests = {file.display_name: file.digest for source in step.file_sources for file in source.files}
        entry = self.steps[step.name] = JournalEntry(
            name=step.name,
            step_type=step.step_type,
            description=step.format_description(),
            directory=step.directory,
            fingerprint=step.fingerprint,
            upstream=[upstream.name for upstream in step.upstream],
            preceding_step_names=step.preceding_step_names,
            causes=step.causes | {INPUT_FILES: file_digests},
            reason=RunReason.FIRST_RUN,
            format=step.root.write_options.format if isinstance(step.root, Write) else "",
            previous_directories=[],
            has_side_effects=step.has_side_effects,
            call_directories=list(step.call_directories.values()),
            has_sent_keys=step.has_side_effects,
            shape=step.hash_structure(),
            captured_digests={
                name: value_digest
                for function in step.serialized_functions
                for name, value_digest in function.driver_metadata.captured_digests.items()
            },
        )
        if previous:
            needs_migration = previous.has_side_effects and not previous.has_sent_keys
            entry.legacy_entry = previous if needs_migration else previous.legacy_entry
            if previous.fingerprint == entry.fingerprint:
                entry.reason = entry.reason_code = (
                    RunReason.INVALIDATED if previous.is_invalidated else RunReason.UNFINISHED
                )
            else:
                entry.reason, entry.reason_code = self._describe_difference(previous, entry), RunReason.CHANGED
            if previous.differs_only_in_code(entry):
                directories = [previous.directory, *previous.previous_directories][:_MAX_CODE_GENERATIONS]
                entry.previous_directories = [directory for directory in directories if directory != entry.directory]
        if changed_dependencies and (previous is None or previous.fingerprint == entry.fingerprint):
            entry.reason, entry.reason_code = describe_changes(list(changed_dependencies)), RunReason.CHANGED
        return entry

    def _describe_difference(self, previous: JournalEntry, current: JournalEntry) -> str:
        if previous.description != current.description:
            return "the flow changed"
        reasons = []
        for category in current.causes | previous.causes:
            old_digests, new_digests = previous.causes.get(category, {}), current.causes.get(category, {})
            changed_keys = [key for key in new_digests | old_digests if old_digests.get(key) != new_digests.get(key)]
            if changed_keys and category == INPUT_FILES:
                reasons.append(f"{format_count(len(changed_keys), 'input file')} changed")
            elif changed_keys:
                names = [key for key in changed_keys if key]
                name_list = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
                reasons.append(f"{category} changed: {name_list}" if names else f"{category} changed")
        changed_upstream = [
            name
            for name in current.upstream
            if name in self.steps and self.steps[name].reason_code is not RunReason.UNFINISHED
        ]
        return "; ".join(reasons) or (
            f"{changed_upstream[0]} changed" if changed_upstream else "its input or arguments changed"
        )
