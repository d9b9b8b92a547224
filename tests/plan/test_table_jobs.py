"""Guarantees of Table jobs: resumption, recovery from corruption, deterministic output and invalidation."""

import shutil
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from tests.helpers import flip_bit, read_part_files
from tests.project import INLINE, wait_until

JOBS_SOURCE = """
import os
import time

import luigi
import polars as pl

import mrflow


def scale_column(column):
    return column * 2


def pause_if_requested(frame):
    if 777 in frame["user"] and os.getenv("MRFLOW_TEST_PAUSE"):
        open("paused", "w").close()
        time.sleep(60)
    return frame


class Spend(mrflow.Job):
    root = luigi.Parameter(default=".")
    mrflow_settings = {"memory": "100kB", "split_size": "50kB", "untracked": ["MRFLOW_TEST_PAUSE"]}

    def output(self):
        return mrflow.DatasetTarget(f"{self.root}/out", format="parquet")

    def flow(self):
        events = mrflow.scan_parquet(f"{self.root}/events.parquet")
        max_price = events.select(pl.col("price").max()).collect().item()
        scaled_price = pl.col("price").map_batches(scale_column, pl.Float64, is_elementwise=True)
        events = events.with_columns(scaled_price / max_price)
        spend = events.group_by("user").agg(pl.col("price").sum(), pl.len()).map_batches(pause_if_requested)
        return spend.join(mrflow.scan_csv(f"{self.root}/users.csv", types={"user": int}), on="user").sort("name")


class AllSpend(luigi.WrapperTask):
    def requires(self):
        return Spend(root="a"), Spend(root="b")
"""
ROW_INDICES = pl.int_range(10_000, eager=True)
EVENTS = pl.DataFrame({"user": ROW_INDICES * ROW_INDICES % 3989, "price": (ROW_INDICES % 1013) / 7})
USERS = pl.DataFrame({"user": range(3989), "name": [f"name {number * 7 % 3989}" for number in range(3989)]})
EVENTS[0, "user"] = 777


def write_inputs(directory):
    Path(directory).mkdir(exist_ok=True)
    EVENTS.write_parquet(f"{directory}/events.parquet", row_group_size=2000, compression="uncompressed")
    USERS.write_csv(f"{directory}/users.csv")


def check_output(directory="out", factor=2):
    spend = EVENTS.group_by("user").agg((pl.col("price") * factor / EVENTS["price"].max()).sum(), pl.len())
    assert_frame_equal(pl.read_parquet(f"{directory}/*.parquet"), spend.join(USERS, on="user").sort("name"))


@pytest.fixture
def project(project):
    project.write_file("jobs.py", JOBS_SOURCE)
    write_inputs(".")
    return project


def run_from_scratch(project, *arguments):
    """Delete the output and work directories, run `Spend` with `arguments`, and return its verified parts."""
    for directory in "out", ".mrflow":
        shutil.rmtree(directory, ignore_errors=True)
    project.run_mrflow("run", "Spend", *arguments)
    check_output()
    return read_part_files("out")


def test_parts_are_byte_identical_on_every_backend(project, cluster):
    backend_arguments = [("--mrflow-workers", 1), ("--mrflow-workers", 2), ("--mrflow-scheduler", cluster), INLINE]
    first_parts, *other_parts = [run_from_scratch(project, *arguments) for arguments in backend_arguments]
    assert other_parts == [first_parts] * 3


def test_killed_job_resumes(project):
    project.environment = {"MRFLOW_TEST_PAUSE": "1"}
    driver = project.start_python(*project.make_command("run", "Spend"))
    wait_until(Path("paused").exists)
    driver.kill()
    driver.communicate()
    wait_until(lambda: not project.list_processes())
    project.environment, commit_records_before = {}, project.read_commit_records()
    project.run_mrflow("run", "Spend")
    assert commit_records_before and commit_records_before.items() <= project.read_commit_records().items()
    assert read_part_files("out") == run_from_scratch(project)


def test_corrupt_blocks_are_recomputed(project):
    expected = run_from_scratch(project, *INLINE)
    shutil.rmtree("out")
    block_paths = [path for path in Path(".mrflow/steps").glob("**/*") if path.is_file() and path.suffix != ".json"]
    assert len(block_paths) > 10
    for index, path in enumerate(sorted(block_paths)):
        path.unlink() if index % 3 == 0 or not path.stat().st_size else flip_bit(path)
    assert project.run_and_count_commits("Spend", *INLINE)
    assert read_part_files("out") == expected


def test_editing_udf_in_expression_reruns_its_step(project):
    full_run_counts = project.run_and_count_commits("Spend", *INLINE)
    assert project.run_and_count_commits("Spend", *INLINE) == {}
    project.edit_file("jobs.py", "column * 2", "column * 3")
    assert 0 < project.run_and_count_commits("Spend", *INLINE)["map"] < full_run_counts["map"]
    check_output(factor=3)
    project.edit_file("jobs.py", "/ max_price", "/ max_price * 2")
    assert "reads 1 of 2 columns (price)" in project.run_mrflow("plan", "Spend", *INLINE)
    project.run_mrflow("run", "Spend", *INLINE)
    check_output(factor=6)


def test_luigi_workers_can_fork_when_flow_calls_collect(project):
    for directory in "ab":
        write_inputs(directory)
    for factor in 2, 3:  # In the second run, `complete()` loads a cached `collect()` result before Luigi forks.
        project.run_python("-m", "luigi", "--module", "jobs", "AllSpend", "--workers", "2", "--local-scheduler")
        check_output("a/out", factor)
        check_output("b/out", factor)
        project.edit_file("jobs.py", f"column * {factor}", f"column * {factor + 1}")


def test_inline_job_does_not_fork_after_it_resolves_a_schema(project):
    project.write_file("in.csv", "a\n1\n")
    project.write_file(
        "jobs.py",
        """
        import polars as pl
        import mrflow

        class Increment(mrflow.Job):
            def flow(self):
                return mrflow.scan_csv("in.csv", types={"a": int}).with_columns(b=pl.col("a") + 1)

            def output(self):
                return mrflow.DatasetTarget("out", "parquet")
        """,
    )
    project.run_python("-m", "mrflow", "run", "--module", "jobs", "Increment", *INLINE, "--workers", "2")
    assert pl.read_parquet(project.directory / "out/part-*").rows() == [(1, 2)]


def test_job_runs_with_input_output_and_work_dir_on_s3(project, s3):
    for name in "events.parquet", "users.csv":
        s3.fs.put(name, f"{s3.url}/{name}")
    project.run_mrflow("run", "Spend", "--root", s3.url, "--mrflow-work-dir", f"{s3.url}/work")
    s3.fs.get(f"{s3.url}/out", "out", recursive=True)
    check_output()
