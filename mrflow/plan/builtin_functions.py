"""The functions that `Dataset` methods pass to operations.

A fingerprint contains only a function's token, so a change in behavior needs a new token.
"""

import functools
import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from mrflow.batch.keys import make_sort_keys
from mrflow.batch.pickling import take_snapshot
from mrflow.errors import BadKeyError, UsageError
from mrflow.stack_roles import StackRole
from mrflow.tokens import fingerprint_token

STACK_ROLE = StackRole.USER_CODE_CALLER

Function = Callable[..., Any]
_MIN_BATCH_RECORDS = 256


@fingerprint_token("first")
def keep_first(value: Any, _: Any) -> Any:
    return value


@fingerprint_token("from_zero")
def merge_with_zero(zero: Any, merge: Function, value: Any) -> Any:
    return merge(take_snapshot(zero), value)


@fingerprint_token("whole")
def collect_partition(records: Iterator[Any]) -> list[list[Any]]:
    return [list(records)]


@fingerprint_token("summarise")
def summarize_partition(function: Function, records: Iterator[Any]) -> list[Any]:
    return [function(records)]


@fingerprint_token("aggregate")
def aggregate_partition(zero: Any, merge: Function, records: Iterator[Any]) -> list[Any]:
    return [functools.reduce(merge, records, take_snapshot(zero))]


@fingerprint_token("reduce")
def reduce_partition(merge: Function, records: Iterator[Any]) -> Iterator[Any]:
    for initial in records:
        yield functools.reduce(merge, records, initial)


@fingerprint_token("extremes")
def take_top_records(count: int, key: Function | None, largest: bool, records: Iterable[Any]) -> list[Any]:
    """Return the first `count` of `records` in a stable sort by `key`, buffering only those and one batch."""
    select_top = heapq.nlargest if largest else heapq.nsmallest
    iterator = iter(records)
    top_records: list[Any] = []
    top_keys: list[Any] = []
    while batch := list(islice(iterator, max(count, _MIN_BATCH_RECORDS))):
        top_records += batch
        top_keys += [key(record) for record in batch] if key else batch
        try:
            sort_keys = make_sort_keys(top_keys)
        except BadKeyError as error:
            raise UsageError(
                f"Values of type {error.key_type.__name__} are not orderable. Pass key= to compare one of their fields."
            ) from None
        indices = select_top(count, range(len(top_records)), key=sort_keys.__getitem__)
        top_records, top_keys = [top_records[index] for index in indices], [top_keys[index] for index in indices]
    return top_records


@fingerprint_token("on_key")
def apply_to_key(function: Function, pair: tuple[Any, Any]) -> Any:
    return function(pair[0])


@fingerprint_token("as_right_only")
def make_right_only_pair(value: Any) -> tuple[None, Any]:
    return None, value


@fingerprint_token("one_record")
def emit_one_record(records: Iterator[Any]) -> list[None]:
    return [None]


@fingerprint_token("for_each")
def apply_to_records(function: Function, records: Iterator[Any]) -> None:
    for record in records:
        function(record)


@fingerprint_token("fields")
def split_fields(line: str) -> tuple[str, ...]:
    return tuple(line.split("\t"))
