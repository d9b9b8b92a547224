"""Operations on all the values of a key."""

from __future__ import annotations

from typing import Any, Literal

from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.plan.physical.base import Operation, node_dataclass
from mrflow.plan.physical.narrow import FunctionOperation

JoinType = Literal["inner", "left", "right", "full", "semi", "anti"]


@node_dataclass
class Fold(FunctionOperation):
    """The reduce side of `combine_by_key`. `function` is the tuple (create, merge value, merge combiners)."""

    fingerprint_token = "fold"
    requires_key_partitioning = True
    stage_type = "Reduce"

    is_combined: bool = False  # Whether the input has map-side partial results rather than raw values.

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return ("combined",) if self.is_combined else ()


@node_dataclass
class GroupingOperation(Operation):
    """An operation that only collocates each key's values. A group may exceed memory, so it stays in the shuffle."""

    requires_key_partitioning = True

    @property
    def is_cheap_to_reread(self) -> bool:
        return all(input_operation.is_cheap_to_reread for input_operation in self.inputs)


@node_dataclass
class PartitionBy(GroupingOperation):
    """An operation that outputs its input pairs unchanged, partitioned by `partitioner`."""

    fingerprint_token = "same"


@node_dataclass
class GroupByKey(GroupingOperation):
    fingerprint_token = "group"
    stage_type = "Reduce"

    sorts_values: bool = False
    sort_key: SerializedFunction | None = None

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return ("sorted",) if self.sorts_values else ()

    @property
    def serialized_function(self) -> SerializedFunction | None:
        return self.sort_key


@node_dataclass
class Cogroup(GroupingOperation):
    fingerprint_token = "cogroup"
    stage_type = "Cogroup"
    depth = 8


@node_dataclass
class Join(Operation):
    fingerprint_token = "join"
    requires_key_partitioning = True
    stage_type = "Cogroup"
    depth = 8

    how: JoinType

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.how,)

    @property
    def splittable_input_indices(self) -> tuple[int, ...]:
        """The indices of the inputs whose records for a skewed key may be split across partitions."""
        return (0,) if self.how in ("semi", "anti") else (0, 1)


@node_dataclass
class BroadcastJoin(Operation):
    """A join that looks up each record in `broadcast_input`."""

    fingerprint_token = "broadcast_join"
    requires_pairs = True

    how: JoinType

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.how,)


@node_dataclass
class Reducer(FunctionOperation):
    """The reducer of a MapReduce job. `function` is the tuple (`init_reducer`, `reducer`, `final_reducer`)."""

    fingerprint_token = "reducer"
    buffers_records = True


@node_dataclass
class StreamingReducer(FunctionOperation):
    """The reducer of a Streaming job. `function` is a `Command`."""

    fingerprint_token = "streaming_reducer"
    buffers_records = True
