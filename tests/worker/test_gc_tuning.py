"""Garbage collection of the objects that a partition no longer uses, including reference cycles."""

import gc
from weakref import WeakSet

import pytest

import mrflow
from mrflow.batch.row_batch import MAX_BATCH_RECORDS
from mrflow.worker import gc_tuning
from mrflow.worker.operator import Operator
from tests.helpers import WordCountJob, build_and_read, write_file


class ReferenceCycle:
    def __init__(self):
        self.self_reference = self


def test_stage_frees_buffers_without_cyclic_gc(monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda generation=2: 0)

    def get_live_operator_ids():
        return {id(instance) for instance in gc.get_objects() if type(instance) is Operator}

    pairs = mrflow.from_sequence([(number % 7, number) for number in range(100)], 4)
    initial_ids = get_live_operator_ids()
    gc.disable()
    try:
        assert len(pairs.group_by_key().join(pairs, broadcast=True).sort_by_key().collect()) == 100
        assert get_live_operator_ids() <= initial_ids
    finally:
        gc.enable()


@pytest.mark.slow
def test_cyclic_records_do_not_accumulate_in_partition():
    def iter_max_live_counts(numbers):
        live_cycles, max_live_count = WeakSet(), 0
        for _ in numbers:
            ReferenceCycle()  # Ensures that every collection finds garbage.
            live_cycles.add(cycle := ReferenceCycle())
            max_live_count = max(max_live_count, len(live_cycles))
            yield max_live_count, cycle

    max_live_count = (
        mrflow.from_sequence(range(200 * MAX_BATCH_RECORDS), 1).map_partitions(iter_max_live_counts).keys().max()
    )
    assert max_live_count < 70 * MAX_BATCH_RECORDS


def test_cyclic_mapper_state_is_freed_after_partition(settings, monkeypatch):
    class CyclicStateJob(WordCountJob):
        def init_mapper(self):
            self.table = ReferenceCycle()
            gc.collect(1)  # Promotes the object to the oldest generation, as a long-running partition would.

        def mapper(self, line):
            yield sum(type(instance) is ReferenceCycle for instance in gc.get_objects()), 1

    monkeypatch.setattr(gc_tuning, "_FULL_COLLECTION_INTERVAL_SECONDS", 0)
    settings(split_size=2)
    write_file("in", "a\nb\nc\nd\n")
    gc.collect()
    assert build_and_read(CyclicStateJob()) == [(1, 4)]
