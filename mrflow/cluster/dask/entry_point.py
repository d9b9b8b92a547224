"""The worker-side entry point, which Dask calls once per attempt."""

from __future__ import annotations

import asyncio
import ctypes
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import dask.config
from distributed import get_worker

from mrflow.batch.pickling import dump_code
from mrflow.cluster import module_distribution
from mrflow.cluster.dask.log_forwarding import forward_output
from mrflow.cluster.local.worker_status import get_status_writer
from mrflow.dependencies import cache_tracking
from mrflow.errors import ClusterError, UsageError
from mrflow.fingerprint.serialized_function import install_classes
from mrflow.stack_roles import attempt_entry_point
from mrflow.storage.commit_records import CommitRecord
from mrflow.worker.attempt import PartitionProgram, get_worker_name, run_and_commit
from mrflow.worker.failures import AttemptFailure, AttemptInterrupted, interrupted_thread_ids
from mrflow.worker.stack_traces import format_thread_stack


@dataclass
class ProcessEnvironment:
    """The driver's process state, which workers of the local cluster replicate."""

    working_directory: str
    variables: dict[str, str]
    import_path: list[str]


@dataclass
class JobPayload:
    """The inputs that all attempts of a phase share. It is sent to each worker once per phase."""

    run_id: str
    modules: dict[str, module_distribution.ModuleSource]
    pickled_program: bytes
    sentinel_path: str
    log_level: int
    environment: ProcessEnvironment | None

    @classmethod
    def from_program(cls, program: PartitionProgram[Any], sentinel_path: str, is_local: bool) -> JobPayload:
        environment = ProcessEnvironment(os.getcwd(), dict(os.environ), list(map(os.path.abspath, sys.path)))
        level = logging.getLogger().getEffectiveLevel()
        modules = module_distribution.collect_user_modules()
        return cls(program.run_id, modules, dump_code(program), sentinel_path, level, environment if is_local else None)


@dataclass
class _LoadedPayload:
    payload_id: str
    log_level: int
    program: PartitionProgram[Any]


# Modules, the working directory and stdout are process-wide, so a multithreaded worker runs one attempt at a time.
_attempt_lock = threading.Lock()
_loaded_payload: _LoadedPayload | None = None
_driver_variable_names: set[str] = set()
_thread_id_by_key: dict[str, int] = {}  # Contains only the running attempt.
status_directory: Path | None = None  # Set in workers of the local cluster.
_INTERRUPT_WAIT_SECONDS = 0.5


class AttemptMetadata(NamedTuple):
    """The parameters that are sent with every attempt."""

    key: str
    topic: str  # The Dask event topic that the driver subscribes to.
    owner_pid: int  # The driver process that submitted the attempt.
    payload_id: str
    delay_seconds: float


@attempt_entry_point
def run_attempt(
    metadata: AttemptMetadata, pickled_payload: bytes | None, pickled_partition: bytes
) -> CommitRecord | AttemptFailure | None:
    """Run one attempt and return its outcome, or None if the driver must resubmit it with `pickled_payload`."""
    global _loaded_payload
    with _attempt_lock:
        time.sleep(metadata.delay_seconds)
        # Without the synchronous scheduler, `compute()` in user code would deadlock waiting for this worker thread.
        with _report_activity(metadata), dask.config.set(scheduler="synchronous"):
            if _loaded_payload is None or _loaded_payload.payload_id != metadata.payload_id:
                if pickled_payload is None:
                    return None
                _loaded_payload = None
                try:
                    payload: JobPayload = pickle.loads(pickled_payload)
                    with _disable_signal_registration():
                        _loaded_payload = _LoadedPayload(metadata.payload_id, payload.log_level, _load_program(payload))
                except (ClusterError, OSError) as error:
                    return AttemptFailure.from_exception(error)
                except BaseException as error:
                    return _make_load_failure(error)
            with forward_output(metadata.topic, _loaded_payload.log_level):
                try:
                    return run_and_commit(_loaded_payload.program, pickle.loads(pickled_partition))
                except (UsageError, KeyboardInterrupt) as error:
                    return AttemptFailure.from_exception(error)


@contextmanager
def _report_activity(metadata: AttemptMetadata) -> Iterator[None]:
    def publish_status(key: str) -> None:
        worker = get_worker()
        if status_directory:
            get_status_writer(status_directory, worker.address).write_status(key, metadata.owner_pid)
        else:
            worker.log_event(metadata.topic, {"address": worker.address, "key": key, "name": get_worker_name()})

    publish_status(metadata.key)
    _thread_id_by_key[metadata.key] = threading.get_ident()
    try:
        yield
    finally:
        del _thread_id_by_key[metadata.key]
        publish_status("")


@contextmanager
def _disable_signal_registration() -> Iterator[None]:
    """Make `signal.signal` a no-op.

    Handlers that a module registers on import are intended for the driver, and registration raises an exception
    outside the main thread.
    """
    original_function = signal.signal
    setattr(signal, "signal", lambda signal_number, _: signal.getsignal(signal_number))  # noqa: B010
    try:
        yield
    finally:
        signal.signal = original_function


def get_attempt_stack_trace(key: str) -> str:
    return format_thread_stack(_thread_id_by_key.get(key, 0))


async def interrupt_attempt(key: str) -> bool:
    """Raise an exception in the thread of attempt `key`, and return True if the attempt has ended.

    Python code is interrupted immediately, but a blocking or native call is not.
    """
    if thread_id := _thread_id_by_key.get(key):
        interrupted_thread_ids.add(thread_id)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(AttemptInterrupted))
        await asyncio.sleep(_INTERRUPT_WAIT_SECONDS)
    return key not in _thread_id_by_key


def _make_load_failure(error: BaseException) -> AttemptFailure:
    failure = AttemptFailure.from_exception(error)
    failure.is_retryable = False
    failure.message = (
        f"A worker cannot load the job's code: {failure.message}\n"
        "Install the driver's versions of Python and mrflow, and the packages that the job imports, on every worker."
    )
    return failure


def _load_program(payload: JobPayload) -> PartitionProgram[Any]:
    if environment := payload.environment:
        os.chdir(environment.working_directory)
        for name in _driver_variable_names - environment.variables.keys():
            os.environ.pop(name, None)
        os.environ.update(environment.variables)
        _driver_variable_names.update(environment.variables)
        time.tzset()
        sys.path[:] = dict.fromkeys([*environment.import_path, *sys.path])
    module_distribution.install_modules(payload.run_id, payload.modules)
    program: PartitionProgram[Any] = pickle.loads(payload.pickled_program)
    if (program.settings.work_dir / payload.sentinel_path).get_info() is None:
        raise ClusterError(
            f"A Dask worker cannot access the work_dir {program.settings.work_dir}. "
            "Set --mrflow-work-dir to storage that the driver and every worker share, such as an s3:// URL."
        )
    install_classes(program.classes)
    for serialized_function in program.serialized_functions:
        install_classes(pickle.loads(serialized_function.pickled_classes))
        for binding in serialized_function.bindings:
            binding.set_value_if_different()
    program.tracking_spec.resolver.environment = environment.variables if environment else None
    cache_tracking.invalidate_stale_caches(program.tracking_spec.resolver)
    return program
