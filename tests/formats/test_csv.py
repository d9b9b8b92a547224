"""CSV reading: splits, tokenizing, dialect and header detection, and error messages."""

import csv
import datetime as dt
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mrflow
from mrflow.formats.csv.tokenizer import Tokenizer
from tests.formats.test_text import read_in_splits
from tests.helpers import write_dataset, write_file

EXPECTED_ROWS = [{"id": "1", "name": "Zoë"}, {"id": "2", "name": "a b"}]


def read_csv_content(data, **options):
    return mrflow.read_csv(write_file("in.csv", data), **options).collect()


def test_any_split_size_matches_sequential_read(settings):
    text = 'id,note\n1,5" disk\n2,"two\nlines, ""quoted"""\n3,"x"\n'
    for split_size in range(1, len(text) + 1):
        settings(split_size=split_size)
        assert read_csv_content(text) == list(csv.DictReader(io.StringIO(text)))


quoted_fields = st.text('a,"\r\n', max_size=5).map(lambda text: '"' + text.replace('"', '""') + '"')
csv_rows = st.lists(
    st.tuples(quoted_fields | st.sampled_from(["b", 'b"', 'b""c']), quoted_fields | st.just("")), max_size=5
)


@settings(max_examples=400)
@given(csv_rows, st.sampled_from(["\n", "\r\n", "\r", "\n\n"]), st.booleans(), *[st.integers(1, 12) | st.just(999)] * 2)
@pytest.mark.slow
def test_any_split_and_block_size_matches_csv_module(
    rows, line_terminator, has_final_terminator, split_size, block_size
):
    text = line_terminator.join(["x,y", *map(",".join, rows)]) + line_terminator * has_final_terminator
    actual = read_in_splits(write_file("in", text), "csv", split_size, block_size, delimiter=",")
    assert [record for _, record in actual] == list(csv.DictReader(io.StringIO(text, newline="")))
    assert actual == read_in_splits("in", "csv", 1000, delimiter=",")


@settings(max_examples=1500)
@given(st.text('aé,"\r\n\x1f', min_size=1, max_size=14), st.integers(1, 3), st.booleans())
def test_vectorized_tokenizer_matches_csv_module_or_falls_back(text, column_count, is_quoted):
    tokenizer = Tokenizer(",", is_quoted)
    if separated_fields := tokenizer._tokenize_vectorized(text.encode(), column_count):
        fields = separated_fields.decode().split("\x1f")[:-1]
        rows = tokenizer.parse_rows(text)
        assert {len(row) for row in rows} <= {column_count}
        expected = [field for row in rows for field in row]
        assert fields == expected or (column_count == 1 and [*filter(None, fields)] == [*filter(None, expected)])


def test_header_is_detected_per_file():
    write_file("in/a.csv", "id,name\n1,Zoë\n".encode("utf-8-sig"))
    write_file("in/b.csv", "name;id\na b;2\n".encode("utf-8-sig"))
    assert mrflow.read_csv("in").collect() == EXPECTED_ROWS


@pytest.mark.parametrize(
    "text",
    [
        "id;name\n1;Zoë\n2;a b",
        "id\tname\r\n1\tZoë\r\n2\ta b\r\n",
        "id|name\r1|Zoë\r2|a b\r",
        "\n\nid,name\n\n1,Zoë\n,\n  \n2,a b\n,\n",
        '"id","name"\r\r\n"1","Zoë"\r\r\n"2","a b"\r\r\n',
        "sep=;\nid;name\n1;Zoë\n2;a b\n",
        'id, name\n1, Zoë\n2, "a b"\n',
        "id ,name,,\n1,Zoë,,\n2,a b,,\n",
    ],
)
def test_dialect_is_detected(text):
    assert read_csv_content(text) == EXPECTED_ROWS


def test_non_utf8_file_requires_encoding_option():
    data = "id,name\n1,Zoë\n2,a b\n"
    for encoding in "utf-16", "cp1252":
        assert read_csv_content(data.encode(encoding), encoding=encoding) == EXPECTED_ROWS
        with pytest.raises(mrflow.MrflowError, match=r"(?s)in.csv, line [12].*encoding="):
            read_csv_content(data.encode(encoding))


@pytest.mark.parametrize(
    "preamble",
    ["Report\n", "Report,\n", "Report\n\n", "Sales, by day, 2024\n", "Sales, November\n", '"Open\n'],
)
def test_preamble_error_suggests_skip_rows(preamble):
    text = preamble + "id,name\n1,Zoë\n2,a b\n"
    with pytest.raises(mrflow.MrflowError, match="skip_rows="):
        read_csv_content(text)
    assert read_csv_content(text, skip_rows=1) == EXPECTED_ROWS


def test_full_width_preamble_is_not_detected_as_header():
    text = "Report;2026\nday;units\n2026-11-02;4\n2026-11-03;\n"
    with pytest.raises(mrflow.MrflowError, match=r"could be its header.*skip_rows="):
        read_csv_content(text)
    assert read_csv_content(text, skip_rows=1) == read_csv_content(text, columns=["day", "units"])
    assert len(read_csv_content("day;units\nnone;none\n2026-11-02;4\n")) == 2


def test_header_is_not_detected_as_preamble():
    for text in "name,score\nann,absent\nbob,3\n", "name, city\nann,Oslo\nbob,Rome\n", "name,2024\nann,1\nbob,2\n":
        assert [row["name"] for row in read_csv_content(text)] == ["ann", "bob"]
    assert read_csv_content("name,2024\nann,absent\nbob,2\n", columns=["2024"]) == [{"2024": "absent"}, {"2024": "2"}]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("a,b;c\n1,2;3\n", {}, "both ',' and ';' are possible delimiters"),
        ("a\n", {"skip_rows": 5}, "fewer lines than skip_rows"),
        ("a,a\nname,count\nx,2\n", {}, "has a column with no name or a duplicate"),
        ("a,b\n1,2\n3\n", {}, r"(?s)line 3: '3'.*1 field where the first row has 2"),
        ('a,b\n"1"x,2\n3,4\n', {}, r"(?s)line 2.*Invalid quoting"),
        ('a,b\n1,2\n3,"open\n', {}, "line 3: a quote is never closed"),
        ("a,b\n1,2\n", {"columns": ["c"]}, "has no column 'c'"),
        ("a;b\n1,5,5;2\n", {"types": {"a": float}}, "cannot convert '1,5,5' in column 'a'"),
        ("a,b\n,2\n", {"types": {"a": int}}, r"use an optional type"),
        ("a,b\n01/02/2024,2\n", {"types": {"a": dt.date}}, "cannot convert '01/02/2024'"),
    ],
)
def test_invalid_or_ambiguous_input_is_reported(text, options, expected):
    with pytest.raises(mrflow.MrflowError, match=expected):
        read_csv_content(text, **options)


def test_types_and_columns_options_convert_and_select():
    text = "ID,Is Open,day,size,other\n1,FALSE,2024-01-02,,x\n"
    types = {"id": int, "is_open": bool, "day": dt.date, "size": float | None}
    assert read_csv_content(text, types=types, columns=[*types]) == [
        {"id": 1, "is_open": False, "day": dt.date(2024, 1, 2), "size": None}
    ]
    assert read_csv_content("1,a,b\n", header=False, types=[int], columns=[2, 0]) == [("b", 1)]
    assert read_csv_content("1,a\n", header=False) == [("1", "a")]


def test_long_field_and_empty_file_are_read():
    assert read_csv_content(f'a\n"{"x" * 300_000}"\n') == [{"a": "x" * 300_000}]
    assert read_csv_content("") == read_csv_content("a,b\n") == []


def test_hive_partition_directories_become_columns():
    write_file("in/year=2024/city=a%2Fb/data.csv", "x\n1\n")
    assert mrflow.read_csv("in", types={"year": int}).collect() == [{"x": "1", "year": 2024, "city": "a/b"}]


def test_literal_quotes_require_quoted_false(settings):
    settings(split_size=9)
    path = write_file("in.tsv", 'id\ttitle, full\n1\t"Heroes", live\n2\tdisk, 12"\n')
    with pytest.raises(mrflow.MrflowError, match="quoted=False"):
        mrflow.read_csv(path).collect()
    assert [row["title, full"] for row in mrflow.read_csv(path, quoted=False).collect()] == [
        '"Heroes", live',
        'disk, 12"',
    ]


def test_headerless_output_requires_header_false():
    target = write_dataset([("a", 1), ("b", 2)], "tsv")
    with pytest.raises(mrflow.MrflowError, match="was written with no header"):
        mrflow.read_csv("out")
    assert mrflow.read_csv(target, header=False, types=[str, int]).collect() == [("a", 1), ("b", 2)]
