import csv
import datetime as dt
import gzip
import math
import random
import zipfile
from collections import Counter
from pathlib import Path

import duckdb
import luigi
import networkx
import pytest
from luigi.tools.range import RangeDaily

from mrflow.testing import run_job
from tests.helpers import build_and_read, build_task, get_job_history, write_file
from tests.project import ROOT
from workflows.cogroup import CogroupTour, LastDigits
from workflows.combiner_counters import CombinerCounters
from workflows.daily import CountViews, Digest
from workflows.flights import Delays
from workflows.pagerank import PageRank
from workflows.sessions import Sessions
from workflows.tfidf import InvertedIndex

DEBIAN_TEXT_PATHS = [Path("/usr/share/dictd/foldoc.dict.dz"), Path("/usr/share/wordnet/data.adv")]


@pytest.mark.parametrize(
    "command",
    [
        ["-m", "mrflow", "run", "--module", "workflows.wordcount", "WordCount", "--source-path", "in"],
        ["-m", "luigi", "--local-scheduler", "--module", "workflows.wordcount", "WordCount", "--source-path", "in"],
        ["-c", "import luigi, workflows.wordcount as w; luigi.build([w.WordCount('in')], local_scheduler=True)"],
    ],
    ids=["mrflow run", "luigi", "luigi.build"],
)
def test_word_count_matches_counter(project, command):
    """Count words in standard library sources, and in Debian's dict-foldoc and wordnet-base if they are installed."""
    for path in [Path(csv.__file__), Path(random.__file__), *filter(Path.exists, DEBIAN_TEXT_PATHS)]:
        write_file(f"in/{path.name.replace('.dz', '.gz')}", path.read_bytes())
    files = [
        (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") for path in Path("in").iterdir()
    ]
    expected = Counter()
    for file in files:
        with file:
            expected.update(file.read().split())
    project.environment = {"PYTHONPATH": str(ROOT)}
    project.run_python(*command)
    assert {
        word: int(count) for word, count in csv.reader(project.read_output_lines("output/wordcount"), delimiter="\t")
    } == expected


def test_combiner_counters_include_spill_merge_input():
    counters = build_task(CombinerCounters()).counters()
    assert (counters["framework"]["MAP_OUTPUT_RECORDS"], counters["framework"]["COMBINE_INPUT_RECORDS"]) == (
        10_000,
        10_056,
    )
    assert counters["combiner"]["SPILL_MERGE_INPUT_RECORDS"] == 56


def test_cogroup_and_joins_produce_expected_output():
    outputs = {name: dict(target.read()) for name, target in build_task(CogroupTour()).output().items()}
    inner, left, right = {1: ["apple", 100], 2: ["banana", 200]}, {3: ["orange", None]}, {4: [None, 400]}
    assert outputs.pop("letters") == {"a": [[1, 3], [100]], "b": [[2], [200]], "c": [[], [300]]}
    assert outputs == {"inner": inner, "left": inner | left, "right": inner | right, "full": inner | left | right}


def test_last_digits_runs_in_three_stages():
    groups = dict(build_and_read(LastDigits()))
    assert groups == {
        key: [[n for n in range(start, start + 999) if n % 10 == key] for start in (1, 1001)] for key in range(10)
    }
    stages = [
        (step.entry.step_type, len(step.commit_records))
        for step in get_job_history(LastDigits()).steps
        if step.commit_records
    ]
    assert stages == [("Map", 10), ("Map", 5), ("Cogroup", 4)]
    assert len(list(Path(".mrflow").glob("**/shuffle_*.data"))) == 15
    assert LastDigits().flow().explain().count("stage ") == 3


def test_inverted_index_computes_tfidf():
    first_path, second_path = (
        str(Path(write_file(f"in/{name}", text)).absolute())
        for name, text in [("1", "The cat\ncat, dog"), ("2", "the dog")]
    )
    index = {
        entry["word"]: [(document["path"], document["tfidf"]) for document in entry["documents"]]
        for entry in build_and_read(InvertedIndex("in"))
    }
    assert list(index.items()) == [
        ("cat", [(first_path, math.log(2) / 2)]),
        ("dog", [(second_path, 0), (first_path, 0)]),
        ("the", [(second_path, 0), (first_path, 0)]),
    ]


def test_sessions_split_on_inactivity():
    noon = dt.datetime(2026, 1, 1, 12)
    clicks = [
        {"user": "u", "time": noon + dt.timedelta(minutes=minute), "page": f"/{minute}"} for minute in (61, 0, 30, 70)
    ]
    sessions = run_job(Sessions("unused"), clicks).records
    assert [(session["landing_page"], session["clicks"], session["end"].minute) for session in sessions] == [
        ("/0", 2, 30),
        ("/61", 2, 10),
    ]
    write_file("in.csv", "user,time,page\nu,2026-01-01 12:00,/a\n")
    assert build_and_read(Sessions("in.csv"))[0]["start"] == "2026-01-01 12:00:00"


def compute_networkx_ranks(graph):
    """Return the PageRank of `graph` from networkx's pure-Python implementation. The default one requires scipy."""
    return networkx.algorithms.link_analysis.pagerank_alg._pagerank_python(graph, tol=1e-13, max_iter=1000)


@pytest.mark.slow
def test_pagerank_matches_networkx():
    graph = networkx.gnm_random_graph(40, 90, seed=1, directed=True)
    graph.remove_nodes_from(list(networkx.isolates(graph)))
    write_file("in", "".join(f"{source} {target}\n" for source, target in graph.edges))
    ranks = {int(page): float(rank) for page, rank in build_and_read(PageRank("in"))}
    assert ranks == pytest.approx(compute_networkx_ranks(graph), abs=1e-6)
    assert list(ranks.values()) == sorted(ranks.values(), reverse=True)
    assert (
        sum("shuffle for group_by_key" in step.entry.description for step in get_job_history(PageRank("in")).steps) == 1
    )
    assert not any("shuffle for join" in step.entry.description for step in get_job_history(PageRank("in")).steps)


@pytest.mark.slow
def test_daily_window_counts_each_day_once():
    start_date = dt.date(2026, 3, 1)
    days = RangeDaily(of=Digest, start=start_date, stop=start_date + dt.timedelta(2), days_back=10**5)
    assert luigi.build([days], local_scheduler=True, log_level="WARNING")
    assert len(list(Path("output/daily/views").iterdir())) == 31
    lines = [
        line
        for day in range(30)
        for line in Path(f"output/daily/logs/{start_date - dt.timedelta(day)}.log").read_text().splitlines()
    ]
    assert (
        Path(f"output/daily/digest/{start_date}.txt")
        .read_text()
        .startswith(f"/page/1 had {lines.count('GET /page/1 200')} views\n")
    )
    assert sum(CountViews(date=start_date).counters()["status"].values()) == 500


def compute_expected_delays(flights_path, directory):
    return duckdb.sql(f"""
        SELECT name, manufacturer, count(*), round(avg(arr_delay), 9), max(arr_delay),
            round(avg((arr_delay > 15)::INT), 9)
        FROM read_csv('{flights_path}', nullstr='NA') LEFT JOIN read_csv('{directory}/planes.csv') USING (tailnum)
        JOIN read_csv('{directory}/airlines.csv') USING (carrier) WHERE arr_delay IS NOT NULL GROUP BY ALL ORDER BY 1, 2
    """).fetchall()


def read_delays(directory):
    return duckdb.sql(f"""
        SELECT airline, maker, flights, round(mean_delay, 9), worst_delay, round(share_late, 9)
        FROM read_parquet('{directory}/*/*.parquet') ORDER BY 1, 2
    """).fetchall()


def test_flight_delays_match_duckdb():
    rng = random.Random(0)
    rows = [
        (rng.choice("AB"), rng.choice(["N1", "N2", "N3", "NA"]), rng.choice(["NA", -5, 15, 40])) for _ in range(200)
    ]
    write_file("flights.csv", "carrier,tailnum,arr_delay\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    write_file("data/airlines.csv", 'carrier,name\nA,"Air, Inc."\nB,B/Air\n')
    write_file("data/planes.csv", "tailnum,manufacturer\nN1,BOEING\nN2,AIRBUS\n")
    with zipfile.ZipFile("data/flights.csv.zip", "w") as archive:
        archive.write("flights.csv")
    build_task(Delays("data"))
    assert read_delays("output/delays") == compute_expected_delays("flights.csv", "data")
