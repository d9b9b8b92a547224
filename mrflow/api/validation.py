"""Call site lookup and argument validation for the public API."""

import contextlib
import sys
from operator import index
from types import FrameType
from typing import Any

from mrflow.errors import CallSite, UsageError, truncated_repr
from mrflow.stack_roles import DEFAULT_HOOKS, PACKAGE_DIRECTORY


def get_call_site() -> CallSite:
    """Return the name of the API method that the user called, with the file and line of the call."""
    frame: FrameType | None = sys._getframe(1)
    method = ""
    while frame and frame.f_code.co_filename.startswith((PACKAGE_DIRECTORY, contextlib.__file__)):
        name = frame.f_code.co_name
        if (frame.f_code.co_filename, name) in DEFAULT_HOOKS:
            return CallSite(method)
        if not name.startswith("<"):  # Attribute a comprehension's frame to its enclosing function.
            method = name
        frame = frame.f_back
    return CallSite(method, frame.f_code.co_filename, frame.f_lineno or 0) if frame else CallSite(method)


def make_usage_error(message: str) -> UsageError:
    """Return a `UsageError` whose `message` is prefixed with the user's call site."""
    return UsageError(f"{get_call_site()}: {message}")


def validate_callables(*functions: object) -> None:
    for function in functions:
        if not callable(function):
            raise make_usage_error(
                f"the method needs a function, got {truncated_repr(function)}. To select a field, use "
                "operator.itemgetter."
            )


def validate_integer(name: str, value: Any, min_value: int = 1) -> int:
    """Return `value` as an int. Raise `UsageError` for the parameter `name` unless it is an integer >= `min_value`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or index(value) < min_value:
        raise make_usage_error(f"{name} must be an integer >= {min_value}, got {truncated_repr(value)}.")
    return index(value)
