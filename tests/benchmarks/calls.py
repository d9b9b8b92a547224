"""The rate of `map_concurrent` against a service with 50 ms of latency that rejects 5% of the calls.

python -m tests.benchmarks.calls
"""

import functools
import tempfile
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import aiohttp
import luigi

import mrflow
from tests.benchmarks.measure import build_mrflow_command, measure_process
from tests.mock_service import run_mock_service

RECORD_COUNT, CONCURRENCY, LATENCY_SECONDS = 20_000, 64, 0.05
RUN_COUNT = 3


def fetch_name(url, name):
    return urlopen(f"{url}/{name}").read().decode()


@functools.cache
def get_session():
    return aiohttp.ClientSession(raise_for_status=True)


async def fetch_name_asynchronously(url, name):
    async with get_session().get(f"{url}/{name}") as response:
        return await response.text()


class Enrich(mrflow.Job):
    url, client, rate = luigi.Parameter(), luigi.Parameter(), luigi.OptionalParameter(default=None)

    def output(self):
        return mrflow.DatasetTarget("out", "text")

    def flow(self):
        fetch = functools.partial(fetch_name if self.client == "urllib" else fetch_name_asynchronously, self.url)
        return mrflow.read_text("names.txt").map_concurrent(fetch, concurrency=CONCURRENCY, rate_limit=self.rate)


def measure_run(client, rate, retry_after, seed):
    """Return the figures of one run. The job runs twice, the second time with one more record."""
    options = {"latency_seconds": LATENCY_SECONDS, "rejection_rate": 0.05, "retry_after": retry_after}
    with tempfile.TemporaryDirectory() as directory, run_mock_service(**options, seed=seed) as service:
        arguments = ["--url", service.url, "--client", client, *(["--rate", f"{rate}/s"] if rate else [])]
        command, seconds = build_mrflow_command("tests.benchmarks.calls", "Enrich", *arguments), []
        for record_count in RECORD_COUNT, RECORD_COUNT + 1:
            Path(directory, "names.txt").write_text("".join(f"n{index}\n" for index in range(record_count)))
            seconds.append(measure_process(command, directory).seconds)
            assert service.answer_counts.total() == record_count
    times = [request_time for request_time, name in service.requests if name != f"n{RECORD_COUNT}"]
    ideal_seconds = len(times) / min(CONCURRENCY / LATENCY_SECONDS, rate or float("inf"))
    rates = [ideal_seconds / duration for duration in (seconds[0], times[-1] - times[0])]
    return seconds[0], *rates, service.max_concurrency, service.count_max_requests(1), seconds[1]


def measure_case(client, rate, retry_after):
    """Return the cells of one row. A run ends with the back-off of its last records, so it depends on the seed."""
    runs = [measure_run(client, rate, retry_after, seed) for seed in range(RUN_COUNT)]
    seconds, total_rates, call_rates, concurrencies, request_counts, rerun_seconds = zip(*runs, strict=True)
    medians = f"{median(seconds):.1f}", f"{median(total_rates):.0%}", f"{median(call_rates):.0%}"
    peaks = max(concurrencies), max(request_counts)
    return [client, rate or "", retry_after, *medians, *peaks, f"{median(rerun_seconds):.1f}"]


def main():
    header = "Client,Rate limit,Retry-After,Seconds,End to end,While calling,Most at once,Most in a second,Rerun"
    print("|", header.replace(",", " | "), "|\n" + "|---" * 9 + "|")
    for case in ("urllib", 0, "0"), ("aiohttp", 0, "0"), ("aiohttp", 0, "1"), ("aiohttp", 800, "0"):
        print("|", " | ".join(map(str, measure_case(*case))), "|", flush=True)


if __name__ == "__main__":
    main()
