"""The graph of a task and everything that it requires, for the report."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import luigi

from mrflow.api.job import Job
from mrflow.cli.graph_layout import assign_cells
from mrflow.cli.jobs import describe_job_state, list_tasks, load_history
from mrflow.commit.journal import Journal
from mrflow.errors import redact_credentials
from mrflow.plan.steps import INPUT_FILES
from mrflow.tasks.freshness import use_freshness_cache
from mrflow.tasks.ownership import format_task_name

_MAX_TASKS_PER_FAMILY = 4  # More tasks of one family at one depth, such as the days of a backfill, share a node.


@dataclass
class TaskSummary:
    name: str
    family: str
    state: str
    inputs: list[str]
    outputs: list[str]


def _list_paths(targets: Any) -> list[str]:
    paths = (str(getattr(target, "path", target)) for target in luigi.task.flatten(targets))
    return list(dict.fromkeys(map(redact_credentials, paths)))


def _list_input_files(journal: Journal, listed_paths: list[str]) -> list[str]:
    """Return the files that the job of `journal` read, except those in the directories `listed_paths`."""
    directories = tuple(f"{path}/" for path in listed_paths)
    names = (name for entry in journal.steps.values() for name in entry.causes[INPUT_FILES])
    return [name for name in names if not name.startswith(directories)]


def _summarize_task(task: luigi.Task) -> TaskSummary:
    inputs = _list_paths(task.input())
    if isinstance(task, Job):
        history = load_history(task)
        state, inputs = (
            describe_job_state(history),
            list(dict.fromkeys(inputs + _list_input_files(history.journal, inputs))),
        )
    else:
        state = "done" if task.complete() else "missing" if task.run is None else "pending"
    return TaskSummary(format_task_name(task), task.task_family, state, inputs, _list_paths(task.output()))


def build_pipeline_graph(root: luigi.Task) -> dict[str, Any]:
    """Return the nodes and edges of the picture, and a summary of each task."""
    tasks = list_tasks(root)
    dependencies = {task: task.deps() for task in tasks}
    with use_freshness_cache():
        summaries = {task: _summarize_task(task) for task in tasks}
    depths = {task: cell.column for task, cell in assign_cells(dependencies).items()}
    family_sizes = Counter((task.task_family, depths[task]) for task in tasks)
    # The days of a chain have distinct depths, so they are not grouped, and the grouped graph has no cycle.
    keys = {
        task: (
            depths[task],
            task.task_family if family_sizes[task.task_family, depths[task]] > _MAX_TASKS_PER_FAMILY else task.task_id,
        )
        for task in tasks
    }
    members: dict[tuple[int, str], list[TaskSummary]] = {}
    edges: dict[tuple[int, str], dict[tuple[int, str], None]] = {}
    for task in sorted(tasks, key=depths.__getitem__):
        members.setdefault(keys[task], []).append(summaries[task])
        edges.setdefault(keys[task], {}).update(dict.fromkeys(keys[dependency] for dependency in dependencies[task]))
    cells = assign_cells(edges)
    return {
        "nodes": [(group, Counter(summary.state for summary in group), cells[key]) for key, group in members.items()],
        "edges": [(cells[source], cells[key]) for key, sources in edges.items() for source in sources],
        "column_count": max(cell.column for cell in cells.values()) + 1,
        "row_count": max(cell.row for cell in cells.values()) + 1,
        "tasks": list(summaries.values()),
    }
