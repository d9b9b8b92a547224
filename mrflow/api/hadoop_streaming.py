"""`Streaming`: a `MapReduce` job whose mapper, combiner and reducer are external commands."""

from __future__ import annotations

from typing import Any, ClassVar

from mrflow.api.dataset import Dataset
from mrflow.api.mapreduce import MapReduce, build_input_operation, create_partitioner
from mrflow.errors import CallSite
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.plan import builtin_functions as functions
from mrflow.plan import physical as ops
from mrflow.plan.physical import Operation
from mrflow.plan.pipe_command import parse_command
from mrflow.stack_roles import default_hook
from mrflow.tasks.targets import DatasetTarget


class Streaming(MapReduce):
    """A job whose `mapper`, `combiner` and `reducer` are command lines, as in Hadoop Streaming.

    Each may be a class attribute or a property. A command reads and writes lines, whose key ends at the first tab. The
    input of the combiner and of the reducer is sorted by key.
    """

    mapper: ClassVar[Any] = None
    """The mapper's command line. If it is None, lines pass through unchanged."""

    env: ClassVar[Any] = None
    """Additional environment variables for the commands, as a dict."""

    @default_hook
    def flow(self) -> Dataset[Any]:
        """Return the dataset that results from running the commands on `read_input()`."""
        operation: Operation = ops.StreamingMapper(
            call=CallSite("mapper"), inputs=(build_input_operation(self),), function=_serialize_command(self, "mapper")
        )
        if self.reducer is not None and self.n_reduce_tasks != 0:
            combiner_spec = ops.StreamingCombinerSpec(_serialize_command(self, "combiner")) if self.combiner else None
            operation = ops.KeyShuffle(
                call=CallSite("combiner"),
                inputs=(operation,),
                partitioner=create_partitioner(self, operation),
                combiner_spec=combiner_spec,
            )
            operation = ops.StreamingReducer(
                call=CallSite("reducer"), inputs=(operation,), function=_serialize_command(self, "reducer")
            )
        target = self.output()
        has_fields = isinstance(target, DatasetTarget) and target.format != "text"
        return Dataset[Any](operation).map(functions.split_fields) if has_fields else Dataset(operation)


def _serialize_command(job: Streaming, hook_name: str) -> SerializedFunction:
    call_site = CallSite(f"{job.task_family}.{hook_name}")
    return SerializedFunction.from_value(parse_command(getattr(job, hook_name) or "cat", job.env, call_site), call_site)
