"""`MapReduce`: a job with a predefined map, combine and reduce flow."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from typing import Any, ClassVar

import luigi

from mrflow.api.dataset import Dataset
from mrflow.api.dataset_builder import create_sized_partitioner
from mrflow.api.dataset_readers import read, read_text, union_datasets
from mrflow.api.job import Job
from mrflow.api.validation import validate_integer
from mrflow.counters import incr_counter
from mrflow.errors import UsageError, get_definition_site
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.plan import physical as ops
from mrflow.plan.partitioner import Partitioner
from mrflow.plan.physical import Operation
from mrflow.stack_roles import default_hook
from mrflow.tasks.targets import DatasetTarget


class MapReduce(Job):
    """A job with the methods of Luigi's Hadoop `JobTask`.

    Subclasses define `mapper(record)` and, for a shuffle, `reducer(key, values)` and optionally `combiner(key,
    values)`. The `init_` and `final_` hooks run before and after each partition and each combiner run.
    """

    combiner: ClassVar[Any] = None
    """`combiner(key, values)` may run any number of times, also on its own output, and must not change the key."""

    reducer: ClassVar[Any] = None
    """`reducer(key, values)` gets an iterator of values in input order. Keys ascend within each partition."""

    n_reduce_tasks: ClassVar[Any] = None
    """The number of reduce partitions, by default derived from the data. With 0 or no reducer, the job is map-only."""

    def mapper(self, record: Any, /) -> Iterable[Any]:
        """Yield `(key, value)` pairs for `record` or, in a map-only job, any records. The default yields `record`."""
        yield record

    def init_mapper(self) -> None:
        """Initialize state before the first `mapper` call of each partition."""

    def init_combiner(self) -> None:
        """Initialize state before each combiner run."""

    def init_reducer(self) -> None:
        """Initialize state before the first `reducer` call of each partition."""

    def final_mapper(self) -> Iterable[Any] | None:
        """Yield any additional records after the last `mapper` call of each partition."""
        return None

    def final_combiner(self) -> Iterable[Any] | None:
        """Yield any additional pairs at the end of each combiner run."""
        return None

    def final_reducer(self) -> Iterable[Any] | None:
        """Yield any additional records after the last `reducer` call of each partition."""
        return None

    def incr_counter(self, group: str, name: str | int, count: int = 1, threshold: int | None = None) -> None:
        """Add `count` to the counter `name` in `group`.

        `JobTask`'s short form, `incr_counter(name, count)`, uses the task family as the group. `threshold` is accepted
        for `JobTask` compatibility and ignored.
        """
        if isinstance(name, str):
            incr_counter(group, name, count)
        else:
            incr_counter(self.task_family, group, name)

    @default_hook
    def read_input(self) -> Dataset[Any]:
        """Return the mapper's input: the lines of `self.input()`, or the records of an upstream `DatasetTarget`."""
        groups = groupby(luigi.task.flatten(self.input()), lambda target: isinstance(target, DatasetTarget))
        datasets = [read(list(targets)) if is_dataset else read_text(list(targets)) for is_dataset, targets in groups]
        if not datasets:
            raise UsageError(f"{self.task_family} has no input. Define requires() or read_input().")
        return union_datasets(datasets)

    @default_hook
    def flow(self) -> Dataset[Any]:
        """Return the dataset that results from mapping, combining and reducing `read_input()`."""
        map_operation = build_mapper_operation(self)
        if self.reducer is None or self.n_reduce_tasks == 0:
            return Dataset(map_operation)
        partitioner = create_partitioner(self, map_operation)
        combiner_spec = ops.HadoopCombinerSpec(serialize_hooks(self, "combiner")) if self.combiner else None
        shuffle = ops.KeyShuffle(
            call=map_operation.call, inputs=(map_operation,), partitioner=partitioner, combiner_spec=combiner_spec
        )
        call_site = get_definition_site("reducer", self.reducer)
        return Dataset(ops.Reducer(call=call_site, inputs=(shuffle,), function=serialize_hooks(self, "reducer")))


def create_partitioner(job: MapReduce, map_operation: Operation) -> Partitioner:
    return create_sized_partitioner(
        [map_operation], "hash", job.n_reduce_tasks and validate_integer("n_reduce_tasks", job.n_reduce_tasks)
    )


def build_input_operation(job: MapReduce) -> Operation:
    records = job.read_input()
    if not isinstance(records, Dataset):
        raise UsageError(
            f"{get_definition_site('read_input', job.read_input)} must return a Dataset, such as mrflow.read_csv(...)."
        )
    return records._operation


def build_mapper_operation(job: MapReduce) -> Operation:
    call_site = get_definition_site("mapper", job.mapper)
    return ops.Mapper(call=call_site, inputs=(build_input_operation(job),), function=serialize_hooks(job, "mapper"))


def serialize_hooks(job: MapReduce, name: str) -> SerializedFunction:
    """Return the serialized tuple of the methods `init_<name>`, `<name>` and `final_<name>` of `job`."""
    hooks = tuple(getattr(job, prefix + name) for prefix in ("init_", "", "final_"))
    return SerializedFunction.from_value(hooks, get_definition_site(name, hooks[1]))
