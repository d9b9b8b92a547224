"""PageRank, iterated to convergence. Each input line is a link: a source and a target separated by whitespace.

    mrflow run --module workflows.pagerank PageRank --source-path links.txt

Each iteration starts with an action whose result is persisted, so a run killed in iteration 17 resumes there.
"""

from functools import partial
from operator import add

import luigi

import mrflow


def parse_link(line: str) -> list[tuple[str, str | None]]:
    """Return the link in `line` and an entry for its target, so that pages without outgoing links are included."""
    source, target = line.split()
    return [(source, target), (target, None)]


Page = tuple[list[str], float, float]  # (outgoing links, rank, absolute rank change in the last iteration)


def compute_contributions(row: tuple[str, Page]) -> list[tuple[str, float]]:
    _, (targets, rank, _) = row
    return [(target, rank / len(targets)) for target in targets]


def sum_delta_and_dangling_rank(pages: mrflow.Dataset[tuple[str, Page]]) -> tuple[float, float]:
    """Return the total rank change of `pages`, and the total rank of dangling pages (no outgoing links)."""
    page_statistics = pages.values().map(lambda page: (page[2], 0.0 if page[0] else page[1]))
    return page_statistics.reduce(lambda left, right: (left[0] + right[0], left[1] + right[1]))


class PageRank(mrflow.Job):
    source_path = luigi.Parameter()
    output_path = luigi.Parameter(default="output/pagerank")
    damping = luigi.FloatParameter(default=0.85)
    tolerance = luigi.FloatParameter(default=1e-6)
    most_rounds = luigi.IntParameter(default=200)

    def requires(self) -> mrflow.Files:
        return mrflow.Files(self.source_path)

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(self.output_path, format="tsv")

    def flow(self) -> mrflow.Dataset[tuple[str, float]]:
        groups = mrflow.read_text(self.input()).filter(str.strip).flat_map(parse_link).group_by_key()
        # The links are persisted with their partitioner, so no iteration shuffles them again.
        links = groups.map_values(lambda targets: sorted({target for target in targets if target})).persist()
        page_count = links.count()
        pages = links.map_values(lambda targets: (targets, 1 / page_count, 1.0)).persist()
        for _ in range(self.most_rounds):
            rank_delta, dangling_rank = sum_delta_and_dangling_rank(pages)
            if rank_delta < self.tolerance:
                break
            base_rank = (1 - self.damping + self.damping * dangling_rank) / page_count
            contributions = pages.flat_map(compute_contributions).reduce_by_key(add)
            pages = pages.join(contributions, how="left").map_values(partial(self.update_rank, base_rank)).persist()
        return pages.map_values(lambda page: page[1]).sort_by(lambda pair: -pair[1])

    def update_rank(self, base_rank: float, row: tuple[Page, float | None]) -> Page:
        (targets, previous_rank, _), contribution_sum = row
        rank = base_rank + self.damping * (contribution_sum or 0)
        return targets, rank, abs(rank - previous_rank)
