"""SIGKILL at every operation on a table's storage, in each mode. It takes minutes, so run it by name with pytest."""

import json
import os
import signal
import subprocess
import sys
from itertools import count

import pytest

from tests.helpers import build_task
from tests.lakehouse.tables import MODES, apply_to_model, create_store, make_load_task, sort_rows
from tests.project import ROOT


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_kill_leaves_one_snapshot_and_the_rerun_commits_once(table_format, storage, mode, request):
    s3 = request.getfixturevalue("s3") if storage == "s3" else None
    arguments = [table_format, s3.url, s3.endpoint] if s3 else [table_format]
    store, rows = create_store(*arguments), [(0, "a", 0, False), (1, "b", 0, False)]
    build_task(make_load_task(arguments, "first", "append", rows))
    for index in count():
        new_rows = [(0, "a", index + 1, False)]
        task = make_load_task(arguments, str(index), mode, new_rows)
        command = [sys.executable, "-m", "tests.lakehouse.killed_writer", str(index), json.dumps(task.param_kwargs)]
        status = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode
        assert status in (0, -signal.SIGKILL)
        earlier_rows, rows = rows, apply_to_model(mode, rows, new_rows)
        assert sort_rows(store.read_frame().rows()) == sort_rows(rows if task.complete() else earlier_rows)
        build_task(task)
        assert sort_rows(store.read_frame().rows()) == sort_rows(rows) and store.count_commits() == index + 2
        if status == 0:
            break
    assert index >= 5
