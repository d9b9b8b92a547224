"""The subcommands, called in the test process on a job that fails and is then fixed."""

import json
import os
import pty
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import luigi
import luigi.mock
import pytest

import mrflow
from mrflow.cli import main
from mrflow.cli.commands import SUBCOMMANDS
from tests.cluster.test_processes import start_until_paused, write_killable_job
from tests.helpers import WordCountJob, flip_bit, read_files, write_file
from tests.project import INLINE, ROOT, wait_until

MARKUP = "<script>alert(1)</script>"


class Inspected(WordCountJob):
    limit = luigi.IntParameter(default=0)
    n_reduce_tasks = 2

    def output(self):
        return mrflow.DatasetTarget(self.path, format="tsv")

    def mapper(self, line):
        if "bad" in line and Path("should-fail").exists():
            raise ValueError(line)
        yield from super().mapper(line)


@pytest.fixture
def run_cli(capsys, settings, monkeypatch):
    """Return a function that runs a subcommand, asserts its exit status, and returns its output or parsed JSON."""
    settings(split_size=40, spill_records=4, retries=1)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_file("in", "a b a c a b a d a b a c a b a e a b a f\n" + f"a bad {MARKUP}\n")

    def run_subcommand(subcommand, *arguments, status=0, task=("Inspected",)):
        capsys.readouterr()
        assert main([subcommand, *task, *map(str, arguments)]) == status
        captured = capsys.readouterr()
        return json.loads(captured.out) if "--json" in arguments else captured.out + captured.err

    return run_subcommand


@pytest.fixture
def failed_run(run_cli):
    """Run the job once, so that map partition 1 fails."""
    write_file("should-fail", "")
    assert "map partition 1 failed after 2 attempts" in run_cli("run", status=1)


@pytest.mark.parametrize("name", SUBCOMMANDS)
def test_help_includes_example(name, capsys):
    assert main([name, "--help"]) == 0
    assert f"example:\n  mrflow {name} " in capsys.readouterr().out


def test_help_does_not_import_heavy_modules(project):
    import_log = project.run_python("-X", "importtime", "-m", "mrflow", "--help")
    assert "invalidate" in import_log and not any(
        f" {name}\n" in import_log for name in ("luigi", "numpy", "rich", "fsspec")
    )


def test_usage_errors_are_reported(run_cli):
    assert "There is no module 'jobs.py'" in run_cli("run", "--module", "jobs.py", status=1)
    assert "Did you mean" in run_cli("run", task=["Inspectd"], status=1)
    assert "memory cannot be 'lots'" in run_cli("status", "--mrflow-memory", "lots", status=1)
    assert "has no run" in run_cli("report", status=1)


@pytest.mark.parametrize(("import_statement", "flow_expression"), [("1 / 0", ""), ("", "1 / 0"), ("1 / / 0", "")])
def test_traceback_starts_in_user_code(project, import_statement, flow_expression):
    project.write_file(
        "jobs.py",
        f"""
        import mrflow
        {import_statement}

        class Broken(mrflow.Job):
            def flow(self):
                return {flow_expression}

            def output(self):
                return mrflow.DatasetTarget("out", "text")
        """,
    )
    output = project.run_mrflow("run", "Broken", *INLINE, status=1)
    (frame,) = [line for line in output.splitlines() if line.startswith("  File ")]
    assert "jobs.py" in frame and "/ 0" in output


def test_status_and_replay_locate_failure(run_cli, failed_run):
    status = run_cli("status", "--json")
    assert (status["state"], status["steps"][0]["partitions"]) == ("failed", ["committed", "failed"])
    assert "1 of 2" in (text := run_cli("status")) and "failed partitions: 1" in text and "in, line 2" in text
    before = read_files(".mrflow")
    assert "ValueError in mapper" in run_cli("replay", status=1)
    os.remove("should-fail")
    assert "MAP_OUTPUT_RECORDS" in run_cli("replay")
    assert "has no partition 9" in run_cli("replay", "--step", "map-1", "--partition", 9, status=1)
    assert "settings changed: split_size" in run_cli("replay", "--mrflow-split-size", 999, status=1)
    assert read_files(".mrflow") == before
    assert "1 reused" in run_cli("run")
    assert run_cli("status", "--json")["last_failure"] is None


def test_replay_opens_debugger_in_user_frame(project):
    project.write_file("jobs.py", "from tests.cli.test_commands import Inspected")
    project.write_file("in", "a bad line\n")
    project.write_file("should-fail", "")
    project.environment = {"PYTHONPATH": str(ROOT)}
    arguments = "Inspected", "--step", "map-1", "--pdb"
    assert "'A BAD LINE'" in project.run_mrflow("replay", *arguments, input="p line.upper()\nq\n", status=1)


def test_plan_does_not_modify_files(run_cli, failed_run):
    before = read_files(".")
    step = run_cli("plan", "--json")["steps"][0]
    assert (step["state"], step["pending"], step["partitions"], step["reason"]) == (
        "would run",
        1,
        2,
        "not finished before",
    )
    assert read_files(".") == before
    os.remove("should-fail")
    run_cli("run")
    assert "complete" in run_cli("plan")
    write_file("in", "new\n")
    assert "stage 1: read_text > mapper > shuffle" in (text := run_cli("plan")) and "1 input file changed" in text


def test_counters_explain_combiner_input(run_cli):
    run_cli("run")
    report = run_cli("counters", "--json")
    assert report["counters"] == Inspected().counters()
    assert report["steps"]["spill-merge-1"]["framework"]["COMBINE_INPUT_RECORDS"] == 15
    assert "MAP_OUTPUT_RECORDS=23" in (text := run_cli("counters"))
    assert "exceeds map output by 15" in text and "at the spill merge" in text


def test_cat_and_blocks_show_output_and_shuffle_data(run_cli):
    run_cli("run")
    assert "a\t11" in run_cli("cat").splitlines()
    assert len(run_cli("cat", task=["--limit", "2", "Inspected"]).splitlines()) == 2
    assert "('a', 10)" in run_cli("cat", "--step", "spill-merge-1")
    assert sorted(run_cli("cat", "--step", "reduce-1").splitlines())[1] == "('a', '11')"
    (shuffle,) = run_cli("blocks", "--json")["shuffles"]
    assert [len(step["files"]) for step in shuffle["steps"]] == [6, 1, 0] and shuffle["reducers"] == 2
    assert "└── " in run_cli("blocks")


def test_task_parameter_takes_precedence_after_task_name(run_cli):
    run_cli("run", "--limit", 1)
    assert len(run_cli("cat", "--limit", 1).splitlines()) == 8


@pytest.mark.parametrize("pattern", [".mrflow/steps/map*/*.data", ".mrflow/steps/reduce*/*.receipt.json", "out/part-*"])
def test_verify_detects_corruption_and_invalidate_recovers(run_cli, pattern):
    run_cli("run")
    assert "no errors" in run_cli("verify")
    flip_bit(corrupt_path := next(Path().glob(pattern)))
    assert corrupt_path.name in run_cli("verify", status=1)
    run_cli("invalidate")
    assert "5 computed, 0 reused" in (text := run_cli("run")) and "invalidated" in text
    run_cli("verify")


def test_invalidate_reruns_only_selected_step(run_cli):
    run_cli("run")
    run_cli("invalidate", "--step", "reduce-1")
    assert Path("out/_SUCCESS").exists() and not Inspected().complete()
    assert "2 computed, 3 reused" in run_cli("run")


def test_gc_removes_only_superseded_files(run_cli):
    run_cli("run")
    write_file("in", "other words\n")
    run_cli("run")
    orphan_path = write_file(next(Path(".mrflow/steps").iterdir()) / "spill_0_abandoned.data", "x")
    foreign_path, output_files = write_file(".mrflow/steps/notes.txt", ""), read_files("out")
    assert run_cli("gc", "--older-than", "1h", "--json", task=[])["files"] == {}
    removable_files = run_cli("gc", "--dry-run", "--json", task=[])["files"]
    assert len(removable_files) > 10 and Path(orphan_path).exists()
    assert f"Removed {len(removable_files)} files" in run_cli("gc")
    assert not Path(orphan_path).exists() and Path(foreign_path).exists()
    assert read_files("out") == output_files and Inspected().complete()
    assert "no errors" in run_cli("verify")


def test_gc_removes_unreferenced_staged_inputs(run_cli):
    class StagedInputJob(mrflow.Job):
        def output(self):
            return mrflow.DatasetTarget("copied", format="text")

        def flow(self):
            return mrflow.read_text(luigi.mock.MockTarget("words"))

    for text in "old", "new":
        with luigi.mock.MockTarget("words").open("w") as file:
            file.write(text)
        assert luigi.build([StagedInputJob()], local_scheduler=True)
    assert len(list(Path(".mrflow/inputs").glob("*/*"))) == 2
    run_cli("gc", task=[])
    assert [path.read_text() for path in Path(".mrflow/inputs").glob("*/*")] == ["new"]


def test_gc_preserves_files_of_running_job(project):
    write_killable_job(project)
    driver = start_until_paused(
        project, "cogroup", *project.make_command("run", "KillableJob", "--mrflow-scheduler", "inline")
    )
    work_dir = project.directory / ".mrflow"
    wait_until(lambda: list(work_dir.glob("steps/cogroup-*/*.running.json")))
    assert project.run_mrflow_json("gc", "KillableJob")["files"] == {}
    driver.kill()
    driver.wait()
    (heartbeat,) = (name for name in project.run_mrflow_json("gc", "KillableJob")["files"] if not name.endswith(".tmp"))
    assert heartbeat.endswith(".running.json")
    assert project.run_and_count_commits("KillableJob", "--mrflow-scheduler", "inline") == {"cogroup": 3}


class ReportParser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(Path("Inspected-report.html").read_text())

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.text += data


def test_report_escapes_user_text(run_cli, failed_run):
    run_cli("report")
    assert "map partition 1 failed" in ReportParser().text and MARKUP in ReportParser().text
    assert "1 bad record, in out/_bad_records.jsonl" in run_cli("run", "--mrflow-max-bad-records", 1)
    run_cli("report")
    report = ReportParser()
    assert "resumed" in report.text and "Bad records" in report.text and MARKUP in report.text
    assert "svg" in report.tags and not report.tags & {"script", "src", "href"}


def test_progress_uses_bars_on_terminal_and_lines_on_pipe(project):
    arguments = project.make_command("run", "KillableJob", "--mrflow-scheduler", "inline")
    write_killable_job(project)
    piped_output = project.run_python(*arguments)
    assert "KillableJob map-1: done, 5 of 5 partitions" in piped_output
    assert "\x1b" not in piped_output and "DEBUG" not in piped_output and "Luigi" not in piped_output
    primary_fd, secondary_fd = pty.openpty()
    project.environment = {"TERM": "xterm", "COLUMNS": "80"}
    with project.start_python(*arguments, "--name", "again", stderr=secondary_fd, stdout=subprocess.DEVNULL) as process:
        os.close(secondary_fd)
        terminal_output = b""
        with pytest.raises((OSError, EOFError)):  # On Linux, reading a closed pty raises EIO.
            while chunk := os.read(primary_fd, 4096):
                terminal_output += chunk
            raise EOFError
    os.close(primary_fd)
    assert process.returncode == 0 and b"records/s" in terminal_output and "━".encode() in terminal_output
