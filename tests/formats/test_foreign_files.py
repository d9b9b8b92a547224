"""Files that other libraries write are read exactly, or refused with the column's name."""

import datetime as dt
import uuid
from decimal import Decimal
from zoneinfo import ZoneInfo

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

import mrflow

DATE, TIME, NAIVE = dt.date(2024, 2, 29), dt.time(1, 2, 3), dt.datetime(2024, 2, 29, 1, 2, 3)
ZONED, DURATION = NAIVE.replace(tzinfo=ZoneInfo("Asia/Tokyo")), dt.timedelta(days=-2, seconds=3)
UUID, FEE, LONG_DECIMAL = uuid.UUID(int=2**127 + 5), Decimal("-1.25"), Decimal("1" * 28 + "." + "2" * 10)
INTEGERS = {f"int{bits}": -(2 ** (bits - 1)) for bits in (8, 16, 32, 64)} | {
    f"uint{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)
}

# Each case is (type, value) or, if a Table's value differs from a Dataset's, (type, value, table value).
POLARS_CASES = {name: (getattr(pl, name.title().replace("Ui", "UI")), value) for name, value in INTEGERS.items()} | {
    **{f"datetime_{unit}": (pl.Datetime(unit, "Asia/Tokyo"), ZONED) for unit in ("ms", "us", "ns")},
    **{f"duration_{unit}": (pl.Duration(unit), DURATION) for unit in ("ms", "us", "ns")},
    **{f"float{bits}": (getattr(pl, f"Float{bits}"), 1.5) for bits in (16, 32, 64)},
    "int128": (pl.Int128, 2**100),
    "uint128": (pl.UInt128, 2**100),
    "boolean": (pl.Boolean, True),
    "string": (pl.String, "é"),
    "binary": (pl.Binary, b"\xff"),
    "decimal": (pl.Decimal(38, 10), LONG_DECIMAL),
    "date": (pl.Date, DATE),
    "time": (pl.Time, TIME),
    "null": (pl.Null, None),
    "categorical": (pl.Categorical, "a"),
    "enum": (pl.Enum(["b", "a;", ""]), "a;"),
    "enum_list": (pl.List(pl.Enum(["b", "a"])), ["a", None]),
    "enum_struct": (pl.Struct({"x": pl.Enum(["b", "a"])}), {"x": "a"}),
    "array": (pl.Array(pl.Int8, 2), [1, None]),
    "matrix": (pl.Array(pl.Int8, (2, 1)), [[1], [2]]),
    "list_struct": (pl.List(pl.Struct({"x": pl.Binary})), [{"x": b"a"}, None]),
    "map": (pl.Map(pl.String, pl.Int64), {"a": 1}),
}
ARROW_CASES = {name: (pa.type_for_alias(name), value) for name, value in INTEGERS.items()} | {
    **{f"timestamp_{unit}": (pa.timestamp(unit), NAIVE) for unit in ("s", "ms", "us", "ns")},
    **{f"duration_{unit}": (pa.duration(unit), DURATION) for unit in ("s", "ms", "us", "ns")},
    **{name: (pa.type_for_alias(name), TIME) for name in ("time32[s]", "time32[ms]", "time64[us]", "time64[ns]")},
    **{name: (pa.type_for_alias(name), 1.5) for name in ("float16", "float32", "float64")},
    **{name: (pa.type_for_alias(name), DATE) for name in ("date32", "date64")},
    **{name: (getattr(pa, name)(), "é") for name in ("string", "large_string", "string_view", "json_")},
    **{name: (getattr(pa, name)(), b"\xff") for name in ("binary", "large_binary", "binary_view")},
    **{f"decimal{bits}": (getattr(pa, f"decimal{bits}")(5, 2), FEE) for bits in (32, 64, 128, 256)},
    **{
        name: (getattr(pa, name)(pa.int8()), [1, None])
        for name in ("list_", "large_list", "list_view", "large_list_view")
    },
    "wide_decimal": (pa.decimal256(60, 2), Decimal("1" * 50)),
    "fixed_offset": (pa.timestamp("us", "+05:30"), ZONED),
    "fixed_offset_list": (pa.list_(pa.timestamp("us", "-03:00")), [ZONED]),
    "fixed_binary": (pa.binary(2), b"ab"),
    "fixed_list": (pa.list_(pa.int8(), 2), [1, 2]),
    "null": (pa.null(), None),
    "null_list": (pa.list_(pa.null()), [None]),
    "string_dictionary": (pa.dictionary(pa.int8(), pa.string(), ordered=True), "a"),
    "binary_dictionary": (pa.dictionary(pa.int8(), pa.binary()), b"\xff"),
    "integer_dictionary": (pa.dictionary(pa.int8(), pa.int64()), 7),
    "map": (pa.map_(pa.string(), pa.int8()), {"a": 1}),
    "struct": (pa.struct({"": pa.int8(), "a.b": pa.list_(pa.string())}), {"": 1, "a.b": ["x"]}),
    "uuid": (pa.uuid(), UUID, UUID.bytes),
    "tensor": (pa.fixed_shape_tensor(pa.int8(), [2]), [1, 2]),
}
# Each case has an SQL expression instead of a type.
DUCKDB_CASES = {
    name: (f"'{value}'::{dtype}", value)
    for (name, value), dtype in zip(
        INTEGERS.items(), "tinyint smallint integer bigint utinyint usmallint uinteger ubigint".split(), strict=True
    )
} | {
    **{name: (f"'{NAIVE}'::{name}", NAIVE) for name in ("timestamp_s", "timestamp_ms", "timestamp", "timestamp_ns")},
    **{name: (f"1.5::{name}", 1.5) for name in ("float", "double")},
    **{f"decimal{precision}": (f"{FEE}::decimal({precision}, 2)", FEE) for precision in (4, 9, 18, 38)},
    "hugeint": ("5::hugeint", 5),
    "boolean": ("true", True),
    "varchar": ("'é'", "é"),
    "blob": (r"'\xFF'::blob", b"\xff"),
    "bit": ("'101'::bit", "101"),
    "date": (f"date '{DATE}'", DATE),
    "infinite_date": ("date 'infinity'", None),
    "infinite_timestamp": ("timestamp 'infinity'", None),
    "time": (f"time '{TIME}'", TIME),
    "end_of_day": ("time '24:00:00'", None),
    "time_ns": ("'01:02:03.000000004'::time_ns", None),
    "timetz": (f"timetz '{TIME}+00'", TIME),
    "timestamptz": (f"timestamptz '{ZONED}'", ZONED),
    "interval": ("interval 1 month", None),
    "interval_list": ("[interval 1 day]", None),
    "uuid": (f"uuid '{UUID}'", UUID, UUID.bytes),
    "uuid_list": (f"[uuid '{UUID}']", [UUID], [UUID.bytes]),
    "json": ("'[1]'::json", "[1]"),
    "json_struct": ("{'x': '[1]'::json}", {"x": "[1]"}),
    "enum": ("'a'::enum('b', 'a')", "a"),
    "list": ("[1, 2]", [1, 2]),
    "nullable_array": ("[1, 2]::int[2]", None),  # pyarrow cannot decode it if a row is null.
    "list_struct": ("[{'x': [1]}, null]", [{"x": [1]}, None]),
    "map": ("map {1: 'a'}", {1: "a"}),
    "list_key_map": ("map {[1]: 'a'}", None),
    "variant": ("5::variant", None),
}
PANDAS_CASES = {name: (name.title().replace("Ui", "UI"), value) for name, value in INTEGERS.items()} | {
    **{f"datetime_{unit}": (f"datetime64[{unit}, Asia/Tokyo]", ZONED) for unit in ("s", "ms", "us", "ns")},
    **{f"timedelta_{unit}": (f"timedelta64[{unit}]", DURATION) for unit in ("s", "ms", "us", "ns")},
    **{name: (name, 1.5) for name in ("float16", "float32", "float64", "Float64")},
    **{name: (name, "é") for name in ("str", "string", "category", "object")},
    **{type(value).__name__: (object, value) for value in (DATE, TIME, FEE, b"\xff", [1], {"x": 1})},
    "boolean": ("boolean", True),
    "integer_category": ("category", 7),
    "period": ("period[M]", pd.Period("2024-02")),
    "interval": ("interval[float64]", {"left": 0.5, "right": 1.5}),
}
CASES = {"polars": POLARS_CASES, "pyarrow": ARROW_CASES, "duckdb": DUCKDB_CASES, "pandas": PANDAS_CASES}

REJECTED_BY_BOTH = {
    "polars-int128",
    "polars-uint128",
    "duckdb-interval",
    "duckdb-interval_list",
    "duckdb-variant",
    "duckdb-end_of_day",
    "duckdb-nullable_array",
    "pandas-period",
}
REJECTED = {
    "read_parquet": REJECTED_BY_BOTH
    | {"duckdb-infinite_date", "duckdb-infinite_timestamp", "duckdb-time_ns", "duckdb-list_key_map"},
    "scan_parquet": REJECTED_BY_BOTH | {"pyarrow-wide_decimal"},
}
# Python has no equivalent of these values, so a Table is compared with Polars' own reader.
TABLE_ONLY = {"duckdb-infinite_date", "duckdb-infinite_timestamp", "duckdb-time_ns", "duckdb-list_key_map"}


def write_cases(library, names):
    """Write in.parquet with `library`. Each case in `names` is a column of its value and a null."""
    cases = {name: CASES[library][name][:2] for name in names}
    if library == "polars":
        pl.DataFrame([pl.Series(name, [value, None], dtype) for name, (dtype, value) in cases.items()]).write_parquet(
            "in.parquet"
        )
    elif library == "pyarrow":
        pq.write_table(
            pa.table({name: pa.array([value, None], dtype) for name, (dtype, value) in cases.items()}), "in.parquet"
        )
    elif library == "duckdb":
        columns = ", ".join(f'unnest([{expression}, null]) as "{name}"' for name, (expression, _) in cases.items())
        duckdb.sql(f"copy (select {columns}) to 'in.parquet'")
    else:
        frame = pd.DataFrame(
            {
                name: pd.Series([pd.Interval(**value) if name == "interval" else value, None], dtype=dtype)
                for name, (dtype, value) in cases.items()
            }
        )
        frame.to_parquet("in.parquet")


@pytest.mark.parametrize("reader", REJECTED)
@pytest.mark.parametrize("library", CASES)
def test_parquet_types_are_read_exactly(settings, library, reader):
    cases = {name: case for name, case in CASES[library].items() if f"{library}-{name}" not in REJECTED[reader]}
    write_cases(library, cases)
    settings(retries=0)
    actual = getattr(mrflow, reader)("in.parquet").collect()
    if reader == "scan_parquet":
        if names := [name for name in cases if library == "polars" or f"{library}-{name}" in TABLE_ONLY]:
            assert_frame_equal(actual[names], pl.read_parquet("in.parquet", columns=names), check_exact=True)
        cases = {name: case for name, case in cases.items() if f"{library}-{name}" not in TABLE_ONLY}
        actual = actual[list(cases)].to_dicts()
    expected = {name: case[-1 if reader == "scan_parquet" else 1] for name, case in cases.items()}
    assert actual == [expected, dict.fromkeys(cases)]


@pytest.mark.parametrize(
    ("reader", "case"), [(reader, case) for reader in REJECTED for case in sorted(REJECTED[reader])]
)
def test_unsupported_parquet_type_is_refused_by_name(settings, reader, case):
    library, name = case.split("-")
    write_cases(library, [name])
    settings(retries=0)
    with pytest.raises(mrflow.MrflowError, match=f"'{name}'") as exc_info:
        getattr(mrflow, reader)("in.parquet").collect()
    assert "Traceback" not in str(exc_info.value)


TEXT_FRAME = pl.DataFrame(
    {
        "integer": [-(2**63), 1, None],
        "float": [0.1, 1e-7, None],
        "boolean": [True, False, None],
        "string": ['a,"b"\n', "é\\", None],
        "decimal": [FEE, Decimal("1234567890123456.78"), None],
        "date": [DATE, dt.date(1, 1, 1), None],
        "time": [TIME, TIME.replace(microsecond=5), None],
        "datetime": [NAIVE, NAIVE.replace(microsecond=5), None],
        "zoned": [ZONED, ZONED, None],
        "id": [1, 2, 3],
    }
)


def write_with_duckdb(path, format):
    duckdb.from_arrow(TEXT_FRAME.to_arrow()).query("frame", f"copy frame to '{path}' (format {format})")


def convert_to_pandas():
    return TEXT_FRAME.to_pandas(use_pyarrow_extension_array=True)


TEXT_WRITERS = {
    "polars-csv": TEXT_FRAME.write_csv,
    "polars-jsonl": TEXT_FRAME.write_ndjson,
    "pyarrow-csv": lambda path: pyarrow.csv.write_csv(TEXT_FRAME.to_arrow(), path),
    "duckdb-csv": lambda path: write_with_duckdb(path, "csv"),
    "duckdb-jsonl": lambda path: write_with_duckdb(path, "json"),
    "pandas-csv": lambda path: convert_to_pandas().to_csv(path, index=False),
    "pandas-jsonl": lambda path: (
        pd.DataFrame(TEXT_FRAME.to_dicts(), dtype=object)
        .astype({"date": "string", "decimal": "string"})
        .to_json(path, orient="records", lines=True, date_format="iso", date_unit="us")
    ),
}


@pytest.mark.parametrize("case", TEXT_WRITERS)
def test_text_file_is_read_exactly_with_declared_types(settings, case):
    TEXT_WRITERS[case]("in")
    settings(retries=0)
    format, types = case.split("-")[1], dict(TEXT_FRAME.schema)
    assert_frame_equal(getattr(mrflow, f"scan_{format}")("in", types=types).collect(), TEXT_FRAME, check_exact=True)
    assert getattr(mrflow, f"read_{format}")("in", types=types).collect() == TEXT_FRAME.to_dicts()
