"""Random queries over edge-case data, compared with Polars in values and dtypes."""

import datetime as dt
import random

import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import mrflow

SCHEMA = {"id": pl.Int64, "k": pl.Int64, "s": pl.String, "x": pl.Float64, "d": pl.Date}
KEYS = [["k"], ["s"], ["x"], ["d"], ["k", "s"], ["s", "x"]]
INTERPOLATIONS = ["nearest", "higher", "lower", "midpoint", "linear", "equiprobable"]


def make_random_frame(rng, row_counts=(0, 1, 7, 200, 1500)):
    """Return a frame with a unique `id`. Other columns have nulls, NaN, signed zeros and, in half the frames, skew."""
    row_count, hot_key_fraction = rng.choice(row_counts), rng.choice([0, 0.6])

    def make_column(make_value):
        hot_value = make_value()
        return [
            None if rng.random() < 0.1 else hot_value if rng.random() < hot_key_fraction else make_value()
            for _ in range(row_count)
        ]

    columns = {
        "id": rng.sample(range(row_count), row_count),
        "k": make_column(lambda: rng.randint(-3, 300)),
        "s": make_column(lambda: rng.choice(["", "é", "a b", "a long string, past twelve bytes"]) * rng.randint(1, 9)),
        "x": make_column(lambda: rng.choice([float("nan"), 0.0, -0.0, rng.randint(-50, 50) / 4])),
        "d": make_column(lambda: dt.date(1969, 12, 1) + dt.timedelta(rng.randint(0, 90))),
    }
    return pl.DataFrame(columns, SCHEMA)


def choose_schema_preserving_operation(rng):
    """Return a random operation that preserves the columns and whose row order Polars guarantees."""
    keys, descending, count = rng.choice(KEYS), rng.random() < 0.5, rng.choice([0, 3, 150])
    keep = rng.choice(["first", "last", "none"])
    return rng.choice(
        [
            lambda table: table.filter(col("k") > count),
            lambda table: table.filter(col("x").is_not_nan() & (col("s") != "")),
            lambda table: table.filter(col("k") >= col("k").mean()),
            lambda table: table.filter(pl.len().over(keys) > 1),
            lambda table: table.with_columns(k=col("k") % 7, x=col("x") * 2),
            lambda table: table.with_columns(k=col("k") - col("k").min()),
            lambda table: table.with_columns(k=col("id").cum_sum().over(keys)),
            lambda table: table.with_columns(k=col("id").rank().over(keys).cast(pl.Int64) + col("k").max()),
            lambda table: table.with_columns(col("k").shift(1), col("s").forward_fill()),
            lambda table: table.with_columns(col(pl.Int64).exclude("id").abs()),
            lambda table: table.rename({"k": "id", "id": "k"}).filter(col("k") % 2 == 0).rename({"k": "id", "id": "k"}),
            lambda table: table.drop_nulls(keys),
            lambda table: table.fill_null(0),
            lambda table: table.head(count * 4),
            lambda table: table.sort(keys, descending=descending, nulls_last=count > 0, maintain_order=True),
            lambda table: table.sort([*keys, "id"], descending=[descending] * len(keys) + [True]).head(count),
            lambda table: table.unique(keys, keep=keep, maintain_order=True),
            lambda table: table.group_by(keys, maintain_order=True).agg(pl.all().last()).select(list(SCHEMA)),
        ]
    )


def choose_final_operation(rng):
    """Return a random operation on two tables, and whether Polars guarantees its row order."""
    keys, nulls_equal = rng.choice(KEYS), rng.random() < 0.5
    how = rng.choice(["inner", "left", "right", "full", "semi", "anti"])
    options = {"how": how, "nulls_equal": nulls_equal, "coalesce": rng.choice([None, True, False])}
    value = col("id") / 4
    decomposable = [pl.len(), col("id").sum(), value.mean().alias("mean"), value.std().alias("std")]
    decomposable += [col("s").max().alias("max"), col("x").sum().alias("sum"), col("d").first().alias("first")]
    decomposable += [(col("k").count() / pl.len()).alias("share"), col("x").min().alias("min")]
    non_decomposable = [
        col("id").median().alias("median"),
        col("k").n_unique().alias("distinct"),
        col("x").n_unique().alias("distinct floats"),
        col("x").quantile(rng.choice([0, 0.3, 0.5, 1]), rng.choice(INTERPOLATIONS)).alias("quantile"),
        (col("id") - col("id").median()).abs().max().alias("deviation"),
    ]
    aggregations = rng.sample(decomposable, 3) + rng.sample(non_decomposable, rng.randint(0, 2))

    def union_tables(first, second):
        return first.union(second) if isinstance(first, mrflow.Table) else pl.concat([first, second])

    return rng.choice(
        [
            (lambda left, right: left, True),
            (lambda left, right: union_tables(left, right.select(left.collect_schema().names())), True),
            (lambda left, right: left.select(aggregations), True),
            (lambda left, right: left.select(col("s").str.split(" ").explode()), True),
            (lambda left, right: left.with_columns(col("s").str.split(" ")).explode("s"), True),
            (lambda left, right: left.unpivot(["k", "x"], index="id"), True),
            (lambda left, right: left.group_by(keys).agg(aggregations), False),
            (lambda left, right: left.group_by(keys).agg([*aggregations, col("s").alias("all")]), False),
            (lambda left, right: left.group_by(rest=col("k") % 3).agg(aggregations).filter(col("rest") > 0), False),
            (lambda left, right: left.select(keys).unique(), False),
            (lambda left, right: left.join(right.head(120), on=keys, **options), False),
            (lambda left, right: left.join(right, on=["id", *keys], **options), False),
            (lambda left, right: left.join(right, left_on="k", right_on="id", **options).filter(col("x") > 0), False),
            (
                lambda left, right: left.join(right.cast({"id": pl.Int32}), on="id", **options).group_by("id").len(),
                False,
            ),
            (lambda left, right: left.join(left.group_by(keys).len(), on=keys, **options), False),
            (lambda left, right: left.join(right.head(3), how="cross"), False),
        ]
    )


def choose_namespace_expression(rng):
    """Return a random expression from the `list`, `struct`, `cat` or `dt` namespace."""
    words, numbers = col("s").str.split(" "), pl.concat_list("k", "id", col("k") % 5)
    point, category = pl.struct("k", "s"), col("s").cast(pl.Categorical)
    time = (col("d").cast(pl.Datetime("ns")) + pl.duration(nanoseconds=col("k"), time_unit="ns")).dt.replace_time_zone(
        "UTC"
    )
    namespaces = [
        [
            words.list.len(),
            words.list.get(1, null_on_oob=True),
            words.list.unique(maintain_order=True).list.join("-"),
            numbers.list.sort(nulls_last=True),
            numbers.list.sum() - col("id").max(),
            numbers.list.eval(pl.element() * pl.len()).list.max() + pl.len(),
            numbers.list.eval(pl.element() - pl.element().min()),
            numbers.list.contains(col("k").max()),
        ],
        [
            point.struct.field("k"),
            point.struct.rename_fields(["s", "k"]),
            point.struct.json_encode(),
            point.struct.with_fields(pl.field("k") + col("id").max()),
            point.struct.with_fields(pl.field("k") - pl.field("k").min()).struct.field("k"),
            pl.struct(col("k").min(), "id", pl.len()),
        ],
        [
            category,
            category.cat.len_bytes(),
            category.cat.len_chars().max() - category.cat.len_chars(),
            category.cat.starts_with("a"),
            category.cat.ends_with("b"),
            category.cat.slice(1, 3),
        ],
        [
            time,
            time.dt.nanosecond(),
            time.dt.convert_time_zone("Asia/Kolkata").dt.truncate("1d"),
            (time - time.min()).dt.total_nanoseconds(),
            col("d").dt.offset_by("1mo").dt.month_end(),
            col("d").dt.strftime("%G-%V"),
            col("d").max().dt.weekday() + col("d").dt.week(),
        ],
    ]
    return rng.choice(rng.choice(namespaces))


def summarize_cogroup(key, left, right):
    return pl.DataFrame(
        {"left_sum": [left["id"].sum()], "right_sum": [right["id"].sum()], "rows": [len(left) + len(right)]}
    )


def cogroup_tables(left, right, keys):
    """Return `summarize_cogroup` for each key. Polars has no cogroup, so it aggregates the union of both sides."""
    if isinstance(left, mrflow.Table):
        return left.cogroup(right, on=keys).map_groups(
            summarize_cogroup, {"left_sum": int, "right_sum": int, "rows": int}
        )
    sides = [left.select(*keys, left_sum="id"), right.select(*keys, right_sum="id")]
    groups = pl.concat(sides, how="diagonal").group_by(keys)
    return groups.agg(col("left_sum", "right_sum").sum(), rows=pl.len().cast(pl.Int64)).drop(keys)


def choose_namespace_operation(rng):
    """Like `choose_final_operation`, but the operation uses a namespace expression, or cogroups the tables."""
    value, keys = choose_namespace_expression(rng).alias("value"), rng.choice(KEYS)
    return rng.choice(
        [
            (lambda left, right: left.with_columns(value), True),
            (lambda left, right: left.filter(value.is_not_null()).select("id", value), True),
            (lambda left, right: left.with_columns(value).unique("value", keep="first", maintain_order=True), True),
            (lambda left, right: left.group_by(keys, maintain_order=True).agg(value.last(), pl.len()), True),
            (lambda left, right: left.group_by(value).agg(col("id").sum(), first=col("id").min()), False),
            (lambda left, right: left.select("id", value).join(right.select(value), on="value", how="semi"), False),
            (lambda left, right: cogroup_tables(left, right, keys), False),
            (lambda left, right: cogroup_tables(left.with_columns(value), right.with_columns(value), ["value"]), False),
        ]
    )


def make_table(frame, rng, name):
    """Return `frame` as a Table, either from driver memory or from Parquet files, some of which may be empty."""
    if rng.random() < 0.5:
        return mrflow.from_frame(frame, partitions=rng.choice([1, 3, 9]))
    offsets = [0, *sorted(rng.choices(range(len(frame) + 1), k=3)), len(frame)]
    for index in range(4):
        frame[offsets[index] : offsets[index + 1]].write_parquet(f"{name}-{index}.parquet", row_group_size=100)
    return mrflow.scan_parquet(f"{name}-*.parquet")


def assert_random_query_matches_polars(settings, seed, choose_operation):
    rng = random.Random(seed)
    settings(memory=rng.choice(["32kB", "200kB", "256MB"]), split_size=rng.choice(["2kB", "64MB"]))
    left_frame, right_frame = make_random_frame(rng), make_random_frame(rng)
    operations = [choose_schema_preserving_operation(rng) for _ in range(rng.randint(0, 3))]
    apply_final_operation, is_ordered = choose_operation(rng)

    def build_query(table, right_table):
        for apply_operation in operations:
            table = apply_operation(table)
        return apply_final_operation(table, right_table)

    expected = build_query(left_frame.lazy(), right_frame.lazy()).collect(engine="in-memory")
    table = build_query(make_table(left_frame, rng, "left"), make_table(right_frame, rng, "right"))
    assert table.collect_schema() == expected.schema
    actual = table.collect()
    if not is_ordered:
        keys = [
            name for name, dtype in expected.schema.items() if name not in ("mean", "std") and not dtype.is_nested()
        ]
        actual, expected = actual.sort(keys), expected.sort(keys)
    assert_frame_equal(actual, expected, rel_tol=1e-9)


@pytest.mark.parametrize("seed", range(50))
@pytest.mark.slow
def test_random_query_matches_polars(settings, seed):
    assert_random_query_matches_polars(settings, seed, choose_final_operation)


@pytest.mark.parametrize("seed", range(100, 116))
def test_random_namespace_query_matches_polars(settings, seed):
    assert_random_query_matches_polars(settings, seed, choose_namespace_operation)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(200, 204))
def test_random_query_matches_polars_on_two_workers(settings, cluster, seed):
    settings(scheduler=cluster)
    assert_random_query_matches_polars(
        settings, seed, choose_namespace_operation if seed % 3 else choose_final_operation
    )
