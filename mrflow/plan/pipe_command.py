"""A command line that records are piped through, with the scripts that it references."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mrflow.errors import CallSite, UsageError
from mrflow.tokens import fingerprint_token

SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".awk", ".sed", ".pl", ".rb", ".js", ".R", ".jq", ".lua", ".sql")
_SHELL_OPERATORS = {"|", "||", "&&", ";", "&", ">", ">>", "<", "2>", "2>&1"}
_QUOTED_PATTERN = re.compile(r"\\.|'[^']*'|" + r'"(?:\\.|[^"\\])*"')
_MAX_SCRIPT_BYTES = 16 << 20
_SYSTEM_PREFIXES = ("/usr/", "/bin/", "/sbin/")


@fingerprint_token("Script")
class Script(NamedTuple):
    path: str  # As written in the command.
    content: bytes
    is_executable: bool


@fingerprint_token("Command", "arguments variables scripts checks_status")
@dataclass(frozen=True)
class Command:
    arguments: tuple[str, ...]
    variables: dict[str, str]  # Added to the worker's environment.
    scripts: tuple[Script, ...]
    checks_exit_code: bool

    def __str__(self) -> str:
        return shlex.join(self.arguments)


def parse_command(
    line: str | Sequence[str | os.PathLike[str]],
    variables: Mapping[str, object] | None,
    call: CallSite,
    checks_exit_code: bool = True,
) -> Command:
    """Return the `Command` for `line`. As in PySpark and Hadoop, a string is tokenized and runs without a shell."""
    try:
        arguments = shlex.split(line) if isinstance(line, str) else [os.fspath(argument) for argument in line]
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"{call}: {line!r} is not a valid command line ({error}). Pass a string or a list of arguments."
        ) from None
    if not isinstance(variables, Mapping | None):
        raise UsageError(f"{call}: env={variables!r} must be a dict from variable names to values.")
    if not arguments:
        raise UsageError(f"{call}: the command {line!r} is empty. Pass an executable and its arguments.")
    if isinstance(line, str) and (operators := _find_shell_operators(line)):
        raise UsageError(
            f"{call}: the command runs without a shell, so the operator {operators[0]} is not interpreted. "
            f"Use ['sh', '-c', {line!r}]."
        )
    scripts = tuple(
        Script(path, Path(path).read_bytes(), os.access(path, os.X_OK)) for path in _find_script_paths(arguments)
    )
    return Command(
        tuple(arguments), {name: str(value) for name, value in (variables or {}).items()}, scripts, checks_exit_code
    )


def _find_shell_operators(line: str) -> list[str]:
    unquoted_text = _QUOTED_PATTERN.sub("x", line)
    return [token for token in unquoted_text.split() if token in _SHELL_OPERATORS or token.startswith(">")]


def _find_script_paths(arguments: list[str]) -> list[str]:
    """Return the script paths in `arguments`. Other files may be inputs or outputs, which the workers track."""
    paths = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        for path in [argument, *(argument.split() if previous == "-c" else ())]:
            if not os.path.isfile(path) or os.path.getsize(path) > _MAX_SCRIPT_BYTES:
                continue
            if os.path.realpath(path).startswith(
                (*_SYSTEM_PREFIXES, sys.prefix + "/", sys.base_prefix + "/")
            ) and os.path.isabs(path):
                continue
            if path.endswith(SCRIPT_SUFFIXES) or previous == "-f" or ("/" in path and os.access(path, os.X_OK)):
                paths.append(path)
    return list(dict.fromkeys(paths))
