"""mrflow's exceptions, and helpers that format their messages. A message states the cause, then the fix."""

import os
import re
import reprlib
import traceback
from itertools import takewhile
from typing import NamedTuple, Self

from mrflow.stack_roles import PACKAGE_DIRECTORY

_USER_INFO_PATTERN = re.compile(r"(?<=://)[^/\s@]+@")
_QUERY_PATTERN = re.compile(r"(\bhttps?://[^\s?'\"]+)\?[^\s'\"]+")
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# The base classes for a lost connection in http.client, aiohttp and httpx, which are not `OSError`s.
_CONNECTION_ERROR_NAMES = frozenset(
    "IncompleteRead ClientConnectionError ClientPayloadError NetworkError RemoteProtocolError TimeoutException".split()
)
_FLAG_PATTERN = re.compile(r"--mrflow-([a-z-]*[a-z])")


class _TruncatingRepr(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Return only the bit length of a large `x`, because Python cannot format more than 4,300 digits."""
        return super().repr_int(x, level) if x.bit_length() < 2000 else f"<an int of {x.bit_length():,} bits>"


_TRUNCATING_REPR = _TruncatingRepr()
_TRUNCATING_REPR.maxstring = _TRUNCATING_REPR.maxother = 200
_TRUNCATING_REPR.maxtuple = _TRUNCATING_REPR.maxlist = _TRUNCATING_REPR.maxdict = 12


def redact_credentials(text: str) -> str:
    """Return `text` with the user info and query of URLs masked, because they can contain credentials.

    >>> redact_credentials("ftp://ann:secret@host/a and https://host/b?token=secret")
    'ftp://***@host/a and https://host/b?***'
    """
    return _QUERY_PATTERN.sub(r"\1?***", _USER_INFO_PATTERN.sub("***@", text))


def escape_control_characters(text: str) -> str:
    r"""Return `text` with control characters other than line feeds and tabs escaped, so it is safe for a terminal.

    >>> print(escape_control_characters("a\x1b[2J"))
    a\x1b[2J
    """
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def replace_flags_with_settings(text: str) -> str:
    """Return `text` with each flag replaced by its setting, for a script or notebook, which has no command line.

    >>> replace_flags_with_settings("Raise --mrflow-max-bad-records.")
    'Raise the setting max_bad_records.'
    """
    return _FLAG_PATTERN.sub(lambda match: f"the setting {match[1].replace('-', '_')}", text)


def truncated_repr(value: object) -> str:
    """Return a `repr` of `value` that is truncated to fit in a message."""
    return _TRUNCATING_REPR.repr(value)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`: '1 attempt', '2,000 attempts'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class CallSite(NamedTuple):
    """A source location in user code, formatted as "mapper (jobs.py:21)"."""

    method: str
    file: str = ""
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.method} ({os.path.basename(self.file)}:{self.line})" if self.file else self.method


def get_definition_site(name: str, function: object) -> CallSite:
    """Return the source location at which `function` is defined, labeled `name`."""
    code = getattr(function, "__code__", None)
    return CallSite(name, code.co_filename, code.co_firstlineno) if code else CallSite(name)


def is_transient_error(error: BaseException | None) -> bool:
    """Return True if `error` was caused by the machine, storage or the network, so it implies no bad record."""
    if error is None:
        return False
    if status := get_http_status(error):
        return status in (408, 429) or status >= 500
    if isinstance(error, ValueError) and type(error).__module__.startswith("requests."):
        return False  # Invalid JSON or an invalid URL. Every error of requests is an `OSError`.
    is_client_error = any(cls.__name__ in _CONNECTION_ERROR_NAMES for cls in type(error).__mro__)
    return is_client_error or isinstance(error, OSError | MemoryError) or is_transient_error(error.__cause__)


def get_http_status(error: BaseException | None) -> int | None:
    """Return the HTTP error status of `error`, from the attribute in which its client library keeps it."""
    response = getattr(error, "response", None)
    candidates = [
        response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None,  # botocore
        getattr(response, "status_code", None),  # requests, httpx
        getattr(error, "status_code", None),  # Azure
        getattr(error, "status", None) or getattr(error, "code", None),  # aiohttp, gcsfs
    ]
    return next((status for status in candidates if isinstance(status, int) and 400 <= status < 600), None)


class MrflowError(Exception):
    """The base class of mrflow's errors. A partition that raises one is not retried."""

    def to_script_error(self) -> Self:
        """Return a copy of this error whose message names settings, as a script has no command-line flags."""
        return type(self)(*(replace_flags_with_settings(str(argument)) for argument in self.args))

    def _render_traceback_(self) -> list[str]:
        """Return the lines that IPython and Jupyter show instead of a traceback: the user's line and the message."""
        frames = traceback.extract_tb(self.__traceback__)
        user_frames = takewhile(lambda frame: not frame.filename.startswith(PACKAGE_DIRECTORY), frames)
        lines = [f"  {frame.line}" for frame in list(user_frames)[-1:] if frame.line]
        return [*lines, f"{type(self).__name__}: {escape_control_characters(replace_flags_with_settings(str(self)))}"]


class UsageError(MrflowError):
    """An invalid or unsupported use of the API."""


class EmptyDatasetError(UsageError, ValueError):
    """An action that requires at least one record was called on an empty dataset."""


class MainThreadError(UsageError, ValueError):
    """A call of `luigi.build` outside the main thread, for which Luigi raises a `ValueError`."""


class InputError(MrflowError):
    """An input cannot be read."""


class MissingInputError(InputError):
    """A path, glob or dataset matches no files."""

    def __init__(self, pattern: str) -> None:
        super().__init__(pattern)
        self.pattern = pattern

    def __str__(self) -> str:
        return f"No input file matches {self.pattern}. Check the path, or run the task that creates it."


class UnreadableInputError(InputError):
    """An input cannot be listed or checked, so it counts as neither missing nor unchanged."""


class OutputError(MrflowError):
    """The output cannot be written at the requested location or in the requested format."""


class TableConflictError(OutputError):
    """Another writer has changed a table so that the rows for it must be computed again."""


class ConversionError(OutputError):
    """A value cannot be converted exactly to the type of its column."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason} Convert the value, or give the column another type with schema=."


class CorruptManifestError(OutputError):
    """A manifest cannot be read, so the owner and the files of its output are unknown."""


class BadKeyError(UsageError):
    """A key's type has no hash that is stable across processes."""

    def __init__(self, key_type: type) -> None:
        super().__init__(key_type)
        self.key_type = key_type

    def __str__(self) -> str:
        return (
            f"A key cannot be or contain a {self.key_type.__qualname__}. Use None, numbers, str, bytes, dates, times, "
            "UUIDs, enums, or tuples, frozensets and frozen dataclasses of these, without a custom __eq__."
        )


class FormatVersionError(MrflowError):
    """A file was written by a newer version of mrflow."""


class CorruptArtifactError(MrflowError):
    """An artifact is missing or fails its checksum. The driver recovers by rerunning its producer."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} is missing or corrupt. Rerun the job that wrote it."


class StorageError(MrflowError):
    """The work directory or an output cannot be read or written."""

    @classmethod
    def from_os_error(cls, context: str, error: OSError) -> "StorageError":
        """Return the error that reports `error` for `context`, which is a job name or a call site."""
        return cls(
            redact_credentials(f"{context}: {type(error).__name__}: {error}\n")
            + "Check the work_dir and the output (free space, permissions and availability) and run the same command. "
            "Committed partitions are kept."
        )


class ClusterError(MrflowError):
    """The Dask cluster cannot run partitions."""


class StepError(MrflowError):
    """A partition failed permanently, or a step exceeded a job-wide limit."""
