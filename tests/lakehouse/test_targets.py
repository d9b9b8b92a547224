import datetime as dt
import os
import random
import shutil
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path

import deltalake
import luigi
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import mrflow
from mrflow.cli import main
from mrflow.filesystem.path import Location
from tests.driver.crashing import FAULT_INJECTOR, SimulatedCrash
from tests.helpers import build_and_get_error, build_task, read_files
from tests.lakehouse.tables import MODES, SCHEMA, apply_to_model, create_store, make_load_task, sort_rows
from tests.lakehouse.test_scans import FRAME
from tests.project import INLINE, ROOT

DAYS = ["a", "b/c=%41 é", None]


def get_snapshot_class(store):
    return type(store.create_target("append")._load_snapshot())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_random_writes_match_model(table_format, store, seed):
    rng, rows = random.Random(seed), []
    versions = iter(rng.sample(range(1000), 1000))
    modes = [*MODES, "merge"]
    for index, mode in enumerate(rng.sample(modes, len(modes))):
        rows_before, written_days = rows, set()
        for _ in range(rng.choice([1, 2])):  # The second run has other input.
            new_rows = [
                (rng.choice([None, *range(5)]), rng.choice(DAYS), next(versions), rng.choice([True, None, False]))
                for _ in range(rng.choice([0, 2, 6, 6]))
            ]
            task = build_task(make_load_task([table_format], str(index), mode, new_rows))
            written_days |= {row[1] for row in new_rows}
            rows = {
                "overwrite": new_rows,
                "overwrite_partitions": [row for row in rows if row[1] not in written_days] + new_rows,
                "append": rows_before + new_rows,
                "merge": apply_to_model("merge", rows, new_rows),
            }[mode]
            assert sort_rows(store.read_frame().rows()) == sort_rows(rows), mode
        assert task.complete()
    assert sort_rows(store.scan_table().collect().rows()) == sort_rows(rows)


@pytest.mark.parametrize("storage", ["disk", "s3"])
@pytest.mark.slow
def test_crash_at_every_table_operation_commits_exactly_once(table_format, storage, request, monkeypatch, settings):
    settings(retries=0)
    s3 = request.getfixturevalue("s3") if storage == "s3" else None
    arguments = [table_format, s3.url, s3.endpoint] if s3 else [table_format]
    store = create_store(*arguments)
    build_task(make_load_task(arguments, "first", "append", [(0, "a", 0, False)]))
    for name in "try_commit", "load_latest":
        cls = get_snapshot_class(store)
        monkeypatch.setattr(cls, name, FAULT_INJECTOR.wrap_operation(getattr(cls, name)))
    for cls in [Location, *Location.__subclasses__()]:
        if create := vars(cls).get("create"):

            def create_with_faults(self, create=create, **options):
                is_in_table = "/.mrflow/" not in self.path
                return (FAULT_INJECTOR.wrap_operation(create) if is_in_table else create)(self, **options)

            monkeypatch.setattr(cls, "create", create_with_faults)
    request.addfinalizer(FAULT_INJECTOR.reset)
    for index in count():
        task = make_load_task(arguments, str(index), "append", [(index + 1, "a", 0, False)])
        FAULT_INJECTOR.schedule_fault(index, crash=True)
        with suppress(SimulatedCrash):
            luigi.build([task], local_scheduler=True, log_level="CRITICAL")
        has_crashed = FAULT_INJECTOR.has_triggered
        FAULT_INJECTOR.reset()
        assert sorted(store.read_frame()["id"]) == list(range(index + 1 + task.complete()))
        build_task(task)
        assert store.count_commits() == index + 2
        if not has_crashed:
            break
    assert index >= 5 and sorted(store.scan_table().collect()["id"]) == list(range(index + 2))
    assert not any(b"dummy" in data for data in read_files(".mrflow").values())


@pytest.mark.parametrize(
    ("mode", "other_name", "has_table", "expected_versions"),
    [("append", "other", False, [1, 2]), ("append", "own", True, [0, 1]), ("merge", "other", True, [2])],
)
def test_concurrent_commit_neither_doubles_nor_loses_rows(
    table_format, store, mode, other_name, has_table, expected_versions, monkeypatch
):
    if has_table:
        build_task(make_load_task([table_format], "first", mode, [(1, "a", 0, False)]))
    other_task = make_load_task([table_format], other_name, mode, [(1, "a", 2, False)])
    task = make_load_task([table_format], "own", mode, [(1, "a", 1, False)])
    cls = get_snapshot_class(store)
    try_commit = cls.try_commit

    def commit_after_other_writer(*arguments):
        monkeypatch.setattr(cls, "try_commit", try_commit)
        execution = mrflow.tasks.job_execution.JobExecution(other_task)
        for steps in execution.iter_step_batches():
            list(map(execution.run_step, steps))
        return try_commit(*arguments)

    monkeypatch.setattr(cls, "try_commit", commit_after_other_writer)
    build_task(task)
    assert sorted(store.read_frame()["version"]) == expected_versions
    assert store.count_commits() == has_table + len({other_task, task})


def test_merge_rewrites_only_matched_files_and_outlives_its_input(table_format, store):
    build_task(make_load_task([table_format], "first", "merge", [(1, "a", 0, False), (2, "b", 0, False)]))
    paths_before = {file.table_path for file in store.create_target("append")._load_snapshot().files}
    task = build_task(make_load_task([table_format], "second", "merge", [(2, "b", 1, False)]))
    assert len(paths_before & {file.table_path for file in task.output()._load_snapshot().files}) == 1
    build_task(make_load_task([table_format], "third", "merge", [(2, "b", 2, False)]))
    shutil.rmtree("in"), shutil.rmtree(".mrflow")
    assert task.complete()


def test_job_with_global_catalog_that_created_its_table_outlives_its_input(project):
    project.write_file("in.csv", "id\n1\n")
    project.write_file(
        "jobs.py",
        """
        import mrflow
        from pyiceberg.catalog.sql import SqlCatalog

        CATALOG = SqlCatalog("test", uri="sqlite:///catalog.db", warehouse="warehouse")
        CATALOG.create_namespace_if_not_exists("sales")

        class Load(mrflow.Job):
            def flow(self):
                return mrflow.scan_csv("in.csv")

            def output(self):
                return mrflow.IcebergTarget(CATALOG, "sales.orders", "append")
        """,
    )
    project.run_mrflow("run", "Load", *INLINE)
    os.remove("in.csv")
    assert "Load is up to date" in project.run_mrflow("run", "Load", *INLINE)


def test_completeness_survives_compaction_and_log_cleanup():
    tasks = [build_task(make_load_task(["delta"], name, "append", [(1, "a", 0, False)])) for name in "ab"]
    table = deltalake.DeltaTable("table")
    table.optimize.compact()
    table.create_checkpoint()
    table.vacuum(0, dry_run=False, enforce_retention_duration=False, full=True)
    for version in 0, 1:
        os.remove(f"table/_delta_log/{version:020}.json")
    assert all(task.complete() for task in tasks)
    assert "another writer has rewritten" in build_and_get_error(make_load_task(["delta"], "a", "append", []))
    assert len(create_store("delta").read_frame()) == 2


def test_script_writes_keep_types_and_add_columns(store):
    frame = FRAME.with_columns(
        count=pl.lit(1, pl.UInt32), naive=dt.datetime(2026, 1, 1), label=pl.lit("a", pl.Enum(["a"]))
    )
    for rows in frame, frame, frame.with_columns(note=pl.lit("new")):
        mrflow.from_frame(rows).write(store.create_target("append"))
    expected = pl.concat([frame, frame.with_columns(note=pl.lit("new"))], how="diagonal")
    expected = expected.cast({"count": pl.Int64, "label": pl.String})
    assert_frame_equal(store.scan_table().collect().sort("note", "id"), expected)
    # pyiceberg reads a null list of structs as an empty one.
    assert_frame_equal(store.read_frame().sort("note", "id").drop("items"), expected.drop("items"))


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"id": ["1"]}, {}, "'id' has the type"),
        ({"id": [2**40]}, {}, "cannot"),
        ({"ID": [1]}, {}, "differ only in case"),
        ({"id": [1], "wait": [dt.timedelta(1)]}, {}, "cannot hold the type duration"),
        ({"id": [1]}, {"partition_by": "id"}, "is partitioned by"),
        ({"id": [1]}, {"mode": "overwrite_partitions"}, "needs partition_by"),
        ({"id": [1]}, {"mode": "merge", "keys": "id"}, "lack the column 'name'"),
        ({"id": [1, 1], "name": ["a", "b"]}, {"mode": "merge", "keys": "id"}, "Several rows"),
    ],
)
def test_invalid_rows_commit_nothing(store, columns, options, message):
    store.append_frame(pl.DataFrame({"id": pl.Series([0], dtype=pl.Int32), "name": "a"}))
    with pytest.raises(mrflow.MrflowError, match=message):
        mrflow.from_frame(pl.DataFrame(columns)).write(store.create_target(**{"mode": "append"} | options))
    assert store.count_commits() == 1


def test_repeated_script_append_with_other_rows_keeps_the_first(store):
    rows = mrflow.from_sequence([0]).map(lambda _: {"text": Path("text").read_text()})
    Path("text").write_text("first")
    rows.write(store.create_target("append", schema={"text": str}))
    Path("text").write_text("second")
    with pytest.raises(mrflow.MrflowError, match="has appended other rows"):
        rows.write(store.create_target("append", schema={"text": str}))
    assert store.read_frame().rows() == [("first",)]


def test_float64_is_not_rounded_to_float32(store):
    store.append_frame(pl.DataFrame({"values": [[0.5]]}, {"values": pl.List(pl.Float32)}))
    with pytest.raises(mrflow.MrflowError, match="'values' has the type"):
        mrflow.from_frame(pl.DataFrame({"values": [[0.1]]})).write(store.create_target("append"))


def test_iceberg_uuid_column_is_written_from_bytes():
    store, value = create_store("iceberg"), uuid.UUID(int=7)
    store.catalog.create_table("sales.orders", pa.schema({"id": pa.uuid()}))
    mrflow.from_frame(pl.DataFrame({"id": [value.bytes]})).write(store.create_target("append"))
    assert store.load_table().scan().to_arrow()["id"].to_pylist() == [value]
    assert store.scan_table().collect()["id"].to_list() == [value.bytes]


def test_delta_refuses_constraints_empty_partition_values_and_foreign_files():
    rows = mrflow.from_frame(pl.DataFrame([(1, "", 0, False)], SCHEMA, orient="row"))
    with pytest.raises(mrflow.MrflowError, match="empty string"):
        rows.write(mrflow.DeltaTarget("table", "append", partition_by="day"))
    rows.write(mrflow.DeltaTarget("table", "append"))
    deltalake.DeltaTable("table").alter.add_constraint({"positive": "id > 0"})
    with pytest.raises(mrflow.MrflowError, match=r"does not apply delta\.constraints\.positive"):
        rows.write(mrflow.DeltaTarget("table", "overwrite"))
    rows.write(mrflow.DatasetTarget("files", "csv"))
    with pytest.raises(mrflow.MrflowError, match="its directory has"):
        rows.write(mrflow.DeltaTarget("files", "overwrite"))


def test_commands_accept_table_targets(table_format, capsys):
    build_task(make_load_task([table_format], "a", "append", [(7, "a", 0, False)]))
    arguments = ["WriteTableRows", "--name", "a", "--mode", "append", "--store-arguments", f'["{table_format}"]']
    for command, expected in {
        "cat": "'id': 7",
        "counters": "RECORDS=1",
        "status": "done",
        "verify": "no errors",
    }.items():
        assert main([command, *arguments]) == 0
        assert expected in capsys.readouterr().out


def test_change_data_capture_workflow_runs_with_two_luigi_workers(project):
    shutil.copy(ROOT / "workflows/change_data_capture.py", "jobs.py")
    arguments = "--module", "jobs", "Balances", "--day", "2026-11-03", "--workers", "2", "--local-scheduler"
    project.run_python("-m", "luigi", *arguments)
    changes = pl.read_ndjson(list(Path("output/cdc/changes").iterdir()))
    expected = changes.sort("version").unique("id", keep="last").filter(~pl.col("is_closed"))["cents"].sum()
    assert pl.read_csv("output/cdc/balances/part-*")["cents"].sum() == expected
