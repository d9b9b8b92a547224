"""Operators on Polars frames. Importing this package registers their implementations."""

from mrflow.worker.frames import aggregate, asof_join, context, join, map_groups, narrow, sort, writer

__all__ = ["aggregate", "asof_join", "context", "join", "map_groups", "narrow", "sort", "writer"]
