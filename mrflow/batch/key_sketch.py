"""K-minimum-values sketches, which estimate how many distinct keys several blocks have together."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

_SKETCH_SIZE = 64  # The standard error is about 13%.
_HASH_BITS = 32


def _decode_sketch(sketch: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(sketch, "<u4")


def _encode_smallest(values: NDArray[np.uint32]) -> bytes:
    sorted_values = np.sort(values)
    is_first = np.diff(sorted_values, prepend=sorted_values[:1] + np.uint32(1)) != 0
    return bytes(sorted_values[is_first][:_SKETCH_SIZE].astype("<u4"))


def add_hashes(sketch: bytes, hashes: NDArray[np.uint64]) -> bytes:
    """Return `sketch` with the keys that have `hashes`. The empty sketch is `b""`."""
    values = _decode_sketch(sketch)
    if len(values) == _SKETCH_SIZE:
        hashes = hashes[hashes < np.uint64(int(values[-1]) << _HASH_BITS)]
    return _encode_smallest(np.concatenate([values, (hashes >> np.uint64(_HASH_BITS)).astype(np.uint32)]))


def merge_sketches(sketches: Iterable[bytes]) -> bytes:
    return _encode_smallest(_decode_sketch(b"".join(sketches)))


def estimate_key_count(sketch: bytes) -> float:
    values = _decode_sketch(sketch)
    return len(values) if len(values) < _SKETCH_SIZE else (_SKETCH_SIZE - 1) * 2**_HASH_BITS / int(values[-1])
