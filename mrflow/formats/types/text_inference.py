"""Lossless type inference for text: CSV fields and Hive partition values.

A column's candidates are the notations that all of its texts match. The candidates of several blocks are merged by
intersection, so the result does not depend on the partitioning.
"""

import re
from collections.abc import Callable, Iterable

import polars as pl

from mrflow.formats.types.value_parsers import NULL_MARKERS

Candidates = frozenset[str]

# No leading zero or plus sign, which identify codes and telephone numbers. The limit is 9.2e18, which fits in Int64.
_INTEGER = r"0|-?([1-9][0-9]{0,17}|[1-8][0-9]{18}|9[01][0-9]{17})"
_EXPONENT = r"[eE][-+]?[0-9]{1,3}"
# A Float64 holds every integer of up to 15 digits, and is printed with up to 17 digits, or 19 in numpy's notation.
_FRACTION = "|".join(rf"[1-9][0-9]{{{digits}}}\.[0-9]{{0,{16 - digits}}}0*" for digits in range(16))
_FLOAT = (
    rf"-?(0|[1-9][0-9]{{0,14}}|0?\.0*[0-9]{{1,17}}0*|{_FRACTION}|[0-9]\.[0-9]{{1,18}}{_EXPONENT}|[0-9]{_EXPONENT}"
    r"|(?i:inf|nan))"
)
_GROUP_SEPARATORS = "'\u2019\u00a0\u202f"  # Apostrophes and no-break spaces. A plain space suggests a telephone number.
_GROUPED_INTEGER = rf"-?[1-9][0-9]{{0,2}}([,{_GROUP_SEPARATORS}][0-9]{{3}}){{1,4}}"
_DECIMAL_COMMA = rf"-?(0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([.{_GROUP_SEPARATORS}][0-9]{{3}})+),[0-9]+"
_DATE = r"[1-9][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
# In order of preference. The patterns are valid for both `re` and Polars.
_NOTATIONS: dict[str, tuple[str, pl.DataType]] = {
    "null": ("", pl.String()),
    "boolean": ("(?i:true|false)", pl.Boolean()),
    "integer": (_INTEGER, pl.Int64()),
    "float": (_FLOAT, pl.Float64()),
    "localized": (rf"{_FLOAT}|{_GROUPED_INTEGER}(\.[0-9]+)?", pl.Float64()),
    "date": (_DATE, pl.Date()),
    "datetime": (rf"{_DATE}[T ][0-9]{{2}}:[0-9]{{2}}:[0-9]{{2}}(\.[0-9]{{1,6}})?", pl.Datetime("us")),
}
CSV_CANDIDATES = frozenset({"null", "boolean", "integer", "float", "localized"})
PARTITION_CANDIDATES = frozenset(_NOTATIONS) - {"localized"}


def filter_candidates(
    candidates: Candidates, matches_all_values: Callable[[str], bool], allow_decimal_comma: bool = False
) -> Candidates:
    """Return the `candidates` whose pattern satisfies `matches_all_values`. Null markers match every notation."""

    def is_match(name: str) -> bool:
        comma_patterns = [_DECIMAL_COMMA] if allow_decimal_comma and name == "localized" else []
        return matches_all_values(f"^ *({'|'.join([_NOTATIONS[name][0], *comma_patterns, *NULL_MARKERS])}) *$")

    return frozenset(filter(is_match, candidates))


def filter_candidates_by_sample(
    candidates: Candidates, texts: Iterable[str], allow_decimal_comma: bool = False
) -> Candidates:
    """Like `filter_candidates`, but without starting Polars' thread pool, because the driver may still fork."""
    distinct_texts = set(texts)
    return filter_candidates(
        candidates, lambda pattern: all(map(re.compile(pattern).fullmatch, distinct_texts)), allow_decimal_comma
    )


def select_type(candidates: Candidates) -> pl.DataType:
    return next((dtype for name, (_, dtype) in _NOTATIONS.items() if name in candidates), pl.String())
