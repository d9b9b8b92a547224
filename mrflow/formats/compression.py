"""Compression codecs, detected by file extension. Every codec library used here raises on a truncated file."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import lz4.frame
from backports import zstd

EXTENSION_BY_CODEC = {"gzip": ".gz", "bz2": ".bz2", "xz": ".xz", "zstd": ".zst", "lz4": ".lz4", "zip": ".zip"}
_CODEC_BY_EXTENSION = {extension: codec for codec, extension in EXTENSION_BY_CODEC.items()} | {
    ".gzip": "gzip",
    ".zstd": "zstd",
}
# Hadoop and other tools write these formats, but none of mrflow's dependencies can read them.
_UNSUPPORTED_CODECS = {
    ".snappy": "Snappy",
    ".deflate": "deflate",
    ".lzo": "LZO",
    ".lzo_deflate": "LZO",
    ".br": "Brotli",
    ".7z": "7-Zip",
    ".rar": "RAR",
}
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # The window of `zstd --long=31`.
_OPENERS: dict[str, Any] = {"bz2": bz2.open, "xz": lzma.open, "zstd": zstd.open, "lz4": lz4.frame.open}
_DECOMPRESSION_ERRORS = (
    EOFError,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    zipfile.BadZipFile,
    RuntimeError,
)


def detect_codec(file_name: str) -> str | None:
    return _CODEC_BY_EXTENSION.get("." + file_name.rpartition(".")[2].lower())


def detect_unsupported_codec(file_name: str) -> str | None:
    return _UNSUPPORTED_CODECS.get("." + file_name.rpartition(".")[2].lower())


def is_corruption_error(error: Exception) -> bool:
    """Return True if `error` comes from a decompressor and not from the underlying storage."""
    return isinstance(error, _DECOMPRESSION_ERRORS) or (type(error) is OSError and error.errno is None)


@contextmanager
def open_decompressor(file: IO[bytes], codec: str | None) -> Iterator[Any]:
    if codec is None:
        yield file
    elif codec == "zip":
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
            if len(names) != 1:
                raise zipfile.BadZipFile(f"the archive contains {len(names)} files, but must contain exactly one")
            with archive.open(names[0]) as member:
                yield member
    elif codec == "zstd":
        with zstd.open(file, "rb", options=_ZSTD_OPTIONS) as stream:
            yield stream
    else:
        with _OPENERS.get(codec, gzip.open)(file, "rb") as stream:
            yield stream


@contextmanager
def open_compressor(file: IO[bytes], codec: str | None) -> Iterator[Any]:
    """Yield a stream that compresses into `file` with `codec`. The output does not depend on the current time."""
    if codec is None:
        yield file
    elif codec == "zip":
        entry = zipfile.ZipInfo("part")
        entry.compress_type = zipfile.ZIP_DEFLATED
        with zipfile.ZipFile(file, "w") as archive, archive.open(entry, "w", force_zip64=True) as member:
            yield member
    elif codec == "gzip":
        with gzip.GzipFile("", "wb", 6, file, mtime=0) as stream:
            yield stream
    else:
        with _OPENERS[codec](file, "wb") as stream:
            yield stream
