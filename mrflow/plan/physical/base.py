"""The base class of physical operations."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar, dataclass_transform

from mrflow.errors import CallSite
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.plan.graph import topological_sort
from mrflow.plan.logical_fingerprint import LogicalFingerprint
from mrflow.plan.partitioner import Partitioner

T = TypeVar("T")
StageType = Literal["Map", "Reduce", "Cogroup"]


@dataclass_transform(eq_default=False, kw_only_default=True, frozen_default=True, field_specifiers=(field,))
def node_dataclass(cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass that compares by identity, so that two equivalent nodes are computed twice."""
    return dataclass(frozen=True, eq=False, repr=False, kw_only=True)(cls)


@node_dataclass
class Operation:
    """A node of a physical plan."""

    fingerprint_token: ClassVar[str]
    implementation_module: ClassVar[str] = "mrflow.worker.rows"  # A worker imports it on first use.
    uses_frames: ClassVar[bool] = False  # Whether it belongs to a table.
    # Traits. A subclass overrides those that differ from the defaults.
    is_per_record: ClassVar[bool] = False  # The output for a record depends only on that record.
    requires_pairs: ClassVar[bool] = False  # Its input must be (key, value) pairs.
    requires_key_partitioning: ClassVar[bool] = False  # All values of a key must be in one partition.
    requires_stable_partitions: ClassVar[bool] = False  # Another stage must divide its input in the same way.
    has_side_effects: ClassVar[bool] = False  # If True, attempts of a partition never run concurrently.
    stage_type: ClassVar[StageType] = "Map"  # The minimum type of a stage that contains it.
    depth: ClassVar[int] = 1  # Its contribution to the stage depth, which the planner limits.

    call: CallSite
    inputs: tuple[Operation, ...] = ()
    partitioner: Partitioner | None = None  # If set, the operation can be computed one bucket at a time.
    broadcast_input: Operation | None = None  # A small persisted dataset that every partition reads in full.
    logical_input: LogicalFingerprint | None = None  # The fingerprint of the table that its input was lowered from.
    details: tuple[str, ...] = ()  # Lines for `explain`.

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return ()

    @property
    def serialized_function(self) -> SerializedFunction | None:
        """The user functions that the operation calls."""
        return None

    @property
    def serialized_functions(self) -> list[SerializedFunction]:
        return [
            function
            for function in (self.serialized_function, self.partitioner and self.partitioner.serialized_function)
            if function
        ]

    @property
    def rerun_reason_label(self) -> str:
        """The name of its code in a logged rerun reason, as in "mapper changed"."""
        return self.call.method or self.fingerprint_token

    @property
    def label(self) -> str:
        """The name of the operation in a stage description."""
        return self.call.method or self.fingerprint_token

    @property
    def requires_partition_index(self) -> bool:
        """Whether the output depends on the partition index."""
        return False

    @property
    def buffers_records(self) -> bool:
        """Whether the operation buffers more than one batch in memory."""
        return self.requires_key_partitioning or self.broadcast_input is not None

    @property
    def is_native(self) -> bool:
        """Whether no Python code runs for each record, so that the operation's time follows the size of its input."""
        return False

    @property
    def is_per_bucket(self) -> bool:
        return self.partitioner is not None

    @property
    def is_cheap_to_reread(self) -> bool:
        """Whether reading the output again costs no more than reading a materialized copy."""
        return False

    @property
    def key_partitioner(self) -> Partitioner | None:
        """The partitioner if it is key-based, so that another dataset can be co-partitioned with this one."""
        return self.partitioner if self.partitioner and self.partitioner.is_key_based else None

    @property
    def all_inputs(self) -> tuple[Operation, ...]:
        return self.inputs if self.broadcast_input is None else (*self.inputs, self.broadcast_input)

    def get_source_dtypes(self) -> list[Mapping[str, Any]] | None:
        """Return the column dtypes of each file of a source operation, or None if they are unknown."""
        return None

    def list_operations(self) -> list[Operation]:
        """Return this operation and its transitive inputs in topological order."""
        return list(topological_sort([self], lambda node: node.all_inputs))
