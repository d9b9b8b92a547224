"""Time scans of Delta and Iceberg tables against the same files as Parquet, and a merge against that of deltalake."""

import argparse
import os
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from deltalake import write_deltalake
from pyiceberg.catalog.sql import SqlCatalog

from tests.benchmarks.measure import measure_process

FILE_ROW_COUNT = 2_000_000
CHANGE_COUNT = 1_000_000
SCAN_SCRIPT = """import glob, mrflow, polars as pl
mrflow.{}.group_by("shop").agg(pl.col("cents").sum()).collect()"""
SCANS = {
    "scan_parquet": "scan_parquet(glob.glob('files/*'))",
    "scan_delta": "scan_delta('delta')",
    "scan_iceberg": "scan_iceberg(max(glob.glob('warehouse/*/*/metadata/*.json')))",
}
MERGES = {
    "mrflow's merge": """import mrflow
mrflow.scan_parquet("changes.parquet").write(mrflow.DeltaTarget("copy", "merge", keys="id"))""",
    "deltalake's merge": """import deltalake, pyarrow.parquet as pq
changes = pq.read_table("changes.parquet")
merger = deltalake.DeltaTable("copy").merge(changes, "t.id = s.id", "s", "t", streamed_exec=False)
merger.when_matched_update_all().when_not_matched_insert_all().execute()""",
}


def make_rows(ids):
    rng = np.random.default_rng(ids[0])
    return pl.DataFrame({"id": ids, "shop": rng.integers(0, 1000, len(ids)), "cents": rng.integers(0, 10**6, len(ids))})


def write_tables(directory, row_count):
    for start in range(0, row_count, FILE_ROW_COUNT):
        write_deltalake(directory / "delta", make_rows(np.arange(start, start + FILE_ROW_COUNT)), mode="append")
    (directory / "files").mkdir()
    for path in (directory / "delta").glob("*.parquet"):
        (directory / "files" / path.name).hardlink_to(path)
    recent_ids = np.random.default_rng(0).choice(4 * CHANGE_COUNT, CHANGE_COUNT, replace=False)
    (changes := make_rows(row_count - 3 * CHANGE_COUNT + recent_ids)).write_parquet(directory / "changes.parquet")
    catalog = SqlCatalog("benchmark", uri="sqlite://", warehouse=f"{directory}/warehouse")
    catalog.create_namespace("sales")
    catalog.create_table("sales.orders", changes.to_arrow().schema).add_files(list(map(str, directory.glob("files/*"))))


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.lakehouse", description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    print("| | Seconds | Peak MB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        write_tables(directory := Path(name), options.rows)
        scripts = {label: SCAN_SCRIPT.format(scan) for label, scan in SCANS.items()} | MERGES
        runs_by_label = {label: [] for label in scripts}
        for label in list(scripts) * options.runs:  # Interleaved, so that machine load affects all equally.
            shutil.rmtree(directory / ".mrflow", ignore_errors=True)
            shutil.rmtree(directory / "copy", ignore_errors=True)
            shutil.copytree(directory / "delta", directory / "copy", copy_function=os.link)
            runs_by_label[label].append(measure_process(["-c", scripts[label]], directory))
    for label, runs in runs_by_label.items():
        seconds = statistics.median(run.seconds for run in runs)
        print(f"| {label} | {seconds:.2f} | {max(run.max_peak_rss for run in runs) / 1e6:.0f} |")


if __name__ == "__main__":
    main()
