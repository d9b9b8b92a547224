"""The benchmark jobs as SQL in DuckDB: a native-code baseline that Python UDFs cannot match."""

import sys
from pathlib import Path

import duckdb

from tests.benchmarks.functions import PAGERANK_ITERATIONS

_ITERATION_CTE = """, r{next} AS (SELECT column1 AS page, 0.15 + 0.85 * sum(rank / links) AS rank
    FROM a JOIN r{last} ON column0 = page JOIN degree USING (column0) GROUP BY column1)"""
QUERIES = {
    "word_count": "SELECT word, count(*) FROM (SELECT unnest(string_split(column0, ' ')) AS word FROM a) GROUP BY word",
    "tuple_counts": "SELECT column0, column1, count(*) FROM a GROUP BY ALL",
    "pagerank": "WITH degree AS (SELECT column0, count(*) AS links FROM a GROUP BY ALL), "
    "r0 AS (SELECT column0 AS page, 1::DOUBLE AS rank FROM degree)"
    + "".join(_ITERATION_CTE.format(last=index, next=index + 1) for index in range(PAGERANK_ITERATIONS))
    + f" SELECT page, printf('%.4f', rank) FROM r{PAGERANK_ITERATIONS}",
    "sum_by_key": "SELECT column0, sum(column2) FROM a GROUP BY ALL",
    "group_by_key": "SELECT column0, 1 + count(*) FILTER (gap > 1800) FROM (SELECT column0, "
    "column1 - lag(column1) OVER (PARTITION BY column0 ORDER BY column1) AS gap FROM a) GROUP BY ALL",
    "sort": "SELECT column0 FROM a ORDER BY column0[:16]",
    "join": "SELECT column0, a.column2, b.column1 FROM a JOIN b USING (column0)",
}

if __name__ == "__main__":
    job, output, *inputs = sys.argv[1:]
    Path(output).mkdir()
    connection = duckdb.connect(config={"threads": 2})
    for name, path in zip("ab", inputs, strict=False):
        table = connection.read_csv(path, header=False, sep=",")
        (table.create if job == "pagerank" else table.create_view)(name)
    connection.sql(QUERIES[job]).write_csv(f"{output}/part-0", sep="\t", header=False)
