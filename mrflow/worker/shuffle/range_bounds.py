"""Key sampling, and selection of the bounds for range partitioning."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from mrflow.batch.base import B, concatenate_batches


@dataclass
class Sample(Generic[B]):
    records: B
    stride: int  # The number of input records that each sampled record represents.


def sample_evenly(batches: Iterable[B], max_records: int) -> Sample[B] | None:
    """Return at most `max_records` evenly spaced records of `batches`, or None if there are no records."""
    sampled: B | None = None
    input_count, stride = 0, 1
    for batch in batches:
        selected = batch.take(range(-input_count % stride, len(batch), stride)).drop_origin()
        sampled = selected if sampled is None else concatenate_batches([sampled, selected])
        input_count += len(batch)
        while len(sampled) > max_records:
            sampled, stride = sampled.take(range(0, len(sampled), 2)), stride * 2
    return Sample(sampled, stride) if sampled else None


def choose_bounds(sample: B, max_bounds: int, strides: Sequence[int] | None = None) -> B:
    """Return up to `max_bounds` records, with distinct ascending keys, that divide `sample` into equal ranges.

    `strides` is the weight of each record, by default 1.
    """
    order = sample.argsort()
    cumulative_weights = np.cumsum(np.ones(len(sample)) if strides is None else np.asarray(strides)[order])
    quantile_weights = cumulative_weights[-1] * np.arange(1, max_bounds + 1) / (max_bounds + 1)
    bounds = sample.take([order[rank] for rank in np.searchsorted(cumulative_weights, quantile_weights)])
    # Deduplicate: in a run of equal keys, only the first has an index equal to the number of smaller keys.
    return bounds.take(np.flatnonzero(bounds.searchsorted(bounds) == np.arange(len(bounds))).tolist())
