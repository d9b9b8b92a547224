"""The merge of rows into a table of either format, as ordinary table operations."""

from __future__ import annotations

from dataclasses import dataclass

import polars as pl

from mrflow.api.lakehouse.readers import FILE_COLUMN, scan_files
from mrflow.api.table import Table
from mrflow.errors import OutputError
from mrflow.formats.lakehouse.snapshot import Snapshot, SnapshotFile
from mrflow.plan.logical.expression_tree import make_column_reference

_IS_NEW_COLUMN = "\0is new"


@dataclass(frozen=True)
class Merge:
    keys: tuple[str, ...]
    order_by: tuple[str, ...]
    delete_when: pl.Expr | None

    @property
    def _key_columns(self) -> list[pl.Expr]:
        return list(map(make_column_reference, self.keys))

    def merge_rows(self, rows: Table, snapshot: Snapshot) -> tuple[Table, list[SnapshotFile]]:
        """Return the rows to write, and the files that they replace. `rows` has the table's columns and types."""
        rows, keys = rows.persist(), self._key_columns
        if not self.order_by:
            self._reject_duplicate_keys(rows)
        new_keys = rows.select(keys)
        matched_files = self._find_matched_files(new_keys, snapshot)
        schema = rows.collect_schema()
        winners = rows.with_columns(pl.lit(True).alias(_IS_NEW_COLUMN))
        unmatched_rows = []
        if matched_files:
            existing = self._add_new_columns(scan_files(snapshot, matched_files, is_input=False), schema)
            unmatched_rows.append(existing.join(new_keys, keys, "anti", nulls_equal=True))
            if self.order_by:
                matched_rows = existing.join(new_keys, keys, "semi", nulls_equal=True)
                winners = matched_rows.with_columns(pl.lit(False).alias(_IS_NEW_COLUMN)).union(winners)
        if self.order_by:
            order = list(map(make_column_reference, [*self.order_by, _IS_NEW_COLUMN]))
            winners = winners.sort(order, maintain_order=True).unique(keys, keep="last")
        if self.delete_when is not None:
            winners = winners.filter(self.delete_when.fill_null(False).not_())
        return winners.drop(_IS_NEW_COLUMN).union(*unmatched_rows), matched_files

    @staticmethod
    def _add_new_columns(existing: Table, schema: pl.Schema) -> Table:
        existing_names = existing.collect_schema().names()
        new_columns = [pl.lit(None, dtype).alias(name) for name, dtype in schema.items() if name not in existing_names]
        return existing.with_columns(new_columns) if new_columns else existing

    def _reject_duplicate_keys(self, rows: Table) -> None:
        counts = rows.group_by(self._key_columns).len("\0count").filter(pl.col("\0count") > 1)
        for key in counts.drop("\0count").head(1).collect().iter_rows(named=True):
            raise OutputError(f"Several rows to merge have the key {key}. Pass order_by= to select the greatest one.")

    def _find_matched_files(self, new_keys: Table, snapshot: Snapshot) -> list[SnapshotFile]:
        if not snapshot.files:
            return []
        existing = scan_files(snapshot, snapshot.files, is_input=False, include_file=True)
        for name, dtype in new_keys.collect_schema().items():
            if dtype.is_integer() or dtype == pl.Date:  # The files' bounds then exclude most of them unread.
                key = make_column_reference(name)
                bounds = new_keys.select(low=key.min(), high=key.max(), null_count=key.null_count()).collect()
                if bounds["low"].count() and not bounds["null_count"].item():
                    low, high = (pl.lit(bounds[bound].item(), dtype) for bound in ("low", "high"))
                    existing = existing.filter(key.is_between(low, high))
        matches = existing.join(new_keys, self._key_columns, "semi", nulls_equal=True)
        paths = set(matches.select(FILE_COLUMN).unique().collect().to_series())
        return [file for file in snapshot.files if file.table_path in paths]
