"""Tests of which reads are tracked as dependencies, and of which partitions they invalidate."""

import functools
import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import luigi
import pytest

import mrflow
from tests.helpers import (
    WordCountJob,
    build_and_get_error,
    build_and_list_computed,
    build_and_read,
    build_task,
    get_job_history,
    make_job,
    read_files,
    write_file,
)
from tests.project import INLINE, Project
from tests.servers import SECRET


def read_file(path):
    return Path(path).read_text()


def make_map_job(items, function, **options):
    """Return a job that maps `function` over `items`, with one partition per item."""
    return make_job(lambda: mrflow.from_sequence(items, len(items)).map(function), **options)


def test_only_partition_that_opened_changed_file_reruns():
    task = make_map_job([write_file(name, name) for name in "abc"], read_file)
    build_task(task)
    write_file("b", "new")
    assert build_and_list_computed(task) == {"map-1": [1]}
    assert list(task.output().read()) == ["a", "new", "c"]
    assert get_job_history(task).steps[0].entry.reason == "b changed"


def test_file_opened_only_by_reducer_does_not_invalidate_map_partitions():
    class ScaledCount(WordCountJob):
        def requires(self):
            return [mrflow.Files("in"), mrflow.Files("scale")]

        def read_input(self):
            return mrflow.read_text("in")

        def reducer(self, word, counts):
            yield word, sum(counts) * int(read_file(self.input()[1].path))

    write_file("in", "a\n"), write_file("scale", "1")
    build_task(ScaledCount())
    write_file("scale", "7")
    assert build_and_list_computed(ScaledCount()) == {"reduce-1": [0]}


def test_only_new_input_file_is_mapped_when_mapper_accesses_task_inputs(settings):
    class RateReadingCount(WordCountJob):
        def requires(self):
            return [mrflow.Files("in"), mrflow.Files("rate")]

        def read_input(self):
            return mrflow.read_text(self.input()[0])

        def init_mapper(self):
            self.rate = read_file(self.input()[1].path)

    settings(split_size=4)
    write_file("rate", "1"), [write_file(f"in/{number}", f"k{number}\n") for number in range(6)]
    build_task(RateReadingCount())
    write_file("in/z", "z\n")
    assert len(build_and_list_computed(RateReadingCount())["map-1"]) == 1


def test_required_file_that_is_also_a_source_is_tracked_when_opened():
    def flow():
        assert mrflow.read_text("rate").count()
        return mrflow.from_sequence(["etar"]).map(lambda name: read_file(name[::-1]))

    task = make_job(flow, requires=mrflow.Files(write_file("rate", "1")))
    build_task(task)
    write_file("rate", "2")
    assert build_and_read(task) == ["2"]


def test_unread_output_of_required_job_does_not_invalidate():
    class SplitOutputs(mrflow.Job):
        def output(self):
            return {name: mrflow.DatasetTarget(name, "text") for name in ("accepted", "rejected")}

        def flow(self):
            return {"accepted": mrflow.read_text("good"), "rejected": mrflow.read_text("bad")}

    write_file("good", "a\n"), write_file("bad", "b\n")
    task = build_task(
        make_job(lambda: mrflow.read(SplitOutputs().output()["accepted"]).map(str.upper), requires=SplitOutputs())
    )
    write_file("bad", "c\n")
    build_task(SplitOutputs())
    assert task.complete()


def test_required_s3_target_opened_by_mapper_is_tracked(s3):
    from luigi.contrib.s3 import S3Target

    url = f"{s3.url}/rate"

    class S3RateFile(luigi.ExternalTask):
        def output(self):
            return S3Target(url)

    class RateMapper(WordCountJob):
        def requires(self):
            return S3RateFile()

        def read_input(self):
            return mrflow.from_sequence(["a"])

        def mapper(self, line):
            yield self.input().open().read(), 1

    for rate in "12":
        s3.fs.pipe(url, rate.encode())
        assert build_and_read(RateMapper()) == [(rate, 1)]


def test_files_written_by_udf_do_not_invalidate():
    def write_side_outputs(number):
        with open("log", "a") as log:
            log.write("called\n")
        os.makedirs("created", exist_ok=True)
        with tempfile.TemporaryDirectory() as directory:
            subprocess.run(f"echo {number} > {directory}/n", shell=True, check=True)
            content = read_file(f"{directory}/n")
        with closing(sqlite3.connect("sink.db")) as sink, sink:
            sink.executescript("create table if not exists t (n); insert into t values (1)")
        return content + str(len(read_file("log")) > 0)

    task = build_task(make_map_job([1, 2, 3], write_side_outputs))
    assert read_file("log") == "called\n" * 3
    assert task.complete()


def test_mtime_change_and_project_move_do_not_invalidate(project, tmp_path_factory):
    project.write_file("rate", "1")
    project.write_file(
        "jobs.py",
        """
        import os, mrflow
        class RateJob(mrflow.Job):
            def output(self): return mrflow.DatasetTarget("out", "text")
            def flow(self): return mrflow.from_sequence([0]).map(lambda _: open(os.path.abspath("rate")).read())
        """,
    )
    project.run_mrflow("run", "RateJob", *INLINE)
    moved_project = Project(shutil.copytree(project.directory, tmp_path_factory.mktemp("destination") / "moved"))
    os.utime(moved_project.directory / "rate", (1, 1))
    assert moved_project.run_and_count_commits("RateJob", *INLINE) == {}
    moved_project.write_file("rate", "2")
    assert moved_project.run_and_count_commits("RateJob", *INLINE) == {"map": 1}


def test_untracked_files_and_variables_do_not_invalidate_until_tracked(settings, monkeypatch):
    settings(untracked="*_TOKEN, secrets/")
    monkeypatch.setenv("API_TOKEN", "1"), write_file("secrets/key", "1")
    task = build_task(make_map_job([0], lambda _: os.environ["API_TOKEN"] + read_file("secrets/key")))
    monkeypatch.setenv("API_TOKEN", "2"), write_file("secrets/key", "2")
    assert task.complete()
    settings(untracked="")
    assert build_and_read(task) == ["22"]


def test_environment_variable_value_is_not_stored_in_artifacts(monkeypatch):
    monkeypatch.setenv("PASSWORD", SECRET)
    build_task(make_map_job([0], lambda _: len(os.environ["PASSWORD"]) + len(subprocess.getoutput("echo $PASSWORD"))))
    artifact_bytes = b"".join(read_files(".").values())
    assert b"PASSWORD" in artifact_bytes and SECRET.encode() not in artifact_bytes


@functools.cache
def read_cached_rate():
    return read_file("rate")


def test_cache_populated_by_flow_is_cleared_when_its_file_changes():
    def flow():
        assert read_cached_rate()
        return mrflow.from_sequence([0, 1]).map(lambda _: read_cached_rate())

    task = make_job(flow)
    for rate in "12":
        write_file("rate", rate)
        assert build_and_read(task) == [rate, rate]


def test_output_uses_single_version_of_file_modified_during_run():
    def read_and_overwrite_rate(number):
        content = read_file("rate")
        if number == 1 and content == "old":
            subprocess.run(["sh"], input=b"printf new > rate", check=True)
        return content if number != 1 else "new"

    write_file("rate", "old")
    assert build_and_read(make_map_job([0, 1, 2], read_and_overwrite_rate)) == ["new"] * 3


def test_continuously_modified_file_fails_run_with_its_path():
    def read_and_append_clock(number):
        content = read_file("clock")
        subprocess.run(["sh"], input=b"echo >> clock", check=True)
        return content

    write_file("clock", "")
    message = build_and_get_error(make_map_job([1], read_and_append_clock))
    assert "clock changed while the job ran" in message and "--mrflow-untracked" in message


def test_persisted_dataset_is_recomputed_when_file_opened_by_udf_changes():
    dataset = mrflow.from_sequence([write_file("rate", "1")]).map(read_file).persist()
    assert dataset.collect() == ["1"]
    write_file("rate", "2")
    assert dataset.collect() == ["2"]


def test_unrelated_file_change_does_not_invalidate_persisted_sample():
    assert mrflow.read_text(write_file("unrelated", "a\n")).persist().count() == 1
    frequencies = mrflow.read_text("unrelated").frequencies()
    frequencies.collect()
    sample = mrflow.from_sequence(range(50)).map(lambda _: os.urandom(4)).persist()
    original_records = sample.collect()
    write_file("unrelated", "b\nc\n")
    assert sample.collect() == original_records and len(frequencies.collect()) == 2


@pytest.mark.parametrize("dependency_type", ["file", "variable"])
def test_reads_in_flow_are_tracked_after_action_artifacts_are_deleted(dependency_type, settings, monkeypatch):
    def flow():
        count = mrflow.from_sequence("ab").count()
        return mrflow.from_sequence([(count, read_file("rate") if dependency_type == "file" else os.environ["RATE"])])

    settings(keep_artifacts="false")
    task = make_job(flow)
    for rate in "12":
        write_file("rate", rate), monkeypatch.setenv("RATE", rate)
        assert build_and_read(task) == [(2, rate)]


def test_environment_mismatch_between_worker_and_driver_does_not_cause_rerun(settings, cluster, monkeypatch, caplog):
    settings(scheduler=cluster)
    monkeypatch.setenv("ONLY_IN_THE_DRIVER", "1")
    task = make_map_job([0, 1], lambda _: os.environ.get("ONLY_IN_THE_DRIVER"))
    assert build_and_read(task) == [None, None]
    assert (
        caplog.text.count("the workers and the driver have different states for the variable ONLY_IN_THE_DRIVER") == 1
    )
    shutil.rmtree("out")
    assert build_and_list_computed(task) == {}
