"""The execution of actions outside a job."""

from __future__ import annotations

import atexit
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from mrflow.batch.base import Batch
from mrflow.commit import garbage_collection
from mrflow.commit.step_metadata import StepSummary, sum_job_counters
from mrflow.config import Settings
from mrflow.counters import Counters, get_framework_counter
from mrflow.dependencies.resolver import DependencyResolver
from mrflow.dependencies.static_dependencies import TrackingSpec
from mrflow.driver.dag_scheduler import DagScheduler
from mrflow.errors import ClusterError, StepError, StorageError, format_count
from mrflow.log import logger
from mrflow.plan.lineage import LineageNode
from mrflow.plan.listing_cache import ListingCache
from mrflow.plan.physical import ForeachPartition, Operation
from mrflow.plan.sources import FileListing
from mrflow.plan.stage_planner import Planner
from mrflow.plan.steps import Step, list_with_upstream
from mrflow.storage.lock import OwnerProcess
from mrflow.storage.metadata_files import save_document
from mrflow.tasks.notebook_progress import show_notebook_progress

T = TypeVar("T")


class ScriptSession:
    """A session for actions in a script. They are never resumed, so `close` deletes their artifacts."""

    def __init__(self, settings: Settings, job_name: str = "", track_counters: bool = False) -> None:
        self._parent_work_dir, self._pid = settings.work_dir, os.getpid()
        self.settings = replace(settings, work_dir=settings.work_dir / "scratch" / uuid.uuid4().hex, durable=False)
        self.resolver = DependencyResolver(settings.untracked, (settings.work_dir.path,))
        self._listings = ListingCache(FileListing.assign_version_digests)
        self._planner = Planner(self.settings, self._listings.resolve_source)
        self._runner = DagScheduler(job_name, self.settings, self)
        self._track_counters = track_counters
        self._actions: list[Step] = []
        self._job_name = self.submitter = job_name
        self.has_submitted = self.has_marker_outputs = False
        atexit.register(self.close)

    def create_tracking_spec(self, step: Step) -> TrackingSpec:
        return TrackingSpec.from_step(step, self.resolver)

    def generate_seed(self) -> int:
        return uuid.uuid4().int

    def collect_batches(self, sink: Operation) -> list[Batch]:
        return self.collect_all_batches([sink])[0]

    def stream_batches(self, sink: Operation) -> Iterator[Batch]:
        return self._run_actions([sink], self._runner.iter_batches)[0]

    def run_sink(self, sink: ForeachPartition) -> None:
        self.collect_batches(sink)
        self.has_submitted = True

    def record_checkpoint(self, lineage: LineageNode) -> None:
        return None

    def measure_size(self, operation: Operation) -> tuple[int, int]:
        return self._run_actions([operation], lambda summary: (summary.size, summary.record_count))[0]

    def collect_all_batches(self, sinks: Sequence[Operation]) -> list[list[Batch]]:
        return self._run_actions(sinks, self._runner.load_batches)

    def _run_actions(self, sinks: Sequence[Operation], read_result: Callable[[StepSummary], T]) -> list[T]:
        for changed_source in self._listings.evict_stale_listings():
            self._planner.invalidate_listing(changed_source)
        self._runner.clear_cache_if_stale()
        steps, runner = self._planner.plan_steps(sinks), self._runner
        if self._track_counters:
            self._actions += steps
        runner.job_name = self._job_name or str(sinks[0].call)
        if not (owner_file := self.settings.work_dir / "owner.json").get_info():
            self._parent_work_dir.make_private_directory()
            save_document(owner_file, OwnerProcess.from_pid(self._pid))

        def read_results() -> list[T]:
            values = [read_result(runner.compute_result(step)) for step in steps]
            if self.settings.max_bad_records and runner.collect_bad_record_files(list_with_upstream(steps)):
                skipped_count = get_framework_counter(self._sum_counters(steps), "MAP_SKIPPED_RECORDS")
                logger.warning("%s: skipped %s", sinks[0].call, format_count(skipped_count, "bad record"))
            return values

        try:
            with show_notebook_progress():
                return runner.call_with_recovery(steps, read_results)
        except OSError as error:
            raise StorageError.from_os_error(str(sinks[0].call), error).to_script_error() from None
        except (StepError, ClusterError) as error:
            raise error.to_script_error() from None

    def _sum_counters(self, steps: list[Step]) -> Counters:
        return sum_job_counters(filter(None, map(self._runner.get_summary, list_with_upstream(steps))))

    def get_counters(self) -> Counters:
        return self._sum_counters(self._actions)

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._pid == os.getpid():
            root = self._parent_work_dir
            relative_path = self.settings.work_dir.path.removeprefix(root.path + "/")
            with suppress(Exception):  # A remote store may be unreachable at exit. `mrflow gc` deletes what remains.
                garbage_collection.remove_files(
                    root, [f"{relative_path}/{name}" for name in self.settings.work_dir.list_files()]
                )
                root.remove_if_empty()
