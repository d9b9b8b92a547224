import compileall
import gc
import os
import sys
from contextlib import closing

import luigi
import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from tests.fork_server import ForkServerPool
from tests.project import ROOT, Project

PROCESS_FIXTURES = frozenset({"project", "cluster", "luigid", "moto", "website"})
pytest_plugins = ["tests.servers"]
hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def pytest_sessionstart():
    """Precompile mrflow. Under PYTHONDONTWRITEBYTECODE, each of about 1,000 test subprocesses would compile it."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Starting its threads costs each subprocess CPU time.
    compileall.compile_dir(ROOT / "mrflow", quiet=1)


def pytest_collection_modifyitems(items):
    for item in items:
        if PROCESS_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    """Run each test inline in its own temporary directory, and yield a function that updates the mrflow settings."""
    monkeypatch.chdir(tmp_path)
    config = luigi.configuration.get_config()

    def update_settings(**values):
        for name, value in values.items():
            config.set("mrflow", name, "" if value is None else str(value))

    update_settings(scheduler="inline")
    monkeypatch.setattr(os, "fsync", lambda _: None)  # No test cuts the power.
    gc.collect()
    gc.freeze()  # Otherwise the collection after each inline attempt traverses everything that the suite has imported.
    yield update_settings
    config.remove_section("mrflow")
    luigi.task_register.Register.clear_instance_cache()


@pytest.fixture(scope="session")
def fork_servers():
    with closing(ForkServerPool()) as pool:
        yield pool


@pytest.fixture
def project(tmp_path, request):
    tests_startup = request.path.parent.name in ("tests", "cluster") or sys.platform != "linux"
    project = Project(tmp_path, None if tests_startup else request.getfixturevalue("fork_servers"))
    yield project
    project.stop_processes()
