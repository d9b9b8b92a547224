"""The size and number of part files, and single-file outputs."""

import random
from pathlib import Path

import luigi
import pandas as pd
import polars as pl
import pytest

import mrflow
from tests.helpers import build_and_read, build_task, make_job, read_part_files

rng = random.Random(0)
ROWS = [{"n": number, "text": rng.randbytes(20).hex()} for number in range(6000)]


@pytest.mark.parametrize("partitions", [1, 40])
@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "records"])
@pytest.mark.slow
def test_part_sizes_approximate_part_size_option(format, partitions, as_table):
    def flow():
        return mrflow.from_frame(pl.DataFrame(ROWS), partitions) if as_table else mrflow.from_sequence(ROWS, partitions)

    assert [row["text"] for row in build_and_read(make_job(flow, format=format, part_size="50kB"))] == [
        row["text"] for row in ROWS
    ]
    part_files = read_part_files("out")
    assert sorted(part_files) == [f"part-{number:05}.{format}" for number in range(len(part_files))]
    *sizes, last_size = (len(part_files[name]) for name in sorted(part_files))
    assert len(sizes) > 2 and min(sizes) > 25_000 and max(*sizes, last_size) < 85_000


def test_hive_directory_has_one_part_per_partition_under_low_memory(settings):
    settings(memory="64kB")
    rows = [row | {"k": row["n"] % 3} for row in ROWS]
    actual = build_and_read(make_job(lambda: mrflow.from_sequence(rows, 1), format="parquet", partition_by="k"))
    assert actual == sorted(rows, key=lambda row: row["k"]) and len(read_part_files("out")) == 3


def write_to_target(target, make_dataset):
    class SingleFileJob(mrflow.Job):
        def output(self):
            return target

        def flow(self):
            return make_dataset()

    build_task(SingleFileJob())


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    ("target", "read_frame"),
    [
        (luigi.LocalTarget("a.csv"), pd.read_csv),
        (luigi.LocalTarget("a.parquet"), pd.read_parquet),
        (luigi.LocalTarget("a.csv.gz", luigi.format.Gzip), pd.read_csv),
        (mrflow.FileTarget("a.jsonl.gz"), lambda path: pd.read_json(path, lines=True)),
        (mrflow.FileTarget("export", format="csv", schema={"n": int, "text": str}), pd.read_csv),
    ],
    ids=lambda parameter: getattr(parameter, "path", ""),
)
def test_single_file_output_is_readable_by_pandas(target, read_frame, as_table):
    rows = ROWS[:5]
    write_to_target(
        target, lambda: mrflow.from_frame(pl.DataFrame(rows), 7) if as_table else mrflow.from_sequence(rows, 7)
    )
    assert read_frame(target.path).to_dict("records") == rows


def test_strings_are_written_to_single_file_as_lines():
    write_to_target(luigi.LocalTarget("a.csv"), lambda: mrflow.from_sequence(["a,b", "1,2"]))
    assert Path("a.csv").read_text() == "a,b\n1,2\n"
