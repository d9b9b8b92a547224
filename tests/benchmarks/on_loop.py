"""The benchmark jobs as Python loops in one process, with all data in memory."""

import sys
from collections import defaultdict
from itertools import chain
from pathlib import Path

from tests.benchmarks import functions as udfs


def read_lines(path):
    with open(path) as file:
        for line in file:
            yield line[:-1]


def sum_values(pairs):
    totals = defaultdict(int)
    for key, value in pairs:
        totals[key] += value
    return totals


def group_values(pairs):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


def count_words(text):
    return map(
        udfs.format_pair, sum_values(map(udfs.pair_with_one, chain.from_iterable(map(udfs.split_words, text)))).items()
    )


def count_tuples(visits):
    return map(udfs.format_visit_count, sum_values(map(udfs.parse_visit, visits)).items())


def compute_pagerank(edges):
    links = group_values(map(udfs.parse_edge, edges))
    ranks = {page: udfs.get_initial_rank(targets) for page, targets in links.items()}
    for _ in range(udfs.PAGERANK_ITERATIONS):
        rows = ((page, (targets, ranks[page])) for page, targets in links.items() if page in ranks)
        ranks = {
            page: udfs.apply_damping(total)
            for page, total in sum_values(chain.from_iterable(map(udfs.compute_contributions, rows))).items()
        }
    return map(udfs.format_rank, ranks.items())


def sum_by_key(events):
    return map(udfs.format_pair, sum_values(map(udfs.parse_user_cents, events)).items())


def group_by_key(events):
    return (
        udfs.format_pair((user, udfs.count_sessions(times)))
        for user, times in group_values(map(udfs.parse_user_time, events)).items()
    )


def sort_lines(lines):
    return sorted(lines, key=udfs.get_sort_key)


def join_users(events, users):
    countries = dict(map(udfs.parse_user_country, users))
    pairs = map(udfs.parse_user_cents, events)
    return (udfs.format_joined_row((user, (cents, countries[user]))) for user, cents in pairs if user in countries)


JOBS = {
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
    Path(output).mkdir()
    with open(f"{output}/part-0", "w") as file:
        file.writelines(line + "\n" for line in JOBS[job](*map(read_lines, inputs)))
