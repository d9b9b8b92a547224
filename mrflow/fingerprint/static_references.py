"""The references that hashing finds in user functions, which indicate what they may access at run time."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields

FunctionId = tuple[str, str]  # The path of its file, and its qualified name.


@dataclass
class StaticReferences:
    strings: set[str] = field(default_factory=set)  # Constants, and strings in the data that the code reaches.
    names: set[str] = field(default_factory=set)  # The globals and attributes that it references.
    modules: set[str] = field(default_factory=set)  # The modules of all definitions that it reaches, libraries too.
    functions: set[FunctionId] = field(default_factory=set)
    # The modules that hold a value that the code uses and that cannot be hashed, such as a connection.
    opaque_value_modules: set[str] = field(default_factory=set)
    open_files: set[str] = field(default_factory=set)  # The paths of the file objects that it references.
    scanned_paths: set[str] = field(default_factory=set)  # The sources of the Polars lazy frames that it references.
    field_names: set[str] = field(default_factory=set)  # Of its classes. A library may set them from the environment.
    reads_inputs: bool = False  # Whether it can access the job's `input()`.

    @property
    def runtime_modules(self) -> set[str]:
        """The modules whose state can affect the code. Polars' settings do not change the result of an expression."""
        return {name for name in self.modules if self.functions or name.partition(".")[0] != "polars"}

    @classmethod
    def union(cls, operands: Iterable[StaticReferences]) -> StaticReferences:
        merged = cls()
        for references in operands:
            for attribute in fields(cls):
                setattr(merged, attribute.name, getattr(merged, attribute.name) | getattr(references, attribute.name))
        return merged
