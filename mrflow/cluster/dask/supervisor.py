"""The supervisor of the local cluster: a Dask scheduler and workers on loopback, with temporary TLS credentials.

`LocalCluster` spawns each worker, which reimports Dask and the user's main script, and that takes longer than a
small job. This process imports everything once, starts no threads, and forks. It restarts dead workers, and shuts
down the cluster when the driver exits for any reason.
"""

from __future__ import annotations

import asyncio
import gc
import json
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from importlib import import_module
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import dask.config
import psutil
from distributed import Scheduler, Security, Worker

from mrflow.cluster.dask import entry_point
from mrflow.cluster.local import local_cluster, worker_status
from mrflow.cluster.local.tls import generate_tls_credentials
from mrflow.process import is_process_alive

_DASK_CONFIG: dict[str, Any] = {
    "distributed.scheduler.allowed-failures": 0,  # mrflow handles retries.
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.worker-ttl": None,  # User code may hold the GIL indefinitely.
    "distributed.scheduler.active-memory-manager.start": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "30s",
    "distributed.admin.low-level-log-length": 16,  # Retained Dask messages include user code's output.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "24h",
}
_LOOPBACK_OPTIONS = {"host": "127.0.0.1", "protocol": "tls://", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


async def _run_scheduler(directory: Path) -> None:
    dask.config.set({"temporary-directory": str(directory)})
    credentials: dict[str, Any] = generate_tls_credentials()
    security = Security(require_encryption=True, **credentials)
    async with Scheduler(security=security, port=0, **_LOOPBACK_OPTIONS) as scheduler:  # type: ignore[arg-type]
        local_cluster.write_shared_file(
            directory / "contact", json.dumps({"address": scheduler.address, "keys": credentials})
        )
        await scheduler.finished()


async def _run_worker(directory: Path) -> None:
    connection_info = local_cluster.wait_for_connection_info(directory)
    security = Security(require_encryption=True, **connection_info["keys"])
    options: dict[str, Any] = {"nthreads": 1, "memory_limit": 0, "local_directory": str(directory), **_LOOPBACK_OPTIONS}
    try:
        worker = Worker(connection_info["address"], security=security, **options)
        entry_point.status_directory = directory
        await worker
        worker_status.get_status_writer(directory, worker.address)
    except Exception as error:
        cause = error.__cause__ or error
        local_cluster.write_shared_file(directory / "error", f"{type(cause).__name__}: {cause}")
        return
    await worker.finished()


def _kill_orphaned_attempts(directory: Path) -> None:
    """Kill the workers that run an attempt of a task that Luigi has terminated. Such an attempt may never finish."""
    workers = {child.pid: child for child in multiprocessing.active_children()}
    for status in worker_status.read_all_statuses(directory):
        if status.key and status.pid in workers and not is_process_alive(status.owner_pid):
            workers[status.pid].kill()


def _run_child(run_service: Callable[[Path], Coroutine[Any, Any, None]], directory: Path) -> None:
    def exit_with_supervisor() -> None:
        supervisor = multiprocessing.parent_process()
        assert supervisor
        supervisor.join()
        os.killpg(0, signal.SIGKILL)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    threading.Thread(target=exit_with_supervisor, daemon=True).start()
    dask.config.set(_DASK_CONFIG)
    logging.getLogger("distributed").setLevel(os.environ.get("MRFLOW_DASK_LOG_LEVEL", "CRITICAL"))
    gc.enable()
    asyncio.run(run_service(directory))


def _start_child(run_service: Callable[[Path], Coroutine[Any, Any, None]], directory: Path) -> BaseProcess:
    gc.freeze()  # Keeps the child's collections from traversing, and thereby copying, the imported modules.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    process: BaseProcess = context.Process(target=_run_child, args=(run_service, directory))
    # Block SIGTERM, because a SystemExit that its handler raises during a fork is ignored.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    process.start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    return process


def _is_driver_running(driver: psutil.Process) -> bool:
    return driver.is_running() and driver.status() != psutil.STATUS_ZOMBIE


def _wait_for_start_request(directory: Path, driver: psutil.Process) -> bool:
    """Return True once `driver` requests workers in `directory`, or False if it exits first."""
    poll_seconds = 0.002
    while not (directory / "workers").exists():
        if not _is_driver_running(driver):
            return False
        time.sleep(poll_seconds)
        poll_seconds = min(0.1, poll_seconds * 1.02)
    return True


def main() -> None:
    directory, driver_pid = Path(sys.argv[1]), int(sys.argv[2])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        driver = psutil.Process(driver_pid)
        if not _wait_for_start_request(directory, driver):
            return
        scheduler = _start_child(_run_scheduler, directory)
        for module in (directory / "imports").read_text().split():
            import_module(module)
        gc.freeze()
        gc.enable()
        while scheduler.is_alive() and _is_driver_running(driver):
            _kill_orphaned_attempts(directory)
            if not (directory / "error").exists():
                expected_child_count = int((directory / "workers").read_text()) + 1  # Including the scheduler.
                for _ in range(expected_child_count - len(multiprocessing.active_children())):
                    _start_child(_run_worker, directory)
            wait([child.sentinel for child in multiprocessing.active_children()], timeout=0.1)
    except psutil.NoSuchProcess:
        pass
    except Exception:
        logging.exception("The local Dask cluster failed")
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        children = multiprocessing.active_children()
        for child in children:
            child.kill()
        for child in children:
            child.join()
        shutil.rmtree(directory, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)  # Kills this process and any subprocesses of user code.
