"""The two passes of context functions, which read the same partitions."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import Any

import polars as pl

from mrflow.batch.polars_batch import PolarsBatch
from mrflow.errors import StepError, UsageError
from mrflow.plan.logical.context_functions import ContextFunction
from mrflow.plan.physical import frames as tables
from mrflow.worker.frames.batching import Frames, coalesce_input, wrap_polars_errors
from mrflow.worker.frames.out_of_core import spill_batches
from mrflow.worker.operator import Operator, implements
from mrflow.worker.shuffle.external_partitioning import BufferedInput, buffer_batches

_MIN_CONTEXT_LIMIT_BYTES = 1 << 20
Contexts = list[pl.DataFrame]  # One for each function.


class _ContextReducer:
    """The reductions of all functions of an operation."""

    def __init__(self, operator: Operator[Any]) -> None:
        self._operator = operator
        self.functions: list[ContextFunction] = operator.function
        self.empty_contexts = self.extract_contexts(pl.DataFrame(schema=operator.operation.schema))

    def extract_contexts(self, frame: pl.DataFrame) -> Contexts:
        return [function.extract_context(frame) for function in self.functions]

    def merge_contexts(self, earlier: Contexts, later: Contexts, *, is_preceding: bool) -> Contexts:
        """Return the contexts of both runs of rows: for the rows after them if `is_preceding`, or else before them."""
        operator, merged = self._operator, []
        max_bytes = max(operator.memory_budget // 2, _MIN_CONTEXT_LIMIT_BYTES)
        with wrap_polars_errors(operator):
            for function, *pair in zip(self.functions, earlier, later, strict=True):
                reduce = function.reduce_preceding if is_preceding else function.reduce_following
                context = reduce(pl.concat(pair))
                merged.append(context[pl.int_range(context.height, eager=True)])  # A slice would retain its batch.
            if sum(context.estimated_size() for context in merged) > max_bytes:
                raise UsageError(
                    f"the rows that one window or shift spans exceed {max_bytes:,} bytes. Use a shorter one, or "
                    "increase --mrflow-memory."
                )
        return merged


def _encode_contexts(contexts: Contexts) -> list[bytes]:
    return [context.write_ipc_stream(None).getvalue() for context in contexts]


def _decode_contexts(payloads: list[bytes]) -> Contexts:
    return [pl.read_ipc_stream(io.BytesIO(payload)) for payload in payloads]


@implements(tables.SummarizeContexts)
def summarize_contexts(operator: Operator[tables.SummarizeContexts], batches: Frames) -> Iterator[PolarsBatch]:
    """Yield one row with the contexts that the partition provides to later and to earlier partitions."""
    reducer, row_count = _ContextReducer(operator), 0
    preceding = following = reducer.empty_contexts
    for batch in coalesce_input(operator, batches):
        contexts = reducer.extract_contexts(batch.frame)
        preceding = reducer.merge_contexts(preceding, contexts, is_preceding=True)
        following = reducer.merge_contexts(following, contexts, is_preceding=False)
        row_count += len(batch)
    summary = [operator.input.index, row_count, _encode_contexts(preceding), _encode_contexts(following)]
    yield PolarsBatch(pl.DataFrame([summary], tables.CONTEXT_SUMMARY_SCHEMA, orient="row"))


@implements(tables.ApplyWithContexts)
def apply_with_contexts(operator: Operator[tables.ApplyWithContexts], batches: Frames) -> Iterator[PolarsBatch]:
    reducer, partition_index = _ContextReducer(operator), operator.input.index
    needs_following_rows = any(function.needs_following_rows for function in reducer.functions)
    preceding = reducer.merge_contexts(reducer.empty_contexts, reducer.empty_contexts, is_preceding=True)
    following, remaining_row_count = reducer.empty_contexts, None
    for summaries in operator.read_broadcast_input():
        for index, row_count, preceding_payloads, following_payloads in summaries.frame.iter_rows():
            if index < partition_index:
                preceding = reducer.merge_contexts(preceding, _decode_contexts(preceding_payloads), is_preceding=True)
            elif index == partition_index:
                remaining_row_count = row_count
            elif needs_following_rows:
                following = reducer.merge_contexts(following, _decode_contexts(following_payloads), is_preceding=False)
    pairs = (
        _pair_with_following_contexts(operator, reducer, batches, following)
        if needs_following_rows
        else ((batch, following) for batch in coalesce_input(operator, batches))
    )
    for batch, following in pairs:
        frame = batch.frame
        with wrap_polars_errors(operator):
            for function, *contexts in zip(reducer.functions, preceding, following, strict=True):
                frame = function.apply_to(frame, *contexts)
        preceding = reducer.merge_contexts(preceding, reducer.extract_contexts(batch.frame), is_preceding=True)
        remaining_row_count = None if remaining_row_count is None else remaining_row_count - len(batch)
        yield PolarsBatch(frame)
    if remaining_row_count != 0:
        raise StepError(
            f"{operator.operation.call}: partition {partition_index} has different rows in its two passes. "
            "Call cache() before this method."
        )


def _pair_with_following_contexts(
    operator: Operator[Any], reducer: _ContextReducer, batches: Frames, last_contexts: Contexts
) -> Iterator[tuple[PolarsBatch, Contexts]]:
    """Yield each batch with the contexts of all rows after it. A partition that exceeds the budget is spilled."""
    buffered = buffer_batches(coalesce_input(operator, batches), operator.memory_budget // 8)
    if isinstance(buffered, BufferedInput):
        yield from [(buffered.batch, last_contexts)] if buffered.batch else []
        return
    spilled = spill_batches(buffered)
    following = [last_contexts]
    for batch_index in range(len(spilled.record_offsets) - 2, 0, -1):
        contexts = reducer.extract_contexts(spilled.read_batch(batch_index).frame)
        following.append(reducer.merge_contexts(contexts, following[-1], is_preceding=False))
    for batch in spilled:
        yield batch, following.pop()
