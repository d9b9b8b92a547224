"""Other queries on the TPC-H data, for mrflow and Polars. Q5, Q8 and Q9 here join their largest tables first."""

from datetime import date

import polars as pl
from polars import col

from workflows.tpch_queries import QUERIES as TPCH_QUERIES
from workflows.tpch_queries import REVENUE, is_in_date_range


def join_tables(scan, *joins):
    """Return `lineitem` joined with each of `joins`: a table or its name, the left keys and the right keys."""
    result = scan("lineitem")
    for table, left_on, right_on in joins:
        right = scan(table) if isinstance(table, str) else table
        result = result.join(right, left_on=left_on.split(), right_on=right_on.split(), coalesce=False)
    return result


ORDERS = "orders", "l_orderkey", "o_orderkey"
CUSTOMERS = "customer", "o_custkey", "c_custkey"
SUPPLIERS = "supplier", "l_suppkey", "s_suppkey"
PARTS = "part", "l_partkey", "p_partkey"
NATIONS = "nation", "s_nationkey", "n_nationkey"


def build_q5(scan):
    suppliers = "supplier", "l_suppkey c_nationkey", "s_suppkey s_nationkey"
    return (
        join_tables(scan, ORDERS, CUSTOMERS, suppliers, NATIONS, ("region", "n_regionkey", "r_regionkey"))
        .filter(is_in_date_range("o_orderdate", date(1994, 1, 1), date(1995, 1, 1)), r_name="ASIA")
        .group_by("n_name")
        .agg(revenue=REVENUE.sum())
        .sort("revenue", descending=True)
    )


def build_q8(scan):
    customer_nations = scan("nation").select(key="n_nationkey", region="n_regionkey"), "c_nationkey", "key"
    volume = REVENUE.cast(pl.Float64)
    return (
        join_tables(
            scan, ORDERS, CUSTOMERS, SUPPLIERS, NATIONS, customer_nations, ("region", "region", "r_regionkey"), PARTS
        )
        .filter(is_in_date_range("o_orderdate", date(1995, 1, 1), date(1997, 1, 1)))
        .filter(r_name="AMERICA", p_type="ECONOMY ANODIZED STEEL")
        .group_by(o_year=col("o_orderdate").dt.year())
        .agg(mkt_share=volume.filter(col("n_name") == "BRAZIL").sum() / volume.sum())
        .sort("o_year")
    )


def build_q9(scan):
    supplies = "partsupp", "l_partkey l_suppkey", "ps_partkey ps_suppkey"
    return (
        join_tables(scan, ORDERS, supplies, SUPPLIERS, NATIONS, PARTS)
        .filter(col("p_name").str.contains("green", literal=True))
        .group_by(nation="n_name", o_year=col("o_orderdate").dt.year())
        .agg(sum_profit=(REVENUE - col("ps_supplycost") * col("l_quantity")).sum())
        .sort("nation", "o_year", descending=[False, True])
    )


def build_window(scan):
    price = col("o_totalprice")
    windows = {"rank": price.rank().over("o_custkey"), "share": price / price.sum().over("o_custkey")}
    return scan("orders").select("o_orderkey", **windows)


def build_string_groups(scan):
    return scan("orders").group_by("o_clerk", "o_comment").agg(col("o_totalprice").max(), pl.len())


def build_distinct_counts(scan):
    return scan("orders").group_by("o_clerk").agg(col("o_custkey").n_unique(), pl.len())


def build_small_files(scan):
    return scan("orders").group_by("o_orderpriority").agg(col("o_totalprice").sum())


QUERIES = {
    "q5_worst": build_q5,
    "q8_worst": build_q8,
    "q9_worst": build_q9,
    **{f"q{number}_decimal": TPCH_QUERIES[number] for number in (1, 3, 9)},
    "window": build_window,
    "string_groups": build_string_groups,
    "distinct_counts": build_distinct_counts,
    "small_files": build_small_files,
}
