"""`foreach` and `foreach_partition` sinks, and other `Dataset` methods that read or write."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import luigi
import pytest

import mrflow
from tests.helpers import build_and_get_error, build_and_list_computed, build_and_read, build_task, make_job, write_file
from tests.project import INLINE, wait_until

LOADER_SOURCE = """
import os, sqlite3, time, luigi, mrflow

def insert_numbers(numbers):
    rows = [(number,) for number in numbers]
    if rows[0] >= (40,) and os.environ.get("PAUSE"):
        time.sleep(600)
    with sqlite3.connect("numbers.db", timeout=60) as database:
        database.executemany("insert into numbers values (?)", rows)

class Load(mrflow.Job):
    mrflow_settings = {"untracked": "PAUSE"}

    def output(self):
        return luigi.LocalTarget("loaded")

    def flow(self):
        mrflow.from_sequence(range(80), 8).foreach_partition(insert_numbers)
"""


def execute_sql(sql):
    with closing(sqlite3.connect("numbers.db")) as database:
        return database.execute(sql).fetchall()


def test_killed_sink_does_not_resend_committed_partitions(project):
    execute_sql("create table numbers (n)")
    project.write_file("jobs.py", LOADER_SOURCE)
    project.environment = {"PAUSE": "1"}
    driver = project.start_python(*project.make_command("run", "Load"))
    wait_until(lambda: len(project.read_commit_records()) == 4)
    driver.kill()
    wait_until(lambda: not project.list_processes())
    project.environment = {}
    assert (
        project.run_and_count_commits("Load") == {"map": 4 + 1} and project.run_and_count_commits("Load", *INLINE) == {}
    )
    assert execute_sql("select count(*), count(distinct n) from numbers") == [(80, 80)]
    Path("loaded").unlink()
    project.run_mrflow("run", "Load", *INLINE)
    assert execute_sql("select count(*), count(distinct n) from numbers") == [(160, 80)]


def send_record(record):
    with open("sent", "a") as file:
        file.write(f"{record}\n")


class SinkJob(mrflow.Job):
    day = luigi.IntParameter()

    def output(self):
        return mrflow.FileTarget(f"done/{self.day}")

    def flow(self):
        mrflow.from_sequence([7]).foreach(send_record)


def test_sink_runs_once_per_job_and_not_in_complete():
    assert not SinkJob(1).complete() and not Path("sent").exists()
    build_task(SinkJob(1)), build_task(SinkJob(2)), build_task(SinkJob(1))
    assert Path("sent").read_text() == "7\n7\n" and Path("done/1").read_text() == ""


def test_map_partitions_returning_none_suggests_foreach_partition():
    message = build_and_get_error(make_job(lambda: mrflow.from_sequence([1]).map_partitions(lambda records: None)))
    assert "after 1 attempt " in message and "use foreach_partition" in message


def test_dataset_is_written_outside_job():
    mrflow.from_sequence([{"n": 1}]).write(target := mrflow.DatasetTarget("out", "jsonl"))
    mrflow.read(target).write(mrflow.FileTarget("one.csv"))
    assert Path("one.csv").read_text() == "n\n1\n"


def test_zip_rejects_unequal_lengths():
    with pytest.raises(mrflow.MrflowError, match="same length, but have 2 and 3"):
        mrflow.from_sequence("ab").zip(mrflow.from_sequence("abc")).collect()


def test_random_splits_stay_disjoint_when_one_is_recomputed():
    class RandomSplitJob(mrflow.Job):
        def output(self):
            return {name: mrflow.DatasetTarget(name, "records") for name in ("train", "test")}

        def flow(self):
            random_records = mrflow.from_sequence(range(200), 2).map(lambda _: os.urandom(8))
            return dict(zip(["train", "test"], random_records.random_split([3, 1]), strict=True))

    targets = build_task(RandomSplitJob()).output()
    original_records = {name: list(target.read()) for name, target in targets.items()}
    targets["test"].remove()
    for part in Path(".mrflow").glob("steps/*/part_*"):
        part.unlink()
    build_task(RandomSplitJob())
    assert {name: list(target.read()) for name, target in targets.items()} == original_records
    assert (
        len({*original_records["train"], *original_records["test"]}) == 200 and 25 < len(original_records["test"]) < 75
    )


def test_read_files_returns_one_record_per_file(settings):
    settings(split_size=20)
    for name in "abcdef":
        write_file(f"in/{name}", f"\ufeff{name}\r\nx")
    task = make_job(lambda: mrflow.read_files("in").map(lambda pair: (Path(pair[0]).name, pair[1])))
    assert build_and_read(task) == [(name, f"{name}\r\nx") for name in "abcdef"]
    write_file("in/c", "longer")
    assert len(build_and_list_computed(task)["map-1"]) == 1
    assert mrflow.read_files(write_file("a.gz", b"\xff"), binary=True).values().collect() == [b"\xff"]


def test_reverted_input_is_resent():
    class PriceSinkJob(SinkJob):
        def flow(self):
            mrflow.read_text("in").foreach(send_record)

    for price in "10", "99", "10":
        write_file("in", price)
        build_task(PriceSinkJob(1))
    assert Path("sent").read_text().split() == ["10", "99", "10"]


def test_foreach_rejects_coroutine_and_generator_functions():
    async def send_async(record):
        pass

    for function in send_async, lambda record: (yield record):
        with pytest.raises(mrflow.MrflowError, match="does nothing"):
            mrflow.from_sequence([1]).foreach(function)


def read_sent_records():
    return sorted(Path("sent").read_text().split())


def persist_and_count(lines):
    assert lines.persist().count()
    return lines


SINK_INPUTS = {
    "files": lambda: mrflow.read_text("logs/*.txt"),
    "coalesce": lambda: mrflow.read_text("logs/*.txt").map(str).coalesce(1),
    "persist": lambda: persist_and_count(mrflow.read_text("logs/*.txt").map(str)),
    "union": lambda: mrflow.from_sequence([]).union(*map(mrflow.read_text, sorted(Path("logs").iterdir()))),
    "union of closures": lambda: mrflow.from_sequence([]).union(
        *[mrflow.read_text(path).map(lambda line, path=path: line) for path in sorted(Path("logs").iterdir())]
    ),
    "table": lambda: mrflow.scan_text("logs/*.txt").drop_nulls().rows().map(lambda row: row["line"]),
}


@pytest.mark.parametrize("keep_artifacts", [True, False])
@pytest.mark.parametrize("input_name", SINK_INPUTS)
@pytest.mark.slow
def test_unchanged_file_is_not_resent(input_name, keep_artifacts, settings):
    class Load(SinkJob):
        def flow(self):
            SINK_INPUTS[input_name]().foreach(send_record)

    settings(keep_artifacts=keep_artifacts)
    for file_name, text in ("m", "m"), ("z", "z"), ("a", "a"), ("m", "corrected"), ("m", "m"):
        write_file(f"logs/{file_name}.txt", text)
        build_task(Load(1))
    assert read_sent_records() == ["a", "corrected", "m", "m", "z"]
    Path("done/1").unlink()
    build_task(Load(1))
    assert len(read_sent_records()) == 8


def test_loop_over_files_sends_each_file_once():
    class Load(SinkJob):
        def flow(self):
            for path in sorted(Path("logs").iterdir()):
                mrflow.read_text(path).foreach(send_record)

    for name in "mza":
        write_file(f"logs/{name}", name)
        build_task(Load(1))
    assert read_sent_records() == ["a", "m", "z"]


def test_new_column_does_not_resend_other_files():
    class Load(SinkJob):
        def flow(self):
            mrflow.scan_csv("logs/*.csv").select("id").rows().map(lambda row: row["id"]).foreach(send_record)

    for name, text in ("a", "id\na\n"), ("b", "id,extra\nb,x\n"):
        write_file(f"logs/{name}.csv", text)
        build_task(Load(1))
    assert read_sent_records() == ["a", "b"]


def test_sink_reruns_when_read_only_database_changes():
    class Load(SinkJob):
        def flow(self):
            mrflow.from_sequence([0]).map(lambda _: execute_sql("select n from numbers")[0][0]).foreach(send_record)

    for number in 1, 2:
        execute_sql("drop table if exists numbers"), execute_sql(f"create table numbers as select {number} as n")
        build_task(Load(1))
    assert read_sent_records() == ["1", "2"]


def test_input_reverted_after_failed_run_is_resent(settings):
    def send_then_fail(line):
        send_record(line)
        assert line != "99"

    class PriceSinkJob(SinkJob):
        def flow(self):
            mrflow.read_text("in").foreach(send_then_fail)

    settings(retries=0)
    write_file("in", "10"), build_task(PriceSinkJob(1))
    write_file("in", "99"), build_and_get_error(PriceSinkJob(1))
    write_file("in", "10"), build_task(PriceSinkJob(1))
    assert Path("sent").read_text().split() == ["10", "99", "10"]
