"""An inverted index: for each word, the documents that contain it, in descending order of TF-IDF.

mrflow run --module workflows.tfidf InvertedIndex --source-path 'docs/*.md'
"""

import math
import re
from collections.abc import Sequence
from operator import add
from typing import Any

import luigi

import mrflow


def tokenize_line(path_and_line: tuple[str, str]) -> list[tuple[str, str]]:
    path, line = path_and_line
    return [(path, word) for word in re.findall(r"\w+", line.lower())]


class InvertedIndex(mrflow.Job):
    source_path = luigi.Parameter()
    output_path = luigi.Parameter(default="output/index")

    def requires(self) -> mrflow.Files:
        return mrflow.Files(self.source_path)

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(self.output_path, format="jsonl")

    def flow(self) -> mrflow.Dataset[dict[str, Any]]:
        occurrences = mrflow.read_text(self.input(), include_path=True).flat_map(tokenize_line).frequencies()
        counts = occurrences.map(lambda row: (row[0][0], (row[0][1], row[1]))).persist()  # (path, (word, count))
        document_lengths = counts.map_values(lambda pair: pair[1]).reduce_by_key(add)
        document_count = document_lengths.count()  # An action: its result is persisted, and the flow resumes here.

        def build_posting(row: tuple[str, tuple[tuple[str, int], int]]) -> tuple[str, tuple[float, str]]:
            path, ((word, count), length) = row
            return word, (count / length, path)

        def build_index_entry(row: tuple[str, Sequence[tuple[float, str]]]) -> dict[str, Any]:
            word, word_postings = row
            idf = math.log(document_count / len(word_postings))
            documents = [{"path": path, "tfidf": term_frequency * idf} for term_frequency, path in word_postings]
            return {"word": word, "documents": documents}

        postings = counts.join(document_lengths, broadcast=True).map(build_posting)
        return postings.group_by_key(sort_values=lambda posting: -posting[0]).sort_by_key().map(build_index_entry)
