"""Click sessionization by secondary sort. The input is CSV with the columns user, time (ISO 8601) and page.

mrflow run --module workflows.sessions Sessions --source-path clicks.csv
"""

import datetime as dt
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import luigi

import mrflow


class Sessions(mrflow.Job):
    source_path = luigi.Parameter()
    output_path = luigi.Parameter(default="output/sessions")
    idle_minutes = luigi.IntParameter(default=30)

    def requires(self) -> mrflow.Files:
        return mrflow.Files(self.source_path)

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(self.output_path, format="csv")

    def flow(self) -> mrflow.Dataset[dict[str, Any]]:
        clicks = mrflow.read_csv(self.input(), columns=["user", "time", "page"], types={"time": dt.datetime})
        return (
            clicks.key_by(itemgetter("user")).group_by_key(sort_values=itemgetter("time")).flat_map(self.split_sessions)
        )

    def split_sessions(self, user_and_clicks: tuple[str, Sequence[dict[str, Any]]]) -> Iterator[dict[str, Any]]:
        """Yield the sessions in `user_and_clicks`.

        The clicks are sorted by time and streamed from disk if they spilled, so only one session is in memory.
        """
        user, clicks = user_and_clicks
        session: dict[str, Any] = {}
        for click in clicks:
            if session and click["time"] - session["end"] > dt.timedelta(minutes=self.idle_minutes):
                yield session
                session = {}
            session = session or {"user": user, "landing_page": click["page"], "start": click["time"], "clicks": 0}
            session |= {"end": click["time"], "clicks": session["clicks"] + 1}
        yield session
