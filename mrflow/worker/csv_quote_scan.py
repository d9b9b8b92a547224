"""The quote-scanning phase that precedes a parallel read of a CSV file."""

from __future__ import annotations

from mrflow.storage.artifacts import Artifact
from mrflow.worker.attempt import Attempt
from mrflow.worker.partition_spec import QuoteScanSpec


def scan_quotes(attempt: Attempt[QuoteScanSpec]) -> list[Artifact]:
    """Record a CSV split's final quote state for both initial states, so that all splits can be read in parallel."""
    scan_operation, split = attempt.partition.spec.scan_operation, attempt.partition.spec.split
    attempt.metadata.is_extra_pass = True
    attempt.files_read.append(split.file)
    attempt.metadata.ends_in_quotes = scan_operation.create_reader().scan_quote_state(split, attempt.read_options)
    return []
