"""`Dataset`: PySpark's RDD methods in snake case, implemented on top of the physical operations."""

from __future__ import annotations

import builtins
import functools
import inspect
import math
import operator
import os
import pkgutil
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from numbers import Number
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypeVar, cast, get_args, overload

from mrflow.api import dataset_builder
from mrflow.api.pyspark_hints import get_method_hint
from mrflow.api.script_output import write_from_script
from mrflow.api.statistics import Extremes, Histogram, Stats, compute_even_edges
from mrflow.api.validation import get_call_site, make_usage_error, validate_callables, validate_integer
from mrflow.batch.base import collect_records
from mrflow.batch.pickling import take_snapshot
from mrflow.batch.row_batch import RowBatch
from mrflow.durations import parse_rate
from mrflow.errors import CallSite, EmptyDatasetError, UsageError, truncated_repr
from mrflow.formats.record_conversion import to_builtin
from mrflow.plan import builtin_functions as functions
from mrflow.plan import physical as ops
from mrflow.plan.partitioner import Partitioner
from mrflow.plan.physical import JoinType, Operation
from mrflow.plan.pipe_command import parse_command
from mrflow.plan.schema_propagation import infer_source_schema
from mrflow.plan.stage_planner import Planner
from mrflow.plan.steps import format_plan
from mrflow.tasks.sessions import get_current_session

if TYPE_CHECKING:
    from mrflow.api.table import Table
    from mrflow.tasks.targets import DatasetTarget, FileTarget

T = TypeVar("T", covariant=True)
U = TypeVar("U")
K = TypeVar("K")
V = TypeVar("V")
W = TypeVar("W")
X = TypeVar("X")


class Dataset(Generic[T]):
    """A lazy, partitioned collection of records. Transformations return new datasets, and actions return values.

    A function is pickled when it is passed to a method, with the current values of the variables that it references.

    Wherever a method takes `partitions`, it is the number of output partitions. The default is derived from the data.
    """

    def __init__(self, operation: Operation) -> None:
        self._operation = operation

    def __repr__(self) -> str:
        return f"<Dataset from {self._operation.call}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("The function uses a Dataset. Join the datasets, or collect() it first and use the list.")

    def __iter__(self) -> NoReturn:
        raise make_usage_error("a Dataset is lazy, not a collection. Call collect() or take(n) to get its records.")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(f"Dataset has no attribute {name!r}. {get_method_hint(name, dir(Dataset))}")

    def _apply_narrow(self, cls: type[Operation], **fields: Any) -> Dataset[Any]:
        """Return the dataset of the narrow operation `cls`, constructed with `fields`, on this dataset."""
        return Dataset(dataset_builder.build_narrow(cls, self._operation, **fields))

    def _apply_function(self, cls: type[ops.FunctionOperation], function: object, **fields: Any) -> Dataset[Any]:
        """Return the dataset of the narrow operation `cls`, which calls the user's `function`."""
        validate_callables(function)
        return self._apply_narrow(cls, function=dataset_builder.serialize_function(function), **fields)

    # Narrow transformations

    def map(self, function: Callable[[T], U], preserves_partitioning: bool = False) -> Dataset[U]:
        """Return a dataset of `function(record)` for each record.

        Set `preserves_partitioning` if the records are pairs and `function` never changes a key, so that a later keyed
        method can skip its shuffle.
        """
        return self._apply_function(ops.Map, function, keeps_keys=preserves_partitioning)

    def map_concurrent(
        self,
        function: Callable[[T], Awaitable[U] | U],
        concurrency: int = 16,
        rate_limit: str | None = None,
        retries: int = 5,
        cache_key: Callable[[T], object] | None = None,
    ) -> Dataset[U]:
        """Return a dataset of `function(record)` for each record, in order, for a `function` that waits on a service.

        `function` may be `async`. Its results are stored as they arrive, so a finished call is not repeated.

        Args:
            concurrency: The maximum number of calls in progress, across all workers.
            rate_limit: The maximum rate of calls, including retries, such as "40/s", "600/m" or "100/15m".
            retries: How often one record is retried after a transient error, such as a timeout or HTTP 429.
            cache_key: A function of the record. Records with the same key share one call. The default is the record.
        """
        validate_callables(function, *filter(None, [cache_key]))
        limits = ops.CallLimits(
            validate_integer("concurrency", concurrency),
            validate_integer("retries", retries, min_value=0),
            *_parse_rate_limit(rate_limit),
        )
        serialized_functions = dataset_builder.serialize_function((function, cache_key))
        return Dataset(dataset_builder.build_concurrent_map(self._operation, serialized_functions, limits))

    def flat_map(self, function: Callable[[T], Iterable[U]], preserves_partitioning: bool = False) -> Dataset[U]:
        """Return a dataset of all items of `function(record)` for each record.

        `preserves_partitioning` is as for `map`.
        """
        return self._apply_function(ops.FlatMap, function, keeps_keys=preserves_partitioning)

    def filter(self, function: Callable[[T], object]) -> Dataset[T]:
        """Return a dataset of the records for which `function(record)` is true."""
        return self._apply_function(ops.Filter, function, keeps_keys=True)

    def map_partitions(
        self, function: Callable[[Iterator[T]], Iterable[U]], preserves_partitioning: bool = False
    ) -> Dataset[U]:
        """Return a dataset of all items of `function(iterator)` for each partition's iterator of records.

        `preserves_partitioning` is accepted for PySpark compatibility and ignored: a later keyed method shuffles again.
        """
        return self._apply_function(ops.MapPartitions, function)

    def map_partitions_with_index(
        self, function: Callable[[int, Iterator[T]], Iterable[U]], preserves_partitioning: bool = False
    ) -> Dataset[U]:
        """Return a dataset as `map_partitions` does, but call `function(partition_index, iterator)`."""
        return self._apply_function(ops.MapPartitions, function, with_index=True)

    def map_values(self: Dataset[tuple[K, V]], function: Callable[[V], U]) -> Dataset[tuple[K, U]]:
        """Return a dataset of `(key, function(value))` for each pair. The partitioning is preserved."""
        return self._apply_function(ops.MapValues, function, keeps_keys=True)

    def flat_map_values(self: Dataset[tuple[K, V]], function: Callable[[V], Iterable[U]]) -> Dataset[tuple[K, U]]:
        """Return a dataset of `(key, item)` for each item of `function(value)`. The partitioning is preserved."""
        return self._apply_function(ops.FlatMapValues, function, keeps_keys=True)

    def key_by(self, function: Callable[[T], K]) -> Dataset[tuple[K, T]]:
        """Return a dataset of `(function(record), record)` for each record."""
        return self._apply_function(ops.KeyBy, function)

    def keys(self: Dataset[tuple[K, V]]) -> Dataset[K]:
        """Return a dataset of the key of each `(key, value)` pair."""
        return self._apply_narrow(ops.Keys)

    def values(self: Dataset[tuple[K, V]]) -> Dataset[V]:
        """Return a dataset of the value of each `(key, value)` pair."""
        return self._apply_narrow(ops.Values)

    def union(self, *others: Dataset[U]) -> Dataset[T | U]:
        """Return a dataset of this dataset's partitions followed by those of `others`. Duplicates are retained."""
        return Dataset(dataset_builder.build_union([self._operation, *builtins.map(_get_operation, others)]))

    def sample(self, with_replacement: bool, fraction: float, seed: int | None = None) -> Dataset[T]:
        """Return a random sample that contains each record `fraction` times on average.

        `fraction` can exceed 1 only if `with_replacement` is true. In a job, `seed=None` selects a deterministic seed,
        so that the job can resume.
        """
        sampling_options = {"with_replacement": bool(with_replacement), "seed": _resolve_seed(seed)}
        return self._apply_narrow(
            ops.Sample, fraction=_validate_fraction(with_replacement, fraction), **sampling_options
        )

    def sample_by_key(
        self: Dataset[tuple[K, V]], with_replacement: bool, fractions: Mapping[K, float], seed: int | None = None
    ) -> Dataset[tuple[K, V]]:
        """Return a stratified sample. It is like `sample`, but `fractions` maps each key to its fraction."""
        if not isinstance(fractions, Mapping):
            raise make_usage_error(f"fractions must be a dict from key to fraction, got {truncated_repr(fractions)}.")
        for fraction in fractions.values():
            _validate_fraction(with_replacement, fraction)
        serialized_fractions = dataset_builder.serialize_function(fractions)
        sampling_options = {"with_replacement": bool(with_replacement), "seed": _resolve_seed(seed)}
        return self._apply_narrow(ops.SampleByKey, fraction=0.0, fractions=serialized_fractions, **sampling_options)

    def random_split(self, weights: Sequence[float], seed: int | None = None) -> list[Dataset[T]]:
        """Return one dataset per item of `weights`, and assign each record to exactly one of them at random.

        `weights` are normalized to sum to 1, and `seed` is as for `sample`. This dataset is persisted first, so that
        all results read the same records.
        """
        is_numeric = all(isinstance(weight, Number) for weight in weights)
        totals = list(accumulate(weights, initial=0)) if is_numeric else [0]
        if not 0 < totals[-1] < math.inf or builtins.min(weights) < 0:
            raise make_usage_error(
                f"weights must be non-negative numbers with a positive sum, got {truncated_repr(weights)}."
            )
        persisted, seed = Dataset[T](dataset_builder.build_persist(self._operation)), _resolve_seed(seed)
        edges = [float(total / totals[-1]) for total in totals]
        return [
            persisted._apply_narrow(ops.SampleRange, start=start, stop=stop, seed=seed)
            for start, stop in pairwise(edges)
        ]

    def pipe(
        self, command: str | Sequence[str], env: Mapping[str, str] | None = None, check_code: bool = True
    ) -> Dataset[str]:
        """Run `command` on each partition, and return a dataset of the lines of its standard output.

        The records are written as lines to its standard input. `command` is a list of arguments or a string, which is
        split without a shell. `env` has additional environment variables. A nonzero exit status is an error if
        `check_code` is true.
        """
        return self._apply_narrow(
            ops.Pipe,
            function=dataset_builder.serialize_function(parse_command(command, env, get_call_site(), check_code)),
        )

    def glom(self) -> Dataset[list[T]]:
        """Return a dataset with one record per partition: the list of that partition's records."""
        return self.map_partitions(functions.collect_partition)

    def coalesce(self, partitions: int, shuffle: bool = False) -> Dataset[T]:
        """Return a dataset with at most `partitions` partitions, by merging adjacent partitions.

        If `shuffle` is true, this is equivalent to `repartition`.
        """
        if shuffle:
            return self.repartition(partitions)
        return self._apply_narrow(ops.Coalesce, partitions=validate_integer("partitions", partitions))

    # Keyed transformations

    def combine_by_key(
        self: Dataset[tuple[K, V]],
        create_combiner: Callable[[V], U],
        merge_value: Callable[[U, V], U],
        merge_combiners: Callable[[U, U], U],
        partitions: int | None = None,
    ) -> Dataset[tuple[K, U]]:
        """Return a dataset of `(key, accumulator)`, with each key's values folded in input order.

        `create_combiner(value)` creates an accumulator, `merge_value(accumulator, value)` adds a value to it, and
        `merge_combiners(left, right)` merges two accumulators. The merge functions may mutate their first argument.
        """
        validate_callables(create_combiner, merge_value, merge_combiners)
        return Dataset(
            dataset_builder.build_combine(self._operation, (create_combiner, merge_value, merge_combiners), partitions)
        )

    def reduce_by_key(
        self: Dataset[tuple[K, V]], function: Callable[[V, V], V], partitions: int | None = None
    ) -> Dataset[tuple[K, V]]:
        """Return a dataset of `(key, result)`, with each key's values merged by `function(left, right)`.

        `function` must be associative, but need not be commutative.
        """
        validate_callables(function)
        return Dataset(dataset_builder.build_combine(self._operation, (None, function, function), partitions))

    def aggregate_by_key(
        self: Dataset[tuple[K, V]],
        zero: U,
        merge_value: Callable[[U, V], U],
        merge_combiners: Callable[[U, U], U],
        partitions: int | None = None,
    ) -> Dataset[tuple[K, U]]:
        """Return a dataset as `combine_by_key` does, starting each accumulator from a copy of `zero`.

        `zero` must be an identity element, because it can be used more than once per key.
        """
        create_combiner = partial(functions.merge_with_zero, zero, merge_value)
        return self.combine_by_key(create_combiner, merge_value, merge_combiners, partitions)

    def fold_by_key(
        self: Dataset[tuple[K, V]], zero: V, function: Callable[[V, V], V], partitions: int | None = None
    ) -> Dataset[tuple[K, V]]:
        """Return a dataset as `reduce_by_key` does, starting from copies of the identity element `zero`."""
        return self.aggregate_by_key(zero, function, function, partitions)

    def group_by_key(
        self: Dataset[tuple[K, V]], partitions: int | None = None, *, sort_values: bool | Callable[[V], Any] = False
    ) -> Dataset[tuple[K, Sequence[V]]]:
        """Return a dataset of `(key, values)`, where `values` is a read-only sequence that may be spilled to disk.

        The values are in input order by default. `sort_values=True` sorts them, and a function as `sort_values` sorts
        them by its result (a secondary sort).
        """
        sort_key = dataset_builder.serialize_function(sort_values) if callable(sort_values) else None
        sort_options = {"sorts_values": bool(sort_values), "sort_key": sort_key}
        return Dataset(dataset_builder.build_keyed(ops.GroupByKey, [self._operation], partitions, **sort_options))

    def group_by(self, function: Callable[[T], K], partitions: int | None = None) -> Dataset[tuple[K, Sequence[T]]]:
        """Return a dataset of `(key, records)`, with the records grouped by the key `function(record)`."""
        return self._apply_function(ops.KeyBy, function).group_by_key(partitions)

    def distinct(self, partitions: int | None = None) -> Dataset[T]:
        """Return a dataset without duplicate records. The records must be valid keys."""
        return (
            self._apply_narrow(ops.PairWithConstant, value=None).reduce_by_key(functions.keep_first, partitions).keys()
        )

    def frequencies(self, partitions: int | None = None) -> Dataset[tuple[T, int]]:
        """Return a dataset of `(record, count)` for each distinct record. The records must be valid keys."""
        return self._apply_narrow(ops.PairWithConstant, value=1).reduce_by_key(operator.add, partitions)

    def partition_by(
        self: Dataset[tuple[K, V]], partitions: int | None, partition_func: Callable[[K], int] | None = None
    ) -> Dataset[tuple[K, V]]:
        """Return the pairs partitioned by key, so that later keyed methods need no shuffle.

        Keys are hash-partitioned by default. `partition_func(key)` returns an integer that selects the partition
        instead, and then `partitions` must not be None.
        """
        if partition_func is None:
            return Dataset(dataset_builder.build_keyed(ops.PartitionBy, [self._operation], partitions))
        count = validate_integer("partitions", partitions)
        return Dataset(
            dataset_builder.build_shuffle(
                self._operation, Partitioner("custom", count, count, dataset_builder.serialize_function(partition_func))
            )
        )

    def repartition(self, partitions: int) -> Dataset[T]:
        """Return a dataset with the records shuffled evenly into `partitions` partitions."""
        count = validate_integer("partitions", partitions)
        return Dataset(
            ops.RoundRobinShuffle(
                call=get_call_site(), inputs=(self._operation,), partitioner=Partitioner("even", count, count)
            )
        )

    def sort_by(
        self, function: Callable[[T], Any], ascending: bool = True, partitions: int | None = None
    ) -> Dataset[T]:
        """Return the records sorted by `function(record)`. The sort is stable and spans all partitions."""
        return self._apply_function(ops.KeyBy, function).sort_by_key(ascending, partitions).values()

    def sort_by_key(
        self: Dataset[tuple[K, V]],
        ascending: bool = True,
        partitions: int | None = None,
        keyfunc: Callable[[K], Any] | None = None,
    ) -> Dataset[tuple[K, V]]:
        """Return the pairs sorted by key, or by `keyfunc(key)`. The sort is stable and spans all partitions."""
        if keyfunc:
            return self.sort_by(partial(functions.apply_to_key, keyfunc), ascending, partitions)
        return Dataset(dataset_builder.build_sort(self._operation, bool(ascending), partitions))

    def zip_with_index(self) -> Dataset[tuple[T, int]]:
        """Return a dataset of `(record, index)`, with consecutive indices from 0. The input is persisted first."""
        return Dataset(dataset_builder.build_narrow(ops.ZipWithIndex, dataset_builder.build_persist(self._operation)))

    def zip_with_unique_id(self) -> Dataset[tuple[T, int]]:
        """Return a dataset of `(record, unique_id)`, without persisting the input.

        With n partitions, partition k assigns the IDs k, n + k, 2n + k and so on.
        """
        return self._apply_narrow(ops.ZipWithUniqueId)

    # Transformations with multiple inputs

    def zip(self, other: Dataset[U]) -> Dataset[tuple[T, U]]:
        """Return a dataset that pairs each record with the record at the same index in `other`.

        The datasets must have the same length, but may be partitioned differently. Both are persisted first.
        """
        left = dataset_builder.build_persist(self._operation)
        right = left if _get_operation(other) is self._operation else dataset_builder.build_persist(other._operation)
        return Dataset(dataset_builder.build_narrow(ops.Zip, left, broadcast_input=right))

    def cartesian(self, other: Dataset[U]) -> Dataset[tuple[T, U]]:
        """Return the Cartesian product with `other`, as `(record, other_record)` pairs."""
        right = dataset_builder.build_persist(_get_operation(other))
        return Dataset(
            dataset_builder.build_narrow(
                ops.Cartesian, right if other._operation is self._operation else self._operation, broadcast_input=right
            )
        )

    @overload
    def cogroup(
        self: Dataset[tuple[K, V]], other: Dataset[tuple[K, W]], /, *, partitions: int | None = None
    ) -> Dataset[tuple[K, tuple[Sequence[V], Sequence[W]]]]: ...
    @overload
    def cogroup(
        self: Dataset[tuple[K, V]],
        second: Dataset[tuple[K, W]],
        third: Dataset[tuple[K, X]],
        /,
        *,
        partitions: int | None = None,
    ) -> Dataset[tuple[K, tuple[Sequence[V], Sequence[W], Sequence[X]]]]: ...
    @overload
    def cogroup(
        self: Dataset[tuple[K, Any]], *others: Dataset[tuple[K, Any]] | int, partitions: int | None = None
    ) -> Dataset[tuple[K, tuple[Sequence[Any], ...]]]: ...
    def cogroup(self, *others: Any, partitions: int | None = None) -> Dataset[Any]:
        """Return a dataset of `(key, groups)`, with one sequence of values from this dataset and each of `others`.

        As in PySpark, `partitions` may also be the last positional argument.
        """
        if others and isinstance(others[-1], int):
            others, partitions = others[:-1], others[-1]
        return Dataset(
            dataset_builder.build_keyed(
                ops.Cogroup, [self._operation, *builtins.map(_get_operation, others)], partitions
            )
        )

    @overload
    def join(
        self: Dataset[tuple[K, V]],
        other: Dataset[tuple[K, W]],
        partitions: int | None = None,
        *,
        how: Literal["inner"] = "inner",
        broadcast: bool = False,
    ) -> Dataset[tuple[K, tuple[V, W]]]: ...
    @overload
    def join(
        self: Dataset[tuple[K, V]],
        other: Dataset[tuple[K, W]],
        partitions: int | None = None,
        *,
        how: Literal["left"],
        broadcast: bool = False,
    ) -> Dataset[tuple[K, tuple[V, W | None]]]: ...
    @overload
    def join(
        self: Dataset[tuple[K, V]],
        other: Dataset[tuple[K, W]],
        partitions: int | None = None,
        *,
        how: Literal["right"],
        broadcast: bool = False,
    ) -> Dataset[tuple[K, tuple[V | None, W]]]: ...
    @overload
    def join(
        self: Dataset[tuple[K, V]],
        other: Dataset[tuple[K, W]],
        partitions: int | None = None,
        *,
        how: Literal["full"],
        broadcast: bool = False,
    ) -> Dataset[tuple[K, tuple[V | None, W | None]]]: ...
    @overload
    def join(
        self: Dataset[tuple[K, V]],
        other: Dataset[tuple[K, W]],
        partitions: int | None = None,
        *,
        how: Literal["semi", "anti"],
        broadcast: bool = False,
    ) -> Dataset[tuple[K, V]]: ...
    def join(
        self, other: Dataset[Any], partitions: int | None = None, *, how: JoinType = "inner", broadcast: bool = False
    ) -> Dataset[Any]:
        """Return a dataset of `(key, (left, right))` for each pair of values with equal keys here and in `other`.

        `how` is "inner", "left", "right" or "full", and an outer join has None for a missing value. With "semi" or
        "anti", the result is this dataset's pairs that have a match, or that have none.

        If `broadcast` is true, each partition loads all of `other`, which must fit in the `memory` setting, and this
        dataset is not shuffled.
        """
        if how not in get_args(JoinType):
            raise make_usage_error(f"how={how!r} is not one of {', '.join(get_args(JoinType))}.")
        return Dataset(dataset_builder.build_join(self._operation, _get_operation(other), how, partitions, broadcast))

    def subtract(self, other: Dataset[Any], partitions: int | None = None) -> Dataset[T]:
        """Return a dataset of the records that are not in `other`."""
        excluded_keys = Dataset[Any](_get_operation(other))._apply_narrow(ops.PairWithConstant, value=None)
        return self._apply_narrow(ops.PairWithConstant, value=None).subtract_by_key(excluded_keys, partitions).keys()

    def subtract_by_key(
        self: Dataset[tuple[K, V]], other: Dataset[tuple[K, Any]], partitions: int | None = None
    ) -> Dataset[tuple[K, V]]:
        """Return a dataset of the pairs whose key is not in `other`."""
        return self.join(other, partitions, how="anti")

    def intersection(self, other: Dataset[Any], partitions: int | None = None) -> Dataset[T]:
        """Return a dataset of the distinct records that are both in this dataset and in `other`."""
        left = self._apply_narrow(ops.PairWithConstant, value=None).reduce_by_key(functions.keep_first, partitions)
        right = Dataset[Any](_get_operation(other))._apply_narrow(ops.PairWithConstant, value=None)
        return left.join(right, partitions, how="semi").keys()

    # Actions

    def _collect_records(self, limit: int | None = None) -> list[Any]:
        sink = dataset_builder.build_narrow(ops.Materialize, self._operation, limit=limit)
        return collect_records(get_current_session(get_call_site()).collect_batches(sink))[:limit]

    def collect(self) -> list[T]:
        """Return all records as a list in the driver."""
        return self._collect_records()

    def take(self, count: int) -> list[T]:
        """Return the first `count` records, reading little more input than they require."""
        return self._collect_records(count) if (count := validate_integer("count", count, min_value=0)) else []

    def to_local_iterator(self, prefetch_partitions: bool = False) -> Iterator[T]:
        """Return an iterator over all records. The driver buffers one batch at a time.

        `prefetch_partitions` is accepted for PySpark compatibility and ignored.
        """
        batches = get_current_session(get_call_site()).stream_batches(
            dataset_builder.build_narrow(ops.Materialize, self._operation)
        )
        return chain.from_iterable(cast(Iterator[RowBatch], batches))

    def collect_as_map(self: Dataset[tuple[K, V]]) -> dict[K, V]:
        """Return the pairs as a dict. For a duplicate key, the last value is retained."""
        return dict(self._apply_narrow(ops.ValidatePairs).to_local_iterator())

    def lookup(self: Dataset[tuple[K, V]], key: K) -> list[V]:
        """Return the list of values whose key equals `key`."""
        return self._apply_narrow(ops.Lookup, function=dataset_builder.serialize_function(key)).collect()

    def is_empty(self) -> bool:
        """Return True if the dataset has no records."""
        return not self.take(1)

    def get_num_partitions(self) -> int:
        """Return the number of partitions. It depends on the data, so this runs the upstream shuffles."""
        return len(self.map_partitions(functions.emit_one_record).collect())

    def take_sample(self, with_replacement: bool, count: int, seed: int | None = None) -> list[T]:
        """Return `count` randomly sampled records, in random order.

        If `with_replacement` is false and the dataset has fewer than `count` records, return all of them. `seed` is as
        for `sample`.
        """
        seed, count = _resolve_seed(seed), validate_integer("count", count, min_value=0)
        partition_samples = self._apply_narrow(ops.TakeSample, count=count, seed=seed).collect() if count else []
        candidates = (candidate for _, sample in partition_samples for candidate in sample)
        records = [record for _, record in sorted(candidates, key=operator.itemgetter(0))[:count]]
        if not with_replacement or not records:
            return records
        # `records` is a uniform sample, so any one-to-one mapping from the sampled indices to it is unbiased.
        total_count = builtins.sum(record_count for record_count, _ in partition_samples)
        indices = random.Random(seed).choices(range(total_count), k=count)
        records_by_index = dict(builtins.zip(dict.fromkeys(indices), records, strict=False))
        return [take_snapshot(records_by_index[index]) for index in indices]

    def foreach_partition(self, function: Callable[[Iterator[T]], object]) -> None:
        """Call `function(iterator)` on each partition for its side effects. A committed partition is not rerun."""
        _reject_async_function(function)
        session = get_current_session(get_call_site())
        validate_callables(function)
        serialized_function = dataset_builder.serialize_function(function)
        session.run_sink(
            dataset_builder.build_narrow(
                ops.ForeachPartition, self._operation, function=serialized_function, job_id=session.submitter
            )
        )

    def foreach(self, function: Callable[[T], object]) -> None:
        """Call `function(record)` on each record for its side effects. A committed partition is not rerun."""
        validate_callables(function)
        if inspect.isgeneratorfunction(function):
            raise make_usage_error("function is a generator function, so calling it does nothing. Remove its `yield`.")
        _reject_async_function(function)
        self.foreach_partition(partial(functions.apply_to_records, function))

    def write(self, target: DatasetTarget | FileTarget | str | os.PathLike[str]) -> None:
        """Compute the records and write them to `target`, from a script or notebook.

        In a job, return the dataset from `flow()` instead.
        """
        write_from_script(self, target)

    def first(self) -> T:
        """Return the first record. Raise `ValueError` if the dataset is empty."""
        return _require_non_empty(self.take(1))[0]

    def top(self, count: int, key: Callable[[T], Any] | None = None) -> list[T]:
        """Return the `count` largest records in descending order, compared by `key(record)` if `key` is set.

        The ordering is that of `sort_by`.
        """
        return self._take_extremes(count, key, largest=True)

    def take_ordered(self, count: int, key: Callable[[T], Any] | None = None) -> list[T]:
        """Return the `count` smallest records in ascending order, compared by `key(record)` if `key` is set."""
        return self._take_extremes(count, key, largest=False)

    def _take_extremes(self, count: int, key: Callable[[T], Any] | None, largest: bool) -> list[T]:
        validate_callables(key or bool)
        select_extremes = partial(
            functions.take_top_records, validate_integer("count", count, min_value=0), key, largest
        )
        return select_extremes(self.map_partitions(select_extremes).collect()) if count else []

    def count(self) -> int:
        """Return the number of records."""
        return int(builtins.sum(self._apply_narrow(ops.CountRecords).collect()))

    def sum(self) -> T:
        """Return the sum of the records, or 0 if the dataset is empty."""
        return cast(
            T, builtins.sum(self.map_partitions(partial(functions.summarize_partition, builtins.sum)).collect())
        )

    def min(self, key: Callable[[T], Any] | None = None) -> T:
        """Return the smallest record, by `key(record)` if `key` is set. Raise `ValueError` if there is none."""
        return _require_non_empty(self.take_ordered(1, key))[0]

    def max(self, key: Callable[[T], Any] | None = None) -> T:
        """Return the largest record, by `key(record)` if `key` is set. Raise `ValueError` if there is none."""
        return _require_non_empty(self.top(1, key))[0]

    def reduce(self, function: Callable[[T, T], T]) -> T:
        """Return the records merged in order by the associative `function(left, right)`.

        Raise `ValueError` if the dataset is empty.
        """
        validate_callables(function)
        partition_results: list[T] = self.map_partitions(partial(functions.reduce_partition, function)).collect()
        return functools.reduce(function, _require_non_empty(partition_results))

    def fold(self: Dataset[U], zero: U, function: Callable[[U, U], U]) -> U:
        """Return the records merged as by `reduce`, starting from copies of the identity element `zero`."""
        return self.aggregate(zero, function, function)

    def aggregate(self, zero: U, merge_value: Callable[[U, T], U], merge_results: Callable[[U, U], U]) -> U:
        """Fold each partition into a copy of the identity element `zero`, and return the merged results.

        `merge_value(accumulator, record)` adds a record, and `merge_results(left, right)` merges the accumulators in
        partition order.
        """
        validate_callables(merge_value, merge_results)
        initial_value: U = take_snapshot(zero)
        results: list[U] = self.map_partitions(partial(functions.aggregate_partition, zero, merge_value)).collect()
        return functools.reduce(merge_results, results, initial_value)

    def _collect_summaries(self, empty_summary: U) -> list[U]:
        """Return one summary per partition: a copy of `empty_summary` with the partition's records added."""
        return self._apply_narrow(
            ops.SummarizePartition, function=dataset_builder.serialize_function(empty_summary)
        ).collect()

    def stats(self) -> Stats:
        """Return a `Stats` with the count, sum, mean, variance, minimum and maximum, computed in one pass."""
        return functools.reduce(Stats.merge, self._collect_summaries(Stats()), Stats())

    def mean(self) -> float:
        """Return the arithmetic mean of the records, or NaN if the dataset is empty."""
        return self.stats().mean()

    def variance(self) -> float:
        """Return the population variance of the records, or NaN if the dataset is empty."""
        return self.stats().variance()

    def stdev(self) -> float:
        """Return the population standard deviation of the records, or NaN if the dataset is empty."""
        return self.stats().stdev()

    def sample_variance(self) -> float:
        """Return the sample variance (divisor n - 1), or NaN if there are fewer than two records."""
        return self.stats().sample_variance()

    def sample_stdev(self) -> float:
        """Return the sample standard deviation (divisor n - 1), or NaN if there are fewer than two records."""
        return self.stats().sample_stdev()

    def histogram(self, buckets: int | Sequence[Any]) -> tuple[Sequence[Any], list[int]]:
        """Return `(edges, counts)` for a histogram of the records, ignoring None and NaN.

        `buckets` is a number of equal-width buckets or a sequence of ascending edges. Each bucket includes its lower
        edge, and the last also includes its upper edge.
        """
        records = self
        if isinstance(buckets, Iterable):
            edges = list(buckets)
            if len(edges) < 2 or any(None in pair or not pair[0] < pair[1] for pair in pairwise(edges)):
                raise make_usage_error(
                    f"buckets must be two or more strictly ascending edges, got {truncated_repr(edges)}."
                )
        else:
            count, records = validate_integer("buckets", buckets), Dataset[T](self._operation).persist()
            summaries = records._collect_summaries(Extremes())
            bounds = _require_non_empty([to_builtin(bound) for summary in summaries for bound in summary.ends])
            if invalid := [
                bound for bound in bounds if not isinstance(bound, Number) or math.isinf(cast(float, bound))
            ]:
                raise make_usage_error(
                    f"equal-width buckets require finite numbers, got {truncated_repr(invalid[0])}. Pass explicit "
                    "edges."
                )
            edges = compute_even_edges(builtins.min(bounds), builtins.max(bounds), count)
        counts = builtins.zip(
            *(summary.counts for summary in records._collect_summaries(Histogram(edges))), strict=True
        )
        return buckets if isinstance(buckets, tuple) else edges, list(builtins.map(builtins.sum, counts))

    def count_by_key(self: Dataset[tuple[K, V]]) -> dict[K, int]:
        """Return a dict from each key to its number of pairs."""
        return self.keys().count_by_value()

    def count_by_value(self) -> dict[T, int]:
        """Return a dict from each distinct record to its number of occurrences."""
        return defaultdict(int, self.frequencies().collect())

    # Persistence, conversion and planning

    def persist(self) -> Dataset[T]:
        """Mark this dataset to be materialized when it is first computed, and return it.

        Later actions and iterations reuse its records and its partitioner.
        """
        if not self._operation.is_cheap_to_reread:
            self._operation = dataset_builder.build_persist(self._operation)
        return self

    def to_table(self, schema: Any = None) -> Table:
        """Return a `Table` of these records.

        `schema` maps column names to types. If it is None, a separate step infers it from all records.
        """
        # Resolved by name, because `table_readers` imports this module, and Polars, which is slow to import.
        return cast("Table", pkgutil.resolve_name("mrflow.api.table_readers:convert_dataset")(self, schema))

    @property
    def _lineage(self) -> Operation:
        return self._operation

    def _build_write_operation(self, sink: Callable[..., Operation]) -> Operation:
        """Return the operation that writes this dataset to the output that `sink` belongs to."""
        return sink(self._operation, ops.Write, partial(infer_source_schema, self._operation))

    def _to_record_operation(self) -> Operation:
        return self._operation

    def explain(self) -> str:
        """Return a text description of the stages and steps that compute this dataset."""
        planner = Planner(get_current_session(get_call_site()).settings, resolve_source=lambda source: None)
        return format_plan(planner.plan_steps([ops.Materialize(call=CallSite("collect"), inputs=(self._operation,))]))


def _get_operation(other: object) -> Operation:
    if not isinstance(other, Dataset):
        raise make_usage_error(
            f"the method needs a Dataset, got {type(other).__name__}. Create one with mrflow.from_sequence."
        )
    return other._operation


def _reject_async_function(function: object) -> None:
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise make_usage_error(
            "function is async, so it does nothing until awaited. Use map_concurrent, or asyncio.run in a wrapper."
        )


def _resolve_seed(seed: int | None) -> int:
    """Return `seed` as an unsigned 64-bit integer, or the session's next seed if it is None."""
    if seed is not None and not hasattr(seed, "__index__"):
        raise make_usage_error(f"seed must be an integer, got {truncated_repr(seed)}.")
    return operator.index(get_current_session(get_call_site()).generate_seed() if seed is None else seed) % 2**64


def _parse_rate_limit(rate_limit: str | None) -> tuple[float, float]:
    try:
        return (0, 1) if rate_limit is None else parse_rate(rate_limit)
    except ValueError as error:
        raise make_usage_error(f"rate_limit={truncated_repr(rate_limit)} is invalid: {error}.") from None


def _validate_fraction(with_replacement: bool, fraction: float) -> float:
    if with_replacement not in (False, True) or not 0 <= fraction <= (math.inf if with_replacement else 1):
        raise make_usage_error(
            "expected True or False for with_replacement and a fraction >= 0 (<= 1 without replacement), "
            f"got with_replacement={with_replacement!r}, fraction={fraction!r}."
        )
    return float(fraction)


def _require_non_empty(records: list[U]) -> list[U]:
    if not records:
        raise EmptyDatasetError(f"{get_call_site()}: the dataset is empty. Use take(1) or fold if it can be empty.")
    return records
