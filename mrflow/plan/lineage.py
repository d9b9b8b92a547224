"""Logical fingerprints: what a dataset or table is, independent of how it is computed.

A logical fingerprint covers the operations as the user wrote them, the user's code and the input digests. It does not
cover `memory`, the optimizer's rules or any internal name.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from mrflow.config import Settings
from mrflow.fingerprint.hasher import FingerprintHasher
from mrflow.fingerprint.serialized_function import hash_unordered, hash_value
from mrflow.fingerprint.static_references import StaticReferences
from mrflow.plan import physical as ops
from mrflow.plan.graph import topological_sort
from mrflow.plan.logical_fingerprint import Digests, LogicalFingerprint
from mrflow.plan.physical import Operation
from mrflow.plan.sources import FileSource, ItemSource
from mrflow.storage.metadata_files import compute_digest

# Increase it when a fix changes the values in tables. Their outputs and artifacts are then computed once more.
TABLE_VERSION = 1
UNION = "union"


@dataclass(frozen=True, eq=False)
class Lineage:
    """A call of a `Table` method, with the calls that produced its inputs."""

    token: str
    arguments: object = None
    inputs: tuple[LineageNode, ...] = ()
    source: FileSource | None = None
    data: Digests | None = None  # The digests of an in-memory frame's rows, or of the schema that a scan inferred.


LineageNode = Lineage | Operation | LogicalFingerprint


class LineageHasher:
    """The hasher of one flow's logical fingerprints. `resolve_source` lists and hashes the files of a source."""

    def __init__(self, settings: Settings, resolve_source: Callable[[FileSource], None]) -> None:
        self._resolve_source = resolve_source
        self._split_size = settings.split_size
        self._shuffle_settings = [settings.spill_records, settings.merge_factor, settings.min_spills_for_combine]
        # A table's functions are captured when it is lowered, so only operations can be cached between calls.
        self._cache: WeakKeyDictionary[Operation, LogicalFingerprint] = WeakKeyDictionary()

    def compute_fingerprint(self, root: LineageNode) -> LogicalFingerprint:
        fingerprints: dict[LineageNode, LogicalFingerprint] = {}
        for node in topological_sort([root], self._get_inputs):
            inputs = [fingerprints[input] for input in self._get_inputs(node)]
            if isinstance(node, Lineage):
                fingerprints[node] = self._hash_table_call(node, inputs)
            elif isinstance(node, Operation):
                fingerprints[node] = self._cache[node] = self._cache.get(node) or self._hash_operation(node, inputs)
            else:
                fingerprints[node] = node
        return fingerprints[root]

    def _get_inputs(self, node: LineageNode) -> Sequence[LineageNode]:
        if isinstance(node, Lineage):
            return node.inputs
        if isinstance(node, LogicalFingerprint) or node in self._cache:
            return ()
        if node.logical_input:
            return [node.logical_input]
        return node.inputs if isinstance(node, ops.RangeShuffle) else node.all_inputs  # The bounds are a sample.

    def _hash_table_call(self, call: Lineage, inputs: list[LogicalFingerprint]) -> LogicalFingerprint:
        hasher = FingerprintHasher()
        exact_digest = hash_value(call.arguments, hasher)
        code = Digests(exact_digest, hash_unordered(call.arguments, exact_digest))
        source_digest = self._hash_source(replace(call.source)).exact if call.source else None
        data = Digests(*(compute_digest(self._shuffle_settings, source_digest, text) for text in call.data or ("", "")))
        return _combine_digests(call.token, code, data, inputs, [hasher.static_references], uses_tables=True)

    def _hash_operation(self, operation: Operation, inputs: list[LogicalFingerprint]) -> LogicalFingerprint:
        if isinstance(operation, ops.Persist):
            return inputs[0]
        partitioner = operation.partitioner
        arguments = [
            operation.get_fingerprint_arguments(),
            partitioner and [partitioner.scheme, partitioner.partition_count],
        ]
        functions = operation.serialized_functions
        code = Digests(
            compute_digest(arguments, [function.digest for function in functions]),
            compute_digest(arguments, [function.driver_metadata.unordered_digest for function in functions]),
        )
        source = operation.source if isinstance(operation, ops.Leaf) else None
        if isinstance(source, FileSource):
            data = self._hash_source(source)
        elif isinstance(source, ItemSource):
            data = Digests(source.compute_digest(), source.unordered_digest or source.compute_digest())
            functions = list(source.slices)
        else:
            data = Digests.from_exact(
                compute_digest(self._shuffle_settings) if isinstance(operation, ops.Shuffle) else ""
            )
        references = [function.driver_metadata.static_references for function in functions]
        return _combine_digests(operation.fingerprint_token, code, data, inputs, references, uses_tables=False)

    def _hash_source(self, source: FileSource) -> Digests:
        self._resolve_source(source)
        # Records can be objects, whose methods are the code of the job that wrote them.
        writer_lineages = sorted(
            {manifest.lineage_digest for manifest in source.manifests if manifest.format == "records"}
        )
        return Digests.from_exact(compute_digest(source.compute_digest(), writer_lineages, self._split_size))


def _combine_digests(
    token: str,
    code: Digests,
    data: Digests,
    inputs: list[LogicalFingerprint],
    references: list[StaticReferences],
    uses_tables: bool,
) -> LogicalFingerprint:
    """Return the fingerprint of a node, given the digests of its `code` and `data`."""

    def hash_branch(input_branches: list[list[Digests]]) -> Digests:
        return Digests(
            compute_digest(
                token, code.exact, [sorted(branch.exact for branch in branches) for branches in input_branches]
            ),
            compute_digest(
                token, code.unordered, [sorted(branch.unordered for branch in branches) for branches in input_branches]
            ),
        )

    if token == UNION:
        branches = frozenset(branch for input in inputs for branch in input.branches)
    elif len(inputs) == 1:
        branches = frozenset(hash_branch([[branch]]) for branch in inputs[0].branches)
    else:
        branches = frozenset([hash_branch([list(input.branches) for input in inputs])])
    return LogicalFingerprint(
        result=Digests(
            compute_digest(token, code.exact, data.exact, [input.result.exact for input in inputs]),
            compute_digest(token, code.unordered, data.unordered, [input.result.unordered for input in inputs]),
        ),
        branches=branches,
        modules=frozenset().union(
            *(reference.runtime_modules for reference in references), *(input.modules for input in inputs)
        ),
        uses_tables=uses_tables or any(input.uses_tables for input in inputs),
    )
