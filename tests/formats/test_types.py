"""Column types: declared, propagated from the source, or inferred from the Python type."""

import datetime as dt
import json
import random
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import duckdb
import luigi
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mrflow
from tests.helpers import (
    build_and_get_error,
    build_and_read,
    build_task,
    make_job,
    read_part_files,
    write_dataset,
    write_file,
)

UTC = dt.UTC
SCALAR_DTYPES = [
    (pa.bool_(), [True, False]),
    (pa.int8(), [-128, 5]),
    (pa.int32(), [7, -(2**31)]),
    (pa.int64(), [2**62, 0]),
    (pa.uint16(), [65535]),
    (pa.uint64(), [2**63 + 5, 1]),
    (pa.float32(), [0.5, float("inf")]),
    (pa.float64(), [0.1, -1e300]),
    (pa.string(), ["", "é"]),
    (pa.large_string(), ["a"]),
    (pa.binary(), [b"", b"\xff"]),
    (pa.binary(2), [b"ab"]),
    (pa.decimal128(15, 2), [Decimal("19.99"), Decimal("-0.50")]),
    (pa.decimal128(38, 0), [Decimal(10**37)]),
    (pa.date32(), [dt.date(1, 1, 1), dt.date(2026, 11, 2)]),
    (pa.time32("ms"), [dt.time(1, 2, 3, 4000)]),
    (pa.time64("us"), [dt.time(23, 59, 59, 999999)]),
    (pa.timestamp("ms"), [dt.datetime(9999, 1, 2, 3, 4, 5, 6000)]),
    (pa.timestamp("us", "Europe/Oslo"), [dt.datetime(2026, 10, 25, 1, 30, tzinfo=UTC)]),
    (pa.timestamp("ns", "UTC"), [pd.Timestamp("2026-01-02 03:04:05.000000007", tz="UTC")]),
    (pa.duration("s"), [dt.timedelta(days=-3)]),
    (pa.duration("us"), [dt.timedelta(microseconds=1)]),
]
TOP_LEVEL_ONLY_DTYPES = [
    (pa.dictionary(pa.int32(), pa.string()), ["x", "y"]),
    (pa.uuid(), [uuid.UUID(int=7).bytes]),
    (pa.null(), [None]),
]


def make_random_column(rng, depth):
    """Return a random Arrow dtype nested at most `depth` levels, and a function that generates a value of it."""
    shape = rng.choice(["leaf", "leaf", "list", "struct", "map"]) if depth else "leaf"
    if shape == "leaf":
        dtype, values = rng.choice(SCALAR_DTYPES + TOP_LEVEL_ONLY_DTYPES * (depth == 2))
        return dtype, lambda: rng.choice([*values, None])
    (dtype, make_value), (other_dtype, make_other_value) = (
        make_random_column(rng, depth - 1),
        make_random_column(rng, depth - 1),
    )
    dtype, make_nested_value = {
        "list": (pa.list_(dtype), lambda: [make_value() for _ in range(rng.randrange(3))]),
        "struct": (pa.struct({"a": dtype, "b": other_dtype}), lambda: {"a": make_value(), "b": make_other_value()}),
        "map": (
            pa.map_(pa.string(), dtype),
            lambda: [(key, make_value()) for key in rng.sample("xyz", rng.randrange(3))],
        ),
    }[shape]
    return dtype, lambda: make_nested_value() if rng.random() < 0.8 else None


@pytest.mark.parametrize("read", [mrflow.read_parquet, mrflow.scan_parquet])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_parquet_copy_preserves_values_and_dtypes(read, seed, settings):
    rng = random.Random(seed)
    for iteration in range(8):
        row_count, columns = rng.choice([0, 1, 9]), [make_random_column(rng, 2) for _ in range(5)]
        table = pa.table(
            {
                f"c{index}": pa.array([make_value() for _ in range(row_count)], dtype)
                for index, (dtype, make_value) in enumerate(columns)
            }
        )
        pq.write_table(table, source := f"{iteration}.parquet", row_group_size=2)
        settings(split_size=Path(source).stat().st_size // rng.randrange(1, 5) + 1)
        build_task(make_job(lambda source=source: read(source), f"out{iteration}", "parquet"))
        original, copies = (
            pq.read_table(source),
            [pq.read_table(part) for part in sorted(Path(f"out{iteration}").glob("part-*"))],
        )
        assert all(copy.schema == original.schema for copy in copies), original.schema
        assert pa.concat_tables(copies).to_pylist() == original.to_pylist()


def read_output_dtypes(directory="out"):
    """Return the dtype of each column in the Parquet parts under `directory`, which must share one schema."""
    (schema,) = {pq.read_schema(part) for part in Path(directory).glob("**/part-*")}
    return dict(zip(schema.names, map(str, schema.types), strict=True))


@pytest.mark.parametrize(
    "apply_operations",
    [
        lambda dataset: dataset.filter(lambda row: False),
        lambda dataset: dataset.sort_by(lambda row: row["n"]).repartition(3).persist().coalesce(1),
        lambda dataset: dataset.union(dataset).sample(False, 0.5).zip_with_index().keys(),
        lambda dataset: dataset.key_by(lambda row: row["n"]).subtract_by_key(mrflow.from_sequence([(1, 1)])).values(),
    ],
)
def test_unmodified_records_preserve_source_dtypes(apply_operations):
    pq.write_table(pa.table({"n": pa.array([1, 2], pa.int32()), "note": pa.nulls(2, pa.string())}), "in.parquet")
    build_task(make_job(lambda: apply_operations(mrflow.read_parquet("in.parquet")), format="parquet"))
    assert read_output_dtypes() == {"n": "int32", "note": "string"}


def test_csv_source_dtypes_propagate_to_empty_output():
    write_file("in.csv", "n,note\n")
    build_task(make_job(lambda: mrflow.read_csv("in.csv", types={"n": int | None}), format="parquet"))
    assert read_output_dtypes() == {"n": "int64", "note": "string"}


def test_daily_outputs_have_compatible_schemas_regardless_of_values():
    amounts_by_day = {"mon": [Decimal(10), Decimal(20)], "tue": [Decimal("0.49"), Decimal("19.99")], "empty": []}
    for day, amounts in amounts_by_day.items():
        write_dataset([{"amount": amount} for amount in amounts], "parquet", path=f"out/{day}")
    assert read_output_dtypes() == {"amount": "decimal128(38, 18)"} and not list(Path("out/empty").glob("part-*"))
    assert duckdb.sql("select sum(amount) from 'out/*/*.parquet'").fetchall() == [(Decimal("50.48"),)]
    assert pl.read_parquet("out/*/*.parquet")["amount"].sum() == pd.read_parquet("out")["amount"].sum()
    assert mrflow.read("out/empty").collect() == [] and mrflow.read_parquet("out").count() == 4


@pytest.mark.parametrize("partitions", [1, 2])
@pytest.mark.parametrize(
    ("values", "dtype", "converted_values"),
    [
        ([10, 10.5], "double", [10.0, 10.5]),
        ([Decimal(1) / 3, Decimal(50)], "decimal128(30, 28)", None),
        ([float("nan"), "a"], "string", [None, "a"]),
        ([pd.NaT, pd.Timestamp("2026-01-02")], "timestamp[us]", [None, dt.datetime(2026, 1, 2)]),
        ([{3, 1}, np.array([2])], "list<element: int64>", [[1, 3], [2]]),
        ([luigi.freezing.FrozenOrderedDict(a=1), None], "struct<a: int64>", [{"a": 1}, None]),
    ],
)
def test_each_python_type_maps_to_one_dtype(values, dtype, converted_values, partitions):
    target = write_dataset([{"v": value} for value in values], "parquet", partitions)
    assert read_output_dtypes() == {"v": dtype} and [row["v"] for row in target.read()] == (converted_values or values)


def test_pandas_missing_values_are_written_as_empty_csv_fields():
    frame = pd.DataFrame({"s": ["a", None], "t": pd.to_datetime([None, "2026-01-02"])})
    rows = list(write_dataset(frame.to_dict("records"), "csv").read())
    assert rows == [{"s": "a", "t": ""}, {"s": "", "t": "2026-01-02 00:00:00"}]


def test_jsonl_writer_accepts_types_that_readers_return():
    @dataclass
    class Point:
        x: int

    row = {
        "d": dt.date(2026, 1, 2),
        "t": dt.datetime(2026, 1, 2, 3, tzinfo=UTC),
        "n": Decimal("0.10000000000000000001"),
    }
    row |= {"u": uuid.UUID(int=1), "p": Point(1), "s": {"b", "a"}, "v": np.array([0.5])}
    write_dataset([row], "jsonl", 1)
    assert json.loads(read_part_files("out")["part-00000.jsonl"], parse_float=Decimal) == {
        "d": "2026-01-02",
        "t": "2026-01-02T03:00:00+00:00",
        "n": row["n"],
        "u": str(row["u"]),
        "p": {"x": 1},
        "s": ["a", "b"],
        "v": [Decimal("0.5")],
    }


SCHEMA = {"id": pl.Int32, "price": pl.Decimal(9, 2), "note": str | None}


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("parquet", {"id": 1, "price": Decimal("2.50"), "note": None}),
        ("csv", {"id": "1", "price": "2.50", "note": ""}),
    ],
)
def test_every_part_has_declared_schema(format, expected, as_table):
    def flow():
        dataset = mrflow.from_sequence([{"price": 2.5, "id": 1.0}], 3)
        return dataset.to_table({"price": float, "id": float}) if as_table else dataset

    (row,) = build_and_read(make_job(flow, format=format, schema=SCHEMA))
    assert list(row.items()) == list(expected.items()) and len(read_part_files("out")) == 3
    for part in read_part_files("out"):
        assert duckdb.sql(f"select * from 'out/{part}'").columns == list(SCHEMA)


def test_schema_applies_to_tuples_and_partition_columns():
    target = write_dataset([(1.0, 2)], "jsonl", schema={"k": int, "v": float}, partition_by="k")
    assert read_part_files("out") == {"k=1/part-00000.jsonl": b'{"v":2.0}\n'} and list(target.read()) == [
        {"v": 2.0, "k": 1}
    ]


@pytest.mark.parametrize("format", ["parquet", "csv", "jsonl"])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (int, 1.5),
        (int, True),
        (pl.Int8, 300),
        (float, 2**53 + 1),
        (pl.Float32, 1e300),
        (pl.Decimal(5, 2), Decimal("0.125")),
        (str, b"a"),
        (dt.date, dt.datetime(2026, 1, 2, 3)),
        (dt.date, 5),
        (dt.datetime, dt.datetime(2026, 1, 2, tzinfo=UTC)),
        (pl.Datetime("ms"), dt.datetime(2026, 1, 2, microsecond=1)),
        (list[str], "abc"),
        (pl.Enum(["a"]), "z"),
        (pl.Struct({"a": pl.Int64}), {"a": 1, "b": 2}),
    ],
)
def test_value_that_violates_schema_is_reported(format, dtype, value):
    message = build_and_get_error(
        make_job(lambda: mrflow.from_sequence([{"v": value}], 1), format=format, schema={"v": dtype})
    )
    assert "The column 'v'" in message and repr(value) in message


def test_schema_is_enforced_on_tables():
    assert "float 1.5" in build_and_get_error(
        make_job(lambda: mrflow.from_frame(pl.DataFrame({"v": [1.5]})), format="parquet", schema={"v": int})
    )
    for flow in lambda: mrflow.from_frame(pl.DataFrame({"w": [1]})), lambda: mrflow.from_sequence([{"w": 1}]):
        assert "column 'w'" in build_and_get_error(make_job(flow, format="csv", schema={"v": int}))


@pytest.mark.parametrize("read", [mrflow.read_parquet, mrflow.scan_parquet])
def test_spark_int96_timestamps_are_read_as_microseconds(read):
    timestamps = [dt.datetime(2021, 5, 4, 8, 30), dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]
    pq.write_table(pa.table({"t": timestamps}), "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert [row["t"] for row in build_and_read(make_job(lambda: read("in.parquet"), format="parquet"))] == timestamps
    assert read_output_dtypes() == {"t": "timestamp[us]"}
