"""The digest and the references of bytecode, independent of its file, line numbers, comments and docstrings."""

from __future__ import annotations

import dis
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR, CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import Any

from mrflow.storage.metadata_files import compute_digest

# The attribute paths that code loads from a variable, such as ("path", "join"). The empty chain means arbitrary use.
AttributeChains = frozenset[tuple[str, ...]]
ANY_USE: AttributeChains = frozenset({()})

_HASHED_FLAGS = CO_VARARGS | CO_VARKEYWORDS | CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"})
_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})


@dataclass(frozen=True)
class CodeAnalysis:
    """The analysis of a code object, including its nested functions, classes and comprehensions."""

    digest: str
    global_uses: dict[str, AttributeChains]
    variable_uses: dict[str, AttributeChains]  # Of locals and free variables.
    imports: list[tuple[str, int, tuple[str, ...]]]  # Module, level, names.
    strings: frozenset[str]
    names: frozenset[str]  # Of globals and attributes.


@lru_cache(maxsize=4096)
def analyze_code(code: CodeType) -> CodeAnalysis:
    instructions = [
        instruction for instruction in dis.get_instructions(code) if instruction.opname not in ("EXTENDED_ARG", "NOP")
    ]
    children = [analyze_code(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    global_uses, variable_uses = _find_uses(code, instructions)
    for child in children:
        for parent_uses, child_uses in (global_uses, child.global_uses), (variable_uses, child.variable_uses):
            for name, chains in child_uses.items():
                parent_uses[name] |= chains
    imports = [
        (instruction.argval, instructions[index - 2].argval, instructions[index - 1].argval or ())
        for index, instruction in enumerate(instructions)
        if instruction.opname == "IMPORT_NAME"
    ]
    return CodeAnalysis(
        _hash_instructions(code, instructions),
        dict(global_uses),
        dict(variable_uses),
        imports + [child_import for child in children for child_import in child.imports],
        frozenset(_iter_strings(code.co_consts)).union(*(child.strings for child in children)),
        frozenset(code.co_names).union(*(child.names for child in children)),
    )


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and then the code objects of its nested functions, classes and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def _iter_strings(constants: Iterable[object]) -> Iterator[str]:
    for constant in constants:
        if type(constant) is str:
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _iter_strings(constant)


def _hash_instructions(code: CodeType, instructions: list[dis.Instruction]) -> str:
    jump_opcodes = {*dis.hasjrel, *dis.hasjabs}
    offsets = [instruction.offset for instruction in instructions]

    def get_index(offset: int) -> int:
        return bisect_left(offsets, offset)

    disassembly = []
    for instruction, successor in zip(instructions, [*instructions[1:], None], strict=True):
        if instruction.opcode in jump_opcodes:
            disassembly.append((instruction.opname, str(get_index(instruction.argval))))
        elif instruction.opname == "KW_NAMES":
            disassembly.append((instruction.opname, _format_constant(code.co_consts[instruction.arg or 0])))
        elif not (successor and successor.argval in ("__firstlineno__", "__doc__") and "STORE" in successor.opname):
            suffix = "" if instruction.opcode in dis.hasconst else instruction.argrepr
            disassembly.append((instruction.opname, _format_constant(instruction.argval) + suffix))
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    exception_table = [[get_index(entry.start), get_index(entry.end), get_index(entry.target)] for entry in handlers]
    parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return compute_digest(
        disassembly, exception_table, parameter_names, code.co_argcount, code.co_flags & _HASHED_FLAGS
    )


def _format_constant(value: Any) -> str:
    if isinstance(value, CodeType):
        return analyze_code(value).digest
    if isinstance(value, tuple | frozenset):
        members = list(map(_format_constant, value))
        return f"{type(value).__name__}{members if isinstance(value, tuple) else sorted(members)}"
    if type(value) is int:
        return hex(value)
    return getattr(value, "__name__", None) or repr(value)


def _find_uses(
    code: CodeType, instructions: list[dis.Instruction]
) -> tuple[dict[str, AttributeChains], dict[str, AttributeChains]]:
    """Return the attribute chains that `instructions` load from each global, and from each other variable."""
    global_uses: dict[str, AttributeChains] = defaultdict(frozenset)
    variable_uses: dict[str, AttributeChains] = defaultdict(frozenset)
    cell_names = {*code.co_cellvars, *code.co_freevars}
    for index, instruction in enumerate(instructions):
        if instruction.opname in _GLOBAL_LOADS:
            global_uses[instruction.argval] |= _get_attribute_chain(instructions, index)
        elif "LOAD_FAST" in instruction.opname and isinstance(instruction.argval, tuple):  # A superinstruction.
            first_name, second_name = instruction.argval
            if instruction.opname.startswith("LOAD") and first_name not in cell_names:
                variable_uses[first_name] |= ANY_USE
            if second_name not in cell_names:
                variable_uses[second_name] |= _get_attribute_chain(instructions, index)
        elif "LOAD" in instruction.opname and (
            # A LOAD_FAST of a cell only builds a closure.
            "DEREF" in instruction.opname or ("FAST" in instruction.opname and instruction.argval not in cell_names)
        ):
            variable_uses[instruction.argval] |= _get_attribute_chain(instructions, index)
    if "super" in code.co_names and code.co_argcount:
        variable_uses[code.co_varnames[0]] |= {(name,) for name in code.co_names}
    if {"locals", "vars", "eval", "exec"}.intersection(global_uses):
        variable_uses.update(dict.fromkeys([*code.co_varnames, *cell_names], ANY_USE))
    return global_uses, variable_uses


def _get_attribute_chain(instructions: list[dis.Instruction], index: int) -> AttributeChains:
    """Return the chain of attribute loads that follows `instructions[index]`, or no chain for an attribute store."""
    names: list[str] = []
    for instruction in instructions[index + 1 : index + 9]:
        if instruction.opname in _ATTRIBUTE_LOADS:
            names.append(instruction.argval)
        elif instruction.opname == "STORE_ATTR" and not names:
            return frozenset()
        elif names or (instruction.opname, instruction.arg) != ("COPY", 1):  # The copy in `self.total += 1`.
            break
    return frozenset({tuple(names)})
