"""A fork server that runs a module or script in a new process without the half second of imports."""

import gc
import importlib
import json
import os
import re
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import chain

# The import of a user's module, which mrflow tracks, happens after the fork.
MRFLOW_MODULES = [
    "luigi",
    "mrflow.cli.arguments",
    "mrflow.cli.commands.run",
    "mrflow.api.mapreduce",
    "mrflow.worker.rows",
]
DATA_LIBRARIES = ["pandas", "pyarrow.parquet", "polars"]


class ForkServer:
    def __init__(self, modules):
        self._socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        script = f"import runpy; runpy.run_path({__file__!r})['serve_requests']({server_socket.fileno()}, {modules})"
        with server_socket, tempfile.TemporaryDirectory() as empty_directory:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", script], pass_fds=[server_socket.fileno()], cwd=empty_directory
            )
            self._socket.recv(64)

    def run_python(self, arguments, directory, environment):
        """Return the exit status and the combined output of `python *arguments`."""
        with tempfile.TemporaryFile("w+") as output:
            request = json.dumps([arguments, str(directory), environment]).encode()
            socket.send_fds(self._socket, [request], [output.fileno()])
            status = int(self._socket.recv(64))
            output.seek(0)
            return status, output.read()

    def close(self):
        self._socket.close()
        self._process.kill()
        self._process.wait()


class ForkServerPool:
    """Two servers for each set of imports. They alternate, so that consecutive commands have different hash seeds."""

    def __init__(self):
        self._servers = defaultdict(list)

    def get_server(self, job_source):
        """Return a server that has imported the data libraries only if `job_source` uses them."""
        uses_libraries = bool(re.search("polars|pandas|pyarrow|parquet", job_source))
        servers = self._servers[uses_libraries]
        servers.append(
            servers.pop(0) if len(servers) == 2 else ForkServer(MRFLOW_MODULES + DATA_LIBRARIES * uses_libraries)
        )
        return servers[-1]

    def close(self):
        for server in chain.from_iterable(self._servers.values()):
            server.close()


def serve_requests(socket_fd, modules):
    """Fork for each request. The child runs the command and then exits like any interpreter."""
    for name in modules:
        importlib.import_module(name)
    gc.freeze()
    with socket.socket(fileno=socket_fd) as connection:
        connection.send(b"ready")
        while True:
            request, fds, _, _ = socket.recv_fds(connection, 1 << 17, 1)
            if not request:
                return
            if (pid := os.fork()) == 0:
                break
            os.close(fds[0])
            connection.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    run_command(*json.loads(request), fds[0])


def run_command(arguments, directory, environment, output_fd):
    import luigi

    with open(os.devnull) as null_device:
        for source_fd, target_fd in (null_device.fileno(), 0), (output_fd, 1), (output_fd, 2):
            os.dup2(source_fd, target_fd)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    os.fsync = lambda _: None
    luigi.configuration.LuigiConfigParser.reload()
    sys.dont_write_bytecode = bool(environment.get("PYTHONDONTWRITEBYTECODE"))
    sys.path[:0] = map(os.path.abspath, [".", *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))])
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
