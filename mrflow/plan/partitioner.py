"""The assignment of keys to buckets."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from mrflow.fingerprint.serialized_function import SerializedFunction

DEFAULT_BUCKET_COUNT, MAX_BUCKET_COUNT = 256, 4096
BUCKET_BYTES = 256 << 20  # The input bytes per bucket above which the bucket count is quadrupled.


@dataclass(frozen=True)
class Partitioner:
    """A partitioning scheme and its bucket count.

    A partition gets adjacent buckets: an equal number if `partition_count` is set, and otherwise chosen by size.
    """

    scheme: Literal["hash", "custom", "range", "even"]
    bucket_count: int
    partition_count: int | None
    serialized_function: SerializedFunction | None = None  # The user-defined partition function of the "custom" scheme.

    @classmethod
    def from_partition_count(
        cls, scheme: Literal["hash", "range"], partition_count: int | None, input_bytes: int = 0
    ) -> Partitioner:
        """Return a partitioner with many more buckets than partitions, so that a bucket's dict fits the CPU cache."""
        if partition_count is None:
            bucket_count = DEFAULT_BUCKET_COUNT
            while bucket_count < MAX_BUCKET_COUNT and input_bytes > bucket_count * BUCKET_BYTES:
                bucket_count *= 4
            return cls(scheme, bucket_count, None)
        if partition_count <= DEFAULT_BUCKET_COUNT // 8:
            return cls(scheme, DEFAULT_BUCKET_COUNT, partition_count)
        return cls(scheme, partition_count * math.ceil(DEFAULT_BUCKET_COUNT / partition_count), partition_count)

    @property
    def is_key_based(self) -> bool:
        """Whether the bucket of a key depends only on the key."""
        return self.scheme in ("hash", "custom")

    @property
    def layout(self) -> tuple[str, int, str | None]:
        """A value that is equal for two partitioners that assign every key to the same bucket."""
        return self.scheme, self.bucket_count, self.serialized_function.digest if self.serialized_function else None
