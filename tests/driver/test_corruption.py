import os
import random
import shutil
from pathlib import Path

import pytest

import mrflow
from tests.helpers import (
    WordCountJob,
    build_and_get_error,
    build_and_list_computed,
    build_and_read,
    build_task,
    flip_bit,
    get_job_history,
    make_job,
    write_file,
)


def truncate_last_byte(path):
    os.truncate(path, os.path.getsize(path) - 1)


CORRUPTIONS = [os.remove, truncate_last_byte, flip_bit]
EXPECTED_COUNTS = [("a", 6), ("b", 3)]


class FailingReducer(WordCountJob):
    n_reduce_tasks = 1

    def reducer(self, word, counts):
        if Path("should-fail").exists():
            raise ConnectionError
        yield word, sum(counts)


def run_until_reducer_fails(settings, **overrides):
    """Run FailingReducer until its reducer fails, and return its steps by name."""
    settings(split_size=6, retries=0, **overrides)
    write_file("in", "a b a\n" * 3)
    write_file("should-fail", "")
    build_and_get_error(FailingReducer())
    os.remove("should-fail")
    return {step.entry.name: step for step in get_job_history(FailingReducer()).steps}


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
@pytest.mark.parametrize("artifact", ["block", "commit_record"])
@pytest.mark.parametrize(
    ("step_name", "overrides"),
    [("map-1", {}), ("spill-merge-1", {"spill_records": 1}), ("shuffle-1", {"merge_factor": 2})],
)
@pytest.mark.slow
def test_corrupt_artifact_reruns_only_its_producer(settings, corrupt_file, artifact, step_name, overrides):
    commit_record = run_until_reducer_fails(settings, **overrides)[step_name].commit_records[-1]
    partition_index = 0 if step_name == "shuffle-1" else 2
    corrupt_file(Path(".mrflow", commit_record.files[0].path if artifact == "block" else commit_record.path))
    assert build_and_list_computed(FailingReducer()) == {step_name: [partition_index], "reduce-1": [0]}
    assert sorted(FailingReducer().output().read()) == EXPECTED_COUNTS


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_corrupt_summary_or_journal_causes_no_recomputation(settings, corrupt_file):
    run_until_reducer_fails(settings)
    for path in [*Path(".mrflow").glob("steps/*/*.done.json"), *Path(".mrflow").glob("jobs/*")]:
        corrupt_file(path)
    assert build_and_list_computed(FailingReducer()) == {"reduce-1": [0]}


def test_loss_of_all_blocks_is_recovered_in_one_run(settings):
    run_until_reducer_fails(settings, spill_records=1, merge_factor=2)
    for path in Path(".mrflow").glob("steps/*/*.data"):
        path.unlink()
    assert sorted(build_and_read(FailingReducer())) == EXPECTED_COUNTS


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS)
def test_corrupt_part_is_never_published(corrupt_file):
    write_file("in", "a\n")
    build_task(WordCountJob())
    shutil.rmtree("out")
    corrupt_file(next(Path(".mrflow").glob("steps/*/part*")))
    assert build_and_list_computed(WordCountJob()) == {"reduce-1": [0]}
    assert list(WordCountJob().output().read()) == [("a", 1)]


def test_nondeterministic_recomputed_block_reruns_its_consumers(settings):
    def flatten_or_fail(index, pairs):
        if index == 1 and Path("should-fail").exists():
            raise ConnectionError
        return (number for _, numbers in pairs for number in numbers)

    settings(retries=0)
    randomly_keyed = mrflow.from_sequence(range(1, 101), 3).key_by(lambda _: random.random())
    task = make_job(lambda: randomly_keyed.group_by_key(2).map_partitions_with_index(flatten_or_fail))
    write_file("should-fail", "")
    assert "1 of 2 partitions are committed" in build_and_get_error(task)
    os.remove("should-fail")
    os.remove(Path(".mrflow", get_job_history(task).steps[0].commit_records[1].files[0].path))
    assert build_and_list_computed(task) == {"map-1": [1], "reduce-1": [0, 1]}
    assert sorted(task.output().read()) == [*range(1, 101)]


@pytest.mark.parametrize("step_index", [0, 1])
def test_action_reruns_when_its_input_block_is_recomputed(settings, step_index):
    def flow():
        samples = mrflow.from_sequence(range(10), 2).map(lambda _: random.randrange(10**9)).persist()
        total = samples.sum()
        return samples.map(lambda sample: (sample, total) if not Path("should-fail").exists() else 1 / 0)

    settings(retries=0)
    write_file("should-fail", "")
    build_and_get_error(task := make_job(flow))
    os.remove("should-fail")
    os.remove(Path(".mrflow", get_job_history(task).steps[step_index].commit_records[0].files[0].path))
    rows = build_and_read(task)
    assert {total for _, total in rows} == {sum(sample for sample, _ in rows)}
