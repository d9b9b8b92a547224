"""Identity and liveness of the driver process."""

from __future__ import annotations

import multiprocessing
import os
from functools import cache

import psutil


def get_driver_pid() -> int:
    """Return this process's PID, or its parent's if Luigi runs this task in a child process (multiple workers)."""
    parent = multiprocessing.parent_process()
    is_luigi_child = type(multiprocessing.current_process()).__module__.startswith("luigi.")
    return parent.pid if parent and parent.pid and is_luigi_child else os.getpid()


def get_driver_id() -> str:
    """Return an ID that is shared by all processes of a driver and is unique on this host."""
    return _get_process_identity(get_driver_pid())


@cache
def _get_process_identity(pid: int) -> str:
    return f"{pid}-{int(psutil.Process(pid).create_time())}"


def is_process_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def exit_if_orphaned() -> None:
    """Exit if this is a Luigi child process that has outlived the driver, as it does after a SIGKILL."""
    if get_driver_pid() != os.getpid() and not is_process_alive(get_driver_pid()):
        os._exit(1)
