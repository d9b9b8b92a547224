"""Hash joins, which produce the rows of a flattened cogroup without materializing its groups.

The right input is the build side, and the left input is streamed as the probe side.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, compress, islice, repeat
from operator import is_not
from typing import Any

from mrflow.batch.pickling import are_immutable, take_snapshot, take_snapshots
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import UsageError
from mrflow.plan import physical as ops
from mrflow.worker.operator import Operator, implements
from mrflow.worker.rows.group_by import KeyRange, build_group_dict
from mrflow.worker.rows.pair_validation import Batches, iter_validated_pairs
from mrflow.worker.shuffle.external_partitioning import BufferedInput, buffer_batches, iter_join_ranges
from mrflow.worker.skew_join import JOIN_OUTPUT_FLAGS, JoinOutputFlags

_MISSING = object()
_MIN_BUFFER_BYTES = 1 << 20


class _BuildSide:
    """The hash table of the right input. If its keys are unique, the usual case, it stores values instead of lists."""

    def __init__(self, right: KeyRange) -> None:
        self._right = right = RowBatch([], []) if right is None else right
        self.entries = dict(iter(right)) if isinstance(right, RowBatch) else {}
        self.has_unique_keys = isinstance(right, RowBatch) and len(self.entries) == len(right)
        if not self.has_unique_keys:
            self.entries = build_group_dict(right)
        # A mutable value is copied for each output row, so that mutating one row does not affect the others.
        self.has_immutable_values = isinstance(right, RowBatch) and are_immutable(right.values)

    def join_batches(self, operator: Operator[Any], left: Batches, flags: JoinOutputFlags) -> Iterator[RowBatch]:
        matched_keys: set[Any] = set()
        for batch in left:
            if flags.right_unmatched:
                matched_keys.update(filter(self.entries.__contains__, batch.get_keys()))
            if flags.omit_right_values or not flags.matched:
                yield self._filter_by_match(batch, flags)
            elif self.has_unique_keys and (self.has_immutable_values or self._are_copies_small(operator, batch)):
                yield self._join_unique_keys(batch, flags)
            else:
                yield from self._expand_matches(
                    operator, batch.get_keys(), batch.values, (None,) if flags.left_unmatched else ()
                )
        if flags.right_unmatched:
            unmatched_keys = [key for key in self.entries if key not in matched_keys]
            yield from self._expand_matches(operator, unmatched_keys, [None] * len(unmatched_keys), ())

    def _are_copies_small(self, operator: Operator[Any], batch: RowBatch) -> bool:
        """Return True if `batch` needs at most one copy of each right value, and all of those take little memory."""
        assert isinstance(self._right, RowBatch)
        return len(set(batch.get_keys())) == len(batch) and self._right.estimate_size() <= operator.memory_budget // 8

    def _filter_by_match(self, batch: RowBatch, flags: JoinOutputFlags) -> RowBatch:
        is_selected = {False: flags.left_unmatched, True: flags.matched}
        selected = batch.take([index for index, key in enumerate(batch.get_keys()) if is_selected[key in self.entries]])
        if flags.omit_right_values:
            return selected
        return RowBatch(list(zip(selected.values, repeat(None))), selected.keys, selected.origin)

    def _join_unique_keys(self, batch: RowBatch, flags: JoinOutputFlags) -> RowBatch:
        matches = list(map(self.entries.get, batch.get_keys(), repeat(None if flags.left_unmatched else _MISSING)))
        if not flags.left_unmatched and not all(mask := list(map(is_not, matches, repeat(_MISSING)))):
            batch, matches = batch.take(list(compress(range(len(batch)), mask))), list(compress(matches, mask))
        matches = matches if self.has_immutable_values else take_snapshots(matches)
        return RowBatch(list(zip(batch.values, matches, strict=True)), batch.keys, batch.origin)

    def _expand_matches(
        self, operator: Operator[Any], keys: list[Any], values: list[Any], default_matches: tuple[None, ...]
    ) -> Iterator[RowBatch]:
        """Yield each of `values` paired with each match of its key, lazily, because a key can have very many."""
        entries = self.entries
        if self.has_unique_keys:
            matches = [(entries[key],) if key in entries else default_matches for key in keys]
        else:
            matches = list(map(entries.get, keys, repeat(default_matches)))
        match_counts = list(map(len, matches))
        output_keys, left_values = (chain.from_iterable(map(repeat, column, match_counts)) for column in (keys, values))
        right_values = chain.from_iterable(matches)
        should_copy_left = max(match_counts, default=0) > 1 and not are_immutable(values)
        pairs = zip(
            map(take_snapshot, left_values) if should_copy_left else left_values,
            right_values if self.has_immutable_values else map(take_snapshot, right_values),
            strict=True,
        )
        for batch in operator.batch_sizer.iter_batches(pairs):
            yield RowBatch(batch.values, list(islice(output_keys, len(batch))))


@implements(ops.Join)
def run_join(
    operator: Operator[ops.Join], left: Batches, right: Batches, output_flags: JoinOutputFlags | None = None
) -> Iterator[RowBatch]:
    for left_batches, right_range in iter_join_ranges(
        iter_validated_pairs(operator, left), iter_validated_pairs(operator, right), operator.memory_budget // 2
    ):
        yield from _BuildSide(right_range).join_batches(
            operator, left_batches, output_flags or JOIN_OUTPUT_FLAGS[operator.operation.how]
        )


@implements(ops.BroadcastJoin)
def run_broadcast_join(operator: Operator[ops.BroadcastJoin], left: Batches) -> Iterator[RowBatch]:
    if operator.cached_state is None:
        memory = operator.attempt.settings.memory
        right = buffer_batches(
            iter_validated_pairs(operator, operator.read_broadcast_input()), max(memory, _MIN_BUFFER_BYTES)
        )
        if not isinstance(right, BufferedInput):
            raise UsageError(
                f"{operator.operation.call}: the broadcast side is larger than memory={memory:,} bytes. "
                "Remove broadcast=True, or increase --mrflow-memory."
            )
        operator.cached_state = _BuildSide(right.batch)
    build_side: _BuildSide = operator.cached_state
    return build_side.join_batches(
        operator, iter_validated_pairs(operator, left), JOIN_OUTPUT_FLAGS[operator.operation.how]
    )
