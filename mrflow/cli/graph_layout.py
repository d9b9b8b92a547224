"""The layout of a directed acyclic graph on a grid, for the report's pictures."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class GridCell(NamedTuple):
    column: int
    row: int


def assign_cells(dependencies: Mapping[T, Iterable[T]]) -> dict[T, GridCell]:
    """Return a cell for each node of `dependencies`, which is in topological order.

    A node's column follows the last column of its dependencies. Its row is their top row, or the next free row.
    """
    cells: dict[T, GridCell] = {}
    occupied_cells: set[GridCell] = set()
    for node, node_dependencies in dependencies.items():
        dependency_cells = [cells[dependency] for dependency in node_dependencies if dependency in cells]
        column = max((cell.column + 1 for cell in dependency_cells), default=0)
        row = min((cell.row for cell in dependency_cells), default=0)
        while GridCell(column, row) in occupied_cells:
            row += 1
        cells[node] = GridCell(column, row)
        occupied_cells.add(cells[node])
    return cells
