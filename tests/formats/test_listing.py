"""Input listing: an input that cannot be listed or checked is never treated as empty, missing or unchanged."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import fsspec
import luigi
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import mrflow
from tests.helpers import build_and_read, build_task, make_job, write_dataset, write_file


@pytest.fixture
def web():
    """Yield an HTTP server that responds with `pages[path]` (a body or a status code) and the ETag `etag`."""
    site = SimpleNamespace(pages={}, etag='"same"')

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            page = site.pages.get(self.path, 404)
            self.send_response(page if isinstance(page, int) else 200)
            self.send_header("Content-Length", 0 if isinstance(page, int) else len(page))
            self.send_header("ETag", site.etag)
            self.end_headers()
            return "" if isinstance(page, int) else page

        def do_GET(self):
            self.wfile.write(self.do_HEAD().encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site.url = f"http://127.0.0.1:{server.server_port}"
        yield site
        server.shutdown()


class PerHostFileSystem(MemoryFileSystem):
    """An in-memory filesystem with separate files per host and a constant mtime. Listing `locked` is denied."""

    protocol = "perhost"
    cachable = False

    def __init__(self, host="", **options):
        super().__init__(host=host, **options)
        self.store, self.pseudo_dirs = FILES_BY_HOST.setdefault(host, ({}, [""]))

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.partition("://")[2].partition("/")[2] if "://" in path else path

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {"host": path.split("/")[2]}

    def ls(self, path, **options):
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return [self.info(entry["name"]) for entry in super().ls(path, detail=True)]

    def info(self, path, **options):
        encoding = {"contentEncoding": "gzip"} if "encoded" in path else {}
        return super().info(path) | {"mtime": 1.0} | encoding


FILES_BY_HOST = {}
fsspec.register_implementation("perhost", PerHostFileSystem, clobber=True)


def make_read_job(url, **options):
    return make_job(lambda: mrflow.read_text(url, **options))


def test_urls_with_same_basename_and_etag_are_distinct_inputs(web):
    web.pages = {"/eu/rates.txt": "eu\n", "/us/rates.txt": "us\n"}
    assert [build_and_read(make_read_job(web.url + path)) for path in web.pages] == [["eu"], ["us"]]


def test_same_path_on_different_hosts_is_distinct_input():
    for host in "ab":
        PerHostFileSystem(host).pipe("/rates.txt", host.encode())
    assert [build_and_read(make_read_job(f"perhost://{host}/rates.txt")) for host in "ab"] == [["a"], ["b"]]


def test_object_with_content_encoding_is_rejected():
    PerHostFileSystem("c").pipe("/encoded.txt", b"a\n")
    with pytest.raises(mrflow.MrflowError, match="Content-Encoding: gzip"):
        mrflow.read_text("perhost://c/encoded.txt").count()


@pytest.mark.parametrize("pattern", ["in", "in/*/*.txt", "in/**/*.txt"])
@pytest.mark.parametrize("prefix", ["", "perhost://d/"])
def test_unlistable_directory_is_reported(prefix, pattern, monkeypatch):
    def scandir(path, original_scandir=os.scandir):
        if str(path).endswith("locked"):  # The tests may run as root, which ignores permission bits.
            raise PermissionError(13, "Permission denied", path)
        return original_scandir(path)

    for path in "in/open/a.txt", "in/locked/b.txt":
        write_file(path, "a\n"), PerHostFileSystem("d").pipe(f"/{path}", b"a\n")
    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(mrflow.MrflowError, match=r"Permission denied.*in/locked"):
        mrflow.read_text(prefix + pattern).count()


def test_broken_symlink_is_reported():
    write_file("in/a", "a\n")
    os.symlink("unmounted", "in/b")
    with pytest.raises(mrflow.MrflowError, match="in/b is a broken symbolic link"):
        mrflow.read_text("in").count()


@pytest.mark.parametrize("status", [401, 503, 404, 410])
@pytest.mark.slow
def test_only_http_404_and_410_mean_missing(web, status, monkeypatch):
    monkeypatch.setattr("mrflow.filesystem.retry.RETRY_DELAYS_SECONDS", (0,))
    web.pages["/a"] = "a\n"
    task = build_task(make_read_job(f"{web.url}/a"))
    web.pages["/a"] = status
    if status in (404, 410):
        assert task.complete()
    else:
        with pytest.raises(mrflow.MrflowError, match=f"Cannot check the input {web.url}/a.*{status}"):
            task.complete()


def test_change_to_url_with_query_is_detected_without_artifacts(web, settings):
    def flow():
        mrflow.from_sequence([0]).count()
        return mrflow.read_text(f"{web.url}/a?token=1")

    settings(keep_artifacts="false")
    task = make_job(flow)
    for text in "old", "new":
        web.pages["/a?token=1"], web.etag = text, text
        luigi.build([task], local_scheduler=True)
        assert list(task.output().read()) == [text]


def test_include_path_distinguishes_and_redacts_query_strings(web):
    web.pages = {"/a?page=1": "1", "/a?page=2": "2"}
    paths = mrflow.read_text([web.url + page for page in web.pages], include_path=True).keys().collect()
    assert len(set(paths)) == 2 and "page" not in "".join(paths)


def test_fsspec_caching_url_is_rejected():
    with pytest.raises(mrflow.MrflowError, match="Remove 'simplecache::'"):
        mrflow.read_text("simplecache::memory://a")


def test_marker_and_temporary_files_are_skipped_but_glob_matched_data_is_read():
    for name in "a.csv", "x._COPYING_", "_committed_1", "_SUCCESS", "_metadata_2024.csv":
        write_file(f"in/{name}", name)
    assert mrflow.read_text("in").collect() == ["a.csv"]
    assert (
        mrflow.read_text("in/*").collect() == mrflow.read_text("in/*.csv").collect() == ["_metadata_2024.csv", "a.csv"]
    )


@pytest.mark.parametrize("pattern", ["table", "table/*/*.parquet"])
def test_delta_table_is_rejected(pattern):
    write_file("table/_delta_log/0.json", "{}"), write_file("table/day=1/part-0.parquet", "")
    with pytest.raises(mrflow.MrflowError, match="Delta table"):
        mrflow.read_parquet(pattern).count()


@pytest.mark.parametrize("pattern", ["all", "all/*/part-*"])
def test_incomplete_output_is_rejected_when_read_through_parent_directory(pattern):
    write_dataset(["a"], "text", path="all/day")
    os.remove("all/day/_SUCCESS")
    with pytest.raises(mrflow.MrflowError, match="all/day is an incomplete"):
        mrflow.read_text(pattern).count()


def test_empty_object_does_not_shadow_directory_with_same_name(s3):
    s3.fs.pipe(f"{s3.url}/events", b""), s3.fs.pipe(f"{s3.url}/events/a.txt", b"a\n")
    assert mrflow.read_text(f"{s3.url}/events/").collect() == ["a"]


def test_removing_directory_does_not_follow_symlinks():
    write_file("external/a", "a"), write_file("out/b", "b")
    os.symlink("../external", "out/link")
    mrflow.FileTarget("out").remove()
    assert Path("external/a").exists() and not Path("out").exists()


class TenantFileSystem(PerHostFileSystem):
    """A filesystem whose host is selected only by `storage_options`, not by the URL."""

    protocol = "tenant"

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {}


def test_change_to_source_with_storage_options_is_detected_without_artifacts(settings):
    def flow():
        mrflow.from_sequence([0]).count()
        return mrflow.read_text("tenant://store/a", storage_options={"host": "tenant-1"})

    fsspec.register_implementation("tenant", TenantFileSystem, clobber=True)
    settings(keep_artifacts="false")
    task = make_job(flow)
    for text in "old", "newer":
        PerHostFileSystem("tenant-1").pipe("/a", text.encode())
        luigi.build([task], local_scheduler=True)
        assert list(task.output().read()) == [text]
