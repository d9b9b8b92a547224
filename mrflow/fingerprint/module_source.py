"""Static analysis of a user module's source, for what its functions and values do not reveal at run time."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mrflow.batch.pickling import ATOMIC_TYPES
from mrflow.fingerprint.bytecode import analyze_code, iter_code_objects
from mrflow.fingerprint.packages import is_user_module

# A call into one of these packages has only an immediate effect, or configures printing. It changes no later result.
_IGNORED_PACKAGES = frozenset(
    "__future__ argparse atexit builtins json logging luigi mrflow os pathlib pprint pytest shutil subprocess sys "
    "tempfile time".split()
)
_LITERAL_CONSTRUCTORS = frozenset("Decimal decimal dict frozenset list range re set tuple".split())
_DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# Each file is read on the first request for its module, so that an edit during a run does not affect that run.
_sources_by_path: dict[str, ModuleSource] = {}


def get_module_source(name: str | None) -> ModuleSource | None:
    """Return the source of the loaded module `name`, or None if it has no Python file, as in a notebook."""
    module = sys.modules.get(name or "")
    path = getattr(module, "__file__", None)
    if module is None or not path or not path.endswith(".py") or not os.path.isfile(path):
        return None
    source = _sources_by_path.get(path)
    if source is None or source.module is not module or source.spec is not module.__spec__:
        source = _sources_by_path[path] = ModuleSource(module, path)
    return source


def find_transitive_imports(names: Iterable[str], *, import_time_only: bool = False) -> set[str]:
    """Return the modules `names` and all that they import, following the imports of user modules only.

    With `import_time_only`, imports inside definitions and under the `__main__` guard are excluded.
    """
    visited: set[str] = set()
    pending = list(names)
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        if package := name.rpartition(".")[0]:
            pending.append(package)
        if name in sys.modules and is_user_module(name) and (source := get_module_source(name)):
            pending += source.iter_imports(import_time_only)
    return visited


class ModuleSource:
    def __init__(self, module: ModuleType, path: str) -> None:
        self.module, self.spec, self.path = module, module.__spec__, path
        with open(path, "rb") as file:
            self._tree = ast.parse(file.read(), path)

    @cached_property
    def code(self) -> CodeType:
        return compile(self._tree, self.path, "exec", dont_inherit=True)

    @cached_property
    def import_time_statements(self) -> list[ast.stmt]:
        return [statement for statement in self._tree.body if not _is_main_guard(statement)]

    @cached_property
    def _import_nodes(self) -> dict[bool, list[ast.AST]]:
        """The import statements, keyed by whether only those that run at import time are included."""
        nodes = {True: _walk_outside_definitions(self.import_time_statements), False: ast.walk(self._tree)}
        return {key: [node for node in nodes[key] if isinstance(node, ast.Import | ast.ImportFrom)] for key in nodes}

    def iter_imports(self, import_time_only: bool) -> Iterator[str]:
        for node in self._import_nodes[import_time_only]:
            for _, name in self._iter_import_bindings(node):
                yield name if name in sys.modules else name.rpartition(".")[0] or name

    def _iter_import_bindings(self, node: ast.AST) -> Iterator[tuple[str, str]]:
        """Yield each name that `node` binds if it is an import statement, with the dotted name that it imports."""
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (self.module.__package__ or not node.level):
            module_name = importlib.util.resolve_name("." * node.level + (node.module or ""), self.module.__package__)
            yield from ((alias.asname or alias.name, f"{module_name}.{alias.name}") for alias in node.names)

    @cached_property
    def _import_bindings(self) -> dict[str, str]:
        return dict(binding for node in ast.walk(self._tree) for binding in self._iter_import_bindings(node))

    @cached_property
    def _global_assignments(self) -> dict[str, ast.expr]:
        return dict(_iter_assignments(_walk_outside_definitions(self.import_time_statements)))

    @cached_property
    def side_effects(self) -> list[str]:
        """The import-time statements that modify a library, such as `np.seterr(...)`, and the values that they use."""
        return list(self._iter_side_effects(self.import_time_statements, set()))

    def _iter_side_effects(self, statements: list[ast.stmt], visited: set[object]) -> Iterator[str]:
        for statement in statements:
            targets = list(filter(None, map(_get_side_effect_target, _walk_outside_definitions([statement]))))
            callee_effects = [
                effect for target in targets for effect in self._iter_callee_side_effects(target, visited)
            ]
            if callee_effects or any(map(self.get_library, targets)):
                yield from [ast.unparse(statement), *callee_effects, *self._iter_used_values(statement, set())]

    def get_library(self, expression: ast.expr) -> str | None:
        """Return the top-level package at the root of `expression`, if it is a library that can affect a result."""
        name, visited = _get_root_name(expression), set()
        while name in self._global_assignments and name not in visited:  # As in `context = decimal.getcontext()`.
            visited.add(name)
            name = _get_root_name(self._global_assignments[name])
        package = self._import_bindings.get(name, "builtins").partition(".")[0]
        return package if package not in _IGNORED_PACKAGES and not is_user_module(package) else None

    def _iter_callee_side_effects(self, expression: ast.expr, visited: set[object]) -> Iterator[str]:
        """Yield the side effects in the body of the user function that `expression` calls, if any."""
        for source, body in self._iter_callee_bodies(expression, visited):
            yield from source._iter_side_effects(body, visited)

    def _iter_callee_bodies(
        self, expression: ast.expr, visited: set[object]
    ) -> Iterator[tuple[ModuleSource, list[ast.stmt]]]:
        """Yield the body of the user function that `expression` calls, unless it is in `visited`."""
        if not isinstance(expression, ast.Call):
            return
        root_name, *attributes = ast.unparse(expression.func).split(".")
        source: ModuleSource | None = self
        name = root_name
        if root_name in self._import_bindings:
            function: Any = vars(self.module).get(root_name)
            for attribute in attributes:
                function = vars(function).get(attribute) if isinstance(function, ModuleType) else None
            if not isinstance(function, FunctionType) or not is_user_module(function.__module__):
                return
            source, name = get_module_source(function.__module__), function.__name__
        for node in source._tree.body if source else ():
            if source and isinstance(node, ast.FunctionDef) and node.name == name and node not in visited:
                visited.add(node)
                yield source, node.body

    def iter_library_statements(
        self, body: list[ast.stmt], visited: set[object], is_nested: bool = False
    ) -> Iterator[tuple[ModuleSource, ast.AST, str, bool]]:
        """Yield (source, statement, library, is in a callee) for each statement that calls or modifies a library."""
        for node in _walk_outside_definitions(body):
            if (target := _get_side_effect_target(node)) and (package := self.get_library(target)):
                yield self, node, package, is_nested
            value = getattr(node, "value", None) or getattr(node, "exc", None)
            for child in ast.walk(value) if value else ():  # As in `sys.exit(main())`.
                if isinstance(child, ast.Call):
                    for source, callee_body in self._iter_callee_bodies(child, visited):
                        yield from source.iter_library_statements(callee_body, visited, is_nested=True)

    @cached_property
    def main_statements(self) -> list[ast.stmt]:
        return list(filter(_is_main_guard, self._tree.body))

    @cached_property
    def _function_nodes(self) -> list[ast.FunctionDef]:
        return [node for node in ast.walk(self._tree) if isinstance(node, ast.FunctionDef)]

    def find_definition(self, function: object) -> ast.FunctionDef | None:
        line_number = function.__code__.co_firstlineno if isinstance(function, FunctionType) else None
        return next((node for node in self._function_nodes if _get_first_line(node) == line_number), None)

    @cached_property
    def local_names(self) -> set[str]:
        """The names of the local variables of all functions in the module."""
        return {name for code in iter_code_objects(self.code) for name in (*code.co_varnames, *code.co_cellvars)}

    @cached_property
    def nested_function_names(self) -> set[str]:
        return {code.co_name for code in iter_code_objects(self.code) if "<locals>" in code.co_qualname}

    def _iter_used_values(self, node: ast.AST, visited: set[str]) -> Iterator[str]:
        """Yield the value, or else the assigned expression, of each global that `node` uses, recursively."""
        for name in (child.id for child in ast.walk(node) if isinstance(child, ast.Name)):
            if name in visited:
                continue
            visited.add(name)
            if type(value := vars(self.module).get(name, self)) in ATOMIC_TYPES and name != "__file__":
                yield f"{name} = {value!r}"
            elif name in self._global_assignments:
                yield ast.unparse(self._global_assignments[name])
                yield from self._iter_used_values(self._global_assignments[name], visited)

    @cached_property
    def annotations(self) -> list[str]:
        """The parameter and return annotations of all functions, and the values that they use."""
        annotation_texts = []
        for node in ast.walk(self._tree):
            if annotation := getattr(node, "returns", None) or (isinstance(node, ast.arg) and node.annotation):
                annotation_texts += [ast.unparse(annotation), *self._iter_used_values(annotation, set())]
        return annotation_texts

    @cached_property
    def literals(self) -> dict[str, Any]:
        """The literal values in the source, by the qualified name of the global or class attribute."""
        values_by_name = {}
        for prefix, body in _iter_scopes(self._tree.body):
            for name, expression in _iter_assignments(body):
                names = {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}
                if names <= _LITERAL_CONSTRUCTORS:
                    with suppress(Exception):  # The module shadows a constructor, so the value is treated as data.
                        values_by_name[prefix + name] = eval(ast.unparse(expression), dict(vars(self.module)))
        return values_by_name

    @cached_property
    def unconditional_definitions(self) -> set[str]:
        """The qualified names that a `def`, `class` or `import` statement binds unconditionally."""
        names: set[str] = set()
        for prefix, body in _iter_scopes(self._tree.body):
            for node in body:
                names.update(prefix + name for name, _ in self._iter_import_bindings(node))
                if isinstance(node, _DEFINITION_NODES):
                    names.add(prefix + node.name)
        return names

    @cached_property
    def computed_default_lines(self) -> set[int]:
        """The `co_firstlineno` of each function that has a default argument that is not a literal."""
        line_numbers = set()
        for node in ast.walk(self._tree):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                defaults = filter(None, [*node.args.defaults, *node.args.kw_defaults])
                if any(isinstance(child, ast.Name) for default in defaults for child in ast.walk(default)):
                    line_numbers.add(min(header.lineno for header in [node, *getattr(node, "decorator_list", ())]))
        return line_numbers

    def find_definition_index(self, code: CodeType) -> int | None:
        """Return the index of `code` among the code objects with its qualified name, such as a function's lambdas."""
        candidates = [child for child in iter_code_objects(self.code) if child.co_qualname == code.co_qualname]
        for index, candidate in enumerate(candidates):
            is_on_same_line = candidate.co_firstlineno == code.co_firstlineno
            if is_on_same_line and analyze_code(candidate).digest == analyze_code(code).digest:
                return index
        return None


def _get_first_line(node: ast.FunctionDef) -> int:
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def _walk_outside_definitions(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    for node in nodes:
        if not isinstance(node, (*_DEFINITION_NODES, ast.expr)):
            yield node
            yield from _walk_outside_definitions(ast.iter_child_nodes(node))


def _iter_scopes(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, list[ast.stmt]]]:
    """Yield `body` and the bodies of its classes, each with the prefix of its qualified names."""
    yield prefix, body
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _iter_scopes(node.body, f"{prefix}{node.name}.")


def _iter_assignments(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, ast.Name):
                    yield target.id, node.value


def _get_side_effect_target(node: ast.AST) -> ast.expr | None:
    """Return the call that the statement `node` makes for its side effect, or the attribute or item that it sets."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return node.value
    target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", None)
    return target if isinstance(target, ast.Attribute | ast.Subscript) else None


def _get_root_name(expression: ast.expr) -> str:
    """Return the name that `expression` starts with, such as "decimal" for `decimal.getcontext().prec`, or ""."""
    while isinstance(expression, ast.Attribute | ast.Subscript | ast.Call):
        expression = expression.func if isinstance(expression, ast.Call) else expression.value
    return expression.id if isinstance(expression, ast.Name) else ""
