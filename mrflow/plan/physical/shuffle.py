"""Shuffle operations and their map-side combiners."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.plan.partitioner import Partitioner
from mrflow.plan.physical.base import Operation, node_dataclass
from mrflow.plan.physical.narrow import Mapper, StreamingMapper


@dataclass(frozen=True)
class CombinerSpec:
    """The combiner of a shuffle, which runs before records are written and again when blocks are merged."""

    fingerprint_token: ClassVar[str]
    is_incremental: ClassVar[bool] = True  # Whether it is cheap enough to run in a tree of merges.
    functions: SerializedFunction


class FoldCombinerSpec(CombinerSpec):
    """A combiner that uses the three functions of `combine_by_key`."""

    fingerprint_token = "fold"


class HadoopCombinerSpec(CombinerSpec):
    """A combiner that uses a MapReduce job's `init_combiner`, `combiner` and `final_combiner`."""

    fingerprint_token = "combiner"


class StreamingCombinerSpec(CombinerSpec):
    """A combiner that runs a `Command`."""

    fingerprint_token = "streaming_combiner"
    is_incremental = False  # A merge starts a process for each bucket.


@node_dataclass
class Shuffle(Operation):
    """An operation that ends a stage by partitioning its records into buckets."""

    fingerprint_token = "shuffle"
    buffers_records = True
    is_cheap_to_reread = True

    partitioner: Partitioner
    combiner_spec: CombinerSpec | None = None

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.combiner_spec.fingerprint_token,) if self.combiner_spec else ()

    @property
    def serialized_function(self) -> SerializedFunction | None:
        return self.combiner_spec.functions if self.combiner_spec else None

    @property
    def rerun_reason_label(self) -> str:
        return (
            "combiner"
            if isinstance(self.combiner_spec, HadoopCombinerSpec | StreamingCombinerSpec)
            else self.call.method
        )

    @property
    def label(self) -> str:
        return "shuffle" if isinstance(self.inputs[0], Mapper | StreamingMapper) else f"shuffle for {self.call.method}"


@node_dataclass
class KeyShuffle(Shuffle):
    """A shuffle by the hash of each key, or by a user-defined partition function."""

    requires_pairs = True


@node_dataclass
class RoundRobinShuffle(Shuffle):
    """A round-robin shuffle, whose first bucket depends on the partition index."""

    requires_partition_index = True


@node_dataclass
class RangeShuffle(Shuffle):
    """A shuffle by key range. `broadcast_input` has the range bounds."""

    requires_pairs = True

    ascending: bool

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return ("ascending" if self.ascending else "descending",)
