"""Block merges: the spills of one map in a SpillMerge step, and the outputs of adjacent maps in a Shuffle step."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

from mrflow.batch.base import iter_slices
from mrflow.plan.physical import Shuffle
from mrflow.storage.artifacts import Artifact
from mrflow.storage.blocks import Extent, Segments, decode_segments, encode_segment, open_extents, write_block
from mrflow.worker.attempt import Attempt
from mrflow.worker.operator import Operator
from mrflow.worker.partition_spec import MergeSpec
from mrflow.worker.shuffle.combiner import Combiner, create_combiner
from mrflow.worker.shuffle.writer import BucketBuffer, get_map_output_name


def merge_spills(attempt: Attempt[MergeSpec]) -> list[Artifact]:
    """Merge the spills of one map into one block.

    As in Hadoop, more than `merge_factor` spills take several passes, and only the last pass runs the combiner.
    """
    operator, spec, merge_factor = _create_operator(attempt), attempt.partition.spec, attempt.settings.merge_factor
    blocks = spec.blocks
    while len(blocks) > merge_factor:
        groups = [blocks[start : start + merge_factor] for start in range(0, len(blocks), merge_factor)]
        blocks = [group[0] if len(group) == 1 else _merge_blocks(operator, "spill", group, None) for group in groups]
    combiner = create_combiner(operator, "SPILL_MERGE") if spec.combine else None
    block = _merge_blocks(operator, get_map_output_name(operator), blocks, combiner)
    attempt.counters.add_framework_count("MAP_OUTPUT_MATERIALIZED_BYTES", block.size)
    return [block]


def merge_map_outputs(attempt: Attempt[MergeSpec]) -> list[Artifact]:
    operator, spec = _create_operator(attempt), attempt.partition.spec
    attempt.counters.add_framework_count("MERGED_MAP_OUTPUTS", len(spec.blocks))
    combiner = create_combiner(operator, "REDUCE_MERGE") if spec.combine else None
    return [_merge_blocks(operator, "merged", spec.blocks, combiner)]


def _create_operator(attempt: Attempt[MergeSpec]) -> Operator[Shuffle]:
    shuffle = attempt.program.root
    assert isinstance(shuffle, Shuffle)
    attempt.metadata.key_sketch = attempt.partition.spec.key_sketch
    return Operator(attempt, shuffle)


def _merge_blocks(
    operator: Operator[Shuffle], block_name: str, blocks: list[Artifact], combiner: Combiner[Any] | None
) -> Artifact:
    """Concatenate `blocks` in order, bucket by bucket. If `combiner` is None, copy their bytes without decoding."""
    attempt, bucket_count = operator.attempt, operator.operation.partitioner.bucket_count
    max_batch_bytes = operator.batch_sizer.max_bytes
    readers = open_extents(
        attempt.work_directory,
        attempt.work_directory.parallel_map(partial(Extent.from_block, attempt.work_directory), blocks),
        operator.memory_budget // 4,
    )

    def iter_merged_segments() -> Iterator[tuple[int, Segments]]:
        for bucket in range(bucket_count):
            input_segments = chain.from_iterable(
                reader.iter_segments(bucket) for reader in readers if reader.get_bucket_size(bucket)
            )
            if combiner is None:
                yield from ((bucket, segments) for segments in input_segments)
                continue
            for batch in combiner.merge_bucket(decode_segments(input_segments, max_batch_bytes // 4)):
                yield from ((bucket, encode_segment(chunk)) for chunk in iter_slices(batch, max_batch_bytes))

    if combiner:
        combiner.start_merge()
    with attempt.create_file(block_name) as file:
        write_block(file, bucket_count, iter_merged_segments(), is_shuffled=True)
    attempt.counters.add_framework_count("SPILLED_RECORDS", file.artifact.record_count)
    if combiner:
        # The output of `final_combiner` can belong to buckets that are already written.
        final_output = BucketBuffer(operator)
        final_output.add_batches(combiner.finish_merge())
        if final_block := final_output.flush_block("spill"):
            return _merge_blocks(operator, block_name, [file.artifact, final_block], None)
    return file.artifact
