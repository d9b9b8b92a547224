"""Input sources, and the digests that detect whether an input has changed."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from mrflow.errors import InputError
from mrflow.filesystem.path import Location
from mrflow.filesystem.remote_map import RemoteMapperFactory, get_no_remote_mapper
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.formats.base import Reader
from mrflow.formats.file_listing import InputFile, find_manifest, list_files, wrap_input_errors
from mrflow.storage.artifacts import compute_checksum
from mrflow.storage.manifest import Manifest
from mrflow.storage.metadata_files import compute_digest, load_document, save_document

_digest_cache: dict[str, tuple[str, str]] = {}  # URL digest -> (version token, content digest), for this process.
_CONTENT_HASH_PATTERN = re.compile(r'"?[0-9a-f]{32}(-\d+)?"?')


@dataclass(eq=False)
class FileListing:
    """The files that match `pattern`, which are listed on first use."""

    pattern: Location
    creation_time: float = field(default_factory=time.monotonic)
    is_input: bool = True  # False for the rows of a job's own output table, which its merge reads.

    @property
    def cache_key(self) -> object:
        return self.pattern.identity

    @property
    def is_resolvable_by_url(self) -> bool:
        return self.pattern.is_resolvable_by_url

    def list_again(self) -> FileListing:
        return FileListing(self.pattern)

    @cached_property
    def files(self) -> list[InputFile]:
        return list_files(self.pattern)

    @cached_property
    def manifest(self) -> Manifest | None:
        """The manifest, if `pattern` is the output directory of a job."""
        has_only_parts = all(file.location.name.startswith("part-") for file in self.files)
        return find_manifest(self.pattern) if has_only_parts else None

    def get_version_tokens(self) -> list[tuple[str, str]]:
        return [(file.location.path, file.info.version_token) for file in self.files]

    def compute_digest(self) -> str:
        return compute_digest([(file.location.name, file.partition_values, file.digest) for file in self.files])

    def assign_version_digests(self) -> None:
        """Derive each file's digest from its version token without reading it, for work that is never resumed."""
        for file in self.files:
            file.digest = compute_digest(file.location.url, file.info.version_token or time.time())

    def assign_content_digests(
        self,
        cache_directory: Location,
        *,
        save_cache: bool,
        get_remote_mapper: RemoteMapperFactory = get_no_remote_mapper,
    ) -> None:
        """Set each file's digest to a hash of its content, which an edit changes and a copy or a touch does not.

        A file is read only if it has no ETag and its version token is not cached in `cache_directory`.
        """
        for file in self.files:
            file.digest = file.digest or _get_etag_digest(file)
        files = [file for file in self.files if not file.info.etag]
        if not files:
            return
        cache_file = cache_directory / f"{compute_digest(self.pattern.url)}.json"
        saved_entries = load_document(cache_file, dict[str, tuple[str, str]]) or {}
        cache_keys = [compute_digest(file.location.url) for file in files]
        for key, file in zip(cache_keys, files, strict=True):
            entries = [_digest_cache.get(key), saved_entries.get(key)]
            file.digest = file.digest or next(
                (entry[1] for entry in entries if entry and entry[0] == file.info.version_token), ""
            )
        start_time = time.time()
        unhashed_files = [file for file in files if not file.digest]
        if remote_map := get_remote_mapper(sum(file.info.size for file in unhashed_files)):
            for file, checksum in zip(unhashed_files, remote_map(_hash_file_if_unchanged, unhashed_files), strict=True):
                file.digest = checksum
        _hash_files([file for file in unhashed_files if not file.digest])
        new_entries = {
            key: (file.info.version_token, file.digest)
            for key, file in zip(cache_keys, files, strict=True)
            if file.info.has_stable_version(start_time)
        }
        _digest_cache.update(new_entries)
        if save_cache and new_entries != saved_entries:
            with suppress(OSError):  # A failure to write the cache is harmless.
                cache_directory.parent.make_private_directory()
                save_document(cache_file, new_entries)


@dataclass(eq=False, kw_only=True)
class SnapshotListing(FileListing):
    """Files of one version of the table at `pattern`. They never change, and they already have their digests."""

    snapshot_files: list[InputFile]

    def __post_init__(self) -> None:
        self.files, self.manifest = self.snapshot_files, None

    @cached_property
    def cache_key(self) -> object:
        return self.pattern.identity, self.is_input, self.compute_digest()

    @property
    def is_resolvable_by_url(self) -> bool:
        return False

    def list_again(self) -> FileListing:
        return self


def _hash_file_if_unchanged(file: InputFile) -> str:
    """Return the checksum of `file`, or "" if it is missing or differs on this worker, so that the driver hashes it."""
    with suppress(OSError):
        if (info := file.location.get_info()) and info.version_token == file.info.version_token:
            return compute_checksum(file.location)
    return ""


def _hash_files(files: list[InputFile]) -> None:
    def hash_file(file: InputFile) -> None:
        with wrap_input_errors(file.location):
            file.digest = compute_checksum(file.location)

    with ThreadPoolExecutor(4) as pool:
        large_file_results = pool.map(hash_file, [file for file in files if not 0 <= file.info.size < 1 << 20])
        for file in files:
            if 0 <= file.info.size < 1 << 20:
                hash_file(file)
        list(large_file_results)


def _get_etag_digest(file: InputFile) -> str:
    """Return a digest from the ETag of `file`. An ETag is unique only per URL, unless it is an object store's hash."""
    etag = file.info.etag
    if not etag or (_CONTENT_HASH_PATTERN.fullmatch(etag) and not file.location.is_http):
        return etag
    return compute_digest(file.location.url, etag)


def collect_files(listings: list[FileListing], include_ancestor_partitions: bool) -> list[InputFile]:
    files = [file for listing in listings for file in listing.files]
    return [file.include_ancestor_partitions() for file in files] if include_ancestor_partitions else files


@dataclass(eq=False)
class FileSource:
    listings: list[FileListing]
    reader: Reader
    include_path: bool = False
    include_ancestor_partitions: bool = False  # Whether `column=value` directories above the input path add columns.

    @property
    def manifests(self) -> list[Manifest]:
        return [listing.manifest for listing in self.listings if listing.manifest]

    @property
    def files(self) -> list[InputFile]:
        return collect_files(self.listings, self.include_ancestor_partitions)

    @cached_property
    def estimated_bytes(self) -> int:
        """The estimated uncompressed size at first access, or 0 if listing fails. No result depends on it."""
        try:
            files = [file for listing in self.listings for file in listing.list_again().files]
        except InputError:
            return 0
        return sum(file.info.size * (4 if file.codec else 1) for file in files)

    def compute_digest(self) -> str:
        paths = [file.location.url for file in self.files] if self.include_path else []
        listed_files = (file for listing in self.listings for file in listing.files)
        ancestor_values = [
            file.partition_values for file, listed in zip(self.files, listed_files, strict=True) if file is not listed
        ]
        return compute_digest([listing.compute_digest() for listing in self.listings], [*paths, *ancestor_values])


@dataclass(eq=False)
class ItemSource:
    slices: Sequence[SerializedFunction]
    unordered_digest: str = ""  # The order-independent digest of all items, if it was computed.

    def compute_digest(self) -> str:
        return compute_digest([chunk.digest for chunk in self.slices])


Source = FileSource | ItemSource
