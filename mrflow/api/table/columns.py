"""The methods of `Table` that compute columns and filter rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import polars as pl

from mrflow.api.table.base import TableBase, wrap_polars_errors
from mrflow.api.validation import get_call_site, make_usage_error, validate_callables, validate_integer
from mrflow.formats.types.series import to_polars_schema
from mrflow.plan.logical import builder, frame_functions, nodes
from mrflow.plan.logical.builder import resolve_method_schema
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import (
    make_empty_frame,
    parse_expressions,
)
from mrflow.plan.logical.frame_functions import MethodCall
from mrflow.plan.logical.nodes import make_identity_mapping, select_columns


class ColumnMethods(TableBase):
    def select(self, *exprs: Any, **named_exprs: Any) -> Self:
        """Return a table with only the columns that `exprs` and `named_exprs` compute. Keywords name their columns."""
        with wrap_polars_errors() as call_site:
            expressions = parse_expressions(exprs, named_exprs)
            return self._derive(builder.build_select(self._node, expressions, call_site), "select", tuple(expressions))

    def with_columns(self, *exprs: Any, **named_exprs: Any) -> Self:
        """Return a table with the columns of `exprs` and `named_exprs` added, replacing those with the same names."""
        with wrap_polars_errors() as call_site:
            expressions = parse_expressions(exprs, named_exprs)
            return self._derive(
                builder.build_with_columns(self._node, expressions, call_site), "with_columns", tuple(expressions)
            )

    select_seq, with_columns_seq = select, with_columns

    def filter(self, *predicates: Any, **constraints: Any) -> Self:
        """Return the rows that satisfy all `predicates`, and all `constraints` of the form `column=value`."""
        with wrap_polars_errors() as call_site:
            conditions = _parse_conditions(predicates, constraints)
            return self._derive(builder.build_filter(self._node, conditions, call_site), "filter", tuple(conditions))

    def remove(self, *predicates: Any, **constraints: Any) -> Self:
        """Return the rows for which `filter` with the same arguments is false or null."""
        with wrap_polars_errors():
            conditions = _parse_conditions(predicates, constraints) or [pl.lit(True)]
            return self.filter(pl.all_horizontal(conditions).ne_missing(True))

    def drop(self, *columns: Any, strict: bool = True) -> Self:
        """Return a table without `columns`. If `strict` is true, a column that does not exist is an error."""
        with wrap_polars_errors() as call_site:
            remaining_schema = resolve_method_schema(MethodCall("drop", columns, {"strict": strict}), self._node)
            return self._derive(
                select_columns(self._node, make_identity_mapping(remaining_schema), call_site),
                "drop",
                tuple(sorted(self._node.schema.keys() - remaining_schema.keys())),
            )

    def rename(self, mapping: Mapping[str, str] | Callable[[str], str], *, strict: bool = True) -> Self:
        """Return a table with columns renamed by `mapping`, a dict or function from old name to new name.

        If `strict` is true, a column that does not exist is an error.
        """
        with wrap_polars_errors() as call_site:
            renamed = resolve_method_schema(MethodCall("rename", (mapping,), {"strict": strict}), self._node)
            node = select_columns(self._node, dict(zip(renamed, self._node.schema, strict=True)), call_site)
            changes = tuple((old, new) for old, new in zip(self._node.schema, renamed, strict=True) if old != new)
            return self._derive(node, "rename", changes)

    def cast(self, dtypes: Any, *, strict: bool = True) -> Self:
        """Return a table with columns cast to `dtypes`: one dtype, or a dict from column or selector to dtype.

        A value that cannot be cast is an error if `strict` is true, and becomes null otherwise.
        """
        with wrap_polars_errors() as call_site:
            schema = resolve_method_schema(MethodCall("cast", (dtypes,), {"strict": strict}), self._node)
            changed = [name for name, dtype in schema.items() if dtype != self._node.schema[name]]
            casts = [make_column_reference(name).cast(schema[name], strict=strict) for name in changed]
            return self._derive(builder.build_with_columns(self._node, casts, call_site), "cast", tuple(casts))

    def explode(self, columns: Any, *more_columns: Any, empty_as_null: bool = False, keep_nulls: bool = True) -> Self:
        """Return a table with one row per element of the list columns `columns` and `more_columns`.

        An empty list produces a null row if `empty_as_null` is true, and a null list does if `keep_nulls` is true.
        """
        return self._apply_to_columns(
            "explode", [columns, *more_columns], empty_as_null=empty_as_null, keep_nulls=keep_nulls
        )

    def unnest(self, columns: Any = None, *more_columns: Any, separator: str | None = None) -> Self:
        """Return a table with the struct columns `columns` and `more_columns` replaced by their fields.

        The default is all struct columns. If `separator` is set, each new column is named by joining the struct's name
        and the field's name with it.
        """
        selector = pl.selectors.struct() if columns is None else columns
        return self._apply_to_columns("unnest", [selector, *more_columns], separator=separator)

    def unpivot(
        self, on: Any = None, *, index: Any = None, variable_name: str | None = None, value_name: str | None = None
    ) -> Self:
        """Return the table in long format, with one row per input row and column in `on`.

        `index` has the identifier columns, and `on` defaults to all other columns. `variable_name` and `value_name`
        name the two new columns. As in Polars, all rows of one column precede those of the next, so each column is a
        branch of a union.
        """
        with wrap_polars_errors() as call_site:
            options = {"index": index, "variable_name": variable_name, "value_name": value_name}
            schema = resolve_method_schema(MethodCall("unpivot", (on,), options), self._node)
            *index_columns, variable, value = schema
            value_columns = [name for name in self._node.schema if name not in index_columns]
            names = value_columns if on is None else self._resolve_column_names([on])
            branches = [
                self.select(
                    *map(make_column_reference, index_columns),
                    pl.lit(name).alias(variable),
                    make_column_reference(name).cast(schema[value]).alias(value),
                )
                for name in names
            ]
            if not branches:
                raise make_usage_error("there is no column to unpivot.")
            node = nodes.Union(call=call_site, schema=schema, inputs=tuple(branch._node for branch in branches))
            return self._derive(node, "unpivot", (tuple(names), tuple(schema)))

    def drop_nulls(self, subset: Any = None) -> Self:
        """Return the rows that have no null in the columns `subset`, which defaults to all columns."""
        with wrap_polars_errors():
            names = self._node.schema if subset is None else self._resolve_column_names([subset])
            return self.filter(*(make_column_reference(name).is_not_null() for name in names)) if names else self

    def drop_nans(self, subset: Any = None) -> Self:
        """Return the rows that have no NaN in the columns `subset`, which defaults to all columns."""
        with wrap_polars_errors():
            names = self._resolve_column_names([pl.selectors.float() if subset is None else subset])
            conditions = [make_column_reference(name).is_nan().ne_missing(True) for name in names]
            return self.filter(conditions) if conditions else self

    def fill_null(
        self,
        value: Any = None,
        strategy: str | None = None,
        limit: int | None = None,
        *,
        matches_supertype: bool = True,
    ) -> Self:
        """Return a table with nulls replaced by `value`, or according to the Polars `strategy`.

        `limit` is the maximum number of consecutive nulls that a forward or backward fill replaces. `matches_supertype`
        also fills the columns whose dtype is a supertype match for `value`.
        """
        with wrap_polars_errors() as call_site:
            method = MethodCall("fill_null", (value, strategy, limit), {"matches_supertype": matches_supertype})
            schema = resolve_method_schema(method, self._node)
            if strategy in ("min", "max", "mean"):
                columns = [(make_column_reference(name), dtype) for name, dtype in schema.items()]
                return self.with_columns(
                    pl.coalesce(column, getattr(column, strategy)().cast(dtype)) for column, dtype in columns
                )
            if isinstance(value, pl.Expr) or strategy in ("forward", "backward"):
                return self.with_columns(pl.all().fill_null(*method.arguments))
            node = nodes.ApplyMethod(call=call_site, schema=schema, inputs=(self._node,), method=method)
            return self._derive(node, "fill_null", (value, strategy, limit, matches_supertype))

    def fill_nan(self, value: Any) -> Self:
        """Return a table with each NaN replaced by `value`."""
        return self.with_columns(pl.selectors.float().fill_nan(value))

    def match_to_schema(self, schema: Any, **options: Any) -> Self:
        """Return the table with exactly the columns of `schema`. `options` are those of Polars."""
        with wrap_polars_errors() as call_site:
            schema = pl.Schema(schema)
            output_schema = resolve_method_schema(MethodCall("match_to_schema", (schema,), options), self._node)
            policy, missing_names = options.pop("missing_columns", None), [name for name in schema if name not in self]
            values = {name: policy.get(name) if isinstance(policy, Mapping) else policy for name in missing_names}
            columns = [value.alias(name) for name, value in values.items() if isinstance(value, pl.Expr)]
            table = self.with_columns(columns) if columns else self
            method = MethodCall("match_to_schema", (dict(schema),), options | {"missing_columns": "insert"})
            node = nodes.ApplyMethod(call=call_site, schema=output_schema, inputs=(table._node,), method=method)
            return table._derive(node, "match_to_schema", (tuple(schema.items()), tuple(sorted(options.items()))))

    def set_sorted(self, column: Any, *more_columns: Any, descending: Any = False, nulls_last: Any = False) -> Self:
        """Return this table. No method needs to be told that a column is sorted."""
        with wrap_polars_errors():
            self._resolve_column_names([column, *more_columns])
            return self

    def map_batches(
        self,
        function: Callable[[pl.DataFrame], pl.DataFrame],
        schema: Any = None,
        *,
        batch_size: int | None = None,
        **hints: Any,
    ) -> Self:
        """Return a table of `function(frame)` for each batch of rows. `function` is never given the table as a whole.

        `schema` is the schema of the function's results, and defaults to this table's schema. `batch_size` is the
        maximum number of rows in one call. Polars' optimizer `hints`, such as `streamable`, are accepted and not used.
        """
        validate_callables(function)
        batch_size = None if batch_size is None else validate_integer("batch_size", batch_size)
        with wrap_polars_errors() as call_site:
            make_empty_frame(self._node.schema).map_batches(function, **hints)
            output_schema = self._node.schema if schema is None else to_polars_schema(schema)
            validated_function = partial(frame_functions.map_frame, function, output_schema)
            node = nodes.MapBatches(
                call=call_site,
                schema=output_schema,
                inputs=(self._node,),
                function=validated_function,
                batch_size=batch_size,
            )
            arguments = function, None if schema is None else tuple(output_schema.items())
            return self._derive(node, "map_batches", arguments if batch_size is None else (*arguments, batch_size))

    def inspect(self, fmt: str = "{}") -> Self:
        """Return a table that prints each batch with the format string `fmt` when a worker computes it."""
        return self.map_batches(partial(frame_functions.print_frame, fmt))

    def _apply_to_columns(self, name: str, columns: list[Any], **options: Any) -> Self:
        """Return the result of the `LazyFrame` method `name`, which reads only `columns` and passes the others on."""
        with wrap_polars_errors() as call_site:
            names = self._resolve_column_names(columns)
            method = MethodCall(name, (names,), options)
            node = nodes.ApplyMethod(
                call=call_site,
                schema=resolve_method_schema(method, self._node),
                inputs=(self._node,),
                method=method,
                used_columns=frozenset(names),
                passthrough_columns=frozenset(self._node.schema.keys() - names),
            )
            return self._derive(node, name, (tuple(names), tuple(options.items())))

    def _require_rows(self, condition: pl.Expr, message: str) -> Self:
        """Return a table whose computation fails with `message` if `condition` is false for one of its rows."""
        return self._derive(
            builder.build_assertion(self._node, condition, message, get_call_site()), "assert", condition
        )


def _parse_conditions(predicates: Iterable[Any], constraints: Mapping[str, Any]) -> list[pl.Expr]:
    masks_as_series = [pl.Series(predicate) if _is_mask(predicate) else predicate for predicate in predicates]
    return parse_expressions(masks_as_series) + [pl.col(name) == value for name, value in constraints.items()]


def _is_mask(predicate: object) -> bool:
    return isinstance(predicate, list | tuple) and {type(item) for item in predicate} == {bool}
