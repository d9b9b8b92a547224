"""All uses of Luigi's private API, and the patches of its `Worker` methods."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import luigi
import luigi.worker
from luigi.cmdline_parser import CmdlineParser
from luigi.execution_summary import _summary_dict
from luigi.setup_logging import InterfaceLogging

from mrflow.fingerprint import normalizers

# Luigi's internal attributes on task instances and task classes. They are excluded from fingerprints.
TASK_IDENTITY_ATTRIBUTES = ("_Task__hash", "param_kwargs", "task_id")
LUIGI_CLASS_ATTRIBUTES = ("_namespace_at_class_time", "_unconsumed_params")
normalizers.exclude_from_fingerprints(task_attributes=TASK_IDENTITY_ATTRIBUTES, class_members=LUIGI_CLASS_ATTRIBUTES)


class LenientConfig(luigi.Config):
    task_namespace = "mrflow"

    def _warn_on_wrong_param_types(self) -> None:
        """Suppress the warning for numbers in a TOML configuration, where Luigi expects strings."""


def get_tasks_by_status(worker: Any) -> dict[str, Any]:
    """Return the task sets of the execution summary of `worker`, keyed by statuses such as "completed" and "failed"."""
    return _summary_dict(worker)  # type: ignore[no-any-return]


def build_global_parser() -> argparse.ArgumentParser:
    return CmdlineParser._build_parser()  # type: ignore[no-any-return]


def create_task(factory: Any, parameters: Any) -> Any:
    """Return the task that `factory` creates from `parameters`, for `bulk_complete`.

    A Luigi range task passes a partial of the task class as `factory`, and a date without its parameter name.
    """
    if isinstance(parameters, dict):
        return factory(**parameters)
    if isinstance(parameters, list | tuple):
        return factory(*parameters)
    cls, bound_keywords = getattr(factory, "func", factory), getattr(factory, "keywords", {})
    date_parameter_classes = (luigi.parameter._DateParameterBase, luigi.parameter._DatetimeParameterBase)
    names = [
        name
        for name, parameter in cls.get_params()
        if name not in bound_keywords and isinstance(parameter, date_parameter_classes)
    ]
    return factory(**{names[0]: parameters}) if names else factory(parameters)


def disable_luigi_logging_setup() -> None:
    InterfaceLogging._configured = True


def disable_forking_if(predicate: Callable[[Any], bool]) -> None:
    """Make Luigi run each task that satisfies `predicate` in the worker process, regardless of `--workers`."""
    original_method = luigi.worker.Worker._create_task_process

    @functools.wraps(original_method)
    def create_task_process(worker: Any, task: Any) -> Any:
        process = original_method(worker, task)
        if predicate(task):
            process.use_multiprocessing = False
        return process

    luigi.worker.Worker._create_task_process = create_task_process  # type: ignore[method-assign]


def trigger_subclass_handlers(task: Any, base_class: type, event: str, *arguments: Any) -> None:
    """Call only those `event` handlers of `task` that are registered on `base_class` or one of its subclasses."""
    for cls, handlers in task._event_callbacks.items():
        for handler in handlers.get(event, ()) if issubclass(cls, base_class) and isinstance(task, cls) else ():
            handler(*arguments)


class _ConfigSnapshot:
    """An object whose unpickling restores the command line and the configuration in a child that was not forked."""

    def __reduce__(self) -> tuple[Any, ...]:
        config = luigi.configuration.get_config()
        values = (
            config.data
            if hasattr(config, "data")
            else {name: dict(config.items(name, raw=True)) for name in config.sections()}
        )
        return _restore_config, (CmdlineParser.get_instance(), values)


def _restore_config(parser: Any, values: dict[str, dict[str, Any]]) -> None:
    CmdlineParser._instance = parser
    for section, options in values.items():
        for name, value in options.items():
            luigi.configuration.get_config().set(section, name, value)


def propagate_to_children(get_state: Callable[[], object]) -> None:
    """Attach the configuration and the result of `get_state` to each task process.

    With the start methods spawn and forkserver, Luigi pickles the task process, which transfers both to the child.
    """
    original_method = luigi.worker.Worker._create_task_process

    @functools.wraps(original_method)
    def create_task_process(worker: Any, task: Any) -> Any:
        process = original_method(worker, task)
        process.mrflow_state = _ConfigSnapshot(), get_state()
        return process

    luigi.worker.Worker._create_task_process = create_task_process  # type: ignore[method-assign]


def wrap_worker_method(name: str, make_context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Run the `Worker` method `name` inside `make_context(worker)`.

    Luigi has no events for the start and end of scheduling (`add`) or of execution (`run`).
    """
    method = getattr(luigi.worker.Worker, name)

    @functools.wraps(method)
    def call_in_context(worker: Any, *arguments: Any, **options: Any) -> Any:
        with make_context(worker):
            return method(worker, *arguments, **options)

    setattr(luigi.worker.Worker, name, call_in_context)
