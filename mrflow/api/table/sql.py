"""SQL. Polars parses and plans a query, and this module replays the plan as `Table` calls.

The plan is only available through Polars' private IR visitor, so anything unknown in it is refused by name.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any, Generic, NoReturn, TypeVar

import polars as pl
from polars.io.plugins import register_io_source

from mrflow.api.table.aggregates import AggregateMethods
from mrflow.api.validation import get_call_site, make_usage_error
from mrflow.batch.fork_safety import mark_fork_unsafe
from mrflow.errors import UsageError
from mrflow.plan.lineage import Lineage
from mrflow.plan.logical.expression_tree import Tree, from_tree, make_column_reference, to_tree
from mrflow.plan.logical.expressions import rename_columns

T = TypeVar("T", bound=AggregateMethods)
IR_VERSION = 16
_MAX_QUOTED_CHARACTERS = 300
_DUMMY_COLUMN = "\0no columns"
_TEMP_NUMBER_PATTERN = re.compile(r"(?<=POLARS_TMP_)(SQL_)?\d+")  # From a counter of the process.


def _call_function(function: Tree, *inputs: pl.Expr) -> pl.Expr:
    """Return a call of a Polars function that has no Python method."""
    return from_tree({"Function": {"input": list(map(to_tree, inputs)), "function": function}})


def _divide(left: pl.Expr, right: pl.Expr) -> pl.Expr:
    return from_tree({"BinaryExpr": {"left": to_tree(left), "op": "RustDivide", "right": to_tree(right)}})


def _compute_decimal(name: str, left: pl.Expr, right: pl.Expr, scale: int) -> pl.Expr:
    return _call_function({"Sql": {"Binary": name}}, left, right).cast(pl.Decimal(38, scale))


def _encode_sort_key(*arguments: Any) -> pl.Expr:
    *keys, descending, nulls_last, _, _, _ = arguments
    function = to_tree(keys[0]._row_encode())["Function"]["function"]
    function["RowEncode"]["variant"] = {"Ordered": {"descending": descending, "nulls_last": nulls_last}}
    return _call_function(function, *keys)


def _roll_rows(name: str, values: pl.Expr, size: int, min_samples: int, weights: Any, center: bool, _: Any) -> Any:
    return getattr(values, f"rolling_{name}")(size, weights, min_samples=min_samples, center=center)


def _roll_range(name: str, values: pl.Expr, by: pl.Expr, size: Any, min_samples: int, closed: Any, _: Any) -> Any:
    months, weeks, days, nanoseconds, is_integer, _ = size
    window = f"{nanoseconds}i" if is_integer else f"{months}mo{weeks}w{days}d{nanoseconds}ns"
    return getattr(values, f"rolling_{name}_by")(by, window, min_samples=min_samples, closed=closed)


def _call_method(path: str, *option_names: str) -> Callable[..., pl.Expr]:
    """Return a builder that calls the method `path` of its first argument, with its last arguments as keywords."""

    def build_call(value: pl.Expr, *arguments: Any) -> Any:
        count = len(arguments) - len(option_names)
        options = dict(zip(option_names, arguments[count:], strict=True))
        return operator.attrgetter(path)(value)(*arguments[:count], **options)

    return build_call


def _list_methods(ir_prefix: str, namespace: str, names: str) -> dict[str, Callable[..., pl.Expr]]:
    """Return builders for the methods `names`, whose IR names are the same in camel case after `ir_prefix`."""
    return {
        ir_prefix + name.title().replace("_", "") if ir_prefix else name: _call_method(namespace + name)
        for name in names.split()
    }


_OPERATORS: dict[str, Callable[..., pl.Expr]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtEq": operator.le,
    "Gt": operator.gt,
    "GtEq": operator.ge,
    "EqValidity": pl.Expr.eq_missing,
    "NotEqValidity": pl.Expr.ne_missing,
    "Plus": operator.add,
    "Minus": operator.sub,
    "Multiply": operator.mul,
    "Divide": _divide,
    "TrueDivide": operator.truediv,
    "FloorDivide": operator.floordiv,
    "Modulus": operator.mod,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "LogicalAnd": operator.and_,
    "LogicalOr": operator.or_,
}
# Each builder takes the function's input expressions, and then its options.
_FUNCTIONS: dict[str, Callable[..., pl.Expr]] = {
    **_list_methods("", "", "abs ceil floor exp log log1p pow sqrt cbrt round truncate sign degrees radians"),
    **_list_methods("", "", "cos cot sin tan arccos arcsin arctan fill_null null_count drop_nulls reverse shift"),
    **_list_methods("", "", "quantile repeat_by"),
    **_list_methods("BooleanFunction.", "", "is_null is_not_null has_nulls is_between"),
    **_list_methods("StringFunction.", "str.", "len_bytes len_chars starts_with ends_with slice head tail reverse"),
    **_list_methods(
        "StringFunction.", "str.", "pad_start pad_end strip_chars strip_chars_start strip_chars_end extract"
    ),
    **_list_methods("TemporalFunction.", "dt.", "millennium century year iso_year quarter month week day ordinal_day"),
    **_list_methods("TemporalFunction.", "dt.", "hour minute second millisecond microsecond nanosecond date time"),
    **_list_methods(
        "TemporalFunction.", "dt.", "to_string truncate offset_by base_utc_offset dst_offset convert_time_zone"
    ),
    **_list_methods("ListFunction.", "list.", "min max mean sum"),
    **{name: _call_method(name, "reverse") for name in "cum_sum cum_count cum_min cum_max".split()},
    **{f"RollingFunction.{name.title()}": partial(_roll_rows, name) for name in "sum mean min max".split()},
    **{f"RollingFunctionBy.{name.title()}By": partial(_roll_range, name) for name in "sum mean min max".split()},
    **{
        f"TemporalFunction.Total{unit.title()}": _call_method(f"dt.total_{unit}", "fractional")
        for unit in "days hours minutes seconds milliseconds microseconds nanoseconds".split()
    },
    "approx_n_unique": pl.Expr.n_unique,  # The estimate would differ between runs.
    "atan2": pl.arctan2,
    "clip": lambda value, *rest: value.clip(rest[0] if rest[-2] else None, rest[-3] if rest[-1] else None),
    "coalesce": pl.coalesce,
    "corr": lambda left, right, method, *ddof: (
        pl.cov(left, right, ddof=ddof[0]) if method == "covariance" else pl.corr(left, right, method=method)
    ),
    "decimal_div": partial(_compute_decimal, "Div"),
    "decimal_mul": partial(_compute_decimal, "Mul"),
    "fill_null_with_strategy": _call_method("fill_null", "strategy", "limit"),
    "fused": lambda a, b, c, name: {"fma": a * b + c, "fsm": a - b * c, "fms": a * b - c}[name],
    "max_horizontal": pl.max_horizontal,
    "min_horizontal": pl.min_horizontal,
    "negate": operator.neg,
    "rank": _call_method("rank", "descending", "seed"),
    "repeat": pl.repeat,
    "row_encode_ordered": _encode_sort_key,
    "shift_and_fill": _call_method("shift", "fill_value"),
    "trunc_int_div": partial(_call_function, {"Sql": {"Binary": "IntDiv"}}),
    "trunc_rem": partial(_call_function, {"Sql": {"Binary": "Rem"}}),
    "unique": _call_method("unique", "maintain_order"),
    "BitwiseFunction.CountOnes": _call_method("bitwise_count_ones"),
    "BooleanFunction.All": _call_method("all", "ignore_nulls"),
    "BooleanFunction.AllHorizontal": pl.all_horizontal,
    "BooleanFunction.Any": _call_method("any", "ignore_nulls"),
    "BooleanFunction.AnyHorizontal": pl.any_horizontal,
    "BooleanFunction.IsEmpty": lambda values, ignore_nulls: (values.count() if ignore_nulls else values.len()) == 0,
    "BooleanFunction.IsIn": _call_method("is_in", "nulls_equal"),
    "BooleanFunction.Not": _call_method("not_"),
    "ListFunction.Contains": _call_method("list.contains", "nulls_equal"),
    "ListFunction.Get": _call_method("list.get", "null_on_oob"),
    "ListFunction.Join": _call_method("list.join", "ignore_nulls"),
    "ListFunction.Length": _call_method("list.len"),
    "RangeFunction.IntRange": lambda start, stop, step, dtype: pl.int_range(start, stop, step, dtype=dtype),
    "StringFunction.ConcatHorizontal": lambda *rest: pl.concat_str(
        rest[:-2], separator=rest[-2], ignore_nulls=rest[-1]
    ),
    "StringFunction.Contains": _call_method("str.contains", "literal", "strict"),
    "StringFunction.Find": _call_method("str.find", "literal", "strict"),
    "StringFunction.Lowercase": _call_method("str.to_lowercase"),
    "StringFunction.Normalize": lambda text, form: text.str.normalize(form.upper()),
    "StringFunction.Replace": _call_method("str.replace", "n", "literal"),
    "StringFunction.Split": _call_method("str.split", "inclusive"),
    "StringFunction.Titlecase": _call_method("str.to_titlecase"),
    "StringFunction.Uppercase": _call_method("str.to_uppercase"),
    "TemporalFunction.DateDiff": lambda start, end, unit: _call_function(
        {"TemporalExpr": {"DateDiff": unit.title()}}, start, end
    ),
    "TemporalFunction.ReplaceTimeZone": lambda value, ambiguous, zone, non_existent: value.dt.replace_time_zone(
        zone, ambiguous=ambiguous, non_existent=non_existent
    ),
    "TemporalFunction.TimeStamp": _call_method("dt.timestamp"),
    "TemporalFunction.WeekDay": _call_method("dt.weekday"),
}
# Each builder takes the values and the aggregate's option.
_AGGREGATES: dict[str, Callable[[pl.Expr, Any], pl.Expr]] = {
    "count": lambda values, include_nulls: values.len() if include_nulls else values.count(),
    "first": lambda values, _: values.first(),
    "first_non_null": lambda values, _: values.first(ignore_nulls=True),
    "implode": lambda values, _: values.implode(),
    "item": lambda values, allow_empty: values.item(allow_empty=allow_empty),
    "last": lambda values, _: values.last(),
    "last_non_null": lambda values, _: values.last(ignore_nulls=True),
    "max": lambda values, propagate_nans: values.nan_max() if propagate_nans else values.max(),
    "mean": lambda values, _: values.mean(),
    "median": lambda values, _: values.median(),
    "min": lambda values, propagate_nans: values.nan_min() if propagate_nans else values.min(),
    "n_unique": lambda values, _: values.n_unique(),
    "std": pl.Expr.std,
    "sum": lambda values, is_null_if_empty: (
        pl.when(values.count() > 0).then(values.sum()) if is_null_if_empty else values.sum()
    ),
    "var": pl.Expr.var,
}


def translate_query(query: str, tables: Mapping[str, T], convert_frame: Callable[[Any], T], params: Any = None) -> T:
    """Return the table of `query`. `convert_frame` makes a table of a `DataFrame`, such as that of `VALUES`."""
    if not isinstance(query, str):
        raise make_usage_error(f"query must be a string of SQL, got {type(query).__name__}.")
    mark_fork_unsafe()
    try:
        if re.match(r"\s*explain\b", query, re.IGNORECASE):
            raise NotImplementedError("EXPLAIN would show Polars' plan. Call explain() on the query's table.")
        result = _PlanTranslator(query, tables, convert_frame, params).translate_plan()
    except (pl.exceptions.PolarsError, NotImplementedError, UsageError) as error:
        reason = str(error).partition("\n\nResolved plan")[0].strip().removeprefix(f"{get_call_site()}: ")
        text = " ".join(query.split())
        text = text if len(text) <= _MAX_QUOTED_CHARACTERS else f"{text[:_MAX_QUOTED_CHARACTERS]}..."
        raise make_usage_error(f"{reason}\nThe query was: {text}") from None
    return type(result)(result._node, Lineage("sql", query, (result._lineage,)))


def _reject_feature(name: object) -> NoReturn:
    raise NotImplementedError(f"mrflow's SQL does not support {name}. Write that part with Table methods.")


def _get_operator(ir_operator: object) -> Callable[..., pl.Expr]:
    return _OPERATORS.get(str(ir_operator).rpartition(".")[2]) or _reject_feature(ir_operator)


def _apply_slice(table: T, bounds: tuple[int, int] | None) -> T:
    return table.slice(*bounds) if bounds else table


class _PlanTranslator(Generic[T]):
    def __init__(self, query: str, tables: Mapping[str, T], convert_frame: Callable[[Any], T], params: Any) -> None:
        self._convert_frame, context = convert_frame, pl.SQLContext()
        self._tables_by_source: dict[object, T] = {}
        for name, table in tables.items():
            frame = register_io_source(lambda *_: iter(()), schema=table.collect_schema())
            self._tables_by_source[frame._ldf.visit().view_current_node().options[0]] = table
            context.register(name, frame)
        # mrflow's optimizer does the rest.
        flags = pl.QueryOptFlags.none(predicate_pushdown=True, simplify_expression=True, comm_subplan_elim=True)
        self._visitor: Any = context.execute(query, params=params)._ldf.with_optimizations(flags._pyoptflags).visit()
        if (version := self._visitor.version()[0]) != IR_VERSION:
            raise NotImplementedError(
                f"Polars {pl.__version__} has the IR version {version}, and mrflow's SQL needs {IR_VERSION}. "
                "Install the tested version: pip install 'mrflow[sql]'"
            )
        self._cached_tables: dict[int, T] = {}
        self._temp_numbers: dict[str, str] = {}
        self._constant_columns: set[str] = set()  # The results of scalar subqueries.

    def translate_plan(self) -> T:
        table = self._build_table(self._visitor.get_node())
        return _reject_feature("a result without columns") if _DUMMY_COLUMN in table else table

    def _normalize_name(self, name: str) -> str:
        """Return `name` with the number of a temporary column replaced by one that is equal in every process."""
        numbers = self._temp_numbers
        return _TEMP_NUMBER_PATTERN.sub(lambda match: numbers.setdefault(match[0], f"N{len(numbers)}"), name)

    def _build_expression(self, index: int, is_per_row: bool = False) -> pl.Expr:
        """Return the expression `index`. `is_per_row` means that a scalar result would be repeated for each row."""
        try:
            node = self._visitor.view_expression(index)
        except NotImplementedError as error:
            _reject_feature(f"the function {error}")
        build, build_operand = self._build_expression, partial(self._build_expression, is_per_row=is_per_row)
        match type(node).__name__:
            case "Column":
                return make_column_reference(self._normalize_name(node.name))
            case "Literal" if hasattr(node.value, "to_arrow"):
                return pl.lit(pl.Series._from_pyseries(node.value))
            case "Literal":
                return pl.lit(node.value, None if node.dtype == pl.Unknown else node.dtype)
            case "Len":
                return pl.len()
            case "Cast" if node.options in range(3):
                return build_operand(node.expr).cast(
                    node.dtype, strict=node.options == 0, wrap_numerical=node.options == 2
                )
            case "BinaryExpr":
                return _get_operator(node.op)(build_operand(node.left), build_operand(node.right))
            case "Ternary":
                return (
                    pl.when(build_operand(node.predicate))
                    .then(build_operand(node.truthy))
                    .otherwise(build_operand(node.falsy))
                )
            case "Function":
                is_elementwise = not str(node.function_data[0]).startswith(
                    ("cum_", "shift", "rank", "Range", "Rolling")
                )
                return self._build_function(
                    index, node, [build(argument, is_per_row and is_elementwise) for argument in node.input]
                )
            case "Agg" if node.name in _AGGREGATES:
                values = build(node.arguments[0])
                is_constant = values.meta.is_column() and values.meta.output_name() in self._constant_columns
                return (
                    values
                    if is_per_row and is_constant and node.name == "first"
                    else _AGGREGATES[node.name](values, node.options)
                )
            case "Filter":
                return build(node.input).filter(build(node.by))
            case "Gather":
                return (
                    build(node.expr).get(build(node.idx)) if node.scalar else build(node.expr).gather(build(node.idx))
                )
            case "Slice":
                return build(node.input).slice(build(node.offset), build(node.length))
            case "Sort":
                return build(node.expr).sort(nulls_last=node.options[1], descending=node.options[2])
            case "SortBy":
                _, nulls_last, descending = node.sort_options
                return build(node.expr).sort_by(
                    map(build, node.by), descending=descending, nulls_last=nulls_last, maintain_order=True
                )
            case "Window" if node.options.kind == "groups_to_rows":
                order_by = None if node.order_by is None else build(node.order_by)
                options = {"descending": node.order_by_descending, "nulls_last": node.order_by_nulls_last}
                return build(node.function).over(list(map(build, node.partition_by)), order_by=order_by, **options)
        _reject_feature(f"the expression {type(node).__name__} {getattr(node, 'name', '')}".strip())

    def _build_function(self, index: int, node: Any, inputs: list[pl.Expr]) -> pl.Expr:
        name, *options = node.function_data
        match str(name):
            case "as_struct":
                fields = self._visitor.get_dtype(index).fields
                return pl.struct(
                    value.alias(self._normalize_name(field.name)) for field, value in zip(fields, inputs, strict=True)
                )
            case "StructFunction.FieldByName":
                return inputs[0].struct.field(self._normalize_name(options[0]))
            case "StringFunction.Strptime":
                format, strict, exact, _ = options
                return inputs[0].str.strptime(
                    self._visitor.get_dtype(index), format, strict=strict, exact=exact, ambiguous=inputs[1]
                )
        builder = _FUNCTIONS.get(str(name)) or _reject_feature(f"the function {name}")
        try:
            return builder(*inputs, *options)
        except (KeyError, TypeError, ValueError):
            _reject_feature(f"the function {name} with the options {options}")

    def _build_columns(self, items: list[Any], is_per_row: bool = False) -> list[pl.Expr]:
        return [
            self._build_expression(item.node, is_per_row).alias(self._normalize_name(item.output_name))
            for item in items
        ]

    def _build_table(self, index: int) -> T:
        visitor = self._visitor
        visitor.set_node(index)
        node, input_indices = visitor.view_current_node(), visitor.get_inputs()
        if type(node).__name__ == "Cache":
            if node.id_ not in self._cached_tables:
                self._cached_tables[node.id_] = self._build_table(node.input)
            return self._cached_tables[node.id_]
        polars_schema = visitor.get_schema()
        inputs = list(map(self._build_table, input_indices))
        visitor.set_node(input_indices[0] if len(inputs) == 1 else index)  # The scope of the node's expressions.
        table = self._apply_node(node, inputs)
        schema = {self._normalize_name(name): dtype for name, dtype in polars_schema.items()}
        if not schema:
            return table.with_columns(pl.lit(True).alias(_DUMMY_COLUMN)).select(_DUMMY_COLUMN)
        for name, dtype in schema.items():
            if (actual := table._node.schema.get(name)) != dtype and str(actual) != self._normalize_name(str(dtype)):
                _reject_feature(f"the column {name!r}, which would be {actual} and not {dtype}")
        return table if table.columns == list(schema) else table.select(map(make_column_reference, schema))

    def _apply_node(self, node: Any, inputs: list[T]) -> T:
        build = self._build_columns
        match type(node).__name__, inputs:
            case "PythonScan", _:
                source, _, _, predicate, limit = node.options
                table = self._tables_by_source[source]
                table = table.filter(self._build_expression(predicate[1])) if predicate else table
                return table.head(limit)
            case "DataFrameScan", _ if node.selection is None:
                frame = pl.DataFrame._from_pydf(node.df)
                frame = (
                    frame.rename(self._normalize_name)
                    if frame.width
                    else pl.repeat(True, frame.height, eager=True).to_frame(_DUMMY_COLUMN)
                )
                return self._convert_frame(frame)
            case "Scan", _:
                raise NotImplementedError(
                    "SQL does not read files itself. Pass a scan by name: sql(query, name=mrflow.scan_csv(path))."
                )
            case "SimpleProjection", [table]:
                return table
            case "Filter", [table]:
                return table.filter(self._build_expression(node.predicate.node, is_per_row=True))
            case "Select", [table]:
                return table.select(build(node.expr)) if node.expr else table
            case "HStack", [table]:
                return table.with_columns(build(node.exprs, is_per_row=True))
            case "Slice", [table]:
                return table.slice(node.offset, node.len)
            case "Sort", [table]:
                maintain_order, nulls_last, descending = node.sort_options
                keys = [self._build_expression(key.node) for key in node.by_column]
                table = table.sort(keys, descending=descending, nulls_last=nulls_last, maintain_order=maintain_order)
                return _apply_slice(table, node.slice and node.slice[:2])
            case "Distinct", [table]:
                keep, subset, maintain_order, bounds = node.options
                subset = subset and [make_column_reference(self._normalize_name(name)) for name in subset]
                return _apply_slice(table.unique(subset, keep=keep, maintain_order=maintain_order), bounds)
            case "GroupBy", [table] if not (node.options.dynamic or node.options.rolling):
                groups = table.group_by(build(node.keys), maintain_order=node.maintain_order)
                return _apply_slice(groups.agg(build(node.aggs)), node.options.slice)
            case "Union", [table, *others]:
                return _apply_slice(table.union(*others), node.slice)
            case "HConcat", [_, *subqueries] if node.options[2]:  # It repeats the single row of each scalar subquery.
                self._constant_columns.update(name for subquery in subqueries for name in subquery.columns)
                return reduce(lambda left, right: left.join(right, how="cross", maintain_order="left"), inputs)
            case "MapFunction", [table]:
                return self._apply_function(table, *node.function)
            case "Join", [left, right]:
                return _apply_slice(self._apply_join(node, left, right), node.options[2])
        _reject_feature(f"the plan node {type(node).__name__}")

    def _apply_function(self, table: T, name: str, *options: Any) -> T:
        match name, options:
            case "rechunk", _:
                return table
            case "row_index", (column, offset):
                return table.with_row_index(self._normalize_name(column), offset or 0)
            case "explode", (columns, empty_as_null, keep_nulls):
                return table.explode(
                    map(self._normalize_name, columns), empty_as_null=empty_as_null, keep_nulls=keep_nulls
                )
            case "unnest", (columns, separator):
                return table.unnest(map(self._normalize_name, columns), separator=separator)
        _reject_feature(f"the plan node {name}")

    def _add_key_columns(self, table: T, keys: list[Any]) -> tuple[T, list[pl.Expr]]:
        """Return `table` and its join keys. Polars gives a key another name so that `coalesce` does not drop it."""
        expressions = self._build_columns(keys)
        new_keys = [key for key in expressions if key.meta.output_name() not in table]
        result = [
            key.meta.undo_aliases() if key.meta.output_name() in table else pl.col(key.meta.output_name())
            for key in expressions
        ]
        return table.with_columns(new_keys) if new_keys else table, result

    def _apply_join(self, node: Any, left: T, right: T) -> T:
        kind, nulls_equal, _, suffix, coalesce, maintain_order = node.options
        how, *details = [kind] if isinstance(kind, str) else kind
        how, suffix = "inner" if how in ("Cross", "IEJoin") else how.lower(), self._normalize_name(suffix)
        conditions = [] if node.predicate is None else [self._build_expression(node.predicate.node)]
        if how == "asof":
            return self._apply_asof_join(node, left, right, suffix)
        comparisons = [_get_operator(detail) for detail in details if str(detail).startswith("Operator.")]
        if node.left_on and not comparisons and (how == "inner" or not conditions):
            (left, left_on), (right, right_on) = (
                self._add_key_columns(left, node.left_on),
                self._add_key_columns(right, node.right_on),
            )
            options = {"nulls_equal": nulls_equal, "coalesce": coalesce, "maintain_order": maintain_order}
            table = left.join(right, how=how, left_on=left_on, right_on=right_on, suffix=suffix, **options)
            return table.filter(conditions) if conditions else table
        if how not in ("inner", "left", "right", "full", "semi", "anti") or maintain_order != "none":
            _reject_feature(f"the join {node.options}")
        comparisons = comparisons or [pl.Expr.eq_missing if nulls_equal else operator.eq] * len(node.left_on)
        new_names = {name: name + suffix for name in right.columns if name in left}
        for compare, left_key, right_key in zip(comparisons, node.left_on, node.right_on, strict=True):
            right_value = rename_columns(self._build_expression(right_key.node), new_names)
            conditions.append(compare(self._build_expression(left_key.node), right_value))
        return left._join_on_conditions(right.rename(new_names), conditions, how)

    def _apply_asof_join(self, node: Any, left: T, right: T, suffix: str) -> T:
        (_, strategy, tolerance, tolerance_text, *groups, allow_exact_matches, _), *_, coalesce, _ = node.options
        left, (left_on,) = self._add_key_columns(left, node.left_on)
        right, (right_on,) = self._add_key_columns(right, node.right_on)
        by_left, by_right = (names and list(map(self._normalize_name, names)) for names in groups)
        options = {"strategy": strategy, "tolerance": tolerance_text or tolerance, "coalesce": coalesce}
        options |= {"by_left": by_left, "by_right": by_right, "allow_exact_matches": allow_exact_matches}
        return left.join_asof(right, left_on=left_on, right_on=right_on, suffix=suffix, **options)
