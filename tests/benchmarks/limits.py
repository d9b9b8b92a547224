"""Whole-process memory, overhead and start-up time: `python -m tests.benchmarks.limits [NAME ...]`."""

import random
import shutil
import statistics
import sys
import tempfile
from operator import add
from pathlib import Path

import luigi

import mrflow
from tests.benchmarks.measure import build_mrflow_command, measure_process

VALUE_COUNT = 20_000_000


def create_single_key_dataset():
    return mrflow.from_sequence(range(VALUE_COUNT)).map(lambda number: ("key", number))


def create_small_dataset():
    return mrflow.from_sequence([("key", 1), ("other", 2)])


FLOWS = {
    "group_by_key": lambda: create_single_key_dataset().group_by_key().map_values(sum).values(),
    "cogroup": lambda: create_single_key_dataset().cogroup(create_small_dataset()).map(lambda row: sum(row[1][0])),
    "join": lambda: (
        create_single_key_dataset()
        .join(create_small_dataset())
        .map_partitions(lambda rows: [sum(row[1][0] for row in rows)])
    ),
    "join, on the right": lambda: (
        create_small_dataset()
        .join(create_single_key_dataset(), 1)
        .map_partitions(lambda rows: [sum(row[1][1] for row in rows)])
    ),
    "one record expands": lambda: (
        mrflow.from_sequence([VALUE_COUNT]).flat_map(range).key_by(bool).reduce_by_key(add).values()
    ),
    "many partitions": lambda: mrflow.from_sequence(range(200_000), 2000).key_by(int).reduce_by_key(add, 500).values(),
}


class Flow(mrflow.Job):
    name = luigi.Parameter()

    def output(self):
        return mrflow.DatasetTarget("out", format="text")

    def flow(self):
        return FLOWS[self.name]()


class Reducer(mrflow.MapReduce):
    output = Flow.output

    def read_input(self):
        return create_single_key_dataset()

    def reducer(self, key, values):
        yield sum(values)


def measure_job(directory, *arguments, module="tests.benchmarks.limits"):
    return measure_process(build_mrflow_command(module, *arguments), directory)


def consume_output_sum(directory):
    """Return the sum of the output in `directory`, and delete the output and the work directory."""
    total = sum(int(line) for part in directory.glob("out/part-*") for line in part.read_text().split())
    for name in "out", ".mrflow":
        shutil.rmtree(directory / name)
    return total


def measure_memory(directory):
    for name in [*list(FLOWS)[:-1], "MapReduce reducer"]:
        measurement = measure_job(
            directory, *(["Flow", "--name", name] if name in FLOWS else ["Reducer"]), "--mrflow-memory", "64MB"
        )
        assert consume_output_sum(directory) == VALUE_COUNT * (VALUE_COUNT - 1) // 2
        summary = f"{measurement.max_peak_rss / 1e6:.0f} MB, {measurement.seconds:.1f} s"
        yield f"20M values on one key, memory=64MB, {name}", summary


def measure_overhead(directory):
    measurement = measure_job(directory, "Flow", "--name", "many partitions")
    assert consume_output_sum(directory) == sum(range(200_000))
    summary = f"{measurement.seconds / 2.5:.1f} ms each, driver {measurement.root_peak_rss / 1e6:.0f} MB"
    yield "2,000 map and 500 reduce partitions", summary


def measure_noop_rerun(directory):
    for number in range(1000):
        (directory / f"{number}.txt").write_text(f"word{number} " * 1000)
    arguments = directory, "WordCount", "--source-path", "*.txt"
    times = [measure_job(*arguments, module="workflows.wordcount").seconds for _ in range(6)]
    yield "Rerun of a finished job of 1,000 files", f"{statistics.median(times[1:]):.2f} s"
    help_times = [measure_process(["-m", "mrflow", "--help"], directory).seconds for _ in range(5)]
    yield "mrflow --help", f"{statistics.median(help_times):.2f} s"


def measure_iterations(directory):
    rng = random.Random(0)
    (directory / "links").write_text("".join(f"{rng.randrange(50)} {rng.randrange(50)}\n" for _ in range(200)))
    for round_count in 20, 200:
        arguments = (
            "--source-path",
            "links",
            "--tolerance",
            0,
            "--mrflow-overwrite",
            "--most-rounds",
            round_count,
            "--mrflow-work-dir",
            f".{round_count}",
        )
        measurement = measure_job(directory, "PageRank", *arguments, module="workflows.pagerank")
        yield f"PageRank of 50 pages, {round_count} rounds", f"{measurement.seconds:.1f} s"


BENCHMARKS = {
    "memory": measure_memory,
    "overhead": measure_overhead,
    "finished": measure_noop_rerun,
    "loop": measure_iterations,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as directory:
            for label, summary in BENCHMARKS[name](Path(directory)):
                print(f"| {label} | {summary} |", flush=True)
