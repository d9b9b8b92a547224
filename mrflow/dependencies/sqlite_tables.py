"""Table-level dependency tracking for SQLite databases, so that code may read one table and write another."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import xxhash

# Called with the name of a table, as `format_table_name` returns it, and whether a statement writes to the table.
TableListener = Callable[[str, bool], None]


def format_table_name(database_path: str, table: str) -> str:
    return f"{database_path}/{quote(table.lower(), safe='')}"


def watch_connection(connection: Any, listener: TableListener) -> None:
    """Report the tables of each statement that `connection` prepares to `listener`."""
    sqlite3 = sys.modules["sqlite3"]
    with suppress(sqlite3.Error):  # The connection is closed, or belongs to another thread.
        cursor = sqlite3.Connection.cursor(connection)
        cursor.row_factory = None
        path = cursor.execute("pragma database_list").fetchone()[2]
        write_actions = sqlite3.SQLITE_INSERT, sqlite3.SQLITE_UPDATE, sqlite3.SQLITE_DELETE

        def authorize_action(action: int, table: str, column: str, schema: str | None, trigger: str) -> int:
            is_table_access = action == sqlite3.SQLITE_READ or action in write_actions
            if is_table_access and schema in ("main", None):
                listener(format_table_name(os.fsdecode(path), table), action in write_actions)
            return int(sqlite3.SQLITE_OK)

        if path:
            connection.set_authorizer(authorize_action)


def watch_new_connection(connection: Any, listener: TableListener) -> None:
    """Call `watch_connection` as soon as possible. The audit event precedes the initialization of `connection`."""

    def attach_authorizer(frame: object, event: str, argument: object) -> None:
        with suppress(sys.modules["sqlite3"].ProgrammingError):
            _ = connection.total_changes
            sys.setprofile(None)
            watch_connection(connection, listener)

    if sys.getprofile() is None:
        sys.setprofile(attach_authorizer)


@contextmanager
def _open_database(path: str) -> Iterator[Any]:
    import sqlite3  # Deferred to save start-up time.

    os.stat(path)
    try:
        with closing(sqlite3.connect(f"{Path(path).absolute().as_uri()}?mode=ro", uri=True, timeout=60)) as database:
            database.text_factory = os.fsdecode
            yield database
    except sqlite3.Error as error:
        raise OSError(f"Cannot read the SQLite database {path}: {error}") from error


def list_tables(path: str) -> list[str]:
    with suppress(FileNotFoundError), _open_database(path) as database:
        return [name for (name,) in database.execute("select name from sqlite_master where type = 'table'")]
    return []


def hash_table(name: str) -> str:
    """Return the digest of the definition and the rows of the table `name`."""
    path, table, hasher = os.path.dirname(name), unquote(os.path.basename(name)), xxhash.xxh3_128()
    with _open_database(path) as database:
        definition = database.execute("select sql from sqlite_master where name = ? collate nocase", [table]).fetchone()
        if definition is None and table != "sqlite_master":
            raise FileNotFoundError(name)
        hasher.update(ascii(definition).encode())
        cursor = database.execute('select * from "{}"'.format(table.replace('"', '""')))
        while rows := cursor.fetchmany(10_000):
            hasher.update(ascii(rows).encode())
    return hasher.hexdigest()
