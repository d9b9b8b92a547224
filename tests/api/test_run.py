"""`mrflow.run`, and the errors that lead to it."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import luigi
import polars as pl
import pytest

import mrflow
from tests.helpers import WordCountJob, make_job, write_file


class Plain(luigi.Task):
    error = luigi.Parameter(default="")

    def output(self):
        return luigi.LocalTarget("plain")

    def run(self):
        if self.error:
            raise KeyError(self.error)
        write_file("plain", "")


def test_concurrent_threads_get_their_own_counters_and_settings():
    write_file("in", "a b a\n")

    def run_job(index):
        return mrflow.run(WordCountJob(path=f"out{index}"), work_dir=f"work{index}")

    with ThreadPoolExecutor(2) as pool:
        assert [counters["framework"]["MAP_OUTPUT_RECORDS"] for counters in pool.map(run_job, range(2))] == [3, 3]
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out0", "out1", "work0", "work1"]


def test_plain_task_returns_none_and_its_error_is_the_cause():
    with pytest.raises(mrflow.MrflowError, match="KeyError") as exc_info:
        mrflow.run(Plain(error="broken"))
    assert isinstance(exc_info.value.__cause__, KeyError)
    assert mrflow.run(Plain()) is None
    assert Plain().complete()


def test_error_omits_private_parameters():
    class Authenticated(Plain):
        passphrase = luigi.Parameter(visibility=luigi.parameter.ParameterVisibility.PRIVATE)

    with pytest.raises(mrflow.MrflowError, match=r"^Authenticated\(error=broken\) failed"):
        mrflow.run(Authenticated(error="broken", passphrase="confidential"))


def test_error_names_the_required_task_that_failed():
    class Downstream(luigi.WrapperTask):
        def requires(self):
            return Plain(error="broken")

    with pytest.raises(mrflow.MrflowError, match=r"^Plain\(error=broken\) failed: KeyError"):
        mrflow.run(Downstream())


@pytest.mark.parametrize(
    ("create_task", "settings_values", "message"),
    [
        (WordCountJob, {}, "matches|No input|no file"),
        (lambda: WordCountJob, {}, "needs an instance"),
        (WordCountJob, {"memroy": "1GB"}, "unknown setting 'memroy'"),
        (lambda: make_job(lambda: mrflow.from_sequence([0]).map(lambda value: 1 / value)), {}, "ZeroDivisionError"),
        (lambda: make_job(list, format="xml"), {}, "xml"),
    ],
)
def test_failure_raises_mrflow_error(create_task, settings_values, message):
    with pytest.raises(mrflow.MrflowError, match=message):
        mrflow.run(create_task(), **settings_values)


def test_direct_run_and_threaded_build_name_the_function_to_use():
    with pytest.raises(mrflow.MrflowError, match=r"mrflow\.run\(task\)"):
        WordCountJob().run()
    with ThreadPoolExecutor(1) as pool, pytest.raises(mrflow.MrflowError, match=r"mrflow\.run\(task\)"):
        pool.submit(luigi.build, [WordCountJob()], local_scheduler=True).result()


def test_failed_cast_names_its_input_file():
    for name, text in [("a", "1"), ("b", "oops"), ("c", "3")]:
        write_file(f"in/{name}.txt", text)
    with pytest.raises(mrflow.MrflowError, match=r"(?s)in/b\.txt: .*with_columns.*oops"):
        mrflow.scan_text("in").with_columns(pl.col("line").cast(pl.Int64)).collect()
