"""The user-defined functions of the benchmark jobs, shared by every engine except DuckDB."""

from itertools import pairwise

PAGERANK_ITERATIONS = 10


def split_words(line):
    return line.split()


def pair_with_one(word):
    return word, 1


def format_pair(pair):
    return f"{pair[0]}\t{pair[1]}"


def parse_user_cents(line):
    user, _, cents = line.split(",")
    return user, int(cents)


def parse_user_time(line):
    user, time, _ = line.split(",")
    return user, int(time)


def parse_user_country(line):
    user, country = line.split(",")
    return user, country


def count_sessions(times):
    return 1 + sum(later - earlier > 1800 for earlier, later in pairwise(sorted(times)))


def format_joined_row(row):
    user, (cents, country) = row
    return f"{user}\t{cents}\t{country}"


def parse_visit(line):
    page, day = line.split(",")
    return (page, int(day)), 1


def format_visit_count(row):
    (page, day), count = row
    return f"{page}\t{day}\t{count}"


def split_word_pairs(line):
    return [(pair, 1) for pair in pairwise(line.split())]


def get_customer(order):
    return order["customer"]


def get_id(customer):
    return customer["id"]


def summarize_orders(row):
    key, (orders, customer) = row
    cents = sum(item["cents"] for order in orders for item in order["items"])
    return f"{key}\t{customer['address']['country']}\t{cents}\t{len({order['client']['os'] for order in orders})}"


def get_sort_key(line):
    return line[:16]


def parse_edge(line):
    source, target = line.split(",")
    return int(source), int(target)


def get_initial_rank(_):
    return 1.0


def compute_contributions(row):
    _, (targets, rank) = row
    contribution = rank / len(targets)
    return [(target, contribution) for target in targets]


def apply_damping(total):
    return 0.15 + 0.85 * total


def format_rank(pair):
    return f"{pair[0]}\t{pair[1]:.4f}"
