"""`map_concurrent`: concurrent calls to a service, whose results are stored as they arrive."""

from mrflow.worker.calls import ordered_map

__all__ = ["ordered_map"]
