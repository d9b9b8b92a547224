"""Stable hashing and ordering of keys."""

import dataclasses
import sys

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mrflow.batch.keys import canonicalize_keys, compute_stable_hashes, make_sort_keys
from mrflow.errors import BadKeyError
from tests.api.test_random_pipelines import make_key_equivalence_classes

scalar_keys = st.one_of(
    st.none(), st.integers(-3, 3), st.floats(), st.text(max_size=2), st.binary(max_size=1), st.dates()
)
nested_keys = st.recursive(
    scalar_keys,
    lambda inner: st.tuples(inner, inner) | st.tuples(inner) | st.frozensets(inner, max_size=2),
    max_leaves=5,
)


def test_only_equal_keys_have_equal_hashes():
    hash_sets = [set(compute_stable_hashes(equal_keys).tolist()) for equal_keys in make_key_equivalence_classes()]
    assert all(len(hash_set) == 1 for hash_set in hash_sets)
    assert len(set().union(*hash_sets)) == len(hash_sets)


@given(st.lists(nested_keys, min_size=1, max_size=6))
def test_hash_is_independent_of_other_keys_in_batch(column):
    assert compute_stable_hashes(column).tolist() == [compute_stable_hashes([key])[0] for key in column]


@given(st.lists(nested_keys, min_size=2, max_size=2))
def test_key_order_is_total_and_consistent_with_equality(pair):
    (left_key, right_key), (left_sort_key, right_sort_key) = canonicalize_keys(pair), make_sort_keys(pair)
    assert [left_sort_key < right_sort_key, left_sort_key == right_sort_key, right_sort_key < left_sort_key].count(
        True
    ) == 1
    assert (left_sort_key == right_sort_key) == ([left_key] == [right_key])


def test_hashes_are_stable_across_processes(project):
    script = (
        "from mrflow.batch.keys import *; print(compute_stable_hashes([(None, 'x'), frozenset('ab'), 2.5]).tolist())"
    )
    for seed in "12":
        project.environment = {"PYTHONHASHSEED": seed}
        assert project.run_python("-c", script).strip() == str(
            compute_stable_hashes([(None, "x"), frozenset("ab"), 2.5]).tolist()
        )


def test_pandas_timestamps_hash_like_equivalent_values():
    timestamp = pd.Timestamp("2020-01-01 12:00")
    assert (
        len(set(compute_stable_hashes([timestamp, timestamp.to_pydatetime(), timestamp.to_datetime64()]).tolist())) == 1
    )
    assert compute_stable_hashes([pd.NaT, timestamp])[0] == compute_stable_hashes([float("nan")])[0]


@dataclasses.dataclass
class MutableDataclass:
    field: int


class CaseInsensitiveStr(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return self.lower() == other.lower()


@pytest.mark.parametrize("key", [[1], {}, {1}, object(), MutableDataclass(1), CaseInsensitiveStr("a"), (1, [2]), sys])
def test_unsupported_key_is_rejected_with_type_name(key):
    with pytest.raises(
        BadKeyError, match=r"cannot be or contain a (list|dict|set|object|MutableDataclass|CaseInsensitiveStr|module)\b"
    ):
        compute_stable_hashes([key])
