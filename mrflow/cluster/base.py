"""The interface between the driver and the backends that run attempts."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from mrflow.storage.commit_records import CommitRecord
from mrflow.worker.attempt import PartitionProgram
from mrflow.worker.failures import AttemptFailure
from mrflow.worker.partition_spec import Partition


@dataclass(eq=False)
class AttemptRequest:
    """A request to run one attempt of `partition`."""

    partition: Partition[Any]
    delay_seconds: float = 0  # The backoff before the attempt starts.


class AttemptResult(NamedTuple):
    request: AttemptRequest
    outcome: CommitRecord | AttemptFailure


class AttemptStatus(NamedTuple):
    request: AttemptRequest
    worker: str
    start_time: float  # On the driver's clock. For an attempt that has not started, the submission time.
    has_started: bool = True
    is_worker_suspended: bool = False  # The worker process is suspended by a signal.


class Backend(Protocol):
    def open_phase(self, program: PartitionProgram[Any], sentinel_path: str) -> AbstractContextManager[None]:
        """Return a context manager that encloses the attempts of one phase.

        `sentinel_path` is a file in the work directory that every worker must be able to access.
        """

    def has_capacity(self, pending_count: int) -> bool:
        """Return True if another attempt should be submitted now, when `pending_count` attempts are pending."""

    def submit_attempt(self, request: AttemptRequest) -> None: ...

    def wait_for_result(self) -> AttemptResult | None:
        """Return the next result, or None after a short poll interval so that the caller can recheck capacity."""

    def list_active_attempts(self) -> list[AttemptStatus]:
        """Return the attempts that are submitted and not finished. This may be called from another thread."""

    def get_stack_trace(self, request: AttemptRequest) -> str:
        """Return the stack trace of the attempt for `request`, if available. This may be called from another thread."""

    def cancel_attempt(self, request: AttemptRequest, force: bool) -> None:
        """Cancel the attempt for `request`, so that `wait_for_result` never returns it.

        A shared cluster's worker is restarted for this only if `force` is True.
        """

    def close(self) -> None: ...
