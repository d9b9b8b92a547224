"""The conditions under which `complete()` stays True for a finished job."""

import shutil
import sys
from pathlib import Path

import luigi
import polars as pl
import pytest

import mrflow
from mrflow.fingerprint.hasher import compute_shallow_digest
from mrflow.plan import lowering
from mrflow.plan.logical import optimizer
from mrflow.plan.logical.nodes import Node
from tests.helpers import build_and_read, build_task, make_job, write_file


class LoadDay(mrflow.Job):
    day = luigi.IntParameter()

    def output(self):
        return mrflow.DatasetTarget("lake", "parquet", partition_by="day", replace="partitions")

    def flow(self):
        return mrflow.scan_csv(f"landing/{self.day}.csv", types={"cents": int}).with_columns(day=pl.lit(self.day))


class SumCentsJob(mrflow.Job):
    day = luigi.IntParameter(default=0)

    def requires(self):
        days = range(1, self.day + 1) or [int(path.stem) for path in Path("landing").iterdir()]
        return [LoadDay(day) for day in sorted(days)]

    def output(self):
        return mrflow.DatasetTarget("latest", "jsonl", replace="all")

    def flow(self):
        return mrflow.scan(self.input()).select(pl.col("cents").sum())


@pytest.mark.parametrize("has_day_parameter", [True, False])
def test_required_job_that_never_ran_is_run(has_day_parameter):
    for day, expected in (1, 100), (2, 300), (3, 600):
        write_file(f"landing/{day}.csv", f"cents\n{day * 100}\n")
        assert build_and_read(SumCentsJob(day * has_day_parameter)) == [{"cents": expected}]


def test_job_stays_complete_after_upstream_output_is_deleted():
    write_file("landing/1.csv", "cents\n1\n")
    task = build_task(SumCentsJob(1))
    shutil.rmtree("lake")
    assert task.complete()
    write_file("landing/1.csv", "cents\n2\n")
    assert build_and_read(task) == [{"cents": 2}]


@pytest.mark.parametrize("reads_with_duckdb", [False, True])
def test_new_partition_in_shared_table_does_not_invalidate_reader(reads_with_duckdb):
    def query_cents(_):
        import duckdb

        return duckdb.sql("select cents from 'lake/day=1/*.parquet'").fetchall()[0][0]

    def flow():
        if reads_with_duckdb:
            return mrflow.from_sequence([0]).map(query_cents)
        return mrflow.scan_parquet("lake/day=1").filter(pl.col("cents") > 0).rows().map(lambda row: row["cents"])

    write_file("landing/1.csv", "cents\n1\n"), write_file("landing/2.csv", "cents\n2\n")
    task = build_task(make_job(flow, requires=LoadDay(1)))
    build_task(LoadDay(2))
    assert task.complete()
    write_file("landing/1.csv", "cents\n5\n")
    assert build_and_read(task) == [5]


class Joined(mrflow.Job):
    style = luigi.Parameter()

    def output(self):
        return mrflow.DatasetTarget("out", "jsonl")

    def flow(self):
        left, right = mrflow.scan_parquet("left.parquet"), mrflow.scan_parquet("right.parquet")
        joined = left.join(right, on="key").filter(pl.col("key") % 500 == 0).sort("key")
        if self.style == "action":
            return joined.head(len(joined.persist().collect()) - 1)
        return joined.rows().map(str) if self.style == "rows" else joined


def change_memory(settings, monkeypatch):
    settings(memory="16KB")


def disable_optimizer(settings, monkeypatch):
    assert lowering.optimize_plan is optimizer.optimize_plan
    monkeypatch.setattr(lowering, "optimize_plan", lambda plan: plan)


def rename_internal_classes(settings, monkeypatch):
    modules = [module for name, module in sys.modules.items() if name.startswith("mrflow.")]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    for cls in classes:
        if cls.__module__.startswith("mrflow.") and cls.__name__ not in mrflow.__all__:
            for attribute in "__name__", "__qualname__":
                name = getattr(cls, attribute)
                setattr(cls, attribute, f"Renamed{name}")
                setattr(sys.modules[cls.__module__], f"Renamed{name}", cls)
                yield cls, attribute, name


@pytest.mark.parametrize("style", ["table", "rows", "action"])
@pytest.mark.parametrize("change", [change_memory, disable_optimizer, rename_internal_classes])
def test_completeness_is_independent_of_physical_plan(style, change, settings, monkeypatch):
    pl.DataFrame({"key": range(2000), "left": 1}).write_parquet("left.parquet")
    pl.DataFrame({"key": range(1000), "right": 2}).write_parquet("right.parquet")
    task = build_task(Joined(style))
    original_names = list(change(settings, monkeypatch) or ())
    try:
        assert task.complete()
        pl.DataFrame({"key": range(1000), "right": 3}).write_parquet("right.parquet")
        assert not task.complete()
    finally:
        for cls, attribute, name in original_names:
            setattr(cls, attribute, name)


def test_hashing_internal_object_without_token_raises():
    with pytest.raises(TypeError, match="has no @fingerprint_token"):
        compute_shallow_digest(Node)


TABLE_EDITS = {
    "select": (lambda table: table.select("a"), lambda table: table.select("b")),
    "rename": (lambda table: table.rename({"a": "c"}), lambda table: table.rename({"b": "c"})),
    "drop": (lambda table: table.drop("a"), lambda table: table.drop("b")),
    "cast": (lambda table: table.cast({"a": pl.Int8}), lambda table: table.cast({"a": pl.Int16})),
    "head": (lambda table: table.head(1), lambda table: table.head(2)),
    "sort": (lambda table: table.sort("a"), lambda table: table.sort("a", descending=True)),
    "unique": (lambda table: table.unique("a", keep="first"), lambda table: table.unique("a", keep="last")),
    "fill_null": (lambda table: table.fill_null(0), lambda table: table.fill_null(1)),
    "unpivot": (lambda table: table.unpivot("a"), lambda table: table.unpivot("b")),
    "join": (lambda table: table.join(table, on="a"), lambda table: table.join(table, on="a", how="anti")),
    "union": (lambda table: table.union(table), lambda table: table.union(table, table)),
    "group_by": (lambda table: table.group_by("a").len(), lambda table: table.group_by("b").len()),
    "is_in": (
        lambda table: table.filter(pl.col("a").cast(str).is_in(["1"])),
        lambda table: table.filter(pl.col("a").cast(str).is_in(["2"])),
    ),
}


@pytest.mark.parametrize("name", TABLE_EDITS)
def test_changed_table_method_argument_invalidates_job(name):
    source = write_file("in.csv", "a,b\n1,3\n1,\n2,4\n")
    original_task, edited_task = (
        make_job(lambda transform=transform: transform(mrflow.scan_csv(source, types={"a": int, "b": int | None})))
        for transform in TABLE_EDITS[name]
    )
    identical_task = make_job(lambda: TABLE_EDITS[name][0](mrflow.scan_csv(source, types={"a": int, "b": int | None})))
    build_task(original_task)
    assert identical_task.complete() and not edited_task.complete()


def test_frame_row_order_change_invalidates_job_when_source_changes():
    task = make_job(lambda: mrflow.from_frame(pl.read_csv("in.csv")).head(1), format="jsonl")
    for text, expected in ("a\n1\n2\n", 1), ("a\n2\n1\n", 2):
        write_file("in.csv", text)
        assert build_and_read(task) == [{"a": expected}]
