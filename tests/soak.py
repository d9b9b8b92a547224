"""Send signals to drivers and workers at seeded random times, and check that no committed work is lost or repeated.

    python -m tests.soak [--kills 200] [--seed 0] [--endpoint URL]

Half of the kills use the local disk and half use S3: moto's server, or your own loopback server at --endpoint.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from mrflow.filesystem.urls import parse_location
from tests.cluster import killable
from tests.cluster.test_processes import write_killable_job
from tests.project import Project, wait_until
from tests.servers import create_s3_bucket, make_s3_environment, run_moto_server

SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
TIMEOUT_OPTIONS = "--mrflow-speculate", "--mrflow-timeout", "5s"
# Each attempt logs its commit record's path when it starts, so a duplicate is detected even if it never commits.
ATTEMPT_LOGGING_SOURCE = """

from mrflow.worker.attempt import Attempt

def log_and_run(self, original_run=Attempt.run):
    with open("attempts", "a") as log:
        log.write(self.partition.get_commit_record_path(self.program.step_directory) + "\\n")
    return original_run(self)

Attempt.run = log_and_run
"""


def read_matching_files(directory, predicate):
    return {name: (directory / name).read() for name in directory.list_files() if predicate(name)}


def read_output_files(root):
    return read_matching_files(
        parse_location(root) / "out", lambda name: name != "_mrflow.json" and not name.startswith(".")
    )


def read_commit_records(root):
    return read_matching_files(parse_location(root) / ".mrflow", lambda name: name.endswith(".receipt.json"))


def run_and_kill(project, root, rng, max_delay_seconds):
    """Run the job once, and signal its driver or a worker after a random delay of up to `max_delay_seconds`.

    Return a description of the signal (None if the run exited first), and whether the run succeeded.
    """
    committed, attempt_log = read_commit_records(root), project.directory / "attempts"
    attempt_log.write_text("")
    driver = project.start_python(
        *project.make_command("run", "KillableJob", "--root", root, "--mrflow-retries", 9, *TIMEOUT_OPTIONS)
    )
    if rng.random() < 0.9:
        wait_until(lambda: attempt_log.stat().st_size or driver.poll() is not None)
    signal_description = None
    with suppress(subprocess.TimeoutExpired):
        driver.wait(rng.random() * max_delay_seconds)
    with suppress(psutil.Error):
        if driver.poll() is None:
            supervisors = psutil.Process(driver.pid).children()
            workers = sorted(
                (child for supervisor in supervisors for child in supervisor.children()), key=psutil.Process.create_time
            )
            target = rng.choice(workers[1:]) if workers[1:] and rng.random() < 0.4 else psutil.Process(driver.pid)
            selected_signal = rng.choice(SIGNALS + [signal.SIGSTOP] * 4 * (target.pid != driver.pid))
            target.send_signal(selected_signal)
            signal_description = f"{selected_signal.name} to {'the driver' if target.pid == driver.pid else 'a worker'}"
    output = driver.communicate(timeout=120)[0]
    wait_until(lambda: not project.list_processes(), 15)
    assert driver.returncode == 0 or "driver" in (signal_description or ""), (signal_description, output)
    assert not committed.keys() & set(attempt_log.read_text().split()), "a committed partition was recomputed"
    assert committed.items() <= read_commit_records(root).items(), "a commit record was deleted or modified"
    return signal_description, driver.returncode == 0


def run_soak_test(project, base_url, kill_count, rng):
    """Run jobs under `base_url` until `kill_count` signals have been sent, and compare each with a baseline run."""

    def create_job_root(job_index):
        (parse_location(root := f"{base_url}/{job_index}") / "in.txt").write(killable.INPUT_TEXT.encode())
        return root

    project.run_mrflow("run", "KillableJob", "--root", root := create_job_root(0))
    expected_files, expected_commit_count = read_output_files(root), len(read_commit_records(root))
    start_times = [json.loads(data)["body"]["started"] for data in read_commit_records(root).values()]
    max_delay_seconds = 0.6 * (max(start_times) - min(start_times))
    signal_counts, job_count = Counter(), 0
    while signal_counts.total() < kill_count:
        root, has_succeeded = create_job_root(job_count := job_count + 1), False
        while not has_succeeded:
            signal_description, has_succeeded = run_and_kill(project, root, rng, max_delay_seconds)
            signal_counts.update(filter(None, [signal_description]))
            output_files = read_output_files(root)
            assert "_SUCCESS" not in output_files or output_files == expected_files, (
                f"{root}/out differs from the output of the baseline run"
            )
        assert read_output_files(root) == expected_files and len(read_commit_records(root)) == expected_commit_count
    print(
        f"{base_url}: {signal_counts.total()} signals over {job_count} jobs, "
        f"nothing lost or repeated: {dict(signal_counts)}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--endpoint")
    parser.add_argument("--stores", nargs="+", choices=["disk", "s3"], default=["disk", "s3"])
    options, start_time = parser.parse_args(), time.monotonic()
    with ExitStack() as stack:
        project = Project(stack.enter_context(tempfile.TemporaryDirectory()))
        write_killable_job(project)
        stack.callback(project.stop_processes)
        project.write_file("jobs.py", Path(killable.__file__).read_text() + ATTEMPT_LOGGING_SOURCE)
        for store in options.stores:
            base_url = str(project.directory / "disk")
            if store == "s3":
                endpoint = (
                    options.endpoint
                    or f"http://127.0.0.1:{stack.enter_context(run_moto_server(project.directory)).port}"
                )
                os.environ |= make_s3_environment(endpoint)
                base_url = create_s3_bucket(endpoint).url
            run_soak_test(project, base_url, options.kills // len(options.stores), random.Random(options.seed))
    print(f"{time.monotonic() - start_time:.0f} s")


if __name__ == "__main__":
    main()
