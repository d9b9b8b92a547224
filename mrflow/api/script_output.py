"""Output writing from a script or notebook."""

from __future__ import annotations

import os
import posixpath
from typing import Any

import luigi

from mrflow.api.validation import make_usage_error
from mrflow.errors import ClusterError, OutputError, StepError, StorageError
from mrflow.tasks import sessions
from mrflow.tasks.job_execution import JobExecution
from mrflow.tasks.notebook_progress import show_notebook_progress
from mrflow.tasks.outputs import TableTarget
from mrflow.tasks.targets import FileTarget
from mrflow.tokens import fingerprint_token


@fingerprint_token("Write")
class Write(luigi.Task):
    """The task that owns the outputs of `write`, so a script can replace a script's output but not a job's."""

    task_namespace = "mrflow"
    code_version = mrflow_settings = None

    path = luigi.Parameter()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.target: Any
        self.result: Any

    def output(self) -> Any:
        return self.target

    def _mrflow_get_results(self, names: list[None]) -> dict[None, Any]:
        return {None: self.result}


def write_from_script(result: Any, target: Any) -> None:
    """Compute `result`, a dataset or table, and write it to `target` without a Luigi worker."""
    if sessions.active_session.get() is not None:
        raise make_usage_error(
            "flow() must have no side effects. Return the result, and declare the target in output()."
        )
    target = FileTarget(target) if isinstance(target, str | os.PathLike) else target
    if not isinstance(target, luigi.target.FileSystemTarget | TableTarget):
        raise make_usage_error(
            f"target must be a path or a target, such as mrflow.DatasetTarget('out', 'parquet'), got {target!r}."
        )
    job = Write(path=posixpath.basename(target.path.rstrip("/")))
    job.target, job.result = target, result
    execution = JobExecution(job)
    try:
        with show_notebook_progress():
            for steps in execution.iter_step_batches():
                for step in steps:
                    execution.run_step(step)
    except (StepError, OutputError, StorageError, ClusterError) as error:
        raise error.to_script_error() from None
    finally:
        del job.target, job.result  # Luigi caches every task instance for the lifetime of the process.
