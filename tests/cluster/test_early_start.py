"""`mrflow run` starts its cluster before it imports the user's module. This must not change observable behavior."""

import pytest

JOB_TEMPLATE = """
import os, signal, sys, tempfile
import mrflow

{import_statement}

class Evaluate(mrflow.Job):
    def flow(self):
        return mrflow.from_sequence([0]).map(lambda _: str({expression}))

    def output(self):
        return mrflow.DatasetTarget("{directory}/out", format="text")
"""


@pytest.fixture
def project(project):
    for name in "temporary", "other":
        (project.directory / name).mkdir()
    project.environment["TMPDIR"] = str(project.directory / "temporary")
    return project


def assert_no_leaked_resources(project):
    assert not project.list_processes()
    assert not [*project.directory.glob("temporary/*"), *project.directory.glob("other/*")]


@pytest.mark.parametrize(
    ("import_statement", "expression", "expected"),
    [
        ("os.environ['COLOR'] = 'red'", "os.getenv('COLOR')", "red"),
        ("os.umask(0o037)", "oct(os.umask(0o037))", "0o37"),
        ("os.environ['TMPDIR'] = os.path.abspath('other')", "os.path.basename(tempfile.gettempdir())", "other"),
    ],
)
def test_workers_inherit_process_state_set_at_import(project, import_statement, expression, expected):
    driver_statement = f"if 'run' in sys.argv: {import_statement}"
    project.write_file(
        "jobs.py",
        JOB_TEMPLATE.format(import_statement=driver_statement, expression=expression, directory=project.directory),
    )
    project.run_mrflow("run", "Evaluate")
    assert project.read_output_lines() == [expected]
    assert_no_leaked_resources(project)


@pytest.mark.parametrize(
    "import_statement",
    [
        "signal.signal(signal.SIGPIPE, signal.SIG_IGN)",
        "if 'REEXECUTED' not in os.environ: os.execve(sys.executable, sys.orig_argv, os.environ | {'REEXECUTED': '1'})",
    ],
)
def test_module_can_set_signal_handler_or_reexecute(project, import_statement):
    project.write_file(
        "jobs.py",
        JOB_TEMPLATE.format(import_statement=import_statement, expression="get_one()", directory=project.directory)
        + "def get_one(): return 1",
    )
    project.run_mrflow("run", "Evaluate")
    assert project.read_output_lines() == ["1"]
    assert_no_leaked_resources(project)


def test_failed_import_and_up_to_date_run_leak_no_cluster(project):
    project.write_file(
        "jobs.py", JOB_TEMPLATE.format(import_statement="1 / 0", expression=0, directory=project.directory)
    )
    assert "ZeroDivisionError" in project.run_mrflow("run", "Evaluate", status=1)
    assert_no_leaked_resources(project)
    project.edit_file("jobs.py", "1 / 0", "")
    assert project.run_and_count_commits("Evaluate") and not project.run_and_count_commits("Evaluate")
    assert_no_leaked_resources(project)
