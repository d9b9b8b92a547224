"""The runtime instance of an operation in one attempt, and the registry of operation implementations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, Generic, TypeVar

from mrflow.batch.base import B, Batch, iter_counted_batches
from mrflow.errors import MrflowError, is_transient_error
from mrflow.plan.physical import Operation
from mrflow.worker.attempt import Attempt
from mrflow.worker.batch_sizer import BatchSizer
from mrflow.worker.failures import BadRecordError, NotAPairError, RecordError, format_user_error, make_pair_error
from mrflow.worker.partition_spec import PartitionInput
from mrflow.worker.registry import Registry

AnyOperation = TypeVar("AnyOperation", bound=Operation, covariant=True)
# An implementation takes the operator and the batches of each input, and returns batches.
_implementations = Registry[Iterable[Batch]]()
implements = _implementations.register_types


class Operator(Generic[AnyOperation]):
    """The runtime state of one operation.

    It is reused across buckets, so that functions are unpickled and batch sizes are tuned once per partition.
    """

    def __init__(
        self,
        attempt: Attempt[Any],
        operation: AnyOperation,
        broadcast_reader: Callable[[], Iterable[Any]] = tuple,
        is_lazy: bool = False,
    ) -> None:
        import_module(operation.implementation_module)
        self.attempt, self.operation, self.read_broadcast_input = attempt, operation, broadcast_reader
        self.function: Any = operation.serialized_function and attempt.load_function(operation.serialized_function)
        self.batch_sizer = BatchSizer(attempt.settings.batch_bytes, is_lazy)
        self.memory_budget = attempt.operator_memory_budget
        self.input = PartitionInput()  # The input that the stage is currently reading for this operator.
        self.cached_state: Any = None  # Whatever the implementation caches across buckets.
        self.pair_consumer: Operation | None = None  # The downstream operation, if it requires (key, value) pairs.

    def run(self, *inputs: Iterable[Batch], **options: Any) -> Iterator[Batch]:
        """Apply the operation to `inputs`, and return its nonempty output batches."""
        return filter(None, _implementations[type(self.operation)](self, *inputs, **options))

    def count_records(self, counter_name: str, batches: Iterable[B]) -> Iterator[B]:
        """Yield `batches`, adding their record counts to the framework counter `counter_name`."""
        return iter_counted_batches(batches, partial(self.attempt.counters.add_framework_count, counter_name))

    def handle_record_error(self, batch: Batch, index: int, error: Exception) -> None:
        """Skip the record at `index`, for which a per-record function raised `error`. Raise if it cannot be skipped."""
        if isinstance(error, MrflowError) or is_transient_error(error):
            raise self.wrap_error(error, batch, index)
        message = format_user_error(error, self.operation.call)
        self.attempt.skip_bad_record(BadRecordError.from_batch(batch, index, message, error))

    def wrap_error(self, error: Exception, batch: Batch | None = None, index: int = 0) -> Exception:
        """Return the exception to raise for an `error` in user code, with `error` as its cause."""
        if isinstance(error, NotAPairError):
            location = batch.get_source_location(index) if batch else None
            return make_pair_error(self.pair_consumer or self.operation, location, error.record)
        if isinstance(error, MrflowError):
            return error
        message = format_user_error(error, self.operation.call)
        record_error = RecordError.from_batch(batch, index, message) if batch else RecordError(message)
        record_error.__cause__ = error
        return record_error

    @contextmanager
    def wrap_user_errors(self) -> Iterator[None]:
        """Wrap the exceptions of user code whose errors cannot be attributed to a single record."""
        try:
            yield
        except MrflowError:
            raise
        except Exception as error:
            raise self.wrap_error(error) from error
