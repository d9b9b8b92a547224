"""Operations that need no shuffle."""

from __future__ import annotations

from typing import Any, NamedTuple

from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.plan.physical.base import Operation, node_dataclass

# Operations with a function


@node_dataclass
class FunctionOperation(Operation):
    function: SerializedFunction

    @property
    def serialized_function(self) -> SerializedFunction:
        return self.function


@node_dataclass
class Map(FunctionOperation):
    fingerprint_token = "map"
    is_per_record = True


class CallLimits(NamedTuple):
    concurrency: int
    retries: int
    calls_per_period: float = 0  # Zero means no rate limit.
    period_seconds: float = 1


@node_dataclass
class MapConcurrent(FunctionOperation):
    """A map with concurrent, stored calls. `function` is the tuple (`function`, `cache_key`)."""

    fingerprint_token = "map_concurrent"
    implementation_module = "mrflow.worker.calls"
    buffers_records = True

    limits: CallLimits  # They do not affect the result, so they are not hashed.


@node_dataclass
class MapValues(FunctionOperation):
    fingerprint_token = "map_values"
    is_per_record = requires_pairs = True


@node_dataclass
class KeyBy(FunctionOperation):
    fingerprint_token = "key_by"
    is_per_record = True


@node_dataclass
class Filter(FunctionOperation):
    fingerprint_token = "filter"
    is_per_record = True


@node_dataclass
class FlatMap(FunctionOperation):
    fingerprint_token = "flat_map"
    is_per_record = True


@node_dataclass
class FlatMapValues(FunctionOperation):
    fingerprint_token = "flat_map_values"
    is_per_record = requires_pairs = True


@node_dataclass
class MapPartitions(FunctionOperation):
    fingerprint_token = "partitions"

    with_index: bool = False

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return ("index",) if self.with_index else ()

    @property
    def requires_partition_index(self) -> bool:
        return self.with_index


@node_dataclass
class Mapper(FunctionOperation):
    """The mapper of a MapReduce job. `function` is the tuple (`init_mapper`, `mapper`, `final_mapper`)."""

    fingerprint_token = "mapper"


@node_dataclass
class Pipe(FunctionOperation):
    """An operation that pipes records through a subprocess. `function` is a `Command`."""

    fingerprint_token = "pipe"


@node_dataclass
class StreamingMapper(Pipe):
    fingerprint_token = "streaming_mapper"


@node_dataclass
class Lookup(FunctionOperation):
    """An operation that outputs the values of one key. `function` is the serialized key."""

    fingerprint_token = "lookup"
    requires_pairs = True


@node_dataclass
class SummarizePartition(FunctionOperation):
    """An operation that outputs one accumulator of the records per partition. `function` is the empty accumulator."""

    fingerprint_token = "summarise"


# Operations without a function


@node_dataclass
class ValidatePairs(Operation):
    """A check that the records are pairs with supported key types."""

    fingerprint_token = "pairs"
    is_per_record = requires_pairs = True


@node_dataclass
class Keys(Operation):
    fingerprint_token = "keys"
    is_per_record = requires_pairs = True


@node_dataclass
class Values(Operation):
    fingerprint_token = "values"
    is_per_record = requires_pairs = True


@node_dataclass
class PairWithConstant(Operation):
    """An operation that maps each record to the pair (record, `value`)."""

    fingerprint_token = "as_keys"

    value: int | None

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.value,)


@node_dataclass
class DropValues(Operation):
    fingerprint_token = "without_values"
    requires_pairs = True


@node_dataclass
class CountRecords(Operation):
    """An operation that outputs the record count of each partition."""

    fingerprint_token = "count"


@node_dataclass
class Sample(Operation):
    fingerprint_token = "sample"
    requires_partition_index = True

    with_replacement: bool
    fraction: float
    seed: int

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return self.with_replacement, self.fraction, self.seed


@node_dataclass
class SampleByKey(Sample):
    fingerprint_token = "sample_by_key"
    requires_pairs = True

    fractions: SerializedFunction

    @property
    def serialized_function(self) -> SerializedFunction:
        return self.fractions


@node_dataclass
class SampleRange(Operation):
    """A sample of the records whose uniform random number in [0, 1) is between `start` and `stop`."""

    fingerprint_token = "sample_range"
    requires_partition_index = True

    start: float
    stop: float
    seed: int

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return self.start, self.stop, self.seed


@node_dataclass
class TakeSample(Operation):
    """A sample per partition: its record count, and the `count` smallest (random number, record) pairs."""

    fingerprint_token = "sample_some"
    requires_partition_index = True

    count: int
    seed: int

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return self.count, self.seed


@node_dataclass
class ZipWithIndex(Operation):
    """An operation that pairs each record of a persisted dataset with its global index."""

    fingerprint_token = "number"


@node_dataclass
class Zip(ZipWithIndex):
    """An operation that pairs each record of a persisted dataset with the record of `broadcast_input` at its index."""

    fingerprint_token = "zip"


@node_dataclass
class ZipWithUniqueId(Operation):
    """An operation that pairs records with unique IDs. Partition k of n assigns k, n + k, 2n + k and so on."""

    fingerprint_token = "number_apart"
    requires_partition_index = True


@node_dataclass
class Cartesian(Operation):
    """The Cartesian product of the input and `broadcast_input`."""

    fingerprint_token = "cartesian"


@node_dataclass
class Union(Operation):
    """The concatenation of the partitions of all inputs."""

    fingerprint_token = "union"
    is_native = True

    def get_partition_count(self, input_partition_count: int) -> int:
        return input_partition_count


@node_dataclass
class PackPartitions(Union):
    """An operation that merges adjacent partitions up to the target size of a partition."""

    fingerprint_token = "pack"


@node_dataclass
class Coalesce(Union):
    """An operation that merges adjacent partitions."""

    fingerprint_token = "coalesce"

    partitions: int

    def get_fingerprint_arguments(self) -> tuple[Any, ...]:
        return (self.partitions,)

    def get_partition_count(self, input_partition_count: int) -> int:
        return min(self.partitions, input_partition_count)
