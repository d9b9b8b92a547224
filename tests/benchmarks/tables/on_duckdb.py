"""The table jobs on DuckDB."""

import sys
from pathlib import Path

import duckdb

from tests.benchmarks.tables import sql
from workflows.tpch_sql import TABLE_NAMES

if __name__ == "__main__":
    job, output, *inputs = sys.argv[1:]
    Path(output).mkdir()
    connection, query = duckdb.connect(), sql.QUERIES[job].replace("explode(", "unnest(")
    if job.startswith("q"):
        for name in filter(query.__contains__, TABLE_NAMES):
            connection.read_parquet(f"{inputs[0]}/{name}.parquet/*.parquet").create_view(name)
    else:
        for name, path in sql.get_text_table_paths(job, inputs).items():
            connection.read_csv(path, header=False, sep=",", columns=sql.COLUMNS[name]).create_view(name)
    connection.sql(query).write_parquet(f"{output}/part-0.parquet")
