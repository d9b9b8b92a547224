"""The state of an installed package: the versions and files of its distributions and of all their requirements."""

from __future__ import annotations

import base64
import csv
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from mrflow.fingerprint.packages import FRAMEWORK_PACKAGES, find_distributions
from mrflow.storage.dependency_records import ABSENT
from mrflow.storage.metadata_files import compute_digest

if TYPE_CHECKING:
    from importlib.metadata import Distribution

_MAX_HASHED_FILE_BYTES = 1 << 20


@dataclass(frozen=True)
class DistributionInfo:
    """An installed distribution. It is inspected once per process, because a process keeps the code that it imports."""

    state: str
    requirements: list[str]
    has_native_code: bool
    is_direct_install: bool  # From a directory, a wheel file or git, so its code can change without a new version.


def get_package_state(package: str) -> str:
    if not _get_distribution_names(package):
        return ABSENT
    return compute_digest(sorted((name, info.state) for name, info in _resolve_requirements(package).items()))


def has_native_code(package: str) -> bool:
    return any(info.has_native_code for info in _resolve_requirements(package).values())


def is_direct_install(package: str) -> bool:
    """Return True if the top-level `package` was installed from a directory, a wheel file or git."""
    infos = filter(None, map(_inspect_distribution, _get_distribution_names(package)))
    return any(info.is_direct_install for info in infos)


@cache
def _get_distribution_names(package: str) -> list[str]:
    return [distribution.name for distribution in find_distributions(package)]


@cache
def _resolve_requirements(package: str) -> dict[str, DistributionInfo]:
    """Return the distributions that provide `package` and their transitive requirements, by normalized name."""
    infos: dict[str, DistributionInfo] = {}
    pending = list(_get_distribution_names(package))
    while pending:
        name = re.sub(r"[-_.]+", "-", pending.pop()).lower()
        if name not in infos and name not in FRAMEWORK_PACKAGES and (info := _inspect_distribution(name)):
            infos[name] = info
            pending += info.requirements
    return infos


@cache
def _inspect_distribution(name: str) -> DistributionInfo | None:
    from importlib import metadata  # Deferred to save start-up time.

    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return None  # A requirement for another platform.
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    hashes = {row[0]: row[1] for row in rows if row[1] and not row[0].startswith("..") and ".dist-info/" not in row[0]}
    has_direct_url = distribution.read_text("direct_url.json") is not None
    specifiers = [specifier for specifier in distribution.requires or () if not re.search(r"\bextra\s*==", specifier)]
    return DistributionInfo(
        state=compute_digest(
            distribution.version, hashes if has_direct_url else {}, list(_iter_modified_files(distribution, hashes))
        ),
        requirements=[re.split(r"[^\w.-]", specifier)[0] for specifier in specifiers],
        has_native_code=any(path.endswith((".so", ".dylib")) for path in hashes),
        is_direct_install=has_direct_url,
    )


def _iter_modified_files(distribution: Distribution, hashes: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the path and hash of each file of `distribution` that differs from `hashes`.

    The installer writes RECORD last, so only a file with a later mtime is hashed.
    """
    root = str(distribution.locate_file(""))
    record_path = os.path.join(str(getattr(distribution, "_path", root)), "RECORD")
    install_time_ns = os.stat(record_path).st_mtime_ns if hashes else 0
    for path, expected in hashes.items():
        try:
            file_stat = os.stat(f"{root}/{path}")
        except FileNotFoundError:
            continue  # Container images often omit tests and documentation.
        if file_stat.st_mtime_ns > install_time_ns and file_stat.st_size <= _MAX_HASHED_FILE_BYTES:
            algorithm = expected.partition("=")[0]
            with open(f"{root}/{path}", "rb") as file:
                actual = base64.urlsafe_b64encode(hashlib.file_digest(file, algorithm).digest()).decode().rstrip("=")
            if f"{algorithm}={actual}" != expected:
                yield path, actual
