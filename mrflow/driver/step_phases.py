"""The phases of each step type. A phase runs one function over a list of partitions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial, reduce
from itertools import count
from typing import Protocol

from msgspec.structs import replace

from mrflow import tokens
from mrflow.batch.key_sketch import merge_sketches
from mrflow.commit.compaction import group_parts_by_directory, group_parts_by_size
from mrflow.commit.step_metadata import StepSummary
from mrflow.config import Settings
from mrflow.counters import FRAMEWORK
from mrflow.driver.merge_tree import FAN_IN, merge_as_tree
from mrflow.driver.partition_coalescing import assign_buckets, compute_bucket_costs
from mrflow.driver.partition_planning import PartitionPlanner
from mrflow.filesystem.local import LocalLocation
from mrflow.filesystem.path import Location
from mrflow.formats import create_writer
from mrflow.plan.physical import Shuffle, Write, get_record_limit
from mrflow.plan.steps import Step
from mrflow.storage.artifacts import Artifact
from mrflow.storage.blocks import MAX_INLINE_INDEX_BUCKETS, Extent
from mrflow.storage.commit_records import CommitRecord, ExecutionMetadata
from mrflow.storage.metadata_files import compute_digest
from mrflow.worker.attempt import Attempt
from mrflow.worker.csv_quote_scan import scan_quotes
from mrflow.worker.output_writer import conform_parts, should_rewrite_parts
from mrflow.worker.partition_spec import ConformSpec, MergeSpec, Partition, QuoteScanSpec, SpecT, StageSpec
from mrflow.worker.shuffle.merge import merge_map_outputs, merge_spills
from mrflow.worker.shuffle.writer import MAX_HOT_KEYS
from mrflow.worker.stage import run_stage

_TARGET_MERGED_BLOCK_BYTES = 64 << 20  # Blocks are merged up to this size if that saves reads.
_SMALL_READ_BYTES = 256 << 10
_BUCKETS_PER_MERGE_FACTOR = 512
_INDEX_READ_BATCH_SIZE = 64
EXTRA_PASS_LABELS: dict[object, str] = {scan_quotes: "scanning quotes", conform_parts: "conforming parts"}


class PhaseRunner(Protocol):
    def __call__(
        self, function: Callable[[Attempt[SpecT]], list[Artifact]], partitions: list[Partition[SpecT]]
    ) -> list[CommitRecord]:
        """Run `function` on each of `partitions`, and return their commit records in the same order."""


def run_phases(
    step: Step, upstream_results: Mapping[Step, StepSummary], settings: Settings, run_phase: PhaseRunner
) -> StepSummary:
    """Run the phases of `step`. Return a partial summary: output commit records, metadata and step-level counters."""
    if step.is_stage:
        return _run_stage_step(step, PartitionPlanner(step, upstream_results, settings), run_phase)
    assert isinstance(step.root, Shuffle)
    run_merge_step = _run_spill_merge_step if step.step_type == "SpillMerge" else _run_shuffle_step
    return run_merge_step(step.root, upstream_results[step.upstream[0]], settings, run_phase)


def _run_stage_step(step: Step, planner: PartitionPlanner, run_phase: PhaseRunner) -> StepSummary:
    partitions = planner.plan_partitions()

    def run_partitions(selected: list[Partition[StageSpec]]) -> list[CommitRecord]:
        splits = {id(split) for partition in selected for split in partition.list_splits()}
        _resolve_quote_states(planner.multiline_splits, splits, run_phase)
        return run_phase(run_stage, selected)

    if limit := get_record_limit(step.root):
        return StepSummary(
            output_commit_records=_run_until_limit(limit, partitions, run_partitions),
            metadata=ExecutionMetadata(is_partial=True),
        )
    commit_records = run_partitions(partitions)
    if isinstance(step.root, Write):
        return StepSummary(output_commit_records=_conform_output(step.root, commit_records, run_phase))
    hot_keys: Counter[str] = Counter()
    for record in commit_records:
        hot_keys.update(record.metadata.hot_keys)
    is_combiner_ineffective = any(record.metadata.is_combiner_ineffective for record in commit_records)
    metadata = ExecutionMetadata(
        hot_keys=dict(hot_keys.most_common(MAX_HOT_KEYS)), is_combiner_ineffective=is_combiner_ineffective
    )
    return StepSummary(output_commit_records=commit_records, metadata=metadata)


def _resolve_quote_states(specs: list[QuoteScanSpec], split_ids: set[int], run_phase: PhaseRunner) -> None:
    """Set `starts_in_quotes` on the CSV splits `split_ids`, by scanning the split of `specs` that precedes each."""
    nonfinal_indices = [
        index
        for index, spec in enumerate(specs)
        if spec.split.stop is not None and id(specs[index + 1].split) in split_ids
    ]
    partitions = []
    for partition_index, spec in enumerate(specs[index] for index in nonfinal_indices):
        split = spec.split
        fingerprint = compute_digest(
            tokens.QUOTE_SCAN,
            spec.scan_operation.get_fingerprint_arguments(),
            split.digest,
            split.start,
            split.stop,
        )
        partitions.append(Partition(partition_index, fingerprint, spec))
    for index, commit_record in zip(nonfinal_indices, run_phase(scan_quotes, partitions), strict=True):
        end_state_if_unquoted, end_state_if_quoted = commit_record.metadata.ends_in_quotes
        split, next_split = specs[index].split, specs[index + 1].split
        next_split.starts_in_quotes = end_state_if_quoted if split.starts_in_quotes else end_state_if_unquoted


def _run_until_limit(
    limit: int,
    partitions: list[Partition[StageSpec]],
    run_partitions: Callable[[list[Partition[StageSpec]]], list[CommitRecord]],
) -> list[CommitRecord]:
    """Run the first partition, then growing groups of `partitions`, until there are `limit` records."""
    commit_records: list[CommitRecord] = []
    while (
        len(commit_records) < len(partitions) and sum(record.files[0].record_count for record in commit_records) < limit
    ):
        commit_records += run_partitions(partitions[len(commit_records) : len(commit_records) * 3 // 2 + 1])
    return commit_records


def _conform_output(operation: Write, commit_records: list[CommitRecord], run_phase: PhaseRunner) -> list[CommitRecord]:
    """Rewrite parts as needed for a common schema and the requested `part_size`. Return the final commit records."""
    writer, part_size = create_writer(operation.write_options), operation.write_options.part_size
    parts = [file for record in commit_records for file in record.files]
    columns = reduce(writer.merge_columns, dict.fromkeys(part.columns for part in parts), "")
    columns = writer.finalize_columns(columns, operation.fallback_types)

    def make_partition(index: int, groups: list[list[Artifact]]) -> Partition[ConformSpec]:
        identity = [[(part.path, part.checksum) for part in group] for group in groups]
        cost = sum(part.size for group in groups for part in group)
        return Partition(
            index, compute_digest(tokens.CONFORM_PARTS, identity, columns), ConformSpec(groups, columns), cost
        )

    def needs_rewrite(groups: list[list[Artifact]]) -> bool:
        return any(should_rewrite_parts(writer, group, columns) for group in groups)

    if part_size:
        groups = [
            group
            for directory_parts in group_parts_by_directory(parts)
            for group in group_parts_by_size(directory_parts, part_size)
        ]
        if not needs_rewrite(groups):
            return commit_records
        return run_phase(conform_parts, [make_partition(index, [group]) for index, group in enumerate(groups)])
    indexed_groups = enumerate(group_parts_by_directory(record.files) for record in commit_records)
    partitions = [make_partition(index, groups) for index, groups in indexed_groups if needs_rewrite(groups)]
    return _replace_commit_records(commit_records, partitions, run_phase(conform_parts, partitions))


def _replace_commit_records(
    commit_records: list[CommitRecord], partitions: list[Partition[SpecT]], replacements: list[CommitRecord]
) -> list[CommitRecord]:
    records_by_index = {partition.index: record for partition, record in zip(partitions, replacements, strict=True)}
    return [records_by_index.get(index, record) for index, record in enumerate(commit_records)]


def _make_merge_partition(index: int, commit_records: list[CommitRecord], combine: bool) -> Partition[MergeSpec]:
    blocks = [file for record in commit_records for file in record.files]
    fingerprint = compute_digest(
        [record.path for record in commit_records], [record.compute_data_digest() for record in commit_records], combine
    )
    spec = MergeSpec(blocks, combine, merge_sketches(record.metadata.key_sketch for record in commit_records))
    return Partition(index, fingerprint, spec, sum(block.size for block in blocks))


def _run_spill_merge_step(
    shuffle: Shuffle, map_result: StepSummary, settings: Settings, run_phase: PhaseRunner
) -> StepSummary:
    """Merge the spills of each map partition. If a partition has a single spill, reuse its commit record."""

    def should_combine(commit_record: CommitRecord) -> bool:
        has_enough_spills = len(commit_record.files) >= settings.min_spills_for_combine
        return (
            shuffle.combiner_spec is not None
            and has_enough_spills
            and not commit_record.metadata.is_combiner_ineffective
        )

    partitions = [
        _make_merge_partition(index, [record], should_combine(record))
        for index, record in enumerate(map_result.output_commit_records)
        if len(record.files) > 1
    ]
    merged_records = run_phase(merge_spills, partitions)
    commit_records = _replace_commit_records(map_result.output_commit_records, partitions, merged_records)
    return StepSummary(output_commit_records=commit_records, metadata=map_result.metadata)


def _run_shuffle_step(
    shuffle: Shuffle, map_result: StepSummary, settings: Settings, run_phase: PhaseRunner
) -> StepSummary:
    """Combine blocks in a tree, merge them until a reducer can read them all, and compute the bucket costs."""
    merge_factor, work_directory, bucket_count = (
        settings.merge_factor,
        settings.work_dir,
        shuffle.partitioner.bucket_count,
    )
    partition_indices = count()
    # A large shuffle is merged only once, and by enough partitions to saturate a large cluster.
    max_blocks = merge_factor * max(1, bucket_count // _BUCKETS_PER_MERGE_FACTOR)
    commit_records = [record for record in map_result.output_commit_records if record.files]  # Each has one block.
    counters = {FRAMEWORK: {"SHUFFLED_MAPS": len(commit_records)}}

    def merge_groups(groups: list[list[CommitRecord]], combine: bool = True) -> list[CommitRecord]:
        partitions = [
            _make_merge_partition(next(partition_indices), group, combine) for group in groups if len(group) > 1
        ]
        merged_records = iter(run_phase(merge_map_outputs, partitions))
        return [next(merged_records) if len(group) > 1 else group[0] for group in groups]

    def run_merge_round(combine: bool) -> list[CommitRecord]:
        return merge_groups(_group_adjacent_blocks(commit_records, merge_factor, max_blocks), combine)

    if merge_factor >= FAN_IN:
        commit_records = merge_as_tree(commit_records, merge_groups)
    while len(commit_records) > max_blocks:
        should_combine = shuffle.combiner_spec is not None and not map_result.metadata.is_combiner_ineffective
        commit_records = run_merge_round(combine=should_combine)
    extents = _iter_extents(work_directory, [record.files[0] for record in commit_records])
    costs = compute_bucket_costs(extents, bucket_count)
    reducer_costs = [
        sum(costs[bucket] for bucket in buckets) for buckets, _ in assign_buckets(shuffle.partitioner, [costs])
    ]
    if not isinstance(work_directory, LocalLocation) and _needs_many_small_reads(commit_records, len(reducer_costs)):
        commit_records = run_merge_round(combine=False)
    metadata = replace(
        map_result.metadata,
        reducer_costs=reducer_costs,
        bucket_costs=costs if bucket_count > MAX_INLINE_INDEX_BUCKETS else [],
    )
    return StepSummary(output_commit_records=commit_records, metadata=metadata, counters=counters)


def _iter_extents(work_directory: Location, blocks: list[Artifact]) -> Iterator[Extent]:
    load_extent = partial(Extent.from_block, work_directory)
    for start in range(0, len(blocks), _INDEX_READ_BATCH_SIZE):
        yield from work_directory.parallel_map(load_extent, blocks[start : start + _INDEX_READ_BATCH_SIZE])


def _needs_many_small_reads(commit_records: list[CommitRecord], reducer_count: int) -> bool:
    read_count = len(commit_records) * reducer_count
    total_bytes = sum(record.files[0].size for record in commit_records)
    return read_count > 2 * (len(commit_records) + reducer_count) and total_bytes < read_count * _SMALL_READ_BYTES


def _group_adjacent_blocks(
    commit_records: list[CommitRecord], merge_factor: int, max_groups: int
) -> list[list[CommitRecord]]:
    """Return groups of at most `merge_factor` blocks. Group large blocks only as needed to meet `max_groups`."""
    required_group_size = math.ceil(len(commit_records) / max_groups)
    groups: list[list[CommitRecord]] = []
    group_bytes = 0
    for index, record in enumerate(commit_records):
        group_bytes += record.files[0].size
        would_exceed_max_groups = len(groups) + len(commit_records) - index > max_groups
        has_capacity = bool(groups) and len(groups[-1]) < merge_factor
        is_small = group_bytes <= _TARGET_MERGED_BLOCK_BYTES
        if has_capacity and (is_small or (would_exceed_max_groups and len(groups[-1]) < required_group_size)):
            groups[-1].append(record)
        else:
            groups.append([record])
            group_bytes = record.files[0].size
    return groups
