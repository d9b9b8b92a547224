"""The TPC-H benchmark queries on the Table API.

tpchgen-cli parquet -s 1 --output-dir=tpch
mrflow run --module workflows.tpch Query --number 3 --data tpch
"""

from __future__ import annotations

import luigi

import mrflow
from workflows.tpch_queries import QUERIES


class Query(mrflow.Job):
    number = luigi.IntParameter()
    data = luigi.Parameter(
        description="A directory with lineitem.parquet and the other tables, as files or directories."
    )
    out = luigi.Parameter(default="output/tpch")

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(f"{self.out}/q{self.number}", format="parquet")

    def flow(self) -> mrflow.Table:
        table: mrflow.Table = QUERIES[self.number](lambda name: mrflow.scan_parquet(f"{self.data}/{name}.parquet"))
        return table
