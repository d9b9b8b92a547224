"""Normalization of Polars expressions and lazy frames for fingerprints.

Polars serializes both as MessagePack. A Python callback in them is a pickle, which changes with line numbers but not
with edits to the functions that it refers to by name.
"""

from __future__ import annotations

import io
import json
import pickle
import re
import sys
from typing import Any

import msgspec

_EXPRESSION_CLASSES = ("Expr", "Then", "ChainedThen")
_UDF_MAGIC = b"PLPYFN"
_JSON_UDF_PATTERN = re.compile(r"(\[80,76,80,89,70,78,[\d,]*\])")
# A flag for cloudpickle, Python's minor and micro version, and the start of a pickle of protocol 4 or 5.
_CALLBACK_HEADER_PATTERN = re.compile(rb"[\x00\x01][\x0b-\x20].(?=\x80[\x04\x05]\x95)", re.DOTALL)
_CALLBACK_HEADER_BYTES = 6
_PLAN_HEADER_PATTERN = re.compile(rb"DSL_VERSION.{4}[0-9a-f]{64}", re.DOTALL)


def is_polars_instance(value: object, *class_names: str) -> bool:
    """Return True if the class of `value` is one of Polars' `class_names`. Polars is not imported."""
    return type(value).__name__ in class_names and type(value).__module__.startswith("polars.")


def is_expression(value: object) -> bool:
    return is_polars_instance(value, *_EXPRESSION_CLASSES)


class NormalizedPlan:
    """An expression or lazy frame, with its callbacks extracted and the values of each `is_in` sorted."""

    def __init__(self, value: Any) -> None:
        self.callbacks: list[Any] = []
        self.scanned_paths: list[str] = []
        self.is_modified = False
        serialized = value.meta.serialize() if is_expression(value) else value.serialize()
        if header := _PLAN_HEADER_PATTERN.match(serialized):
            serialized = serialized[header.end() :]
        self.serialized = msgspec.msgpack.encode(self._normalize_node(msgspec.msgpack.decode(serialized)))

    def _normalize_node(self, node: Any) -> Any:
        if isinstance(node, dict):
            if "Literal" in node or "dataframes" in node:  # Data can resemble a callback, and must never be unpickled.
                return {
                    key: self._normalize_node(child) if key == "dsl_plans" else child for key, child in node.items()
                }
            self.scanned_paths += [path["inner"] for path in node.get("Paths", ())]
            if "IsIn" in _get_nested_dict(node, "function", "Boolean"):
                self._sort_list_literal(_get_nested_dict(node["input"][-1], "Literal", "Scalar"))
            return {key: self._normalize_node(child) for key, child in node.items()}
        if isinstance(node, bytes) and node.startswith(_UDF_MAGIC):
            return self._extract_callback(node)
        if isinstance(node, list):
            prefix = node[:_CALLBACK_HEADER_BYTES]
            if all(type(item) is int and 0 <= item < 256 for item in prefix) and _CALLBACK_HEADER_PATTERN.match(
                bytes(prefix)
            ):
                return self._extract_callback(bytes(node))
            return list(map(self._normalize_node, node))
        return node

    def _extract_callback(self, serialized: bytes) -> bytes:
        """Unpickle the callback in `serialized`, and return the options that precede it."""
        header = _CALLBACK_HEADER_PATTERN.search(serialized)
        assert header
        self.callbacks.append(pickle.loads(serialized[header.end() :]))
        self.is_modified = True
        return serialized[: header.start()]

    def _sort_list_literal(self, scalar: dict[str, Any]) -> None:
        """Sort a list of strings or dates in place. If it came from a set, its order differs between processes."""
        if isinstance(scalar.get("List"), bytes):
            polars = sys.modules["polars"]
            values = polars.read_ipc_stream(io.BytesIO(scalar["List"])).to_series()
            if values.dtype in (polars.String, polars.Binary, polars.Date, polars.Datetime):
                scalar["List"] = [str(values.dtype), sorted(map(repr, values.to_physical().to_list()))]
                self.is_modified = True


def _get_nested_dict(node: Any, *keys: str) -> dict[str, Any]:
    """Return the dict at the path `keys` in `node`, or an empty one."""
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def get_format_2_state(expression: Any) -> list[Any] | None:
    """Return the state of `expression` that format 2 hashes, its JSON and its UDFs, or None if it has no UDF."""
    functions: list[Any] = []

    def extract_function(match: re.Match[str]) -> str:
        serialized = bytes(json.loads(match[1]))
        start = serialized.index(b"\x80\x05")
        functions.append([serialized[:start], pickle.loads(serialized[start:])])
        return ""

    tree = _JSON_UDF_PATTERN.sub(extract_function, expression.meta.serialize(format="json"))
    return [type(expression), tree, functions] if functions else None
