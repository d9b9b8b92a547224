"""The methods that show or summarize a `Table`, in a terminal or a notebook."""

from __future__ import annotations

import html
from typing import Any

import polars as pl

from mrflow.api.table.actions import ActionMethods
from mrflow.api.table.base import wrap_polars_errors
from mrflow.api.validation import validate_integer
from mrflow.plan.logical import nodes
from mrflow.plan.logical.expression_tree import (
    Tree,
    from_tree,
    get_function_name,
    rewrite_tree,
    to_json,
    to_tree,
)
from mrflow.plan.logical.expressions import (
    resolve_schema,
)
from mrflow.plan.logical.nodes import Node
from mrflow.plan.logical.traversal import list_nodes

_PREVIEW_ROW_COUNT = 10
_MAX_DISPLAYED_HEAD_ROWS = 10_000


class ExplorationMethods(ActionMethods):
    def show(self, limit: int = 5, **options: Any) -> None:
        """Compute the first `limit` rows and display them. `options` are those of `DataFrame.show`."""
        self.head(validate_integer("limit", limit, min_value=0)).collect().show(limit, **options)

    def describe(self, percentiles: Any = (0.25, 0.5, 0.75), *, interpolation: Any = "nearest") -> pl.DataFrame:
        """Compute summary statistics of each column, and return them as a Polars `DataFrame`."""
        with wrap_polars_errors():
            return pl.LazyFrame.describe(_DescribedTable(self), percentiles, interpolation=interpolation)  # type: ignore[arg-type]

    def _repr_html_(self) -> str:
        """Return the first rows if they are cheap to compute or `head` asked for them, and otherwise the schema."""
        root = self._node
        while isinstance(root, nodes.Project):
            root = root.input
        if isinstance(root, nodes.Limit) and root.count <= _MAX_DISPLAYED_HEAD_ROWS:
            frame, caption = self.collect(), "all rows"
        elif all(map(_is_cheap_to_preview, list_nodes(self._node))):
            frame, caption = self.head(_PREVIEW_ROW_COUNT).collect(), "the first rows"
        else:
            frame, caption = (
                pl.DataFrame(schema=self.schema),
                "not computed yet. head() or show() computes its first rows",
            )
        with pl.Config(tbl_hide_dataframe_shape=True):
            return f"<p>Table from {html.escape(str(self._node.call))}: {caption}.</p>{frame._repr_html_()}"


def _is_cheap_to_preview(node: Node) -> bool:
    if isinstance(node, nodes.ExistingDataset):
        return node.is_in_memory
    if isinstance(node, nodes.Narrow):
        return not isinstance(node, nodes.Filter) and not any(call.has_python_udf for call in node.to_method_calls())
    return isinstance(node, nodes.Scan | nodes.Union)


class _DescribedTable:
    """The receiver of `LazyFrame.describe`. It computes the quantiles separately, as they need one partition."""

    def __init__(self, table: ActionMethods) -> None:
        self._table, self.collect_schema = table, table.collect_schema

    def select(self, *metrics: pl.Expr) -> pl.LazyFrame:
        quantiles = [metric for metric in metrics if '"Quantile"' in to_json(metric)]
        others = [metric for metric in metrics if '"Quantile"' not in to_json(metric)]
        quantiles = [from_tree(rewrite_tree(to_tree(metric), _split_quantiles)) for metric in quantiles]
        results = [self._table.select(group).collect() for group in (others, quantiles) if group]
        return (
            pl.concat(results, how="horizontal").lazy().select(list(resolve_schema(metrics, self._table._node.schema)))
        )


def _split_quantiles(node: Tree, is_frame_scope: bool) -> Tree:
    """Replace a list of quantiles by single ones, which a table larger than `memory` supports."""
    if get_function_name(node) != "Quantile":
        return node
    values, fractions = node["Function"]["input"]
    quantiles = [
        from_tree({"Function": node["Function"] | {"input": [values, to_tree(pl.lit(fraction))]}})
        for fraction in pl.select(from_tree(fractions)).item()
    ]
    return to_tree(pl.concat_list(quantiles))
