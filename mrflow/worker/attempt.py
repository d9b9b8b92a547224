"""One attempt to compute and commit a partition."""

from __future__ import annotations

import decimal
import json
import os
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic

from mrflow.batch.base import SourceLocation
from mrflow.config import Settings
from mrflow.counters import CounterAccumulator
from mrflow.dependencies.cache_detection import find_cache_clearer
from mrflow.dependencies.collector import collect_dependencies
from mrflow.dependencies.static_dependencies import TrackingSpec
from mrflow.dependencies.tracker import DependencyTracker
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.formats.base import ReadOptions
from mrflow.formats.file_listing import InputFile
from mrflow.plan.physical import Leaf, Operation
from mrflow.plan.steps import Step
from mrflow.stack_roles import attempt_entry_point
from mrflow.storage.artifacts import Artifact, ArtifactWriter, create_artifact
from mrflow.storage.commit_records import CommitRecord, ExecutionMetadata, publish_commit_record
from mrflow.storage.dependency_records import DependencyRecord, DependencyType
from mrflow.storage.metadata_files import load_document
from mrflow.worker.failures import AttemptFailure, AttemptInterrupted, BadRecordError, interrupted_thread_ids
from mrflow.worker.gc_tuning import defer_garbage_collection
from mrflow.worker.partition_spec import Partition, SpecT
from mrflow.worker.random_seeding import PartitionSeeder


@dataclass
class PartitionProgram(Generic[SpecT]):
    """The code and configuration that are common to all partitions of one phase of a step."""

    function: Callable[[Attempt[SpecT]], list[Artifact]]
    root: Operation
    code_id: str
    step_directory: str
    settings: Settings
    classes: dict[str, type]
    tracking_spec: TrackingSpec
    run_id: str
    call_directories: dict[str, str] = field(default_factory=dict)
    # What each operation has prepared, such as an index of its broadcast input. A worker keeps it for the phase.
    worker_cache: dict[object, Any] = field(default_factory=dict)

    @classmethod
    def from_step(
        cls,
        function: Callable[[Attempt[SpecT]], list[Artifact]],
        step: Step,
        settings: Settings,
        tracking_spec: TrackingSpec,
        run_id: str,
    ) -> PartitionProgram[SpecT]:
        return cls(
            function,
            step.root,
            step.code_id,
            step.directory,
            settings,
            step.classes,
            tracking_spec,
            run_id,
            step.call_directories,
        )

    @property
    def serialized_functions(self) -> list[SerializedFunction]:
        return [function for operation in self.root.list_operations() for function in operation.serialized_functions]

    @property
    def decimal_context(self) -> decimal.Context:
        """The decimal context captured with the user functions, which is the same for all of them."""
        functions = [
            operation.serialized_function
            for operation in self.root.list_operations()
            if operation.serialized_function and not isinstance(operation, Leaf)
        ]
        return next((function.decimal_context for function in functions if function.decimal_context), decimal.Context())


class Attempt(Generic[SpecT]):
    """The state of one attempt, from which its commit record is built.

    Its file names contain a unique id, because attempts of the same partition can run concurrently.
    """

    def __init__(self, program: PartitionProgram[SpecT], partition: Partition[SpecT]) -> None:
        self.program: PartitionProgram[SpecT] = program
        self.partition: Partition[SpecT] = partition
        self.settings, self.work_directory = program.settings, program.settings.work_dir
        self.counters = CounterAccumulator()
        self.metadata = ExecutionMetadata()
        self.records_read: Counter[str] = Counter()  # Records read from shuffles, by the leaf's index in the stage.
        self.inherited_dependencies: list[DependencyRecord] = []  # Those of the stored results that it reused.
        self.files_read: list[InputFile] = []
        self.read_options = ReadOptions(
            self.settings.batch_bytes, self.settings.max_record_size, self._handle_parse_error, self._handle_bytes_read
        )
        self._prefixed_splits = [split for split in partition.list_splits() if split.prefix_size]
        # The operations that buffer records share 2 * `memory`. The rest of the memory bound is for temporary copies.
        buffering_count = sum(operation.buffers_records for operation in program.root.list_operations())
        self.operator_memory_budget = 2 * self.settings.memory // max(2, buffering_count)
        self.has_shuffle_input = False
        # A probe discards its counters and bad records, because the main pass processes the same records.
        self.is_probing = False
        self._attempt_id = uuid.uuid4().hex[:12]
        self._created_paths: list[str] = []
        self._exit_stack = ExitStack()
        self._bad_record_writer: ArtifactWriter | None = None
        self._skipped_count = 0
        self._seeder = PartitionSeeder(f"{program.step_directory}/{partition.fingerprint}", self._exit_stack)
        self._item_strings: set[str] = set()
        self.dependency_tracker = DependencyTracker(
            program.tracking_spec.resolver, program.tracking_spec.user_package_paths
        )

    def register_cleanup(self, callback: Callable[[], object]) -> None:
        """Register `callback` to be called when the attempt ends, whether it succeeds or fails."""
        self._exit_stack.callback(callback)

    def load_function(self, serialized_function: SerializedFunction) -> Any:
        """Deserialize a new copy of `serialized_function`, and seed its random generators for this partition."""
        function = serialized_function.load()
        if serialized_function.has_random_generators:
            self._seeder.seed_reachable_generators(function)
        return function

    def load_items(self, items: SerializedFunction) -> Any:
        self._item_strings |= items.strings
        self.dependency_tracker.add_strings(items.strings)
        return items.load()

    @contextmanager
    def create_file(self, name: str, suffix: str = ".data") -> Iterator[ArtifactWriter]:
        sequence_suffix = f".{len(self._created_paths)}" if self._created_paths else ""
        path = (
            f"{self.program.step_directory}/{name}_{self.partition.index}_{self._attempt_id}{sequence_suffix}{suffix}"
        )
        self._created_paths.append(path)
        with create_artifact(self.work_directory, path, durable=self.settings.durable) as file:
            yield file

    def _handle_parse_error(self, location: SourceLocation, message: str) -> None:
        self.counters.add_framework_count("MAP_INPUT_RECORDS", 1)
        self.skip_bad_record(BadRecordError(message, location, location.record))

    def _handle_bytes_read(self, file: InputFile, end_offset: int) -> None:
        digests = self.metadata.whole_file_digests
        for split in self._prefixed_splits:
            if end_offset >= split.prefix_size and file.digest == split.file.digest and file.digest not in digests:
                digests.append(file.digest)

    def skip_bad_record(self, error: BadRecordError) -> None:
        """Append `error` to the attempt's bad-record file, or raise it if `max_bad_records` has been reached."""
        if self.is_probing:
            return
        if self._skipped_count >= self.settings.max_bad_records:
            raise error
        self._skipped_count += 1
        self.counters.add_framework_count("MAP_SKIPPED_RECORDS", 1)
        if self._bad_record_writer is None:
            self._bad_record_writer = self._exit_stack.enter_context(self.create_file("bad", ".jsonl"))
        self._bad_record_writer.write(json.dumps(error.to_dict()).encode() + b"\n")

    def snapshot_dependencies(self, known_resources: set[tuple[DependencyType, str]]) -> list[DependencyRecord]:
        """Return the dependencies so far, except `known_resources`. User code may be running in other threads."""
        tracker = self.dependency_tracker.copy_state(known_resources)
        records = collect_dependencies(tracker, self.program.tracking_spec, self._item_strings, lambda: None)
        return [record for record in records if record.resource_key not in known_resources]

    def run(self) -> CommitRecord:
        """Compute the partition, and return its commit record without publishing it."""
        start_time, start_cpu_time = time.time(), time.process_time()
        files: list[Artifact] = []
        tracking_spec = self.program.tracking_spec
        tracker = self.dependency_tracker
        try:
            tracker.watch_native_opens(tracking_spec)
            with (
                self._exit_stack,
                self.counters.collect_user_counters(),
                defer_garbage_collection(),
                decimal.localcontext(self.program.decimal_context),
            ):
                if tracking_spec.seed_digest:
                    self._seeder.seed_global_generators(tracking_spec.seed_digest)
                try:
                    with tracker.track_reads():
                        files = self.program.function(self)
                finally:
                    for file in self.files_read:
                        file.raise_if_file_changed()
            if threading.get_ident() in interrupted_thread_ids:
                raise AttemptInterrupted
            dependencies: list[DependencyRecord] = collect_dependencies(
                tracker,
                tracking_spec,
                self._item_strings,
                partial(find_cache_clearer, self.program.serialized_functions),
            )
        except BaseException:
            self.delete_files()
            # A failed attempt may still have populated a cache. An error here must not mask the attempt's error.
            with suppress(Exception):
                collect_dependencies(
                    tracker, tracking_spec, set(), partial(find_cache_clearer, self.program.serialized_functions)
                )
            raise
        finally:
            tracker.close()
        commit_record = CommitRecord(
            path=self.partition.get_commit_record_path(self.program.step_directory),
            files=files,
            counters={} if self.is_probing else self.counters.get_counters(),
            read_record_counts=dict(self.records_read),
            metadata=self.metadata,
            bad_records=self._bad_record_writer.artifact if self._bad_record_writer else None,
            worker=get_worker_name(),
            start_time=start_time,
            elapsed_seconds=time.time() - start_time,
            cpu_seconds=time.process_time() - start_cpu_time,
            dependencies=list(dict.fromkeys([*dependencies, *self.inherited_dependencies])),
            run_id=self.program.run_id,
        )
        self.delete_files(retained_paths={file.path for file in commit_record.list_artifacts()})
        return commit_record

    def delete_files(self, retained_paths: set[str] | frozenset[str] = frozenset()) -> None:
        for path in self._created_paths:
            if path not in retained_paths:
                with suppress(Exception):  # A file that remains is unreferenced, so `mrflow gc` deletes it.
                    (self.work_directory / path).remove()


@attempt_entry_point
def run_and_commit(program: PartitionProgram[SpecT], partition: Partition[SpecT]) -> CommitRecord | AttemptFailure:
    """Run `partition` and publish its commit record, unless another attempt has already committed it."""
    work_directory, start_time = program.settings.work_dir, time.time()
    interrupted_thread_ids.discard(threading.get_ident())
    try:
        if existing_record := load_document(
            work_directory / partition.get_commit_record_path(program.step_directory), CommitRecord
        ):
            return existing_record
        return publish_commit_record(
            work_directory, Attempt(program, partition).run(), durable=program.settings.durable
        )
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        failure = AttemptFailure.from_exception(error)
        failure.worker, failure.start_time, failure.elapsed_seconds = (
            get_worker_name(),
            start_time,
            time.time() - start_time,
        )
        return failure
    finally:
        interrupted_thread_ids.discard(threading.get_ident())


def get_worker_name(pid: int | None = None) -> str:
    return f"{socket.gethostname()}:{pid or os.getpid()}"
