"""The benchmark jobs on dask.bag, with two processes. dask.bag has no sort."""

import sys
from operator import add, itemgetter
from pathlib import Path

import dask
import dask.bag

from tests.benchmarks import functions as udfs

get_key = itemgetter(0)


def read_lines(path):
    return dask.bag.read_text(path, blocksize=min(32 << 20, Path(path).stat().st_size // 2 + 64)).str.rstrip("\n")


def add_value(total, pair):
    return total + pair[1]


def sum_values(pairs):
    return pairs.foldby(get_key, add_value, 0, add, 0)


def group_values(pairs):
    return pairs.groupby(get_key).map(lambda group: (group[0], [value for _, value in group[1]]))


def join_pairs(left, right):
    """Return the inner join of `left` and `right`. `Bag.join` requires `right` to have a single partition."""
    return left.join(right.repartition(1), get_key).map(lambda pair: (pair[1][0], (pair[1][1], pair[0][1])))


def count_words(text):
    return sum_values(text.map(udfs.split_words).flatten().map(udfs.pair_with_one)).map(udfs.format_pair)


def count_tuples(visits):
    return sum_values(visits.map(udfs.parse_visit)).map(udfs.format_visit_count)


def compute_pagerank(edges):
    links = group_values(edges.map(udfs.parse_edge)).persist()
    ranks = links.map(lambda pair: (pair[0], udfs.get_initial_rank(pair[1])))
    for _ in range(udfs.PAGERANK_ITERATIONS):
        ranks = sum_values(join_pairs(links, ranks).map(udfs.compute_contributions).flatten()).map(
            lambda pair: (pair[0], udfs.apply_damping(pair[1]))
        )
    return ranks.map(udfs.format_rank)


def sum_by_key(events):
    return sum_values(events.map(udfs.parse_user_cents)).map(udfs.format_pair)


def group_by_key(events):
    return (
        group_values(events.map(udfs.parse_user_time))
        .map(lambda pair: (pair[0], udfs.count_sessions(pair[1])))
        .map(udfs.format_pair)
    )


def join_users(events, users):
    return join_pairs(events.map(udfs.parse_user_cents), users.map(udfs.parse_user_country)).map(udfs.format_joined_row)


JOBS = {
    "word_count": count_words,
    "tuple_counts": count_tuples,
    "pagerank": compute_pagerank,
    "sum_by_key": sum_by_key,
    "group_by_key": group_by_key,
    "join": join_users,
}

if __name__ == "__main__":
    job, output, *inputs = sys.argv[1:]
    with dask.config.set(scheduler="processes", num_workers=2):
        JOBS[job](*map(read_lines, inputs)).to_textfiles(f"{output}/part-*", last_endline=True)
