"""Classification of modules as user code, which is hashed, or as libraries, whose versions are hashed instead."""

import importlib.util
import os
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING

from mrflow.stack_roles import PACKAGE_DIRECTORY
from mrflow.storage.metadata_files import compute_digest

if TYPE_CHECKING:
    from importlib.metadata import Distribution

FRAMEWORK_PACKAGES = frozenset({"mrflow", "luigi"})
_HEAP_TYPE_FLAG = 1 << 9
_STDLIB_PREFIX = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep
_MRFLOW_PREFIX = os.path.realpath(PACKAGE_DIRECTORY) + os.sep


def is_stdlib_file(path: str) -> bool:
    return path.startswith("<frozen") or (not is_user_file(path) and "-packages" + os.sep not in path)


@cache
def is_user_file(path: str) -> bool:
    if path.startswith("<frozen"):
        return False
    site_directories = {"site-packages", "dist-packages"}.intersection(path.split(os.sep))
    return (
        not site_directories
        and not path.startswith(_STDLIB_PREFIX)
        and not os.path.realpath(path).startswith((_STDLIB_PREFIX, _MRFLOW_PREFIX))
    )


def is_user_module(name: str | None) -> bool:
    """Return True if the module `name` is outside the installed packages, or is installed but has no version."""
    package = (name or "__main__").partition(".")[0]
    if package == "__main__":
        return True
    if package in FRAMEWORK_PACKAGES:
        return False
    path = _find_module_path(name or package) or _find_module_path(package)
    if path is None:
        return package not in sys.stdlib_module_names and package not in sys.builtin_module_names
    return is_user_file(path) or (package not in sys.stdlib_module_names and not get_package_version(package))


def is_user_class(cls: type) -> bool:
    if cls.__module__ in ("abc", "types"):  # The `__module__` of a class that a metaclass or a factory created.
        is_heap_type = cls.__flags__ & _HEAP_TYPE_FLAG != 0
        return is_heap_type and getattr(sys.modules[cls.__module__], cls.__name__, None) is not cls
    return is_user_module(cls.__module__)


def _find_module_path(name: str) -> str | None:
    if module := sys.modules.get(name):
        return getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    try:
        spec = None if "." in name else importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    return spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)


@cache
def get_package_version(package: str) -> str:
    """Return the version of the distribution of the top-level `package`, or "" for the stdlib, Luigi and mrflow."""
    if package in FRAMEWORK_PACKAGES or package in sys.stdlib_module_names or package in sys.builtin_module_names:
        return ""
    return " ".join(map(_get_distribution_version, find_distributions(package)))


def find_distributions(package: str) -> list["Distribution"]:
    from importlib import metadata  # Deferred to save start-up time.

    try:
        return [metadata.distribution(package)]
    except (metadata.PackageNotFoundError, ValueError):
        return [metadata.distribution(name) for name in sorted(_get_distributions_by_package().get(package, ()))]


def _get_distribution_version(distribution: "Distribution") -> str:
    if distribution.read_text("direct_url.json") is None:
        return distribution.version
    # It was installed from a directory, a wheel file or git, so its code can change without a new version.
    source_entries = [line for line in (distribution.read_text("RECORD") or "").splitlines() if ".py,sha" in line]
    return f"{distribution.version}+{compute_digest(sorted(source_entries))}"


@cache
def _get_distributions_by_package() -> Mapping[str, list[str]]:
    from importlib import metadata  # Deferred to save start-up time.

    return metadata.packages_distributions()
