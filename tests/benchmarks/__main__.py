"""Time each job as a whole process on each engine, and check that the outputs are equal."""

import argparse
import json
import shutil
import statistics
import tempfile
from pathlib import Path

from tests.benchmarks import data
from tests.benchmarks.chart import render_chart
from tests.benchmarks.measure import build_mrflow_command, compute_output_digest, measure_process

# For each row of the results table: the job name and the input names.
ROWS = {
    "one_line": ("word_count", ["one_line"]),
    "word_count_class": ("word_count", ["words"]),
    "word_count": ("word_count", ["words"]),
    "prose_class": ("word_count", ["prose"]),
    "prose": ("word_count", ["prose"]),
    "tuple_counts": ("tuple_counts", ["visits"]),
    "word_pairs": ("word_pairs", ["prose"]),
    "nested_dicts": ("nested_dicts", ["orders", "customers"]),
    "pagerank": ("pagerank", ["edges"]),
    "sum_by_key": ("sum_by_key", ["events"]),
    "group_by_key": ("group_by_key", ["events"]),
    "sort": ("sort", ["lines"]),
    "join": ("join", ["events", "users"]),
    "skewed_join": ("join", ["skewed_events", "users"]),
}
ENGINES = ["mrflow", "pyspark", "bag", "loop", "duckdb"]
# dask.bag has no sort, and the SQL query tokenizes real text differently from `str.split`.
UNSUPPORTED_CASES = {("bag", "sort"), ("duckdb", "prose_class"), ("duckdb", "prose")}
UNSUPPORTED_CASES |= {(engine, row) for engine in ENGINES[2:] for row in ("word_pairs", "nested_dicts")}


def build_command(engine, row, inputs):
    job = ROWS[row][0]
    if engine != "mrflow":
        return ["-m", f"tests.benchmarks.on_{engine}", job, "out", *inputs]
    task = ["WordCountClass"] if row in ("one_line", "word_count_class", "prose_class") else ["Flow", "--name", job]
    paths = ["--inputs", json.dumps(list(map(str, inputs))), "--output-path", "out"]
    return build_mrflow_command("tests.benchmarks.on_mrflow", *task, *paths)


def measure_benchmark_run(engine, row, inputs, options):
    """Return the measurement of one run, and its output digest (False if there is only one engine)."""
    directory = Path(tempfile.mkdtemp(dir=options.data))
    try:
        measurement = measure_process(build_command(engine, row, inputs), directory)
        return measurement, len(options.engines) > 1 and compute_output_digest(directory / "out", ordered=row == "sort")
    finally:
        shutil.rmtree(directory)


def time_row(row, options, cached_runs):
    """Return each engine's median seconds and peak RSS for `row`.

    Runs are interleaved, so that variation in machine load affects all engines equally. `cached_runs` maps a command to
    its last result, which is reused for the engines in `options.once`.
    """
    inputs = [data.ensure_input_file(options.data, name, options.scale, options.seed) for name in ROWS[row][1]]
    runs = {engine: [] for engine in options.engines if (engine, row) not in UNSUPPORTED_CASES}
    digests = {}
    for run_index in range(options.runs):
        for engine, measurements in runs.items():
            key = tuple(build_command(engine, row, inputs))
            if key not in cached_runs or engine not in options.once:
                cached_runs[key] = measure_benchmark_run(engine, row, inputs, options)
            measurements.append(cached_runs[key][0])
            digests[engine, run_index] = cached_runs[key][1]
    if len(set(digests.values())) > 1:
        raise SystemExit(f"{row}: output digests differ by (engine, run index): {digests}")
    return {
        engine: (statistics.median(run.seconds for run in measurements), max(run.max_peak_rss for run in measurements))
        for engine, measurements in runs.items()
    }


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS)[:-1])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--once", nargs="+", choices=ENGINES, default=[], help="engines to run only once")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, default=data.DEFAULT_DIRECTORY)
    parser.add_argument("--chart", type=Path, help="also write a bar chart of the times to this SVG file")
    options = parser.parse_args()
    print("Median seconds (ratio to mrflow), and the peak RSS of the largest process in MB.\n")
    print(f"| | {' | '.join(options.engines)} |\n|{'---|' * (len(options.engines) + 1)}")
    results, cached_runs = {}, {}
    for row in options.rows:
        results[row] = row_results = time_row(row, options, cached_runs)
        cells = dict.fromkeys(options.engines, "")
        for engine, (seconds, peak_rss) in row_results.items():
            ratio = (
                f" ({seconds / row_results['mrflow'][0]:.1f}x)"
                if engine != "mrflow" and "mrflow" in row_results
                else ""
            )
            cells[engine] = f"{seconds:.2f}{ratio}, {peak_rss / 1e6:.0f} MB"
        print(f"| {row} | {' | '.join(cells.values())} |", flush=True)
    if options.chart:
        options.chart.write_text(render_chart(results))


main()
