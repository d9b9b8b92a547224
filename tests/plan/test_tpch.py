"""The TPC-H queries, as methods compared with Polars, and as SQL compared with DuckDB."""

import subprocess
import sys
from pathlib import Path

import duckdb
import luigi
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mrflow
from workflows import tpch_sql
from workflows.tpch import Query
from workflows.tpch_queries import QUERIES

SHUFFLED = 3, 5, 9, 13, 16, 18, 21  # The queries that also run with too little memory to broadcast.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Return a directory of TPC-H tables at scale factor 0.05, at which every query returns rows."""
    directory = tmp_path_factory.mktemp("tpch")
    generator = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.run([generator, "parquet", "-s", "0.05", f"--output-dir={directory}"], check=True, capture_output=True)
    return directory


@pytest.mark.parametrize(
    ("query_number", "memory"), [*((number, "256MB") for number in QUERIES), *((number, "2MB") for number in SHUFFLED)]
)
@pytest.mark.slow
def test_tpch_query_matches_polars(data, settings, query_number, memory):
    settings(memory=memory)
    expected = QUERIES[query_number](lambda name: pl.scan_parquet(data / f"{name}.parquet")).collect()
    assert luigi.build([Query(number=query_number, data=str(data))], local_scheduler=True)
    assert len(expected)
    assert_frame_equal(pl.read_parquet(f"output/tpch/q{query_number}/*.parquet"), expected, rel_tol=1e-9)


@pytest.mark.parametrize("query_number", range(1, 23))
@pytest.mark.slow
def test_tpch_sql_matches_duckdb(data, query_number):
    query, paths = tpch_sql.QUERIES[query_number], {path.stem: path for path in data.iterdir()}
    with duckdb.connect() as connection:
        for name, path in paths.items():
            connection.read_parquet(str(path)).create_view(name)
        expected = connection.sql(query).pl()
    tables = {name: mrflow.scan_parquet(path) for name, path in paths.items() if name in query}
    actual = mrflow.sql(query, **tables).collect()
    assert len(expected)
    numbers = pl.selectors.numeric().cast(pl.Float64)
    assert_frame_equal(actual.with_columns(numbers), expected.with_columns(numbers), rel_tol=1e-6)
