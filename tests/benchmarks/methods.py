"""Times of each keyed method and each key and value type, as actions outside a job, compared with PySpark.

    python -m tests.benchmarks.methods [--cases NAME ...]

Each engine runs all cases in one process, after a warm-up, which excludes start-up, where PySpark is slowest.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from operator import add
from pathlib import Path

from tests.benchmarks import data
from tests.benchmarks import functions as udfs
from tests.benchmarks.measure import measure_process


@dataclass
class Purchase:
    user: str
    cents: int


def to_dict_value(pair):
    return pair[0], {"user": pair[0], "cents": pair[1], "tags": ["a", "b"]}


def to_purchase_value(pair):
    return pair[0], Purchase(*pair)


def to_mixed_type_key(pair):
    number = int(pair[0][1:])
    return (number, pair[0], (number, None), number + 0.5)[number % 4], pair[1]


def append_value(values, value):
    values.append(value)
    return values


# `events` has 1.8M pairs with 300,000 keys, and `users` has one pair per key.
CASES = {
    "reduce_by_key": lambda events, users: events.reduce_by_key(add),
    "fold_by_key": lambda events, users: events.fold_by_key(0, add),
    "aggregate_by_key": lambda events, users: events.aggregate_by_key([], append_value, add),
    "combine_by_key": lambda events, users: events.combine_by_key(
        lambda value: (value, 1),
        lambda state, value: (state[0] + value, state[1] + 1),
        lambda left, right: (left[0] + right[0], left[1] + right[1]),
    ),
    "group_by_key": lambda events, users: events.group_by_key().map_values(len),
    "group_by": lambda events, users: events.group_by(lambda pair: pair[1]).map_values(len),
    "distinct": lambda events, users: events.distinct(),
    "frequencies": lambda events, users: events.keys().frequencies(),
    "partition_by": lambda events, users: events.partition_by(4),
    "repartition": lambda events, users: events.repartition(4),
    "sort_by": lambda events, users: events.sort_by(lambda pair: pair[1]),
    "sort_by_key": lambda events, users: events.sort_by_key(),
    "zip_with_index": lambda events, users: events.zip_with_index(),
    "cogroup": lambda events, users: events.cogroup(users).map_values(len),
    "join": lambda events, users: events.join(users),
    "join, large right side": lambda events, users: users.join(events),
    "subtract": lambda events, users: events.keys().subtract(users.keys().filter(lambda key: key < "u2")),
    "subtract_by_key": lambda events, users: events.subtract_by_key(users.filter(lambda pair: pair[0] < "u2")),
    "intersection": lambda events, users: events.keys().intersection(users.keys()),
    "int keys": lambda events, users: events.map(lambda pair: (int(pair[0][1:]), pair[1])).reduce_by_key(add),
    "tuple keys": lambda events, users: events.map(lambda pair: ((pair[0], pair[1] % 2), 1)).reduce_by_key(add),
    "mixed keys": lambda events, users: events.map(to_mixed_type_key).reduce_by_key(add),
    "dict values": lambda events, users: events.map(to_dict_value).group_by_key().map_values(len),
    "dataclass values": lambda events, users: events.map(to_purchase_value).group_by_key().map_values(len),
    "100 KB values": lambda events, users: (
        users.filter(lambda pair: pair[0].endswith("00"))
        .map_values(lambda text: text * 10_000)
        .group_by_key()
        .map_values(len)
    ),
    "zip": lambda events, users: events.keys().zip(events.values()),
    "zip_with_unique_id": lambda events, users: events.zip_with_unique_id(),
    "cartesian": lambda events, users: events.cartesian(
        users.filter(lambda pair: pair[0].endswith("00000")).coalesce(1)
    ),
    "random_split": lambda events, users: sum(part.count() for part in events.random_split([1, 1], 1)),
    "sample_by_key": lambda events, users: events.map(lambda pair: (pair[1] % 2, pair[0])).sample_by_key(
        False, {0: 1.0, 1: 0.0}, 1
    ),
    "pipe": lambda events, users: events.keys().pipe("cat"),
    "stats": lambda events, users: events.values().stats().count(),
    "histogram": lambda events, users: events.values().histogram(10)[1][0],
    "lookup": lambda events, users: len(events.lookup("u1")),
    "collect_as_map": lambda events, users: len(events.collect_as_map()),
    "take_sample": lambda events, users: len(events.take_sample(False, 100, 1)),
    "to_local_iterator": lambda events, users: sum(1 for _ in events.to_local_iterator()),
    "is_empty": lambda events, users: int(events.is_empty()),
    "foreach": lambda events, users: events.foreach(len) or 0,
    "foreach_partition": lambda events, users: events.foreach_partition(lambda pairs: sum(1 for _ in pairs)) or 0,
    "narrow chain": lambda events, users: (
        events.filter(lambda pair: pair[1] % 3).map_values(abs).flat_map(list).key_by(type).values()
    ),
}


def create_spark_reader():
    """Add mrflow's method names to `RDD`, and return the `textFile` method of a new Spark context."""
    # Imported here so that the mrflow process does not spend start-up time on PySpark.
    from pyspark import RDD

    from tests.benchmarks.on_pyspark import create_context

    for name in [name for name in vars(RDD) if not name.islower()]:
        setattr(RDD, re.sub("[A-Z]", lambda match: "_" + match[0].lower(), name), getattr(RDD, name))
    RDD.frequencies = lambda rdd: rdd.map(udfs.pair_with_one).reduceByKey(add)
    return create_context().textFile


def run_cases(engine, events_path, users_path, *names):
    import mrflow  # Imported here so that the parent process does not spend start-up time on it.

    read_text = mrflow.read_text if engine == "mrflow" else create_spark_reader()
    read_text(users_path).map(udfs.parse_user_country).reduce_by_key(add).count()
    results = {}
    for name in names:
        start_time = time.perf_counter()
        count = CASES[name](
            read_text(events_path).map(udfs.parse_user_cents), read_text(users_path).map(udfs.parse_user_country)
        )
        count = count if isinstance(count, int) else count.count()
        results[name] = time.perf_counter() - start_time, count
    print(json.dumps(results))


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.methods", description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--engines", nargs="+", choices=["mrflow", "pyspark"], default=["mrflow", "pyspark"])
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    inputs = [
        data.ensure_input_file(data.DEFAULT_DIRECTORY, name, 0.3 * options.scale, 1) for name in ("events", "users")
    ]
    script = "import sys, tests.benchmarks.methods as m; m.run_cases(*sys.argv[1:])"
    with tempfile.TemporaryDirectory() as directory:
        runs = [
            measure_process(["-c", script, engine, *inputs, *options.cases], Path(directory))
            for engine in options.engines
        ]
    print(f"| Case | {' | '.join(options.engines)} | Ratio |\n|{'---|' * (len(runs) + 2)}")
    for name in options.cases:
        seconds, counts = zip(*(json.loads(run.stdout)[name] for run in runs), strict=True)
        if len(set(counts)) > 1:
            sys.exit(f"{name}: record counts {counts} differ between engines {options.engines}")
        cells = " | ".join(f"{engine_seconds:.2f}" for engine_seconds in seconds)
        print(f"| {name} | {cells} | {seconds[-1] / seconds[0]:.1f}x |")


if __name__ == "__main__":
    main()
