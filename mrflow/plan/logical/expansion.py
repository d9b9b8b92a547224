"""The methods whose output can be much larger than their input, and the computation of that size before they run."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import polars as pl

from mrflow.batch.row_sizes import Sizes, compute_row_sizes
from mrflow.plan.logical.expression_tree import (
    from_tree,
    get_function_name,
    iter_nodes,
    make_column_reference,
    split_node,
    to_json,
    to_tree,
)
from mrflow.plan.logical.frame_functions import MethodCall

_MAX_COUNT = 1 << 32
_ELEMENT_BYTES = 16


def list_repeat_counts(method: MethodCall) -> list[pl.Expr]:
    """Return expressions for the number of rows or list elements that `method` creates from each row."""
    if method.name == "explode":
        column = make_column_reference(method.arguments[0][0])
        return [column.list.len(), column.arr.len()]  # One of them is valid.
    counts = []
    for argument in method.arguments:
        text = to_json(argument) if isinstance(argument, pl.Expr) else ""
        if '"AnonymousFunction"' in text or not ("IntRanges" in text or "RepeatBy" in text):
            continue
        for node in iter_nodes(to_tree(argument)):
            name, content = get_function_name(node), split_node(node)[1]
            with suppress(pl.exceptions.PolarsError):  # A literal that JSON cannot represent.
                if name == "RepeatBy":
                    counts.append(from_tree(content["input"][1]))
                elif name == "Range" and "IntRanges" in str(content["function"]):
                    start, stop, step = (from_tree(value).cast(pl.Float64) for value in content["input"])
                    counts.append((stop - start) / step)
    return counts


def compute_output_sizes(method: MethodCall, frame: pl.DataFrame) -> Sizes | None:
    """Return the bytes that `method` creates from each row of `frame`, or None if it is not known to expand them."""
    counts = None
    for expression in list_repeat_counts(method):
        with suppress(pl.exceptions.PolarsError):  # The method reports the error, unless it is in another scope.
            values = frame.select(expression.cast(pl.Float64).fill_nan(1).fill_null(1).clip(1, _MAX_COUNT))
            counts = values.to_series().to_numpy().astype(np.int64) + (0 if counts is None else counts)
    if counts is None:
        return None
    # The elements of an exploded column are already in memory.
    exploded_columns = method.arguments[0] if method.name == "explode" else []
    repeated_frame = frame.drop(pl.selectors.by_name(exploded_columns))
    repeated_sizes = compute_row_sizes(repeated_frame) if repeated_frame.width else np.zeros(frame.height, np.int64)
    return (repeated_sizes + _ELEMENT_BYTES) * counts
