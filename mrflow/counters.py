"""Hadoop-style counters, summed from partitions to their step and from steps to the job."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from operator import index

from mrflow.errors import UsageError

Counters = dict[str, dict[str, int]]

FRAMEWORK = "framework"
COMBINER = "combiner"
COMBINER_SITES = ("SPILL", "SPILL_MERGE", "REDUCE_MERGE")
FRAMEWORK_NAMES = (
    "MAP_INPUT_RECORDS",
    "MAP_SKIPPED_RECORDS",
    "MAP_OUTPUT_RECORDS",
    "MAP_OUTPUT_MATERIALIZED_BYTES",
    "COMBINE_INPUT_RECORDS",
    "COMBINE_OUTPUT_RECORDS",
    "SPILLED_RECORDS",
    "SHUFFLED_MAPS",
    "MERGED_MAP_OUTPUTS",
    "REDUCE_SHUFFLE_BYTES",
    "REDUCE_INPUT_GROUPS",
    "REDUCE_INPUT_RECORDS",
    "REDUCE_OUTPUT_RECORDS",
)


class CounterAccumulator:
    """The counters of one attempt. They take effect only if the attempt's commit record is published."""

    def __init__(self) -> None:
        self.groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._lock = threading.Lock()
        self._is_forked_copy = False

    def add_framework_count(self, name: str, count: int) -> None:
        self.groups[FRAMEWORK][name] += count

    def record_combiner_run(self, site: str, input_count: int, output_count: int) -> None:
        """Add the record counts of one combiner run at `site`, which is one of `COMBINER_SITES`."""
        for direction, count in ("INPUT", input_count), ("OUTPUT", output_count):
            self.add_framework_count(f"COMBINE_{direction}_RECORDS", count)
            self.groups[COMBINER][f"{site}_{direction}_RECORDS"] += count

    def get_counters(self) -> Counters:
        return sum_counters([{group: dict(counts) for group, counts in self.groups.items()}])

    @contextmanager
    def collect_user_counters(self) -> Iterator[None]:
        """Route `incr_counter` calls to this accumulator for the duration of the context."""
        token = _current_accumulator.set(self)
        _active_accumulators.append(self)
        try:
            yield
        finally:
            _active_accumulators.remove(self)
            _current_accumulator.reset(token)

    def add_user_count(self, group: str, name: str, count: int) -> None:
        """Add `count` to the user counter `name` in `group`. Thread-safe, because user code may start threads."""
        if self._is_forked_copy:
            raise UsageError(
                f"incr_counter({group!r}, {name!r}) was called in a forked child process, whose counts are lost. "
                "Return the count and call incr_counter in the parent process."
            )
        with self._lock:
            self.groups[group][name] += count


_current_accumulator: ContextVar[CounterAccumulator | None] = ContextVar("counter_accumulator", default=None)
# The fallback for threads started by user code, which do not inherit `_current_accumulator`.
_active_accumulators: list[CounterAccumulator] = []


def _mark_forked_copies() -> None:
    for accumulator in _active_accumulators:
        accumulator._is_forked_copy = True


os.register_at_fork(after_in_child=_mark_forked_copies)


def is_inside_partition() -> bool:
    return _current_accumulator.get() is not None


def incr_counter(group: str, name: str, count: int = 1) -> None:
    """Add `count` to the counter `name` in `group`, from any user function or a thread that it starts.

    Outside a partition this is a no-op.
    """
    if group in (FRAMEWORK, COMBINER):
        raise UsageError(f"The counter group {group!r} is reserved by mrflow. Pass a different group to incr_counter.")
    if (accumulator := _current_accumulator.get() or next(iter(_active_accumulators), None)) is not None:
        accumulator.add_user_count(str(group), str(name), index(count))


def sum_counters(counter_sets: Iterable[Counters]) -> Counters:
    """Return the sum of `counter_sets`, with groups and names sorted alphabetically."""
    groups: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for counters in counter_sets:
        for group, counts in counters.items():
            groups[group].update(counts)
    return {group: dict(sorted(counts.items())) for group, counts in sorted(groups.items())}


def fill_missing_counters(counters: Counters) -> Counters:
    """Return `counters` with every framework counter present (default 0), in data flow order."""
    return counters | {FRAMEWORK: dict.fromkeys(FRAMEWORK_NAMES, 0) | counters.get(FRAMEWORK, {})}


def get_framework_counter(counters: Counters, name: str) -> int:
    return counters.get(FRAMEWORK, {}).get(name, 0)


def get_expected_record_count(counters: Counters) -> int:
    """Return the number of records that reducers must read, given the `counters` of a shuffle's map side."""
    eliminated_count = get_framework_counter(counters, "COMBINE_INPUT_RECORDS") - get_framework_counter(
        counters, "COMBINE_OUTPUT_RECORDS"
    )
    return get_framework_counter(counters, "MAP_OUTPUT_RECORDS") - eliminated_count
