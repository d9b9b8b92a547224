"""The computation of an as-of join. Polars picks each match, from the few right rows that can be one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import polars as pl

from mrflow.plan.logical.context_functions import ContextFunction
from mrflow.plan.logical.expression_tree import make_column_reference
from mrflow.plan.logical.frame_functions import collect_query
from mrflow.tokens import fingerprint_token

IS_RIGHT_COLUMN = "\0is right"
_CONTEXT_ROW_COUNT = 4  # The first and the last row of each of the two nearest keys.


@fingerprint_token("AsofFunction", "key groups values options")
@dataclass(frozen=True)
class AsofFunction(ContextFunction):
    """An as-of join of inputs that share only the columns `key` and `groups`. The right input also has `values`.

    As a `ContextFunction`, it receives the union of both inputs with `IS_RIGHT_COLUMN`, sorted by `groups` and `key`.
    """

    key: str
    groups: tuple[str, ...]
    values: tuple[str, ...]
    options: dict[str, Any]  # `strategy`, `tolerance` and `allow_exact_matches`.

    def join_frames(self, left: pl.DataFrame, right: pl.DataFrame) -> pl.DataFrame:
        """Return the join of `left` and `right`, which must both be sorted by `key` within each group."""
        options: dict[str, Any] = self.options | {"by": list(self.groups) or None, "check_sortedness": False}
        return collect_query(left.lazy().join_asof(right.lazy(), on=make_column_reference(self.key), **options))

    @property
    def columns(self) -> tuple[str, ...]:
        return self.key, *self.groups, *self.values, IS_RIGHT_COLUMN

    def extract_context(self, frame: pl.DataFrame) -> pl.DataFrame:
        return super().extract_context(frame).filter(IS_RIGHT_COLUMN).drop(IS_RIGHT_COLUMN)

    def _select_run_ends(self, context: pl.DataFrame) -> pl.DataFrame:
        keys = list(map(make_column_reference, [self.key, *self.groups]))
        return context.filter(pl.any_horizontal(key.ne_missing(key.shift(step)) for key in keys for step in (1, -1)))

    def reduce_preceding(self, context: pl.DataFrame) -> pl.DataFrame:
        return self._select_run_ends(context).tail(_CONTEXT_ROW_COUNT)

    def reduce_following(self, context: pl.DataFrame) -> pl.DataFrame:
        return self._select_run_ends(context).head(_CONTEXT_ROW_COUNT)

    def apply_to(self, frame: pl.DataFrame, preceding: pl.DataFrame, following: pl.DataFrame) -> pl.DataFrame:
        left = frame.drop(self.values).filter(~pl.col(IS_RIGHT_COLUMN)).drop(IS_RIGHT_COLUMN)
        return self.join_frames(left, pl.concat([preceding, self.extract_context(frame), following]))
