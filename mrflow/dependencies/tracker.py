"""Conversion of the audit events of one attempt, or of one call of `flow()`, into tracked reads and writes."""

from __future__ import annotations

import copy
import glob
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from urllib.parse import unquote, urlsplit

from mrflow.dependencies import audit_hooks
from mrflow.dependencies.native_opens import NativeOpenWatcher
from mrflow.dependencies.path_heuristics import DependencyKey, expand_scanned_path, iter_command_dependencies
from mrflow.dependencies.resolver import DependencyResolver, get_version_token, to_stored_path
from mrflow.dependencies.sqlite_tables import watch_connection, watch_new_connection
from mrflow.dependencies.stack_inspection import Caller, find_caller
from mrflow.dependencies.static_dependencies import TrackingSpec
from mrflow.fingerprint.static_references import FunctionId
from mrflow.storage.dependency_records import CWD_MARKER, VARIABLE_DEPENDENCY_TYPES, DependencyRecord, DependencyType

_IGNORED_PREFIXES = ("/proc/", "/sys/", "/dev/fd/", "/dev/std", "/dev/tty", "/dev/pts/", "/dev/null/", "/dev/urandom/")
_SYSTEM_PREFIXES = ("/etc/", "/usr/", "/lib/", "/lib64/", "/var/lib/", "/var/run/", "/var/cache/", "/run/", "/System/")
_DIRECT_STAT_STACKS: tuple[list[str], ...] = ([], ["getsize"], ["getmtime"], ["getctime"], ["stat"])
# Any other function of the standard library reads an environment variable for internal purposes.
_ENVIRONMENT_ACCESSORS = set(
    "get getenv __contains__ __getitem__ setdefault pop expandvars expanduser home "
    "convert substitute safe_substitute".split()
)
_GLOB_FUNCTIONS = {"_iterdir", "_select_from", "_iterate_directories", "select_wildcard", "select_recursive_step"}


@dataclass
class TrackedRead:
    """A dependency that the code has accessed."""

    record: DependencyRecord | None = (
        None  # A file's content is hashed later, once it is known that the code only read it.
    )
    version_token: str = ""  # Of a file, at the time it was opened.
    may_be_written: bool = False  # Whether the code could modify the file without another event.
    is_indirect: bool = False  # Whether a library or the import system, not user code, selected the dependency.
    functions: set[FunctionId] = field(default_factory=set)  # The user functions that were on the stack.

    def copy(self) -> TrackedRead:
        return replace(self, functions=self.functions.copy())


class DependencyTracker:
    """A listener for audit events that records those that user code caused."""

    def __init__(self, resolver: DependencyResolver, user_package_paths: tuple[str, ...] = ()) -> None:
        self.resolver, self._user_package_paths = resolver, user_package_paths
        self.start_time = time.time()
        self.reads: dict[DependencyKey, TrackedRead] = {}
        self.written_paths: set[str] = set()  # Absolute. Every path under one of them is treated as written too.
        self.lazy_imports: dict[str, set[FunctionId]] = {}  # The modules imported at run time, with their importers.
        self.direct_imports: set[str] = set()  # Not by a library. If one is missing, its absence is a dependency.
        self.executed_files: dict[str, set[FunctionId]] = {}  # Python files that were executed as modules.
        self.used_native_code = False
        self.has_listed_environment = False
        self.library_variables: dict[str, set[FunctionId]] = {}  # Variables that a library read, with its callers.
        self.tables: dict[str, TrackedRead] = {}  # SQLite tables. `may_be_written` is True if a statement writes one.
        self.native_open_watcher: NativeOpenWatcher | None = None
        self._initial_directory = os.getcwd()
        self._initial_thread_ids = {thread.ident for thread in threading.enumerate()}
        self._pending_listed_variables: set[str] = set()
        self._seen_commands: set[tuple[str, ...]] = set()

    def track_reads(self) -> AbstractContextManager[None]:
        return audit_hooks.register_listener(self._handle_event)

    def watch_native_opens(self, spec: TrackingSpec) -> None:
        """Start tracking what the native code in `spec` reads. Call `close` afterwards."""
        if spec.opens_files_natively:
            self.native_open_watcher = NativeOpenWatcher(self.resolver.is_owned_path)
            self.add_strings(spec.static_references.strings)
        if (sqlite3 := sys.modules.get("sqlite3")) and "set_authorizer" not in spec.static_references.names:
            modules = filter(None, map(sys.modules.get, spec.static_references.opaque_value_modules))
            for value in [value for module in modules for value in vars(module).values()]:
                if issubclass(type(value), sqlite3.Connection):
                    watch_connection(value, partial(self._record_table, []))

    def add_strings(self, strings: Iterable[str]) -> None:
        """Pass `strings`, from which the code may compute paths, to the watcher of native opens."""
        if self.native_open_watcher:
            with audit_hooks.suppress_events():
                self.native_open_watcher.add_strings(strings)

    def close(self) -> None:
        if self.native_open_watcher:
            self.native_open_watcher.close()

    def copy_state(self, omitted_keys: Container[DependencyKey]) -> DependencyTracker:
        """Return a copy without the reads `omitted_keys`, which other threads do not update."""
        tracker = copy.copy(self)
        tracker.reads = {key: read.copy() for key, read in self.reads.copy().items() if key not in omitted_keys}
        tracker.tables = {name: read.copy() for name, read in self.tables.copy().items()}
        tracker.lazy_imports, tracker.executed_files, tracker.library_variables = (
            {name: functions.copy() for name, functions in entries.copy().items()}
            for entries in (self.lazy_imports, self.executed_files, self.library_variables)
        )
        tracker.written_paths = self.written_paths.copy()
        return tracker

    def get_current_states(self) -> list[tuple[str, str | None]]:
        """Return the state of each file and environment variable that has been read so far."""
        with audit_hooks.suppress_events():
            return [(name, self._get_state(dependency_type, name)) for dependency_type, name in sorted(self.reads)]

    def _get_state(self, dependency_type: DependencyType, name: str) -> str | None:
        if dependency_type in VARIABLE_DEPENDENCY_TYPES:
            return os.environ.get(name)
        return self.resolver.create_record(dependency_type, name).state

    def _record_table(self, functions: list[FunctionId], name: str, is_written: bool) -> None:
        read = self.tables.setdefault(to_stored_path(name), TrackedRead())
        read.may_be_written |= is_written
        read.functions.update(functions)

    def _handle_find_class(self, caller: Caller, module_name: str, class_name: str) -> None:
        """Record `module_name` as a dependency, because static analysis cannot find an unpickled object's class."""
        if caller.user_functions:
            self.lazy_imports.setdefault(module_name, set()).update(caller.user_functions)

    def _handle_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "environ.get" and (DependencyType.VARIABLE, arguments[1]) in self.reads:
            return  # A fast path: code often reads the same variable for every record.
        if event.startswith("tempfile."):
            self.written_paths.add(os.path.abspath(os.fsdecode(arguments[0])))
            return
        is_new_thread = threading.get_ident() not in self._initial_thread_ids
        if caller := find_caller(self._user_package_paths, is_new_thread, skip_import_frames=event == "exec"):
            _EVENT_HANDLERS[event](self, caller, *arguments)

    def _normalize_path(self, raw_path: object) -> str | None:
        """Return the stored form of `raw_path`, or None for a file descriptor or a path that affects no result."""
        if not isinstance(raw_path, str | bytes | os.PathLike) or "\0" in (path := os.fsdecode(raw_path)):
            return None
        absolute_path = os.path.abspath(path)
        if (
            not path
            or f"{absolute_path}/".startswith(_IGNORED_PREFIXES)
            or "/__pycache__" in path
            or self.resolver.is_owned_path(absolute_path)
        ):
            return None
        return to_stored_path(path if os.getcwd() == self._initial_directory else os.path.join(os.getcwd(), path))

    def _record_path_read(
        self, caller: Caller, dependency_type: DependencyType, raw_path: object, may_be_written: bool = False
    ) -> None:
        if (path := self._normalize_path(raw_path)) is None:
            return
        read = self.reads.get((dependency_type, path))
        if read is None:
            absolute_path = os.path.abspath(path)
            is_indirect = not caller.has_specified_path(absolute_path)
            if is_indirect and _is_system_or_library_path(absolute_path):
                return
            read = TrackedRead(is_indirect=is_indirect or caller.uses_linecache)
            self.reads[dependency_type, path] = read
            if dependency_type is DependencyType.FILE:
                read.version_token = get_version_token(path)
        # Code may poll for a file, so the last existence check is the one that is recorded.
        if dependency_type is DependencyType.EXISTENCE or (
            dependency_type is not DependencyType.FILE and read.record is None
        ):
            read.record = self.resolver.create_record(dependency_type, path)
        read.may_be_written |= may_be_written
        read.functions.update(caller.user_functions)

    def _record_writes(self, caller: Caller, *paths: object) -> None:
        self.written_paths.update(os.path.abspath(path) for path in map(self._normalize_path, paths) if path)

    def _handle_open(self, caller: Caller, path: object, mode: str | None, flags: int) -> None:
        access_mode = flags & os.O_ACCMODE
        if access_mode == os.O_WRONLY or flags & (os.O_TRUNC | os.O_EXCL):
            self._record_writes(caller, path)
        elif not (isinstance(path, str) and os.path.isdir(path)):
            self._record_path_read(caller, DependencyType.FILE, path, may_be_written=access_mode == os.O_RDWR)

    def _handle_mkdir(self, caller: Caller, path: Any, *_: object) -> None:
        if not os.path.exists(path):
            self._record_writes(caller, path)
        elif normalized_path := self._normalize_path(path):
            self.reads.pop((DependencyType.EXISTENCE, normalized_path), None)

    def _handle_stat(self, caller: Caller, path: object, *_: object) -> None:
        if not _GLOB_FUNCTIONS.intersection(caller.stdlib_functions) and "_glob0" not in caller.stdlib_functions:
            is_direct = caller.library_frame is None and caller.stdlib_functions in _DIRECT_STAT_STACKS
            self._record_path_read(caller, DependencyType.STATUS if is_direct else DependencyType.EXISTENCE, path)

    def _handle_listdir(self, caller: Caller, path: object) -> None:
        if not _GLOB_FUNCTIONS.intersection(caller.stdlib_functions):
            self._record_path_read(caller, DependencyType.DIRECTORY, "." if path is None else path)

    def _handle_glob(self, caller: Caller, pattern: Any, directory: Any) -> None:
        working_directory, marker, suffix = to_stored_path(os.fsdecode(directory or ".")).rpartition(CWD_MARKER)
        full_pattern = os.path.join(working_directory + marker + glob.escape(suffix), os.fsdecode(pattern))
        self._record_path_read(caller, DependencyType.GLOB, full_pattern)

    def _handle_expanduser(self, caller: Caller, raw_path: Any) -> None:
        """Record `raw_path`, a file, directory or glob that a library is about to pass to its native code."""
        path = os.path.expanduser(os.fsdecode(raw_path))
        if caller.library_frame is None or "\0" in path or not caller.has_specified_path(os.path.abspath(path)):
            return
        for dependency_type, name in expand_scanned_path(path):
            self._record_path_read(caller, dependency_type, name, may_be_written=dependency_type is DependencyType.FILE)

    def _handle_sqlite_connect(self, caller: Caller, database: Any) -> None:
        self.used_native_code = True  # Its SQL can attach other files.
        path = os.fsdecode(database)
        path = unquote(urlsplit(path).path) if path.startswith("file:") else path
        if path != ":memory:":
            self._record_path_read(caller, DependencyType.FILE, path, may_be_written=True)

    def _handle_dlopen(self, caller: Caller, name: object) -> None:
        self.used_native_code = True
        self._record_path_read(caller, DependencyType.FILE, name)

    def _record_subprocess(self, caller: Caller, arguments: Iterable[Any], directory: Any = None) -> None:
        self.used_native_code = True
        directory = os.fsdecode(directory or "")
        command = tuple(map(os.fsdecode, arguments))
        if caller.library_frame is None and (directory, *command) not in self._seen_commands:
            self._seen_commands.add((directory, *command))
            for dependency_type, name in iter_command_dependencies(list(command), directory):
                if dependency_type in (DependencyType.FILE, DependencyType.GLOB):
                    self._record_path_read(caller, dependency_type, name, may_be_written=True)
                else:
                    self._record_non_path_read(caller, dependency_type, name)

    def record_command(self, arguments: Iterable[str]) -> None:
        """Record the dependencies of the command `arguments`, which mrflow runs on behalf of user code."""
        with audit_hooks.suppress_events():
            self._record_subprocess(Caller(), arguments)

    def _handle_popen(self, caller: Caller, executable: Any, argv: Any, directory: Any, environment: object) -> None:
        arguments = [] if isinstance(argv, str | bytes | os.PathLike) else list(argv)[1:]
        self._record_subprocess(caller, [executable, *arguments], directory)

    def _record_non_path_read(self, caller: Caller, dependency_type: DependencyType, name: str) -> None:
        if (dependency_type, name) not in self.reads:
            self.reads[dependency_type, name] = TrackedRead(record=self.resolver.create_record(dependency_type, name))
            if (
                dependency_type is DependencyType.VARIABLE and self.native_open_watcher
            ):  # Native code may get a path built from it.
                self.native_open_watcher.add_strings([os.environ.get(name, "")])
        self.reads[dependency_type, name].functions.update(caller.user_functions)

    def _handle_environ_get(self, caller: Caller, _: object, name: Any) -> None:
        if not isinstance(name, str | bytes):
            return
        if (name := os.fsdecode(name)) in self._pending_listed_variables:
            self._pending_listed_variables.discard(name)  # Copying the environment reads every variable once.
        elif (
            caller.library_frame is None and _ENVIRONMENT_ACCESSORS.issuperset(caller.stdlib_functions)
        ) or caller.is_name_in_call_arguments(name):
            self._record_non_path_read(caller, DependencyType.VARIABLE, name)
        elif caller.library_frame:
            self.library_variables.setdefault(name, set()).update(caller.user_functions)

    def _handle_environ_list(self, caller: Caller, _: object) -> None:
        self.has_listed_environment = True
        self._pending_listed_variables = set(os.environ)

    def _handle_import(self, caller: Caller, name: str, *_: object) -> None:
        if caller.library_frame is None:
            self.direct_imports.add(name)
        if caller.user_functions:
            self.lazy_imports.setdefault(name, set()).update(caller.user_functions)

    def _handle_import_module(self, caller: Caller, name: str, package: str | None = None, level: int = 0) -> None:
        if isinstance(name, str) and (package or not level):
            self._handle_import(caller, importlib.util.resolve_name("." * level + name, package))

    def _handle_exec(self, caller: Caller, code: Any) -> None:
        if (
            getattr(code, "co_name", "") == "<module>"
            and code.co_filename.endswith(".py")
            and os.path.isfile(code.co_filename)
        ):
            self.executed_files.setdefault(code.co_filename, set()).update(caller.user_functions)

    def _handle_fork(self, caller: Caller) -> None:
        self.used_native_code = True


def _is_system_or_library_path(path: str) -> bool:
    if f"{path}/".startswith(f"{os.getcwd()}/") and "/site-packages/" not in path and "/." not in path:
        return False
    dotfile_prefix = os.path.expanduser("~/.")
    prefixes = (*_SYSTEM_PREFIXES, dotfile_prefix, f"{sys.prefix}/", f"{sys.base_prefix}/")
    return path.startswith(prefixes) or "-packages/" in path


_EVENT_HANDLERS: dict[str, Callable[..., None]] = {
    "open": DependencyTracker._handle_open,
    "stat": DependencyTracker._handle_stat,
    "readlink": lambda tracker, caller, path: tracker._record_path_read(caller, DependencyType.LINK, path),
    "expanduser": DependencyTracker._handle_expanduser,
    "os.listdir": DependencyTracker._handle_listdir,
    "os.scandir": DependencyTracker._handle_listdir,
    "glob.glob/2": lambda tracker, caller, pattern, _, root, __: tracker._handle_glob(caller, pattern, root),
    "pathlib.Path.glob": lambda tracker, caller, root, pattern: tracker._handle_glob(caller, pattern, root),
    "pathlib.Path.rglob": lambda tracker, caller, root, pattern: tracker._handle_glob(caller, f"**/{pattern}", root),
    "os.mkdir": DependencyTracker._handle_mkdir,
    "os.rename": DependencyTracker._record_writes,
    "os.remove": DependencyTracker._record_writes,
    "os.link": lambda tracker, caller, _, link, *__: tracker._record_writes(caller, link),
    "os.symlink": lambda tracker, caller, _, link, *__: tracker._record_writes(caller, link),
    "sqlite3.connect": DependencyTracker._handle_sqlite_connect,
    "sqlite3.connect/handle": lambda tracker, caller, connection: watch_new_connection(
        connection, partial(tracker._record_table, caller.user_functions)
    ),
    "pickle.find_class": DependencyTracker._handle_find_class,
    "ctypes.dlopen": DependencyTracker._handle_dlopen,
    "subprocess.Popen": DependencyTracker._handle_popen,
    "os.posix_spawn": lambda tracker, caller, executable, argv, _: tracker._record_subprocess(
        caller, [executable, *argv[1:]]
    ),
    "os.system": lambda tracker, caller, command: tracker._record_subprocess(caller, ["/bin/sh", "-c", command]),
    "os.fork": DependencyTracker._handle_fork,
    "environ.get": DependencyTracker._handle_environ_get,
    "environ.list": DependencyTracker._handle_environ_list,
    "import": DependencyTracker._handle_import,
    "import_module": DependencyTracker._handle_import_module,
    "exec": DependencyTracker._handle_exec,
}
