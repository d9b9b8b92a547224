"""Columnar shuffle, grouping, aggregation and sorting of primitive records, which must affect only run time."""

import enum
import math
import random
import shutil
from operator import add
from unittest import mock

import numpy as np
import pytest

import mrflow
from mrflow.batch import kernels, primitive_columns, row_batch
from mrflow.batch.columnar_batch import to_columnar_batch
from mrflow.batch.keys import compute_stable_hashes
from mrflow.batch.row_batch import RowBatch
from mrflow.worker.rows import combiners, hash_aggregate, narrow, udf_fast_paths
from tests.helpers import build_task, make_job, read_part_files


class Color(enum.StrEnum):
    RED = "w1"


class IntSubclass(int):
    pass


KEY_FACTORIES = [
    lambda n: f"w{n}",
    lambda n: f"a long and common beginning é{n % 7}😀{n}",
    lambda n: n - 5,
    lambda n: (n - 9) << 58 if n < 30 else n,
    lambda n: n / 4 - 3,
    lambda n: (f"w{n % 5}", n // 5),
    lambda n: (n % 3, (None, f"{n}")),
]
VALUE_FACTORIES = [
    lambda n: 1,
    lambda n: n - 50,
    lambda n: n << 54,
    lambda n: n / 7,
    lambda n: -0.0,
    str,
    lambda n: (n, "x"),
]
EDGE_CASE_KEYS = [
    True,
    1.0,
    2**70,
    Color.RED,
    IntSubclass(3),
    math.nan,
    -0.0,
    math.inf,
    "\ud800",
    "w1\0",
    "",
    None,
    (1,),
    b"w1",
]
EDGE_CASE_NUMBERS = [True, 2**70, IntSubclass(3), math.nan, -0.0, 2.5, np.int64(4)]


def make_random_pairs(rng):
    make_key, make_value, distinct_key_count = (
        rng.choice(KEY_FACTORIES),
        rng.choice(VALUE_FACTORIES),
        rng.choice([3, 40, 2000]),
    )
    pairs = [(make_key(rng.randrange(distinct_key_count)), make_value(rng.randrange(100))) for _ in range(1500)]
    is_numeric = isinstance(pairs[0][1], int | float)
    for index in rng.sample(range(len(pairs)), rng.choice([0, 0, 1, 3])):
        should_replace_key = not is_numeric or rng.random() < 0.5
        pairs[index] = (
            (rng.choice(EDGE_CASE_KEYS), pairs[index][1])
            if should_replace_key
            else (pairs[index][0], rng.choice(EDGE_CASE_NUMBERS))
        )
    if rng.random() < 0.2:  # The key type changes in the middle of a split.
        pairs[900:] = [(rng.choice(KEY_FACTORIES[::2])(7), make_value) for _, make_value in pairs[900:]]
    return pairs


class CollectValuesJob(mrflow.MapReduce):
    def combiner(self, key, values):
        yield from ((key, value) for value in values)

    def reducer(self, key, values):
        yield key, list(values)


TRANSFORMATIONS = [
    lambda dataset: dataset.reduce_by_key(add, 2),
    lambda dataset: dataset.reduce_by_key(lambda a, b: a + b, 1),
    lambda dataset: dataset.map_values(lambda value: value if type(value) in (int, bool) else 3).reduce_by_key(min, 1),
    lambda dataset: dataset.map_values(lambda value: value if isinstance(value, int | float) else 3).fold_by_key(
        0, add
    ),
    lambda dataset: dataset.distinct(1),
    lambda dataset: dataset.partition_by(1, lambda key: 0).group_by_key(),
    lambda dataset: dataset.partition_by(1, lambda key: 0).reduce_by_key(add),
    lambda dataset: dataset.group_by_key(2),
    lambda dataset: dataset.join(dataset.reduce_by_key(lambda a, b: a), 2),
    lambda dataset: dataset.sort_by_key(True, 2),
    lambda dataset: dataset.sort_by_key(False, 2),
    lambda dataset: dataset.repartition(2),
]


@pytest.fixture
def outcome(monkeypatch):
    """Return a function that runs a job and returns its parts, counters and records.

    Its `mode` is "kernels" (columnar, with kernels), "columns" (columnar, without kernels) or "objects" (row-based).
    """
    monkeypatch.setattr(kernels, "_seen_record_count", 10**9)
    monkeypatch.setattr(combiners, "_TRIAL_RECORD_COUNT", 300)
    monkeypatch.setattr("mrflow.plan.partitioner.DEFAULT_BUCKET_COUNT", 16)

    def run_in_mode(make_job, mode):
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "MIN_KERNEL_RECORDS", 2 if mode == "kernels" else 10**9)
            patch.setattr(kernels, "_MIN_POLARS_HASH_RECORDS", 2)
            if mode == "objects":
                patch.setattr(row_batch, "try_build_column", lambda values: None)
            shutil.rmtree(".mrflow", ignore_errors=True)
            task = build_task(make_job())
        counters = task.counters()
        return read_part_files("out"), counters, repr(list(task.output().read()))

    return run_in_mode


def drop_byte_counters(counters):
    return {
        group: {name: count for name, count in group_counters.items() if "BYTES" not in name}
        for group, group_counters in counters.items()
    }


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_all_execution_modes_produce_same_parts_and_counters(seed, outcome, settings):
    rng = random.Random(seed)
    pairs, partitions = make_random_pairs(rng), rng.randint(1, 2)
    settings(memory=rng.choice(["60kB", "256MB"]))

    class CombinerJob(CollectValuesJob):
        n_reduce_tasks = 2

        def read_input(self):
            return mrflow.from_sequence(pairs, partitions)

        def output(self):
            return mrflow.DatasetTarget("out", "records", replace="all")

    def create_task():
        if seed % 13 == len(TRANSFORMATIONS):
            shutil.rmtree("out", ignore_errors=True)
            return CombinerJob()
        return make_job(lambda: TRANSFORMATIONS[seed % 13](mrflow.from_sequence(pairs, partitions)))

    with_kernels, without_kernels, as_objects = (
        outcome(create_task, mode) for mode in ("kernels", "columns", "objects")
    )
    assert with_kernels == without_kernels
    assert with_kernels[2] == as_objects[2] and drop_byte_counters(with_kernels[1]) == drop_byte_counters(as_objects[1])


@pytest.mark.parametrize("make_value", VALUE_FACTORIES[:4])
@pytest.mark.parametrize("make_key", [KEY_FACTORIES[0], KEY_FACTORIES[5]])
def test_split_aggregated_in_chunks_has_correct_sums(make_key, make_value, outcome, settings):
    settings(memory="400kB")
    pairs = [(make_key(number * 7 % (5 + number // 400)), make_value(number % 100)) for number in range(20_000)]
    expected_sums = {}
    for key, number in pairs:
        expected_sums[key] = expected_sums[key] + number if key in expected_sums else number
    assert dict(mrflow.from_sequence(pairs, 1).reduce_by_key(add).collect()) == expected_sums


@pytest.mark.parametrize("make_key", KEY_FACTORIES)
def test_columnar_hashes_and_size_match_row_batch(make_key):
    keys = [make_key(number) for number in range(300)]
    with mock.patch.object(kernels, "_MIN_POLARS_HASH_RECORDS", 0):
        assert (kernels.hash_keys(primitive_columns.try_build_column(keys)) == compute_stable_hashes(keys)).all()
    assert to_columnar_batch(RowBatch([1] * 300, keys)).estimate_size() == RowBatch([1] * 300, keys).estimate_size()


def test_exact_aggregation_stays_on_columnar_path(monkeypatch):
    monkeypatch.setattr(
        hash_aggregate.FoldTable, "_fold_entries", lambda *_: pytest.fail("the fold fell back to the row-based path")
    )
    pairs = mrflow.from_sequence(range(2000), 1).map(lambda n: (n % 3, n)).partition_by(1, bool)
    assert sorted(pairs.reduce_by_key(max).collect()) == [(0, 1998), (1, 1999), (2, 1997)]


def test_grouping_kernel_falls_back_on_hash_collision(monkeypatch):
    monkeypatch.setattr(kernels, "combine_hashes", lambda fields, count: np.zeros(count, np.uint64))
    assert kernels.compute_grouping(primitive_columns.try_build_column([(1, 2), (3, 4)])) is None


@pytest.mark.parametrize(
    "make_pair",
    [
        lambda word: (word, 1),
        lambda word: (word, None),
        lambda word: (word, (0.5, "x")),
        lambda word: (1, word),
        lambda word: [word, 1],
        lambda word, count=2: (word, count),
        lambda word, other="b": (other, 1),
    ],
)
def test_constant_pair_fast_path_matches_udf(make_pair):
    assert mrflow.from_sequence("abc", 1).map(make_pair).collect() == list(map(make_pair, "abc"))


def test_constant_pair_fast_path_does_not_call_udf(monkeypatch):
    monkeypatch.setattr(narrow, "_apply_function", lambda *_: pytest.fail("the map function was called"))
    assert mrflow.from_sequence("aba", 1).map(lambda word: (word, 2)).reduce_by_key(add).collect_as_map()["a"] == 4


class Mappers:
    def yield_one_per_word(self, line):
        for word in line.split():
            if word == "bad":
                raise ValueError(word)
            yield word, 1

    def yield_two_constants(self, line):
        yield line, 1
        yield line, 1.0

    def yield_conditional_value(self, line):
        yield line, 2 if "b" in line else 1

    def yield_conditional_pair(self, line):
        yield (line, 2) if "b" in line else (line, 1)

    def yield_from_list(self, line):
        yield line, 1
        yield from [(line, 5)]

    def yield_constant_pair(self, line):
        yield line, 1
        yield "lines", 3


@pytest.mark.parametrize("mapper_name", [name for name in vars(Mappers) if not name.startswith("_")])
def test_constant_yielding_mapper_matches_direct_calls(mapper_name, settings):
    lines = ["a b", "c " * 3000, "d bad e", "f"] * 40
    settings(max_bad_records=40)

    class ConstantMapperJob(mrflow.MapReduce):
        mapper, reducer = vars(Mappers)[mapper_name], CollectValuesJob.reducer

        def read_input(self):
            return mrflow.from_sequence(lines, 1)

        def output(self):
            return mrflow.DatasetTarget("out", "records")

    bad_lines = ["d bad e"] * 40 if mapper_name == "yield_one_per_word" else []
    expected = {}
    for line in lines:
        if line in bad_lines:
            with pytest.raises(ValueError, match="bad"):
                list(ConstantMapperJob().mapper(line))
        else:
            for key, value in ConstantMapperJob().mapper(line):
                expected.setdefault(key, []).append(value)
    assert repr(sorted(build_task(ConstantMapperJob()).output().read())) == repr(sorted(expected.items()))
    assert ConstantMapperJob().counters()["framework"].get("MAP_SKIPPED_RECORDS", 0) == len(bad_lines)
    assert udf_fast_paths.find_yielded_constant(ConstantMapperJob().mapper) == (
        (1,) if mapper_name == "yield_one_per_word" else None
    )


def test_cyclic_value_among_numbers_is_preserved():
    tree = {"children": []}
    tree["children"] += [{"parent": tree}, {"parent": tree}]
    pairs = mrflow.from_sequence(range(100), 1).map(lambda number: (number, tree if number == 50 else 0))
    (actual,) = pairs.group_by_key(1).collect_as_map()[50]
    assert actual["children"][1]["parent"] is actual


@pytest.mark.parametrize("constant", [1, True, 1.0, 2**70, None, "x"])
def test_constant_column_keeps_type_of_its_value(constant):
    batch = RowBatch.from_constant(constant, [str(index) for index in range(40)], None)
    assert repr(RowBatch.decode(batch.encode()).values) == repr([constant] * 40)
