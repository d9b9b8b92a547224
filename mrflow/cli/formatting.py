"""Formatting and printing of sizes, ranges, tables and tracebacks for the subcommands."""

import json
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from itertools import dropwhile
from typing import Any

from mrflow.errors import escape_control_characters, redact_credentials

_MAX_RANGES = 8
_FRAMEWORK_PACKAGES = {"mrflow", "luigi", "contextlib", "importlib", "runpy"}  # The packages that call user code.


def format_size(byte_count: float) -> str:
    """Format `byte_count` with a decimal unit.

    >>> format_size(999), format_size(1_234_567)
    ('999 B', '1.2 MB')
    """
    for unit, unit_bytes in ("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3):
        if byte_count >= unit_bytes:
            return f"{byte_count / unit_bytes:.1f} {unit}"
    return f"{byte_count:.0f} B"


def format_ranges(numbers: Iterable[int]) -> str:
    """Format `numbers`, collapsing consecutive values into ranges.

    >>> format_ranges([0, 1, 2, 5])
    '0-2, 5'
    """
    ranges: list[range] = []
    for number in numbers:
        if ranges and number == ranges[-1].stop:
            ranges[-1] = range(ranges[-1].start, number + 1)
        else:
            ranges.append(range(number, number + 1))
    labels = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in ranges[:_MAX_RANGES]]
    if len(ranges) > _MAX_RANGES:
        labels.append("...")
    return ", ".join(labels)


def format_table(rows: Sequence[Sequence[object]], indent: str = "  ") -> list[str]:
    """Return `rows` as lines of aligned columns. Columns that contain integers are right-aligned."""
    cells = [
        [f"{cell:,}" if isinstance(cell, int) else escape_control_characters(str(cell)) for cell in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    numeric_flags = [any(isinstance(cell, int) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in cells:
        padded_cells = [
            cell.rjust(width) if is_numeric else cell.ljust(width)
            for cell, width, is_numeric in zip(row, widths, numeric_flags, strict=True)
        ]
        lines.append((indent + "  ".join(padded_cells)).rstrip())
    return lines


def print_reports(
    reports: Iterable[dict[str, Any]], as_json: bool, format_report: Callable[[dict[str, Any]], Iterable[str]]
) -> None:
    """Print each of `reports` as one JSON line if `as_json`, or else as the lines from `format_report`."""
    for report in reports:
        print_line(json.dumps(report) if as_json else "\n".join(format_report(report)))


def print_line(text: object = "") -> None:
    """Print `text` to stdout with terminal control characters escaped, because it may contain user data."""
    print(escape_control_characters(str(text)))


def print_error(text: object) -> None:
    """Print `text` to stderr with secrets redacted and control characters escaped."""
    print(escape_control_characters(redact_credentials(str(text))), file=sys.stderr)


def format_traceback(error: BaseException) -> str:
    """Return the traceback of `error` from the first user frame, or in full for an internal error, which has none."""
    frames = traceback.walk_tb(error.__traceback__)
    packages = [str(frame.f_globals.get("__package__") or frame.f_globals.get("__name__")) for frame, _ in frames]
    retained_count = len(list(dropwhile(lambda package: package.partition(".")[0] in _FRAMEWORK_PACKAGES, packages)))
    traceback_exception = traceback.TracebackException.from_exception(error)
    if retained_count or isinstance(error, SyntaxError):
        del traceback_exception.stack[: len(packages) - retained_count]
    return "".join(traceback_exception.format()).rstrip()
