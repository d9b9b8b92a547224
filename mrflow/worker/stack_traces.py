"""Stack traces of the user code in an attempt that hangs or has crashed."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable
from itertools import dropwhile
from types import FrameType

from mrflow.batch.pickling import ATOMIC_TYPES
from mrflow.errors import redact_credentials, truncated_repr
from mrflow.stack_roles import ATTEMPT_ENTRY_POINTS, PACKAGE_DIRECTORY
from mrflow.storage.metadata_files import escape_surrogates

_DUMP_FRAME_PATTERN = re.compile(r'File "(.*)", line (\d+) in (.*)')
_MAX_FRAMES = 20


def format_thread_stack(thread_id: int) -> str:
    frame = sys._current_frames().get(thread_id)
    return format_frames(reversed(list(traceback.walk_stack(frame)))) if frame else ""


def format_frames(frames_and_lines: Iterable[tuple[FrameType, int]]) -> str:
    """Format `frames_and_lines`, outermost first, followed by the record that was passed to the user function."""
    frames = list(frames_and_lines)
    summaries = [traceback.FrameSummary(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames]
    attempt_frames = frames[len(frames) - len(_get_attempt_frames(summaries)) :]
    user_frames = [frame for frame, _ in attempt_frames if not frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY)]
    return _format_frame_summaries(summaries) + (_format_arguments(user_frames[0]) if user_frames else "")


def extract_attempt_stack(dump: str) -> str:
    """Return the attempt's stack trace from `dump`, which is the `faulthandler` output for all threads."""
    for thread_dump in dump.split("\n\n"):
        frames = [
            traceback.FrameSummary(file, int(line), name)
            for file, line, name in _DUMP_FRAME_PATTERN.findall(thread_dump)
        ]
        if any(map(_is_attempt_entry_point, frames)):
            return _format_frame_summaries(frames[::-1])
    return ""


def _is_attempt_entry_point(frame: traceback.FrameSummary) -> bool:
    return (frame.filename, frame.name) in ATTEMPT_ENTRY_POINTS


def _get_attempt_frames(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return list(dropwhile(lambda frame: not _is_attempt_entry_point(frame), frames))


def _format_frame_summaries(frames: list[traceback.FrameSummary]) -> str:
    """Format the attempt's `frames` that are outside mrflow, or the innermost mrflow frame if there are none."""
    attempt_frames = _get_attempt_frames(frames)
    user_frames = [frame for frame in attempt_frames if not frame.filename.startswith(PACKAGE_DIRECTORY)]
    displayed_frames = user_frames[:_MAX_FRAMES] or attempt_frames[-1:]
    return escape_surrogates(redact_credentials("".join(traceback.format_list(displayed_frames)).rstrip()))


def _format_arguments(frame: FrameType) -> str:
    """Format the arguments of `frame` that have builtin types. Any other `repr` could run code or expose a secret."""
    code, local_values = frame.f_code, frame.f_locals
    names = [name for name in code.co_varnames[: code.co_argcount] if name in local_values]
    arguments = [
        f"{name}={truncated_repr(local_values[name])}"
        for name in names
        if type(local_values[name]) in {*ATOMIC_TYPES, tuple, list, dict}
    ]
    return escape_surrogates(redact_credentials(f"\n  with {', '.join(arguments)}")) if arguments else ""
