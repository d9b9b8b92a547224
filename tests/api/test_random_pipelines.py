"""Random pipelines over edge-case keys, compared with a pure-Python model that joins by flattening a cogroup."""

import datetime as dt
import enum
import math
import pickle
import random
import shutil
import statistics
import uuid
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from operator import add
from pathlib import Path

import numpy as np
import pytest

import mrflow
from tests.helpers import build_and_read, build_task, make_job, read_part_files, write_file


class Color(enum.Enum):
    RED = 1


@dataclass(frozen=True)
class Cell:
    row: object


def make_key_equivalence_classes():
    """Return lists of keys that are equal to one another, in the documented sort order."""
    noon = dt.datetime(2020, 1, 1, 12, tzinfo=dt.UTC)
    return [
        [None],
        [-1],
        [0, 0.0, -0.0, False],
        [0.5, Fraction(1, 2), Decimal("0.5"), np.float32(0.5)],
        [1, 1.0, True, np.int64(1), Decimal(1), 1 + 0j],
        [2**70, float(2**70)],
        [math.nan, float("nan"), np.float64("nan"), Decimal("nan")],
        [""],
        ["a", np.str_("a")],
        ["\ud800"],
        [b"a"],
        [dt.date(2020, 1, 1)],
        [dt.datetime(2020, 1, 1)],
        [noon, noon.astimezone(dt.timezone(dt.timedelta(hours=3)))],
        [dt.time(1)],
        [dt.timedelta(1), dt.timedelta(hours=24)],
        [uuid.UUID(int=1)],
        [Color.RED],
        [()],
        [(None, "x")],
        [(1, 2), (1.0, Decimal(2))],
        [(1, float("nan")), (True, float("nan"))],
        [frozenset([0, 8]), frozenset([8.0, 0])],
        [Cell(1), Cell(1.0)],
    ]


KEY_RANKS = {repr(key): rank for rank, keys in enumerate(make_key_equivalence_classes()) for key in keys}


def rank_keys(pairs):
    """Return `pairs` with each key replaced by the index of its equivalence class."""
    return [(KEY_RANKS[repr(key).replace("0, 8.0", "8.0, 0")], value) for key, value in pairs]


def group_pairs(pairs):
    groups = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


def compute_expected_join(left, right, how):
    left_groups, right_groups = group_pairs(left), group_pairs(right)
    rows = []
    for key in left_groups | right_groups:
        left_values, right_values = left_groups.get(key, []), right_groups.get(key, [])
        if how in ("semi", "anti"):
            rows += [(key, left_value) for left_value in left_values if bool(right_values) == (how == "semi")]
        else:
            left_values = left_values or [None] * (how in ("right", "full"))
            right_values = right_values or [None] * (how in ("left", "full"))
            rows += [(key, (left_value, right_value)) for left_value in left_values for right_value in right_values]
    return rows


def compute_checksum(value):
    """Return a short checksum of `value` that depends on the order of its elements."""
    return str(int.from_bytes(ascii(value).encode()) % 1_000_003)


def make_random_source(rng):
    """Return a random dataset of pairs and its model."""
    keys = rng.sample(make_key_equivalence_classes(), rng.randint(1, 24))
    pairs = [(rng.choice(rng.choice(keys)), str(index)) for index in range(rng.choice([0, 5, 60, 200]))]
    partition_count = rng.randint(1, 6)
    if pairs and rng.random() < 0.3:
        lines = [pickle.dumps(pair).hex() + "\n" for pair in pairs]
        paths = [
            write_file(f"in/{rng.random()}", "".join(lines[start : start + 40])) for start in range(0, len(lines), 40)
        ]
        return mrflow.read_text(paths).map(bytes.fromhex).map(pickle.loads), rank_keys(pairs)
    return mrflow.from_sequence(pairs, partition_count), rank_keys(pairs)


def apply_random_transformation(rng, dataset, model, candidates):
    """Apply one random transformation to both `dataset` and `model`, and return the two results.

    The model preserves only the order of the values of each key, which is the only order that mrflow guarantees.
    """
    partition_count = rng.choice([None, None, 1, 3, 40])
    other_dataset, other_model = rng.choice(candidates) if rng.random() < 0.4 else make_random_source(rng)
    match rng.randrange(19):
        case 0:
            return dataset.reduce_by_key(add, partition_count), [
                (key, "".join(values)) for key, values in group_pairs(model).items()
            ]
        case 1:
            folded = dataset.aggregate_by_key(
                [], lambda values, value: values.append(value) or values, add, partition_count
            ).map_values(compute_checksum)
            return folded, [(key, compute_checksum(values)) for key, values in group_pairs(model).items()]
        case 2:
            return dataset.group_by_key(partition_count).map_values(compute_checksum), [
                (key, compute_checksum(values)) for key, values in group_pairs(model).items()
            ]
        case 3:
            sort_values = rng.choice([True, len])
            expected = [
                (key, compute_checksum(sorted(values, key=None if sort_values is True else sort_values)))
                for key, values in group_pairs(model).items()
            ]
            return dataset.group_by_key(partition_count, sort_values=sort_values).map_values(compute_checksum), expected
        case 4 | 5 if len(model) * len(other_model) < 20_000:
            how = rng.choice(["inner", "left", "right", "full", "semi", "anti"])
            joined = dataset.join(other_dataset, partition_count, how=how, broadcast=rng.random() < 0.3)
            return joined.map_values(compute_checksum), [
                (key, compute_checksum(row)) for key, row in compute_expected_join(model, other_model, how)
            ]
        case 6:
            input_groups = list(map(group_pairs, (model, other_model, model)))
            rows = [
                (key, compute_checksum(tuple(groups.get(key, []) for groups in input_groups)))
                for key in input_groups[0] | input_groups[1]
            ]
            return dataset.cogroup(other_dataset, dataset, partitions=partition_count).map_values(
                compute_checksum
            ), rows
        case 7:
            return dataset.union(other_dataset), model + other_model
        case 8:
            return dataset.partition_by(partition_count), model
        case 9:
            return dataset.sort_by_key(rng.random() < 0.5, partition_count), model
        case 10:
            return dataset.flat_map_values(lambda value: value[:2]), [
                (key, character) for key, value in model for character in value[:2]
            ]
        case 11:
            return dataset.persist().coalesce(2), model
        case 12:
            return dataset.map_partitions(lambda pairs: ((key, value[::-1]) for key, value in pairs)), [
                (key, value[::-1]) for key, value in model
            ]
        case 13:
            salt = rng.randrange(3)
            return dataset.partition_by(3, lambda key: salt + isinstance(key, str | tuple)), model
        case 14:
            return dataset.zip(dataset.values().coalesce(2)).map(lambda row: (row[0][0], row[0][1] + row[1])), [
                (key, value * 2) for key, value in model
            ]
        case 15 if len(model) < 500:
            crossed = dataset.cartesian(mrflow.from_sequence("xy")).filter(lambda row: row[1] == "y")
            return crossed.map(lambda row: (row[0][0], row[0][1] + row[1])), [
                (key, value + "y") for key, value in model
            ]
        case 16:
            piped = dataset.map(lambda pair: pickle.dumps(pair).hex()).pipe("cat").map(bytes.fromhex).map(pickle.loads)
            return piped, model
        case 17:
            sampled_ranks = rng.sample(range(len(make_key_equivalence_classes())), 12)
            fractions = {
                keys[0]: float(rank in sampled_ranks) for rank, keys in enumerate(make_key_equivalence_classes())
            }
            return dataset.sample_by_key(False, fractions), [pair for pair in model if pair[0] in sampled_ranks]
    return dataset.filter(lambda pair: "3" not in pair[1]), [pair for pair in model if "3" not in pair[1]]


def make_random_pipeline(seed, settings):
    rng = random.Random(seed)
    settings(
        spill_records=rng.choice([None, 7, 50]),
        split_size=rng.choice([None, 500]),
        merge_factor=rng.choice([2, 3, 200]),
        memory=rng.choice(["8KB", "256MB"]),
        min_spills_for_combine=rng.choice([1, 3]),
    )
    candidates = [make_random_source(rng)]
    for _ in range(rng.randint(1, 5)):
        candidates.append(apply_random_transformation(rng, *candidates[-1], candidates))
    return rng, *candidates[-1]


def check_random_pipeline(seed, settings):
    rng, dataset, model = make_random_pipeline(seed, settings)
    assert group_pairs(rank_keys(dataset.collect())) == group_pairs(model)
    ascending = rng.random() < 0.5
    expected = sorted(model, key=lambda pair: pair[0], reverse=not ascending)
    assert rank_keys(dataset.sort_by_key(ascending).collect()) == expected
    assert dict(rank_keys(dataset.keys().frequencies().collect())) == Counter(key for key, _ in model)
    check_actions(rng, dataset.persist(), model)


def check_actions(rng, dataset, model):
    all_pairs, rank = rank_keys(dataset.collect()), rng.choice(model)[0] if model else 0
    lengths, expected_lengths = dataset.values().map(len), [len(value) for _, value in model]
    match rng.randrange(5):
        case 0:
            assert dataset.lookup(rng.choice(make_key_equivalence_classes()[rank])) == group_pairs(model).get(rank, [])
            assert rank_keys(dataset.to_local_iterator()) == all_pairs and dataset.is_empty() == (not model)
            assert lengths.zip_with_index().collect_as_map() == {
                len(pair[1]): index for index, pair in enumerate(all_pairs)
            }
        case 1:
            splits = [rank_keys(split.collect()) for split in dataset.random_split([1, 0, 2])]
            assert sorted(splits[0] + splits[2]) == sorted(model) and not splits[1]
            assert not Counter(rank_keys(dataset.take_sample(False, 9))) - Counter(model)
            assert [len(dataset.take_sample(with_replacement, 9)) for with_replacement in (False, True)] == [
                min(9, len(model)),
                9 * bool(model),
            ]
        case 2:
            partitions, partition_count = dataset.glom().collect(), dataset.get_num_partitions()
            expected_ids = [
                index + partition_count * offset
                for index, records in enumerate(partitions)
                for offset in range(len(records))
            ]
            assert (
                partition_count == len(partitions) and dataset.zip_with_unique_id().values().collect() == expected_ids
            )
        case 3 if len(expected_lengths) > 1:
            actual = [
                lengths.mean(),
                lengths.variance(),
                lengths.stdev(),
                lengths.sample_variance(),
                lengths.sample_stdev(),
            ]
            reference_functions = (
                statistics.mean,
                statistics.pvariance,
                statistics.pstdev,
                statistics.variance,
                statistics.stdev,
            )
            assert actual == pytest.approx([function(expected_lengths) for function in reference_functions])
            assert (lengths.stats().min(), lengths.stats().sum()) == (min(expected_lengths), sum(expected_lengths))
        case 4 if len(set(expected_lengths)) > 1:
            for buckets in 2, [1, 2, 3]:
                counts, edges = np.histogram(expected_lengths, buckets)
                assert lengths.histogram(buckets) == (edges.tolist(), counts.tolist())


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.slow
def test_random_pipeline_matches_model_inline(seed, settings):
    check_random_pipeline(seed, settings)


@pytest.mark.parametrize("seed", range(100, 103))
def test_random_pipeline_matches_model_on_cluster(seed, settings, cluster):
    settings(scheduler=cluster)
    check_random_pipeline(seed, settings)


@pytest.mark.parametrize("seed", range(200, 212))
@pytest.mark.slow
def test_resumed_pipeline_writes_identical_parts(seed, settings):
    rng, dataset, model = make_random_pipeline(seed, settings)
    task = make_job(lambda: dataset)
    assert group_pairs(rank_keys(build_and_read(task))) == group_pairs(model)
    expected_parts = read_part_files("out")
    shutil.rmtree("out")
    for path in sorted(Path(".mrflow").glob("steps/*/*.json")):
        if path.name.endswith(".done.json") or rng.random() < 0.5:
            path.unlink()
    assert read_part_files(build_task(task).output().path) == expected_parts


def test_set_operations_match_python():
    rng = random.Random(0)
    left, right = ([rng.randrange(30) for _ in range(40)] for _ in "lr")
    left_dataset, right_dataset = mrflow.from_sequence(left), mrflow.from_sequence(right)
    assert sorted(left_dataset.distinct().collect()) == sorted(set(left))
    assert sorted(left_dataset.intersection(right_dataset).collect()) == sorted({*left} & {*right})
    assert sorted(left_dataset.subtract(right_dataset).collect()) == sorted(
        number for number in left if number not in right
    )
    assert sorted(left_dataset.repartition(3).collect()) == sorted(left)
    assert left_dataset.sort_by(lambda number: number % 3, False).collect() == sorted(
        left, key=lambda number: number % 3, reverse=True
    )
    assert dict(left_dataset.group_by(bool).collect()) == group_pairs((bool(number), number) for number in left)
