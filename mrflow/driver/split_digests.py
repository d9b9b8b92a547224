"""Digests of the splits of growing files. A split's digest covers its file up to just past its end."""

from __future__ import annotations

from contextlib import suppress

import xxhash

from mrflow.filesystem.path import Location
from mrflow.formats.file_listing import InputFile, wrap_input_errors
from mrflow.formats.splits import Split
from mrflow.storage.artifacts import CHECKSUM_CHUNK_BYTES
from mrflow.storage.metadata_files import compute_digest, load_document, save_document

_MAX_MARGIN_BYTES = 64 << 10  # For the last line of a split. If an attempt reads more, it depends on the whole file.


def assign_prefix_digests(splits: list[Split], cache_file: Location, *, save_cache: bool) -> None:
    """Set the prefix of each of `splits` that is not the last of its file. `cache_file` spares unchanged files."""
    splits_by_file: dict[str, list[Split]] = {}
    for split in splits:
        if split.stop is not None and _get_prefix_size(split) < split.file.info.size:
            splits_by_file.setdefault(split.file.location.path, []).append(split)
    if not splits_by_file:
        return
    saved_digests, digests = load_document(cache_file, dict[str, list[str]]) or {}, {}
    for file_splits in splits_by_file.values():
        file, sizes = file_splits[0].file, list(map(_get_prefix_size, file_splits))
        key = compute_digest(file.digest, sizes)
        digests[key] = saved_digests.get(key) or _hash_prefixes(file, sizes)
        for split, size, digest in zip(file_splits, sizes, digests[key], strict=False):
            split.prefix_size, split.prefix_digest = size, digest
    if save_cache and digests != saved_digests:
        with suppress(OSError):  # A failure to write the cache is harmless.
            save_document(cache_file, digests)


def _get_prefix_size(split: Split) -> int:
    assert split.stop is not None
    return split.stop + min(_MAX_MARGIN_BYTES, (split.stop - split.start) // 8 + 1)


def _hash_prefixes(file: InputFile, sizes: list[int]) -> list[str]:
    """Return the digest of the first bytes of `file` for each of `sizes`, or none if it no longer has its digest."""
    hasher, digests, offset = xxhash.xxh3_128(), [], 0
    with wrap_input_errors(file.location), file.location.open(seekable=False) as stream:
        for size in [*sizes, file.info.size]:
            while chunk := stream.read(min(CHECKSUM_CHUNK_BYTES, size - offset)):
                hasher.update(chunk)
                offset += len(chunk)
            digests.append(hasher.hexdigest())
    return digests[:-1] if digests[-1] == file.digest else []
