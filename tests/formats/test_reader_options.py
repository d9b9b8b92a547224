"""Reader options, tested on both the `read_*` and the `scan_*` functions."""

import datetime as dt
import gzip
from decimal import Decimal
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backports import zstd

import mrflow
from tests.helpers import write_file


@pytest.fixture(params=["read", "scan"])
def read(request):
    def collect_rows(format, paths, **options):
        options |= {"infer_schema": False} if request.param == "scan" else {}
        data = getattr(mrflow, f"{request.param}_{format}")(paths, **options)
        return data.collect() if request.param == "read" else data.collect().to_dicts()

    return collect_rows


@pytest.mark.parametrize(
    ("dtype", "text", "expected"),
    [
        (int, "3.0", 3),
        (int, "1,234,567", 1234567),
        (float, "12,50", 12.5),
        (float, "1.234,5", 1234.5),
        (Decimal, "1,234.56", Decimal("1234.56")),
        (dt.date, "2026/11/02", dt.date(2026, 11, 2)),
        (dt.date, "2 Nov 2026", dt.date(2026, 11, 2)),
        (dt.date, "13.11.2026", dt.date(2026, 11, 13)),
        (dt.date, "02.11.2026", dt.date(2026, 11, 2)),
        (dt.date, "11/13/2026", dt.date(2026, 11, 13)),
        (dt.datetime, "Nov 2, 2026 3:04 pm", dt.datetime(2026, 11, 2, 15, 4)),
    ],
)
def test_locale_formatted_values_are_parsed(read, dtype, text, expected):
    (row,) = read("csv", write_file("in.csv", f"v;w\n{text};x\n"), types={"v": dtype})
    assert row["v"] == expected and type(row["v"]) is dtype


@pytest.mark.parametrize(
    ("dtype", "text"),
    [
        (dt.date, "01/02/2026"),
        (dt.date, "01-02-03"),
        (dt.date, "Nov 2026"),
        (dt.datetime, "2 Nov 2026 10:00 IST"),
        (dt.time, "10.30"),
        (dt.datetime, "2026-11-02 10.30"),
        (float, "1.207;x\n" + "5;x\n" * 50 + "1.234.567"),
        (int, "1,207"),
        (int, "1.000"),
        (float, "1,207"),
        (float, "12,50;x\n1.207"),
    ],
)
def test_ambiguous_value_is_rejected(read, dtype, text):
    with pytest.raises(mrflow.MrflowError, match="ambiguous"):
        read("csv", write_file("in.csv", f"v;w\n{text};x\n"), types={"v": dtype})


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('Sales, by day\n"Open\n\nID;Item\n1;a, b\n', {"columns": ["id", "item"]}),
        ('Report,2026\nitem,id\n"a, b",1\n', {"types": {"item": str}}),
        ('id,item\n1,"a, b",\n', {}),
        ('id,item,\n1,"a, b"\n', {}),
        ('id,x,x,,item\n1,2,3,4,"a, b"\n', {"columns": ["id", "item"]}),
        ('1,"a, b"\n', {"names": ["id", "item"]}),
        ("id,item\n1,a\\, b\n", {"escape": "\\"}),
        ("id\n1\n", {"defaults": {"item": "a, b"}}),
    ],
)
def test_nonstandard_csv_layouts_are_parsed(read, text, options):
    assert read("csv", write_file("in.csv", text), **options) == [{"id": "1", "item": "a, b"}]


def test_escapes_are_parsed_at_any_split_size(read, settings):
    text = 'id,title\n1,"the \\"big\n\\" one\\\\"\n2,C:\\new\n3,"x"\n'
    for split_size in 3, 7, 11, 99:
        settings(split_size=split_size)
        titles = [row["title"] for row in read("csv", write_file("in.csv", text), escape="\\")]
        assert titles == ['the "big\n" one\\', "C:\\new", "x"]


@pytest.mark.parametrize("format", ["csv", "jsonl", "parquet"])
def test_files_with_different_columns_are_unified(read, format):
    Path("in").mkdir()
    for name, row in {"a": {"n": "1"}, "b": {"day": "2026-11-02", "n": "2"}, "c": {"n": "3"}}.items():
        frame, path = pd.DataFrame([row]), f"in/{name}"
        write_frame = {"csv": frame.to_csv, "parquet": frame.to_parquet}.get(format)
        write_frame(path, index=False) if write_frame else frame.to_json(path, orient="records", lines=True)
    default_day = dt.date(2000, 1, 1)
    actual = read(format, "in", types={"n": int, "day": dt.date}, defaults={"day": default_day})
    assert actual == [{"n": 1, "day": default_day}, {"n": 2, "day": dt.date(2026, 11, 2)}, {"n": 3, "day": default_day}]
    assert [row.get("day") for row in read(format, "in")] == [None, "2026-11-02", None]


def test_parquet_files_with_different_dtypes_are_cast_losslessly(read):
    for name, dtype in ("a", pa.int32()), ("b", pa.int64()):
        pq.write_table(pa.table({"n": pa.array([1], dtype)}), name)
    assert read("parquet", ["a", "b"]) == [{"n": 1}] * 2
    pq.write_table(pa.table({"n": [1.5]}), "c")
    with pytest.raises(mrflow.MrflowError, match=r"(?s)c\b.*'n'.*1\.5|c\b.*1\.5.*'n'"):
        read("parquet", "c", types={"n": int})


def test_json_numbers_are_parsed_as_exact_decimals(read):
    write_file("in", '{"price": 0.100000000000000001}\n{"price": null}\n')
    actual = read("jsonl", "in", types={"price": Decimal})
    assert actual == [{"price": Decimal("0.100000000000000001")}, {"price": None}]


@pytest.mark.parametrize("paths", ["sales", "sales/*/*", "sales/shop=7", ["sales/shop=7/a.csv"]])
def test_hive_partition_column_is_read_for_any_path_form(read, paths):
    write_file("sales/shop=7/a.csv", "n\n1\n")
    assert read("csv", paths, types={"shop": int}) == [{"n": "1", "shop": 7}]


def test_compressed_file_without_extension_requires_compression_option(read):
    write_file("export", gzip.compress(b"n\n\xff\n", mtime=0))
    with pytest.raises(mrflow.MrflowError, match="compression='gzip'"):
        read("csv", "export")
    assert read("csv", "export", compression="gzip", errors="replace") == [{"n": "\ufffd"}]


def test_zstd_with_long_window_is_decompressed(read):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert read("jsonl", write_file("a.zst", compressor.compress(b'{"n": 1}\n') + compressor.flush())) == [{"n": 1}]


@pytest.mark.parametrize(
    ("name", "codec"), [("a.snappy", "Snappy"), ("a.deflate", "deflate"), ("a.lz4", "Hadoop's lz4")]
)
def test_hadoop_codecs_are_rejected_by_name(read, name, codec):
    with pytest.raises(mrflow.MrflowError, match=codec):
        read("csv", write_file(name, b"\0\0\0\x04\0\0\0\x06\x04\x0cn\n1\n" + bytes(20)))


def test_parquet_with_codec_extension_is_read(read):
    pd.DataFrame({"n": [1]}).to_parquet("df.parquet.gzip", compression="gzip")
    write_file("wrapped.parquet.gz", gzip.compress(Path("df.parquet.gzip").read_bytes()))
    assert read("parquet", ["df.parquet.gzip", "wrapped.parquet.gz"]) == [{"n": 1}] * 2


def test_parquet_is_read_from_http_server_without_range_requests(read, website):
    pd.DataFrame({"n": [1]}).to_parquet(website.directory / "a.parquet")
    assert read("parquet", f"{website.url}/a.parquet") == [{"n": 1}]


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_row_count_is_preserved_when_file_has_no_selected_column(read, format):
    Path("in/k=a").mkdir(parents=True)
    getattr(pd.DataFrame({"id": [1, 2]}), f"to_{format}")("in/k=a/data", index=False)
    assert read(format, "in", columns=["k"]) == [{"k": "a"}] * 2
    assert read(format, "in", columns=["n"], defaults={"n": "z"}) == [{"n": "z"}] * 2


def test_data_row_is_not_detected_as_header(read):
    path = write_file("in.csv", "id,kind\n1,fee\n2,discount\n")
    assert len(read("csv", path, types={"discount": str}, defaults={"discount": "0"})) == 2
    with pytest.raises(mrflow.MrflowError, match="has no column 'discount'"):
        read("csv", path, columns=["discount"])
    with pytest.raises(mrflow.MrflowError, match="could be the header"):
        read("csv", write_file("in.csv", "Currency,EUR\nid,currency\n1,USD\n"), columns=["currency"])


def test_positive_gmt_offset_is_east_of_utc():
    path = write_file("in.csv", "t\nMon Nov 02 2026 10:00:00 GMT+0100\n")
    assert mrflow.read_csv(path, types={"t": dt.datetime}).first()["t"] == dt.datetime(2026, 11, 2, 9, tzinfo=dt.UTC)


def test_scan_does_not_truncate_float_in_struct():
    with pytest.raises(mrflow.MrflowError, match=r"1\.7 is not an integer"):
        mrflow.scan_jsonl(write_file("in", '{"s": {"a": 1.7}}'), types={"s": pl.Struct({"a": pl.Int64})}).collect()


def test_parquet_dtypes_unsupported_by_polars_are_converted_or_rejected(read):
    timestamp = dt.datetime.fromisoformat("2026-11-02T10:00:00+05:30")
    pq.write_table(pa.table({"t": [timestamp], "wide": pa.array([1], pa.decimal256(60, 2))}), "in")
    assert read("parquet", "in", columns=["t"]) == [{"t": timestamp}]
    with pytest.raises(mrflow.MrflowError, match="cannot hold the column 'wide'"):
        mrflow.scan_parquet("in")


@pytest.mark.parametrize("dtype", [float, float | None, Decimal])
def test_decimal_comma_in_later_split_makes_thousands_separator_ambiguous(read, settings, dtype):
    settings(split_size="500KB", max_bad_records=5)
    padding_rows = f"5;{'x' * 300}\n" * 4000
    with pytest.raises(mrflow.MrflowError, match=r"12,50.*1\.207 is ambiguous"):
        read("csv", write_file("bad.csv", f"v;w\n1.207;x\n{padding_rows}12,50;x\n"), types={"v": dtype})
    rows = read("csv", write_file("good.csv", f"v;w\n1;1.207\n{padding_rows}12,50;x\n"), types={"v": dtype})
    assert rows[-1]["v"] == 12.5


@pytest.mark.parametrize("line_template", ['{"v": %s}', '{"v": [%s]}', '{"v": {"inner": %s}}'])
def test_inferred_float_column_never_rounds_integer(line_template):
    def scan_number(number, **options):
        return mrflow.scan_jsonl(
            write_file(f"{number}.jsonl", f"{line_template % 1.5}\n{line_template % number}\n"), **options
        ).collect()

    with pytest.raises(mrflow.MrflowError, match=f"no float is exactly {2**53 + 1}"):
        scan_number(2**53 + 1)
    assert len(scan_number(2**60)) == len(scan_number(1e300)) == 2


@pytest.mark.parametrize("name", ["ann", '"ann"'])
def test_unnamed_pandas_index_column_is_preserved(read, name):
    write_file("in.csv", f",n\n{name},1\n")
    write_file("in.jsonl", '{"": "ann", "n": 1}\n')
    pq.write_table(pa.table({"": ["ann"], "n": [1]}), "in.parquet")
    for format, types in (
        ("csv", {"n": int}),
        ("jsonl", None),
        ("jsonl", {"": str, "n": Decimal}),
        ("parquet", {"n": float}),
    ):
        assert read(format, f"in.{format}", types=types) == [{"": "ann", "n": 1}]


def test_json_key_with_different_case_is_rejected(read):
    write_file("in.jsonl", '{"Amount": 5}\n')
    with pytest.raises(mrflow.MrflowError, match="has 'Amount' where types= has 'amount'"):
        read("jsonl", "in.jsonl", types={"amount": int})
    assert read("jsonl", "in.jsonl", types={"amount": int, "Amount": int})[0]["Amount"] == 5


@pytest.mark.parametrize(
    "number", ["1.10", "12345678901234567.89", "1e5", "123456789012345678901234567890123456789012"]
)
def test_json_number_read_as_string_preserves_digits(read, number):
    write_file("in.jsonl", f'{{"a": {number}}}\n')
    assert read("jsonl", "in.jsonl", types={"a": str}) == [{"a": number}]


def test_decimal_comma_in_other_column_makes_period_ambiguous(read):
    write_file("in.csv", "units;price\n1.207;3,50\n")
    with pytest.raises(mrflow.MrflowError, match="ambiguous"):
        read("csv", "in.csv", types={"units": float})
    write_file("in.csv", "units;price\n1.207;3,50\n0.5;1,00\n")
    assert read("csv", "in.csv", types={"units": float})[0]["units"] == 1.207


def test_multirow_full_width_preamble_is_not_detected_as_header(read):
    write_file("in.csv", "Account,12345\nCurrency,EUR\n\ndate,amount\n2026-01-01,5\n2026-01-02,6\n")
    with pytest.raises(mrflow.MrflowError, match="could be its header"):
        read("csv", "in.csv")
    write_file("in.csv", "day,amount\n2026-01-01,5\nnever,nothing\n2026-01-02,6\n")
    assert len(read("csv", "in.csv")) == 3


def test_decimal_column_rejects_nan():
    write_file("in.csv", "a,b\nNaN,1\n")
    write_file("in.jsonl", '{"a": NaN}\n')
    for make_table in (
        lambda: mrflow.scan_csv("in.csv", types={"a": Decimal}),
        lambda: mrflow.scan_jsonl("in.jsonl", types={"a": Decimal}),
        lambda: mrflow.from_sequence([{"a": Decimal("NaN")}]).to_table(),
    ):
        with pytest.raises(mrflow.MrflowError, match=r"(?s)'a'.*(NaN|nan)|(NaN|nan).*'a'"):
            make_table().collect()


def test_period_in_semicolon_csv_is_ambiguous_regardless_of_other_files(read):
    write_file("in/monday.csv", "id;euros\n1;1.207\n")
    write_file("in/tuesday.csv", "id;euros\n2;1.207,50\n")
    with pytest.raises(mrflow.MrflowError, match="ambiguous"):
        read("csv", "in", types={"euros": Decimal})


@pytest.mark.parametrize("dtype", [float, Decimal])
def test_decimal_comma_is_rejected_outside_csv(read, dtype):
    write_file("in.jsonl", '{"a": "1.207"}\n{"a": "2,50"}\n')
    with pytest.raises(mrflow.MrflowError, match="decimal comma"):
        read("jsonl", "in.jsonl", types={"a": dtype})


@pytest.mark.parametrize(("format", "template"), [("csv", "a,b\n{},1\n"), ("jsonl", '{{"a": "{}"}}\n')])
def test_millisecond_dtype_rejects_higher_precision(read, format, template):
    types = {"a": pl.Datetime("ms")}
    (row,) = read(format, write_file(f"exact.{format}", template.format("2026-11-02 10:00:00.123000")), types=types)
    assert row["a"].microsecond == 123000
    with pytest.raises(mrflow.MrflowError, match="finer than milliseconds"):
        read(format, write_file(f"finer.{format}", template.format("2026-11-02 10:00:00.123456")), types=types)


def test_preamble_containing_requested_column_names_is_ambiguous(read):
    write_file("in.csv", "Sorted by,amount\nname,amount\nann,5\n")
    with pytest.raises(mrflow.MrflowError, match="could be the header"):
        read("csv", "in.csv", columns=["amount"])
    assert read("csv", "in.csv", columns=["amount"], skip_rows=1) == [{"amount": "5"}]
    for text in "word,count\nword,5\n", "word\nword\n":
        assert read("csv", write_file("words.csv", text), columns=["word"]) == [{"word": "word"}]


def test_period_late_in_semicolon_csv_is_ambiguous(read):
    padding_rows = f"5;{'x' * 300}\n" * 4000
    with pytest.raises(mrflow.MrflowError, match="ambiguous"):
        read("csv", write_file("in.csv", f"v;w\n{padding_rows}1.207;x\n"), types={"v": float})


def test_later_unambiguous_decimal_point_disambiguates_semicolon_csv(read):
    path = write_file("in.csv", "v;w\n1.207;x\n" + "5;x\n" * 1000 + "0.5;x\n")
    assert read("csv", path, types={"v": float})[0]["v"] == 1.207


def test_period_in_header_is_not_decimal_point(read):
    with pytest.raises(mrflow.MrflowError, match="ambiguous"):
        read("csv", write_file("in.csv", "incl. tax;fee\n1.207;3,50\n"), types={"incl. tax": float})
