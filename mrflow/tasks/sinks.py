"""The restoration of a sink's submitted keys from the job's manifests, or a legacy journal, to its step directory."""

from __future__ import annotations

from mrflow.commit.journal import JournalEntry
from mrflow.driver.partition_planning import PartitionPlanner
from mrflow.driver.sink_ledger import get_input_keys, record_submitted_keys
from mrflow.plan.sources import FileSource
from mrflow.plan.steps import INPUT_FILES, LIBRARY_SETUP, Step
from mrflow.storage.commit_record_cache import load_commit_records
from mrflow.storage.dependency_records import merge_dependencies
from mrflow.tasks.flow_coroutine import Flow


def restore_submitted_keys(flow: Flow, step: Step, entry: JournalEntry) -> None:
    """Prepare the directory of the sink `step`, and mark the outputs as outdated, before the step submits input."""
    upstream = {input: flow.runner.compute_result(input) for input in step.upstream}
    current_keys = get_input_keys(PartitionPlanner(step, upstream, flow.settings).plan_partitions())
    sink = flow.sinks[step]
    for record in flow.load_stored_sinks():
        if flow.is_same_sink(sink, record):
            submitted_keys = current_keys.intersection(record.submitted_keys)
            record_submitted_keys(flow.settings.work_dir, step.directory, submitted_keys, record.dependencies)
    if entry.legacy_entry and _has_same_code(flow, entry.legacy_entry, entry):
        _migrate_legacy_records(flow, step, entry.legacy_entry)
    for output in flow.outputs.values():
        if manifest := output.load_stored_manifest():
            for record in manifest.sinks:
                # Another call of the same function, on other files, retains its record.
                if record.patterns_digest == sink.patterns_digest and flow.is_same_sink(sink, record):
                    record.fingerprint, record.submitted_keys = (
                        None,
                        sorted(current_keys.intersection(record.submitted_keys)),
                    )
            output.mark_outdated(manifest)


def _has_same_code(flow: Flow, old_entry: JournalEntry, new_entry: JournalEntry) -> bool:
    def get_code_digests(entry: JournalEntry) -> dict[str, dict[str, str]]:
        ignored_topics = INPUT_FILES, LIBRARY_SETUP
        return {topic: digests for topic, digests in entry.causes.items() if digests and topic not in ignored_topics}

    if old_entry.is_invalidated:
        return False
    if flow.settings.keep_finished or (
        old_entry.shape == new_entry.shape and get_code_digests(old_entry) == get_code_digests(new_entry)
    ):
        return True
    return any(
        manifest.logical_fingerprints is None and flow.has_same_code(manifest)
        for manifest in flow.load_stored_manifests()
    )


def _migrate_legacy_records(flow: Flow, step: Step, old_entry: JournalEntry) -> None:
    """Record the keys that the legacy sink of `old_entry` submitted. Its commit records are named by file group."""
    root, old_files = flow.settings.work_dir, old_entry.causes[INPUT_FILES]
    upstream = {input: flow.runner.compute_result(input) for input in step.upstream}
    partitions = PartitionPlanner(
        step, upstream, flow.settings, lambda file: old_files.get(file.display_name) == file.digest
    ).plan_partitions()
    records = load_commit_records(
        root, [partition.get_commit_record_path(old_entry.directory) for partition in partitions]
    )
    dependencies = [record.dependencies for record in records if record]
    # If a file has been removed or edited, the file groups differ. A finished step has submitted all of them.
    if old_entry.counters and not step.upstream and all(isinstance(source, FileSource) for source in step.inputs):
        dependencies += [manifest.dependencies for manifest in flow.load_stored_manifests()]
    else:
        partitions = [partition for partition, record in zip(partitions, records, strict=True) if record]
    record_submitted_keys(root, step.directory, get_input_keys(partitions), merge_dependencies(dependencies))
