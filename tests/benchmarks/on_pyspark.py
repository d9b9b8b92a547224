"""The benchmark jobs on PySpark's RDD API: `python -m tests.benchmarks.on_pyspark JOB OUTPUT INPUT...`."""

import json
import os
import sys
from operator import add

from pyspark import SparkConf, SparkContext

from tests.benchmarks import functions as udfs


def create_context():
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {"spark.ui.enabled": "false", "spark.driver.memory": "4g", "spark.driver.host": "127.0.0.1"}
    return SparkContext("local[2]", "benchmark", conf=SparkConf().setAll(settings.items()))


def count_words(text):
    return text.flatMap(udfs.split_words).map(udfs.pair_with_one).reduceByKey(add).map(udfs.format_pair)


def count_tuples(visits):
    return visits.map(udfs.parse_visit).reduceByKey(add).map(udfs.format_visit_count)


def compute_pagerank(edges):
    # With the same partition count in every stage, Spark shuffles `links` only once.
    links = edges.map(udfs.parse_edge).groupByKey(2).mapValues(list).cache()
    ranks = links.mapValues(udfs.get_initial_rank)
    for _ in range(udfs.PAGERANK_ITERATIONS):
        ranks = (
            links.join(ranks, 2).flatMap(udfs.compute_contributions).reduceByKey(add, 2).mapValues(udfs.apply_damping)
        )
    return ranks.map(udfs.format_rank)


def sum_by_key(events):
    return events.map(udfs.parse_user_cents).reduceByKey(add).map(udfs.format_pair)


def group_by_key(events):
    return events.map(udfs.parse_user_time).groupByKey().mapValues(udfs.count_sessions).map(udfs.format_pair)


def sort_lines(lines):
    return lines.sortBy(udfs.get_sort_key)


def join_users(events, users):
    return events.map(udfs.parse_user_cents).join(users.map(udfs.parse_user_country)).map(udfs.format_joined_row)


def count_word_pairs(text):
    return text.flatMap(udfs.split_word_pairs).reduceByKey(add).map(udfs.format_visit_count)


def join_nested_dicts(orders, customers):
    groups = orders.map(json.loads).groupBy(udfs.get_customer)
    return groups.join(customers.map(json.loads).keyBy(udfs.get_id)).map(udfs.summarize_orders)


JOBS = {
    "word_pairs": count_word_pairs,
    "nested_dicts": join_nested_dicts,
    "word_count": count_words,
    "tuple_counts": count_tuples,
    "pagerank": compute_pagerank,
    "sum_by_key": sum_by_key,
    "group_by_key": group_by_key,
    "sort": sort_lines,
    "join": join_users,
}

if __name__ == "__main__":
    job, output, *inputs = sys.argv[1:]
    with create_context() as spark:
        JOBS[job](*map(spark.textFile, inputs)).saveAsTextFile(output)
