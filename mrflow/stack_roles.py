"""Explicit roles of mrflow's modules and functions, for the code that inspects call stacks."""

import os
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep


class StackRole(Enum):
    """A module or package declares its role in a global named `STACK_ROLE`."""

    STORAGE = auto()  # It reads files for the engine, or for user code that opens a target.
    USER_CODE_CALLER = auto()  # It calls the user's function, which may be a library's, such as `Path.read_text`.


# Each has the file name and the function name of a frame, which is all that a `faulthandler` dump shows.
ATTEMPT_ENTRY_POINTS: set[tuple[str, str]] = set()
DEFAULT_HOOKS: set[tuple[str, str]] = set()


def attempt_entry_point(function: Function) -> Function:
    """Mark `function` as the outermost frame of an attempt."""
    ATTEMPT_ENTRY_POINTS.add((function.__code__.co_filename, function.__code__.co_name))
    return function


def default_hook(function: Function) -> Function:
    """Mark `function` as mrflow's version of a method that users override. No line of the user's calls it."""
    DEFAULT_HOOKS.add((function.__code__.co_filename, function.__code__.co_name))
    return function
