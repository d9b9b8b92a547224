"""Output ownership, concurrent publishing, and completeness checks on long dependency chains."""

import inspect
import multiprocessing
import sys
import threading
import time
from functools import partial
from pathlib import Path

import luigi
import msgspec
import pytest

import mrflow
from mrflow.driver.run_context import RunContext
from mrflow.filesystem.urls import parse_location
from mrflow.storage import lock
from mrflow.storage.metadata_files import save_document
from mrflow.tasks.flow_coroutine import Flow
from tests.helpers import (
    WordCountJob,
    build_and_get_error,
    build_and_read,
    build_task,
    make_job,
    read_part_files,
    write_file,
)
from tests.project import INLINE, wait_until


class UppercaseWords(WordCountJob):
    def mapper(self, line):
        yield line.upper(), 1


class SingleFileOutput(WordCountJob):
    def output(self):
        return luigi.LocalTarget("out.tsv")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (WordCountJob(), UppercaseWords()),
        (WordCountJob(), WordCountJob("other")),
        (SingleFileOutput(), SingleFileOutput("other")),
    ],
)
def test_replacing_output_of_other_task_requires_overwrite(first, second, settings):
    write_file("in", "a\n"), write_file("other", "b\n")
    build_task(first)
    message = build_and_get_error(second)
    assert f"belongs to {first}" in message and "--mrflow-overwrite" in message and 'replace="all"' in message
    assert first.complete()
    settings(overwrite="true")
    build_task(second)
    assert not first.complete()


BLOCKING_JOB_SOURCE = """
import os, time, mrflow
VERSION = 1
def wait_for_release(_):
    open(f"started-{VERSION}", "w").close()
    while VERSION == 1 and not os.path.exists("release"):
        time.sleep(0.02)
    return VERSION
class Publish(mrflow.Job):
    def output(self): return mrflow.DatasetTarget("out", "text")
    def flow(self): return mrflow.from_sequence([0]).map(wait_for_release)
"""


def test_older_run_does_not_overwrite_newer_output(project):
    project.write_file("jobs.py", BLOCKING_JOB_SOURCE)
    old_driver = project.start_python(*project.make_command("run", "Publish", *INLINE))
    wait_until(Path("started-1").exists)
    project.edit_file("jobs.py", "VERSION = 1", "VERSION = 2")
    project.run_mrflow("run", "Publish", *INLINE)
    project.write_file("release", "")
    assert "This run is out of date" in old_driver.communicate()[0] and old_driver.returncode == 1
    assert project.read_output_lines() == ["2"]


@pytest.mark.parametrize("target_type", ["directory", "file"])
def test_identical_concurrent_run_does_not_rewrite_output(target_type):
    class TwoPartitions(mrflow.Job):
        def output(self):
            return mrflow.DatasetTarget("out", "text") if target_type == "directory" else luigi.LocalTarget("out.txt")

        def flow(self):
            return mrflow.from_sequence(["a", "b"], 2)

    def get_file_versions():
        files = [path for path in [*Path().glob("out/*"), *Path().glob("out.txt")] if path.name != "_mrflow.json"]
        return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in files}

    task = build_task(TwoPartitions())
    before = get_file_versions()
    with RunContext.get_current().enter_scope():
        assert list(task.run()) == []  # Simulates a concurrent run that finds every step committed.
    assert before and get_file_versions() == before and task.complete()


PUBLISH_SCRIPT_SOURCE = """
import os, sys, time, luigi, mrflow
from mrflow.filesystem.local import LocalLocation
name, original_write = sys.argv[1], LocalLocation.write
def write_with_delay(self, data, **options):
    if self.name == "_counters.json":
        open(f"publishing-{name}", "w").close()
        deadline = time.time() + 3
        while name == "first" and time.time() < deadline and not os.path.exists("out/_SUCCESS"):
            time.sleep(0.01)
    original_write(self, data, **options)
LocalLocation.write = write_with_delay
class Publish(mrflow.Job):
    mrflow_settings = {"scheduler": "inline", "work_dir": f".{name}"}
    def output(self): return mrflow.DatasetTarget("out", "text")
    def flow(self): return mrflow.from_sequence([name] * len(name), len(name))
sys.exit(not luigi.build([Publish()], local_scheduler=True, log_level="ERROR"))
"""


def test_concurrent_publishers_are_serialized(project):
    project.write_file("publish.py", PUBLISH_SCRIPT_SOURCE)
    first_driver = project.start_python("publish.py", "first")
    wait_until(Path("publishing-first").exists)
    project.run_python("publish.py", "second")
    assert first_driver.wait() == 0
    assert list(mrflow.DatasetTarget("out", "text").read()) == ["second"] * 6 and len(read_part_files("out")) == 6


def acquire_lock_after_reading_lease(url, barrier, is_slower):
    has_waited = threading.Event()

    def is_expired_after_barrier(owner, is_expired=lock._is_lease_expired):
        if owner.host == "dead-host" and not has_waited.is_set():
            has_waited.set()
            barrier.wait()
            time.sleep(0.5 * is_slower)
        return is_expired(owner)

    lock._is_lease_expired = is_expired_after_barrier
    with lock.lock_directory(parse_location(url)):
        Path("critical-section").touch(exist_ok=False)
        time.sleep(1)
        Path("critical-section").unlink()


def test_expired_lease_is_acquired_by_one_publisher_at_a_time(s3):
    expired = msgspec.structs.replace(lock.OwnerProcess.from_pid(1), host="dead-host", heartbeat_time=0)
    save_document(parse_location(f"{s3.url}/out/{lock.LEASE_NAME}"), expired)
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(2)
    arguments = [(f"{s3.url}/out", barrier, is_slower) for is_slower in (False, True)]
    publishers = [context.Process(target=acquire_lock_after_reading_lease, args=args) for args in arguments]
    for publisher in publishers:
        publisher.start()
    assert [publisher.join() or publisher.exitcode for publisher in publishers] == [0, 0]


@pytest.mark.parametrize("task", [WordCountJob(), SingleFileOutput()])
def test_same_size_edit_of_output_is_detected_and_repaired(task):
    write_file("in", "a\n")
    build_task(task)
    part = next(Path().glob("out*/part-*"), Path("out.tsv"))
    original_bytes = part.read_bytes()
    part.touch()
    assert task.complete()
    part.write_bytes(original_bytes.replace(b"a", b"z"))
    assert not task.complete()
    build_task(task)
    assert part.read_bytes() == original_bytes


def test_deleted_input_does_not_mask_other_changes():
    write_file("a", "a\n"), write_file("b", "b\n")
    task = build_task(make_job(lambda: mrflow.read_text(["a", "b"]), requires=[mrflow.Files("a"), mrflow.Files("b")]))
    Path("a").unlink()
    assert task.complete()
    write_file("b", "new\n")
    assert not task.complete()


class Day(mrflow.Job):
    number = luigi.IntParameter()

    def requires(self):
        return Day(self.number - 1) if self.number else mrflow.Files("first")

    def output(self):
        return mrflow.DatasetTarget(f"days/{self.number}", "text")

    def flow(self):
        return mrflow.read_text(self.input())


@pytest.mark.slow
def test_long_chain_is_checked_without_recursion_in_linear_time(monkeypatch, request):
    request.addfinalizer(partial(sys.setrecursionlimit, sys.getrecursionlimit()))
    sys.setrecursionlimit(len(inspect.stack(0)) + 200)
    flows, original_advance = [], Flow.run_until_blocked
    monkeypatch.setattr(Flow, "run_until_blocked", lambda flow: flows.append(flow.job) or original_advance(flow))
    write_file("first", "a\n")
    assert build_and_read(Day(59)) == ["a"]
    assert len(flows) < 10 * 60
    write_file("first", "b\n")
    flows.clear()
    assert build_and_read(Day(59)) == ["b"]
    assert len(flows) < 10 * 60
