"""Scheduling of cyclic garbage collection.

By default, Python traverses mrflow's buffers every 700 allocations. An attempt therefore nearly disables automatic
collection, and collects explicitly when few objects are live.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

_FULL_COLLECTION_INTERVAL_SECONDS = 1.0
_MIN_COOLDOWN_SECONDS, _MAX_COOLDOWN_SECONDS = 0.25, 2.0
_CHEAP_COLLECTION_MAX_OBJECTS = 20_000  # In generation 0.
_COOLDOWN_PER_GC_SECOND = 50
_last_full_collection_time = time.monotonic()


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Raise the GC thresholds during an attempt, and collect on exit so that garbage does not accumulate."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000, 1000, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
        collect_all_generations()


class BatchGarbageCollector:
    """A collector for the reference cycles that a user function creates, run between its batches.

    A collection also traverses all young records. It therefore runs after every batch only during the function's first
    batches, if it is cheap, or while collections find garbage. Otherwise collections take about 2% of the time.
    """

    _cooldown_deadline = time.monotonic()  # Process-wide, like the garbage collector.

    def __init__(self) -> None:
        self._found_cycles = False

    def collect_if_due(self, is_warming_up: bool) -> None:
        start_time = time.monotonic()
        young_object_count, young_collection_count, middle_collection_count = gc.get_count()
        if self._found_cycles or start_time > BatchGarbageCollector._cooldown_deadline:
            generation = _select_generation(young_collection_count, middle_collection_count)
        elif is_warming_up and young_object_count < _CHEAP_COLLECTION_MAX_OBJECTS:
            generation = 0
        else:
            return
        self._found_cycles = gc.collect(generation) > 0
        gc_seconds = time.monotonic() - start_time
        cooldown = min(_MAX_COOLDOWN_SECONDS, _MIN_COOLDOWN_SECONDS + _COOLDOWN_PER_GC_SECOND * gc_seconds)
        BatchGarbageCollector._cooldown_deadline = max(BatchGarbageCollector._cooldown_deadline, start_time + cooldown)


def _select_generation(young_collection_count: int, middle_collection_count: int) -> int:
    """Return the oldest generation that is due for collection.

    The current batch survives each collection and is promoted, so older generations must be collected too.
    """
    if young_collection_count < 10:
        return 0
    return 1 if middle_collection_count < 20 else 2


def collect_all_generations() -> None:
    """Run a full collection, unless one ran recently, because it traverses the entire heap.

    Call this after releasing many objects.
    """
    global _last_full_collection_time
    if time.monotonic() - _last_full_collection_time >= _FULL_COLLECTION_INTERVAL_SECONDS:
        gc.collect()
        _last_full_collection_time = time.monotonic()
