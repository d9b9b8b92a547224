"""Fast pickling of a list of named tuples or dataclass instances, as one class reference plus the field values.

Records are pickled without a memo, so the pickler would otherwise look up and write the class for every instance.
"""

from __future__ import annotations

import copyreg
import dataclasses
import sys
from collections import deque
from collections.abc import Callable
from itertools import chain, repeat
from operator import countOf, setitem
from typing import Any

from mrflow.tokens import persistent_name

_MIN_PROXY_LENGTH = 8
_PICKLING_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs_ex__", "__getattribute__"


class _DeferredCall:
    """A proxy that unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduce_tuple = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduce_tuple


def make_pickle_proxy(values: list[Any] | None) -> Any:
    """Return a proxy that pickles faster than `values` and unpickles to an equal list, or else `values` itself."""
    if not values or len(values) < _MIN_PROXY_LENGTH:
        return values
    cls = type(values[0])
    is_named_tuple = _is_standard_named_tuple(cls)
    is_supported = is_named_tuple or (dataclasses.is_dataclass(cls) and _has_only_dict_state(cls))
    if not is_supported or _has_custom_pickling(cls):
        return values
    if countOf(map(type, values), cls) != len(values):
        return values
    if is_named_tuple:
        return _DeferredCall(_rebuild_named_tuples, cls, list(map(tuple, values)))
    instance_dicts: list[Any] = list(map(vars, values))
    attribute_names = list(instance_dicts[0])
    has_string_names = set(map(type, attribute_names)) == {str}
    if not has_string_names or list(chain.from_iterable(instance_dicts)) != attribute_names * len(values):
        return values
    return _DeferredCall(
        _rebuild_instances, cls, attribute_names, list(chain.from_iterable(map(dict.values, instance_dicts)))
    )


def _is_standard_named_tuple(cls: type) -> bool:
    """Return True if `cls` has the `__getnewargs__` that `namedtuple` generates, so pickle passes it its fields."""
    defining_module = getattr(vars(cls).get("__getnewargs__"), "__module__", None)
    return cls.__base__ is tuple and not cls.__dictoffset__ and defining_module == "collections"


def _has_only_dict_state(cls: Any) -> bool:
    has_default_constructor = cls.__new__ is object.__new__ and not hasattr(cls, "__getnewargs__")
    has_slots = not cls.__dictoffset__ or any(vars(base).get("__slots__") for base in cls.__mro__)
    return has_default_constructor and not has_slots


def _has_custom_pickling(cls: type) -> bool:
    namespaces = (vars(base) for base in cls.__mro__ if base not in (object, tuple))
    return cls in copyreg.dispatch_table or any(
        hook in namespace for namespace in namespaces for hook in _PICKLING_HOOKS
    )


@persistent_name("_named_tuples")
def _rebuild_named_tuples(cls: type[tuple[Any, ...]], rows: list[tuple[Any, ...]]) -> list[Any]:
    return [cls.__new__(cls, *field_values) for field_values in rows]


@persistent_name("_instances")
def _rebuild_instances(cls: Any, attribute_names: list[str], attribute_values: list[Any]) -> list[Any]:
    """Rebuild instances of `cls` from `attribute_values`, which lists the attributes of each instance consecutively.

    As in pickle, neither `__init__` nor `__setattr__` is called.
    """
    instances: list[Any] = list(map(cls.__new__, repeat(cls, len(attribute_values) // len(attribute_names))))
    if hasattr(cls, "__setstate__"):  # Added to the class after pickling, possibly to migrate these records.
        for instance, field_values in zip(
            instances, zip(*[iter(attribute_values)] * len(attribute_names), strict=True), strict=True
        ):
            instance.__setstate__(dict(zip(attribute_names, field_values, strict=True)))
        return instances
    instance_dicts: list[Any] = list(map(vars, instances))
    for index, name in enumerate(attribute_names):
        deque(
            map(setitem, instance_dicts, repeat(sys.intern(name)), attribute_values[index :: len(attribute_names)]),
            maxlen=0,
        )
    return instances
