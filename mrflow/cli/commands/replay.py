"""The `mrflow replay` subcommand: in-process execution of one partition, without a commit."""

from __future__ import annotations

import cProfile
import textwrap
import traceback
from argparse import Namespace
from contextlib import closing
from typing import Any

from mrflow.cli.formatting import format_ranges, format_table, print_error, print_line
from mrflow.cli.jobs import load_pipeline_histories, load_single_history
from mrflow.cli.profile_report import format_profile
from mrflow.commit.journal import RunReason
from mrflow.counters import FRAMEWORK
from mrflow.driver.dry_run import plan_phases
from mrflow.errors import UsageError
from mrflow.plan.steps import list_with_upstream
from mrflow.stack_roles import attempt_entry_point
from mrflow.tasks.history import JobHistory
from mrflow.worker.attempt import Attempt
from mrflow.worker.failures import AttemptFailure
from mrflow.worker.stack_traces import format_frames


def _create_attempt(history: JobHistory, step_name: str, partition_index: int) -> Attempt[Any]:
    with closing(history.flow) as flow:
        flow.run_until_blocked()
    steps = {step.name: step for step in flow.steps.values()}
    if step_name not in steps:
        raise UsageError(f"The flow has no step {step_name!r} yet. Its planned steps are: {', '.join(steps)}.")
    entries = [
        history.journal.record_step(step, flow.get_changed_dependencies(step), force=True)
        for step in list_with_upstream([steps[step_name]])
    ]
    changed_entries = [entry for entry in entries if entry.reason_code is RunReason.CHANGED]
    change_hint = f" Since the last run, {changed_entries[0].reason}." if changed_entries else ""
    attempts: dict[int, Attempt[Any]] = {}
    for phase in plan_phases(flow.runner, flow.settings, steps[step_name], ()):
        for partition in phase.partitions:
            if partition.index not in attempts:  # If two phases have this index, the earlier one takes precedence.
                attempts[partition.index] = Attempt(phase.program, partition)
    if not all(map(flow.runner.get_cached_result, steps[step_name].upstream)):
        raise UsageError(f"The steps upstream of {step_name} have not run for the job's current version.{change_hint}")
    if partition_index not in attempts:
        valid_indices = format_ranges(sorted(attempts)) or "none"
        raise UsageError(
            f"{step_name} has no partition {partition_index}. Valid indices: {valid_indices}.{change_hint}"
        )
    return attempts[partition_index]


def run_command(task: Any, options: Namespace) -> int:
    histories = load_pipeline_histories(task)
    failed_histories = [history for history in histories if history.find_last_failure(options.step)]
    if options.step and histories[-1].flow.job == task and options.step in histories[-1].journal.steps:
        failed_histories = []
    history = failed_histories[0] if failed_histories else load_single_history(task)
    step_name, partition_index = options.step, options.partition
    if step_and_failure := history.find_last_failure(step_name):
        step_name, last_failure = step_and_failure
        if partition_index is None:
            partition_index = last_failure.partition
    if step_name is None:
        raise UsageError("No partition has failed. Select one with --step and --partition; `mrflow status` lists them.")
    if partition_index is None:
        partition_index = 0
    attempt = _create_attempt(history, step_name, partition_index)
    job_text = "" if history.flow.job == task else f" of {history.flow.job}"
    print_error(f"Replaying {step_name} partition {partition_index}{job_text}.")
    return replay_attempt(attempt, options)


@attempt_entry_point
def replay_attempt(attempt: Attempt[Any], options: Namespace) -> int:
    """Run `attempt`, print its counters or its error, discard its output and return the exit status."""
    profiler = cProfile.Profile()
    try:
        commit_record = profiler.runcall(attempt.run) if options.profile else attempt.run()
    except (Exception, KeyboardInterrupt) as error:
        if isinstance(error, KeyboardInterrupt):
            print_error(f"Interrupted at:\n{format_frames(traceback.walk_tb(error.__traceback__))}")
        else:
            print_error(textwrap.indent(str(AttemptFailure.from_exception(error)), "  "))
        if options.pdb:
            import pdb  # Deferred to save start-up time without --pdb.

            pdb.post_mortem((error.__cause__ or error).__traceback__)
        return 1
    finally:
        attempt.delete_files()
    rows = [
        (counter if group == FRAMEWORK else f"{group} / {counter}", count)
        for group, counts in commit_record.counters.items()
        for counter, count in counts.items()
    ]
    headline = f"The attempt succeeded in {commit_record.elapsed_seconds:.1f} s. Nothing was committed."
    print_line("\n".join([headline, *format_table(rows)]))
    if options.profile:
        print_line("\n".join(format_profile(profiler)))
    return 0
