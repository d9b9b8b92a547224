import asyncio
import json
import os
import random
import signal
import time
from email.utils import formatdate
from functools import partial
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import aiohttp
import luigi
import pytest
import tenacity

import mrflow
from mrflow.errors import UsageError
from mrflow.worker.calls import executor
from tests.helpers import build_and_get_error, build_and_read, flip_bit, make_job, write_file
from tests.mock_service import run_mock_service
from tests.project import INLINE, wait_until

JOBS = """
import os
from urllib.request import urlopen

import luigi
import mrflow


def fetch_name(name):
    return urlopen(f"{os.environ['SERVICE_URL']}/{name}").read().decode()


class Enrich(mrflow.Job):
    rate = luigi.OptionalParameter(default=None)

    def output(self):
        return mrflow.DatasetTarget("out", "text")

    def flow(self):
        names = mrflow.read_text("input/*")
        return names.map_concurrent(fetch_name, concurrency=4, rate_limit=self.rate).map(str.title)
"""


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(executor, "_compute_backoff", tenacity.wait_none())
    with run_mock_service() as service:
        yield service


def fetch_name(url, name):
    return urlopen(f"{url}/{name}").read().decode()


async def fetch_name_asynchronously(url, name):
    async with aiohttp.ClientSession(raise_for_status=True) as session, session.get(f"{url}/{name}") as response:
        return await response.text()


def write_names(path, names):
    write_file(path, "".join(f"{name}\n" for name in names))


def make_enrichment(function, **options):
    luigi.task_register.Register.clear_instance_cache()
    return make_job(lambda: mrflow.read_text("input/*").map_concurrent(function, **options))


def read_call_counters():
    return json.loads(Path("out/_counters.json").read_text())["map_concurrent"]


@pytest.mark.parametrize("fetch", [fetch_name, fetch_name_asynchronously])
def test_rejected_calls_are_retried_and_one_new_record_makes_one_call(service, fetch):
    service.rejection_rate, service.latency_seconds, names = 0.2, 0.002, [f"n{index}" for index in range(60)]
    write_names("input/a", names)
    function = partial(fetch, service.url)
    assert build_and_read(make_enrichment(function, concurrency=5, retries=20)) == list(map(str.upper, names))
    call_count = len(service.requests)
    assert read_call_counters() == {"CALLS": call_count, "RETRIES": call_count - 60, "REUSED_RESULTS": 0}
    assert call_count > 60 and 1 < service.max_concurrency <= 5

    service.rejection_rate = 0
    write_names("input/a", ["new", *names, "new"])
    assert build_and_read(make_enrichment(function)) == ["NEW", *map(str.upper, names), "NEW"]
    assert read_call_counters() == {"CALLS": 1, "RETRIES": 0, "REUSED_RESULTS": 61}
    assert set(service.answer_counts.values()) == {1}


def test_records_with_equal_cache_keys_share_a_call_and_get_their_own_results(service):
    url, records = service.url, [{"name": name, "row": row} for row, name in enumerate("abab")]
    dataset = mrflow.from_sequence(records).map_concurrent(
        lambda record: [fetch_name(url, record["name"])], cache_key=lambda record: {record["name"], "other"}
    )
    assert dataset.map(lambda items: [items.append(0), items][1]).collect() == [["A", 0], ["B", 0]] * 2
    assert len(service.requests) == 2


def test_records_that_differ_only_in_a_closure_make_separate_calls():
    records = [({143}, partial(lambda offset: lambda: offset, offset)()) for offset in (1, 2)]
    assert mrflow.from_sequence(records).map_concurrent(lambda record: record[1]()).collect() == [1, 2]


def test_retry_gets_the_original_record(service):
    service.rejection_rate, url = 0.5, service.url
    dataset = mrflow.from_sequence([{"name": name} for name in "abcdefgh"])
    assert dataset.map_concurrent(lambda record: fetch_name(url, record.pop("name")), retries=30).collect() == list(
        "ABCDEFGH"
    )
    assert len(service.requests) > 8


def test_pinned_lambda_does_not_get_the_results_of_a_deleted_one(project):
    first_call = '.map_concurrent(lambda name: name + "x")'
    jobs = JOBS.replace("    rate = ", "    code_version = 1\n    rate = ")
    project.write_file(
        "jobs.py",
        jobs.partition("return names")[0] + f'return names{first_call}.map_concurrent(lambda name: name + "y")',
    )
    project.write_file("input/a", "a\n")
    project.run_mrflow("run", "Enrich", *INLINE)
    project.edit_file("jobs.py", first_call, "")
    project.run_mrflow("run", "Enrich", *INLINE)
    assert project.read_output_lines() == ["ay"]


def test_hanging_call_times_out_within_the_concurrency_limit(project, service):
    service.latency_seconds, project.environment["SERVICE_URL"] = 1000, service.url
    project.write_file("jobs.py", JOBS.replace("concurrency=4", "concurrency=1"))
    project.write_file("input/a", "a\n")
    process = project.start_python(
        *project.make_command("run", "Enrich", *INLINE, "--mrflow-timeout", "0.5s", "--mrflow-retries", "1")
    )
    assert "timed out" in str(process.communicate()[0])
    assert len(service.requests) == 1


def test_take_makes_few_calls(service):
    dataset = mrflow.from_sequence(map(str, range(1000))).map_concurrent(
        partial(fetch_name, service.url), concurrency=2
    )
    assert dataset.take(3) == ["0", "1", "2"]
    assert len(service.requests) <= 5


@pytest.mark.parametrize(("name", "call_count"), [("status-503", 3), ("status-404", 1)])
def test_failing_record_fails_the_job_and_other_results_are_kept(service, settings, name, call_count):
    write_names("input/a", ["a", name, "b"])
    function = partial(fetch_name, service.url)
    message = build_and_get_error(make_enrichment(function, retries=2))
    assert "line 2" in message and name[7:] in message
    assert [requested for _, requested in service.requests].count(name) == call_count
    settings(max_bad_records=1)
    if name == "status-503":  # A transient error does not make a record bad.
        assert "failed 3 times" in build_and_get_error(make_enrichment(function, retries=2))
    else:
        assert build_and_read(make_enrichment(function)) == ["A", "B"]
    assert service.answer_counts == {"a": 1, "b": 1}


@pytest.mark.parametrize("error", [StopIteration, SystemExit, asyncio.CancelledError])
def test_control_flow_exception_fails_the_job(error):
    def raise_error(_):
        raise error

    with pytest.raises(mrflow.MrflowError, match=error.__name__):
        mrflow.from_sequence([1]).map_concurrent(raise_error).collect()


def test_retry_waits_for_retry_after(service):
    service.retry_after = "0.3"
    with pytest.raises(mrflow.MrflowError, match="429"):
        mrflow.from_sequence(["status-429"]).map_concurrent(partial(fetch_name, service.url), retries=1).collect()
    (first_time, _), (second_time, _) = service.requests
    assert second_time - first_time >= 0.3
    error = HTTPError("", 429, "", {"Retry-After": formatdate(time.time() + 1000, usegmt=True)}, None)
    assert 900 < executor.get_retry_after(error) <= 1000


def test_results_depend_on_the_files_that_the_function_read(service):
    url = service.url

    def fetch_with_prefix(name):
        return fetch_name(url, Path("prefix.txt").read_text() + name)

    write_file("prefix.txt", "x")
    for names in ["a", "b"], ["b", "a"]:  # The second run reuses both results, so it never opens the file.
        write_names("input/a", names)
        assert sorted(build_and_read(make_enrichment(fetch_with_prefix))) == ["XA", "XB"]
    write_file("prefix.txt", "y")
    assert build_and_read(make_enrichment(fetch_with_prefix)) == ["YB", "YA"]
    assert len(service.requests) == 4


@pytest.mark.parametrize("offset", [0, 12, 30, -2])
def test_corrupt_results_are_computed_again(service, offset):
    for names in ["a"], ["a", "b"]:
        write_names("input/a", names)
        assert build_and_read(make_enrichment(partial(fetch_name, service.url))) == list(map(str.upper, names))
        for path in Path(".mrflow/calls").glob("*/*"):
            flip_bit(path, offset)
    assert service.answer_counts == {"a": 2, "b": 1}


def test_sink_gets_only_the_new_file(service):
    url = service.url
    dataset = lambda: mrflow.read_text("input/*").map(str.strip).map_concurrent(str.upper).map(str.title)  # noqa: E731

    class SendNames(mrflow.Job):
        def output(self):
            return luigi.LocalTarget("sent")

        def flow(self):
            dataset().foreach(partial(fetch_name, url))

    for name in "ab":
        write_names(f"input/{name}", [name])
        luigi.task_register.Register.clear_instance_cache()
        mrflow.run(SendNames())
    assert service.answer_counts == {"A": 1, "B": 1}


@pytest.mark.parametrize("rate_limit", ["40", "0/s", "5/ms", "fast"])
def test_invalid_rate_limit_is_refused(rate_limit):
    with pytest.raises(UsageError, match="expected a positive rate"):
        mrflow.from_sequence([1]).map_concurrent(str, rate_limit=rate_limit)


def test_edit_and_invalidate_make_new_calls_and_gc_keeps_only_current_results(project, service):
    project.environment["SERVICE_URL"] = service.url
    project.write_file("jobs.py", JOBS)
    project.write_file("input/a", "a\n")
    project.run_mrflow("run", "Enrich", *INLINE)
    project.edit_file("jobs.py", ".decode()", ".decode() + '!'")
    project.run_mrflow("run", "Enrich", *INLINE)
    project.run_python("-m", "mrflow", "gc")
    assert len(list(project.directory.glob(".mrflow/calls/*/*"))) == 1
    project.write_file("input/b", "b\n")
    project.run_mrflow("run", "Enrich", *INLINE)
    assert service.answer_counts == {"a": 2, "b": 1}
    project.run_mrflow("invalidate", "Enrich")
    project.run_mrflow("run", "Enrich", *INLINE)
    assert service.answer_counts == {"a": 3, "b": 2}
    assert project.read_output_lines() == ["A!", "B!"]


def test_limits_hold_on_a_cluster_and_a_kill_repeats_few_calls(project, service):
    rng, names, rate = random.Random(0), [f"n{index:03}" for index in range(450)], 100
    service.latency_seconds, project.environment["SERVICE_URL"] = 0.02, service.url
    project.write_file("jobs.py", JOBS)
    for index in range(3):
        project.write_file(f"input/{index}", "".join(f"{name}\n" for name in names[150 * index : 150 * (index + 1)]))
    arguments = "Enrich", "--rate", f"{rate}/s", "--mrflow-workers", "2", "--mrflow-split-size", "1kB"
    for _ in range(2):
        call_count = len(service.requests) + rng.randint(110, 145)
        process = project.start_python(*project.make_command("run", *arguments))
        wait_until(lambda: len(service.requests) >= call_count)  # noqa: B023
        for child in project.list_processes():
            os.kill(child.pid, signal.SIGKILL)
        process.communicate()
    project.run_mrflow("run", *arguments)
    output = "".join(path.read_text() for path in sorted(project.directory.glob("out/part-*")))
    assert output.split() == list(map(str.title, names))
    assert len(service.requests) - len(names) <= 2 * (4 + rate)
    assert service.max_concurrency <= 4


class EmptyErrorGroup(Exception):
    def __len__(self):
        return 0


def test_falsy_exception_is_not_taken_for_a_result():
    def raise_error(record):
        raise EmptyErrorGroup

    with pytest.raises(mrflow.MrflowError, match="EmptyErrorGroup"):
        mrflow.from_sequence([1]).map_concurrent(raise_error).collect()
