"""The parts common to all scanners: the schema, the scan request, and the columns that are constant in a file."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import chain, compress, islice
from typing import Any, Self

import polars as pl

from mrflow.batch.base import SourceLocation
from mrflow.batch.fork_safety import mark_fork_unsafe
from mrflow.batch.polars_batch import PolarsBatch, Schema, build_frame_from_columns
from mrflow.errors import InputError, UsageError
from mrflow.formats import create_reader
from mrflow.formats.base import Reader, ReadOptions, format_conversion_error
from mrflow.formats.file_listing import InputFile
from mrflow.formats.records import read_batches
from mrflow.formats.splits import Split
from mrflow.formats.types.converters import make_converter
from mrflow.formats.types.series import RowErrors, convert_values, infer_polars_type, to_polars_type
from mrflow.formats.types.text_inference import PARTITION_CANDIDATES, filter_candidates_by_sample, select_type
from mrflow.formats.types.value_parsers import is_parser_function
from mrflow.tokens import fingerprint_token

PATH_COLUMN = "path"
LINE_COLUMN = "line"
Frames = Iterator[pl.DataFrame]
IGNORE_BAD_RECORDS = ReadOptions(on_bad_record=lambda location, message: None)  # The scan itself reports them.
_SAMPLE_ROW_COUNT = 1000


@dataclass(frozen=True, kw_only=True)
class Scanner:
    """A reader of one file format that yields DataFrames. It is created in the driver and is fingerprinted."""

    format: str
    options: dict[str, Any] = field(default_factory=dict)  # Keyword arguments of the format's `Reader`.
    file_schema: Schema  # The columns that any file may contain.
    partition_schema: Schema = field(default_factory=dict)  # The columns that only directory names contain.
    include_path: bool = False
    declared_types: dict[str, Any] = field(default_factory=dict)  # The `types` option, by column name.

    @property
    def schema(self) -> Schema:
        path_schema = {PATH_COLUMN: pl.String()} if self.include_path else {}
        return self.file_schema | self.partition_schema | path_schema

    def __post_init__(self) -> None:
        if (errors := self.options.get("errors")) in ("surrogateescape", "surrogatepass"):
            raise UsageError(
                f"errors={errors!r} is not supported, because a table's strings cannot hold surrogates. "
                "Pass errors='replace' or 'backslashreplace'."
            )

    def create_reader(self) -> Reader:
        return create_reader(self.format, self.options)

    def resolve_schema(self, files: list[InputFile], infer_schema: bool) -> Self:
        """Return this scanner with the partition columns of `files`, the `defaults` and the declared types applied."""
        reader = self.create_reader()
        partition_schema = {
            name: dtype
            for name, dtype in _infer_partition_schema(files, reader, infer_schema).items()
            if name not in self.file_schema
        }
        file_schema = self.file_schema | {
            name: infer_polars_type(name, [value])
            for name, value in reader.defaults.items()
            if name not in partition_schema and self.file_schema.get(name, pl.Null) == pl.Null
        }
        for name, declared_type in self.declared_types.items():
            dtype = _resolve_declared_type(name, declared_type, reader, files)
            (partition_schema if name in partition_schema else file_schema)[name] = dtype
        for name, value in reader.defaults.items():
            try:
                make_converter((file_schema | partition_schema)[name])(value)
            except ValueError as error:
                raise UsageError(
                    f"The default {value!r} cannot be cast to the type of the column {name!r} ({error}). "
                    "Change defaults= or types=."
                ) from None
        return replace(self, file_schema=file_schema, partition_schema=partition_schema)

    def read(self, split: Split, schema: Schema, predicates: list[pl.Expr], read_options: ReadOptions) -> Frames:
        """Yield the columns in `schema` that `split` has, possibly none. Rows that fail `predicates` may be skipped."""
        raise NotImplementedError

    def get_arrow_types(self) -> dict[str, Any]:
        """Return the Arrow type of each column in the files, or an empty dict if the format stores no types."""
        return {}

    def prune_files(self, files: list[InputFile], predicates: list[pl.Expr]) -> list[InputFile]:
        """Return those of `files` whose columns may satisfy `predicates`, without reading any."""
        return files

    def has_unique_sample(self, files: list[InputFile], names: list[str]) -> bool:
        """Return True if a sample of `files` is cheap to read, and has no two rows with equal columns `names`."""
        return False

    def estimate_row_count(self, files: list[InputFile]) -> float:
        total_bytes = sum(max(0, file.info.size) * (4 if file.codec else 1) for file in files)
        return total_bytes / (12 * len(self.file_schema) + 20)


def _infer_partition_schema(files: list[InputFile], reader: Reader, infer_schema: bool) -> Schema:
    """Return the types of the `column=value` directories. A manifest records them, and otherwise they are inferred."""
    values_by_column: dict[str, set[Any]] = {}
    typed_columns = {name for file in files for name in file.typed_partition_columns}
    for file in files:
        for name, value in reader.get_raw_partition_values(file).items():
            values_by_column.setdefault(name, set()).update({value} - {None})

    def infer_type(name: str, values: set[Any]) -> pl.DataType:
        classes = set(map(type, values))
        if classes == {str} and infer_schema and name not in typed_columns:
            return select_type(filter_candidates_by_sample(PARTITION_CANDIDATES, values))
        if len(classes) != 1:
            return pl.String()
        return pl.Datetime("us", "UTC") if getattr(min(values), "tzinfo", None) else to_polars_type(classes.pop())

    return {name: infer_type(name, values) for name, values in values_by_column.items()}


def _resolve_declared_type(name: str, declared_type: Any, reader: Reader, files: list[InputFile]) -> pl.DataType:
    """Return the column type for an entry of `types`. For a function, that is the type of its first results."""
    if not is_parser_function(declared_type):
        return to_polars_type(declared_type)
    records = chain.from_iterable(
        batch for file in files for batch in reader.read_records(Split(file), IGNORE_BAD_RECORDS)
    )
    values = (value for record in records if isinstance(record, dict) and (value := record.get(name)) is not None)
    if not (sample := list(islice(values, _SAMPLE_ROW_COUNT))):
        raise UsageError(
            f"The function in types= returns no value for the column {name!r}, so the column's type is unknown. "
            "Check that the column has a name, and that the function accepts its values."
        )
    return to_polars_type(Decimal) if isinstance(sample[0], Decimal) else infer_polars_type(name, sample)


def drop_bad_rows(
    results: Mapping[str, tuple[pl.Series, RowErrors]],
    row_count: int,
    get_value: Callable[[str, int], Any],
    locate: Callable[[int], SourceLocation | None],
    read_options: ReadOptions,
) -> pl.DataFrame:
    """Return the converted columns in `results` as a frame. Report each row that has an error, and omit it."""
    if not results:
        return pl.DataFrame(height=row_count)
    frame = pl.DataFrame({name: column for name, (column, _) in results.items()})
    errors = {row: (name, error) for name in reversed(list(results)) for row, error in results[name][1].items()}
    for row, (name, error) in sorted(errors.items()):
        if isinstance(error, InputError):
            raise error
        location = locate(row)
        assert location
        read_options.on_bad_record(location, format_conversion_error(name, get_value(name, row), error))
    return frame.remove(pl.int_range(row_count, eager=True).is_in(list(errors))) if errors else frame


@fingerprint_token("Request", "scanner wanted predicates")
@dataclass(frozen=True)
class ScanRequest:
    """A scanner with the projection and predicates that a query pushes down to it."""

    scanner: Scanner
    required_columns: Schema
    predicates: tuple[pl.Expr, ...]

    def iter_frames(self, split: Split, read_options: ReadOptions) -> Frames:
        """Yield the required columns of `split`. One that the file lacks has its partition value, default or null."""
        file_schema = self.scanner.file_schema
        constant_columns = self.scanner.schema.keys() - file_schema.keys()
        constants = self._build_constants(split.file, constant_columns)
        schema = {name: dtype for name, dtype in self.required_columns.items() if name in file_schema}
        for frame in self.scanner.read(split, schema, self._get_predicates_on(set(file_schema)), read_options):
            if frame.columns == list(self.required_columns):
                yield frame
                continue
            present_columns = set(frame.columns)
            if missing_columns := self.required_columns.keys() - present_columns - set(constants.columns):
                constants = self._build_constants(split.file, constant_columns | missing_columns)
            yield build_frame_from_columns(
                frame[name] if name in present_columns else constants[name].new_from_index(0, frame.height)
                for name in self.required_columns
            )

    def prune_files(self, files: list[InputFile]) -> list[InputFile]:
        """Return the `files` whose directories, paths and listed statistics may satisfy the predicates."""
        files = self.scanner.prune_files(files, self._get_predicates_on(set(self.scanner.file_schema)))
        constant_columns = self.scanner.schema.keys() - self.scanner.file_schema.keys()
        if not (predicates := self._get_predicates_on(constant_columns)) or not files:
            return files
        names = {name for predicate in predicates for name in predicate.meta.root_names()}
        mask = self._build_file_constants(files, names).select(pl.all_horizontal(predicates)).to_series()
        return list(compress(files, mask))

    def group_files(self, files: list[InputFile], names: Sequence[str]) -> list[list[InputFile]]:
        """Return `files` grouped by their values of the partition columns `names`."""
        groups: dict[object, list[InputFile]] = {}
        for file, key in zip(files, self._build_file_constants(files, set(names)).rows() if files else [], strict=True):
            groups.setdefault(key, []).append(file)
        return list(groups.values())

    def _build_file_constants(self, files: list[InputFile], names: set[str]) -> pl.DataFrame:
        """Return a row with the columns `names` for each of `files`."""
        mark_fork_unsafe()
        keys = [file.location.url if PATH_COLUMN in names else str(file.partition_values) for file in files]
        rows = {key: self._build_constants(file, names) for key, file in dict(zip(keys, files, strict=True)).items()}
        return pl.concat(map(rows.__getitem__, keys))

    def _build_constants(self, file: InputFile, names: set[str]) -> pl.DataFrame:
        if not names:
            return pl.DataFrame()
        reader, schema, columns = self.scanner.create_reader(), self.scanner.schema, []
        values = reader.get_fill_values(file) | ({PATH_COLUMN: file.location.url} if self.scanner.include_path else {})
        for name in names:
            column, errors = convert_values(name, [values.get(name)], schema[name], make_converter(schema[name]))
            if errors:
                raise InputError(f"{file.display_name}: {format_conversion_error(name, values[name], errors[0])}")
            columns.append(column)
        return build_frame_from_columns(columns)

    def _get_predicates_on(self, column_names: set[str]) -> list[pl.Expr]:
        """Return the predicates that reference only columns in `column_names`."""
        return [predicate for predicate in self.predicates if column_names >= set(predicate.meta.root_names())]


@fingerprint_token("TextScanner", "format options in_files in_folders include_path types")
@dataclass(frozen=True, kw_only=True)
class TextScanner(Scanner):
    def read(self, split: Split, schema: Schema, predicates: list[pl.Expr], read_options: ReadOptions) -> Frames:
        for lines in self.create_reader().read(split, read_options):
            yield pl.Series(LINE_COLUMN, lines.values, pl.String).to_frame()


@fingerprint_token("RecordsScanner", "format options in_files in_folders include_path types")
@dataclass(frozen=True, kw_only=True)
class RecordsScanner(Scanner):
    def read(self, split: Split, schema: Schema, predicates: list[pl.Expr], read_options: ReadOptions) -> Frames:
        for batch in read_batches(split.file):
            assert isinstance(batch, PolarsBatch)
            yield batch.frame
