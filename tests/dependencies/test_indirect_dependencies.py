"""Dependencies that a UDF accesses only through a library, and unstable values that must not invalidate a job."""

import sqlite3
import textwrap
from contextlib import closing
from typing import NamedTuple

import polars as pl
import pytest

from tests.project import INLINE

JOB_TEMPLATE = """
import os, sys
from pathlib import Path
import luigi, mrflow
{preamble}

class Report(mrflow.Job):
    year = luigi.IntParameter(default=2026)

    def output(self):
        return mrflow.DatasetTarget("out", "text")

    def flow(self):
{flow}

if __name__ == "__main__":
    {main}
    sys.exit(not luigi.build([Report()], local_scheduler=True))
"""
INPUT_TABLE = 'mrflow.scan_csv("in.csv", types={"n": int})'
DATASET = "mrflow.from_sequence([1])"


class Case(NamedTuple):
    """A job whose only output line is the version, 1 or 2. `<N>` in any template is replaced by the version."""

    flow: str
    preamble: str = ""
    main: str = "pass"
    files: dict = {}
    environment: dict = {}
    prepare: object = None


def write_database(project, version):
    with closing(sqlite3.connect("app.db", isolation_level=None)) as database:
        database.executescript("create table if not exists audit(n); create table if not exists rates(rate)")
        database.executescript(f"delete from rates; insert into rates values ({version})")


def write_model(project, version):
    if version == 1:
        project.run_python("-c", "import pickle, model; pickle.dump(model.Model(), open('model.pkl', 'wb'))")


def write_partition(project, version):
    pl.DataFrame({"n": [1]}).write_parquet(f"reference/part={version}/0.parquet", mkdir=True)


RATE_FILES = {"reference/rates_2026.csv": "rate\n<N>\n"}
GET_RATE_TEMPLATE = """
    def get_rate(_):
        with {connection} as database:
            database.execute("insert into audit values (1)")
            return database.execute("select rate from rates").fetchone()[0]
"""
CHANGED_CASES = {
    "callback of pl.fold": Case(
        f'return {INPUT_TABLE}.select(pl.fold(pl.lit(0, pl.Int64), rules.add_scaled, ["n"]).cast(str))',
        "import polars as pl, rules",
        files={"rules.py": "def add_scaled(total, column):\n    return total + column * <N>\n"},
    ),
    "infinite literal in an expression with a UDF": Case(
        f'return {INPUT_TABLE}.select(((pl.col("n").map_elements(abs, pl.Int64) > LIMIT).cast(int) + 1).cast(str))',
        'import polars as pl\nLIMIT = float(["inf", "-inf"][<N> - 1])',
    ),
    "class of a pickled object": Case(
        f'return {DATASET}.map(lambda _: pickle.loads(Path("model.pkl").read_bytes()).predict())',
        "import pickle",
        files={"model.py": "class Model:\n    def predict(self):\n        return <N>\n"},
        prepare=write_model,
    ),
    "registered callback": Case(
        'return mrflow.from_sequence(["!rate 0"]).map(yaml.safe_load)',
        """
        import yaml

        def construct_rate(loader, node):
            return <N>

        yaml.SafeLoader.add_constructor("!rate", construct_rate)
        """,
    ),
    "class that registers itself": Case(
        'return mrflow.from_sequence(["!rate 0"]).map(lambda text: yaml.safe_load(text))',
        """
        import yaml

        class Rate(yaml.YAMLObject):
            yaml_tag, yaml_loader = "!rate", yaml.SafeLoader
            from_yaml = classmethod(lambda cls, loader, node: <N>)
        """,
    ),
    "variable that a library reads": Case(
        f'return {DATASET}.map(lambda _: config("RATE"))', "from decouple import config", environment={"RATE": "<N>"}
    ),
    "time zone of native code": Case(
        f"""return {DATASET}.map(lambda _: duckdb.sql("select hour(to_timestamp(0))").fetchall()[0][0])""",
        "import duckdb",
        environment={"TZ": "Etc/GMT-<N>"},
    ),
    "library state under __main__": Case(
        f"return {DATASET}.map(lambda _: np.get_printoptions()['precision'])",
        "import numpy as np",
        main="np.set_printoptions(precision=<N>)",
    ),
    "library state in flow()": Case(
        f"""
        digits = int(Path("digits").read_text())
        csv.field_size_limit(digits)
        return {DATASET}.map(lambda _: csv.field_size_limit())
        """,
        "import csv",
        files={"digits": "<N>"},
    ),
    "database that is read and written": Case(
        f"return {DATASET}.map(get_rate)",
        "\n    import sqlite3" + GET_RATE_TEMPLATE.format(connection='sqlite3.connect("app.db")'),
        prepare=write_database,
    ),
    "table that is only in a USING clause": Case(
        f"return {DATASET}.map(get_rate)",
        """
        import sqlite3

        def get_rate(_):
            with sqlite3.connect("app.db") as database:
                database.execute("insert into audit values (1)")
                query = "select max(a.rate) from (select 1 as rate union select 2) as a join rates using (rate)"
                return database.execute(query).fetchone()[0]
        """,
        prepare=write_database,
    ),
    "connection from import time": Case(
        f"return {DATASET}.map(jobs_module.get_rate)",
        "import jobs_module",
        files={
            "jobs_module.py": '\n    import sqlite3\n    DATABASE = sqlite3.connect("app.db")'
            + GET_RATE_TEMPLATE.format(connection="DATABASE")
        },
        prepare=write_database,
    ),
    "path that native code gets from an f-string": Case(
        f"""return {DATASET}.map(lambda _: duckdb.sql(f"from 'reference/rates_{{self.year}}.csv'").fetchall()[0][0])""",
        "import duckdb",
        files=RATE_FILES,
    ),
    "path that native code gets from a record": Case(
        'return mrflow.read_text("paths").map(lambda path: duckdb.read_csv(path).fetchall()[0][0])',
        "import duckdb",
        files=RATE_FILES | {"paths": "reference/rates_2026.csv\n"},
    ),
    "native read after an action, without artifacts": Case(
        f"""
        count = {DATASET}.count()
        return mrflow.from_sequence(duckdb.sql(f"from 'reference/rates_{{self.year}}.csv'").fetchall()[0][:count])
        """,
        'import duckdb\nluigi.configuration.get_config().set("mrflow", "keep_artifacts", "false")',
        files=RATE_FILES,
    ),
    "directory of a lazy frame": Case(
        f"""
        reference = pl.scan_parquet("reference/")
        return {DATASET}.map(lambda _: reference.collect().height)
        """,
        "import polars as pl",
        prepare=write_partition,
    ),
}


def write_project(project, case, version):
    def render_template(text):
        return textwrap.dedent(text).replace("<N>", str(version))

    flow = textwrap.indent(render_template(case.flow).strip("\n"), " " * 8)
    preamble, main = render_template(case.preamble), render_template(case.main)
    project.write_file("jobs.py", JOB_TEMPLATE.format(preamble=preamble, flow=flow, main=main))
    for name, text in ({"in.csv": "n\n1\n", "luigi.cfg": "[mrflow]\nscheduler=inline\n"} | case.files).items():
        project.write_file(name, render_template(text))
    project.environment = {name: render_template(value) for name, value in case.environment.items()}
    project.environment["PYTHONDONTWRITEBYTECODE"] = "1"
    if case.prepare:
        case.prepare(project, version)


@pytest.mark.parametrize("name", CHANGED_CASES)
def test_changed_indirect_dependency_updates_output(name, project):
    for version in 1, 2:
        write_project(project, CHANGED_CASES[name], version)
        project.run_python("jobs.py")
        assert project.read_output_lines() == [str(version)]
    assert "1 complete ones were encountered" in project.run_python("jobs.py")


COUNTRIES = '{"de", "fr", "it", "es", "pt", "nl", "be", "at"}'
UNCHANGED_CASES = {
    "loguru": Case(
        f'return {DATASET}.map(lambda number: logger.info("number={{}}", number) or number)',
        'from loguru import logger\nlogger.add("job.log")',
    ),
    "frame from a group_by": Case(
        f"""
        rates = pl.DataFrame({{"n": range(50)}}).group_by("n").len().sample(fraction=1, shuffle=True)
        return {INPUT_TABLE}.join(mrflow.from_frame(rates), on="n").select(pl.col("n").cast(str))
        """,
        "import polars as pl",
    ),
    "set in is_in": Case(
        f'return {INPUT_TABLE}.select(pl.col("n").cast(str).is_in({COUNTRIES}).cast(str))', "import polars as pl"
    ),
    "set passed to from_sequence": Case(f"return mrflow.from_sequence({COUNTRIES})"),
    "list from a set": Case(f"return mrflow.from_sequence(list({COUNTRIES}))"),
    "padding in a model's array": Case(
        f"return {DATASET}.map(lambda _: len(NODES))",
        """
        import numpy as np
        NODES = np.frombuffer(bytearray(os.urandom(32)), np.dtype([("is_leaf", "u1"), ("value", "f8")], align=True))
        NODES["is_leaf"] = NODES["value"] = 0
        """,
    ),
    "path from __file__": Case(
        f'return {DATASET}.map(lambda _: (BASE_DIRECTORY / "in.csv").stat().st_size)',
        "BASE_DIRECTORY = Path(__file__).parent",
    ),
}


@pytest.mark.parametrize("name", UNCHANGED_CASES)
def test_moved_project_is_up_to_date_in_new_process(name, project, tmp_path):
    project.directory = tmp_path / "original"
    write_project(project, UNCHANGED_CASES[name], 1)
    assert project.run_and_count_commits("Report", *INLINE)
    project.directory = project.directory.rename(tmp_path / "moved")
    assert "is up to date" in project.run_mrflow("run", "Report")
