"""Functions that create a `Table` from files, from a DataFrame or from a `Dataset`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Unpack, cast

import polars as pl

from mrflow.api.dataset import Dataset
from mrflow.api.dataset_readers import (
    InMemoryInput,
    Paths,
    StorageOptions,
    create_listings,
    flatten_paths,
    read_text,
)
from mrflow.api.frame_source import build_frame_source, build_records_node, to_polars_frame
from mrflow.api.polars_scan_options import PolarsCsvOptions, PolarsScanOptions, scan_with_polars_options
from mrflow.api.reader_options import (
    CsvOptions,
    JsonlOptions,
    ParquetOptions,
    TextOptions,
    build_reader_options,
    expects_header,
)
from mrflow.api.table import Table
from mrflow.api.validation import get_call_site, make_usage_error
from mrflow.batch.polars_batch import Schema
from mrflow.errors import InputError
from mrflow.fingerprint.hasher import compute_shallow_digest
from mrflow.formats.csv.scanner import CsvScanner
from mrflow.formats.file_listing import InputFile
from mrflow.formats.jsonl_scanner import JsonlScanner, infer_json_schemas, merge_json_schemas
from mrflow.formats.output_reader import get_reader_options
from mrflow.formats.scanner import IGNORE_BAD_RECORDS, LINE_COLUMN, PATH_COLUMN, RecordsScanner, Scanner, TextScanner
from mrflow.formats.splits import Split
from mrflow.formats.types.series import build_frame, deserialize_polars_schema, to_polars_schema
from mrflow.plan import physical as ops
from mrflow.plan.lineage import Lineage
from mrflow.plan.logical import frame_functions, nodes
from mrflow.plan.logical.join_builder import merge_schemas
from mrflow.plan.logical_fingerprint import Digests
from mrflow.plan.partitioner import Partitioner
from mrflow.plan.sources import FileListing, FileSource, collect_files
from mrflow.tasks.outputs import TableTarget

_UNPARSED_TYPES = r"\b(Duration|Binary|Map|Null)\b"  # Types that the text formats do not parse.
_DEFAULT_ROW_COUNT_ESTIMATE = 1e6
_ScannerFactory = Callable[["_Scan", list[InputFile], dict[str, Any]], Scanner]


class ScanParquetOptions(ParquetOptions, PolarsScanOptions):
    """The options of `scan_parquet`."""


class ScanCsvOptions(CsvOptions, PolarsCsvOptions):
    """The options of `scan_csv`."""


class ScanJsonlOptions(JsonlOptions, PolarsScanOptions):
    """The options of `scan_jsonl`."""


def scan_parquet(
    paths: Paths,
    *,
    infer_schema: bool = True,
    include_path: bool = False,
    storage_options: StorageOptions = None,
    **options: Unpack[ScanParquetOptions],
) -> Table:
    """Return a table of Parquet files, with the union of their columns.

    If `infer_schema` is false, the columns of `column=value` directories are strings. The other parameters are as for
    `read_parquet`.
    """
    request = _Scan("parquet", flatten_paths(paths), storage_options, include_path, infer_schema)
    return scan_with_polars_options(
        "parquet", partial(request.read_files, _scan_parquet_files, ParquetOptions), dict(options)
    )


def scan_csv(
    paths: Paths,
    *,
    infer_schema: bool = True,
    include_path: bool = False,
    storage_options: StorageOptions = None,
    **options: Unpack[ScanCsvOptions],
) -> Table:
    """Return a table of CSV files, with the union of their columns.

    A column that `types` does not name is Boolean, Int64 or Float64 if all of its values are, and otherwise String. If
    `infer_schema` is false, it is String. The other parameters are as for `read_csv`.
    """
    request = _Scan("csv", flatten_paths(paths), storage_options, include_path, infer_schema)
    return scan_with_polars_options("csv", partial(request.read_files, _scan_csv_files, CsvOptions), dict(options))


def scan_text(
    paths: Paths, *, include_path: bool = False, storage_options: StorageOptions = None, **options: Unpack[TextOptions]
) -> Table:
    """Return a table of text files, with one string column, `line`. The parameters are as for `read_text`."""
    request = _Scan("text", paths, storage_options, include_path)
    return request.create_table(_scan_text_files, build_reader_options(TextOptions, options))


def scan_jsonl(
    paths: Paths,
    *,
    infer_schema: bool = True,
    include_path: bool = False,
    storage_options: StorageOptions = None,
    **options: Unpack[ScanJsonlOptions],
) -> Table:
    """Return a table of JSON Lines files, with the columns in `types`, which may also be an Arrow schema.

    Without `types`, a separate step infers the schema from all of the data. If `infer_schema` is false, the columns of
    `column=value` directories are strings. The other parameters are as for `read_jsonl`.
    """
    request = _Scan("jsonl", flatten_paths(paths), storage_options, include_path, infer_schema)
    return scan_with_polars_options(
        "jsonl", partial(request.read_files, _scan_jsonl_files, JsonlOptions), dict(options)
    )


scan_ndjson = scan_jsonl


def scan(paths: Paths, *, include_path: bool = False, storage_options: StorageOptions = None) -> Table:
    """Return a table of the job outputs at `paths`, in any format. The parameters are as for `read`.

    A table in the `records` format retains its partitioning.
    """
    first, *rest = (_scan_output(path, include_path, storage_options) for path in flatten_paths(paths))
    return first.union(*rest) if rest else first


def _scan_output(path: Any, include_path: bool, storage_options: StorageOptions) -> Table:
    if isinstance(path, InMemoryInput):
        return _create_in_memory_table([path], "records")
    if isinstance(path, TableTarget):
        if include_path:
            raise make_usage_error("include_path does not apply to a Delta or Iceberg table.")
        return cast(Table, path._scan_table())
    (listing,) = create_listings([path], None, False, storage_options)
    if (manifest := listing.manifest) is None:
        raise InputError(
            f"{get_call_site()}: {listing.pattern} has no manifest, so it is not a job's output. "
            "Use scan_text, scan_csv, scan_jsonl or scan_parquet."
        )
    request = _Scan(manifest.format, path, storage_options, include_path, include_ancestor_partitions=False)
    schema = deserialize_polars_schema(manifest.table_schema) if manifest.table_schema else {}
    if schema and not listing.files and manifest.format not in ("text", "tsv", "records"):
        return from_frame(pl.DataFrame(schema=schema))
    if manifest.format == "parquet":
        table = request.create_table(_scan_parquet_files, {})
        # The manifest has the dtypes of partition columns, which directory names cannot represent.
        schema = {name: dtype for name, dtype in schema.items() if dtype != pl.Null}
        return table if schema.items() <= table.collect_schema().items() else table.cast(schema)
    if manifest.format != "records":
        options = get_reader_options(manifest.format, manifest)
        if (
            manifest.format in ("csv", "jsonl")
            and schema
            and not re.search(_UNPARSED_TYPES, str(list(schema.values())))
        ):
            options = options | {"types": schema}
        scan_files = {"text": _scan_text_files, "jsonl": _scan_jsonl_files}.get(manifest.format, _scan_csv_files)
        return request.create_table(scan_files, options)
    if not manifest.table_schema:
        raise make_usage_error(
            f"{listing.pattern} contains Python records, not a table. Use mrflow.read(...).to_table()."
        )
    partition_columns = dict.fromkeys(name for file in listing.files for name in file.typed_partition_columns)
    partition_schema = {name: schema.pop(name) for name in partition_columns}
    scanner = RecordsScanner(
        format="records", file_schema=schema, partition_schema=partition_schema, include_path=include_path
    )
    if not manifest.hash_columns or include_path:
        return request.create_table(lambda request, files, options: scanner, {})
    call_site, partitioner = get_call_site(), Partitioner("hash", manifest.bucket_count, manifest.partition_count)
    buckets = ops.ReadBuckets(
        call=call_site, partitioner=partitioner, files=FileSource([listing], scanner.create_reader())
    )
    row_count = sum(part.record_count for part in manifest.parts)
    hashed_by = tuple(manifest.hash_columns)
    node = nodes.ExistingDataset(
        call=call_site,
        schema=schema,
        operation=buckets,
        total_row_count=row_count,
        hashed_by=hashed_by,
        is_ordered=False,
    )
    return Table(node, Lineage("scan", (manifest.format, tuple(schema.items())), source=buckets.files))


@dataclass(frozen=True)
class _Scan:
    """The arguments of a scan function that do not depend on the format."""

    format: str
    paths: Paths
    storage_options: StorageOptions
    include_path: bool
    infer_schema: bool = True
    include_ancestor_partitions: bool = True

    @cached_property
    def path_list(self) -> list[Any]:
        return flatten_paths(self.paths)

    def read_files(self, create_scanner: _ScannerFactory, option_class: type, **options: Any) -> Table:
        """Return the table for the reader `options`, which may also override `infer_schema` and `include_path`."""
        overrides = {name: options.pop(name) for name in options.keys() & {"infer_schema", "include_path"}}
        if self.format == "jsonl" and hasattr(options.get("types"), "__arrow_c_schema__"):
            options["types"] = to_polars_schema(options["types"])
        return replace(self, **overrides).create_table(create_scanner, build_reader_options(option_class, options))

    def create_table(self, create_scanner: _ScannerFactory, options: dict[str, Any]) -> Table:
        if all(isinstance(path, InMemoryInput) for path in self.path_list):
            return _create_in_memory_table(self.path_list, self.format)
        has_header = expects_header(options) and not options.get("exact")
        listings = create_listings(self.path_list, self.format, has_header, self.storage_options)
        files = collect_files(listings, self.include_ancestor_partitions)
        if not files:
            raise make_usage_error(f"{listings[0].pattern} has no part files, so its schema is unknown.")
        scanner = create_scanner(self, files, options)
        if scanner.include_path and PATH_COLUMN in scanner.file_schema | scanner.partition_schema:
            raise make_usage_error(
                f"include_path adds the column {PATH_COLUMN!r}, but the files already have a column with that name."
            )
        arguments = self.format, scanner.include_path, self.infer_schema, tuple(sorted(scanner.options.items()))
        return create_scan_table(listings, scanner, arguments, self.include_ancestor_partitions)


def create_scan_table(
    listings: list[FileListing],
    scanner: Scanner,
    arguments: object,
    include_ancestor_partitions: bool = False,
    schema_details: Sequence[str] = (),
) -> Table:
    """Return the table that `scanner` reads from `listings`. `arguments` identify the call in fingerprints."""
    source = FileSource(listings, scanner.create_reader(), scanner.include_path, include_ancestor_partitions)
    row_count = scanner.estimate_row_count(source.files)
    node = nodes.Scan(
        call=get_call_site(), schema=scanner.schema, files=source, scanner=scanner, total_row_count=row_count
    )
    # An inferred schema counts as input, not code, so that a new column does not make a sink resend old files.
    schema_digest = compute_shallow_digest(
        [list(scanner.file_schema.items()), list(scanner.partition_schema.items()), *schema_details]
    )
    return Table(node, Lineage("scan", arguments, source=source, data=Digests.from_exact(schema_digest)))


def _scan_parquet_files(scan: _Scan, files: list[InputFile], options: dict[str, Any]) -> Scanner:
    from mrflow.formats.parquet.scanner import ParquetScanner  # Deferred, because pyarrow is slow to import.

    return ParquetScanner.from_files(files, options, scan.include_path).resolve_schema(files, scan.infer_schema)


def _scan_csv_files(scan: _Scan, files: list[InputFile], options: dict[str, Any]) -> Scanner:
    scanner = CsvScanner.from_files(files, options, scan.include_path)
    if scan.infer_schema:
        scanner = scanner.infer_types(files, lambda other: scan.create_table(lambda *_: other, options).collect())
    return scanner.resolve_schema(files, scan.infer_schema)


def _scan_text_files(scan: _Scan, files: list[InputFile], options: dict[str, Any]) -> Scanner:
    schema: Schema = {LINE_COLUMN: pl.String()}
    return TextScanner(format="text", options=options, file_schema=schema, include_path=scan.include_path)


def _scan_jsonl_files(scan: _Scan, files: list[InputFile], options: dict[str, Any]) -> Scanner:
    scanner = JsonlScanner(format="jsonl", options=options, file_schema={}, include_path=scan.include_path)
    reader = scanner.create_reader()
    if "types" in options:
        file_schema: Schema = dict.fromkeys(reader.types, pl.String())
        scanner = replace(scanner, file_schema=file_schema, declared_types=dict(reader.types))
    else:
        text_options = {name: options[name] for name in options.keys() & TextOptions.__annotations__}
        lines = read_text(scan.path_list, storage_options=scan.storage_options, **text_options)
        if not (schema := merge_json_schemas(lines.map_partitions(infer_json_schemas).collect())):
            next(reader.read(Split(files[0]), IGNORE_BAD_RECORDS), None)  # It raises for a JSON array.
            raise make_usage_error("there are no records that are JSON objects, so the schema is unknown. Pass types=.")
        scanner = replace(scanner, file_schema=schema)
    return scanner.resolve_schema(files, scan.infer_schema)


def _create_in_memory_table(inputs: list[InMemoryInput], format: str) -> Table:
    def to_frame(records: Any) -> pl.DataFrame:
        if not isinstance(records, list):
            return to_polars_frame(records)
        return pl.Series(LINE_COLUMN, records, pl.String).to_frame() if format == "text" else pl.DataFrame(records)

    return from_frame(pl.concat([to_frame(test_input.records) for test_input in inputs]))


def from_frame(frame: Any, partitions: int | None = None) -> Table:
    """Return a table of `frame`, a Polars, pandas or Arrow frame in the driver.

    `partitions` defaults to one partition per 8 MiB of data.
    """
    return Table(*build_frame_source(frame, partitions))


def convert_dataset(dataset: Dataset[Any], schema: Any) -> Table:
    """Implement `Dataset.to_table`."""
    if schema is None:
        dataset = Dataset[Any](dataset._operation).persist()
        dtypes = _infer_schema(dataset)
    else:
        dtypes = to_polars_schema(schema)
    node = build_records_node(dataset, partial(build_frame, schema=dtypes), dtypes, _DEFAULT_ROW_COUNT_ESTIMATE)
    return Table(node, Lineage("to_table", tuple(dtypes.items()), (dataset._operation,)))


def _infer_schema(dataset: Dataset[Any]) -> Schema:
    try:
        schema = merge_schemas(dataset.map_partitions(frame_functions.infer_record_schemas).collect())
    except pl.exceptions.PolarsError as error:
        reason = str(error).splitlines()[0]
        raise make_usage_error(f"the records have incompatible types ({reason}). Pass schema=.") from None
    if not schema:
        raise make_usage_error("there are no records, so the schema cannot be inferred. Pass schema=.")
    return schema
