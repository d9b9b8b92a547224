"""The table jobs on Spark DataFrames, with adaptive execution and a shuffle partition count tuned for two cores."""

import os
import sys

from pyspark.sql import SparkSession

from tests.benchmarks.tables import sql
from workflows.tpch_sql import TABLE_NAMES

SETTINGS = {
    "spark.ui.enabled": "false",
    "spark.driver.memory": "8g",
    "spark.driver.host": "127.0.0.1",
    "spark.sql.shuffle.partitions": "8",
    "spark.sql.autoBroadcastJoinThreshold": "32m",
}


def run_job(spark, job, output, *inputs):
    if job.startswith("q"):
        for name in filter(sql.QUERIES[job].__contains__, TABLE_NAMES):
            spark.read.parquet(f"{inputs[0]}/{name}.parquet").createTempView(name)
    else:
        for name, path in sql.get_text_table_paths(job, inputs).items():
            schema = ", ".join(f"`{column}` {dtype}" for column, dtype in sql.COLUMNS[name].items())
            table = spark.read.text(path).toDF("line") if name == "text" else spark.read.csv(path, schema)
            table.createTempView(name)
    spark.sql(sql.QUERIES[job]).write.parquet(os.path.abspath(output))


if __name__ == "__main__":
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    with SparkSession.builder.master("local[2]").config(map=SETTINGS).getOrCreate() as session:
        run_job(session, *sys.argv[1:])
