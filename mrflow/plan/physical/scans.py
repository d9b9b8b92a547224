"""Operations that read files, items or stored blocks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.formats import create_reader
from mrflow.formats.base import Reader
from mrflow.formats.file_listing import InputFile
from mrflow.plan.physical.base import Operation, node_dataclass
from mrflow.plan.sources import FileSource, ItemSource, Source


@node_dataclass
class Leaf(Operation):
    """An operation that reads one input of a stage. The planner sets `input_index`."""

    input_index: int = -1

    @property
    def source(self) -> Source | None:
        return None

    def bind_input(self, index: int) -> Self:
        """Return a copy that reads stage input `index`, without the source, which stays in the driver."""
        return replace(self, input_index=index)

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.input_index,)


@node_dataclass
class FileLeaf(Leaf):
    files: FileSource | None

    @property
    def source(self) -> Source | None:
        return self.files

    def bind_input(self, index: int) -> Self:
        return replace(self, input_index=index, files=None)


@node_dataclass
class ReadFiles(FileLeaf):
    fingerprint_token = "files"

    format: str
    options: SerializedFunction  # The reader options.
    include_path: bool

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return self.input_index, self.format, self.include_path

    @property
    def serialized_function(self) -> SerializedFunction:
        return self.options

    @property
    def read_speed_factor(self) -> int:
        """The read throughput in file bytes, as a multiple of that of text."""
        return 1

    def prune_files(self, files: list[InputFile]) -> list[InputFile]:
        """Return those of `files` that may have a record that the stage needs."""
        return files

    def group_files(self, files: list[InputFile]) -> list[list[InputFile]] | None:
        """Return the files of each partition, or None if their sizes determine that."""
        return None

    def get_source_dtypes(self) -> list[Mapping[str, Any]] | None:
        assert self.files
        return self.files.reader.infer_column_types(self.files.files)

    def create_reader(self) -> Reader:
        return create_reader(self.format, self.options.load())


@node_dataclass
class ReadBuckets(FileLeaf):
    """A read of an upstream job's `records` output that preserves its bucketing."""

    fingerprint_token = "bucketed"
    is_cheap_to_reread = True


@node_dataclass
class ReadItems(Leaf):
    fingerprint_token = "items"
    is_cheap_to_reread = True

    items: ItemSource | None

    @property
    def source(self) -> Source | None:
        return self.items

    def bind_input(self, index: int) -> Self:
        return replace(self, input_index=index, items=None)


@node_dataclass
class ReadBlocks(Leaf):
    """A read of the blocks that an upstream step wrote."""

    fingerprint_token = "blocks"
    is_per_bucket = True
    is_native = True
