"""`Job`: a Luigi task that is defined by a dataflow of datasets and tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

import luigi

from mrflow.api.dataset import Dataset
from mrflow.api.dataset_readers import from_sequence
from mrflow.counters import Counters
from mrflow.driver.run_context import RunContext
from mrflow.errors import UsageError, get_definition_site, truncated_repr
from mrflow.fingerprint.normalizers import RUN_STATE_ATTRIBUTES, get_task_state
from mrflow.tasks import sessions
from mrflow.tasks.flow_coroutine import Flow
from mrflow.tasks.freshness import is_fresh, use_freshness_cache
from mrflow.tasks.history import get_job_counters
from mrflow.tasks.monkeypatches import TASK_IDENTITY_ATTRIBUTES, create_task
from mrflow.tasks.step_tasks import ConciseFailureMixin, run_job

if TYPE_CHECKING:
    from mrflow.api.table import Table

# Overrides the result of `self.input()` while `mrflow.testing` runs a job.
test_inputs: ContextVar[Any] = ContextVar("test_inputs", default=None)


class Job(ConciseFailureMixin, luigi.Task):
    """A Luigi task that runs a dataflow as resumable steps.

    Subclasses define `requires()`, `output()` and `flow()`. mrflow reserves no attribute names other than those defined
    here.
    """

    code_version: ClassVar[Any] = None
    """If set, it replaces the code in fingerprints, so code edits cause no rerun until it changes."""

    mrflow_settings: ClassVar[Any] = {}
    """Overrides of the `[mrflow]` settings, such as `{"memory": "2GB"}`."""

    def flow(self) -> Dataset[Any] | Table | Mapping[Any, Dataset[Any] | Table] | None:
        """Return the dataset or table to write, or a dict of them with the keys of `output()`.

        It is called several times per run. A flow that ends in `foreach_partition` returns None, and its output is an
        empty marker file.
        """
        raise UsageError(f"{self.task_family} has no flow(). Define one that returns a Dataset.")

    def counters(self) -> Counters:
        """Return `{group: {name: count}}` for the finished output or, until then, for the committed partitions."""
        with closing(Flow(self)) as flow:
            return get_job_counters(flow)

    def complete(self) -> bool:
        """Return True if the output exists and is up to date with the job's code and inputs."""
        return is_fresh(self)

    @classmethod
    def bulk_complete(cls, parameter_tuples: Iterable[Any]) -> list[Any]:
        """Return the items of `parameter_tuples` whose job is complete.

        Luigi's range tasks call this. They would otherwise infer completeness from output paths, and treat a stale
        output as complete.
        """
        with use_freshness_cache():
            return [parameters for parameters in parameter_tuples if create_task(cls, parameters).complete()]

    def run(self) -> Iterator[Any]:
        """Run the job by yielding its steps to Luigi as dynamic dependencies."""
        if not RunContext.get_current().is_active:
            raise UsageError(f"Only a Luigi worker can call {self.task_family}.run(). Call mrflow.run(task) instead.")
        return run_job(self)

    def deps(self) -> Any:
        """Register the job with the current run and return its dependencies. Batch parameters are rejected."""
        if self.batchable:
            raise UsageError(
                f"{self.task_family}: the parameter {self.batch_param_names()[0]} has a batch_method, and Luigi cannot "
                "batch a task that has dynamic dependencies. "
                "Remove batch_method, or pass the whole batch as one parameter."
            )
        RunContext.get_current().jobs[self.task_id] = (
            self  # Luigi calls `deps` in the process that rebuilds the job's steps.
        )
        return super().deps()

    def input(self) -> Any:
        """Return the outputs of `requires()`, or the in-memory inputs while `mrflow.testing` runs the job."""
        return super().input() if test_inputs.get() is None else test_inputs.get()

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the scheduler or cached properties, which may contain stale data."""
        identity = {name: vars(self)[name] for name in TASK_IDENTITY_ATTRIBUTES}
        return get_task_state(self) | identity | dict.fromkeys(RUN_STATE_ATTRIBUTES)

    def _mrflow_get_results(self, names: list[Any] | None) -> dict[Any, Any]:
        """Call `flow()` and return its results by output name. Raise `UsageError` if they do not match `names`."""
        flow_result = self.flow()
        if flow_result is None and (session := sessions.active_session.get()) and session.has_submitted:
            session.has_marker_outputs = True
            return {name: from_sequence([], 1) for name in names or [None]}
        datasets = flow_result if isinstance(flow_result, Mapping) else {None: flow_result}
        flow_label = f"{self.task_family}.{get_definition_site('flow', self.flow)}"
        for dataset in datasets.values():
            if not hasattr(type(dataset), "_build_write_operation"):
                raise UsageError(
                    f"{flow_label} must return a Dataset or a Table, or a dict of them, but returned "
                    f"{truncated_repr(dataset)}. To write an action's value, return mrflow.from_sequence([value])."
                )
        if names is not None and datasets.keys() != set(names):
            actual, expected = _describe_names(list(datasets)), _describe_names(names)
            raise UsageError(
                f"{flow_label} returned {actual}, but output() has {expected}. Return a dataset for each target."
            )
        return {name: datasets[name] for name in names or datasets}


def _describe_names(names: list[Any]) -> str:
    return "one entry without a key" if names == [None] else f"the keys {names}"
