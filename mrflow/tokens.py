"""Explicit tokens for mrflow's own functions and classes, so that no Python name is hashed or stored."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Token(NamedTuple):
    """What a fingerprint contains in place of a name."""

    name: str
    fields: tuple[str, ...]  # The tokens of an instance's attributes, in the order of their definition.


TOKENS: dict[object, Token] = {}
PERSISTENT_DEFINITIONS: dict[str, object] = {}

# Tokens for the structure of a hashed value. They are part of the format.
OPAQUE = "opaque"
CYCLE = "cycle to "
IMPORT_ERROR = "fails to import"
TASK = "task"
OBJECT = "object"
SET = "set"
MODULE = "module "
SINGLE_DISPATCH = "singledispatch"
PROJECT_PATH = "project_path"
RANDOM_STREAMS = "a stream for each partition"
DECIMAL_CONTEXT = "the decimal context"
CODE_VERSION = "code_version or parameters"
QUOTE_SCAN = "scan"
CONFORM_PARTS = "conform"


def fingerprint_token(name: str, fields: str = "") -> Callable[[T], T]:
    """Return a decorator that registers `name` as the token of a function or class.

    `fields` has a space-separated token for each attribute of an instance. Changing a token reruns users' jobs, so
    change one only when the results of the function or class change.
    """

    def register(definition: T) -> T:
        TOKENS[definition] = Token(name, tuple(fields.split()))
        return definition

    return register


def persistent_name(name: str) -> Callable[[T], T]:
    """Return a decorator that makes pickles refer to a function or class as `mrflow.<name>`.

    `mrflow._MODULES_BY_NAME` must list `name`, so that unpickling can import the definition.
    """

    def register(definition: T) -> T:
        definition.__module__, definition.__qualname__ = "mrflow", name  # type: ignore[attr-defined]
        PERSISTENT_DEFINITIONS[name] = definition
        return definition

    return register
