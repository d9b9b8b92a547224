"""Join order, key filters, broadcast and the key index, each compared with Polars."""

import datetime as dt
import random
from decimal import Decimal
from functools import reduce

import numpy as np
import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import mrflow
from mrflow.plan import adaptive_joins
from mrflow.plan.logical import optimizer
from mrflow.worker.frames import join, key_index
from tests.helpers import read_framework_counters

JOIN_TYPES = ["inner", "left", "right", "full", "semi", "anti"]
KEY_VALUES = {
    "dense": pl.Series([3, 1, 2, 0, -1]),
    "sparse": pl.Series([-(2**63), 2**63 - 1, 0, 2**40, 2**41]),
    "unsigned": pl.Series([2**64 - 1, 2**63, 0, 1, 2**63 - 1], dtype=pl.UInt64),
    "wide": pl.Series([2**64, 0, 2**65, -1, 1], dtype=pl.Int128),
    "float": pl.Series([0.0, -0.0, float("nan"), -float("nan"), 1.5]),
    "text": pl.Series(["", "a", "é" * 20, "a\0", "A"]),
    "category": pl.Series(["x", "y", "z", "", "w"], dtype=pl.Categorical),
    "enum": pl.Series(list("edcba"), dtype=pl.Enum(list("abcde"))),
    "decimal": pl.Series([Decimal(index) / 4 for index in range(5)], dtype=pl.Decimal(10, 2)),
    "boolean": pl.Series([True, False, True, False, True]),
    "time": pl.Series(range(5)).cast(pl.Datetime("ns")),
    "date": pl.Series([dt.date(1969 + index, 1, 1) for index in range(5)]),
    "list": pl.Series([[], [None], [1, None], [1], [1, 2]]),
    "struct": pl.Series([{"a": a, "b": b} for a, b in [(None, None), (1, None), (1, "x"), (None, "x"), (2, "")]]),
}


def assert_same_rows(table, query):
    actual, expected = table.collect(), query.collect()
    keys = [name for name in expected.columns if name.startswith("id")]
    assert_frame_equal(actual.sort(keys), expected.sort(keys))


def scan_frame(frame, name):
    frame.write_parquet(f"{name}.parquet", row_group_size=500)
    return mrflow.scan_parquet(f"{name}.parquet")


@pytest.mark.parametrize("name", KEY_VALUES)
def test_key_of_each_type_matches_as_in_polars(settings, name):
    rng, values = random.Random(name), KEY_VALUES[name].extend_constant(None, 1)
    left, right = (
        pl.DataFrame({"key": values.gather(rng.choices(indices, k=row_count))}).with_row_index("id")
        for indices, row_count in [(range(6), 400), ([0, 2, 3, 5], 9)]
    )
    for memory, nulls_equal in [("256MB", False), ("32kB", True), ("32kB", False)]:
        settings(memory=memory)
        options = {"on": "key", "how": rng.choice(JOIN_TYPES[: 2 if nulls_equal else 6]), "nulls_equal": nulls_equal}
        table = mrflow.from_frame(left, 2).join(mrflow.from_frame(right), **options)
        assert_same_rows(table, left.lazy().join(right.lazy(), **options))


def test_index_separates_keys_with_equal_hashes(monkeypatch):
    hash_rows = pl.DataFrame.hash_rows
    monkeypatch.setattr(
        pl.DataFrame, "hash_rows", lambda frame, seed: hash_rows(frame, seed) % (4 if seed == 0 else 2**60)
    )
    index = key_index.KeyIndex(pl.DataFrame({"key": list("abcdefgh")}), nulls_equal=False)
    assert index.find_groups(pl.DataFrame({"key": list("hxa")})).tolist() == [7, key_index.NO_MATCH, 0]


def test_index_finds_sparse_integers_that_share_slots():
    keys = np.random.default_rng(0).integers(-(2**62), 2**62, 50_000)
    index = key_index.KeyIndex(pl.DataFrame({"key": keys[:30_000]}), nulls_equal=False)
    assert index.find_groups(pl.DataFrame({"key": keys})).tolist() == [*range(30_000), *[key_index.NO_MATCH] * 20_000]


def make_snowflake_frames(rng):
    """Return frames whose column `id_x` is referenced by the columns `x`. Some references are null or dangling."""

    def make_frame(name, row_count, **parent_counts):
        columns = {
            parent: [None if rng.random() < 0.05 else rng.randrange(count + 2) for _ in range(row_count)]
            for parent, count in parent_counts.items()
        }
        return pl.DataFrame(
            {f"id_{name}": range(row_count), f"size_{name}": rng.choices(range(10), k=row_count), **columns}
        )

    return {
        "sale": make_frame("sale", 3000, order=600, shop=40),
        "order": make_frame("order", 600, user=100),
        "user": make_frame("user", 100, city=5),
        "shop": make_frame("shop", 40).with_columns(shop_city=col("id_shop") % 5),
        "city": make_frame("city", 5),
    }


SNOWFLAKE_EDGES = [
    ("sale", "order", "order", "id_order"),
    ("sale", "shop", "shop", "id_shop"),
    ("order", "user", "user", "id_user"),
    ("user", "city", "city", "id_city"),
    ("shop", "shop_city", "city", "id_city"),
]


def join_in_random_order(tables, seed):
    rng = random.Random(seed)
    names = [rng.choice(sorted(tables))]
    result = tables[names[0]]
    edges = [*SNOWFLAKE_EDGES, *(edge[2:] + edge[:2] for edge in SNOWFLAKE_EDGES)]
    while len(names) < len(tables):
        name = rng.choice([edge[2] for edge in edges if edge[0] in names and edge[2] not in names])
        _, left_on, _, right_on = zip(*(edge for edge in edges if edge[0] in names and edge[2] == name), strict=True)
        how = rng.choice(["inner"] * 7 + ["left"])
        result = result.join(tables[name], left_on=left_on, right_on=right_on, how=how, coalesce=False)
        names.append(name)
        if rng.random() < 0.4:
            result = result.filter(col(f"size_{rng.choice(names)}") < rng.randint(3, 9))
    first, second = (col(f"size_{name}") for name in rng.sample(names, 2))
    return result.filter((first < 5) & (second > 1) | (first == 7) & (second < 8))


@pytest.mark.parametrize("disabled_rule", [None, "join order", "key filters", "implied predicates"])
@pytest.mark.parametrize("seed", range(6))
def test_random_join_order_matches_polars_with_each_rule_disabled(settings, monkeypatch, disabled_rule, seed):
    if disabled_rule == "join order":
        monkeypatch.setattr(
            optimizer, "RULES", [rule for rule in optimizer.RULES if rule is not optimizer.reorder_joins]
        )
    elif disabled_rule == "key filters":
        monkeypatch.setattr(adaptive_joins._JoinPlanner, "_is_useful_filter", lambda *_: False)
    elif disabled_rule == "implied predicates":
        monkeypatch.setattr(optimizer, "derive_implied_predicate", lambda *_: None)
    settings(memory=["32kB", "200kB", "256MB"][seed % 3])
    frames = make_snowflake_frames(random.Random(seed))
    table = join_in_random_order({name: scan_frame(frame, name) for name, frame in frames.items()}, seed)
    assert_same_rows(table, join_in_random_order({name: frame.lazy() for name, frame in frames.items()}, seed))


def test_largest_table_is_read_last_however_the_joins_are_written(settings):
    settings(memory="200kB")
    tables = {name: scan_frame(frame, name) for name, frame in make_snowflake_frames(random.Random(0)).items()}
    orders = tables["sale"].join(tables["order"], left_on="order", right_on="id_order")
    users = tables["user"].filter(col("size_user") == 1)
    plan = orders.join(users, left_on="user", right_on="id_user").explain()
    assert plan.index("(id_user,") < plan.index("(id_order,") < plan.index("inner on user") < plan.index("(id_sale,")
    assert "Shuffle" not in plan


def test_join_that_can_multiply_rows_is_not_moved_first():
    days = scan_frame(pl.DataFrame({"id_a": range(300), "day": [1, 2, 3] * 100}), "a")
    other_days = scan_frame(pl.DataFrame({"id_b": range(200), "other_day": [1, 2] * 100}), "b")
    links = scan_frame(pl.DataFrame({"a": [1] * 1000}), "links")
    joined = links.join(days, left_on="a", right_on="id_a").join(other_days, left_on="day", right_on="other_day")
    plan = joined.explain()
    assert plan.index("inner on a") < plan.index("inner on day")


def test_keys_of_small_input_filter_the_other_before_its_shuffle(settings):
    settings(memory="200kB")
    sales = scan_frame(pl.select(key=pl.int_range(20_000) // 2, cents=1), "sales")
    keys = scan_frame(pl.select(key=pl.int_range(10_000)), "keys").filter(col("key") < 10)
    sales.group_by("key").agg(col("cents").sum()).join(keys, on="key").write(mrflow.DatasetTarget("out", "parquet"))
    assert pl.read_parquet("out/part-*")["cents"].to_list() == [2] * 10
    assert read_framework_counters("out")["REDUCE_INPUT_RECORDS"] == 10


def test_broadcast_side_is_indexed_once_for_all_partitions(monkeypatch):
    indexed_row_counts = []

    def create_index(keys, nulls_equal):
        indexed_row_counts.append(len(keys))
        return key_index.KeyIndex(keys, nulls_equal)

    monkeypatch.setattr(join, "KeyIndex", create_index)
    left, right = (pl.select(key=pl.int_range(row_count)) for row_count in (40, 7))
    assert len(mrflow.from_frame(left, 8).join(mrflow.from_frame(right), on="key", how="left").collect()) == 40
    assert indexed_row_counts == [7]


def test_many_broadcast_joins_share_the_memory_in_several_stages(settings):
    settings(memory="200kB")
    frame = pl.select(id=pl.int_range(2000))
    tables = [mrflow.from_frame(frame.with_columns(col("id").alias(f"copy {index}")), 1) for index in range(9)]
    joined = reduce(lambda left, right: left.join(right, on="id", how="left"), tables)
    plan = joined.explain()
    assert max(stage.count("broadcasting") for stage in plan.split("stage ")) == 2
    assert joined.collect().sum().row(0) == (sum(range(2000)),) * 10


@pytest.mark.parametrize("how", JOIN_TYPES)
@pytest.mark.parametrize("maintain_order", ["left_right", "right_left"])
def test_ordered_join_matches_polars(settings, how, maintain_order):
    settings(memory="32kB")
    left, right = (
        pl.select(id=pl.int_range(count), key=pl.int_range(count) * 7 % 41 + count % 9) for count in (300, 80)
    )
    options = {"on": "key", "how": how, "maintain_order": maintain_order}
    actual = mrflow.from_frame(left, 3).join(mrflow.from_frame(right, 2), **options).collect()
    assert_frame_equal(actual, left.join(right, **options))
