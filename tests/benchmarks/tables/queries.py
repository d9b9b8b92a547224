"""The jobs as Polars queries, for mrflow and for Polars itself."""

import polars as pl

from tests.benchmarks.tables import other_queries, time_series
from workflows.tpch_queries import QUERIES


def build_query(job, scanner, inputs):
    """Return the query for `job` over `inputs`. `scanner` provides `scan_parquet`, `scan_text` and `scan_csv`."""
    if job.startswith("q") or job in other_queries.QUERIES | time_series.QUERIES:
        build = (other_queries.QUERIES | time_series.QUERIES).get(job) or QUERIES[int(job[1:])]
        return build(lambda name: scanner.scan_parquet(f"{inputs[0]}/{name}.parquet"))
    if job == "word_count":
        words = scanner.scan_text(inputs[0]).select(word=pl.col("line").str.split(" ")).explode("word")
        return words.group_by("word").len()
    if job == "sort":
        return scanner.scan_text(inputs[0]).sort("line")
    events = scanner.scan_csv(inputs[0], {"user": pl.String, "time": pl.Int64, "cents": pl.Int64})
    if job == "sum_by_key":
        return events.group_by("user").agg(pl.col("cents").sum())
    users = scanner.scan_csv(inputs[1], {"user": pl.String, "country": pl.String})
    return events.join(users, on="user").select("user", "cents", "country")
