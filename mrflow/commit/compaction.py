"""Grouping of the parts that partitions wrote, for compaction of each group into one part."""

from mrflow.storage.artifacts import Artifact

_MIN_SIZE_RATIO, _MAX_SIZE_RATIO = 0.5, 1.25  # Relative to `part_size`.


def group_parts_by_directory(parts: list[Artifact]) -> list[list[Artifact]]:
    groups: dict[tuple[tuple[str, str, str], ...], list[Artifact]] = {}
    for part in parts:
        groups.setdefault(tuple(part.partition_values), []).append(part)
    return list(groups.values())


def group_parts_by_size(parts: list[Artifact], part_size: int) -> list[list[Artifact]]:
    """Return groups of adjacent `parts` that total about `part_size` bytes.

    No single part is much larger, because the writer closes a part when it reaches `part_size`.
    """
    min_bytes, max_bytes = _MIN_SIZE_RATIO * part_size, _MAX_SIZE_RATIO * part_size
    groups: list[list[Artifact]] = []
    group_bytes = 0
    for part in parts:
        if groups and (group_bytes < min_bytes or group_bytes + part.size <= max_bytes or not part.record_count):
            groups[-1].append(part)
            group_bytes += part.size
        else:
            groups.append([part])
            group_bytes = part.size
    return groups
