"""Freshness checks, which determine whether a job's output matches its current code and input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from mrflow.counters import get_framework_counter
from mrflow.driver.run_context import RunContext
from mrflow.errors import FormatVersionError, MissingInputError, StorageError, UnreadableInputError
from mrflow.fingerprint.global_bindings import get_decimal_context
from mrflow.plan.graph import topological_sort
from mrflow.plan.lineage import TABLE_VERSION
from mrflow.plan.sources import ItemSource
from mrflow.storage.manifest import Manifest
from mrflow.tasks.config import load_settings
from mrflow.tasks.flow_coroutine import Flow
from mrflow.tasks.inputs import SourceState, iter_required_tasks
from mrflow.tasks.outputs import Output, get_job_outputs


@dataclass
class FreshnessCache:
    """The results of upstream freshness checks. Without it, each day of a backfill would check all earlier days."""

    fresh_task_ids: set[str] = field(default_factory=set)
    stale_task_ids: set[str] = field(default_factory=set)
    are_jobs_running: bool = False

    def mark_jobs_running(self) -> None:
        """Discard the outdated jobs from the cache, because a running worker may recompute them at any time."""
        self.stale_task_ids, self.are_jobs_running = set(), True

    def get_query_cache(self) -> FreshnessCache:
        """Return the cache for one top-level check. While jobs run, checks share only their up-to-date results."""
        return FreshnessCache(self.fresh_task_ids) if self.are_jobs_running else self


_freshness_cache: ContextVar[FreshnessCache | None] = ContextVar("freshness_cache", default=None)
allow_cache_writes: ContextVar[bool] = ContextVar("allow_cache_writes", default=True)


@contextmanager
def use_freshness_cache(cache: FreshnessCache | None = None) -> Iterator[None]:
    """Cache freshness results in a scope in which an up-to-date job remains so: one check, or one Luigi run."""
    token = _freshness_cache.set(cache or (_freshness_cache.get() or FreshnessCache()).get_query_cache())
    try:
        yield
    finally:
        _freshness_cache.reset(token)


def is_fresh(job: Any) -> bool:
    """Return True if all outputs of `job` are complete and up to date, and no upstream job is outdated."""
    with use_freshness_cache(), closing(Flow(job, write_cache=allow_cache_writes.get(), check_only=True)) as flow:
        manifests = []
        for output in flow.outputs.values():
            if (
                not (manifest := _load_complete_manifest(output, flow))
                or not manifest.fingerprint
                or manifest.logical_fingerprints == []
            ):
                return False
            manifests.append(manifest)
        if not _matches_manifests(flow, manifests):
            return False
        # This run checked the upstream jobs immediately before it published.
        is_from_current_run = RunContext.get_current().is_active and all(
            manifest.run_id == RunContext.get_current().run_id for manifest in manifests
        )
        return is_from_current_run or not (_has_pending_requirement(flow, manifests[0]) or _has_stale_upstream(job))


def get_required_fingerprints(job: Any) -> dict[str, list[str]]:
    """Return the value of `Manifest.required_tasks` for `job`."""

    def get_fingerprints(task: Any) -> list[str]:
        manifests = [output.load_stored_manifest() for output in _get_outputs(task)] if _is_job(task) else []
        return [
            manifest.logical_fingerprints[1] for manifest in manifests if manifest and manifest.logical_fingerprints
        ]

    return {task.task_id: get_fingerprints(task) for task in iter_required_tasks(job)}


def _has_pending_requirement(flow: Flow, manifest: Manifest) -> bool:
    """Return True if the job requires a task that has never run, or a job whose deleted output would now differ."""
    for task in iter_required_tasks(flow.job):
        if task.run is None or (manifest.logical_fingerprints is None and not _could_change_sources(task, flow)):
            continue  # A manifest without a logical fingerprint lists no tasks.
        if task.task_id not in manifest.required_tasks:
            if not (_has_outputs(task) if _is_job(task) else task.complete()):
                return True
        elif (
            (fingerprints := manifest.required_tasks[task.task_id])
            and not _has_outputs(task)
            and _has_changed_fingerprints(task, fingerprints)
        ):
            return True
    return False


def _has_changed_fingerprints(job: Any, stored_fingerprints: list[str]) -> bool:
    """Return True if `job` can be planned without running anything, and its logical fingerprints have changed."""
    with closing(Flow(job, write_cache=allow_cache_writes.get(), check_only=True)) as flow:
        with suppress(MissingInputError):
            flow.run_until_blocked()
        fingerprints = [digests.unordered for digests in flow.fingerprints.values()]
        return bool(fingerprints) and fingerprints != stored_fingerprints


def _could_change_sources(task: Any, flow: Flow) -> bool:
    """Return True if an output of `task` overlaps a source that exists."""
    outputs = [required.pattern for required in flow.inputs.required if required.task is task and required.pattern]
    sources = [listing.pattern for listing in flow.inputs.sources]
    return any(
        source.contains_location(output) or output.contains_location(source) for source in sources for output in outputs
    )


def _load_complete_manifest(output: Output, flow: Flow) -> Manifest | None:
    try:
        return output.load_complete_manifest()
    except OSError as error:
        raise StorageError.from_os_error(flow.name, error) from None


def _has_stale_upstream(job: Any) -> bool:
    """Return True if a job upstream of `job` is outdated. Luigi never checks the requirements of a complete task.

    Jobs are checked in topological order, so that each finds its upstream results in the cache and nothing recurses.
    """
    cache = _freshness_cache.get()
    assert cache

    def is_cached(task: Any) -> bool:
        return task.task_id in cache.fresh_task_ids or task.task_id in cache.stale_task_ids

    def list_unchecked_jobs(task: Any) -> list[Any]:
        return [required for required in _list_published_requirements(task) if not is_cached(required)]

    def get_traversal_inputs(task: Any) -> list[Any]:
        return [] if _was_published_by_this_run(task) else list_unchecked_jobs(task)

    for upstream in topological_sort(list_unchecked_jobs(job), get_traversal_inputs):
        (cache.fresh_task_ids if upstream.complete() else cache.stale_task_ids).add(upstream.task_id)
    return any(task.task_id in cache.stale_task_ids for task in iter_required_tasks(job))


def _was_published_by_this_run(job: Any) -> bool:
    return RunContext.get_current().is_active and Flow(job).was_published_by_this_run()


def _is_job(task: Any) -> bool:
    return hasattr(task, "_mrflow_get_results") and task.run is not None


def _get_outputs(job: Any) -> list[Output]:
    return list(get_job_outputs(job, load_settings(job.mrflow_settings).work_dir).values())


def _has_outputs(job: Any) -> bool:
    """Return True if the outputs of `job` exist. An output that another task has replaced counts as deleted."""

    def is_replaced(output: Output) -> bool:
        return (
            output.allow_overwrite
            and (manifest := output.load_stored_manifest()) is not None
            and manifest.job != job.task_id
        )

    return all(output.exists() and not is_replaced(output) for output in _get_outputs(job))


def _list_published_requirements(task: Any) -> list[Any]:
    """Return the jobs that `task` requires whose outputs exist, or that were interrupted during publishing."""
    jobs = filter(_is_job, iter_required_tasks(task))
    return [job for job in jobs if _has_outputs(job) or _is_interrupted(job)]


def _is_interrupted(job: Any) -> bool:
    return any(
        output.is_directory and output.manifest_location.get_info() and not output.exists()
        for output in _get_outputs(job)
    )


def _matches_manifests(flow: Flow, manifests: list[Manifest]) -> bool:
    if get_framework_counter(manifests[0].counters, "MAP_SKIPPED_RECORDS") > flow.settings.max_bad_records:
        return False
    if any(flow.inputs.find_changed(manifest.dependencies) for manifest in manifests):
        return False
    try:
        flow.run_until_blocked()
    except MissingInputError as error:
        if not all(flow.inputs.is_stored_source(error.pattern, manifest) for manifest in manifests):
            return False
    except FileNotFoundError:  # `flow()` opened a file directly.
        if not any(required.is_missing for required in flow.inputs.required):
            return False
    except (FormatVersionError, UnreadableInputError, OSError):
        raise
    except Exception:
        return False  # Running the job raises the error again, and Luigi reports it better there.
    is_finished = len(flow.fingerprints) == len(manifests) and flow.error is None
    return all(
        _matches_finished_flow(flow, output, manifest) if is_finished else _matches_unfinished_flow(flow, manifest)
        for output, manifest in zip(flow.outputs.values(), manifests, strict=True)
    )


def _matches_finished_flow(flow: Flow, output: Output, manifest: Manifest) -> bool:
    if _has_outdated_values(flow, manifest):
        return False
    if manifest.logical_fingerprints is not None:
        digests = flow.fingerprints[output]
        if len(flow.sinks) != len(manifest.sinks) or not all(sink.stored_record for sink in flow.sinks.values()):
            return False
        if digests.exact == manifest.logical_fingerprints[0]:
            return True
        return digests.unordered == manifest.logical_fingerprints[1] and flow.is_unchanged_since(manifest)
    if flow.write_steps[output].fingerprint == manifest.fingerprint:
        return True
    # Either the planner has changed, or a value that flow() passes to it has. Only a rerun distinguishes these.
    steps = flow.steps.values()
    has_items = any(isinstance(source, ItemSource) for step in steps for source in step.inputs)
    has_captured_data = any(
        function.driver_metadata.has_closure_data for step in steps for function in step.serialized_functions
    )
    return (flow.has_marker_outputs or not (has_items or has_captured_data)) and _matches_unfinished_flow(
        flow, manifest
    )


def _matches_unfinished_flow(flow: Flow, manifest: Manifest) -> bool:
    """Return True if the job-level metadata in `manifest` is current, for when an input or action result is deleted."""
    if manifest.logical_fingerprints is not None:
        required_ids = {task.task_id for task in iter_required_tasks(flow.job)}
        has_new_requirements = not required_ids.issubset(manifest.required_tasks)
        if flow.checkpoints != manifest.checkpoints[: len(flow.checkpoints)] or has_new_requirements:
            return False
    if not flow.is_unchanged_since(manifest):
        return False
    can_recompute = flow.error is None and flow.inputs.compare_sources(manifest) is SourceState.UNCHANGED
    return not (can_recompute and _has_outdated_values(flow, manifest))


def _has_outdated_values(flow: Flow, manifest: Manifest) -> bool:
    """Return True if a release that could compute wrong values for this job wrote `manifest`."""
    if manifest.logical_fingerprints is not None:
        return manifest.table_version not in (None, TABLE_VERSION)
    if flow.uses_tables:
        return True
    hasher = flow.hash_job()[0]
    if not flow.fingerprints and "polars" in hasher.static_references.modules:  # The rest of `flow()` may use a table.
        return True
    if manifest.run_id:
        return False
    # Format 1 narrowed Parquet dtypes to the values, gave all partitions the same random numbers, ordered NaN
    # differently and ignored the decimal context.
    uses_order = not hasher.static_references.names.isdisjoint(["top", "take_ordered", "min", "max"])
    return (
        manifest.format == "parquet"
        or bool(hasher.random_generators)
        or uses_order
        or get_decimal_context() is not None
    )
