"""Driver-side startup, discovery and shutdown of the local cluster. `supervisor` is the cluster side.

The cluster is identified by a private directory named after the driver, so all Luigi child processes share one cluster.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mrflow.errors import ClusterError
from mrflow.process import get_driver_id, get_driver_pid

_START_TIMEOUT_SECONDS = 120
# Garbage collection is disabled during the imports, which create no garbage.
_SUPERVISOR_SCRIPT = "import gc; gc.disable(); from mrflow.cluster.dask.supervisor import main; main()"
# When a task times out, Luigi terminates all of its descendant processes. The other tasks still need the cluster.
_DETACH_SCRIPT = "import os; os.fork() and os._exit(0); "
# The hash seed is Dask's default for workers. The malloc thresholds prevent glibc from releasing and refaulting
# the same pages for every batch.
_DEFAULT_VARIABLES = {
    "PYTHONHASHSEED": "6640",
    "POLARS_MAX_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
}
_FORCED_VARIABLES = {"_RJEM_MALLOC_CONF": "dirty_decay_ms:5000"}  # For Polars' jemalloc. Importing Polars sets it.
_supervisor_processes: list[subprocess.Popen[bytes]] = []
_used_directories: set[Path] = set()  # Has two entries if the user's modules change the temporary directory.
os.register_at_fork(after_in_child=_used_directories.clear)


def _get_cluster_directory() -> Path:
    return Path(tempfile.gettempdir(), f"mrflow-cluster-{get_driver_id()}")


def write_shared_file(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, because the cluster's other processes may read it concurrently."""
    # Imported here to save start-up time: `prelaunch_supervisor` must not wait for the import of fsspec.
    from mrflow.filesystem.local import LocalLocation

    LocalLocation(str(path)).write(text.encode(), durable=False)


def _is_cluster_alive(directory: Path) -> bool:
    """Return True if the lock file in `directory` is locked, as it is while the supervisor or any child is alive."""
    with suppress(FileNotFoundError), open(directory / "alive") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def ensure_private_directory() -> Path:
    """Return the run's private directory on this host, creating it if necessary. It is deleted when the run ends."""
    directory = _get_cluster_directory()
    directory.mkdir(mode=0o700, exist_ok=True)
    stat_result = directory.lstat()
    if stat_result.st_uid != os.getuid() or stat_result.st_mode & 0o077:
        raise ClusterError(
            f"Cluster directory {directory} is owned by or accessible to another user. Remove it, or set TMPDIR."
        )
    return directory


def raise_if_workers_cannot_start() -> None:
    with suppress(FileNotFoundError):
        raise ClusterError(
            f"The local Dask cluster's workers cannot start: {(_get_cluster_directory() / 'error').read_text()}\n"
            "Check the Dask configuration, such as distributed.worker.preload, or set scheduler=inline."
        )


def prelaunch_supervisor() -> None:
    """Launch an idle supervisor, so that its imports overlap this process's. It waits for `start_cluster`."""
    original_tempdir = tempfile.tempdir
    with suppress(OSError, ClusterError):  # `start_cluster` reports these errors if the run needs a cluster.
        if not _is_cluster_alive(
            directory := ensure_private_directory()
        ):  # It is alive if the user's module called `exec`.
            _launch_supervisor(directory)
    tempfile.tempdir = original_tempdir  # `gettempdir` caches its result, but the user's modules may still set TMPDIR.


def start_cluster(min_workers: int) -> None:
    """Ensure that the cluster is starting or running with at least `min_workers` workers, without waiting for them."""
    directory = ensure_private_directory()
    with open(directory / "starting", "w") as startup_lock:
        fcntl.flock(startup_lock, fcntl.LOCK_EX)
        is_running = _is_cluster_alive(directory) and (directory / "workers").exists()
        if not is_running:
            if _is_cluster_alive(directory) and (directory / "inheritance").read_text() != _hash_inherited_state():
                _terminate_processes(directory)
            write_shared_file(directory / "imports", " ".join(_get_preload_modules()))
        if not is_running or int((directory / "workers").read_text()) < min_workers:
            write_shared_file(directory / "workers", str(min_workers))
        if not _is_cluster_alive(directory):
            _launch_supervisor(directory)


def _build_environment() -> dict[str, str]:
    import_path = os.pathsep.join(map(os.path.abspath, sys.path))
    return _DEFAULT_VARIABLES | dict(os.environ) | _FORCED_VARIABLES | {"PYTHONPATH": import_path}


def _hash_inherited_state() -> str:
    """Return a digest of the state that a child process would inherit.

    The user's modules may change that state after `prelaunch_supervisor`.
    """
    umask = os.umask(0o077)
    os.umask(umask)
    limits = [resource.getrlimit(getattr(resource, name)) for name in dir(resource) if name.startswith("RLIMIT_")]
    cpu_affinity = os.sched_getaffinity(0) if sys.platform == "linux" else None
    stream_ids = [(stat_result.st_dev, stat_result.st_ino) for stat_result in map(os.fstat, (1, 2))]
    process_state = os.getcwd(), os.geteuid(), os.getegid(), os.nice(0), umask, limits, cpu_affinity, stream_ids
    return hashlib.sha256(ascii([sorted(_build_environment().items()), process_state]).encode()).hexdigest()


def _launch_supervisor(directory: Path) -> None:
    (directory / "contact").unlink(missing_ok=True)
    (directory / "inheritance").write_text(_hash_inherited_state())
    with open(directory / "alive", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        is_luigi_child = get_driver_pid() != os.getpid()
        script = _DETACH_SCRIPT * is_luigi_child + _SUPERVISOR_SCRIPT
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-c", script, str(directory), str(get_driver_pid())],
            env=_build_environment(),
            stdin=subprocess.DEVNULL,
            pass_fds=[lock_file.fileno()],
            start_new_session=True,  # Only the driver receives Ctrl-C, and it then stops the cluster.
        )
        lock_file.write(str(supervisor.pid))  # This is also the process group ID.
    if is_luigi_child:
        supervisor.wait()
    _supervisor_processes.append(supervisor)
    _used_directories.add(directory)


def _get_preload_modules() -> list[str]:
    """Return the modules that every worker is likely to need. Importing them starts no thread."""
    if "polars" in sys.modules:
        return ["mrflow.worker.frames", "mrflow.formats.parquet.scanner", "numpy.ma", "polars_hash"]
    return ["mrflow.worker.rows", "mrflow.api.mapreduce"]


def wait_for_connection_info(directory: Path | None = None) -> dict[str, Any]:
    """Return the scheduler's address and TLS credentials once it has written them to the cluster `directory`."""
    directory = directory or _get_cluster_directory()
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while True:
        with suppress(FileNotFoundError):
            connection_info: dict[str, Any] = json.loads((directory / "contact").read_text())
            return connection_info
        if not _is_cluster_alive(directory) or time.monotonic() > deadline:
            raise ClusterError(
                "The local Dask cluster did not start. See the log output above, or set scheduler=inline."
            )
        time.sleep(0.002)


def _terminate_processes(directory: Path) -> None:
    """Terminate the process group of the cluster in `directory`.

    On SIGTERM, a supervisor removes `directory`. An idle supervisor has nothing to clean up, so it gets only SIGKILL.
    """
    group_id = int((directory / "alive").read_text())
    is_started = (directory / "workers").exists()
    signals = [(signal.SIGTERM, 2), (signal.SIGKILL, 5)] if is_started else [(signal.SIGKILL, 5)]
    for signal_number, timeout_seconds in signals:
        with suppress(ProcessLookupError):
            os.killpg(group_id, signal_number)
        deadline = time.monotonic() + timeout_seconds
        while _is_cluster_alive(directory) and time.monotonic() < deadline:
            time.sleep(0.002)
        if not _is_cluster_alive(directory):
            return


def stop_cluster() -> None:
    for directory in {_get_cluster_directory(), *_used_directories}:
        if _is_cluster_alive(directory):
            _terminate_processes(directory)
        shutil.rmtree(directory, ignore_errors=True)
    _used_directories.clear()
    while _supervisor_processes:
        with suppress(ChildProcessError):
            _supervisor_processes.pop().wait()
