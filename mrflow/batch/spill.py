"""Spilling of batches, and of groups that are larger than memory, to local disk."""

from __future__ import annotations

import os
import tempfile
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, Generic

from mrflow.batch.base import B
from mrflow.batch.groups import OutOfCoreTuple
from mrflow.batch.out_of_band import call_with_out_of_band_groups
from mrflow.batch.row_batch import RowBatch


class SpillFile:
    """An anonymous temporary file shared by `SpilledBatches`. It is deleted when unreferenced, or at process exit."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(prefix="mrflow-")  # noqa: SIM115
        self.size = 0
        weakref.finalize(self, self.file.close)


class SpilledBatches(Generic[B]):
    """An append-only sequence of batches on disk that can be read repeatedly."""

    def __init__(self, file: SpillFile) -> None:
        self._file = file
        self._extents: list[tuple[int, int]] = []  # The byte offset and length of each batch.
        # By batch index: the groups in the batch's records that are already on disk.
        self._out_of_band_groups: dict[int, list[OutOfCoreTuple]] = {}
        self._prototype: B | None = None
        self.record_offsets = [0]  # The index of each batch's first record, followed by the total record count.
        self.size = 0  # The estimated in-memory size of all records, in bytes.

    def append(self, batch: B) -> None:
        groups: list[OutOfCoreTuple] = []
        data = call_with_out_of_band_groups(groups, batch.encode)
        if groups:
            self._out_of_band_groups[len(self._extents)] = groups
        self._file.file.write(data)
        self._extents.append((self._file.size, len(data)))
        self._file.size += len(data)
        self.record_offsets.append(self.record_offsets[-1] + len(batch))
        self.size += max(batch.estimate_size(), len(data))
        if self._prototype is None:
            self._prototype = batch.take([]).drop_origin()

    def read_batch(self, batch_index: int) -> B:
        assert self._prototype is not None
        offset, length = self._extents[batch_index]
        self._file.file.flush()
        data = os.pread(self._file.file.fileno(), length, offset)
        return call_with_out_of_band_groups(
            self._out_of_band_groups.get(batch_index, []), self._prototype.decode_like, data
        )

    def __iter__(self) -> Iterator[B]:
        return map(self.read_batch, range(len(self._extents)))


class DiskGroup(OutOfCoreTuple, Sequence[Any]):
    """A group that is larger than memory, backed by `SpilledBatches`."""

    def __init__(self, batches: SpilledBatches[RowBatch]) -> None:
        self._batches, self.size = batches, batches.size
        self._cached_batch: tuple[int, list[Any]] = -1, []

    def __len__(self) -> int:
        return self._batches.record_offsets[-1]

    def iter_chunks(self) -> Iterator[list[Any]]:
        return (batch.values for batch in self._batches)

    def __getitem__(self, index: Any) -> Any:
        record_index = range(len(self))[index]
        if isinstance(record_index, range):
            return tuple(map(self.__getitem__, record_index))
        batch_index = bisect_right(self._batches.record_offsets, record_index) - 1
        if self._cached_batch[0] != batch_index:
            self._cached_batch = batch_index, self._batches.read_batch(batch_index).values
        return self._cached_batch[1][record_index - self._batches.record_offsets[batch_index]]
