"""The specification of a partition's input and computation, which the driver sends to a worker."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from mrflow.errors import format_count
from mrflow.filesystem.path import Location
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.formats.splits import Split
from mrflow.plan.physical import ReadFiles
from mrflow.storage import layout
from mrflow.storage.artifacts import Artifact
from mrflow.storage.blocks import Extent


@dataclass(kw_only=True)
class PartitionInput:
    """The input of one partition of a stage. All operations in a narrow chain share one instance."""

    index: int = 0  # The partition index that is visible to the chain's operations.
    partition_count: int = 1  # The partition count that is visible to them.
    record_offset: int = 0  # The record count of all preceding partitions. It is set only if an operation needs it.
    keys: list[str] = field(default_factory=list)  # For a sink: one key per split, or else one for the entire input.

    def get_leaves(self) -> list[PartitionInput]:
        return [self]

    def get_all_keys(self) -> list[str]:
        return [key for leaf in self.get_leaves() for key in leaf.keys]


@dataclass
class SplitsInput(PartitionInput):
    splits: list[Split]


@dataclass
class ItemsInput(PartitionInput):
    items: SerializedFunction


@dataclass
class BlockSet:
    """The extents that a partition reads from one materialized input."""

    root: Location | None  # None means the work directory.
    extents: list[Extent]
    is_shuffle: bool = False
    # The JSON list of a shuffle's wide blocks, shared by all its reducers. Each reducer resolves its own extents.
    wide_blocks_json: bytes = b""


class HotSlice(NamedTuple):
    """One partition's slice of a join's hot bucket. The partition reads a slice of one input and all of the other."""

    input_index: int
    slice_index: int
    slice_count: int


@dataclass
class BucketsInput(PartitionInput):
    blocks: dict[int, list[BlockSet]]  # Keyed by the index of the stage input.
    buckets: range = range(1)
    hot_slice: HotSlice | None = None


class UnionMember(NamedTuple):
    input_index: int
    input: PartitionInput


@dataclass
class UnionInput(PartitionInput):
    """One or more partitions of the inputs of a `Union`."""

    members: list[UnionMember]

    def get_leaves(self) -> list[PartitionInput]:
        return [leaf for member in self.members for leaf in member.input.get_leaves()]


@dataclass
class StageSpec:
    input: PartitionInput
    broadcast_blocks: dict[int, list[Artifact]]  # The blocks of each broadcast input, keyed by stage input index.
    output_counter: str  # The name of the counter for the records in output parts.


@dataclass
class MergeSpec:
    blocks: list[Artifact]
    combine: bool
    key_sketch: bytes  # The sketch of all `blocks`.


@dataclass
class QuoteScanSpec:
    """A scan that determines whether a split of a CSV file ends inside a quoted field."""

    scan_operation: ReadFiles
    split: Split


@dataclass
class ConformSpec:
    """A rewrite of each of `groups` as a single part with `columns`, the columns of the entire output."""

    groups: list[list[Artifact]]
    columns: str


SpecT = TypeVar("SpecT", StageSpec, MergeSpec, QuoteScanSpec, ConformSpec)


@dataclass
class Partition(Generic[SpecT]):
    index: int
    fingerprint: str  # A digest of all its input. With the step directory, it determines the commit record path.
    spec: SpecT
    cost: int = 0  # An estimate, so that large partitions can start first.

    def describe_input(self) -> str:
        """Return a human-readable description of the partition's input."""
        spec = self.spec
        if isinstance(spec, StageSpec):
            return _format_input(spec.input)
        if isinstance(spec, QuoteScanSpec):
            return _format_input(SplitsInput([spec.split]))
        return format_count(len(spec.blocks), "block") if isinstance(spec, MergeSpec) else "parts of the output"

    def list_splits(self) -> list[Split]:
        if isinstance(self.spec, QuoteScanSpec):
            return [self.spec.split]
        leaves = self.spec.input.get_leaves() if isinstance(self.spec, StageSpec) else []
        return [split for leaf in leaves if isinstance(leaf, SplitsInput) for split in leaf.splits]

    def get_commit_record_path(self, step_directory: str) -> str:
        return layout.get_commit_record_path(step_directory, self.fingerprint)


def _format_input(partition_input: PartitionInput) -> str:
    if isinstance(partition_input, UnionInput):
        members = partition_input.members
        suffix = f", and {len(members) - 1:,} more" if len(members) > 1 else ""
        return _format_input(members[0].input) + suffix
    if isinstance(partition_input, BucketsInput):
        buckets = partition_input.buckets
        return f"buckets {buckets.start} to {buckets.stop - 1}" if len(buckets) > 1 else "one bucket"
    if not isinstance(partition_input, SplitsInput):
        return f"slice {partition_input.index} of the sequence"
    if not (splits := partition_input.splits):
        return "no file"
    split = splits[0]
    if len(splits) > 1:
        return f"{format_count(len(splits), 'file')}, from {split.file.display_name} to {splits[-1].file.display_name}"
    if split.start == 0 and split.stop is None:
        return split.file.display_name
    return f"{split.file.display_name}, bytes {split.start:,} to {split.stop or split.file.info.size:,}"
