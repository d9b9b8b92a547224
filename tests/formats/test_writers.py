"""Output writers: round trips, compression, Hive partitioning and unsupported values."""

import datetime as dt
import shutil
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mrflow
from tests.helpers import build_and_get_error, build_and_read, get_job_history, make_job, read_part_files, write_dataset

strings = st.text('ab ,;\t"\r\n\ufeff\x00é', max_size=4)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | strings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(strings, inner, max_size=2),
    max_leaves=4,
)
PARQUET_COLUMN_STRATEGIES = {
    "n": st.none() | st.integers(-9, 9),
    "s": strings,
    "l": st.lists(st.none() | st.dates(), max_size=2),
}
RECORD_STRATEGIES = {
    "text": st.text("a\t \f\ufeffé", max_size=3),
    "tsv": st.tuples(strings) | st.tuples(strings, strings),
    "csv": st.fixed_dictionaries({"a": strings, " b;": strings}),
    "jsonl": json_values,
    "parquet": st.fixed_dictionaries(PARQUET_COLUMN_STRATEGIES),
    "records": st.tuples(json_values, st.decimals(allow_nan=False), st.sets(st.binary())),
}


@pytest.mark.parametrize("format", RECORD_STRATEGIES)
@settings(max_examples=25)
@given(data=st.data())
@pytest.mark.slow
def test_every_format_round_trips(format, data):
    records = data.draw(st.lists(RECORD_STRATEGIES[format], max_size=5))
    shutil.rmtree("out", ignore_errors=True)
    target = write_dataset(records, format, data.draw(st.integers(1, 3)), single_file=data.draw(st.booleans()))
    assert list(target.read()) == mrflow.read(target).collect() == records


@pytest.mark.parametrize("compression", ["gzip", "bz2", "xz", "zstd", "lz4", "zip"])
def test_compressed_output_round_trips(compression):
    rows = [{"a": "1"}, {"a": "2", "b": "3"}]
    target = write_dataset(rows, "csv", compression=compression)
    assert mrflow.read_csv(target).collect() == [{"a": "1", "b": ""}, rows[1]]
    assert not any(name.endswith(".csv") for name in read_part_files("out"))


@pytest.mark.parametrize(("format", "options"), [("csv", {}), ("tsv", {"sep": "\t", "names": ["a", "b"]})])
def test_fields_with_special_characters_round_trip_through_pandas(format, options):
    rows = [("tab\there", "line\nend"), ('"quoted"', "carriage\rreturn"), ("", ""), ("a,b", " ")]
    records = [dict(zip("ab", row, strict=True)) for row in rows] if format == "csv" else rows
    assert list(write_dataset(records, format, 1).read()) == records
    frame = pd.read_csv(f"out/part-00000.{format}", dtype=str, keep_default_na=False, **options)
    assert list(frame.itertuples(index=False, name=None)) == rows


def test_nested_tuples_are_flattened_in_tsv():
    assert list(write_dataset([(("a", 1), (2.5, None)), ("b", True)], "tsv", 1).read()) == [
        ("a", "1", "2.5", ""),
        ("b", "True"),
    ]


@pytest.mark.parametrize("partitions", [1, 4])
def test_parquet_parts_share_unified_schema(partitions):
    rows = [{"a": None, "s": {"x": None}}, {"a": 1, "d": Decimal("1.5")}, {"s": {"y": "z"}, "d": Decimal("100.25")}]
    expected = [
        {"a": None, "s": {"x": None, "y": None}, "d": None},
        {"a": 1, "s": None, "d": Decimal("1.5")},
        {"a": None, "s": {"x": None, "y": "z"}, "d": Decimal("100.25")},
    ]
    assert list(write_dataset(rows, "parquet", partitions).read()) == expected
    assert len({pq.read_schema(part) for part in Path("out").glob("part-*")}) == 1
    assert len(pd.read_parquet("out")) == 3


@pytest.mark.parametrize("partitions", [1, 2])
@pytest.mark.parametrize(
    ("format", "records", "expected"),
    [
        ("parquet", [{"n": 2**53 + 1}, {"n": 2.5}], "cannot hold the int 9007199254740993"),
        ("parquet", [{"n": "a"}, {"n": b"a"}], "column 'n' holds both"),
        ("parquet", [{"n": "a"}, {"n": 1}], "column 'n' holds both"),
        ("parquet", [{"n": [1]}, {"n": [True]}], "column 'n' holds both"),
        ("parquet", [{"n": dt.date(2020, 1, 1)}, {"n": dt.datetime(2020, 1, 1)}], "column 'n' holds both"),
        ("parquet", [{"n": 2**70}], "column 'n'"),
        ("parquet", [(1, 2)], "Make every record a dict"),
        ("jsonl", [{"n": float("nan")}], "float nan in column 'n'"),
        ("jsonl", [{1: 2}], "JSON keys must be strings"),
        ("jsonl", [[b"x"]], "bytes"),
        ("jsonl", [1j], "complex"),
        ("jsonl", ["\ud800"], "surrogate"),
        ("csv", [{"n": [1]}], "list [1] in column 'n'"),
        ("csv", [{"n": 1}, (1,)], "Make every record a dict"),
        ("tsv", [("a", {})], "dict"),
        ("csv", [(1, (("a", "b"), "x")), (2, (None, "y"))], "tuple ('a', 'b')"),
        ("text", ["two\nlines"], "two\\nlines"),
        ("text", [("a", 1)], "tuple"),
    ],
)
def test_value_unsupported_by_format_is_rejected(format, records, expected, partitions):
    assert expected in build_and_get_error(make_job(lambda: mrflow.from_sequence(records, partitions), format=format))
    assert not Path("out").exists()


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet", "records"])
def test_partition_by_uses_hive_escaping(format):
    rows = [{"v": "x", "k": key} for key in ["../x", "a/b", "", None, 7]]
    target = write_dataset(rows, format, 1, "deep/out", partition_by="k")
    assert sorted(target.read(), key=str) == sorted(rows, key=str)
    assert {name.split("/")[0] for name in read_part_files("deep/out")} == {
        "k=..%2Fx",
        "k=a%2Fb",
        "k=__HIVE_DEFAULT_PARTITION__",
        "k=7",
    }
    assert [path.name for path in Path("deep").iterdir()] == ["out"]


@pytest.mark.parametrize(("format", "reader"), [("csv", "csv"), ("jsonl", "json"), ("parquet", "parquet")])
def test_duckdb_reads_partitioned_output(format, reader):
    write_dataset([{"day": day, "n": day * 10} for day in (1, 1, 2)], format, partition_by=["day"])
    relation = duckdb.sql(f"SELECT day, sum(n) FROM read_{reader}('out/**/*.{format}') GROUP BY day ORDER BY day")
    assert relation.fetchall() == [(1, 20), (2, 20)]


def test_parquet_row_groups_are_read_in_parallel(settings):
    pq.write_table(pa.table({"n": range(1000), "s": ["x"] * 1000}), "in.parquet", row_group_size=100)
    for split_size in 100, 3000:
        settings(split_size=split_size)
        task = make_job(lambda: mrflow.read_parquet("in.parquet", columns=["n"]))
        assert build_and_read(task) == [{"n": number} for number in range(1000)]
    assert (
        sum(
            bool(commit_record.files[0].record_count) for commit_record in get_job_history(task).steps[0].commit_records
        )
        > 2
    )
    Path("in.parquet").write_bytes(Path("in.parquet").read_bytes()[:-9])
    assert "in.parquet is not a valid Parquet file" in build_and_get_error(task)


@pytest.mark.parametrize("wrap_array", [lambda value: value, lambda value: pa.StructArray.from_arrays([value], ["t"])])
def test_parquet_times_are_not_truncated_to_microseconds(wrap_array):
    pq.write_table(pa.table({"t": wrap_array(pa.array([1000, None], pa.time64("ns")))}), "microseconds.parquet")
    assert repr(dt.time(microsecond=1)) in repr(mrflow.read_parquet("microseconds.parquet").first())
    pq.write_table(pa.table({"t": wrap_array(pa.array([1001, None], pa.time64("ns")))}), "nanoseconds.parquet")
    assert "a time of day with nanoseconds" in build_and_get_error(
        make_job(lambda: mrflow.read_parquet("nanoseconds.parquet"))
    )
