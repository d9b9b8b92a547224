"""Selection of the backend that the `scheduler` setting names. No module outside this package tells backends apart."""

from __future__ import annotations

import os
import threading
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from mrflow.cluster.base import Backend
from mrflow.cluster.inline import InlineBackend
from mrflow.cluster.local import local_cluster
from mrflow.config import Settings
from mrflow.filesystem.remote_map import ParallelMapper

INLINE = "inline"
MIN_REMOTE_MAP_BYTES = 256 << 20


def has_remote_workers(settings: Settings) -> bool:
    """Return True if workers may run on other machines, with other files and environment variables."""
    return settings.scheduler not in (None, INLINE)


def import_dask_backend() -> Any:
    """Return the class of the Dask backend. It is imported on first use, to save start-up time."""
    return import_module("mrflow.cluster.dask.backend").DaskBackend


def get_private_directory() -> Path:
    """Return a temporary directory that the driver's processes share until `BackendRegistry.close`."""
    return local_cluster.ensure_private_directory()


class BackendRegistry:
    """The backends of one run. There is one for each scheduler that its jobs name."""

    def __init__(self) -> None:
        self._backends: dict[tuple[int, int, str | None], Backend] = {}

    def prestart_backend(self, settings: Settings) -> None:
        """Start a local cluster, if `settings` needs one, while this process hashes the input and imports Dask."""
        if settings.scheduler is None:
            local_cluster.start_cluster(1)

    def get_backend(self, settings: Settings) -> Backend:
        is_inline = settings.scheduler == INLINE
        # A connection does not survive a fork, and each thread can run its own inline actions.
        key = os.getpid(), threading.get_ident() if is_inline else 0, settings.scheduler
        if key not in self._backends:
            self._backends[key] = InlineBackend() if is_inline else import_dask_backend()(settings.scheduler)
        return self._backends[key]

    def get_remote_mapper(self, settings: Settings, total_bytes: int) -> ParallelMapper | None:
        """Return a function that maps over items on the workers, if that is faster for `total_bytes`."""
        if not has_remote_workers(settings) or total_bytes < MIN_REMOTE_MAP_BYTES:
            return None
        backend: Any = self.get_backend(settings)
        return partial(backend.remote_map, settings)

    def close(self) -> None:
        for (pid, *_), backend in self._backends.items():
            if pid == os.getpid():
                backend.close()
        local_cluster.stop_cluster()
