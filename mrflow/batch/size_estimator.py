"""Deterministic estimation of the memory usage of records, including all nested values.

`sys.getsizeof` of a string or a container depends on its allocation history, so it is used only for other objects.
"""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from enum import Enum
from functools import cache, reduce
from itertools import chain, repeat
from operator import iadd
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from mrflow.batch.class_cache import group_by_class
from mrflow.batch.groups import OutOfCoreTuple

# Overhead in bytes per value, including its list slot and excluding its contents.
STRING_BYTES, NUMBER_BYTES, SLOT_BYTES, TUPLE_BYTES = 64, 40, 8, 56
_DICT_BYTES, _SET_BYTES, _MEMBER_BYTES, _OBJECT_BYTES = 140, 216, 32, 112
MAX_CHARACTER_BYTES = 4
CACHED_INTEGERS = range(-5, 257)  # CPython caches one object for each of these.
_SHARED_TYPES = (type(None), bool, type, Enum, FunctionType, ModuleType)
_MAX_FIELD_COUNT = 64  # Records with at most this many fields are split into one column per field.
_CYCLE_CHECK_DEPTH = 6  # Containers nested more deeply are deduplicated by id, so that cycles terminate.


def estimate_column_size(column: list[Any]) -> int:
    """Return the estimated size of `column` in bytes. It processes whole columns, so Python loops only over types."""
    size = 0
    seen_ids: set[int] = set()
    pending_columns = [(column, 0)]
    while pending_columns:
        values, depth = pending_columns.pop()
        for cls, class_values in group_by_class(values).items():
            shallow_size, child_columns = _measure_values(
                cls, class_values, seen_ids if depth > _CYCLE_CHECK_DEPTH else None
            )
            size += shallow_size
            pending_columns += [(child_column, depth + 1) for child_column in child_columns]
    return size


def _measure_values(cls: type, values: list[Any], seen_ids: set[int] | None) -> tuple[int, list[list[Any]]]:
    """Return the shallow size in bytes of `values`, which all have class `cls`, and the columns of their contents."""
    count = len(values)
    if issubclass(cls, _SHARED_TYPES):
        return SLOT_BYTES * count, []
    if issubclass(cls, str):
        return STRING_BYTES * count + _estimate_character_bytes(values), []
    if issubclass(cls, bytes | bytearray):
        return STRING_BYTES * count + sum(map(len, values)), []
    if issubclass(cls, float):
        return NUMBER_BYTES * count, []
    if issubclass(cls, int):
        first_value = values[0]
        if (
            cls is int
            and first_value in CACHED_INTEGERS
            and first_value == values[-1]
            and values.count(first_value) == count
        ):
            return SLOT_BYTES * count, []
        has_big_integers = cls is int and sum(values).bit_length() > 128
        return NUMBER_BYTES * count + (sum(map(int.bit_length, values)) // 7 if has_big_integers else 0), []
    if issubclass(cls, OutOfCoreTuple):  # Count it as if in memory, so that a buffer that contains it flushes soon.
        return sum(value.size for value in values), []
    if seen_ids is not None:
        unseen = {id(value): value for value in values if id(value) not in seen_ids}
        seen_ids.update(unseen)
        values = list(unseen.values())
    if issubclass(cls, tuple | list | deque):
        items: list[Any] = reduce(iadd, values, [])
        return TUPLE_BYTES * count, _split_into_fields(items, values)
    if issubclass(cls, dict):
        return _measure_dicts(values, count)
    if issubclass(cls, set | frozenset):
        items = reduce(iadd, values, [])
        return _SET_BYTES * count + _MEMBER_BYTES * len(items), [items]
    return _measure_objects(cls, values)


def _measure_dicts(dicts: list[dict[Any, Any]], count: int) -> tuple[int, list[list[Any]]]:
    item_count = sum(map(len, dicts))
    size = _DICT_BYTES * count + _MEMBER_BYTES * item_count
    # For a dict whose keys are all strings, the collector's traversal gives the values, three times as fast as a view.
    are_plain = bool(dicts) and type(dicts[0]) is dict
    values = gc.get_referents(*dicts) if are_plain else []
    if len(values) != item_count:
        values = list(chain.from_iterable(map(dict.values, dicts)))
    # Records usually share a few short keys, so the longest one can stand for all.
    distinct_keys = set().union(*dicts) if are_plain else set()
    if len(distinct_keys) <= _MAX_FIELD_COUNT and set(map(type, distinct_keys)) == {str}:
        key_bytes = max(_estimate_character_bytes([key]) for key in distinct_keys)
        if key_bytes <= STRING_BYTES:
            return size + (STRING_BYTES + key_bytes) * item_count, _split_into_fields(values, dicts)
    return size, [list(chain.from_iterable(map(dict.keys, dicts))), *_split_into_fields(values, dicts)]


def _estimate_character_bytes(strings: list[str]) -> int:
    """Return the character bytes of `strings`. One non-ASCII character can quadruple the size of a string."""
    length = sum(map(len, strings))
    return length if all(map(str.isascii, strings)) else length * MAX_CHARACTER_BYTES


def _split_into_fields(items: list[Any], containers: Collection[Any]) -> list[list[Any]]:
    """Split `items`, the flattened contents of `containers`, into one column per field where possible.

    Records of equal length usually have one type per field, and a homogeneous column is the fastest to measure.
    """
    width, remainder = divmod(len(items), max(1, len(containers)))
    if remainder or not 1 < width <= _MAX_FIELD_COUNT or len(containers) < width:
        return [items]
    return [items[field::width] for field in range(width)]


def _measure_objects(cls: type, values: list[Any]) -> tuple[int, list[list[Any]]]:
    """Implement `_measure_values` for arbitrary objects, bypassing `__getattr__`, which may have side effects."""
    identities = map(object.__hash__, values)  # `id` would trigger the audit hooks.
    values = list(dict(zip(identities, values, strict=True)).values())
    has_custom_sizeof = any("__sizeof__" in vars(base) for base in cls.__mro__[:-1])
    child_columns = [[_get_raw_attribute(value, name) for value in values] for name in _get_slot_names(cls)]
    if cls.__dictoffset__ and not has_custom_sizeof:
        dicts = map(object.__getattribute__, values, repeat("__dict__"))
        child_columns += _split_into_fields(list(chain.from_iterable(map(dict.values, dicts))), values)
    if not hasattr(cls, "nbytes") and not has_custom_sizeof:
        return (_OBJECT_BYTES + cls.__basicsize__) * len(values), child_columns
    if "object" in str(_get_raw_attribute(values[0], "dtype")) and hasattr(cls, "flat"):
        child_columns.append([item for value in values for item in value.flat])
    return sum(max(sys.getsizeof(value), _get_buffer_bytes(value)) + SLOT_BYTES for value in values), child_columns


@cache
def _get_slot_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ if base.__module__ != "builtins" for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _get_buffer_bytes(value: object) -> int:
    return size if isinstance(size := _get_raw_attribute(value, "nbytes"), int) else 0


def _get_raw_attribute(value: object, name: str) -> Any:
    with suppress(AttributeError):
        return object.__getattribute__(value, name)
    return None
