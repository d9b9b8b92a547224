"""Backward compatibility tests for storage format 2, as written by commit d5accb4. See fixtures/format_2/."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import luigi
import polars as pl
import pytest

import mrflow
from mrflow import tokens
from mrflow.batch import base, row_batch, serialization
from mrflow.plan import physical
from mrflow.storage.commit_records import CommitRecord
from mrflow.storage.dependency_records import DependencyType
from mrflow.storage.metadata_files import load_document
from mrflow.tasks.flow_coroutine import Flow
from tests.helpers import build_task, read_commit_records, read_files, write_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
requires_python_311 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="The stored fingerprints depend on Python 3.11 bytecode."
)


@pytest.fixture
def jobs(monkeypatch):
    """Unpack the archive, and return its module of jobs."""
    shutil.unpack_archive(FIXTURES / "format_2.tar.xz", filter="fully_trusted")
    shutil.copy(FIXTURES / "format_2" / "jobs.py", ".")
    shutil.move("finished_work", "work")
    for directory in "site-packages", ".":
        monkeypatch.syspath_prepend(os.path.abspath(directory))
    for name, value in {"PATH": f"bin:{os.environ['PATH']}", "FIXTURE_REGION": "eu", "PREFIXED_A": "1"}.items():
        monkeypatch.setenv(name, value)
    registry = list(luigi.task_register.Register._reg)
    yield importlib.import_module("jobs")
    luigi.task_register.Register._reg = registry
    for name in "jobs", "extension", "late_module", "installed_package":
        sys.modules.pop(name, None)


def read_expected():
    return json.loads(Path("expected.json").read_text())


def skip_unless_same_polars():
    if pl.__version__ != read_expected()["polars"]:
        pytest.skip("The fingerprint includes the Polars version, which differs from that of the fixture.")


def read_records(target):
    return repr([list(record[1]) if "groups" in target.path else record for record in target.read()])


def test_every_output_is_readable(jobs):
    targets = {target.path: target for job in jobs.FINISHED for target in luigi.task.flatten(job.output())}
    expected = read_expected()["records"]
    assert {path: read_records(targets[path]) for path in expected} == expected
    assert mrflow.scan("output/tables/records").collect().height == 5


def test_every_commit_record_and_dependency_type_is_readable(jobs):
    root = Flow(jobs.FINISHED[0]).settings.work_dir
    records = [load_document(root / path, CommitRecord) for path in read_commit_records("work")]
    types = {dependency.type_tag for record in records for dependency in record.dependencies}
    assert types == set(DependencyType) - {DependencyType.TABLE}


def test_pinned_job_stays_complete_on_every_python_version(jobs):
    assert jobs.Pinned("pinned").complete()


@requires_python_311
@pytest.mark.parametrize("has_artifacts", [True, False])
def test_dataset_outputs_stay_complete_until_dependency_changes(jobs, has_artifacts, monkeypatch):
    if not has_artifacts:
        shutil.rmtree("work")
    dataset_jobs = [job for job in jobs.FINISHED if "table" not in job.name]
    assert [job for job in dataset_jobs if not job.complete()] == []
    monkeypatch.setenv("FIXTURE_REGION", "us")
    write_file("orders.jsonl", '{"id": 2}\n')
    assert [job.name for job in dataset_jobs if not job.complete()] == ["datasets", "dependencies"]


@requires_python_311
def test_physical_fingerprints_are_unchanged(jobs):
    skip_unless_same_polars()
    for job in [job for job in jobs.FINISHED if job.name not in ("tables", "table_sink")]:
        flow = Flow(job)
        flow.run_until_blocked()
        (journal,) = Path("work/jobs").glob(f"{job.task_id}.json")
        expected = {
            name: step["fingerprint"] for name, step in json.loads(journal.read_text())["body"]["steps"].items()
        }
        assert {step.name: step.fingerprint for step in flow.steps.values()} == expected


def collect_tokens():
    for module in "mrflow.api.table_readers", "mrflow.api.lakehouse.targets":
        importlib.import_module(module)
    classes, pending = [], [physical.Operation, physical.CombinerSpec]
    while pending:
        classes.append(pending.pop())
        pending += classes[-1].__subclasses__()
    return {
        "operations": sorted({cls.fingerprint_token for cls in classes if hasattr(cls, "fingerprint_token")}),
        "definitions": sorted(" ".join([token.name, *token.fields]) for token in tokens.TOKENS.values()),
        "structure": sorted(value for name, value in vars(tokens).items() if name.isupper() and type(value) is str),
        "payloads": [tag.decode() for tag in (base.ARROW_MAGIC, serialization._CHUNK_MAGIC, row_batch.COLUMNAR_MAGIC)],
    }


def test_tokens_are_unchanged():
    """A new token must be added to tokens.json, and a listed token must never change."""
    assert collect_tokens() == json.loads((FIXTURES / "tokens.json").read_text())


@requires_python_311
def test_interrupted_job_resumes(jobs):
    shutil.rmtree("work")
    shutil.move("interrupted_work", "work")
    records_before = read_commit_records("work")
    target = build_task(jobs.DatasetOperations("interrupted")).output()
    new_paths = [path for path, _ in read_commit_records("work").items() - records_before.items()]
    assert len({Path(path).parent for path in new_paths}) == 1  # Only the interrupted step.
    assert read_records(target) == read_expected()["records"]["output/datasets"]


def test_table_output_is_recomputed(jobs):
    job, parts_before = jobs.TableOperations("tables"), read_files("work/steps", "*/part_*")
    assert not job.complete()
    records = sorted(build_task(job).output()["records"].read(), key=repr)
    assert records == sorted(eval(read_expected()["records"]["output/tables/records"]), key=repr)
    assert len(read_files("work/steps", "*/part_*")) > len(parts_before)


@requires_python_311
@pytest.mark.parametrize("deleted_path", ["orders.csv", "large.parquet"])
def test_table_output_stays_complete_if_input_is_deleted(jobs, deleted_path):
    skip_unless_same_polars()
    Path(deleted_path).unlink()
    assert jobs.TableOperations("tables").complete()


@requires_python_311
@pytest.mark.parametrize("name", ["dataset_sink", "table_sink", "interrupted_sink"])
@pytest.mark.parametrize("should_delete_input", [False, True])
@pytest.mark.slow
def test_upgrade_does_not_resend_records_to_sink(jobs, name, should_delete_input):
    skip_unless_same_polars()
    job = jobs.TableSink(name) if name == "table_sink" else jobs.DatasetSink(name)
    if name == "interrupted_sink":
        shutil.rmtree("work")
        shutil.move("interrupted_work", "work")
    else:
        assert job.complete()
    if should_delete_input:
        Path("logs/b.txt" if name != "interrupted_sink" else "logs/f.txt").unlink()
    write_file("logs/aa.txt", "new\n")
    build_task(job)
    expected = [*"abcde", *"f" * (name != "interrupted_sink" or not should_delete_input), "new"]
    assert sorted(Path(f"{name}.log").read_text().split()) == expected
