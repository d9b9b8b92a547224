"""Lookup structures over the keys of a join's build side.

Polars builds its hash table again in every call. These are built once, and then probed with any number of batches.
"""

from __future__ import annotations

from itertools import count
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from mrflow.plan.physical.frames import MAX_BITMAP_BYTES, MAX_BITMAP_BYTES_PER_KEY

RowIndices = NDArray[np.int32]
Codes = NDArray[np.uint64]
NO_MATCH = -1
_INDEX_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
# With the same hash, a bitmap's false positives would all collide in an index.
_BITMAP_MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)
_MAX_DIRECT_SLOTS_PER_KEY = 6
_MIN_DIRECT_SLOTS = 1 << 18
_HASHED_BITS_PER_KEY = 16


def _is_integer_key(keys: pl.DataFrame) -> bool:
    """Return True if `keys` is one column whose values are equal exactly if their 64-bit integers are."""
    dtype = keys.dtypes[0]
    return keys.width == 1 and (dtype.is_integer() or dtype.is_temporal()) and dtype not in (pl.Int128, pl.UInt128)


def _to_integer_codes(keys: pl.DataFrame) -> Codes:
    column = keys.to_series().to_physical()
    return (column.fill_null(0) if column.has_nulls() else column).to_numpy().astype(np.int64, copy=False).view("u8")


def _get_code_range(codes: Codes) -> tuple[np.uint64, int]:
    """Return the smallest of `codes` as signed integers, and the number of integers from there to the largest."""
    signed_codes = codes.view(np.int64) if len(codes) else np.zeros(1, np.int64)
    return signed_codes.min().view(np.uint64), int(signed_codes.max()) - int(signed_codes.min()) + 1


def _compute_slots(
    codes: Codes, minimum: np.uint64 | None, slot_count: int, multiplier: np.uint64 = _INDEX_MULTIPLIER
) -> NDArray[np.intp]:
    """Return offsets from `minimum`, with `slot_count` for a code out of range. If `minimum` is None, return hashes."""
    if minimum is None:
        slots = codes * multiplier
        slots >>= np.uint64(65 - slot_count.bit_length())
    else:
        slots = codes - minimum
        np.minimum(slots, np.uint64(slot_count), out=slots)
    return slots.view(np.intp)


def _round_up_to_power_of_two(value: int) -> int:
    return 1 << max(3, (value - 1).bit_length())


def _find_null_keys(keys: pl.DataFrame) -> NDArray[np.bool_] | None:
    masks = [column.is_null().to_numpy() for column in keys if column.has_nulls()]
    return np.logical_or.reduce(masks) if masks else None


class KeyIndex:
    """A hash table from each distinct row of `keys` to its group, which is the index of one row with that key.

    It uses linear probing over 64-bit codes. Integers from a narrow range index the table directly.
    """

    def __init__(self, keys: pl.DataFrame, nulls_equal: bool) -> None:
        self._keys = keys
        is_null = _find_null_keys(keys)
        self._has_exact_codes = _is_integer_key(keys) and (is_null is None or not nulls_equal)
        rows = np.arange(keys.height, dtype=np.int32)
        rows = rows if is_null is None or nulls_equal else rows[~is_null]
        self.groups = np.full(keys.height, NO_MATCH, np.int32)  # The group of each row of `keys`.
        for self._seed in count():  # Another seed separates two keys that have the same hash.
            self._insert_rows(rows)
            duplicates = rows[self.groups[rows] != rows]
            if self._has_exact_codes or self._compare_keys(keys[duplicates], self.groups[duplicates]).all():
                break
        self.has_duplicates = len(duplicates) > 0

    def _compute_codes(self, keys: pl.DataFrame) -> Codes:
        return _to_integer_codes(keys) if self._has_exact_codes else keys.hash_rows(self._seed).to_numpy()

    def _insert_rows(self, rows: RowIndices) -> None:
        self._codes = self._compute_codes(self._keys)
        codes = self._codes if len(rows) == len(self._codes) else self._codes[rows]
        minimum, code_count = _get_code_range(codes)
        is_direct = code_count <= max(_MIN_DIRECT_SLOTS, _MAX_DIRECT_SLOTS_PER_KEY * len(rows))
        self._minimum = minimum if is_direct else None
        self._slot_count = code_count if is_direct else _round_up_to_power_of_two(2 * len(rows))
        table = self._table = np.full(self._slot_count + 1, NO_MATCH, np.int32)
        slots = _compute_slots(codes, self._minimum, self._slot_count)
        table[slots] = rows
        while len(rows):
            groups = self.groups[rows] = table.take(slots)
            collisions = np.flatnonzero(self._codes.take(groups) != codes)
            rows, codes, slots = rows[collisions], codes[collisions], (slots[collisions] + 1) % self._slot_count
            is_free = table.take(slots) == NO_MATCH
            table[slots[is_free]] = rows[is_free]

    def find_groups(self, keys: pl.DataFrame) -> RowIndices:
        """Return the group of each row of `keys`, or `NO_MATCH`."""
        codes = self._compute_codes(keys)
        slots = _compute_slots(codes, self._minimum, self._slot_count)
        groups = self._table.take(slots)
        if self._minimum is None:
            pending = np.flatnonzero((groups != NO_MATCH) & (self._codes.take(groups) != codes))
            slots = slots[pending]
            while len(pending):
                slots = (slots + 1) & (self._slot_count - 1)
                candidates = groups[pending] = self._table.take(slots)
                collisions = np.flatnonzero((candidates != NO_MATCH) & (self._codes.take(candidates) != codes[pending]))
                pending, slots = pending[collisions], slots[collisions]
        if not self._has_exact_codes:
            matches = np.flatnonzero(groups != NO_MATCH)
            is_equal = self._compare_keys(keys if len(matches) == len(groups) else keys[matches], groups[matches])
            groups[matches[~is_equal]] = NO_MATCH
        elif (is_null := _find_null_keys(keys)) is not None:
            groups[is_null] = NO_MATCH
        return groups

    def _compare_keys(self, keys: pl.DataFrame, rows: RowIndices) -> Any:
        column_pairs = zip(keys, self._keys[rows.view(np.uint32)], strict=True)
        return np.logical_and.reduce([column.eq_missing(other).to_numpy() for column, other in column_pairs])


class KeyBitmap:
    """A set of keys that may give false positives. They are the same in every process. Dense integers have none."""

    def __init__(self, keys: pl.Series) -> None:
        codes = self._compute_codes(keys)
        minimum, code_count = _get_code_range(codes)
        is_direct = code_count <= max(
            _MIN_DIRECT_SLOTS, 8 * min(MAX_BITMAP_BYTES, MAX_BITMAP_BYTES_PER_KEY * len(codes))
        )
        self._minimum = minimum if is_direct else None
        self._bit_count = code_count if is_direct else _round_up_to_power_of_two(_HASHED_BITS_PER_KEY * len(codes))
        self._bytes = np.zeros(self._bit_count // 8 + 1, np.uint8)
        bits = _compute_slots(codes, self._minimum, self._bit_count, _BITMAP_MULTIPLIER)
        np.bitwise_or.at(self._bytes, bits >> 3, np.uint8(1) << (bits.astype(np.uint8) & 7))

    @staticmethod
    def _compute_codes(keys: pl.Series) -> Codes:
        if _is_integer_key(keys.to_frame()):
            return _to_integer_codes(keys.to_frame())
        return (keys.cast(pl.String) if keys.dtype == pl.Categorical else keys).hash().to_numpy()

    def test_keys(self, keys: pl.Series) -> NDArray[np.bool_]:
        """Return False for each of `keys` that is certainly not in the set."""
        bits = _compute_slots(self._compute_codes(keys), self._minimum, self._bit_count, _BITMAP_MULTIPLIER)
        shifts = bits.astype(np.uint8) & 7
        bits >>= 3
        return ((self._bytes.take(bits) >> shifts) & 1).view(np.bool_)
