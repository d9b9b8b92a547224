"""Readers and writers preserve a value exactly or raise an error that locates it."""

import datetime as dt
import gzip
import json
from decimal import Decimal
from pathlib import Path

import duckdb
import luigi
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars import col
from polars.testing import assert_frame_equal

import mrflow
from tests.helpers import build_task, make_job, read_part_files, write_file

PARQUET_READERS = [mrflow.read_parquet, mrflow.scan_parquet]
CSV_READERS = [mrflow.read_csv, mrflow.scan_csv]
JSONL_READERS = [mrflow.read_jsonl, mrflow.scan_jsonl]
NANOSECOND_TIMES = pl.Series("time", [7, 8, 9]).cast(pl.Datetime("ns"))


@pytest.fixture(autouse=True)
def disable_retries(settings):
    settings(retries=0)


def collect_records(source):
    result = source.collect()
    return result.to_dicts() if isinstance(result, pl.DataFrame) else result


def collect_column(source, name):
    return [record[name] for record in collect_records(source)]


def assert_rejected(action, *fragments):
    with pytest.raises(mrflow.MrflowError) as exc_info:
        action()
    message = str(exc_info.value)
    assert "Traceback" not in message
    assert [fragment for fragment in fragments if fragment not in message] == [], message


def write_and_read_text(source, format, path="out", **options):
    source.write(mrflow.DatasetTarget(path, format, **options))
    return b"".join(data for _, data in sorted(read_part_files(path).items())).decode()


# CSV


@pytest.mark.parametrize("read", CSV_READERS)
@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        (pl.Float64, "2.5", 2.5),
        (int | None, "3", 3),
        (pl.Date, "2024-02-29", dt.date(2024, 2, 29)),
        (bool | None, "true", True),
    ],
)
def test_null_markers_are_null_except_in_string_columns(read, dtype, text, value):
    markers = ["NA", "N/A", "n/a", "NULL", "null"]
    path = write_file("in.csv", "value,label\n" + "".join(f"{field},{field}\n" for field in [text, *markers]))
    expected = [{"value": value, "label": text}] + [{"value": None, "label": marker} for marker in markers]
    assert collect_records(read(path, types={"value": dtype, "label": pl.String})) == expected


@pytest.mark.parametrize("read", CSV_READERS)
def test_null_values_option_applies_to_string_columns(read):
    path = write_file("in.csv", "code,size\nNA,1\n-,-\nnull,3\n")
    source = read(path, null_values=["NA", "-"], types={"size": pl.Int64})
    assert [tuple(record.values()) for record in collect_records(source)] == [(None, 1), (None, None), ("null", 3)]


@pytest.mark.parametrize("read", CSV_READERS)
def test_null_marker_is_refused_in_non_nullable_column(read):
    path = write_file("in.csv", "id,size\n1,NA\n")
    assert_rejected(lambda: read(path, types={"size": int}).collect(), "size", "NA", "line 2")


@pytest.mark.parametrize(("newline", "types"), [("\n", None), ("\r\n", {"note": pl.String}), ("\r", None)])
def test_scan_csv_distinguishes_null_from_quoted_empty_string(newline, types):
    path = write_file("in.csv", newline.join(["id,note", "1,", '2,""', '3,"a,"",b"', '4,""""', ""]))
    assert collect_column(mrflow.scan_csv(path, types=types), "note") == [None, "", 'a,",b', '"']


@pytest.mark.parametrize("header", ["a,a,b,a", ",a,b,c", "a,,b,", ",,a,b", "a,b,c,", "a,A,b,c"])
def test_blank_and_repeated_header_names_match_polars(header):
    path = write_file("in.csv", f"{header}\n1,2,3,4\n5,6,7,8\n")
    assert_frame_equal(mrflow.scan_csv(path).collect(), pl.read_csv(path))
    assert mrflow.read_csv(path).collect() == pl.read_csv(path, infer_schema=False).to_dicts()


def parse_amount(text: str) -> int:
    return int(text.replace(",", ""))


@pytest.mark.parametrize("read", CSV_READERS)
def test_parser_function_reads_ambiguous_number(read):
    path = write_file("in.csv", 'id,amount\n1,"2,600"\n2,35\n')
    assert_rejected(lambda: read(path, types={"amount": int}).collect(), "amount", "2,600")
    assert collect_column(read(path, types={"amount": parse_amount}), "amount") == [2600, 35]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["98", "1200"], [98, 1200]),
        (["1", "2.5", "NA"], [1.0, 2.5, None]),
        (["true", "False"], [True, False]),
        (["007", "8"], None),
        (["+4412345", "8"], None),
        (["9223372036854775808", "1"], None),
        (["9007199254740993", "0.5"], None),
        (["0.1234567890123456789012345", "0.5"], None),
        (["12E345", "7E123"], None),
        (["NA", "NA"], None),
    ],
    ids=lambda value: "_".join(map(str, value or ["string"])),
)
def test_scan_csv_infers_only_lossless_types(texts, expected):
    path = write_file("in.csv", "id,value\n" + "".join(f"1,{text}\n" for text in texts))
    assert repr(collect_column(mrflow.scan_csv(path), "value")) == repr(expected or texts)


def test_inferred_csv_column_has_numeric_maximum_unless_inference_is_disabled():
    path = write_file("in.csv", "height\n98\n1200\n")
    assert mrflow.scan_csv(path).select(col("height").max()).collect().item() == 1200
    assert mrflow.scan_csv(path, infer_schema=False).select(col("height").max()).collect().item() == "98"


def test_scan_csv_keeps_nanoseconds_beside_field_that_needs_python_parser():
    path = write_file("in.csv", "time,size\n1970-01-01 00:00:00.000000007,4.0\n1970-01-01T00:00:01.000000008,5\n")
    frame = mrflow.scan_csv(path, types={"time": pl.Datetime("ns"), "size": int}).collect()
    assert frame.cast(pl.Int64).rows() == [(7, 4), (10**9 + 8, 5)]


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("9999-12-31 00:00:00", pl.Datetime("ns")),
        ("2026-03-02T09:00:00", pl.Datetime("us", "Asia/Tokyo")),
        ("2026-03-02T09:00:00.000000001", pl.Datetime("us")),
        ("2026-03-02T09:00:00.000001", pl.Datetime("ms")),
        ("300", pl.Int8),
        ("1e300", pl.Float32),
        ("1e999", pl.Float64),
        ("1.005", pl.Decimal(10, 2)),
        ("12345.5", pl.Decimal(4, 2)),
        ("other", pl.Enum(["low", "high"])),
    ],
    ids=str,
)
@pytest.mark.parametrize("read", [*CSV_READERS, *JSONL_READERS])
def test_text_that_declared_type_cannot_hold_is_refused(read, text, dtype):
    content = f"id,field\n1,{text}\n" if read in CSV_READERS else json.dumps({"field": text})
    assert_rejected(lambda: read(write_file("in", content), types={"field": dtype}).collect(), "field")


# JSON Lines


@pytest.mark.parametrize("read", JSONL_READERS)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_array_file_is_refused_with_advice(read, indent):
    path = write_file("in.json", json.dumps([{"id": 1}, {"id": 2}], indent=indent))
    assert_rejected(lambda: read(path).collect(), "in.json", "array", "read_files")


@pytest.mark.parametrize("read", JSONL_READERS)
def test_jsonl_keeps_blank_strings_and_nested_decimals(read):
    notes, amount = ["", " ", None], "9.876543210987654321"
    lines = [f'{{"note": {json.dumps(note)}, "fee": 0.1, "sums": [{{"net": {amount}}}]}}\n' for note in notes]
    types = {"note": str, "fee": pl.Decimal(9, 2), "sums": pl.List(pl.Struct({"net": pl.Decimal(38, 18)}))}
    expected = [{"note": note, "fee": Decimal("0.1"), "sums": [{"net": Decimal(amount)}]} for note in notes]
    assert collect_records(read(write_file("in.jsonl", "".join(lines)), types=types)) == expected


def test_scan_jsonl_reads_null_struct_with_enum_field_in_list():
    path, dtype = write_file("in.jsonl", '{"items": [null]}\n'), pl.List(pl.Struct({"size": pl.Enum(["big"])}))
    assert collect_column(mrflow.scan_jsonl(path, types={"items": dtype}), "items") == [[None]]


def test_mixed_json_scalars_become_their_literals():
    literals = ["false", "2.50", "1e3", "12345678901234567890123"]
    path = write_file("in.jsonl", "".join(f'{{"value": {literal}}}\n' for literal in ['"text"', *literals]))
    assert collect_column(mrflow.scan_jsonl(path), "value") == ["text", *literals]


def test_inferred_json_float_column_does_not_round_integer():
    path = write_file("in.jsonl", '{"value": 0.5}\n{"value": 9007199254740993}\n')
    assert_rejected(lambda: mrflow.scan_jsonl(path).collect(), "value", "9007199254740993")


# Hive partitioning


def test_partition_columns_are_inferred_without_loss():
    for month, code in (9, "007"), (10, "12"):
        pl.DataFrame({"id": [month]}).write_parquet(f"in/month={month}/code={code}/0.parquet", mkdir=True)
    latest = col("month") == col("month").max()
    assert mrflow.scan_parquet("in").filter(latest).collect().rows() == [(10, 10, "12")]
    assert mrflow.scan_parquet("in", infer_schema=False).filter(latest).collect().rows() == [(9, "9", "007")]
    for read in PARQUET_READERS:
        assert collect_records(read("in/month=9", hive_partitioning=False)) == [{"id": 9}]


def test_partition_value_fills_column_that_only_some_files_store():
    pl.DataFrame({"id": [1], "site": ["a"]}).write_parquet("in/site=a/0.parquet", mkdir=True)
    pl.DataFrame({"id": [2]}).write_parquet("in/site=b/0.parquet", mkdir=True)
    assert collect_records(mrflow.scan_parquet("in").filter(col("site") == "b")) == [{"id": 2, "site": "b"}]


@pytest.mark.parametrize("read", JSONL_READERS)
@pytest.mark.parametrize("types", [None, {"site": str}])
def test_json_field_takes_precedence_over_partition_value(read, types):
    write_file("in/site=directory/0.jsonl", '{"site": "record"}\n{}\n')
    assert collect_column(read("in", types=types), "site") == ["record", "directory"]


# Parquet


def write_integers(values, **options):
    """Write `values` as the required, plain-encoded column `n` of in.parquet, and return the file's bytes."""
    table = pa.table({"n": values}, pa.schema([pa.field("n", pa.int64(), nullable=False)]))
    pq.write_table(table, "in.parquet", compression="none", use_dictionary=False, write_statistics=False, **options)
    return Path("in.parquet").read_bytes()


def replace_once(data, old, new):
    assert data.count(old) == 1
    return data.replace(old, new)


@pytest.mark.parametrize("read", PARQUET_READERS)
def test_pages_with_fewer_rows_than_footer_are_refused(read):
    # In Thrift's compact encoding, 2c starts the DataPageHeader, and 15 06 is num_values=3.
    data = write_integers([4, 5, 6], data_page_version="1.0")
    path = write_file("in.parquet", replace_once(data, b"\x2c\x15\x06", b"\x2c\x15\x00"))
    assert_rejected(lambda: read(path).collect(), "in.parquet")


@pytest.mark.parametrize("read", PARQUET_READERS)
def test_row_groups_are_read_if_file_level_row_count_is_zero(read):
    # 16 06 is num_rows=3, and 19 1c starts the list of one row group.
    path = write_file("in.parquet", replace_once(write_integers([4, 5, 6]), b"\x16\x06\x19\x1c", b"\x16\x00\x19\x1c"))
    assert pq.read_metadata(path).num_rows == 0
    assert collect_column(read(path), "n") == [4, 5, 6]


@pytest.mark.parametrize("read", PARQUET_READERS)
def test_page_with_wrong_checksum_is_refused(read):
    data = write_integers([int.from_bytes(b"original", "little")], write_page_checksum=True)
    path = write_file("in.parquet", replace_once(data, b"original", b"modified"))
    assert_rejected(lambda: read(path).collect(), "in.parquet", "checksum")


@pytest.mark.parametrize(
    ("columns", "predicate", "expected"),
    [
        ({"a": [{"b": 1}, {"b": 2}], "a.b": [50, 60]}, col("a.b") > 55, [1]),
        ({"a.b": [50, 60], "a": [{"b": 1}, {"b": 2}]}, col("a.b") > 55, [1]),
        ({"a": ["big", "small"]}, col("a") > pl.lit("small", pl.Enum(["small", "big"])), [0]),
        ({"a": ["big", "small"]}, col("a") <= pl.lit("big", pl.Enum(["small", "big"])), [0, 1]),
        ({"a": pa.array([0, 2**31 - 1], pa.date32())}, col("a") > dt.date(2000, 1, 1), [1]),
        ({"a": pa.array([0, 2**62], pa.timestamp("us"))}, col("a") > dt.datetime(2000, 1, 1), [1]),
        ({"a": pa.array([0, 1], pa.timestamp("ns"))}, col("a") > pl.lit(0, pl.Datetime("ns")), [1]),
        ({"a": pa.array([1, 2**64 - 1], pa.uint64())}, col("a") > 5, [1]),
        ({"a": [1.0, float("nan")]}, col("a") > 5, [1]),
        ({"a": [Decimal("-1.50"), Decimal("2.25")]}, col("a") < 0, [0]),
        ({"a": ["z", "é"]}, col("a") > "z", [1]),
    ],
)
def test_statistics_never_skip_matching_row(columns, predicate, expected):
    pq.write_table(pa.table({"id": [0, 1], **columns}), "in.parquet")
    assert collect_column(mrflow.scan_parquet("in.parquet").filter(predicate).select("id"), "id") == expected


def test_enum_keeps_its_order_through_parquet():
    frame = pl.DataFrame({"size": ["small", "big", "medium"]}, {"size": pl.Enum(["small", "medium", "big"])})
    frame.write_parquet("in.parquet")
    assert_frame_equal(mrflow.scan_parquet("in.parquet").filter(col("size") > "small").collect(), frame[1:])


def test_dictionary_and_plain_strings_are_one_column():
    for index, array in enumerate([pa.array(["a"]).dictionary_encode(), ["b"], pa.array(["c"], pa.large_string())]):
        pq.write_table(pa.table({"text": array}), f"{index}.parquet")
    assert collect_column(mrflow.scan_parquet("*.parquet"), "text") == ["a", "b", "c"]


@pytest.mark.parametrize("read", PARQUET_READERS)
def test_json_column_is_text_and_interval_column_can_be_excluded(read):
    duckdb.sql("copy (select '[1]'::json as body, interval 3 day as delay) to 'in.parquet'")
    assert collect_records(read("in.parquet", columns=["body"])) == [{"body": "[1]"}]


@pytest.mark.parametrize("read", PARQUET_READERS)
def test_geometry_column_is_read_as_wkb_or_excluded(read):
    query = "select 1 as id, 'POINT(1 2)'::geometry as shape"
    duckdb.sql(f"copy ({query}) to 'in.parquet' (geoparquet_version 'V2')")
    assert collect_records(read("in.parquet", columns=["id"])) == [{"id": 1}]
    assert collect_column(read("in.parquet"), "shape") == [
        duckdb.sql(f"select st_aswkb(shape) from ({query})").fetchall()[0][0]
    ]


@pytest.mark.parametrize("read", PARQUET_READERS)
@pytest.mark.parametrize("is_nested", [False, True])
def test_int96_timestamp_that_overflows_is_refused(read, is_nested):
    times = pa.array([2**64 // 1000 + 10**12], pa.timestamp("ms"))  # It wraps to the year 2001 in microseconds.
    column = pa.ListArray.from_arrays([0, 1], times) if is_nested else times
    pq.write_table(pa.table({"time": column}), "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert_rejected(lambda: read("in.parquet").collect(), "'time'")


@pytest.mark.parametrize("read", PARQUET_READERS)
def test_int96_timestamp_is_exact_until_year_9999_and_refused_after(read):
    last_day = dt.datetime(9999, 12, 31)
    table = pa.table({"valid": [last_day], "late": pa.array([2**58], pa.timestamp("us"))})
    pq.write_table(table, "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert collect_records(read("in.parquet", columns=["valid"])) == [{"valid": last_day}]
    assert_rejected(lambda: read("in.parquet").collect(), "'late'")


@pytest.mark.slow
def test_s3_object_with_content_encoding_is_refused(s3):
    s3.fs.pipe_file(f"{s3.url}/in.txt", gzip.compress(b"line\n"), ContentEncoding="gzip")
    assert_rejected(lambda: mrflow.read_text(f"{s3.url}/in.txt", errors="replace").collect(), "Content-Encoding")


# Writers


def test_all_null_row_does_not_turn_other_nulls_into_empty_strings():
    frame = pl.DataFrame({"text": ["a", None, "", None], "size": [1, 2, 3, None]})
    assert write_and_read_text(mrflow.from_frame(frame, 1), "csv").splitlines()[:4] == [
        "text,size",
        "a,1",
        ",2",
        '"",3',
    ]


@pytest.mark.parametrize("format", ["csv", "tsv"])
@pytest.mark.parametrize("column_count", [1, 3])
@pytest.mark.parametrize("texts", [[None], [None, "a", "", " ", None, None]])
def test_all_null_rows_of_parts_round_trip(format, column_count, texts):
    frame = pl.DataFrame({f"column_{index + 1}": pl.Series(texts, dtype=pl.String) for index in range(column_count)})
    mrflow.from_frame(frame, 1).write(mrflow.DatasetTarget("out", format))
    options = {"header": False, "delimiter": "\t"} if format == "tsv" else {}
    assert mrflow.scan_csv("out/part-*", **options).collect().rows() == frame.rows()
    assert mrflow.read_csv("out", **options).count() == len(texts)


def test_table_writes_decimal_as_json_number_at_every_depth():
    frame = pl.DataFrame({"fee": [Decimal("4.10")], "fees": [[Decimal("4.10")]]})
    assert write_and_read_text(mrflow.from_frame(frame), "jsonl") == '{"fee":4.10,"fees":[4.10]}\n'


@pytest.mark.parametrize(
    "value", [float("nan"), [1.0, float("nan")], {"a": [float("inf")]}, [{"a": float("-inf")}]], ids=str
)
def test_non_finite_float_is_refused_in_json_at_every_depth(value):
    for source in mrflow.from_frame(pl.DataFrame({"score": [value]})), mrflow.from_sequence([{"score": value}]):
        assert_rejected(lambda source=source: write_and_read_text(source, "jsonl"), "score")


@pytest.mark.parametrize("format", ["text", "tsv", "csv", "jsonl"])
def test_table_writes_nanoseconds_as_text(format):
    text = write_and_read_text(mrflow.from_frame(NANOSECOND_TIMES.to_frame(), 1), format)
    assert [text.count(f"00:00:00.00000000{digit}") for digit in (7, 8, 9)] == [1, 1, 1]


def test_partition_by_refuses_nanoseconds():
    table = mrflow.from_frame(NANOSECOND_TIMES.to_frame().with_columns(id=1))
    assert_rejected(lambda: write_and_read_text(table, "csv", partition_by="time"), "'time'", "nanosecond")


@pytest.mark.parametrize("expression", [col("time"), col("time").implode(), pl.struct("time").implode()], ids=str)
def test_rows_refuses_nanoseconds_at_every_depth(expression):
    table = mrflow.from_frame(NANOSECOND_TIMES.to_frame().select(expression))
    assert_rejected(lambda: table.rows().collect(), "'time'", "nanosecond")


@pytest.mark.parametrize("partition_count", [1, 2])
def test_empty_dict_is_written_to_parquet_under_any_partitioning(partition_count):
    target = mrflow.DatasetTarget("out", "parquet")
    mrflow.from_sequence([{"extra": {}}, {"extra": {"a": 1}}], partition_count).write(target)
    assert list(target.read()) == [{"extra": {"a": None}}, {"extra": {"a": 1}}]


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize(("first_value", "expected_type"), [(5, "BIGINT"), (None, "VARCHAR")])
def test_all_null_column_in_shared_table_takes_existing_type_or_string(is_table, first_value, expected_type):
    for day, value in enumerate([first_value, None]):
        records = [{"day": day, "id": 1, "value": value}]
        source = mrflow.from_frame(pl.DataFrame(records)) if is_table else mrflow.from_sequence(records)
        build_task(make_job(lambda source=source: source, "lake", "parquet", partition_by="day", replace="partitions"))
    paths = sorted(Path("lake").glob("*/*.parquet"))
    assert [str(duckdb.sql(f"select value from '{path}'").types[0]) for path in paths] == [expected_type] * 2
    assert pl.read_parquet(paths[::-1])["value"].to_list() == [None, first_value]


@pytest.mark.parametrize("is_table", [False, True])
@pytest.mark.parametrize("name", ["out.tsv", "out.json"])
def test_file_target_has_format_of_its_extension(name, is_table):
    frame = pl.DataFrame({"id": [1, 2], "text": ["a\tb", None]})
    records = frame.rows(named=name == "out.json")

    class Export(mrflow.Job):
        def output(self):
            return luigi.LocalTarget(name)

        def flow(self):
            return mrflow.from_frame(frame, 2) if is_table else mrflow.from_sequence(records, 2)

    build_task(Export())
    actual = pl.read_csv(name, separator="\t", has_header=False) if name == "out.tsv" else pl.read_ndjson(name)
    assert actual.rows(named=name == "out.json") == records


@pytest.mark.parametrize("text", ["1\u00a0234,75", "1\u202f234,75", "1'234.75"])
def test_scan_csv_infers_float_with_thousands_separator(text):
    path = write_file("in.csv", f"id;price\n1;{text}\n2;7\n")
    assert mrflow.scan_csv(path).collect()["price"].to_list() == [1234.75, 7.0]
