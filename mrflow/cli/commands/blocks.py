"""The `mrflow blocks` subcommand: shuffle files, skew and hot keys."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from typing import Any, NamedTuple

from mrflow.cli.formatting import format_size, print_reports
from mrflow.cli.jobs import load_histories
from mrflow.counters import get_framework_counter
from mrflow.errors import format_count
from mrflow.storage.commit_records import ExecutionMetadata
from mrflow.tasks.history import JobHistory, StepHistory

_MAX_LISTED_FILES = 12


class _TreeNode(NamedTuple):
    """A top-level line of the printed tree, with its child lines."""

    title: str
    children: list[str]


def run_command(task: Any, options: Namespace) -> int:
    print_reports(map(build_report, load_histories(task)), options.json, _format_report)
    return 0


def build_report(history: JobHistory) -> dict[str, Any]:
    shuffles = []
    for chain in history.list_shuffles():
        shuffle = chain[-1]
        statistics = next((step.summary.metadata for step in reversed(chain) if step.summary), ExecutionMetadata())
        reducer_costs = _get_reducer_input_bytes(history, shuffle) or statistics.reducer_costs
        shuffles.append(
            {
                "name": shuffle.entry.name,
                "does": chain[0].entry.description,
                "steps": list(map(_build_step_report, chain)),
                "reducers": len(reducer_costs),
                "skew": _compute_skew(reducer_costs),
                "hot_keys": statistics.hot_keys,
            }
        )
    return {"job": str(history.flow.job), "work_dir": history.root.url, "shuffles": shuffles}


def _get_reducer_input_bytes(history: JobHistory, shuffle: StepHistory) -> list[int]:
    """Return the bytes that each reducer of `shuffle` read, or [] if the reducers have not finished.

    Until they finish only an estimate is available, which excludes the other input of a join.
    """
    for step in history.steps:
        if shuffle.entry.name in step.entry.upstream and step.summary:
            return [
                get_framework_counter(commit_record.counters, "REDUCE_SHUFFLE_BYTES")
                for commit_record in step.commit_records
                if not commit_record.metadata.is_extra_pass
            ]
    return []


def _compute_skew(reducer_costs: list[int]) -> float | None:
    """Return the ratio of the maximum of `reducer_costs` to their mean, or None if all are zero."""
    if not any(reducer_costs):
        return None
    return round(max(reducer_costs) * len(reducer_costs) / sum(reducer_costs), 2)


def _build_step_report(step: StepHistory) -> dict[str, Any]:
    files = [file for commit_record in step.commit_records for file in commit_record.files]
    file_reports = [{"path": file.path, "bytes": file.size, "records": file.record_count} for file in files]
    return {"name": step.entry.name, "state": step.state, "folder": step.entry.directory, "files": file_reports}


def _format_report(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['job']}: {format_count(len(report['shuffles']), 'shuffle')} in {report['work_dir']}"
    for shuffle in report["shuffles"]:
        yield f"{shuffle['name']}: {shuffle['does']}"
        nodes = list(map(_build_step_node, shuffle["steps"]))
        if shuffle["skew"]:
            title = (
                f"{format_count(shuffle['reducers'], 'reducer')}; the largest input is {shuffle['skew']} times the mean"
            )
            nodes.append(_TreeNode(title, []))
        hot_key_lines = [f"{key}: about {count:,} records" for key, count in shuffle["hot_keys"].items()]
        nodes.append(_TreeNode("hottest keys" if hot_key_lines else "no hot keys", hot_key_lines))
        yield from _format_tree(nodes)


def _format_tree(nodes: list[_TreeNode]) -> Iterator[str]:
    for node in nodes:
        is_last = node is nodes[-1]
        yield _get_connector(is_last) + node.title
        indent = "    " if is_last else "│   "
        for child_number, child in enumerate(node.children, 1):
            yield indent + _get_connector(is_last=child_number == len(node.children)) + child


def _get_connector(is_last: bool) -> str:
    return "└── " if is_last else "├── "


def _build_step_node(step_report: dict[str, Any]) -> _TreeNode:
    files = step_report["files"]
    if not files:
        state = "no merge needed" if step_report["state"] == "done" else step_report["state"]
        return _TreeNode(f"{step_report['name']}: {state}", [])
    lines = []
    for file in files:
        file_name = file["path"].split("/")[-1]
        lines.append(f"{file_name}  {format_size(file['bytes'])}, {file['records']:,} records")
    if len(lines) > _MAX_LISTED_FILES:
        visible_lines = lines[: _MAX_LISTED_FILES - 1]
        lines = [*visible_lines, f"and {len(files) - len(visible_lines):,} more (--json lists all)"]
    total_bytes = sum(file["bytes"] for file in files)
    return _TreeNode(f"{step_report['name']}: {format_size(total_bytes)} in {step_report['folder']}", lines)
