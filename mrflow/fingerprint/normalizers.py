"""Extraction of the state to hash, for the types whose pickle is not a suitable fingerprint."""

from __future__ import annotations

import copyreg
import functools
import inspect
import io
import os
import random
import re
import struct
import sys
import threading
import types
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from mrflow.batch.pickling import ATOMIC_TYPES
from mrflow.fingerprint.bytecode import analyze_code
from mrflow.fingerprint.polars_plans import is_polars_instance
from mrflow.storage.metadata_files import compute_digest

RUN_STATE_ATTRIBUTES = frozenset(
    "set_tracking_url set_status_message set_progress_percentage decrease_running_resources scheduler_messages".split()
)
_excluded_task_attributes = set(RUN_STATE_ATTRIBUTES)
# Members that do not affect the behavior of a class, are populated lazily, or differ between processes.
_excluded_class_members = set(
    "__annotations__ __dict__ __doc__ __firstlineno__ __module__ __signature__ __slotnames__ __static_attributes__ "
    "__weakref__ _abc_impl _hashable_values_ _value2member_map_ mrflow_settings __pydantic_core_schema__ "
    "__pydantic_parent_namespace__ __pydantic_serializer__ __pydantic_setattr_handlers__ __pydantic_validator__".split()
)
_SCALAR_AND_TUPLE_CLASSES = frozenset({type(None), bool, int, float, str, bytes, tuple})
_MAX_UNORDERED_OBJECTS = 1000  # Each is hashed separately, which takes tens of microseconds.
_MAX_UNORDERED_ITEMS = 100_000
_FILE_NAME_PATTERN = re.compile(r"(?<![\w./*-])[\w./*-]{1,400}\.[A-Za-z]\w{1,9}", re.ASCII)
_MAX_SEARCH_LENGTH = 1 << 16
_STATELESS_TYPES = (io.IOBase, type(threading.Lock()), type(threading.RLock()), threading.local, type(os.environ))


def exclude_from_fingerprints(task_attributes: Iterable[str], class_members: Iterable[str]) -> None:
    """Add the names in `task_attributes` and `class_members` to those that fingerprints exclude."""
    _excluded_task_attributes.update(task_attributes)
    _excluded_class_members.update(class_members)


def is_luigi_instance(value: object, module_name: str, class_name: str) -> bool:
    """Return True if `value` is an instance of `luigi.<module_name>.<class_name>`, without importing Luigi."""
    return issubclass(type(value), getattr(sys.modules.get(f"luigi.{module_name}"), class_name, ()))


def _drop_cached_properties(owner: object, state: Mapping[str, Any]) -> dict[str, Any]:
    cls = type(owner)
    return {
        name: value
        for name, value in state.items()
        if not isinstance(inspect.getattr_static(cls, str(name), None), functools.cached_property)
    }


def get_task_state(task: object) -> dict[str, Any]:
    """Return the parameters and attributes of `task`, without Luigi's internal attributes and cached properties."""
    state = _drop_cached_properties(task, vars(task))
    return {name: value for name, value in state.items() if name not in _excluded_task_attributes}


def get_class_members(cls: type) -> dict[str, Any]:
    members = {name: member for name, member in sorted(vars(cls).items()) if name not in _excluded_class_members}
    if "__attrs_attrs__" in members:
        members.pop("__hash__", None)  # attrs embeds a process-specific hash of the class name in it.
    if hasattr(cls, "__struct_defaults__"):  # msgspec stores these outside the class's `__dict__`.
        members["__struct__"] = [getattr(cls, f"__struct_{name}__") for name in ("encode_fields", "defaults")]
    return members


def get_exporting_module(method: Any) -> str | None:
    """Return the module name of a built-in function, or of a bound method that a module exports (`random.random`)."""
    owner = method.__self__
    if owner is None or isinstance(owner, types.ModuleType):
        return method.__module__ or "builtins"
    module_name = type(owner).__module__
    return module_name if getattr(sys.modules.get(module_name), method.__name__, None) is method else None


def get_normalized_state(value: Any) -> list[Any] | None:
    """Return the state to hash for `value`, or None if its pickle is suitable.

    This covers the objects that pickle rejects, serializes by name only, or serializes with irrelevant state.
    """
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return [value.__wrapped__]
    if isinstance(value, types.MappingProxyType) or is_luigi_instance(value, "freezing", "FrozenOrderedDict"):
        return [dict(value)]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if is_luigi_instance(value, "target", "FileSystemTarget") or hasattr(type(value), "_scan_table"):
        return [value.path]
    if issubclass(type(value), getattr(sys.modules.get("pyiceberg.catalog"), "Catalog", ())):  # It has connections.
        return [value.name, value.properties.get("uri"), value.properties.get("warehouse")]
    if type(value).__module__.startswith("pydantic.") and hasattr(value, "cls_ref"):  # It contains a memory address.
        return [value.cls_var_name, value.info]
    if type(value).__module__ == "loguru._logger":  # Its handlers and its start time affect no result.
        return []
    if type(value).__module__ == "numpy" and _has_padding(getattr(value, "dtype", None)):
        return [(name, value[name]) for name in value.dtype.names]
    if isinstance(value, struct.Struct):
        return [value.format]
    if isinstance(value, typing.ForwardRef):
        return [value.__forward_arg__]
    return [] if isinstance(value, _STATELESS_TYPES) and not isinstance(value, io.StringIO | io.BytesIO) else None


def _has_padding(dtype: Any) -> bool:
    """Return True for a structured numpy `dtype` with gaps between its fields. The gaps are uninitialized memory."""
    return bool(getattr(dtype, "names", None)) and dtype.itemsize > sum(dtype[name].itemsize for name in dtype.names)


def get_unordered_items(value: Any) -> list[Any] | None:
    """Return the items of a list or dict, or the row digests of a Polars frame or series. Otherwise return None."""
    if type(value) in (list, dict) and len(value) <= _MAX_UNORDERED_ITEMS:
        items = list(value.items()) if type(value) is dict else value
        if _has_only_scalars(items):
            return [compute_digest(sorted(map(repr, items)))]
        return items if len(items) <= _MAX_UNORDERED_OBJECTS else None
    if is_polars_instance(value, "DataFrame", "Series") and len(value) <= _MAX_UNORDERED_ITEMS:
        frame = value.to_frame() if is_polars_instance(value, "Series") else value
        # `hash_rows` would start Polars' threads, after which the driver cannot fork.
        columns = [column.to_physical().to_list() for column in frame.iter_columns()]
        return [str(frame.schema), compute_digest(sorted(map(repr, zip(*columns, strict=True))))]
    return None


def _has_only_scalars(items: list[Any]) -> bool:
    """Return True if `items` are scalars or nested tuples of scalars, which `repr` identifies."""
    while (classes := set(map(type, items))) <= _SCALAR_AND_TUPLE_CLASSES:
        if tuple not in classes:
            return True
        items = [field for item in items if type(item) is tuple for field in item]
    return False


def reduce_object(value: Any) -> str | list[Any] | None:
    """Return pickle's reduction of `value`, as a global name or a normalized reduce tuple, or None if that fails."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return reduced
        constructor, arguments, state, list_items, dict_items = (*reduced, None, None, None)[:5]
        state = _drop_cached_properties(value, state) if type(state) is dict and len(state) < 256 else state
        state = state or None if type(state) is dict else state
        return [constructor, arguments, state, [*(list_items or ())], [*(dict_items or ())]]
    except Exception:
        return None


def hash_module_file(namespace: Mapping[str, Any]) -> str:
    """Return the digest of all code in the module whose globals are `namespace`, or "" if its file is unreadable."""
    with suppress(KeyError, OSError, SyntaxError, TypeError), open(namespace["__file__"], "rb") as file:
        return analyze_code(compile(file.read(), "", "exec", dont_inherit=True)).digest
    return ""


def get_captured_values(function: types.FunctionType) -> list[Any]:
    """Return the default arguments of `function` and the contents of its closure cells."""
    values: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            values.append(cell.cell_contents)
    return values


def are_primitive(values: list[Any], max_depth: int = 12) -> bool:
    """Return True if `values` has only lists, tuples, dicts and atomic values, which pickle deterministically."""
    compound_types = set(map(type, values)) - ATOMIC_TYPES
    if not compound_types or max_depth == 0 or not compound_types <= {list, tuple, dict}:
        return not compound_types
    containers = [value for value in values if type(value) in compound_types]
    children = list(chain.from_iterable(containers))
    if dict in compound_types:
        children += chain.from_iterable(value.values() for value in containers if type(value) is dict)
    return len(children) < 1 << 26 and are_primitive(children, max_depth - 1)


def extract_strings(container: Any) -> set[str]:
    """Return the strings in a list or dict. Skip a long `container` unless its first items include a file's path."""
    views = [container, container.values()] if isinstance(container, dict) else [container]
    selected_views = [view for view in views if len(view) <= 256 or any(map(_is_file_path, islice(view, 8)))]
    return {item for view in selected_views for item in view if type(item) is str}


def _is_file_path(value: object) -> bool:
    return type(value) is str and "." in value and os.path.isfile(value)


def is_random_generator(value: object) -> bool:
    """Return True if `value` holds random generator state. A numpy `Generator` keeps that in its `BitGenerator`."""
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and isinstance(value, numpy_random.BitGenerator | numpy_random.RandomState):
        return True
    return isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)


def extract_file_names(text: str | bytes) -> set[str]:
    """Return the possible file names in `text`, such as a long query or an object that a library serialized."""
    if len(text) > _MAX_SEARCH_LENGTH:
        return set()
    matches = _FILE_NAME_PATTERN.findall(text if isinstance(text, str) else text.decode("ascii", "replace"))
    # In bytes, a length prefix can be mistaken for the first character of the name.
    return {*matches, *(match[1:] for match in matches if isinstance(text, bytes))}


def get_unhashed_attribute_names(value: object) -> list[str]:
    """Return the attributes of `value` that no digest covers: its cached properties, or all of a `threading.local`."""
    if isinstance(value, threading.local):
        return list(vars(value))
    if not type(value).__dictoffset__ or not any(map(_has_cached_property, type(value).__mro__)):
        return []
    return [name for name in vars(value) if name not in _drop_cached_properties(value, vars(value))]


@functools.lru_cache(1024)
def _has_cached_property(cls: type) -> bool:
    return any(isinstance(member, functools.cached_property) for member in vars(cls).values())
