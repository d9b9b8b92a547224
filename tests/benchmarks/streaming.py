"""An awk word count as a `Streaming` job versus `awk | sort | awk`: `python -m tests.benchmarks.streaming`."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import luigi

import mrflow
from tests.benchmarks import data
from tests.benchmarks.measure import build_mrflow_command, compute_output_digest, measure_process

MAP_COMMAND = r"""awk '{ for (i = 1; i <= NF; i++) print $i "\t1" }'"""
SUM_COMMAND = (
    r"""awk -F '\t' '$1 "" != key { if (NR > 1) print key "\t" n; key = $1 ""; n = 0 } """
    r"""{ n += $2 } END { if (NR) print key "\t" n }'"""
)


class WordCount(mrflow.Streaming):
    source = luigi.Parameter()
    mapper, combiner, reducer = MAP_COMMAND, SUM_COMMAND, SUM_COMMAND

    def requires(self):
        return mrflow.Files(self.source)

    def output(self):
        return mrflow.DatasetTarget("out", "text")


def time_job_and_pipeline(words_path):
    """Return the seconds that the job and the shell pipeline each take on the file `words_path`."""
    with tempfile.TemporaryDirectory(dir=data.DEFAULT_DIRECTORY) as directory:
        job_measurement = measure_process(
            build_mrflow_command("tests.benchmarks.streaming", "WordCount", "--source", words_path), Path(directory)
        )
        pipeline = f"{MAP_COMMAND} {words_path} | LC_ALL=C sort | {SUM_COMMAND} > part-0"
        start_time = time.perf_counter()
        subprocess.run(pipeline, shell=True, cwd=directory, check=True)
        pipeline_seconds = time.perf_counter() - start_time
        if compute_output_digest(directory) != compute_output_digest(f"{directory}/out"):
            raise SystemExit("The output digests of the Streaming job and the shell pipeline differ.")
    return job_measurement.seconds, pipeline_seconds


if __name__ == "__main__":
    runs = [time_job_and_pipeline(data.ensure_input_file(data.DEFAULT_DIRECTORY, "words", 1, 0)) for _ in range(3)]
    print(
        "Median seconds: Streaming {:.1f}, the pipeline {:.1f}".format(*map(statistics.median, zip(*runs, strict=True)))
    )
