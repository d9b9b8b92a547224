"""An example in which combine input exceeds map output.

    mrflow run --module workflows.combiner_counters CombinerCounters
    mrflow counters --module workflows.combiner_counters CombinerCounters

The mapper yields 10,000 records with 14 distinct keys, and spills four times. The combiner runs on each spill: it
consumes 10,000 records and emits 4 x 14 = 56. With three or more spills, the spill merge reapplies it to those 56
records, and emits 14. In total it consumes 10,056 records and emits 70, so the reducer reads
10,000 - 10,056 + 70 = 14.
"""

from collections.abc import Iterator

import luigi

import mrflow


class CombinerCounters(mrflow.MapReduce):
    spill_records = luigi.IntParameter(default=3000)
    output_path = luigi.Parameter(default="output/combiner_counters")

    @property
    def mrflow_settings(self) -> dict[str, int]:
        return {"spill_records": self.spill_records}

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(self.output_path, format="tsv")

    def read_input(self) -> mrflow.Dataset[int]:
        return mrflow.from_sequence(range(10_000), partitions=1)

    def mapper(self, number: int) -> Iterator[tuple[str, int]]:
        yield f"word{number % 14}", 1

    def reducer(self, word: str, counts: Iterator[int]) -> Iterator[tuple[str, int]]:
        yield word, sum(counts)

    combiner = reducer
