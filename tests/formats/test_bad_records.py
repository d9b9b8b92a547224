"""Skipping and logging of bad records under `max_bad_records`."""

import json
import math
import os
from pathlib import Path

import pytest

import mrflow
from tests.helpers import build_and_get_error, build_and_list_computed, build_and_read, build_task, make_job, write_file


def read_bad_records():
    return list(map(json.loads, Path("out/_bad_records.jsonl").read_text().splitlines()))


def test_invalid_utf8_line_is_bad_record(settings):
    settings(split_size=3)
    task = make_job(lambda: mrflow.read_text("in"))
    write_file("in", b"a\nb\nc\xff\nd\n")
    assert "in, line 3" in (message := build_and_get_error(task)) and "encoding=" in message
    settings(max_bad_records=1)
    assert build_and_read(task) == ["a", "b", "d"]
    assert [(bad_record["file"], bad_record["line"], bad_record["record"]) for bad_record in read_bad_records()] == [
        ("in", 3, "c\\xff")
    ]
    assert task.counters()["framework"]["MAP_SKIPPED_RECORDS"] == 1


def test_malformed_json_line_is_bad_record(settings):
    write_file("in", f'{{"a": {10**30}}}\n\n  \n[NaN]\n{{"a": 1}} {{"a": 2}}\n"last"')
    task = make_job(lambda: mrflow.read_jsonl("in"))
    assert "in, line 5" in build_and_get_error(task)
    settings(max_bad_records=1)
    big_int_record, (nan,), last_record = build_and_read(task)
    assert (big_int_record, math.isnan(nan), last_record) == ({"a": 10**30}, True, "last")


def test_record_whose_udf_raises_produces_no_output(settings):
    def iter_digits(text):
        yield int(text[0])
        yield int(text[1])

    settings(max_bad_records=3)
    write_file("in.csv", 'text\n12\nskip\n3x\n\n"45"\n60\n1,2\n')
    rows = mrflow.read_csv("in.csv").map(lambda row: row["text"]).filter(lambda text: text != "skip")
    assert build_and_read(make_job(lambda: rows.flat_map(iter_digits).map(lambda number: 60 // number))) == [
        60,
        30,
        15,
        12,
        10,
    ]
    assert sorted(
        (bad_record["line"], bad_record["record"], bad_record["error"].split()[0]) for bad_record in read_bad_records()
    ) == [
        (4, "3x", "ValueError"),
        (7, "60", "ZeroDivisionError"),
        (8, "1,2", "The"),
    ]


def test_max_bad_records_applies_to_entire_job(settings):
    numbers = mrflow.from_sequence([0, 1, 0, 2], 4)
    task = make_job(lambda: numbers.map(lambda n: (2 // n, n)).group_by_key().map(lambda pair: 1 / (pair[0] - 1)))
    for limit in 1, 2:
        settings(max_bad_records=limit)
        assert f"{limit + 1} bad records, and max_bad_records is {limit}" in build_and_get_error(task)
    settings(max_bad_records=3)
    assert build_and_read(task) == [1]
    assert len(read_bad_records()) == 3
    settings(max_bad_records=0)
    assert not task.complete()


def test_rerun_without_errors_removes_bad_records_file(settings):
    settings(max_bad_records=1)
    task = make_job(lambda: mrflow.read_jsonl("in"))
    for text, expected in ("x", True), ("1", False):
        write_file("in", text)
        build_task(task)
        assert Path("out/_bad_records.jsonl").exists() == expected


def test_record_with_already_emitted_output_cannot_be_skipped(settings):
    def yield_then_raise(_):
        yield from range(100_000)
        raise ValueError

    settings(max_bad_records=1, memory="100KB")
    with pytest.raises(mrflow.MrflowError, match="ValueError in yield_then_raise"):
        mrflow.from_sequence([0]).flat_map(yield_then_raise).count()


def make_job_that_fails_once(error):
    """Return a job whose map function raises `error` on its first call only."""

    def raise_on_first_call(number):
        if not os.path.exists("failed"):
            Path("failed").touch()
            raise error
        return number

    return make_job(lambda: mrflow.from_sequence([1, 2], 2).map(raise_on_first_call))


def test_network_error_is_retried_instead_of_skipping_record(settings):
    settings(max_bad_records=5)
    assert build_and_read(make_job_that_fails_once(ConnectionResetError)) == [1, 2]


def test_partitions_with_skipped_records_rerun_under_lower_limit(settings):
    settings(max_bad_records=5)
    assert build_and_read(task := make_job_that_fails_once(ValueError)) == [2]
    settings(max_bad_records=0)
    assert build_and_list_computed(task) == {"map-1": [0]}
    assert list(task.output().read()) == [1, 2]
