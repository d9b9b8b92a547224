"""Text reading: splits, line terminators, compression, path matching and URLs."""

import bz2
import gzip
import http.server
import io
import lzma
import threading
import zipfile
from functools import partial
from pathlib import Path

import luigi.mock
import lz4.frame
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

import mrflow
from mrflow.filesystem.urls import parse_location
from mrflow.formats import create_reader
from mrflow.formats.base import ReadOptions
from mrflow.formats.file_listing import list_files
from mrflow.formats.splits import partition_files
from tests.helpers import WordCountJob, build_and_get_error, build_and_read, get_job_history, make_job, write_file


def make_zip_archive(data, names=("data.txt",)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstd.compress,
    "lz4": lz4.frame.compress,
}


def read_in_splits(path, format, split_size, block_size=1 << 20, **options):
    """Return (line number, record) pairs from `path`, read split by split as partitions do, without running a job."""
    reader, read_options, numbered_records, in_quotes = (
        create_reader(format, options),
        ReadOptions(batch_bytes=8 * block_size),
        [],
        False,
    )
    for partition_splits in partition_files(list_files(parse_location(path)), reader.can_split, split_size):
        for split in partition_splits:
            split.starts_in_quotes = in_quotes
            for batch in reader.read_records(split, read_options):
                numbered_records += [(batch.origin(index).line, record) for index, record in enumerate(batch)]
            in_quotes = (
                reader.has_multiline_records
                and split.stop is not None
                and reader.scan_quote_state(split, read_options)[in_quotes]
            )
    return numbered_records


def test_any_split_size_reads_each_line_once(settings):
    data = "a\r\nb\r\n日本é\r\nc".encode()
    for split_size in range(1, len(data) + 2):
        settings(split_size=split_size)
        assert mrflow.read_text(write_file("in", data)).collect() == ["a", "b", "日本é", "c"]


@given(
    st.text("a\r\né\f", max_size=14),
    st.integers(1, 9),
    st.integers(1, 9),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_split_and_block_size_matches_sequential_read(text, split_size, block_size, encoding):
    lines = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
    assert read_in_splits(
        write_file("in", text.encode(encoding)), "text", split_size, block_size, encoding=encoding
    ) == [*enumerate(lines, 1)]


def test_unicode_separators_do_not_terminate_line():
    assert mrflow.read_text(write_file("in", "a\fb\u2028c\x85d\n")).collect() == ["a\fb\u2028c\x85d"]


@pytest.mark.parametrize("extension", CODECS)
def test_concatenated_compressed_streams_are_all_read(extension):
    compress = CODECS[extension]
    assert mrflow.read_text(write_file(f"IN.{extension.upper()}", compress(b"a\n") + compress(b"b\n"))).collect() == [
        "a",
        "b",
    ]


@pytest.mark.parametrize("extension", [*CODECS, "zip"])
@pytest.mark.parametrize("retained_fraction", [0, 0.5, 0.999])
def test_truncated_compressed_file_is_rejected(extension, retained_fraction):
    data = CODECS.get(extension, make_zip_archive)("".join(f"{number}\n" for number in range(2000)).encode())
    with pytest.raises(mrflow.MrflowError, match=rf"in.{extension} is not a valid"):
        mrflow.read_text(write_file(f"in.{extension}", data[: int(len(data) * retained_fraction)])).count()


def test_zip_archive_must_contain_one_file():
    assert mrflow.read_text(write_file("one.zip", make_zip_archive("a\n"))).collect() == ["a"]
    with pytest.raises(mrflow.MrflowError, match="contains 2 files"):
        mrflow.read_text(write_file("two.zip", make_zip_archive("a\n", "xy"))).collect()


def test_literal_paths_directories_and_globs_match_expected_files():
    for name in "a[1].txt", "a1.txt", "with space.txt", "_SUCCESS", ".hidden", "_temporary/x", "deep/_b.py", "deep/c":
        write_file(f"in/{name}", name)
    assert mrflow.read_text("in/a[1].txt").collect() == ["a[1].txt"]
    assert mrflow.read_text("in").collect() == ["a1.txt", "a[1].txt", "deep/c", "with space.txt"]
    assert mrflow.read_text("in/*").collect() == mrflow.read_text("in").collect()
    assert mrflow.read_text("in/**/*.py").collect() == ["deep/_b.py"]
    path = Path("in/with space.txt").absolute()
    assert mrflow.read_text([path], include_path=True).collect() == [(str(path), path.name)]


def test_glob_without_matches_fails(project):
    assert "No input file matches" in build_and_get_error(make_job(lambda: mrflow.read_text("in/*.txt")))
    assert not mrflow.Files("in/*.txt").complete()
    project.write_file("jobs.py", "from tests.helpers import WordCountJob")
    project.environment = {"PYTHONPATH": str(Path(__file__).parents[2])}
    assert "No input file matches in/*.txt" in project.run_mrflow(
        "run", "WordCountJob", "--source", "in/*.txt", status=1
    )
    assert not Path("out").exists()


@pytest.mark.slow
def test_small_files_are_coalesced_into_few_partitions():
    for number in range(10_000):
        write_file(f"in/{number}.txt", "a\n")
    assert build_and_read(WordCountJob()) == [("a", 10_000)]
    assert len(get_job_history(WordCountJob()).steps[0].commit_records) <= 8


def test_luigi_file_targets_are_read():
    targets = (
        luigi.LocalTarget("plain"),
        luigi.LocalTarget("compressed", luigi.format.Gzip),
        luigi.mock.MockTarget("mock"),
    )
    for target, data in zip(targets, ["a\n", b"b\n", "c\n"], strict=True):
        with target.open("w") as file:
            file.write(data)
    assert build_and_read(make_job(lambda: mrflow.read_text(targets))) == ["a", "b", "c"]


def test_http_input_is_read_and_tracked_with_query_redacted():
    write_file("site/words.txt.gz", gzip.compress(b"a b\n"))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=Path("site").absolute())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            task = WordCountJob(source=f"http://127.0.0.1:{server.server_port}/words.txt.gz?token=secret")
            assert build_and_read(task) == [("a", 1), ("b", 1)]
            write_file("site/words.txt.gz", gzip.compress(b"a different line\n"))
            assert not task.complete()
        finally:
            server.shutdown()
    assert "secret" not in repr(task.requires())


@pytest.mark.parametrize(
    ("read", "prefix"), [(mrflow.read_text, "a\n"), (mrflow.read_csv, 'a\n"open\n' + "x\n" * 3000)]
)
def test_record_over_max_record_size_is_rejected(settings, read, prefix):
    settings(max_record_size=1000, max_bad_records=5)
    with pytest.raises(mrflow.MrflowError, match=r"in, line 2: a record is over 1,000 bytes.*max_record_size"):
        read(write_file("in", prefix + "x" * 1001 * (read is mrflow.read_text))).collect()
    assert mrflow.read_text(write_file("at_limit", ("x" * 1000 + "\r\n") * 3)).count() == 3
