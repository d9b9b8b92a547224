"""Division of input files into partitions, such that changing one file does not change the others' partitions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby

from xxhash import xxh3_64_intdigest

from mrflow.batch.base import get_even_span
from mrflow.formats.file_listing import InputFile

_MAX_SPLIT_BYTES = 32 << 20
_MAX_UNSPLIT_BYTES = 128 << 20  # For a file of a fast format, in a large input.
TARGET_PARTITION_BYTES = 8 << 20
_MIN_SPLIT_BYTES = 1 << 20
_PARTITION_COUNT_MULTIPLE = 8
_MIN_FIXED_SPLIT_COUNT = 6


@dataclass
class Split:
    """The records of `file` that begin in the byte range [`start`, `stop`). A `stop` of None means end of file."""

    file: InputFile
    start: int = 0
    stop: int | None = None
    starts_in_quotes: bool = False  # True if the first line continues a quoted field. Set by the CSV quote scan.
    prefix_size: int = 0  # If it is not 0, the split is identified by that many bytes from the start of the file.
    prefix_digest: str = ""

    @property
    def digest(self) -> str:
        return self.prefix_digest or self.file.digest


def partition_files(
    files: list[InputFile],
    can_split: Callable[[InputFile], bool],
    split_size: int | None,
    read_speed_factor: int = 1,
    can_grow: bool = False,
) -> list[list[Split]]:
    """Return the splits of each partition, splitting large `files` and packing adjacent small ones, in file order.

    If `split_size` is None, splits are `read_speed_factor` times larger, for files that are read that much faster.
    If `can_grow`, an append to a file seldom moves the boundaries of its splits.
    """

    has_enough_files = read_speed_factor > 1 and sum(file.info.size for file in files) > 4 * _MAX_UNSPLIT_BYTES

    def count_splits(file: InputFile) -> int:
        if not can_split(file) or (has_enough_files and not split_size and file.info.size <= _MAX_UNSPLIT_BYTES):
            return 1
        return choose_partition_count(file.info.size // (1 if split_size else read_speed_factor), split_size)

    def choose_boundaries(file: InputFile) -> list[int]:
        size, split_count = file.info.size, count_splits(file)
        if can_grow and split_size:
            return list(range(0, size, split_size))
        if can_grow and split_count > 2:
            # The last split is at least an eighth of the others, whose size changes only when the file doubles.
            step = min(
                _MAX_SPLIT_BYTES, max(4 * _MIN_SPLIT_BYTES, 1 << (size // _MIN_FIXED_SPLIT_COUNT).bit_length() - 1)
            )
            return list(range(0, size - step // 8, step))
        return [get_even_span(size, index, split_count)[0] for index in range(split_count)]

    partitions: list[list[Split]] = []
    for is_large, adjacent_files in groupby(files, lambda file: count_splits(file) > 1):
        if is_large:
            partitions += [[split] for file in adjacent_files for split in _split_file(file, choose_boundaries(file))]
        else:
            file_groups = _pack_files(list(adjacent_files), split_size or TARGET_PARTITION_BYTES)
            partitions += [list(map(Split, file_group)) for file_group in file_groups]
    return partitions


def choose_partition_count(total_bytes: int, split_size: int | None) -> int:
    """Return the partition count for `total_bytes`. If `split_size` is None, it balances 2, 4 or 8 workers."""
    if split_size is not None:
        return math.ceil(total_bytes / split_size)
    if total_bytes > _PARTITION_COUNT_MULTIPLE * _MAX_SPLIT_BYTES:
        return _PARTITION_COUNT_MULTIPLE * math.ceil(total_bytes / (_PARTITION_COUNT_MULTIPLE * _MAX_SPLIT_BYTES))
    thresholds = (1, 2 * _MIN_SPLIT_BYTES), (2, 2 * TARGET_PARTITION_BYTES), (4, 8 * TARGET_PARTITION_BYTES)
    for count, limit_bytes in thresholds:
        if total_bytes < limit_bytes:
            return count
    return _PARTITION_COUNT_MULTIPLE


def _split_file(file: InputFile, starts: list[int]) -> Iterator[Split]:
    return (Split(file, start, stop) for start, stop in zip(starts, [*starts[1:], None], strict=True))


def _pack_files(files: list[InputFile], max_bytes: int) -> Iterator[list[InputFile]]:
    path_suffixes = [file.location.path.rsplit("/", 2)[-2:] for file in files]
    # Hash the directory name only if file names repeat, as in day=1/data.csv, because the directory may be moved.
    depth = 1 if len({suffix[-1] for suffix in path_suffixes}) == len(path_suffixes) else 2
    names = [ascii(suffix[-depth:]) for suffix in path_suffixes]
    sizes = [file.info.size * (4 if file.codec else 1) for file in files]
    return (files[span] for span in pack_items(names, sizes, max_bytes))


def pack_items(names: list[str], sizes: list[int], max_bytes: int) -> Iterator[slice]:
    """Yield spans of items, recursively dividing before the name with the minimum hash until within `max_bytes`.

    Greedy packing would shift every later boundary when one item grows or is added.
    """
    open_cost_bytes = max_bytes // 8192
    cumulative_bytes = [0, *accumulate(open_cost_bytes + size for size in sizes)]
    hashes = [xxh3_64_intdigest(name.encode()) for name in names]
    stack = [(0, len(names))] if names else []
    while stack:
        low, high = stack.pop()
        if high - low == 1 or cumulative_bytes[high] - cumulative_bytes[low] <= max_bytes:
            yield slice(low, high)
        else:
            pivot = min(range(low + 1, high), key=lambda index: (hashes[index], abs(2 * index - low - high)))
            stack += [(pivot, high), (low, pivot)]
