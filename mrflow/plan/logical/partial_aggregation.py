"""Decomposition of aggregates into partial, merge and final phases."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from mrflow.batch.polars_batch import Schema
from mrflow.plan.logical.expression_safety import widen_integers
from mrflow.plan.logical.expression_tree import make_column_reference, to_json
from mrflow.plan.logical.expressions import (
    alias_expressions,
    get_arguments,
    get_referenced_columns,
    is_elementwise,
    is_rewritable,
    make_empty_frame,
    narrow_schema,
    replace_with_column,
    resolve_schema,
    substitute_columns,
)
from mrflow.tokens import fingerprint_token

_SELF_MERGING_METHODS = ("min", "max", "any", "all", "first", "last")
_WIDE_COUNT_TYPES = (pl.Int64, pl.UInt64, pl.Int128, pl.Float64)
_COUNT_METHODS = ("count", "len", "null_count")


@fingerprint_token("Aggregation", "keys partials rows merges ends outputs names partial_schema is_ordered")
@dataclass(frozen=True)
class Aggregation:
    """The expressions of each phase of a decomposed aggregation. Each is aliased to its output column."""

    keys: tuple[str, ...]
    partial_expressions: list[pl.Expr]  # From rows to partial results.
    row_expressions: list[pl.Expr] | None  # From each row to its own partial result, if that needs no grouping.
    merge_expressions: list[pl.Expr]  # From partial results to one partial result per key.
    final_expressions: list[pl.Expr]  # From that to the value of each aggregate, in its final dtype.
    output_expressions: list[pl.Expr]  # From those values to the output columns.
    output_names: list[str]
    partial_schema: Schema
    is_ordered: bool  # Whether the result depends on row order.

    @property
    def is_exact(self) -> bool:
        """Whether the partial results are free of floating-point rounding."""
        return not any(dtype.is_float() or dtype.is_nested() for dtype in self.partial_schema.values())


class _PartialResults:
    """The distinct partial results of an aggregation. The dicts are keyed by partial result column."""

    def __init__(self) -> None:
        self.partials: dict[str, pl.Expr] = {}
        self.merges: dict[str, pl.Expr] = {}
        self.row_results: dict[str, pl.Expr | None] = {}
        self.is_ordered = False
        self._names_by_json: dict[str, str] = {}

    def add_partial(
        self, partial: pl.Expr, row_result: pl.Expr | None, merge: Callable[[pl.Expr], pl.Expr] = pl.Expr.sum
    ) -> pl.Expr:
        """Return the column of `partial`, whose values `merge` combines. `row_result` can stand for it on one row."""
        name = self._names_by_json.setdefault(to_json(partial), f"\0partial {len(self.partials)}")
        self.partials[name], self.merges[name], self.row_results[name] = partial, merge(pl.col(name)), row_result
        return pl.col(name)


def to_key_expressions(keys: Sequence[str | pl.Expr]) -> list[pl.Expr]:
    return [make_column_reference(key) if isinstance(key, str) else key for key in keys]


def aggregate_lazily(frame: pl.LazyFrame, keys: Sequence[str | pl.Expr], aggregates: list[pl.Expr]) -> pl.LazyFrame:
    """Return `aggregates` of `frame` by `keys`. Groups are in order of first occurrence, for deterministic output."""
    if not keys:
        return frame.select(aggregates)
    return frame.group_by(to_key_expressions(keys), maintain_order=True).agg(aggregates)


def decompose_aggregation(outputs: dict[str, pl.Expr], keys: tuple[str, ...], schema: Schema) -> Aggregation | None:
    """Return the phases of `outputs`, or None unless each is an elementwise function of decomposable aggregates."""
    try:
        return _decompose_outputs(outputs, keys, schema) if all(map(is_rewritable, outputs.values())) else None
    except pl.exceptions.PolarsError:  # A subexpression is invalid outside its context, such as `pl.field`.
        return None


def _decompose_outputs(outputs: dict[str, pl.Expr], keys: tuple[str, ...], schema: Schema) -> Aggregation | None:
    results = _PartialResults()
    aggregates: dict[str, pl.Expr] = {}
    finals: dict[str, pl.Expr] = {}
    names_by_json: dict[str, str] = {}
    rewritten_outputs = {}
    for output_name, output in outputs.items():
        if not output.meta.is_scalar(schema=narrow_schema(output, schema)):  # It produces a list per group.
            return None
        for aggregate in iter_aggregates(output, narrow_schema(output, schema)):
            name = names_by_json.setdefault(to_json(aggregate), f"\0aggregate {len(aggregates)}")
            if (final := _decompose_aggregate(aggregate, results, schema)) is None:
                return None
            aggregates[name], finals[name] = aggregate, final
            output = replace_with_column(output, aggregate, name)
        rewritten_outputs[output_name] = output
    aggregate_schema = aggregate_lazily(make_empty_frame(schema), keys, alias_expressions(aggregates)).collect_schema()
    dtypes = {name: aggregate_schema[name] for name in aggregates}
    for output in rewritten_outputs.values():
        if not get_referenced_columns([output], schema) <= dtypes.keys() or not is_elementwise(output, dtypes):
            return None
    if not aggregates and not keys:
        return None
    partials = alias_expressions(results.partials)
    partial_schema = dict(aggregate_lazily(make_empty_frame(schema), keys, partials).collect_schema())
    row_expressions = [
        result.cast(partial_schema[name]).alias(name)
        for name, result in results.row_results.items()
        if result is not None and is_elementwise(result, schema)
    ]
    return Aggregation(
        keys=keys,
        partial_expressions=partials,
        row_expressions=row_expressions if len(row_expressions) == len(partials) else None,
        merge_expressions=alias_expressions(results.merges),
        final_expressions=[final.cast(dtypes[name]).alias(name) for name, final in finals.items()],
        output_expressions=alias_expressions(rewritten_outputs),
        output_names=list(rewritten_outputs),
        partial_schema=partial_schema,
        is_ordered=results.is_ordered,
    )


class DistinctAggregation(NamedTuple):
    """Two aggregations that replace one with `n_unique(values)`. The first has `values` as an additional key."""

    values: pl.Expr
    first_outputs: dict[str, pl.Expr]
    second_outputs: dict[str, pl.Expr]


def split_distinct_aggregation(outputs: dict[str, pl.Expr], schema: Schema) -> DistinctAggregation | None:
    """Return the two aggregations, or None unless `outputs` are decomposable except for one `n_unique`."""
    results, distinct_values, second_outputs = _PartialResults(), {}, {}
    if not all(map(is_rewritable, outputs.values())):
        return None
    with suppress(pl.exceptions.PolarsError):
        for name, output in outputs.items():
            replacements: dict[str, pl.Expr] = {}
            for aggregate in iter_aggregates(output, schema):
                values, *_ = get_arguments(aggregate) or [aggregate]
                if aggregate.meta.eq(values.n_unique()) and values.meta.root_names() and is_elementwise(values, schema):
                    distinct_values[to_json(values)], final = values, pl.len()
                elif (merged := _decompose_aggregate(aggregate, results, schema)) is not None:
                    final = substitute_columns(merged, results.merges)
                else:
                    return None
                column = f"\0aggregate {len(replacements)}"
                replacements[column] = final.cast(*resolve_schema([aggregate], schema).values())
                output = replace_with_column(output, aggregate, column)
            if not get_referenced_columns([output], schema) <= replacements.keys():
                return None
            second_outputs[name] = substitute_columns(output, replacements)
        if len(distinct_values) == 1 and not results.is_ordered:
            return DistinctAggregation(distinct_values.popitem()[1], results.partials, second_outputs)
    return None


def iter_aggregates(expression: pl.Expr, schema: Schema) -> Iterator[pl.Expr]:
    """Yield the innermost subexpressions of `expression` that are not row separable."""
    if _get_widened_count(expression) is not None:
        yield expression
    elif not expression.meta.is_row_separable(schema=schema):
        nested = [
            aggregate for argument in get_arguments(expression) for aggregate in iter_aggregates(argument, schema)
        ]
        yield from nested or [expression]


def _get_widened_count(expression: pl.Expr) -> pl.Expr | None:
    """Return the count that `expression` casts to a 64-bit type, if any. Such a count may exceed Polars' UInt32."""
    arguments = get_arguments(expression)
    if len(arguments) != 1 or not any(expression.meta.eq(arguments[0].cast(dtype)) for dtype in _WIDE_COUNT_TYPES):
        return None
    counts = [getattr(values, method)() for values in get_arguments(arguments[0]) for method in _COUNT_METHODS]
    return arguments[0] if any(map(arguments[0].meta.eq, [pl.len(), *counts])) else None


def _decompose_aggregate(aggregate: pl.Expr, results: _PartialResults, schema: Schema) -> pl.Expr | None:
    """Add the partial results of `aggregate` to `results`. Return its value in terms of them, or None."""
    if (count := _get_widened_count(aggregate)) is not None:
        aggregate = count
    if aggregate.meta.eq(pl.len()):
        return results.add_partial(pl.len().cast(pl.UInt64), pl.lit(1))
    arguments = get_arguments(aggregate)
    if len(arguments) != 1 or aggregate.meta.has_multiple_outputs() or not get_referenced_columns(arguments, schema):
        return None
    (values,) = arguments
    (dtype,) = resolve_schema([values], narrow_schema(values, schema)).values()

    def is_method(method: str) -> bool:
        return aggregate.meta.eq(getattr(values, method)())

    is_valid, is_null = values.is_not_null(), values.is_null()
    for method in filter(is_method, _COUNT_METHODS):
        row_count = {"count": is_valid, "null_count": is_null, "len": is_valid | is_null}[method]
        return results.add_partial(aggregate.cast(pl.UInt64), row_count)
    if is_method("sum"):
        return results.add_partial(widen_integers(values, dtype).sum(), values)
    for method in filter(is_method, _SELF_MERGING_METHODS):
        is_ordered = method in ("first", "last")
        if not is_ordered or is_elementwise(values, schema):
            results.is_ordered |= is_ordered
            return results.add_partial(aggregate, values, getattr(pl.Expr, method))
    if not (dtype.is_numeric() or dtype == pl.Boolean):
        return None
    floats = values if dtype == pl.Float64 else values.cast(pl.Float64)
    if is_method("mean"):
        total = results.add_partial((values if dtype.is_decimal() else floats).sum(), values)
        count = results.add_partial(values.count().cast(pl.UInt64), is_valid)
        return pl.when(count > 0).then(total.cast(pl.Float64) / count)
    if is_method("var") or is_method("std"):
        variance = _decompose_variance(floats, results)
        return variance.sqrt() if is_method("std") else variance
    return None


def _decompose_variance(values: pl.Expr, results: _PartialResults) -> pl.Expr:
    """Decompose the variance of `values` into a count, a mean and the sum of squared deviations from that mean."""
    count = results.add_partial(values.count().cast(pl.Float64), None)

    def merge_means(mean: pl.Expr) -> pl.Expr:
        return pl.when(count.sum() > 0).then((count * mean).sum() / count.sum())

    mean = results.add_partial(values.mean(), None, merge_means)
    squares = results.add_partial(
        values.var(ddof=0) * values.count(),
        None,
        lambda squares: squares.sum() + (count * (mean - merge_means(mean)) ** 2).sum(),
    )
    return pl.when(count > 1).then(squares / (count - 1))
