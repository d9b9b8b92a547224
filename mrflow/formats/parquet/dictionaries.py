"""Dictionary-encoded strings, which a scan filters before it decodes them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from operator import and_

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from mrflow.batch.polars_batch import Schema, build_frame_from_columns
from mrflow.formats.parquet.reader import RowGroup, get_leaf_indices

_MAX_DICTIONARY_BYTES = 1_100_000  # Writers stop growing a dictionary at 1 MiB.
_MAX_INDEX_BYTES = 3
_MAX_USEFUL_PASS_RATE = 0.6


def find_dictionary_columns(file: pq.ParquetFile, groups: list[RowGroup], schema: Schema) -> list[str]:
    """Return the string and binary columns of `schema` whose chunks in `groups` are almost only dictionary indices.

    Reading them as dictionaries is faster, and a value that many rows repeat is then in memory only once.
    """
    return [
        name
        for name, index in get_leaf_indices(file).items()
        if schema.get(name) in (pl.String, pl.Binary)
        and not isinstance(file.schema_arrow.field(name).type, pa.BaseExtensionType)
        and all(
            chunk.has_dictionary_page
            and chunk.physical_type == "BYTE_ARRAY"
            and chunk.total_uncompressed_size <= _MAX_DICTIONARY_BYTES + _MAX_INDEX_BYTES * chunk.num_values
            for chunk in (group.metadata.column(index) for group in groups)
        )
    ]


@dataclass
class EncodedFrame:
    """A frame in which the columns that have `dictionaries` hold indices."""

    frame: pl.DataFrame
    dictionaries: dict[str, pl.Series]

    def drop_rows(self, predicates: list[pl.Expr]) -> None:
        """Drop the rows that fail those `predicates` that read one encoded column, unless they are few."""
        masks = []
        for predicate in predicates:
            name, *other_names = set(predicate.meta.root_names())
            if name in self.dictionaries and not other_names:
                values, indices = self.dictionaries[name], self.frame[name]
                is_match = values.extend_constant(None, 1).to_frame().select(predicate.fill_null(False)).to_series()
                indices = indices.fill_null(len(values)) if indices.has_nulls() else indices
                masks.append(is_match.to_numpy().take(indices.to_numpy()))
        if masks and np.count_nonzero(mask := reduce(and_, masks)) <= _MAX_USEFUL_PASS_RATE * len(mask):
            self.frame = self.frame.filter(pl.Series(mask))

    def decode_columns(self) -> pl.DataFrame:
        if not self.dictionaries:
            return self.frame
        return build_frame_from_columns(
            self._decode_column(column) if column.name in self.dictionaries else column for column in self.frame
        )

    def _decode_column(self, indices: pl.Series) -> pl.Series:
        # Series methods read a name such as "^a$" as a regular expression.
        return self.dictionaries[indices.name].alias("").gather(indices.alias("")).alias(indices.name)
