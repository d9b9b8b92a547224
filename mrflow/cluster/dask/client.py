"""Connection to a Dask scheduler: the local cluster's, or one specified by an address or a scheduler file."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import Client, Security

from mrflow.cluster.dask import log_forwarding
from mrflow.cluster.dask.worker_monitor import LocalWorkerMonitor, WorkerMonitor
from mrflow.cluster.local import local_cluster
from mrflow.durations import format_duration
from mrflow.errors import ClusterError, redact_credentials

_CONNECT_TIMEOUT_SECONDS = 10


def connect_to_scheduler(scheduler: str | None, timeout_seconds: float) -> tuple[Client, WorkerMonitor]:
    """Return a client and a worker monitor for `scheduler`: an address, a scheduler file, or None (local cluster).

    `timeout_seconds` limits the wait for a scheduler file.
    """
    security = None
    if scheduler is None:
        connection_info = local_cluster.wait_for_connection_info()
        address, security = connection_info["address"], Security(require_encryption=True, **connection_info["keys"])
    else:
        is_file = scheduler.endswith(".json") or os.path.isfile(scheduler)
        address = _wait_for_scheduler_address(Path(scheduler), timeout_seconds) if is_file else scheduler
    try:
        client = Client(address, security=security, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(
            redact_credentials(f"Cannot reach the Dask scheduler at {address}: {error}\n")
            + "Set --mrflow-scheduler to an address, a scheduler file or 'inline', or omit it to use a local cluster."
        ) from None
    monitor = WorkerMonitor(client) if scheduler else LocalWorkerMonitor(client)

    async def handle_event(event: tuple[float, dict[str, Any]]) -> None:
        message = event[1]
        if "lines" in message:
            await log_forwarding.emit_forwarded_output(message, client)
        else:
            monitor.record_activity(message["address"], message["key"], message["name"])

    client.subscribe_topic(get_event_topic(client), handle_event)
    return client, monitor


def _wait_for_scheduler_address(scheduler_file: Path, timeout_seconds: float) -> str:
    """Poll `scheduler_file` until it contains an address. The scheduler may still be queued in a batch system."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError, ValueError, KeyError):
            return str(json.loads(scheduler_file.read_text())["address"])
        time.sleep(0.1)
    raise ClusterError(
        f"No Dask scheduler has written its address to {scheduler_file} within {format_duration(timeout_seconds)}. "
        "Start one with `dask scheduler --scheduler-file`, or check --mrflow-scheduler."
    )


def get_event_topic(client: Client) -> str:
    return f"mrflow-output-{client.id}"
