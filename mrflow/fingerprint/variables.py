"""Snapshots of the variables that a function references, and the mutations that inline runs have made to them."""

from __future__ import annotations

from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

_UNSET = object()


@dataclass
class VariableSnapshot:
    """A global, class attribute or closure variable, or a function's defaults or attributes, when it was hashed."""

    namespace: Any  # A module's globals, a class, a cell or a function.
    name: str
    value: Any
    digest: str
    reached_objects: list[object]  # The functions, classes, modules and random generators inside `value`.
    is_opaque: bool  # Whether `value` contains an object that cannot be hashed, such as a connection.
    was_empty: bool

    def get_current_value(self) -> Any:
        if isinstance(self.namespace, CellType):
            return self.namespace.cell_contents
        if isinstance(self.namespace, FunctionType):
            return getattr(self.namespace, self.name)
        return (self.namespace if isinstance(self.namespace, dict) else vars(self.namespace)).get(self.name, _UNSET)


# A cache that user code fills in an inline run is not a code change. So for the id of a namespace and a name, this maps
# each digest that such a run has produced to the original variable.
_ignored_mutations: dict[tuple[int, str], dict[str, VariableSnapshot]] = {}


def ignore_inline_mutation(variable: VariableSnapshot, current_digest: str) -> None:
    """Hash `variable` as its original value whenever its value has `current_digest`."""
    _ignored_mutations.setdefault((id(variable.namespace), variable.name), {})[current_digest] = variable


def get_ignored_mutations(namespace: object, name: str) -> dict[str, VariableSnapshot]:
    return _ignored_mutations.get((id(namespace), name), {})
