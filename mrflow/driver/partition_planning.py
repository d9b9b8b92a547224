"""Planning of a stage's partitions, once the results of its upstream steps are available."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from mrflow.batch.base import get_even_span
from mrflow.commit.step_metadata import StepSummary
from mrflow.config import Settings
from mrflow.driver.partition_coalescing import assign_buckets, compute_bucket_costs
from mrflow.driver.run_context import RunContext
from mrflow.driver.split_digests import assign_prefix_digests
from mrflow.errors import UsageError
from mrflow.filesystem.local import LocalLocation
from mrflow.formats import splits
from mrflow.formats.file_listing import InputFile
from mrflow.plan import physical as ops
from mrflow.plan.graph import topological_sort
from mrflow.plan.partitioner import Partitioner
from mrflow.plan.physical import Operation
from mrflow.plan.sources import FileSource, ItemSource
from mrflow.plan.steps import Step
from mrflow.storage.artifacts import Artifact
from mrflow.storage.blocks import Extent
from mrflow.storage.metadata_files import compute_digest
from mrflow.worker.partition_spec import (
    BlockSet,
    BucketsInput,
    ItemsInput,
    Partition,
    PartitionInput,
    QuoteScanSpec,
    SplitsInput,
    StageSpec,
    UnionInput,
    UnionMember,
)

_PART_NUMBER_PATTERN = re.compile(r"^part-[\d-]+")


@dataclass
class _PartitionSpec:
    """One partition of one operation."""

    input: PartitionInput
    identity: Any  # Everything that its records depend on. It is hashed into the partition's fingerprint.
    cost: int


class PartitionPlanner:
    def __init__(
        self,
        step: Step,
        upstream_results: Mapping[Step, StepSummary],
        settings: Settings,
        file_filter: Callable[[InputFile], bool] = lambda file: True,
    ) -> None:
        self._file_filter, self._is_sink = file_filter, step.has_side_effects
        self._step, self._upstream_results, self._settings = step, upstream_results, settings
        self.multiline_splits: list[QuoteScanSpec] = []  # The splits of files in which a record can span lines.

    def plan_partitions(self) -> list[Partition[StageSpec]]:
        step = self._step
        broadcast_indices = [
            operation.broadcast_input.input_index
            for operation in step.root.list_operations()
            if isinstance(operation.broadcast_input, ops.Leaf)
        ]
        broadcast_blocks = {input_index: self._get_summary(input_index).files for input_index in broadcast_indices}
        broadcast_digests = [self._get_input_digest(input_index) for input_index in broadcast_indices]
        output_counter = "REDUCE_OUTPUT_RECORDS" if _is_after_shuffle(step) else "MAP_OUTPUT_RECORDS"
        occurrence_counts: Counter[str] = Counter()
        partitions = []
        for index, spec in enumerate(self._plan_operation(step.root.inputs[0])):
            input_digest = compute_digest(
                spec.identity, broadcast_digests, index if step.root.requires_partition_index else None
            )
            occurrence_counts[input_digest] += 1  # Two partitions with equal input still need distinct fingerprints.
            for leaf in spec.input.get_leaves() if self._is_sink else ():
                for key_index, key in enumerate(leaf.keys):
                    occurrence_counts[key] += 1
                    leaf.keys[key_index] = compute_digest(key, broadcast_digests, occurrence_counts[key])
            stage_spec = StageSpec(spec.input, broadcast_blocks, output_counter)
            fingerprint = compute_digest(input_digest, occurrence_counts[input_digest])
            partitions.append(Partition(index, fingerprint, stage_spec, spec.cost))
        return partitions

    def _plan_operation(self, operation: Operation) -> list[_PartitionSpec]:
        if operation.partitioner:
            specs = self._plan_buckets(operation, operation.partitioner)
        elif isinstance(operation, ops.Union):
            specs = self._plan_union(operation)
        elif isinstance(operation, ops.ReadFiles):
            specs = self._plan_files(operation)
        elif isinstance(operation, ops.ReadItems):
            specs = self._plan_items(operation)
        elif isinstance(operation, ops.ReadBlocks):
            specs = self._plan_materialized_blocks(operation)
        else:
            specs = self._plan_operation(operation.inputs[0])
        for index, spec in enumerate(specs):
            spec.input.index, spec.input.partition_count = index, len(specs)
            if self._is_sink and not spec.input.keys:
                spec.input.keys = [compute_digest(spec.identity)]
            if operation.requires_partition_index:
                spec.identity = [spec.identity, index]
            if isinstance(operation, ops.ZipWithUniqueId):
                spec.identity = [spec.identity, len(specs)]
        if isinstance(operation, ops.ZipWithIndex):
            self._validate_equal_lengths(operation, _assign_record_offsets(specs))
        if isinstance(
            operation, ops.ZipWithIndex | ops.ZipWithUniqueId
        ):  # A record's index depends on the other records.
            for spec in specs:
                for leaf in spec.input.get_leaves():
                    leaf.keys = [compute_digest(key, spec.identity) for key in leaf.keys]
        return specs

    def _validate_equal_lengths(self, operation: Operation, left_count: int) -> None:
        if isinstance(operation.broadcast_input, ops.Leaf):
            right_count = sum(
                file.record_count for file in self._get_summary(operation.broadcast_input.input_index).files
            )
            if right_count != left_count:
                raise UsageError(
                    f"{operation.call}: the datasets must have the same length, "
                    f"but have {left_count:,} and {right_count:,} records."
                )

    def _plan_union(self, union: ops.Union) -> list[_PartitionSpec]:
        input_specs = [
            (input_index, spec)
            for input_index, input_operation in enumerate(union.inputs)
            for spec in self._plan_operation(input_operation)
        ]
        if isinstance(union, ops.PackPartitions) and self._step.packs_files:
            digests = [compute_digest(spec.identity) for _, spec in input_specs]
            max_bytes = self._settings.split_size or splits.TARGET_PARTITION_BYTES
            spans = list(splits.pack_items(digests, [spec.cost for _, spec in input_specs], max_bytes))
        else:
            partition_count = union.get_partition_count(len(input_specs))
            spans = [
                slice(*get_even_span(len(input_specs), index, partition_count)) for index in range(partition_count)
            ]
        specs = []
        for members in map(input_specs.__getitem__, spans):
            union_input = UnionInput([UnionMember(input_index, spec.input) for input_index, spec in members])
            identity = [(input_index, spec.identity) for input_index, spec in members]
            specs.append(_PartitionSpec(union_input, identity, sum(spec.cost for _, spec in members)))
        return specs

    def _plan_files(self, leaf: ops.ReadFiles) -> list[_PartitionSpec]:
        source = self._step.inputs[leaf.input_index]
        assert isinstance(source, FileSource)
        specs = []
        split_groups = self._group_splits(leaf, source)
        for group in split_groups:
            names = [split.file.location.url if source.include_path else split.file.location.name for split in group]
            contents = [(split.digest, split.file.partition_values, split.start, split.stop) for split in group]
            total_bytes = sum((split.stop or split.file.info.size) - split.start for split in group)
            # Keys omit the part number, because a job's output parts are renumbered when parts are added before them.
            keys = (
                list(map(compute_digest, [_PART_NUMBER_PATTERN.sub("", name) for name in names], contents))
                if self._is_sink
                else []
            )
            specs.append(_PartitionSpec(SplitsInput(group, keys=keys), [names, contents], total_bytes))
            if source.reader.has_multiline_records:
                self.multiline_splits += [QuoteScanSpec(leaf, split) for split in group]
        return specs or [_PartitionSpec(SplitsInput([]), None, 0)]

    def _group_splits(self, leaf: ops.ReadFiles, source: FileSource) -> list[list[splits.Split]]:
        settings, reader = self._settings, source.reader
        files = leaf.prune_files(list(filter(self._file_filter, source.files)))
        if (file_groups := leaf.group_files(files)) is not None:
            return [list(map(splits.Split, file_group)) for file_group in file_groups]
        # A sink's ledger has the boundaries of the splits that it has sent, and the digests of their whole files.
        can_grow = reader.is_line_based and self._step.packs_files and not self._is_sink
        groups = splits.partition_files(files, reader.can_split, settings.split_size, leaf.read_speed_factor, can_grow)
        if can_grow and settings.durable:  # An object in a store is never appended to.
            local_splits = [
                split for group in groups for split in group if isinstance(split.file.location, LocalLocation)
            ]
            name = compute_digest([listing.pattern.url for listing in source.listings])
            cache_file = settings.work_dir / "inputs" / f"{name}.prefixes.json"
            assign_prefix_digests(local_splits, cache_file, save_cache=RunContext.get_current().is_active)
        return groups if self._step.packs_files else [[split] for group in groups for split in group]

    def _plan_items(self, leaf: ops.ReadItems) -> list[_PartitionSpec]:
        source = self._step.inputs[leaf.input_index]
        assert isinstance(source, ItemSource)
        return [_PartitionSpec(ItemsInput(items), items.digest, 0) for items in source.slices]

    def _plan_materialized_blocks(self, leaf: ops.ReadBlocks) -> list[_PartitionSpec]:
        """Return a partition for each stored block. Small blocks share one, unless user code could make them slow."""
        blocks = self._get_summary(leaf.input_index).files
        operations = self._step.root.list_operations()
        groups = [[block] for block in blocks]
        is_native = all(operation.is_native for operation in operations)
        is_stable = any(operation.requires_stable_partitions for operation in operations)
        if (
            not is_stable
            and is_native
            and self._step.packs_files
            and any(operation.uses_frames for operation in operations)
        ):
            max_bytes = self._settings.split_size or splits.TARGET_PARTITION_BYTES
            spans = splits.pack_items([block.checksum for block in blocks], [block.size for block in blocks], max_bytes)
            groups = [blocks[span] for span in spans]
        return [
            _PartitionSpec(
                BucketsInput({leaf.input_index: [BlockSet(None, list(map(Extent.from_inline_index, group)))]}),
                " ".join(block.checksum for block in group),
                sum(block.size for block in group),
            )
            for group in groups
        ]

    def _plan_buckets(self, operation: Operation, partitioner: Partitioner) -> list[_PartitionSpec]:
        input_indices = [
            node.input_index
            for node in topological_sort([operation], lambda node: node.inputs)
            if isinstance(node, ops.Leaf)
        ]
        block_sets_by_input = {index: self._get_block_sets(index) for index in input_indices}
        input_costs = [
            self._get_bucket_costs(index, block_sets_by_input[index], partitioner.bucket_count)
            for index in input_indices
        ]
        input_digests = [self._get_input_digest(index) for index in input_indices]
        specs = []
        for buckets, hot_slice in assign_buckets(partitioner, input_costs, _get_sliceable_inputs(operation)):
            selected_blocks = {
                index: [_select_buckets(block_set, buckets) for block_set in block_sets]
                for index, block_sets in block_sets_by_input.items()
            }
            cost = sum(sum(costs[buckets.start : buckets.stop]) for costs in input_costs)
            if hot_slice:
                cost //= hot_slice.slice_count
            identity = [input_digests, buckets.start, buckets.stop, hot_slice]
            specs.append(_PartitionSpec(BucketsInput(selected_blocks, buckets, hot_slice), identity, cost))
        return specs

    def _get_bucket_costs(self, input_index: int, block_sets: list[BlockSet], bucket_count: int) -> list[int]:
        if any(block_set.wide_blocks_json for block_set in block_sets):
            return self._get_summary(input_index).metadata.bucket_costs
        return compute_bucket_costs((extent for block_set in block_sets for extent in block_set.extents), bucket_count)

    def _get_summary(self, input_index: int) -> StepSummary:
        step = self._step.inputs[input_index]
        assert isinstance(step, Step)
        return self._upstream_results[step]

    def _get_block_sets(self, input_index: int) -> list[BlockSet]:
        source = self._step.inputs[input_index]
        if isinstance(source, Step):
            files = self._upstream_results[source].files
            wide_blocks_json = msgspec.json.encode(files) if any(file.bucket_count for file in files) else b""
            extents = [] if wide_blocks_json else _get_trimmed_extents(files)
            return [BlockSet(None, extents, source.step_type == "Shuffle", wide_blocks_json)]
        assert isinstance(source, FileSource)
        return [
            BlockSet(listing.pattern, _get_trimmed_extents(manifest.parts))
            for listing, manifest in zip(source.listings, source.manifests, strict=True)
        ]

    def _get_input_digest(self, input_index: int) -> str:
        source = self._step.inputs[input_index]
        return self._upstream_results[source].digest if isinstance(source, Step) else source.compute_digest()


def _is_after_shuffle(step: Step) -> bool:
    return any(
        node.step_type != "Map"
        for node in topological_sort([step], lambda node: node.upstream * (node.step_type == "Map"))
    )


def _assign_record_offsets(specs: list[_PartitionSpec]) -> int:
    """Set the record offset of each of `specs`, add it to the spec's identity, and return the total record count."""
    offset = 0
    for spec in specs:
        assert isinstance(spec.input, BucketsInput)
        spec.input.record_offset, spec.identity = offset, [spec.identity, offset]
        (block_sets,) = spec.input.blocks.values()
        offset += sum(sum(extent.index.record_counts) for block_set in block_sets for extent in block_set.extents)
    return offset


def _get_trimmed_extents(blocks: list[Artifact]) -> list[Extent]:
    return [Extent.from_inline_index(block).trim_empty_buckets() for block in blocks]


def _select_buckets(block_set: BlockSet, buckets: range) -> BlockSet:
    start, stop = buckets.start, buckets.stop
    extents = [
        extent.select_buckets(buckets)
        for extent in block_set.extents
        if extent.first_bucket < stop and start < extent.stop_bucket
    ]
    return replace(block_set, extents=[extent for extent in extents if any(extent.index.sizes)])


def _get_sliceable_inputs(operation: Operation) -> tuple[int, ...]:
    """Return the indices of the join inputs whose hot buckets may be sliced.

    There are none unless the chain that ends in `operation` starts with a join of materialized inputs, and no operation
    after the join needs all records of a key in one partition.
    """
    while operation.inputs and not operation.requires_key_partitioning:
        operation = operation.inputs[0]
    if isinstance(operation, ops.Join) and all(isinstance(node, ops.Leaf) for node in operation.inputs):
        return operation.splittable_input_indices
    return ()
