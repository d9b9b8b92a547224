"""Resolution of the current state of each type of dependency, as seen from this process."""

from __future__ import annotations

import glob
import hashlib
import importlib.util
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePath
from types import CodeType

from mrflow.dependencies.packages import get_package_state
from mrflow.dependencies.sqlite_tables import hash_table
from mrflow.filesystem.local import LocalLocation
from mrflow.fingerprint.bytecode import analyze_code
from mrflow.fingerprint.module_source import find_transitive_imports, get_module_source
from mrflow.fingerprint.packages import is_user_module
from mrflow.storage.artifacts import compute_checksum
from mrflow.storage.dependency_records import (
    ABSENT,
    CWD_MARKER,
    PATH_DEPENDENCY_TYPES,
    UNTRACKED,
    VARIABLE_DEPENDENCY_TYPES,
    DependencyRecord,
    DependencyType,
)
from mrflow.storage.metadata_files import compute_digest

_UNREADABLE = "unreadable"
_SALT = os.urandom(8).hex()
_PBKDF2_ITERATIONS = 2000  # To slow down a brute-force search for a short password from its digest.
_checksum_cache: dict[str, tuple[str, str]] = {}  # By path: a file's version token, and its checksum at that version.


@dataclass
class DependencyResolver:
    """A resolver that creates dependency records from the current state, and validates stored records against it."""

    untracked_patterns: tuple[str, ...] = ()
    owned_paths: tuple[str, ...] = ()  # The work directory and the job's outputs, which are never dependencies.
    get_required_state: Callable[[str], str] | None = field(default=None, repr=False)  # Set only in a job's driver.
    environment: Mapping[str, str] | None = field(default=None, repr=False)  # The driver's, if it is not `os.environ`.

    def create_record(self, dependency_type: DependencyType, name: str) -> DependencyRecord:
        """Return a record of the current state of the dependency `name`."""
        if self.is_untracked(dependency_type, name):
            return DependencyRecord.from_name(dependency_type, name, UNTRACKED)
        if dependency_type in VARIABLE_DEPENDENCY_TYPES:
            return DependencyRecord.from_name(
                dependency_type, name, hash_secret(self._read_environment(dependency_type, name))
            )
        # The token is read before the content, so that a later validation detects a change between the two reads.
        version_token = (
            get_stable_version_token(name) if dependency_type in (DependencyType.FILE, DependencyType.EXTENSION) else ""
        )
        return DependencyRecord.from_name(dependency_type, name, self._get_state(dependency_type, name), version_token)

    def find_changed_records(self, records: Iterable[DependencyRecord]) -> list[DependencyRecord]:
        return [record for record in records if not self.is_valid(record)]

    def is_valid(self, record: DependencyRecord) -> bool:
        """Return True if the dependency still has the state in `record`, or is exempt from validation."""
        dependency_type, name = record.type_tag, record.name
        if dependency_type is DependencyType.WRITTEN or self.is_untracked(dependency_type, name):
            return True
        if dependency_type in VARIABLE_DEPENDENCY_TYPES:
            salt = record.state.partition(":")[0]
            return record.state == hash_secret(self._read_environment(dependency_type, name), salt)
        if dependency_type not in PATH_DEPENDENCY_TYPES:
            return record.state == self._get_state(dependency_type, name)
        return all(
            (record.version_token and record.version_token == get_version_token(path))
            or record.state == self._get_state(dependency_type, path)
            for path in get_candidate_paths(name)
        )

    def is_untracked(self, dependency_type: DependencyType, name: str) -> bool:
        aliases = [name]
        if dependency_type in PATH_DEPENDENCY_TYPES and self.untracked_patterns:
            path = os.path.abspath(name)
            aliases = [path, os.path.relpath(path), os.path.basename(path)]
        patterns = [os.path.expanduser(pattern).removeprefix("./").rstrip("/") for pattern in self.untracked_patterns]
        return any(
            fnmatchcase(alias, pattern + suffix) for pattern in patterns for alias in aliases for suffix in ("", "/*")
        )

    def _read_environment(self, dependency_type: DependencyType, name: str) -> str | None:
        """Return the value of the variable `name`, or for `Kind.VARIABLES` all variables with the prefix `name`."""
        environment = os.environ if self.environment is None else self.environment
        if dependency_type is DependencyType.VARIABLE:
            return environment.get(name)
        return repr(sorted((key, environment[key]) for key in environment if key.startswith(name)))

    def is_owned_path(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{owned_path}/") for owned_path in self.owned_paths)

    def _get_state(self, dependency_type: DependencyType, name: str) -> str:
        if dependency_type is DependencyType.REQUIRED:
            return self.get_required_state(name) if self.get_required_state else ABSENT
        try:
            if dependency_type is DependencyType.DIRECTORY:
                return self._hash_listing(name, os.listdir(name))
            if dependency_type is DependencyType.GLOB:
                return self._hash_glob_matches(name)
            return _STATE_GETTERS[dependency_type](name)
        except (FileNotFoundError, NotADirectoryError):
            return ABSENT
        except OSError:
            return _UNREADABLE  # This differs from every state in which the code could read the dependency.

    def _hash_glob_matches(self, pattern: str) -> str:
        directory, _, relative_pattern = pattern.rpartition(CWD_MARKER)
        matches = glob.glob(relative_pattern, root_dir=directory or None, recursive=True, include_hidden=True)
        return self._hash_listing(directory, matches)

    def _hash_listing(self, directory: str, names: list[str]) -> str:
        """Return the digest of `names` in `directory`, without the work directory, the outputs and their ancestors."""

        def is_tracked(name: str) -> bool:
            path = os.path.abspath(os.path.join(directory, name))
            contains_owned_path = any(owned_path.startswith(f"{path}/") for owned_path in self.owned_paths)
            is_generated = (
                self.is_owned_path(path)
                or contains_owned_path
                or "__pycache__" in name
                or name.endswith(".mrflow.json")
            )
            return not is_generated and not self.is_untracked(DependencyType.FILE, path)

        return compute_digest(sorted(filter(is_tracked, names)))


def to_stored_path(path: str) -> str:
    """Return `path` as the code passed it, with a marker after the working directory if it starts with that."""
    # `normpath` would resolve `link/..` to the directory that contains the link.
    path, working_directory = str(PurePath(path)), os.getcwd()
    if working_directory != "/" and f"{path}/".startswith(f"{working_directory}/"):
        return working_directory + CWD_MARKER + (path.removeprefix(working_directory).lstrip("/") or ".")
    return path


def get_candidate_paths(name: str) -> list[str]:
    """Return the paths at which to validate the stored path `name`.

    From another working directory, it is unknown whether the project has moved, so both the absolute path and the
    relative path are candidates.
    """
    directory, marker, relative_path = name.partition(CWD_MARKER)
    if not marker or directory == os.getcwd():
        return [name]
    existing_paths = [
        path
        for path in (name, relative_path)
        if os.path.lexists(path) or glob.glob(path, recursive=True) or os.path.isfile(os.path.dirname(path))
    ]
    return existing_paths or [name]


def get_version_token(path: str) -> str:
    """Return a string that changes whenever the file at `path` does, or "" if the file is missing or inaccessible."""
    try:
        info = LocalLocation(path).get_info()
    except OSError:
        return ""
    return info.version_token + _get_write_ahead_log_token(path) if info else ""


def get_stable_version_token(path: str) -> str:
    """Return the version token of `path`, or "" if its mtime is so recent that a write could keep the same token."""
    version_token = get_version_token(path)
    info = version_token and LocalLocation(path).get_info()
    return version_token if info and info.has_stable_version(time.time()) else ""


def _locate_write_ahead_log(path: str) -> LocalLocation:
    """Return the sibling file in which SQLite keeps the latest changes to the database at `path`."""
    return LocalLocation(f"{os.path.realpath(path) if os.path.islink(path) else path}-wal")


def _get_write_ahead_log_token(path: str) -> str:
    log_info = _locate_write_ahead_log(path).get_info() if len(os.path.basename(path)) < 200 else None
    return f" {log_info.content_token}" if log_info and log_info.size else ""


def hash_secret(value: str | None, salt: str = _SALT) -> str:
    """Return the stored state of an environment variable. It is a salted hash, because `value` may be a secret."""
    return ABSENT if value is None else _compute_salted_digest(value, salt)


@cache
def _compute_salted_digest(value: str, salt: str) -> str:
    return f"{salt}:{hashlib.pbkdf2_hmac('sha256', os.fsencode(value), salt.encode(), _PBKDF2_ITERATIONS, 12).hex()}"


def _hash_file_content(path: str) -> str:
    if not stat.S_ISREG(os.stat(path).st_mode):
        return "not a plain file"  # Reading a pipe or a device would consume its data, or never finish.
    version_token = get_stable_version_token(path)
    if version_token and _checksum_cache.get(path, ("", ""))[0] == version_token:
        return _checksum_cache[path][1]
    checksum = compute_checksum(LocalLocation(path))
    if _get_write_ahead_log_token(path):
        checksum = compute_digest(checksum, compute_checksum(_locate_write_ahead_log(path)))
    _checksum_cache[path] = version_token, checksum
    return checksum


def _get_table_digest(name: str) -> str:
    version_token = get_stable_version_token(os.path.dirname(name))
    if not version_token or _checksum_cache.get(name, ("", ""))[0] != version_token:
        _checksum_cache[name] = version_token, hash_table(name)
    return _checksum_cache[name][1]


def _get_stat_state(path: str) -> str:
    file_stat = os.stat(path)
    return "folder" if stat.S_ISDIR(file_stat.st_mode) else f"{file_stat.st_size}:{file_stat.st_mtime_ns}"


def _hash_executable(name: str) -> str:
    path = shutil.which(name)
    return _hash_file_content(path) if path else ABSENT


def _hash_source_file(path: str) -> str:
    with open(path, "rb") as file:
        source = file.read()
    try:
        return hash_module_code(compile(source, path, "exec", dont_inherit=True))
    except (SyntaxError, ValueError):
        return _UNREADABLE


def hash_module_code(code: CodeType) -> str:
    return analyze_code(code).digest


def _get_importable_state(module_name: str) -> str:
    try:
        return "found" if module_name in sys.modules or importlib.util.find_spec(module_name) else ABSENT
    except ImportError:  # Its parent package is missing.
        return ABSENT


def get_script_module_name() -> str | None:
    """Return the module name of the main script, which identifies it whether it is run or imported."""
    source = get_module_source("__main__")
    return os.path.basename(source.path).removesuffix(".py") if source else None


def _get_loaded_module_name(module_name: str) -> str:
    return "__main__" if module_name == get_script_module_name() and module_name not in sys.modules else module_name


def list_import_side_effects(module_name: str) -> list[str]:
    """Return the import-time statements that modify libraries, in `module_name` and the user modules it imports."""
    imports = find_transitive_imports([_get_loaded_module_name(module_name)], import_time_only=True)
    user_modules = [name for name in imports if is_user_module(name)]
    return sorted(effect for source in map(get_module_source, user_modules) if source for effect in source.side_effects)


def _hash_annotations(module_name: str) -> str:
    source = get_module_source(_get_loaded_module_name(module_name))
    return compute_digest(source.annotations) if source else ABSENT


_STATE_GETTERS: dict[DependencyType, Callable[[str], str]] = {
    DependencyType.FILE: _hash_file_content,
    DependencyType.EXISTENCE: lambda path: "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file",
    DependencyType.STATUS: _get_stat_state,
    DependencyType.LINK: lambda path: compute_digest(os.readlink(path)),
    DependencyType.EXECUTABLE: _hash_executable,
    DependencyType.SOURCE: _hash_source_file,
    DependencyType.EXTENSION: _hash_file_content,
    DependencyType.IMPORTABLE: _get_importable_state,
    DependencyType.PACKAGE: get_package_state,
    DependencyType.STATEMENTS: lambda module_name: compute_digest(list_import_side_effects(module_name)),
    DependencyType.ANNOTATIONS: _hash_annotations,
    DependencyType.TABLE: _get_table_digest,
}
