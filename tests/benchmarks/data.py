"""Seeded input generators. The sizes here and in docs/performance.md are for `scale=1`."""

import gzip
import json
import tempfile
from pathlib import Path

import numpy as np

DEFAULT_DIRECTORY = Path(tempfile.gettempdir(), "mrflow-benchmarks")
CHUNK_ROW_COUNT = 200_000
LETTERS = np.frombuffer(b"abcdefghijklmnopqrstuvwxyz", np.uint8)


def _get_chunk_sizes(row_count):
    return [min(CHUNK_ROW_COUNT, int(row_count) - start) for start in range(0, int(row_count), CHUNK_ROW_COUNT)]


def _format_csv_rows(*columns):
    rows = zip(*(map(str, column.tolist()) for column in columns), strict=True)
    return "".join([",".join(row) + "\n" for row in rows])


def generate_words(rng, scale):
    """Yield 200 MB of 12-word lines, sampled from a vocabulary of 240,000 words with a Zipf distribution."""
    lengths = np.clip(np.log(np.arange(2, 240_002)) * 0.62 + rng.normal(1.4, 1.2, 240_000), 1, 14).astype(int)
    vocabulary = np.array([bytes(rng.choice(LETTERS, length)).decode() for length in lengths], object)
    cumulative_weights = np.cumsum(1 / np.arange(1, 240_001))
    remaining_bytes = 200e6 * scale
    while remaining_bytes > 0:
        sampled_words = vocabulary[
            np.searchsorted(cumulative_weights, rng.random((CHUNK_ROW_COUNT // 20, 12)) * cumulative_weights[-1])
        ]
        text = "".join([" ".join(line) + "\n" for line in sampled_words.tolist()])
        remaining_bytes -= len(text)
        yield text


def generate_prose(rng, scale):
    """Yield 200 MB of real text: Debian's dict-foldoc and wordnet-base, repeated."""
    text = gzip.decompress(Path("/usr/share/dictd/foldoc.dict.dz").read_bytes()).decode()
    text += "".join(path.read_text("latin-1") for path in sorted(Path("/usr/share/wordnet").glob("data.*")))
    for start in range(0, int(200e6 * scale), len(text)):
        yield text[: int(200e6 * scale) - start].rpartition("\n")[0] + "\n"


def generate_one_line(rng, scale):
    yield "to be or not to be\n"


def generate_events(rng, scale, hot_key_fraction=0.0):
    """Yield 6M rows of `user,time,cents` for 1M users, with `hot_key_fraction` of the rows assigned to one user."""
    for row_count in _get_chunk_sizes(6e6 * scale):
        users = np.where(rng.random(row_count) < hot_key_fraction, 7, rng.integers(0, int(1e6 * scale), row_count))
        yield _format_csv_rows(
            np.char.add("u", users.astype(str)), rng.integers(0, 86_400, row_count), rng.integers(1, 10_000, row_count)
        )


def generate_skewed_events(rng, scale):
    """Yield the rows of `generate_events`, with 40% of them assigned to one user."""
    return generate_events(rng, scale, hot_key_fraction=0.4)


def generate_users(rng, scale):
    """Yield 1M rows of `user,country`."""
    start = 0
    for row_count in _get_chunk_sizes(1e6 * scale):
        countries = np.char.add("country", rng.integers(0, 200, row_count).astype(str))
        yield _format_csv_rows(np.char.add("u", np.arange(start, start + row_count).astype(str)), countries)
        start += row_count


def generate_visits(rng, scale):
    """Yield 5M rows of `page,day`, of which 3.2M are distinct."""
    for row_count in _get_chunk_sizes(5e6 * scale):
        pages = np.char.add("/page/", rng.integers(0, int(14_000 * scale), row_count).astype(str))
        yield _format_csv_rows(pages, rng.integers(0, 365, row_count))


def generate_edges(rng, scale):
    """Yield 1M edges between 100,000 pages, with a skewed in-degree distribution."""
    page_count = int(1e5 * scale)
    for row_count in _get_chunk_sizes(1e6 * scale):
        yield _format_csv_rows(
            rng.integers(0, page_count, row_count), (page_count * rng.random(row_count) ** 2).astype(int)
        )


def generate_orders(rng, scale):
    """Yield 1.5M JSON objects with a nested dict and a list of dicts, for 200,000 customers."""
    for row_count in _get_chunk_sizes(1.5e6 * scale):
        customers, numbers = rng.integers(0, int(2e5 * scale), row_count), rng.integers(1, 10_000, (row_count, 3))
        for customer, (first, second, third) in zip(customers.tolist(), numbers.tolist(), strict=True):
            items = [{"sku": f"s{number}", "cents": number} for number in (first, second, third)[: 1 + first % 3]]
            client = {"os": ["ios", "android", "web"][second % 3], "version": third / 100, "is_new": first < 500}
            yield json.dumps({"customer": f"c{customer}", "client": client, "items": items, "coupon": None}) + "\n"


def generate_customers(rng, scale):
    """Yield 200,000 JSON objects with a nested dict and a list."""
    for index, number in enumerate(rng.integers(0, 200, int(2e5 * scale)).tolist()):
        address = {"country": f"country{number}", "zip": f"{index % 99_999:05}"}
        yield json.dumps({"id": f"c{index}", "address": address, "tags": ["a", "b"][: number % 3]}) + "\n"


def generate_lines(rng, scale):
    """Yield 400 MB of 100-byte lines."""
    for row_count in _get_chunk_sizes(4e6 * scale):
        block = LETTERS[rng.integers(0, 26, (row_count, 100), np.uint8)]
        block[:, -1] = ord("\n")
        yield block.tobytes().decode()


GENERATORS = {
    "words": generate_words,
    "prose": generate_prose,
    "one_line": generate_one_line,
    "events": generate_events,
    "skewed_events": generate_skewed_events,
    "users": generate_users,
    "visits": generate_visits,
    "edges": generate_edges,
    "orders": generate_orders,
    "customers": generate_customers,
    "lines": generate_lines,
}


def ensure_input_file(directory, name, scale, seed):
    """Return the path of the input `name` in `directory`, and generate the file if it does not exist."""
    path = directory / f"{name}-{scale:g}-{seed}.txt"
    if not path.exists():
        directory.mkdir(parents=True, exist_ok=True)
        temp_path = path.with_suffix(".tmp")
        with temp_path.open("w") as file:
            file.writelines(GENERATORS[name](np.random.default_rng([seed, len(name)]), scale))
        temp_path.rename(path)
    return path
