"""The table jobs on mrflow."""

import luigi

import mrflow
from tests.benchmarks.tables.queries import build_query
from workflows import tpch_sql


class MrflowScanner:
    scan_parquet = staticmethod(mrflow.scan_parquet)
    scan_text = staticmethod(mrflow.scan_text)

    @staticmethod
    def scan_csv(path, schema):
        table = mrflow.scan_csv(path, header=False, types=list(schema.values()))
        return table.rename(dict(zip(table.collect_schema(), schema, strict=True)))


class Query(mrflow.Job):
    name = luigi.Parameter()
    inputs = luigi.ListParameter()

    def output(self):
        return mrflow.DatasetTarget("out", format="parquet")

    def flow(self):
        return build_query(self.name, MrflowScanner, self.inputs)


class SqlQuery(Query):
    def flow(self):
        query = tpch_sql.QUERIES[int(self.name[1:])]
        names = [name for name in tpch_sql.TABLE_NAMES if name in query]
        return mrflow.sql(query, **{name: mrflow.scan_parquet(f"{self.inputs[0]}/{name}.parquet") for name in names})
