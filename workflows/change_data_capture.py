"""Change data capture: each day's changes are merged into a Delta table, and a report reads the table.

    mrflow run --module workflows.change_data_capture Balances --day 2026-11-03

A closed account keeps its row, so the days can be merged in any order. It needs the extra `delta`.
"""

import datetime as dt
import json
import random
from typing import Any

import luigi
import polars as pl

import mrflow

FIRST_DAY = dt.date(2026, 11, 1)
ROOT = "output/cdc"


class Changes(luigi.Task):
    """A standard Luigi task that generates the synthetic change log of `day`."""

    day = luigi.DateParameter()

    def output(self) -> mrflow.FileTarget:
        return mrflow.FileTarget(f"{ROOT}/changes/{self.day}.jsonl")

    def run(self) -> None:
        rng = random.Random(self.day.toordinal())
        with self.output().open("w") as log:
            for index in range(100):
                account_id, version = rng.randrange(150), self.day.toordinal() * 100 + index
                change = {"id": account_id, "version": version, "region": ["north", "south"][account_id % 2]}
                log.write(json.dumps(change | {"cents": rng.randrange(10_000), "is_closed": rng.random() < 0.1}) + "\n")


class Accounts(mrflow.Job):
    """The merge of the changes of `day` into the table of accounts."""

    day = luigi.DateParameter()

    def requires(self) -> Any:
        return Changes(day=self.day)

    def output(self) -> mrflow.DeltaTarget:
        return mrflow.DeltaTarget(f"{ROOT}/accounts", "merge", keys="id", order_by="version")

    def flow(self) -> mrflow.Table:
        types = {"id": int, "version": int, "region": str, "cents": int, "is_closed": bool}
        return mrflow.scan_jsonl(self.input(), types=types)


class Balances(mrflow.Job):
    """Each region's total over the open accounts, after all changes up to `day`."""

    day = luigi.DateParameter()

    def requires(self) -> Any:
        return [Accounts(day=FIRST_DAY + dt.timedelta(offset)) for offset in range((self.day - FIRST_DAY).days + 1)]

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(f"{ROOT}/balances", "csv", single_file=True, replace="all")

    def flow(self) -> mrflow.Table:
        open_accounts = mrflow.scan(self.input()).filter(is_closed=False)
        return open_accounts.group_by("region").agg(pl.col("cents").sum()).sort("region")
