"""Status files of the local cluster's workers, which stay readable when a worker is hung, suspended or dead."""

from __future__ import annotations

import faulthandler
import os
import signal
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

STACK_DUMP_SIGNAL = signal.SIGUSR1
_STATUS_FILE_BYTES = 256


class WorkerStatus(msgspec.Struct):
    pid: int
    key: str = ""  # The key of the running attempt, or empty if the worker is idle.
    owner_pid: int = msgspec.field(name="owner", default=0)  # The process that waits for that attempt.
    start_time: float = msgspec.field(name="since", default=0)


def _get_status_path(directory: Path, address: str) -> Path:
    return directory / f"{address.rpartition(':')[2]}.status"


def get_stack_dump_path(directory: Path, pid: int) -> Path:
    return directory / f"{pid}.stacks"


def read_status(directory: Path, address: str) -> WorkerStatus | None:
    return _read_status_file(_get_status_path(directory, address))


def read_all_statuses(directory: Path) -> list[WorkerStatus]:
    return [status for status in map(_read_status_file, directory.glob("*.status")) if status]


def _read_status_file(path: Path) -> WorkerStatus | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=WorkerStatus)
    return None


class StatusWriter:
    """The writer of one worker's status file. It also enables stack dumps on a crash or on `STACK_DUMP_SIGNAL`."""

    def __init__(self, directory: Path, address: str) -> None:
        self._status_fd = os.open(_get_status_path(directory, address), os.O_WRONLY | os.O_CREAT)
        dump_fd = os.open(get_stack_dump_path(directory, os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.enable(dump_fd)
        faulthandler.register(STACK_DUMP_SIGNAL, dump_fd)
        self.write_status("", 0)

    def write_status(self, key: str, owner_pid: int) -> None:
        status = WorkerStatus(os.getpid(), key, owner_pid, time.time())
        os.pwrite(self._status_fd, msgspec.json.encode(status).ljust(_STATUS_FILE_BYTES), 0)


get_status_writer = cache(StatusWriter)
