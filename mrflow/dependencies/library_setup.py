"""Hashing of statements outside a user function that configure a library that the function uses.

Import-time statements that pass no user code are dependency records (`Kind.STATEMENTS`). This module covers the rest:
callbacks that are registered at import time, and statements under `if __name__ == "__main__"` or in `flow()`.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Collection, Iterator
from functools import cache, cached_property
from typing import Any, NamedTuple

from mrflow.fingerprint.bytecode import analyze_code
from mrflow.fingerprint.hasher import FingerprintHasher, HashMode
from mrflow.fingerprint.module_source import ModuleSource, find_transitive_imports, get_module_source
from mrflow.fingerprint.packages import is_user_module
from mrflow.storage.metadata_files import compute_digest

_IGNORED_PACKAGES = frozenset({"loguru", "structlog", "signal", "warnings", "faulthandler"})  # They affect no result.
_PICKLE_SUPPORT_PACKAGES = frozenset({"builtins", "copyreg", "functools"})
_ANY_PACKAGE = ""
_CODE_NODES = (ast.FunctionDef, ast.ClassDef, ast.Lambda)


class _Statement(NamedTuple):
    package: str  # The statement is hashed only for code that reaches this top-level package.
    source: ModuleSource
    node: ast.AST
    is_in_function: bool = False


class LibrarySetup:
    """The library setup statements of one job. `get_flow_state` returns what the locals of `flow()` depend on."""

    def __init__(self, job: Any, get_flow_state: Callable[[], object]) -> None:
        self._job, self._get_flow_state = job, get_flow_state
        self._list_registrations = cache(lambda source: list(_find_registrations(source)))

    def hash_statements(self, modules: Collection[str], includes_flow: bool = True) -> dict[str, str]:
        """Return a digest for each location whose statements can affect code that reaches `modules`."""
        packages = {name.partition(".")[0] for name in modules if not is_user_module(name)} - {"mrflow"}
        user_modules = [name for name in modules if is_user_module(name)]
        if self._job.code_version is not None or not (user_modules or packages - _PICKLE_SUPPORT_PACKAGES):
            return {}
        job_module = type(self._job).__module__
        sources = [
            get_module_source(name)
            for name in find_transitive_imports([job_module, *user_modules], import_time_only=True)
            if is_user_module(name)
        ]
        digests = {
            "registered callbacks": [
                _hash_callbacks(statement)
                for source in filter(None, sources)
                for statement in self._list_registrations(source)
                if statement.package in (*packages, _ANY_PACKAGE)
            ],
            "__main__": [
                self._hash_statement(statement, lambda: sys.argv[1:])
                for statement in self._main_statements
                if statement.package in packages
            ],
            "flow()": [
                self._hash_statement(statement, self._get_flow_state)
                for statement in self._flow_statements
                if includes_flow and statement.package in packages
            ],
        }
        # No dependency record covers the statements of the job's module if the code does not reach that module.
        if job_module not in modules and (source := get_module_source(job_module)):
            statements = _find_library_calls(source, source.import_time_statements)
            digests["import"] = [
                self._hash_statement(statement, lambda: None)
                for statement in statements
                if statement.package in packages
            ]
        return {name: compute_digest(sorted(filter(None, values))) for name, values in digests.items() if any(values)}

    @cached_property
    def _main_statements(self) -> list[_Statement]:
        source = get_module_source("__main__")
        return list(_find_library_calls(source, source.main_statements)) if source else []

    @cached_property
    def _flow_statements(self) -> list[_Statement]:
        """The setup statements in `flow()`, and in the methods and functions that it calls for their side effects."""
        statements: list[_Statement] = []
        pending, visited = ["flow", "read_input"], set()
        while pending:
            visited.add(name := pending.pop())
            for cls in filter(
                lambda cls: name in vars(cls) and is_user_module(cls.__module__), type(self._job).__mro__
            ):
                source = get_module_source(cls.__module__)
                if source and (definition := source.find_definition(vars(cls)[name])):
                    statements += _find_library_calls(source, definition.body, is_in_function=True)
                    calls = [node for node in ast.walk(definition) if isinstance(node, ast.Call)]
                    pending += {call.func.attr for call in calls if isinstance(call.func, ast.Attribute)} - visited
        return statements

    def _hash_statement(self, statement: _Statement, get_context: Callable[[], object]) -> str:
        """Return the digest of `statement` and its globals. `get_context()` is hashed in place of its locals."""
        namespace, names = vars(statement.source.module), _get_names(statement.node)
        values: list[object] = [namespace[name] for name in sorted(names & namespace.keys())]
        if statement.is_in_function and names & statement.source.local_names:
            values += [analyze_code(statement.source.code).digest, get_context()]
        if "argv" in ast.unparse(statement.node):
            values.append(sys.argv[1:])
        return compute_digest(
            _format_code(statement.node), FingerprintHasher(HashMode.RELOCATABLE).hash_reachable(values)
        )


@cache
def _hash_callbacks(statement: _Statement) -> str:
    """Return the digest of the user code that `statement` references, or "" if there is none.

    It is computed once per process, because the callbacks may mutate the globals that they use while the job runs.
    """
    source, node, names = statement.source, statement.node, _get_names(statement.node)
    hasher = FingerprintHasher(HashMode.RELOCATABLE)
    globals_digest = hasher.hash_reachable(
        [vars(source.module)[name] for name in sorted(names & vars(source.module).keys())]
    )
    if statement.is_in_function and names & source.nested_function_names:
        return compute_digest(_format_code(node), globals_digest, analyze_code(source.code).digest)
    has_code = hasher.hashed_functions or any(isinstance(child, _CODE_NODES) for child in ast.walk(node))
    return compute_digest(_format_code(node), globals_digest) if has_code else ""


def _format_code(node: ast.AST) -> str:
    """Return the source of `node` without its comments and docstrings."""
    tree = ast.parse(ast.unparse(node))
    for child in ast.walk(tree):
        if isinstance(child, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(child) is not None:
            child.body = child.body[1:] or [ast.Pass()]
    return ast.unparse(tree)


def _get_names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _find_library_calls(
    source: ModuleSource, body: list[ast.stmt], is_in_function: bool = False
) -> Iterator[_Statement]:
    """Yield the statements in `body`, and in the user functions that it calls, that call or modify a library."""
    for statement_source, node, package, is_nested in source.iter_library_statements(body, set()):
        if package not in _IGNORED_PACKAGES:
            yield _Statement(package, statement_source, node, is_in_function or is_nested)


def _find_registrations(source: ModuleSource) -> Iterator[_Statement]:
    """Yield the statements in `source` that can register user code with a library at import time."""
    # A library may call such a callback on behalf of another library, so it is hashed for all code.
    yield from (
        statement._replace(package=_ANY_PACKAGE)
        for statement in _find_library_calls(source, source.import_time_statements)
    )
    for node in source.import_time_statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            registries = [*node.decorator_list, *getattr(node, "bases", ())]
        else:
            registries = [node.value] if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) else []
        for package in filter(None, map(source.get_library, registries)):
            if package not in sys.stdlib_module_names and package != "polars":
                yield _Statement(package, source, node)
