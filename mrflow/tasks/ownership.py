"""Output ownership checks. An output is owned by the task that wrote it, and by the latest run of that task."""

from __future__ import annotations

import time
from dataclasses import dataclass

import luigi

from mrflow.dependencies.resolver import DependencyResolver
from mrflow.driver.run_context import RunContext
from mrflow.errors import OutputError, redact_credentials
from mrflow.storage.manifest import Manifest
from mrflow.storage.metadata_files import escape_surrogates


@dataclass
class OutputClaim:
    """A request by `job` to write the output named `output_name`."""

    job: luigi.Task
    output_name: str
    allow_overwrite: bool
    resolver: DependencyResolver

    def validate_owner(self, existing: Manifest | None) -> None:
        """Raise `OutputError` if another task wrote the manifest `existing`, unless `allow_overwrite` is set."""
        if existing is None or self.allow_overwrite:
            return
        modules = {existing.module or get_module_name(self.job), get_module_name(self.job)} - {"__main__"}
        if existing.job == self.job.task_id and len(modules) <= 1:
            return
        owner = existing.display_name or existing.job
        if len(modules) > 1:
            owner += f" of the module {existing.module}"
        raise OutputError(
            f"The output {self.output_name} belongs to {owner}, and {format_task_name(self.job)} would replace it. "
            "Include the task's parameters in the path, so that each task has a unique path. To replace the output "
            'once, pass --mrflow-overwrite. To let tasks replace each other, use DatasetTarget(..., replace="all").'
        )

    def validate_replacement(self, existing: Manifest | None, new_manifest: Manifest) -> None:
        """Raise `OutputError` if `new_manifest` must not replace `existing`. The caller must hold the output lock."""
        self.validate_owner(existing)
        # A start time in the future is caused by clock skew, and must not block every run until that time.
        if (
            existing is None
            or not existing.fingerprint
            or not RunContext.get_current().start_time < existing.start_time <= time.time()
        ):
            return
        is_same_result = (
            existing.fingerprint == new_manifest.fingerprint
            or existing.logical_fingerprints == new_manifest.logical_fingerprints
        )
        if not is_same_result or self.resolver.find_changed_records(existing.dependencies):
            raise OutputError(
                f"A run that started after this one has written {self.output_name} with different code or input. "
                "This run is out of date, and has not modified the output."
            )
        new_manifest.start_time = existing.start_time


def get_module_name(job: luigi.Task) -> str:
    """Return the module name of `job` without its package, which depends on the working directory."""
    return type(job).__module__.rpartition(".")[2]


def format_task_name(job: luigi.Task) -> str:
    """Return the family and public parameters of `job`. Its `repr` would also expose private parameters."""
    parameters = job.to_str_params(only_significant=True, only_public=True)
    arguments = ", ".join(f"{name}={value}" for name, value in parameters.items())
    return escape_surrogates(redact_credentials(f"{job.task_family}({arguments})"))
