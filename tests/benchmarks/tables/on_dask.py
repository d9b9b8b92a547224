"""The table jobs on Dask DataFrame, on a local cluster of two processes."""

import sys
from datetime import date
from functools import partial

import dask.dataframe as dd
from distributed import Client


def read_lines(path):
    return dd.read_csv(path, header=None, names=["line"], blocksize="32MB", keep_default_na=False)


def read_events(path):
    return dd.read_csv(path, header=None, names=["user", "time", "cents"], blocksize="32MB")


def count_words(path):
    return (
        read_lines(path)
        .line.str.split(" ")
        .explode()
        .astype("string[pyarrow]")
        .value_counts(sort=False)
        .to_frame()
        .reset_index()
    )


def sum_by_key(path):
    return read_events(path).groupby("user").cents.sum().reset_index()


def join_users(path, users_path):
    users = dd.read_csv(users_path, header=None, names=["user", "country"])
    return read_events(path).merge(users, on="user")[["user", "cents", "country"]]


def sort_lines(path):
    return read_lines(path).sort_values("line")


def add_revenue(items):
    return items.assign(revenue=items.l_extendedprice * (1 - items.l_discount))


def run_q1(scan_table):
    items = add_revenue(scan_table("lineitem", ("l_shipdate", "<=", date(1998, 9, 2))))
    items = items.assign(charge=items.revenue * (1 + items.l_tax))
    sums = {name: (name, "sum") for name in ["l_quantity", "l_extendedprice", "revenue", "charge"]}
    means = {f"mean_{name}": (name, "mean") for name in ["l_quantity", "l_extendedprice", "l_discount"]}
    groups = items.groupby(["l_returnflag", "l_linestatus"]).agg(**sums, **means, count=("l_quantity", "count"))
    return groups.reset_index().compute().sort_values(["l_returnflag", "l_linestatus"])


def run_q3(scan_table):
    day = date(1995, 3, 15)
    customers = scan_table("customer", ("c_mktsegment", "==", "BUILDING"))
    orders = customers.merge(scan_table("orders", ("o_orderdate", "<", day)), left_on="c_custkey", right_on="o_custkey")
    items = orders.merge(scan_table("lineitem", ("l_shipdate", ">", day)), left_on="o_orderkey", right_on="l_orderkey")
    groups = add_revenue(items).groupby(["o_orderkey", "o_orderdate", "o_shippriority"]).revenue.sum().reset_index()
    return groups.nlargest(10, "revenue").compute()[["o_orderkey", "revenue", "o_orderdate", "o_shippriority"]]


def run_q5(scan_table):
    orders = scan_table("orders", ("o_orderdate", ">=", date(1994, 1, 1)), ("o_orderdate", "<", date(1995, 1, 1)))
    items = (
        scan_table("nation")
        .merge(scan_table("region", ("r_name", "==", "ASIA")), left_on="n_regionkey", right_on="r_regionkey")
        .merge(scan_table("customer"), left_on="n_nationkey", right_on="c_nationkey")
        .merge(orders, left_on="c_custkey", right_on="o_custkey")
        .merge(scan_table("lineitem"), left_on="o_orderkey", right_on="l_orderkey")
        .merge(scan_table("supplier"), left_on=["l_suppkey", "n_nationkey"], right_on=["s_suppkey", "s_nationkey"])
    )
    groups = add_revenue(items).groupby("n_name").revenue.sum().reset_index()
    return groups.compute().sort_values("revenue", ascending=False)


def run_q9(scan_table):
    parts = scan_table("part")
    suppliers = scan_table("supplier").merge(scan_table("nation"), left_on="s_nationkey", right_on="n_nationkey")
    items = add_revenue(
        parts[parts.p_name.str.contains("green", regex=False)]
        .merge(scan_table("partsupp"), left_on="p_partkey", right_on="ps_partkey")
        .merge(suppliers, left_on="ps_suppkey", right_on="s_suppkey")
        .merge(scan_table("lineitem"), left_on=["p_partkey", "ps_suppkey"], right_on=["l_partkey", "l_suppkey"])
        .merge(scan_table("orders"), left_on="l_orderkey", right_on="o_orderkey")
    )
    items = items.assign(year=items.o_orderdate.dt.year, profit=items.revenue - items.ps_supplycost * items.l_quantity)
    groups = items.groupby(["n_name", "year"]).profit.sum().reset_index()
    return groups.compute().sort_values(["n_name", "year"], ascending=[True, False])


def run_q13(scan_table):
    orders = scan_table("orders")
    orders = orders[~orders.o_comment.str.contains("special.*requests")]
    joined = scan_table("customer").merge(orders, left_on="c_custkey", right_on="o_custkey", how="left")
    counts = joined.groupby("c_custkey").o_orderkey.count().value_counts(sort=False).compute().reset_index()
    return counts.sort_values(["count", "o_orderkey"], ascending=False)


def run_q18(scan_table):
    sums = scan_table("lineitem").groupby("l_orderkey").l_quantity.sum().reset_index()
    orders = scan_table("orders").merge(sums[sums.l_quantity > 300], left_on="o_orderkey", right_on="l_orderkey")
    orders = orders.merge(scan_table("customer"), left_on="o_custkey", right_on="c_custkey")
    result = orders[["c_name", "c_custkey", "o_orderkey", "o_orderdate", "o_totalprice", "l_quantity"]].compute()
    return result.sort_values(["o_totalprice", "o_orderdate"], ascending=[False, True]).head(100)


def run_q21(scan_table):
    items = scan_table("lineitem")
    items = items.assign(late=items.l_suppkey.where(items.l_receiptdate > items.l_commitdate))
    extremes = {f"{function}_{name}": (name, function) for name in ["l_suppkey", "late"] for function in ["min", "max"]}
    orders = items.groupby("l_orderkey").agg(**extremes, lines=("late", "count")).reset_index()
    orders = orders[(orders.min_l_suppkey != orders.max_l_suppkey) & (orders.min_late == orders.max_late)]
    nation = scan_table("nation", ("n_name", "==", "SAUDI ARABIA"))
    suppliers = scan_table("supplier").merge(nation, left_on="s_nationkey", right_on="n_nationkey")
    orders = orders.assign(s_suppkey=orders.min_late.astype("int64")).merge(suppliers, on="s_suppkey")
    orders = orders.merge(
        scan_table("orders", ("o_orderstatus", "==", "F")), left_on="l_orderkey", right_on="o_orderkey"
    )
    groups = orders.groupby("s_name").lines.sum().reset_index().compute()
    return groups.sort_values(["lines", "s_name"], ascending=[False, True]).head(100)


def read_time_series(directory, name):
    return dd.read_parquet(f"{directory}/{name}.parquet", index="time", calculate_divisions=True)


def join_as_of(right, directory):
    tables = read_time_series(directory, "trades"), read_time_series(directory, right)
    return dd.merge_asof(*tables, left_index=True, right_index=True, by="symbol").reset_index()


def aggregate_windows(directory):
    trades = dd.read_parquet(f"{directory}/trades.parquet")
    windows = trades.assign(time=trades.time.dt.floor("1h")).groupby(["symbol", "time"], sort=True)
    return windows.agg(high=("price", "max"), total=("price", "sum"), trades=("price", "count")).reset_index()


def sum_cumulatively(directory):
    trades = dd.read_parquet(f"{directory}/trades.parquet")
    return trades.assign(total=trades.price.cumsum())


JOBS = {
    "asof_join": partial(join_as_of, "quotes"),
    "asof_join_small": partial(join_as_of, "rates"),
    "dynamic_window": aggregate_windows,
    "cumulative_sum": sum_cumulatively,
    "word_count": count_words,
    "sum_by_key": sum_by_key,
    "join": join_users,
    "skewed_join": join_users,
    "sort": sort_lines,
    "q1": run_q1,
    "q3": run_q3,
    "q5": run_q5,
    "q9": run_q9,
    "q13": run_q13,
    "q18": run_q18,
    "q21": run_q21,
}


def main(job, output, *inputs):
    def scan_table(name, *filters):
        path = f"{inputs[0]}/{name}.parquet"
        return dd.read_parquet(path, filters=list(filters) or None, arrow_to_pandas={"date_as_object": False})

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        result = dd.from_pandas(JOBS[job](scan_table), 1, sort=False) if job[0] == "q" else JOBS[job](*inputs)
        result.to_parquet(output, write_index=False, name_function="part-{:05}.parquet".format)


if __name__ == "__main__":
    main(*sys.argv[1:])
