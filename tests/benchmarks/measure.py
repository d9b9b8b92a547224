"""Measurement of the wall time and peak memory of a process and its descendants."""

import compileall
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


@dataclass
class Measurement:
    seconds: float
    max_peak_rss: int  # The highest peak RSS of any single process, in bytes.
    root_peak_rss: int  # The peak RSS of the root process, in bytes.
    stdout: str


def _read_peak_rss(pid):
    """Return the peak RSS of process `pid` in bytes, or 0 if it has exited."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return 0


def build_mrflow_command(module, *arguments):
    return ["-m", "mrflow", "run", "--module", module, *arguments]


def measure_process(arguments, directory, python=sys.executable):
    """Run Python with `arguments` in `directory`, and return its `Measurement`.

    The kernel records each process's peak RSS, so infrequent polling is sufficient.
    """
    compileall.compile_dir(ROOT / "mrflow", quiet=1)  # pip precompiles the other engines, but not a source checkout.
    peak_rss_by_pid, exit_event = {}, threading.Event()

    def poll_peak_rss(root_pid):
        while not exit_event.wait(0.1):
            with suppress(psutil.Error):
                for pid in [root_pid, *(child.pid for child in psutil.Process(root_pid).children(recursive=True))]:
                    peak_rss_by_pid[pid] = max(peak_rss_by_pid.get(pid, 0), _read_peak_rss(pid))

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start_time = time.perf_counter()
        command, environment = [python, *map(str, arguments)], os.environ | {"PYTHONPATH": str(ROOT)}
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=stdout, stderr=stderr)
        threading.Thread(target=poll_peak_rss, args=[process.pid], daemon=True).start()
        process.wait()
        seconds = time.perf_counter() - start_time
        exit_event.set()
        stdout.seek(0), stderr.seek(0)
        if process.returncode:
            stderr_tail = stderr.read()[-4000:]
            raise SystemExit(f"{' '.join(command)} exited with status {process.returncode}:\n{stderr_tail}")
        return Measurement(
            seconds, max(peak_rss_by_pid.values(), default=0), peak_rss_by_pid.get(process.pid, 0), stdout.read()
        )


def compute_output_digest(directory, ordered=False):
    """Return a digest of the lines in the part files of `directory`, which depends on their order if `ordered` is True.

    It uses `hash`, so digests are comparable only within one process.
    """
    hash_sum = line_count = 0
    for part in sorted(Path(directory).glob("part-*")):
        with part.open("rb") as file:
            while lines := file.readlines(1 << 22):
                hash_sum += sum(map(hash, enumerate(lines, line_count) if ordered else lines))
                line_count += len(lines)
    return line_count, hash_sum
