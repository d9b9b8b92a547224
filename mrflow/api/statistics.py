"""Per-partition accumulators for `stats` and `histogram`. Stored pickles refer to them as `mrflow.NAME`."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from mrflow.tokens import fingerprint_token, persistent_name


@fingerprint_token("Stats", "_count _sum _mean _squares _min _max")
@persistent_name("Stats")
class Stats:
    """Summary statistics of numbers, computed in floats, with the methods of PySpark's `StatCounter`."""

    def __init__(self) -> None:
        self._count, self._sum, self._mean, self._squares = 0, 0.0, 0.0, 0.0  # `_squares` sums squared deviations.
        self._min, self._max = math.inf, -math.inf

    def add(self, records: list[Any]) -> None:
        """Add `records`, a non-empty list of numbers."""
        numbers, other = np.frombuffer(array("d", records)), Stats()
        with np.errstate(all="ignore"):
            other._count, other._sum, other._mean = len(numbers), float(numbers.sum()), float(numbers.mean())
            other._squares = float(np.square(numbers - other._mean).sum())
        other._min, other._max = float(numbers.min()), float(numbers.max())
        self.merge(other)

    def merge(self, other: Stats) -> Stats:
        """Merge `other` into these statistics in place, and return them."""
        if other._count:
            count, difference = self._count + other._count, other._mean - self._mean
            self._squares += other._squares + (
                difference * difference * self._count * other._count / count if self._count else 0
            )
            self._count, self._sum = count, self._sum + other._sum
            self._mean = self._sum / count
            self._min, self._max = float(np.minimum(self._min, other._min)), float(np.maximum(self._max, other._max))
        return self

    def count(self) -> int:
        """Return the number of values."""
        return self._count

    def sum(self) -> float:
        """Return the sum of the values."""
        return self._sum

    def mean(self) -> float:
        """Return the arithmetic mean, or NaN if there are no values."""
        return self._mean if self._count else math.nan

    def min(self) -> float:
        """Return the minimum, or infinity if there are no values."""
        return self._min

    def max(self) -> float:
        """Return the maximum, or negative infinity if there are no values."""
        return self._max

    def variance(self) -> float:
        """Return the population variance, or NaN if there are no values."""
        return self._squares / self._count if self._count else math.nan

    def sample_variance(self) -> float:
        """Return the sample variance (divisor n - 1), or NaN if there are fewer than two values."""
        return self._squares / (self._count - 1) if self._count > 1 else math.nan

    def stdev(self) -> float:
        """Return the population standard deviation."""
        return math.sqrt(self.variance())

    def sample_stdev(self) -> float:
        """Return the sample standard deviation."""
        return math.sqrt(self.sample_variance())

    def as_dict(self, sample: bool = False) -> dict[str, float]:
        """Return all statistics by name. If `sample` is true, `variance` and `stdev` are the sample statistics."""
        variance = self.sample_variance() if sample else self.variance()
        totals = {"count": self._count, "mean": self.mean(), "sum": self._sum, "min": self._min, "max": self._max}
        return totals | {"stdev": math.sqrt(variance), "variance": variance}

    def __repr__(self) -> str:
        return f"Stats({', '.join(f'{name}={value}' for name, value in self.as_dict().items())})"


def _drop_missing(records: list[Any]) -> list[Any]:
    """Return `records` without None and NaN."""
    if {int, str}.issuperset(map(type, records)):
        return records
    return [record for record in records if record is not None and record == record]


@fingerprint_token("Extremes", "ends")
@persistent_name("Extremes")
class Extremes:
    """The minimum and the maximum record, ignoring None and NaN."""

    def __init__(self) -> None:
        self.ends: list[Any] = []

    def add(self, records: list[Any]) -> None:
        if values := _drop_missing(records) + self.ends:
            self.ends = [min(values), max(values)]


@fingerprint_token("Histogram", "edges counts")
@persistent_name("Histogram")
class Histogram:
    """Record counts per bucket. Each bucket includes its lower edge, and the last also includes its upper edge."""

    def __init__(self, edges: Sequence[Any]) -> None:
        self.edges, self.counts = list(edges), [0] * (len(edges) - 1)

    def add(self, records: list[Any]) -> None:
        values = _drop_missing(records)
        insertion_counts = Counter(map(bisect_right, repeat(self.edges), values))
        self.counts = [count + insertion_counts[index] for index, count in enumerate(self.counts, 1)]
        self.counts[-1] += values.count(self.edges[-1])


def compute_even_edges(min_value: Any, max_value: Any, bucket_count: int) -> list[Any]:
    """Return the edges of `bucket_count` equal-width buckets. As in PySpark, they are integers if possible."""
    if min_value == max_value or bucket_count == 1:
        return [min_value, max_value]
    span = max_value - min_value
    width = span // bucket_count if isinstance(span, int) and not span % bucket_count else span / bucket_count
    return [min_value + index * width for index in range(bucket_count)] + [max_value]
