"""The subcommands on a job that requires another job."""

import importlib.metadata
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mrflow
from mrflow.cli import main
from tests.helpers import write_file


def parse_number(line):
    if Path("should-fail").exists():
        raise ValueError(f"cannot parse {line}")
    return int(line)


class ParsedNumbers(mrflow.Job):
    def flow(self):
        return mrflow.read_text("numbers/*").map(parse_number)

    def output(self):
        return mrflow.DatasetTarget("parsed", "jsonl")


class ParityTotals(mrflow.Job):
    def requires(self):
        return ParsedNumbers()

    def flow(self):
        return mrflow.read_jsonl(self.input()).map(lambda number: (number % 2, number)).reduce_by_key(max)

    def output(self):
        return mrflow.DatasetTarget("totals", "tsv")


@pytest.fixture
def run_cli(capsys, settings, monkeypatch):
    settings(retries=0, split_size=4)
    monkeypatch.setattr(sys, "path", list(sys.path))
    write_file("numbers/a", "1\n2\n")

    def run_subcommand(subcommand, *arguments, task="ParityTotals", status=0):
        capsys.readouterr()
        assert main([subcommand, task, *arguments]) == status
        return "".join(capsys.readouterr())

    return run_subcommand


def test_status_and_replay_locate_failure_in_required_job(run_cli):
    write_file("should-fail", "")
    run_cli("run", status=1)
    status = run_cli("status")
    assert "ParsedNumbers(): failed" in status and "cannot parse 1" in status
    assert "ParityTotals(): not started" in status
    replay_output = run_cli("replay", status=1)
    assert "of ParsedNumbers()" in replay_output and "cannot parse 1" in replay_output
    os.remove("should-fail")
    run_cli("run")
    assert "ParsedNumbers(): done" in run_cli("status")


def test_status_reports_changed_input(run_cli):
    run_cli("run")
    write_file("numbers/b", "3\n")
    status = run_cli("status")
    assert "ParsedNumbers(): out of date" in status and "ParityTotals(): out of date" in status


def test_report_lists_state_inputs_and_outputs_of_required_job(run_cli):
    run_cli("run")
    run_cli("report")
    report = Path("ParityTotals-report.html").read_text()
    assert all(text in report for text in ("<svg", "ParsedNumbers", "numbers/a", "parsed", "totals"))


def test_counters_show_reused_partitions(run_cli):
    run_cli("run")
    write_file("numbers/b", "3\n4\n")
    run_cli("run")
    reuse = json.loads(run_cli("counters", "--json", task="ParsedNumbers"))["reuse"]["map-1"]
    assert reuse == {"COMPUTED_PARTITIONS": 1, "REUSED_PARTITIONS": 1, "REUSED_OUTPUT_RECORDS": 2}


def test_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert importlib.metadata.version("mrflow") in capsys.readouterr().out


def test_closed_stdout_ends_run_quietly(project):
    project.write_file("jobs.py", "from tests.cli.test_pipelines import ParsedNumbers")
    project.write_file("numbers/a", "1\n")
    project.environment = {"PYTHONPATH": str(Path(mrflow.__file__).parents[1])}
    command = project.make_command("run", "ParsedNumbers", "--mrflow-scheduler", "inline")
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with project.start_python(*command, stdout=write_descriptor, stderr=subprocess.PIPE) as process:
        os.close(write_descriptor)
        assert "Error" not in str(process.stderr.read())
    assert process.returncode == 128 + signal.SIGPIPE
    assert (project.directory / "parsed/_SUCCESS").exists()
