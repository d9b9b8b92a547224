"""Tests that a serialized function has the same semantics on a worker as in the driver script."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mrflow
from tests.helpers import build_and_read, build_task, make_job

FACTOR = 1
GLOBAL_RNG = random.Random(42)
SCRIPT = """
import decimal, functools, sys, luigi, mrflow
luigi.configuration.get_config().set("mrflow", "scheduler", sys.argv[1])
decimal.getcontext().rounding = decimal.ROUND_HALF_UP
def round_to_cents(_): return str(decimal.Decimal("0.125").quantize(decimal.Decimal("0.01")))
class RoundingJob(mrflow.Job):
    def output(self): return mrflow.DatasetTarget("out", "text")
    def flow(self):
        return mrflow.from_sequence([0]).map(round_to_cents).union(mrflow.from_sequence([round_to_cents(0)]))
luigi.build([RoundingJob()], local_scheduler=True, log_level="ERROR")
assert list(RoundingJob().output().read()) == ["0.13", "0.13"]

@functools.lru_cache(maxsize=None)
def compute_fibonacci(n):
    return n if n < 2 else compute_fibonacci(n - 1) + compute_fibonacci(n - 2)
@functools.singledispatch
def get_type_name(value): return "other"
get_type_name.register(int, lambda value: "int")
offset = 1
class Box:
    scale = 2
    def __init__(self, n): self.n = n
    @functools.cached_property
    def value(self): return self.n * self.scale + offset
dataset = mrflow.from_sequence([30]).map(lambda n: (compute_fibonacci(n), get_type_name(n), Box(n).value))
offset, Box.scale = 100, 200
assert dataset.collect() == [(832040, "int", 61)], dataset.collect()
assert (offset, Box.scale) == (100, 200)

constant = 1
persisted = mrflow.from_sequence([0]).map(lambda _: constant).persist()
constant = 100
assert persisted.collect() == [1] and mrflow.from_sequence([0]).map(lambda _: constant).collect() == [100]
"""


@pytest.mark.parametrize("scheduler", ["", "inline"])
def test_script_decimal_context_functions_and_classes_are_captured(scheduler, project):
    project.write_file("script.py", SCRIPT + "print('reached the end')")
    assert "reached the end" in project.run_python("script.py", scheduler)


def scale_number(number):
    return number * FACTOR


@pytest.mark.parametrize("on_cluster", [False, True])
def test_global_is_captured_when_function_is_passed(on_cluster, settings, cluster, monkeypatch):
    settings(scheduler=cluster if on_cluster else "inline")
    dataset = mrflow.from_sequence([1])
    for factor in 2, 10:
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", factor)
        dataset = dataset.map(scale_number)
    monkeypatch.setattr(sys.modules[__name__], "FACTOR", 7)
    assert dataset.collect() == [20]
    assert mrflow.from_sequence([1]).map(scale_number).collect() == [7]


def test_counter_increments_from_udf_threads_are_recorded():
    def increment_in_threads(_):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda _: mrflow.incr_counter("custom", "calls"), range(300)))

    task = build_task(make_job(lambda: mrflow.from_sequence([0, 1]).map(increment_in_threads)))
    assert task.counters()["custom"] == {"calls": 600}


@pytest.mark.parametrize("create_rng", [random.Random, np.random.default_rng, np.random.RandomState])
def test_captured_rng_has_distinct_stream_per_partition_and_function(create_rng):
    def sample_numbers(seed):
        rng = create_rng(seed)
        pairs = mrflow.from_sequence([0] * 4, 4).map(lambda _: rng.random()).map(lambda x: (x, rng.random()))
        return [number for pair in build_and_read(make_job(lambda: pairs)) for number in pair]

    assert len({*sample_numbers(None), *sample_numbers(1), *sample_numbers(2)}) == 24


def sample_global_rng(_):
    return GLOBAL_RNG.random()


def test_seeded_global_rng_has_same_streams_on_every_backend(settings, cluster):
    results = []
    for index, scheduler in enumerate(["inline", cluster, "inline"]):
        settings(scheduler=scheduler, work_dir=f"work{index}")
        results.append(
            build_and_read(make_job(lambda: mrflow.from_sequence(range(6), 6).map(sample_global_rng), f"out{index}"))
        )
    assert results[0] == results[1] == results[2] and len(set(results[0])) == 6


def test_module_level_random_seed_has_distinct_stream_per_partition(project):
    project.write_file(
        "jobs.py",
        """
        import random, mrflow
        random.seed(1)
        class RandomJob(mrflow.Job):
            def output(self): return mrflow.DatasetTarget("out", "text")
            def flow(self): return mrflow.from_sequence(range(8), 8).map(lambda _: random.random())
        """,
    )
    project.run_mrflow("run", "RandomJob", "--mrflow-workers", "2")
    cluster_lines = project.read_output_lines()
    project.run_mrflow("invalidate", "RandomJob")
    project.run_mrflow("run", "RandomJob", "--mrflow-scheduler", "inline")
    assert cluster_lines == project.read_output_lines() and len(set(cluster_lines)) == 8
