"""Attempts that hang, crash, straggle or print large amounts of output."""

import json
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

import mrflow
from mrflow.cli import progress
from mrflow.cluster.base import AttemptRequest, AttemptStatus
from mrflow.cluster.dask import backend
from mrflow.driver.run_context import RunContext
from mrflow.driver.speculation import StragglerDetector
from mrflow.worker.partition_spec import Partition
from tests.helpers import build_and_get_error, build_task, make_job, write_file
from tests.project import INLINE, wait_until
from tests.servers import run_dask_scheduler

JOB_SOURCE = """
import asyncio, ctypes, os, time, luigi, mrflow

def inject_fault(fault):
    if fault == "sleep":
        time.sleep(600)
    elif fault == "native":
        sum(range(10**13))
    elif fault == "crash":
        ctypes.string_at(0)
    elif fault == "cancel":
        raise asyncio.CancelledError

class Lines(mrflow.MapReduce):
    def requires(self):
        return mrflow.Files("in")

    def output(self):
        return mrflow.DatasetTarget("out", "text")

    def mapper(self, line):
        self.incr_counter("user", "lines")
        inject_fault(line)
        yield line
"""
NO_RETRY_OPTIONS = "--mrflow-retries", 0, "--mrflow-split-size", 8


def write_faulty_job(project, fault):
    """Write jobs.py and three input files, of which in/b triggers `fault` in the mapper."""
    project.write_file("jobs.py", JOB_SOURCE)
    for name, text in ("a", "fine"), ("b", fault), ("c", "good"):
        project.write_file(f"in/{name}", text + "\n")


@pytest.mark.parametrize(("fault", "scheduler_options"), [("sleep", ()), ("native", ()), ("sleep", INLINE)], ids=str)
def test_timeout_error_reports_split_and_stack(project, fault, scheduler_options):
    write_faulty_job(project, fault)
    output = project.run_mrflow(
        "run", "Lines", *NO_RETRY_OPTIONS, "--mrflow-timeout", "1s", *scheduler_options, status=1
    )
    assert (
        "timed out after 1 s" in output
        and "input: in/b" in output
        and "in mapper\n" in output
        and "in inject_fault" in output
    )
    assert "2 of 3 partitions are committed" in output and "mrflow/worker" not in output
    assert fault == "native" or "with line='sleep'" in output


@pytest.mark.parametrize(
    ("fault", "expected"), [("crash", "input: in/b"), ("cancel", "CancelledError in mapper (jobs.py")]
)
def test_crash_error_reports_split_and_stack(project, fault, expected):
    write_faulty_job(project, fault)
    output = project.run_mrflow("run", "Lines", *NO_RETRY_OPTIONS, status=1)
    assert (
        expected in output
        and "in inject_fault" in output
        and "failed after 1 attempt " in output
        and "2 of 3 part" in output
    )


@pytest.mark.parametrize("scheduler_options", [(), INLINE], ids=["local", "inline"])
def test_status_shows_running_attempt(project, scheduler_options):
    write_faulty_job(project, "sleep")
    driver = project.start_python(*project.make_command("run", "Lines", *NO_RETRY_OPTIONS, *scheduler_options))
    wait_until(lambda: [path for path in Path().glob(".mrflow/steps/*/*.running.json") if "in/b" in path.read_text()])
    running_attempts = project.run_mrflow_json("status", "Lines", "--stacks")["running"]
    (attempt,) = [attempt for attempt in running_attempts if attempt["input"] == "in/b"]
    assert attempt["partition"] == 1 and attempt["seconds"] > 0 and "time.sleep(600)" in attempt["stack"]
    assert "running: map-1 partition 1, for " in project.run_mrflow("status", "Lines")
    driver.kill()
    driver.wait()
    assert project.run_mrflow_json("status", "Lines")["running"] == []


def test_progress_reports_longest_running_partition(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_REPORT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("mrflow.driver.heartbeat._HEARTBEAT_INTERVAL_SECONDS", 0.02)
    RunContext.get_current().listeners.append(progress.LineProgressDisplay())
    build_task(make_job(lambda: mrflow.from_sequence([0, 0.3], 2).map(time.sleep)))
    assert "1 of 2 partitions, 0 reused; running longest: partition 1 for " in capsys.readouterr().err


def test_speculative_attempt_supersedes_stopped_worker(project):
    write_faulty_job(project, "stop")
    project.edit_file("jobs.py", '    if fault == "sleep":', STOP_ONCE_SOURCE + '    if fault == "sleep":')
    project.run_mrflow(
        "run", "Lines", *NO_RETRY_OPTIONS, "--mrflow-speculate", "--mrflow-workers", 2, "--mrflow-untracked", "stopped"
    )
    report = project.run_mrflow_json("counters", "Lines")
    assert project.read_output_lines() == ["fine", "good", "stop"] and report["counters"]["user"] == {"lines": 3}
    assert (report["attempts"]["LAUNCHED_ATTEMPTS"], report["attempts"]["FAILED_ATTEMPTS"]) == (4, 0)
    project.run_mrflow("report", "Lines")
    assert '<rect class="superseded"' in Path("Lines-report.html").read_text()
    wait_until(lambda: not project.list_processes())


STOP_ONCE_SOURCE = f"""    if fault == "stop" and not os.path.exists("stopped"):
        open("stopped", "w").close()
        os.kill(os.getpid(), {int(signal.SIGSTOP)})
"""


def test_large_partition_is_not_straggler():
    detector = StragglerDetector()
    detector.record_duration(cost=100, seconds=1)
    small, large = (AttemptStatus(AttemptRequest(Partition(0, "", None, cost)), "", 0) for cost in (100, 1000))
    assert detector.is_straggler(small, elapsed_seconds=5) and not detector.is_straggler(large, elapsed_seconds=15)


def test_shared_cluster_loses_one_worker_per_crash_and_survives_timeout(project, tmp_path_factory):
    with run_dask_scheduler(directory := tmp_path_factory.mktemp("crashing")) as scheduler:
        workers = [scheduler.add_worker() for _ in range(3)]
        wait_until(lambda: scheduler.count_workers() >= 3)
        write_file("scheduler.json", json.dumps({"address": scheduler.address}))
        command = "run", "Lines", *NO_RETRY_OPTIONS, "--mrflow-scheduler", "scheduler.json"
        write_faulty_job(project, "crash")
        assert "input: in/b" in project.run_mrflow(*command, status=1)
        assert sum(worker.poll() is not None for worker in workers) == 1, (directory / "log").read_text()
        write_faulty_job(project, "sleep")
        output = project.run_mrflow(*command, "--mrflow-timeout", 1, status=1)
        assert "with line='sleep'" in output


def test_adaptive_cluster_scales_up_from_zero_workers(project):
    project.write_file(
        "adaptive.py",
        """
        import dask.bag, luigi, mrflow
        from distributed import LocalCluster

        if __name__ == "__main__":
            with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster:
                cluster.adapt(minimum=0, maximum=1, interval="100ms")
                luigi.configuration.get_config().set("mrflow", "scheduler", cluster.scheduler_address)
                print(mrflow.from_sequence([3]).map(lambda n: dask.bag.range(n, 1).sum().compute()).collect())
        """,
    )
    assert "[3]" in project.run_python("adaptive.py")


def test_worker_startup_failure_is_reported(project):
    project.environment = {"DASK_DISTRIBUTED__WORKER__PRELOAD": '["no_such_module"]'}
    write_faulty_job(project, "ok")
    output = project.run_mrflow("run", "Lines", status=1)
    assert "workers cannot start" in output and "no_such_module" in output


def test_default_worker_count_is_limited_by_memory(monkeypatch):
    monkeypatch.setattr(backend, "CPU_COUNT", 64)
    monkeypatch.setattr(backend.system, "MEMORY_LIMIT", 4 * 10**9)
    assert backend.get_default_worker_count(memory=256_000_000) == 4


def test_worker_output_is_forwarded_in_full_and_escaped(project):
    write_faulty_job(project, "ok")
    project.edit_file(
        "jobs.py", "inject_fault(line)", "self.incr_counter('a', chr(27)), print(chr(27) + 'x' * 3_000_000)"
    )
    output = project.run_mrflow("run", "Lines")
    assert output.count("x") >= 9_000_000 and chr(27) not in output and "a / \\x1b: 3" in output


def test_plan_check_exit_status_and_replay_profile(project):
    write_faulty_job(project, "ok")
    project.run_mrflow("plan", "Lines", "--check", status=1)
    project.run_mrflow("run", "Lines", *INLINE)
    project.run_mrflow("plan", "Lines", "--check")
    output = project.run_mrflow("replay", "Lines", "--step", "map-1", "--profile")
    assert output.index("mapper (jobs.py") < output.index("mrflow: reading")
    assert project.run_mrflow_json("counters", "Lines")["cpu_milliseconds"].keys() == {"map-1"}


def test_notebook_traceback_is_truncated():
    with pytest.raises(mrflow.MrflowError) as exc_info:
        mrflow.from_sequence(["x"]).map(int).collect()
    line, message = exc_info.value._render_traceback_()
    assert line.strip().startswith("mrflow.from_sequence") and f"collect ({os.path.basename(__file__)}:" in message
    assert "the setting max_bad_records" in message and "--" not in message


def test_reported_counts_match_executed_partitions(project):
    project.write_file("in.csv", "k\n" + "a\n" * 20)
    project.write_file(
        "jobs.py",
        """
        import mrflow

        class Joined(mrflow.Job):
            def output(self):
                return mrflow.DatasetTarget("out", "jsonl")

            def flow(self):
                keys = mrflow.read_csv("in.csv").map(lambda row: (row["k"], 1))
                return mrflow.from_sequence([keys.join(mrflow.from_sequence([("a", 1)]), 3).count()])
        """,
    )
    output = project.run_mrflow("run", "Joined", *INLINE, "--mrflow-split-size", 6)
    assert "map-1: done, 7 of 7" in output and "reduce      21 records in\n" in output
    assert [shuffle["reducers"] for shuffle in project.run_mrflow_json("blocks", "Joined")["shuffles"]] == [3, 3]


def test_attempt_that_suppresses_timeout_does_not_commit(settings):
    def sleep_ignoring_errors(seconds):
        with suppress(BaseException):
            time.sleep(seconds)

    settings(timeout=0.1, retries=0)
    assert "timed out after 0.1 s" in build_and_get_error(
        make_job(lambda: mrflow.from_sequence([9]).map(sleep_ignoring_errors))
    )
