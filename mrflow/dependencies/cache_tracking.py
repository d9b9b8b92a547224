"""Dependencies that reach user code through in-process caches.

A process runs many attempts, and a cache can hold the content of a file that only an earlier attempt opened. So each
read is registered under the user functions that were on the stack, and is a dependency of any code that reaches one of
those functions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mrflow.dependencies.resolver import DependencyResolver
from mrflow.fingerprint.static_references import FunctionId
from mrflow.storage.dependency_records import DependencyRecord, DependencyType

# Clears the caches of user code, and returns True if it cleared all of them.
CacheClearer = Callable[[], bool]


@dataclass
class _CachedRead:
    record: DependencyRecord
    clear_cache: CacheClearer | None  # None if the cache may belong to a library, where mrflow cannot clear it.


_cached_reads: dict[FunctionId, dict[tuple[DependencyType, str], _CachedRead]] = {}


def register_read(record: DependencyRecord, functions: Iterable[FunctionId], clear_cache: CacheClearer | None) -> None:
    for function in functions:
        _cached_reads.setdefault(function, {})[record.resource_key] = _CachedRead(record, clear_cache)


def update_records(records: list[DependencyRecord]) -> None:
    """Replace registered records with `records`, which were just read again, so no cache holds an older state."""
    for entries in _cached_reads.values():
        for record in records:
            if entry := entries.get(record.resource_key):
                entry.record = record


def get_cached_records(functions: Iterable[FunctionId]) -> list[DependencyRecord]:
    return [entry.record for function in functions for entry in _cached_reads.get(function, {}).values()]


def invalidate_stale_caches(resolver: DependencyResolver) -> None:
    """Clear each cache that holds a dependency that has changed, so that the code reads it again."""
    for entries in _cached_reads.values():
        for key, entry in list(entries.items()):
            if entry.clear_cache and not resolver.is_valid(entry.record) and entry.clear_cache():
                del entries[key]


def reset_cached_reads() -> None:
    """Unload the lazily imported modules and discard all registered reads, before user modules are reimported."""
    for entries in _cached_reads.values():
        for entry in entries.values():
            if entry.record.type_tag is DependencyType.SOURCE and entry.clear_cache:
                entry.clear_cache()
    _cached_reads.clear()
