"""The tree of reduce-side merges that makes a reduce incremental.

Each node combines a complete group of adjacent blocks. The groups depend only on the blocks' positions, so a new block
at the end changes no existing node, and a changed block changes one node per level.
"""

from __future__ import annotations

from collections.abc import Callable

from mrflow.batch.key_sketch import estimate_key_count, merge_sketches
from mrflow.storage.commit_records import CommitRecord

# Merges each group of commit records into one block with the combiner, and returns the commit records of those blocks.
GroupMerger = Callable[[list[list[CommitRecord]]], list[CommitRecord]]

FAN_IN = 8
_MAX_UNMERGED_BLOCKS = 2 * FAN_IN  # Fewer than two merges would be slower than the reducers, which run in parallel.
_MAX_GROUP_BYTES = 1 << 30
_MAX_KEYS_PER_RECORD = 0.5
_MAX_SIZE_RATIO = 0.7
_TRIAL_GROUP_COUNT = 2


def merge_as_tree(commit_records: list[CommitRecord], merge_groups: GroupMerger) -> list[CommitRecord]:
    """Return commit records with the same data in the same order, in which complete groups are merged at each level."""
    level, unmerged = commit_records, list[CommitRecord]()
    while len(level) > _MAX_UNMERGED_BLOCKS:
        grouped_count = len(level) - len(level) % FAN_IN
        groups = [level[start : start + FAN_IN] for start in range(0, grouped_count, FAN_IN)]
        indices = [index for index, group in enumerate(groups) if _has_repeated_keys(group)]
        merged: dict[int, CommitRecord] = {}
        # A combiner that collects its values gives fewer records, but as many bytes. The first merges show that.
        for batch in indices[:_TRIAL_GROUP_COUNT], indices[_TRIAL_GROUP_COUNT:]:
            input_bytes = sum(_sum_bytes(groups[index]) for index in merged)
            if _sum_bytes(list(merged.values())) <= _MAX_SIZE_RATIO * input_bytes:
                merged |= zip(batch, merge_groups([groups[index] for index in batch]), strict=True)
        unmerged[:0] = level[grouped_count:]
        level = [
            record for index, group in enumerate(groups) for record in ([merged[index]] if index in merged else group)
        ]
        if len(merged) < len(groups) / 2:
            break
    return level + unmerged


def _sum_bytes(commit_records: list[CommitRecord]) -> int:
    return sum(file.size for record in commit_records for file in record.files)


def _has_repeated_keys(group: list[CommitRecord]) -> bool:
    sketches = [record.metadata.key_sketch for record in group]
    if not all(sketches) or _sum_bytes(group) > _MAX_GROUP_BYTES:
        return False
    record_count = sum(file.record_count for record in group for file in record.files)
    return estimate_key_count(merge_sketches(sketches)) <= _MAX_KEYS_PER_RECORD * record_count
