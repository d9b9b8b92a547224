"""The value of a logical fingerprint. `mrflow.plan.lineage` computes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Digests(NamedTuple):
    """Two digests of one value.

    `unordered` ignores the project's directory and the order of collections, so it matches for a copied project and
    for a frame that comes from a `group_by`. It is trusted only while the job's code is unchanged.
    """

    exact: str
    unordered: str

    @classmethod
    def from_exact(cls, exact: str) -> Digests:
        return cls(exact, exact)


@dataclass(frozen=True)
class LogicalFingerprint:
    result: Digests  # The digests of the operations, their code and their input.
    branches: frozenset[Digests]  # The digests without the input, one per distinct branch of a union.
    modules: frozenset[str]  # The modules that the user functions transitively reference.
    uses_tables: bool
