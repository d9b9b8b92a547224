"""Records of the resources that user code accessed at run time, and of the state of each resource."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable
from enum import StrEnum
from fnmatch import fnmatchcase
from urllib.parse import quote, unquote

import msgspec

from mrflow.storage.metadata_files import escape_surrogates

ABSENT = "absent"
UNTRACKED = "untracked"  # The `untracked` setting excludes the resource, so its state was not recorded.
CHANGED_DURING_READ = "changed while it was read"
# Marks the end of the current working directory in a stored path, so that a project is relocatable.
CWD_MARKER = "/./"


class DependencyType(StrEnum):
    """The type of resource that a dependency record describes. The values are part of the storage format."""

    FILE = "file"  # The content of a file.
    EXISTENCE = "existence"  # Whether a path is a file, a directory or absent.
    STATUS = "status"  # The size and modification time of a file.
    LINK = "link"  # The target of a symbolic link.
    DIRECTORY = "folder"  # The entry names of a directory.
    GLOB = "glob"  # The paths that match a glob pattern.
    WRITTEN = "written"  # A path that the user code modified. Its state is never checked.
    REQUIRED = "required"  # A target in `requires()` that the code could read without being tracked.
    EXECUTABLE = "program"  # The content of the executable that a name resolves to on the PATH.
    VARIABLE = "variable"  # An environment variable.
    VARIABLES = "variables"  # All environment variables with a prefix.
    SOURCE = "source"  # The code of a Python file that was imported at run time.
    EXTENSION = "extension"  # A compiled user module.
    IMPORTABLE = "importable"  # Whether a module is importable.
    PACKAGE = "package"  # An installed package and its transitive requirements.
    STATEMENTS = "statements"  # The statements by which a module configures libraries at import time.
    ANNOTATIONS = "annotations"  # The annotations of a module's functions.
    TABLE = "table"  # The rows of a table in an SQLite database, named `<path>/<table>`.


PATH_DEPENDENCY_TYPES = frozenset(
    {
        DependencyType.FILE,
        DependencyType.EXISTENCE,
        DependencyType.STATUS,
        DependencyType.LINK,
        DependencyType.DIRECTORY,
        DependencyType.GLOB,
        DependencyType.WRITTEN,
        DependencyType.SOURCE,
        DependencyType.EXTENSION,
        DependencyType.TABLE,
    }
)
VARIABLE_DEPENDENCY_TYPES = frozenset({DependencyType.VARIABLE, DependencyType.VARIABLES})
# `code_version` and `keep_finished` override changes to dependencies of these types.
CODE_DEPENDENCY_TYPES = frozenset(
    {
        DependencyType.SOURCE,
        DependencyType.EXTENSION,
        DependencyType.IMPORTABLE,
        DependencyType.PACKAGE,
        DependencyType.STATEMENTS,
        DependencyType.ANNOTATIONS,
    }
)
_LABELS = {
    DependencyType.DIRECTORY: "the directory {}",
    DependencyType.TABLE: "the table {}",
    DependencyType.GLOB: "the matches of {}",
    DependencyType.EXECUTABLE: "the program {}",
    DependencyType.VARIABLE: "the variable {}",
    DependencyType.VARIABLES: "the variables {}*",
    DependencyType.IMPORTABLE: "the module {}",
    DependencyType.PACKAGE: "the package {}",
    DependencyType.STATEMENTS: "what {} runs on import",
    DependencyType.ANNOTATIONS: "the annotations in {}",
}


class DependencyRecord(msgspec.Struct, frozen=True, array_like=True):
    """A resource that user code accessed, and its state. It is stored as an array, so the field order is fixed."""

    type_tag: DependencyType = msgspec.field(name="kind")
    escaped_name: str
    state: str
    # Files only. While the token is unchanged, the state is validated without reading the file.
    version_token: str = msgspec.field(default="", name="stamp")

    @classmethod
    def from_name(cls, type_tag: DependencyType, name: str, state: str, version_token: str = "") -> DependencyRecord:
        """Return a record with `name` percent-escaped, because JSON requires valid Unicode and file names do not."""
        escaped_name = re.sub("[%\udc80-\udcff]", lambda match: quote(match[0], errors="surrogateescape"), name)
        return cls(type_tag, escaped_name, state, version_token)

    @property
    def name(self) -> str:
        return unquote(self.escaped_name, errors="surrogateescape")

    @property
    def resource_key(self) -> tuple[DependencyType, str]:
        return self.type_tag, self.escaped_name

    def __str__(self) -> str:
        return _LABELS.get(self.type_tag, "{}").format(escape_surrogates(self.name.rpartition(CWD_MARKER)[2]))


def merge_dependencies(dependency_lists: Iterable[list[DependencyRecord]]) -> list[DependencyRecord]:
    """Return one record per resource in `dependency_lists`, excluding paths that any list records as written."""
    by_key = {dependency.resource_key: dependency for dependencies in dependency_lists for dependency in dependencies}
    modified_paths = get_written_paths(by_key.values())
    return [by_key[key] for key in sorted(by_key) if not is_written_path(by_key[key], modified_paths)]


def get_written_paths(dependencies: Iterable[DependencyRecord]) -> set[str]:
    return {
        record.escaped_name.rpartition(CWD_MARKER)[2]
        for record in dependencies
        if record.type_tag is DependencyType.WRITTEN
    }


def is_written_path(dependency: DependencyRecord, modified_paths: set[str]) -> bool:
    return (
        dependency.type_tag in PATH_DEPENDENCY_TYPES
        and dependency.escaped_name.rpartition(CWD_MARKER)[2] in modified_paths
    )


def lists_written_path(dependency: DependencyRecord, modified_paths: set[str]) -> bool:
    """Return True if `dependency` is a directory listing or glob that includes one of `modified_paths`."""
    listed_path = dependency.escaped_name.rpartition(CWD_MARKER)[2]
    if dependency.type_tag is DependencyType.GLOB:
        return any(fnmatchcase(path, listed_path) for path in modified_paths)
    return dependency.type_tag is DependencyType.DIRECTORY and any(
        (posixpath.dirname(path) or ".") == listed_path for path in modified_paths
    )


def describe_changes(changed_dependencies: list[DependencyRecord]) -> str:
    """Return a summary of `changed_dependencies`, such as "rates.json, the variable REGION changed"."""
    names = list(dict.fromkeys(map(str, changed_dependencies)))
    suffix = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return f"{', '.join(names[:3])}{suffix} changed"
