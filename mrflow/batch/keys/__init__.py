"""Key equality, hashing and ordering that are deterministic across processes."""

from mrflow.batch.keys.hashing import compute_stable_hashes
from mrflow.batch.keys.ordering import make_sort_keys
from mrflow.batch.keys.types import canonicalize_keys

__all__ = ["canonicalize_keys", "compute_stable_hashes", "make_sort_keys"]
