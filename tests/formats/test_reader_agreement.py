"""Seeded random files, which every reader must read as their source values and every writer must encode alike."""

import datetime as dt
import json
import random
import uuid
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import fsspec
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

import mrflow
from tests.helpers import read_part_files, write_file

ZONE = ZoneInfo("Europe/Berlin")
LEVELS = ["low", "high", "NA"]
TEXTS = [
    "",
    " ",
    " a ",
    "NA",
    "null",
    "007",
    '"',
    '""',
    'a,"",b',
    "a;b\tc",
    "a\nb",
    "a\r\nb",
    "\r",
    "é😀",
    "\\",
    "\u2028",
]
FLOATS = [0.0, -0.0, 0.1, 1e-5, 1.5e-7, 1e15, 1e16, 1.2345e22, 5e-324, 1.7976931348623157e308]
SETTINGS = [
    {"memory": "256MB", "split_size": "64MB"},
    {"memory": "32kB", "split_size": "3kB"},
    {"memory": "200kB", "split_size": "7kB"},
]


def make_datetime(rng):
    return dt.datetime(1969, 12, 31) + dt.timedelta(seconds=rng.randrange(10**9), microseconds=rng.choice([0, 1, 5000]))


def make_zoned_datetime(rng):
    """Return a time near the end of daylight saving time, when local times repeat."""
    return (dt.datetime(2024, 10, 27, tzinfo=dt.UTC) + dt.timedelta(minutes=rng.randint(-60, 180))).astimezone(ZONE)


GENERATORS = {
    pl.Int64(): lambda rng: rng.choice([0, -(2**63), 2**63 - 1, 2**53 + 1, rng.randint(-999, 999)]),
    pl.UInt64(): lambda rng: rng.choice([0, 2**64 - 1]),
    pl.Int8(): lambda rng: rng.randint(-128, 127),
    pl.Float64(): lambda rng: rng.choice([*FLOATS, rng.random(), rng.uniform(-1e6, 1e6)]),
    pl.Boolean(): lambda rng: rng.random() < 0.5,
    pl.String(): lambda rng: rng.choice(TEXTS) * rng.randint(1, 2),
    pl.Enum(LEVELS): lambda rng: rng.choice(LEVELS),
    pl.Decimal(38, 18): lambda rng: Decimal(f"{rng.choice([0, 1, rng.randint(-(10**37), 10**37)])}E-18"),
    pl.Decimal(9, 2): lambda rng: Decimal(rng.randint(-(10**8), 10**8)).scaleb(-2),
    pl.Date(): lambda rng: dt.date.fromordinal(rng.choice([1, dt.date.max.toordinal(), rng.randint(1, 10**6)])),
    pl.Time(): lambda rng: make_datetime(rng).time(),
    pl.Datetime("us"): make_datetime,
    pl.Datetime("us", ZONE.key): make_zoned_datetime,
}


def make_type(rng, depth):
    if depth and rng.random() < 0.5:
        if rng.random() < 0.5:
            return pl.List(make_type(rng, depth - 1))
        return pl.Struct({name: make_type(rng, depth - 1) for name in "xy"})
    return rng.choice(list(GENERATORS))


def make_value(rng, dtype):
    if rng.random() < 0.15:
        return None
    if isinstance(dtype, pl.List):
        return [make_value(rng, dtype.inner) for _ in range(rng.randint(0, 3))]
    if isinstance(dtype, pl.Struct):
        return {field.name: make_value(rng, field.dtype) for field in dtype.fields}
    return GENERATORS[dtype](rng)


def make_records(rng, depth, row_count):
    """Return a schema and records. Every record has an `id`, so no CSV row is blank."""
    schema = {"text": pl.String()} | {f"c{index}": make_type(rng, depth) for index in range(5)}
    records = [{"id": index} | {name: make_value(rng, schema[name]) for name in schema} for index in range(row_count)]
    return {"id": pl.Int64()} | schema, records


def normalize_value(value):
    """Return `value` in a form whose `==` also compares types, the sign of zero and UTC offsets."""
    if isinstance(value, dict):
        return {name: normalize_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(normalize_value, value))
    if isinstance(value, dt.datetime):
        return "datetime", value.isoformat()
    return type(value).__name__, value if isinstance(value, Decimal) else repr(value)


def build_frame(records, schema):
    arrow_schema = pl.DataFrame(schema=schema).to_arrow(compat_level=pl.CompatLevel.oldest()).schema
    return pl.DataFrame(pa.Table.from_pylist(records, arrow_schema)).cast(schema)


def encode_json(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{name}": {encode_json(item)}' for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(encode_json, value)) + "]"
    if isinstance(value, Decimal):
        return f"{value:f}"
    return json.dumps(value, default=lambda time: time.isoformat(), ensure_ascii=False)


def encode_csv_field(rng, value):
    if value is None:
        return ""
    text = f"{value:f}" if isinstance(value, Decimal) else str(value)
    needs_quotes = not text or set(text) & set(',"\r\n') or rng.random() < 0.1
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def write_text_file(rng, format, records, bad_row_count):
    """Write `records` and `bad_row_count` malformed rows to the file `in`, without using mrflow's encoders."""
    if format == "csv":
        header = [",".join(records[0])]
        lines = [",".join(encode_csv_field(rng, value) for value in record.values()) for record in records]
        bad_lines = ["1,2", "x" + "," * (len(records[0]) - 1), "1" + ",1" * 20]
    else:
        header, lines, bad_lines = [], list(map(encode_json, records)), ['{"id": ', '{"id": "x"}', '{"id": 1.5}']
    for line in bad_lines[:bad_row_count]:
        lines.insert(rng.randint(1, len(lines)), line)
    newline = rng.choice(["\n", "\r\n"])
    write_file("in", newline.join(header + lines) + rng.choice(["", newline]))


@pytest.fixture
def copy_to_memory():
    """Yield a function that copies a local file to the memory:// file system and returns its URL."""
    filesystem, directory = fsspec.filesystem("memory"), f"/{uuid.uuid4().hex}"

    def copy_file(path):
        filesystem.pipe_file(f"{directory}/{path}", Path(path).read_bytes())
        return f"memory://{directory}/{path}"

    filesystem.mkdir(directory)
    yield copy_file
    filesystem.rm(directory, recursive=True)


def iter_configurations(rng, settings, copy_to_memory):
    """Apply each item of SETTINGS in turn, and yield the local path or the memory:// URL of the file `in`."""
    paths = ["in", copy_to_memory("in")]
    for values, path in zip(SETTINGS, rng.sample([*paths, rng.choice(paths)], 3), strict=True):
        settings(**values)
        yield path


@pytest.mark.parametrize("seed", range(3, 5))
@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_readers_return_source_values(settings, copy_to_memory, format, seed):
    rng = random.Random(f"{format}{seed}")
    schema, records = make_records(rng, 0 if format == "csv" else 2, rng.choice([40, 80]))
    options, bad_row_count = {"types": schema}, 3 * (seed % 2)
    if format == "parquet":
        build_frame(records, schema).write_parquet("in", row_group_size=25)
        options = {}
    else:
        write_text_file(rng, format, records, bad_row_count)
    settings(retries=0, max_bad_records=bad_row_count)
    expected_rows = expected_records = normalize_value(records)
    if format == "csv":  # `read_csv` does not distinguish a quoted empty field from an unquoted one.
        expected_records = normalize_value(
            [{name: None if value == "" else value for name, value in record.items()} for record in records]
        )
    for path in iter_configurations(rng, settings, copy_to_memory):
        frame = getattr(mrflow, f"scan_{format}")(path, **options).collect()
        assert frame.schema == schema
        assert normalize_value(frame.to_dicts()) == expected_rows
        assert normalize_value(getattr(mrflow, f"read_{format}")(path, **options).collect()) == expected_records


@pytest.mark.parametrize(("format", "zone"), [("csv", ZONE.key), ("jsonl", None), ("parquet", ZONE.key)])
def test_nanoseconds_are_exact_except_that_datasets_refuse_them_in_text(settings, copy_to_memory, format, zone):
    rng = random.Random(format)
    nanoseconds = [rng.randint(-(10**18), 4 * 10**18) | 1 for _ in range(100)]
    expected = pl.DataFrame({"time": nanoseconds}).cast(pl.Datetime("ns", zone)).with_row_index("id")
    if format != "csv":
        expected = expected.with_columns(nested=pl.concat_list(pl.struct("time")))
    getattr(expected, "write_ndjson" if format == "jsonl" else f"write_{format}")("in")
    options = {} if format == "parquet" else {"types": dict(expected.schema)}
    settings(retries=0)
    for path in iter_configurations(rng, settings, copy_to_memory):
        assert_frame_equal(getattr(mrflow, f"scan_{format}")(path, **options).collect(), expected)
    dataset = getattr(mrflow, f"read_{format}")("in", **options)
    if format == "parquet":
        actual = [(record["time"].value, record["nested"][0]["time"].value) for record in dataset.collect()]
        assert actual == list(zip(nanoseconds, nanoseconds, strict=True))
    else:
        with pytest.raises(mrflow.MrflowError, match="'time'"):
            dataset.collect()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("format", ["csv", "tsv", "jsonl"])
def test_dataset_and_table_write_same_bytes(settings, format, seed):
    rng = random.Random(f"write{format}{seed}")
    schema, records = make_records(rng, 2 if format == "jsonl" else 0, 60)
    if seed % 2:  # Without `id` and `text`, some rows are entirely null.
        schema = {name: schema[name] for name in ("c0", "c1")}
        records = [{name: record[name] for name in schema} for record in records]
    settings(retries=0)
    mrflow.from_frame(build_frame(records, schema), 1).write(mrflow.DatasetTarget("table", format))
    rows = [tuple(record.values()) for record in records] if format == "tsv" else records
    mrflow.from_sequence(rows, 1).write(mrflow.DatasetTarget("dataset", format))
    (table_bytes,), (dataset_bytes,) = read_part_files("table").values(), read_part_files("dataset").values()
    assert table_bytes.split(b"\n") == dataset_bytes.split(b"\n")


def test_csv_inference_is_independent_of_file_size(settings):
    columns = {  # Each column's usual field, its last field, and its type.
        "integer": ("12", "-9", pl.Int64),
        "quoted": ("12", '"13"', pl.Int64),
        "padded": ("12", " 13 ", pl.Int64),
        "marker": ("12", "NA", pl.Int64),
        "quoted_empty": ("12", '""', pl.Int64),
        "late_integer": ("", "5", pl.Int64),
        "late_float": ("12", "0.5", pl.Float64),
        "exponent": ("0.5", "1e-7", pl.Float64),
        "infinity": ("0.5", "-inf", pl.Float64),
        "boolean": ("true", "FALSE", pl.Boolean),
        "leading_zero": ("12", "012", pl.String),
        "long_integer": ("12", "9223372036854775808", pl.String),
        "inexact_integer": ("0.5", "9007199254740993", pl.String),
        "late_text": ("12", "twelve", pl.String),
        "line_break": ("12", '"13\n"', pl.String),
        "other_digits": ("12", "١٢", pl.String),
        "boolean_and_integer": ("true", "1", pl.String),
        "empty": ("", "", pl.String),
        "marker_only": ("NA", "", pl.String),
        "date": ("2024-01-01", "2024-01-02", pl.String),
    }
    usual_row, last_row = (",".join(column[index] for column in columns.values()) + "\n" for index in (0, 1))
    settings(retries=0, split_size="200kB")
    frames = []
    for name, row_count in ("small.csv", 2), ("large.csv", (400 << 10) // len(usual_row)):
        path = write_file(name, ",".join(columns) + "\n" + usual_row * row_count + last_row)
        frames.append(mrflow.scan_csv(path).collect().tail(2))
        assert dict(frames[-1].schema) == {name: column[2] for name, column in columns.items()}
    assert_frame_equal(*frames)
