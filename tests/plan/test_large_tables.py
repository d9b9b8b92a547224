"""Tables and groups that exceed `memory`, outputs that exceed their inputs, and plans with many columns."""

import random
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars import col
from polars.testing import assert_frame_equal

import mrflow
from mrflow.worker.frames import map_groups
from mrflow.worker.shuffle import external_partitioning
from tests.helpers import read_framework_counters

INTERPOLATIONS = ["nearest", "higher", "lower", "midpoint", "linear", "equiprobable"]
AGGREGATES = [
    col("value").median().alias("median"),
    col("value").n_unique().alias("distinct"),
    col("text").n_unique().alias("distinct texts"),
    col("day").median(),
    (col("value") - col("value").median()).abs().median().alias("deviation"),
    col("value").filter(col("id") < 0).median().alias("empty"),
    col("id").sum(),
    col("id").quantile(pl.lit(None, pl.Float64)).alias("null quantile"),
    *(col("id").quantile(0.37, method).alias(method) for method in INTERPOLATIONS),
]


@pytest.fixture
def frame(settings, monkeypatch):
    """A frame that is too large to sort in memory, as are its largest group and the rows of its commonest value."""
    settings(memory="100kB")
    monkeypatch.setattr(map_groups, "_MIN_BUFFER_BYTES", 0)
    monkeypatch.setattr(external_partitioning, "iter_slices", lambda batch, _: [batch])  # Saves time.
    rng = random.Random(0)
    values = [rng.choice([None, 0.5, 0.5, 0.5, rng.random(), rng.random(), float("nan")]) for _ in range(3500)]
    return pl.DataFrame({"value": values}).with_columns(
        id=pl.int_range(pl.len()),
        key=pl.int_range(pl.len()) % 50 // 48,
        text=(pl.int_range(pl.len()) % 3001).cast(pl.String).str.zfill(20),
        day=(pl.int_range(pl.len()) % 777).cast(pl.Date),
    )


def test_holistic_aggregates_of_table_larger_than_memory(frame):
    assert_frame_equal(mrflow.from_frame(frame, 3).select(AGGREGATES).collect(), frame.select(AGGREGATES))


def test_holistic_aggregates_of_group_larger_than_memory(frame):
    actual = mrflow.from_frame(frame, 3).group_by("key").agg(AGGREGATES).collect()
    assert_frame_equal(actual.sort("key"), frame.group_by("key").agg(AGGREGATES).sort("key"))


@pytest.mark.parametrize("method", ["average", "min", "max", "dense", "ordinal"])
def test_rank_of_table_or_group_larger_than_memory(frame, method):
    rank = col("value").rank(method, descending=method in ("min", "ordinal"))
    rank = rank.over("key") if method in ("max", "ordinal") else rank
    assert_frame_equal(mrflow.from_frame(frame, 3).with_columns(rank=rank).collect(), frame.with_columns(rank=rank))


@pytest.mark.parametrize("method", ["rank", "sum", "count", "median"])
def test_function_of_a_scalar_sees_one_value(frame, method):
    outputs = getattr(col("id").max(), method)(), col("value").median()
    assert_frame_equal(mrflow.from_frame(frame, 3).select(outputs).collect(), frame.select(outputs))


def test_column_name_that_looks_like_a_regular_expression():
    frame = pl.DataFrame({"^a$": ["x"] * 60_000, "items": [[1]] * 60_000})
    frame.write_parquet("in.parquet")
    assert_frame_equal(mrflow.scan_parquet("in.parquet").explode("items").collect(), frame.explode("items"))


def test_distinct_values_are_combined_on_the_map_side():
    frame = pl.select(key=pl.int_range(6000) % 2, user=pl.int_range(6000) % 5, cents=1)
    aggregates = col("user").n_unique(), col("cents").mean(), pl.len()
    mrflow.from_frame(frame, 3).group_by("key").agg(aggregates).write(mrflow.DatasetTarget("out", "parquet"))
    assert_frame_equal(pl.read_parquet("out/part-*").sort("key"), frame.group_by("key").agg(aggregates).sort("key"))
    assert read_framework_counters("out")["REDUCE_INPUT_RECORDS"] < 50


def get_max_batch_size(table):
    """Return the most bytes that one batch of `table` has."""
    sizes = table.map_batches(lambda frame: pl.DataFrame({"size": frame.estimated_size()}), {"size": int})
    return sizes.collect()["size"].max()


def test_batches_stay_small_when_late_rows_expand(settings):
    settings(memory="1MB")
    frame = pl.DataFrame({"count": [1] * 5000 + [2000] * 200, "text": "x" * 100})
    ranges = mrflow.from_frame(frame, 1).with_columns(items=pl.int_ranges("count"))
    assert get_max_batch_size(ranges) < 1_000_000
    assert get_max_batch_size(ranges.explode("items")) < 1_000_000


def test_batches_stay_small_when_a_join_matches_one_large_row(settings):
    settings(memory="1MB")
    right = pl.DataFrame({"key": range(1000), "items": [list(range(200))] + [[1]] * 999})
    left = mrflow.from_frame(pl.select(key=pl.zeros(5000, pl.Int64)), 1)
    assert get_max_batch_size(left.join(mrflow.from_frame(right), on="key")) < 1_000_000


def test_batches_stay_small_when_parquet_dictionary_has_long_values(settings):
    settings(memory="1MB")
    pq.write_table(pa.table({"text": ["a" * 1000, None, "b" * 1000] * 3000}), "in.parquet")
    table = mrflow.scan_parquet("in.parquet")
    assert get_max_batch_size(table) < 1_000_000
    table.filter(col("text").is_null()).write(mrflow.DatasetTarget("out", "parquet"))
    counters = read_framework_counters("out")
    assert (counters["MAP_INPUT_RECORDS"], counters["MAP_OUTPUT_RECORDS"]) == (9000, 3000)


def test_small_stored_partitions_are_coalesced():
    table = mrflow.from_frame(pl.select(value=pl.int_range(100)), 1)
    for _ in range(6):
        table = table.filter(col("value") % 2 == 0).union(table.filter(col("value") % 2 == 1))
    table.write(mrflow.DatasetTarget("out", "parquet"))
    assert len(list(Path("out").glob("part-*"))) == 2


@pytest.mark.parametrize("method", ["unique", "drop_nulls", "fill_null"])
def test_planning_passes_a_linear_number_of_columns_to_polars(monkeypatch, method):
    table = mrflow.from_frame(pl.DataFrame({f"column {index}": [1] for index in range(200)}))
    column_counts, is_row_separable = [], pl.expr.meta.ExprMetaNameSpace.is_row_separable

    def count_columns(meta, schema):
        column_counts.append(len(schema))
        return is_row_separable(meta, schema=schema)

    monkeypatch.setattr(pl.expr.meta.ExprMetaNameSpace, "is_row_separable", count_columns)
    arguments = [pl.lit(0)] if method == "fill_null" else []
    getattr(table.select(pl.all() + 1), method)(*arguments).explain()
    assert 0 < sum(column_counts) < 20 * 200
