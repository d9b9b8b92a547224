"""Detection of state that user code has cached in the process, which can replace a read in a later attempt."""

from __future__ import annotations

from collections.abc import Sequence

from mrflow.dependencies.cache_tracking import CacheClearer
from mrflow.fingerprint.hasher import FingerprintHasher
from mrflow.fingerprint.normalizers import get_unhashed_attribute_names
from mrflow.fingerprint.serialized_function import SerializedFunction


def find_cache_clearer(functions: Sequence[SerializedFunction]) -> CacheClearer | None:
    """Return a function that clears the state that running `functions` has cached, or None if there is no state."""
    hashers = [FingerprintHasher() for _ in functions]
    mutated_functions = [
        function
        for function, hasher in zip(functions, hashers, strict=True)
        if hasher.hash_reachable(function.load()) != function.reachable_digest
    ]
    unhashed_cache_clearers = list(filter(None, map(find_unhashed_cache_clearer, hashers)))
    if not mutated_functions and not unhashed_cache_clearers:
        return None
    bindings = [
        binding
        for function in mutated_functions
        for binding in function.bindings
        if not binding.is_applied() and not binding.is_luigi_parameter
    ]

    def clear_caches() -> bool:
        for clear_unhashed_caches in unhashed_cache_clearers:
            clear_unhashed_caches()
        for binding in bindings:
            binding.set_value()
        for function in mutated_functions:
            for variable in function.driver_metadata.variables:
                if variable.was_empty:
                    variable.value.clear()
        return all(map(_has_original_digest, mutated_functions))

    return clear_caches


def find_unhashed_cache_clearer(hasher: FingerprintHasher) -> CacheClearer | None:
    """Return a function that clears the caches that `hasher` reached and no digest covers, or None if all are empty."""
    nonempty_caches = [cache for cache in hasher.lru_caches if cache.cache_info().currsize]

    def clear_caches() -> bool:
        for cache in nonempty_caches:
            cache.cache_clear()
        for owner in hasher.unhashed_cache_owners:
            for name in get_unhashed_attribute_names(owner):
                del vars(owner)[name]
        return True

    return clear_caches if nonempty_caches or hasher.unhashed_cache_owners else None


def _has_original_digest(function: SerializedFunction) -> bool:
    try:
        return FingerprintHasher().hash_reachable(function.load()) == function.reachable_digest
    except (ImportError, AttributeError):  # Its module was reimported, which discarded the cache with the old module.
        return True
