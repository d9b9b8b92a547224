import json
import os
import shutil
from contextlib import suppress
from itertools import count
from operator import add
from pathlib import Path

import luigi
import pytest

import mrflow
from mrflow.driver import attempt_scheduler
from mrflow.worker import attempt
from tests.driver.crashing import FAULT_INJECTOR, SimulatedCrash
from tests.helpers import (
    build_and_get_error,
    build_and_list_computed,
    build_task,
    read_commit_records,
    read_files,
    read_part_files,
    write_file,
)


class AllStepKinds(mrflow.Job):
    """A job with spills, a reduce-side merge, a cogroup and an action."""

    prefix = luigi.Parameter()

    @property
    def mrflow_settings(self):
        return {"work_dir": f"{self.prefix}/.mrflow", "spill_records": 3, "merge_factor": 2, "split_size": 8}

    def output(self):
        return mrflow.DatasetTarget(f"{self.prefix}/out", format="jsonl")

    def flow(self):
        counts = mrflow.read_text("in").flat_map(str.split).frequencies(1)
        total = counts.values().fold(0, add)
        return counts.cogroup(mrflow.from_sequence([("a", total)], 1), partitions=2)


@pytest.fixture(params=["", "crash://"], ids=["local", "fsspec"])
def task(request, tmp_path, monkeypatch):
    monkeypatch.setattr(attempt_scheduler, "_INITIAL_BACKOFF_SECONDS", 0)
    if not request.param:
        for name in "link", "replace", "unlink":
            monkeypatch.setattr(os, name, FAULT_INJECTOR.wrap_operation(getattr(os, name)))
    yield AllStepKinds(prefix=f"{request.param}{tmp_path}")
    FAULT_INJECTOR.reset()


def read_visible_files(directory):
    """Return the non-hidden files in `directory`, with the manifest reduced to fields that do not depend on the run."""
    files = {name: data for name, data in read_files(directory).items() if not name.startswith(".")}
    manifest = json.loads(files["_mrflow.json"])["body"]
    return files | {"_mrflow.json": [manifest[field] for field in ("fingerprint", "parts", "counters", "sources")]}


@pytest.mark.parametrize(
    ("task", "crash"),
    [("", True), ("crash://", True), ("crash://", False)],
    ids=["local-crash", "fsspec-crash", "fsspec-io-error"],
    indirect=["task"],
)
@pytest.mark.slow
def test_run_resumes_after_fault_at_every_storage_operation(task, crash, settings, monkeypatch):
    settings(retries=0)
    write_file("in", "old\n")
    old_output = read_visible_files(build_task(task).output().location.path)
    shutil.copytree("out", "old_output")
    write_file("in", "a b c a b a d\na e\nb b\nf\na b c\n")
    expected_output = read_visible_files(build_task(task).output().location.path)
    attempts, original_run = [], attempt.Attempt.run
    monkeypatch.setattr(attempt.Attempt, "run", lambda self, *args: attempts.append(self) or original_run(self, *args))
    # The fsspec runs sample the operations, to save time.
    for operation_index in count(2 * crash, 4) if task.prefix.startswith("crash") else count():
        shutil.rmtree(".mrflow")
        shutil.rmtree("out")
        shutil.copytree("old_output", "out")
        FAULT_INJECTOR.schedule_fault(operation_index, crash)
        with suppress(SimulatedCrash):
            luigi.build([task], local_scheduler=True, log_level="CRITICAL")
        has_triggered = FAULT_INJECTOR.has_triggered
        FAULT_INJECTOR.reset()
        if Path("out/_SUCCESS").exists():
            assert read_visible_files("out") in (old_output, expected_output)
        committed = read_commit_records(".mrflow")
        attempts.clear()
        build_task(task)
        assert read_visible_files("out") == expected_output, operation_index
        rerun_paths = {rerun.partition.get_commit_record_path(rerun.program.step_directory) for rerun in attempts}
        assert not committed.keys() & rerun_paths
        assert committed.items() <= read_commit_records(".mrflow").items()
        if not has_triggered:
            break
    assert operation_index > 40
    assert task.counters()["framework"]["MERGED_MAP_OUTPUTS"] and task.counters()["combiner"]["SPILL_INPUT_RECORDS"]


def test_transient_errors_are_retried_and_full_disk_is_reported(task, monkeypatch):
    write_file("in", "a b\n")
    original_run = attempt.Attempt.run

    def inject_disk_full(failure_count):
        def run_with_fault(self):
            if FAULT_INJECTOR.fault_index is None:
                FAULT_INJECTOR.schedule_fault(0, failure_count=failure_count)
            return original_run(self)

        FAULT_INJECTOR.reset()
        monkeypatch.setattr(attempt.Attempt, "run", run_with_fault)

    inject_disk_full(10**6)
    message = build_and_get_error(task)
    assert "map partition 0 failed after 4 attempts" in message
    assert "No space left on device" in message and "Check the storage" in message
    assert not read_commit_records(".mrflow")
    inject_disk_full(2)
    assert build_and_list_computed(task) == {"map-1": [0], "reduce-1": [0], "map-2": [0], "cogroup-1": [0, 1]}
    assert FAULT_INJECTOR.has_triggered and read_part_files("out")
