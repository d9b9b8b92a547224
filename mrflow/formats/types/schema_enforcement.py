"""Enforcement of the schema that an output target declares."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from mrflow.errors import OutputError, truncated_repr
from mrflow.formats.options import WriteOptions
from mrflow.formats.record_conversion import to_dicts, transpose_to_columns, transpose_to_dicts
from mrflow.formats.types.casting import cast_values_exact, conform_table, to_python_values
from mrflow.formats.types.schemas import deserialize_schema


class SchemaEnforcer:
    """A converter of records and tables to a declared schema. `schema` excludes the `partition_by` columns."""

    def __init__(self, write_options: WriteOptions) -> None:
        self._full_schema = deserialize_schema(write_options.schema)
        self.column_names: list[str] = self._full_schema.names
        self.schema = pa.schema([field for field in self._full_schema if field.name not in write_options.partition_by])

    def _reject_undeclared_columns(self, names: Iterable[str], columns: dict[str, list[Any]]) -> None:
        for name in names:
            if name not in self.column_names:
                example_value = next((value for value in columns.get(name, ()) if value is not None), None)
                example = "" if example_value is None else f", with the value {truncated_repr(example_value)}"
                raise OutputError(
                    f"A record has the column {name!r}{example}, which schema= does not declare. "
                    "Add the column to schema=, or drop it from the records."
                )

    def build_table(self, records: list[Any]) -> pa.Table:
        columns = transpose_to_columns(to_dicts(records, "This", self.column_names), self._full_schema.names, "This")
        self._reject_undeclared_columns(columns, columns)
        return pa.table([cast_values_exact(columns[field.name], field) for field in self.schema], schema=self.schema)

    def conform_records(self, records: list[Any]) -> list[dict[str, Any]]:
        """Return `records` as dicts with every column in schema order and values cast to the declared types."""
        return self.to_records(self.build_table(records))

    def to_records(self, table: pa.Table) -> list[dict[str, Any]]:
        return transpose_to_dicts(self.schema.names, list(map(to_python_values, table.columns)), len(table))

    def conform_table(self, table: pa.Table) -> pa.Table:
        self._reject_undeclared_columns(table.schema.names, {})
        return conform_table(table, self.schema)

    def cast_partition_value(self, name: str, value: object) -> Any:
        """Cast `value` to the declared type of the `partition_by` column `name`."""
        return cast_values_exact([value], self._full_schema.field(name))[0].as_py()
