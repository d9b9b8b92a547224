"""`Table`: the methods of Polars' `LazyFrame`, on partitioned data. Each module adds one group of them."""

from __future__ import annotations

from typing import Any

from mrflow.api.table.exploration import ExplorationMethods
from mrflow.api.table.groups import Cogroups, GroupBy
from mrflow.api.table.sql import translate_query

__all__ = ["Cogroups", "GroupBy", "Table"]


class Table(ExplorationMethods):
    """A lazy, partitioned table with a schema. Its methods take Polars' `LazyFrame` arguments and expressions."""

    def sql(self, query: str, *, table_name: str = "self", params: Any = None) -> Table:
        """Return the result of the SQL `query`, in which `table_name` is this table. `params` fills placeholders."""
        return translate_query(query, {table_name or "self": self}, Table._convert, params)
