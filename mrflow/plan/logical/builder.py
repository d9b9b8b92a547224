"""Translation of Polars methods to logical plan nodes.

A table must return the same result as Polars. So an expression runs per batch only if Polars reports that it is row
separable. Otherwise it receives complete groups or the entire table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial

import polars as pl

from mrflow.batch.polars_batch import KeyColumn, Schema, make_key_columns
from mrflow.errors import CallSite
from mrflow.plan.logical import frame_functions, nodes
from mrflow.plan.logical.context_expressions import iter_context_expressions, parse_context_expression
from mrflow.plan.logical.context_functions import ContextFunction
from mrflow.plan.logical.expression_safety import check_sum_overflow, uses_categorical_codes
from mrflow.plan.logical.expression_tree import make_column_reference, to_json
from mrflow.plan.logical.expressions import (
    alias_expressions,
    expand_selectors,
    get_arguments,
    get_referenced_columns,
    get_source_column,
    get_window_keys,
    is_elementwise,
    is_rewritable,
    make_empty_frame,
    narrow_schema,
    replace_with_column,
    resolve_schema,
)
from mrflow.plan.logical.frame_functions import MethodCall
from mrflow.plan.logical.nodes import Node, make_identity_mapping, select_columns
from mrflow.plan.logical.partial_aggregation import decompose_aggregation, split_distinct_aggregation
from mrflow.plan.logical.predicates import estimate_selectivity, split_conjuncts
from mrflow.plan.physical.frames import CONTEXT_SUMMARY_SCHEMA

_MAX_FILTER_NODES = 16  # The optimizer moves each one separately, at a cost that grows with the number of columns.


def resolve_method_schema(method: MethodCall, *inputs: Node) -> Schema:
    """Return the output schema of `method` on `inputs`. Polars raises here for an unknown column or a wrong dtype."""
    return dict(method.apply_to(*(make_empty_frame(node.schema) for node in inputs)).collect_schema())


def make_temp_column_name(purpose: str, *schemas: Schema) -> str:
    """Return a name for a temporary column that collides with no user column and with no column of `schemas`."""
    suffix = 0
    while any(f"\0{purpose} {suffix}" in schema for schema in schemas):
        suffix += 1
    return f"\0{purpose} {suffix}"


def prepare_outputs(columns: dict[str, pl.Expr], schema: Schema) -> list[pl.Expr]:
    """Return the aliased expressions of `columns`, for evaluation by Polars on complete groups."""
    return alias_expressions({name: check_sum_overflow(expression, schema) for name, expression in columns.items()})


def _build_unexpanded_call(node: Node, name: str, expressions: list[pl.Expr], schema: Schema, call: CallSite) -> Node:
    """Return a node that calls the method `name` on the whole table, with the selectors in `expressions` intact."""
    has_codes = _has_categorical_codes(expressions, node.schema)
    method = MethodCall(name, tuple(check_sum_overflow(expression, node.schema) for expression in expressions))
    return nodes.SinglePartitionApply(
        call=call, schema=schema, inputs=(node,), function=method, code_calls=frozenset([object()] * has_codes)
    )


def build_select(node: Node, expressions: list[pl.Expr], call: CallSite) -> Node:
    method = MethodCall("select", tuple(expressions))
    schema = resolve_method_schema(method, node)
    if _has_categorical_codes(expressions, node.schema):
        return _build_unexpanded_call(node, "select", expressions, schema, call)
    columns = expand_selectors(expressions, node.schema, node.schema)
    if columns and all(output.meta.is_scalar(schema=narrow_schema(output, node.schema)) for output in columns.values()):
        with suppress(pl.exceptions.PolarsError):  # A subexpression is invalid outside its context.
            if all(map(is_rewritable, columns.values())) and '"Over"' not in str(list(map(to_json, columns.values()))):
                node, columns = _extract_context_columns(node, columns, call)
        if aggregate := _try_build_partial_aggregate(node, (), columns, schema, call):
            return aggregate
    elif columns and (projection := _try_build_projection(node, columns, schema, call)):
        return projection
    elif _is_row_separable(expressions, node.schema):
        return nodes.ApplyMethod(call=call, schema=schema, inputs=(node,), method=method)
    if not columns:
        return _build_unexpanded_call(node, "select", expressions, schema, call)
    used_columns = frozenset(get_referenced_columns(columns.values(), node.schema))
    function = MethodCall("select", tuple(prepare_outputs(columns, node.schema)))
    return nodes.SinglePartitionApply(
        call=call, schema=schema, inputs=(node,), function=function, used_columns=used_columns
    )


def _is_row_separable(expressions: list[pl.Expr], schema: Schema) -> bool:
    """Return True if `expressions` can run on each batch independently.

    A single expression may change the row count, as `explode` does. Multiple ones may not, as their rows must align.
    """
    if not any(get_referenced_columns([expression], schema) for expression in expressions):
        return False
    if len(expressions) == 1 and not expressions[0].meta.has_multiple_outputs():
        return bool(expressions[0].meta.is_row_separable(schema=schema))
    return _are_all_elementwise(expressions, schema)


def _has_categorical_codes(expressions: Iterable[pl.Expr], schema: Schema) -> bool:
    return any(uses_categorical_codes(expression, schema) for expression in expressions)


def _are_all_elementwise(expressions: list[pl.Expr], schema: Schema) -> bool:
    try:
        is_stateless = not _has_categorical_codes(expressions, schema)
        return is_stateless and all(is_elementwise(expression, schema) for expression in expressions)
    except pl.exceptions.PolarsError:  # Polars cannot classify some expressions with multiple outputs.
        return False


def build_with_columns(node: Node, expressions: list[pl.Expr], call: CallSite) -> Node:
    method = MethodCall("with_columns", tuple(expressions))
    schema = resolve_method_schema(method, node)
    if _has_categorical_codes(expressions, node.schema):
        return _build_unexpanded_call(node, "with_columns", expressions, schema, call)
    new_columns = expand_selectors(expressions, node.schema, node.schema)
    if new_columns is None:
        if _are_all_elementwise(expressions, node.schema):
            return nodes.ApplyMethod(call=call, schema=schema, inputs=(node,), method=method)
        return _build_unexpanded_call(node, "with_columns", expressions, schema, call)
    columns = {name: new_columns.get(name, make_column_reference(name)) for name in schema}
    if projection := _try_build_projection(node, columns, schema, call):
        return projection
    replaced_columns = new_columns.keys() & node.schema.keys()
    return nodes.SinglePartitionApply(
        call=call,
        schema=schema,
        inputs=(node,),
        function=MethodCall("with_columns", tuple(prepare_outputs(new_columns, node.schema))),
        passthrough_columns=frozenset(node.schema.keys() - new_columns.keys()),
        used_columns=frozenset(get_referenced_columns(new_columns.values(), node.schema) | replaced_columns),
    )


def build_filter(node: Node, predicates: list[pl.Expr], call: CallSite) -> Node:
    resolve_method_schema(MethodCall("filter", tuple(predicates)), node)
    if _are_all_elementwise(predicates, node.schema) and not any(
        predicate.meta.has_multiple_outputs() for predicate in predicates
    ):
        conjuncts = [conjunct for predicate in predicates for conjunct in split_conjuncts(predicate)]
        if len(conjuncts) > _MAX_FILTER_NODES:
            conjuncts[_MAX_FILTER_NODES:] = [pl.all_horizontal(conjuncts[_MAX_FILTER_NODES:])]
        for conjunct in conjuncts:
            selectivity = estimate_selectivity(conjunct)
            node = nodes.Filter(
                call=call, schema=node.schema, inputs=(node,), predicate=conjunct, estimated_selectivity=selectivity
            )
        return node
    mask_column = make_temp_column_name("condition", node.schema)
    masked = build_with_columns(node, [pl.all_horizontal(predicates).alias(mask_column)], call)
    return select_columns(build_filter(masked, [pl.col(mask_column)], call), make_identity_mapping(node.schema), call)


def _try_build_projection(node: Node, columns: dict[str, pl.Expr], schema: Schema, call: CallSite) -> Node | None:
    """Return a `Project` of `columns` over `node`, or None if they cannot be made elementwise.

    The windows, context functions and global aggregates in `columns` are first extracted into temporary columns.
    """
    try:
        if not all(map(is_rewritable, columns.values())):
            if not _are_all_elementwise(list(columns.values()), node.schema):
                return None
            return nodes.Project(call=call, schema=schema, inputs=(node,), columns=columns)
        columns = dict(columns)
        windows_by_keys: dict[str, dict[str, pl.Expr]] = {}  # Windows with the same keys share a shuffle.
        for name, window in _extract_subexpressions(columns, _iter_windows, "window", node.schema).items():
            windows_by_keys.setdefault(str(list(map(to_json, get_window_keys(window) or []))), {})[name] = window
        for windows in windows_by_keys.values():
            node = _add_window_columns(node, windows, call)
        node, columns = _extract_context_columns(node, columns, call)
        if scalar_columns := _extract_subexpressions(columns, _iter_scalars, "scalar", node.schema):
            node = _add_scalar_columns(node, scalar_columns, call)
        derived = {name: expression for name, expression in columns.items() if get_source_column(expression) is None}
        if not all(is_elementwise(expression, node.schema) for expression in derived.values()):
            return None
        resolve_schema(alias_expressions(derived), node.schema)  # It raises if the rewrite made an expression invalid.
    except pl.exceptions.PolarsError:  # A subexpression is invalid outside its context, such as `pl.element()`.
        return None
    return nodes.Project(call=call, schema=schema, inputs=(node,), columns=columns)


def _extract_subexpressions(
    columns: dict[str, pl.Expr],
    iter_matches: Callable[[pl.Expr, Schema], Iterator[pl.Expr]],
    purpose: str,
    schema: Schema,
) -> dict[str, pl.Expr]:
    """Replace each match in `columns` by a temporary column, and return the expressions of those columns."""
    matches: dict[str, tuple[pl.Expr, list[str]]] = {}
    for output_name, expression in columns.items():
        for match in iter_matches(expression, schema):
            matches.setdefault(to_json(match), (match, []))[1].append(output_name)
    prefix, extracted = make_temp_column_name(purpose, schema), {}
    # The longest is first, so that none is replaced inside another.
    for index, text in enumerate(sorted(matches, key=len, reverse=True)):
        name, (match, output_names) = f"{prefix}.{index}" if index else prefix, matches[text]
        extracted[name] = match
        columns |= {output: replace_with_column(columns[output], match, name) for output in output_names}
    return extracted


def _iter_windows(expression: pl.Expr, schema: Schema) -> Iterator[pl.Expr]:
    schema = narrow_schema(expression, schema)
    if expression.meta.is_column() or expression.meta.is_row_separable(schema=schema):
        return
    if keys := get_window_keys(expression):
        # `order_by` is evaluated before the rows are grouped, so it must be elementwise too.
        _, *keys_and_order = get_arguments(expression)
        if _are_all_elementwise(keys_and_order, schema) and all(get_referenced_columns([key], schema) for key in keys):
            yield expression
    elif not expression.meta.is_scalar(schema=schema):
        for argument in get_arguments(expression):
            yield from _iter_windows(argument, schema)


def _iter_scalars(expression: pl.Expr, schema: Schema) -> Iterator[pl.Expr]:
    schema = narrow_schema(expression, schema)
    if expression.meta.is_column() or expression.meta.is_row_separable(schema=schema) or get_window_keys(expression):
        return
    if expression.meta.is_scalar(schema=schema):
        yield expression
    else:
        for argument in get_arguments(expression):
            yield from _iter_scalars(argument, schema)


def _add_window_columns(node: Node, windows: dict[str, pl.Expr], call: CallSite) -> Node:
    """Return `node` with the columns `windows`, which all have the same keys."""
    indexed, row_id_column = add_row_ids(node, call)
    keyed, keys = add_key_columns(indexed, get_window_keys(next(iter(windows.values()))) or [], call)
    result = nodes.GroupedApply(
        call=call,
        schema=keyed.schema | resolve_schema(alias_expressions(windows), node.schema),
        inputs=(keyed,),
        keys=(keys,),
        preserves_keys=True,
        function=MethodCall("with_columns", tuple(prepare_outputs(windows, node.schema))),
        passthrough_columns=frozenset(keyed.schema),
        used_columns=frozenset({*keys, *get_referenced_columns(windows.values(), node.schema)}),
    )
    return restore_row_order(result, [row_id_column], call) if node.has_order else result


def _extract_context_columns(
    node: Node, columns: dict[str, pl.Expr], call: CallSite
) -> tuple[Node, dict[str, pl.Expr]]:
    """Return `node` with a temporary column for each context function in `columns`, and `columns` in terms of them."""
    columns, names = dict(columns), list(node.schema)
    extracted = _extract_subexpressions(columns, iter_context_expressions, "context", node.schema)
    functions, sources, results = [], {}, {}
    for name, expression in extracted.items():
        parsed = parse_context_expression(expression, node.schema)
        assert parsed
        if parsed.values is not None and get_source_column(parsed.values) is None:
            sources[f"{name} source"] = parsed.values
        source = "" if parsed.values is None else get_source_column(parsed.values)
        functions.append(parsed.create_function(f"{name} result", f"{name} source" if source is None else source))
        results[name] = parsed.finalize(pl.col(f"{name} result"))
    if not functions:
        return node, columns
    result = apply_context_functions(node, functions, call, sources)
    return build_select(result, [*map(make_column_reference, names), *alias_expressions(results)], call), columns


def apply_context_functions(
    node: Node, functions: list[ContextFunction], call: CallSite, sources: dict[str, pl.Expr] | None = None
) -> Node:
    """Return the result of `functions` on `node` with the additional columns `sources`."""
    node = build_with_columns(node, alias_expressions(sources), call) if sources else node
    leaf = node
    while isinstance(leaf, nodes.Narrow):
        leaf = leaf.input
    # Both passes must get the same rows, and a reader that parses text only rejects bad values in the columns it reads.
    if isinstance(leaf, nodes.Scan) and (leaf.scanner.format != "parquet" or leaf.scanner.options.get("types")):
        node = nodes.Cache(call=call, schema=node.schema, inputs=(node,))
    frame = make_empty_frame(node.schema).collect()
    for function in functions:
        context = function.extract_context(frame)
        frame = function.apply_to(frame, function.reduce_preceding(context), function.reduce_following(context))
    return nodes.ApplyWithContexts(
        call=call,
        schema=dict(frame.schema),
        inputs=(
            node,
            nodes.SummarizeContexts(call=call, schema=CONTEXT_SUMMARY_SCHEMA, inputs=(node,), functions=functions),
        ),
        functions=functions,
        used_columns=frozenset(name for function in functions for name in function.columns),
        passthrough_columns=frozenset(node.schema.keys() & frame.schema.keys()),
    )


def build_assertion(node: Node, condition: pl.Expr, message: str, call: CallSite) -> Node:
    """Return `node`, and fail the job with `message` if the elementwise `condition` is false for one of its rows."""
    return nodes.MapBatches(
        call=call,
        schema=node.schema,
        inputs=(node,),
        function=partial(frame_functions.assert_rows, condition, message),
        used_columns=frozenset(get_referenced_columns([condition], node.schema)),
        passthrough_columns=frozenset(node.schema),
    )


def _add_scalar_columns(node: Node, scalars: dict[str, pl.Expr], call: CallSite) -> Node:
    scalar_row = build_select(node, alias_expressions(scalars), call)
    return nodes.Join(
        call=call,
        schema=node.schema | scalar_row.schema,
        inputs=(node, scalar_row),
        how="inner",
        left_keys=(),
        right_keys=(),
        preserves_left_order=True,
    )


def add_row_ids(node: Node, call: CallSite, purpose: str = "position") -> tuple[Node, str]:
    name = make_temp_column_name(purpose, node.schema)
    return nodes.AddRowIds(call=call, schema=node.schema | {name: pl.UInt64()}, inputs=(node,), column=name), name


def restore_row_order(node: Node, row_id_columns: list[str], call: CallSite) -> Node:
    keys = tuple(KeyColumn(name, nulls_last=True) for name in row_id_columns)
    return nodes.Sort(call=call, schema=node.schema, inputs=(node,), keys=keys, only_restores_order=True)


def add_key_columns(node: Node, keys: list[pl.Expr], call: CallSite) -> tuple[Node, tuple[str, ...]]:
    """Return `node` with a temporary column for each of `keys` that is not a column, and the key column names."""
    key_names: dict[str, None] = {}
    new_columns: dict[str, pl.Expr] = {}
    for key in keys:
        for expression in _expand_key(key, node.schema):
            name = get_source_column(expression)
            if name is None or name in key_names:
                name = make_temp_column_name("key", node.schema, dict.fromkeys(new_columns, pl.Null()))
                new_columns[name] = expression.alias(name)
            key_names[name] = None
    return build_with_columns(node, list(new_columns.values()), call) if new_columns else node, tuple(key_names)


def _expand_key(key: pl.Expr, schema: Schema) -> list[pl.Expr]:
    columns = expand_selectors([key], schema, schema)
    if columns is None:
        raise pl.exceptions.InvalidOperationError(
            f"the key {key} has multiple output columns, and a key must have one. Add them with with_columns first"
        )
    return list(columns.values())


def build_group_by(node: Node, by: list[pl.Expr], outputs: list[pl.Expr], maintain_order: bool, call: CallSite) -> Node:
    schema = dict(make_empty_frame(node.schema).group_by(by).agg(outputs).collect_schema())
    key_sources = get_referenced_columns(by, node.schema)
    selectable = {name: dtype for name, dtype in node.schema.items() if name not in key_sources}
    columns = expand_selectors(outputs, node.schema, selectable)
    keyed, keys = add_key_columns(node, by, call)
    output_names = list(schema)[len(keys) :]
    if columns is None or list(columns) != output_names:
        checked_outputs = [check_sum_overflow(output, node.schema) for output in outputs]
        function = partial(frame_functions.aggregate_frame, by, checked_outputs)
        return nodes.SinglePartitionApply(call=call, schema=schema, inputs=(node,), function=function)
    # An output may have the same name as the source column of a key.
    original_names = {make_temp_column_name(f"output {name}") if name in keys else name: name for name in columns}
    aggregates = {name: columns[original_name] for name, original_name in original_names.items()}
    aggregate_schema = {key: keyed.schema[key] for key in keys}
    aggregate_schema |= {name: schema[original_name] for name, original_name in original_names.items()}
    if maintain_order:
        keyed, row_id_column = add_row_ids(keyed, call)
        aggregates[row_id_column], aggregate_schema[row_id_column] = pl.col(row_id_column).min(), pl.UInt64()
    result = _build_aggregate(keyed, keys, aggregates, aggregate_schema, call)
    if maintain_order:
        result = restore_row_order(result, [row_id_column], call)
    return select_columns(result, dict(zip(schema, [*keys, *original_names], strict=True)), call)


def _build_aggregate(
    node: Node, keys: tuple[str, ...], outputs: dict[str, pl.Expr], schema: Schema, call: CallSite
) -> Node:
    if _has_categorical_codes(outputs.values(), node.schema):
        raise ValueError(
            "the codes of a Categorical differ between worker processes, so an aggregate cannot use to_physical(), "
            "hash() or an integer cast on one. Cast it to pl.String or a pl.Enum first."
        )
    return _try_build_partial_aggregate(node, keys, outputs, schema, call) or nodes.GroupedApply(
        call=call,
        schema=schema,
        inputs=(node,),
        keys=(keys,),
        preserves_keys=True,
        function=frame_functions.GroupAggregate(keys, prepare_outputs(outputs, node.schema)),
        used_columns=frozenset({*keys, *get_referenced_columns(outputs.values(), node.schema)}),
    )


def _try_build_partial_aggregate(
    node: Node, keys: tuple[str, ...], outputs: dict[str, pl.Expr], schema: Schema, call: CallSite
) -> Node | None:
    """Return an aggregation that combines on the map side, or None if `outputs` need complete groups."""
    if not decompose_aggregation(outputs, keys, node.schema):
        if (distinct := split_distinct_aggregation(outputs, node.schema)) is None:
            return None
        value_column = make_temp_column_name("distinct", node.schema)
        node = build_with_columns(node, [distinct.values.alias(value_column)], call)
        first_keys, outputs = (*keys, value_column), distinct.second_outputs
        if not decompose_aggregation(distinct.first_outputs, first_keys, node.schema):
            return None
        first_schema = {key: node.schema[key] for key in first_keys}
        first_schema |= resolve_schema(alias_expressions(distinct.first_outputs), node.schema)
        if not decompose_aggregation(outputs, keys, first_schema):
            return None
        node = nodes.Aggregate(
            call=call, schema=first_schema, inputs=(node,), keys=first_keys, outputs=distinct.first_outputs
        )
    return nodes.Aggregate(call=call, schema=schema, inputs=(node,), keys=keys, outputs=outputs)


def build_grouped_call(node: Node, keys: list[str], method: MethodCall, call: CallSite) -> Node:
    """Return the result of `method`, which only combines rows with equal `keys`. Without keys it gets all rows."""
    schema = resolve_method_schema(method, node)
    if not keys:
        return nodes.SinglePartitionApply(call=call, schema=schema, inputs=(node,), function=method)
    return nodes.GroupedApply(call=call, schema=schema, inputs=(node,), keys=(tuple(keys),), function=method)


def build_unique(node: Node, subset: list[pl.Expr], keep: str, maintain_order: bool, call: CallSite) -> Node:
    """Return `node` deduplicated on `subset`. It is an aggregation, so that the map side drops most duplicates."""
    keyed, keys = add_key_columns(node, subset, call)
    if maintain_order:
        keyed, row_id_column = add_row_ids(keyed, call)
    key_set = set(keys)
    value_columns = [name for name in keyed.schema if name not in key_set]
    outputs = {
        name: make_column_reference(name).last() if keep == "last" else make_column_reference(name).first()
        for name in value_columns
    }
    count_column = make_temp_column_name("count", keyed.schema)
    schema = {name: keyed.schema[name] for name in [*keys, *value_columns]}
    if keep == "none":
        outputs[count_column], schema[count_column] = pl.len(), resolve_schema([pl.len()], keyed.schema)["len"]
    result = _build_aggregate(keyed, keys, outputs, schema, call)
    if keep == "none":
        result = build_filter(result, [pl.col(count_column) == 1], call)
    if maintain_order:
        result = restore_row_order(result, [row_id_column], call)
    return select_columns(result, make_identity_mapping(node.schema), call)


def build_sort(
    node: Node, by: list[pl.Expr], descending: list[bool], nulls_last: list[bool], is_stable: bool, call: CallSite
) -> Node:
    """Return `node` sorted by `by`. `descending` and `nulls_last` have one flag for all keys, or one per key."""
    keyed, key_names = add_key_columns(node, by, call)
    keys = tuple(
        KeyColumn(key.column, descending[index % len(descending)], nulls_last[index % len(nulls_last)])
        for index, key in enumerate(make_key_columns(key_names))
    )
    sort_node = nodes.Sort(call=call, schema=keyed.schema, inputs=(keyed,), keys=keys, is_stable=is_stable)
    return select_columns(sort_node, make_identity_mapping(node.schema), call)
