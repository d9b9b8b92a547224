"""Out-of-band pickling of groups that are larger than memory.

Inside `call_with_out_of_band_groups`, such a group is pickled as its index in a list, and unpickled from that list.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_out_of_band_groups: ContextVar[list[Any] | None] = ContextVar("out_of_band_groups", default=None)


def call_with_out_of_band_groups(groups: list[Any], function: Callable[..., T], *arguments: Any) -> T:
    """Call `function`, which pickles or unpickles, with `groups` as the out-of-band list. Pickling appends to it."""
    token = _out_of_band_groups.set(groups)
    try:
        return function(*arguments)
    finally:
        _out_of_band_groups.reset(token)


def get_out_of_band_index(group: object) -> int | None:
    """Return the index of `group` in the out-of-band list, appending it if it is absent.

    Return None outside `call_with_out_of_band_groups`, where the pickle must contain the group's values.
    """
    if (groups := _out_of_band_groups.get()) is None:
        return None
    for index, registered_group in enumerate(groups):
        if registered_group is group:
            return index
    groups.append(group)
    return len(groups) - 1


def get_out_of_band_group(index: int) -> Any:
    groups = _out_of_band_groups.get()
    assert groups is not None
    return groups[index]
