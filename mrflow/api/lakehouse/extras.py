"""The import of the table formats, whose libraries are optional and slow to import."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from mrflow.errors import UsageError

_LIBRARIES_BY_EXTRA = {"delta": "deltalake", "iceberg": "pyiceberg"}


def import_table_format(extra: str) -> Any:
    """Return the module of the format `extra`. Raise `UsageError` if its library is not installed."""
    try:
        return import_module(f"mrflow.formats.lakehouse.{extra}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(library := _LIBRARIES_BY_EXTRA[extra]):
            raise
        raise UsageError(f"This table format needs {library}. Install it with: pip install 'mrflow[{extra}]'") from None
