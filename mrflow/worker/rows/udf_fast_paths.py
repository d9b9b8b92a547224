"""Fast paths for common, simple user functions whose results can be computed without calling them."""

from __future__ import annotations

import dis
import inspect
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from mrflow.plan.builtin_functions import merge_with_zero

Function = Callable[..., Any]
KEEP_FIRST = "first"
_LOAD_CONSTANT_OPNAMES = "LOAD_CONST", "LOAD_SMALL_INT"


class VectorizedFold(NamedTuple):
    ufunc: Any  # A numpy ufunc, or `KEEP_FIRST`.
    dtypes: tuple[str, ...]  # The value dtypes for which `ufunc` returns exactly the same result as Python.


_VECTORIZED_FOLDS: dict[Function, VectorizedFold] = {
    operator.add: VectorizedFold(np.add, ("i", "f")),
    (lambda a, b: a + b): VectorizedFold(np.add, ("i", "f")),
    (lambda a, b: b + a): VectorizedFold(np.add, ("i", "f")),
    min: VectorizedFold(np.minimum, ("i",)),
    max: VectorizedFold(np.maximum, ("i",)),
    (lambda a, b: a): VectorizedFold(KEEP_FIRST, ()),
}


def _matches_pattern(function: Function, pattern: Function) -> bool:
    """Return True if `function` is `pattern`, or has the same parameters and bytecode. Constants may differ."""
    if type(function) is not FunctionType or type(pattern) is not FunctionType:
        return function is pattern
    code, expected = function.__code__, pattern.__code__
    return code.co_code == expected.co_code and code.co_argcount == expected.co_argcount and not code.co_kwonlyargcount


def find_vectorized_fold(create: Function | None, merge: Function) -> VectorizedFold | None:
    fold = next((fold for pattern, fold in _VECTORIZED_FOLDS.items() if _matches_pattern(merge, pattern)), None)
    if fold is None or create is None:
        return fold
    has_zero_value = isinstance(create, partial) and create.func is merge_with_zero
    zero = create.args[0] if isinstance(create, partial) and has_zero_value else None
    return VectorizedFold(np.add, ("i",)) if fold.ufunc is np.add and type(zero) is int and zero == 0 else None


def is_constant_pair_function(function: Function) -> bool:
    """Return True if `function` pairs its argument with a constant, like `lambda word: (word, 1)`."""
    return _matches_pattern(function, lambda record: (record, 1))


def find_yielded_constant(function: Function) -> tuple[Any] | None:
    """Return `(constant,)` if `function` is a generator whose every `yield` is `yield key, constant`, or else None."""
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is not FunctionType or not function.__code__.co_flags & inspect.CO_GENERATOR:
        return None
    instructions = list(dis.get_instructions(function))
    loads = []
    for load, build, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if instruction.opname == "YIELD_VALUE":
            is_pair = build.opname == "BUILD_TUPLE" and build.arg == 2
            has_jump_target = build.is_jump_target or instruction.is_jump_target
            if not is_pair or load.opname not in _LOAD_CONSTANT_OPNAMES or has_jump_target:
                return None
            loads.append(load)
    return (loads[0].argval,) if len({(load.opname, load.arg) for load in loads}) == 1 else None
