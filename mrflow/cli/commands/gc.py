"""The `mrflow gc` subcommand: garbage collection of the work directory."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from mrflow.api.job import Job
from mrflow.cli.formatting import format_size, print_line
from mrflow.commit import cleanup, garbage_collection
from mrflow.errors import format_count
from mrflow.formats.file_listing import format_location
from mrflow.tasks.config import load_settings


def run_command(task: Any, options: Namespace) -> int:
    settings = load_settings(task.mrflow_settings if isinstance(task, Job) else None)
    work_directory = settings.work_dir
    expired_journals = cleanup.find_expired_journals(work_directory, settings.retention) if settings.retention else []
    unreferenced_files = garbage_collection.find_unreferenced_files(
        work_directory, options.older_than, expired_journals
    )
    if not options.dry_run:
        garbage_collection.remove_files(work_directory, unreferenced_files)
    if options.json:
        report = {"work_dir": work_directory.url, "removed": not options.dry_run, "files": unreferenced_files}
        print_line(json.dumps(report))
        return 0
    if options.dry_run:
        for path in sorted(unreferenced_files):
            print_line(path)
    action = "Would remove" if options.dry_run else "Removed"
    total_size = format_size(sum(unreferenced_files.values()))
    print_line(
        f"{action} {format_count(len(unreferenced_files), 'file')}, {total_size}, from "
        f"{format_location(work_directory)}."
    )
    return 0
