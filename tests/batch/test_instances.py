"""Field-wise pickling of lists of named tuples and dataclasses, which must round-trip as with `pickle`."""

import pickle
from collections import namedtuple
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest

from mrflow.batch import pickling


class Point(NamedTuple):
    x: int
    tags: list


class CustomNewArgs(namedtuple("CustomNewArgs", "x")):
    def __getnewargs__(self):
        return (self.x * 2,)


class FakeNamedTuple(tuple):
    __slots__ = ()
    _fields = ("name",)


@dataclass
class Mutable:
    x: int
    tags: list = field(default_factory=list)


@dataclass(frozen=True)
class Frozen:
    x: int


@dataclass(slots=True)
class Slotted:
    x: int


@dataclass
class PartlySlotted(Slotted):
    y: int = 2


@dataclass
class CustomGetState(Mutable):
    def __getstate__(self):
        return {"x": -1, "tags": []}


@dataclass
class Empty:
    pass


def make_with_extra_attribute(number):
    instance = Mutable(number)
    if number == 5:
        instance.extra = "x"
    return instance


def make_cyclic_instance(number):
    instance = Mutable(number)
    instance.tags.append(instance)
    return instance


SHARED_LIST = ["a"]
FIELDWISE_FACTORIES = [
    lambda n: Point(n, SHARED_LIST),
    lambda n: Mutable(n, SHARED_LIST),
    Frozen,
    lambda n: Mutable(Frozen(n)),
]
FALLBACK_FACTORIES = [
    CustomNewArgs,
    Slotted,
    PartlySlotted,
    CustomGetState,
    lambda n: Empty(),
    make_with_extra_attribute,
    make_cyclic_instance,
]
FALLBACK_FACTORIES += [lambda n: FakeNamedTuple([f"ab{n}"])]


@pytest.mark.parametrize(
    "make_instance", [*FIELDWISE_FACTORIES, *FALLBACK_FACTORIES, lambda n: Mutable(n) if n < 9 else Frozen(n)]
)
def test_instances_round_trip_as_with_pickle(make_instance):
    values = list(map(make_instance, range(20)))
    serialized = pickling.dumps((values, None))
    actual, expected = pickling.loads(serialized)[0], pickle.loads(pickle.dumps(values))
    assert repr(actual) == repr(expected) and list(map(type, actual)) == list(map(type, expected))
    assert [list(getattr(instance, "__dict__", ())) for instance in actual] == [
        list(getattr(instance, "__dict__", ())) for instance in expected
    ]
    assert (b"_instances" in serialized.replace(b"test_instances", b"") or b"_named_tuples" in serialized) == (
        make_instance in FIELDWISE_FACTORIES
    )


@pytest.mark.parametrize("make_instance", FIELDWISE_FACTORIES[:2])
def test_deserialized_instances_do_not_share_mutable_field(make_instance):
    first, second, *_ = pickling.loads(pickling.dumps((list(map(make_instance, range(20))), None)))[0]
    assert first.tags == second.tags and first.tags is not second.tags


def test_setstate_added_after_serialization_is_called(monkeypatch):
    serialized = pickling.dumps((list(map(Mutable, range(20))), None))
    monkeypatch.setattr(Mutable, "__setstate__", lambda self, state: self.__init__(-state["x"]), raising=False)
    assert pickling.loads(serialized)[0] == [Mutable(-number) for number in range(20)]
