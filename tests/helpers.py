"""Helpers that run jobs in the test process and inspect their files."""

import json
from itertools import count
from pathlib import Path

import luigi
import pytest

import mrflow
from mrflow.tasks.flow_coroutine import Flow
from mrflow.tasks.history import JobHistory

_job_ids = count()


def build_task(task):
    """Run `task` with `luigi.build` and return it. Raise the first error from it or from any of its dependencies."""
    errors = []

    def record_error(_, error):
        errors.append(error)

    luigi.Task.event_handler(luigi.Event.FAILURE)(record_error)
    try:
        run_result = luigi.build([task], local_scheduler=True, detailed_summary=True, log_level="INFO")
    finally:
        luigi.Task.remove_event_handler(luigi.Event.FAILURE, record_error)
    if errors:
        raise errors[0]
    assert run_result.status == luigi.LuigiStatusCode.SUCCESS, run_result.summary_text
    assert task.complete()
    return task


def build_and_get_error(task):
    """Build `task`, assert that it raises MrflowError and stays incomplete, and return the error message."""
    with pytest.raises(mrflow.MrflowError) as exc_info:
        build_task(task)
    assert not task.complete()
    return str(exc_info.value)


def make_job(flow, path="out", format="records", requires=(), **target_options):
    """Return an instance of a new Job class whose flow calls `flow` with no arguments."""
    members = {
        "flow": lambda self: flow(),
        "output": lambda self: mrflow.DatasetTarget(path, format, **{"replace": "all", **target_options}),
        "requires": lambda self: requires,
    }
    return type(mrflow.Job)(f"Job{next(_job_ids)}", (mrflow.Job,), members)()


def write_dataset(records, format, partitions=2, path="out", **target_options):
    """Write `records` to `path` with a job, and return its DatasetTarget."""
    return build_task(
        make_job(lambda: mrflow.from_sequence(records, partitions), path, format, **target_options)
    ).output()


def build_and_read(task):
    return list(build_task(task).output().read())


def get_job_history(task):
    return JobHistory(Flow(task))


def build_and_list_computed(task):
    """Build `task` and return {step name: indices of the partitions that this build computed}."""
    before = read_commit_records(".mrflow")
    steps = get_job_history(build_task(task)).steps
    after = read_commit_records(".mrflow")
    computed = {
        step.entry.name: [index for index, path in enumerate(step.partitions) if after.get(path) != before.get(path)]
        for step in steps
    }
    return {name: indices for name, indices in computed.items() if indices}


def read_commit_records(work_dir):
    """Return {relative path: bytes} of the commit records in `work_dir`. The bytes include the attempt's timestamp."""
    return {
        str(path.relative_to(work_dir)): path.read_bytes() for path in Path(work_dir).glob("steps/*/*.receipt.json")
    }


def read_framework_counters(directory):
    return json.loads(Path(directory, "_counters.json").read_text())["framework"]


def read_files(directory, pattern="**/*"):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).glob(pattern) if path.is_file()
    }


def read_part_files(directory):
    part_files = read_files(directory, "**/part-*")
    assert part_files
    return part_files


def write_file(path, data):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return str(path)


def flip_bit(path, offset=None):
    data = bytearray(Path(path).read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    Path(path).write_bytes(data)


class WordCountJob(mrflow.MapReduce):
    """A word count whose reducer is also its combiner."""

    source = luigi.Parameter(default="in")
    path = luigi.Parameter(default="out")

    def requires(self):
        return mrflow.Files(self.source)

    def output(self):
        return mrflow.DatasetTarget(self.path, format="records")

    def mapper(self, line):
        for word in line.split():
            yield word, 1

    def reducer(self, word, counts):
        yield word, sum(counts)

    combiner = reducer
