from operator import add
from pathlib import Path

import mrflow
from tests.cluster import killable
from tests.cluster.test_processes import baseline, start_until_paused, write_killable_job  # noqa: F401
from tests.helpers import build_and_read, build_task, make_job
from tests.project import INLINE
from tests.servers import SECRET


def test_killed_run_resumes_with_input_work_dir_and_output_on_s3(project, s3, baseline):  # noqa: F811
    s3.fs.pipe(f"{s3.url}/in.txt", killable.INPUT_TEXT.encode())
    command = "KillableJob", "--root", s3.url
    write_killable_job(project)
    start_until_paused(project, "reduce", *project.make_command("run", *command)).kill()
    s3.fs.rm_file(s3.fs.glob(f"{s3.url}/.mrflow/steps/shuffle-*/*.data")[0])
    output = project.run_mrflow("run", *command, *INLINE)
    assert "shuffle-1 is missing or corrupt" in output and "map-1:" not in output
    output_files = {Path(path).name: data for path, data in s3.fs.cat(f"{s3.url}/out/*").items()}
    assert output_files.pop("_mrflow.json") and output_files == baseline.output_files
    assert "no errors" in project.run_mrflow("verify", *command)


def test_request_count_is_linear_in_partition_count(s3, settings):
    def count_job_requests(partitions):
        pairs = mrflow.from_sequence([(number % 997, 1) for number in range(1000 * partitions)], partitions)
        before = s3.count_requests()
        assert sum(build_and_read(make_job(lambda: pairs.reduce_by_key(add, partitions).values()))) == 1000 * partitions
        return s3.count_requests() - before

    settings(work_dir=f"{s3.url}/work")
    assert count_job_requests(24) < 2 * count_job_requests(12)


def test_secret_is_absent_from_artifacts_logs_and_parameters(project, s3):
    s3.fs.pipe(f"{s3.url}/in/a.txt", b"1\nx\n")
    options = {"key": "dummy", "secret": SECRET, "endpoint_url": s3.endpoint}
    project.environment = {"STORAGE_OPTIONS": repr(options)}
    project.write_file(
        "jobs.py",
        f"""
        import ast, os, luigi, mrflow
        OPTIONS = ast.literal_eval(os.environ["STORAGE_OPTIONS"])

        @luigi.Task.event_handler(luigi.Event.START)
        @luigi.Task.event_handler(luigi.Event.DEPENDENCY_PRESENT)
        def print_task(task):
            print("task", repr(task), task.to_str_params(), repr(task.output()))

        class JobWithSecret(mrflow.MapReduce):
            def requires(self):
                return mrflow.Files("{s3.url}/in", storage_options=OPTIONS)

            def output(self):
                return mrflow.DatasetTarget("{s3.url}/out", "tsv", storage_options=OPTIONS)

            def mapper(self, line):
                yield int(line), len(OPTIONS)

            def reducer(self, key, values):
                yield key, sum(values)
        """,
    )
    command = "run", "JobWithSecret", "--log-level", "DEBUG"
    output = project.run_mrflow(*command, *INLINE, status=1) + project.run_mrflow(
        *command, "--mrflow-max-bad-records", 1
    )
    project.run_mrflow("report", "JobWithSecret")
    assert "task mrflow.Files(" in output and "task mrflow.Map(" in output
    local_files = [path.read_bytes() for path in Path().glob("**/*") if path.is_file()]
    assert s3.fs.cat(f"{s3.url}/out/part-00000.tsv") == b"1\t3\n"
    assert not any(
        SECRET.encode() in data
        for data in [output.encode(), *local_files, *s3.fs.cat(s3.url, recursive=True, on_error="omit").values()]
    )


def test_parquet_and_csv_splits_round_trip_on_s3(s3, settings):
    settings(split_size=300)
    rows = [{"k": str(number % 2), "note": f"line\n{number}"} for number in range(60)]
    for format, read_dataset in ("parquet", mrflow.read_parquet), ("csv", mrflow.read_csv):
        task = build_task(
            make_job(lambda: mrflow.from_sequence(rows, 1), f"{s3.url}/{format}", format, partition_by="k")
        )
        assert sorted(read_dataset(task.output()).collect(), key=lambda row: int(row["note"][5:])) == rows
