"""Incremental loading of daily sales into one partitioned Parquet table that any Parquet reader can query.

    mrflow run --module workflows.lake RangeDaily --of LoadSales --start 2026-11-01 --stop 2026-12-01 \\
        --days-back 9999 --workers 2

Each day is a separate task with its own partition directories. Correct one day's export and run the same command, and
only that day is reloaded. Add a column to `SCHEMA`, and every day is reloaded, so all files have the same schema.
"""

import datetime as dt
import random
from decimal import Decimal
from typing import Any

import luigi
import luigi.tools.range
import polars as pl

import mrflow

SCHEMA = {"day": dt.date, "item": str, "units": int, "price": pl.Decimal(12, 2), "coupon": str, "channel": str}
FIRST_DAY_WITH_CHANNEL = dt.date(2026, 11, 20)


class Export(luigi.Task):
    """A standard Luigi task that generates a synthetic point-of-sale CSV file for `date`. The 15th has no rows."""

    date = luigi.DateParameter()
    root = luigi.Parameter(default="output/lake")

    def output(self) -> mrflow.FileTarget:
        return mrflow.FileTarget(f"{self.root}/exports/{self.date}.csv")

    def run(self) -> None:
        rng = random.Random(self.date.toordinal())
        has_channel = self.date >= FIRST_DAY_WITH_CHANNEL
        with self.output().open("w") as export:
            export.write(f"Sales of {self.date:%d.%m.%Y}\nItem;Units;Price;Coupon{';Channel' * has_channel}\n")
            for _ in range(0 if self.date.day == 15 else 40):
                price = f"{rng.randrange(1, 30)},{rng.randrange(100):02}"
                coupon = rng.choice(["", "AUTUMN"]) if self.date.day > 1 else ""
                row = [rng.choice(["pear", "fig", "plum"]), str(rng.randrange(1, 9)), price, coupon]
                export.write(";".join(row + [rng.choice(["shop", "web"])] * has_channel) + "\n")


class LoadSales(mrflow.Job):
    date = luigi.DateParameter()
    root = luigi.Parameter(default="output/lake")

    def requires(self) -> Any:
        return self.clone(Export)

    def output(self) -> mrflow.DatasetTarget:
        table_path = f"{self.root}/sales"
        return mrflow.DatasetTarget(table_path, "parquet", partition_by="day", schema=SCHEMA, replace="partitions")

    def flow(self) -> mrflow.Dataset[dict[str, Any]]:
        types = {"item": str, "units": int, "price": Decimal, "coupon": str | None}
        sales = mrflow.read_csv(self.input(), types=types, defaults={"channel": "shop"})
        return sales.map(lambda sale: sale | {"day": self.date})
