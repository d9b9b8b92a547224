"""Time a sum by key over all daily files: from nothing, after each new day, and after a correction."""

import argparse
import operator
import shutil
import statistics
import tempfile
from pathlib import Path

import mrflow

POLARS_SCRIPT = """import polars as pl
pl.scan_parquet("lake").group_by("key").agg(pl.col("cents").sum()).sink_parquet("polars.parquet")"""
DUCKDB_SCRIPT = """import duckdb
duckdb.sql("SELECT key, sum(cents)::BIGINT FROM 'lake/*.parquet' GROUP BY key").write_parquet("duckdb.parquet")"""
# The rows of each file, for each job. There are half as many keys.
ROW_COUNTS = {"TableSum": 1_000_000, "DatasetSum": 100_000, "MapReduceSum": 100_000}
MEASURED_DAY_COUNT = 8


class TableSum(mrflow.Job):
    def output(self):
        return mrflow.DatasetTarget("out", "parquet")

    def flow(self):
        import polars as pl

        return mrflow.scan_parquet("lake").group_by("key").agg(pl.col("cents").sum())


class DatasetSum(mrflow.Job):
    def output(self):
        return mrflow.DatasetTarget("out", "tsv")

    def flow(self):
        return mrflow.read_parquet("lake").map(lambda row: (row["key"], row["cents"])).reduce_by_key(operator.add)


class MapReduceSum(mrflow.MapReduce):
    def requires(self):
        return mrflow.Files("lake")

    def output(self):
        return mrflow.DatasetTarget("out", "tsv")

    def read_input(self):
        return mrflow.read_parquet(self.input())

    def mapper(self, row):
        yield row["key"], row["cents"]

    def reducer(self, key, values):
        yield key, sum(values)

    combiner = reducer


def write_day(directory, day, row_count, seed=0):
    import numpy as np
    import polars as pl

    rng = np.random.default_rng([day, seed])
    frame = pl.DataFrame(
        {"key": rng.integers(0, row_count // 2, row_count), "cents": rng.integers(0, 10_000, row_count)}
    )
    frame.write_parquet(directory / "lake" / f"{day:04}.parquet", compression="snappy")


def measure_work_directory(directory):
    return sum(path.stat().st_size for path in (directory / ".mrflow").rglob("*") if path.is_file())


def time_job(job, directory, day_count):
    """Return the cells of one row of the table."""
    from tests.benchmarks.measure import build_mrflow_command, measure_process

    def run_job():
        return measure_process(build_mrflow_command("tests.benchmarks.daily", job), directory).seconds

    def time_new_days(first_day):
        for day in range(first_day, first_day + MEASURED_DAY_COUNT):
            write_day(directory, day, ROW_COUNTS[job])
            yield run_job()

    def run_from_nothing(last_day):
        for day in range(1, last_day + 1):
            write_day(directory, day, ROW_COUNTS[job])
        shutil.rmtree(directory / ".mrflow", ignore_errors=True)
        return run_job()

    (directory / "lake").mkdir()
    run_from_nothing(10)
    early_seconds = statistics.mean(time_new_days(11))
    first_seconds = run_from_nothing(day_count)
    late_seconds = statistics.mean(time_new_days(day_count + 1))
    write_day(directory, min(100, day_count), ROW_COUNTS[job], seed=1)
    correction_seconds = run_job()
    peers = [measure_process(["-c", script], directory).seconds for script in (POLARS_SCRIPT, DUCKDB_SCRIPT)]
    validate_output(directory)
    seconds = first_seconds, early_seconds, late_seconds, correction_seconds, *peers
    return [job, *(f"{value:.2f}" for value in seconds), f"{measure_work_directory(directory) / 1e6:.0f}"]


def validate_output(directory):
    import polars as pl

    parts = sorted((directory / "out").glob("part-*"))
    actual = (
        pl.read_parquet(parts)
        if parts[0].suffix == ".parquet"
        else pl.scan_csv(parts, has_header=False, separator="\t").collect()
    )
    if sorted(actual.rows()) != sorted(pl.read_parquet(directory / "polars.parquet").rows()):
        raise SystemExit("The output differs from that of Polars.")


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.daily", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(ROW_COUNTS), default=list(ROW_COUNTS))
    parser.add_argument("--days", type=int, default=365)
    options = parser.parse_args()
    titles = ["", "From nothing", "Day 11", f"Day {options.days + 1}", "Correction", "Polars", "DuckDB", "work_dir MB"]
    print(f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}")
    for job in options.jobs:
        with tempfile.TemporaryDirectory() as directory:
            print(f"| {' | '.join(time_job(job, Path(directory), options.days))} |", flush=True)


if __name__ == "__main__":
    main()
