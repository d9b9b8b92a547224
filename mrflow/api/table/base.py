"""The state of a `Table`, its schema, and the hints for what it lacks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Concatenate, NoReturn, ParamSpec, Self, TypeVar

import polars as pl

from mrflow.api.frame_source import build_frame_source
from mrflow.api.validation import get_call_site, make_usage_error
from mrflow.errors import CallSite, UsageError
from mrflow.plan.lineage import Lineage, LineageNode
from mrflow.plan.logical import nodes
from mrflow.plan.logical.expressions import (
    parse_expressions,
    resolve_schema,
)
from mrflow.plan.logical.nodes import Node

P = ParamSpec("P")
R = TypeVar("R")
_STORED_PLAN = "A table refers to the files and settings of one process. Share the code that builds it."
_BLOCKING = "Actions block until their steps finish. Use collect(), in a thread if necessary."
# The reason why a table lacks each of these `LazyFrame` names.
UNSUPPORTED_NAMES = {
    "collect_async": _BLOCKING,
    "deserialize": _STORED_PLAN,
    "execute": "Use collect(), or persist() to keep the result in work_dir.",
    "from_lazyframe_resolver": "It extends Polars' own planner. Use a scan function or mrflow.from_frame.",
    "remote": "It runs on Polars Cloud. To run a table on a cluster, set --mrflow-scheduler.",
    "serialize": _STORED_PLAN,
    "show_graph": "It draws Polars' own plan. Use explain(), or `mrflow report` for a job.",
    "sink_delta": "Use write(mrflow.DeltaTarget(url, mode=...)).",
    "sink_iceberg": "Use write(mrflow.IcebergTarget(catalog, identifier, mode=...)).",
    "sink_ipc": "mrflow has no Arrow IPC file format. Use sink_parquet, or collect().write_ipc for a small table.",
}
_POLARS_FUNCTION_HINT = "Polars' functions do not take a Table. Use mrflow.concat, mrflow.sql or a method of the Table."


@contextmanager
def wrap_polars_errors() -> Iterator[CallSite]:
    """Yield the user's call site, and re-raise Polars' argument errors as a `UsageError` at that call site."""
    call_site = get_call_site()
    try:
        yield call_site
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, TypeError, ValueError) as error:
        message = str(error).partition("\n\nResolved plan")[0].strip()
        raise UsageError(f"{call_site}: {message}") from None


class TableBase:
    def __init__(self, node: Node, lineage: LineageNode) -> None:
        self._node, self._lineage = node, lineage

    def _derive(self, node: Node, token: str, arguments: object, *others: TableBase) -> Self:
        """Return the table of `node`, as the result of the method `token` on this table and `others`."""
        if not node.schema:
            raise make_usage_error("the result has no columns. A Table requires at least one.")
        if len(node.code_calls) > 1:
            raise make_usage_error(
                "the query uses the codes of a Categorical in two calls, and each worker process assigns its own. "
                "Compute them in one call, or cast the column to pl.String or a pl.Enum first."
            )
        return type(self)(node, Lineage(token, arguments, (self._lineage, *(other._lineage for other in others))))

    @classmethod
    def _convert(cls, value: TableLike) -> Self:
        """Return `value`, which is a table or a Polars frame, as a table."""
        if isinstance(value, cls):
            return value
        if not isinstance(value, pl.DataFrame | pl.LazyFrame):
            raise make_usage_error(
                f"the method needs a Table or a Polars frame, got {type(value).__name__}. "
                "Create one with mrflow.from_frame."
            )
        return cls(*build_frame_source(value))

    def _resolve_column_names(self, columns: list[Any]) -> list[str]:
        return list(resolve_schema(parse_expressions(columns), self._node.schema))

    def __repr__(self) -> str:
        return f"<Table from {self._node.call}: {self._node.schema}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("The function uses a Table. Join the tables, or collect() it first and use the DataFrame.")

    def __contains__(self, name: str) -> bool:
        return name in self._node.schema

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            hint = " Use collect() to get a DataFrame." if hasattr(pl.DataFrame, name) else ""
            hint = f" {_POLARS_FUNCTION_HINT}" if name in ("_df", "_ldf") else hint
            hint = f" {UNSUPPORTED_NAMES[name]}" if name in UNSUPPORTED_NAMES else hint
            raise AttributeError(f"Table has no attribute {name!r}.{hint}")

        @property
        def __class__(self):
            """Raise a hint for `pl.concat`, whose only access to its first item is to read this for its own error."""
            frame = sys._getframe(1).f_back
            if frame and frame.f_code.co_name == "concat" and frame.f_globals["__name__"].startswith("polars."):
                raise TypeError(_POLARS_FUNCTION_HINT)
            return type(self)

    def collect_schema(self) -> pl.Schema:
        """Return the column names and dtypes, without computing any rows."""
        return pl.Schema(self._node.schema)

    @property
    def schema(self) -> pl.Schema:
        """The column names and dtypes."""
        return self.collect_schema()

    @property
    def columns(self) -> list[str]:
        """The column names."""
        return list(self._node.schema)

    @property
    def dtypes(self) -> list[pl.DataType]:
        """The column dtypes."""
        return list(self._node.schema.values())

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self._node.schema)

    def lazy(self) -> Self:
        """Return this table, which is already lazy."""
        return self

    def clone(self) -> Self:
        """Return a table with the same rows."""
        return type(self)(self._node, self._lineage)

    def cache(self) -> Self:
        """Return a table whose rows are stored once in each query that uses it."""
        node = nodes.Cache(call=get_call_site(), schema=self._node.schema, inputs=(self._node,))
        return type(self)(node, self._lineage)

    def pipe(self, function: Callable[Concatenate[Self, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Return `function(self, *args, **kwargs)`."""
        return function(self, *args, **kwargs)

    def pipe_with_schema(self, function: Callable[[Self, pl.Schema], TableLike]) -> Self:
        """Return `function(self, schema)`."""
        return self._convert(function(self, self.collect_schema()))


TableLike = TableBase | pl.DataFrame | pl.LazyFrame
