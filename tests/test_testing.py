from pathlib import Path

import pytest

import mrflow
from mrflow.testing import CombinerError, check_combiner, run_job
from tests.helpers import WordCountJob


def test_run_job_uses_in_memory_records():
    job_result = run_job(WordCountJob(), ["b a", "b"])
    assert job_result.records == [("a", 1), ("b", 2)]
    assert job_result.counters["framework"]["MAP_OUTPUT_RECORDS"] == 3
    assert job_result.counters["framework"]["REDUCE_OUTPUT_RECORDS"] == 2
    assert not list(Path().iterdir())


def test_run_job_supports_multiple_inputs_and_outputs():
    class MultipleInputs(mrflow.Job):
        def requires(self):
            return {"rows": mrflow.Files("s3://nonexistent/*.csv"), "lines": [mrflow.Files("missing")]}

        def flow(self):
            rows = mrflow.read_csv(self.input()["rows"])
            return {"rows": rows, "count": mrflow.from_sequence([mrflow.read_text(self.input()["lines"]).count()])}

    assert run_job(MultipleInputs(), {"rows": [{"a": "1"}], "lines": [["x", "y"]]}).records == {
        "rows": [{"a": "1"}],
        "count": [2],
    }
    with pytest.raises(mrflow.MrflowError, match="inputs must be a dict"):
        run_job(MultipleInputs(), ["x"])


class MeanCombiner(WordCountJob):
    def mapper(self, line):
        yield "key", float(line)

    def reducer(self, key, values):
        values = list(values)
        yield key, sum(values) / len(values)

    combiner = reducer


class LengthCombiner(WordCountJob):
    def reducer(self, word, counts):
        yield word, len(list(counts))

    combiner = reducer


@pytest.mark.parametrize(
    ("task", "lines", "expected"),
    [
        (MeanCombiner(), ["1", "2", "6"], ["'key'", "3.0", "2.5"]),
        (LengthCombiner(), ["a a a"], ["[('a', 3)]", "[('a', 1)]"]),
    ],
)
def test_check_combiner_rejects_combiner_that_cannot_be_reapplied(task, lines, expected):
    with pytest.raises(CombinerError, match="cannot consume its own output") as exc_info:
        check_combiner(task, lines)
    assert all(text in str(exc_info.value) for text in expected)


def test_check_combiner_accepts_valid_combiner_and_rejects_insufficient_input():
    assert check_combiner(WordCountJob(), ["a a b a"]) is None
    with pytest.raises(mrflow.MrflowError, match="could not fail"):
        check_combiner(WordCountJob(), ["a b"])
