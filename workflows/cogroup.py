"""Examples of cogroup and the joins that are built on it.

mrflow run --module workflows.cogroup CogroupTour
mrflow cat --module workflows.cogroup CogroupTour --name letters
mrflow blocks --module workflows.cogroup LastDigits
"""

from typing import Any

import luigi

import mrflow


class CogroupTour(mrflow.Job):
    """A job with five outputs: one cogroup and four joins."""

    output_path = luigi.Parameter(default="output/cogroup")

    def output(self) -> dict[str, mrflow.DatasetTarget]:
        names = "letters", "inner", "left", "right", "full"
        return {name: mrflow.DatasetTarget(f"{self.output_path}/{name}", format="jsonl") for name in names}

    def flow(self) -> dict[str, mrflow.Dataset[Any]]:
        small_values = mrflow.from_sequence([("a", 1), ("b", 2), ("a", 3)])
        large_values = mrflow.from_sequence([("a", 100), ("b", 200), ("c", 300)])
        # These datasets are co-partitioned, so none of the four joins shuffles them again.
        fruits = mrflow.from_sequence([(1, "apple"), (2, "banana"), (3, "orange")]).partition_by(1)
        prices = mrflow.from_sequence([(1, 100), (2, 200), (4, 400)]).partition_by(1)
        return {
            # ("c", ([], [300])): every key, with a group from each input.
            "letters": small_values.cogroup(large_values),
            "inner": fruits.join(prices),
            "left": fruits.join(prices, how="left"),  # Adds (3, ("orange", None)).
            "right": fruits.join(prices, how="right"),  # Adds (4, (None, 400)).
            "full": fruits.join(prices, how="full"),
        }


class LastDigits(mrflow.Job):
    """A job with two map stages (10 and 5 partitions) and a cogroup (4). Each map partition writes one file."""

    output_path = luigi.Parameter(default="output/last_digits")

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(self.output_path, format="jsonl")

    def flow(self) -> mrflow.Dataset[Any]:
        low_numbers = mrflow.from_sequence(range(1, 1000), partitions=10).key_by(lambda number: number % 10)
        high_numbers = mrflow.from_sequence(range(1001, 2000), partitions=5).key_by(lambda number: number % 10)
        return low_numbers.cogroup(high_numbers, partitions=4)
