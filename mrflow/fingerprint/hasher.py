"""Hashing of all code and data that is reachable from user functions."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import io
import os
import re
import sys
import types
import uuid
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from itertools import chain
from typing import Any

import xxhash

from mrflow import tokens
from mrflow.batch import pickling
from mrflow.fingerprint import normalizers, polars_plans
from mrflow.fingerprint.bytecode import ANY_USE, AttributeChains, analyze_code, iter_code_objects
from mrflow.fingerprint.normalizers import get_task_state, is_luigi_instance
from mrflow.fingerprint.packages import get_package_version, is_user_class, is_user_module
from mrflow.fingerprint.static_references import StaticReferences
from mrflow.fingerprint.variables import VariableSnapshot, get_ignored_mutations
from mrflow.storage.metadata_files import compute_digest

_MAX_STRING_LENGTH = 1024  # Of a longer string, only the tokens that could be file names are static references.
_FUNCTION_STATE_ATTRIBUTES = "__defaults__", "__kwdefaults__", "__dict__"
_DEFINITION_TYPES = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinMethodType,
    types.ModuleType,
    type,
    functools._lru_cache_wrapper,
)


class HashMode(Enum):
    """The set of differences between two values that a digest reflects."""

    EXACT = auto()
    RELOCATABLE = auto()  # A path under the working directory is hashed as a relative path.
    UNORDERED = auto()  # Like RELOCATABLE, and the order of a list, a dict or a frame's rows is ignored.
    FORMAT_2 = auto()  # The rules under which a manifest without a logical fingerprint stored its job's digest.


def find_original_variable(namespace: object, name: str, value: object) -> VariableSnapshot | None:
    """Return the original state of the variable `name` in `namespace`, if only inline runs mutated it to `value`."""
    mutations = get_ignored_mutations(namespace, name)
    return mutations.get(compute_shallow_digest(value)) if mutations else None


def has_digest(namespace: object, name: str, value: object, expected: str) -> bool:
    """Return True if `value`, of the variable `name`, has the digest `expected`, ignoring mutations by inline runs."""
    current_digest = compute_shallow_digest(value)
    original = get_ignored_mutations(namespace, name).get(current_digest)
    return expected == (original.digest if original else current_digest)


def compute_shallow_digest(value: object) -> str:
    """Return the digest of `value`, in which functions and classes are hashed by name only."""
    return FingerprintHasher().hash_value(value)


class FingerprintHasher:
    """A hasher that traverses functions with their callees, closures, defaults, globals and classes.

    Data is hashed where it is encountered. A function or class is hashed as a name and queued to be traversed once,
    so recursive definitions terminate. Of a Luigi task or a user module, only the attributes that the code references
    are hashed, unless the code uses the object in any other way.
    """

    def __init__(self, mode: HashMode = HashMode.EXACT) -> None:
        self._mode = mode
        self._project_directory = os.getcwd() + "/" if mode in (HashMode.RELOCATABLE, HashMode.UNORDERED) else None
        self._is_in_user_code = self._is_for_sort_key = False
        self.symbol_digests: dict[str, str] = {}  # A separate digest for each symbol, to report later what changed.
        self.static_references = StaticReferences()
        self.variables: list[VariableSnapshot] = []
        self.hashed_functions: list[types.FunctionType] = []  # The functions that were traversed.
        self.referenced_functions: list[types.FunctionType] = []  # The functions that were encountered, in order.
        self.classes: list[type] = []
        self.method_owners: list[object] = []  # The objects that user methods are bound to.
        self.task_attributes: dict[tuple[Any, str], None] = {}
        self.lru_caches: list[Any] = []  # Functions that are decorated with `functools.lru_cache`.
        self.random_generators: list[Any] = []
        self.mutable_variables: list[
            VariableSnapshot
        ] = []  # The variables, and the defaults and attributes of functions.
        self.unhashed_cache_owners: list[object] = []  # Objects with attributes that no digest covers.
        self._reached_objects: list[object] = []
        self._opaque_count = 0
        self._ordered_digests: list[str] = []
        self._pending_visits: deque[Callable[[], None]] = deque()
        self._memo: dict[Any, tuple[Any, str]] = {}  # It keeps each object alive, so that its id is not reused.
        self._name_counts: dict[str, int] = defaultdict(int)

    def hash_reachable(self, root: object) -> str:
        """Return the digest of `root` and of all code and data that is reachable from it."""
        self._record_digest("", self.hash_value(root))
        self._is_in_user_code = True
        while self._pending_visits:
            self._pending_visits.popleft()()
        return compute_digest(self._ordered_digests)

    def hash_value(self, value: Any) -> str:
        """Return the shallow digest of `value`, and queue the user functions, classes and modules in it."""
        cls = type(value)
        if cls is str and len(value) < _MAX_STRING_LENGTH:
            self.static_references.strings.add(value)
        elif cls is str or cls is bytes:
            self.static_references.strings |= normalizers.extract_file_names(value)
        if cls is str and self._project_directory and f"{value}/".startswith(self._project_directory):
            return compute_digest(tokens.PROJECT_PATH, value[len(self._project_directory) :])
        if cls in pickling.ATOMIC_TYPES:
            return _hash_primitive(value)
        if not hasattr(value, "__class__"):  # Such an object breaks `isinstance`, and cannot be pickled.
            self._opaque_count += 1
            return tokens.OPAQUE
        if isinstance(value, _DEFINITION_TYPES) or normalizers.is_random_generator(value):
            self._reached_objects.append(value)
        if id(value) not in self._memo:
            self._memo[id(value)] = value, tokens.CYCLE + _get_class_label(cls)
            try:
                self._memo[id(value)] = value, self._hash_compound_value(value)
            except RecursionError:
                self._memo[id(value)] = value, uuid.uuid4().hex
        return self._memo[id(value)][1]

    def _hash_values(self, label: str, values: Iterable[Any]) -> str:
        return compute_digest(label, list(map(self.hash_value, values)))

    def _hash_compound_value(self, value: Any) -> str:
        cls = type(value)
        if self._mode is HashMode.UNORDERED and (items := normalizers.get_unordered_items(value)) is not None:
            return compute_digest(cls.__name__, sorted(map(self.hash_value, items)))
        if cls in (list, tuple, dict):
            if len(value) > 32 and normalizers.are_primitive([value]):
                self.static_references.strings |= normalizers.extract_strings(value)
                return _hash_primitive(value)
            return self._hash_values(cls.__name__, chain.from_iterable(value.items()) if cls is dict else value)
        if isinstance(value, set | frozenset):
            sort_key = repr if pickling.ATOMIC_TYPES.issuperset(map(type, value)) else self._compute_sort_key
            return self._hash_values(tokens.SET, [cls, sorted(value, key=sort_key)])
        if isinstance(value, types.FunctionType):
            return self._hash_function(value)
        if isinstance(value, type):
            return self._hash_class(value)
        if isinstance(value, types.ModuleType):
            return self._hash_module(value)
        if isinstance(value, types.CodeType):
            return analyze_code(value).digest
        if isinstance(value, types.MethodType | types.BuiltinMethodType):
            return self._hash_method(value)
        if is_luigi_instance(value, "task", "Task"):
            return self._hash_task(value)
        if isinstance(value, functools._lru_cache_wrapper):
            self.lru_caches.append(value)
        elif normalizers.is_random_generator(value):
            self.random_generators.append(value)
        elif isinstance(value, io.IOBase) and isinstance(path := getattr(value, "name", None), str):
            self.static_references.open_files.update([path] if "r" in str(getattr(value, "mode", "")) else [])
        if normalizers.get_unhashed_attribute_names(value):
            self.unhashed_cache_owners.append(value)
        if (state := self._get_polars_state(value) or normalizers.get_normalized_state(value)) is not None:
            return self._hash_values(_get_class_label(cls), state)
        return self._hash_reduced_object(value)

    def _compute_sort_key(self, item: object) -> str:
        """Return the digest that orders `item` in a set. Nested sets share its hasher, so that a cycle terminates."""
        if self._is_for_sort_key:
            return self.hash_value(item)
        hasher = FingerprintHasher()
        hasher._is_for_sort_key = True
        return hasher.hash_value(item)

    def _get_polars_state(self, value: Any) -> list[Any] | None:
        """Return the state to hash for a Polars expression or lazy frame, or None if its pickle is sufficient."""
        if self._mode is HashMode.FORMAT_2:
            return polars_plans.get_format_2_state(value) if polars_plans.is_expression(value) else None
        if not polars_plans.is_expression(value) and not polars_plans.is_polars_instance(value, "LazyFrame"):
            return None
        plan = polars_plans.NormalizedPlan(value)
        self.static_references.scanned_paths.update(plan.scanned_paths)
        return [type(value), plan.serialized, plan.callbacks] if plan.is_modified else None

    def _hash_reduced_object(self, value: Any) -> str:
        if (reduced := normalizers.reduce_object(value)) is None:
            self._opaque_count += 1
            return tokens.OPAQUE
        if isinstance(reduced, str):
            return self._hash_library_symbol(getattr(value, "__module__", None) or type(value).__module__, reduced)
        if (token := tokens.TOKENS.get(type(value))) and reduced[2]:
            reduced[2] = dict(zip(token.fields, reduced[2].values(), strict=True))
        return self._hash_values(tokens.OBJECT, reduced)

    def _get_library_name(self, definition: object, module_name: str | None, qualified_name: str) -> str:
        """Return `qualified_name`, or the token of `definition` if that is an internal function or class of mrflow."""
        if not _is_internal(module_name, qualified_name):
            return qualified_name
        if token := tokens.TOKENS.get(definition):
            return token.name
        if self._is_in_user_code:  # The name by which the user code refers to it is hashed already.
            return ""
        raise TypeError(f"{module_name}.{qualified_name} has no @fingerprint_token, so it cannot be hashed.")

    def _hash_library_symbol(self, module_name: str | None, name: str) -> str:
        package = (module_name or "builtins").partition(".")[0]
        self.static_references.modules.add(module_name or package)
        if version := get_package_version(package):
            self.symbol_digests[f"package {package}"] = version
        return compute_digest(package if package == "mrflow" else module_name, name, version)

    def _record_digest(self, symbol: str, value_digest: str) -> None:
        self._ordered_digests.append(value_digest)
        self.symbol_digests[symbol] = (
            compute_digest(self.symbol_digests[symbol], value_digest) if symbol in self.symbol_digests else value_digest
        )

    def _defer_visit(self, key: Any, name: str, visit: Callable[[], None]) -> str:
        """Queue `visit` once for each `key`, and return a unique form of `name` to hash as its placeholder."""
        if key not in self._memo:
            self._name_counts[name] += 1
            self._memo[key] = visit, f"{name}#{self._name_counts[name]}"
            self._pending_visits.append(visit)
        return self._memo[key][1]

    def _hash_function(self, function: types.FunctionType, owner: object = None) -> str:
        code, module_name = function.__code__, function.__globals__.get("__name__")
        if original := vars(function).get("observed_function"):  # A wrapper from `audit_hooks`, such as `os.stat`.
            return self.hash_value(original) if owner is None else self._hash_function(original, owner)
        if registry := pickling.get_singledispatch_registry(function):
            return self._hash_values(tokens.SINGLE_DISPATCH, [registry])
        if not is_user_module(module_name):
            captured_values = normalizers.get_captured_values(function) if "<locals>" in code.co_qualname else []
            is_mrflow = str(module_name).startswith("mrflow.")  # Such as a hook that the job does not override.
            name = self._get_library_name(function, module_name, code.co_qualname)
            label = self._hash_library_symbol(module_name, name)
            return self._hash_values(label, captured_values if is_mrflow else [*captured_values, owner])
        self.referenced_functions.append(function)
        return self._defer_visit((function, id(owner)), code.co_qualname, lambda: self._visit_function(function, owner))

    def _visit_function(self, function: types.FunctionType, owner: object) -> None:
        code, module_name = function.__code__, function.__globals__.get("__name__")
        symbol = f"{module_name}.{code.co_qualname}"
        self.hashed_functions.append(function)
        analysis = analyze_code(code)
        self.static_references.strings |= analysis.strings
        self.static_references.names |= analysis.names
        self.static_references.modules.add(module_name or "__main__")
        self.static_references.functions.update(
            (code.co_filename, child.co_qualname) for child in iter_code_objects(code)
        )
        state_digests = [
            self._snapshot_variable(function, name, getattr(function, name)).digest
            for name in _FUNCTION_STATE_ATTRIBUTES
        ]
        self._record_digest(symbol, compute_digest(analysis.digest, state_digests))
        if owner is not None:
            self.method_owners.append(owner)
            owner_uses = analysis.variable_uses.get(code.co_varnames[0], frozenset()) if code.co_argcount else ANY_USE
            self._record_digest(symbol, self._hash_used_attributes(owner, owner_uses))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                with suppress(ValueError):  # An empty cell.
                    cell_uses = analysis.variable_uses.get(name)
                    self._visit_variable(f"{name} in {symbol}", cell, name, cell.cell_contents, cell_uses)
        namespace = function.__globals__
        dynamic_lookups = {"globals", "eval", "exec"}.intersection(analysis.global_uses)
        global_uses = dict.fromkeys(_list_public_names(namespace), ANY_USE) if dynamic_lookups else analysis.global_uses
        for name, chains in global_uses.items():
            if name in namespace and name != "__name__":
                self._visit_variable(f"{module_name}.{name}", namespace, name, namespace[name], chains)
        for import_arguments in analysis.imports:
            self._visit_import(namespace.get("__package__"), *import_arguments)

    def _visit_variable(
        self, symbol: str, namespace: Any, name: str, value: Any, chains: AttributeChains | None = None
    ) -> None:
        variable = self._snapshot_variable(namespace, name, value, ANY_USE if chains is None else chains)
        if variable.is_opaque and not name.startswith("__"):
            # Its content cannot be hashed, so the code of the module that created it is hashed instead.
            module_globals = (
                vars(sys.modules.get(namespace.__module__, sys)) if isinstance(namespace, type) else namespace
            )
            self._record_digest(
                symbol, normalizers.hash_module_file(module_globals) if isinstance(module_globals, dict) else ""
            )
            if isinstance(module_globals, dict):
                self.static_references.opaque_value_modules.add(module_globals.get("__name__", ""))
        if self._mark_visited((id(namespace), name, variable.digest), namespace):
            self.variables.append(variable)
            self._record_digest(symbol, variable.digest)

    def _snapshot_variable(
        self, namespace: Any, name: str, value: Any, chains: AttributeChains | None = None
    ) -> VariableSnapshot:
        if original := find_original_variable(namespace, name, value):
            for reached_object in original.reached_objects:
                self.hash_value(reached_object)
            variable = replace(original, value=value)
        else:
            initial_opaque_count, start_index = self._opaque_count, len(self._reached_objects)
            value_digest = self.hash_value(value) if chains is None else self._hash_used_attributes(value, chains)
            is_empty = type(value) in (dict, list, set, defaultdict, OrderedDict) and not value
            reached_objects, is_opaque = self._reached_objects[start_index:], self._opaque_count > initial_opaque_count
            variable = VariableSnapshot(namespace, name, value, value_digest, reached_objects, is_opaque, is_empty)
        if not issubclass(type(value), _DEFINITION_TYPES):
            self.mutable_variables.append(variable)
        return variable

    def _mark_visited(self, key: Any, keep_alive: object) -> bool:
        """Mark `key` as visited, and return True if this is its first visit."""
        is_first_visit = key not in self._memo
        self._memo[key] = keep_alive, ""
        return is_first_visit

    def _hash_used_attributes(self, value: Any, chains: AttributeChains) -> str:
        """Return the digest of `value`, from which the code loads only the attributes in `chains`."""
        is_module = issubclass(type(value), types.ModuleType) and is_user_module(value.__name__)
        if () in chains or not (is_module or is_luigi_instance(value, "task", "Task")):
            return self.hash_value(value)
        if is_module:
            self.static_references.modules.add(value.__name__)
        for name in sorted({names[0] for names in chains}):
            subchains = frozenset(names[1:] for names in chains if names[0] == name)
            if not self._mark_visited((id(value), "attribute", name, subchains), value):
                continue
            if not is_module:
                self._visit_task_attribute(value, name)
            elif name in vars(value):
                self._visit_variable(f"{value.__name__}.{name}", vars(value), name, vars(value)[name], subchains)
            else:
                self.hash_value(value)
        return tokens.MODULE + value.__name__ if is_module else tokens.TASK

    def _visit_task_attribute(self, task: Any, name: str) -> None:
        symbol = f"{type(task).__qualname__}.{name}"
        if name in ("input", "requires"):
            self.static_references.reads_inputs = True
            return
        definitions = [(cls, vars(cls)[name]) for cls in type(task).__mro__ if name in vars(cls)]
        if name in get_task_state(task):
            self._record_digest(symbol, self.hash_value(vars(task)[name]))
            self.task_attributes[task, name] = None
        elif name == "task_id" or name == "param_kwargs":
            self._record_digest(symbol, self.hash_value(task))
        for cls, definition in definitions:
            function = getattr(definition, "fget", None) or definition
            if isinstance(definition, functools.cached_property | classmethod):
                function = getattr(definition, "func", None) or getattr(definition, "__func__", None)
            if is_luigi_instance(definition, "parameter", "Parameter") or cls.__module__.startswith("mrflow."):
                continue
            if not is_user_class(cls):
                self._record_digest(symbol, self.hash_value(task))
            elif isinstance(function, types.FunctionType):
                self._record_digest(symbol, self._hash_function(function, task))
            elif hasattr(definition, "__get__") and not isinstance(definition, staticmethod | type):
                self._record_digest(symbol, self.hash_value(task))  # Such a descriptor can read any attribute.
            else:
                self._visit_variable(symbol, cls, name, definition)
        if not definitions and hasattr(type(task), "__getattr__"):
            self._record_digest(symbol, self.hash_value(task))

    def _hash_task(self, task: Any) -> str:
        """Return the digest of the class of `task` and of all its parameters and attributes."""
        self.task_attributes.update(dict.fromkeys((task, name) for name in sorted(get_task_state(task))))
        self.static_references.reads_inputs = True
        return self._hash_values(tokens.TASK, [type(task), dict(sorted(get_task_state(task).items()))])

    def _hash_method(self, method: Any) -> str:
        owner = method.__self__
        if module_name := normalizers.get_exporting_module(method):
            return self._hash_library_symbol(module_name, method.__name__)
        if isinstance(method, types.BuiltinMethodType) or not isinstance(method.__func__, types.FunctionType):
            return self._hash_values(method.__name__, [owner, getattr(method, "__func__", None)])
        return self._hash_function(method.__func__, owner)

    def _hash_class(self, cls: type) -> str:
        is_task_class = is_luigi_instance(cls, "task_register", "Register")
        is_config = is_task_class and issubclass(cls, sys.modules["luigi.task"].Config)
        if not is_user_class(cls):
            name = self._get_library_name(cls, cls.__module__, cls.__qualname__)
            return self._hash_library_symbol(cls.__module__, name)
        return self._defer_visit((cls, "class"), cls.__qualname__, lambda: self._visit_class(cls, is_config))

    def _visit_class(self, cls: Any, is_config: bool) -> None:
        self.classes.append(cls)
        symbol = f"{cls.__module__}.{cls.__qualname__}"
        # Pickled records refer to their class by its module, so the module name is hashed, except for a task.
        module_name = "" if hasattr(cls, "task_family") else cls.__module__
        members = normalizers.get_class_members(cls)
        annotations = vars(cls).get("__annotations__") if module_name else None  # Validators and parsers use them.
        annotations = annotations if isinstance(annotations, dict) else {}
        self.static_references.modules.add(cls.__module__)
        self.static_references.field_names.update(annotations)
        self._record_digest(
            symbol, self._hash_values(module_name, [type(cls), cls.__bases__, [*members], [*annotations.items()]])
        )
        namespace = vars(sys.modules.get(cls.__module__, sys))
        for name in re.findall(r"\w+", " ".join(map(str, annotations.values()))):
            if name in namespace:  # An annotation can be a forward reference to another class.
                self._visit_variable(f"{cls.__module__}.{name}", namespace, name, namespace[name], frozenset())
        for name, member in members.items():
            if not is_luigi_instance(member, "parameter", "Parameter"):
                self._visit_variable(f"{symbol}.{name}", cls, name, member)
            elif is_config and member.has_task_value(cls.get_task_family(), name):
                # Command-line values exist only in the driver. Recording one as a variable sends it to the workers.
                value = member.task_value(cls.get_task_family(), name)
                self._visit_variable(f"{symbol}.{name}", cls, name, value)

    def _hash_module(self, module: types.ModuleType) -> str:
        def visit_globals() -> None:
            for name in _list_public_names(vars(module)):
                self._visit_variable(f"{module.__name__}.{name}", vars(module), name, vars(module)[name])

        if not is_user_module(module.__name__):
            return self._hash_library_symbol(module.__name__, "")
        self.static_references.modules.add(module.__name__)
        if self._mark_visited((module, "module"), module):
            self._pending_visits.append(visit_globals)
        return tokens.MODULE + module.__name__

    def _visit_import(self, package: str | None, name: str, level: int, fromlist: tuple[str, ...]) -> None:
        """Hash an import of `name` inside a function. A library is not imported, because its version is sufficient."""
        try:
            name = importlib.util.resolve_name("." * level + name, package)
            if not is_user_module(name):
                return self._record_digest(name, self._hash_library_symbol(name, ""))
            module = __import__(name, fromlist=fromlist)
        except Exception:
            return self._record_digest(name, tokens.IMPORT_ERROR)
        chains = frozenset((attribute,) for attribute in fromlist) or ANY_USE
        return self._record_digest(name, self._hash_used_attributes(module, chains))


def _is_internal(module_name: str | None, qualified_name: str) -> bool:
    """Return True for a name in mrflow that is not public. A public name is its own token."""
    if not str(module_name).startswith("mrflow."):
        return False
    public_names = getattr(sys.modules.get(str(module_name)), "__all__", ())
    return qualified_name.partition(".")[0] not in (*sys.modules["mrflow"].__all__, *public_names)


def _get_class_label(cls: type) -> str:
    if token := tokens.TOKENS.get(cls):
        return token.name
    return "" if _is_internal(cls.__module__, cls.__qualname__) else cls.__name__


def _list_public_names(namespace: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in namespace if not name.startswith("__"))


def _hash_primitive(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(pickling.dump(value, memo=False))
