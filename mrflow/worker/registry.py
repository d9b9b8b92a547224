"""Dispatch from plan operations to their worker-side implementations, on which the plan does not depend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
CallableT = TypeVar("CallableT", bound=Callable[..., Any])


class Registry(dict[type, Callable[..., T]]):
    """A mapping from an operation class to a function or class that returns a `T`."""

    def register_types(self, *classes: type) -> Callable[[CallableT], CallableT]:
        """Return a decorator that registers a function or class as the implementation of `classes`."""

        def register_implementation(function: CallableT) -> CallableT:
            self.update(dict.fromkeys(classes, function))
            return function

        return register_implementation
