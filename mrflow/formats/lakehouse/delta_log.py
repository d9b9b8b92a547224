"""The reading of a Delta log to find the commits that a RESTORE has undone, which `deltalake` does not report."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from deltalake import DeltaTable
from deltalake.exceptions import TableNotFoundError

from mrflow.filesystem.path import Location


class _LogEntry(NamedTuple):
    version: int
    markers: dict[str, int]  # By application ID.
    restored_version: int | None  # None unless the entry is a RESTORE.


# By table URL, table ID and version. Log files are immutable, and every task of a table reads them.
_entries: dict[tuple[str, str, int], _LogEntry] = {}


class DeltaLog:
    def __init__(self, location: Location, table_id: str, load_table: Callable[[int], DeltaTable]) -> None:
        self._location, self._table_id, self._load_table = location, table_id, load_table

    def iter_commits(self, application_id: str, latest_version: int) -> Iterator[tuple[int, bool]]:
        """Yield the marker of each retained commit of `application_id`, newest first, and whether it is in effect."""
        ancestor_version = latest_version
        for version in range(latest_version, -1, -1):
            if (key := (self._location.url, self._table_id, version)) not in _entries:
                try:
                    _entries[key] = self._read_entry(version)
                except FileNotFoundError:
                    return
            entry, is_in_effect = _entries[key], version <= ancestor_version
            if application_id in entry.markers:
                yield entry.markers[application_id], is_in_effect
            if is_in_effect and entry.restored_version is not None:
                ancestor_version = entry.restored_version

    def _read_entry(self, version: int) -> _LogEntry:
        lines = (self._location / f"_delta_log/{version:020}.json").read().splitlines()
        actions = [json.loads(line) for line in lines if b'"txn"' in line or b'"commitInfo"' in line]
        markers = {action["txn"]["appId"]: action["txn"]["version"] for action in actions if action.get("txn")}
        info: dict[str, Any] = next((action["commitInfo"] for action in actions if action.get("commitInfo")), {})
        if info.get("operation") != "RESTORE":
            return _LogEntry(version, markers, None)
        target = str(info.get("operationParameters", {}).get("version"))
        return _LogEntry(version, markers, int(target) if target.isdecimal() else self._find_equal_version(version))

    def _find_equal_version(self, version: int) -> int:
        """Return the last version before `version` that has the same files, or else the last that has expired.

        That is the target of a RESTORE to a timestamp, whose time zone the log does not record.
        """
        candidate = version - 1
        try:
            paths = set(self._load_table(version).file_uris())
            while candidate > 0 and set(self._load_table(candidate).file_uris()) != paths:
                candidate -= 1
        except TableNotFoundError:
            pass
        return candidate
