"""The directory in which readers may keep the metadata of input files between runs."""

from contextvars import ContextVar
from typing import NamedTuple

from mrflow.filesystem.path import Location


class MetadataCache(NamedTuple):
    directory: Location
    is_writable: bool


metadata_cache: ContextVar[MetadataCache | None] = ContextVar("metadata_cache", default=None)  # Set during `flow()`.
