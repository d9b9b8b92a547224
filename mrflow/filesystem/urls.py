"""Parsing of user-supplied paths and URLs into `Location` objects."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec

from mrflow.errors import UsageError, redact_credentials
from mrflow.filesystem.archives import ARCHIVE_PROTOCOLS, ArchiveLocation
from mrflow.filesystem.local import LocalLocation
from mrflow.filesystem.path import Location
from mrflow.filesystem.remote import FtpLocation, ServerLocation, SftpLocation

_EXTRAS_BY_PROTOCOL = {"s3": "s3", "s3a": "s3", "http": "http", "https": "http", "sftp": "sftp", "ssh": "sftp"}
_LOCATION_CLASSES = {"SFTPFileSystem": SftpLocation, "FTPFileSystem": FtpLocation, "ArrowFSWrapper": ServerLocation}
_LOCATION_CLASSES |= {"SMBFileSystem": ServerLocation, "WebHDFS": ServerLocation}
_CACHING_PROTOCOLS = {"simplecache", "filecache", "blockcache", "cached"}


def parse_location(url: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Location:
    """Return the location of `url`, a local path or fsspec URL, with the fsspec storage `options`."""
    url = os.fspath(url)
    if archive_match := re.fullmatch(rf"({'|'.join(ARCHIVE_PROTOCOLS)})(?:://(.*?))?::(.+)", url):
        archive_protocol, path, archive = archive_match.groups("")
        return ArchiveLocation(
            archive_protocol, path, parse_location(archive, (options or {}).get(archive.partition("://")[0], options))
        )
    if "://" not in url or url.startswith(("file://", "local://")):
        return LocalLocation(os.path.abspath(os.path.expanduser(url.split("://", 1)[-1])))
    if caching_protocols := _CACHING_PROTOCOLS.intersection(segment.partition("://")[0] for segment in url.split("::")):
        raise UsageError(
            f"Cannot use {redact_credentials(url)}: a caching filesystem can return stale data for a file that has "
            f"changed. Remove '{caching_protocols.pop()}::' from the URL."
        )
    protocol = url.partition("://")[0]
    try:
        if "::" not in protocol and (server_location := _create_server_location(protocol, url, options or {})):
            return server_location
        fs, path = fsspec.url_to_fs(url, **{"use_listings_cache": False, **(options or {})})
    except (ImportError, ValueError) as error:
        hint = (
            f" Install mrflow with its {_EXTRAS_BY_PROTOCOL[protocol]!r} extra."
            if protocol in _EXTRAS_BY_PROTOCOL
            else ""
        )
        raise UsageError(redact_credentials(f"Cannot open {url} ({error}).{hint}")) from None
    return Location.from_filesystem(fs, path.rstrip("/"))


def _create_server_location(protocol: str, url: str, options: Mapping[str, Any]) -> Location | None:
    """Return the location of `url` without connecting, or None if `protocol` is not that of a file server."""
    cls = fsspec.get_filesystem_class(protocol)
    location_class = next(
        (_LOCATION_CLASSES[base.__name__] for base in cls.__mro__ if base.__name__ in _LOCATION_CLASSES), None
    )
    filesystem_spec = cls, (), {**cls._get_kwargs_from_urls(url), **options}
    return (
        location_class(filesystem_spec, f"{protocol}://", cls._strip_protocol(url).rstrip("/"))
        if location_class
        else None
    )
