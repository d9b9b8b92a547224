"""Conversion of values that already have a type, as in JSON and Parquet, to an entry of the `types` option."""

from __future__ import annotations

import typing
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any

from mrflow.formats.types.value_parsers import (
    OUT_OF_RANGE_MESSAGE,
    PARSERS,
    Parser,
    get_python_type,
    has_decimal_comma,
    is_polars_type,
    make_parser,
    make_validator,
    unwrap_optional,
)


class FloatLiteral(float):
    """A JSON number with its source text, for conversion to a string or decimal without rounding."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def _get_child_types(dtype: Any) -> dict[str, Any] | tuple[Any] | None:
    """Return the field types of a struct type, the item type of a list type as a tuple of one, or None."""
    dtype = unwrap_optional(dtype)
    if typing.get_origin(dtype) is list:
        return typing.get_args(dtype)[:1] or None
    if is_polars_type(dtype) and hasattr(dtype, "fields"):
        return {field.name: field.dtype for field in dtype.fields}
    return (dtype.inner,) if is_polars_type(dtype) and hasattr(dtype, "inner") else None


def iter_leaf_columns(values: list[Any], dtype: Any) -> Iterator[tuple[list[Any], Any]]:
    """Yield the values at each leaf of `dtype` with the leaf's type, or a container's values if they are malformed."""
    children = _get_child_types(dtype)
    if children is None or not set(map(type, values)) <= {type(None), dict if isinstance(children, dict) else list}:
        yield values, dtype
    elif isinstance(children, dict):
        for name, field_type in children.items():
            yield from iter_leaf_columns([value.get(name) for value in values if value], field_type)
    else:
        yield from iter_leaf_columns(list(chain.from_iterable(filter(None, values))), children[0])


def needs_conversion(values: list[Any], dtype: Any, *, is_for_table: bool = False) -> bool:
    """Return False if every scalar in `values` is None or a value of its type. A table checks the range later."""
    for leaves, leaf_type in iter_leaf_columns(values, dtype):
        if not set(map(type, leaves)) <= {type(None), get_python_type(leaf_type)}:
            return True
        if (
            not is_for_table
            and (validate := make_validator(leaf_type))
            and not all(validate(leaf) for leaf in leaves if leaf is not None)
        ):
            return True
    return False


def make_converter(dtype: Any, *, is_for_table: bool = False, allow_rounding: bool = True) -> Parser:
    """Return a function that converts a value to `dtype`, at every depth. None is preserved.

    `is_for_table` drops the fields that a struct type does not declare, and preserves nanoseconds. `allow_rounding`
    lets an integer become the nearest float.
    """
    children = _get_child_types(dtype)
    if children is None:
        return _make_scalar_converter(dtype, is_for_table, allow_rounding)
    container_class: Any = dict if isinstance(children, dict) else list
    converters = {
        name: make_converter(child, is_for_table=is_for_table, allow_rounding=allow_rounding)
        for name, child in (children.items() if isinstance(children, dict) else [("", children[0])])
    }

    def convert_container(value: Any) -> Any:
        if value is None:
            return None
        if type(value) is not container_class:
            raise ValueError(f"the value has type {type(value).__name__}")
        if container_class is list:
            return list(map(converters[""], value))
        fields = {name: convert(value[name]) for name, convert in converters.items() if name in value}
        return fields if is_for_table else value | fields

    return convert_container


def _make_scalar_converter(dtype: Any, allow_nanoseconds: bool, allow_rounding: bool) -> Parser:
    cls, parse, validate = get_python_type(dtype), make_parser(dtype, allow_nanoseconds), make_validator(dtype)
    cls = typing.get_origin(cls) or cls

    def convert_and_validate(value: Any) -> Any:
        result = convert_value(value)
        if validate and type(result) is cls and not validate(result):
            raise ValueError(OUT_OF_RANGE_MESSAGE)
        return result

    def convert_value(value: Any) -> Any:
        if value is None or type(value) is cls:
            return value
        if isinstance(value, str) and cls in (float, Decimal) and has_decimal_comma(value):
            raise ValueError("a decimal comma, or a point as thousands separator, makes values such as 1.207 ambiguous")
        if isinstance(value, str) and cls not in (list, dict):
            return parse(value)
        if cls in (list, dict) or (isinstance(value, list | dict | bytes) and (cls is str or cls in PARSERS)):
            raise ValueError(f"the value has type {type(value).__name__}")
        if cls is int and isinstance(value, float | Decimal):
            if (number := Decimal(str(value))) != number.to_integral_value():
                raise ValueError(f"{value} is not an integer")
            return int(number)
        if cls is float and not allow_rounding and type(value) is int and float(value) != value:
            raise ValueError(f"no float is exactly {value}")
        if cls is str and isinstance(value, bool):
            return "true" if value else "false"
        return parse(str(value)) if cls in PARSERS else cls(value)

    return convert_and_validate if validate else convert_value
