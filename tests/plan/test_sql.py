"""SQL queries, compared with DuckDB."""

import datetime as dt
import random
from decimal import Decimal

import duckdb
import luigi
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import mrflow
from mrflow.api.table import sql
from mrflow.errors import UsageError

NUMBERS = [
    "k",
    "abs(k - 3) % 4",
    "coalesce(k, id)",
    "nullif(k, 2) * id",
    "length(s) + strpos(s, 'a')",
    "extract(month FROM d) + extract(dow FROM d)",
    "CASE WHEN k > 4 THEN k WHEN s LIKE '%b%' THEN -id END",
    "greatest(k, 3)",
]
DECIMALS = ["m", "m * m - 1.5", "m * (1 - m) + k", "CAST(k AS DECIMAL(9, 1)) + m", "abs(m - 2)"]
TEXTS = [
    "s",
    "upper(trim(s)) || '!'",
    "substring(s, 2, 2)",
    "replace(s, 'a', 'xy')",
    "split_part(coalesce(s, ''), ',', 1)",
    "concat(left(s, 1), k)",
    "strftime(d, '%Y-%m')",
    "CAST(CAST(d + INTERVAL '1 month' AS DATE) AS VARCHAR)",
]
CONDITIONS = [
    "k BETWEEN 1 AND 6 OR s IS NULL",
    "s NOT ILIKE 'A%'",
    "k IN (1, 2, 7) OR d >= DATE '2024-03-01'",
    "m > 2.5",
    "k > (SELECT avg(k) FROM b)",
    "k IN (SELECT k FROM b WHERE m < 4)",
    "k NOT IN (SELECT k FROM b WHERE id < 4)",
    "EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND b.id <> a.id)",
    "NOT EXISTS (SELECT 1 FROM b WHERE b.s = a.s AND b.k > 5)",
    "m < (SELECT max(m) FROM b WHERE b.k = a.k)",
    "id > ALL (SELECT id FROM b WHERE k = 3)",
]
AGGREGATES = [
    "count(*)",
    "count(DISTINCT t)",
    "sum(n)",
    "avg(n)",
    "min(t)",
    "sum(v)",
    "median(n)",
    "max(n) FILTER (WHERE v > 1)",
]
WINDOWS = [
    "row_number() OVER ({} ORDER BY n DESC NULLS FIRST, id)",
    "rank() OVER ({} ORDER BY n NULLS LAST)",
    "dense_rank() OVER ({} ORDER BY t NULLS LAST, n NULLS LAST)",
    "ntile(3) OVER ({} ORDER BY id)",
    "lag(t, 2) OVER ({} ORDER BY id)",
    "sum(v) OVER ({} ORDER BY n NULLS LAST)",
    "avg(n) OVER ({} ORDER BY id ROWS BETWEEN 2 PRECEDING AND CURRENT ROW)",
    "sum(n) OVER ({} ORDER BY id RANGE BETWEEN 5 PRECEDING AND 1 FOLLOWING)",
    "count(n) OVER ({})",
]


def make_frame(rng):
    row_count = rng.choice([0, 40, 150, 150, 150])

    def make_column(make_value):
        return [None if rng.random() < 0.15 else make_value() for _ in range(row_count)]

    columns = {
        "id": rng.sample(range(row_count), row_count),
        "k": make_column(lambda: rng.randint(-2, 9)),
        "s": make_column(lambda: rng.choice(["", "a", " Ab ", "b,a", "é"])),
        "d": make_column(lambda: dt.date(2024, 1, 25) + dt.timedelta(rng.randint(0, 60))),
        "m": make_column(lambda: Decimal(rng.randint(-100, 600)) / 100),
    }
    return pl.DataFrame(columns, {"id": pl.Int64, "k": pl.Int64, "s": pl.String, "d": pl.Date, "m": pl.Decimal(9, 2)})


def make_query(rng):
    """Return a query on the tables `a` and `b`, and whether it orders its result."""
    columns = f"id, {rng.choice(NUMBERS)} AS n, {rng.choice(TEXTS)} AS t, {rng.choice(DECIMALS)} AS v"
    header = f"WITH x AS (SELECT {columns} FROM a WHERE {rng.choice(CONDITIONS)}), y AS (SELECT {columns} FROM b) "
    aggregates = ", ".join(f"{call} AS a{index}" for index, call in enumerate(rng.sample(AGGREGATES, 3)))
    window = rng.choice(WINDOWS).format(rng.choice(["", "PARTITION BY t"]))
    join_type = rng.choice(["INNER", "LEFT", "RIGHT", "FULL"])
    join_condition = rng.choice(
        ["x.id = y.id", "x.n = y.n AND x.t = y.t", "x.n = y.n AND x.v < y.v", "x.id > y.id + 100"]
    )
    set_operator = rng.choice(["UNION", "UNION ALL", "EXCEPT", "INTERSECT", "EXCEPT ALL"])
    body = rng.choice(
        [
            f"SELECT * FROM x ORDER BY t DESC NULLS LAST, id LIMIT 20 OFFSET {rng.choice([0, 5])}",
            f"SELECT {aggregates} FROM x",
            f"SELECT t, {aggregates} FROM x GROUP BY t HAVING count(*) > 1",
            "SELECT t, n, grouping(n) AS g, count(*) AS c, sum(v) AS total FROM x GROUP BY ROLLUP (t, n)",
            f"SELECT id, {window} AS w FROM x",
            f"SELECT x.id, y.t, x.v + y.v AS total FROM x {join_type} JOIN y ON {join_condition}",
            f"SELECT n, t FROM x {set_operator} SELECT n, t FROM y",
            "SELECT DISTINCT x.t, (SELECT count(*) FROM y WHERE y.n = x.n) AS c FROM x, x AS z WHERE x.id = z.n",
        ]
    )
    return header + body, "LIMIT" in body


@pytest.mark.parametrize("seed", range(30))
def test_random_query_matches_duckdb(settings, seed):
    rng = random.Random(seed)
    settings(memory=rng.choice(["64kB", "256MB"]))
    frames, (query, is_ordered) = {name: make_frame(rng) for name in "ab"}, make_query(rng)
    with duckdb.connect(config={"threads": 1}) as connection:
        for name, frame in frames.items():
            connection.register(name, frame.to_arrow())
        expected = connection.sql(query).pl()
    actual = mrflow.sql(query, **{name: mrflow.from_frame(frame, 3) for name, frame in frames.items()}).collect()
    numbers = pl.selectors.numeric().cast(pl.Float64).round(8)
    assert_frame_equal(actual.with_columns(numbers), expected.with_columns(numbers), check_row_order=is_ordered)


def test_table_sql_takes_parameters_and_keeps_them_as_values():
    table = mrflow.from_frame(pl.DataFrame({"name": ["a", "' OR ''='"]}))
    result = table.sql("SELECT name FROM people WHERE name = $1", table_name="people", params=["' OR ''='"])
    assert result.collect()["name"].to_list() == ["' OR ''='"]


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("SELECT missing FROM t", 'unable to find column "missing"'),
        ("SELECT * FROM missing", "relation 'missing' was not found"),
        ("SELECT random() FROM t", "does not support the function hash"),
        ("SELECT array_reverse(items) FROM t", "does not support the function list.eval"),
        ("EXPLAIN SELECT * FROM t", "Call explain()"),
        ("SELECT * FROM read_csv('t.csv')", "Pass a scan by name"),
    ],
)
def test_error_names_reason_query_and_line(query, reason):
    pl.DataFrame({"a": [1]}).write_csv("t.csv")
    with pytest.raises(UsageError) as error:
        mrflow.sql(query, t=pl.DataFrame({"items": [[1]]}))
    assert all(text in str(error.value) for text in ("sql (test_sql.py:", reason, f"The query was: {query}"))


def test_unknown_ir_version_is_refused(monkeypatch):
    monkeypatch.setattr(sql, "IR_VERSION", sql.IR_VERSION + 1)
    with pytest.raises(UsageError, match=r"IR version .* pip install 'mrflow\[sql\]'"):
        mrflow.sql("SELECT 1 AS one")


class SqlTextJob(mrflow.Job):
    query = ""

    def output(self):
        return mrflow.DatasetTarget("out", "parquet")

    def flow(self):
        return mrflow.sql(self.query, t=mrflow.scan_parquet("t.parquet"))


def test_job_stays_complete_until_its_query_is_edited(monkeypatch):
    """The plan of this query has temporary columns, which Polars numbers with a counter."""
    pl.DataFrame({"a": [1, 2, 3]}).write_parquet("t.parquet")
    for operator, expected in (">", [3]), ("<", [1]):
        monkeypatch.setattr(SqlTextJob, "query", f"SELECT a FROM t WHERE a {operator} (SELECT avg(a) FROM t)")
        assert not SqlTextJob().complete()
        mrflow.run(SqlTextJob())
        assert pl.read_parquet("out/*.parquet")["a"].to_list() == expected
        luigi.task_register.Register.clear_instance_cache()
        assert SqlTextJob().complete()
