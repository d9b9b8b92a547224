"""The `MapReduce` class: hooks, combiners, counters, keys and error messages."""

import dataclasses
import datetime as dt
import gzip
import json
import math
from collections import namedtuple
from decimal import Decimal
from pathlib import Path

import luigi
import numpy as np
import pytest

import mrflow
from tests.helpers import (
    WordCountJob,
    build_and_get_error,
    build_and_read,
    build_task,
    get_job_history,
    read_part_files,
    write_file,
)

COUNTER_NAMES = "MAP_OUTPUT_RECORDS", "COMBINE_INPUT_RECORDS", "COMBINE_OUTPUT_RECORDS", "REDUCE_INPUT_RECORDS"
WORDS = [f"w{number % 14}" for number in range(10_000)]
EXPECTED_COUNTS = {word: WORDS.count(word) for word in WORDS[:14]}
Point = namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    size: int


def get_record_counts(job):
    """Return the values of the framework counters in `COUNTER_NAMES` for `job`."""
    return tuple(job.counters()["framework"][name] for name in COUNTER_NAMES)


class InMemoryWordCount(WordCountJob):
    maps = luigi.IntParameter(default=1)
    n_reduce_tasks = 1

    def requires(self):
        return []

    def read_input(self):
        return mrflow.from_sequence(WORDS, self.maps)


def make_grouping_job(pairs, reducer_count=None):
    """Return a job that groups `pairs` by key, with one map partition per pair, up to 8."""

    class GroupByKeyJob(InMemoryWordCount):
        n_reduce_tasks, combiner = reducer_count, None

        def read_input(self):
            return mrflow.from_sequence(pairs, min(len(pairs), 8))

        def mapper(self, pair):
            yield pair

        def reducer(self, key, values):
            yield key, list(values)

    return GroupByKeyJob()


@pytest.mark.parametrize(
    ("spill_records", "expected"),
    [(None, (10_000, 10_000, 14, 14)), (5000, (10_000, 10_000, 28, 28)), (3000, (10_000, 10_056, 70, 14))],
)
def test_combiner_counters_match_hadoop(settings, spill_records, expected):
    settings(spill_records=spill_records)
    assert dict(build_and_read(InMemoryWordCount())) == EXPECTED_COUNTS
    assert get_record_counts(InMemoryWordCount()) == expected
    assert json.loads(Path("out/_counters.json").read_text()) == InMemoryWordCount().counters()


def test_job_without_combiner_sends_all_records_to_reducer():
    class NoCombinerJob(InMemoryWordCount):
        combiner = None

    assert dict(build_and_read(NoCombinerJob())) == EXPECTED_COUNTS
    assert get_record_counts(NoCombinerJob()) == (10_000, 0, 0, 10_000)


def test_reduce_side_merge_runs_combiner(settings):
    settings(merge_factor=3)
    job = InMemoryWordCount(maps=12)
    assert dict(build_and_read(job)) == EXPECTED_COUNTS
    map_output_count, combine_input_count, combine_output_count, reduce_input_count = get_record_counts(job)
    counters_by_step = {step.entry.name: step.counters.get("framework", {}) for step in get_job_history(job).steps}
    assert combine_input_count - 10_000 == counters_by_step["shuffle-1"]["COMBINE_INPUT_RECORDS"] > 0
    assert combine_input_count - 10_000 == job.counters()["combiner"]["REDUCE_MERGE_INPUT_RECORDS"]
    assert map_output_count - combine_input_count + combine_output_count == reduce_input_count <= 42


def test_combiner_that_changes_key_fails():
    class KeyChangingJob(InMemoryWordCount):
        def combiner(self, word, counts):
            yield word.upper(), sum(counts)

    assert "The combiner (test_mapreduce.py" in (message := build_and_get_error(KeyChangingJob()))
    assert "got the key 'w0' and yielded 'W0'" in message


def test_unconsumed_values_count_as_reducer_input():
    class FirstValueJob(InMemoryWordCount):
        combiner = None

        def reducer(self, word, counts):
            yield word, next(counts)

    assert dict(build_and_read(FirstValueJob())) == dict.fromkeys(EXPECTED_COUNTS, 1)
    assert get_record_counts(FirstValueJob()) == (10_000, 0, 0, 10_000)


@pytest.mark.parametrize("scheduler", ["inline", None])
def test_counters_of_failed_attempt_are_discarded(settings, scheduler):
    settings(scheduler=scheduler)
    write_file("in", "a\nb\nc\nd\ne\n")

    class FlakyJob(WordCountJob):
        def mapper(self, line):
            if line == "d" and not Path("failed").exists():
                Path("failed").touch()
                raise ConnectionError("once")
            self.incr_counter("custom", "line_count")
            yield line, 1

    assert len(build_and_read(FlakyJob())) == 5
    assert Path("failed").exists()
    assert FlakyJob().counters()["custom"] == {"line_count": 5}


@pytest.mark.parametrize(
    ("keys", "expected_group_sizes"),
    [
        ([1, 1.0, True, np.int64(1), Decimal(1)], [5]),
        ([0.0, -0.0, float("nan"), float("nan")], [2, 2]),
        ([(1, float("nan")), (1.0, np.float32("nan"))], [2]),
        ([frozenset([0, 8]), frozenset([8, 0])], [2]),
    ],
)
def test_equal_keys_form_one_group(keys, expected_group_sizes):
    assert [
        len(values) for _, values in build_and_read(make_grouping_job([(key, 0) for key in keys], reducer_count=5))
    ] == expected_group_sizes


def test_keys_of_mixed_types_have_total_order():
    sorted_keys = [None, 2, math.inf, "a", b"a", dt.date(2020, 1, 1), (1, None), (1, 2)]
    assert [
        key for key, _ in build_and_read(make_grouping_job([(key, 0) for key in reversed(sorted_keys)]))
    ] == sorted_keys


@pytest.mark.parametrize("reducer_count", [127, 128, 129, 255, 256, 257])
@pytest.mark.slow
def test_each_key_is_reduced_exactly_once(reducer_count):
    assert sorted(
        key for key, _ in build_and_read(make_grouping_job([(key, 0) for key in range(10_000)], reducer_count))
    ) == [*range(10_000)]
    assert len(read_part_files("out")) == reducer_count


def test_shuffle_preserves_value_types():
    Local = namedtuple("Local", "a")
    values = [("a", 1), 2**70, Point(1, 2), Box(3), Local(4), {1}, 1.0, True]
    ((_, actual),) = build_and_read(make_grouping_job([("key", value) for value in values]))
    assert actual == values
    assert list(map(type, actual)) == list(map(type, values))


@pytest.mark.parametrize(
    ("record", "expected"),
    [("ab", "must yield (key, value) pairs"), ((1, 2, 3), "must yield (key, value) pairs"), (([1], 2), "a list")],
)
@pytest.mark.parametrize("combiner_function", [None, WordCountJob.reducer])
def test_mapper_that_yields_invalid_pair_fails(record, expected, combiner_function):
    write_file("in", "first\n")

    class InvalidMapperJob(WordCountJob):
        combiner = combiner_function

        def mapper(self, line):
            yield record

    message = build_and_get_error(InvalidMapperJob())
    assert expected in message
    assert f"record: {record!r}" in message
    assert "after 1 attempt " in message


def test_mutation_after_yield_does_not_change_record():
    write_file("in", "x\n")

    class ObjectReusingJob(WordCountJob):
        combiner = None

        def mapper(self, line):
            reused_value = []
            for number in range(3):
                reused_value.append([number])
                yield "key", reused_value

        def reducer(self, key, values):
            reused_value = {}
            for value in values:
                reused_value["length"] = len(value)
                yield reused_value

    assert build_and_read(ObjectReusingJob()) == [{"length": 1}, {"length": 2}, {"length": 3}]


@pytest.mark.parametrize("hook", ["mapper", "combiner", "reducer", "init_mapper", "final_reducer"])
def test_stop_iteration_in_hook_fails_job(hook):
    def raise_stop_iteration(self, *arguments):
        raise StopIteration

    write_file("in", "a\n")
    assert "StopIteration" in build_and_get_error(
        type(WordCountJob)("StopIterationJob", (WordCountJob,), {hook: raise_stop_iteration})()
    )
    assert not Path("out").exists()


def test_error_message_has_location_cause_and_hint(settings):
    settings(split_size=20)
    write_file("in/log.txt", "".join(f"GET /{number} {'-' if number == 7 else 200}\n" for number in range(10)))

    class StatusCodeCount(WordCountJob):
        def mapper(self, line):
            yield int(line.split()[2]), 1

    headline, location, cause, *traceback, rerun_hint, keep_finished_hint = build_and_get_error(
        StatusCodeCount()
    ).splitlines()
    assert headline == "StatusCodeCount: map partition 3 failed after 4 attempts (step map-1)"
    assert location == "  in/log.txt, line 8: 'GET /7 -'"
    assert cause.startswith("  ValueError in mapper (test_mapreduce.py:")
    assert "yield int(line.split()[2]), 1" in "".join(traceback)
    assert rerun_hint.startswith("5 of 6 partitions are committed. Fix it and run the same command, or allow skips")
    assert "--mrflow-keep-finished" in keep_finished_hint


def test_all_init_and_final_hooks_run(settings):
    settings(spill_records=2, merge_factor=2, split_size=12)
    write_file("in", "a b a c a b\n" * 3)

    class AllHooksJob(WordCountJob):
        n_reduce_tasks = 2

        def init_mapper(self):
            self.line_count = 0

        def mapper(self, line):
            self.line_count += 1
            yield from super().mapper(line)

        def final_mapper(self):
            yield "lines", self.line_count

        def init_combiner(self):
            self.buffered_count = 0

        def combiner(self, word, counts):
            if word == "a":
                self.buffered_count += sum(counts)
            else:
                yield word, sum(counts)

        def final_combiner(self):
            yield "a", self.buffered_count

        def init_reducer(self):
            self.incr_counter("reducers", 1)

        def final_reducer(self):
            yield "end", 0

    assert sorted(build_and_read(AllHooksJob())) == [("a", 9), ("b", 6), ("c", 3), ("end", 0), ("end", 0), ("lines", 3)]
    assert AllHooksJob().counters()["AllHooksJob"] == {"reducers": 2}


def test_map_only_job_reads_upstream_job_output():
    write_file("in", "a b\nb\n")

    class MapOnlyJob(mrflow.MapReduce):
        def requires(self):
            return WordCountJob()

        def output(self):
            return mrflow.DatasetTarget("lengths", format="jsonl")

        def mapper(self, pair):
            yield {"word": pair[0], "count": pair[1]}

    assert build_and_read(MapOnlyJob()) == [{"word": "a", "count": 1}, {"word": "b", "count": 2}]
    assert [step.entry.step_type for step in get_job_history(MapOnlyJob()).steps] == ["Map"]


@pytest.mark.parametrize("format", [None, luigi.format.Gzip])
def test_luigi_local_target_is_written_as_single_file(format):
    write_file("in", 'b "a" b\n')

    class LocalTargetJob(WordCountJob):
        n_reduce_tasks = 3

        def output(self):
            return luigi.LocalTarget("counts.txt", format=format)

    data = Path(build_task(LocalTargetJob()).output().path).read_bytes()
    assert sorted((gzip.decompress(data) if format else data).splitlines()) == [b'"a"\t1', b"b\t2"]
    write_file("in", "c\n")
    assert not LocalTargetJob().complete()
    assert build_task(LocalTargetJob()).counters()["framework"]["REDUCE_OUTPUT_RECORDS"] == 1


def test_job_parameters_do_not_collide_with_framework_names():
    write_file("in", "a\n")

    class CustomParameterJob(WordCountJob):
        version = luigi.Parameter(default="1")
        memory = luigi.Parameter(default="none")
        workers = luigi.Parameter(default="many")
        settings = luigi.Parameter(default="custom")

    assert build_and_read(CustomParameterJob()) == [("a", 1)]


def test_steps_are_luigi_tasks_with_file_targets():
    write_file("in", "a\n")
    events = []

    def record_success(task):
        events.append((task.task_family, type(task.output()), task.output().exists()))

    luigi.Task.event_handler(luigi.Event.SUCCESS)(record_success)
    try:
        build_task(WordCountJob())
    finally:
        luigi.Task.remove_event_handler(luigi.Event.SUCCESS, record_success)
    step_families = ["mrflow.Map", "mrflow.SpillMerge", "mrflow.Shuffle", "mrflow.Reduce"]
    assert events[:-1] == [(family, mrflow.FileTarget, True) for family in step_families]
