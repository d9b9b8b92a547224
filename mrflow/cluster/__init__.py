"""Attempt execution: backends, retries, the local cluster, code distribution and log forwarding."""

import atexit


def prestart_default_backend() -> None:
    """Launch the local cluster's supervisor, so that its imports run in parallel with the driver's."""
    from mrflow.cluster.local import local_cluster  # Deferred to save start-up time in commands that run no job.

    local_cluster.prelaunch_supervisor()
    atexit.register(local_cluster.stop_cluster)
