"""Time each table job as a whole process on each engine, and check that the outputs are equal."""

import argparse
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

import polars as pl

from tests.benchmarks import data
from tests.benchmarks.measure import build_mrflow_command, measure_process
from tests.benchmarks.tables import other_queries, time_series
from tests.benchmarks.tables.inputs import ensure_job_inputs

JOBS = ["word_count", "sum_by_key", "join", "sort", *(f"q{number}" for number in range(1, 23))]
DASK_JOBS = [*JOBS[:4], "skewed_join", "q1", "q3", "q5", "q9", "q13", "q18", "q21", *time_series.QUERIES]
ENGINES = ["mrflow", "mrflow_sql", "dask", "spark", "sail", "polars", "duckdb"]


def build_command(engine, job, inputs):
    module = f"tests.benchmarks.tables.on_{engine.removesuffix('_sql')}"
    if engine.startswith("mrflow"):
        return build_mrflow_command(
            module,
            "Query" if engine == "mrflow" else "SqlQuery",
            "--name",
            job,
            "--inputs",
            json.dumps(list(map(str, inputs))),
        )
    return ["-m", module, job, "out", *inputs]


def has_job(engine, job):
    if job in other_queries.QUERIES:
        return engine in ("mrflow", "polars")
    if job in time_series.QUERIES:
        return engine in ("mrflow", "polars", "dask")
    return job in DASK_JOBS if engine == "dask" else engine not in ("sail", "mrflow_sql") or job.startswith("q")


def compute_checksums(directory, job):
    """Return the row count and column sums of the output in `directory`. If `job` sorts, weight rows by their index."""
    table = pl.scan_parquet(paths) if (paths := sorted(directory.glob("*.parquet"))) else pl.LazyFrame()
    if table.head(1).collect().is_empty():  # Some engines write no file for an empty result.
        return (0,)
    weight = pl.int_range(pl.len()) + 1 if job == "sort" or job.startswith("q") else 1
    sums = [pl.len().alias("rows")]
    for name, dtype in table.collect_schema().items():
        column = pl.col(name).cast(pl.Date) if dtype.is_temporal() else pl.col(name)
        numeric_column = (
            column.hash() % 1009 if dtype == pl.String else column.to_physical() if dtype.is_temporal() else column
        )
        sums.append((numeric_column.cast(pl.Float64) * weight).sum())
    return table.select(sums).collect().row(0)


def time_job(job, options):
    """Return each engine's measurements for `job`.

    Runs are interleaved, so that variation in machine load affects all engines equally.
    """
    inputs = ensure_job_inputs(job, options.data, options.scale)
    runs, expected = {engine: [] for engine in options.engines if has_job(engine, job)}, None
    for run_index in range(options.runs):
        for engine in [name for name in runs if run_index == 0 or name not in options.once]:
            with tempfile.TemporaryDirectory(dir=options.data) as directory:
                python = options.sail_python if engine == "sail" else sys.executable
                runs[engine].append(measure_process(build_command(engine, job, inputs), directory, python))
                actual = compute_checksums(Path(directory, "out"), job)
            expected = expected or actual
            if not all(math.isclose(left, right) for left, right in zip(actual, expected, strict=True)):
                raise SystemExit(f"{job}: checksums differ: {engine} has {actual}, {options.engines[0]} has {expected}")
    return runs


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.tables", description=__doc__)
    parser.add_argument(
        "--jobs", nargs="+", choices=[*JOBS, "skewed_join", *other_queries.QUERIES, *time_series.QUERIES], default=JOBS
    )
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["mrflow", "dask", "polars"])
    parser.add_argument("--sail-python", default=sys.executable, help="a Python with pysail and pyspark-client 4.2")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--once", nargs="+", choices=ENGINES, default=[], help="engines to run only once")
    parser.add_argument("--scale", type=float, default=1, help="1 is TPC-H at scale 10")
    parser.add_argument("--data", type=Path, default=data.DEFAULT_DIRECTORY)
    options = parser.parse_args()
    print("Median seconds (ratio to the first engine), and the peak RSS of the largest process in MB.\n")
    print(f"| | {' | '.join(options.engines)} |\n|{'---|' * (len(options.engines) + 1)}")
    ratios = {engine: [] for engine in options.engines}
    for job in options.jobs:
        runs, cells = time_job(job, options), []
        seconds = {engine: statistics.median(run.seconds for run in runs[engine]) for engine in runs}
        for engine in options.engines:
            if engine not in runs:
                cells.append("")
                continue
            ratios[engine].append(seconds[engine] / seconds[options.engines[0]])
            peak_rss = max(run.max_peak_rss for run in runs[engine])
            cells.append(f"{seconds[engine]:.2f} ({ratios[engine][-1]:.2f}x), {peak_rss / 1e6:.0f} MB")
        print(f"| {job} | {' | '.join(cells)} |", flush=True)
    mean_cells = [f"{statistics.geometric_mean(engine_ratios or [math.nan]):.2f}x" for engine_ratios in ratios.values()]
    print(f"| Geometric mean | {' | '.join(mean_cells)} |")


main()
