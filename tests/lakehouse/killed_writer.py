"""A process that runs one `WriteTableRows` task, and kills itself at an operation on the table's storage.

The arguments are the index of that operation, and the task's parameters as JSON.
"""

import json
import os
import signal
import sys
from contextlib import contextmanager
from itertools import count

import luigi
from pyiceberg.io.pyarrow import PyArrowFile

import mrflow
from mrflow.filesystem.path import Location
from tests.lakehouse.tables import WriteTableRows


def main(kill_index, parameters):
    operation_indices = count()

    def count_operation():
        if next(operation_indices) == int(kill_index):
            os.kill(os.getpid(), signal.SIGKILL)

    def wrap_call(owner, name):
        function = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: [count_operation(), function(*args, **options)][1])

    def wrap_create(create):
        @contextmanager
        def create_and_count(self, **options):
            with create(self, **options) as file:
                yield file
                if "/.mrflow/" not in self.path:
                    count_operation()  # The file is written, and not yet visible.

        return create_and_count

    task = WriteTableRows(**json.loads(parameters))
    snapshot_class = type(task.output()._load_snapshot())
    # `load_latest` runs before and after the commit. pyiceberg writes its manifests and metadata in between.
    for owner, name in (snapshot_class, "try_commit"), (snapshot_class, "load_latest"), (PyArrowFile, "create"):
        wrap_call(owner, name)
    for cls in [Location, *Location.__subclasses__()]:
        if "create" in vars(cls):
            cls.create = wrap_create(cls.create)
    luigi.configuration.get_config().set("mrflow", "scheduler", "inline")
    mrflow.run(task)


if __name__ == "__main__":
    main(*sys.argv[1:])
