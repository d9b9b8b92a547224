"""The exceptions of an attempt, and their conversion to failure reports for the user."""

from __future__ import annotations

import traceback
from collections.abc import Iterable
from typing import Self

import msgspec

from mrflow.batch.base import Batch, SourceLocation
from mrflow.durations import format_duration
from mrflow.errors import (
    BadKeyError,
    CallSite,
    CorruptArtifactError,
    MrflowError,
    escape_control_characters,
    redact_credentials,
    truncated_repr,
)
from mrflow.formats.base import format_source_location
from mrflow.plan.physical import Mapper, Operation
from mrflow.stack_roles import PACKAGE_DIRECTORY
from mrflow.storage.metadata_files import Document, escape_surrogates
from mrflow.worker.stack_traces import format_frames

_NO_RECORD = object()
_INTERRUPTED_MESSAGE = "The attempt was interrupted."


def format_timeout_message(timeout_seconds: float) -> str:
    return (
        f"The attempt timed out after {format_duration(timeout_seconds)}. "
        "If it needs more time, increase --mrflow-timeout."
    )


class RecordError(MrflowError):
    """An error in processing one record. Its `__cause__`, if any, is the exception that user code raised."""

    is_final = False  # Whether the record has been retried already.

    def __init__(self, message: str, location: SourceLocation | None = None, record: object = _NO_RECORD) -> None:
        super().__init__(message)
        self.message, self.location, self.record = message, location, record

    @classmethod
    def from_batch(cls, batch: Batch, index: int, message: str, cause: Exception | None = None) -> Self:
        error = cls(message, batch.get_source_location(index), batch.get_record(index))
        error.__cause__ = cause
        return error

    def __str__(self) -> str:
        lines = [format_source_location(self.location)] if self.location else []
        is_source_record = self.location is not None and truncated_repr(self.record) == truncated_repr(
            self.location.record
        )
        if self.record is not _NO_RECORD and not is_source_record:
            lines.append(f"record: {truncated_repr(self.record)}")
        return "\n".join([*lines, self.message])


class BadRecordError(RecordError):
    """An error in a record that can be skipped under `max_bad_records`."""

    def to_dict(self) -> dict[str, object]:
        """Return the JSON object for this error's line in `_bad_records.jsonl`."""
        record = self.location.record if self.location else self.record
        text = record.decode(errors="backslashreplace") if isinstance(record, bytes) else record
        return {
            "file": self.location and self.location.file,
            "line": self.location and self.location.line,
            "record": text if isinstance(text, str) else repr(text),
            "error": redact_credentials(self.message),
        }


class CommandError(MrflowError):
    """A failure of an external command. It is retryable, because the command may depend on any external state."""


class AttemptInterrupted(BaseException):
    """The asynchronous exception that ends a running attempt. `except Exception` in user code does not catch it."""


# The threads whose attempts were interrupted. A bare `except:` can swallow `AttemptInterrupted`, and the result of such
# an attempt must not be committed.
interrupted_thread_ids: set[int] = set()


class NotAPairError(MrflowError):
    def __init__(self, record: object) -> None:
        super().__init__(record)
        self.record = record


def make_pair_error(operation: Operation, location: SourceLocation | None, record: object) -> RecordError:
    """Return the error for a `record` that is not the (key, value) pair that `operation` requires."""
    if any(isinstance(node, Mapper) and node.call == operation.call for node in operation.inputs):
        return RecordError(f"{operation.call} must yield (key, value) pairs.", location, record)
    message = f"{operation.call} needs (key, value) pairs. Create them first with map or key_by."
    return RecordError(message, location, record)


def make_key_error(operation: Operation, batch: Batch) -> RecordError:
    """Return the error for the first unsupported key in `batch`."""
    for index in range(len(batch)):
        try:
            batch.slice(index, index + 1).get_python_keys()
        except BadKeyError as error:
            return RecordError.from_batch(batch, index, f"{operation.call}: {error}")
    return RecordError(f"{operation.call}: the keys are not mutually comparable.")


def _filter_user_frames(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if not frame.filename.startswith(PACKAGE_DIRECTORY)]


def format_user_error(error: BaseException, call_site: CallSite) -> str:
    """Format `error` like "ValueError in mapper (jobs.py:21): ...", using `call_site` if it has no user frame."""
    if frames := _filter_user_frames(traceback.extract_tb(error.__traceback__)):
        is_lambda = frames[0].name.startswith("<")
        call_site = CallSite(call_site.method if is_lambda else frames[0].name, frames[0].filename, frames[0].lineno)
    return f"{type(error).__name__} in {call_site}" + (f": {error}" if str(error) else "")


class AttemptFailure(Document):
    """The report of a failed attempt. It is stored with the commit records, for the `status` and `report` commands."""

    message: str
    traceback: str = ""
    is_retryable: bool = msgspec.field(name="retry", default=True)
    is_user_error: bool = msgspec.field(name="in_user_code", default=False)
    is_skippable: bool = msgspec.field(name="skippable", default=False)
    is_storage_error: bool = msgspec.field(name="in_storage", default=False)
    worker_died: bool = False
    # The attempt never started, so it does not count toward the retry limit.
    is_uncounted: bool = msgspec.field(name="is_blameless", default=False)
    # The attempt was interrupted because another attempt of the same partition had finished.
    was_superseded: bool = msgspec.field(name="was_overtaken", default=False)
    was_interrupted: bool = msgspec.field(name="was_stopped", default=False)
    corrupt_path: str = msgspec.field(name="damaged", default="")  # An artifact whose producer must be rerun.
    partition: int = 0
    input: str = ""  # A description of the partition's input, for a `message` that identifies no record.
    attempt: int = 0
    worker: str = ""
    start_time: float = msgspec.field(name="started", default=0)
    elapsed_seconds: float = msgspec.field(name="seconds", default=0)

    def __str__(self) -> str:
        return "\n".join(filter(None, [self.message, self.input and f"input: {self.input}", self.traceback]))

    @classmethod
    def from_exception(cls, error: BaseException) -> AttemptFailure:
        if isinstance(error, RecordError):
            cause = error.__cause__
            failure = cls(
                message=str(error),
                is_retryable=cause is not None and not error.is_final,
                is_skippable=isinstance(error, BadRecordError),
            )
            if cause:
                failure.is_user_error, failure.traceback = True, _format_user_traceback(cause)
        elif isinstance(error, CommandError):
            failure = cls(message=str(error), is_user_error=True)
        elif isinstance(error, MrflowError):
            failure = cls(
                message=str(error),
                is_retryable=False,
                corrupt_path=error.path if isinstance(error, CorruptArtifactError) else "",
            )
        elif isinstance(error, AttemptInterrupted):
            failure = cls(
                message=_INTERRUPTED_MESSAGE,
                was_interrupted=True,
                traceback=format_frames(list(traceback.walk_tb(error.__traceback__))[:-1]),
            )
        elif isinstance(error, OSError):
            failure = cls(message=f"{type(error).__name__}: {error}", is_storage_error=True)
        else:
            # User code can raise a `BaseException` that is not an `Exception`, such as `asyncio.CancelledError`.
            user_traceback = "" if isinstance(error, Exception) else _format_user_traceback(error)
            traceback_text = user_traceback or "".join(traceback.format_exception(error)).rstrip()
            message = (
                format_user_error(error, CallSite("a function"))
                if user_traceback
                else f"{type(error).__name__}: {error}"
            )
            failure = cls(message=message, traceback=traceback_text, is_user_error=bool(user_traceback))
        failure.message, failure.traceback = (
            escape_surrogates(escape_control_characters(redact_credentials(text)))
            for text in (failure.message, failure.traceback)
        )
        return failure


def _format_user_traceback(error: BaseException) -> str:
    traceback_exception = traceback.TracebackException.from_exception(error)
    traceback_exception.stack[:] = _filter_user_frames(traceback_exception.stack)
    return "".join(traceback_exception.format()).rstrip() if traceback_exception.stack else ""
