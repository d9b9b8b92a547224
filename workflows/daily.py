"""Daily top pages over a 30-day sliding window: standard Luigi tasks, a MapReduce and a Job in one pipeline.

    mrflow run --module workflows.daily RangeDaily --of Digest --start 2026-03-01 --stop 2026-03-04 --days-back 9999

Each day's log is aggregated once, into a `records` output that every window containing that day reads.
"""

import datetime as dt
import random
from collections.abc import Iterator
from typing import Any

import luigi
import luigi.tools.range

import mrflow

WINDOW_DAYS = 30


class Daily(luigi.Task):
    date = luigi.DateParameter()
    root = luigi.Parameter(default="output/daily")


class FetchLog(Daily):
    """A standard Luigi task that generates a synthetic request log for `date`, as a substitute for a download."""

    def output(self) -> mrflow.FileTarget:
        return mrflow.FileTarget(f"{self.root}/logs/{self.date}.log")

    def run(self) -> None:
        rng = random.Random(self.date.toordinal())
        with self.output().open("w") as log:
            for _ in range(500):
                log.write(f"GET /page/{int(rng.paretovariate(1))} {rng.choice([200, 200, 200, 404])}\n")


class CountViews(Daily, mrflow.MapReduce):
    def requires(self) -> Any:
        return self.clone(FetchLog)

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(f"{self.root}/views/{self.date}", format="records")

    def mapper(self, line: str) -> Iterator[tuple[str, int]]:
        _, page, status = line.split()
        self.incr_counter("status", status)
        if status == "200":
            yield page, 1

    def reducer(self, page: str, views: Iterator[int]) -> Iterator[tuple[str, int]]:
        yield page, sum(views)

    combiner = reducer


class TopPages(Daily, mrflow.Job):
    def requires(self) -> list[Any]:
        return [self.clone(CountViews, date=self.date - dt.timedelta(days)) for days in range(WINDOW_DAYS)]

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(f"{self.root}/top/{self.date}", format="csv", single_file=True)

    def flow(self) -> mrflow.Dataset[dict[str, Any]]:
        views = mrflow.read(self.input()).reduce_by_key(lambda left, right: left + right)
        top_pages = views.take_ordered(10, key=lambda pair: (-pair[1], pair[0]))
        return mrflow.from_sequence([{"page": page, "views": count} for page, count in top_pages], partitions=1)


class Digest(Daily):
    """A standard Luigi task that reads a job's output."""

    def requires(self) -> Any:
        return self.clone(TopPages)

    def output(self) -> mrflow.FileTarget:
        return mrflow.FileTarget(f"{self.root}/digest/{self.date}.txt")

    def run(self) -> None:
        with self.output().open("w") as digest:
            for row in self.input().read():
                digest.write(f"{row['page']} had {row['views']} views\n")
