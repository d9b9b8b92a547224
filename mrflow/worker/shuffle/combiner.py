"""The combiner interface. A combiner pre-aggregates records before a spill and during a merge of blocks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic

from mrflow.batch.base import B, iter_counted_batches
from mrflow.plan.physical import Shuffle
from mrflow.worker.operator import Operator
from mrflow.worker.registry import Registry


class Combiner(Generic[B]):
    """A buffer for map output between spills. This base class passes records through unchanged."""

    def __init__(self, operator: Operator[Shuffle], phase: str) -> None:
        self.operator, self.phase = operator, phase
        self.buffered_bytes = 0

    def add_batch(self, batch: B) -> Iterable[B]:
        """Consume `batch`, and return any batches that must be written immediately."""
        return [batch]

    def drain_buffer(self) -> Iterable[B]:
        """Return all buffered records, combined, and clear the buffer."""
        return ()

    def start_merge(self) -> None:
        """Run any setup before the first bucket of a merge."""

    def merge_bucket(self, batches: Iterable[B]) -> Iterable[B]:
        """Combine `batches`, which are one bucket of earlier combiner output."""
        return batches

    def finish_merge(self) -> Iterable[B]:
        """Return any final records after the last bucket of a merge. They may belong to any bucket."""
        return ()

    def _update_counters(self, input_count: int = 0, output_count: int = 0) -> None:
        self.operator.attempt.counters.record_combiner_run(self.phase, input_count, output_count)

    def _count_input(self, batches: Iterable[B]) -> Iterator[B]:
        return iter_counted_batches(batches, lambda record_count: self._update_counters(input_count=record_count))

    def _count_output(self, batches: Iterable[B]) -> Iterator[B]:
        return iter_counted_batches(batches, lambda record_count: self._update_counters(output_count=record_count))


_combiners = Registry[Combiner[Any]]()
register_combiner = _combiners.register_types


def create_combiner(operator: Operator[Shuffle], phase: str) -> Combiner[Any]:
    """Return the combiner of `operator`. `phase` selects its counters: SPILL, SPILL_MERGE or REDUCE_MERGE."""
    combiner_spec = operator.operation.combiner_spec
    return (_combiners[type(combiner_spec)] if combiner_spec else Combiner)(operator, phase)
