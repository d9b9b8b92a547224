"""Tests of atomicity, durability and corruption detection in stored files."""

import os
import pickle
from pathlib import Path

import luigi
import pytest

import mrflow
from mrflow.batch import pickling
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import CorruptArtifactError, FormatVersionError
from mrflow.filesystem.urls import parse_location
from mrflow.storage import metadata_files
from mrflow.storage.artifacts import create_artifact
from mrflow.storage.blocks import encode_segment, read_block, write_block
from tests.driver import crashing  # noqa: F401  The import registers the crash:// protocol.
from tests.helpers import WordCountJob, build_task, flip_bit, write_file


@pytest.fixture(params=["local", "s3"])
def url(request, tmp_path):
    return request.getfixturevalue("s3").url if request.param == "s3" else str(tmp_path / "store")


@pytest.mark.parametrize("protocol_prefix", ["", "crash://"])
def test_exclusive_write_fails_if_file_exists(url, protocol_prefix):
    url = url if "://" in url else protocol_prefix + url
    (file := parse_location(url) / "a").write(b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        file.write(b"second", exclusive=True)
    assert file.read() == b"first"
    assert list(parse_location(url).list_files()) == ["a"]


def test_remove_does_not_expand_glob_characters(url):
    for name in "a[1]", "a1", "b::c":
        (parse_location(url) / name).write(b"")
    (parse_location(url) / "a[1]").remove()
    assert sorted(parse_location(url).list_files()) == ["a1", "b::c"]


@pytest.mark.parametrize("format", [None, luigi.format.Gzip, luigi.format.Nop])
def test_file_target_write_is_atomic(url, format):
    target, data = mrflow.FileTarget(f"{url}/deep/file", format), "é\n" if format is None else b"x\n"
    with pytest.raises(ZeroDivisionError), target.open("w") as file:
        file.write(data)
        raise ZeroDivisionError
    assert not target.exists()
    with target.open("w") as file:
        file.write(data)
        assert not target.exists()
    with target.open() as file:
        assert list(file) == [data]
    target.remove()
    assert not target.exists()


def test_file_target_temporary_path_is_renamed_to_target(url):
    target = mrflow.FileTarget(f"{url}/file")
    with target.temporary_path() as path:
        parse_location(path).write(b"x")
    assert target.fs.listdir(url) == [target.path]


def test_block_bit_flip_and_truncation_are_detected_at_every_offset(tmp_path):
    root = parse_location(tmp_path)
    with create_artifact(root, "block", durable=False) as file:
        write_block(file, 3, [(bucket, encode_segment(RowBatch([bucket], ["key"]))) for bucket in (0, 0, 2)])
    intact_bytes = Path("block").read_bytes()
    assert [record for batch in read_block(root, file.artifact) for record in batch] == [("key", 0)] * 2 + [("key", 2)]
    for offset in range(len(intact_bytes)):
        for corrupt_file in flip_bit, os.truncate:
            Path("block").write_bytes(intact_bytes)
            corrupt_file("block", offset)
            with pytest.raises(CorruptArtifactError):
                list(read_block(root, file.artifact))


def test_metadata_file_checksum_and_format_version_are_validated():
    metadata_files.save_document(location := parse_location("document"), {"count": 1})
    assert metadata_files.load_document(location, dict) == {"count": 1}
    intact_bytes = location.read()
    write_file("document", intact_bytes.replace(b'"count":1', b'"count":2'))
    assert metadata_files.load_document(location, dict) is None
    write_file("document", intact_bytes.replace(b'"format":2', b'"format":3'))
    with pytest.raises(
        FormatVersionError, match="document has format version 3, and this mrflow reads up to version 2"
    ):
        metadata_files.load_document(location, dict)


def test_pickled_records_are_independent_copies_even_with_reference_cycle():
    shared, cycle = [1], []
    cycle.append(cycle)
    for records in [shared, shared], [shared, shared, cycle]:
        (copies,) = pickle.loads(pickling.dumps((records,)))
        assert copies[0] == copies[1] and copies[0] is not copies[1]
    assert copies[2][0] is copies[2]


def test_data_is_fsynced_before_commit_record_is_linked(monkeypatch):
    synced_inodes, fsync, link = [], os.fsync, os.link

    def record_fsync(descriptor):
        synced_inodes.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def check_link(source, target):
        if target.endswith(".receipt.json"):
            (data,) = Path(target).parent.glob("*.data") if "map-" in target else Path(target).parent.glob("part*")
            assert synced_inodes[-3:] == [data.stat().st_ino, data.parent.stat().st_ino, os.stat(source).st_ino]
            checked_paths.append(target)
        link(source, target)

    checked_paths = []
    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(os, "link", check_link)
    write_file("in", "a\n")
    build_task(WordCountJob())
    assert len(checked_paths) == 2
    assert Path(".mrflow").stat().st_mode & 0o077 == 0
