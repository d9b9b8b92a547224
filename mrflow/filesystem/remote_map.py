"""Types for offloading large whole-file reads and copies from the driver to workers."""

from collections.abc import Callable, Iterable
from typing import Any

# Maps a function over items, as `Location.parallel_map` does. Both may be pickled and sent to workers.
ParallelMapper = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]
# Takes the total size in bytes, and returns a mapper that runs on workers, or None to run in the driver.
RemoteMapperFactory = Callable[[int], ParallelMapper | None]


def get_no_remote_mapper(total_bytes: int) -> None:
    """Return None for any `total_bytes`, so that the work always runs in the driver."""
