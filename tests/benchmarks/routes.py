"""Sum by key through each API and from each input type: `python -m tests.benchmarks.routes [NAME ...]`.

Each route is a whole process on the same 6M rows. The first is the job that `tests.benchmarks` runs on every engine.
"""

import gzip
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from operator import add, itemgetter
from pathlib import Path

import luigi

import mrflow
from tests.benchmarks import data
from tests.benchmarks import functions as udfs
from tests.benchmarks.measure import build_mrflow_command, compute_output_digest, measure_process

COLUMNS = ["user", "time", "cents"]
PAIR_READERS = {
    "text": lambda path: mrflow.read_text(path).map(udfs.parse_user_cents),
    "csv": lambda path: mrflow.read_csv(path, types={"cents": int}).map(itemgetter("user", "cents")),
    "jsonl": lambda path: mrflow.read_jsonl(path).map(itemgetter("user", "cents")),
    "parquet": lambda path: mrflow.read_parquet(path, columns=["user", "cents"]).map(itemgetter("user", "cents")),
}


class Sum(mrflow.Job):
    source = luigi.Parameter()
    format = luigi.Parameter("text")

    def output(self):
        return mrflow.DatasetTarget("out", format="text")

    def flow(self):
        return PAIR_READERS[self.format](self.source).reduce_by_key(add).map(udfs.format_pair)


class SumClass(mrflow.MapReduce):
    source = luigi.Parameter()

    def requires(self):
        return mrflow.Files(self.source)

    def output(self):
        return mrflow.DatasetTarget("out", format="tsv")

    def mapper(self, line):
        yield udfs.parse_user_cents(line)

    def reducer(self, user, cents):
        yield user, sum(cents)


class SumCombined(SumClass):
    combiner = SumClass.reducer


def collect_without_job(source):
    Path("out").mkdir()
    with open("out/part-0", "w") as file:
        file.writelines(
            line + "\n" for line in PAIR_READERS["text"](source).reduce_by_key(add).map(udfs.format_pair).collect()
        )


def build_command(task, source, *arguments):
    return build_mrflow_command("tests.benchmarks.routes", task, "--source", source, *arguments)


def prepare_split_files(events, directory, file_count, opener=open, suffix=""):
    lines = events.read_bytes().splitlines(keepends=True)
    for file_index in range(file_count):
        with opener(directory / f"{file_index:05}.txt{suffix}", "wb") as file:
            file.write(b"".join(lines[file_index::file_count]))
    return build_command("Sum", directory)


def prepare_converted_file(events, directory, format):
    import duckdb  # Imported here to keep it out of the start-up time of the measured processes.

    path = directory / f"events.{format}"
    duckdb.read_csv(str(events), names=COLUMNS).query("rows", f"copy rows to '{path}'")
    return build_command("Sum", path, "--format", format)


def prepare_s3_input(events, directory, exit_stack):
    from tests import servers  # Imported here to keep pytest out of the start-up time of the measured processes.

    endpoint = f"http://127.0.0.1:{exit_stack.enter_context(servers.run_moto_server(directory)).port}"
    os.environ.update(servers.make_s3_environment(endpoint))
    bucket = servers.create_s3_bucket(endpoint)
    bucket.fs.put(str(events), source := f"{bucket.url}/events.txt")
    return lambda run_index: build_command("Sum", source, "--mrflow-work-dir", f"{bucket.url}/work-{run_index}")


def get_routes(events, exit_stack):
    """Return the setup function of each route, by name.

    A setup function takes an empty input directory, and returns a command or a function from a run index to a command.
    """
    collect_script = f"from tests.benchmarks.routes import collect_without_job; collect_without_job({str(events)!r})"
    return {
        "Job": lambda _: build_command("Sum", events),
        "MapReduce": lambda _: build_command("SumClass", events),
        "MapReduce with a combiner": lambda _: build_command("SumCombined", events),
        "Bare collect()": lambda _: ["-c", collect_script],
        "10,000 files": lambda directory: prepare_split_files(events, directory, 10_000),
        "8 gzip files": lambda directory: prepare_split_files(events, directory, 8, gzip.open, ".gz"),
        "CSV": lambda directory: prepare_converted_file(events, directory, "csv"),
        "JSON Lines": lambda directory: prepare_converted_file(events, directory, "jsonl"),
        "Parquet": lambda directory: prepare_converted_file(events, directory, "parquet"),
        "Input and artifacts on S3": lambda directory: prepare_s3_input(events, directory, exit_stack),
    }


def main():
    digests = set()
    with ExitStack() as exit_stack:

        def create_temp_directory():
            return Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))

        routes = get_routes(data.ensure_input_file(data.DEFAULT_DIRECTORY, "events", 1, 0), exit_stack)
        commands = {name: routes[name](create_temp_directory()) for name in sys.argv[1:] or routes}
        times = {name: [] for name in commands}
        # Runs are interleaved, so that variation in machine load affects all routes equally.
        for run_index in range(3):
            for name, command in commands.items():
                measurement = measure_process(
                    command(run_index) if callable(command) else command, directory := create_temp_directory()
                )
                times[name].append(measurement.seconds)
                digests.add(compute_output_digest(directory / "out"))
                if len(digests) > 1:
                    sys.exit(f"{name}: the output digest differs from that of an earlier run: {digests}")
    for name, seconds in times.items():
        print(f"| {name} | {statistics.median(seconds):.1f} |")


if __name__ == "__main__":
    main()
