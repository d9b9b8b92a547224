import shutil
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl

from tests.helpers import read_part_files
from tests.project import INLINE, ROOT

TABLE_PATH = "output/lake/sales"
RANGE_ARGUMENTS = (
    "RangeDaily",
    "--of",
    "LoadSales",
    "--start",
    "2026-11-01",
    "--stop",
    "2026-12-01",
    "--days-back",
    "9999",
)


def compute_expected_total():
    rows = [
        line.split(";") for file in Path("output/lake/exports").iterdir() for line in file.read_text().splitlines()[2:]
    ]
    return sum(Decimal(row[2].replace(",", ".")) for row in rows)


def read_totals():
    """Return the set of price totals that DuckDB, Polars and pandas compute from the table."""
    pattern = f"{TABLE_PATH}/*/*.parquet"
    return {
        duckdb.sql(f"select sum(price) from '{pattern}'").fetchall()[0][0],
        pl.read_parquet(pattern)["price"].sum(),
        pd.read_parquet(TABLE_PATH)["price"].sum(),
    }


def test_thirty_daily_loads_share_one_table(project):
    shutil.copy(ROOT / "workflows/lake.py", "jobs.py")
    project.edit_file("jobs.py", ', "channel": str}', "}")
    project.edit_file("jobs.py", 'defaults={"channel": "shop"}', "columns=list(types)")
    project.run_mrflow("run", *RANGE_ARGUMENTS, "--workers", 2)
    before = read_part_files(TABLE_PATH)
    assert read_totals() == {compute_expected_total()} and len(before) == 29

    with open("output/lake/exports/2026-11-03.csv", "a") as export_file:
        export_file.write("fig;1;0,49;\n")
    project.run_mrflow("run", *RANGE_ARGUMENTS, "--workers", 2, *INLINE)
    changed = [name for name, data in read_part_files(TABLE_PATH).items() if before[name] != data]
    assert read_totals() == {compute_expected_total()} and [name.split("/")[0] for name in changed] == [
        "day=2026-11-03"
    ]

    shutil.copy(ROOT / "workflows/lake.py", "jobs.py")
    project.run_mrflow("run", *RANGE_ARGUMENTS, "--workers", 2, *INLINE)
    assert read_totals() == {compute_expected_total()} and set(pd.read_parquet(TABLE_PATH)["channel"]) == {
        "shop",
        "web",
    }
