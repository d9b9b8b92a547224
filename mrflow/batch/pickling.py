"""Pickling of records and code. Types are preserved, and each record is unpickled as an independent copy."""

import datetime as dt
import functools
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from decimal import Decimal
from types import CodeType, FunctionType
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

import cloudpickle

from mrflow.batch.instance_pickling import make_pickle_proxy
from mrflow.batch.out_of_band import call_with_out_of_band_groups
from mrflow.errors import UsageError
from mrflow.tokens import persistent_name

ATOMIC_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})

_IMMUTABLE_TYPES = ATOMIC_TYPES | {dt.date, dt.datetime, dt.time, dt.timedelta, Decimal, UUID}

_class_by_token: dict[str, type] = {}
_token_by_class: WeakKeyDictionary[type, str] = WeakKeyDictionary()
# Maps each (module, name) in the pickles of storage format 1 to its importable location.
_FORMAT_1_NAMES = {
    ("mrflow.steps.groups", "Group"): ("mrflow", "Group"),
    ("mrflow.pickling", "named_class"): ("mrflow", "named_class"),
}


def loads(data: bytes | memoryview) -> Any:
    """Unpickle `data` from any version of the storage format."""
    try:
        return pickle.loads(data)
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("mrflow."):
            raise
    return _Format1Unpickler(io.BytesIO(data)).load()


class _Format1Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        resolved = super().find_class(*_FORMAT_1_NAMES.get((module, name), (module, name)))
        return loads if resolved is pickle.loads else resolved  # A self-referential record is a nested pickle.


def register_class_token(token: str, cls: type) -> None:
    """Register `cls` so that pickled records refer to it by `token`.

    This is for a class that is not importable, because it is defined in a function, script or notebook. Pickling it by
    value would create a different class after a resume, so equal keys would fall into different groups.
    """
    _class_by_token[token] = cls
    _token_by_class[cls] = token


@persistent_name("named_class")
def resolve_class_token(token: str) -> type:
    if token not in _class_by_token:
        name = token.partition("@")[0]
        raise UsageError(
            f"The records contain an instance of class {name}, which cannot be imported. "
            "Define the class at the top level of a module."
        )
    return _class_by_token[token]


def is_importable_as(module: str, qualified_name: str, obj: object) -> bool:
    """Return True if importing `qualified_name` from `module` in another process would resolve to `obj`."""
    if module == "__main__" or getattr(sys.modules.get(module), "__spec__", None) is None:
        return False
    resolved: object = sys.modules[module]
    for name in qualified_name.split("."):
        resolved = getattr(resolved, name, None)
    return resolved is obj


def is_importable(obj: Any) -> bool:
    """Return True if the function or class `obj` is importable by its `__module__` and `__qualname__`."""
    return is_importable_as(obj.__module__, getattr(obj, "__qualname__", ""), obj)


def get_singledispatch_registry(obj: Any) -> dict[type, Any] | None:
    """Return the implementations by type if `obj` is a `functools.singledispatch` function, and None otherwise."""
    is_dispatcher = isinstance(obj, FunctionType) and hasattr(obj, "dispatch") and hasattr(obj, "registry")
    return dict(obj.registry) if is_dispatcher else None


@persistent_name("_with_cache")
def _rebuild_lru_cache(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


@persistent_name("_cached_property")
def _rebuild_cached_property(function: Any, name: str | None) -> Any:
    descriptor = functools.cached_property(function)
    descriptor.attrname = name
    return descriptor


@persistent_name("_register")
def _register_implementations(dispatcher: Any, registry: dict[type, Any]) -> None:
    for cls, function in registry.items():
        dispatcher.register(cls, function)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that preserves code file names and pickles a script's `functools` wrappers by value."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            # marshal version 2 has no back-references, so equal code serializes to equal bytes.
            return marshal.loads, (marshal.dumps(obj, 2),)
        if isinstance(obj, functools._lru_cache_wrapper) and not is_importable(obj):
            return _rebuild_lru_cache, (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, functools.cached_property):
            return _rebuild_cached_property, (obj.func, obj.attrname)
        if registry := get_singledispatch_registry(obj):
            by_value = functools.singledispatch, (registry[object],), registry, None, None, _register_implementations
            return NotImplemented if is_importable(obj) else by_value
        return super().reducer_override(obj)


class ClassTokenPickler(CodePickler):
    """A pickler that writes the classes registered with `register_class_token` as their tokens."""

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type) and obj in _token_by_class:
            return resolve_class_token, (_token_by_class[obj],)
        return super().reducer_override(obj)


def dump(obj: object, pickler_class: Callable[..., Any] = pickle.Pickler, *, memo: bool) -> bytes:
    """Pickle `obj` with `pickler_class`, with no fallback.

    With `memo=False` it is faster, equal values serialize to equal bytes, and a reference cycle raises an exception.
    """
    buffer = io.BytesIO()
    pickler = pickler_class(buffer, 5)
    pickler.fast = not memo
    pickler.dump(obj)
    return buffer.getvalue()


def dump_code(obj: object) -> bytes:
    return dump(obj, CodePickler, memo=True)


def dumps(columns: tuple[list[Any] | None, ...]) -> bytes:
    """Pickle `columns` of records such that no two records share an object after `pickle.loads`."""
    proxies = tuple(map(make_pickle_proxy, columns))
    for pickler_class in pickle.Pickler, ClassTokenPickler:
        try:
            return dump(proxies, pickler_class, memo=False)
        except (pickle.PicklingError, AttributeError, TypeError, ValueError, RecursionError, KeyError):
            continue  # The KeyError is a bug in CPython's pickler, triggered by many frozensets without a memo.
    return pickle.dumps(tuple(column and list(map(_MemoizedRecord, column)) for column in columns), 5)


class _MemoizedRecord:
    """A record pickled separately with its own memo, because a record in the same batch has a reference cycle."""

    def __init__(self, record: object) -> None:
        try:
            self.data = dump(record, ClassTokenPickler, memo=True)
        except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
            raise UsageError(
                f"A {type(record).__qualname__} record cannot be stored: {error}. "
                "Convert unpicklable objects, such as generators and open files, to picklable values."
            ) from error

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)


def are_immutable(values: list[Any], max_depth: int = 8, exact_types: bool = False) -> bool:
    """Return True if `values` are deeply immutable, so that records may share them.

    Return False for nesting beyond `max_depth`. If `exact_types` is True, reject subclasses of tuple and frozenset.
    """
    classes = set(map(type, values)) - _IMMUTABLE_TYPES
    are_immutable_containers = (
        classes <= {tuple, frozenset} if exact_types else all(issubclass(cls, tuple | frozenset) for cls in classes)
    )
    if not classes or not max_depth or not are_immutable_containers:
        return not classes
    return are_immutable(
        [field for value in values if type(value) in classes for field in value], max_depth - 1, exact_types
    )


def take_snapshot(value: Any) -> Any:
    """Return a copy of `value` that later mutations do not affect. An immutable value is returned as is."""
    cls = type(value)
    if cls in _IMMUTABLE_TYPES or (isinstance(value, tuple) and _IMMUTABLE_TYPES.issuperset(map(type, value))):
        return value
    if cls in (list, dict, set) and not value:  # The zero of a fold, which is copied for each key.
        return cls()
    if cls in (list, dict) and _IMMUTABLE_TYPES.issuperset(map(type, value.values() if cls is dict else value)):
        return value.copy()
    if cls is tuple and len(value) == 2:
        return take_snapshot(value[0]), take_snapshot(value[1])
    return take_snapshots([value])[0]


def take_snapshots(values: list[Any]) -> list[Any]:
    """Return a copy of each of `values`, using one pickle for all."""
    return call_with_out_of_band_groups([], _copy_via_pickle, values)


def _copy_via_pickle(values: list[Any]) -> list[Any]:
    return pickle.loads(dumps((values,)))[0]  # type: ignore[no-any-return]
