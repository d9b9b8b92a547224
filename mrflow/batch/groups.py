"""The sequence types in which user code receives the values of one key."""

from collections.abc import Iterator
from itertools import chain
from operator import eq
from typing import Any

from mrflow.batch import out_of_band
from mrflow.tokens import persistent_name


@persistent_name("Group")
class Group(tuple[Any, ...]):
    """An in-memory group. It compares equal to a list or tuple of the same values."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        return repr(list(self))


class OutOfCoreTuple:
    """A tuple-like sequence that is too large for memory. Writers treat it as a tuple.

    It is not an abstract base class, because `isinstance` is slow for those.
    """

    size: int  # The estimated in-memory size of the values, in bytes.

    def iter_chunks(self) -> Iterator[list[Any]]:
        """Yield the values in chunks."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.iter_chunks())

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, list | tuple | OutOfCoreTuple) and len(self) == len(other) and all(map(eq, self, other))
        )

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __add__(self, other: Any) -> Any:
        return tuple(self) + other

    def __radd__(self, other: Any) -> Any:
        return other + tuple(self) if isinstance(other, tuple) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        index = out_of_band.get_out_of_band_index(self)
        return (Group, (list(self),)) if index is None else (_load_out_of_band_group, (index,))

    def __repr__(self) -> str:
        return repr(list(self))


@persistent_name("_group_apart")
def _load_out_of_band_group(index: int) -> Any:
    return out_of_band.get_out_of_band_group(index)


TUPLE_TYPES = tuple, OutOfCoreTuple
