"""The functions on Polars frames that table operations run.

A fingerprint contains only a function's token, so a change in behavior needs a new token.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import Any

import polars as pl

from mrflow.batch.keys import canonicalize_keys
from mrflow.batch.keys.polars_hashing import to_hashable_list
from mrflow.batch.polars_batch import PolarsBatch, Schema, make_key_columns
from mrflow.errors import UsageError
from mrflow.formats.record_conversion import to_dicts, transpose_to_columns
from mrflow.formats.types.series import infer_polars_type, validate_python_compatible
from mrflow.plan.logical.expression_tree import make_column_reference, to_json
from mrflow.plan.logical.partial_aggregation import aggregate_lazily, to_key_expressions
from mrflow.tokens import fingerprint_token

_INFERENCE_CHUNK_RECORDS = 10_000
_GROUP_COLUMN = "\0group"
_DUMMY_COLUMN = "\0unused"
WINDOW_BOUNDARIES = "\0window start", "\0window end"


@fingerprint_token("Method", "name arguments options")
@dataclass(frozen=True)
class MethodCall:
    """A deferred call of a `LazyFrame` method."""

    name: str
    arguments: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def has_python_udf(self) -> bool:
        return any(
            isinstance(argument, pl.Expr) and '"AnonymousFunction"' in to_json(argument) for argument in self.arguments
        )

    def apply_to(self, frame: pl.LazyFrame, *others: pl.LazyFrame) -> pl.LazyFrame:
        result: pl.LazyFrame = getattr(frame, self.name)(*others, *self.arguments, **self.options)
        return result

    def __call__(self, *frames: pl.DataFrame) -> pl.DataFrame:
        return collect_query(self.apply_to(*(frame.lazy() for frame in frames)))


def collect_query(query: pl.LazyFrame, *, is_exact: bool = False) -> pl.DataFrame:
    """Collect `query`, with the streaming engine if `is_exact`.

    That engine groups and joins twice as fast, but sums floats in a nondeterministic order.
    """
    return query.collect(engine="streaming" if is_exact else "in-memory")


@fingerprint_token("aggregate")
def aggregate_frame(
    keys: Sequence[str | pl.Expr], aggregates: list[pl.Expr], frame: pl.DataFrame, *, is_exact: bool = False
) -> pl.DataFrame:
    """Return `aggregates` of `frame` by `keys`, summing floats in a deterministic order. `is_exact` means no floats.

    By default Polars chooses the streaming group-by based on a random sample. A dummy `get` aggregate disables it.
    """
    if is_exact and keys:  # Sorting the groups by their first rows is faster than `maintain_order`.
        query = frame.lazy().with_row_index(_DUMMY_COLUMN).group_by(to_key_expressions(keys))
        result = collect_query(query.agg(*aggregates, pl.col(_DUMMY_COLUMN).min()), is_exact=True)
        return result.sort(_DUMMY_COLUMN).drop(_DUMMY_COLUMN)
    if is_exact:
        return collect_query(frame.lazy().select(aggregates), is_exact=True)
    unstreamable = [pl.col(frame.columns[0]).get(0).alias(_DUMMY_COLUMN)] if keys else []
    result = collect_query(aggregate_lazily(frame.rechunk().lazy(), keys, [*aggregates, *unstreamable]))
    return result.drop(_DUMMY_COLUMN, strict=False)


@fingerprint_token("GroupAggregate", "keys outputs")
@dataclass(frozen=True)
class GroupAggregate:
    """A deferred aggregation of complete groups."""

    keys: tuple[str, ...]
    outputs: list[pl.Expr]

    def __call__(self, frame: pl.DataFrame) -> pl.DataFrame:
        return aggregate_frame(self.keys, self.outputs, frame)


@fingerprint_token("assign_windows")
def assign_windows(
    index: str, anchor: str, keys: Sequence[str], options: dict[str, Any], frame: pl.LazyFrame
) -> pl.LazyFrame:
    """Return each row of `frame` once for each of its `group_by_dynamic` windows, with the `WINDOW_BOUNDARIES`.

    The column `anchor` has the least `index` of the row's group in the whole table, from which Polars starts.
    """
    key_columns = [make_column_reference(key).alias(f"key {position}") for position, key in enumerate(keys)]
    rows = frame.with_row_index(_DUMMY_COLUMN)
    anchors = frame.select(*key_columns, time=make_column_reference(anchor)).unique()
    points = rows.select(*key_columns, _DUMMY_COLUMN, time=make_column_reference(index))
    windows = (
        pl.concat([anchors, points], how="diagonal")
        .sort("time")
        .group_by_dynamic("time", group_by=pl.col("^key.*$") if keys else None, include_boundaries=True, **options)
        .agg(_DUMMY_COLUMN)
        .select(_DUMMY_COLUMN, **dict(zip(WINDOW_BOUNDARIES, ["_lower_boundary", "_upper_boundary"], strict=True)))
        .explode(_DUMMY_COLUMN)
    )
    return rows.join(windows, on=_DUMMY_COLUMN, maintain_order="left_right").drop(_DUMMY_COLUMN)


@fingerprint_token("assert_rows")
def assert_rows(condition: pl.Expr, message: str, frame: pl.DataFrame) -> pl.DataFrame:
    if not frame.select(condition.all()).item():
        raise UsageError(message)
    return frame


@fingerprint_token("print_frame")
def print_frame(template: str, frame: pl.DataFrame) -> pl.DataFrame:
    print(template.format(frame))
    return frame


@fingerprint_token("map_frame")
def map_frame(function: Callable[..., Any], schema: Schema, *arguments: Any) -> pl.DataFrame:
    """Return `function(*arguments)`, and raise `UsageError` unless it is a frame with the declared `schema`."""
    frame = function(*arguments)
    if not isinstance(frame, pl.DataFrame):
        raise UsageError(f"The function must return a polars.DataFrame, but returned a {type(frame).__name__}.")
    if frame.is_empty():
        return pl.DataFrame(schema=schema)
    if frame.schema.keys() != schema.keys() or any(
        frame.schema[name] not in (schema[name], pl.Null) for name in schema
    ):
        raise UsageError(
            f"The function returned the columns {dict(frame.schema)}, but schema= is {schema}. "
            "Change the function or schema= so that they match."
        )
    return frame.select(list(schema)).cast(schema)  # type: ignore[arg-type]


@fingerprint_token("map_groups")
def map_groups(
    function: Callable[..., Any], schema: Schema, keys: list[str], columns: list[str], frame: pl.DataFrame
) -> pl.DataFrame:
    groups = frame.partition_by(keys, maintain_order=True)
    return pl.concat([map_frame(function, schema, group.select(columns)) for group in groups])


@fingerprint_token("map_cogroups")
def map_cogroups(function: Callable[..., Any], schema: Schema, keys: list[str], *frames: pl.DataFrame) -> pl.DataFrame:
    key_frame = pl.concat([PolarsBatch(frame, make_key_columns(keys)).select_keys().frame for frame in frames])
    group_ids = key_frame.select(pl.int_range(pl.len()).alias(_GROUP_COLUMN), pl.all()).select(
        pl.col(_GROUP_COLUMN).first().over(key_frame.columns)
    )[_GROUP_COLUMN]  # A group's ID is the index of its first row.
    offsets = accumulate((frame.height for frame in frames), initial=0)
    groups_by_input = [
        frame.with_columns(group_ids.slice(offset, frame.height)).partition_by(
            _GROUP_COLUMN, as_dict=True, include_key=False
        )
        for frame, offset in zip(frames, offsets, strict=False)
    ]
    distinct_ids = group_ids.unique(maintain_order=True)
    python_keys = zip(*map(_to_python_keys, map(pl.Series.alias, key_frame[distinct_ids], keys)), strict=True)
    results = []
    for group_id, key in zip(distinct_ids, python_keys, strict=True):
        inputs = zip(groups_by_input, frames, strict=True)
        groups = [groups[group_id,] if (group_id,) in groups else frame.clear() for groups, frame in inputs]
        results.append(map_frame(function, schema, key, *groups))
    return pl.concat(results)


def _to_python_keys(column: pl.Series) -> list[Any]:
    """Return `column` as Python values. A value with nanosecond precision is returned as a numpy scalar."""
    if getattr(column.dtype, "time_unit", None) != "ns":
        return canonicalize_keys(to_hashable_list(validate_python_compatible(column.to_frame()).to_series()))
    values = zip(column.to_list(), column.to_numpy(), column.to_physical(), strict=True)
    return [scalar if nanoseconds and nanoseconds % 1000 else value for value, scalar, nanoseconds in values]


@fingerprint_token("from_ipc")
def deserialize_frames(serialized_frames: list[bytes]) -> pl.DataFrame:
    return pl.concat([PolarsBatch.decode(payload).frame for payload in serialized_frames])


@fingerprint_token("infer_record_schemas")
def infer_record_schemas(records: Iterator[Any]) -> list[Schema]:
    """Return the distinct schemas of the chunks of `records`."""
    schemas = {}
    while chunk := list(islice(records, _INFERENCE_CHUNK_RECORDS)):
        columns = transpose_to_columns(to_dicts(chunk, "A table's"), [], "A table's")
        schema = {name: infer_polars_type(name, values) for name, values in columns.items()}
        schemas[tuple(schema.items())] = schema
    return list(schemas.values())
