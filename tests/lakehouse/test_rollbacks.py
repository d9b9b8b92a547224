import datetime as dt

import pytest

import mrflow
from mrflow.formats.lakehouse import delta_log
from tests.helpers import build_task
from tests.lakehouse.tables import MODES, create_store, make_load_task, sort_rows

BASE_ROWS, FIRST_ROWS, SECOND_ROWS = [(0, "a", 0, False)], [(1, "b", 1, False)], [(1, "b", 2, False)]


@pytest.mark.parametrize("mode", MODES)
def test_task_writes_again_after_its_commit_is_rolled_back(table_format, store, mode):
    base_task = build_task(make_load_task([table_format], "base", "append", BASE_ROWS))
    base_version = store.get_version()
    task = build_task(make_load_task([table_format], "day", mode, FIRST_ROWS))
    expected_rows = sort_rows(store.read_frame().rows())
    store.restore_version(base_version)
    assert base_task.complete() and not task.complete()
    build_task(task)
    assert task.complete() and sort_rows(store.read_frame().rows()) == expected_rows


def test_restored_commit_of_a_task_is_replaced_and_not_duplicated(table_format, store):
    build_task(make_load_task([table_format], "base", "append", BASE_ROWS))
    base_version = store.get_version()
    build_task(make_load_task([table_format], "day", "append", FIRST_ROWS))
    first_version = store.get_version()
    store.restore_version(base_version)
    task = build_task(make_load_task([table_format], "day", "append", SECOND_ROWS))
    store.restore_version(first_version)
    assert not task.complete()
    build_task(task)
    assert sort_rows(store.read_frame().rows()) == BASE_ROWS + SECOND_ROWS


def test_delta_restore_to_a_timestamp_undoes_only_later_commits():
    store = create_store("delta")
    base_task = build_task(make_load_task(["delta"], "base", "append", BASE_ROWS))
    restore_time = dt.datetime.now(dt.UTC)
    task = build_task(make_load_task(["delta"], "day", "append", FIRST_ROWS))
    store.restore_version(restore_time)
    assert store.read_frame().rows() == BASE_ROWS
    assert base_task.complete() and not task.complete()


def create_iceberg_history_with_gap():
    """Run three appending tasks, and expire the snapshot of the second."""
    store, tasks, snapshot_ids = create_store("iceberg"), [], []
    for name in "abc":
        tasks.append(build_task(make_load_task(["iceberg"], name, "append", BASE_ROWS)))
        snapshot_ids.append(store.get_version())
    store.expire_versions(snapshot_ids[1:2])
    return store, tasks, snapshot_ids


def test_expired_iceberg_snapshot_is_not_taken_for_a_rollback():
    _, tasks, _ = create_iceberg_history_with_gap()
    assert all(task.complete() for task in tasks)


def test_iceberg_rollback_past_an_expired_commit_is_detected():
    store, tasks, snapshot_ids = create_iceberg_history_with_gap()
    store.restore_version(snapshot_ids[0])
    assert [task.complete() for task in tasks] == [True, False, False]


@pytest.mark.parametrize("is_file_rewritten", [False, True])
def test_earlier_commit_that_has_expired_is_found_by_its_files(table_format, store, is_file_rewritten):
    build_task(make_load_task([table_format], "day", "append", FIRST_ROWS + BASE_ROWS))
    first_version = store.get_version()
    task = build_task(make_load_task([table_format], "day", "append", SECOND_ROWS))
    store.restore_version(first_version)
    build_task(make_load_task([table_format], "other", "append", [(9, "c", 0, False)]))
    store.expire_versions([first_version])
    delta_log._entries.clear()
    if is_file_rewritten:
        store.delete_rows("id = 0")
        with pytest.raises(mrflow.MrflowError, match="history no longer shows"):
            task.complete()
    else:
        build_task(task)
        assert sort_rows(store.read_frame().rows()) == [*SECOND_ROWS, (9, "c", 0, False)]
