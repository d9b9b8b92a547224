"""The stored results of one function of `map_concurrent`.

A result file is a checksummed index, followed by chunks of pickled results. Files are written once, and never changed.
"""

from __future__ import annotations

import sqlite3
import struct
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_intdigest

from mrflow.filesystem.path import Location
from mrflow.storage.dependency_records import DependencyRecord
from mrflow.storage.metadata_files import FORMAT_VERSION, Document, validate_format_version

SUFFIX = ".results"
_HEADER = struct.Struct("<HQQ")  # The format version, and the checksum and the length of the index.
_MAX_INDEX_BYTES = 1 << 30  # A corrupt header must not cause a larger read.
_CHUNK_BYTES = 256 << 10
_CACHED_CHUNK_COUNT = 32


class _Chunk(Document, array_like=True):
    keys: list[bytes]
    size: int
    checksum: int


class _Index(Document):
    dependencies: list[DependencyRecord]  # The results are valid only while these are unchanged.
    chunks: list[_Chunk]


class _ChunkLocation(NamedTuple):
    name: str
    offset: int
    size: int
    checksum: int


class StoredResult(NamedTuple):
    payload: bytes
    file_name: str


class CallResultStore:
    """The results in `directory` whose dependencies pass `are_valid`. A temporary database indexes their keys."""

    def __init__(self, directory: Location, are_valid: Callable[[list[DependencyRecord]], bool], durable: bool) -> None:
        self._directory, self._are_valid, self._durable = directory, are_valid, durable
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("CREATE TABLE results (key BLOB PRIMARY KEY, chunk INT, position INT) WITHOUT ROWID")
        weakref.finalize(self, self._database.close)
        self._chunk_locations: list[_ChunkLocation] = []
        self._seen_names: set[str] = set()
        self._load_chunk = lru_cache(_CACHED_CHUNK_COUNT)(self._decode_chunk)
        self.dependencies_by_file: dict[str, list[DependencyRecord]] = {}

    def index_new_files(self) -> None:
        names = [
            name for name in self._directory.list_files() if name.endswith(SUFFIX) and name not in self._seen_names
        ]
        for name in sorted(names):
            self._seen_names.add(name)
            if (loaded := self._load_index(name)) and self._are_valid(loaded[0].dependencies):
                self._add_file(name, *loaded)

    def _load_index(self, name: str) -> tuple[_Index, int] | None:
        """Return the index of the file `name` and the offset of its first chunk, or None if it is corrupt or gone."""
        location = self._directory / name
        with suppress(FileNotFoundError, struct.error):
            version, checksum, length = _HEADER.unpack(location.read(0, _HEADER.size))
            data = location.read(_HEADER.size, _HEADER.size + min(length, _MAX_INDEX_BYTES))
            if xxh3_64_intdigest(data, version) == checksum:
                validate_format_version(version, location.url)
                return msgspec.msgpack.decode(data, type=_Index), _HEADER.size + length
        return None

    def _add_file(self, name: str, index: _Index, offset: int) -> None:
        self._seen_names.add(name)
        self.dependencies_by_file[name] = index.dependencies
        for chunk in index.chunks:
            rows = ((key, len(self._chunk_locations), position) for position, key in enumerate(chunk.keys))
            self._database.executemany("INSERT OR REPLACE INTO results VALUES (?, ?, ?)", rows)
            self._chunk_locations.append(_ChunkLocation(name, offset, chunk.size, chunk.checksum))
            offset += chunk.size

    def _read_chunk(self, chunk: _ChunkLocation) -> bytes | None:
        with suppress(FileNotFoundError):
            data = (self._directory / chunk.name).read(chunk.offset, chunk.offset + chunk.size)
            return data if xxh3_64_intdigest(data) == chunk.checksum else None
        self.index_new_files()  # Another job may have merged the file.
        return None

    def _decode_chunk(self, chunk: _ChunkLocation) -> list[bytes] | None:
        data = self._read_chunk(chunk)
        return None if data is None else msgspec.msgpack.decode(data, type=list[bytes])

    def find_result(self, key: bytes) -> StoredResult | None:
        """Return the result for `key`, or None if there is none or it is corrupt."""
        failed_row = None
        query = "SELECT chunk, position FROM results WHERE key = ?"
        while (row := self._database.execute(query, [key]).fetchone()) not in (None, failed_row):
            if payloads := self._load_chunk(chunk := self._chunk_locations[row[0]]):
                return StoredResult(payloads[row[1]], chunk.name)
            failed_row = row
        return None

    def write_results(self, results: dict[bytes, bytes], dependencies: list[DependencyRecord]) -> str:
        """Store `results`, which are payloads by key, in a new file, and return its name."""
        chunks = [(keys, msgspec.msgpack.encode([results[key] for key in keys])) for keys in _group_keys(results)]
        descriptions = [_Chunk(keys=keys, size=len(data), checksum=xxh3_64_intdigest(data)) for keys, data in chunks]
        return self._write_file(_Index(dependencies=dependencies, chunks=descriptions), (data for _, data in chunks))

    def merge_files(self, names: list[str], dependencies: list[DependencyRecord]) -> None:
        """Replace the files `names` by one, whose results depend on `dependencies`."""
        indexes = {name: loaded for name in names if (loaded := self._load_index(name))}
        chunks = [chunk for index, _ in indexes.values() for chunk in index.chunks]
        contents = ((self._directory / name).read(offset) for name, (_, offset) in indexes.items())
        self._write_file(_Index(dependencies=dependencies, chunks=chunks), contents)
        self._directory.parallel_map(lambda name: (self._directory / name).remove(), names)

    def _write_file(self, index: _Index, contents: Iterable[bytes]) -> str:
        name, data = uuid.uuid4().hex + SUFFIX, msgspec.msgpack.encode(index)
        with (self._directory / name).create(durable=self._durable) as file:
            file.write(_HEADER.pack(FORMAT_VERSION, xxh3_64_intdigest(data, FORMAT_VERSION), len(data)) + data)
            file.writelines(contents)
        self._add_file(name, index, _HEADER.size + len(data))
        return name


def _group_keys(results: dict[bytes, bytes]) -> Iterator[list[bytes]]:
    keys, size = [], 0
    for key, payload in results.items():
        keys.append(key)
        if (size := size + len(payload)) >= _CHUNK_BYTES:
            yield keys
            keys, size = [], 0
    if keys:
        yield keys
