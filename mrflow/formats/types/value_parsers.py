"""Parsers from text to typed values. They accept every common notation, unless the text is ambiguous."""

from __future__ import annotations

import datetime as dt
import math
import re
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import lru_cache, partial
from typing import Any

import numpy as np

from mrflow.batch.keys.types import to_timestamp
from mrflow.errors import UsageError

Parser = Callable[[str], Any]
BOOLEAN_LITERALS = {"true": True, "t": True, "yes": True, "y": True, "1": True}
BOOLEAN_LITERALS |= {"false": False, "f": False, "no": False, "n": False, "0": False}
OUT_OF_RANGE_MESSAGE = "the value is outside the range, scale or categories of the type"
NULL_MARKERS = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null")  # Null in a nullable column that is not text.
AMBIGUOUS_NUMBER = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")  # A thousands separator or a decimal separator.
# A number with a decimal comma, or with points as thousands separators.
_DECIMAL_COMMA = re.compile(r"\s*[-+]?([\d.]+,\d+|\d{1,3}(\.\d{3}){2,})\s*")
# These locales cover the decimal point, the decimal comma and all common thousands separators.
_GROUP_SYMBOL_VARIANTS = {"en_US": ",", "de_DE": r"\.", "fr_FR": "[\u00a0\u202f]", "de_CH": "['\u2019]"}
_YEAR_FIRST, _DOTTED_DATE = re.compile(r"\d{4}\b"), re.compile(r"(\d\d?)\.\d\d?\.\d{4}")
_DOTTED_TIME = re.compile(r"(^|[ T])\d\d?[.,]\d+(\.\d\d)?($|[ Z+-])")
_FLOAT_LIMITS = {"Float16": 65520.0, "Float32": 2.0**128 - 2.0**103}  # The least values that round to infinity.
_SUB_MICROSECOND = re.compile(r"[.,]\d{6}0*[1-9]")
_SENTINEL_DATES = dt.datetime(1904, 1, 1), dt.datetime(1908, 3, 2)


class NanosecondTimestamp(int):
    """A datetime or time that Python cannot represent, as nanoseconds since the epoch or since midnight."""


def is_polars_type(dtype: Any) -> bool:
    return str(getattr(dtype, "__module__", "")).startswith("polars.datatypes")


def unwrap_optional(dtype: Any) -> Any:
    """Return `T` if `dtype` is `T | None`, and otherwise `dtype`."""
    if isinstance(dtype, types.UnionType) or typing.get_origin(dtype) is typing.Union:
        members = [member for member in typing.get_args(dtype) if member is not type(None)]
        return members[0] if len(members) == 1 else dtype
    return dtype


def get_python_type(dtype: Any) -> Any:
    """Return the Python class of the values of `dtype`, an entry of the `types` option."""
    dtype = unwrap_optional(dtype)
    return (Decimal if dtype.is_decimal() else dtype.to_python()) if is_polars_type(dtype) else dtype


def is_nullable(dtype: Any) -> bool:
    """Return True if `dtype`, an entry of the `types` option, is an optional type or a Polars type."""
    return get_python_type(dtype) is not dtype


def is_parser_function(dtype: Any) -> bool:
    return callable(dtype) and not isinstance(dtype, type) and typing.get_origin(dtype) is None


def make_parser(dtype: Any, allow_nanoseconds: bool = False) -> Parser:
    """Return a function that parses a field as `dtype`. A nullable type parses a missing value as None.

    With `allow_nanoseconds`, it may return `NanosecondTimestamp` for a type that has that precision.
    """
    cls = get_python_type(dtype)
    if not callable(cls) or typing.get_origin(cls) in (typing.Union, types.UnionType):
        raise UsageError(
            f"types= has the invalid entry {dtype!r}. Pass a type, a type | None, or a function that parses the field."
        )
    parse: Parser = PARSERS.get(cls, cls) if isinstance(cls, type) else cls
    if hasattr(unwrap_optional(dtype), "time_zone") and not isinstance(dtype, type):
        parse = partial(_parse_polars_datetime, unwrap_optional(dtype))
    if not is_nullable(dtype):
        return parse
    if validate := make_validator(dtype):
        parse = partial(_parse_and_validate, parse, validate)
    if (
        allow_nanoseconds
        and is_polars_type(dtype)
        and (cls is dt.time or (cls is dt.datetime and dtype.time_unit == "ns"))
    ):
        parse = partial(_parse_nanoseconds, parse)
    if cls is str:
        return lambda text: parse(text) if text else None
    return lambda text: None if text.strip() in NULL_MARKERS else parse(text)


def make_validator(dtype: Any) -> Callable[[Any], bool] | None:
    """Return a predicate for the values that fit `dtype`, if it is a Polars type narrower than its Python class."""
    dtype = unwrap_optional(dtype)
    name = str(dtype) if is_polars_type(dtype) else ""
    if match := re.fullmatch(r"(U?)Int(\d+)", name):
        minimum = 0 if match[1] else -(1 << int(match[2]) - 1)
        return range(minimum, minimum + (1 << int(match[2]))).__contains__
    if name in _FLOAT_LIMITS:
        return lambda value: not _FLOAT_LIMITS[name] <= abs(value) < math.inf
    if name.startswith("Decimal("):
        limit, unit = 10 ** (dtype.precision - dtype.scale), 10**dtype.scale
        return lambda value: value.is_finite() and -limit < value < limit and unit % value.as_integer_ratio()[1] == 0
    if name.startswith("Enum("):
        return frozenset(dtype.categories).__contains__
    if name.startswith("Datetime(") and dtype.time_unit == "ns":
        return lambda value: abs(_count_nanoseconds(value)) < 1 << 63
    return None


def _parse_and_validate(parse: Parser, validate: Callable[[Any], bool], text: str) -> Any:
    if not validate(value := parse(text)):
        raise ValueError(OUT_OF_RANGE_MESSAGE)
    return value


def _count_nanoseconds(value: dt.datetime | dt.time) -> int:
    return to_timestamp(value)[1] * 1000


def _parse_nanoseconds(parse: Parser, text: str) -> Any:
    if not (match := re.search(r"[.,]\d{6}(\d{1,3})0*(?!\d)", text)):
        return parse(text)
    value = parse(text[: match.start(1)] + text[match.end() :])
    return NanosecondTimestamp(_count_nanoseconds(value) + int(match[1].ljust(3, "0")))


def parse_column(texts: list[str], dtype: Any, parse: Parser) -> list[Any]:
    """Apply `parse`, which is `make_parser(dtype)`, to `texts`, with a fast path for int and float literals."""
    if dtype is int or dtype is float:
        with suppress(ValueError):
            values = list(map(dtype, texts))
            if dtype is int or math.isfinite(sum(values)):
                return values
    return [parse(text) for text in texts]


def _parse_bool(text: str) -> bool:
    if (value := BOOLEAN_LITERALS.get(text.strip().lower())) is None:
        raise ValueError("expected true or false, yes or no, 1 or 0")
    return value


def _parse_number(cls: Callable[[Any], Any], text: str) -> Any:
    try:
        return cls(text)
    except (ValueError, InvalidOperation):
        raise_if_ambiguous(text)
    number = _parse_localized_number(text.strip())
    if cls is int and number != number.to_integral_value():
        raise ValueError("the value is not an integer")
    return cls(number)


def _parse_float(text: str) -> float:
    number: float = _parse_number(float, text)
    if math.isinf(number) and "inf" not in text.lower():
        raise ValueError("the value is too large for a float")
    return number


def has_decimal_comma(text: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(text)) and not AMBIGUOUS_NUMBER.fullmatch(text)


def raise_if_ambiguous(text: str) -> None:
    if AMBIGUOUS_NUMBER.fullmatch(text):
        raise ValueError("the number is ambiguous: its separator could be a thousands or a decimal separator")


@lru_cache(4096)
def _parse_localized_number(text: str) -> Decimal:
    from babel.numbers import get_group_symbol, parse_decimal  # Deferred to save start-up time.

    with suppress(InvalidOperation):
        if (number := Decimal(text)).is_finite() and number.adjusted() < 100:
            return number
    for locale in _GROUP_SYMBOL_VARIANTS if re.fullmatch(r"[-+]?[\d.,'\u2019\s]+", text) else ():
        with suppress(ValueError):
            return parse_decimal(
                re.sub(_GROUP_SYMBOL_VARIANTS[locale], get_group_symbol(locale), text), locale, strict=True
            )
    raise ValueError("the value is not a number")


def _parse_date(text: str) -> dt.date:
    try:
        return dt.date.fromisoformat(text.strip())
    except ValueError:
        timestamp = _parse_datetime(text)
    if timestamp.time() != dt.time():
        raise ValueError("the value has a time component, which requires the type datetime")
    return timestamp.date()


def _validate_time(text: str) -> None:
    if _SUB_MICROSECOND.search(text):
        raise ValueError("the precision is finer than microseconds, which requires a table and pl.Datetime('ns')")
    if _DOTTED_TIME.search(text.strip()):
        raise ValueError("the time is ambiguous: a point could precede minutes or a fraction. Use a colon")


def _parse_datetime(text: str) -> dt.datetime:
    _validate_time(text)
    try:
        return dt.datetime.fromisoformat(text.strip())
    except ValueError:
        return _parse_non_iso_datetime(text.strip())


def _parse_polars_datetime(dtype: Any, text: str) -> dt.datetime:
    timestamp = _parse_datetime(text)
    if dtype.time_unit == "ms" and timestamp.microsecond % 1000:
        raise ValueError("the precision is finer than milliseconds")
    if (timestamp.tzinfo is None) != (dtype.time_zone is None):
        raise ValueError(
            "a value with a UTC offset requires a type such as pl.Datetime('us', 'UTC'), "
            "and a naive value requires a type without a time zone"
        )
    return timestamp


@lru_cache(4096)
def _parse_non_iso_datetime(text: str) -> dt.datetime:
    """Parse `text` with dateutil, and raise `ValueError` if it is ambiguous.

    dateutil fills in missing components and guesses their order, so the results for two defaults and for both day-month
    orders must be equal.
    """
    is_year_first, dotted_match = bool(_YEAR_FIRST.match(text)), _DOTTED_DATE.match(text)
    result, alternative = (
        _parse_with_dateutil(text, default, day_first=bool(dotted_match)) for default in _SENTINEL_DATES
    )
    if result != alternative or not re.search(rf"(?<!\d){result.year:04}(?!\d)", text):
        raise ValueError("the date is ambiguous: the day, the month or a four-digit year is missing")
    if dotted_match and int(dotted_match[1]) != result.day:
        raise ValueError("a dot-separated date must have the format day.month.year")
    if not (is_year_first or dotted_match) and result != _parse_with_dateutil(text, _SENTINEL_DATES[0], day_first=True):
        raise ValueError("the date is ambiguous: it could be day-first or month-first")
    return result


def _parse_with_dateutil(text: str, default: dt.datetime, day_first: bool = False) -> dt.datetime:
    from dateutil.parser import parse  # Deferred to save start-up time.

    try:
        # dateutil interprets GMT+1 by the POSIX convention, which inverts the usual sign.
        text = re.sub(r"\b(GMT|UTC) ?(?=[-+]\d)", " ", text)
        return parse(text, default=default, dayfirst=day_first, tzinfos=_resolve_time_zone)
    except OverflowError:
        raise ValueError("the value is not a date") from None


def _resolve_time_zone(name: str | None, offset: int | None) -> dt.tzinfo | None:
    if offset is None and name is None:
        return None
    if offset is None or (offset and name):
        raise ValueError(f"the time zone {name!r} is ambiguous. Use a UTC offset, such as +01:00")
    return dt.timezone(dt.timedelta(seconds=offset))


def _parse_time(text: str) -> dt.time:
    _validate_time(text)
    try:
        return dt.time.fromisoformat(text.strip())
    except ValueError:
        timestamp = _parse_with_dateutil(text, _SENTINEL_DATES[0])
    if ":" not in text or timestamp.date() != _SENTINEL_DATES[0].date():
        raise ValueError("the value is not a time of day")
    return timestamp.timetz()


PARSERS: dict[Any, Parser] = {
    bool: _parse_bool,
    np.bool_: _parse_bool,
    int: partial(_parse_number, int),
    float: _parse_float,
    Decimal: partial(_parse_number, Decimal),
    dt.date: _parse_date,
    dt.datetime: _parse_datetime,
    dt.time: _parse_time,
}
