"""The session that executes an action: the enclosing job's flow or, outside a job, a `ScriptSession`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Protocol

from mrflow.batch.base import Batch
from mrflow.config import Settings
from mrflow.counters import is_inside_partition
from mrflow.errors import CallSite, UsageError
from mrflow.plan.lineage import LineageNode
from mrflow.plan.logical_fingerprint import LogicalFingerprint
from mrflow.plan.physical import ForeachPartition, Operation
from mrflow.tasks.config import load_settings
from mrflow.tasks.script_session import ScriptSession


class Session(Protocol):
    """The interface through which actions run their operations."""

    settings: Settings
    submitter: str  # The ID of the job or script that submits records to a sink.
    has_submitted: bool
    has_marker_outputs: bool  # Whether `flow()` returned None, so that its outputs are empty marker files.

    def collect_batches(self, sink: Operation) -> list[Batch]:
        """Run `sink`, a `Store` operation, and return all its batches."""

    def stream_batches(self, sink: Operation) -> Iterator[Batch]:
        """Run `sink`, a `Store` operation, and return an iterator that reads one batch at a time."""

    def run_sink(self, sink: ForeachPartition) -> None:
        """Run `sink` on the input that it has not submitted yet."""

    def record_checkpoint(self, lineage: LineageNode) -> LogicalFingerprint | None:
        """Record that the flow is about to compute `lineage`, and return its fingerprint, or None outside a job."""

    def measure_size(self, operation: Operation) -> tuple[int, int]:
        """Run `operation`, a `Persist`, and return the bytes and the record count of its result."""

    def generate_seed(self) -> int:
        """Return a seed for a sampling call that has no `seed` argument."""


active_session: ContextVar[Session | None] = ContextVar("session", default=None)
_script_sessions: dict[object, ScriptSession] = {}


def get_current_session(call_site: CallSite) -> Session:
    if is_inside_partition():
        raise UsageError(
            f"{call_site}: an action cannot run inside a user function that runs in a partition. "
            "Call it in flow() and use its result in the function, or join the datasets."
        )
    if session := active_session.get():
        return session
    settings = load_settings()
    # Cache one session per combination of settings, so that later actions reuse its shuffles and persisted datasets.
    key = os.getpid(), settings.work_dir.identity, repr(settings)
    if key not in _script_sessions:
        _script_sessions[key] = ScriptSession(settings)
    return _script_sessions[key]
