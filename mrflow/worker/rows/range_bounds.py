"""Range bounds for a total sort: each partition samples its keys, and one partition selects the bounds from them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mrflow.batch.row_batch import RowBatch
from mrflow.errors import BadKeyError
from mrflow.formats.splits import Split
from mrflow.plan import physical as ops
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.pair_validation import Batches, iter_pair_batches, make_unsortable_key_error
from mrflow.worker.shuffle.range_bounds import choose_bounds, sample_evenly

_MAX_PARTITION_SAMPLE_KEYS = 2048
_MAX_TOTAL_SAMPLE_KEYS = 1 << 16
_PROBE_COUNT = 32
_PROBE_BYTES = 1 << 13


def select_probe_splits(splits: list[Split]) -> list[Split]:
    """Return short byte ranges, evenly spaced over `splits`, to read instead of the complete splits."""
    selected_splits = splits[:: len(splits) // _PROBE_COUNT + 1]
    probes = []
    for split in selected_splits:
        stop = split.file.info.size if split.stop is None else split.stop
        step = max(_PROBE_BYTES, (stop - split.start) * len(selected_splits) // _PROBE_COUNT)
        probes += [
            replace(split, start=offset, stop=min(stop, offset + _PROBE_BYTES))
            for offset in range(split.start, stop, step)
        ]
    return probes


@implements(ops.SampleKeys, ops.ProbeKeys)
def sample_keys(operator: Operator[ops.SampleKeys], batches: Batches) -> Iterator[RowBatch]:
    """Yield a sample of the keys in `batches`, each paired with the number of input keys that it represents."""
    keys = (batch.select_keys() for batch in iter_pair_batches(operator, batches))
    if sample := sample_evenly(keys, _MAX_PARTITION_SAMPLE_KEYS):
        yield RowBatch([sample.stride] * len(sample.records), sample.records.keys)


@implements(ops.ComputeRangeBounds)
def compute_range_bounds(operator: Operator[ops.ComputeRangeBounds], batches: Batches) -> Iterator[RowBatch]:
    if sample := sample_evenly(batches, _MAX_TOTAL_SAMPLE_KEYS):
        try:
            bounds = choose_bounds(sample.records, operator.operation.buckets - 1, strides=sample.records.values)
        except BadKeyError as error:
            raise make_unsortable_key_error(operator, error) from None
        yield RowBatch(bounds.get_keys())
