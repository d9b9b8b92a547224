"""Conversion of storage errors to `OSError`, and retries of transient errors."""

from __future__ import annotations

import errno
import ftplib
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mrflow.errors import get_http_status, redact_credentials

Method = TypeVar("Method", bound=Callable[..., Any])
RETRY_DELAYS_SECONDS = (0.2, 1.0, 3.0)
_TRANSIENT_STATUSES = (408, 409, 429, 500, 502, 503, 504)
_TRANSIENT_ERRNOS = (errno.EAGAIN, errno.EBUSY, errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENETDOWN)
_TRANSIENT_CLASSES = (ConnectionError, TimeoutError, EOFError, ftplib.error_temp)
# The connection errors of client libraries, matched by name to avoid importing those libraries.
_TRANSIENT_CLASS_NAMES = {
    "ConnectionError",
    "HTTPClientError",
    "ClientConnectionError",
    "ClientPayloadError",
    "SSHException",
    "NoValidConnectionsError",
}
_INTERNAL_ERRORS = (TypeError, AttributeError, AssertionError, MemoryError)


def _is_retryable(error: BaseException | None) -> bool:
    if error is None or "Authentication" in type(error).__name__:
        return False
    if status := get_http_status(error):
        return status in _TRANSIENT_STATUSES
    matches_type = isinstance(error, _TRANSIENT_CLASSES) or getattr(error, "errno", None) in _TRANSIENT_ERRNOS
    matches_name = not _TRANSIENT_CLASS_NAMES.isdisjoint(cls.__name__ for cls in type(error).__mro__)
    return matches_type or matches_name or str(error) == "Socket is closed" or _is_retryable(error.__cause__)


def to_os_error(error: Exception, url: str) -> OSError:
    """Return `error`, which occurred at `url`, as an `OSError` whose message contains no credentials."""
    if isinstance(error, PermissionError) or get_http_status(error) in (401, 403):
        return PermissionError(errno.EACCES, redact_credentials(f"access denied ({error})"), url)
    if isinstance(error, OSError) and redact_credentials(str(error)) == str(error):
        return error
    cls = type(error) if type(error).__module__ == "builtins" and isinstance(error, OSError) else OSError
    return cls(redact_credentials(f"{type(error).__name__}: {error} ({url})"))


def retry_transient_errors(method: Method) -> Method:
    """Decorate an idempotent `method` of `Location` to reconnect and retry after a transient error."""

    @functools.wraps(method)
    def call_with_retries(location: Any, *args: Any, **kwargs: Any) -> Any:
        for delay_seconds in (*RETRY_DELAYS_SECONDS, None):
            try:
                return method(location, *args, **kwargs)
            except _INTERNAL_ERRORS:
                raise
            except Exception as error:
                if delay_seconds is None or not _is_retryable(error):
                    raise to_os_error(error, location.url) from None
            location.disconnect()
            time.sleep(delay_seconds)
        return None

    return cast(Method, call_with_retries)
