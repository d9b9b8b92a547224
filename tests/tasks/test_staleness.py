import os
import shutil
from pathlib import Path

import luigi
import pytest

import mrflow
from mrflow.cluster.local import local_cluster
from tests.helpers import (
    WordCountJob,
    build_and_get_error,
    build_and_list_computed,
    build_and_read,
    build_task,
    get_job_history,
    make_job,
    read_part_files,
    write_file,
)
from tests.project import INLINE, Project

JOB_SOURCE = """
import luigi, mrflow
import helpers

class Count(mrflow.MapReduce):
    suffix = luigi.Parameter(default="")
    n_reduce_tasks = 2
    mrflow_settings = {"split_size": 4, "retries": 0}

    def requires(self):
        return mrflow.Files("in.txt")

    def output(self):
        return mrflow.DatasetTarget("out", format="tsv")

    def mapper(self, line):
        # Clean each word.
        for word in line.split():
            yield helpers.clean_word(word), 1

    def reducer(self, word, counts):
        yield word + self.suffix, sum(counts)
"""
ALL_PARTITIONS = {"map": 3, "reduce": 2}


@pytest.fixture
def word_count_project(project):
    project.write_file("jobs.py", JOB_SOURCE)
    project.write_file("helpers.py", "MAX_LENGTH = 5\n\ndef clean_word(word):\n    return word.lower()[:MAX_LENGTH]\n")
    project.write_file("in.txt", "A b\nbbb\nA 0\n")
    return project


def test_code_edit_reruns_only_affected_steps(word_count_project, tmp_path_factory):
    assert word_count_project.run_and_count_commits("Count", *INLINE) == ALL_PARTITIONS
    word_count_project.edit_file("jobs.py", "sum(counts)", "-sum(counts)")
    assert word_count_project.run_and_count_commits("Count", *INLINE) == {"reduce": 2}
    assert "reducer changed: jobs.Count.reducer" in word_count_project.output
    word_count_project.edit_file("helpers.py", "lower", "upper")
    assert word_count_project.run_and_count_commits("Count", *INLINE) == ALL_PARTITIONS
    assert "mapper changed: helpers.clean_word" in word_count_project.output
    word_count_project.edit_file("helpers.py", "5", "1")
    assert word_count_project.run_and_count_commits("Count", *INLINE) == ALL_PARTITIONS
    assert "mapper changed: helpers.MAX_LENGTH" in word_count_project.output
    assert word_count_project.read_output_lines() == ["0\t-1", "A\t-2", "B\t-2"]
    word_count_project.edit_file("jobs.py", "# Clean each word.", "# Normalize.\n        # Each word.")
    moved_project = Project(shutil.copytree(word_count_project.directory, tmp_path_factory.mktemp("copy") / "project"))
    assert moved_project.run_and_count_commits("Count", *INLINE) == {}
    assert "Count is up to date" in moved_project.output
    assert moved_project.run_and_count_commits("Count", "--suffix", "!", "--mrflow-overwrite", *INLINE) == {"reduce": 2}


def test_code_version_replaces_code_fingerprint(word_count_project):
    word_count_project.edit_file("jobs.py", "n_reduce_tasks = 2", "n_reduce_tasks = 2\n    code_version = 1")
    word_count_project.run_and_count_commits("Count", *INLINE)
    word_count_project.edit_file("helpers.py", "lower", "upper")
    assert word_count_project.run_and_count_commits("Count", *INLINE) == {}
    word_count_project.edit_file("jobs.py", "code_version = 1", "code_version = 2")
    assert word_count_project.run_and_count_commits("Count", *INLINE) == ALL_PARTITIONS
    assert "A\t2" in word_count_project.read_output_lines()


def test_keep_finished_reuses_partitions_from_older_code(word_count_project):
    word_count_project.edit_file("helpers.py", "return", "1 / (word != '0')\n    return")
    assert word_count_project.run_and_count_commits("Count", *INLINE, status=1) == {"map": 2}
    assert "--mrflow-keep-finished" in word_count_project.output
    word_count_project.edit_file("helpers.py", "1 / (word != '0')", "print('cleaning', word)")
    assert word_count_project.run_mrflow_json("plan", "Count", "--mrflow-keep-finished")["steps"][0]["pending"] == 1
    output = word_count_project.run_mrflow("run", "Count", *INLINE, "--mrflow-keep-finished")
    status = word_count_project.run_mrflow_json("status", "Count")
    assert status["steps"][0]["failed_attempts"] == 1 and "older code" in status["note"]
    assert [line for line in output.splitlines() if "cleaning" in line] == ["cleaning A", "cleaning 0"]
    assert "2 partitions kept from older code" in output
    assert '"kept_finished":2' in Path("out/_mrflow.json").read_text()
    assert word_count_project.read_output_lines() == ["0\t1", "a\t2", "b\t1", "bbb\t1"]


def test_only_partitions_of_changed_files_are_recomputed(settings):
    def find_partitions(word):
        commit_records = get_job_history(WordCountJob()).steps[0].commit_records
        blocks = [Path(".mrflow", record.files[0].path).read_bytes() for record in commit_records]
        return [index for index, block in enumerate(blocks) if word in block]

    settings(split_size=100)
    for number in range(20):
        write_file(f"in/{number:02}.txt", f"file{number} and some words\n")
    assert 4 < len(build_and_list_computed(WordCountJob())["map-1"]) < 20
    write_file("in/07.txt", "changed to other text\n")
    assert build_and_list_computed(WordCountJob()) == {"map-1": find_partitions(b"changed"), "reduce-1": [0]}
    assert get_job_history(WordCountJob()).steps[0].entry.reason == "1 input file changed"
    write_file("in/20.txt", "arrived\n")
    assert build_and_list_computed(WordCountJob()) == {"map-1": find_partitions(b"arrived"), "reduce-1": [0]}
    assert dict(WordCountJob().output().read())["words"] == 19


def test_input_is_identified_by_content():
    write_file("in", "a\n")
    build_task(WordCountJob())
    os.chmod("in", 0o600)
    os.utime("in", (1, 1))
    assert WordCountJob().complete()
    write_file("in", "b\n")
    os.utime("in", (1, 1))
    assert build_and_read(WordCountJob()) == [("b", 1)]


def test_stale_upstream_job_runs_first():
    class Wrapper(luigi.WrapperTask):
        def requires(self):
            return WordCountJob()

    write_file("in", "a\n")
    downstream = make_job(lambda: mrflow.read(WordCountJob().output()).keys(), "downstream", requires=Wrapper())
    assert build_and_read(downstream) == ["a"]
    write_file("in", "b\n")
    assert build_and_list_computed(downstream) == {"map-1": [0]}
    assert list(downstream.output().read()) == ["b"]


def test_job_stays_complete_after_inputs_are_deleted():
    write_file("in", "a\n")
    downstream = build_task(
        make_job(lambda: mrflow.read(WordCountJob().output()), "downstream", requires=WordCountJob())
    )
    os.remove("in")
    shutil.rmtree(".mrflow")
    assert WordCountJob().complete() and downstream.complete()
    assert not WordCountJob(source="mistyped").complete()
    shutil.rmtree("out")
    assert downstream.complete()


def test_flow_with_action_reruns_without_artifacts(settings):
    def flow():
        first = mrflow.read_text("early").first()
        return mrflow.read_text("late").map(lambda line: first + line)

    settings(keep_artifacts="false")
    write_file("early", "a"), write_file("late", "b")
    assert build_and_read(task := make_job(flow)) == ["ab"]
    assert not list(Path(".mrflow").glob("steps/*/*"))
    write_file("late", "c")
    assert build_and_read(task) == ["ac"]


def test_required_file_opened_by_user_code_is_tracked():
    class Filtered(WordCountJob):
        def requires(self):
            return {"text": mrflow.Files("in"), "stop": mrflow.Files("stop")}

        def read_input(self):
            return mrflow.read_text(self.input()["text"])

        def mapper(self, line):
            yield from ((word, 1) for word in line.split() if word not in Path("st" + "op"[:2]).read_text())

    write_file("in", "a b\n"), write_file("stop", "a")
    assert build_and_read(Filtered()) == [("b", 1)]
    write_file("stop", "b")
    assert build_and_read(Filtered()) == [("a", 1)]
    assert get_job_history(Filtered()).steps[0].entry.reason == "stop changed"


def test_input_modified_during_read_fails_job(settings):
    class ModifiesInput(WordCountJob):
        def mapper(self, line):
            if line == "old2":
                write_file("in", "new1\nnew2\nnew3\n")
            yield line, 1

    settings(split_size=5)
    write_file("in", "old1\nold2\nold3\n")
    assert "in was modified or deleted while the job read it" in build_and_get_error(ModifiesInput())
    assert build_and_list_computed(ModifiesInput())["map-1"] == [0, 1, 2]
    assert sorted(dict(ModifiesInput().output().read())) == ["new1", "new2", "new3"]


@pytest.mark.slow
def test_execution_settings_do_not_invalidate_or_change_output(settings, monkeypatch):
    write_file("in", " ".join(map(str, range(500))).replace("7 ", "7\n"))
    settings(split_size=400)
    inline_parts = read_part_files(build_task(WordCountJob()).path)
    settings(scheduler=None, workers=3, work_dir="other")
    assert read_part_files(build_task(WordCountJob(path="on_dask")).path) == inline_parts
    monkeypatch.setattr(local_cluster, "start_cluster", None)
    settings(work_dir=".mrflow", memory="1MB", retries=0)
    shutil.rmtree("out")
    assert build_and_list_computed(WordCountJob()) == {}


def test_jobs_share_steps_of_common_lineage():
    def count_lines():
        return mrflow.read_text("in").frequencies()

    write_file("in", "a\n")
    build_task(make_job(lambda: count_lines().keys(), "keys"))
    assert build_and_list_computed(make_job(lambda: count_lines().values(), "values")) == {"reduce-1": [0]}


CACHE = {}


class Caching(WordCountJob):
    def mapper(self, line):
        yield CACHE.setdefault(line, line), 1


def test_cache_filled_by_inline_run_does_not_invalidate_job():
    write_file("in", "a\n")
    assert build_task(Caching()).complete()
    assert CACHE


def test_dict_parameter_and_config_value_are_tracked_with_code_version():
    class Scale(luigi.Config):
        factor = luigi.IntParameter(default=1)

    class Weighted(WordCountJob):
        weights = luigi.DictParameter()
        code_version = 1

        def mapper(self, line):
            yield line, self.weights[line] * Scale().factor

    class Unpinned(Weighted):
        code_version = None

    write_file("in", "a\n")
    assert (
        build_and_read(Unpinned(path="other", weights={"a": 2}))
        == build_and_read(Weighted(weights={"a": 2}))
        == [("a", 2)]
    )
    luigi.configuration.get_config().set("Scale", "factor", "5")
    try:
        assert build_and_read(Weighted(weights={"a": 2})) == [("a", 10)]
    finally:
        luigi.configuration.get_config().remove_section("Scale")


def test_deleted_upstream_output_does_not_mask_other_changes():
    write_file("in", "a\n"), write_file("other", "x\n")
    task = make_job(
        lambda: mrflow.read("out").keys().union(mrflow.read_text("other")), "union", requires=WordCountJob()
    )
    build_task(task)
    shutil.rmtree("out")
    assert task.complete()
    write_file("other", "y\n")
    assert build_and_read(task) == ["a", "y"]


def test_swapping_contents_of_required_files_invalidates_job():
    write_file("allow", "a"), write_file("deny", "b")
    task = make_job(
        lambda: mrflow.from_sequence(["allow"]).map(Path).map(Path.read_text),
        requires=[*map(mrflow.Files, ["allow", "deny"])],
    )
    assert build_and_read(task) == ["a"]
    write_file("allow", "b"), write_file("deny", "a")
    assert build_and_read(task) == ["b"]


def test_job_stays_complete_when_flow_opens_deleted_required_file():
    task = make_job(lambda: mrflow.from_sequence(Path("in").read_text()), requires=mrflow.Files(write_file("in", "a")))
    build_task(task)
    os.remove("in")
    assert task.complete()


def test_keep_finished_reuses_nothing_when_write_options_change(word_count_project):
    word_count_project.edit_file("jobs.py", "sum(counts)", "sum(counts) // (word != '0')")
    word_count_project.run_mrflow("run", "Count", *INLINE, status=1)
    word_count_project.edit_file("jobs.py", " // (word != '0')", "")
    word_count_project.edit_file("jobs.py", 'format="tsv"', 'format="tsv", compression="gzip"')
    word_count_project.run_mrflow("run", "Count", *INLINE, "--mrflow-keep-finished")
    assert len(list(mrflow.DatasetTarget("out", "tsv").read())) == 4
