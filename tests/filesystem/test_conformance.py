"""Conformance tests of each file system in its supported roles: input, output and work directory."""

import errno
import os
import shutil
import uuid
from pathlib import Path

import fsspec
import pandas as pd
import pyarrow.fs
import pytest
from botocore.exceptions import ClientError, EndpointConnectionError
from fsspec.implementations.arrow import ArrowFSWrapper

import mrflow
from mrflow.filesystem import retry
from mrflow.filesystem.path import parse_file_info
from mrflow.filesystem.urls import parse_location
from tests.filesystem.file_servers import PASSWORD, USER
from tests.helpers import (
    WordCountJob,
    build_and_get_error,
    build_and_list_computed,
    build_and_read,
    build_task,
    make_job,
    write_file,
)
from tests.project import ROOT
from tests.servers import run_server


class ArrowLocalFileSystem(ArrowFSWrapper):
    """A local file system wrapped in `ArrowFSWrapper`, like fsspec's HDFS implementation."""

    protocol = "arrowdisk"

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


fsspec.register_implementation("arrowdisk", ArrowLocalFileSystem, clobber=True)


@pytest.fixture(scope="session")
def file_servers(tmp_path_factory):
    environment = {"PYTHONPATH": str(ROOT)}
    with (
        run_server(
            tmp_path_factory.mktemp("ftp"),
            "-m",
            "tests.filesystem.file_servers",
            "ftp",
            "{port}",
            environment=environment,
        ) as ftp,
        run_server(
            tmp_path_factory.mktemp("sftp"),
            "-m",
            "tests.filesystem.file_servers",
            "sftp",
            "{port}",
            environment=environment,
        ) as sftp,
    ):
        yield {"ftp": ftp, "sftp": sftp}


@pytest.fixture(params=["s3", "sftp", "ftp", "arrow", "no hard links"])
def store(request, tmp_path, monkeypatch):
    """Return the URL of an empty directory."""
    if request.param == "s3":
        return request.getfixturevalue("s3").url
    if request.param == "arrow":
        return f"arrowdisk://{tmp_path}/store"
    if request.param == "no hard links":

        def raise_not_permitted(*_):
            raise OSError(errno.EPERM, "Operation not permitted")

        fsync = os.fsync
        monkeypatch.setattr(os, "link", raise_not_permitted)
        monkeypatch.setattr(
            os, "fsync", lambda descriptor: raise_not_permitted() if os.path.isdir(descriptor) else fsync(descriptor)
        )
        return str(tmp_path / "store")
    monkeypatch.setenv("HOME", str(tmp_path))  # paramiko searches HOME for SSH keys.
    port = request.getfixturevalue("file_servers")[request.param].port
    return f"{request.param}://{USER}:{PASSWORD}@127.0.0.1:{port}/{uuid.uuid4().hex}"


def assert_inputs_readable(url, settings):
    settings(split_size=7)
    assert mrflow.read_text(f"{url}/in/*.txt").collect() == ["a b", "b c", "c d", "d"]
    settings(split_size=None)
    assert mrflow.read_text(f"{url}/in").count() == 4
    for read_parquet in mrflow.read_parquet, mrflow.scan_parquet:
        assert len(read_parquet(f"{url}/t.parquet").collect()) == 2
    with pytest.raises(mrflow.MrflowError, match="No input file matches"):
        mrflow.read_text(f"{url}/in/absent.txt").collect()


def get_input_files():
    return {"in/a.txt": b"a b\nb c\nc d\n", "in/b.txt": b"d\n", "t.parquet": pd.DataFrame({"n": [1, 2]}).to_parquet()}


@pytest.mark.slow
def test_store_supports_input(store, settings):
    for name, data in get_input_files().items():
        (parse_location(store) / name).write(data)
    assert_inputs_readable(store, settings)
    task = build_task(WordCountJob(f"{store}/in"))
    (parse_location(store) / "in/b.txt").write(b"e\n")
    assert ("e", 1) in build_and_read(task)


@pytest.mark.slow
def test_store_supports_work_dir_and_output(store, settings):
    settings(work_dir=f"{store}/work", spill_records=2)
    task = WordCountJob(path=f"{store}/out")
    for text, counts in ("a b a\n", [("a", 2), ("b", 1)]), ("c\n", [("c", 1)]):
        write_file("in", text)
        assert not task.complete() and sorted(build_and_read(task)) == counts
    assert not [name for name in parse_location(store).list_files() if ".mrflow-" in name]
    assert PASSWORD.encode() not in b"".join(
        (parse_location(store) / name).read()
        for name in parse_location(store).list_files()
        if name.endswith("done.json")
    )


def test_exclusive_write_fails_if_file_exists(store):
    file = parse_location(store) / "nested/directory/record"
    file.write(b"first", exclusive=True)
    with pytest.raises(FileExistsError):
        file.write(b"second", exclusive=True)
    assert file.read() == b"first" and file.read(1, 3) == b"ir"
    assert list(parse_location(store).list_files()) == ["nested/directory/record"]


@pytest.mark.parametrize("store", ["sftp", "ftp"], indirect=True)
@pytest.mark.slow
def test_file_server_reconnects_and_supports_local_cluster(store, settings, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS_SECONDS", (0, 0))
    (file := parse_location(store) / "in").write(b"a b a\n")
    (file.fs.client if store.startswith("sftp") else file.fs.ftp.sock).close()
    settings(scheduler="", work_dir=f"{store}/work")
    assert sorted(build_and_read(WordCountJob(f"{store}/in", f"{store}/out"))) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(("protocol", "format"), [("zip", "zip"), ("tar", "tar"), ("tar", "gztar")])
def test_archive_supports_input(protocol, format, settings):
    for name, data in get_input_files().items():
        write_file(f"members/{name}", data)

    def create_archive():
        return shutil.make_archive("archive", format, "members")

    archive = create_archive()

    dataset = mrflow.read_text(f"{protocol}://in/*.txt::{archive}")
    assert dataset.collect() == ["a b", "b c", "c d", "d"]
    assert mrflow.read_parquet(f"{protocol}://t.parquet::{archive}").count() == 2
    task = build_task(WordCountJob(f"{protocol}://in::{archive}"))
    assert not build_and_list_computed(task)
    write_file("members/in/b.txt", "e\n")
    create_archive()
    assert ("e", 1) in build_and_read(task)


@pytest.mark.parametrize("format", ["tar", "zip"])
def test_corrupt_archive_fails_job(format):
    write_file("members/a", "hello\n")
    write_file("members/b", "world\n")
    data = Path(shutil.make_archive("intact", format, "members")).read_bytes()
    corrupt_data = data.replace(b"./b\0", b"./X\0") if format == "tar" else data[:31] + b"XX" + data[33:]
    write_file("corrupt", corrupt_data)
    assert "Cannot check the input" in build_and_get_error(make_job(lambda: mrflow.read_text(f"{format}://*::corrupt")))


def test_http_server_supports_input(website):
    write_file(website.directory / "words.txt", "a b a\n")
    assert sorted(build_and_read(WordCountJob(f"{website.url}/words.txt"))) == [("a", 2), ("b", 1)]


@pytest.mark.parametrize(
    ("url", "description"), [("http://127.0.0.1:1/x", "a web server"), ("zip://x::a.zip", "a zip archive")]
)
def test_read_only_store_is_rejected_as_output_and_work_dir(url, description, settings):
    write_file("in", "a\n")
    with pytest.raises(mrflow.MrflowError, match=f"cannot be an output: {description}"):
        WordCountJob(path=url).complete()
    settings(work_dir=url)
    with pytest.raises(mrflow.MrflowError, match=f"cannot be the work_dir: {description}"):
        WordCountJob().complete()
    assert not Path(".mrflow").exists()


def make_http_error(status_code):
    error = OSError(errno.EIO, "request failed")
    error.__cause__ = ClientError({"ResponseMetadata": {"HTTPStatusCode": status_code}}, "PutObject")
    return error


@pytest.mark.parametrize(
    "error", [EndpointConnectionError(endpoint_url="x"), make_http_error(409), make_http_error(503)], ids=repr
)
def test_transient_errors_are_retried_with_backoff(s3, monkeypatch, error):
    delays, errors, original_put_file = [], [error, error], type(s3.fs)._put_file

    async def put_file_or_raise(*arguments, **options):
        if errors:
            raise errors.pop()
        return await original_put_file(*arguments, **options)

    monkeypatch.setattr(type(s3.fs), "_put_file", put_file_or_raise)
    monkeypatch.setattr(retry.time, "sleep", delays.append)
    type(s3.fs).clear_instance_cache()
    (file := parse_location(s3.url) / "lease").write(b"x", exclusive=True)
    type(s3.fs).clear_instance_cache()
    assert file.read() == b"x" and delays == list(retry.RETRY_DELAYS_SECONDS[:2])


def test_permission_error_is_reported_as_access_denied(s3, monkeypatch):
    s3.fs.pipe(f"{s3.url}/t.parquet", get_input_files()["t.parquet"])

    async def raise_forbidden(*_, **__):
        raise PermissionError("Forbidden")

    monkeypatch.setattr(type(s3.fs), "_cat_file", raise_forbidden)
    type(s3.fs).clear_instance_cache()
    with pytest.raises(mrflow.MrflowError, match="access denied"):
        mrflow.read_parquet(f"{s3.url}/t.parquet").collect()
    type(s3.fs).clear_instance_cache()


def test_s3_keys_with_double_slash_or_brackets_are_read(s3):
    s3.fs.pipe({f"{s3.url}/n//double.txt": b"a\n", f"{s3.url}/q[1]/b.txt": b"b\n"})
    assert mrflow.read_text([f"{s3.url}/n", f"{s3.url}/q[1]/*.txt"]).collect() == ["a", "b"]


def test_etag_quotes_do_not_affect_version_token():
    assert (
        parse_file_info({"size": 1, "etag": '"0x8D"'}).version_token
        == parse_file_info({"size": 1, "etag": "0x8D"}).version_token
    )


def test_full_disk_during_output_commit_is_reported(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_file("in", "a\n")
    monkeypatch.setattr("mrflow.filesystem.local.LocalLocation.copy_to", raise_disk_full)
    assert "No space left on device\nCheck the work_dir and the output" in build_and_get_error(WordCountJob())


def test_output_path_under_regular_file_fails_and_preserves_file(store, monkeypatch):
    if store.startswith("s3:"):
        pytest.skip("an object store allows a key to be a prefix of other keys")
    monkeypatch.setattr(retry.time, "sleep", lambda _: None)
    write_file("in", "a\n")
    (parse_location(store) / "existing_file").write(b"user data")
    message = build_and_get_error(WordCountJob(path=f"{store}/existing_file/out"))
    assert "existing_file" in message and "recursion" not in message.lower(), message
    assert (parse_location(store) / "existing_file").read() == b"user data"
