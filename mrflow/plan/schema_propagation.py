"""Propagation of source schemas to a dataset whose records come from those sources unchanged."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from mrflow.plan import physical as ops
from mrflow.plan.graph import topological_sort
from mrflow.plan.physical import Operation

# The component of an operation's output that contains the traced records.
RecordComponent = Literal["records", "keys", "values"]
_TraceNode = tuple[Operation, RecordComponent]
_RECORD_PRESERVING_OPERATIONS = (
    ops.Filter,
    ops.Sample,
    ops.SampleRange,
    ops.Union,
    ops.Persist,
    ops.PartitionBy,
    ops.Sort,
)


def infer_source_schema(root: Operation) -> str:
    """Return the serialized Arrow schema of the records of `root`, or "" if it is unknown."""
    start: _TraceNode = root, "records"
    origins = [node for node in topological_sort([start], _trace_inputs) if not any(_trace_inputs(node))]
    sources = [
        operation.get_source_dtypes() if component == _get_source_component(operation) else None
        for operation, component in origins
    ]
    if None in sources:
        return ""
    # Imported here because pyarrow is slow to import.
    from mrflow.formats.types.schemas import serialize_schema, unify_source_schemas

    schema = unify_source_schemas(dtypes for source in sources for dtypes in source or ())
    return serialize_schema(schema) if schema else ""


def _get_source_component(source: Operation) -> RecordComponent:
    return "values" if isinstance(source, ops.ReadFiles) and source.include_path else "records"


def _trace_inputs(node: _TraceNode) -> Iterator[_TraceNode]:
    """Yield each input of `node` that contains the traced records, with the component that they are in."""
    operation, component = node
    is_shuffle_without_combiner = isinstance(operation, ops.Shuffle) and not operation.combiner_spec
    if is_shuffle_without_combiner or isinstance(operation, _RECORD_PRESERVING_OPERATIONS):
        yield from ((input_operation, component) for input_operation in operation.inputs)
    elif isinstance(operation, ops.Join | ops.BroadcastJoin) and operation.how in ("semi", "anti"):
        yield operation.inputs[0], component
    elif isinstance(operation, ops.Values | ops.Keys) and component == "records":
        yield operation.inputs[0], "values" if isinstance(operation, ops.Values) else "keys"
    elif (type(operation), component) in (
        (ops.KeyBy, "values"),
        (ops.ZipWithIndex, "keys"),
        (ops.ZipWithUniqueId, "keys"),
    ):
        yield operation.inputs[0], "records"
