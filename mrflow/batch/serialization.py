"""Serialization of batches to and from payloads.

A batch is one payload. If its records contain groups that are larger than memory, their chunks precede it.
"""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, cast

from mrflow.batch.base import ARROW_MAGIC, Batch
from mrflow.batch.columnar_batch import ColumnarBatch
from mrflow.batch.groups import Group, OutOfCoreTuple
from mrflow.batch.out_of_band import call_with_out_of_band_groups
from mrflow.batch.row_batch import COLUMNAR_MAGIC, RowBatch
from mrflow.batch.spill import DiskGroup, SpilledBatches, SpillFile

Payload = bytes | memoryview
_CHUNK_MAGIC = b"piece"
_CHUNK_HEADER = struct.Struct("<5sHI")  # Magic bytes, the group's nesting depth, and the group's index.


def encode_batch(batch: Batch) -> tuple[bytes, list[OutOfCoreTuple]]:
    """Return the payload of `batch`, and its out-of-band groups, whose `iter_group_chunks` must be written first."""
    groups: list[OutOfCoreTuple] = []
    return call_with_out_of_band_groups(groups, batch.encode), groups


def iter_group_chunks(groups: Sequence[OutOfCoreTuple], depth: int = 0) -> Iterator[bytes]:
    """Yield the chunk payloads of `groups`, which are at nesting level `depth`. Nested groups come first."""
    for index, group in enumerate(groups):
        for values in group.iter_chunks():
            payload, nested_groups = encode_batch(RowBatch(values))
            yield from iter_group_chunks(nested_groups, depth + 1)
            yield _CHUNK_HEADER.pack(_CHUNK_MAGIC, depth, index) + payload


def is_group_chunk(payload: Payload) -> bool:
    return payload[: len(_CHUNK_MAGIC)] == _CHUNK_MAGIC


def decode_batch(payload: Payload) -> Batch:
    """Decode the `payload` of a batch. Use `Decoder` if chunks of out-of-band groups may precede it."""
    if payload[: len(COLUMNAR_MAGIC)] == COLUMNAR_MAGIC:
        return ColumnarBatch.decode(payload)
    if payload[: len(ARROW_MAGIC)] != ARROW_MAGIC:
        return RowBatch.decode(payload)
    from mrflow.batch.polars_batch import PolarsBatch

    return PolarsBatch.decode(payload)


class Decoder:
    """A stateful decoder that consumes payloads in order.

    Chunked groups are spilled to local disk, and are then loaded into memory if `loads_groups` is True.
    """

    def __init__(self, loads_groups: bool = False) -> None:
        self._loads_groups = loads_groups
        # By nesting depth: the groups whose enclosing batch has not been decoded yet.
        self._pending_groups: defaultdict[int, list[SpilledBatches[RowBatch]]] = defaultdict(list)

    @cached_property
    def _spill_file(self) -> SpillFile:
        return SpillFile()

    def feed_payload(self, payload: Payload) -> Batch | None:
        """Consume `payload`. Return the batch that it completes, or None if it is a chunk of a group."""
        if not is_group_chunk(payload):
            return self._decode_with_groups(payload, 0) if self._pending_groups else decode_batch(payload)
        _, depth, index = _CHUNK_HEADER.unpack_from(payload)
        values = self._decode_with_groups(payload[_CHUNK_HEADER.size :], depth + 1)
        if index == len(pending_groups := self._pending_groups[depth]):
            pending_groups.append(SpilledBatches(self._spill_file))
        pending_groups[index].append(cast(RowBatch, values))
        return None

    def _decode_with_groups(self, payload: Payload, depth: int) -> Batch:
        groups: list[Any] = [DiskGroup(spilled_batches) for spilled_batches in self._pending_groups.pop(depth, [])]
        batch = call_with_out_of_band_groups(
            list(map(Group, groups)) if self._loads_groups else groups, decode_batch, payload
        )
        if groups:  # The payload does not contain them.
            cast(RowBatch, batch).pickled_bytes = 0
        return batch
