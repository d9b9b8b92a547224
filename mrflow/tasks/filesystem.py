"""Luigi's `FileSystem` and atomic file interfaces, implemented with fsspec."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from typing import Any

import luigi
import luigi.format
import luigi.target

from mrflow.commit import garbage_collection
from mrflow.errors import redact_credentials
from mrflow.filesystem.local import LocalLocation
from mrflow.filesystem.path import Location
from mrflow.filesystem.urls import parse_location
from mrflow.stack_roles import StackRole

STACK_ROLE = StackRole.STORAGE


class UrlFileSystem(luigi.target.FileSystem):
    def __init__(self, storage_options: Mapping[str, Any] | None) -> None:
        self._storage_options = storage_options

    def exists(self, path: str) -> bool:
        return parse_location(path, self._storage_options).get_info() is not None or self.isdir(path)

    def isdir(self, path: str) -> bool:
        return parse_location(path, self._storage_options).is_directory()

    def listdir(self, path: str) -> list[str]:
        return [
            f"{path.rstrip('/')}/{name}" for name in sorted(parse_location(path, self._storage_options).list_files())
        ]

    def mkdir(self, path: str, parents: bool = True, raise_if_exists: bool = False) -> None:
        if raise_if_exists and self.exists(path):
            raise luigi.target.FileAlreadyExists(redact_credentials(path))
        parse_location(path, self._storage_options).make_directory()

    def remove(self, path: str, recursive: bool = True, skip_trash: bool = True) -> None:
        location = parse_location(path, self._storage_options)
        is_local = isinstance(location, LocalLocation)
        if location.get_info() or (is_local and os.path.islink(location.path)):
            location.remove()
        elif recursive and is_local:
            if location.is_directory():
                shutil.rmtree(location.path)  # This deletes symbolic links without following them.
        elif recursive:
            garbage_collection.remove_files(
                location.parent, [f"{location.name}/{name}" for name in location.list_files()]
            )
            location.remove_if_empty()

    def move(self, path: str, dest: str) -> None:
        source, target = parse_location(path, self._storage_options), parse_location(dest, self._storage_options)
        if isinstance(source, LocalLocation) or source.get_info():
            source.move_to(target)
        else:
            for name in source.list_files():
                (source / name).move_to(target / name)

    def rename_dont_move(self, path: str, dest: str) -> None:
        if self.exists(dest):
            raise luigi.target.FileAlreadyExists(redact_credentials(dest))
        self.move(path, dest)


class UrlAtomicFile(luigi.target.AtomicLocalFile):
    def __init__(self, location: Location) -> None:
        self._location = location
        super().__init__(location.path)

    def move_to_final_destination(self) -> None:
        temp_file = LocalLocation(self.tmp_path)
        temp_file.stream_to(self._location)
        temp_file.remove()
