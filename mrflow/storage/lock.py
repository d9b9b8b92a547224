"""A cross-process lock that allows one publisher per output at a time."""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import psutil

from mrflow.errors import OutputError
from mrflow.filesystem.local import LocalLocation, lock_local_directory
from mrflow.filesystem.path import Location
from mrflow.log import logger
from mrflow.storage.metadata_files import Document, load_document, save_document

LEASE_NAME = ".mrflow-lease"
_LEASE_SECONDS = 60
_thread_lock = threading.Lock()


class OwnerProcess(Document):
    """The process that owns a lease, journal or session. It was alive at `heartbeat_time`."""

    host: str
    pid: int
    create_time: float = msgspec.field(name="born")
    heartbeat_time: float = msgspec.field(name="seen")

    @classmethod
    def from_pid(cls, pid: int) -> OwnerProcess:
        return cls(
            host=socket.gethostname(),
            pid=pid,
            create_time=psutil.Process(pid).create_time(),
            heartbeat_time=time.time(),
        )

    @property
    def is_on_this_host(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_this_process(self) -> bool:
        return self.is_on_this_host and self.pid == os.getpid()

    def is_dead(self) -> bool:
        """Return True if the process has certainly exited, which can be determined only on the same host."""
        if not self.is_on_this_host:
            return False
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.create_time) > 2 or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


@contextmanager
def lock_directory(directory: Location) -> Iterator[None]:
    """Lock `directory` against other mrflow processes. The lock is released if its owner dies."""
    if isinstance(directory, LocalLocation):
        with lock_local_directory(directory.path):
            yield
    else:
        with _thread_lock, _hold_lease(directory / LEASE_NAME):
            yield


@contextmanager
def _hold_lease(lease: Location) -> Iterator[None]:
    """Create the file `lease` exclusively and renew it until exit, because object stores have no locks."""
    _acquire_lease(lease)
    released = threading.Event()

    def owns_lease() -> bool:
        owner = load_document(lease, OwnerProcess)
        return owner is not None and owner.is_this_process

    def renew_lease() -> None:
        while not released.wait(_LEASE_SECONDS / 4):
            with suppress(OSError):  # Three more renewals are attempted before the lease expires.
                if owns_lease():
                    save_document(lease, OwnerProcess.from_pid(os.getpid()))

    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        released.set()
        renewal_thread.join()
        if was_owner := owns_lease():
            lease.remove()
    if not was_owner:
        raise OutputError(
            f"This process stalled while publishing {lease.parent}, and another process acquired its expired lease. "
            "Run the same command again to verify the output."
        )


def _acquire_lease(lease: Location) -> None:
    reported_pid = None
    while True:
        with suppress(FileExistsError):
            save_document(lease, OwnerProcess.from_pid(os.getpid()), exclusive=True)
            if not lease.race_window_seconds:
                return
            time.sleep(lease.race_window_seconds)  # After this delay, the later of two concurrent writes is visible.
            if (owner := load_document(lease, OwnerProcess)) and owner.is_this_process:
                return
        owner = load_document(lease, OwnerProcess)
        if owner is None or _is_lease_expired(owner):
            _remove_expired_lease(lease)
            continue
        if reported_pid != owner.pid:
            reported_pid = owner.pid
            logger.warning("Waiting for process %d on %s, which is publishing %s", owner.pid, owner.host, lease.parent)
        time.sleep(0.2)


def _is_lease_expired(owner: OwnerProcess) -> bool:
    """Return True if the lease of `owner` can be removed.

    A lease of this process is stale from an earlier publish, because `_thread_lock` serializes its threads.
    """
    return owner.is_this_process or owner.is_dead() or time.time() - owner.heartbeat_time > _LEASE_SECONDS


def _remove_expired_lease(lease: Location) -> None:
    """Remove `lease` if it is still expired under a second lease, so that no process removes another's new lease."""
    with _hold_lease(lease.parent / f"{lease.name}-removal"):
        exists = lease.get_info() is not None
        owner = load_document(lease, OwnerProcess)
        if exists and (owner is None or _is_lease_expired(owner)):
            lease.remove()
