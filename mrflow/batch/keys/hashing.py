"""A vectorized key hash that gives equal keys the same value in every process."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from operator import iadd
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mrflow.batch.keys.types import (
    TypeTag,
    canonicalize_keys,
    get_field_values,
    get_type_tag,
    to_python_scalar,
    to_timestamp,
)

Hashes = NDArray[np.uint64]
_MODULUS = (1 << 61) - 1
_GOLDEN_RATIO_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_stable_hashes(keys: Sequence[Any]) -> Hashes:
    """Return a well-mixed 64-bit hash for each of `keys`.

    Persisted shuffles depend on these values, so changing them changes the storage format.
    """
    tag_by_class = {cls: int(get_type_tag(cls)) for cls in set(map(type, keys))}
    if len(set(tag_by_class.values())) != 1:
        return _hash_by_label(keys, map(tag_by_class.__getitem__, map(type, keys)), compute_stable_hashes)
    type_tag = TypeTag(next(iter(tag_by_class.values())))
    if type_tag is TypeTag.NUMPY:
        return compute_stable_hashes(list(map(to_python_scalar, keys)))
    if type_tag in (TypeTag.DATETIME, TypeTag.TIMEDELTA) and any(key != key for key in keys):  # pandas' NaT is a NaN.
        return compute_stable_hashes(canonicalize_keys(list(keys)))
    raw_hashes = _to_hash_array(map(hash, keys)) if tag_by_class.keys() == {int} else _RAW_HASHERS[type_tag](keys)
    return mix_hashes(raw_hashes, type_tag)


def _hash_by_label(keys: Sequence[Any], labels: Iterable[int], hasher: Callable[[Sequence[Any]], Hashes]) -> Hashes:
    """Partition `keys` by `labels` and hash each partition as a separate column with `hasher`."""
    column, label_array = np.fromiter(keys, object, len(keys)), _to_hash_array(labels)
    hashes = np.zeros(len(keys), np.uint64)
    for label in np.unique(label_array):
        mask = label_array == label
        hashes[mask] = hasher(column[mask].tolist())
    return hashes


def mix_hashes(raw_hashes: Hashes, type_tag: TypeTag) -> Hashes:
    """Return the final hashes for keys of `type_tag`. `raw_hashes` are any 64-bit values that agree for equal keys."""
    hashes = raw_hashes ^ np.uint64(type_tag << 56)
    for _ in range(2):
        hashes = hashes * _GOLDEN_RATIO_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
    return hashes


def hash_integers(numbers: NDArray[np.int64]) -> Hashes:
    """Return the stable hashes of `numbers`, based on a vectorized equivalent of Python's `hash`.

    Python hashes an integer to its magnitude modulo `_MODULUS`, with its sign, and replaces -1 with -2.
    """
    if len(numbers) and not 0 <= numbers.min() <= numbers.max() < _MODULUS:
        remainders = (np.abs(numbers).view(np.uint64) % np.uint64(_MODULUS)).view(np.int64)
        numbers = np.where(numbers < 0, -remainders, remainders)
        numbers[numbers == -1] = -2
    return mix_hashes(numbers.view(np.uint64), TypeTag.NUMBER)


def _to_hash_array(numbers: Iterable[int]) -> Hashes:
    return np.fromiter(numbers, np.int64).view(np.uint64)


def _hash_numbers(keys: Sequence[Any]) -> Hashes:
    # The builtin hash is unseeded and agrees across int, float, Decimal and Fraction. Only the hash of NaN varies.
    return _to_hash_array(hash(key) if key == key else 0x4E614E for key in keys)


def _hash_bytes(keys: Iterable[bytes]) -> Hashes:
    return np.fromiter(map(xxh3_64_intdigest, keys), np.uint64)


def _hash_strings(keys: Sequence[str]) -> Hashes:
    try:
        return _hash_bytes(map(str.encode, keys))
    except UnicodeEncodeError:
        return _hash_bytes(key.encode(errors="surrogatepass") for key in keys)


def _hash_tuples(keys: Sequence[Any]) -> Hashes:
    lengths = set(map(len, keys))
    if len(lengths) > 1:
        return _hash_by_label(keys, map(len, keys), _hash_tuples)
    width, fields = lengths.pop(), reduce(iadd, keys, list[Any]())
    return combine_hashes(
        (compute_stable_hashes(fields[field_index::width]) for field_index in range(width)), len(keys)
    )


def combine_hashes(field_hashes: Iterable[Hashes], count: int) -> Hashes:
    """Return the raw hashes of `count` tuples from `field_hashes`, which has one array per field."""
    hashes = np.zeros(count, np.uint64)
    for field_hash in field_hashes:
        hashes = hashes * _GOLDEN_RATIO_MULTIPLIER + field_hash
    return hashes


def _hash_frozensets(keys: Sequence[frozenset[Any]]) -> Hashes:
    hashes = np.zeros(len(keys), np.uint64)
    key_indices = np.repeat(np.arange(len(keys)), list(map(len, keys)))
    np.add.at(hashes, key_indices, compute_stable_hashes([member for key in keys for member in key]))
    return hashes


_RAW_HASHERS: dict[TypeTag, Callable[[Sequence[Any]], Hashes]] = {
    TypeTag.NONE: lambda keys: np.zeros(len(keys), np.uint64),
    TypeTag.NUMBER: _hash_numbers,
    TypeTag.STR: _hash_strings,
    TypeTag.BYTES: _hash_bytes,
    TypeTag.DATE: lambda keys: _to_hash_array(key.toordinal() for key in keys),
    TypeTag.DATETIME: lambda keys: _to_hash_array(to_timestamp(key)[1] for key in keys),
    TypeTag.TIME: lambda keys: _to_hash_array(to_timestamp(key)[1] for key in keys),
    TypeTag.TIMEDELTA: lambda keys: _hash_tuples([(key.days, key.seconds, key.microseconds) for key in keys]),
    TypeTag.UUID: lambda keys: _to_hash_array(hash(key.int) for key in keys),
    TypeTag.ENUM: lambda keys: _hash_strings([str(key.name) for key in keys]),
    TypeTag.TUPLE: _hash_tuples,
    TypeTag.FROZENSET: _hash_frozensets,
    TypeTag.DATACLASS: lambda keys: _hash_tuples(list(map(get_field_values, keys))),
}
