"""A dry run of a step's phases that commits nothing, for the `plan` and `replay` commands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mrflow.config import Settings
from mrflow.driver.cache_lookup import find_commit_records
from mrflow.driver.dag_scheduler import DagScheduler
from mrflow.driver.step_phases import run_phases
from mrflow.plan.steps import Step
from mrflow.storage.artifacts import Artifact
from mrflow.storage.commit_records import CommitRecord
from mrflow.worker.attempt import Attempt, PartitionProgram
from mrflow.worker.partition_spec import Partition, QuoteScanSpec, SpecT


@dataclass
class Phase:
    program: PartitionProgram[Any]
    partitions: list[Partition[Any]]
    pending_count: int


class _IncompletePhase(Exception):
    """The signal that ends a dry run, because later phases depend on partitions that have not run."""


def plan_phases(
    scheduler: DagScheduler, settings: Settings, step: Step, previous_directories: Sequence[str]
) -> list[Phase]:
    """Return the phases of `step` through the first incomplete one, or none if an upstream step has not run."""
    phases: list[Phase] = []

    def simulate_phase(
        function: Callable[[Attempt[SpecT]], list[Artifact]], partitions: list[Partition[SpecT]]
    ) -> list[CommitRecord]:
        if not partitions:
            return []
        program = PartitionProgram.from_step(
            function, step, settings, scheduler.tracking_provider.create_tracking_spec(step), run_id=""
        )
        reusable_directories = previous_directories if settings.keep_finished else None
        lookup = find_commit_records(
            settings.work_dir, partitions, step.directory, reusable_directories, scheduler.tracking_provider.resolver
        )
        reusable_records = lookup.valid | lookup.retained
        commit_records = [
            reusable_records.get(partition.get_commit_record_path(step.directory)) for partition in partitions
        ]
        if isinstance(partitions[0].spec, QuoteScanSpec):  # A quote scan writes nothing, so a dry run can execute it.
            return [
                record or Attempt(program, partition).run()
                for record, partition in zip(commit_records, partitions, strict=True)
            ]
        phases.append(Phase(program, partitions, commit_records.count(None)))
        if None in commit_records:
            raise _IncompletePhase
        return [record for record in commit_records if record]

    upstream_results = {
        upstream: summary for upstream in step.upstream if (summary := scheduler.get_cached_result(upstream))
    }
    if len(upstream_results) == len(step.upstream):
        with suppress(_IncompletePhase):
            run_phases(step, upstream_results, settings, simulate_phase)
    return phases
