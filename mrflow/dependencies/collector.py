"""Collection of dependency records after user code has run, from its static references and its tracked reads."""

from __future__ import annotations

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType

from mrflow.dependencies import cache_tracking
from mrflow.dependencies.audit_hooks import module_code_by_path
from mrflow.dependencies.resolver import get_version_token, hash_module_code, to_stored_path
from mrflow.dependencies.sqlite_tables import format_table_name, list_tables
from mrflow.dependencies.static_dependencies import TrackingSpec, iter_code_dependencies, uses_native_code
from mrflow.dependencies.tracker import DependencyTracker, TrackedRead
from mrflow.filesystem.local import LocalLocation
from mrflow.fingerprint.bytecode import analyze_code
from mrflow.fingerprint.module_source import find_transitive_imports, get_module_source
from mrflow.fingerprint.normalizers import extract_file_names
from mrflow.fingerprint.packages import is_user_file, is_user_module
from mrflow.fingerprint.static_references import FunctionId
from mrflow.storage.dependency_records import (
    CHANGED_DURING_READ,
    CODE_DEPENDENCY_TYPES,
    PATH_DEPENDENCY_TYPES,
    DependencyRecord,
    DependencyType,
)

# Returns a function that clears the state that the code has cached in this process, or None if there is no state.
CacheFinder = Callable[[], cache_tracking.CacheClearer | None]

_STAT_FIELD_NAMES = {"st_size", "st_mtime", "st_mtime_ns"}
_DYNAMIC_MODULE_LOOKUP_NAMES = {"__import__", "__subclasses__", "modules"}


def collect_dependencies(
    tracker: DependencyTracker, spec: TrackingSpec, input_strings: set[str], find_cache: CacheFinder
) -> list[DependencyRecord]:
    """Return the dependency records of the code that ran under `tracker`.

    `input_strings` are the strings that the code received as input records.
    """
    return _DependencyCollector(tracker, spec, input_strings).collect_records(find_cache)


class _DependencyCollector:
    def __init__(self, tracker: DependencyTracker, spec: TrackingSpec, input_strings: set[str]) -> None:
        self._tracker, self._spec, self._resolver = tracker, spec, tracker.resolver
        self._runtime_strings = input_strings  # In addition to the static strings in `spec`.
        self._uses_native_code = spec.uses_native_code or tracker.used_native_code
        self._functions = set(spec.static_references.functions)

    def collect_records(self, find_cache: CacheFinder) -> list[DependencyRecord]:
        self._add_lazy_imports()
        if self._uses_native_code:
            self._add_referenced_files()
        self._add_natively_opened_files()
        self._add_library_variables()
        if self._tracker.has_listed_environment:
            self._add_referenced_variables()
        if self._spec.static_references.names & _STAT_FIELD_NAMES:
            self._add_stats_of_listed_files()
        reads = dict(self._iter_final_reads())
        written_tables = self._add_tables(reads)
        cache_tracking.update_records(list(reads))
        cached_records = [
            record
            for record in cache_tracking.get_cached_records(self._functions)
            if not self._is_written(record.type_tag, record.name) and not self._is_owned_file(record)
        ]
        self._register_cached_reads(reads, find_cache)
        write_records = [
            DependencyRecord.from_name(DependencyType.WRITTEN, to_stored_path(path), "")
            for path in [*self._list_existing_written_paths(), *written_tables]
        ]
        native_records = self._spec.native_only_records if self._uses_native_code else []
        records_by_key = {
            record.resource_key: record
            for record in [*cached_records, *native_records, *self._spec.static_records, *reads, *write_records]
        }
        return [
            record
            for _, record in sorted(records_by_key.items())
            if not (self._spec.is_pinned and record.type_tag in CODE_DEPENDENCY_TYPES)
        ]

    def _is_owned_file(self, record: DependencyRecord) -> bool:
        return record.type_tag is DependencyType.FILE and self._resolver.is_owned_path(os.path.abspath(record.name))

    def _add_lazy_imports(self) -> None:
        """Add the modules that were imported at run time.

        Python executes a module once per process, so later importers get this dependency from `cache_tracking`.
        """
        tracker = self._tracker
        imports = dict(tracker.lazy_imports)
        if self._spec.static_references.names & _DYNAMIC_MODULE_LOOKUP_NAMES:
            imports |= {name: set() for name in list(sys.modules) if name != "__main__" and _has_user_file(name)}
        for name, importers in imports.items():
            modules = find_transitive_imports([name])
            self._uses_native_code |= uses_native_code(modules)
            for dependency_type, dependency_name in iter_code_dependencies(modules):
                self._add_read(dependency_type, dependency_name, importers)
            if name not in sys.modules and name in tracker.direct_imports:
                self._add_read(DependencyType.IMPORTABLE, name, importers)
            for source in filter(None, map(get_module_source, filter(is_user_module, modules))):
                self._add_source(source.path, importers, module_code_by_path.get(source.path, source.code))
        for path, callers in tracker.executed_files.items():
            if is_user_file(path):
                self._add_source(path, callers, module_code_by_path[path])

    def _add_source(self, path: str, importers: set[FunctionId], code: CodeType) -> None:
        record = DependencyRecord.from_name(DependencyType.SOURCE, to_stored_path(path), hash_module_code(code))
        self._tracker.reads[DependencyType.SOURCE, to_stored_path(path)] = TrackedRead(
            record, is_indirect=True, functions=importers
        )
        self._tracker.reads.pop((DependencyType.FILE, to_stored_path(path)), None)
        self._functions.add((path, "<module>"))
        self._runtime_strings = self._runtime_strings | analyze_code(code).strings

    def _add_read(self, dependency_type: DependencyType, name: str, functions: set[FunctionId]) -> None:
        read = TrackedRead(self._resolver.create_record(dependency_type, name), is_indirect=True, functions=functions)
        self._tracker.reads.setdefault((dependency_type, name), read)

    def _add_referenced_files(self) -> None:
        """Add the files that the code's strings or SQL files refer to, because native code may have read them."""
        reads = self._tracker.reads
        sql_paths = [
            name for dependency_type, name in reads if dependency_type is DependencyType.FILE and name.endswith(".sql")
        ]
        for path in filter(os.path.isfile, sql_paths):
            self._runtime_strings = self._runtime_strings | extract_file_names(LocalLocation(path).read(0, 1 << 16))
        keys = [*self._spec.referenced_files, *self._spec.iter_referenced_files(self._runtime_strings)]
        for dependency_type, name in keys:
            is_code = name.endswith(".py")  # Such as `__file__`. Code is tracked by its bytecode, not by its text.
            if not is_code and not self._resolver.is_owned_path(os.path.abspath(name)):
                record = (
                    None
                    if dependency_type is DependencyType.FILE
                    else self._resolver.create_record(dependency_type, name)
                )
                read = TrackedRead(record, get_version_token(name), may_be_written=True)
                reads.setdefault((dependency_type, name), read)

    def _add_natively_opened_files(self) -> None:
        def is_source(path: str) -> bool:
            location = LocalLocation(os.path.abspath(path))
            return any(pattern.contains_location(location) for pattern in self._spec.source_patterns)

        watcher = self._tracker.native_open_watcher
        for dependency_type, path in watcher.get_dependencies(is_source) if watcher else ():
            name = to_stored_path(path)
            record = (
                None if dependency_type is DependencyType.FILE else self._resolver.create_record(dependency_type, name)
            )
            read = TrackedRead(record, get_version_token(name), may_be_written=True, functions=set(self._functions))
            self._tracker.reads.setdefault((dependency_type, name), read)

    def _add_library_variables(self) -> None:
        """Add the environment variables that a library read and the code references. The rest are library internals."""
        references = self._spec.static_references
        names = {text.upper() for text in (*self._runtime_strings, *references.strings, *references.field_names)}
        for name, functions in self._tracker.library_variables.items():
            if name.upper() in names:
                self._add_read(DependencyType.VARIABLE, name, functions)

    def _add_tables(self, reads: dict[DependencyRecord, TrackedRead]) -> list[str]:
        """Add to `reads` the read-only tables of each SQLite database that was written. Return the written tables.

        A database that was only read is a dependency as a whole file.
        """
        tables = self._tracker.tables
        written_tables = [name for name, read in tables.items() if read.may_be_written]
        words = {word.lower() for text in self._spec.static_references.strings for word in re.findall(r"\w+", text)}
        for path in set() if self._spec.has_side_effects else set(map(os.path.dirname, written_tables)):
            # SQLite reports no read of a table whose only column in a statement is in a USING clause.
            referenced = {format_table_name(path, table) for table in list_tables(path) if table.lower() in words}
            for name in {*referenced, *(name for name in tables if os.path.dirname(name) == path)} - {*written_tables}:
                read = tables.get(name) or TrackedRead(functions=set(self._functions))
                reads[self._resolver.create_record(DependencyType.TABLE, name)] = read
        return written_tables

    def _add_stats_of_listed_files(self) -> None:
        """Add the size and mtime of each listed file, because an `os.scandir` entry returns them without an event."""
        directories = [
            name
            for dependency_type, name in self._tracker.reads
            if dependency_type is DependencyType.DIRECTORY and os.path.isdir(name)
        ]
        for directory in directories:
            for name in os.listdir(directory):
                if not self._resolver.is_owned_path(os.path.abspath(os.path.join(directory, name))):
                    self._add_read(DependencyType.STATUS, os.path.join(directory, name), set())

    def _add_referenced_variables(self) -> None:
        """Add the environment variables that the code references, after it has copied or listed `os.environ`."""
        for text in self._runtime_strings | self._spec.static_references.strings:
            prefixes = [text.upper()] if re.fullmatch(r"\w+_", text) else []
            for prefix in [*prefixes, *re.findall(r"\b[A-Z][A-Z0-9_]+\b", text)]:
                self._add_read(DependencyType.VARIABLES, prefix, set())
            for name in [text] if text.isidentifier() else re.findall(r"[{$(](\w+)", text):
                self._add_read(DependencyType.VARIABLE, name, set())
        for name in self._spec.static_references.field_names:
            self._add_read(DependencyType.VARIABLE, name.upper(), set())

    def _iter_final_reads(self) -> Iterator[tuple[DependencyRecord, TrackedRead]]:
        """Yield each read with its dependency record, except for the paths that the code wrote."""
        reads = self._tracker.reads
        for (dependency_type, name), read in reads.items():
            if dependency_type is DependencyType.FILE and (
                self._is_sink_database(name, read) or self._has_untracked_write(name, read)
            ):
                self._tracker.written_paths.add(os.path.abspath(name))
        for (dependency_type, name), read in reads.items():
            if self._is_written(dependency_type, name):
                continue
            record = read.record or self._resolver.create_record(dependency_type, name)
            if dependency_type is DependencyType.FILE and get_version_token(name) != read.version_token:
                record = DependencyRecord.from_name(dependency_type, name, CHANGED_DURING_READ)
            yield record, read

    def _is_sink_database(self, path: str, read: TrackedRead) -> bool:
        """Return True for a database that a sink opens, even if this partition had no records, unless it only reads."""
        tables = self._tracker.tables
        write_flags = {
            table.may_be_written for name, table in tables.items() if _is_same_path(os.path.dirname(name), path)
        }
        return self._spec.has_side_effects and read.may_be_written and write_flags != {False}

    def _has_untracked_write(self, path: str, read: TrackedRead) -> bool:
        """Return True if native code or a subprocess of the code may have created or modified `path`."""
        if not read.may_be_written and not self._tracker.used_native_code:
            return False
        if (current_token := get_version_token(path)) != read.version_token:
            return read.may_be_written or not current_token
        return bool(current_token) and self._tracker.start_time < os.stat(path).st_mtime <= time.time()

    def _is_written(self, dependency_type: DependencyType, name: str) -> bool:
        written_paths = self._tracker.written_paths
        if dependency_type not in PATH_DEPENDENCY_TYPES or dependency_type is DependencyType.TABLE or not written_paths:
            return False
        path = os.path.abspath(name)
        if dependency_type is DependencyType.EXISTENCE and any(
            os.path.dirname(child) == path for child in written_paths
        ):
            return True
        while path not in written_paths and path != "/":
            path = os.path.dirname(path)
        return path in written_paths

    def _list_existing_written_paths(self) -> list[str]:
        return [path for path in self._tracker.written_paths if os.path.lexists(path)]

    def _register_cached_reads(self, reads: dict[DependencyRecord, TrackedRead], find_cache: CacheFinder) -> None:
        cacheable_reads = {
            record: read for record, read in reads.items() if read.functions and record.state != CHANGED_DURING_READ
        }
        has_direct_read = any(not read.is_indirect for read in cacheable_reads.values())
        clear_cache = find_cache() if has_direct_read else None
        for record, read in cacheable_reads.items():
            if record.type_tag is DependencyType.SOURCE:
                unload_module = partial(_unload_module, os.path.abspath(record.name))
                cache_tracking.register_read(record, read.functions, unload_module)
            elif read.is_indirect or clear_cache:
                cache_tracking.register_read(record, read.functions, None if read.is_indirect else clear_cache)
            elif module_bodies := [function for function in read.functions if function[1] == "<module>"]:
                cache_tracking.register_read(record, module_bodies, partial(_unload_module, module_bodies[0][0]))


def _is_same_path(left: str, right: str) -> bool:
    return os.path.realpath(left) == os.path.realpath(right)


def _get_module_file(module_name: str) -> str:
    return str(getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__") or "")


def _has_user_file(module_name: str) -> bool:
    return _get_module_file(module_name) != "" and is_user_file(_get_module_file(module_name))


def _unload_module(path: str) -> bool:
    """Remove the lazily imported module at `path` from `sys.modules`, so that the next import executes it again."""
    for name in list(sys.modules):
        if _has_user_file(name) and os.path.abspath(_get_module_file(name)) == os.path.abspath(path):
            del sys.modules[name]
    return True
