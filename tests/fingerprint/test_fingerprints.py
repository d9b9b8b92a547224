"""Tests of which code edits change the fingerprint of a function."""

import importlib
import linecache
import sys
import textwrap

import pytest

from mrflow.fingerprint import packages
from mrflow.fingerprint.hasher import compute_shallow_digest
from mrflow.fingerprint.serialized_function import SerializedFunction
from tests.helpers import write_file

HELPERS_SOURCE = """
import dataclasses, enum, functools, re, struct, threading, typing
import attrs, msgspec, pydantic

LIMIT = 10
UNUSED = 11
WORDS = {"the", "and"}
PATTERN = re.compile("a+")

def clean_text(text, fill="-"):
    '''Documented.'''
    return PATTERN.sub(fill, text)[:LIMIT] in WORDS  # A comment.

def get_unused():
    return 12

def get_lazily_imported():
    return 13

def double_result(function):
    @functools.wraps(function)
    def wrapper(value):
        return function(value) * 2
    return wrapper

@double_result
def add_decorated(value):
    return value + 14

@functools.cache
def add_cached(value):
    return value + 15

@functools.singledispatch
def dispatch_value(value):
    return 0

@dispatch_value.register
def _(value: int):
    return 16

class Category(enum.Enum):
    ONE = 17

LAYOUT, LOCK = struct.Struct("30s"), threading.Lock()

class Inner:
    size = 31

class TypedTuple(typing.NamedTuple):
    number: complex
    inner: "Inner"

class MsgspecStruct(msgspec.Struct):
    size: int = 32

class PydanticModel(pydantic.BaseModel):
    size: int = 33

    @pydantic.field_validator("size")
    @classmethod
    def validate_size(cls, size):
        return size + 34

@attrs.frozen
class AttrsClass:
    size: int = 35

class Base:
    def get_inherited(self):
        return 18

@dataclasses.dataclass
class Row(Base):
    size: int = 19

    @property
    def area(self):
        return 20

    @staticmethod
    def get_default():
        return 21
"""
MAIN_SOURCE = """
import functools, luigi, mrflow, helpers
from random import random
from helpers import Category, Row, add_cached, add_decorated, dispatch_value

def make_scaler(factor):
    return lambda value: value * factor

triple_value, clamp_below = make_scaler(3), functools.partial(max, 22)
lambda_pair = (lambda x: x + 1), (lambda x: x + 2)

class Limits(luigi.Config):
    max_count = luigi.IntParameter(default=29)

class Base(mrflow.MapReduce):
    def mapper(self, line):
        yield 23

class Job(Base):
    used = luigi.IntParameter(default=24)
    reducer_only = luigi.IntParameter(default=25)
    attribute = 26

    def mapper(self, line):
        from helpers import get_lazily_imported
        yield from super().mapper(line)
        yield helpers.clean_text(line), get_lazily_imported(), add_decorated(1), add_cached(1), dispatch_value(1)
        yield Category.ONE, Row(), random()
        yield triple_value(1), clamp_below(1), lambda_pair, [self.used for _ in line]
        yield self.get_derived(), Limits().max_count
        yield helpers.LAYOUT, helpers.LOCK, helpers.TypedTuple, helpers.MsgspecStruct
        yield helpers.PydanticModel, helpers.AttrsClass
        yield self.get_class_value()

    def get_derived(self):
        return self.derived

    @classmethod
    def get_class_value(cls):
        return cls.attribute + 36

    @property
    def derived(self):
        return self.attribute + 27

    def reducer(self, key, values):
        yield self.reducer_only + 28
"""


@pytest.fixture
def fingerprint(tmp_path, monkeypatch):
    """Return a function that computes the digest of `Job.mapper` after replacing `old` with `new` in the sources."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute_digest(old="", new="", directory="a"):
        assert old in HELPERS_SOURCE + MAIN_SOURCE
        write_file(f"{directory}/helpers.py", HELPERS_SOURCE.replace(old, new))
        write_file(f"{directory}/fingerprinted.py", MAIN_SOURCE.replace(old, new))
        with monkeypatch.context() as patch:
            patch.syspath_prepend(tmp_path / directory)
            linecache.clearcache()
            try:
                return SerializedFunction.from_value(
                    importlib.import_module("fingerprinted").Job().mapper, "test"
                ).digest
            finally:
                del sys.modules["helpers"], sys.modules["fingerprinted"]

    return compute_digest


@pytest.mark.parametrize(
    ("old", "new"),
    [(str(number), str(number + 100)) for number in [10, *range(13, 25), 26, 27, *range(29, 37)]]
    + [
        ("number: complex", "number: float"),
        ('"and"', '"or"'),
        ("a+", "b+"),
        ('"-"', '"_"'),
        ("* 2", "* 3"),
        ("make_scaler(3)", "make_scaler(4)"),
    ]
    + [("(lambda x: x + 1), (lambda x: x + 2)", "(lambda x: x + 2), (lambda x: x + 1)")],
)
def test_edit_to_reachable_code_changes_fingerprint(fingerprint, old, new):
    assert fingerprint() != fingerprint(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [(str(number), str(number + 100)) for number in (11, 12, 25, 28)]
    + [("# A comment.", "# Another."), ("'''Documented.'''", ""), ("\nclass ", "\n# Moved down.\n\nclass ")],
)
def test_unreachable_or_cosmetic_edit_preserves_fingerprint(fingerprint, old, new):
    assert fingerprint() == fingerprint(old, new, directory="moved")


@pytest.mark.parametrize(
    "expression",
    ["getattr(self, 'reducer_only')", "'{0.reducer_only}'.format(self)", "vars(self)", "self.param_kwargs"],
)
def test_dynamic_attribute_access_fingerprints_entire_job(fingerprint, monkeypatch, expression):
    monkeypatch.setattr(sys.modules[__name__], "MAIN_SOURCE", MAIN_SOURCE.replace("self.get_derived()", expression))
    assert fingerprint() != fingerprint("25", "125")


def test_fingerprint_is_independent_of_hash_seed(project):
    project.write_file("helpers.py", HELPERS_SOURCE)
    project.write_file(
        "main.py",
        MAIN_SOURCE
        + "from mrflow.fingerprint.serialized_function import SerializedFunction\n"
        + "print(SerializedFunction.from_value(Job(), '').digest)",
    )
    digests = set()
    for seed in "12":
        project.environment = {"PYTHONHASHSEED": seed}
        digests.add(project.run_python("main.py"))
    assert len(digests) == 1


def test_imported_package_version_changes_fingerprint(tmp_path, monkeypatch):
    def import_package(value):
        import fake_package

        return fake_package

    write_file("site-packages/fake_package.py", "")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    functions = []
    for version in "1", "1", "2":
        write_file(
            "site-packages/fake_package-0.dist-info/METADATA",
            textwrap.dedent(f"Name: fake_package\nVersion: {version}\n"),
        )
        importlib.invalidate_caches()
        packages.get_package_version.cache_clear()
        functions.append(SerializedFunction.from_value(import_package, "test"))
    assert functions[0].digest == functions[1].digest != functions[2].digest
    assert functions[2].driver_metadata.symbol_digests["package fake_package"] == "2"
    assert "fake_package" not in sys.modules


def test_unpicklable_global_is_fingerprinted_by_module_source(fingerprint, monkeypatch):
    monkeypatch.setattr(
        sys.modules[__name__], "HELPERS_SOURCE", HELPERS_SOURCE.replace("threading.Lock()", "memoryview(bytes(77))")
    )
    assert fingerprint() == fingerprint("# A comment.", "") != fingerprint("77", "78")


@pytest.mark.timeout(20)
def test_cycle_through_sets_is_hashed():
    class Vertex:
        pass

    vertices = [Vertex() for _ in range(12)]
    for index, vertex in enumerate(vertices):
        vertex.weight, vertex.neighbors = index, set(vertices)
    digest = compute_shallow_digest(vertices)
    assert compute_shallow_digest(vertices) == digest
    vertices[5].weight = 99
    assert compute_shallow_digest(vertices) != digest
