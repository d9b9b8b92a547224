"""Random sampling. The result depends on the seed and the partition index, and not on batch sizes."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np

from mrflow.batch.keys import canonicalize_keys
from mrflow.batch.pickling import take_snapshot
from mrflow.batch.row_batch import RowBatch
from mrflow.plan import physical as ops
from mrflow.worker.failures import RecordError
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.pair_validation import Batches, iter_pair_batches, validate_keys


@implements(ops.Sample, ops.SampleByKey)
def sample_records(operator: Operator[ops.Sample], batches: Batches) -> Iterator[RowBatch]:
    with_replacement, is_stratified = operator.operation.with_replacement, operator.operation.requires_pairs
    rng = np.random.default_rng([operator.operation.seed, operator.input.index])
    for batch in iter_pair_batches(operator, batches) if is_stratified else batches:
        fraction = _get_key_fractions(operator, batch) if is_stratified else operator.operation.fraction
        repeat_counts = rng.poisson(fraction, len(batch)) if with_replacement else rng.random(len(batch)) < fraction
        sampled = batch.take(np.repeat(np.arange(len(batch)), repeat_counts).tolist())
        yield RowBatch(list(map(take_snapshot, sampled)), origin=sampled.origin) if with_replacement else sampled


def _get_key_fractions(operator: Operator[ops.Sample], batch: RowBatch) -> Any:
    if operator.cached_state is None:
        operator.cached_state = dict(
            zip(canonicalize_keys(list(operator.function)), operator.function.values(), strict=True)
        )
    fractions, keys = operator.cached_state, validate_keys(operator, batch).get_keys()
    try:
        fractions |= {key: operator.function[key] for key in set(keys) - fractions.keys()}  # It may be a defaultdict.
        return np.fromiter(map(fractions.__getitem__, keys), float, len(keys))
    except KeyError as error:
        message = f"{operator.operation.call}: fractions= has no entry for this key. Add one, which may be 0."
        raise RecordError.from_batch(batch, keys.index(error.args[0]), message) from None


@implements(ops.SampleRange)
def sample_range(operator: Operator[ops.SampleRange], batches: Batches) -> Iterator[RowBatch]:
    operation = operator.operation
    rng = np.random.default_rng([operation.seed, operator.input.index])
    for batch in batches:
        random_values = rng.random(len(batch))
        yield batch.take(np.flatnonzero((random_values >= operation.start) & (random_values < operation.stop)).tolist())


@implements(ops.TakeSample)
def sample_fixed_size(operator: Operator[ops.TakeSample], batches: Batches) -> Iterator[RowBatch]:
    sample_size, rng = operator.operation.count, np.random.default_rng([operator.operation.seed, operator.input.index])
    input_count, threshold = 0, 1.0
    reservoir: list[tuple[float, Any]] = []
    for batch in batches:
        input_count, random_values = input_count + len(batch), rng.random(len(batch))
        indices = np.flatnonzero(random_values < threshold)
        reservoir += zip(random_values[indices].tolist(), batch.take(indices.tolist()), strict=True)
        if len(reservoir) > 2 * sample_size:
            reservoir = heapq.nsmallest(sample_size, reservoir, key=itemgetter(0))
            threshold = reservoir[-1][0]
    yield RowBatch([(input_count, heapq.nsmallest(sample_size, reservoir, key=itemgetter(0)))])
