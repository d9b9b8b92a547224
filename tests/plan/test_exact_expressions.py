"""Expressions and keys give the result of one process under any partitioning, or raise an error."""

import datetime as dt
import operator
import os
from itertools import cycle
from zoneinfo import ZoneInfo

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars import col
from polars.testing import assert_frame_equal

import mrflow

FRAME = pl.DataFrame(
    {
        "key": [1, 1, 2, 2],
        "n": [1, 2, 4, 8],
        "items": [[3.0, 9.0], [5.0], [], [1.0, 2.0, 6.0]],
        "point": [{"x": 1, "n": 7}, {"x": 2, "n": 7}, {"x": 3, "n": 9}, None],
    }
)
QUERIES = {
    "len_in_list_eval": lambda table: table.with_columns(
        share=col("n") / pl.len(), scaled=col("items").list.eval(pl.element() / pl.len())
    ),
    "len_in_and_beside_list_eval": lambda table: table.select(col("items").list.eval(pl.len()).list.first() + pl.len()),
    "len_in_list_agg": lambda table: table.select(col("items").list.agg(pl.len()) * pl.len()),
    "len_in_window": lambda table: table.select(pl.len().over("key") / pl.len()),
    "sum_in_window": lambda table: table.select(col("n").sum().over("key") / col("n").sum()),
    "list_eval_in_aggregate": lambda table: table.group_by("key", maintain_order=True).agg(
        col("items").list.eval(pl.len()).list.sum().sum() + pl.len()
    ),
    "name_keep": lambda table: table.with_columns((16 / col("n")).name.keep()),
    "name_keep_with_aggregate": lambda table: table.with_columns((16 / col("n") + col("key").max()).name.keep()),
    "name_suffix_in_aggregate": lambda table: table.select((1 + col("n").sum()).name.suffix("_total")),
    "search_sorted_literal": lambda table: table.select(col("n").search_sorted(4)),
    "search_sorted_in_literal": lambda table: table.select(pl.lit(pl.Series([2, 5])).search_sorted(col("n"))),
    "field_in_aggregate": lambda table: table.group_by("key", maintain_order=True).agg(
        col("point").struct.with_fields(pl.field("x") * 2).struct.field("x").sum()
    ),
    "aggregate_of_field": lambda table: table.select(
        col("point").struct.with_fields(pl.field("n") - pl.field("n").max())
    ),
    "aggregate_beside_field": lambda table: table.select(
        col("point").struct.with_fields(pl.field("n") + col("n").sum())
    ),
    "unique_with_wildcard_name": lambda table: table.select("key", "n").rename({"n": "*"}).unique(maintain_order=True),
    "unique_with_regex_name": lambda table: table.select("key", "n").rename({"n": "^k.*$"}).unique(maintain_order=True),
    "literal_that_resembles_column": lambda table: table.rename({"n": "m"}).filter(
        col("m").cast(pl.String) != '{"Column":"m"}'
    ),
}


@pytest.fixture(autouse=True)
def disable_retries(settings):
    settings(retries=0)


@pytest.mark.parametrize("name", QUERIES)
def test_query_matches_polars(name):
    assert_frame_equal(QUERIES[name](mrflow.from_frame(FRAME, 3)).collect(), QUERIES[name](FRAME.lazy()).collect())


@pytest.mark.parametrize(
    "predicate",
    [
        col("tags").list.gather([1]).list.contains("y"),
        col("tags").list.get(1) == "y",
        col("text").cast(pl.Int64) > 0,
        col("text").str.to_integer() > 0,
        pl.lit("5").str.contains(col("text")),
        col("text").replace_strict({"5": True}),
        col("size").cast(pl.Int8) > 0,
        col("text") == pl.lit("5", pl.Enum(["5"])),
        col("level") >= col("text"),
    ],
    ids=str,
)
def test_fallible_filter_stays_above_join(predicate):
    frame = pl.DataFrame({"id": [1, 2], "tags": [["x", "y"], []], "text": ["5", "("], "size": [1, 999]})
    frame = frame.with_columns(level=pl.lit("5", pl.Enum(["5"])))
    joined = mrflow.from_frame(frame).join(mrflow.from_frame(frame[:1, ["id"]]), on="id")
    assert_frame_equal(joined.filter(predicate).collect(), frame[:1])


OVERFLOWING_QUERIES = {
    "select": lambda table: table.select(col("n").sum()),
    "group_by": lambda table: table.group_by("key").agg(col("n").sum()),
    "beside_median": lambda table: table.group_by("key").agg(col("n").sum(), median=col("n").median()),
    "selector_beside_median": lambda table: table.group_by("key").agg(pl.all().sum(), median=col("n").median()),
    "over": lambda table: table.select(col("n").sum().over("key")),
    "filter": lambda table: table.filter(col("n").sum().over("key") > 0),
    "cum_sum": lambda table: table.select(col("n").cum_sum()),
    "beside_infinity": lambda table: table.select(col("n").sum().over("key") < float("inf")),
    "sort_key": lambda table: table.sort(col("n").sum().over("key")),
}


@pytest.mark.parametrize(("name", "dtype"), list(zip(OVERFLOWING_QUERIES, cycle([pl.Int64, pl.Int32]))))
def test_integer_sum_overflow_is_an_error(name, dtype):
    frame = pl.DataFrame({"key": [1, 1], "n": pl.Series([pl.select(dtype.max()).item(), 3], dtype=dtype)})
    with pytest.raises(mrflow.MrflowError, match=r"(?i)cast"):
        OVERFLOWING_QUERIES[name](mrflow.from_frame(frame, 2)).collect()


def test_row_count_exceeds_uint32_after_cast(settings):
    row_count, file_count = 2**26, 65
    # Only the first file has the column that the count reads, so the pages of the others are not decoded.
    pq.write_table(pa.table({"first": pa.nulls(1)}), "0.parquet")
    pq.write_table(pa.table({"other": pa.nulls(row_count)}), "1.parquet", row_group_size=row_count)
    for index in range(2, file_count + 1):
        os.link("1.parquet", f"{index}.parquet")
    settings(split_size=os.path.getsize("1.parquet") * 8)
    assert (
        mrflow.scan_parquet("*.parquet").select(pl.len().cast(pl.Int64)).collect().item() == row_count * file_count + 1
    )


@pytest.mark.parametrize(
    "keys",
    [
        pl.Series([1, 2, 2, None]).cast(pl.Datetime("ns")),
        pl.Series([1, 2, 2, None]).cast(pl.Duration("ns")),
        pl.Series([0.0, float("nan"), float("nan"), None]),
        (pl.Series([1761438600, 1761442200, 1761442200, None]) * 1000).cast(pl.Datetime("ms", "Europe/Paris")),
    ],
    ids=lambda keys: str(keys.dtype),
)
def test_cogroup_separates_keys_that_python_cannot_distinguish(keys):
    def sum_ids(key, left, right):
        return pl.DataFrame({"left": [left["id"].sum()], "right": [right["id"].sum()]})

    frame = pl.DataFrame({"key": keys, "id": [1, 2, 4, 8]})
    cogroups = mrflow.from_frame(frame, 2).cogroup(mrflow.from_frame(frame[1:], 3), on="key")
    assert sorted(cogroups.map_groups(sum_ids, {"left": int, "right": int}).collect().rows()) == [
        (1, 0),
        (6, 6),
        (8, 8),
    ]


def test_cogroup_refuses_time_key_with_nanoseconds_by_name():
    table = mrflow.from_frame(pl.DataFrame({"start": pl.Series([1, 2]).cast(pl.Time)}))
    with pytest.raises(mrflow.MrflowError, match="'start' has nanoseconds"):
        table.cogroup(table, on="start").map_groups(lambda key, left, right: left, {"start": pl.Time}).collect()


def test_categorical_cast_to_integer_is_refused_as_in_polars():
    with pytest.raises(mrflow.MrflowError, match="cannot cast categorical"):
        mrflow.from_frame(pl.DataFrame({"name": ["a"]})).select(
            col("name").cast(pl.Categorical).cast(pl.UInt32)
        ).collect()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["to_physical", "hash"])
def test_categorical_codes_are_distinct_on_two_workers(settings, cluster, method):
    settings(scheduler=cluster)
    frame = pl.DataFrame({"name": [f"{method}-{index % 60}" for index in range(120)]})
    code = getattr(col("name").cast(pl.Categorical), method)()
    result = mrflow.from_frame(frame, 8).with_columns(code=code).collect()
    assert (result["code"].n_unique(), result.n_unique()) == (60, 60)


def test_categorical_codes_of_two_calls_are_refused():
    table = mrflow.from_frame(pl.DataFrame({"name": ["a"]}, {"name": pl.Categorical}))
    left, right = (table.select(code=col("name").to_physical()) for _ in range(2))
    with pytest.raises(mrflow.MrflowError, match="codes of a Categorical in two calls"):
        left.persist().join(right, on="code")


@pytest.mark.parametrize(
    "expressions",
    [
        [col("a", "b").sum() + col("b", "a").max()],
        [col("a").sum(), col("name").to_physical().max()],
    ],
)
def test_sum_overflow_is_an_error_in_unexpanded_expressions(expressions):
    frame = pl.DataFrame({"a": [2**62] * 2, "b": [2**62] * 2, "name": pl.Series(["x", "y"], dtype=pl.Categorical)})
    with pytest.raises(mrflow.MrflowError, match="i128"):
        mrflow.from_frame(frame).select(expressions).collect()


@pytest.mark.parametrize("partition_count", [1, 3])
@pytest.mark.parametrize(
    ("method", "make_key"), [("reduce_by_key", lambda time: time), ("group_by_key", lambda time: ("sensor", time))]
)
def test_instants_in_repeated_dst_hour_are_distinct_keys(method, make_key, partition_count):
    time = dt.datetime(2024, 11, 3, 1, 15, tzinfo=ZoneInfo("America/New_York"))
    pairs = [(make_key(time.replace(fold=fold)), value) for fold, value in [(0, 1), (1, 2), (0, 4)]]
    dataset = mrflow.from_sequence(pairs, partition_count)
    sums = dataset.reduce_by_key(operator.add) if method == "reduce_by_key" else dataset.group_by_key().map_values(sum)
    assert sorted(sums.values().collect()) == [2, 5]


@pytest.mark.parametrize("edges", [("a", "b", "c"), ["a", "b", "c"]], ids=["tuple", "list"])
def test_histogram_returns_buckets_as_passed(edges):
    assert mrflow.from_sequence(["a", "ab", "c"], 2).histogram(edges) == (edges, [2, 1])
