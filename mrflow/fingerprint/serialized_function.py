"""User functions, fingerprinted and pickled at the time they are passed to mrflow.

Doing both at once guarantees that the code that runs is the code that was fingerprinted, and that a lambda created in a
loop keeps the values of its iteration.
"""

from __future__ import annotations

import decimal
import pickle
import pkgutil
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mrflow import tokens
from mrflow.batch import pickling
from mrflow.batch.pickling import is_importable, is_importable_as
from mrflow.errors import UsageError
from mrflow.fingerprint.bytecode import analyze_code
from mrflow.fingerprint.closure_cache import (
    LARGE_PICKLE_BYTES,
    LookupTable,
    make_persistent_id,
    unpickle_with_lookup_tables,
)
from mrflow.fingerprint.code_version import code_version_digest, hash_captured_data, hash_pinned_symbols
from mrflow.fingerprint.global_bindings import GlobalBinding, get_decimal_context, get_decimal_settings
from mrflow.fingerprint.hasher import FingerprintHasher, HashMode, compute_shallow_digest
from mrflow.fingerprint.normalizers import get_exporting_module, is_luigi_instance
from mrflow.fingerprint.packages import is_user_class
from mrflow.fingerprint.static_references import StaticReferences
from mrflow.fingerprint.variables import VariableSnapshot
from mrflow.storage.metadata_files import compute_digest

# True inside `flow()`, whose values are part of logical fingerprints.
is_building_flow: ContextVar[bool] = ContextVar("is_building_flow", default=False)


@dataclass(eq=False)
class DriverMetadata:
    """The metadata of a serialized function that only the driver needs. It is not sent to the workers."""

    symbol_digests: dict[str, str] = field(default_factory=dict)  # One for each symbol, to report later what changed.
    captured_digests: dict[str, str] = field(default_factory=dict)  # Of the symbols that are data, not source code.
    unimportable_classes: dict[str, type] = field(default_factory=dict)  # By class token. A worker cannot import them.
    static_references: StaticReferences = field(default_factory=StaticReferences)
    variables: list[VariableSnapshot] = field(default_factory=list)
    script_bindings: list[GlobalBinding] = field(default_factory=list)  # Of `__main__`, for its classes in inline runs.
    is_pinned: bool = False  # Whether the job has a `code_version`.
    lambda_digests: list[str] = field(default_factory=list)  # Under `code_version`, `digest` has only their positions.
    has_closure_data: bool = False  # Whether a closure holds a value other than a function or a task.
    unordered_digest: str = ""  # Like `SerializedFunction.digest`, in `HashMode.UNORDERED`.


@dataclass(eq=False)
class SerializedFunction:
    """A pickled user function or value, with its fingerprint and the global state that it needs on a worker."""

    digest: str
    pickled: bytes
    bindings: list[GlobalBinding]
    pickled_classes: bytes  # The state that its unimportable classes had when it was captured.
    reachable_digest: str  # From `hash_reachable`. Rehashing gives another digest if a run has cached state.
    decimal_context: decimal.Context | None
    has_random_generators: bool
    strings: set[str]
    driver_metadata: DriverMetadata = field(default_factory=DriverMetadata)
    lookup_tables: list[LookupTable] = field(default_factory=list)  # `pickled` refers to them by index.

    @classmethod
    def from_value(cls, value: object, call_site: object) -> SerializedFunction:
        """Fingerprint and pickle `value`. Raise `UsageError`, prefixed with `call_site`, if it cannot be pickled."""
        hasher = FingerprintHasher()
        reachable_digest = hasher.hash_reachable(value)
        fingerprint, symbol_digests = _combine_with_context(value, hasher, reachable_digest)
        metadata = DriverMetadata(
            symbol_digests,
            hash_captured_data(hasher),
            static_references=hasher.static_references,
            variables=hasher.mutable_variables,
        )
        metadata.has_closure_data = any(
            isinstance(variable.namespace, types.CellType)
            and not (callable(variable.value) or is_luigi_instance(variable.value, "task", "Task"))
            for variable in hasher.variables
        )
        codes = (function.__code__ for function in hasher.hashed_functions if function.__name__ == "<lambda>")
        metadata.lambda_digests = sorted(analyze_code(code).digest for code in codes)
        metadata.is_pinned, context = code_version_digest.get() is not None, get_decimal_context()
        for user_class in hasher.classes:
            _register_if_unimportable(user_class, metadata.unimportable_classes)
        lookup_tables: list[LookupTable] = []
        try:
            pickled = _pickle_value(value, metadata.unimportable_classes)
            # A list or range holds input records, which are loaded only once.
            if len(pickled) > LARGE_PICKLE_BYTES and not isinstance(value, list | range):
                pickled = pickling.dump(
                    value, partial(_LookupTablePickler, lookup_tables, metadata.unimportable_classes), memo=True
                )
            pickled_classes = pickling.dump_code(metadata.unimportable_classes)
        except UsageError as error:
            raise UsageError(f"{call_site}: {error}") from None
        except Exception as error:
            raise UsageError(
                f"{call_site}: the function cannot be sent to the workers: {error}. Create connections, files and "
                "locks inside the function (see map_partitions and init_mapper), not in its enclosing scope."
            ) from error
        bindings = _create_bindings(_iter_importable_globals(hasher), metadata.unimportable_classes)
        total_bytes = len(pickled) + sum(len(binding.pickled_value) for binding in bindings)
        is_small = total_bytes <= LARGE_PICKLE_BYTES and not lookup_tables
        metadata.unordered_digest = hash_unordered(value, fingerprint) if is_small else fingerprint
        if metadata.unimportable_classes:
            metadata.script_bindings = _create_bindings(_iter_script_globals(hasher), metadata.unimportable_classes)
        return cls(
            fingerprint,
            pickled,
            bindings,
            pickled_classes,
            reachable_digest,
            context,
            bool(hasher.random_generators),
            hasher.static_references.strings,
            metadata,
            lookup_tables,
        )

    @property
    def shared_state(self) -> dict[str, str]:
        """The digests of the process-wide state that it needs. Functions that conflict in it cannot share a stage."""
        bindings = [*self.bindings, *self.driver_metadata.script_bindings]
        state = {binding.name: binding.digest for binding in bindings}
        return state | {tokens.DECIMAL_CONTEXT: self.driver_metadata.symbol_digests.get(tokens.DECIMAL_CONTEXT, "")}

    def load(self) -> Any:
        """Return a new copy of the value, so that no partition sees another partition's mutations of a closure."""
        if self.lookup_tables:
            return unpickle_with_lookup_tables(self.pickled, self.lookup_tables)
        return pickle.loads(self.pickled)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"driver_metadata": DriverMetadata()}


def _combine_with_context(
    value: object, hasher: FingerprintHasher, reachable_digest: str
) -> tuple[str, dict[str, str]]:
    """Return the fingerprint of `value` and its symbol digests, given `code_version` and the decimal context."""
    fingerprint, symbol_digests = reachable_digest, hasher.symbol_digests
    if (version_digest := code_version_digest.get()) is not None:
        symbol_digests = hash_pinned_symbols(version_digest, value, hasher)
        fingerprint = compute_digest(sorted(symbol_digests.items()))
    if context := get_decimal_context():
        symbol_digests[tokens.DECIMAL_CONTEXT] = compute_digest(get_decimal_settings(context))
        fingerprint = compute_digest(fingerprint, get_decimal_settings(context))
    if (
        hasher.random_generators
    ):  # Format 1 gave every partition the same random numbers, so its results must not be reused.
        fingerprint = compute_digest(fingerprint, tokens.RANDOM_STREAMS)
    return fingerprint, symbol_digests


def hash_value(value: object, hasher: FingerprintHasher) -> str:
    """Return the `SerializedFunction.digest` of `value` in the mode of `hasher`, without pickling `value`."""
    return _combine_with_context(value, hasher, hasher.hash_reachable(value))[0]


def hash_unordered(value: object, exact_digest: str) -> str:
    """Return the digest of `value` in `HashMode.UNORDERED`, or `exact_digest` where that mode is not used."""
    if not is_building_flow.get() or code_version_digest.get() is not None:
        return exact_digest
    return hash_value(value, FingerprintHasher(HashMode.UNORDERED))


def install_classes(classes: dict[str, type]) -> None:
    """Register the unpickled `classes` in a worker, under the tokens and names that code and records refer to."""
    for token, cls in classes.items():
        pickling.register_class_token(token, cls)
        qualified_name = token.partition("@")[0].partition(":")[2]
        cls.__qualname__ = qualified_name
        if cls.__module__ == "__main__" and qualified_name.isidentifier():
            setattr(sys.modules["__main__"], qualified_name, cls)


def _register_if_unimportable(cls: type, classes: dict[str, type]) -> None:
    """Add `cls` to `classes` under a unique token, if it is a user class that a worker cannot import."""
    if is_user_class(cls) and not is_importable(cls):
        fields = getattr(cls, "_fields", None) or getattr(cls, "__dataclass_fields__", ())
        token = f"{cls.__module__}:{cls.__qualname__}@{compute_digest(list(map(str, fields)))[:8]}"
        while classes.setdefault(token, cls) is not cls:
            token += "+"
        pickling.register_class_token(token, cls)


class _FunctionPickler(pickling.ClassTokenPickler):
    def __init__(self, classes: dict[str, type], *args: Any) -> None:
        super().__init__(*args)
        self._classes = classes

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type):
            _register_if_unimportable(obj, self._classes)
        elif obj is getattr(sys.modules.get("loguru"), "logger", self):  # By value, it would include its open files.
            return pkgutil.resolve_name, ("loguru:logger",)
        elif isinstance(obj, types.MethodType | types.BuiltinMethodType):
            module_name = get_exporting_module(obj)
            # By value, `random.random` would include its state, and every partition would draw the same numbers.
            if module_name == type(obj.__self__).__module__ != "builtins":
                return getattr, (sys.modules[module_name], obj.__name__)
        return super().reducer_override(obj)


class _LookupTablePickler(_FunctionPickler):
    def __init__(self, lookup_tables: list[LookupTable], *args: Any) -> None:
        self._get_table_index = make_persistent_id(lookup_tables)
        super().__init__(*args)

    def persistent_id(self, obj: object) -> int | None:
        return self._get_table_index(obj)


def _pickle_value(value: object, classes: dict[str, type]) -> bytes:
    return pickling.dump(value, partial(_FunctionPickler, classes), memo=True)


@dataclass
class _GlobalValue:
    """A global, a class attribute or a function's code, before it is pickled into a `GlobalBinding`."""

    module_name: str
    attribute_path: list[str]
    value: object
    digest: str


def _iter_importable_globals(hasher: FingerprintHasher) -> Iterator[_GlobalValue]:
    for function in hasher.hashed_functions:
        if is_importable(function):
            attribute_path = [*function.__qualname__.split("."), "__code__"]
            yield _GlobalValue(
                function.__module__, attribute_path, function.__code__, compute_shallow_digest(function.__code__)
            )
    for variable in hasher.variables:
        namespace = variable.namespace
        if isinstance(namespace, dict) and is_importable_as(namespace.get("__name__", ""), "__dict__", namespace):
            yield _GlobalValue(namespace["__name__"], [variable.name], variable.value, variable.digest)
        elif isinstance(namespace, type) and is_importable(namespace):
            yield from _iter_data_attribute(namespace, variable)


def _iter_script_globals(hasher: FingerprintHasher) -> Iterator[_GlobalValue]:
    script_globals = vars(sys.modules["__main__"])
    for variable in hasher.variables:
        namespace = variable.namespace
        if namespace is script_globals and not callable(variable.value):
            yield _GlobalValue("__main__", [variable.name], variable.value, variable.digest)
        elif isinstance(namespace, type) and namespace in [script_globals.get(namespace.__qualname__)]:
            yield from _iter_data_attribute(namespace, variable)


def _iter_data_attribute(cls: type, variable: VariableSnapshot) -> Iterator[_GlobalValue]:
    """Yield `variable`, an attribute of `cls`, unless it is a dunder attribute or a descriptor."""
    if not variable.name.startswith("__") and not hasattr(variable.value, "__get__"):
        attribute_path = [*cls.__qualname__.split("."), variable.name]
        yield _GlobalValue(cls.__module__, attribute_path, variable.value, variable.digest)


def _create_bindings(global_values: Iterator[_GlobalValue], classes: dict[str, type]) -> list[GlobalBinding]:
    bindings = []
    for entry in global_values:
        with suppress(Exception):  # For an unpicklable value, such as a connection, the worker keeps its own value.
            pickled_value = _pickle_value(entry.value, classes)
            bindings.append(GlobalBinding(entry.module_name, tuple(entry.attribute_path), entry.digest, pickled_value))
    return bindings
