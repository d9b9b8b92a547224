"""Attribution of a read to user code, to a library that it calls or to mrflow itself, by inspecting the stack."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from types import FrameType

from mrflow.fingerprint.packages import is_stdlib_file, is_user_file
from mrflow.fingerprint.static_references import FunctionId
from mrflow.stack_roles import PACKAGE_DIRECTORY, StackRole

# These modules read source files and similar files for internal purposes, regardless of their caller.
_UNTRACKED_STDLIB_PATTERN = re.compile(
    r"<frozen (importlib\._bootstrap|zipimport)>"
    r"|.*/(inspect|tempfile|sysconfig|warnings|traceback|logging/\w+|importlib/metadata/\w+)\.py"
)
# These modules load internal data and credentials, so they are treated as third-party libraries.
_LIBRARY_LIKE_STDLIB_PATTERN = re.compile(
    r".*/(ssl|netrc|mimetypes|platform|gettext|uuid|getpass|zoneinfo/\w+|ctypes/util)\.py"
)
_TRACKER_DIRECTORY = os.path.dirname(__file__) + os.sep


class _FrameRole(Enum):
    USER = auto()
    STDLIB = auto()
    LIBRARY = auto()
    UNTRACKED_STDLIB = auto()
    MRFLOW_STORAGE = auto()  # Called by the engine, or by user code that opens a target.
    MRFLOW_CALLER = auto()  # Calls user functions, which may be library functions such as `Path.read_text`.
    MRFLOW_OTHER = auto()


def _get_declared_role(module_name: str) -> StackRole | None:
    """Return the `STACK_ROLE` of the mrflow module `module_name`, or of its nearest parent package that has one."""
    while module_name:
        if role := vars(sys.modules[module_name]).get("STACK_ROLE"):
            return StackRole(role)
        module_name = module_name.rpartition(".")[0]
    return None


@cache
def _get_frame_role(path: str, module_name: str) -> _FrameRole:
    if path.startswith(PACKAGE_DIRECTORY):
        roles = {
            StackRole.STORAGE: _FrameRole.MRFLOW_STORAGE,
            StackRole.USER_CODE_CALLER: _FrameRole.MRFLOW_CALLER,
            None: _FrameRole.MRFLOW_OTHER,
        }
        return roles[_get_declared_role(module_name)]
    if _UNTRACKED_STDLIB_PATTERN.fullmatch(path) and is_stdlib_file(path):
        return _FrameRole.UNTRACKED_STDLIB
    if is_stdlib_file(path):
        return _FrameRole.LIBRARY if _LIBRARY_LIKE_STDLIB_PATTERN.fullmatch(path) else _FrameRole.STDLIB
    return _FrameRole.USER if is_user_file(path) else _FrameRole.LIBRARY


@dataclass
class Caller:
    """A summary of the call stack of a read that user code caused."""

    stdlib_functions: list[str] = field(default_factory=list)  # Between the read and user code, innermost first.
    library_frame: FrameType | None = None  # The call through which user code entered a library, if any.
    user_functions: list[FunctionId] = field(default_factory=list)  # Innermost first.

    @property
    def uses_linecache(self) -> bool:
        """Whether the read goes through `linecache`, which caches the file's content."""
        return "updatecache" in self.stdlib_functions

    def is_name_in_call_arguments(self, name: str) -> bool:
        """Return True if user code passed `name`, or its trailing words in any letter case, to the library."""
        values = self.library_frame.f_locals.values() if self.library_frame else ()
        arguments = [item for value in values for item in (value if type(value) is tuple else [value])]
        return any(type(text) is str and f"_{name}".upper().endswith(f"_{text}".upper()) for text in arguments)

    def has_specified_path(self, path: str) -> bool:
        """Return True if user code specified `path`, and False if a library that it called selected the path."""
        if self.library_frame is None:
            return True
        arguments = [value for value in self.library_frame.f_locals.values() if isinstance(value, str | os.PathLike)]
        return any(
            f"{path}/".startswith(f"{os.path.abspath(argument)}/")
            for argument in arguments
            if argument and argument != "/"
        )


def find_caller(user_package_paths: tuple[str, ...], is_user_thread: bool, skip_import_frames: bool) -> Caller | None:
    """Return the caller of the current read, or None if user code did not cause it.

    Installed code under `user_package_paths` is treated as user code.
    """
    caller, is_through_storage = Caller(), False
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        role = (
            _FrameRole.USER
            if code.co_filename.startswith(user_package_paths)
            else _get_frame_role(code.co_filename, str(frame.f_globals.get("__name__")))
        )
        if role is _FrameRole.USER:
            caller.user_functions.append((code.co_filename, code.co_qualname))
        elif code.co_filename.startswith(_TRACKER_DIRECTORY):
            pass
        elif role in (_FrameRole.MRFLOW_CALLER, _FrameRole.MRFLOW_OTHER):
            is_user_read = caller.user_functions or (role is _FrameRole.MRFLOW_CALLER and not is_through_storage)
            return caller if is_user_read else None
        elif caller.user_functions or (skip_import_frames and code.co_filename.startswith("<frozen importlib")):
            pass
        elif role is _FrameRole.UNTRACKED_STDLIB or code.co_qualname == "SourceLoader.get_code":
            return None
        elif role is _FrameRole.LIBRARY:
            caller.library_frame = frame
        elif role is _FrameRole.MRFLOW_STORAGE:
            is_through_storage, caller.library_frame = True, None
        else:
            caller.stdlib_functions.append(code.co_name)
        frame = frame.f_back
    return caller if caller.user_functions or (is_user_thread and not is_through_storage) else None
