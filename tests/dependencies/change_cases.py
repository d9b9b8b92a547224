"""Test cases for the dependencies of a mapper.

In each case, the mapper yields the version of one dependency, 1 or 2. `<N>` in a template is replaced by the version.
A setter is a function of `(project, version)` that puts the dependency into that version.
"""

import sqlite3
import subprocess
import sysconfig
import textwrap
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import write_file

JOB_TEMPLATE = """
import glob, json, os, subprocess, sys
from pathlib import Path
import luigi, mrflow
{preamble}

class MapperJob(mrflow.MapReduce):
    code_version = {code_version}
    mrflow_settings = {{"split_size": 2, "retries": 0}}

    def requires(self):
        return {{"lines": mrflow.Files("in.txt"){extra_requirement}}}

    def read_input(self):
        return mrflow.read_text(self.input()["lines"])

    def output(self):
        return mrflow.DatasetTarget("out", format="text")

    def mapper(self, line):
        yield {expression}
"""


@dataclass
class Case:
    expression: str  # The source of the expression that the mapper yields.
    set_version: Callable  # The setter that makes `expression` evaluate to a version.
    expected_reason: str  # A substring of the logged reason for the rerun.
    preamble: str = ""  # The module-level source before the job class.
    required_path: str = ""  # An additional file for `requires()`.
    is_code_change: bool = False  # True if a fixed `code_version` masks the change.

    def prepare(self, project, version, code_version=None):
        """Write jobs.py in `project`, and set the dependency to `version`."""
        extra_requirement = f', "extra": mrflow.Files({self.required_path!r})' if self.required_path else ""
        preamble = textwrap.dedent(self.preamble).replace("<N>", str(version))
        project.environment["PYTHONDONTWRITEBYTECODE"] = "1"
        source = JOB_TEMPLATE.format(
            preamble=preamble,
            expression=self.expression,
            extra_requirement=extra_requirement,
            code_version=code_version,
        )
        project.write_file("jobs.py", source)
        self.set_version(project, version)


def make_file_setter(path, text="<N>", mode=0o644):
    def set_version(project, version):
        Path(write_file(project.directory / path, text.replace("<N>", str(version)))).chmod(mode)

    return set_version


def combine_setters(*setters):
    return lambda project, version: [set_version(project, version) for set_version in setters]


def make_variable_setter(name, values=("1", "2")):
    """Return a setter of the environment variable `name`. `values` has one value per version, or None to unset it."""

    def set_version(project, version):
        project.environment.pop(name, None)
        project.environment.update({name: values[version - 1]} if values[version - 1] else {})

    return set_version


def make_presence_setter(present_version, path, text=""):
    """Return a setter that creates `path` for `present_version` and deletes it for the other version."""

    def set_version(project, version):
        (project.directory / path).unlink(missing_ok=True)
        if version == present_version:
            write_file(project.directory / path, text)

    return set_version


def make_parquet_setter(path):
    def set_version(project, version):
        pq.write_table(pa.table({"n": [version]}), write_file(project.directory / path, ""))

    return set_version


def write_sqlite_database(project, version):
    with closing(sqlite3.connect(project.directory / "rates.db")) as connection, connection:
        connection.executescript(f"drop table if exists t; create table t as select {version} as n")


def compile_extension(project, version):
    source = """#include <Python.h>
    static PyObject *get_rate(PyObject *self, PyObject *arguments) { return PyLong_FromLong(RATE); }
    static PyMethodDef methods[] = {{"get_rate", get_rate, METH_NOARGS, 0}, {0}};
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", 0, -1, methods};
    PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }"""
    include_flag = "-I" + sysconfig.get_path("include")
    output_path = project.directory / "fast.so"
    command = ["gcc", "-shared", "-fPIC", f"-DRATE={version}", include_flag, "-xc", "-", "-o", output_path]
    subprocess.run(command, input=source, text=True, check=True)


def make_package_setter(name, code, package_version="1", requires=""):
    """Return a setter that installs the package `name` in the site-packages directory of the project."""

    def set_version(project, version):
        site_packages = project.directory / "site-packages"
        project.environment["PYTHONPATH"] = ":".join([str(site_packages), str(Path(__file__).parents[2])])
        write_file(site_packages / name / "__init__.py", code.replace("<N>", str(version)))
        metadata = f"Name: {name}\nVersion: {package_version.replace('<N>', str(version))}\n{requires}"
        write_file(site_packages / f"{name}-0.dist-info/METADATA", metadata)

    return set_version


def skip_external_change(project, version):
    """Do nothing, because `Case.prepare` substitutes `version` into the preamble."""


RATE_SOURCE = "def get_rate():\n    return <N>\n"
set_wrapper_package = make_package_setter("wrapper", "from core import get_rate", requires="Requires-Dist: core\n")
CASES = {
    "opened file": Case("json.load(open('rates.json'))", make_file_setter("rates.json"), "rates.json"),
    "file relative to __file__": Case(
        "(Path(__file__).parent / 'r.txt').read_text()", make_file_setter("r.txt"), "r.txt"
    ),
    "file opened through a FileTarget": Case(
        "mrflow.FileTarget('r.txt').open().read()", make_file_setter("r.txt"), "r.txt"
    ),
    "file read in a thread": Case(
        "ThreadPoolExecutor(1).submit(Path('r.txt').read_text).result()",
        make_file_setter("r.txt"),
        "r.txt",
        "from concurrent.futures import ThreadPoolExecutor",
    ),
    "file cached by functools.cache": Case(
        "get_rate()",
        make_file_setter("r.txt"),
        "r.txt",
        "import functools\n@functools.cache\ndef get_rate(): return open('r.txt').read()",
    ),
    "file cached in a dict": Case(
        "get_rate()",
        make_file_setter("r.txt"),
        "r.txt",
        "CACHE = {}\ndef get_rate(): return CACHE.get(0) or CACHE.setdefault(0, open('r.txt').read())",
    ),
    "created file": Case("1 + os.path.exists('flag')", make_presence_setter(2, "flag"), "flag"),
    "deleted file": Case("2 - Path('flag').is_file()", make_presence_setter(1, "flag"), "flag"),
    "file size": Case(
        "os.path.getsize('r.txt')", lambda project, version: project.write_file("r.txt", "x" * version), "r.txt"
    ),
    "directory listing": Case(
        "len(os.listdir('ref'))",
        combine_setters(make_file_setter("ref/a"), make_presence_setter(2, "ref/b")),
        "the directory ref",
    ),
    "glob": Case(
        "len(glob.glob('*.ref'))", combine_setters(make_file_setter("a.ref"), make_presence_setter(2, "b.ref")), "*.ref"
    ),
    "Path.rglob": Case(
        "len(list(Path('ref').rglob('*.x')))",
        combine_setters(make_file_setter("ref/a.x"), make_presence_setter(2, "ref/deep/b.x")),
        "*.x",
    ),
    "non-UTF-8 file name": Case("open(b'r\\xff%41').read()", make_file_setter("r\udcff%41"), "%41"),
    "environment variable": Case("os.environ['RATE']", make_variable_setter("RATE"), "the variable RATE"),
    "unset environment variable": Case(
        "os.getenv('RATE', '1')", make_variable_setter("RATE", (None, "2")), "the variable RATE"
    ),
    "variable in a copy of os.environ": Case("dict(os.environ)['RATE']", make_variable_setter("RATE"), "RATE"),
    "os.environ.setdefault": Case(
        "os.environ.setdefault('RATE', '1')", make_variable_setter("RATE", (None, "2")), "RATE"
    ),
    "time zone": Case(
        "datetime.datetime.fromtimestamp(0).hour",
        make_variable_setter("TZ", ("UTC-1", "UTC-2")),
        "TZ",
        "import datetime",
    ),
    "configuration": Case(
        "luigi.configuration.get_config().get('custom', 'n')",
        make_file_setter("luigi.cfg", "[custom]\nn=<N>\n"),
        "luigi.cfg",
    ),
    "database": Case(
        "sqlite3.connect('rates.db').execute('select n from t').fetchone()[0]",
        write_sqlite_database,
        "rates.db",
        "import sqlite3",
    ),
    "database opened on import": Case(
        "DB.execute('select n from t').fetchone()[0]",
        write_sqlite_database,
        "rates.db",
        "import sqlite3\nDB = sqlite3.connect('rates.db', check_same_thread=False)",
    ),
    "file that pyarrow opens": Case(
        "pq.read_table('ref/' + line.replace(line, 'r') + '.parquet')['n'][0].as_py()",
        make_parquet_setter("ref/r.parquet"),
        "r.parquet",
        "import pyarrow.parquet as pq",
    ),
    "file named in SQL": Case(
        "duckdb.sql(\"select n from 'r.parquet'\").fetchall()[0][0]",
        make_parquet_setter("r.parquet"),
        "r.parquet",
        "import duckdb",
    ),
    "required file that native code opens": Case(
        "duckdb.read_parquet('teuqrap.r'[::-1]).fetchall()[0][0]",
        make_parquet_setter("r.parquet"),
        "r.parquet",
        "import duckdb",
        required_path="r.parquet",
    ),
    "shell script": Case("int(subprocess.check_output(['sh', 'r.sh']))", make_file_setter("r.sh", "echo <N>"), "r.sh"),
    "executable": Case(
        "int(subprocess.check_output('./r'))", make_file_setter("r", "#!/bin/sh\necho <N>", 0o755), "r changed"
    ),
    "file that a script reads": Case(
        "int(subprocess.getoutput('sh r.sh'))",
        combine_setters(make_file_setter("r.sh", "cat n.txt"), make_file_setter("n.txt")),
        "n.txt",
    ),
    "variable in a shell command": Case("int(os.popen('echo $RATE').read())", make_variable_setter("RATE"), "RATE"),
    "dynamically imported module": Case(
        "importlib.import_module('h' * 2).get_rate()",
        make_file_setter("hh.py", RATE_SOURCE),
        "hh.py",
        "import importlib",
        is_code_change=True,
    ),
    "import of a dynamically imported module": Case(
        "importlib.import_module('h' * 2).get_rate()",
        combine_setters(
            make_file_setter("hh.py", "from inner import get_rate"), make_file_setter("inner.py", RATE_SOURCE)
        ),
        "inner.py",
        "import importlib",
        is_code_change=True,
    ),
    "file that a dynamically imported module reads": Case(
        "importlib.import_module('hh').RATE",
        combine_setters(make_file_setter("hh.py", "RATE = open('r' + 'r').read()"), make_file_setter("rr")),
        "rr",
        "import importlib",
    ),
    "module in a directory added to sys.path": Case(
        "load_rate()",
        make_file_setter("lib/rules.py", RATE_SOURCE),
        "rules.py",
        "def load_rate():\n    sys.path.insert(0, 'lib')\n    import rules\n    return rules.get_rate()",
        is_code_change=True,
    ),
    "file executed by runpy": Case(
        "runpy.run_path('r.py')['get_rate']()",
        make_file_setter("r.py", RATE_SOURCE),
        "r.py",
        "import runpy",
        is_code_change=False,
    ),
    "C extension": Case("get_rate()", compile_extension, "fast.so", "from fast import get_rate", is_code_change=True),
    "transitive package dependency": Case(
        "wrapper.get_rate()",
        combine_setters(set_wrapper_package, make_package_setter("core", RATE_SOURCE, "<N>")),
        "the package wrapper",
        "import wrapper",
        is_code_change=True,
    ),
    "annotation": Case(
        "typing.get_type_hints(scale)['rate'].__args__[0]",
        skip_external_change,
        "the annotations in jobs",
        "import typing\ndef scale(rate: typing.Literal[<N>]): pass",
        is_code_change=True,
    ),
    "library configured on import": Case(
        "mimetypes.guess_type('a.custom')[0][-1]",
        skip_external_change,
        "what jobs runs on import",
        "import mimetypes\nMIME_TYPE = 'custom/<N>'\n"
        "def register_type(): mimetypes.add_type(MIME_TYPE, '.custom')\nregister_type()",
        is_code_change=True,
    ),
    "decimal context": Case(
        "len(str(decimal.Decimal(1) / 3)) - 2",
        skip_external_change,
        "the decimal context",
        "import decimal\ndecimal.getcontext().prec = <N>",
    ),
    "global from a file": Case("RATE", make_file_setter("r.json"), "RATE", "RATE = json.load(open('r.json'))"),
    "default argument from a variable": Case(
        "get_rate()", make_variable_setter("RATE"), "get_rate", "def get_rate(value=os.environ['RATE']): return value"
    ),
    "function selected on import": Case(
        "RULE()", make_variable_setter("RATE"), "<lambda>", "RULE = [lambda: 1, lambda: 2][int(os.environ['RATE']) - 1]"
    ),
}
