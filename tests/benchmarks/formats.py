"""Single-core reader and writer times, compared with a Python loop: `python -m tests.benchmarks.formats`.

Both implementations read all records, or write the same records from memory, with the garbage collector configured as
in a worker. Each time is the minimum of five runs.
"""

import csv
import json
import random
import tempfile
import time
from collections import deque
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mrflow.batch.row_batch import MAX_BATCH_RECORDS, RowBatch
from mrflow.filesystem.urls import parse_location
from mrflow.formats import create_reader, create_writer
from mrflow.formats.base import ReadOptions
from mrflow.formats.file_listing import list_files
from mrflow.formats.options import WriteOptions
from mrflow.formats.splits import Split
from mrflow.worker.attempt import defer_garbage_collection

rng = random.Random(0)
ROWS = [
    {
        "id": number,
        "user": f"user{rng.randrange(10**5)}",
        "price": rng.randrange(10**4) / 100,
        "note": rng.choice(["none", "see below", "small, red"]),
    }
    for number in range(200_000)
]
TUPLES = [tuple(row.values()) for row in ROWS]
LINES = [" ".join(map(str, row)) for row in TUPLES]


def write_csv(file):
    writer = csv.DictWriter(file, list(ROWS[0]))
    writer.writeheader()
    writer.writerows(ROWS)


def read_typed_csv(file):
    for row in csv.DictReader(file):
        row["id"], row["price"] = int(row["id"]), float(row["price"])
        yield row


WRITERS = {
    "text": (LINES, lambda file: file.writelines(line + "\n" for line in LINES)),
    "tsv": (TUPLES, lambda file: csv.writer(file, delimiter="\t").writerows(TUPLES)),
    "csv": (ROWS, write_csv),
    "jsonl": (ROWS, lambda file: file.writelines(json.dumps(row) + "\n" for row in ROWS)),
    "parquet": (ROWS, lambda file: pq.write_table(pa.Table.from_pylist(ROWS), file.name)),
}
READERS = {
    "text": ("text", {}, lambda file: (line.rstrip("\n") for line in file)),
    "tsv, no header": ("tsv", {"header": False}, lambda file: map(tuple, csv.reader(file, delimiter="\t"))),
    "csv": ("csv", {}, csv.DictReader),
    "csv, no header": ("csv", {"header": False}, lambda file: map(tuple, csv.reader(file))),
    "csv with types": ("csv", {"types": {"id": int, "price": float}}, read_typed_csv),
    "jsonl": ("jsonl", {}, lambda file: map(json.loads, file)),
    "parquet": (
        "parquet",
        {},
        lambda file: (row for batch in pq.ParquetFile(file.name).iter_batches(4096) for row in batch.to_pylist()),
    ),
}


def run_baseline(path, mode, process_file):
    with open(path, mode, newline="") as file:
        deque(process_file(file) or (), maxlen=0) if mode == "r" else process_file(file)


def write_with_mrflow(path, format, records):
    writer = create_writer(WriteOptions(format))
    batches = (
        RowBatch(records[start : start + MAX_BATCH_RECORDS]) for start in range(0, len(records), MAX_BATCH_RECORDS)
    )
    chunks = list(writer.coalesce_chunks(writer.encode_batch(batch, "") for batch in batches))
    with open(path, "wb") as file:
        writer.write(file, chunks[-1].columns, (chunk.data for chunk in chunks))


def read_with_mrflow(path, format, options):
    deque(
        create_reader(format, options).read_records(Split(*list_files(parse_location(path))), ReadOptions()), maxlen=0
    )


def compare_times(name, *calls):
    """Print a table row that compares `calls`: a (function, *arguments) tuple for mrflow, then one for the baseline."""
    times = [[], []]
    for _ in range(5):
        for samples, (function, *arguments) in zip(times, calls, strict=True):
            start_time = time.perf_counter()
            function(*arguments)
            samples.append((time.perf_counter() - start_time) / len(ROWS) * 1e9)
    mrflow_ns, baseline_ns = map(min, times)
    print(f"| {name} | {mrflow_ns:.0f} | {baseline_ns:.0f} | {baseline_ns / mrflow_ns:.1f}x |", flush=True)


if __name__ == "__main__":
    pa.set_cpu_count(1)
    print("| ns per record | mrflow | Plain loop | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory, defer_garbage_collection():
        for format, (records, baseline) in WRITERS.items():
            path = Path(directory, format)
            compare_times(
                f"write {format}", (write_with_mrflow, path, format, records), (run_baseline, path, "w", baseline)
            )
        for name, (format, options, baseline) in READERS.items():
            path = Path(directory, format)
            compare_times(
                f"read {name}", (read_with_mrflow, path, format, options), (run_baseline, path, "r", baseline)
            )
