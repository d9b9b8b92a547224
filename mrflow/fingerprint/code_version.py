"""Fingerprints of functions in a pinned job: one whose `code_version` is hashed in place of its source code."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextvars import ContextVar
from types import CellType, FunctionType, ModuleType
from typing import Any

from mrflow import tokens
from mrflow.fingerprint.bytecode import analyze_code
from mrflow.fingerprint.hasher import FingerprintHasher, compute_shallow_digest
from mrflow.fingerprint.module_source import get_module_source
from mrflow.fingerprint.normalizers import is_luigi_instance
from mrflow.fingerprint.variables import VariableSnapshot
from mrflow.storage.metadata_files import compute_digest

# The result of `hash_code_version`, set while the `flow()` of a pinned job runs.
code_version_digest: ContextVar[str | None] = ContextVar("code_version_digest", default=None)


def hash_code_version(job: Any) -> str | None:
    """Return the digest of the `code_version` of `job` and of all its significant parameters, private ones included."""
    if job.code_version is None:
        return None
    parameter_values = {name: getattr(job, name) for name, parameter in job.get_params() if parameter.significant}
    return compute_digest(job.task_family, str(job.code_version), compute_shallow_digest(parameter_values))


def hash_pinned_symbols(version_digest: str, value: object, hasher: FingerprintHasher) -> dict[str, str]:
    """Return the symbol digests of `value` in a pinned job: the identities of its functions, and their captured data.

    `hasher` must have hashed `value` already.
    """
    symbol_digests = {tokens.CODE_VERSION: version_digest, "": _hash_without_code(value)}
    captured_digests = [
        (variable.name, _hash_without_code(variable.value))
        for variable in hasher.variables
        if not _is_defined_by_source(variable)
    ]
    captured_digests += [(name, _hash_without_code(state)) for name, state in _iter_instance_state(hasher)]
    captured_digests += [
        (function.__name__, _hash_without_code(_get_computed_defaults(function)))
        for function in hasher.hashed_functions
        if _get_computed_defaults(function)
    ]
    for name, value_digest in captured_digests:
        symbol_digests[name] = compute_digest(symbol_digests.get(name), value_digest)
    return symbol_digests


def hash_captured_data(hasher: FingerprintHasher) -> dict[str, str]:
    """Return, by name, the digests of the data that the functions in `hasher` capture from outside their source."""
    digests_by_name: dict[str, str] = {}
    variable_digests = [
        (variable.name, variable.digest)
        for variable in hasher.variables
        if not callable(variable.value) and not _is_defined_by_source(variable)
    ]
    attribute_digests = [(name, hasher.hash_value(vars(task)[name])) for task, name in hasher.task_attributes]
    for name, value_digest in [*variable_digests, *attribute_digests]:
        digests_by_name[name] = compute_digest(digests_by_name.get(name), value_digest)
    return digests_by_name


def _hash_without_code(value: object) -> str:
    """Return the digest of the data in `value` and of the identities of its functions."""
    hasher = FingerprintHasher()
    return compute_digest(hasher.hash_value(value), list(map(_identify_function, hasher.referenced_functions)))


def _identify_function(function: FunctionType) -> list[object]:
    """Return an identity of `function` that is independent of its body. Without a source file, the body is hashed."""
    source = get_module_source(function.__globals__.get("__name__"))
    index = source and source.find_definition_index(function.__code__)
    file_name = source and source.path.rpartition("/")[2]
    return [
        file_name,
        function.__code__.co_qualname,
        analyze_code(function.__code__).digest if index is None else index,
    ]


def _iter_instance_state(hasher: FingerprintHasher) -> Iterator[tuple[str, object]]:
    """Yield the objects that methods are bound to, and the task attributes that the code reads, each with a name."""
    for owner in hasher.method_owners:
        if not is_luigi_instance(owner, "task", "Task"):
            yield type(owner).__name__, owner
    for task, name in hasher.task_attributes:
        parameter = getattr(type(task), name, None)
        if not is_luigi_instance(parameter, "parameter", "Parameter") or not hasattr(task, "code_version"):
            yield name, vars(task)[name]


def _get_computed_defaults(function: FunctionType) -> object:
    """Return the default arguments of `function`, or None if they are literals in its source."""
    source = get_module_source(function.__globals__.get("__name__"))
    if source and function.__code__.co_firstlineno not in source.computed_default_lines:
        return None
    return function.__defaults__, function.__kwdefaults__


def _is_defined_by_source(variable: VariableSnapshot) -> bool:
    """Return True if `variable` has exactly the value that a definition, import or literal in the source assigned."""
    namespace, name, value = variable.namespace, variable.name, variable.value
    if isinstance(namespace, CellType):
        return is_luigi_instance(value, "task", "Task")  # Its attributes are hashed where they are read.
    if name.startswith("__") or isinstance(value, logging.Logger):
        return True
    if isinstance(namespace, dict):
        source = get_module_source(namespace.get("__name__"))
    else:
        source, name = get_module_source(namespace.__module__), f"{namespace.__qualname__}.{name}"
    if callable(value) or isinstance(value, ModuleType | property):
        has_matching_name = getattr(value, "__name__", variable.name).rpartition(".")[2] == variable.name
        if source is None or name in source.unconditional_definitions or "<locals>" in name:
            return has_matching_name or isinstance(value, ModuleType)
    return (
        source is not None
        and name in source.literals
        and compute_shallow_digest(source.literals[name]) == variable.digest
    )
