"""The JSON Lines format: one JSON value per line."""

from __future__ import annotations

import datetime as dt
import json
import math
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from itertools import chain, islice
from typing import Any

import msgspec

from mrflow.batch.groups import Group, OutOfCoreTuple
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import InputError
from mrflow.formats.base import Chunk, ReadOptions, Writer, encode_utf8
from mrflow.formats.file_listing import InputFile
from mrflow.formats.record_conversion import SEQUENCE_TYPES, make_unsupported_value_error, to_builtin, to_dict, to_list
from mrflow.formats.splits import Split
from mrflow.formats.text import LinePassthroughMixin, TextReader
from mrflow.formats.types.converters import FloatLiteral, iter_leaf_columns
from mrflow.formats.types.value_parsers import get_python_type

_decode_json = msgspec.json.Decoder().decode
_decode_literals = json.JSONDecoder(parse_float=FloatLiteral).decode
_DECODE_ERRORS = (msgspec.DecodeError, RecursionError, UnicodeError)
_NOT_OBJECT = "The value is not a JSON object, so it cannot be a row of a table. Fix the line, or use read_jsonl."
_ENCODER = msgspec.json.Encoder(decimal_format="number")
_GROUP_PLACEHOLDER = b"\0"  # This byte never occurs in JSON.
_LOSSLESS_TYPES = frozenset({type(None), bool, int, str, dt.date, dt.timedelta, uuid.UUID})


class JsonlReader(TextReader):
    def __init__(self, types: Any = None, defaults: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self._set_columns(None, types, defaults)

    def read(self, split: Split, read_options: ReadOptions) -> Iterator[RowBatch]:
        for batch in self.decode_records(split, self.types, read_options):
            yield self.convert_types(batch, read_options)

    def decode_records(
        self, split: Split, dtypes: Mapping[str, Any], read_options: ReadOptions, requires_objects: bool = False
    ) -> Iterator[RowBatch]:
        """Yield the unconverted values of `split`. A number keeps its text if `dtypes` makes it a string or decimal."""
        batches = filter(None, super().read(split, read_options))
        first_batches = [] if split.start else list(islice(batches, 2))
        if first_lines := list(islice((line for batch in first_batches for line in batch.values if line.strip()), 2)):
            _reject_json_array(first_lines, split.file)
            _validate_name_case(first_lines[0], split.file, list(self.types))
        for lines in chain(first_batches, batches):
            values, errors = decode_valid_lines(lines.values)
            if requires_objects and set(map(type, values)) != {dict}:
                indices = (index for index in range(len(lines)) if index not in errors)
                errors |= {
                    index: _NOT_OBJECT for index, value in zip(indices, values, strict=True) if type(value) is not dict
                }
                values = [value for value in values if type(value) is dict]
            for index in sorted(filter(errors.get, errors)):
                assert lines.origin
                read_options.on_bad_record(lines.origin(index), errors[index])
            if errors:
                lines = lines.take([index for index in range(len(lines)) if index not in errors])
            _restore_literals(values, lines.values, dtypes)
            yield RowBatch(values, origin=lines.origin)

    def _get_file_schemas(self, files: list[InputFile]) -> list[Mapping[str, Any]]:
        return [self.types]


def decode_valid_lines(lines: list[str]) -> tuple[list[Any], dict[int, str]]:
    """Return the values of the valid `lines`, and the error message of each other index: "" for a blank line."""
    with suppress(*_DECODE_ERRORS):
        return list(map(_decode_json, lines)), {}
    values, errors = [], {}
    for index, line in enumerate(lines):
        try:
            values.append(json.loads(line))  # Unlike msgspec, it accepts the NaN that `json.dumps` writes.
        except (ValueError, RecursionError) as error:
            message = f"Invalid JSON ({getattr(error, 'msg', error)}). Each line must be one complete value."
            errors[index] = message if line.strip() else ""
    return values, errors


def _restore_literals(records: list[Any], lines: list[str], dtypes: Mapping[str, Any]) -> None:
    """Decode again, with `FloatLiteral`s, the columns in which a float must become a string or decimal."""
    names = [
        name
        for name, dtype in dtypes.items()
        if any(map(_is_exact_type, (leaf_type for _, leaf_type in iter_leaf_columns([], dtype))))
        and any(
            _is_exact_type(leaf_type) and float in set(map(type, leaves))
            for leaves, leaf_type in iter_leaf_columns([row.get(name) for row in records if type(row) is dict], dtype)
        )
    ]
    for record, line in zip(records, lines, strict=True) if names else ():
        if type(record) is dict:
            literals = _decode_literals(line)
            record.update({name: literals[name] for name in names if name in record})


def _is_exact_type(dtype: Any) -> bool:
    return get_python_type(dtype) in (Decimal, str)


def _reject_json_array(first_lines: list[str], file: InputFile) -> None:
    """Raise if the file is one JSON array of objects. A part file may have a list of dicts as its only record."""
    if not re.match(r"\s*\[\s*({|$)", first_lines[0]):
        return
    if decode_valid_lines(first_lines[:1])[1] or (len(first_lines) == 1 and not file.location.name.startswith("part-")):
        raise InputError(
            f"{file.display_name} is a JSON array, not JSON Lines. "
            "Read it with mrflow.read_files(path).values().flat_map(json.loads), and add .to_table() for a table."
        )


def _validate_name_case(line: str, file: InputFile, names: list[str]) -> None:
    """Validate `names` against `line`. Any line may omit a column, so a name in the wrong case would match nothing."""
    for fields in (value for value in decode_valid_lines([line])[0] if type(value) is dict):
        missing_names = {str(name).casefold(): name for name in names if name not in fields}
        for field in fields:
            if field not in names and field.casefold() in missing_names:
                raise InputError(
                    f"{file.display_name} has {field!r} where types= has {missing_names[field.casefold()]!r}. "
                    f"JSON keys are case-sensitive. Use {field!r} in types=, or list both names."
                )


class JsonlWriter(Writer):
    extension = ".jsonl"

    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        return self.encode_records(self.prepare_records(batch))

    def encode_records(self, batch: RowBatch) -> Chunk:
        groups: list[OutOfCoreTuple] = []
        data = _encode_values(_ENCODER.encode_lines, batch.to_records(), groups)
        return (
            Chunk.from_stream(_expand_placeholders(data, groups), batch)
            if groups
            else Chunk.from_bytes(data, len(batch))
        )


class JsonlFileWriter(LinePassthroughMixin, JsonlWriter):
    pass


def _encode_values(encode: Callable[[list[Any]], bytes], values: list[Any], groups: list[OutOfCoreTuple]) -> bytes:
    """Encode `values`. A group that is larger than memory is appended to `groups` and encoded as a placeholder."""
    try:
        return encode(values if _is_json_safe(values) else [_to_json_value(value, groups) for value in values])
    except UnicodeEncodeError as error:
        encode_utf8(error.object)  # Raises an OutputError that shows the surrogate.
        raise


def _expand_placeholders(data: bytes, groups: list[OutOfCoreTuple]) -> Iterator[bytes]:
    prefix, *suffixes = data.split(_GROUP_PLACEHOLDER)
    yield prefix
    for group, suffix in zip(groups, suffixes, strict=True):
        for index, values in enumerate(group.iter_chunks()):
            nested_groups: list[OutOfCoreTuple] = []
            yield b"," if index else b"["
            yield from _expand_placeholders(_encode_values(_ENCODER.encode, values, nested_groups)[1:-1], nested_groups)
        yield b"]" + suffix


def _is_json_safe(values: list[Any], max_depth: int = 32) -> bool:
    """Return True if the encoder writes `values` losslessly. It would turn NaN into null, and bytes into base64."""
    types = set(map(type, values))
    for cls in types - _LOSSLESS_TYPES:
        column: list[Any] = values if len(types) == 1 else [value for value in values if type(value) is cls]
        if cls is float:
            is_safe = all(map(math.isfinite, column))
        elif cls is dict and max_depth:
            is_safe = {str}.issuperset(map(type, chain.from_iterable(column)))
            is_safe = is_safe and _is_json_safe(list(chain.from_iterable(map(dict.values, column))), max_depth - 1)
        else:
            is_safe = cls in (list, tuple, Group) and max_depth > 0
            is_safe = is_safe and _is_json_safe(list(chain.from_iterable(column)), max_depth - 1)
        if not is_safe:
            return False
    return True


def _to_json_value(value: Any, groups: list[OutOfCoreTuple], column: str | None = None) -> Any:
    value = to_builtin(value)
    if type(value) in _LOSSLESS_TYPES or (type(value) is Decimal and value.is_finite()):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, dt.date | dt.time) or hasattr(value, "nanoseconds"):  # The latter matches pandas.Timedelta.
        return value.isoformat()
    if (fields := to_dict(value)) is not None:
        for key in fields:
            if not isinstance(key, str):
                hint = "It is a dict key, and JSON keys must be strings. Convert it to str, or use format='records'."
                raise make_unsupported_value_error("jsonl", key, hint, column)
        return {key: _to_json_value(item, groups, column or key) for key, item in fields.items()}
    if isinstance(value, OutOfCoreTuple):
        groups.append(value)
        return msgspec.Raw(_GROUP_PLACEHOLDER)
    if isinstance(value, SEQUENCE_TYPES):
        return [_to_json_value(item, groups, column) for item in to_list(value)]
    formats = "'parquet' or 'records'" if isinstance(value, bytes | float) else "'records'"
    raise make_unsupported_value_error(
        "jsonl", value, f"Convert it to a string, number, list or None, or use format={formats}.", column
    )
