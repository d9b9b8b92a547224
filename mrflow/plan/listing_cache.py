"""The consistent snapshot of input files that a flow, or an action outside a job, uses."""

from __future__ import annotations

import time
from collections.abc import Callable

from mrflow.errors import InputError
from mrflow.plan.sources import FileListing, FileSource


class ListingCache:
    """A cache of one listing per pattern, so that all steps see the same files. `assign_digests` hashes a listing."""

    def __init__(self, assign_digests: Callable[[FileListing], None]) -> None:
        self._assign_digests = assign_digests
        self._listings_by_pattern: dict[object, FileListing] = {}
        self._start_time = time.monotonic()
        self.source_listings: dict[object, FileListing] = {}  # The listings that datasets read.

    def get_listing(self, listing: FileListing) -> FileListing:
        if listing.cache_key not in self._listings_by_pattern:
            if listing.creation_time < self._start_time:  # Its files may be stale.
                listing = listing.list_again()
            self._assign_digests(listing)
            self._listings_by_pattern[listing.cache_key] = listing
        return self._listings_by_pattern[listing.cache_key]

    def resolve_source(self, source: FileSource) -> None:
        source.listings = [self.get_listing(listing) for listing in source.listings]
        self.source_listings.update((listing.cache_key, listing) for listing in source.listings if listing.is_input)

    def evict_stale_listings(self) -> list[FileListing]:
        """Evict and return the stale listings. One that cannot be checked is evicted, and raises on its next use."""
        self._start_time = time.monotonic()
        stale_listings = [listing for listing in self._listings_by_pattern.values() if _is_stale(listing)]
        for listing in stale_listings:
            del self._listings_by_pattern[listing.cache_key]
            self.source_listings.pop(listing.cache_key, None)
        return stale_listings


def _is_stale(listing: FileListing) -> bool:
    try:
        current_tokens = listing.list_again().get_version_tokens()
    except InputError:
        return True
    return current_tokens != listing.get_version_tokens() or not all(token for _, token in current_tokens)
