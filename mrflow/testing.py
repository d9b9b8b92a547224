"""Helpers for testing jobs. They run the real engine in the current process, and write no output."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from mrflow.api.dataset import Dataset
from mrflow.api.dataset_readers import InMemoryInput
from mrflow.api.job import Job, test_inputs
from mrflow.api.mapreduce import MapReduce, build_mapper_operation, serialize_hooks
from mrflow.batch.base import collect_records
from mrflow.batch.pickling import take_snapshot
from mrflow.counters import Counters
from mrflow.errors import CallSite, UsageError, truncated_repr
from mrflow.plan import physical as ops
from mrflow.tasks import sessions
from mrflow.tasks.config import load_settings
from mrflow.tasks.script_session import ScriptSession

__all__ = ["CombinerError", "Outcome", "check_combiner", "run_job"]


@dataclass
class Outcome:
    """The result of `run_job`."""

    records: Any
    """The output records: a list or, for a job with several outputs, a dict of lists."""

    counters: Counters
    """The job's counters, as `{group: {name: count}}`."""


class CombinerError(AssertionError):
    """The job's result depends on how many times the combiner runs."""


def run_job(job: Job, inputs: Iterable[Any] | Mapping[Any, Any] | None = None, **settings: Any) -> Outcome:
    """Run `job` on the in-memory records `inputs`, or on its real input files if `inputs` is None.

    `inputs` has the structure of `requires()`, with a list of records in place of each task. Records are as the reader
    would return them: lines for text, dicts for CSV. A job that uses tables also accepts DataFrames, and its rows are
    returned as dicts. `settings` override the job's settings, as in `memory="1MB"`.
    """
    with _open_session(job, inputs, settings) as session:
        results = job._mrflow_get_results(None)
        operations = {name: result._to_record_operation() for name, result in results.items()}
        sinks = [
            ops.Materialize(call=CallSite("collect"), inputs=(operation,), counts_as_output=True)
            for operation in operations.values()
        ]
        records = dict(zip(operations, map(collect_records, session.collect_all_batches(sinks)), strict=True))
        return Outcome(records.get(None, records), session.get_counters())


def check_combiner(job: MapReduce, inputs: Iterable[Any] | Mapping[Any, Any] | None = None) -> None:
    """Raise `CombinerError` if the reducer's result for any key depends on how many times the combiner of `job` runs.

    `inputs` is as for `run_job`, and must produce at least one key with three or more values.
    """
    if not (callable(job.combiner) and callable(job.reducer)):
        raise UsageError(f"{job.task_family} must define combiner and reducer as Python methods for check_combiner.")
    with _open_session(job, inputs, {}):
        groups = Dataset[Any](build_mapper_operation(job)).group_by_key().collect()
    if not any(len(values) > 2 for _, values in groups):
        raise UsageError("No key in inputs has three or more values, so the check could not fail. Pass more records.")
    for key, group in groups:
        values = list(group)
        expected = _call_hook(job, "reducer", key, values)
        for scenario, run_combiner in _iter_combiner_scenarios(job, key, values):
            try:
                actual: object = _call_hook(job, "reducer", key, run_combiner())
            except Exception as error:
                actual = error
            if not _is_close(expected, actual):
                raise CombinerError(
                    f"{job.task_family}: the combiner cannot consume its own output, or changes the result.\n"
                    f"  key: {truncated_repr(key)}, with the values {truncated_repr(values)}\n"
                    f"  without the combiner: {truncated_repr(expected)}\n"
                    f"  with the combiner run {scenario}: {truncated_repr(actual)}\n"
                    "A combiner must yield values of the same type as its input: for a mean, (sum, count) pairs."
                )


def _iter_combiner_scenarios(job: MapReduce, key: Any, values: list[Any]) -> Iterator[tuple[str, Any]]:
    """Yield `(description, function)` for each way in which a shuffle can apply the combiner to `values`."""

    def combine_values(input_values: list[Any]) -> list[Any]:
        pairs = _call_hook(job, "combiner", key, input_values) if input_values else []
        if changed_keys := [pair[0] for pair in pairs if pair[0] != key and key == key]:
            raise CombinerError(f"the combiner yielded the different key {truncated_repr(changed_keys[0])}")
        return [value for _, value in pairs]

    yield "once", lambda: combine_values(values)
    for index in sorted({1, len(values) // 2, len(values) - 1}):
        yield "on two spills", lambda index=index: combine_values(values[:index]) + combine_values(values[index:])
        yield (
            "on its own output",
            lambda index=index: combine_values(combine_values(values[:index]) + combine_values(values[index:])),
        )


def _call_hook(job: MapReduce, hook_name: str, key: Any, values: list[Any]) -> list[Any]:
    """Return the output of the method `hook_name` of `job` on one group, including that of its `final_` hook."""
    init, function, final = serialize_hooks(job, hook_name).load()
    init()
    return [*map(take_snapshot, function(key, map(take_snapshot, values))), *(final() or ())]


def _is_close(left: Any, right: Any) -> bool:
    """Return True if `left` equals `right`, up to the rounding error of adding floats in a different order."""
    if isinstance(left, float) and isinstance(right, float):
        return math.isclose(left, right, abs_tol=1e-12) or (left != left and right != right)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_is_close, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_is_close(left[name], right[name]) for name in left)
    return bool(left == right)


@contextmanager
def _open_session(job: Job, inputs: Any, settings: Mapping[str, Any]) -> Iterator[ScriptSession]:
    with tempfile.TemporaryDirectory(prefix="mrflow-") as work_directory:
        overrides = {**job.mrflow_settings, "scheduler": "inline", "retries": 0, "work_dir": work_directory, **settings}
        with closing(ScriptSession(load_settings(overrides), job.task_family, track_counters=True)) as session:
            inputs_token = test_inputs.set(None if inputs is None else _wrap_inputs(job.requires(), inputs))
            session_token = sessions.active_session.set(session)
            try:
                yield session
            finally:
                sessions.active_session.reset(session_token)
                test_inputs.reset(inputs_token)


def _wrap_inputs(required: Any, inputs: Any) -> Any:
    """Return `inputs` in the structure of `required`, with an `InMemoryInput` in place of each task."""
    if isinstance(required, dict):
        if not isinstance(inputs, Mapping) or inputs.keys() != required.keys():
            raise UsageError(
                f"requires() returns a dict, so inputs must be a dict of lists, with the keys {[*required]}."
            )
        return {name: _wrap_inputs(required[name], inputs[name]) for name in required}
    if isinstance(required, list | tuple) and required:
        inputs = list(inputs)
        if len(inputs) != len(required) or not all(isinstance(item, list | dict) or _is_frame(item) for item in inputs):
            raise UsageError(
                f"requires() returns {len(required)} tasks, so inputs must be {len(required)} lists of records."
            )
        return list(map(_wrap_inputs, required, inputs))
    if isinstance(inputs, str):
        raise UsageError(
            f"inputs must be a list of records, not the string {truncated_repr(inputs)}. Use splitlines()."
        )
    return InMemoryInput(inputs if _is_frame(inputs) else list(inputs))


def _is_frame(value: object) -> bool:
    return any(hasattr(value, name) for name in ("collect_schema", "itertuples", "__arrow_c_stream__"))
