"""Operators on Python records. Importing this package registers their implementations."""

from mrflow.worker.rows import combiners, flat_map, join, keyed, narrow, pipe, range_bounds, sample, scan, writer, zip

__all__ = [
    "combiners",
    "flat_map",
    "join",
    "keyed",
    "narrow",
    "pipe",
    "range_bounds",
    "sample",
    "scan",
    "writer",
    "zip",
]
