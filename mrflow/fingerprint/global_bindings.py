"""Global state outside a function's pickle, which a worker must restore to run the function as it was captured."""

from __future__ import annotations

import decimal
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

from mrflow.fingerprint.hasher import has_digest
from mrflow.fingerprint.normalizers import is_luigi_instance

UndoCallback = Callable[[], object]
_UNSET = object()


@dataclass(frozen=True)
class GlobalBinding:
    """The value that a name in a module had in the driver.

    A worker imports the module itself, so it would miss what the driver has set since its import, such as a global
    that `main()` assigns.
    """

    module_name: str
    attribute_path: tuple[str, ...]
    digest: str
    pickled_value: bytes

    @property
    def name(self) -> str:
        return ".".join([self.module_name, *self.attribute_path])

    def _resolve_owner(self) -> Any:
        __import__(self.module_name)
        return reduce(getattr, self.attribute_path[:-1], sys.modules[self.module_name])

    def _get_current_value(self) -> Any:
        owner, name = self._resolve_owner(), self.attribute_path[-1]
        return owner.__code__ if name == "__code__" else vars(owner).get(name, _UNSET)

    @property
    def is_luigi_parameter(self) -> bool:
        return is_luigi_instance(self._get_current_value(), "parameter", "Parameter")

    def is_applied(self) -> bool:
        """Return True if the name has the captured value in this process."""
        owner, value = self._resolve_owner(), self._get_current_value()
        namespace = owner if isinstance(owner, type) else vars(owner)
        return value is not _UNSET and has_digest(namespace, self.attribute_path[-1], value, self.digest)

    def set_value_if_different(self) -> UndoCallback | None:
        """Call `set_value`, unless the name has the captured value already."""
        return None if self.is_applied() else self.set_value()

    def set_value(self) -> UndoCallback | None:
        """Assign the captured value to the name. Return a function that undoes this, or None if it cannot be set."""
        try:
            owner, name, old_value = self._resolve_owner(), self.attribute_path[-1], self._get_current_value()
            setattr(owner, name, pickle.loads(self.pickled_value))
        except AttributeError:  # The members of an enum cannot be set, and a module that was reloaded may lack a class.
            return None
        return partial(delattr, owner, name) if old_value is _UNSET else partial(setattr, owner, name, old_value)


def get_decimal_context() -> decimal.Context | None:
    """Return a copy of the current decimal context without its flags, or None if it has Python's default settings."""
    context = decimal.getcontext().copy()
    context.clear_flags()
    return None if get_decimal_settings(context) == _DEFAULT_SETTINGS else context


def get_decimal_settings(context: decimal.Context) -> list[object]:
    traps = sorted(signal.__name__ for signal, is_set in context.traps.items() if is_set)
    return [context.prec, context.rounding, context.Emin, context.Emax, context.capitals, context.clamp, traps]


_DEFAULT_SETTINGS = [28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0, ["DivisionByZero", "InvalidOperation", "Overflow"]]
