"""Luigi's task policies, such as event handlers, timeouts and retries, applied to jobs."""

from pathlib import Path

import luigi
import pytest

import mrflow
from mrflow.driver.run_context import RunContext
from tests.helpers import WordCountJob, write_file
from tests.project import INLINE, wait_until

BASE_SOURCE = """
import os, time, luigi, luigi.tools.range, mrflow

def log_event(text):
    with open("events.log", "a") as log:
        log.write(text + "\\n")

class Base(mrflow.Job):
    def output(self):
        return mrflow.DatasetTarget(f"out/{self.task_id}", "text")

    def flow(self):
        return mrflow.from_sequence([1]).map(self.process_record)

    def process_record(self, number):
        return number
"""


def write_jobs(project, source):
    """Write jobs.py with BASE_SOURCE followed by the dedented `source`."""
    project.write_file("jobs.py", source)
    project.write_file("jobs.py", BASE_SOURCE + Path("jobs.py").read_text())


def read_events():
    return Path("events.log").read_text().splitlines()


@pytest.mark.parametrize("workers", [1, 2])
def test_job_failure_handlers_fire_once(project, workers):
    write_jobs(
        project,
        """
        @luigi.Task.event_handler(luigi.Event.FAILURE)
        def log_failure(task, error):
            log_event(f"handler {task} {'ZeroDivisionError' in str(error)}")

        class Failing(Base):
            def flow(self):
                inputs = [mrflow.from_sequence([number]).map(lambda n: (n / 0, n)) for number in (1, 2)]
                return inputs[0].join(inputs[1])

            def on_failure(self, error):
                log_event("on_failure")
        """,
    )
    output = project.run_mrflow("run", "Failing", "--workers", workers, *INLINE, status=1)
    assert read_events() == ["handler Failing() True", "on_failure"] and output.endswith("Failed: Failing()\n")


def test_steps_inherit_job_policies():
    class JobWithPolicies(WordCountJob):
        priority, resources, worker_timeout, retry_count, owner_email = 7, {"database": 1}, 60, 2, "ops@example.com"

    write_file("in", "a\n")
    with RunContext.get_current().enter_scope():
        step, *_ = next(JobWithPolicies().run())
    policies = step.priority, step.process_resources(), step.worker_timeout, step.retry_count, step.owner_email
    assert policies == (7, {"database": 1}, 60, 2, "ops@example.com")


def test_worker_timeout_fails_one_task_and_keeps_cluster(project):
    write_jobs(
        project,
        """
        class Hanging(Base):
            worker_timeout, priority = 4, 1

            def process_record(self, number):
                log_event("hanging")
                time.sleep(600)

        class Sleeping(luigi.Task):
            worker_timeout = 1

            def run(self):
                log_event("sleeping")
                time.sleep(600)

        class Delayed(Base):
            def requires(self):
                return Delay()

            def process_record(self, number):
                time.sleep(2)
                return number

        class Delay(luigi.Task):
            def complete(self):
                return os.path.exists("paused")

            def run(self):
                time.sleep(3)
                open("paused", "w").close()

        class All(luigi.WrapperTask):
            def requires(self):
                return Hanging(), Sleeping(), Delayed()
        """,
    )
    output = project.run_mrflow("run", "All", "--workers", 3, "--mrflow-workers", 1, status=1)
    assert sorted(read_events()) == ["hanging", "sleeping"] and "Delayed finished" in output
    assert output.endswith("Failed: Hanging()\nFailed: Sleeping()\n")
    wait_until(lambda: not project.list_processes())


def test_luigi_retries_flow_that_raised(project):
    project.write_file(
        "luigi.cfg", "[scheduler]\nretry_delay=0\n[worker]\nkeep_alive=true\nwait_interval=0.05\nwait_jitter=0\n"
    )
    write_jobs(
        project,
        """
        class Flaky(Base):
            retry_count = 3

            def flow(self):
                if not os.path.exists("events.log"):
                    log_event("raised")
                    raise RuntimeError("once")
                return super().flow()
        """,
    )
    project.run_python("-m", "luigi", "--module", "jobs", "Flaky", "--local-scheduler", *INLINE)
    assert read_events() == ["raised"] and list(Path("out").glob("*/_SUCCESS"))


def test_range_daily_progresses_and_reports_failed_day(project):
    write_jobs(
        project,
        """
        class Day(Base):
            day = luigi.DateParameter()

            def process_record(self, number):
                return 1 / (self.day.day - 6)
        """,
    )
    range_arguments = "RangeDaily", "--of", "Day", "--start", "2026-11-01", "--stop", "2026-11-07", "--days-back", 9999
    for completed_count in 2, 4, 5:
        output = project.run_mrflow(
            "run", *range_arguments, "--RangeDaily-task-limit", 2, *INLINE, status=int(completed_count == 5)
        )
        assert len(list(Path("out").glob("*/_SUCCESS"))) == completed_count
    project.run_mrflow("plan", *range_arguments, "--check", status=1)
    completed_range_arguments = [argument if argument != "2026-11-07" else "2026-11-06" for argument in range_arguments]
    project.run_mrflow("plan", *completed_range_arguments, "--check")
    assert "has no work left" in project.run_mrflow("counters", *completed_range_arguments, status=1)
    assert "Day(day=2026-11-06): map partition 0 failed" in output and output.endswith("Failed: Day(day=2026-11-06)\n")


def test_batch_method_is_rejected():
    class Batched(WordCountJob):
        day = luigi.IntParameter(default=1, batch_method=max)

    with pytest.raises(mrflow.MrflowError, match="day has a batch_method"):
        Batched().deps()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_spawn_and_forkserver_workers_receive_configuration(project, method):
    write_jobs(
        project,
        f"""
        import multiprocessing
        multiprocessing.set_start_method("{method}", force=True)

        class Greeting(luigi.Config):
            word = luigi.Parameter(default="default")

        class Files(Base):
            def process_record(self, number):
                return Greeting().word
        """,
    )
    output = project.run_mrflow(
        "run", "Files", "--workers", 2, "--mrflow-work-dir", "other-work-dir", "--Greeting-word", "hi"
    )
    assert "map-1: done" in output and not Path(".mrflow").exists()
    assert [part.read_text() for part in Path("out").glob("*/part-*")] == ["hi\n"]
    wait_until(lambda: not project.list_processes())


def test_assistant_runs_job_with_hidden_parameters(project, luigid):
    write_file("in", "a\n")
    write_jobs(
        project,
        """
        class Hidden(Base):
            word = luigi.Parameter(visibility=luigi.parameter.ParameterVisibility.HIDDEN)

            def requires(self):
                return mrflow.Files("in", storage_options={"unused": 1})

            def flow(self):
                return mrflow.read_text(self.input()).map(lambda line: (line + self.word, 1)).group_by_key().keys()

        class Idle(luigi.WrapperTask):
            pass
        """,
    )
    luigi_command = "-m", "luigi", "--module", "jobs", "--scheduler-url", luigid, *INLINE
    project.run_python(*luigi_command, "Hidden", "--word", "b", "--workers", 0)
    output = project.run_python(*luigi_command, "Idle", "--assistant")
    assert [part.read_text() for part in Path("out").glob("*/part-*")] == ["ab\n"], output
