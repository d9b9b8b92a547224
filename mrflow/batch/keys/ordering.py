"""A total order over keys of mixed types: by `TypeTag`, then by value."""

from collections.abc import Callable
from functools import cmp_to_key
from operator import itemgetter, ne
from typing import Any

from mrflow.batch.keys.types import (
    TypeTag,
    get_field_values,
    get_type_tag,
    is_user_defined,
    to_python_scalar,
    to_timestamp,
)
from mrflow.errors import BadKeyError


def make_sort_keys(keys: list[Any]) -> list[Any]:
    """Return sort keys whose `<` implements the total order of `keys`, and that are equal where `keys` are equal.

    Return `keys` itself if its native `<` is already correct. Sort keys from different calls are not comparable.
    """
    return keys if _is_natively_sortable(keys) else list(map(_make_sort_key, keys))


def _is_natively_sortable(keys: list[Any]) -> bool:
    types = set(map(type, keys))
    if types <= {int, bool} or types == {str} or types == {bytes}:
        return True
    if types <= {int, bool, float}:
        return not any(map(ne, keys, keys))
    if types == {tuple} and len(set(map(len, keys))) == 1:
        return all(
            _is_natively_sortable(list(map(itemgetter(field_index), keys))) for field_index in range(len(keys[0]))
        )
    return False


def _make_sort_key(key: Any) -> tuple[Any, ...]:
    try:
        type_tag = TypeTag.TUPLE if type(key) is list else get_type_tag(type(key))
    except BadKeyError:
        # A sort key does not have to be hashable, provided that its class defines `__lt__`.
        if isinstance(key, dict | set) or type(key).__lt__ is object.__lt__:  # type: ignore[operator]
            raise
        return len(TypeTag), type(key).__qualname__, key
    if type_tag is TypeTag.NUMPY:
        return _make_numpy_sort_key(key)
    if type_tag in (TypeTag.ENUM, TypeTag.DATACLASS) and is_user_defined(type(key).__lt__):
        return type_tag, (type(key).__qualname__, _compare_by_custom_order((key, _VALUE_SORT_KEYS[type_tag](key))))
    return type_tag, _VALUE_SORT_KEYS[type_tag](key)


def _make_numpy_sort_key(key: Any) -> tuple[Any, ...]:
    type_tag, value_key = _make_sort_key(to_python_scalar(key))
    if key.dtype.str.endswith("8[ns]") and key == key:
        return type_tag, (value_key[0], int(key.astype("int64") % 1000))
    return type_tag, value_key


@cmp_to_key
def _compare_by_custom_order(left: tuple[Any, Any], right: tuple[Any, Any]) -> int:
    """Compare (key, default sort key) pairs by the key's custom `__lt__`, and break ties by the default sort key."""
    return int((right[0] < left[0]) - (left[0] < right[0]) or (right[1] < left[1]) - (left[1] < right[1]))


_VALUE_SORT_KEYS: dict[TypeTag, Callable[[Any], Any]] = {
    TypeTag.NONE: lambda key: 0,
    TypeTag.NUMBER: lambda key: (0, key.real, key.imag) if key == key else (1,),
    TypeTag.STR: lambda key: key,
    TypeTag.BYTES: lambda key: key,
    TypeTag.DATE: lambda key: key,
    TypeTag.DATETIME: lambda key: (to_timestamp(key), getattr(key, "nanosecond", 0)) if key == key else (),
    TypeTag.TIME: to_timestamp,
    TypeTag.TIMEDELTA: lambda key: ((key.days, key.seconds, key.microseconds), getattr(key, "nanoseconds", 0)),
    TypeTag.UUID: lambda key: key.int,
    TypeTag.ENUM: lambda key: (type(key).__qualname__, str(key.name)),
    TypeTag.TUPLE: lambda key: tuple(map(_make_sort_key, key)),
    TypeTag.FROZENSET: lambda key: tuple(sorted(map(_make_sort_key, key))),
    TypeTag.DATACLASS: lambda key: (type(key).__qualname__, _make_sort_key(get_field_values(key))),
}
