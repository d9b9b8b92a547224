"""The TPC-H jobs on Sail, in one process with its join reordering enabled. It needs an environment of its own."""

import os
import sys

from pysail.spark import SparkConnectServer
from pyspark.sql import SparkSession

from tests.benchmarks.tables.on_spark import run_job

if __name__ == "__main__":
    os.environ |= {"SAIL_OPTIMIZER__ENABLE_JOIN_REORDER": "true", "RUST_LOG": "error"}
    server = SparkConnectServer("127.0.0.1")
    server.start()
    session = SparkSession.builder.remote(f"sc://127.0.0.1:{server.listening_address[1]}").getOrCreate()
    run_job(session, *sys.argv[1:])
    session.stop()
    server.stop()
