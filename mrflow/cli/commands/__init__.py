"""The definitions of the subcommands, with their options and help text."""

from __future__ import annotations

import argparse
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mrflow.durations import parse_duration

_EXAMPLE_ARGUMENTS = "--module jobs WordCount --source-path 'logs/*.txt'"
_JSON_OPTION = {"--json": {"action": "store_true", "help": "print JSON, one line for each job"}}


def parse_duration_option(text: str) -> float:
    """Return the duration `text` in seconds. It must end with a unit."""
    with suppress(ValueError):
        if not text[-1:].isdigit():
            return parse_duration(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 30m, 12h or 7d")


@dataclass
class Subcommand:
    """The definition of a subcommand, which `run_command` in the submodule `name` of this package implements."""

    name: str
    summary: str
    options: dict[str, Any] = field(default_factory=dict)
    example: str = _EXAMPLE_ARGUMENTS
    requires_task: bool = True

    def _format_usage(self) -> str:
        task_usage = "--module MODULE Task [--param value ...]"
        if not self.requires_task:
            task_usage = f"[{task_usage}]"
        if self.options:
            return f"%(prog)s [options] {task_usage}"
        return f"%(prog)s {task_usage}"

    def build_parser(self, excluded_flags: Collection[str] = ()) -> argparse.ArgumentParser:
        parser = argparse.ArgumentParser(
            f"mrflow {self.name}",
            usage=self._format_usage(),
            description=self.summary,
            epilog=f"example:\n  mrflow {self.name} {self.example}\n\n"
            "Other arguments are passed to Luigi. --help after the task lists its parameters\n"
            "and the --mrflow-... settings.",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
            allow_abbrev=False,
        )
        for flag, argument_spec in self.options.items():
            if flag not in excluded_flags:
                parser.add_argument(flag, **argument_spec)
        return parser


_SUBCOMMAND_LIST = [
    Subcommand("run", "Run a task, or resume it. Exits 0 only if it is complete."),
    Subcommand(
        "plan",
        "Show the steps, what would run and why. Changes nothing.",
        _JSON_OPTION | {"--check": {"action": "store_true", "help": "exit with status 1 if anything would run"}},
    ),
    Subcommand(
        "status",
        "Show the state of a job and of those that it requires, and the last failure.",
        _JSON_OPTION | {"--stacks": {"action": "store_true", "help": "show the stack trace of each running attempt"}},
    ),
    Subcommand("counters", "Show the counters, for the job and for each step.", _JSON_OPTION),
    Subcommand(
        "cat",
        "Print the output's records, or a step's.",
        {
            "--step": {"metavar": "NAME", "help": "a step, such as map-1"},
            "--name": {"help": "the output to print, if the job has several"},
            "--limit": {"type": int, "metavar": "N", "help": "print only the first N records"},
            "--json": {"action": "store_true", "help": "print JSON Lines"},
        },
        f"--limit 10 {_EXAMPLE_ARGUMENTS}",
    ),
    Subcommand("blocks", "Show the shuffle files, their skew and the hottest keys.", _JSON_OPTION),
    Subcommand("verify", "Check every checksum and the counter identity.", _JSON_OPTION),
    Subcommand(
        "invalidate",
        "Force the next run to recompute a job or a step.",
        {"--step": {"metavar": "NAME", "help": "this step and its downstream steps (default: all)"}},
        f"--step reduce-1 {_EXAMPLE_ARGUMENTS}",
    ),
    Subcommand(
        "replay",
        "Run one partition in this process. Commits nothing.",
        {
            "--step": {"metavar": "NAME", "help": "default: the step that failed"},
            "--partition": {"type": int, "metavar": "N", "help": "default: the partition that failed"},
            "--pdb": {"action": "store_true", "help": "open the debugger on failure"},
            "--profile": {"action": "store_true", "help": "show the time spent in each function"},
        },
        f"--pdb {_EXAMPLE_ARGUMENTS}",
    ),
    Subcommand(
        "report",
        "Write the pipeline's state and the job's history as one HTML file.",
        {"--to": {"metavar": "FILE", "help": "default: <Task>-report.html"}},
    ),
    Subcommand(
        "gc",
        "Remove superseded artifacts and abandoned attempts.",
        {
            "--older-than": {
                "type": parse_duration_option,
                "default": 0,
                "metavar": "AGE",
                "help": "only files at least this old, such as 7d",
            },
            "--dry-run": {"action": "store_true", "help": "list the files without removing them"},
            "--json": {"action": "store_true", "help": "print JSON"},
        },
        "--older-than 7d --dry-run",
        requires_task=False,
    ),
]
SUBCOMMANDS = {subcommand.name: subcommand for subcommand in _SUBCOMMAND_LIST}


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version  # Deferred to save start-up time.

        print(f"mrflow {version('mrflow')}")
        parser.exit()


def build_main_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {subcommand.name:<12}{subcommand.summary}" for subcommand in _SUBCOMMAND_LIST)
    parser = argparse.ArgumentParser(
        "mrflow",
        usage="mrflow COMMAND --module MODULE Task [--param value ...]",
        description=f"MapReduce and cogroup as Luigi tasks.\n\ncommands:\n{listing}",
        epilog=f"example:\n  mrflow run {_EXAMPLE_ARGUMENTS}\n\n`mrflow COMMAND --help` lists its options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    parser.add_argument("subcommand", choices=SUBCOMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    return parser
