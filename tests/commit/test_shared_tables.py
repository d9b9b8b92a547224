import os
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

import fsspec
import luigi
import polars as pl
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import mrflow
from mrflow.filesystem.path import Location
from tests.driver.crashing import FAULT_INJECTOR, SimulatedCrash
from tests.helpers import (
    build_and_get_error,
    build_and_list_computed,
    build_task,
    make_job,
    read_part_files,
    write_file,
)


class Load(mrflow.Job):
    name = luigi.Parameter()
    table = luigi.Parameter(default="table")

    def output(self):
        return mrflow.DatasetTarget(self.table, "parquet", partition_by="day", replace="partitions")

    def flow(self):
        return mrflow.read_jsonl(f"{self.name}.jsonl")


def make_load_task(name, table="table", **values_by_day):
    """Write an input file with one row per item of `values_by_day`, and return the Load task for it."""
    write_file(f"{name}.jsonl", "".join(f'{{"day": "{day}", "n": {n}}}\n' for day, n in values_by_day.items()))
    return Load(name, table)


def read_rows(paths="table"):
    return sorted((row["day"], row["n"]) for row in mrflow.read_parquet(paths).collect())


def test_completeness_is_tracked_per_task():
    first, second, empty = (
        build_task(make_load_task("a", mon=1, tue=2)),
        build_task(make_load_task("b", wed=3)),
        build_task(make_load_task("c")),
    )
    assert read_rows() == [("mon", 1), ("tue", 2), ("wed", 3)] and Path("table/_SUCCESS").exists()
    assert [task.counters()["framework"]["MAP_INPUT_RECORDS"] for task in (first, second, empty)] == [2, 1, 0]
    make_load_task("a", mon=5, thu=6)
    assert not first.complete() and second.complete() and empty.complete()
    assert (
        build_and_list_computed(first)
        and read_rows() == [("mon", 5), ("thu", 6), ("wed", 3)]
        and not Path("table/day=tue").exists()
    )
    assert mrflow.read([first.output(), second.output()]).count() == len(list(first.output().read())) == 3
    shutil.rmtree("table/day=thu")
    assert not first.complete() and second.complete() and read_rows("table/day=wed") == [("wed", 3)]
    with pytest.raises(mrflow.MrflowError, match="incomplete or corrupt output of Load"):
        read_rows()


def test_two_tasks_cannot_write_same_partition(settings):
    build_task(make_load_task("a", mon=1))
    before = read_part_files("table")
    assert (
        "day=mon belongs to Load(name=a" in build_and_get_error(make_load_task("b", mon=2, tue=2))
        and read_part_files("table") == before
    )
    settings(overwrite=True)
    build_task(Load("b"))
    assert read_rows() == [("mon", 2), ("tue", 2)] and not Load("a").complete()


def test_conflicting_column_types_are_rejected():
    build_task(make_load_task("a", mon=1))
    assert "the column 'n' as double" in build_and_get_error(make_load_task("b", tue=1.5))


def test_shared_table_cannot_be_replaced_or_removed():
    task = build_task(make_load_task("a", mon=1))
    with pytest.raises(mrflow.MrflowError, match="many tasks"):
        task.output().remove()
    assert "is a shared table" in build_and_get_error(ReplaceTable())
    write_file("table/day=tue/foreign.parquet", "x")
    assert "mrflow did not write" in build_and_get_error(make_load_task("b", tue=1))


class ReplaceTable(mrflow.Job):
    def output(self):
        return mrflow.DatasetTarget("table", "jsonl", replace="all")

    def flow(self):
        return mrflow.from_sequence([1])


@pytest.mark.parametrize("store", ["disk", "s3"])
@pytest.mark.slow
def test_publish_recovers_from_crash_at_every_operation(store, request, monkeypatch, settings):
    settings(retries=0)
    table = "table" if store == "disk" else f"{request.getfixturevalue('s3').url}/table"
    if store == "disk":
        for name in "link", "replace", "unlink":
            monkeypatch.setattr(os, name, FAULT_INJECTOR.wrap_operation(getattr(os, name)))
    else:
        for name in "create", "remove", "copy_to":
            monkeypatch.setattr(Location, name, FAULT_INJECTOR.wrap_operation(getattr(Location, name)))
    request.addfinalizer(lambda: FAULT_INJECTOR.reset())
    other_task = build_task(make_load_task("b", table, sun=9))
    build_task(make_load_task("a", table, mon=0, tue=0))
    versions = [[("mon", 0), ("sun", 9), ("tue", 0)], [("mon", 1), ("sun", 9), ("wed", 1)]]
    rejected_read_count = 0
    for run_index in count():
        operation_index = run_index * (1 if store == "disk" else 3)  # An S3 run takes several times as long.
        expected_rows = versions[(run_index + 1) % 2]
        task = make_load_task("a", table, **{day: n for day, n in expected_rows if day != "sun"})
        FAULT_INJECTOR.schedule_fault(operation_index, crash=True)
        with suppress(SimulatedCrash):
            luigi.build([task], local_scheduler=True, log_level="CRITICAL")
        has_crashed = FAULT_INJECTOR.has_triggered
        FAULT_INJECTOR.reset()
        for paths in table, f"{table}/*/*.parquet":
            try:
                assert read_rows(paths) in versions
            except mrflow.MrflowError as error:
                assert "incomplete" in str(error)
                rejected_read_count += 1
        build_task(task)
        assert read_rows(table) == expected_rows and other_task.complete() and task.output().exists()
        if not has_crashed:
            break
    assert rejected_read_count > 1


def test_all_null_column_does_not_disable_type_check():
    build_task(make_load_task("a", mon=1))
    build_task(make_load_task("b", tue="null"))
    assert "the column 'n' as double" in build_and_get_error(make_load_task("c", wed=1.5))


def test_script_writes_accumulate_partitions():
    target = mrflow.DatasetTarget("table", "parquet", partition_by="day", replace="partitions")
    for day, n in ("mon", 1), ("tue", 2), ("mon", 3):
        mrflow.from_frame(pl.DataFrame({"day": [day], "n": [n]})).write(target)
    assert read_rows() == [("mon", 3), ("tue", 2)]
    assert "is a partition of a shared table" in build_and_get_error(
        make_job(lambda: mrflow.from_sequence([1]), "table/day=wed")
    )


def write_from_script(table="table", **values_by_day):
    target = mrflow.DatasetTarget(table, "parquet", partition_by="day", replace="partitions")
    mrflow.from_sequence([{"day": day, "n": n} for day, n in values_by_day.items()], 1).write(target)


def test_script_write_loses_no_partition_on_crash_at_any_operation(monkeypatch, request):
    for name in "link", "replace", "unlink":
        monkeypatch.setattr(os, name, FAULT_INJECTOR.wrap_operation(getattr(os, name)))
    request.addfinalizer(lambda: FAULT_INJECTOR.reset())
    outcomes = set()
    for operation_index in count():
        table = f"table{operation_index}"
        write_from_script(table, sun=9, mon=0, tue=0)
        FAULT_INJECTOR.schedule_fault(operation_index, crash=True)
        with suppress(SimulatedCrash):
            write_from_script(table, mon=1, tue=1)
        has_crashed = FAULT_INJECTOR.has_triggered
        FAULT_INJECTOR.reset()
        write_from_script(table, wed=2)
        rows = read_rows(table)
        version = rows[0][1]
        assert rows == [("mon", version), ("sun", 9), ("tue", version), ("wed", 2)]
        assert Path(table, "_SUCCESS").exists() and not list(Path(table).rglob(".mrflow-" + "?" * 32))
        outcomes.add((version, has_crashed))
        if not has_crashed:
            break
    assert outcomes == {(0, True), (1, True), (1, False)}


@pytest.mark.parametrize("overwrite", [False, True])
def test_corrupt_manifest_fails_script_write(overwrite, settings):
    write_from_script(mon=1, tue=2)
    before = read_part_files("table")
    write_file(next(Path("table/_mrflow").glob("*/_mrflow.json")), "{")
    settings(overwrite=overwrite)
    with pytest.raises(mrflow.MrflowError, match="is corrupt"):
        write_from_script(wed=3)
    assert read_part_files("table") == before


def test_corrupt_manifest_does_not_transfer_output_ownership(settings):
    build_task(make_job(lambda: mrflow.from_sequence([1]), replace="own"))
    write_file("out/_mrflow.json", "{")
    other_task = make_job(lambda: mrflow.from_sequence([2]), replace="own")
    assert "is corrupt" in build_and_get_error(other_task)
    settings(overwrite=True)
    assert list(build_task(other_task).output().read()) == [2]


class CaseInsensitiveFileSystem(MemoryFileSystem):
    protocol = "caseless"

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("caseless://").strip("/").lower()


def test_partitions_differing_in_case_stay_distinct_or_are_rejected():
    fsspec.register_implementation("caseless", CaseInsensitiveFileSystem, clobber=True)
    with pytest.raises(mrflow.MrflowError, match="day=US and day=us differ only in letter case"):
        write_from_script("caseless://table", US=1, us=2)
    write_from_script(US=1, us=2)
    assert read_rows() == [("US", 1), ("us", 2)]
