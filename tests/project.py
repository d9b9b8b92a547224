"""A user's project directory, in which mrflow runs as a subprocess."""

import json
import os
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers import read_commit_records

ROOT = Path(__file__).parents[1]
STARTUP_PREFIXES = (
    "PYTHONHASHSEED",
    "PYTHONOPTIMIZE",
    "LUIGI",
    "FSSPEC",
)  # Of the variables that are read before or during imports.
INLINE = ("--mrflow-scheduler", "inline")


def wait_until(condition, timeout_seconds=60):
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after timeout_seconds={timeout_seconds}."
        time.sleep(0.01)
    return value


class Project:
    def __init__(self, directory, fork_servers=None):
        """Without `fork_servers`, a `ForkServerPool`, each command starts a new interpreter."""
        self._fork_servers = fork_servers
        self.directory = Path(directory)
        # Every descendant process inherits this ID in the environment variable MRFLOW_TEST_PROJECT_ID.
        self.project_id = uuid.uuid4().hex
        self.environment = {}

    def write_file(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))

    def edit_file(self, name, old, new):
        path = self.directory / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))
        # Python reuses a .pyc file if the source has the same size and the same mtime in whole seconds.
        for bytecode_path in self.directory.glob("**/__pycache__/*.pyc"):
            bytecode_path.unlink()

    def _get_environment(self):
        return os.environ | {"MRFLOW_TEST_PROJECT_ID": self.project_id} | self.environment

    def start_python(self, *arguments, **options):
        environment = self._get_environment()
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "cwd": self.directory} | options
        return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **options)

    def run_python(self, *arguments, status=0, input=None, **options):
        has_startup_options = options or input or any(name.startswith(STARTUP_PREFIXES) for name in self.environment)
        if (
            self._fork_servers
            and (arguments[:2] == ("-m", "mrflow") or arguments == ("jobs.py",))
            and not has_startup_options
        ):
            job_source = "".join(path.read_text(errors="replace") for path in self.directory.glob("jobs.py"))
            actual_status, output = self._fork_servers.get_server(job_source).run_python(
                list(map(str, arguments)), self.directory, self._get_environment()
            )
        else:
            process = self.start_python(*arguments, stdin=subprocess.PIPE, **options)
            output = process.communicate(input, timeout=150)[0]
            actual_status = process.returncode
        assert actual_status == status, output
        return output

    @staticmethod
    def make_command(subcommand, *arguments):
        return "-m", "mrflow", subcommand, "--module", "jobs", *arguments

    def run_mrflow(self, subcommand, *arguments, **options):
        return self.run_python(*self.make_command(subcommand, *arguments), **options)

    def run_mrflow_json(self, subcommand, *arguments, **options):
        return json.loads(self.run_mrflow(subcommand, *arguments, "--json", **options))

    def read_commit_records(self):
        return read_commit_records(self.directory / ".mrflow")

    def run_and_count_commits(self, *arguments, **options):
        """Call `mrflow run`, store its output in `self.output`, and return {step kind: new commit record count}."""
        before = self.read_commit_records()
        self.output = self.run_mrflow("run", *arguments, **options)
        step_kinds = [
            path.split("/")[1].split("-")[0]
            for path, data in self.read_commit_records().items()
            if before.get(path) != data
        ]
        return {step_kind: step_kinds.count(step_kind) for step_kind in step_kinds}

    def read_output_lines(self, output_directory="out"):
        assert (self.directory / output_directory / "_SUCCESS").exists()
        return sorted(
            line
            for part in (self.directory / output_directory).glob("part-*")
            for line in part.read_text().splitlines()
        )

    def list_processes(self):
        """Return the live processes that this project started, directly or indirectly."""
        processes = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (
                    process.environ().get("MRFLOW_TEST_PROJECT_ID") == self.project_id
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    processes.append(process)
        return processes

    def stop_processes(self):
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
