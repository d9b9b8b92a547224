"""The 22 queries of TPC-H, with the parameters that its specification defines for validation.

Each query builder takes `scan`, a function that maps a table name to a `mrflow.Table` or a `polars.LazyFrame`.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import date
from typing import Any

import polars as pl
from polars import col

TableScanner = Callable[[str], Any]

REVENUE = col("l_extendedprice") * (1 - col("l_discount"))


def is_in_date_range(column: str, start: date, end: date) -> pl.Expr:
    """Return a predicate for `start` <= `column` < `end`."""
    return col(column).is_between(start, end, closed="left")


def scan_nations_in_region(scan: TableScanner, region: str) -> Any:
    return scan("nation").join(
        scan("region").filter(col("r_name") == region), left_on="n_regionkey", right_on="r_regionkey"
    )


def scan_suppliers_in_nation(scan: TableScanner, nation: str) -> Any:
    return scan("supplier").join(
        scan("nation").filter(col("n_name") == nation), left_on="s_nationkey", right_on="n_nationkey"
    )


def build_q1(scan: TableScanner) -> Any:
    """Build the pricing summary query."""
    return (
        scan("lineitem")
        .filter(col("l_shipdate") <= date(1998, 9, 2))
        .group_by("l_returnflag", "l_linestatus")
        .agg(
            sum_qty=col("l_quantity").sum(),
            sum_base_price=col("l_extendedprice").sum(),
            sum_disc_price=REVENUE.sum(),
            sum_charge=(REVENUE * (1 + col("l_tax"))).sum(),
            avg_qty=col("l_quantity").mean(),
            avg_price=col("l_extendedprice").mean(),
            avg_disc=col("l_discount").mean(),
            count_order=pl.len(),
        )
        .sort("l_returnflag", "l_linestatus")
    )


def build_q2(scan: TableScanner) -> Any:
    """Build the minimum cost supplier query."""
    parts = scan("part").filter(col("p_size") == 15, col("p_type").str.ends_with("BRASS"))
    suppliers = scan("supplier").join(
        scan_nations_in_region(scan, "EUROPE"), left_on="s_nationkey", right_on="n_nationkey"
    )
    return (
        parts.join(scan("partsupp"), left_on="p_partkey", right_on="ps_partkey")
        .join(suppliers, left_on="ps_suppkey", right_on="s_suppkey")
        .filter(col("ps_supplycost") == col("ps_supplycost").min().over("p_partkey"))
        .select("s_acctbal", "s_name", "n_name", "p_partkey", "p_mfgr", "s_address", "s_phone", "s_comment")
        .sort("s_acctbal", "n_name", "s_name", "p_partkey", descending=[True, False, False, False])
        .head(100)
    )


def build_q3(scan: TableScanner) -> Any:
    """Build the shipping priority query."""
    cutoff_date = date(1995, 3, 15)
    return (
        scan("customer")
        .filter(col("c_mktsegment") == "BUILDING")
        .join(scan("orders").filter(col("o_orderdate") < cutoff_date), left_on="c_custkey", right_on="o_custkey")
        .join(scan("lineitem").filter(col("l_shipdate") > cutoff_date), left_on="o_orderkey", right_on="l_orderkey")
        .group_by("o_orderkey", "o_orderdate", "o_shippriority")
        .agg(revenue=REVENUE.sum())
        .select(col("o_orderkey").alias("l_orderkey"), "revenue", "o_orderdate", "o_shippriority")
        .sort("revenue", "o_orderdate", descending=[True, False])
        .head(10)
    )


def build_q4(scan: TableScanner) -> Any:
    """Build the order priority checking query."""
    late_items = scan("lineitem").filter(col("l_commitdate") < col("l_receiptdate"))
    return (
        scan("orders")
        .filter(is_in_date_range("o_orderdate", date(1993, 7, 1), date(1993, 10, 1)))
        .join(late_items, left_on="o_orderkey", right_on="l_orderkey", how="semi")
        .group_by("o_orderpriority")
        .len("order_count")
        .sort("o_orderpriority")
    )


def build_q5(scan: TableScanner) -> Any:
    """Build the local supplier volume query."""
    orders = scan("orders").filter(is_in_date_range("o_orderdate", date(1994, 1, 1), date(1995, 1, 1)))
    return (
        scan_nations_in_region(scan, "ASIA")
        .join(scan("customer"), left_on="n_nationkey", right_on="c_nationkey")
        .join(orders, left_on="c_custkey", right_on="o_custkey")
        .join(scan("lineitem"), left_on="o_orderkey", right_on="l_orderkey")
        .join(scan("supplier"), left_on=["l_suppkey", "n_nationkey"], right_on=["s_suppkey", "s_nationkey"])
        .group_by("n_name")
        .agg(revenue=REVENUE.sum())
        .sort("revenue", descending=True)
    )


def build_q6(scan: TableScanner) -> Any:
    """Build the forecasting revenue change query."""
    return (
        scan("lineitem")
        .filter(
            is_in_date_range("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)),
            col("l_discount").is_between(0.05, 0.07),
            col("l_quantity") < 24,
        )
        .select(revenue=(col("l_extendedprice") * col("l_discount")).sum())
    )


def build_q7(scan: TableScanner) -> Any:
    """Build the volume shipping query."""
    nations = scan("nation").filter(col("n_name").is_in(["FRANCE", "GERMANY"]))
    suppliers = scan("supplier").join(nations, left_on="s_nationkey", right_on="n_nationkey")
    customers = scan("customer").join(nations, left_on="c_nationkey", right_on="n_nationkey")
    orders = scan("orders").join(
        customers.select("c_custkey", cust_nation="n_name"), left_on="o_custkey", right_on="c_custkey"
    )
    return (
        scan("lineitem")
        .filter(is_in_date_range("l_shipdate", date(1995, 1, 1), date(1997, 1, 1)))
        .join(suppliers.select("s_suppkey", supp_nation="n_name"), left_on="l_suppkey", right_on="s_suppkey")
        .join(orders, left_on="l_orderkey", right_on="o_orderkey")
        .filter(col("supp_nation") != col("cust_nation"))
        .group_by("supp_nation", "cust_nation", l_year=col("l_shipdate").dt.year())
        .agg(revenue=REVENUE.sum())
        .sort("supp_nation", "cust_nation", "l_year")
    )


def build_q8(scan: TableScanner) -> Any:
    """Build the national market share query."""
    customers = scan("customer").join(
        scan_nations_in_region(scan, "AMERICA"), left_on="c_nationkey", right_on="n_nationkey", how="semi"
    )
    orders = (
        scan("orders")
        .filter(is_in_date_range("o_orderdate", date(1995, 1, 1), date(1997, 1, 1)))
        .join(customers, left_on="o_custkey", right_on="c_custkey")
    )
    volume = REVENUE.cast(pl.Float64)
    return (
        scan("part")
        .filter(col("p_type") == "ECONOMY ANODIZED STEEL")
        .join(scan("lineitem"), left_on="p_partkey", right_on="l_partkey")
        .join(orders, left_on="l_orderkey", right_on="o_orderkey")
        .join(scan("supplier"), left_on="l_suppkey", right_on="s_suppkey")
        .join(scan("nation"), left_on="s_nationkey", right_on="n_nationkey")
        .group_by(o_year=col("o_orderdate").dt.year())
        .agg(mkt_share=volume.filter(col("n_name") == "BRAZIL").sum() / volume.sum())
        .sort("o_year")
    )


def build_q9(scan: TableScanner) -> Any:
    """Build the product type profit query."""
    suppliers = scan("supplier").join(scan("nation"), left_on="s_nationkey", right_on="n_nationkey")
    return (
        scan("part")
        .filter(col("p_name").str.contains("green", literal=True))
        .join(scan("partsupp"), left_on="p_partkey", right_on="ps_partkey")
        .join(suppliers, left_on="ps_suppkey", right_on="s_suppkey")
        .join(scan("lineitem"), left_on=["p_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .join(scan("orders"), left_on="l_orderkey", right_on="o_orderkey")
        .group_by(nation="n_name", o_year=col("o_orderdate").dt.year())
        .agg(sum_profit=(REVENUE - col("ps_supplycost") * col("l_quantity")).sum())
        .sort("nation", "o_year", descending=[False, True])
    )


def build_q10(scan: TableScanner) -> Any:
    """Build the returned items query."""
    return (
        scan("orders")
        .filter(is_in_date_range("o_orderdate", date(1993, 10, 1), date(1994, 1, 1)))
        .join(scan("lineitem").filter(col("l_returnflag") == "R"), left_on="o_orderkey", right_on="l_orderkey")
        .group_by(c_custkey="o_custkey")
        .agg(revenue=REVENUE.sum())
        .join(scan("customer"), on="c_custkey")
        .join(scan("nation"), left_on="c_nationkey", right_on="n_nationkey")
        .select("c_custkey", "c_name", "revenue", "c_acctbal", "n_name", "c_address", "c_phone", "c_comment")
        .sort("revenue", descending=True)
        .head(20)
    )


def build_q11(scan: TableScanner) -> Any:
    """Build the important stock query."""
    value = col("value").cast(pl.Float64)
    return (
        scan("partsupp")
        .join(scan_suppliers_in_nation(scan, "GERMANY"), left_on="ps_suppkey", right_on="s_suppkey")
        .group_by("ps_partkey")
        .agg(value=(col("ps_supplycost") * col("ps_availqty")).sum())
        .filter(value > value.sum() * 0.0001)
        .sort("value", "ps_partkey", descending=[True, False])
    )


def build_q12(scan: TableScanner) -> Any:
    """Build the shipping modes and order priority query."""
    is_high_priority = col("o_orderpriority").is_in(["1-URGENT", "2-HIGH"])
    return (
        scan("orders")
        .join(scan("lineitem"), left_on="o_orderkey", right_on="l_orderkey")
        .filter(
            col("l_shipmode").is_in(["MAIL", "SHIP"]),
            col("l_commitdate") < col("l_receiptdate"),
            col("l_shipdate") < col("l_commitdate"),
            is_in_date_range("l_receiptdate", date(1994, 1, 1), date(1995, 1, 1)),
        )
        .group_by("l_shipmode")
        .agg(high_line_count=is_high_priority.sum(), low_line_count=(~is_high_priority).sum())
        .sort("l_shipmode")
    )


def build_q13(scan: TableScanner) -> Any:
    """Build the customer distribution query."""
    orders = scan("orders").filter(~col("o_comment").str.contains("special.*requests"))
    return (
        scan("customer")
        .join(orders, left_on="c_custkey", right_on="o_custkey", how="left")
        .group_by("c_custkey")
        .agg(c_count=col("o_orderkey").count())
        .group_by("c_count")
        .len("custdist")
        .sort("custdist", "c_count", descending=True)
    )


def build_q14(scan: TableScanner) -> Any:
    """Build the promotion effect query."""
    revenue = REVENUE.cast(pl.Float64)
    return (
        scan("lineitem")
        .filter(is_in_date_range("l_shipdate", date(1995, 9, 1), date(1995, 10, 1)))
        .join(scan("part"), left_on="l_partkey", right_on="p_partkey")
        .select(promo_revenue=100 * revenue.filter(col("p_type").str.starts_with("PROMO")).sum() / revenue.sum())
    )


def build_q15(scan: TableScanner) -> Any:
    """Build the top supplier query."""
    return (
        scan("lineitem")
        .filter(is_in_date_range("l_shipdate", date(1996, 1, 1), date(1996, 4, 1)))
        .group_by(s_suppkey="l_suppkey")
        .agg(total_revenue=REVENUE.sum())
        .filter(col("total_revenue") == col("total_revenue").max())
        .join(scan("supplier"), on="s_suppkey")
        .select("s_suppkey", "s_name", "s_address", "s_phone", "total_revenue")
        .sort("s_suppkey")
    )


def build_q16(scan: TableScanner) -> Any:
    """Build the parts and suppliers query."""
    suppliers_with_complaints = scan("supplier").filter(col("s_comment").str.contains("Customer.*Complaints"))
    return (
        scan("part")
        .filter(
            col("p_brand") != "Brand#45",
            ~col("p_type").str.starts_with("MEDIUM POLISHED"),
            col("p_size").is_in([49, 14, 23, 45, 19, 3, 36, 9]),
        )
        .join(scan("partsupp"), left_on="p_partkey", right_on="ps_partkey")
        .join(suppliers_with_complaints, left_on="ps_suppkey", right_on="s_suppkey", how="anti")
        .group_by("p_brand", "p_type", "p_size")
        .agg(supplier_cnt=col("ps_suppkey").n_unique())
        .sort("supplier_cnt", "p_brand", "p_type", "p_size", descending=[True, False, False, False])
    )


def build_q17(scan: TableScanner) -> Any:
    """Build the revenue of small orders query."""
    quantity = col("l_quantity").cast(pl.Float64)
    return (
        scan("part")
        .filter(col("p_brand") == "Brand#23", col("p_container") == "MED BOX")
        .join(scan("lineitem"), left_on="p_partkey", right_on="l_partkey")
        .filter(quantity < 0.2 * quantity.mean().over("p_partkey"))
        .select(avg_yearly=col("l_extendedprice").sum().cast(pl.Float64) / 7)
    )


def build_q18(scan: TableScanner) -> Any:
    """Build the large volume customers query."""
    large_orders = (
        scan("lineitem").group_by("l_orderkey").agg(sum_qty=col("l_quantity").sum()).filter(col("sum_qty") > 300)
    )
    return (
        scan("orders")
        .join(large_orders, left_on="o_orderkey", right_on="l_orderkey")
        .join(scan("customer"), left_on="o_custkey", right_on="c_custkey")
        .select("c_name", col("o_custkey").alias("c_custkey"), "o_orderkey", "o_orderdate", "o_totalprice", "sum_qty")
        .sort("o_totalprice", "o_orderdate", descending=[True, False])
        .head(100)
    )


def build_q19(scan: TableScanner) -> Any:
    """Build the discounted revenue query."""

    def build_part_predicate(
        brand: str, container_size: str, containers: str, min_quantity: int, max_size: int
    ) -> pl.Expr:
        return (
            (col("p_brand") == brand)
            & col("p_container").is_in([f"{container_size} {container}" for container in containers.split()])
            & col("l_quantity").is_between(min_quantity, min_quantity + 10)
            & col("p_size").is_between(1, max_size)
        )

    return (
        scan("lineitem")
        .filter(col("l_shipmode").is_in(["AIR", "AIR REG"]), col("l_shipinstruct") == "DELIVER IN PERSON")
        .join(scan("part"), left_on="l_partkey", right_on="p_partkey")
        .filter(
            build_part_predicate("Brand#12", "SM", "CASE BOX PACK PKG", 1, 5)
            | build_part_predicate("Brand#23", "MED", "BAG BOX PKG PACK", 10, 10)
            | build_part_predicate("Brand#34", "LG", "CASE BOX PACK PKG", 20, 15)
        )
        .select(revenue=REVENUE.sum())
    )


def build_q20(scan: TableScanner) -> Any:
    """Build the potential part promotion query."""
    shipped_quantities = (
        scan("lineitem")
        .filter(is_in_date_range("l_shipdate", date(1994, 1, 1), date(1995, 1, 1)))
        .group_by("l_partkey", "l_suppkey")
        .agg(shipped=col("l_quantity").sum())
    )
    forest_parts = scan("part").filter(col("p_name").str.starts_with("forest"))
    excess_stock = (
        scan("partsupp")
        .join(forest_parts, left_on="ps_partkey", right_on="p_partkey", how="semi")
        .join(shipped_quantities, left_on=["ps_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .filter(2 * col("ps_availqty") > col("shipped"))
    )
    return (
        scan_suppliers_in_nation(scan, "CANADA")
        .join(excess_stock, left_on="s_suppkey", right_on="ps_suppkey", how="semi")
        .select("s_name", "s_address")
        .sort("s_name")
    )


def build_q21(scan: TableScanner) -> Any:
    """Build the "suppliers who kept orders waiting" query.

    An order qualifies if it has several suppliers and all its late line items are from one of them.
    """
    supplier, is_late = col("l_suppkey"), col("l_receiptdate") > col("l_commitdate")
    late_supplier = pl.when(is_late).then(supplier)
    return (
        scan("lineitem")
        .group_by("l_orderkey")
        .agg(
            has_several=supplier.min() != supplier.max(),
            first_late=late_supplier.min(),
            last_late=late_supplier.max(),
            late_lines=is_late.sum(),
        )
        .filter("has_several", col("first_late") == col("last_late"))
        .join(scan_suppliers_in_nation(scan, "SAUDI ARABIA"), left_on="first_late", right_on="s_suppkey")
        .join(scan("orders").filter(col("o_orderstatus") == "F"), left_on="l_orderkey", right_on="o_orderkey")
        .group_by("s_name")
        .agg(numwait=col("late_lines").sum())
        .sort("numwait", "s_name", descending=[True, False])
        .head(100)
    )


def build_q22(scan: TableScanner) -> Any:
    """Build the global sales opportunity query."""
    balance = col("c_acctbal").cast(pl.Float64)
    return (
        scan("customer")
        .with_columns(cntrycode=col("c_phone").str.slice(0, 2))
        .filter(col("cntrycode").is_in(["13", "31", "23", "29", "30", "18", "17"]))
        .filter(balance > balance.filter(balance > 0).mean())
        .join(scan("orders"), left_on="c_custkey", right_on="o_custkey", how="anti")
        .group_by("cntrycode")
        .agg(numcust=pl.len(), totacctbal=col("c_acctbal").sum())
        .sort("cntrycode")
    )


_QUERY_BUILDERS = [
    build_q1,
    build_q2,
    build_q3,
    build_q4,
    build_q5,
    build_q6,
    build_q7,
    build_q8,
    build_q9,
    build_q10,
    build_q11,
    build_q12,
    build_q13,
    build_q14,
    build_q15,
    build_q16,
    build_q17,
    build_q18,
    build_q19,
    build_q20,
    build_q21,
    build_q22,
]
QUERIES = dict(enumerate(_QUERY_BUILDERS, start=1))
