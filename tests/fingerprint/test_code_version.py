"""Tests that `code_version` replaces the source code in a fingerprint, and no other input."""

from dataclasses import dataclass
from operator import itemgetter

import luigi

import mrflow
from tests.helpers import build_and_read, make_job, write_file
from tests.project import INLINE


def make_pinned_job(flow):
    task = make_job(flow)
    type(task).code_version = "1"
    return task


def test_different_functions_have_distinct_fingerprints():
    def flow():
        both_files, second_file = mrflow.read_text(["a", "b"]), mrflow.read_text("b")
        first_column_sum = both_files.map(lambda line: int(line.split(",")[0])).sum()
        return mrflow.from_sequence([first_column_sum, second_file.map(lambda line: int(line.split(",")[1])).sum()])

    write_file("a", "1,100\n"), write_file("b", "2,200\n")
    task = make_pinned_job(flow)
    type(task).mrflow_settings = {"split_size": 6}
    assert build_and_read(task) == [3, 200]


def test_different_partitioners_have_distinct_fingerprints():
    def flow():
        pairs = mrflow.from_sequence([(key, key) for key in range(6)])
        return pairs.partition_by(3, lambda key: key).join(pairs.partition_by(3, lambda key: key + 1))

    assert len(build_and_read(make_pinned_job(flow))) == 6


@dataclass
class Scaler:
    rate: int

    def scale_number(self, number):
        return number * self.rate


def test_action_result_captured_by_bound_method_invalidates():
    task = make_pinned_job(
        lambda: mrflow.from_sequence([10]).map(Scaler(int(mrflow.read_text("rate").first())).scale_number)
    )
    for rate in 2, 3:
        write_file("rate", str(rate))
        assert build_and_read(task) == [10 * rate]


def test_action_result_that_selects_function_invalidates():
    def flow():
        rules = [itemgetter(0), lambda pair: pair[1], lambda pair: -pair[1]]
        return mrflow.from_sequence([(5, 6)]).map(rules[int(mrflow.read_text("rule").first())])

    task = make_pinned_job(flow)
    for rule_index, expected in enumerate([5, 6, -6]):
        write_file("rule", str(rule_index))
        assert build_and_read(task) == [expected]


def test_private_parameter_change_invalidates():
    class PrivateKeyJob(mrflow.MapReduce):
        key = luigi.Parameter(visibility=luigi.parameter.ParameterVisibility.PRIVATE)
        code_version = "1"

        def read_input(self):
            return mrflow.from_sequence([0])

        def output(self):
            return mrflow.DatasetTarget("out", "records")

        def mapper(self, record):
            yield self.key

    assert [build_and_read(PrivateKeyJob(key)) for key in "ab"] == [["a"], ["b"]]


def test_source_edits_do_not_invalidate(project):
    project.write_file(
        "jobs.py",
        """
        import logging, re, mrflow
        LIMIT, log = 5, logging.getLogger()
        WORD = re.compile("a+")
        def clean_word(word, fill="-"): return WORD.sub(fill, word)
        def keep_word(word): return word
        class PinnedJob(mrflow.Job):
            code_version = "1"
            size = 3
            def output(self): return mrflow.DatasetTarget("out", "text")
            def flow(self): return mrflow.from_sequence(["banana"]).map(lambda word: clean_word(word)[: self.size])
        """,
    )
    project.run_mrflow("run", "PinnedJob", *INLINE)
    for old, new in (
        ("a+", "b+"),
        ('"-"', '"_"'),
        ("= 3", "= 4"),
        ("clean_word(word)[", "log.info(word) or keep_word(word)["),
    ):
        project.edit_file("jobs.py", old, new)
    assert project.run_and_count_commits("PinnedJob", *INLINE) == {}
