"""The keyword options that the `read_*` and `scan_*` functions share."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from mrflow.api.validation import make_usage_error, validate_integer


class TextOptions(TypedDict, total=False):
    """The options of every text-based format.

    Attributes:
        encoding: The text encoding. The default is UTF-8, with or without a byte-order mark.
        errors: The error handler, as for `bytes.decode`. The default is "strict".
        compression: A codec name or "none". The default is the codec of the file extension.
    """

    encoding: str
    errors: str | None
    compression: str | None


class ColumnOptions(TypedDict, total=False):
    """The options of every format that has columns.

    Attributes:
        types: A dict from column to a Python type, a Polars type or a conversion function.
        defaults: The values of the columns that a file or a JSON object lacks.
        hive_partitioning: Whether `column=value` directories add columns. The default is True.
    """

    types: Any
    defaults: Mapping[str, Any] | None
    hive_partitioning: bool


class JsonlOptions(TextOptions, ColumnOptions, total=False):
    """The options of `read_jsonl` and `scan_jsonl`."""


class ParquetOptions(ColumnOptions, total=False):
    """The options of `read_parquet` and `scan_parquet`.

    Attributes:
        columns: The names of the columns to read. The default is all columns.
    """

    columns: Sequence[str] | None


class CsvOptions(TextOptions, ColumnOptions, total=False):
    """The options of `read_csv` and `scan_csv`.

    Attributes:
        columns: The names or indices of the columns to read. The default is all columns.
        header: Whether the first row has the column names. The default is True.
        names: The column names of a file that has no header.
        delimiter: The field delimiter. By default it is detected for each file.
        quoted: If False, quotes are ordinary characters. The default is True.
        escape: The character that escapes a quote, a delimiter or itself.
        skip_rows: The number of lines to skip before the header.
        null_values: The texts that are null in every column.
    """

    columns: Sequence[str] | Sequence[int] | None
    header: bool
    names: Sequence[str] | None
    delimiter: str | None
    quoted: bool
    escape: str | None
    skip_rows: int
    null_values: str | Sequence[str] | None


# Fingerprints contain the options that are not None, in this order. These have a value by default.
_DEFAULTS = {"header": True, "skip_rows": 0, "encoding": "utf-8", "quoted": True}
_ORDER = {
    TextOptions: "encoding compression errors",
    JsonlOptions: "encoding compression errors types defaults hive_partitioning",
    ParquetOptions: "columns types defaults hive_partitioning",
    CsvOptions: "columns types header delimiter skip_rows encoding quoted compression errors defaults names escape "
    "null_values hive_partitioning",
}


def build_reader_options(option_class: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `arguments` against `option_class`, and return them as the keyword arguments of a `Reader`."""
    names = _ORDER[option_class].split()
    if unknown_names := arguments.keys() - set(names):
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}. The options are {', '.join(names)}.")
    options = {name: value for name in names if (value := arguments.get(name, _DEFAULTS.get(name))) is not None}
    for name in options.keys() & {"columns", "names"}:
        if isinstance(options[name], str) or not len(options[name]):
            raise make_usage_error(f"{name}={options[name]!r} must be a non-empty list of columns.")
        options[name] = list(options[name])
    if "skip_rows" in options:
        options["skip_rows"] = validate_integer("skip_rows", options["skip_rows"], min_value=0)
    return options


def expects_header(options: Mapping[str, Any]) -> bool:
    return bool(options.get("header")) and "names" not in options
