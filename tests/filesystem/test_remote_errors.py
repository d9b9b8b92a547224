"""Responses of stores and clients that differ from those of AWS."""

import errno
import urllib.error

import pytest
import requests
from botocore.exceptions import ClientError
from fsspec.implementations.memory import MemoryFileSystem

import mrflow
from mrflow.filesystem import retry
from mrflow.filesystem.path import Location, parse_file_info
from tests.helpers import build_and_get_error, build_and_read, make_job


def create_location(tmp_path, protocol="memory", **methods):
    filesystem = type("FileSystem", (MemoryFileSystem,), methods)
    return Location((filesystem, (), {}), f"{protocol}://", f"{tmp_path}/file")


def test_failed_precondition_raises_file_exists_error(tmp_path):
    def put_file(self, source, target, **options):
        response = {"Error": {"Code": "PreconditionFailed"}, "ResponseMetadata": {"HTTPStatusCode": 412}}
        raise OSError(errno.EINVAL, "A precondition did not hold") from ClientError(response, "PutObject")

    with pytest.raises(FileExistsError):
        create_location(tmp_path, put_file=put_file).write(b"", exclusive=True)


def test_move_on_azure_does_not_depend_on_asynchronous_copy(tmp_path):
    source = create_location(tmp_path, "abfs", cp_file=lambda self, source, target: None)
    source.write(b"data")
    source.move_to(source.parent / "moved")
    assert (source.parent / "moved").read() == b"data"


@pytest.mark.parametrize(("attribute", "status"), [("code", 429), ("status_code", 503)])
def test_throttling_by_gcs_and_azure_is_retried(attribute, status, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_DELAYS_SECONDS", (0,))
    errors = [type("HttpError", (Exception,), {attribute: status})()]

    def cat_file(self, path, **options):
        if errors:
            raise errors.pop()
        return b"data"

    assert create_location(tmp_path, cat_file=cat_file).read() == b"data"


def test_placeholder_etag_is_ignored():
    old_info, new_info = (
        parse_file_info({"ETag": f'"{"0" * 32}-1"', "size": 4, "LastModified": mtime}) for mtime in (1, 2)
    )
    assert not old_info.etag and old_info.version_token != new_info.version_token


def raise_with_requests(status):
    response = requests.Response()
    response.status_code = status
    response.raise_for_status()


def raise_with_urllib(status):
    if status >= 400:
        raise urllib.error.HTTPError("http://127.0.0.1/", status, "", {}, None)


@pytest.mark.parametrize("raise_for_status", [raise_with_requests, raise_with_urllib])
def test_http_404_is_bad_record_and_transient_status_is_retried(raise_for_status, settings):
    settings(max_bad_records=5, retries=1)
    assert build_and_read(make_job(lambda: mrflow.from_sequence([200, 404]).map(raise_for_status))) == [None]
    for status in 408, 429, 503:
        assert "after 2 attempts" in build_and_get_error(
            make_job(lambda status=status: mrflow.from_sequence([status]).map(raise_for_status))
        )
