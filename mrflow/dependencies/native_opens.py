"""Detection of the files that native code opens, with Linux's inotify, because native code raises no audit event.

inotify does not report which process opened a file. To exclude the reads of other processes, a file is a dependency
only if a string in the user code contains its extension or refers to one of its ancestor directories.
"""

from __future__ import annotations

import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from mrflow.log import logger
from mrflow.storage.dependency_records import DependencyType

_PATH_TOKEN_PATTERN = re.compile(r"[\w@%+=~./*-]+")
_EXTENSION_PATTERN = re.compile(r"\.[A-Za-z]\w*$")
_MAX_DIRECTORIES = 4096
_SKIPPED_DIRECTORIES = frozenset({"__pycache__", "site-packages", "node_modules"})
_SYSTEM_DIRECTORIES = frozenset({"/dev", "/proc", "/sys", "/usr", "/lib"})


class NativeOpenWatcher:
    """An inotify watcher for file opens in the working directory and in the directories passed to `add_strings`.

    `is_ignored` takes an absolute path.
    """

    def __init__(self, is_ignored: Callable[[str], bool]) -> None:
        self._is_ignored = is_ignored
        self._inotify: Any = None
        self._directories: dict[int, str] = {}  # By watch descriptor.
        self._roots: set[str] = set()
        self._referenced_directories: set[str] = set()
        self._extensions: set[str] = set()
        self._has_wildcard = False
        self._opened_paths: set[str] = set()

    def add_strings(self, strings: Iterable[str]) -> None:
        """Start watching for the files whose paths can be computed from `strings`."""
        for token in {token for text in strings for token in _PATH_TOKEN_PATTERN.findall(text)}:
            self._extensions.update(_EXTENSION_PATTERN.findall(token))
            self._has_wildcard |= "*" in token and token != "*"
            if token.strip("./"):
                candidates = token, os.path.dirname(token.partition("*")[0])
                self._referenced_directories.update(
                    [path for path in candidates if path.strip("./") and os.path.isdir(path)][:1]
                )
        roots = [*sorted(self._referenced_directories), *["."] * bool(self._extensions)]
        new_roots = [root for root in roots if root not in self._roots]
        if new_roots and sys.platform == "linux":
            self._roots.update(new_roots)
            self._add_watches(list(self._iter_directories(new_roots)))

    def _iter_directories(self, roots: list[str]) -> Iterator[str]:
        """Yield the directories under `roots`, breadth first."""
        queue = deque(roots)
        for _ in range(_MAX_DIRECTORIES):
            if not queue:
                return
            directory = queue.popleft()
            if os.path.abspath(directory) in _SYSTEM_DIRECTORIES or self._is_ignored(os.path.abspath(directory)):
                continue
            with suppress(OSError), os.scandir(directory) as entries:
                children = [entry for entry in entries if entry.is_dir() and not entry.name.startswith(".")]
                queue += sorted(entry.path for entry in children if entry.name not in _SKIPPED_DIRECTORIES)
                yield directory

    def _add_watches(self, directories: list[str]) -> None:
        from inotify_simple import INotify, flags  # It is installed only on Linux.

        try:
            self._inotify = self._inotify or INotify()
            for directory in directories:
                with suppress(FileNotFoundError, PermissionError):
                    self._directories.setdefault(self._inotify.add_watch(directory, flags.OPEN), directory)
        except OSError as error:
            logger.warning(
                "Cannot track all files that native code opens: %s. Increase the sysctl fs.inotify.max_user_*.", error
            )

    def _drain_events(self) -> None:
        from inotify_simple import flags  # It is installed only on Linux.

        while events := self._inotify.read(timeout=0):
            for event in events:
                if event.mask & flags.Q_OVERFLOW:  # Events were lost, so any file may have been opened.
                    for directory in filter(os.path.isdir, self._directories.values()):
                        self._opened_paths.update(os.path.join(directory, name) for name in os.listdir(directory))
                elif event.mask & flags.OPEN and not event.mask & flags.ISDIR:
                    self._opened_paths.add(os.path.join(self._directories[event.wd], event.name))

    def get_dependencies(self, is_source: Callable[[str], bool]) -> list[tuple[DependencyType, str]]:
        """Return the files that have been opened, and the directories in which a glob may have matched them."""
        if self._inotify is None:
            return []
        self._drain_events()
        paths = [
            os.path.normpath(path)
            for path in self._opened_paths
            if self._is_candidate_file(path) and not is_source(path)
        ]
        directories = {os.path.dirname(path) or "." for path in paths} if self._has_wildcard else set()
        directories |= {os.path.dirname(path) or "." for path in directories if len(directories) > 1}
        return [
            *((DependencyType.FILE, path) for path in paths),
            *((DependencyType.DIRECTORY, path) for path in directories),
        ]

    def _is_candidate_file(self, path: str) -> bool:
        name, absolute_path = os.path.basename(path), os.path.abspath(path)
        if name.startswith(".") or name.endswith(".py") or not os.path.isfile(path) or self._is_ignored(absolute_path):
            return False
        is_in_referenced_directory = any(
            absolute_path.startswith(os.path.abspath(root) + "/") for root in self._referenced_directories
        )
        return is_in_referenced_directory or os.path.splitext(name)[1] in self._extensions

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()
            self._inotify = None
