"""The `mrflow cat` subcommand: the records of an output or a step."""

from __future__ import annotations

import io
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from typing import Any

from mrflow.batch.groups import OutOfCoreTuple
from mrflow.cli.formatting import print_line
from mrflow.cli.jobs import get_step, load_single_history
from mrflow.errors import UsageError
from mrflow.formats.output_reader import read_artifact, read_output
from mrflow.tasks.history import JobHistory
from mrflow.tasks.outputs import TableTarget
from mrflow.tasks.targets import DatasetTarget


def run_command(task: Any, options: Namespace) -> int:
    history = load_single_history(task)
    records = _read_step_records(history, options.step) if options.step else _read_output_records(history, options.name)
    print_record = print_line if sys.stdout.isatty() else print  # Piped output is data, so it must not be escaped.
    for record in islice(records, options.limit):
        if options.json:
            print_record(_format_json(record))
        elif isinstance(record, tuple) and all(isinstance(field, str) for field in record) and not options.step:
            print_record("\t".join(record))
        else:
            print_record(record)
    return 0


def _format_json(record: object) -> str:
    try:
        return json.dumps(
            record, default=lambda value: list(value) if isinstance(value, OutOfCoreTuple) else str(value)
        )
    except TypeError:  # A dict has keys that JSON does not support, such as tuples.
        return json.dumps(repr(record))


def _read_output_records(history: JobHistory, output_name: str | None) -> Iterator[Any]:
    all_outputs = history.flow.outputs
    outputs = [output for name, output in all_outputs.items() if output_name is None or output_name == str(name)]
    if not outputs:
        raise UsageError(f"There is no output {output_name!r}. --name accepts: {', '.join(map(str, all_outputs))}.")
    for output in outputs:
        if not output.load_complete_manifest():
            raise UsageError(f"Output {output} is missing or incomplete. Run the job, or read a step with --step.")
        if isinstance(output.target, DatasetTarget | TableTarget):
            yield from output.target.read()
        elif output.location and (output.format == "parquet" or output.write_options.compression):
            yield from read_output(output.location, "parquet" if output.format == "parquet" else "text", None)
        else:
            with output.target.open("r") as file:
                lines = file if isinstance(file, io.TextIOBase) else map(bytes.decode, file)
                yield from (line.removesuffix("\n") for line in lines)


def _read_step_records(history: JobHistory, step_name: str) -> Iterator[Any]:
    step = get_step(history, step_name)
    if step.state in ("pending", "cleaned"):
        raise UsageError(f"Step {step_name} has no artifacts: its state is {step.state}.")
    first_output = next(iter(history.flow.outputs.values()))  # A format 1 journal does not record a step's format.
    for commit_record in step.output_commit_records:
        for file in commit_record.files:
            yield from read_artifact(history.root, file, step.entry.format or first_output.format)
