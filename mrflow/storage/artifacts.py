"""Data files that are identified by their size and checksum."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import msgspec
import xxhash

from mrflow.errors import CorruptArtifactError
from mrflow.filesystem.path import Location
from mrflow.storage.metadata_files import Document

CHECKSUM_CHUNK_BYTES = 120 << 10  # It stays in the CPU cache, and is below the size that malloc maps afresh.


class Artifact(Document, omit_defaults=True):
    """The metadata of a data file. `path` is relative to the work directory."""

    path: str
    size: int
    checksum: str
    record_count: int = msgspec.field(default=0, name="records")
    index: bytes = b""  # Blocks only: the encoded `BlockIndex`.
    # Wide blocks only, which store their index in a footer instead of in `index`.
    bucket_count: int = msgspec.field(default=0, name="buckets")
    columns: str = ""  # Output parts only: the header or schema, as serialized by the part's format.
    # Output parts only: (column, dtype, value) for each column of `partition_by`.
    partition_values: list[tuple[str, str, str]] = msgspec.field(default=[], name="folder")


class ArtifactWriter(io.RawIOBase):
    """A binary file wrapper that records the size and checksum of the written bytes in `artifact`."""

    def __init__(self, file: IO[bytes], path: str) -> None:
        self._file = file
        self._hasher = xxhash.xxh3_128()
        self.artifact = Artifact(path=path, size=0, checksum="")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._hasher.update(data)
        byte_count = self._file.write(data)
        self.artifact.size += byte_count
        return byte_count

    def tell(self) -> int:
        return self.artifact.size

    def finalize_checksum(self) -> None:
        self.artifact.checksum = self._hasher.hexdigest()


@contextmanager
def create_artifact(root: Location, path: str, *, durable: bool) -> Iterator[ArtifactWriter]:
    with (root / path).create(durable=durable) as file:
        writer = ArtifactWriter(file, path)
        yield writer
        writer.finalize_checksum()


def compute_checksum(location: Location) -> str:
    hasher = xxhash.xxh3_128()
    with location.open(seekable=False) as file:
        while chunk := file.read(CHECKSUM_CHUNK_BYTES):
            hasher.update(chunk)
    return hasher.hexdigest()


def verify_artifact(root: Location, artifact: Artifact) -> None:
    """Read all of `artifact` under `root`, and raise a corruption error if it is missing or fails its checksum."""
    try:
        if compute_checksum(root / artifact.path) == artifact.checksum:
            return
    except FileNotFoundError:
        pass
    raise CorruptArtifactError(artifact.path)
