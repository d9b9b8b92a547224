"""Parsing of a command line into a Luigi task and the options of a subcommand."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import luigi
from luigi.cmdline_parser import CmdlineParser
from luigi.task_register import Register, TaskClassException

import mrflow.tasks.config  # noqa: F401  Registers the --mrflow-... options with Luigi's parser.
from mrflow.cli.commands import Subcommand
from mrflow.errors import UsageError
from mrflow.tasks.monkeypatches import build_global_parser


class PlaceholderTask(luigi.ExternalTask):
    """A placeholder root task: Luigi's parser requires one, but `gc` can run without a task."""

    task_namespace = "mrflow"


@contextmanager
def parse_command_line(subcommand: Subcommand, arguments: list[str]) -> Iterator[tuple[Any, Namespace]]:
    """Yield the task and options parsed from `arguments`, with Luigi's global parser installed for the context."""
    with ExitStack() as stack:
        try:
            options, luigi_arguments = _split_arguments(subcommand, arguments)
            parser: Any = stack.enter_context(CmdlineParser.global_instance(luigi_arguments))
            task = parser.get_task_obj()
        except (TaskClassException, luigi.parameter.ParameterException) as error:
            raise UsageError(str(error)) from None
        options.luigi = parser.known_args
        yield task, options


def _split_arguments(subcommand: Subcommand, arguments: list[str]) -> tuple[Namespace, list[str]]:
    """Return the parsed options of `subcommand`, and the remaining `arguments` for Luigi.

    A flag that both the subcommand and the task define belongs to the task if it follows the task name.
    """
    _, unparsed_arguments = subcommand.build_parser().parse_known_args(arguments)
    luigi_options, _ = build_global_parser().parse_known_args(unparsed_arguments)
    if luigi_options.core_module:
        _import_user_module(luigi_options.core_module)
    task_index = _find_task_index(arguments)
    if task_index is None:
        options, luigi_arguments = subcommand.build_parser().parse_known_args(arguments)
        if not subcommand.requires_task and not luigi_options.root_task:
            luigi_arguments = [PlaceholderTask.get_task_family(), *luigi_arguments]
        return options, luigi_arguments
    task_class = Register.get_task_cls(arguments[task_index])
    task_flags = ["--" + name.replace("_", "-") for name, _ in task_class.get_params()]
    options, leading_arguments = subcommand.build_parser().parse_known_args(arguments[:task_index])
    trailing_parser = subcommand.build_parser(excluded_flags=task_flags)
    options, trailing_arguments = trailing_parser.parse_known_args(arguments[task_index:], options)
    return options, leading_arguments + trailing_arguments


def _find_task_index(arguments: list[str]) -> int | None:
    task_names = set(Register.task_names())
    for index, argument in enumerate(arguments):
        if argument in task_names and arguments[index - 1] != "--module":
            return index
    return None


def _import_user_module(module_name: str) -> None:
    try:
        __import__(module_name)
    except ModuleNotFoundError as error:
        is_module_or_parent_missing = f"{module_name}.".startswith(f"{error.name}.")
        if not is_module_or_parent_missing:
            raise
        raise UsageError(
            f"There is no module {module_name!r}. For jobs.py in the current directory, pass --module jobs."
        ) from None
