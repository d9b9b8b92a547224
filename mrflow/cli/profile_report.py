"""Formatting of a partition's profile for `mrflow replay --profile`."""

from __future__ import annotations

import cProfile
import os
import pstats
from collections.abc import Iterator
from typing import Any

from mrflow.cli.formatting import format_table
from mrflow.errors import CallSite
from mrflow.fingerprint.packages import is_user_file
from mrflow.stack_roles import PACKAGE_DIRECTORY

_MAX_FUNCTIONS = 12


def format_profile(profiler: cProfile.Profile) -> Iterator[str]:
    """Yield lines with the cumulative time of each user function in `profiler`, and the remainder as mrflow's time."""
    stats: Any = pstats.Stats(profiler)
    total_seconds = stats.total_tt or 1e-9
    user_stats = {
        key: entry
        for key, entry in stats.stats.items()
        if os.path.isabs(key[0]) and is_user_file(key[0]) and not key[0].startswith(PACKAGE_DIRECTORY)
    }
    cumulative_seconds = {key: seconds for key, (_, _, _, seconds, _) in user_stats.items()}
    # Subtract calls between user functions, so that their time is counted once.
    nested_seconds = sum(
        seconds
        for key, (*_, callers) in user_stats.items()
        for caller, (*_, seconds) in callers.items()
        if caller in user_stats and caller != key
    )
    user_seconds = min(total_seconds, sum(cumulative_seconds.values()) - nested_seconds)

    def format_row(label: object, seconds: float, calls: object = "") -> list[object]:
        return [label, f"{seconds:.3f} s", f"{seconds / total_seconds:.0%}", calls]

    slowest_keys = sorted(user_stats, key=cumulative_seconds.__getitem__, reverse=True)[:_MAX_FUNCTIONS]
    rows = [
        format_row(CallSite(key[2], key[0], key[1]), cumulative_seconds[key], f"{user_stats[key][1]:,} calls")
        for key in slowest_keys
    ]
    yield "\nCumulative time. Profiling adds overhead to each call, so percentages are more reliable than seconds."
    yield from format_table(
        [
            *rows,
            format_row("user code, total", user_seconds),
            format_row("mrflow: reading, shuffling and writing", total_seconds - user_seconds),
        ]
    )
