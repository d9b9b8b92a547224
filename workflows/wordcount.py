"""Word count. The default input is the top-level modules of Python's standard library.

mrflow run --module workflows.wordcount WordCount
"""

import sysconfig
from collections.abc import Iterator

import luigi

import mrflow


class WordCount(mrflow.MapReduce):
    source_path = luigi.Parameter(default=f"{sysconfig.get_path('stdlib')}/*.py")
    output_path = luigi.Parameter(default="output/wordcount")

    def requires(self) -> mrflow.Files:
        return mrflow.Files(self.source_path)

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(self.output_path, format="tsv")

    def mapper(self, line: str) -> Iterator[tuple[str, int]]:
        for word in line.split():
            yield word, 1

    def reducer(self, word: str, counts: Iterator[int]) -> Iterator[tuple[str, int]]:
        yield word, sum(counts)

    combiner = reducer
