import psutil
import pytest

from mrflow.cluster.dask import client
from tests.cluster.test_processes import baseline, read_output_files, start_until_paused, write_killable_job  # noqa: F401
from tests.helpers import WordCountJob, build_and_get_error, build_and_read, write_file
from tests.project import wait_until
from tests.servers import find_free_port, run_dask_scheduler

JOB_SOURCE = """
import luigi, mrflow

class Greeting(luigi.Config):
    word = luigi.Parameter(default="default")

class Greet(mrflow.Job):
    def output(self):
        return mrflow.DatasetTarget("out", format="text")

    def flow(self):
        return mrflow.from_sequence("ab").map(format_greeting)

def format_greeting(name):
    from package.helpers import convert_case
    print("greeting", name)
    return convert_case(Greeting().word + name)
"""


def test_user_modules_are_distributed_and_reloaded_after_edit(project, cluster):
    project.write_file("jobs.py", JOB_SOURCE)
    project.write_file("package/helpers.py", "def convert_case(text):\n    return text.upper()\n")
    command = "Greet", "--mrflow-scheduler", cluster, "--Greeting-word", "hi "
    assert project.run_and_count_commits(*command) == {"map": 2}
    assert project.read_output_lines() == ["HI A", "HI B"] and "greeting b" in project.output
    project.edit_file("package/helpers.py", "upper", "title")
    assert project.run_and_count_commits(*command) == {"map": 2}
    assert project.read_output_lines() == ["Hi A", "Hi B"]


def test_workers_can_join_and_leave_during_run(project, tmp_path_factory, baseline):  # noqa: F811
    with run_dask_scheduler(tmp_path_factory.mktemp("elastic")) as scheduler:
        first_worker = scheduler.add_worker()
        wait_until(scheduler.count_workers)
        write_killable_job(project)
        project.edit_file("jobs.py", 'Path(f"pause', f'Path(f"{project.directory}/pause')
        driver = start_until_paused(
            project, "reduce", *project.make_command("run", "KillableJob", "--mrflow-scheduler", scheduler.address)
        )
        psutil.Process(first_worker.pid).kill()
        scheduler.add_worker()
        assert driver.wait(60) == 0, driver.communicate()[0]
    assert read_output_files(project) == baseline.output_files


@pytest.mark.slow
def test_missing_workers_or_unreachable_scheduler_is_reported(settings, tmp_path_factory, monkeypatch):
    settings(wait_for_workers=0.5)
    monkeypatch.setattr(client, "_CONNECT_TIMEOUT_SECONDS", 2)
    write_file("in", "a\n")
    with run_dask_scheduler(tmp_path_factory.mktemp("empty")) as scheduler:
        settings(scheduler=scheduler.address)
        assert "has had no workers" in build_and_get_error(WordCountJob())
    settings(scheduler=f"tcp://127.0.0.1:{find_free_port()}")
    assert "Cannot reach the Dask scheduler" in build_and_get_error(WordCountJob())


def test_work_dir_inaccessible_to_workers_fails_without_retry(settings, cluster):
    write_file("in", "a\n")
    settings(scheduler=cluster, work_dir="memory://driver-only")
    assert "cannot access the work_dir memory:///driver-only" in (message := build_and_get_error(WordCountJob()))
    assert "after 1 attempt " in message
    settings(scheduler="inline")
    assert build_and_read(WordCountJob()) == [("a", 1)]
