"""Reruns after new, appended, corrected and deleted input: what is computed, stored and published."""

import operator
import os
import random
import shutil
import time
from contextlib import suppress
from pathlib import Path

import luigi
import polars as pl
import pytest
from polars import col

import mrflow
from mrflow.commit.journal import Journal
from mrflow.filesystem.local import LocalLocation
from mrflow.filesystem.path import FileInfo
from mrflow.formats import splits
from mrflow.formats.file_listing import InputFile
from mrflow.formats.parquet import schema_cache
from mrflow.worker.attempt import Attempt
from tests.helpers import (
    WordCountJob,
    build_and_list_computed,
    build_task,
    get_job_history,
    make_job,
    read_framework_counters,
    read_part_files,
    write_file,
)


def sum_table():
    sales = mrflow.scan_csv("in", header=False, types=[str, float])
    return sales.group_by("column_1").agg(col("column_2").sum())


def sum_dataset():
    return mrflow.read_csv("in", header=False, types=[str, float]).reduce_by_key(operator.add)


JOB_FACTORIES = {
    "table": lambda: make_job(sum_table, format="parquet"),
    "dataset": lambda: make_job(sum_dataset, format="tsv"),
    "mapreduce": WordCountJob,
}


def write_days(rng, days):
    for day in days:
        write_file(f"in/{day:03}.csv", "".join(f"k{rng.randrange(3)},{rng.choice([0.1, 0.7])}\n" for _ in range(30)))


def measure_work_directory():
    return sum(path.stat().st_size for path in Path(".mrflow").rglob("*") if path.is_file())


@pytest.mark.parametrize("name", JOB_FACTORIES)
def test_new_file_reads_a_few_merged_blocks_and_correction_merges_one_path(settings, name):
    settings(split_size=250)
    rng, job = random.Random(0), JOB_FACTORIES[name]()
    write_days(rng, range(25))
    assert len(build_and_list_computed(job)["shuffle-1"]) == 3
    write_days(rng, [25])
    assert build_and_list_computed(job) == {"map-1": [25], "reduce-1": [0]}
    assert len(get_job_history(job).steps[2].output_commit_records) == 3 + 2
    write_days(rng, [9])
    assert build_and_list_computed(job) == {"map-1": [9], "shuffle-1": [1], "reduce-1": [0]}


def test_blocks_with_distinct_keys_are_not_merged():
    build_task(make_job(lambda: mrflow.from_sequence([(key, 1) for key in range(2000)], 20).reduce_by_key(max)))
    assert read_framework_counters("out")["MERGED_MAP_OUTPUTS"] == 0


def test_merging_stops_if_the_combiner_keeps_all_values():
    pairs = [(0, [os.urandom(500)]) for _ in range(40)]
    build_task(make_job(lambda: mrflow.from_sequence(pairs, 40).reduce_by_key(operator.add)))
    assert read_framework_counters("out")["MERGED_MAP_OUTPUTS"] == 16


class Interruption(KeyboardInterrupt):
    pass


@pytest.mark.parametrize(("seed", "name"), list(enumerate(JOB_FACTORIES)))
def test_random_changes_give_the_parts_and_counters_of_a_clean_run(settings, monkeypatch, seed, name):
    settings(split_size=250)
    rng, job, run_attempt = random.Random(seed), JOB_FACTORIES[name](), Attempt.run
    write_days(rng, range(18))

    def interrupt_randomly(attempt):
        record = run_attempt(attempt)
        if rng.random() < 0.3:  # Its files exist, but it is not committed.
            raise Interruption
        return record

    for day, change in enumerate(rng.sample(["add", "append", "correct", "delete"], 4), 18):
        path = rng.choice(sorted(Path("in").iterdir()))
        if change == "append":
            path.write_text(path.read_text() * 3)
        elif change == "delete":
            path.unlink()
        else:
            write_days(rng, [day if change == "add" else int(path.stem)])
        with monkeypatch.context() as patch, suppress(Interruption):
            patch.setattr(Attempt, "run", interrupt_randomly)
            mrflow.run(job)
        mrflow.run(job)
    incremental = read_part_files("out"), read_framework_counters("out")
    shutil.rmtree("out")
    mrflow.run(job, work_dir="clean")
    assert (read_part_files("out"), read_framework_counters("out")) == incremental


@pytest.mark.parametrize("read", [mrflow.read_text, mrflow.read_jsonl, mrflow.scan_text])
def test_append_reruns_only_the_last_split(settings, read):
    settings(split_size=1000)
    write_file("in", "123456\n" * 500)
    job = make_job(lambda: read("in"), format="jsonl")
    build_task(job)
    write_file("in", "123456\n" * 500 + "7\n")
    assert build_and_list_computed(job) == {"map-1": [3]}
    assert len(list(job.output().read())) == 501


@pytest.mark.parametrize("quote", ["", '"'])
def test_split_whose_last_record_is_long_depends_on_the_whole_file(settings, quote):
    settings(split_size=70_000)
    text = "a,b\n" + "1,2\n" * 17_000 + f"3,{quote}" + ("x\n" if quote else "xy") * 20_000
    job = make_job(lambda: mrflow.read_csv("in.csv").map(lambda row: row["b"][-3:]).distinct())
    for suffix in "old", "new":
        write_file("in.csv", f"{text}{suffix}{quote}\n")
        assert sorted(build_task(job).output().read()) == ["2", suffix]


def test_default_boundaries_of_a_large_file_stay_when_it_grows():
    def list_starts(size):
        file = InputFile(LocalLocation("/log"), FileInfo(size, ""))
        return [split.start for (split,) in splits.partition_files([file], lambda _: True, None, can_grow=True)]

    assert list_starts(42_000_000) == list_starts(42_001_000) == list_starts(47_000_000)[:-2]


def write_lake_day(day, cents):
    write_file(f"lake/day={day}/data.csv", f"id,cents\n1,0\n1,{cents}\n2,5\n")


def test_directory_that_a_filter_excludes_reruns_nothing():
    write_lake_day(1, 7), write_lake_day(2, 8)
    job = make_job(lambda: mrflow.scan_csv("lake").filter(day=1).group_by("id").len(), format="parquet")
    build_task(job)
    write_lake_day(3, 9)
    assert build_and_list_computed(job) == {}


def make_deduplication_job(path="out"):
    return make_job(
        lambda: mrflow.scan_csv("lake").unique(["day", "id"], keep="last"), path, "parquet", partition_by="day"
    )


def test_correction_recomputes_and_publishes_only_its_day():
    for day in range(2, 6):
        write_lake_day(day, 7)
    job = build_task(make_deduplication_job())
    before = {path: path.stat().st_ctime_ns for path in Path("out").glob("*/part-*")}
    write_lake_day(4, 9), write_lake_day(1, 9)
    assert build_and_list_computed(job) == {"reduce-1": [0, 3]}
    changed = [path.parent.name for path in Path("out").glob("*/part-*") if before.get(path) != path.stat().st_ctime_ns]
    assert sorted(changed) == ["day=1", "day=4"]
    assert mrflow.scan("out").filter(id=1).sort("day").collect()["cents"].to_list() == [9, 7, 7, 9, 7]


def test_unchanged_parts_are_not_uploaded_again(s3, monkeypatch):
    for day in range(3):
        write_lake_day(day, 7)
    job = build_task(make_deduplication_job(f"{s3.url}/out"))
    targets, copy_to = [], LocalLocation.copy_to
    monkeypatch.setattr(
        LocalLocation, "copy_to", lambda source, target: copy_to(source, targets.append(target) or target)
    )
    write_lake_day(1, 9)
    build_task(job)
    assert len(targets) == 1
    assert mrflow.scan(job.output()).select(col("cents").sum()).collect().item() == 7 + 9 + 7 + 3 * 5


def test_directories_with_equal_typed_values_are_one_group():
    write_lake_day("1", 7), write_lake_day("01", 8), write_lake_day("2", 9)
    counts = mrflow.scan_csv("lake", types={"day": int}).group_by("day").len()
    assert "one partition for each day" in counts.explain()
    assert sorted(counts.collect().rows()) == [(1, 6), (2, 3)]


def test_rerun_reads_no_footer_or_commit_record_of_the_history(settings, monkeypatch):
    settings(split_size="600B")
    monkeypatch.setattr(FileInfo, "has_stable_version", lambda *_: True)
    Path("in").mkdir()
    for day in range(41):
        pl.DataFrame({"key": [day % 2]}).write_parquet(f"in/{day:02}.parquet")
    Path("in/40.parquet").rename("new")
    job = make_job(lambda: mrflow.scan_parquet("in").group_by("key").len(), format="parquet")
    build_task(job)
    Path("new").rename("in/40.parquet")
    monkeypatch.setattr(schema_cache, "_serialized_schemas", {})
    reads = set()

    def spy_on(method):
        def record_read(location, *arguments, **options):
            reads.add(location.path)
            return method(location, *arguments, **options)

        return record_read

    for name in "open", "read":
        monkeypatch.setattr(LocalLocation, name, spy_on(getattr(LocalLocation, name)))
    mrflow.run(job)
    assert len({Path(path).name for path in reads if "/in/" in path}) <= 2  # The largest file gives the row count.
    assert len([path for path in reads if "/map-" in path and path.endswith(".receipt.json")]) <= 2


class Latest(mrflow.Job):
    day = luigi.IntParameter(default=0)
    path = luigi.Parameter(default="latest")

    def output(self):
        return mrflow.DatasetTarget(self.path, "parquet", replace="all")

    def flow(self):
        return mrflow.scan_text("in").unique()


@pytest.mark.parametrize("has_day_parameter", [False, True])
def test_work_directory_keeps_only_the_latest_two_runs(has_day_parameter):
    for day in range(8):
        write_file(f"in/{day}", "".join(f"{os.urandom(50).hex()}\n" for _ in range(300)))
        mrflow.run(Latest(day=day * has_day_parameter))
    assert len(list(Path(".mrflow").glob("steps/reduce-*/*.parquet"))) == 2
    incremental_bytes = measure_work_directory()
    shutil.rmtree(".mrflow"), shutil.rmtree("latest")
    mrflow.run(Latest())
    assert incremental_bytes < 2 * measure_work_directory()


def test_cleanup_keeps_what_another_job_needs_or_is_writing():
    write_file("in/0", "a\n")
    mrflow.run(Latest(path="other"))
    other_files = set(Path(".mrflow/steps").rglob("*.*"))
    for day in range(3):
        write_file("in/0", f"{day}\n")
        mrflow.run(Latest())
    assert other_files <= set(Path(".mrflow/steps").rglob("*.*"))
    history = get_job_history(Latest(path="other"))
    history.journal.state = "running"
    history.journal.write(history.root)
    uncommitted_block = Path(write_file(f".mrflow/{history.steps[0].entry.directory}/spill_0_a.data", ""))
    write_file("in/0", "b\n")
    mrflow.run(Latest())
    assert uncommitted_block.exists()


def test_retention_removes_old_artifacts_and_leaves_outputs_complete():
    write_file("in/0", "a\n")
    old_job = build_task(make_job(lambda: mrflow.read_text("in").distinct(), "old"))
    recent_job = build_task(make_job(lambda: mrflow.read_text("in").map(len).distinct(), "recent"))
    root = get_job_history(old_job).root
    journal = Journal.read(root, old_job.task_id)
    journal.end_time = time.time() - 31 * 86_400
    journal.write(root)
    mrflow.run(Latest(), retention="30d")
    assert {step.state for step in get_job_history(old_job).steps} == {"cleaned"}
    assert {step.state for step in get_job_history(recent_job).steps} == {"done"}
    assert old_job.complete()
    assert list(old_job.output().read()) == ["a"]
