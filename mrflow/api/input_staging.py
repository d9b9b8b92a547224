"""Staging of inputs that workers cannot read in place."""

from __future__ import annotations

import io
import posixpath
import shutil
import tempfile
from typing import Any

import luigi

from mrflow.api.validation import get_call_site
from mrflow.errors import MissingInputError
from mrflow.filesystem.local import LocalLocation
from mrflow.filesystem.path import Location
from mrflow.storage.artifacts import compute_checksum
from mrflow.tasks.sessions import get_current_session
from mrflow.tasks.targets import get_target_location


def stage_input(target: Any) -> Location:
    """Copy a `target` that only Luigi can open or decode into the work directory, and return the copy's location."""
    if not target.exists():
        raise MissingInputError(((location := get_target_location(target)) and location.url) or str(target))
    work_dir = get_current_session(get_call_site()).settings.work_dir
    with tempfile.NamedTemporaryFile() as temp_file, target.open("r") as source:
        is_text = isinstance(source.read(0), str)
        sink: Any = io.TextIOWrapper(temp_file, "utf-8", newline="", write_through=True) if is_text else temp_file
        shutil.copyfileobj(source, sink)
        sink.flush()
        name = posixpath.basename(target.path)
        is_decoded = is_text or getattr(target, "format", None) is not luigi.format.Nop
        temp_location = LocalLocation(temp_file.name)
        location = work_dir / "inputs" / compute_checksum(temp_location) / (f"{name}.copy" if is_decoded else name)
        if not location.get_info():
            work_dir.make_private_directory()
            temp_location.stream_to(location)
    return location
