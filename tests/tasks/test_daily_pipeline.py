"""Random multi-day histories of a pipeline of three jobs, compared with a model."""

import os
import random
from collections import Counter
from contextlib import suppress
from pathlib import Path

import luigi
import polars as pl
import pytest

import mrflow
from tests.driver.crashing import FAULT_INJECTOR, SimulatedCrash
from tests.helpers import build_task, read_commit_records, read_files, write_file

SETTINGS = {"factor": 1, "minimum": 0}  # Changing a referenced global changes the code fingerprint.


class LoadOrders(mrflow.Job):
    day = luigi.IntParameter()

    def requires(self):
        return mrflow.Files(f"landing/{self.day}.csv")

    def output(self):
        return mrflow.DatasetTarget("lake", "parquet", partition_by="day", replace="partitions")

    def flow(self):
        orders = mrflow.scan_csv(self.input(), types={"cents": int})
        return orders.with_columns(pl.col("cents") * SETTINGS["factor"], day=pl.lit(self.day))


class Latest(mrflow.Job):
    day = luigi.IntParameter()

    def requires(self):
        return [LoadOrders(day) for day in range(1, self.day + 1)]

    def output(self):
        return mrflow.DatasetTarget("latest", "jsonl", replace="all")

    def flow(self):
        orders = mrflow.scan(self.input()).filter(pl.col("cents") >= SETTINGS["minimum"])
        return orders.group_by("day").agg(pl.col("cents").sum())


def append_orders(orders):
    with open("sent", "a") as file:
        file.writelines(f"{order['id']}:{order['cents']}\n" for order in orders)


class Export(mrflow.Job):
    def requires(self):
        return Latest(len(os.listdir("landing")))

    def output(self):
        return luigi.LocalTarget("exported")

    def flow(self):
        mrflow.read("lake").foreach_partition(append_orders)


class Model:
    """An in-memory reference implementation of the pipeline."""

    def __init__(self, rng):
        self.rng, self.days, self.exported, self.expected_sent = rng, {}, {}, Counter()
        self.version = 0

    def write_day(self, day):
        self.version += 1
        self.days[day] = {f"{day}-{self.version}-{index}": self.rng.randrange(1, 100) for index in range(3)}
        write_file(
            f"landing/{day}.csv", "id,cents\n" + "".join(f"{key},{cents}\n" for key, cents in self.days[day].items())
        )

    def get_rows(self, day):
        return {key: cents * SETTINGS["factor"] for key, cents in self.days[day].items()}

    def check_outputs(self, kill_count):
        assert {row["id"]: row["cents"] for row in LoadOrders(1).output().read()} == {
            key: cents for day in self.days for key, cents in self.get_rows(day).items()
        }
        selected = {day: [n for n in self.get_rows(day).values() if n >= SETTINGS["minimum"]] for day in self.days}
        totals = {row["day"]: row["cents"] for row in Latest(1).output().read()}
        assert totals == {day: sum(values) for day, values in selected.items() if values}
        changed = [day for day in self.days if self.exported.get(day) != self.get_rows(day)]
        expected = Counter(f"{key}:{cents}" for day in changed for key, cents in self.get_rows(day).items())
        self.exported = {day: self.get_rows(day) for day in self.days}
        sent = Counter(Path("sent").read_text().split())
        write_file("sent", "")
        # Delivery is at least once: a partition that is killed between sending and committing resends its records.
        assert sent.keys() == expected.keys() and all(count <= 1 + kill_count for count in sent.values())


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_random_history_matches_model(seed, settings, monkeypatch, request):
    rng = random.Random(seed)
    model = Model(rng)
    for name in "link", "replace", "unlink":
        monkeypatch.setattr(os, name, FAULT_INJECTOR.wrap_operation(getattr(os, name)))
    request.addfinalizer(lambda: FAULT_INJECTOR.reset())
    for name, value in ("factor", 1), ("minimum", 0):
        monkeypatch.setitem(SETTINGS, name, value)
    for event in ["new day", *rng.choices(["new day", "correction", "factor", "minimum"], [4, 3, 1, 1], k=9)]:
        if event in SETTINGS:
            SETTINGS[event] += rng.randrange(1, 20)
        else:
            model.write_day(len(model.days) + 1 if event == "new day" else rng.choice(list(model.days)))
        settings(keep_artifacts=rng.random() < 0.6, retries=0)
        kill_count = rng.choice([0, 0, 1, 2])
        for _ in range(kill_count):
            FAULT_INJECTOR.schedule_fault(rng.randrange(130), crash=True)
            with suppress(SimulatedCrash):
                luigi.build([Export()], local_scheduler=True, log_level="CRITICAL")
            FAULT_INJECTOR.reset()
        if not Export().complete():
            build_task(Export())
        model.check_outputs(kill_count)
        before = read_commit_records(".mrflow"), read_files("lake"), read_files("latest")
        assert luigi.build([Export()], local_scheduler=True, log_level="CRITICAL")
        assert (read_commit_records(".mrflow"), read_files("lake"), read_files("latest")) == before
        assert Path("sent").read_text() == ""
