"""A job with every step kind, which tests copy into a project as jobs.py and then kill.

If the file pause-PHASE exists, a partition in that phase creates paused-PHASE and sleeps, so a test can kill it there.
"""

import os
import time
from operator import add
from pathlib import Path

import luigi

import mrflow


def pause_if_requested(phase):
    if Path(f"pause-{phase}").exists():
        Path(f"paused-{phase}").touch()
        time.sleep(60)


def tokenize_line(line):
    if line.startswith("w20 "):
        pause_if_requested("map")
        if Path("kill-worker").exists():
            os._exit(9)
    return [(word, [f"{word} in {line[:3]}"]) for word in line.split()]


def concatenate_lists(left, right):
    if len(left) > 1 or len(right) > 1:
        pause_if_requested("merge")
    return left + right


def count_key(groups):
    pause_if_requested("cogroup")
    mrflow.incr_counter("user", "keys")
    return groups


class KillableJob(mrflow.Job):
    root = luigi.Parameter(default=".")
    name = luigi.Parameter(default="out")

    @property
    def mrflow_settings(self):
        return {"work_dir": f"{self.root}/.mrflow", "split_size": 200, "spill_records": 15, "merge_factor": 3}

    def requires(self):
        return mrflow.Files(f"{self.root}/in.txt")

    def output(self):
        return mrflow.DatasetTarget(f"{self.root}/{self.name}", format="jsonl")

    def flow(self):
        occurrences = mrflow.read_text(self.input()).flat_map(tokenize_line).reduce_by_key(concatenate_lists, 3)
        total = occurrences.map(lambda pair: pause_if_requested("reduce") or len(pair[1])).fold(0, add)
        return occurrences.cogroup(mrflow.from_sequence([("w1", total), (self.name, 0)]), partitions=3).map_values(
            count_key
        )


class MultipleKillables(luigi.WrapperTask):
    def requires(self):
        return [KillableJob(name=f"out{number}") for number in range(4)]


INPUT_TEXT = "".join(f"w{line} " + " ".join(f"w{(line * word) % 40}" for word in range(5)) + "\n" for line in range(40))
