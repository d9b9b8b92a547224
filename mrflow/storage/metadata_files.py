"""Small JSON metadata files that contain the format version and a checksum of their body."""

import json
from typing import TypeVar

import msgspec
import xxhash

from mrflow.errors import FormatVersionError
from mrflow.filesystem.path import Location

FORMAT_VERSION = 2

T = TypeVar("T")


class Document(msgspec.Struct, kw_only=True):
    """The base class of all structs that are stored as JSON. A new field requires a default, so that old files load."""


class _Envelope(msgspec.Struct):
    format: int
    checksum: str = ""
    body: msgspec.Raw = msgspec.Raw(b"null")


def compute_digest(*values: object) -> str:
    """Return a 24-character hash of `values`, which are strings, numbers, bytes, or lists and dicts of these."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, default=bytes.hex).encode())[:24]


def validate_format_version(version: int, url: str) -> None:
    if version > FORMAT_VERSION:
        raise FormatVersionError(
            f"{url} has format version {version}, and this mrflow reads up to version {FORMAT_VERSION}. Upgrade mrflow."
        )


def save_document(location: Location, document: object, *, exclusive: bool = False, durable: bool = False) -> None:
    body = msgspec.json.encode(document)
    envelope = _Envelope(FORMAT_VERSION, xxhash.xxh3_64_hexdigest(body, FORMAT_VERSION), msgspec.Raw(body))
    location.write(msgspec.json.encode(envelope), exclusive=exclusive, durable=durable)


def load_document(location: Location, cls: type[T]) -> T | None:
    """Return the `cls` at `location`, or None if the file is missing or corrupt. Earlier format versions load too."""
    try:
        envelope = msgspec.json.decode(location.read(), type=_Envelope)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError, UnicodeDecodeError):
        return None
    if envelope.format < 1:
        return None
    validate_format_version(envelope.format, location.url)
    if envelope.checksum != xxhash.xxh3_64_hexdigest(bytes(envelope.body), envelope.format):
        return None
    return msgspec.json.decode(envelope.body, type=cls)


def escape_surrogates(text: str) -> str:
    """Return `text` with the lone surrogates of an undecodable file name escaped, so that JSON can encode it."""
    return text.encode(errors="backslashreplace").decode()
