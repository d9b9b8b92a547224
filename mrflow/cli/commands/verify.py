"""The `mrflow verify` subcommand: validation of checksums, metadata and the counter identity."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from mrflow.cli.formatting import format_size, print_reports
from mrflow.cli.jobs import load_histories
from mrflow.counters import get_expected_record_count, sum_counters
from mrflow.errors import CorruptArtifactError, format_count
from mrflow.filesystem.path import Location
from mrflow.formats.file_listing import format_location
from mrflow.storage import artifacts
from mrflow.storage.artifacts import Artifact
from mrflow.storage.manifest import Manifest
from mrflow.storage.metadata_files import load_document
from mrflow.tasks.history import JobHistory


class _ArtifactFile(NamedTuple):
    root: Location  # The work directory, or an output directory.
    artifact: Artifact


def run_command(task: Any, options: Namespace) -> int:
    reports = list(map(_build_report, load_histories(task)))
    print_reports(reports, options.json, _format_report)
    return 1 if any(report["problems"] for report in reports) else 0


def _build_report(history: JobHistory) -> dict[str, Any]:
    files = [
        _ArtifactFile(history.root, artifact)
        for step in history.steps
        for commit_record in step.commit_records
        for artifact in commit_record.list_artifacts()
    ]
    errors = [*_check_metadata_files(history), *_check_counter_identities(history)]
    for output in history.flow.outputs.values():
        manifest = load_document(output.manifest_location, Manifest)
        if manifest and output.location:
            files += [_ArtifactFile(output.location, part) for part in output.list_live_parts(manifest) if part.path]
        if (history.state == "done" or output.manifest_location.get_info()) and not output.load_complete_manifest():
            errors.append(f"the output {output} is incomplete")
    if not files and not errors and history.state == "not started":
        errors.append(f"there is no output, and no run in {format_location(history.root)}")
    errors += [error for error in history.root.parallel_map(_check_file, files) if error]
    total_bytes = sum(file.artifact.size for file in files)
    return {"job": str(history.flow.job), "files": len(files), "bytes": total_bytes, "problems": errors}


def _check_file(file: _ArtifactFile) -> str | None:
    """Return an error message if `file` is missing or corrupt, or else None."""
    try:
        artifacts.verify_artifact(file.root, file.artifact)
    except CorruptArtifactError:
        return f"{format_location(file.root / file.artifact.path)} is missing or corrupt"
    return None


def _check_metadata_files(history: JobHistory) -> Iterator[str]:
    """Yield an error message for each step summary or commit record in `history` that is missing or corrupt."""
    for step in history.steps:
        if step.summary is None and (step.summary_location.get_info() or (step.is_job_done and step.partitions)):
            yield f"{step.entry.name}: its summary is missing or corrupt"
        for path, commit_record in step.partitions.items():
            if commit_record is None and (step.summary or (history.root / path).get_info()):
                yield f"{step.entry.name}: the commit record {path} is missing or corrupt"


def _check_counter_identities(history: JobHistory) -> Iterator[str]:
    """Yield an error message for each shuffle in `history` that violates the counter identity.

    The expected count is recomputed from the per-partition counters, independently of the run's totals.
    """
    for chain in history.list_shuffles():
        shuffle = chain[-1]
        if all(step.summary and None not in step.partitions.values() for step in chain):
            counters = sum_counters(commit_record.counters for step in chain for commit_record in step.commit_records)
            expected_count = get_expected_record_count(counters)
            actual_counts = [
                sum(
                    file.record_count for commit_record in shuffle.output_commit_records for file in commit_record.files
                )
            ]
            for step in history.steps:
                if step.summary and not step.summary.metadata.is_partial:
                    actual_counts += step.summary.read_record_counts.get(shuffle.entry.fingerprint, [])
            if mismatches := [count for count in actual_counts if count != expected_count]:
                yield (
                    f"{shuffle.entry.name}: reduce input is {mismatches[0]:,} records, "
                    f"expected {expected_count:,} from the upstream counters"
                )


def _format_report(report: dict[str, Any]) -> Iterator[str]:
    result = format_count(len(report["problems"]), "error") if report["problems"] else "no errors"
    yield f"{report['job']}: {format_count(report['files'], 'file')}, {format_size(report['bytes'])}: {result}"
    yield from (f"  {error}" for error in report["problems"])
    if report["problems"]:
        yield "A run recomputes a corrupt artifact when it needs it. For a corrupt output, use `mrflow invalidate`."
