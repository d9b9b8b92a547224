"""Interception of reads. Python's audit events report most, and wrappers around a few functions report the rest.

Neither can be uninstalled, so both stay for the lifetime of the process. They do nothing while there is no listener.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

EventListener = Callable[[str, tuple[Any, ...]], None]

_AUDITED_EVENTS = frozenset(
    "open import exec glob.glob/2 pathlib.Path.glob pathlib.Path.rglob sqlite3.connect subprocess.Popen ctypes.dlopen "
    "os.listdir os.scandir os.mkdir os.rename os.remove os.link os.symlink os.system os.posix_spawn os.fork "
    "tempfile.mkstemp tempfile.mkdtemp pickle.find_class sqlite3.connect/handle".split()
)
_listeners: dict[int, list[EventListener]] = {}  # By the id of the thread that registered them, innermost last.
_thread_state = threading.local()
module_code_by_path: dict[str, CodeType] = {}  # The modules that were executed while a listener was registered.


@contextmanager
def register_listener(listener: EventListener) -> Iterator[None]:
    """Send `listener` the events of this thread, and those of threads that have no listener."""
    _install_hooks()
    thread_id = threading.get_ident()
    _listeners.setdefault(thread_id, []).append(listener)
    try:
        yield
    finally:
        _listeners[thread_id].remove(listener)
        if not _listeners[thread_id]:
            del _listeners[thread_id]


@contextmanager
def suppress_events() -> Iterator[None]:
    """Discard this thread's events inside the block, so that a listener can access files itself."""
    _thread_state.is_suppressed = True
    try:
        yield
    finally:
        _thread_state.is_suppressed = False


def _dispatch_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _listeners or getattr(_thread_state, "is_suppressed", False):
        return
    _thread_state.is_suppressed = True  # A listener accesses files too.
    try:
        thread_listeners = _listeners.get(threading.get_ident())
        for stack in [thread_listeners] if thread_listeners else list(_listeners.values()):
            for listener in stack[-1:]:
                listener(event, arguments)
    finally:
        _thread_state.is_suppressed = False


def _handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event in (_AUDITED_EVENTS or ()):  # Globals are None during interpreter shutdown.
        if event == "exec" and getattr(arguments[0], "co_name", "") == "<module>" and _listeners:
            module_code_by_path[arguments[0].co_filename] = arguments[0]
        _dispatch_event(event, arguments)


def _wrap_function(owner: Any, name: str, event: str) -> None:
    """Replace the function `name` of the module or class `owner` with a wrapper that dispatches `event`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        if _listeners and arguments and options.get("dir_fd") is None:
            _dispatch_event(event, arguments)
        return original(*arguments, **options)

    wrapper.__module__ = getattr(owner, "__name__", "os")  # pickle looks the function up in this module.
    vars(wrapper)["observed_function"] = original
    for support_set in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids:
        if original in support_set:
            support_set.add(wrapper)
    setattr(owner, name, wrapper)


@functools.cache
def _install_hooks() -> None:
    sys.addaudithook(_handle_audit_event)
    for name in "stat", "lstat", "access":
        _wrap_function(os, name, "stat")
    _wrap_function(os, "readlink", "readlink")
    # Polars and pyarrow open files in native code, but first pass each path to `expanduser`.
    _wrap_function(os.path, "expanduser", "expanduser")
    _wrap_function(type(os.environ), "__getitem__", "environ.get")
    _wrap_function(type(os.environ), "__iter__", "environ.list")
    # `import_module` has no audit event, and user code may already hold a direct reference to it.
    _wrap_function(importlib._bootstrap, "_gcd_import", "import_module")
