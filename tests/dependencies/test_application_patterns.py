"""Data access patterns of real applications: a changed dependency updates the output, and otherwise nothing reruns."""

import gzip
import importlib.util
import os
import pickle
import shelve
import shutil
import sqlite3
import sys
import tarfile
import zipfile
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
import pytest

import mrflow
from mrflow.errors import OutputError
from tests.dependencies.change_cases import (
    RATE_SOURCE,
    Case,
    combine_setters,
    make_file_setter,
    make_package_setter,
    make_parquet_setter,
    make_presence_setter,
    make_variable_setter,
    skip_external_change,
)
from tests.helpers import build_and_list_computed, build_and_read, build_task, make_job, write_file
from tests.project import INLINE, Project


def make_case(expression, set_version, preamble=""):
    return Case(expression, set_version, "", preamble)


def make_zip_setter(path, member, text="<N>"):
    def set_version(project, version):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, text.replace("<N>", str(version)))

    return set_version


def write_tar_archive(project, version):
    with tarfile.open("r.tar", "w") as archive:
        archive.add(write_file("n", str(version)))


def write_shelf(project, version):
    with shelve.open("rates") as shelf:
        shelf["n"] = version


def write_duckdb_database(project, version):
    with duckdb.connect("r.duckdb") as connection:
        connection.execute(f"create or replace table t as select {version} as n")


def switch_release(project, version):
    write_file(f"releases/{version}/n.txt", str(version))
    Path("current").unlink(missing_ok=True)
    Path("current").symlink_to(f"releases/{version}")


def switch_user_directory(project, version):
    write_file(f"home{version}/n.txt", str(version))
    project.environment["HOME"] = str(project.directory / f"home{version}")


set_csv_file = make_file_setter("r.csv", "n\n<N>\n")
set_text_file = make_file_setter("r.txt")
SUBPROCESS_CASES = {
    "zip opened on import": make_case(
        "int(ZIP.read('n'))", make_zip_setter("r.zip", "n"), "import zipfile\nZIP = zipfile.ZipFile('r.zip')"
    ),
    "YAML file cached in a singleton": make_case(
        "Config.get_instance()['n']",
        make_file_setter("r.yaml", "n: <N>"),
        """
        import yaml
        class Config:
            cache = None
            @classmethod
            def get_instance(cls):
                cls.cache = cls.cache or yaml.safe_load(open('r.yaml'))
                return cls.cache
        """,
    ),
    "included template": make_case(
        "ENV.get_template('a.j2').render()",
        combine_setters(make_file_setter("t/a.j2", "{% include 'b.j2' %}"), make_file_setter("t/b.j2")),
        "import jinja2\nENV = jinja2.Environment(loader=jinja2.FileSystemLoader('t'))",
    ),
    "template loaded on import": make_case(
        "TEMPLATE.render()",
        make_file_setter("t/a.j2"),
        "import jinja2\nTEMPLATE = jinja2.Environment(loader=jinja2.FileSystemLoader('t')).get_template('a.j2')",
    ),
    "dotenv loaded on import": make_case(
        "os.environ['RATE']", make_file_setter(".env", "RATE=<N>"), "import dotenv\ndotenv.load_dotenv()"
    ),
    "dotenv loaded in the mapper": make_case(
        "dotenv.load_dotenv() and os.environ['RATE']", make_file_setter(".env", "RATE=<N>"), "import dotenv"
    ),
    "settings with a prefix": make_case(
        "Settings().rate",
        make_variable_setter("APP_RATE"),
        "from pydantic_settings import BaseSettings\nclass Settings(BaseSettings, env_prefix='app_'):\n    rate: int",
    ),
    "package resource": make_case(
        "resources.files('ref').joinpath('n.txt').read_text()",
        combine_setters(make_file_setter("ref/__init__.py", ""), make_file_setter("ref/n.txt")),
        "from importlib import resources",
    ),
    "package data": make_case(
        "int(pkgutil.get_data('ref', 'n.txt'))",
        combine_setters(make_file_setter("ref/__init__.py", ""), make_file_setter("ref/n.txt")),
        "import pkgutil",
    ),
    "module in a zip": make_case(
        "rules.get_rate()",
        make_zip_setter("lib.zip", "rules.py", RATE_SOURCE),
        "sys.path.insert(0, 'lib.zip')\nimport rules",
    ),
    "version of a package": make_case(
        "version('custom')", make_package_setter("custom", "", "<N>"), "from importlib.metadata import version"
    ),
    "array memory-mapped on import": make_case(
        "int(ARRAY[0])",
        lambda project, version: np.save("r.npy", [version]),
        "import numpy as np\nARRAY = np.load('r.npy', mmap_mode='r')",
    ),
    "npz file opened on import": make_case(
        "int(ARRAY['n'])",
        lambda project, version: np.savez("r.npz", n=version),
        "import numpy as np\nARRAY = np.load('r.npz')",
    ),
    "frame read on import": make_case(
        "int(FRAME.n[0])", set_csv_file, "import pandas as pd\nFRAME = pd.read_csv('r.csv')"
    ),
    "lazy frame created on import": make_case(
        "FRAME.collect().item()", set_csv_file, "import polars as pl\nFRAME = pl.scan_csv('r.csv')"
    ),
    "line from linecache": make_case("linecache.getline('r.txt', 1).strip()", set_text_file, "import linecache"),
    "file under a changed HOME": make_case("(Path.home() / 'n.txt').read_text()", switch_user_directory),
    "file cached by cached_property": make_case(
        "REFERENCE.rate",
        set_text_file,
        """
        import functools
        class Reference:
            @functools.cached_property
            def rate(self): return open('r.txt').read()
        REFERENCE = Reference()
        """,
    ),
    "file cached in a thread-local": make_case(
        "get_rate()",
        set_text_file,
        """
        import threading
        THREAD_LOCAL = threading.local()
        def get_rate():
            if not hasattr(THREAD_LOCAL, 'rate'): THREAD_LOCAL.rate = open('r.txt').read()
            return THREAD_LOCAL.rate
        """,
    ),
    "file cached in a decorator closure": make_case(
        "get_rate()",
        set_text_file,
        """
        def memoize(function):
            cache = {}
            return lambda: cache.get(0) or cache.setdefault(0, function())
        @memoize
        def get_rate(): return open('r.txt').read()
        """,
    ),
    "file cached in a function attribute": make_case(
        "get_rate()",
        set_text_file,
        """
        def get_rate():
            if not hasattr(get_rate, 'cache'): get_rate.cache = open('r.txt').read()
            return get_rate.cache
        """,
    ),
    "file read by a global thread pool": make_case(
        "POOL.submit(Path('r.txt').read_text).result()",
        set_text_file,
        "from concurrent.futures import ThreadPoolExecutor\nPOOL = ThreadPoolExecutor(1)",
    ),
    "file read with a rotating log handler": make_case(
        "LOG.warning('x' * 20) or open('r.txt').read()",
        set_text_file,
        """
        import logging.handlers
        LOG = logging.getLogger('custom')
        LOG.addHandler(logging.handlers.RotatingFileHandler('job.log', maxBytes=30, backupCount=2))
        """,
    ),
    "variable in a template": make_case(
        "string.Template('$RATE').substitute(os.environ)", make_variable_setter("RATE"), "import string"
    ),
    "variable in str.format": make_case("'{rate}'.format(**os.environ)", make_variable_setter("rate")),
    "variable in a ChainMap": make_case(
        "collections.ChainMap(os.environ, {'RATE': 1})['RATE']",
        make_variable_setter("RATE", (None, "2")),
        "import collections",
    ),
    "variable named in a file": make_case(
        "os.path.expandvars(open('r.txt').read())",
        combine_setters(make_file_setter("r.txt", "$RATE"), make_variable_setter("RATE")),
    ),
    "dialect registered from a file": make_case(
        "len(next(csv.reader(['a;b'], 'custom')))",
        lambda project, version: write_file("r.json", ['{"delimiter": ","}', '{"delimiter": ";"}'][version - 1]),
        "import csv\ncsv.register_dialect('custom', **json.load(open('r.json')))",
    ),
    "library configured from a variable": make_case(
        "csv.field_size_limit()",
        make_variable_setter("RATE"),
        "import csv\ncsv.field_size_limit(int(os.environ['RATE']))",
    ),
    "warning filter set on import": make_case(
        "get_rate()",
        skip_external_change,
        """
        import warnings
        warnings.simplefilter(['ignore', 'error'][<N> - 1], UserWarning)
        def get_rate():
            try: return warnings.warn('test warning') or 1
            except UserWarning: return 2
        """,
    ),
}
IN_PROCESS_CASES = {
    "gzipped pickle": make_case(
        "pickle.load(gzip.open('r.gz'))",
        lambda project, version: write_file("r.gz", gzip.compress(pickle.dumps(version))),
        "import gzip, pickle",
    ),
    "tar extracted to a temporary directory": make_case(
        "get_rate()",
        write_tar_archive,
        """
        import shutil, tempfile
        def get_rate():
            with tempfile.TemporaryDirectory() as directory:
                shutil.unpack_archive('r.tar', directory)
                return Path(directory, 'n').read_text()
        """,
    ),
    "shelve database": make_case(
        "get_rate()",
        write_shelf,
        "import shelve\ndef get_rate():\n    with shelve.open('rates') as shelf: return shelf['n']",
    ),
    "optional configparser file": make_case(
        "get_rate()",
        combine_setters(make_file_setter("a.ini", "[s]\nn=1"), make_presence_setter(2, "b.ini", "[s]\nn=2")),
        """
        import configparser
        def get_rate():
            config = configparser.ConfigParser()
            config.read(['a.ini', 'b.ini'])
            return config['s']['n']
        """,
    ),
    "new plugin": make_case(
        "len(list(pkgutil.iter_modules(['plugins'])))",
        combine_setters(make_file_setter("plugins/a.py", ""), make_presence_setter(2, "plugins/b.py")),
        "import pkgutil",
    ),
    "new file in an arrow dataset": make_case(
        "ds.dataset('ref').count_rows()",
        lambda project, version: make_parquet_setter(f"ref/{version}.parquet")(project, version),
        "import pyarrow.dataset as ds",
    ),
    "glob in SQL without a directory": make_case(
        "duckdb.sql(\"select n from 'r*.csv'\").fetchall()[0][0]", set_csv_file, "import duckdb"
    ),
    "file named in a query file": make_case(
        "duckdb.sql(Path('q.sql').read_text()).fetchall()[0][0]",
        combine_setters(set_csv_file, make_file_setter("q.sql", "select n from 'r.csv'")),
        "import duckdb",
    ),
    "file named in a long query": make_case(
        "duckdb.sql(QUERY).fetchall()[0][0]",
        set_csv_file,
        "import duckdb\nQUERY = \"select n from 'r.csv' where true" + " and n is not null" * 60 + '"',
    ),
    "duckdb database": make_case(
        "duckdb.connect('r.duckdb').sql('from t').fetchall()[0][0]", write_duckdb_database, "import duckdb"
    ),
    "file under a retargeted symlink": make_case("open('current/n.txt').read()", switch_release),
    "file under a resolved symlink": make_case("Path('current/n.txt').resolve().read_text()", switch_release),
    "symlink target": make_case("os.readlink('current')[-1]", switch_release),
    "size from scandir": make_case(
        "sum(entry.stat().st_size for entry in os.scandir('ref'))",
        lambda project, version: write_file("ref/a", "x" * version),
    ),
    "os.walk": make_case(
        "sum(len(names) for _, _, names in os.walk('ref'))",
        combine_setters(make_file_setter("ref/d/a"), make_presence_setter(2, "ref/d/b")),
    ),
    "file read after chdir": make_case(
        "get_rate()",
        make_file_setter("ref/n"),
        "import contextlib\ndef get_rate():\n    with contextlib.chdir('ref'): return open('n').read()",
    ),
    "file in a directory that the mapper writes to": make_case(
        "get_rate()",
        lambda project, version: write_file(f"ref/{version}.csv", ""),
        """
        def get_rate():
            open('ref/log', 'w').close()
            return sum(name.endswith('csv') for name in os.listdir('ref'))
        """,
    ),
    "file cached on disk": make_case(
        "get_rate()",
        set_text_file,
        """
        def get_rate():
            if not os.path.exists('cache') or os.path.getmtime('cache') < os.path.getmtime('r.txt'):
                Path('cache').write_text(Path('r.txt').read_text())
            return Path('cache').read_text()
        """,
    ),
    "file read through asyncio": make_case(
        "asyncio.run(asyncio.to_thread(Path('r.txt').read_text))", set_text_file, "import asyncio"
    ),
    "module run in a subprocess": make_case(
        "int(subprocess.check_output([sys.executable, '-m', 'tool']))", make_file_setter("tool.py", "print(<N>)")
    ),
}
CODE_VERSION_CASES = {
    "literal updated from a file": make_case(
        "CONFIG['n']",
        make_file_setter("r.json", '{"n": <N>}'),
        "CONFIG = {'n': 1}\nCONFIG.update(json.load(open('r.json')))",
    ),
    "default of a dataclass": make_case(
        "Config().n",
        make_variable_setter("RATE"),
        "import dataclasses\n@dataclasses.dataclass\nclass Config:\n    n: str = os.environ['RATE']",
    ),
    "argument of a decorator": make_case(
        "get_rate()",
        make_variable_setter("RATE"),
        """
        def multiply_by(factor): return lambda function: lambda: factor * function()
        @multiply_by(int(os.environ['RATE']))
        def get_rate(): return 1
        """,
    ),
    "module selected by a variable": make_case(
        "rules.get_rate()",
        combine_setters(
            make_file_setter("r1.py", "def get_rate(): return 1"),
            make_file_setter("r2.py", "def get_rate(): return 2"),
            make_variable_setter("RATE"),
        ),
        "import importlib\nrules = importlib.import_module('r' + os.environ['RATE'])",
    ),
    "definition selected by a variable": make_case(
        "get_rate()",
        make_variable_setter("RATE"),
        "if os.environ['RATE'] == '1':\n    def get_rate(): return 1\nelse:\n    def get_rate(): return 2",
    ),
    "literal selected by a variable": make_case(
        "RATE", make_variable_setter("RATE"), "RATE = 1\nif os.environ['RATE'] == '2':\n    RATE = 2"
    ),
    "template compiled on import": make_case(
        "TEMPLATE.render()", set_text_file, "import jinja2\nTEMPLATE = jinja2.Template(open('r.txt').read())"
    ),
    "rule evaluated from a file": make_case(
        "RULE()", make_file_setter("r.txt", "lambda: <N>"), "RULE = eval(open('r.txt').read())"
    ),
}


def assert_change_updates_output(project, case, *options, code_version=None):
    project.write_file("in.txt", "a\nb\n")
    case.prepare(project, 1, code_version)
    project.run_mrflow("run", "MapperJob", *options)
    assert project.read_output_lines() == ["1", "1"]
    assert project.run_and_count_commits("MapperJob", *options) == {}, project.output
    case.prepare(project, 2, code_version)
    project.run_mrflow("run", "MapperJob", *options)
    assert project.read_output_lines() == ["2", "2"]


@pytest.mark.parametrize("name", SUBPROCESS_CASES)
def test_changed_dependency_updates_output(name, project):
    assert_change_updates_output(project, SUBPROCESS_CASES[name], *INLINE)


@pytest.mark.parametrize("name", IN_PROCESS_CASES)
def test_changed_dependency_updates_output_in_same_process(name, project, monkeypatch):
    project.write_file("in.txt", "a\nb\n")
    IN_PROCESS_CASES[name].prepare(project, 1)
    spec = importlib.util.spec_from_file_location("in_process_jobs", project.directory / "jobs.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    assert build_and_read(module.MapperJob()) == ["1", "1"]
    assert build_and_list_computed(module.MapperJob()) == {}
    IN_PROCESS_CASES[name].set_version(project, 2)
    assert build_and_read(module.MapperJob()) == ["2", "2"]


@pytest.mark.parametrize("name", CODE_VERSION_CASES)
def test_code_version_does_not_mask_data_change(name, project):
    assert_change_updates_output(project, CODE_VERSION_CASES[name], *INLINE, code_version="1")


@pytest.mark.parametrize("name", ["package data", "file cached by cached_property", "included template"])
def test_changed_dependency_updates_output_on_cluster(name, project):
    assert_change_updates_output(project, SUBPROCESS_CASES[name], "--mrflow-workers", "1")


@pytest.mark.parametrize(
    "preamble", ["RATE = open('r.txt').read()", "RATE = os.environ['RATE']"], ids=["file", "variable"]
)
def test_keep_finished_recomputes_partition_whose_data_changed(preamble, project):
    rate_case = make_case("RATE", combine_setters(set_text_file, make_variable_setter("RATE")), preamble)
    project.write_file("in.txt", "a\n")
    for version in 1, 2:
        rate_case.prepare(project, version)
        project.run_mrflow("run", "MapperJob", *INLINE, "--mrflow-keep-finished")
        assert project.read_output_lines() == [str(version)]


def test_file_change_propagates_through_job_chain_with_two_luigi_workers(project):
    project.write_file(
        "jobs.py",
        """
        import luigi, mrflow

        class Day(mrflow.Job):
            day = luigi.IntParameter()
            def requires(self): return Day(self.day - 1) if self.day else []
            def output(self): return mrflow.DatasetTarget(f"day{self.day}", format="jsonl")
            def flow(self):
                if self.day:
                    return mrflow.read_jsonl(self.input()).map(lambda value: value * 10)
                return mrflow.from_sequence(["r.txt"]).map(lambda path: int(open(path).read()))
        """,
    )
    arguments = "Day", "--day", "2", "--workers", "2", *INLINE, "--mrflow-keep-artifacts", "false"
    for version in "12":
        write_file("r.txt", version)
        project.run_mrflow("run", *arguments)
        assert project.read_output_lines("day2") == [f"{version}00"]


SCRIPT = """
import os, time
import mrflow

def call_on_worker(function):
    return mrflow.from_sequence([0]).map(lambda _: function()).collect()[0]

def read_file(): return open("n.txt").read()
def get_hour(): return time.localtime(0).tm_hour
def get_variable(): return os.environ.get("RATE")

if __name__ == "__main__":
    call_on_worker(read_file)
    os.environ["RATE"] = "2"
    print("variable", call_on_worker(get_variable) == "2")
    os.environ["TZ"] = "UTC-5"
    time.tzset()
    print("timezone", call_on_worker(get_hour) == 5)
    os.chdir("other")
    print("directory", call_on_worker(read_file) == "2")
"""


@pytest.fixture(scope="module")
def script_output(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("script"))
    project.write_file("n.txt", "1"), project.write_file("other/n.txt", "2"), project.write_file("script.py", SCRIPT)
    project.write_file("luigi.cfg", "[mrflow]\nworkers=1\n")
    yield project.run_python("script.py")
    project.stop_processes()


@pytest.mark.parametrize("state", ["variable", "timezone", "directory"])
@pytest.mark.slow
def test_process_state_set_between_actions_propagates_to_workers(state, script_output):
    assert f"{state} True" in script_output


def test_reimported_module_may_remove_class_with_cache(project):
    cached_source = """
        class Config:
            cache = None
        def get_rate(_):
            Config.cache = Config.cache or open("r.txt").read()
            return Config.cache
        """
    project.write_file("rules.py", cached_source), project.write_file("r.txt", "1")
    project.write_file("luigi.cfg", "[mrflow]\nscheduler=inline\n")
    project.write_file(
        "script.py",
        """
        import sys, pathlib, mrflow, rules
        print(mrflow.from_sequence([0]).map(rules.get_rate).collect())
        pathlib.Path("rules.py").write_text("def get_rate(_): return open('r.txt').read()")
        pathlib.Path("r.txt").write_text("2")
        del sys.modules["rules"]
        import rules
        print(mrflow.from_sequence([0]).map(rules.get_rate).collect())
        """,
    )
    assert project.run_python("script.py").split() == ["['1']", "['2']"]


def make_mapper_job(function):
    """Return a job whose only record is the result of calling `function` in a mapper."""
    return make_job(lambda: mrflow.from_sequence([0]).map(lambda _: function()))


def test_file_cached_in_default_argument_is_tracked_in_same_process():
    def get_rate(cache={}):  # noqa: B006
        return cache.get(0) or cache.setdefault(0, Path("r.txt").read_text())

    task = make_mapper_job(get_rate)
    for version in "12":
        write_file("r.txt", version)
        assert build_and_read(task) == [version]


def test_write_ahead_log_of_symlinked_database_is_tracked_in_same_process():
    def get_rate():
        with closing(sqlite3.connect("r.db")) as reader:
            return reader.execute("select max(n) from t").fetchone()[0]

    task = make_mapper_job(get_rate)
    with closing(sqlite3.connect("real.db", isolation_level=None)) as writer:
        writer.executescript("pragma journal_mode=wal; create table t(n)")
        os.symlink("real.db", "r.db")
        for version in 1, 2:
            writer.execute("insert into t values (?)", [version])
            assert build_and_read(task) == [version]


def test_parent_of_symlinked_directory_resolves_to_parent_of_target():
    write_file("releases/1/x", ""), os.symlink("releases/1", "current")
    task = make_mapper_job(lambda: Path("current/../n.txt").read_text())
    for version in "12":
        write_file("releases/n.txt", version)
        assert build_and_read(task) == [version]


def test_glob_in_directory_with_brackets_detects_new_files():
    task = make_mapper_job(lambda: len(list(Path("ref[eu]").glob("*.csv"))))
    for version in 1, 2:
        write_file(f"ref[eu]/{version}.csv", "")
        assert build_and_read(task) == [version]


def test_retargeted_input_symlink_invalidates_despite_equal_size_and_mtime():
    task = make_job(lambda: mrflow.read_text("current/*.txt"))
    for version in "12":
        os.utime(write_file(f"releases/{version}/n.txt", version), (1e9, 1e9))
    for version in "121":
        os.symlink(f"releases/{version}", "next"), os.replace("next", "current")
        assert build_and_read(task) == [version]


def test_loop_limit_read_by_flow_after_action_is_tracked(settings):
    def flow():
        numbers = mrflow.from_sequence([40])
        while numbers.max() > int(Path("limit").read_text()):
            numbers = numbers.map(lambda value: value // 2).persist()
        return numbers

    settings(keep_artifacts=False)
    task = make_job(flow)
    for limit in 10, 20, 5:
        write_file("limit", str(limit))
        assert build_and_read(task) == [limit]


def test_upstream_output_globbed_by_mapper_is_tracked():
    upstream = make_job(lambda: mrflow.read_text("in.txt"), "upstream", "text")
    downstream = make_job(
        lambda: mrflow.from_sequence([0]).map(lambda _: [part.read_text() for part in Path("upstream").glob("part-*")]),
        requires=upstream,
    )
    for version in "12":
        write_file("in.txt", version)
        assert build_and_read(downstream) == [[f"{version}\n"]]


def test_renamed_input_changes_record_order():
    write_file("in/a", "1"), write_file("in/b", "2")
    task = make_job(lambda: mrflow.read_text("in/*"))
    assert build_and_read(task) == ["1", "2"]
    shutil.move("in/a", "in/c")
    assert build_and_read(task) == ["2", "1"]


@pytest.mark.parametrize("has_user_file", [True, False], ids=["with user file", "nested output only"])
def test_rerun_is_rejected_if_output_contains_nested_output(has_user_file):
    outer, inner = (
        make_job(lambda: mrflow.read_text("in.txt")),
        make_job(lambda: mrflow.from_sequence([7]), "out/summary"),
    )
    write_file("in.txt", "1")
    build_task(outer), build_task(inner)
    write_file("in.txt", "2")
    if has_user_file:
        write_file("out/notes.md", "user data")
    with pytest.raises(OutputError, match=r"notes\.md" if has_user_file else "summary/"):
        build_task(outer)
    assert list(outer.output().read()) == ["1"] and list(inner.output().read()) == [7]
    if has_user_file:
        assert Path("out/notes.md").read_text() == "user data"
