"""The `[mrflow]` section of Luigi's configuration."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

import luigi

from mrflow.config import Settings
from mrflow.durations import parse_duration
from mrflow.errors import UsageError
from mrflow.filesystem.urls import parse_location
from mrflow.tasks.monkeypatches import LenientConfig

_SIZE_PATTERN = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_MIN_MEMORY_BYTES = 8192
_MIN_SIZES = {"memory": 1, "split_size": 1, "max_record_size": 1}
_MIN_COUNTS = {"workers": 1, "spill_records": 1, "min_spills_for_combine": 1, "merge_factor": 2, "retries": 0}
_MIN_COUNTS |= {"max_bad_records": 0}
_OPTIONAL_SETTINGS = ("scheduler", "workers", "split_size", "spill_records", "timeout", "retention")
# The settings that `mrflow.run` was called with.
setting_overrides: ContextVar[dict[str, Any]] = ContextVar("setting_overrides", default={})  # noqa: B039


def _make_parameter(default: str, description: str) -> Any:
    return luigi.Parameter(default=default, description=description, always_in_help=True)


def _make_bool_parameter(default: bool, description: str) -> Any:
    parsing = luigi.BoolParameter.EXPLICIT_PARSING
    return luigi.BoolParameter(default=default, parsing=parsing, description=description, always_in_help=True)


class mrflow(LenientConfig):
    """The mrflow settings. Luigi derives the section name and the `--mrflow-` flag prefix from the class name."""

    task_namespace = ""

    work_dir = _make_parameter(".mrflow", "Directory or fsspec URL of the artifacts.")
    scheduler = _make_parameter("", "A Dask scheduler's address or file, or 'inline'. Default: a local cluster.")
    workers = _make_parameter("", "Processes in the local cluster. Default: the cores that this process may use.")
    memory = _make_parameter("256MB", "Memory that one partition may use before it spills.")
    split_size = _make_parameter(
        "", "Input bytes per map partition. Default: chosen from each file's size, at most 32MiB."
    )
    spill_records = _make_parameter("", "Also spill after this many map output records.")
    min_spills_for_combine = _make_parameter("3", "Minimum spill count at which the spill merge runs the combiner.")
    merge_factor = _make_parameter("200", "Maximum number of blocks that a merge or a reducer reads at once.")
    retries = _make_parameter("3", "Maximum number of retries per partition.")
    max_bad_records = _make_parameter("0", "Maximum number of bad records to skip before the job fails.")
    max_record_size = _make_parameter("64MB", "Maximum size of an input line or CSV row.")
    timeout = _make_parameter("", "Maximum duration of one attempt, such as 10m.")
    speculate = _make_bool_parameter(False, "Start a second attempt of a straggler on an idle worker.")
    wait_for_workers = _make_parameter("10m", "Maximum time to wait while a shared cluster has no workers.")
    keep_artifacts = _make_bool_parameter(True, "Keep the artifacts after success.")
    retention = _make_parameter("", "Remove the artifacts of jobs that finished longer ago than this, such as 30d.")
    keep_finished = _make_bool_parameter(False, "For one run: keep finished partitions although the code changed.")
    overwrite = _make_bool_parameter(False, "For one run: replace an output that another task wrote.")
    untracked = _make_parameter(
        "", "Comma-separated patterns of files and environment variables whose changes trigger no rerun."
    )


def parse_size(value: object) -> int:
    """Return the size `value` in bytes.

    >>> parse_size("64MB"), parse_size("1.5 KiB"), parse_size(100)
    (64000000, 1536, 100)
    """
    if not (match := _SIZE_PATTERN.fullmatch(str(value).strip())):
        raise ValueError("expected a size such as 64MB, 1GiB or a number of bytes")
    exponent = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** exponent)


def load_settings(overrides: Mapping[str, Any] | None = None) -> Settings:
    """Return the settings from the configuration and command line, with `overrides` (`mrflow_settings`) applied."""
    values = dict(mrflow().param_kwargs)
    for origin, new_values in ("run()", setting_overrides.get()), ("mrflow_settings", overrides or {}):
        if unknown_names := sorted(new_values.keys() - values.keys()):
            raise UsageError(
                f"{origin} has the unknown setting {unknown_names[0]!r}. Valid settings are: {', '.join(values)}."
            )
        values |= new_values
    for name, value in values.items():
        try:
            values[name] = None if name in _OPTIONAL_SETTINGS and value in ("", None) else _parse_setting(name, value)
        except ValueError as error:
            raise UsageError(f"The setting {name} cannot be {value!r}: {error}.") from None
    values["memory"] = max(values["memory"], _MIN_MEMORY_BYTES)
    return Settings(**values)


def _parse_setting(name: str, value: Any) -> Any:
    if name == "work_dir":
        return parse_location(value).require_writable("the work_dir")
    if name == "scheduler":
        return str(value)
    if name in ("keep_artifacts", "keep_finished", "overwrite", "speculate"):
        return luigi.BoolParameter().parse(value)
    if name in ("timeout", "wait_for_workers", "retention"):
        if not (seconds := parse_duration(value)):
            raise ValueError("it must be greater than 0")
        return seconds
    if name == "untracked":
        return _parse_patterns(value)
    number, minimum = (
        (parse_size(value), _MIN_SIZES[name]) if name in _MIN_SIZES else (int(str(value)), _MIN_COUNTS[name])
    )
    if number < minimum:
        raise ValueError(f"the minimum is {minimum}")
    return number


def _parse_patterns(value: Any) -> tuple[str, ...]:
    """Parse `value`: a list, a JSON list as in Luigi's list parameters, or comma- or newline-separated text."""
    if isinstance(value, str):
        value = json.loads(value) if value.startswith('["') else re.split(r"[,\n]", value)
    return tuple(filter(None, (str(pattern).strip() for pattern in value)))
