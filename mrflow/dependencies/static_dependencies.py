"""The dependencies of user code that static analysis finds before the code runs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Protocol

import psutil

from mrflow.dependencies.packages import has_native_code, is_direct_install
from mrflow.dependencies.path_heuristics import DependencyKey, expand_scanned_path, iter_string_dependencies
from mrflow.dependencies.resolver import (
    DependencyResolver,
    get_script_module_name,
    list_import_side_effects,
    to_stored_path,
)
from mrflow.filesystem.path import Location
from mrflow.fingerprint.bytecode import analyze_code
from mrflow.fingerprint.module_source import get_module_source
from mrflow.fingerprint.packages import get_package_version, is_user_module
from mrflow.fingerprint.static_references import StaticReferences
from mrflow.plan.steps import Step
from mrflow.storage.dependency_records import CODE_DEPENDENCY_TYPES, DependencyRecord, DependencyType
from mrflow.storage.metadata_files import compute_digest

_NATIVE_STDLIB_MODULES = {"ctypes", "sqlite3", "dbm", "shelve", "multiprocessing"}
# These packages open files through Python, or first pass their paths to a Python function that is tracked.
_PACKAGES_WITH_TRACKED_OPENS = frozenset({"numpy", "pandas", "polars", "pyarrow", "scipy"})
_ANNOTATION_API_NAMES = set("__annotations__ annotation get_annotations get_type_hints return_annotation".split())
_TIME_ZONE_API_NAMES = set("astimezone ctime fromtimestamp localtime mktime timestamp tzname".split())
_LOCALE_API_NAMES = set("setlocale getlocale".split())


@dataclass
class TrackingSpec:
    """The initial state of each attempt's dependency tracking. The driver creates it."""

    resolver: DependencyResolver = field(default_factory=DependencyResolver)
    static_references: StaticReferences = field(default_factory=StaticReferences)
    static_records: list[DependencyRecord] = field(
        default_factory=list
    )  # Dependencies regardless of what the code does at run time.
    native_only_records: list[DependencyRecord] = field(
        default_factory=list
    )  # Required files that native code can open untracked.
    uses_native_code: bool = False  # According to static analysis.
    is_pinned: bool = False  # Whether the job has a `code_version`.
    has_side_effects: bool = False
    user_package_paths: tuple[str, ...] = ()  # The paths of installed packages that are user code.
    seed_digest: str | None = (
        None  # The digest of the statements, if any, that seed a library's global random generator.
    )
    source_patterns: list[Location] = field(default_factory=list)  # The input paths of the job's datasets.

    @classmethod
    def from_step(cls, step: Step, resolver: DependencyResolver, job_module: str = "") -> TrackingSpec:
        spec = cls.from_references(
            step.static_references,
            resolver,
            any(function.driver_metadata.is_pinned for function in step.serialized_functions),
            job_module,
        )
        spec.has_side_effects = step.has_side_effects
        spec.source_patterns = [listing.pattern for source in step.file_sources for listing in source.listings]
        # Native code reads TZ without an event. For a sink, an unnecessary rerun would duplicate records.
        if spec.opens_files_natively and step.static_references.functions:
            spec.static_records.append(resolver.create_record(DependencyType.VARIABLE, "TZ"))
        return spec

    @classmethod
    def from_references(
        cls, references: StaticReferences, resolver: DependencyResolver, is_pinned: bool, job_module: str = ""
    ) -> TrackingSpec:
        """Return the spec for code with the static `references`. `job_module` is the module that defines the job."""
        user_modules = [name for name in references.modules if is_user_module(name) and get_module_source(name)]
        for name in references.opaque_value_modules:
            # A connection that was opened at import time does not expose its path, but its module's strings may.
            references.strings |= analyze_code(source.code).strings if (source := get_module_source(name)) else set()
        keys = [*iter_code_dependencies(references.modules), *_iter_name_dependencies(references.names, user_modules)]
        keys += [
            (DependencyType.FILE, to_stored_path(path))
            for path in sorted(references.open_files)
            if os.path.isfile(path)
        ]
        keys += [key for path in sorted(references.scanned_paths) for key in expand_scanned_path(path)]
        keys += [(DependencyType.STATEMENTS, _get_stable_module_name(name)) for name in user_modules]
        side_effects = sorted({effect for name in user_modules for effect in list_import_side_effects(name)})
        keys += [key for effect in side_effects for key in _iter_statement_dependencies(effect)]
        if any(name.startswith("importlib") for name in references.modules) and "version" in references.names:
            keys += [
                (DependencyType.PACKAGE, text)
                for text in sorted(references.strings)
                if text.isidentifier() and get_package_version(text)
            ]
        packages = [name for dependency_type, name in keys if dependency_type is DependencyType.PACKAGE]
        user_packages = [name for name in packages if name == job_module.partition(".")[0] or is_direct_install(name)]
        return cls(
            resolver=DependencyResolver(resolver.untracked_patterns, resolver.owned_paths),
            static_references=references,
            static_records=[
                resolver.create_record(dependency_type, name)
                for dependency_type, name in keys
                if not (is_pinned and dependency_type in CODE_DEPENDENCY_TYPES)
            ],
            uses_native_code=bool(references.opaque_value_modules) or uses_native_code(references.modules),
            is_pinned=is_pinned,
            user_package_paths=tuple(path for package in user_packages for path in _get_package_paths(package)),
            seed_digest=compute_digest(side_effects) if any("seed(" in effect for effect in side_effects) else None,
        )

    @cached_property
    def opens_files_natively(self) -> bool:
        """Whether the code uses a library or a subprocess that can open files without an audit event."""
        modules = {
            name
            for name in self.static_references.modules
            if name.partition(".")[0] not in _PACKAGES_WITH_TRACKED_OPENS
        }
        return not self.has_side_effects and ("subprocess" in modules or uses_native_code(modules))

    @cached_property
    def referenced_files(self) -> list[DependencyKey]:
        return list(self.iter_referenced_files(self.static_references.strings))

    def iter_referenced_files(self, strings: set[str]) -> Iterator[DependencyKey]:
        source_directories = {
            os.path.dirname(path) for path, _ in self.static_references.functions if os.path.isfile(path)
        }
        return iter_string_dependencies(strings, source_directories)


class TrackingSpecProvider(Protocol):
    """A provider of tracking specs: the inputs of a job, or a session outside a job."""

    resolver: DependencyResolver

    def create_tracking_spec(self, step: Step) -> TrackingSpec: ...


def iter_code_dependencies(modules: Iterable[str]) -> Iterator[DependencyKey]:
    """Yield the user's compiled extensions among `modules`, and the installed packages that `modules` belong to."""
    modules = sorted(modules)
    for name in modules:
        path = getattr(sys.modules.get(name), "__file__", None) or ""
        if path.endswith(tuple(EXTENSION_SUFFIXES)) and is_user_module(name):
            yield DependencyType.EXTENSION, to_stored_path(path)
    for package in dict.fromkeys(name.partition(".")[0] for name in modules if not is_user_module(name)):
        if get_package_version(package):
            yield DependencyType.PACKAGE, package


def uses_native_code(modules: set[str]) -> bool:
    if _NATIVE_STDLIB_MODULES.intersection(name.partition(".")[0] for name in modules):
        return True
    return any(
        dependency_type is DependencyType.EXTENSION or has_native_code(name)
        for dependency_type, name in iter_code_dependencies(modules)
    )


def _iter_name_dependencies(names: set[str], user_modules: list[str]) -> Iterator[DependencyKey]:
    """Yield the dependencies that raise no event, and that the global and attribute `names` in the code imply."""
    if names & _ANNOTATION_API_NAMES:
        yield from ((DependencyType.ANNOTATIONS, _get_stable_module_name(name)) for name in user_modules)
    if names & _TIME_ZONE_API_NAMES:
        yield DependencyType.VARIABLE, "TZ"
    if names & _LOCALE_API_NAMES:
        yield from [(DependencyType.VARIABLES, "LC_"), (DependencyType.VARIABLE, "LANG")]
    if "get_config" in names:  # Luigi reads its configuration files before tracking starts.
        yield DependencyType.VARIABLE, "LUIGI_CONFIG_PATH"
        paths = "/etc/luigi/luigi.cfg", "luigi.cfg", "luigi.toml", os.environ.get("LUIGI_CONFIG_PATH")
        yield from ((DependencyType.FILE, to_stored_path(path)) for path in paths if path)


def _iter_statement_dependencies(statement: str) -> Iterator[DependencyKey]:
    """Yield the files and environment variables that `statement` references. It ran at import time, untracked."""
    for literal in re.findall(r"'([^'\\]+)'", statement):
        if os.path.isfile(literal):
            yield from [] if is_open_for_writing(literal) else [(DependencyType.FILE, to_stored_path(literal))]
        elif literal.isidentifier() and ("environ" in statement or "getenv" in statement):
            yield DependencyType.VARIABLE, literal


def is_open_for_writing(path: str) -> bool:
    """Return True if this process has `path` open in a write-only mode, as for a log file."""
    real_path = os.path.realpath(path)
    return any(
        file.path == real_path and getattr(file, "mode", "") in ("a", "w") for file in psutil.Process().open_files()
    )


def _get_stable_module_name(module_name: str) -> str:
    return get_script_module_name() or module_name if module_name == "__main__" else module_name


def _get_package_paths(package: str) -> list[str]:
    """Return the directories of the top-level `package`, or its file if it is a single module."""
    module = sys.modules.get(package)
    directories = [directory + os.sep for directory in getattr(module, "__path__", ())]
    return directories or list(filter(None, [getattr(module, "__file__", None)]))
