import datetime as dt
from pathlib import Path

import duckdb
import polars as pl

import mrflow
from tests.helpers import get_job_history, write_file
from workflows.layers import FIRST_DAY, ROOT, Clean, Revenue

EXPECTED_REVENUE = f"""
    SELECT lower(trim(shop)) AS shop, sum(cents), count(*) FROM (
        SELECT * FROM read_csv('{ROOT}/raw/*/*.csv', filename = true)
        QUALIFY row_number() OVER (PARTITION BY parse_dirpath(filename), id ORDER BY version DESC) = 1)
    WHERE status = 'paid' GROUP BY 1 ORDER BY 1"""


def test_new_day_and_late_correction_clean_only_their_days():
    days = [FIRST_DAY + dt.timedelta(offset) for offset in range(5)]
    mrflow.run(Revenue(day=days[3]))
    first_run_id = get_job_history(Clean(day=days[0])).journal.run_id
    write_file(Path(ROOT, "raw", str(days[1]), "late.csv"), "id,version,shop,cents,status\n7,9,outlet,123,paid\n")
    mrflow.run(Revenue(day=days[4]))
    assert [day for day in days if get_job_history(Clean(day=day)).journal.run_id != first_run_id] == [days[1], days[4]]
    rows = pl.read_parquet(f"{ROOT}/revenue/part-*").rows()
    assert ("outlet", 123, 1) in rows
    assert rows == duckdb.sql(EXPECTED_REVENUE).fetchall()
