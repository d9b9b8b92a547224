"""Columns of primitive values: strings, integers, floats, None, and tuples of these.

A list is converted to a column only if all its values have exactly the same such type, so that the round trip is
lossless. The encoded bytes of a column are part of the storage format.
"""

from __future__ import annotations

import marshal
import struct
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import countOf, iadd
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from mrflow.batch import size_estimator
from mrflow.batch.base import Indices
from mrflow.batch.class_cache import has_mixed_prefix
from mrflow.batch.fork_safety import mark_fork_unsafe

if TYPE_CHECKING:
    import polars as pl
    import pyarrow as pa

# The value type of a column, such as "s" for strings, or ("s", "i") for tuples of a string and an integer.
TypeSignature = str | tuple["TypeSignature", ...]
_MAX_TUPLE_WIDTH, _MAX_TUPLE_DEPTH = 12, 2
_MAX_MEAN_STRING_LENGTH = 1024  # For longer strings pickle is preferable, because it copies less.
_LENGTH_SAMPLE_SIZE = 64
_PREFIX_MASKS = np.array([(1 << 64) - (1 << 64 - 8 * length) for length in range(9)], np.uint64)
_LENGTH_HEADER = struct.Struct("<Q")
_MARSHAL_LIST_HEADER_BYTES = 5
_MARSHAL_LAYOUTS: dict[type, tuple[int, np.dtype[Any], type]] = {
    int: (ord("i"), np.dtype([("code", "u1"), ("number", "<i4")]), np.int64),
    float: (ord("g"), np.dtype([("code", "u1"), ("number", "<f8")]), np.float64),
}
_INTEGER_DTYPES = [np.dtype(name) for name in ("<i1", "<i2", "<i4", "<i8")]


class Column:
    """The base class of primitive columns. A direct instance is a column of `count` None values."""

    type_signature: TypeSignature = "n"

    def __init__(self, count: int) -> None:
        self.count = count

    def get_leaves(self) -> list[Column]:
        return []

    def is_constant(self) -> bool:
        """Return True if all values are known to be identical."""
        return not self.get_leaves()

    def estimate_size(self) -> int:
        """Return the size in bytes that `sizes.estimate_column_size` returns for the values."""
        return size_estimator.SLOT_BYTES * self.count

    def estimate_max_size(self) -> int:
        """Return the maximum number of bytes that the values add to a column when concatenated with other values."""
        return self.estimate_size()

    def to_list(self) -> list[Any]:
        return [None] * self.count

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(stop - start)

    def take(self, indices: Indices) -> Self:
        return type(self)(len(indices))

    @classmethod
    def concatenate(cls, columns: Sequence[Any]) -> Self:
        return cls(sum(column.count for column in columns))

    def encode(self) -> list[bytes]:
        return [b"n"]

    def to_series(self) -> pl.Series:
        raise NotImplementedError


class NumberColumn(Column):
    """A column backed by an int64 or float64 array."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array, self.count, self.type_signature = array, len(array), array.dtype.kind

    def get_leaves(self) -> list[Column]:
        return [self]

    def estimate_size(self) -> int:
        is_cached = self.is_constant() and int(self.array[0]) in size_estimator.CACHED_INTEGERS
        return (size_estimator.SLOT_BYTES if is_cached else size_estimator.NUMBER_BYTES) * self.count

    def estimate_max_size(self) -> int:
        return size_estimator.NUMBER_BYTES * self.count

    def is_constant(self) -> bool:
        array = self.array
        may_be_constant = self.type_signature == "i" and self.count > 0 and array[0] == array[-1]
        return may_be_constant and (array.strides == (0,) or bool((array == array[0]).all()))

    def to_list(self) -> list[Any]:
        return self.array.tolist()  # type: ignore[no-any-return]

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.array[start:stop])

    def take(self, indices: Indices) -> Self:
        return type(self)(self.array.take(indices))

    @classmethod
    def concatenate(cls, columns: Sequence[Any]) -> Self:
        if all(column.is_constant() and column.array[0] == columns[0].array[0] for column in columns):
            return cls(np.broadcast_to(columns[0].array[0], sum(column.count for column in columns)))
        return cls(np.concatenate([column.array for column in columns]))

    def encode(self) -> list[bytes]:
        """Encode the column. Integers use the narrowest dtype that can represent all of them."""
        if self.type_signature == "f":
            return [b"f", self.array.astype("<f8", copy=False).tobytes()]
        bit_length = max(int(self.array.max()), ~int(self.array.min())).bit_length()
        dtype = next(candidate for candidate in _INTEGER_DTYPES if bit_length < 8 * candidate.itemsize)
        return [b"%d" % dtype.itemsize, self.array.astype(dtype).tobytes()]

    def to_series(self) -> pl.Series:
        return import_polars().Series(np.ascontiguousarray(self.array))  # type: ignore[no-any-return]


class StringColumn(Column):
    type_signature = "s"

    def __init__(self, count: int, data: bytes) -> None:
        """Wrap `data`, which contains `count` NUL-terminated UTF-8 strings."""
        self.count, self.data = count, data

    def get_leaves(self) -> list[Column]:
        return [self]

    def to_series(self) -> pl.Series:
        pl = import_polars()
        joined = pl.Series([self.data], dtype=pl.Binary).cast(pl.String)
        return joined.str.split("\0").explode().head(self.count)  # type: ignore[no-any-return]

    def _to_arrow(self) -> pa.Array:
        """Return a zero-copy Arrow view, in which each string includes its NUL terminator."""
        import pyarrow as pa  # Lazy import: pyarrow is slow to import.

        buffers = [None, pa.py_buffer(self._offsets), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_binary(), self.count, buffers)

    @classmethod
    def _from_arrow(cls, strings: pa.Array) -> Self:
        _, offset_buffer, data = strings.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1)
        column = cls(len(strings), data[: offsets[-1]].to_pybytes())
        column._offsets = offsets
        return column

    def dictionary_encode(self) -> NDArray[np.int32]:
        """Return the dictionary index of each string. Distinct strings are numbered in order of first occurrence."""
        return np.frombuffer(self._to_arrow().dictionary_encode().indices.buffers()[1], np.int32, self.count)

    @cached_property
    def _offsets(self) -> Indices:
        return np.concatenate([[0], np.flatnonzero(np.frombuffer(self.data, np.uint8) == 0) + 1])

    def get_prefixes(self) -> NDArray[np.uint64]:
        """Return the first 8 bytes of each string, zero-padded, as a uint64. Numeric order equals byte order."""
        offsets = self._offsets
        sliding_words: NDArray[np.uint64] = np.ndarray(len(self.data), ">u8", self.data + bytes(8), strides=1)
        return sliding_words[offsets[:-1]].astype(np.uint64) & _PREFIX_MASKS.take(np.diff(offsets) - 1, mode="clip")

    def estimate_size(self) -> int:
        data = self.data
        character_bytes = (
            len(data) - self.count
            if data.isascii()
            else (len(data.decode()) - self.count) * size_estimator.MAX_CHARACTER_BYTES
        )
        return size_estimator.STRING_BYTES * self.count + character_bytes

    def estimate_max_size(self) -> int:
        return (
            size_estimator.STRING_BYTES * self.count
            + (len(self.data) - self.count) * size_estimator.MAX_CHARACTER_BYTES
        )

    def to_list(self) -> list[Any]:
        strings = self.data.decode().split("\0")
        strings.pop()
        return strings

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(stop - start, self.data[self._offsets[start] : self._offsets[stop]])

    def take(self, indices: Indices) -> Self:
        import pyarrow as pa  # Lazy import: pyarrow is slow to import.

        index_buffer = pa.py_buffer(np.ascontiguousarray(indices, np.int64))
        return self._from_arrow(
            self._to_arrow().take(pa.Array.from_buffers(pa.int64(), len(indices), [None, index_buffer]))
        )

    @classmethod
    def concatenate(cls, columns: Sequence[Any]) -> Self:
        return cls(sum(column.count for column in columns), b"".join(column.data for column in columns))

    def encode(self) -> list[bytes]:
        return [b"s", _LENGTH_HEADER.pack(len(self.data)), self.data]


class TupleColumn(Column):
    def __init__(self, fields: list[Column]) -> None:
        self.fields, self.count, self.type_signature = (
            fields,
            fields[0].count,
            tuple(field.type_signature for field in fields),
        )

    def get_leaves(self) -> list[Column]:
        return [leaf for field in self.fields for leaf in field.get_leaves()]

    def estimate_size(self) -> int:
        return size_estimator.TUPLE_BYTES * self.count + sum(field.estimate_size() for field in self.fields)

    def estimate_max_size(self) -> int:
        return size_estimator.TUPLE_BYTES * self.count + sum(field.estimate_max_size() for field in self.fields)

    def to_list(self) -> list[Any]:
        return list(zip(*(field.to_list() for field in self.fields), strict=True))

    def slice(self, start: int, stop: int) -> Self:
        return type(self)([field.slice(start, stop) for field in self.fields])

    def take(self, indices: Indices) -> Self:
        return type(self)([field.take(indices) for field in self.fields])

    @classmethod
    def concatenate(cls, columns: Sequence[Any]) -> Self:
        return cls(
            [
                field_columns[0].concatenate(field_columns)
                for field_columns in zip(*(column.fields for column in columns), strict=True)
            ]
        )

    def encode(self) -> list[bytes]:
        return [b"t", bytes([len(self.fields)]), *(chunk for field in self.fields for chunk in field.encode())]


def import_polars() -> Any:
    import polars  # Deferred to save start-up time.

    mark_fork_unsafe()
    return polars


def _is_primitive(value: Any, max_depth: int = _MAX_TUPLE_DEPTH) -> bool:
    if type(value) is tuple:
        return (
            max_depth > 0
            and 0 < len(value) <= _MAX_TUPLE_WIDTH
            and all(_is_primitive(field, max_depth - 1) for field in value)
        )
    return type(value) in (int, float, str, type(None))


def may_be_primitive(values: list[Any]) -> bool:
    return bool(values) and not has_mixed_prefix(values) and _is_primitive(values[0])


def try_build_column(values: list[Any]) -> Column | None:
    """Convert `values` to a column. Return None unless all are primitive and have the same type signature."""
    return _build_column(values) if may_be_primitive(values) else None


def try_build_constant_column(value: Any, count: int) -> Column | None:
    """Return `try_build_column([value] * count)`, in constant time if `value` is an integer."""
    column = try_build_column([value])
    if isinstance(column, NumberColumn) and column.is_constant():
        return NumberColumn(np.broadcast_to(column.array[0], count))
    return try_build_column([value] * count)


def _build_column(values: list[Any]) -> Column | None:
    cls, count = type(values[0]), len(values)
    if cls in _MARSHAL_LAYOUTS and (numbers := _convert_numbers_via_marshal(values, cls)):
        return numbers
    if countOf(map(type, values), cls) != count:
        return None
    if cls is tuple:
        width = len(values[0])
        if countOf(map(len, values), width) != count:
            return None
        flattened: list[Any] = reduce(iadd, values, [])
        fields = [field for index in range(width) if (field := _build_column(flattened[index::width]))]
        return TupleColumn(fields) if len(fields) == width else None
    try:
        if cls is str:
            # The sample avoids copying long strings only to discard the copy.
            sample = values[:: count // _LENGTH_SAMPLE_SIZE + 1]
            if sum(map(len, sample)) > _MAX_MEAN_STRING_LENGTH * len(sample):
                return None
            data = "\0".join(values).encode() + b"\0"
            return (
                StringColumn(count, data)
                if len(data) - np.count_nonzero(np.frombuffer(data, np.uint8)) == count
                else None
            )
        if cls is int:
            return NumberColumn(np.frombuffer(struct.pack(f"{count}q", *values), np.int64))
    except (UnicodeEncodeError, struct.error):  # A lone surrogate, or an integer of over 64 bits.
        return None
    return Column(count) if values[0] is None else None


def _convert_numbers_via_marshal(values: list[Any], cls: type) -> NumberColumn | None:
    """Convert `values` to a column, or return None unless `marshal` encodes all as fixed-width numbers of `cls`.

    `marshal` writes an exact type code before each number, so one pass both type-checks and converts them.
    """
    type_code, layout, dtype = _MARSHAL_LAYOUTS[cls]
    try:
        msgspec.convert(values, GenericAlias(list, cls))  # `marshal` may not terminate on a cyclic value.
        data = marshal.dumps(values, 2)
    except (ValueError, msgspec.ValidationError):
        return None
    if len(data) != _MARSHAL_LIST_HEADER_BYTES + len(values) * layout.itemsize:
        return None
    entries = np.frombuffer(data, layout, offset=_MARSHAL_LIST_HEADER_BYTES)
    if not (entries["code"] == type_code).all():
        return None
    numbers = NumberColumn(entries["number"].astype(dtype))
    return NumberColumn(np.broadcast_to(numbers.array[0], len(values))) if numbers.is_constant() else numbers


def decode_column(data: memoryview, offset: int, count: int) -> tuple[Column, int]:
    """Decode the column of `count` values at `offset` in `data`. Return the column and its end offset."""
    type_code, offset = chr(data[offset]), offset + 1
    if type_code == "n":
        return Column(count), offset
    if type_code == "s":
        (length,), offset = _LENGTH_HEADER.unpack_from(data, offset), offset + _LENGTH_HEADER.size
        return StringColumn(count, bytes(data[offset : offset + length])), offset + length
    if type_code == "t":
        fields, width, offset = [], data[offset], offset + 1
        for _ in range(width):
            field, offset = decode_column(data, offset, count)
            fields.append(field)
        return TupleColumn(fields), offset
    encoded_array = np.frombuffer(data, "<f8" if type_code == "f" else f"<i{type_code}", count, offset)
    return NumberColumn(
        encoded_array.astype(np.float64 if type_code == "f" else np.int64)
    ), offset + encoded_array.nbytes
