"""Backward compatibility tests: outputs and artifacts in storage format 1 can be read and resumed."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

import mrflow
from mrflow.tasks.flow_coroutine import Flow
from tests.fixtures.jobs import Stored, keyed
from tests.fixtures.unpinned import EveryOperation, FromGroups, Groups, WithLookup
from tests.helpers import build_and_read, build_task, read_commit_records, read_part_files, write_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
FINISHED_TASKS = [EveryOperation("finished"), Groups("groups"), FromGroups("from_groups"), WithLookup("lookup")]
# Each interrupted task, mapped to the finished task with the expected output.
INTERRUPTED_TASKS = {
    EveryOperation("half"): EveryOperation("finished"),
    WithLookup("half_lookup"): WithLookup("lookup"),
}


@pytest.fixture
def counts():
    shutil.copytree(FIXTURES / "format_1", ".", dirs_exist_ok=True)
    return Counter(key for key, _ in keyed(Path("in.txt").read_text()))


@pytest.fixture
def archive():
    shutil.unpack_archive(FIXTURES / "format_1_unpinned.zip")


@pytest.fixture
def fingerprints(archive):
    if sys.version_info[:2] != (3, 11):
        pytest.skip("The stored fingerprints depend on Python 3.11 bytecode.")
    return json.loads(Path("fingerprints.json").read_text())


def test_pinned_job_is_recomputed(counts):
    """Format 1 results of a job with `code_version` may be incorrect, so they are not reused."""
    assert not Stored("finished").complete()
    rows = dict(build_and_read(Stored("half")))
    assert rows == {key: (count, counts.total() if key == "be" else None) for key, count in counts.items()}


def test_finished_output_is_readable_and_keeps_partitioning(counts):
    assert dict(Stored("finished").output().read()) == {key: [count] for key, count in counts.items()}
    joined = mrflow.read("finished").join(mrflow.from_sequence(counts.items()))
    assert joined.count() == len(counts) and joined.explain().count("mrflow.Shuffle") == 1


@pytest.mark.parametrize("task", [EveryOperation("half"), Groups("groups"), FromGroups("from_groups")], ids=str)
def test_step_fingerprints_are_unchanged(task, fingerprints):
    flow = Flow(task)
    flow.run_until_blocked()
    expected = fingerprints[str(task)]
    changed_steps = [step.name for step in flow.steps.values() if step.fingerprint != expected.pop(step.name)]
    # Format 1 wrote a file named .tsv without quotes, so the step that writes one must not reuse its parts.
    assert changed_steps == (["map-3"] if isinstance(task, FromGroups) else []) and not expected


def test_outputs_stay_complete_until_dependency_changes(fingerprints):
    shutil.rmtree("work")
    assert [task for task in FINISHED_TASKS[1:] if not task.complete()] == []
    write_file("weights.json", '{"be": 100}')
    assert ("be", "300") in build_and_read(WithLookup("lookup"))


def test_pickled_groups_and_local_classes_are_readable(archive):
    assert Groups("groups").complete() == (sys.version_info[:2] == (3, 11))
    groups = dict(Groups("groups").output().read())
    assert groups[8] == ([("question", 1)], ["question"]) and groups[8][0][0].word == "question"
    assert dict(mrflow.read("groups").map_values(lambda cogroups: len(cogroups[1])).collect())[2] == 7


@pytest.mark.parametrize("task", INTERRUPTED_TASKS, ids=str)
def test_interrupted_job_resumes(task, fingerprints):
    records_before = read_commit_records("work")
    build_task(task)
    # WithLookup may recompute more, because format 1 recorded the files that its mapper opens only heuristically.
    if isinstance(task, EveryOperation):
        assert len(read_commit_records("work").items() - records_before.items()) == 1
    assert repr(list(task.output().read())) == repr(list(INTERRUPTED_TASKS[task].output().read()))
    assert INTERRUPTED_TASKS[task].complete()


def test_new_pickles_reference_no_internal_module(fingerprints):
    assert b"mrflow.steps.groups" in b"".join(read_part_files("groups").values())
    shutil.rmtree("work")
    part_bytes = b"".join(read_part_files(build_task(Groups("again")).name).values())
    assert b"Group" in part_bytes and b"named_class" in part_bytes and b"mrflow." not in part_bytes
