"""Grouping of a list of values by class, without executing Python bytecode per value."""

from collections import defaultdict, deque
from collections.abc import Sequence
from operator import countOf
from typing import Any

_PREFIX_LENGTH = 4


def has_mixed_prefix(values: Sequence[Any]) -> bool:
    """Return True if the first `values` differ in class. This avoids a full pass over most heterogeneous lists."""
    return len(set(map(type, values[:_PREFIX_LENGTH]))) > 1


def group_by_class(values: Sequence[Any]) -> dict[type, Any]:
    """Return a mapping from each class to its `values`, in input order."""
    if not values:
        return {}
    first_class = type(values[0])
    if not has_mixed_prefix(values) and countOf(map(type, values), first_class) == len(values):
        return {first_class: values}
    values_by_class: defaultdict[type, list[Any]] = defaultdict(list)
    deque(map(list.append, map(values_by_class.__getitem__, map(type, values)), values), maxlen=0)
    return values_by_class
