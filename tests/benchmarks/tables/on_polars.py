"""The table jobs on standalone Polars, which materializes no intermediate results."""

import sys
from pathlib import Path

import polars as pl

from tests.benchmarks.tables.queries import build_query


class PolarsScanner:
    scan_parquet = staticmethod(pl.scan_parquet)

    @staticmethod
    def scan_text(path):
        return pl.scan_csv(path, has_header=False, schema={"line": pl.String}, quote_char=None)

    @staticmethod
    def scan_csv(path, schema):
        return pl.scan_csv(path, has_header=False, schema=schema)


if __name__ == "__main__":
    job, output, *inputs = sys.argv[1:]
    Path(output).mkdir()
    build_query(job, PolarsScanner, inputs).sink_parquet(f"{output}/part-0.parquet", compression="snappy")
