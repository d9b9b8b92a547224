"""Analysis of filter predicates: their conjuncts, their implications and their estimated selectivity."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Set
from functools import reduce
from itertools import permutations

import polars as pl

from mrflow.batch.polars_batch import Schema
from mrflow.plan.logical.expression_tree import get_function_name, split_node, to_tree
from mrflow.plan.logical.expressions import get_arguments, resolve_schema

_DEFAULT_SELECTIVITY = 0.33
_SELECTIVITIES = {
    "Eq": 0.1,
    "NotEq": 0.9,
    "Boolean.Not": 0.8,
    "Boolean.IsNotNull": 0.9,
    "Boolean.IsNull": 0.1,
    "Boolean.IsBetween": 0.15,
    "Boolean.IsIn": 0.2,
    "StringExpr.Contains": 0.1,
    "StringExpr.StartsWith": 0.1,
    "StringExpr.EndsWith": 0.1,
}


def _split_operands(predicate: pl.Expr, combine: Callable[[pl.Expr, pl.Expr], pl.Expr]) -> Iterator[pl.Expr]:
    stack = [predicate]
    while stack:
        arguments = get_arguments(expression := stack.pop())
        if len(arguments) == 2 and expression.meta.eq(combine(*arguments)):
            stack += reversed(arguments)
        else:
            yield expression


def split_conjuncts(predicate: pl.Expr) -> Iterator[pl.Expr]:
    """Yield the conditions that `&` combines in `predicate`."""
    return _split_operands(predicate, operator.and_)


def split_join_conditions(
    predicates: list[pl.Expr], left: Schema, right: Schema
) -> tuple[list[pl.Expr], list[pl.Expr], list[pl.Expr]]:
    """Return the left keys and the right keys of the equalities in `predicates`, and the other conditions."""
    left_keys, right_keys, others = [], [], []
    for condition in (conjunct for predicate in predicates for conjunct in split_conjuncts(predicate)):
        operands = get_arguments(condition)
        is_equality = len(operands) == 2 and condition.meta.eq(operands[0] == operands[1])
        for left_key, right_key in permutations(operands) if is_equality else ():
            if _can_join_on(left_key, left, right_key, right):
                left_keys.append(left_key)
                right_keys.append(right_key)
                break
        else:
            others.append(condition)
    return left_keys, right_keys, others


def _can_join_on(left_key: pl.Expr, left: Schema, right_key: pl.Expr, right: Schema) -> bool:
    """Return True if each key reads only its own input, and a join matches the values that `==` finds equal."""
    dtypes: list[pl.DataType] = []
    for key, schema in (left_key, left), (right_key, right):
        if not set() < set(key.meta.root_names()) <= schema.keys() or key.meta.has_multiple_outputs():
            return False
        dtypes += resolve_schema([key], schema).values()
    return dtypes[0] == dtypes[1] or all(dtype.is_integer() for dtype in dtypes)


def derive_implied_predicate(predicate: pl.Expr, columns: Set[str]) -> pl.Expr | None:
    """Return a predicate on only `columns` that the disjunction `predicate` implies, or None if there is none."""
    disjuncts = []
    for disjunct in _split_operands(predicate, operator.or_):
        conjuncts = [part for part in split_conjuncts(disjunct) if set() < set(part.meta.root_names()) <= columns]
        if not conjuncts:
            return None
        disjuncts.append(reduce(operator.and_, conjuncts))
    return reduce(operator.or_, disjuncts)


def estimate_selectivity(predicate: pl.Expr) -> float:
    """Return a guess of the fraction of rows that satisfy `predicate`. It only decides what is measured first."""
    tree = to_tree(predicate)
    tag, content = split_node(tree)
    return _SELECTIVITIES.get(content["op"] if tag == "BinaryExpr" else get_function_name(tree), _DEFAULT_SELECTIVITY)
