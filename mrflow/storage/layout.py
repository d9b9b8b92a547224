"""The paths of the metadata files in a step's directory. Each file name starts with a partition or step fingerprint."""

import re
import uuid

COMMIT_RECORD_SUFFIX, SUMMARY_SUFFIX = ".receipt.json", ".done.json"
RECORD_CACHE_NAME = "receipts.json"
FAILURE_FILE_PATTERN = re.compile(r"\.failed-\w+\.json$")


def get_commit_record_path(directory: str, fingerprint: str) -> str:
    return f"{directory}/{fingerprint}{COMMIT_RECORD_SUFFIX}"


def make_failure_path(directory: str, fingerprint: str) -> str:
    return f"{directory}/{fingerprint}.failed-{uuid.uuid4().hex[:8]}.json"


def to_commit_record_path(path: str) -> str:
    """Return the commit record path for the failure file `path`. Return any other `path` unchanged."""
    return FAILURE_FILE_PATTERN.sub(COMMIT_RECORD_SUFFIX, path)


def get_summary_path(directory: str, fingerprint: str) -> str:
    return f"{directory}/{fingerprint}{SUMMARY_SUFFIX}"


def get_start_record_path(directory: str, fingerprint: str) -> str:
    return f"{directory}/{fingerprint}.started.json"


def get_running_attempts_path(directory: str, fingerprint: str) -> str:
    return f"{directory}/{fingerprint}.running.json"


def get_stack_request_path(directory: str, fingerprint: str) -> str:
    return f"{directory}/{fingerprint}.stacks-wanted"
