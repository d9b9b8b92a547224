"""External commands, run through `Dataset.pipe` and `Streaming`."""

import random
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import mrflow
from mrflow.batch import kernels
from tests.benchmarks.streaming import MAP_COMMAND, SUM_COMMAND
from tests.helpers import build_and_get_error, build_and_list_computed, build_and_read, build_task, make_job, write_file
from tests.project import INLINE, wait_until


def test_pipe_streams_stdin_and_stdout():
    numbers = mrflow.from_sequence(range(300_000), 1)
    assert numbers.pipe(["sh", "-c", "tee /dev/stderr | sed p"]).count() == 600_000
    assert numbers.group_by(bool, 1).flat_map(lambda pair: pair[1]).pipe("head -n 1").collect() in (["0"], ["1"])
    assert mrflow.from_sequence([0], 1).pipe("yes").take(2) == ["y", "y"]
    assert not [child for child in psutil.Process().children() if child.name() in ("yes", "sh")]


def test_pipe_passes_records_verbatim_and_extends_environment():
    records = ["$(touch created)", "a'b\n", 5, b"\xff"]
    actual = mrflow.from_sequence(records, 1).pipe(["sh", "-c", "cat; printf $WORD"], env={"WORD": "end"}).collect()
    assert actual == ["$(touch created)", "a'b", "5", "\udcff", "end"] and not Path("created").exists()


def test_failing_command_is_retried_and_reported():
    message = build_and_get_error(
        make_job(lambda: mrflow.from_sequence([1]).pipe(["sh", "-c", "echo bad input >&2; exit 3"]))
    )
    assert "after 4 attempts" in message and "exited with status 3" in message and "ends:\n  bad input" in message
    assert "cannot start `no-such-program`" in build_and_get_error(
        make_job(lambda: mrflow.from_sequence([1]).pipe("no-such-program"))
    )
    assert mrflow.from_sequence(["a"]).pipe("grep b", check_code=False).collect() == []
    with pytest.raises(mrflow.MrflowError, match="the command runs without a shell"):
        mrflow.from_sequence([1]).pipe("sort | uniq")


def test_background_process_of_command_is_terminated():
    (pid,) = mrflow.from_sequence([1]).pipe(["sh", "-c", "sleep 600 & echo $!"]).collect()
    wait_until(lambda: not psutil.pid_exists(int(pid)) or psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE)


def test_script_and_its_input_files_are_dependencies():
    write_file("words", "a\n")
    write_file("script.sh", "cat words\n")
    task = make_job(lambda: mrflow.from_sequence([1]).pipe("sh script.sh"))
    assert build_and_read(task) == ["a"] and not build_and_list_computed(task)
    write_file("words", "b\n")
    assert build_and_read(task) == ["b"]
    write_file("script.sh", "echo c\n")
    assert build_and_read(task) == ["c"]


def test_scripts_are_distributed_to_shared_cluster(settings, cluster):
    settings(scheduler=cluster)
    write_file("tools/double.py", "import sys\nfor line in sys.stdin: print(2 * int(line))\n")
    for script in "tools/double.py", Path("tools/double.py").absolute():
        assert mrflow.from_sequence([4]).pipe([sys.executable, script]).collect() == ["8"]


class WordCount(mrflow.Streaming):
    mapper, combiner = MAP_COMMAND, SUM_COMMAND
    reducer = ["sh", "-c", f"{SUM_COMMAND}; echo reporter:counter:awk,runs,1 >&2"]
    n_reduce_tasks = 2

    def requires(self):
        return mrflow.Files("in")

    def output(self):
        return mrflow.DatasetTarget("out", "tsv")


def write_word_count_input():
    """Write random words to `in`, and return the lines of their word count as computed by a shell pipeline."""
    rng = random.Random(0)
    write_file("in", "".join(" ".join(rng.choices(["a", "B", "é", "1", "01", "a.b"], k=8)) + "\n" for _ in range(40)))
    return subprocess.check_output(
        f"{MAP_COMMAND} in | LC_ALL=C sort | {SUM_COMMAND}", shell=True, text=True
    ).splitlines()


@pytest.mark.parametrize("last_line", [b"", b"other\t5\nno tab\n"])
def test_lines_with_constant_value_are_combined_as_bytes(monkeypatch, last_line):
    class ByteSumJob(mrflow.Streaming):
        mapper, combiner = ["sh", "-c", "cat > /dev/null; cat lines"], f"env LC_ALL=C {SUM_COMMAND}"
        reducer = ["sh", "-c", f"LC_ALL=C {SUM_COMMAND} | od -An -v -tx1"]
        n_reduce_tasks = 1
        requires, output = WordCount.requires, WordCount.output

    monkeypatch.setattr(kernels, "_IMPORT_THRESHOLD_RECORDS", 0)
    prefixes = [b"", b"a long common start", b"\xff", "é".encode()]
    write_file("in", "x\n")
    write_file(
        "lines", b"".join(prefixes[number % 4] + b"%d\t2\n" % (number % 999) for number in range(40_000)) + last_line
    )
    expected = subprocess.check_output(f"export LC_ALL=C; sort lines | {SUM_COMMAND}", shell=True)
    build_task(ByteSumJob())
    assert bytes.fromhex(next(Path("out").glob("part-*")).read_text()) == expected


def test_streaming_word_count_matches_shell_pipeline(settings):
    settings(spill_records=20, split_size=300, merge_factor=2)
    expected, counters = write_word_count_input(), build_task(WordCount()).counters()
    lines_by_part = [part.read_text().splitlines() for part in sorted(Path("out").glob("part-*"))]
    assert sorted(lines_by_part[0] + lines_by_part[1]) == sorted(expected) and lines_by_part == [
        sorted(part_lines) for part_lines in lines_by_part
    ]
    assert all(counters["combiner"][f"{phase}_INPUT_RECORDS"] for phase in ("SPILL", "SPILL_MERGE", "REDUCE_MERGE"))
    totals = [counters["framework"][name] for name in ("MAP_OUTPUT_RECORDS", "REDUCE_INPUT_GROUPS")]
    assert totals == [320, 6] and counters["awk"] == {"runs": 2}


def test_combiner_that_changes_keys_fails():
    class KeyChangingJob(WordCount):
        combiner = "sed s/^/x/"

    write_word_count_input()
    assert "must keep its keys" in build_and_get_error(KeyChangingJob())


@pytest.mark.parametrize("scheduler_arguments", [(), INLINE], ids=["local", "inline"])
def test_killed_job_leaves_no_subprocess_and_resumes(project, scheduler_arguments):
    expected = write_word_count_input()
    write_file("reduce.sh", f'test -z "$PAUSE" || {{ touch paused; sleep 600; }}\n{SUM_COMMAND}\n')
    project.write_file(
        "jobs.py",
        f"""
        import mrflow

        class WordCount(mrflow.Streaming):
            mapper, reducer = {MAP_COMMAND!r}, "sh reduce.sh"

            def requires(self):
                return mrflow.Files("in")

            def output(self):
                return mrflow.DatasetTarget("out", "text")
        """,
    )
    project.environment = {"PAUSE": "1"}
    driver = project.start_python(*project.make_command("run", "WordCount", *scheduler_arguments))
    wait_until(Path("paused").exists)
    driver.kill()
    wait_until(lambda: not project.list_processes())
    project.environment = {}
    assert project.run_and_count_commits("WordCount", *INLINE) == {
        "reduce": 1
    } and project.read_output_lines() == sorted(expected)


def test_command_that_creates_file_runs_once():
    mrflow.from_sequence([1]).pipe(["sh", "-c", "cat >> created"]).count()
    assert Path("created").read_text() == "1\n"


def test_script_edited_after_planning_runs_original_version():
    write_file("words", "a\n")
    piped = mrflow.from_sequence([1]).pipe(["sh", write_file("script.sh", "cat words\n")])
    write_file("script.sh", "echo edited\n")
    assert piped.collect() == ["a"]
