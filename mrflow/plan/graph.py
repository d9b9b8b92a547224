"""Iterative traversal of graphs that can be too deep for recursion."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def topological_sort(roots: Iterable[T], get_inputs: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield `roots` and their transitive inputs once each, with every node after its inputs."""
    visited: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            yield node
        elif node not in visited:
            visited.add(node)
            stack.append((node, True))
            stack += [(input_node, False) for input_node in reversed(list(get_inputs(node)))]
