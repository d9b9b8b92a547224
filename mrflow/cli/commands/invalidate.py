"""The `mrflow invalidate` subcommand: forced recomputation of a job or a step."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from mrflow.cli.formatting import print_line
from mrflow.cli.jobs import get_step, load_histories
from mrflow.commit import garbage_collection
from mrflow.errors import UsageError, format_count


def run_command(task: Any, options: Namespace) -> int:
    for history in load_histories(task):
        journal, job = history.journal, history.flow.job
        if journal.is_running and journal.owner and journal.owner.is_on_this_host:
            raise UsageError(f"{job} is running in process {journal.owner.pid}. Stop it first.")
        step_names = {get_step(history, options.step).entry.name} if options.step else set(journal.steps)
        for entry in journal.steps.values():
            if step_names.intersection(entry.upstream) or step_names.intersection(entry.preceding_step_names):
                step_names.add(entry.name)
        for output in history.flow.outputs.values():
            output.invalidate_manifest()
        selected_entries = [journal.steps[name] for name in step_names]
        garbage_collection.remove_steps(history.root, [*selected_entries, *journal.previous_steps.values()])
        selected_entries += [] if options.step else journal.previous_steps.values()
        garbage_collection.clear_directories(
            history.root, {directory for entry in selected_entries for directory in entry.call_directories}
        )
        if journal.run_id:
            journal.invalidate_steps(step_names)
            journal.write(history.root)
        print_line(
            f"{job}: the next run recomputes {format_count(len(step_names), 'step')}. The output remains until then."
        )
    return 0
