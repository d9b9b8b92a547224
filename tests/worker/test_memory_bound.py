"""Peak memory of a partition, which is at most three times `memory` for any record structure."""

import tracemalloc
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np
import pytest

import mrflow

MEMORY = 4_000_000
RECORD_COUNT, PAYLOAD_BYTES = 2000, 20_000  # Ten times `memory` in total.


@dataclass
class Box:
    value: object


@dataclass(slots=True)
class Slotted:
    value: object


def make_payload(number, size=PAYLOAD_BYTES):
    return f"{number:010}" * (size // 10)


VALUE_FACTORIES = {
    "string": make_payload,
    "ninth dict field": lambda number: {**dict.fromkeys("abcdefgh", 1), "body": make_payload(number)},
    "second of twelve tuple fields": lambda number: (0, make_payload(number), *range(10)),
    "dict nested eight levels": lambda number: reduce(lambda inner, _: {"in": inner}, range(8), make_payload(number)),
    "nested objects": lambda number: Box(Slotted(Box([make_payload(number)]))),
    "one large value in a hundred": lambda number: make_payload(
        number, 50 * PAYLOAD_BYTES if number % 100 == 99 else PAYLOAD_BYTES // 2
    ),
    "numpy array": lambda number: np.full(PAYLOAD_BYTES // 8, number),
    "UCS-4 string": lambda number: make_payload(number, PAYLOAD_BYTES // 4) + "\U0001f600",
}


@pytest.mark.parametrize("structure", VALUE_FACTORIES)
@pytest.mark.slow
def test_group_by_key_stays_within_memory_bound(settings, structure):
    settings(memory=MEMORY)
    make_value = VALUE_FACTORIES[structure]

    def count_grouped_records(record_count):
        pairs = mrflow.from_sequence(range(record_count), 1).map(lambda number: (number % 500, make_value(number)))
        return pairs.group_by_key().map_values(len).values().sum()

    count_grouped_records(1)  # Warm up, so that imports do not count toward the peak.
    total, peak_bytes = measure_peak_memory(partial(count_grouped_records, RECORD_COUNT))
    assert total == RECORD_COUNT and peak_bytes < 3 * MEMORY


def measure_peak_memory(action):
    """Call `action`, and return its result and the peak traced memory in bytes."""
    tracemalloc.start()
    try:
        return action(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("method", ["map", "flat_map", "map_partitions", "one generator"])
def test_batch_is_flushed_when_udf_results_become_large(settings, method):
    def make_value(number):
        return make_payload(number, PAYLOAD_BYTES // 2) if number > 30_000 else "small"

    settings(memory=MEMORY)
    numbers = mrflow.from_sequence(range(36_000), 1)
    datasets = {
        "map": numbers.map(make_value),
        "flat_map": numbers.flat_map(lambda number: [make_value(number)]),
        "map_partitions": numbers.map_partitions(partial(map, make_value)),
        "one generator": mrflow.from_sequence([36_000]).flat_map(lambda count: map(make_value, range(count))),
    }
    total, peak_bytes = measure_peak_memory(datasets[method].map(len).sum)
    assert total == 30_001 * 5 + 5999 * PAYLOAD_BYTES // 2
    assert peak_bytes < 4 * MEMORY


def test_shared_large_string_is_not_copied_per_record(settings):
    settings(memory=MEMORY)
    large_string = make_payload(0)
    pairs = mrflow.from_sequence(range(34_000), 1).map(lambda number: (0, large_string if number > 30_000 else "a"))
    first_values, peak_bytes = measure_peak_memory(pairs.reduce_by_key(lambda first, _: first).collect)
    assert first_values == [(0, "a")] and peak_bytes < 3 * MEMORY
