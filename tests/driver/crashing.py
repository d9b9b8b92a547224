"""Fault injection: storage that raises an I/O error, or simulates a crash, at its Nth operation."""

import errno
import os

import fsspec
from fsspec.implementations.local import LocalFileSystem


class SimulatedCrash(KeyboardInterrupt):
    """Simulated process termination: the current storage operation and all later ones have no effect."""


class FaultInjector:
    """A counter of wrapped storage operations that makes them fail from a scheduled index."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.schedule_fault(None)

    def schedule_fault(self, operation_index, crash=False, failure_count=1):
        """Restart the count, and make operations fail from the zero-based `operation_index`.

        With `crash`, all of them raise SimulatedCrash. Otherwise `failure_count` of them raise ENOSPC.
        """
        self.fault_index = operation_index
        self.should_crash = crash
        self.failure_count = failure_count
        self.operation_count = 0

    @property
    def has_triggered(self):
        return self.fault_index is not None and self.operation_count > self.fault_index

    def wrap_operation(self, function):
        def call_with_faults(*arguments, **options):
            self.operation_count += 1
            if self.has_triggered and self.should_crash:
                raise SimulatedCrash
            if self.has_triggered and self.operation_count <= self.fault_index + self.failure_count:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments, **options)

        return call_with_faults


FAULT_INJECTOR = FaultInjector()


class CrashingFileSystem(LocalFileSystem):
    """The `crash://` protocol: the local disk with fault injection, accessed through fsspec like an object store."""

    protocol = "crash"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("crash://").rstrip("/")

    def unstrip_protocol(self, name):
        return f"crash://{name}"

    def put_file(self, source, target, mode="overwrite", **options):
        if mode == "create" and os.path.exists(target):
            # s3fs raises this error when SeaweedFS rejects a conditional write.
            raise OSError(errno.EINVAL, "A precondition did not hold")
        FAULT_INJECTOR.wrap_operation(LocalFileSystem.cp_file)(self, source, target)

    def cp_file(self, source, target, **options):
        FAULT_INJECTOR.wrap_operation(LocalFileSystem.cp_file)(self, source, target)

    def rm_file(self, path):
        FAULT_INJECTOR.wrap_operation(os.remove)(path)

    def cat_file(self, path, **options):
        read_file = LocalFileSystem.cat_file
        if path.endswith(".data"):
            read_file = FAULT_INJECTOR.wrap_operation(read_file)
        return read_file(self, path, **options)


fsspec.register_implementation("crash", CrashingFileSystem, clobber=True)
