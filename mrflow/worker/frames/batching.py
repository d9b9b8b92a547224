"""Batch sizing and error translation, shared by the frame operators."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import polars as pl

from mrflow.batch.polars_batch import KeyColumn, PolarsBatch, coalesce_batches
from mrflow.errors import CallSite, MrflowError, UsageError, is_transient_error
from mrflow.worker.failures import RecordError
from mrflow.worker.operator import Operator

Frames = Iterable[PolarsBatch]
_MAX_BATCH_BYTES = 16 << 20


def get_max_batch_bytes(operator: Operator[Any]) -> int:
    return min(_MAX_BATCH_BYTES, operator.memory_budget // 8)


def coalesce_input(operator: Operator[Any], batches: Frames) -> Iterator[PolarsBatch]:
    return coalesce_batches(batches, get_max_batch_bytes(operator) // 2)


def attach_keys(batches: Frames, keys: tuple[KeyColumn, ...]) -> Iterator[PolarsBatch]:
    return (batch.with_keys(keys) for batch in batches)


@contextmanager
def wrap_polars_errors(operator: Operator[Any], call_site: CallSite | None = None) -> Iterator[None]:
    """Attribute errors in the block to `call_site`, by default the call site of `operator`.

    Polars errors are deterministic, so they are not retried.
    """
    call_site = call_site or operator.operation.call
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise RecordError(f"{type(error).__name__} in {call_site}: {str(error).replace(chr(0), '#')}") from None
    except UsageError as error:
        raise UsageError(f"{call_site}: {error}") from None
    except Exception as error:
        if isinstance(error, MrflowError) or is_transient_error(error):
            raise
        raise operator.wrap_error(error) from error
