"""Spilling and skew handling: a small `memory` budget triggers every spill path without changing the result."""

import random
from collections import Counter
from operator import add

import pytest

import mrflow
from mrflow.batch.row_batch import MAX_BATCH_RECORDS
from tests.api.test_dataset import JOIN_TYPES
from tests.api.test_random_pipelines import compute_expected_join, group_pairs
from tests.helpers import WordCountJob, build_and_read, build_task, get_job_history, make_job, write_file


@pytest.fixture
def hot_pairs(settings):
    settings(memory="40KB")
    rng = random.Random(0)
    return [("hot" if number % 2 else rng.randrange(3000), rng.randrange(10**6)) for number in range(8000)]


@pytest.mark.parametrize("sort_values", [False, True, abs])
def test_group_larger_than_memory_is_disk_backed_sequence(hot_pairs, sort_values):
    def inspect_group(group):
        return type(group).__name__, len(group), group[2345], group[-1], group[5:8], list(group), group == list(group)

    groups = mrflow.from_sequence(hot_pairs, 3).group_by_key(sort_values=sort_values)
    values = (sorted if sort_values else list)(group_pairs(hot_pairs)["hot"])
    ((_, actual),) = groups.filter(lambda pair: pair[0] == "hot").map_values(inspect_group).collect()
    assert actual == ("DiskGroup", 4000, values[2345], values[-1], tuple(values[5:8]), values, True)


def test_disk_backed_group_is_written_to_jsonl(hot_pairs):
    rows = build_and_read(make_job(lambda: mrflow.from_sequence(hot_pairs, 3).group_by_key(), format="jsonl"))
    assert dict(map(tuple, rows)) == group_pairs(hot_pairs)


def test_reducer_receives_sorted_keys_when_input_spills(hot_pairs):
    class CollectValuesJob(WordCountJob):
        combiner, n_reduce_tasks = None, 1

        def mapper(self, line):
            yield tuple(line.split())

        def reducer(self, key, values):
            yield key, list(values)

    string_pairs = [(str(key), str(value)) for key, value in hot_pairs]
    write_file("in", "\n".join(map(" ".join, string_pairs)))
    assert build_and_read(CollectValuesJob()) == sorted(group_pairs(string_pairs).items())
    assert len(get_job_history(CollectValuesJob()).steps[0].commit_records[0].files) > 3


@pytest.mark.parametrize("how", JOIN_TYPES)
def test_join_with_right_input_larger_than_memory_matches_model(hot_pairs, how):
    left = [("hot", "a"), ("hot", "b"), (5, "c"), ("unmatched", "d")]
    joined = mrflow.from_sequence(left).join(mrflow.from_sequence(hot_pairs, 2), how=how)
    assert group_pairs(joined.collect()) == group_pairs(compute_expected_join(left, hot_pairs, how))


@pytest.mark.parametrize("how", JOIN_TYPES)
@pytest.mark.parametrize("hot_side", ["left", "right"])
def test_join_splits_hot_key_across_partitions(how, hot_side):
    def iter_skewed_pairs():
        return (("hot" if number % 10 else number, "x" * 300) for number in range(12_000))

    small_pairs = [("hot", 1), ("hot", 2), (10, 3)] + [(f"unmatched {number}", 4) for number in range(1000)]
    join_inputs = [mrflow.from_sequence(iter_skewed_pairs(), 4), mrflow.from_sequence(small_pairs, 1)][
        :: 1 if hot_side == "left" else -1
    ]
    task = make_job(lambda: join_inputs[0].join(join_inputs[1], how=how))
    model_inputs = [list(iter_skewed_pairs()), small_pairs][:: 1 if hot_side == "left" else -1]
    assert Counter(build_and_read(task)) == Counter(compute_expected_join(*model_inputs, how))
    shuffle_step, join_step = (
        get_job_history(task).steps[2 if hot_side == "left" else 5],
        get_job_history(task).steps[-1],
    )
    assert next(iter(shuffle_step.summary.metadata.hot_keys)) == "'hot'"
    if hot_side == "left" or how not in ("semi", "anti"):
        assert (
            sum(sum(commit_record.read_record_counts.values()) > 4000 for commit_record in join_step.commit_records)
            == 2
        )


def test_growing_accumulators_spill(settings):
    settings(memory="200KB")
    pairs = mrflow.from_sequence([(number % 5, 1) for number in range(20_000)], 1)
    task = make_job(lambda: pairs.aggregate_by_key("", lambda text, _: text + "x" * 100, add).map_values(len))
    assert dict(build_and_read(task)) == dict.fromkeys(range(5), 400_000)
    assert len(get_job_history(task).steps[0].commit_records[0].files) > 4


def test_infinite_flat_map_is_streamed():
    infinite_dataset = mrflow.from_sequence([0]).flat_map(lambda _: iter(int, 1))
    assert infinite_dataset.take(3 * MAX_BATCH_RECORDS) == [0] * 3 * MAX_BATCH_RECORDS


def test_combiner_is_bypassed_while_ineffective():
    task = build_task(make_job(lambda: mrflow.from_sequence(range(250_000), 1).frequencies().values().frequencies()))
    assert list(task.output().read()) == [(1, 250_000)]
    counts = get_job_history(task).steps[0].counters["framework"]
    assert 100_000 <= counts["COMBINE_INPUT_RECORDS"] < 110_000
