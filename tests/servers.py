"""Fixtures that run real servers on the loopback interface."""

import socket
import uuid
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.project import Project, wait_until

SECRET = "planted-secret-5f0c1e"
_LOOPBACK_OPTIONS = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
_LOW_IDLE_CPU_ENVIRONMENT = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "10s",
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_server(directory, *arguments, environment=None):
    """Run `python *arguments`, with {port} replaced by a free port. Kill the process and its descendants on exit."""
    project, port = Project(directory), find_free_port()
    project.environment = environment or {}
    with open(project.directory / "log", "a") as log:
        process = project.start_python(*(argument.format(port=port) for argument in arguments), stdout=log)
        try:
            wait_until(lambda: is_listening(port))
            yield SimpleNamespace(project=project, port=port, log=log)
        finally:
            project.stop_processes()
            process.wait()


@contextmanager
def run_dask_scheduler(directory):
    arguments = "-m", "dask", "scheduler", "--port", "{port}", *_LOOPBACK_OPTIONS
    with run_server(directory, *arguments, environment=_LOW_IDLE_CPU_ENVIRONMENT) as service:
        service.address = f"tcp://127.0.0.1:{service.port}"
        worker_command = "-m", "dask", "worker", service.address, "--nthreads", "2", "--no-nanny", *_LOOPBACK_OPTIONS
        service.add_worker = lambda: service.project.start_python(*worker_command, stdout=service.log)
        service.count_workers = lambda: (directory / "log").read_text().count("Register worker")
        yield service


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Yield the address of a Dask scheduler with two workers, whose working directory has none of the user's files."""
    with run_dask_scheduler(tmp_path_factory.mktemp("cluster")) as service:
        for _ in range(2):
            service.add_worker()
        wait_until(lambda: service.count_workers() >= 2)
        yield service.address


@pytest.fixture
def luigid(tmp_path_factory):
    script = "import luigi.cmdline; luigi.cmdline.luigid()"
    environment = {"LUIGI_CONFIG_PATH": "luigid.cfg"}
    directory = tmp_path_factory.mktemp("luigid")
    (directory / "luigid.cfg").write_text(
        "[scheduler]\nworker_disconnect_delay=4\nprune_on_get_work=true\nstate_path=state.pickle\n"
    )
    with run_server(
        directory, "-c", script, "--address", "127.0.0.1", "--port", "{port}", environment=environment
    ) as service:
        yield f"http://127.0.0.1:{service.port}"


def make_s3_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def create_s3_bucket(endpoint):
    import s3fs

    filesystem = s3fs.S3FileSystem(key="dummy", secret="dummy", endpoint_url=endpoint, use_listings_cache=False)
    filesystem.mkdir(name := f"test-{uuid.uuid4().hex[:8]}")
    return SimpleNamespace(url=f"s3://{name}", fs=filesystem, endpoint=endpoint)


def run_moto_server(directory):
    return run_server(directory, "-m", "moto.server", "-H", "127.0.0.1", "-p", "{port}")


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with run_moto_server(tmp_path_factory.mktemp("moto")) as service:
        yield service


@pytest.fixture
def s3(moto, monkeypatch):
    """Return a new bucket. Environment variables direct every S3 client, also in subprocesses, to its endpoint."""
    endpoint = f"http://127.0.0.1:{moto.port}"
    for name, value in make_s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    bucket = create_s3_bucket(endpoint)
    bucket.count_requests = lambda: (moto.project.directory / "log").read_text().count("HTTP/1.1")
    return bucket


class Website(NamedTuple):
    """An HTTP server's document root and base URL."""

    directory: Path
    url: str


@pytest.fixture(scope="session")
def website(tmp_path_factory):
    """Yield a Website served by `http.server`, which does not support range requests."""
    directory = tmp_path_factory.mktemp("website")
    with run_server(directory, "-m", "http.server", "--bind", "127.0.0.1", "{port}") as service:
        yield Website(directory, f"http://127.0.0.1:{service.port}")
