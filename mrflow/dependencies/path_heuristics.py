"""Heuristics that infer dependencies from strings, because native code and subprocesses raise no audit events."""

from __future__ import annotations

import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator

from mrflow.dependencies.resolver import to_stored_path
from mrflow.plan.pipe_command import SCRIPT_SUFFIXES
from mrflow.storage.dependency_records import DependencyType

DependencyKey = tuple[DependencyType, str]  # The type and the name of a dependency.

_PATH_TOKEN_PATTERN = re.compile(r"[\w@%+~./*-]+")
_EXTENSION_PATTERN = re.compile(r"\.[A-Za-z]\w*$")
_COMMAND_PATTERN = re.compile(r"(?:^|[|;&(`]|\bexec |\bxargs )\s*([\w.+-]+)(?![\w.+=/-])", re.MULTILINE)
_VARIABLE_PATTERN = re.compile(r"""(?:\$\{?|(?i:env(?:iron)?)(?:\.get)?[\[({.]\s*["']?)([A-Z_][A-Z0-9_]+)""")
_MAX_SCRIPT_BYTES = 1 << 18
_MAX_BASE_DIRECTORIES = 32
# These differ between login sessions and schedulers, and do not determine a result.
_SESSION_VARIABLES = frozenset("HOME HOSTNAME LOGNAME OLDPWD PATH PWD SHELL SHLVL TERM TMPDIR USER".split())


def iter_string_dependencies(strings: set[str], directories: Iterable[str]) -> Iterator[DependencyKey]:
    """Yield the files that `strings` refer to.

    A path can be a whole string, or a token in a string such as SQL. It can also be relative to one of `directories`,
    or to a directory that another string refers to.
    """
    names = {text for text in strings if text and "\0" not in text}
    names |= {
        token for text in strings for token in _PATH_TOKEN_PATTERN.findall(text) if _EXTENSION_PATTERN.search(token)
    }
    referenced_directories = sorted(name for name in names if name.strip("./") and os.path.isdir(name))
    bases = [*referenced_directories[:_MAX_BASE_DIRECTORIES], *directories]
    for name in names:
        has_extension = _EXTENSION_PATTERN.search(name)
        joined_paths = [os.path.join(base, name.lstrip("/")) for base in bases] if has_extension else []
        for path in [name, *joined_paths]:
            yield from _iter_matching_files(path)


def _iter_matching_files(path: str) -> Iterator[DependencyKey]:
    if os.path.isfile(path):
        yield DependencyType.FILE, to_stored_path(path)
    elif "*" in path and "/" in path.strip("/") and _EXTENSION_PATTERN.search(path):
        matches = glob.glob(path, recursive=True)
        yield from [(DependencyType.GLOB, to_stored_path(path))] if matches else []
        yield from ((DependencyType.FILE, to_stored_path(match)) for match in matches)


def expand_scanned_path(path: str) -> Iterator[DependencyKey]:
    """Yield the dependencies of a native reader that scans `path`, which is a file, a directory or a glob."""
    pattern = os.path.join(path, "**") if os.path.isdir(path) else path
    if "://" in path:
        return
    if "*" in pattern:
        yield DependencyType.GLOB, to_stored_path(pattern)
    matches = glob.glob(pattern, recursive=True) if "*" in pattern else [pattern]
    yield from ((DependencyType.FILE, to_stored_path(match)) for match in matches if not os.path.isdir(match))


def iter_command_dependencies(command: list[str], directory: str) -> Iterator[DependencyKey]:
    """Yield the dependencies of running `command` in `directory`.

    They are its executable, the files in its arguments, and the references in any shell command or script among them.
    """
    executable, *arguments = command
    if "/" not in executable:
        yield DependencyType.EXECUTABLE, executable
    visited: set[str] = set()
    option_values = [argument.partition("=")[2] for argument in arguments]
    for path in [shutil.which(executable) or executable, *arguments, *option_values]:
        yield from _iter_file_dependencies(os.path.join(directory, path), directory, visited)
    for option, argument in zip(command, arguments, strict=False):
        yield from ((DependencyType.VARIABLE, name) for name in _extract_variable_names(argument))
        if option == "-m":
            module_path = os.path.join(directory, argument.replace(".", "/"))
            for path in f"{module_path}.py", f"{module_path}/__main__.py", f"{module_path}/__init__.py":
                yield from _iter_file_dependencies(path, directory, visited)
        if option in ("-c", "-e"):
            yield from _iter_script_dependencies(argument, [directory], visited, is_shell=executable.endswith("sh"))


def _extract_variable_names(text: str) -> set[str]:
    return set(_VARIABLE_PATTERN.findall(text)) - _SESSION_VARIABLES


def _iter_file_dependencies(path: str, directory: str, visited: set[str]) -> Iterator[DependencyKey]:
    """Yield the files that match `path` and, if it is a script, the dependencies that it references."""
    if path in visited or "\0" in path:
        return
    visited.add(path)
    yield from _iter_matching_files(path)
    is_script = path.endswith(SCRIPT_SUFFIXES)
    if not os.path.isfile(path) or os.path.getsize(path) > _MAX_SCRIPT_BYTES or not os.access(path, os.R_OK):
        return
    if not is_script and not os.access(path, os.X_OK):
        return
    with open(path, errors="replace") as file:
        script = file.read()
    if (is_script or script.startswith("#!")) and not path.startswith(("/usr/bin/", "/bin/")):
        is_shell = path.endswith("sh") or script.partition("\n")[0].endswith("sh")
        yield from _iter_script_dependencies(script, [directory, os.path.dirname(path)], visited, is_shell)


def _iter_script_dependencies(
    script: str, directories: list[str], visited: set[str], is_shell: bool
) -> Iterator[DependencyKey]:
    yield from ((DependencyType.VARIABLE, name) for name in _extract_variable_names(script))
    if is_shell:
        yield from (
            (DependencyType.EXECUTABLE, name) for name in set(_COMMAND_PATTERN.findall(script)) if shutil.which(name)
        )
    imported_modules = re.findall(r"(?:^|[;\s])(?:import|from) +([\w.]+)", script)
    tokens = {*_PATH_TOKEN_PATTERN.findall(script), *(name.replace(".", "/") + ".py" for name in imported_modules)}
    for token in tokens:
        for path in {token, *(os.path.join(directory, token.lstrip("/")) for directory in directories)}:
            yield from _iter_file_dependencies(path, directories[0], visited)
