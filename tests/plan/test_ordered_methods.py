"""Random queries with time series and other order-dependent methods, compared with Polars."""

import datetime as dt
import random

import polars as pl
import pytest
from polars import col
from polars.testing import assert_frame_equal

import mrflow
from mrflow.worker.frames import batching
from tests.plan.test_against_polars import make_random_frame, make_table

# Each starts shortly before a clock change in Berlin and in New York, or before the end of a month.
START_TIMES = [
    dt.datetime(2024, 3, 29, 21),
    dt.datetime(2024, 10, 25, 22),
    dt.datetime(2023, 11, 3),
    dt.datetime(1969, 12, 30),
]
CLOSED_SIDES = ["left", "right", "both", "none"]


def make_time_series(rng, time_zone, start_time):
    """Return a random frame that is sorted by the time `t` and by the integer `n`. Both have ties and gaps."""
    frame = make_random_frame(rng, [0, 3, *[200, 600] * 5])
    steps = [rng.choice([0, 0, 1, 1, 2, 5]) if rng.random() < 0.99 else 2000 for _ in range(len(frame))]
    counts = pl.Series(steps, dtype=pl.Int64).cum_sum()
    time = (start_time + pl.duration(minutes=counts * 15)).dt.replace_time_zone(time_zone and "UTC")
    time = time.dt.convert_time_zone(time_zone) if time_zone else time
    return frame.with_columns(n=counts - 20, t=time, g=col("k") % 3)


def concat_tables(tables, **options):
    return (mrflow if isinstance(tables[0], mrflow.Table) else pl).concat(tables, **options)


def choose_context_expression(rng):
    count, is_reversed, limit = rng.choice([-40, -1, 0, 1, 2, 300]), rng.random() < 0.5, rng.choice([None, 1, 3])
    number, value = col(rng.choice(["k", "x"])), col(rng.choice(["k", "x", "s", "d", "t"]))
    sparse_value = pl.when(col("id") % 97 == 0).then(value)
    return rng.choice(
        [
            value.shift(count),
            pl.struct("k", "s").shift(count),
            number.shift(count, fill_value=7),
            number.diff(count),
            number.pct_change(count),
            number.cum_sum(reverse=is_reversed),
            number.cum_max(reverse=is_reversed),
            col("d").cum_min(reverse=is_reversed),
            (col("id") % 2 * 2 - 1).cast(pl.Int8).cum_prod(reverse=is_reversed),
            value.cum_count(reverse=is_reversed),
            sparse_value.forward_fill(limit),
            sparse_value.backward_fill(limit),
            col("k").rolling_max(abs(count) + 1, min_samples=1, center=is_reversed),
            col("k").rolling_mean(4, min_samples=2),
            (value.ne_missing(value.shift())).cum_sum(),
            (col("k") - col("k").min()).cum_sum() - col("k").diff().max() + col("id").cum_sum().over("g"),
            pl.int_range(1, pl.len() + 1) * 2,
        ]
    )


def choose_row_operation(rng):
    """Return a random operation on two tables, and whether Polars guarantees its row order."""
    expressions = {name: choose_context_expression(rng) for name in ("first", "second")}
    offset, length = rng.choice([-700, -30, 0, 5, 250]), rng.choice([None, 0, 40])
    indices, strategy = rng.choices([0, 3, -1, -150, 150, 5000, None], k=9), rng.choice(["forward", "backward", "max"])
    return rng.choice(
        [
            *[lambda left, right: left.with_columns(**expressions)] * 6,
            lambda left, right: left.filter(col("k") > 100).select(**expressions),
            lambda left, right: left.sort("g", "id").filter(expressions["first"].is_not_null()),
            lambda left, right: left.select(expressions["first"].null_count()),
            lambda left, right: left.with_row_index(offset=3).slice(offset, length),
            lambda left, right: left.reverse().gather_every(3, abs(offset)).tail(length or 7),
            lambda left, right: left.shift(offset).select("k", "s", "d").fill_null(strategy=strategy),
            lambda left, right: left.gather(indices, null_on_oob=True),
            lambda left, right: left.merge_sorted(right, "n", maintain_order=True),
            lambda left, right: left.update(right.select("k", "s"), include_nulls=bool(length)),
            lambda left, right: left.update(right.select("id", "x"), on="id", how="inner"),
            lambda left, right: concat_tables([left.select("s"), right.select("k")], how="horizontal_extend"),
            lambda left, right: concat_tables([left.drop("s"), right.select(k="x", e="d")], how="diagonal_relaxed"),
            lambda left, right: concat_tables([left.select("id", "s"), right.select("id", "k")], how="align"),
        ]
    ), True


def choose_join(rng):
    on, by = rng.choice(["t", "n"]), rng.choice([None, "g", ["g", "d"], "s", "id"])
    options = {
        "strategy": rng.choice(["backward", "forward", "nearest"]),
        "tolerance": rng.choice([None, None, "45m" if on == "t" else 3]),
        "allow_exact_matches": rng.random() < 0.6,
        "coalesce": rng.random() < 0.5,
        "check_sortedness": False,
    }
    how, order = rng.choice(["inner", "left", "right", "full"]), rng.choice(["left_right", "right_left"])
    conditions = col("k") == col("k_right"), col("n") < col("n_right") + 9
    return rng.choice(
        [
            *[(lambda left, right: left.join_asof(right, on=on, by=by, **options), True)] * 5,
            (
                lambda left, right: left.join_asof(
                    right.drop("t"), left_on=col("n") // 2, right_on="n", by=by, coalesce=False, check_sortedness=False
                ),
                True,
            ),
            (lambda left, right: left.join_where(right.head(150), *conditions, how=how), False),
            (lambda left, right: left.join_where(right.head(4), conditions[1], how=how), False),
            (lambda left, right: left.join(right.head(100), on="k", how=how, maintain_order=order), True),
        ]
    )


def choose_windows(rng):
    index = rng.choice(["t", "t", "t", "n", col("t").dt.date()])
    durations = (
        ["1d", "3d", "1w", "1mo"]
        if not isinstance(index, str)
        else ["1i", "7i", "20i"]
        if index == "n"
        else ["30m", "2h", "7h", "1d", "1w", "1mo"]
    )
    every, period = sorted(rng.choices(durations, k=2), key=durations.index, reverse=rng.random() < 0.2)
    period = durations[min(durations.index(period), durations.index(every) + 1)]
    keys, offset = (
        rng.choice([None, "g", ["g", (col("id") % 2).alias("odd")]]),
        rng.choice([None, None, durations[0], f"-{durations[1]}"]),
    )
    aggregates = [pl.len(), col("id").sum(), col("s").first(), col("k").mean(), col("d").last()]
    aggregates = [*rng.sample(aggregates, 2), *[col("id").alias("ids")] * (rng.random() < 0.3)]
    options = {"label": rng.choice(["left", "right", "datapoint"]), "include_boundaries": rng.random() < 0.5}
    if rng.random() < 0.7:
        options |= {"period": period, "offset": offset, "closed": rng.choice(CLOSED_SIDES)}
        options["start_by"] = rng.choice(["window", "window", "datapoint", *["tuesday"] * (every == "1w")])
    closed = rng.choice(CLOSED_SIDES)
    return rng.choice(
        [
            lambda left, right: left.group_by_dynamic(index, every=every, group_by=keys, **options).agg(aggregates),
            lambda left, right: left.rolling(index, period=period, offset=offset, closed=closed, group_by=keys).agg(
                aggregates
            ),
        ]
    ), True


def choose_aggregate(rng):
    function = rng.choice(["sum", "len", "first", "last", "median", "max", pl.element().n_unique()])
    method, maintain_order = rng.choice(["sum", "mean", "median", "min", "max", "std", "count"]), rng.random() < 0.5
    index, values = rng.choice(["d", ["s", "d"]]), rng.choice(["id", ["id", "n"]])
    options = {"index": index, "values": values, "aggregate_function": function, "maintain_order": maintain_order}
    return rng.choice(
        [
            *[(lambda left, right: left.pivot("g", [2, 0, 9], **options), maintain_order)] * 3,
            (lambda left, right: getattr(left.drop("t", "d"), method)(), True),
            (lambda left, right: left.group_by("g", maintain_order=True).tail(2), True),
            (lambda left, right: left.group_by("d").having(pl.len() > 2).first(ignore_nulls=True), False),
            (lambda left, right: left.remove(col("k") > 100).drop_nans().fill_nan(col("k").max()), True),
        ]
    )


def assert_query_matches_polars(settings, monkeypatch, seed, choose_operation):
    rng = random.Random(seed)
    settings(memory=rng.choice(["64kB", "64kB", "256MB"]), split_size=rng.choice(["2kB", "64MB"]))
    monkeypatch.setattr(batching, "_MAX_BATCH_BYTES", rng.choice([4096, 1 << 24]))
    time_zone, start_time = rng.choice([None, "Europe/Berlin", "America/New_York"]), rng.choice(START_TIMES)
    frames = {name: make_time_series(rng, time_zone, start_time) for name in ("left", "right")}
    build_query, is_ordered = choose_operation(rng)
    expected = build_query(*(frame.lazy() for frame in frames.values())).collect(engine="in-memory")
    table = build_query(*(make_table(frame, rng, name) for name, frame in frames.items()))
    assert table.schema == expected.schema
    assert_frame_equal(table.collect(), expected, check_row_order=is_ordered, rel_tol=1e-9)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("choose_operation", [choose_row_operation, choose_join, choose_windows, choose_aggregate])
def test_random_query_matches_polars(settings, monkeypatch, seed, choose_operation):
    assert_query_matches_polars(settings, monkeypatch, seed, choose_operation)
