"""Translation of `group_by_dynamic` and `rolling` to logical plan nodes."""

from __future__ import annotations

import math
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import polars as pl

from mrflow.errors import CallSite
from mrflow.plan.logical import builder, frame_functions, nodes
from mrflow.plan.logical.context_functions import RollingAggregate
from mrflow.plan.logical.expression_tree import make_column_reference, to_tree
from mrflow.plan.logical.expressions import (
    alias_expressions,
    expand_selectors,
    get_referenced_columns,
    make_empty_frame,
)
from mrflow.plan.logical.frame_functions import WINDOW_BOUNDARIES, MethodCall
from mrflow.plan.logical.join_builder import DEFAULT_JOIN_OPTIONS, build_join
from mrflow.plan.logical.nodes import Node, select_columns

_DAY_NANOSECONDS = 86_400 * 10**9
_NANOSECONDS_BY_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6}
_ANCHOR_COLUMN = "\0window anchor"


class TimeWindows(NamedTuple):
    """The arguments of the `LazyFrame` method `method`."""

    method: str
    index_column: pl.Expr
    keys: list[pl.Expr]
    options: dict[str, Any]

    def apply_to(self, frame: pl.LazyFrame) -> Any:
        return getattr(frame, self.method)(self.index_column, group_by=self.keys or None, **self.options)


class _Duration(NamedTuple):
    months: int
    days: int
    nanoseconds: int  # For an integer index, a number of units.
    is_negative: bool

    @classmethod
    def from_argument(cls, duration: str | timedelta) -> _Duration:
        fields = to_tree(pl.len().rolling("index", period="1d", offset=duration))["Rolling"]["offset"]
        return cls(fields["months"], 7 * fields["weeks"] + fields["days"], fields["nsecs"], fields["negative"])

    def get_bounds(self, has_time_zone: bool) -> tuple[int, int]:
        """Return the least and the greatest signed length in nanoseconds. A clock change can be up to a day."""
        clock_change = has_time_zone and bool(self.months or self.days)
        shortest = (28 * self.months + self.days - clock_change) * _DAY_NANOSECONDS + self.nanoseconds
        longest = (31 * self.months + self.days + clock_change) * _DAY_NANOSECONDS + self.nanoseconds
        return (-longest, -shortest) if self.is_negative else (shortest, longest)


def _has_time_zone(dtype: pl.DataType) -> bool:
    return getattr(dtype, "time_zone", None) not in (None, "UTC")


def build_window_aggregate(node: Node, windows: TimeWindows, outputs: list[pl.Expr], call: CallSite) -> Node:
    schema = dict(windows.apply_to(make_empty_frame(node.schema)).agg(outputs).collect().schema)
    index = windows.index_column.meta.output_name()
    key_sources = get_referenced_columns([windows.index_column, *windows.keys], node.schema)
    selectable = {name: dtype for name, dtype in node.schema.items() if name not in key_sources}
    columns = expand_selectors(outputs, node.schema, selectable)
    if columns is None or list(columns) != list(schema)[len(schema) - len(columns) :]:
        raise ValueError("an aggregate has several output columns. Write one expression for each.")
    node, keys = builder.add_key_columns(node, windows.keys, call)
    if index in keys:
        raise ValueError(f"the index column {index!r} cannot also be in group_by.")
    node = builder.build_with_columns(node, [windows.index_column], call)
    aggregates = {f"\0window output {position}": output for position, output in enumerate(columns.values())}
    build = _build_rolling if windows.method == "rolling" else _build_dynamic
    result, labels = build(node, index, keys, aggregates, windows.options, call)
    sources = zip(schema.items(), [*map(make_column_reference, keys), *labels, *map(pl.col, aggregates)], strict=True)
    return builder.build_select(result, [source.cast(dtype).alias(name) for (name, dtype), source in sources], call)


def _build_rolling(
    node: Node, index: str, keys: tuple[str, ...], outputs: dict[str, pl.Expr], options: dict[str, Any], call: CallSite
) -> tuple[Node, list[pl.Expr]]:
    used_columns = {index, *keys, *get_referenced_columns(outputs.values(), node.schema)}
    node = select_columns(node, {name: name for name in node.schema if name in used_columns}, call)
    if keys:
        node = builder.build_sort(node, list(map(make_column_reference, [*keys, index])), [False], [False], True, call)
    dtype = node.schema[index]
    period = _Duration.from_argument(options["period"])
    offset = period._replace(is_negative=True)
    offset = offset if options["offset"] is None else _Duration.from_argument(options["offset"])
    min_offset, max_offset = offset.get_bounds(_has_time_zone(dtype))
    is_trailing = offset == period._replace(is_negative=True)
    max_end = 0 if is_trailing else max_offset + period.get_bounds(_has_time_zone(dtype))[1]
    unit = _DAY_NANOSECONDS if dtype == pl.Date else _NANOSECONDS_BY_UNIT[getattr(dtype, "time_unit", "ns")]
    lookbehind, lookahead = (math.ceil(max(0, distance) / unit) for distance in (-min_offset, max_end))
    aggregates = builder.prepare_outputs(outputs, node.schema)
    function = RollingAggregate(index, keys, tuple(node.schema), aggregates, options, lookbehind, lookahead)
    return builder.apply_context_functions(node, [function], call), [make_column_reference(index)]


def _build_dynamic(
    node: Node, index: str, keys: tuple[str, ...], outputs: dict[str, pl.Expr], options: dict[str, Any], call: CallSite
) -> tuple[Node, list[pl.Expr]]:
    """Assign each row to its windows, and aggregate by window as `group_by` does."""
    values, options = make_column_reference(index), dict(options)
    label, has_boundaries = options.pop("label"), options.pop("include_boundaries")
    if not any(_Duration.from_argument(options["every"])[:3]):
        raise ValueError("every must not be zero.")
    lower, upper = map(pl.col, WINDOW_BOUNDARIES)
    if _are_aligned_tumbling_windows(options, node.schema[index]):
        node = builder.build_with_columns(
            node, [values.dt.truncate(options["every"]).alias(WINDOW_BOUNDARIES[0])], call
        )
        boundaries, upper = [lower], lower.dt.offset_by(_format_duration(options["every"]))
    else:
        node, boundaries = _assign_windows(node, index, keys, options, call), [lower, upper]
    first_value = values.min().alias("\0window datapoint")
    aggregates = [*alias_expressions(outputs), *[first_value] * (label == "datapoint")]
    group_keys = [*map(make_column_reference, keys), *boundaries]
    node = builder.build_group_by(node, group_keys, aggregates, False, call)
    node = builder.build_sort(node, group_keys, [False], [False], False, call)
    node = builder.build_assertion(node, lower.is_not_null(), f"the index column {index!r} has nulls.", call)
    label_value = {"left": lower, "right": upper, "datapoint": pl.col("\0window datapoint")}[label]
    return node, [lower, upper, label_value] if has_boundaries else [label_value]


def _format_duration(duration: str | timedelta) -> str:
    months, days, nanoseconds, _ = _Duration.from_argument(duration)
    return f"{months}mo{days}d{nanoseconds}ns"


def _are_aligned_tumbling_windows(options: dict[str, Any], dtype: pl.DataType) -> bool:
    """Return True if `dt.truncate` gives the window of each row."""
    every = _Duration.from_argument(options["every"])
    unit = _DAY_NANOSECONDS if dtype == pl.Date else _NANOSECONDS_BY_UNIT[getattr(dtype, "time_unit", "ns")]
    return (
        dtype.is_temporal()
        and not _has_time_zone(dtype)
        and every.nanoseconds % unit == 0
        and (options["offset"], options["closed"], options["start_by"]) == (None, "left", "window")
        and options["period"] in (None, options["every"])
    )


def _assign_windows(node: Node, index: str, keys: tuple[str, ...], options: dict[str, Any], call: CallSite) -> Node:
    """Return `node` with a copy of each row for each of its windows, which start from the first row of its group."""
    anchor, schema = make_column_reference(index).min().alias(_ANCHOR_COLUMN), node.schema
    if key_columns := list(map(make_column_reference, keys)):
        anchors = builder.build_group_by(node, key_columns, [anchor], False, call)
        join_options = {"on": key_columns, "how": "left", "nulls_equal": True, "maintain_order": "left"}
        node = build_join(node, anchors, DEFAULT_JOIN_OPTIONS | join_options, call)
    else:
        node = builder.build_with_columns(node, [anchor], call)
    method = MethodCall("pipe", (partial(frame_functions.assign_windows, index, _ANCHOR_COLUMN, keys, options),))
    return nodes.ApplyMethod(
        call=call,
        schema=builder.resolve_method_schema(method, node),
        inputs=(node,),
        method=method,
        used_columns=frozenset({index, _ANCHOR_COLUMN, *keys}),
        passthrough_columns=frozenset(schema),
    )
