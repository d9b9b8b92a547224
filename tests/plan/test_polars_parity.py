"""The parts of Polars' API that the random queries do not cover."""

import datetime as dt
import inspect
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from jupyter_client.manager import start_new_kernel
from polars import col
from polars.lazyframe.group_by import LazyGroupBy
from polars.testing import assert_frame_equal

import mrflow
from mrflow.api.table import GroupBy
from mrflow.api.table.base import UNSUPPORTED_NAMES
from mrflow.errors import MrflowError, UsageError

FRAME = pl.DataFrame(
    {
        "id": [1, 2, 3, 4, 5, 6],
        "group": ["a", "b", "a", None, "b", "a"],
        "value": [1.0, None, float("nan"), 4.0, None, 9.0],
        "day": [dt.date(2024, 1, day) for day in (1, 2, 2, 9, 20, 31)],
    }
)


def list_public_names(cls):
    return [name for name in dir(cls) if not name.startswith("_")]


@pytest.mark.parametrize(("polars_class", "cls"), [(pl.LazyFrame, mrflow.Table), (LazyGroupBy, GroupBy)])
def test_every_polars_name_has_its_parameters_or_a_reason(polars_class, cls):
    names = list_public_names(polars_class)
    assert [name for name in names if hasattr(cls, name) == (name in UNSUPPORTED_NAMES)] == []
    for name in filter(lambda name: callable(getattr(cls, name, None)), names):
        actual, expected = (inspect.signature(getattr(owner, name)).parameters for owner in (cls, polars_class))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in actual.values()):
            assert expected.keys() <= actual.keys(), name


QUERIES = {
    "bottom_k": lambda table: table.bottom_k(2, by=["day", "id"], reverse=[False, True]).sort("id"),
    "cache": lambda table: table.cache().lazy().clone().set_sorted("id").pipe(lambda other: other.last()),
    "clear": lambda table: table.clear(2),
    "first": lambda table: table.first().select_seq("id").with_columns_seq(double=col("id") * 2),
    "interpolate": lambda table: table.select("id", "value").fill_nan(None).interpolate(),
    "match_to_schema": lambda table: table.match_to_schema(
        {"id": pl.Int128, "new": pl.Int64},
        missing_columns={"new": col("id").max()},
        extra_columns="ignore",
        integer_cast="upcast",
    ),
    "pipe_with_schema": lambda table: table.pipe_with_schema(lambda other, schema: other.drop(next(iter(schema)))),
    "quantile": lambda table: table.drop("value").quantile(0.4, "higher"),
    "var": lambda table: table.drop("value").var(ddof=0),
    "null_count": lambda table: table.null_count(),
    "fill_mean": lambda table: table.select("id", half=pl.when(col("id") > 2).then("id")).fill_null(strategy="mean"),
    "subscript": lambda table: table[1::2],
    "frame_operand": lambda table: table.join(FRAME.lazy().select("id", other="day"), on="id", maintain_order="left"),
    "group_all": lambda table: table.group_by("group", maintain_order=True).all(),
    "group_head": lambda table: table.group_by("group", maintain_order=True).head(2),
    "group_n_unique": lambda table: table.group_by("group", maintain_order=True).n_unique(),
    "window_having": lambda table: table.rolling("day", period="1w").having(pl.len() > 1).agg(col("id").sum()),
    "window_shortcut": lambda table: table.group_by_dynamic("day", every="1w").max(),
}


@pytest.mark.parametrize("name", QUERIES)
def test_method_matches_polars(name):
    actual = QUERIES[name](mrflow.from_frame(FRAME, partitions=3)).collect(engine="streaming")
    assert_frame_equal(actual, QUERIES[name](FRAME.lazy()).collect())


@pytest.mark.parametrize(
    "build_query",
    [
        lambda table: table.with_columns(col("id").cum_sum(), shifted=col("id").shift(-2)).fill_null(
            strategy="backward"
        ),
        lambda table: table.with_row_index().slice(1).tail(30_000).reverse(),
        lambda table: table.join_asof(table, on="id", allow_exact_matches=False),
        lambda table: table.join_asof(
            table, on="id", by="group", strategy="forward", allow_exact_matches=False, check_sortedness=False
        ),
        lambda table: table.rolling("id", period="3i", group_by="group").agg(pl.len()),
        lambda table: table.group_by_dynamic("id", every="2i", period="4i").agg(col("group").last()),
        lambda table: table.pivot("group", [0, 1], index=[], values="id", aggregate_function="sum"),
    ],
)
@pytest.mark.slow
def test_method_runs_on_table_larger_than_memory(settings, build_query):
    """One partition may hold 1 MiB, and the table has 2.4 MB in two groups."""
    settings(memory="1MB")
    frame = pl.select(id=pl.int_range(150_000), group=pl.int_range(150_000) % 2)
    assert_frame_equal(build_query(mrflow.from_frame(frame, 4)).collect(), build_query(frame.lazy()).collect())


def test_describe_matches_polars():
    assert_frame_equal(mrflow.from_frame(FRAME, 3).describe([0.1, 0.5]), FRAME.lazy().describe([0.1, 0.5]))


@pytest.mark.parametrize(
    ("build_query", "message"),
    [
        (lambda table: table.gather([6]), "an index is out of bounds"),
        (lambda table: mrflow.concat([table, pl.DataFrame({"a": [1]})], how="horizontal"), "different heights"),
        (lambda table: table.shift().group_by_dynamic("day", every="1d").len(), "'day' has nulls"),
        (lambda table: table.group_by_dynamic("id", every="0i").len(), "every must not be zero"),
        (lambda table: table.reverse().rolling("id", period="1i").len(), "not sorted"),
        (lambda table: table.select((col("id") + 2**62).cum_sum()), "conversion from `i128` to `i64` failed"),
    ],
)
def test_invalid_rows_are_an_error(build_query, message):
    with pytest.raises(MrflowError, match=message):
        build_query(mrflow.from_frame(FRAME, 6)).collect()


def test_unsupported_uses_name_the_alternative():
    table = mrflow.from_frame(FRAME)
    with pytest.raises(AttributeError, match="--mrflow-scheduler"):
        table.remote()
    for tables in [table, table], [FRAME.lazy(), table]:
        with pytest.raises((TypeError, AttributeError), match=r"mrflow\.concat"):
            pl.concat(tables)
    with pytest.raises(UsageError, match="separator=';' is not supported"):
        table.sink_csv("out.csv", separator=";")


def test_sinks_write_one_file():
    table, expected = mrflow.from_frame(FRAME.drop("value", "day"), 3), FRAME.drop("value", "day")
    table.sink_parquet("a.data", compression="zstd")
    table.sink_csv(Path("b.data"))
    table.sink_ndjson("c.data")
    table.write("d.parquet")
    for actual in (
        pl.read_parquet("a.data"),
        pl.read_csv("b.data"),
        pl.read_ndjson("c.data"),
        pl.read_parquet("d.parquet"),
    ):
        assert_frame_equal(actual, expected)
    assert pq.read_metadata("a.data").row_group(0).column(0).compression == "ZSTD"


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("scan_csv", {"separator": ";", "schema_overrides": {"id": pl.Int8}, "try_parse_dates": True, "n_rows": 4}),
        ("scan_csv", {"separator": ";", "new_columns": ["key", *"bcd"], "schema_overrides": {"key": pl.String}}),
        ("scan_csv", {"separator": ";", "schema": dict(reversed(FRAME.schema.items())), "row_index_name": "row"}),
        (
            "scan_csv",
            {"separator": ";", "has_header": False, "skip_rows": 1, "schema_overrides": {"column_0": pl.Int8}},
        ),
        ("scan_csv", {"separator": ";", "has_header": False, "skip_rows": 1, "schema": FRAME.schema}),
        (
            "scan_csv",
            {
                "separator": ";",
                "with_column_names": lambda names: list(map(str.upper, names)),
                "infer_schema_length": 0,
            },
        ),
        ("scan_ndjson", {"schema_overrides": {"id": pl.UInt8}, "low_memory": True}),
        ("scan_ndjson", {"schema": {"group": pl.String}}),
        ("scan_parquet", {"n_rows": 2, "row_index_name": "row", "row_index_offset": 5}),
    ],
)
def test_scan_accepts_polars_options(function, options):
    FRAME.write_csv("scan_csv", separator=";")
    FRAME.write_ndjson("scan_ndjson")
    FRAME.write_parquet("scan_parquet")
    actual, expected = (getattr(module, function)(function, **options).collect() for module in (mrflow, pl))
    assert_frame_equal(actual, expected)


def test_head_reads_only_the_first_split(settings):
    settings(split_size="1kB")
    Path("rows.csv").write_text("id\n" + "1\n" * 5000 + "invalid\n")
    table = mrflow.scan_csv("rows.csv", types={"id": int})
    assert table.head(3).collect()["id"].to_list() == [1, 1, 1]
    with pytest.raises(MrflowError, match="invalid"):
        table.tail().collect()


def test_arrow_stream_is_computed_once_for_duckdb_and_pyarrow(capsys):
    table = mrflow.from_frame(FRAME, 1).inspect("computed")
    assert duckdb.sql("SELECT sum(id) FROM (SELECT * FROM query_table('table'))").fetchall() == [(21,)]
    assert_frame_equal(pl.DataFrame(pa.table(table)), FRAME)
    assert capsys.readouterr().out.count("computed") == 2


@pytest.mark.slow
def test_notebook_shows_progress_and_rows():
    cell = """
import luigi, mrflow, polars as pl
luigi.configuration.get_config().set("mrflow", "scheduler", "inline")
table = mrflow.from_frame(pl.DataFrame({"<b>": ["<i>", "<i>"]})).group_by("<b>").len()
display(table)
table.head()
"""
    manager, client = start_new_kernel()
    messages = []
    try:
        client.execute_interactive(cell, output_hook=lambda message: messages.append(message["content"]), timeout=60)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    pages = [message["data"]["text/html"] for message in messages if "data" in message]
    schema_page, rows_page = (page for page in pages if "<table" in page)
    assert "not computed yet" in schema_page and "&lt;b&gt;" in schema_page and "&lt;i&gt;" not in schema_page
    assert "&lt;i&gt;" in rows_page and "<td>2</td>" in rows_page
    assert any("<progress" in page for page in pages)
