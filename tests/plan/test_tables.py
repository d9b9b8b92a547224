"""The `Table` API: validation, optimization, UDFs and output round trips."""

import datetime as dt
from decimal import Decimal

import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import mrflow
from mrflow.batch.keys.hashing import compute_stable_hashes
from mrflow.batch.polars_batch import PolarsBatch, make_key_columns
from mrflow.testing import run_job
from tests.helpers import build_and_get_error, build_task, make_job, write_file

PEOPLE = pl.DataFrame({"id": [1, 2, 3, 4], "city": ["Oslo", "Rome", None, "Oslo"], "age": [30, 41, 7, None]})


def make_people_table():
    return mrflow.from_frame(PEOPLE, partitions=3)


@pytest.mark.parametrize(
    "values",
    [
        [0, -1, 7, 2**62, None],
        [0, -1, 7],
        ["", "é", "x" * 40, None],
        [0.5, 3.0, None],
        [True, False],
        [dt.date(1969, 1, 1), None],
        [dt.datetime(2020, 1, 1, 3)],
        [Decimal("1.50")],
    ],
)
def test_row_and_polars_batches_hash_keys_identically(values):
    frame = pl.DataFrame({"key": values, "other": "a"})
    assert PolarsBatch(frame, make_key_columns(["key"])).hash_keys().tolist() == compute_stable_hashes(values).tolist()
    assert (
        PolarsBatch(frame, make_key_columns(frame.columns)).hash_keys().tolist()
        == compute_stable_hashes(frame.rows()).tolist()
    )


@pytest.mark.parametrize(
    ("build_query", "expected"),
    [
        (lambda: make_people_table().select("cty"), "cty"),
        (lambda: make_people_table().filter(col("agee") > 1), "agee"),
        (lambda: make_people_table().join(make_people_table(), left_on="id", right_on="city"), "join keys"),
        (lambda: make_people_table().cogroup(make_people_table().cast({"id": pl.String}), on="id"), "Cast one"),
    ],
)
def test_invalid_query_fails_at_call_site_before_execution(build_query, expected):
    with pytest.raises(
        mrflow.MrflowError, match=rf"(?s)test_tables.py:{build_query.__code__.co_firstlineno}.*{expected}"
    ):
        build_query()


@pytest.mark.parametrize(("dtype", "value"), [(pl.Int32, 2**30), (pl.Int64, 2**62)])
def test_sum_overflow_error_suggests_cast(dtype, value):
    table = mrflow.from_frame(pl.DataFrame({"key": 0, "n": pl.Series([value] * 3, dtype=dtype)}), partitions=3)
    for query in table.select(col("n").sum()), table.group_by("key").agg(col("n").sum()):
        with pytest.raises(mrflow.MrflowError, match="Cast the column"):
            query.collect()
    assert table.select(col("n").cast(pl.Int128).sum()).collect().item() == 3 * value


def test_single_partition_expression_fails_when_input_exceeds_memory(settings):
    settings(memory="1MB")
    table = mrflow.from_frame(pl.DataFrame({"n": range(400_000)}), partitions=4)
    with pytest.raises(mrflow.MrflowError, match=r"(?s)with_columns.*test_tables.py.*runs in one partition"):
        table.with_columns(col("n").interpolate()).collect()


@pytest.mark.parametrize("format", ["parquet", "records", "csv", "jsonl"])
@pytest.mark.parametrize("partition_by", [None, ["city"]])
def test_output_is_readable_as_table_and_as_records(format, partition_by):
    target = build_task(make_job(make_people_table, format=format, partition_by=partition_by)).output()
    table = mrflow.scan_csv(target, types={"id": int, "age": pl.Int64}) if format == "csv" else mrflow.scan(target)
    actual = table.select("id", col("city").replace("", None), "age").sort("id").collect()
    assert_frame_equal(actual, PEOPLE)
    assert sorted(int(record["id"]) for record in target.read()) == [1, 2, 3, 4]


def test_records_output_preserves_partitioning():
    make_people_table().group_by("city").len().write(mrflow.DatasetTarget("out", "records"))
    regrouped = mrflow.scan("out").group_by("city").agg(col("len").sum())
    assert "mrflow.Shuffle" not in regrouped.explain()
    assert "mrflow.Shuffle" in mrflow.scan("out").group_by("len").len("n").explain()
    assert dict(regrouped.collect().rows()) == {"Oslo": 2, "Rome": 1, None: 1}


@pytest.mark.parametrize(
    ("name", "text", "scan"),
    [
        ("a.csv", "n,s\n1,a\nx,b\n3,c\n", mrflow.scan_csv),
        ("a.csv", "n,s\n1,a\n2\n3,c\n", mrflow.scan_csv),
        ("a.jsonl", '{"n": 1}\n\n{"n": \n{"n": 3}\n', mrflow.scan_jsonl),
    ],
)
def test_malformed_row_is_reported_with_line_number_and_can_be_skipped(settings, name, text, scan):
    write_file(name, text)
    assert f"{name}, line 3" in build_and_get_error(make_job(lambda: scan(name, types={"n": int})))
    settings(max_bad_records=1)
    assert [record["n"] for record in build_task(make_job(lambda: scan(name, types={"n": int}))).output().read()] == [
        1,
        3,
    ]


def test_filter_prunes_row_groups_and_hive_partitions():
    for day in 1, 2:
        write_file(f"in/day={day}/a.parquet", b"")
        pl.DataFrame({"n": range(1000), "s": "x"}).write_parquet(f"in/day={day}/a.parquet", row_group_size=100)
    task = build_task(make_job(lambda: mrflow.scan_parquet("in").filter(col("n") >= 950, col("day") == 2).select("n")))
    assert [record["n"] for record in task.output().read()] == list(range(950, 1000))
    assert [group["MAP_INPUT_RECORDS"] for group in task.counters().values() if "MAP_INPUT_RECORDS" in group] == [100]


def test_explain_shows_applied_optimizations():
    PEOPLE.write_parquet("a.parquet")
    table = mrflow.scan_parquet("a.parquet")
    plan_text = table.join(table, on="id").filter(col("age") > 9).select("id").sort("id").head(2).explain()
    for expected in "reads 2 of 3 columns (id, age), skipping", "broadcasting", "the top 2 by id", "test_tables.py:":
        assert expected in plan_text


def test_udfs_receive_groups_cogroups_batches_and_rows():
    def count_group_rows(key, left, right):
        return pl.DataFrame({"id": key[0], "left": len(left), "right": len(right)})

    other = mrflow.from_sequence([(4,), (4,), (9,)]).to_table({"id": int})
    cogroups = (
        make_people_table()
        .head(4)
        .cogroup(other, on="id")
        .map_groups(count_group_rows, {"id": int, "left": int, "right": int})
    )
    assert cogroups.sort("id").collect().rows()[2:] == [(3, 1, 0), (4, 1, 2), (9, 0, 1)]
    last_rows = make_people_table().group_by("city").map_groups(lambda group: group.tail(1), None)
    assert sorted(last_rows.collect()["id"]) == [2, 3, 4]
    assert (
        make_people_table().map_batches(lambda frame: frame.drop_nulls()).rows().collect() == PEOPLE.head(2).to_dicts()
    )
    assert_frame_equal(make_people_table().rows().to_table().collect(), PEOPLE)


def test_run_job_accepts_dataframe_input():
    class Adults(mrflow.Job):
        def requires(self):
            return mrflow.Files("people.parquet")

        def flow(self):
            return mrflow.scan_parquet(self.input()).filter(col("age") > 17).select("id")

    assert run_job(Adults(), PEOPLE).records == [{"id": 1}, {"id": 2}]


INFINITY = float("inf")


@pytest.mark.parametrize(
    "build_query",
    [
        lambda table: table.group_by("city").agg(pl.struct(col("age").sum(), col("id").max())).sort("city"),
        lambda table: table.with_columns(both=pl.struct(col("age").sum(), col("id").max().over("city"))),
        lambda table: table.select(pl.struct(pl.len()).struct.field("len")),
        lambda table: table.rename({"age": "y"}).filter(pl.struct("y").struct.json_encode().str.contains("y")),
        lambda table: table.filter([True, False, True, False]),
        lambda table: table.filter(PEOPLE["id"].to_numpy() > 2),
        lambda table: table.rename({"age": "y"}).filter(col("y") < INFINITY),
        lambda table: table.select(a=(col("id") + INFINITY).sum(), b=(col("id") + -INFINITY).sum()),
        lambda table: table.with_columns(a=(col("id") * INFINITY).max(), b=(col("id") * -INFINITY).max()),
        lambda table: table.with_columns(col(pl.Int64) * INFINITY),
        lambda table: table.select(pl.sum_horizontal(col(pl.Int64).sum())),
        lambda table: table.group_by("city").agg(pl.int_range(pl.len())).sort("city"),
        lambda table: table.with_columns(index=pl.int_range(pl.len())),
        lambda table: table.with_columns(index=pl.int_range(pl.len()).over("city")),
        lambda table: table.with_columns(index=pl.repeat(1, pl.len())),
    ],
)
def test_rewritten_expression_matches_polars(build_query):
    assert_frame_equal(build_query(make_people_table()).collect(), build_query(PEOPLE.lazy()).collect())


@pytest.mark.parametrize("format", ["parquet", "records"])
@pytest.mark.parametrize("partition_by", [None, ["size", "time"]])
def test_output_preserves_dtypes(format, partition_by):
    frame = pl.DataFrame(
        {"n": [1], "size": ["s"], "time": [dt.datetime(2020, 1, 1, tzinfo=dt.UTC)]},
        schema_overrides={"size": pl.Enum(["s", "m"]), "time": pl.Datetime("us", "Europe/Paris")},
    )
    mrflow.from_frame(frame).write(mrflow.DatasetTarget("out", format, partition_by=partition_by))
    assert_frame_equal(mrflow.scan("out").collect(), frame)


def test_json_decimals_can_be_quoted():
    write_file("a.jsonl", '{"d": "1.50"}\n{"d": 2.25}\n')
    assert mrflow.scan_jsonl("a.jsonl", types={"d": pl.Decimal(9, 2)}).collect()["d"].sum() == Decimal("3.75")


def test_rows_does_not_truncate_nanoseconds():
    with pytest.raises(mrflow.MrflowError, match="nanoseconds"):
        make_people_table().select(col("id").cast(pl.Datetime("ns"))).rows().collect()


@pytest.mark.parametrize("sum_expression", [col("x").sum(), (col(pl.Float64) + col("key") / INFINITY).sum()])
def test_float_summation_order_is_deterministic(sum_expression):
    row_indices = pl.int_range(1200, eager=True)
    table = mrflow.from_frame(pl.DataFrame({"key": row_indices * row_indices % 811, "x": row_indices / 7}))
    sums = [table.group_by("key").agg(sum_expression.alias(f"run {run}")).collect().rows() for run in range(8)]
    assert sums == [sums[0]] * 8
