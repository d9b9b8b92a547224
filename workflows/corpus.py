"""Text corpus cleaning: blocklist filtering, deduplication, a train/test split and sharded output.

    mrflow run --module workflows.corpus CleanCorpus --documents 'corpus/**/*.txt' --blocked-words blocked.txt

Near duplicates are detected with MinHash. Two documents that share most of their word shingles very likely have equal
minimum hashes in at least one band. Of the documents with an equal band, only the first by path is retained.
"""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import luigi
import numpy as np

import mrflow

Document = tuple[str, str]  # (path, text)
WORDS_PER_SHINGLE, BAND_COUNT, HASHES_PER_BAND = 5, 12, 10
MULTIPLIERS = np.array(
    [pow(0x9E3779B97F4A7C15, power, 1 << 64) for power in range(1, BAND_COUNT * HASHES_PER_BAND + 1)], np.uint64
)


def compute_digest(document: Document) -> bytes:
    """Return a digest of the text of `document` that ignores letter case and whitespace differences."""
    return hashlib.blake2b(" ".join(document[1].lower().split()).encode(), digest_size=16).digest()


def iter_minhash_bands(document: Document) -> Iterator[tuple[bytes, str]]:
    path, text = document
    words = text.lower().split()
    shingles = {
        " ".join(words[start : start + WORDS_PER_SHINGLE])
        for start in range(max(1, len(words) - WORDS_PER_SHINGLE + 1))
    }
    hashes = np.fromiter((zlib.crc32(shingle.encode()) for shingle in shingles), np.uint64)
    min_hashes = np.array([(hashes * multiplier).min() for multiplier in MULTIPLIERS])
    for band in min_hashes.reshape(BAND_COUNT, HASHES_PER_BAND):
        yield band.tobytes(), path


def select_duplicates(band_and_paths: tuple[bytes, Sequence[str]]) -> list[tuple[str, None]]:
    """Return every path in `band_and_paths` except the first in sort order, as keys for `subtract_by_key`."""
    return [(path, None) for path in sorted(band_and_paths[1])[1:]]


class CleanCorpus(mrflow.Job):
    documents = luigi.Parameter()
    blocked_words = luigi.Parameter()
    shard_size = luigi.Parameter(default="128MB")
    root = luigi.Parameter(default="output/corpus")

    def requires(self) -> dict[str, Any]:
        return {"documents": mrflow.Files(self.documents), "blocked": mrflow.Files(self.blocked_words)}

    def output(self) -> dict[str, mrflow.DatasetTarget]:
        return {
            name: mrflow.DatasetTarget(f"{self.root}/{name}", "jsonl", part_size=self.shard_size)
            for name in ("train", "test")
        }

    def flow(self) -> dict[str, mrflow.Dataset[dict[str, str]]]:
        blocklist = set(mrflow.read_text(self.input()["blocked"]).map(str.lower).collect())

        def is_allowed(document: Document) -> bool:
            allowed = blocklist.isdisjoint(document[1].lower().split())
            mrflow.incr_counter("documents", "allowed" if allowed else "blocked")
            return allowed

        allowed_documents = mrflow.read_files(self.input()["documents"], errors="replace").filter(is_allowed)
        distinct_documents = allowed_documents.key_by(compute_digest).reduce_by_key(min).values().persist()
        near_duplicates = distinct_documents.flat_map(iter_minhash_bands).group_by_key().flat_map(select_duplicates)
        deduplicated = distinct_documents.subtract_by_key(near_duplicates)
        records = deduplicated.map(lambda document: {"path": document[0], "text": document[1]})
        train, test = records.random_split([0.9, 0.1], seed=1)
        return {"train": train, "test": test}
