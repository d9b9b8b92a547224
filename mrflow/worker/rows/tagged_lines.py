"""In-memory columns for a combiner, from command output whose lines all have the same value, as in a word count.

These columns are never serialized.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from mrflow.batch.base import Indices
from mrflow.batch.columnar_batch import ColumnarBatch
from mrflow.batch.primitive_columns import Column, StringColumn, import_polars
from mrflow.batch.size_estimator import STRING_BYTES

if TYPE_CHECKING:
    import polars as pl


class _BytesKeyColumn(StringColumn):
    """A column of NUL-terminated byte strings, in any encoding."""

    type_signature = "bytes"

    def estimate_size(self) -> int:
        return STRING_BYTES * self.count + len(self.data) - self.count

    def to_list(self) -> list[Any]:
        return self.data.split(b"\0")[:-1]

    def to_series(self) -> pl.Series:
        return import_polars().Series(self.to_list(), dtype=import_polars().Binary)  # type: ignore[no-any-return]


class _ConstantColumn(Column):
    def __init__(self, count: int, value: bytes) -> None:
        self.count, self._value, self.type_signature = count, value, repr(value)

    def to_list(self) -> list[Any]:
        return [self._value] * self.count

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(stop - start, self._value)

    def take(self, indices: Indices) -> Self:
        return type(self)(len(indices), self._value)

    @classmethod
    def concatenate(cls, columns: Sequence[Any]) -> Self:
        return cls(sum(column.count for column in columns), columns[0]._value)


def parse_constant_value_lines(chunk: bytes) -> ColumnarBatch | None:
    """Return the pairs in `chunk` as columns, or None unless every line is a key, one tab and the same value."""
    first_line = chunk[: chunk.index(b"\n") + 1]
    if b"\t" not in first_line or b"\0" in chunk:
        return None
    suffix = first_line[first_line.index(b"\t") :]
    keys = chunk.replace(suffix, b"\0")
    if b"\t" in keys or b"\n" in keys:
        return None
    line_count = (len(chunk) - len(keys)) // (len(suffix) - 1)
    return ColumnarBatch(_ConstantColumn(line_count, suffix[1:-1]), _BytesKeyColumn(line_count, keys))
