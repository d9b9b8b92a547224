"""Vectorized hashing, grouping and sorting of primitive key columns, with the same results as on Python values."""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from mrflow.batch.base import Indices
from mrflow.batch.keys.hashing import Hashes, combine_hashes, compute_stable_hashes, hash_integers, mix_hashes
from mrflow.batch.keys.types import TypeTag
from mrflow.batch.primitive_columns import Column, NumberColumn, StringColumn, TupleColumn

if TYPE_CHECKING:
    from mrflow.batch.polars_batch import PolarsBatch

MIN_KERNEL_RECORDS = 256  # Below this count, the call overhead of the kernels exceeds the time saved.
_MIN_POLARS_HASH_RECORDS = 8192  # A Polars query has nearly 1 ms of overhead.
# String kernels need Arrow and Polars, which take 0.1 s each to import.
_IMPORT_THRESHOLD_RECORDS = 1_000_000
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_seen_record_count = 0


def add_expected_records(record_count: int) -> None:
    """Add `record_count` to the per-process total that `should_use_kernels` compares with the import threshold."""
    global _seen_record_count
    _seen_record_count += record_count


def should_use_kernels(*columns: Column | None, needs_polars: bool = False) -> bool:
    """Return True if the kernels are expected to be faster than Python for `columns`.

    Results are identical either way, so the choice may depend on how many records this process has seen.
    """
    non_null_columns = [column for column in columns if column]
    if non_null_columns[0].count < MIN_KERNEL_RECORDS:
        return False
    add_expected_records(non_null_columns[0].count)
    has_strings = any(isinstance(leaf, StringColumn) for column in non_null_columns for leaf in column.get_leaves())
    return (
        not (needs_polars or has_strings) or _seen_record_count >= _IMPORT_THRESHOLD_RECORDS or "polars" in sys.modules
    )


def is_bitwise_comparable(keys: Column) -> bool:
    """Return True if bitwise equality of `keys` matches `==`. It does not for NaN (unequal to itself) or -0.0."""
    float_arrays = [
        leaf.array for leaf in keys.get_leaves() if isinstance(leaf, NumberColumn) and leaf.type_signature == "f"
    ]
    return bool(keys.get_leaves()) and not any(
        np.isnan(array).any() or np.signbit(array[array == 0]).any() for array in float_arrays
    )


def hash_keys(keys: Column) -> Hashes:
    if isinstance(keys, TupleColumn):
        return mix_hashes(combine_hashes(map(hash_keys, keys.fields), keys.count), TypeTag.TUPLE)
    if isinstance(keys, StringColumn) and keys.count >= _MIN_POLARS_HASH_RECORDS:
        from mrflow.batch.keys.polars_hashing import hash_rows  # Lazy import: Polars is slow to import.

        return hash_rows([keys.to_series()])
    if isinstance(keys, NumberColumn) and keys.type_signature == "i":
        return hash_integers(keys.array)
    return compute_stable_hashes(keys.to_list())


class Grouping(NamedTuple):
    """An assignment of records to groups. Group ids follow the order in which the keys first occur."""

    first_indices: Indices  # For each group, the index of its first record.
    group_ids: Indices  # For each record, its group id.


def argsort_group_ids(group_ids: Indices) -> Indices:
    """Return the indices that stably sort `group_ids`, which makes the records of each group contiguous."""
    packed = group_ids << 32 | np.arange(len(group_ids))
    packed.sort()
    return packed & 0xFFFFFFFF


def compute_grouping(keys: Column) -> Grouping | None:
    """Group the records by `keys`. Return None if two distinct tuples have the same 64-bit hash."""
    leaves = keys.get_leaves()
    if len(leaves) == 1 and isinstance(leaves[0], StringColumn):
        group_ids = leaves[0].dictionary_encode()
        running_max = np.maximum.accumulate(group_ids)
        return Grouping(
            np.concatenate([[0], np.flatnonzero(running_max[1:] != running_max[:-1]) + 1]), group_ids.astype(np.intp)
        )
    bits = [_to_bits(leaf) for leaf in leaves]
    first_occurrences = _find_first_occurrences(
        bits[0] if len(bits) == 1 else combine_hashes((mix_hashes(array, TypeTag.NONE) for array in bits), keys.count)
    )
    if len(bits) > 1 and not all((array.take(first_occurrences) == array).all() for array in bits):
        return None
    first_indices = np.flatnonzero(first_occurrences == np.arange(keys.count))
    group_id_by_index = np.empty(keys.count, np.intp)
    group_id_by_index[first_indices] = np.arange(len(first_indices))
    return Grouping(first_indices, group_id_by_index.take(first_occurrences))


def _to_bits(leaf: Column) -> Hashes:
    """Return one uint64 per value of `leaf`, such that two are equal if and only if the values are equal."""
    return (
        leaf.array.view(np.uint64)
        if isinstance(leaf, NumberColumn)
        else cast(StringColumn, leaf).dictionary_encode().astype(np.uint64)
    )


def _find_first_occurrences(bits: Hashes) -> Indices:
    """Return the index of the first occurrence of each element of `bits`, several times faster than a `group_by`.

    Each hash table slot stores the lowest index that hashes to it. Elements that collide with a different value are
    rehashed recursively into a new table.
    """
    slot_bits = len(bits).bit_length() + 1
    hashes = bits * _HASH_MULTIPLIER
    slots = (hashes >> np.uint64(64 - slot_bits)).view(np.intp)
    table = np.full(1 << slot_bits, len(bits), np.int32)
    np.minimum.at(table, slots, np.arange(len(bits), dtype=np.int32))
    first_occurrences = table.take(slots).astype(np.intp)
    if len(collisions := np.flatnonzero(bits.take(first_occurrences) != bits)):
        colliding_hashes = hashes.take(collisions)
        first_occurrences[collisions] = collisions.take(
            _find_first_occurrences(colliding_hashes ^ colliding_hashes >> np.uint64(29))
        )
    return first_occurrences


def _get_sort_prefixes(keys: Column) -> NDArray[Any]:
    """Return numbers that sort in the same order as `keys`, except that distinct keys may have equal prefixes."""
    first_leaf = keys.get_leaves()[0]
    return first_leaf.array if isinstance(first_leaf, NumberColumn) else cast(StringColumn, first_leaf).get_prefixes()


def get_sort_indices(keys: Column, descending: bool) -> Indices | None:
    """Return the indices that stably sort `keys`, or None if the caller should fall back to Python's sort."""
    key_prefixes = _get_sort_prefixes(keys)
    order = key_prefixes.argsort()
    sorted_prefixes = key_prefixes.take(order)
    if (sorted_prefixes[1:] != sorted_prefixes[:-1]).all():
        return order[::-1] if descending else order
    return (
        _to_polars_batch(keys, descending).get_sort_indices() if should_use_kernels(keys, needs_polars=True) else None
    )


def searchsorted(keys: Column, bounds: Column, inclusive: bool) -> Indices | None:
    """Return `Batch.searchsorted` of `keys` in `bounds`, or None if the caller should fall back to Python."""
    key_prefixes, bound_prefixes = _get_sort_prefixes(keys), _get_sort_prefixes(bounds)
    if isinstance(keys, NumberColumn):
        return bound_prefixes.searchsorted(key_prefixes, "right" if inclusive else "left")
    counts = bound_prefixes.searchsorted(key_prefixes)
    tied_indices = np.flatnonzero(bound_prefixes.take(counts, mode="clip") == key_prefixes)
    if len(tied_indices) > MIN_KERNEL_RECORDS:
        should_use_polars = should_use_kernels(keys, needs_polars=True)
        return (
            _to_polars_batch(keys).searchsorted(_to_polars_batch(bounds), inclusive=inclusive)
            if should_use_polars
            else None
        )
    search, bound_values = bisect_right if inclusive else bisect_left, bounds.to_list() if len(tied_indices) else []
    counts[tied_indices] = [
        search(bound_values, keys.slice(index, index + 1).to_list()[0]) for index in tied_indices.tolist()
    ]
    return counts


def _to_polars_batch(keys: Column, descending: bool = False) -> PolarsBatch:
    """Convert `keys` to a batch with one key column per leaf. Tuples of one type signature sort as their leaves do."""
    import polars as pl  # Lazy imports: Polars is slow to import.

    from mrflow.batch.polars_batch import KeyColumn, PolarsBatch

    columns = {str(index): leaf.to_series() for index, leaf in enumerate(keys.get_leaves())}
    return PolarsBatch(pl.DataFrame(columns), tuple(KeyColumn(name, descending) for name in columns))
