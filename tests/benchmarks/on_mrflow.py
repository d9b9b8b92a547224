"""The benchmark jobs on mrflow, with default settings."""

from operator import add

import luigi

import mrflow
from tests.benchmarks import functions as udfs


class TextPathsMixin(luigi.Task):
    inputs = luigi.ListParameter()
    output_path = luigi.Parameter()

    def requires(self):
        return [mrflow.Files(path) for path in self.inputs]

    def output(self):
        return mrflow.DatasetTarget(self.output_path, format="text")


class WordCountClass(TextPathsMixin, mrflow.MapReduce):
    def mapper(self, line):
        for word in line.split():
            yield word, 1

    def combiner(self, word, counts):
        yield word, sum(counts)

    def reducer(self, word, counts):
        yield udfs.format_pair((word, sum(counts)))


class Flow(TextPathsMixin, mrflow.Job):
    name = luigi.Parameter()

    def flow(self):
        return JOBS[self.name](
            *map(mrflow.read_jsonl if self.name == "nested_dicts" else mrflow.read_text, self.input())
        )


def count_words(text):
    return text.flat_map(udfs.split_words).map(udfs.pair_with_one).reduce_by_key(add).map(udfs.format_pair)


def count_tuples(visits):
    return visits.map(udfs.parse_visit).reduce_by_key(add).map(udfs.format_visit_count)


def compute_pagerank(edges):
    links = edges.map(udfs.parse_edge).group_by_key().persist()
    ranks = links.map_values(udfs.get_initial_rank)
    for _ in range(udfs.PAGERANK_ITERATIONS):
        ranks = links.join(ranks).flat_map(udfs.compute_contributions).reduce_by_key(add).map_values(udfs.apply_damping)
    return ranks.map(udfs.format_rank)


def sum_by_key(events):
    return events.map(udfs.parse_user_cents).reduce_by_key(add).map(udfs.format_pair)


def group_by_key(events):
    return events.map(udfs.parse_user_time).group_by_key().map_values(udfs.count_sessions).map(udfs.format_pair)


def sort_lines(lines):
    return lines.sort_by(udfs.get_sort_key)


def join_users(events, users):
    return events.map(udfs.parse_user_cents).join(users.map(udfs.parse_user_country)).map(udfs.format_joined_row)


def count_word_pairs(text):
    return text.flat_map(udfs.split_word_pairs).reduce_by_key(add).map(udfs.format_visit_count)


def join_nested_dicts(orders, customers):
    return orders.group_by(udfs.get_customer).join(customers.key_by(udfs.get_id)).map(udfs.summarize_orders)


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
