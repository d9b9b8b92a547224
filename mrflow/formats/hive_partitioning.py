"""Hive partitioning: `column=value` directories."""

import datetime as dt
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from mrflow.errors import OutputError, truncated_repr
from mrflow.formats.record_conversion import to_builtin

PartitionValues = list[tuple[str, str, str]]  # One (column name, type name, value as text) tuple per directory level.

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_RESERVED_CHARACTERS = re.compile(r"""[\x00-\x1f"#%'*/:=?\\\x7f{\[\]^]""")
_MAX_NAME_BYTES = 255
_PARSERS: dict[str, Callable[[str], Any]] = {
    "NoneType": lambda text: None,
    "str": str,
    "int": int,
    "float": float,
    "Decimal": Decimal,
    "bool": "True".__eq__,
    "date": dt.date.fromisoformat,
    "datetime": dt.datetime.fromisoformat,
}


def encode_partition_value(column: str, value: object) -> tuple[str, str, str]:
    value = to_builtin(value)
    type_name = "datetime" if isinstance(value, dt.datetime) else type(value).__name__
    if type_name not in _PARSERS:
        raise OutputError(
            f"partition_by column {column!r} contains the {type_name} {truncated_repr(value)}, which is not a "
            "supported partition value. Use a str, number, date or None."
        )
    return column, type_name, "" if value is None else str(value)


def format_partition_path(partition_values: PartitionValues) -> str:
    """Return the relative directory path for `partition_values`, with a trailing slash unless it is empty.

    >>> format_partition_path([("a", "str", "../x"), ("b", "NoneType", "")])
    'a=..%2Fx/b=__HIVE_DEFAULT_PARTITION__/'
    """
    names = [f"{_escape_text(column)}={_escape_text(text) or _NULL_PARTITION}" for column, _, text in partition_values]
    if oversized_names := [name for name in names if len(name.encode()) > _MAX_NAME_BYTES]:
        raise OutputError(
            f"The partition directory name {truncated_repr(oversized_names[0])} exceeds {_MAX_NAME_BYTES} bytes. "
            "Partition by a shorter value."
        )
    return "".join(name + "/" for name in names)


def parse_partition_path(relative_path: str) -> PartitionValues:
    """Parse `relative_path`, written by another tool. The values are strings, because a path carries no types."""
    pairs = [name.split("=", 1) for name in relative_path.split("/") if "=" in name]
    return [
        encode_partition_value(unquote(column), None if text == _NULL_PARTITION else unquote(text))
        for column, text in pairs
    ]


def decode_partition_values(partition_values: PartitionValues) -> dict[str, Any]:
    return {column: _PARSERS[type_name](text) for column, type_name, text in partition_values}


def _escape_text(text: str) -> str:
    return _RESERVED_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", text)
