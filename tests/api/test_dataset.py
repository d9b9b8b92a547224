"""`Dataset` transformations, actions and usage errors."""

import enum
import operator
import threading
from collections.abc import Sequence
from operator import add
from pathlib import Path

import numpy as np
import pytest

import mrflow
from mrflow import from_sequence
from mrflow.testing import run_job
from tests.helpers import (
    build_and_get_error,
    build_and_list_computed,
    build_and_read,
    build_task,
    get_job_history,
    make_job,
    write_file,
)

JOIN_TYPES = ["inner", "left", "right", "full", "semi", "anti"]


def wrap_with_counter(name, function=lambda record: record):
    """Return a wrapper of `function` that increments the counter `name` in the group "calls" on every call."""

    def count_and_call(record):
        mrflow.incr_counter("calls", name)
        return function(record)

    return count_and_call


def count_shuffles(dataset):
    return dataset.explain().count("mrflow.Shuffle")


def test_narrow_transformations_return_expected_records():
    numbers, pairs = from_sequence(range(6), 3), from_sequence([("a", 1), ("b", 2)])
    assert numbers.glom().collect() == [[0, 1], [2, 3], [4, 5]]
    assert numbers.coalesce(2).glom().collect() == [[0, 1], [2, 3, 4, 5]]
    assert list(map(len, from_sequence(range(6), 6).coalesce(3, True).glom().collect())) == [2, 2, 2]
    assert numbers.map_partitions_with_index(lambda index, partition: [(index, sum(partition))]).collect() == [
        (0, 1),
        (1, 5),
        (2, 9),
    ]
    assert numbers.filter(bool).flat_map(range).map(str).take(4) == ["0", "0", "1", "0"]
    assert pairs.flat_map_values(range).collect() == [("a", 0), ("b", 0), ("b", 1)]
    assert pairs.keys().union(pairs.values()).collect() == ["a", "b", 1, 2]
    assert numbers.filter(lambda number: number % 2).zip_with_index().collect() == [(1, 0), (3, 1), (5, 2)]


def test_actions_return_expected_values():
    numbers = from_sequence([3, 1, 4, 1, 5], 7)
    assert (numbers.count(), numbers.sum(), numbers.min(), numbers.max(), numbers.first()) == (5, 14, 1, 5, 3)
    assert numbers.min(operator.neg) == 5
    assert (numbers.top(2), numbers.take_ordered(3), numbers.take(0)) == ([5, 4], [1, 1, 3], [])
    assert numbers.map(str).reduce(add) == numbers.map(str).fold("", add) == "31415"
    assert numbers.aggregate([], lambda values, value: values.append(value) or values, operator.iadd) == [3, 1, 4, 1, 5]
    assert numbers.count_by_value() == numbers.key_by(int).count_by_key() == {3: 1, 1: 2, 4: 1, 5: 1}
    for action in "first", "min", "max":
        with pytest.raises(ValueError, match=rf"{action} \(test_dataset.py:\d+\): the dataset is empty"):
            getattr(from_sequence([]), action)()


def test_sample_respects_fraction_and_seed():
    numbers = from_sequence(range(10_000), 4)
    sample = numbers.sample(False, 0.1, 7).collect()
    assert 850 < len(sample) == len(set(sample)) < 1150
    assert sample == numbers.sample(False, 0.1, 7).collect() != numbers.sample(False, 0.1).collect()
    assert 19_000 < numbers.sample(True, 2.0, 7).count() < 21_000
    task = make_job(lambda: numbers.sample(False, 0.5).subtract(numbers.sample(False, 0.5)))
    assert 2000 < len(build_and_read(task)) < 3000


def test_partition_by_uses_custom_partitioner():
    partitioned = from_sequence([(key, 0) for key in range(6)]).partition_by(3, lambda key: key)
    assert partitioned.keys().glom().collect() == [[0, 3], [1, 4], [2, 5]]
    assert count_shuffles(partitioned.join(from_sequence([(4, 1)]))) == 2
    assert partitioned.join(from_sequence([(4, 1)])).collect() == [(4, (0, 1))]


def test_group_is_read_only_sequence():
    ((_, group),) = from_sequence([("a", 1), ("a", 2)]).group_by_key().collect()
    assert isinstance(group, Sequence)
    assert group == [1, 2] and not hasattr(group, "append")


def test_partitioned_input_is_not_reshuffled():
    left, right = (from_sequence([(key, label) for key in range(20)], 4) for label in "lr")
    partitioned = [dataset.partition_by(4) for dataset in (left, right)]
    with_partitioner, without_partitioner = (
        [dataset.map_values(str.upper) for dataset in partitioned],
        [dataset.map(lambda pair: pair) for dataset in partitioned],
    )
    assert count_shuffles(with_partitioner[0].cogroup(with_partitioner[1])) == 2
    assert count_shuffles(without_partitioner[0].cogroup(without_partitioner[1], partitions=4)) == 4
    assert count_shuffles(with_partitioner[0].cogroup(right)) == count_shuffles(left.cogroup(right, 4)) == 2
    assert sorted(with_partitioner[0].cogroup(with_partitioner[1]).collect()) == [
        (key, (["L"], ["R"])) for key in range(20)
    ]
    assert with_partitioner[0].cogroup(with_partitioner[1]).glom().count() == 4


@pytest.mark.parametrize("partitions", [None, 3, 40])
def test_records_output_preserves_partitioner_for_downstream_job(partitions):
    upstream = build_task(
        make_job(lambda: from_sequence([(key % 50, 1) for key in range(100)]).reduce_by_key(add, partitions), "first")
    )
    downstream = make_job(lambda: mrflow.read(upstream.output()).join(from_sequence([(7, "x")])), requires=upstream)
    assert build_and_read(downstream) == [(7, (2, "x"))]
    assert [step.entry.step_type for step in get_job_history(downstream).steps] == [
        "Map",
        "SpillMerge",
        "Shuffle",
        "Cogroup",
    ]
    assert sorted(upstream.output().read()) == [(key, 2) for key in range(50)]


def test_int_keys_join_equal_float_keys():
    assert (
        from_sequence([(key, 0) for key in range(10)])
        .join(from_sequence([(float(key), 0) for key in range(10)]))
        .count()
        == 10
    )


@pytest.mark.parametrize("broadcast", [False, True])
def test_shared_lineage_is_computed_once(broadcast):
    def flow():
        pairs = from_sequence([1, 1, 2], 2).map(wrap_with_counter("pairs", lambda key: (key, key)))
        return pairs.join(pairs, broadcast=broadcast).union(pairs.map_values(str))

    task = make_job(flow)
    assert sorted(build_and_read(task), key=str) == [(1, "1")] * 2 + [(1, (1, 1))] * 4 + [(2, "2"), (2, (2, 2))]
    assert task.counters()["calls"] == {"pairs": 3}
    counts = task.counters()["framework"]
    assert (counts["MAP_OUTPUT_RECORDS"], counts["REDUCE_INPUT_RECORDS"]) == ((8, 0) if broadcast else (3, 3))


@pytest.mark.parametrize("how", JOIN_TYPES)
def test_join_with_empty_input(how):
    non_empty, empty = from_sequence([(1, "x")], 3), from_sequence([])
    assert empty.join(empty, how=how).collect() == []
    expected_unmatched = {"left": [(1, ("x", None))], "full": [(1, ("x", None))], "anti": [(1, "x")]}
    assert build_and_read(make_job(lambda: non_empty.join(empty, how=how))) == expected_unmatched.get(how, [])
    assert empty.join(non_empty, how=how).collect() == [(1, (None, "x"))] * (how in ("right", "full"))


def test_broadcast_join_does_not_shuffle_large_input(settings):
    large, small = from_sequence([(key % 5, key) for key in range(1000)]), from_sequence([(1, "a"), (9, "b")])
    assert count_shuffles(large.join(small, how="left", broadcast=True)) == 0
    full_join_result = run_job(make_job(lambda: large.join(small, how="full", broadcast=True)))
    assert len(full_join_result.records) == 1001
    assert full_join_result.counters["framework"]["REDUCE_INPUT_RECORDS"] <= 8
    settings(memory="10KB")
    with pytest.raises(mrflow.MrflowError, match="the broadcast side is larger than memory"):
        small.join(large.map_values(lambda _: "x" * 2000), broadcast=True).collect()


def test_aggregate_by_key_copies_zero_value_per_key():
    appended = from_sequence([("p", 1), ("q", 2)], 1).aggregate_by_key(
        [], lambda values, value: values.append(value) or values, add
    )
    assert dict(appended.collect()) == {"p": [1], "q": [2]}


def test_reduce_function_can_mutate_value_shared_between_keys():
    pairs = from_sequence([[0]], 1).flat_map(lambda value: [("p", value), ("q", value), ("p", [1])])
    assert dict(pairs.reduce_by_key(operator.iadd).collect()) == {"p": [0, 1], "q": [0]}


@pytest.mark.parametrize(
    "apply_udf",
    [
        lambda dataset, udf: dataset.map(udf),
        lambda dataset, udf: dataset.filter(udf),
        lambda dataset, udf: dataset.flat_map(lambda n: [udf(n)]),
        lambda dataset, udf: dataset.map(lambda n: (udf(n), n)).group_by_key(),
        lambda dataset, udf: dataset.key_by(bool).reduce_by_key(lambda a, b: udf(b)),
        lambda dataset, udf: dataset.key_by(bool).group_by_key(sort_values=udf),
        lambda dataset, udf: dataset.sort_by(udf),
        lambda dataset, udf: from_sequence([dataset.reduce(lambda a, b: udf(b))]),
    ],
)
def test_stop_iteration_in_udf_fails_job(apply_udf):
    def raise_stop_iteration_on_two(number):
        if number == 2:
            raise StopIteration
        return number

    assert "StopIteration" in build_and_get_error(
        make_job(lambda: apply_udf(from_sequence(range(1, 7), 1), raise_stop_iteration_on_two))
    )
    assert not Path("out").exists()


def test_values_are_merged_in_input_order(settings):
    settings(spill_records=7, merge_factor=2)
    pairs = [(number % 3, f"{number},") for number in range(300)]
    expected = {key: "".join(text for pair_key, text in pairs if pair_key == key) for key in range(3)}
    assert dict(from_sequence(pairs, 9).reduce_by_key(add, 2).collect()) == expected


def test_take_evaluates_only_required_records():
    numbers = from_sequence(range(100_000), 10).map(wrap_with_counter("map", lambda number: 1 / (3 - number)))
    job_result = run_job(make_job(lambda: from_sequence(numbers.take(3))))
    assert job_result.records == [1 / 3, 1 / 2, 1]
    assert job_result.counters["calls"] == {"map": 3}
    assert from_sequence(range(100), 10).filter(lambda number: number > 74).take(7) == [*range(75, 82)]


def test_closure_captures_loop_variable_by_value():
    numbers = from_sequence([0])
    for increment in 1, 10, 100:
        numbers = numbers.map(lambda number: number + increment)  # noqa: B023
    assert numbers.collect() == [111]


def test_long_lineage_does_not_exceed_recursion_limit():
    numbers, pairs = from_sequence([0], 1), from_sequence([(1, 0)], 1).partition_by(1)
    ones = pairs.map_values(lambda _: 1).persist()
    for _ in range(1200):
        numbers = numbers.map(lambda number: number + 1)
    for _ in range(100):
        pairs = pairs.join(ones).map_values(sum)
    assert (numbers.collect(), pairs.collect()) == ([1200], [(1, 100)])


def test_persisted_dataset_is_reused_by_later_actions():
    def flow():
        numbers = from_sequence(range(5)).map(wrap_with_counter("map"))
        numbers.persist()
        return from_sequence([numbers.count(), numbers.sum()])

    job_result = run_job(make_job(flow))
    assert (job_result.records, job_result.counters["calls"]) == ([5, 10], {"map": 5})


def test_action_outside_job_detects_changed_file():
    totals = mrflow.read_text(write_file("in", "a\n")).frequencies().persist()
    assert totals.collect() == [("a", 1)]
    write_file("in", "bb\nbb\n")
    assert totals.collect() == [("bb", 2)]


def test_sort_samples_large_files_without_double_counting(settings):
    lines = [f"{number * 7919 % 100_003:06}{'x' * 94}" for number in range(90_000)]
    path = write_file("in", "\n".join(lines))
    task = make_job(lambda: mrflow.read_text(path).sort_by(wrap_with_counter("key"), partitions=4), format="text")
    assert build_and_read(task) == sorted(lines)
    assert task.counters()["calls"] == {"key": 90_000}
    sizes = [part.stat().st_size for part in Path("out").glob("part-*")]
    assert len(sizes) == 4 and max(sizes) < 1.2 * min(sizes)
    assert get_job_history(task).steps[0].entry.description == "read_text > sort_by"


def test_loop_resumes_at_failed_iteration(settings):
    settings(retries=0)

    def halve_value(value):
        if value == 4 and Path("broken").exists():
            raise ConnectionError
        return value // 2

    def flow():
        pairs = from_sequence([("a", 32)], 1)
        while pairs.values().sum() > 1:
            pairs = pairs.map_values(halve_value).reduce_by_key(add)
        return pairs

    task = make_job(flow)
    write_file("broken", "")
    assert "reduce partition 0 failed" in build_and_get_error(task)
    Path("broken").unlink()
    assert list(build_and_list_computed(task)) == [f"reduce-{number}" for number in range(4, 7)]
    assert build_and_read(task) == [("a", 1)]


class TestUsageErrors:
    def test_keyed_method_rejects_non_pair_records(self):
        for records in (
            from_sequence(["ab"]),
            from_sequence(["AB"]).map(str.lower),
            from_sequence([["ab"]]).flat_map(list),
        ):
            with pytest.raises(mrflow.MrflowError) as exc_info:
                records.reduce_by_key(add).collect()
            assert "record: 'ab'" in str(exc_info.value)
            assert exc_info.match(r"reduce_by_key \(test_dataset.py:\d+\) needs \(key, value\) pairs.* map or key_by")

    def test_unsupported_key_type_is_rejected(self):
        with pytest.raises(
            mrflow.MrflowError, match=r"distinct \(test_dataset.py:\d+\): A key cannot be or contain a dict"
        ):
            from_sequence([(1, {})]).distinct().collect()

    @pytest.mark.parametrize(
        ("return_value", "expected"), [(None, "must return a Dataset"), ({"a": from_sequence([])}, "output() has one")]
    )
    def test_invalid_flow_return_value_is_rejected(self, return_value, expected):
        message = build_and_get_error(make_job(lambda: return_value))
        assert expected in message and "flow (helpers.py:" in message

    def test_action_inside_udf_is_rejected(self):
        other = from_sequence([1])
        with pytest.raises(mrflow.MrflowError, match=r"map \(test_dataset.py:\d+\): The function uses a Dataset. Join"):
            from_sequence([1]).map(lambda _: other.count())
        with pytest.raises(mrflow.MrflowError, match=r"count \(test_dataset.py:\d+\): an action cannot run inside"):
            from_sequence([1]).map(lambda number: from_sequence([number]).count()).collect()

    def test_unpicklable_udf_is_rejected(self):
        lock = threading.Lock()
        with pytest.raises(mrflow.MrflowError, match=r"map \(test_dataset.py:\d+\): .*cannot be sent.*lock.*inside"):
            from_sequence([1]).map(lambda _: lock.locked())

    def test_unpicklable_record_is_rejected(self):
        with pytest.raises(mrflow.MrflowError, match="A generator record cannot be stored"):
            from_sequence([1]).map(lambda number: (element for element in [number])).collect()

    @pytest.mark.parametrize(
        ("call_method", "expected"),
        [
            (lambda dataset: dataset.join(dataset, how="outer"), "how='outer' is not one of inner, left"),
            (lambda dataset: dataset.join([(1, 2)]), "needs a Dataset"),
            (lambda dataset: dataset.map("name"), "needs a function"),
            (lambda dataset: dataset.repartition(0), "partitions must be an integer"),
            (lambda dataset: dataset.sample(0.1, 7), "True or False for with_replacement"),
            (list, "not a collection"),
        ],
    )
    def test_invalid_arguments_are_rejected(self, call_method, expected):
        with pytest.raises(mrflow.MrflowError, match=rf"test_dataset.py:\d+\): .*{expected}"):
            call_method(from_sequence([(1, 2)]))


def test_udf_cannot_suppress_upstream_exception():
    def suppress_errors(records):
        try:
            yield from records
        except Exception:
            return

    with pytest.raises(mrflow.MrflowError, match="ZeroDivisionError"):
        from_sequence([1, 0], 1).map(lambda number: 1 / number).map_partitions(suppress_errors).collect()


@pytest.mark.parametrize("broadcast", [False, True])
def test_mutating_joined_value_does_not_affect_other_rows(broadcast):
    def enrich_record(row):
        number, record = sorted(row[1], key=lambda value: isinstance(value, dict))
        record["number"] = number
        return record

    numbers, record = from_sequence([(1, number) for number in range(6)], 1), from_sequence([(1, {})])
    for joined in numbers.join(record, broadcast=broadcast), record.join(numbers, broadcast=broadcast):
        assert joined.map(enrich_record).collect() == [{"number": number} for number in range(6)]


def test_generator_can_reuse_yielded_object():
    def iter_running_totals(numbers):
        row = {"total": 0}
        for number in numbers:
            row["total"] += number
            yield row

    expected = [{"total": 1}, {"total": 3}, {"total": 6}]
    assert (
        from_sequence([1, 2, 3], 1).map_partitions(iter_running_totals).collect()
        == from_sequence([[1, 2, 3]]).flat_map(iter_running_totals).collect()
        == expected
    )
    assert from_sequence([("key", [1, 2, 3])]).flat_map_values(iter_running_totals).values().collect() == expected


def test_sort_uses_comparison_operator_of_key():
    class Level(enum.Enum):
        LOW, MEDIUM, HIGH = range(3)

        def __lt__(self, other):
            return self.value < other.value

    for sorted_keys in [*Level], [np.datetime64(number, "ns") for number in range(3)]:
        assert from_sequence(sorted_keys[::-1], 2).sort_by(lambda key: key).collect() == sorted_keys


@pytest.mark.parametrize(
    ("name", "expected_hint"),
    [("reduceByKey", "Use reduce_by_key"), ("cache", "Use persist"), ("toDF", "Use to_table"), ("subtrac", "API page")],
)
def test_unknown_method_error_suggests_only_exact_equivalent(name, expected_hint):
    with pytest.raises(AttributeError, match=expected_hint):
        getattr(from_sequence([]), name)


def test_min_max_and_top_use_sort_by_order():
    records = [3.0, float("nan"), None, "a", 1, (2,), 9.0] * 60
    dataset = mrflow.from_sequence(records, 3)
    ascending, descending = (
        dataset.sort_by(lambda record: record, is_ascending).collect() for is_ascending in (True, False)
    )
    assert repr((dataset.take_ordered(300), dataset.top(300))) == repr((ascending[:300], descending[:300]))
    assert (dataset.min(), dataset.max()) == (None, (2,))


def test_udf_after_shuffle_can_ignore_its_input():
    counts = mrflow.from_sequence("abca").frequencies(1)
    assert counts.map_partitions(lambda records: ["unread"]).collect() == ["unread"]
    assert counts.top(0) == []


class RaisingGetattr:
    def __getattr__(self, name):
        raise (AttributeError if name.startswith("__") else KeyError)(name)


def test_shuffle_preserves_edge_case_keys_and_values():
    pairs = mrflow.from_sequence(range(60), 1).map(lambda number: (10**5000, (frozenset([number]), RaisingGetattr())))
    ((key, values),) = pairs.group_by_key().collect()
    assert key == 10**5000 and [number_set for number_set, _ in values] == [{number} for number in range(60)]


def test_partition_by_after_join_keeps_hot_key_in_one_partition():
    pairs = mrflow.from_sequence(range(200_000)).map(lambda number: (number % 50 == 0, "x" * 20))
    joined = pairs.join(mrflow.from_sequence([(False, 0)])).partition_by(None)
    assert sum(joined.map_partitions(lambda records: [any(True for _ in records)]).collect()) == 1


def test_mutating_broadcast_value_does_not_affect_later_batches():
    def append_left_value(values):
        values[1]["items"].append(values[0])
        return values[1]["items"]

    right = mrflow.from_sequence([("a", {"items": []})])
    left = mrflow.from_sequence([1, 2], 1).map(lambda number: ("a", number))  # Its first batch has one record.
    joined = left.join(right, broadcast=True)
    assert joined.map_values(append_left_value).values().collect() == [[1], [2]]
