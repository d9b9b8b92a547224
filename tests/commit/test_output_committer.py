from pathlib import Path

import luigi
import pytest

import mrflow
from tests.helpers import (
    WordCountJob,
    build_and_get_error,
    build_and_list_computed,
    build_task,
    make_job,
    read_files,
    read_part_files,
    write_dataset,
    write_file,
)


def test_overwrite_removes_stale_parts():
    write_dataset(list("abcde"), "text", 5)
    smaller_task = make_job(lambda: mrflow.from_sequence("xy", 2), format="text")
    assert build_and_list_computed(smaller_task) == {"map-1": [0, 1]}
    assert list(smaller_task.output().read()) == ["x", "y"]
    assert sorted(read_files("out")) == [
        "_SUCCESS",
        "_counters.json",
        "_mrflow.json",
        "part-00000.txt",
        "part-00001.txt",
    ]
    write_dataset([{"a": 1, "b": 2}], "csv", partition_by="a")
    write_dataset(["z"], "text", 1)
    assert sorted(path.name for path in Path("out").glob("[!_]*")) == ["part-00000.txt"]


@pytest.mark.parametrize(
    ("source", "path", "expected"),
    [
        ("data/in", "data", "contains data/in, which the job requires"),
        ("data", "data/out", "would be read as part of data"),
        ("d*", "done", "would be read as part of"),
        ("data/in", ".", "which the job requires"),
        ("data/in", "foreign", "files that mrflow did not write, such as part-00000"),
        ("data/in", "foreign/part-00000", "is a file"),
    ],
)
def test_unsafe_output_path_is_rejected(source, path, expected):
    write_file("data/in", "a\n")
    write_file("foreign/part-00000", "user data")
    before = read_files(".")
    assert expected in build_and_get_error(WordCountJob(source, path))
    assert {name: data for name, data in read_files(".").items() if not name.startswith(".mrflow/inputs")} == before


def test_foreign_output_file_is_not_overwritten():
    class SingleFileOutput(WordCountJob):
        def output(self):
            return luigi.LocalTarget("foreign")

    write_file("in", "a\n")
    write_file("foreign", "user data")
    assert "mrflow did not write it" in build_and_get_error(SingleFileOutput())
    assert Path("foreign").read_text() == "user data"


def test_failed_rerun_preserves_previous_output():
    write_dataset(["a"], "text")
    before = read_files("out")
    build_and_get_error(
        make_job(lambda: mrflow.from_sequence([1, 0], 2).map(lambda number: 1 // number), format="text")
    )
    assert read_files("out") == before


def test_missing_part_is_republished_without_recomputation():
    write_file("in", "a\n")
    before = read_part_files(build_task(WordCountJob()).path)
    Path("out/part-00000.records").unlink()
    with pytest.raises(mrflow.MrflowError, match="incomplete or corrupt"):
        list(WordCountJob().output().read())
    assert build_and_list_computed(WordCountJob()) == {}
    assert read_part_files("out") == before


def test_remove_deletes_only_files_written_by_mrflow():
    target = write_dataset([{"a": 1, "b": 2}], "csv", partition_by="a")
    write_file("out/.keep", "")
    target.remove()
    assert list(read_files("out")) == [".keep"]


def test_editing_one_output_does_not_affect_others():
    write_dataset(["a"], "text", 1, "first"), write_dataset(["a"], "text", 1, "second")
    Path("first/part-00000.txt").write_text("b\n")
    assert (
        list(write_dataset(["a"], "text", 1, "third").read())
        == [Path("second/part-00000.txt").read_text().strip()]
        == ["a"]
    )
