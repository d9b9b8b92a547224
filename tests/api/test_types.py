"""Static type inference through `Dataset` methods."""

import os

from tests.project import ROOT

METHOD_CHAIN_SOURCE = """
from collections.abc import Sequence
from typing import assert_type
import mrflow
from mrflow import Dataset

counts = mrflow.read_text("in").flat_map(str.split).map(lambda word: (word, 1)).reduce_by_key(lambda a, b: a + b)
sizes = mrflow.from_sequence([1.5]).key_by(str)
assert_type(counts.join(sizes, how="left"), Dataset[tuple[str, tuple[int, float | None]]])
assert_type(counts.cogroup(sizes).values().first(), tuple[Sequence[int], Sequence[float]])
assert_type(counts.group_by_key().map_values(len).sort_by(lambda pair: pair[1]).collect(), list[tuple[str, int]])
mrflow.read_text("in").keys()  # type: ignore[misc]
"""


def test_mypy_infers_key_and_value_types_through_method_chain(project):
    project.write_file("chain.py", METHOD_CHAIN_SOURCE)
    # Analyzing the libraries would take most of the time, and the chain uses none of their types.
    options = "--no-site-packages", "--follow-imports", "silent", "--cache-dir", os.devnull
    assert "Success" in project.run_python("-m", "mypy", *options, project.directory / "chain.py", cwd=ROOT)
