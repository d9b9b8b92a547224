"""A nightly pipeline with raw, cleaned and aggregate layers, in which a new day or a late correction costs one day.

    mrflow run --module workflows.layers Revenue --day 2026-12-01

`Revenue` covers all days since `FIRST_DAY`. To correct a day, put a file of changed orders beside its export, as in
`output/layers/raw/2026-11-03/late.csv`, and run the same command.
"""

import datetime as dt
import random
from typing import Any

import luigi
import polars as pl

import mrflow

FIRST_DAY = dt.date(2026, 11, 1)
ROOT = "output/layers"
RAW_TYPES = {"id": int, "version": int, "shop": str, "cents": int, "status": str}


class Export(luigi.Task):
    """The raw layer: a standard Luigi task that generates the synthetic orders of `day`, some of them twice."""

    day = luigi.DateParameter()

    def output(self) -> mrflow.FileTarget:
        return mrflow.FileTarget(f"{ROOT}/raw/{self.day}/export.csv")

    def run(self) -> None:
        rng = random.Random(self.day.toordinal())
        with self.output().open("w") as export:
            export.write(",".join(RAW_TYPES) + "\n")
            for order_id in range(200):
                shop = rng.choice(["north", "North ", "south", "web"])
                for version in range(rng.choice([1, 1, 2])):
                    status = rng.choice(["paid", "paid", "paid", "cancelled"])
                    export.write(f"{order_id},{version},{shop},{rng.randrange(100, 9000)},{status}\n")


class Clean(mrflow.Job):
    """The cleaned layer: the latest version of each order of `day`, in one partition of a shared table."""

    day = luigi.DateParameter()

    def requires(self) -> Any:
        return Export(day=self.day)

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(f"{ROOT}/orders", "parquet", partition_by="day", replace="partitions")

    def flow(self) -> mrflow.Table:
        orders = mrflow.scan_csv(f"{ROOT}/raw/{self.day}", types=RAW_TYPES).sort("version").unique("id", keep="last")
        return orders.with_columns(pl.col("shop").str.strip_chars().str.to_lowercase(), day=self.day)


class Revenue(mrflow.Job):
    """The aggregate layer: each shop's revenue over all days. It replaces the report of the day before."""

    day = luigi.DateParameter()

    def requires(self) -> Any:
        return [Clean(day=FIRST_DAY + dt.timedelta(offset)) for offset in range((self.day - FIRST_DAY).days + 1)]

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(f"{ROOT}/revenue", "parquet", replace="all")

    def flow(self) -> mrflow.Table:
        paid_orders = mrflow.scan_parquet(f"{ROOT}/orders").filter(status="paid")
        return paid_orders.group_by("shop").agg(pl.col("cents").sum(), orders=pl.len()).sort("shop")
