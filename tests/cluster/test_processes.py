"""The default local cluster with real signals, Luigi worker processes and luigid."""

import json
import shutil
import signal
import urllib.parse
import urllib.request
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests.cluster import killable
from tests.helpers import read_files
from tests.project import INLINE, Project, wait_until

LUIGI_COMMAND = "-m", "luigi", "--module", "jobs"


def write_killable_job(project):
    shutil.copy(killable.__file__, project.directory / "jobs.py")
    project.write_file("in.txt", killable.INPUT_TEXT)


@pytest.fixture
def project(project):
    write_killable_job(project)
    return project


class Baseline(NamedTuple):
    """The result of an uninterrupted run of KillableJob."""

    output_files: dict[str, bytes]
    commit_count: int


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("baseline"))
    write_killable_job(project)
    project.run_mrflow("run", "KillableJob", *INLINE)
    return Baseline(read_output_files(project), len(project.read_commit_records()))


def read_output_files(project):
    return {name: data for name, data in read_files(project.directory / "out").items() if name != "_mrflow.json"}


def start_until_paused(project, phase, *arguments):
    """Start `python *arguments` and return the process once a partition has paused in `phase`."""
    project.write_file(f"pause-{phase}", "")
    driver = project.start_python(*arguments)
    wait_until(lambda: (project.directory / f"paused-{phase}").exists() or driver.poll() is not None)
    assert driver.poll() is None, driver.communicate()[0]
    (project.directory / f"pause-{phase}").unlink()
    return driver


def assert_resumes(project, baseline, *arguments):
    committed = project.read_commit_records()
    assert sum(project.run_and_count_commits("KillableJob", *arguments).values()) == baseline.commit_count - len(
        committed
    )
    assert read_output_files(project) == baseline.output_files
    assert committed.items() <= project.read_commit_records().items()
    assert not project.list_processes()


@pytest.mark.parametrize(
    ("phase", "signal_number"),
    [(phase, signal.SIGKILL) for phase in ("map", "merge", "reduce", "cogroup")]
    + [("map", signal.SIGTERM), ("reduce", signal.SIGINT)],
)
def test_run_resumes_after_driver_is_killed(project, baseline, phase, signal_number):
    driver = start_until_paused(project, phase, *project.make_command("run", "KillableJob"))
    assert project.run_mrflow_json("status", "KillableJob")["state"] == "running"
    driver.send_signal(signal_number)
    output = driver.communicate(timeout=20)[0]
    assert driver.returncode != 0 and "Traceback" not in output
    wait_until(lambda: not project.list_processes(), 10)
    assert not Path("out").exists()
    assert_resumes(project, baseline, *INLINE)


def test_local_cluster_is_private_and_survives_worker_loss(project, baseline):
    driver = start_until_paused(project, "cogroup", *project.make_command("run", "KillableJob"))
    connections = [connection for process in project.list_processes() for connection in process.net_connections()]
    assert connections and {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
    (supervisor,) = psutil.Process(driver.pid).children()
    contact_path = Path(supervisor.cmdline()[-2], "contact")
    assert contact_path.parent.stat().st_mode & 0o077 == 0
    address = json.loads(contact_path.read_text())["address"]
    untrusted_client_source = (
        f"from distributed import *; Client({address!r}, timeout=1, security=Security.temporary())"
    )
    assert "certificate verify failed" in project.run_python("-c", untrusted_client_source, status=1)
    for worker in sorted(supervisor.children(), key=lambda child: child.pid)[1:]:
        worker.kill()
    assert driver.wait(60) == 0
    assert read_output_files(project) == baseline.output_files
    assert not project.list_processes() and not contact_path.parent.exists()


def test_partition_that_kills_worker_fails_after_retries(project, baseline):
    project.write_file("kill-worker", "")
    assert project.run_and_count_commits("KillableJob", status=1) == {"map": 4}
    assert "map partition 2 failed after 4 attempts" in project.output and "Its worker died" in project.output
    Path("kill-worker").unlink()
    assert_resumes(project, baseline, *INLINE)


def test_concurrent_drivers_both_succeed(project, baseline):
    drivers = [project.start_python(*project.make_command("run", "KillableJob")) for _ in range(2)]
    outputs = [driver.communicate()[0] for driver in drivers]
    assert [driver.returncode for driver in drivers] == [0, 0], outputs
    assert read_output_files(project) == baseline.output_files
    assert len(project.read_commit_records()) == baseline.commit_count


def test_luigi_workers_share_one_cluster(project):
    output = project.run_python(
        *LUIGI_COMMAND, "MultipleKillables", "--local-scheduler", "--workers", 4, "--mrflow-workers", 2
    )
    summary = output.partition("Luigi Execution Summary")[2]
    assert "looks :)" in summary and "mrflow.Cogroup" in summary
    assert len({json.loads(record)["body"]["worker"] for record in project.read_commit_records().values()}) <= 2
    assert all(len(project.read_output_lines(f"out{number}")) == 41 for number in range(4))
    assert not project.list_processes()


def test_killed_luigi_workers_leave_no_orphan_processes(project):
    start_until_paused(project, "map", *LUIGI_COMMAND, "MultipleKillables", "--local-scheduler", "--workers", 4).kill()
    wait_until(lambda: not project.list_processes(), 15)


def test_luigid_shows_steps_and_killed_run_resumes(project, baseline, luigid):
    def call_api(method, **arguments):
        query = urllib.parse.urlencode({"data": json.dumps(arguments)})
        with urllib.request.urlopen(f"{luigid}/api/{method}?{query}") as response:
            return json.load(response)["response"]

    driver = start_until_paused(
        project, "cogroup", *project.make_command("run", "KillableJob", "--scheduler-url", luigid)
    )
    tasks = {task["name"]: task for task in sorted(call_api("graph").values(), key=lambda task: task["name"])}
    assert tasks["mrflow.Cogroup"]["status"] == "RUNNING"
    assert (tasks["mrflow.Map"]["status"], tasks["mrflow.Map"]["progress_percentage"]) == ("DONE", 100)
    assert "partitions" in tasks["mrflow.Map"]["status_message"]
    driver.kill()
    driver.wait()
    assert_resumes(project, baseline, "--scheduler-url", luigid, *INLINE)


def test_run_waits_for_task_marked_running_in_luigid(project, luigid):
    task_source = "\n\nclass Slow(luigi.Task):\n    def output(self):\n        return luigi.LocalTarget('done')\n\n"
    task_source += "    def run(self):\n        pause_if_requested('slow')\n        Path('done').touch()\n"
    project.write_file("jobs.py", Path("jobs.py").read_text() + task_source)
    start_until_paused(project, "slow", *project.make_command("run", "Slow", "--scheduler-url", luigid)).kill()
    assert "Waiting for Slow()" in project.run_mrflow("run", "Slow", "--scheduler-url", luigid)
    assert Path("done").exists()


SCRIPT_SOURCE = """
import dataclasses, enum, logging, os, random
from random import random as random_float
import luigi, psutil, mrflow, helpers

class Size(enum.Enum):
    BIG = 1

@dataclasses.dataclass(frozen=True)
class Key:
    size: Size

def to_pair(number):
    print("printed", number)
    logging.warning("logged %d", number)
    return Key(Size.BIG), helpers.scale_number(number)

class Sum(mrflow.Job):
    def output(self):
        return mrflow.DatasetTarget("out", format="records")

    def flow(self):
        return mrflow.from_sequence([1, 2]).map(to_pair).reduce_by_key(self.add_values)

    def add_values(self, left, right):
        return left + right

helpers.FACTOR = 10
pairs = mrflow.from_sequence([1, 2]).map(to_pair)
assert pairs.group_by_key().collect() == [(Key(Size.BIG), [10, 20])]
assert mrflow.from_sequence(range(8), 8).map(lambda _: random_float()).distinct().count() == 8
os.environ["LATE"] = "set"
assert mrflow.from_sequence([0]).map(lambda _: (os.environ["LATE"], os.getpid() != DRIVER_PID)).first() == ("set", True)
assert luigi.build([Sum()], local_scheduler=True, log_level="WARNING")
assert not psutil.Process().children()
assert list(Sum().output().read()) == [(Key(Size.BIG), 30)]
"""


def test_script_with_local_classes_needs_no_main_guard(project):
    project.write_file("helpers.py", "FACTOR = 1\n\ndef scale_number(number):\n    return FACTOR * number\n")
    project.write_file(
        "script.py", SCRIPT_SOURCE.replace("helpers.FACTOR = 10", "helpers.FACTOR, DRIVER_PID = 10, os.getpid()")
    )
    output = project.run_python("script.py")
    assert output.count("printed 2") == output.count("logged 2") == 2
    assert not Path(".mrflow/scratch").exists()
    assert not project.list_processes()
