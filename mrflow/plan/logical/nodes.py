"""The nodes of a table's logical plan, which specify what to compute but not how."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import polars as pl

from mrflow.batch.polars_batch import KeyColumn, Schema
from mrflow.errors import CallSite
from mrflow.formats.scanner import Scanner
from mrflow.plan.logical import partial_aggregation
from mrflow.plan.logical.asof_function import AsofFunction
from mrflow.plan.logical.context_functions import ContextFunction
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.expressions import get_referenced_columns, get_source_column
from mrflow.plan.logical.frame_functions import MethodCall
from mrflow.plan.physical import JoinType, Operation, node_dataclass
from mrflow.plan.sources import FileSource

ColumnSet = set[str]
_ESTIMATED_STRING_BYTES = 40


@node_dataclass
class Node:
    """The base class of logical plan nodes."""

    is_cheap: ClassVar[bool] = False  # Whether recomputing it costs less than materializing it.
    selectivity: ClassVar[float] = 1  # The estimated ratio of output rows to input rows.

    call: CallSite
    schema: Schema
    inputs: tuple[Node, ...] = ()
    # One marker for each method call up to this node that exposes the codes of a Categorical.
    code_calls: frozenset[object] = frozenset()
    # These are computed on construction, because a plan can be too deep for recursion.
    estimated_row_count: float = field(init=False)
    unfiltered_row_count: float = field(init=False)  # The estimated row count if the plan had no filters.
    has_order: bool = field(init=False)  # Whether Polars guarantees an order of the output rows.

    def __post_init__(self) -> None:
        object.__setattr__(self, "code_calls", self.code_calls.union(*(node.code_calls for node in self.inputs)))
        object.__setattr__(self, "estimated_row_count", self._estimate_row_count())
        object.__setattr__(self, "unfiltered_row_count", self._estimate_unfiltered_row_count())
        object.__setattr__(self, "has_order", self._has_order())

    def _estimate_row_count(self) -> float:
        return self.selectivity * max(input_node.estimated_row_count for input_node in self.inputs)

    @property
    def filter_selectivity(self) -> float:
        """The estimated fraction of rows that pass all filters up to this node."""
        return self.estimated_row_count / self.unfiltered_row_count if self.unfiltered_row_count else 1

    def _estimate_unfiltered_row_count(self) -> float:
        return self.estimated_row_count / max(
            1e-9, min((input_node.filter_selectivity for input_node in self.inputs), default=1)
        )

    def _has_order(self) -> bool:
        return any(input_node.has_order for input_node in self.inputs)

    @property
    def input(self) -> Node:
        """The only input of a unary node."""
        (input_node,) = self.inputs
        return input_node

    @property
    def estimated_bytes(self) -> float:
        return self.estimated_row_count * sum(
            _ESTIMATED_STRING_BYTES if dtype == pl.String or dtype.is_nested() else 8 for dtype in self.schema.values()
        )

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        """Return the columns of each input that are required to compute `output_columns`."""
        return [set(input_node.schema) for input_node in self.inputs]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        """Return a copy of this node over `inputs` whose schema includes `output_columns`.

        `inputs` have exactly the columns that `get_required_columns` returned.
        """
        return replace(self, inputs=inputs)

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        """Return, for each input, the columns whose predicates can be pushed down to it, mapped to its column names."""
        return [{} for _ in self.inputs]

    def requires_input_order(self, is_output_order_required: bool) -> bool:
        """Return True if the row order of the inputs affects the result."""
        return True

    def format_detail(self) -> str:
        """Return the text that `explain` prints after the call site."""
        return ""


def _project_schema(schema: Schema, columns: ColumnSet) -> Schema:
    return {name: dtype for name, dtype in schema.items() if name in columns}


def _format_inline(value: object) -> str:
    """Return `value` as one line of text, with "#" in place of the NUL prefix of temporary columns."""
    text = re.sub(r"\x00right ([^\x00]*?) \d+\b", r"\1", str(value))  # A join renames the columns of its right input.
    return " ".join(text.replace("\0", "#").split())


@node_dataclass
class Scan(Node):
    is_cheap = True

    files: FileSource
    scanner: Scanner
    total_row_count: float
    predicates: tuple[pl.Expr, ...] = ()  # They only prune row groups and directories, so a `Filter` still follows.
    grouped_by: tuple[str, ...] = ()  # Partition columns. All rows with equal values are in one partition.

    def _estimate_row_count(self) -> float:
        return self.total_row_count

    def _has_order(self) -> bool:
        return True

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        return replace(self, schema=_project_schema(self.schema, output_columns))

    def format_detail(self) -> str:
        predicates = " and ".join(map(_format_inline, self.predicates))
        pruning = f", skipping what cannot have {predicates}" if self.predicates else ""
        grouping = f", in one partition for each {', '.join(self.grouped_by)}" if self.grouped_by else ""
        columns = f"{len(self.schema)} of {len(self.scanner.schema)} columns ({', '.join(self.schema)})"
        return f"reads {columns}{pruning}{grouping}"


@node_dataclass
class ExistingDataset(Node):
    """A leaf node that wraps the output of a physical operation."""

    operation: Operation
    total_row_count: float
    hashed_by: tuple[str, ...] = ()  # The key columns of the partitioner of `operation`.
    is_ordered: bool = True
    is_single_partition: bool = False
    is_in_memory: bool = False  # Whether its rows come from a frame in the driver.
    measured_bytes: float | None = None
    estimated_selectivity: float = 1  # The fraction of rows that passed the filters in `operation`.

    def _estimate_row_count(self) -> float:
        return self.total_row_count

    def _estimate_unfiltered_row_count(self) -> float:
        return self.total_row_count / self.estimated_selectivity

    @property
    def estimated_bytes(self) -> float:
        return super().estimated_bytes if self.measured_bytes is None else self.measured_bytes

    def _has_order(self) -> bool:
        return self.is_ordered


@node_dataclass
class Narrow(Node):
    """A node that processes each batch independently and preserves row order."""

    is_cheap = True

    def requires_input_order(self, is_output_order_required: bool) -> bool:
        return is_output_order_required

    def to_method_calls(self) -> list[MethodCall]:
        raise NotImplementedError


@node_dataclass
class Project(Narrow):
    """A projection that outputs exactly `columns`, all of which are elementwise expressions."""

    columns: dict[str, pl.Expr]

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        return [get_referenced_columns([self.columns[name] for name in output_columns], self.input.schema)]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        columns = {name: expression for name, expression in self.columns.items() if name in output_columns}
        return replace(self, schema=_project_schema(self.schema, output_columns), columns=columns, inputs=inputs)

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        return [self._source_columns]

    @cached_property
    def _source_columns(self) -> dict[str, str]:
        sources = {name: get_source_column(expression) for name, expression in self.columns.items()}
        return {name: source for name, source in sources.items() if source is not None}

    @cached_property
    def new_columns(self) -> dict[str, pl.Expr]:
        return {name: expression for name, expression in self.columns.items() if self._source_columns.get(name) != name}

    @property
    def is_rename(self) -> bool:
        return len(self.get_pushdown_columns()[0]) == len(self.columns)

    def to_method_calls(self) -> list[MethodCall]:
        # `select` without `with_columns` would return one row if all the columns were literals.
        aliased = tuple(expression.alias(name) for name, expression in self.new_columns.items())
        select_call = MethodCall("select", (pl.selectors.by_name(list(self.columns)),))
        return [MethodCall("with_columns", aliased), select_call] if self.new_columns else [select_call]

    def format_detail(self) -> str:
        return f"gives {_format_inline(', '.join(self.schema))}"


@node_dataclass
class Filter(Narrow):
    predicate: pl.Expr
    estimated_selectivity: float

    def _estimate_row_count(self) -> float:
        return self.estimated_selectivity * self.input.estimated_row_count

    def _estimate_unfiltered_row_count(self) -> float:
        return self.input.unfiltered_row_count

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        return [output_columns | get_referenced_columns([self.predicate], self.input.schema)]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        return replace(self, schema=inputs[0].schema, inputs=inputs)

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        return [{name: name for name in self.schema}]

    def to_method_calls(self) -> list[MethodCall]:
        return [MethodCall("filter", (self.predicate,))]

    def format_detail(self) -> str:
        return _format_inline(self.predicate)


@node_dataclass
class KeyFilter(Node):
    """A node that may drop the rows of its first input whose `column` is not in `key_column` of its second input."""

    column: str
    key_column: str
    estimated_selectivity: float

    def _estimate_row_count(self) -> float:
        return self.estimated_selectivity * self.inputs[0].estimated_row_count

    def _estimate_unfiltered_row_count(self) -> float:
        return self.inputs[0].unfiltered_row_count

    def _has_order(self) -> bool:
        return self.inputs[0].has_order

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        return [make_identity_mapping(self.schema), {}]

    def format_detail(self) -> str:
        return f"drops the rows whose {_format_inline(self.column)} has no match"


@node_dataclass
class PassthroughNode(Node):
    """A node that forwards `passthrough_columns` of its first input unchanged, so that they can be pruned."""

    passthrough_columns: frozenset[str] = frozenset()
    used_columns: frozenset[str] | None = None  # None means all columns.

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        first, *others = super().get_required_columns(output_columns)
        return [
            first
            if self.used_columns is None
            else set(self.used_columns) | (output_columns & self.passthrough_columns),
            *others,
        ]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        retained_columns = {
            name for name in self.schema if name not in self.passthrough_columns or name in inputs[0].schema
        }
        return replace(self, schema=_project_schema(self.schema, retained_columns), inputs=inputs)


@node_dataclass
class ApplyMethod(PassthroughNode, Narrow):
    """A call of any other Polars method that can run on each batch independently, such as `explode`."""

    method: MethodCall

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        return [{name: name for name in self.passthrough_columns}]

    def to_method_calls(self) -> list[MethodCall]:
        return [self.method]


@node_dataclass
class MapBatches(PassthroughNode):
    function: Callable[[pl.DataFrame], pl.DataFrame]
    batch_size: int | None = None  # The maximum row count of one call.


@node_dataclass
class Cache(Node):
    """A node whose input is stored once, even if it is cheap to compute again."""

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        return [output_columns]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        return replace(self, schema=inputs[0].schema, inputs=inputs)


@node_dataclass
class SummarizeContexts(Node):
    """The first pass of `functions`. It has one row for each partition of its input."""

    functions: list[ContextFunction]

    def _estimate_row_count(self) -> float:
        return 1

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        return [{name for function in self.functions for name in function.columns}]

    def format_detail(self) -> str:
        return "collects what each partition needs from the others"


@node_dataclass
class ApplyWithContexts(PassthroughNode):
    """The second pass of `functions`. Its second input is the `SummarizeContexts` of its first input."""

    functions: list[ContextFunction]

    def _estimate_unfiltered_row_count(self) -> float:
        return self.inputs[0].unfiltered_row_count

    def _has_order(self) -> bool:
        return True

    def format_detail(self) -> str:
        return "on each partition, with what it needs from the others"


@node_dataclass
class AddRowIds(Node):
    """A node that adds a monotonically increasing `column`, so that row order can be restored after a shuffle."""

    column: str

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        return [output_columns - {self.column}]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Any:
        (input_node,) = inputs
        if self.column not in output_columns:
            return input_node
        return replace(self, schema=input_node.schema | {self.column: pl.UInt64()}, inputs=inputs)


@node_dataclass
class Union(Node):
    def _estimate_row_count(self) -> float:
        return sum(input_node.estimated_row_count for input_node in self.inputs)

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        return [output_columns for _ in self.inputs]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        return replace(self, schema=_project_schema(self.schema, output_columns), inputs=inputs)

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        return [{name: name for name in self.schema} for _ in self.inputs]

    def requires_input_order(self, is_output_order_required: bool) -> bool:
        return is_output_order_required


@node_dataclass
class Aggregate(Node):
    """An aggregation whose `outputs` are all decomposable. It is global if `keys` is empty."""

    selectivity = 0.25

    keys: tuple[str, ...]
    outputs: dict[str, pl.Expr]

    def _estimate_row_count(self) -> float:
        return super()._estimate_row_count() if self.keys else 1

    def _has_order(self) -> bool:
        return False

    @cached_property
    def aggregation(self) -> partial_aggregation.Aggregation:
        aggregation = partial_aggregation.decompose_aggregation(self.outputs, self.keys, self.input.schema)
        assert aggregation
        return aggregation

    def _prune_outputs(self, output_columns: ColumnSet) -> dict[str, pl.Expr]:
        return {name: output for name, output in self.outputs.items() if name in output_columns or not self.keys}

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        outputs = self._prune_outputs(output_columns)
        return [set(self.keys) | get_referenced_columns(outputs.values(), self.input.schema)]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        outputs = self._prune_outputs(output_columns)
        schema = _project_schema(self.schema, {*self.keys, *outputs})
        return replace(self, schema=schema, outputs=outputs, inputs=inputs)

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        return [{key: key for key in self.keys if not self.schema[key].is_float()}]  # 0.0 and -0.0 are the same key.

    def requires_input_order(self, is_output_order_required: bool) -> bool:
        return self.aggregation.is_ordered

    def format_detail(self) -> str:
        return (
            f"by {_format_inline(', '.join(self.keys))}, combining on the map side"
            if self.keys
            else "of each partition, then merged"
        )


@node_dataclass
class GroupedApply(PassthroughNode):
    """A function that requires all rows of a key. It receives one frame of complete groups per input."""

    keys: tuple[tuple[str, ...], ...]  # One tuple of key columns per input.
    function: Callable[..., pl.DataFrame]
    preserves_keys: bool = False  # Whether the output still has the keys of the first input.

    def _has_order(self) -> bool:
        return False

    def format_detail(self) -> str:
        return f"on whole groups of {_format_inline(', '.join(self.keys[0]))}"


@node_dataclass
class SinglePartitionApply(PassthroughNode):
    """A function that requires the entire table in one frame."""

    function: Callable[..., pl.DataFrame]

    def _has_order(self) -> bool:
        return True

    def format_detail(self) -> str:
        return "on the whole table, in one partition"


@node_dataclass
class Join(Node):
    """A join of two inputs with disjoint column names. It is a cross join if there are no keys."""

    how: JoinType
    left_keys: tuple[str, ...]
    right_keys: tuple[str, ...]
    nulls_equal: bool = False
    preserves_left_order: bool = False  # If True, the right input has one row and is always broadcast.
    strategy: Literal["broadcast", "shuffle"] | None = None  # Once it is set, the right input is the build side.

    def swap_inputs(self) -> Join:
        how: JoinType = "left" if self.how == "right" else self.how
        return replace(self, how=how, inputs=self.inputs[::-1], left_keys=self.right_keys, right_keys=self.left_keys)

    def _estimate_row_count(self) -> float:
        """Assume a foreign-key join, which drops the rows whose match in the smaller input was filtered out."""
        left, right = self.inputs
        if not self.left_keys:
            return left.estimated_row_count * right.estimated_row_count
        if self.how == "inner":
            return self._estimate_unfiltered_row_count() * left.filter_selectivity * right.filter_selectivity
        return (
            left.estimated_row_count
            if self.how in ("semi", "anti")
            else max(left.estimated_row_count, right.estimated_row_count)
        )

    def _estimate_unfiltered_row_count(self) -> float:
        if self.how == "inner" and self.left_keys:
            return max(input_node.unfiltered_row_count for input_node in self.inputs)
        return super()._estimate_unfiltered_row_count()

    def _has_order(self) -> bool:
        return self.preserves_left_order and self.inputs[0].has_order

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        left, right = (output_columns & input_node.schema.keys() for input_node in self.inputs)
        return [left | set(self.left_keys), right | set(self.right_keys)]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        return replace(self, schema=_project_schema(self.schema, output_columns), inputs=inputs)

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        left, right = (make_identity_mapping(input_node.schema) for input_node in self.inputs)
        left_dtypes = self.inputs[0].schema
        for left_key, right_key in zip(self.left_keys, self.right_keys, strict=True):
            # Equal keys of these types are indistinguishable, so a filter on one applies to both. 0.0 equals -0.0.
            if self.how == "inner" and not left_dtypes[left_key].is_float() and not left_dtypes[left_key].is_nested():
                left[right_key], right[left_key] = left_key, right_key
        accepts_right = self.how in ("inner", "right") and self.strategy != "broadcast"
        return [{} if self.how in ("right", "full") else left, right if accepts_right else {}]

    def requires_input_order(self, is_output_order_required: bool) -> bool:
        return self.preserves_left_order and is_output_order_required

    def format_detail(self) -> str:
        text = f"{self.how} on {_format_inline(', '.join(self.left_keys))}" if self.left_keys else "each row with each"
        return f"{text}, broadcasting the small side" if self.strategy == "broadcast" else text


@node_dataclass
class AsofJoin(PassthroughNode):
    """An as-of join. The join planner replaces it if one group of its right input exceeds memory."""

    function: AsofFunction
    strategy: Literal["broadcast", "shuffle"] = "broadcast"

    def _estimate_row_count(self) -> float:
        return self.inputs[0].estimated_row_count

    def _has_order(self) -> bool:
        return False

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        return [make_identity_mapping(self.inputs[0].schema), {}]

    def format_detail(self) -> str:
        text = f"as of {_format_inline(self.function.key)}"
        return f"{text}, broadcasting the right side" if self.strategy == "broadcast" else text


@node_dataclass
class Sort(Node):
    keys: tuple[KeyColumn, ...]
    is_stable: bool = False  # Whether the user requested a stable sort. The implementation is always stable.
    only_restores_order: bool = False  # Whether it only restores the row order after an implicit shuffle.
    limit: int | None = None  # If set, only the first `limit` rows are required.

    def _estimate_row_count(self) -> float:
        return self.input.estimated_row_count if self.limit is None else min(self.limit, self.input.estimated_row_count)

    def _has_order(self) -> bool:
        return True

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        return [output_columns | {key.column for key in self.keys}]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        return replace(self, schema=inputs[0].schema, inputs=inputs)

    def get_pushdown_columns(self) -> list[dict[str, str]]:
        return [{name: name for name in self.schema if self.limit is None}]

    def requires_input_order(self, is_output_order_required: bool) -> bool:
        return self.is_stable

    def format_detail(self) -> str:
        key_text = f"by {_format_inline(', '.join(key.column for key in self.keys))}"
        return key_text if self.limit is None else f"the top {self.limit} {key_text}, without sorting the rest"


@node_dataclass
class Limit(Node):
    count: int

    def _estimate_row_count(self) -> float:
        return min(self.count, self.input.estimated_row_count)

    def get_required_columns(self, output_columns: ColumnSet) -> list[ColumnSet]:
        return [output_columns]

    def prune_columns(self, output_columns: ColumnSet, inputs: tuple[Node, ...]) -> Self:
        return replace(self, schema=inputs[0].schema, inputs=inputs)


def select_columns(node: Node, columns: dict[str, str], call: CallSite | None = None) -> Node:
    """Return a projection of `node`. `columns` maps each output name to an input name."""
    if list(columns.items()) == [(name, name) for name in node.schema]:
        return node
    schema = {new_name: node.schema[old_name] for new_name, old_name in columns.items()}
    expressions = {new_name: make_column_reference(old_name) for new_name, old_name in columns.items()}
    return Project(call=call or node.call, schema=schema, inputs=(node,), columns=expressions)


def make_identity_mapping(names: Any) -> dict[str, str]:
    return {name: name for name in names}
