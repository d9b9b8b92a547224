"""Storage of an attempt's call results, together with the dependencies that the function has had so far."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

from mrflow.dependencies.audit_hooks import suppress_events
from mrflow.dependencies.static_dependencies import TrackingSpec
from mrflow.storage.call_results import CallResultStore
from mrflow.storage.dependency_records import DependencyRecord, DependencyType, merge_dependencies
from mrflow.worker.operator import Operator

FLUSH_INTERVAL_SECONDS = 0.5
_MAX_BUFFERED_BYTES = 8 << 20
_MAX_UNMERGED_FILES = 256


def _are_dependencies_valid(spec: TrackingSpec, records: list[DependencyRecord]) -> bool:
    current_records = {*spec.static_records, *spec.native_only_records}  # Only the driver can check a required target.
    return all(
        record in current_records or (record.type_tag is not DependencyType.REQUIRED and spec.resolver.is_valid(record))
        for record in merge_dependencies([records])
    )


class ResultRecorder:
    def __init__(self, operator: Operator[Any]) -> None:
        self._attempt, program = operator.attempt, operator.attempt.program
        with suppress_events():
            if operator.operation not in program.worker_cache:
                directory = self._attempt.work_directory / program.call_directories[operator.operation.function.digest]
                are_valid = partial(_are_dependencies_valid, program.tracking_spec)
                program.worker_cache[operator.operation] = CallResultStore(
                    directory, are_valid, program.settings.durable
                )
            self._store: CallResultStore = program.worker_cache[operator.operation]
            self._store.index_new_files()
        self._buffer: dict[bytes, bytes] = {}
        self._buffered_bytes, self._next_flush_time = 0, time.monotonic() + FLUSH_INTERVAL_SECONDS
        self._unmerged_names: list[str] = []
        self._used_names: set[str] = set()
        self._inherited_resources: set[tuple[DependencyType, str]] = set()
        self._dependencies: list[DependencyRecord] = []

    def find_result(self, key: bytes) -> bytes | None:
        """Return the stored payload for `key`, if any. Its dependencies become those of the attempt."""
        if key in self._buffer:
            return self._buffer[key]
        if (result := self._store.find_result(key)) is None:
            return None
        if result.file_name not in self._used_names:
            self._used_names.add(result.file_name)
            for record in self._store.dependencies_by_file[result.file_name]:
                if record.resource_key not in self._inherited_resources:  # All were valid when they were indexed.
                    self._inherited_resources.add(record.resource_key)
                    self._attempt.inherited_dependencies.append(record)
        return result.payload

    def add_result(self, key: bytes, payload: bytes) -> None:
        self._buffer[key] = payload
        self._buffered_bytes += len(payload)

    def flush_if_due(self) -> None:
        if time.monotonic() >= self._next_flush_time or self._buffered_bytes >= _MAX_BUFFERED_BYTES:
            self.flush_results(is_final=False)

    def flush_results(self, is_final: bool) -> None:
        self._next_flush_time = time.monotonic() + FLUSH_INTERVAL_SECONDS
        with suppress_events():
            if self._buffer:
                known_resources = {record.resource_key for record in self._dependencies}
                self._dependencies = [*self._dependencies, *self._attempt.snapshot_dependencies(known_resources)]
                self._unmerged_names.append(name := self._store.write_results(self._buffer, self._dependencies))
                self._used_names.add(name)
                self._buffer, self._buffered_bytes = {}, 0
            if len(self._unmerged_names) > (1 if is_final else _MAX_UNMERGED_FILES):
                # All dependencies are collected again, because a file may have changed since it was first read.
                self._store.merge_files(self._unmerged_names, self._attempt.snapshot_dependencies(set()))
                self._unmerged_names = []
