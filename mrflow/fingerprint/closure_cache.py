"""Caching of large lookup tables in a function's closure, so that a worker unpickles them once, not per partition."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from functools import cached_property
from typing import Any

from mrflow.batch.pickling import are_immutable

LARGE_PICKLE_BYTES = 1 << 20  # Above this size of a function's pickle, its lookup tables are pickled separately.
_MIN_LOOKUP_TABLE_ITEMS = 10_000


class LookupTable:
    """A pickled container of immutable items, so a shallow copy is equivalent to unpickling it again."""

    def __init__(self, container: Any) -> None:
        self._pickled = pickle.dumps(container, 5)

    @cached_property
    def _container(self) -> Any:
        return pickle.loads(self._pickled)

    def copy_container(self) -> Any:
        container = self._container
        return container if isinstance(container, tuple | frozenset) else container.copy()

    def __getstate__(self) -> dict[str, Any]:
        return {"_pickled": self._pickled}


def _is_lookup_table(value: Any) -> bool:
    """Return True for a large container of immutable items. A subclass is excluded: it may have mutable attributes."""
    if type(value) not in (dict, list, set, frozenset, tuple) or len(value) < _MIN_LOOKUP_TABLE_ITEMS:
        return False
    return are_immutable([*value, *value.values()] if type(value) is dict else list(value), exact_types=True)


def make_persistent_id(lookup_tables: list[LookupTable]) -> Callable[[Any], int | None]:
    """Return a `persistent_id` function for a pickler, which moves each lookup table into `lookup_tables`."""
    entries_by_id: dict[int, tuple[int, Any]] = {}  # It keeps each table alive, so that its id is not reused.

    def get_table_index(value: Any) -> int | None:
        if id(value) not in entries_by_id:
            if not _is_lookup_table(value):
                return None
            try:
                lookup_tables.append(LookupTable(value))
            except (pickle.PicklingError, AttributeError):  # Such as a time zone whose class cannot be imported.
                return None
            entries_by_id[id(value)] = len(lookup_tables) - 1, value
        return entries_by_id[id(value)][0]

    return get_table_index


def unpickle_with_lookup_tables(pickled: bytes, lookup_tables: list[LookupTable]) -> Any:
    copies = [table.copy_container() for table in lookup_tables]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: Any) -> Any:
            return copies[index]

    return Unpickler(io.BytesIO(pickled)).load()
