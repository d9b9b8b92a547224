"""The jobs as SQL, for Spark, Sail and DuckDB. Q18 and Q21 read `lineitem` once, as they do on the other engines."""

from workflows import tpch_sql

COLUMNS = {
    "a": {"name": "STRING", "time": "BIGINT", "cents": "BIGINT"},
    "b": {"name": "STRING", "country": "STRING"},
    "text": {"line": "STRING"},
}
QUERIES = {
    "word_count": "SELECT word, count(*) AS n FROM (SELECT explode(split(line, ' ')) AS word FROM text) GROUP BY word",
    "sum_by_key": "SELECT name, sum(cents) AS cents FROM a GROUP BY name",
    "join": "SELECT name, cents, country FROM a JOIN b USING (name)",
    "skewed_join": "SELECT name, cents, country FROM a JOIN b USING (name)",
    "sort": "SELECT line FROM text ORDER BY line",
    **{f"q{number}": text for number, text in tpch_sql.QUERIES.items()},
    "q18": """
        SELECT c_name, c_custkey, o_orderkey, o_orderdate, o_totalprice, sum_qty
        FROM (SELECT l_orderkey, sum(l_quantity) AS sum_qty FROM lineitem GROUP BY 1 HAVING sum(l_quantity) > 300)
            JOIN orders ON l_orderkey = o_orderkey JOIN customer ON o_custkey = c_custkey
        ORDER BY 5 DESC, 4 LIMIT 100""",
    "q21": """
        SELECT s_name, sum(late_lines) AS numwait FROM (
            SELECT l_orderkey, min(l_suppkey) <> max(l_suppkey) AS has_several, count(late) AS late_lines,
                min(late) AS first_late, max(late) AS last_late
            FROM (SELECT *, CASE WHEN l_receiptdate > l_commitdate THEN l_suppkey END AS late FROM lineitem)
            GROUP BY 1)
            JOIN supplier ON first_late = s_suppkey JOIN nation ON s_nationkey = n_nationkey
            JOIN orders ON l_orderkey = o_orderkey
        WHERE has_several AND first_late = last_late AND n_name = 'SAUDI ARABIA' AND o_orderstatus = 'F'
        GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 100""",
}


def get_text_table_paths(job, inputs):
    """Return a dict from each table name of `job` to its path in `inputs`."""
    return dict(zip(["text"] if job in ("word_count", "sort") else ["a", "b"], inputs, strict=False))
