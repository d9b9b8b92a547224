"""The inputs of the table jobs. Every engine takes the arguments `JOB OUTPUT INPUT...`."""

import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import polars as pl

from tests.benchmarks import data
from tests.benchmarks.tables import time_series

TEXT_INPUTS = {
    "word_count": ["words"],
    "sum_by_key": ["events"],
    "join": ["events", "users"],
    "skewed_join": ["skewed_events", "users"],
    "sort": ["lines"],
}


def ensure_job_inputs(job, directory, scale):
    if job in TEXT_INPUTS:
        return [data.ensure_input_file(directory, name, scale, 0) for name in TEXT_INPUTS[job]]
    if job in time_series.QUERIES:
        return [time_series.ensure_time_series(directory, scale)]
    if job.endswith("_decimal"):
        return [generate_tpch_tables(directory / f"tpch-{10 * scale:g}-decimal", 10 * scale)]
    tables = ensure_tpch_tables(directory, 10 * scale)
    return [ensure_small_files(tables) if job == "small_files" else tables]


def generate_tpch_tables(path, scale):
    if not path.exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        arguments = ["parquet", "-s", str(scale), f"--output-dir={path}.tmp"]
        subprocess.run([generator, *arguments], check=True, capture_output=True)
        Path(f"{path}.tmp").rename(path)
    return path


def ensure_small_files(tables):
    """Return a directory whose table `orders` has 10,000 files of 500 rows."""
    path = tables / "small"
    if not (path / "orders.parquet").exists():
        (path / "temp").mkdir(parents=True, exist_ok=True)
        orders = pl.scan_parquet(tables / "orders.parquet").head(5_000_000).collect()
        for index, frame in enumerate(orders.iter_slices(500)):
            frame.write_parquet(path / "temp" / f"{index:05}.parquet")
        (path / "temp").rename(path / "orders.parquet")
    return path


def ensure_tpch_tables(directory, scale):
    """Return the path of the TPC-H data for `scale`, with one subdirectory per table. Generate it if it is missing.

    Prices are rewritten as floats and strings as regular strings, because Dask is far slower on the generator's types.
    """
    final_path, temp_path, raw_path = (directory / f"tpch-{scale:g}{suffix}" for suffix in ("", ".tmp", ".raw"))
    if final_path.exists():
        return final_path
    shutil.rmtree(temp_path, ignore_errors=True)
    temp_path.mkdir(parents=True)
    for path in generate_tpch_tables(raw_path, scale).iterdir():
        table = duckdb.read_parquet(str(path))
        columns = [
            f"{name}::DOUBLE AS {name}" if dtype.id == "decimal" else name
            for name, dtype in zip(table.columns, table.types, strict=True)
        ]
        table.select(", ".join(columns)).write_parquet(str(temp_path / path.name), file_size_bytes="100MB")
    shutil.rmtree(raw_path)
    return temp_path.rename(final_path)
