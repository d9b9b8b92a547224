"""Distribution of user modules to workers as source, so that workers need no copy and never run a stale one."""

from __future__ import annotations

import importlib.abc
import importlib.util
import linecache
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from mrflow.dependencies import cache_tracking
from mrflow.fingerprint.packages import is_user_file


class ModuleSource(NamedTuple):
    file: str
    content: bytes
    search_locations: list[str] | None  # None unless the module is a package.


# Each module's file is read only once, so that editing it during a run does not affect that run.
_source_cache: dict[str, tuple[ModuleSpec, ModuleSource | None]] = {}


def collect_user_modules() -> dict[str, ModuleSource]:
    """Return the source of every module that is loaded in the driver and is not part of an installed package."""
    for name, module in list(sys.modules.items()):
        spec = vars(module).get("__spec__") if isinstance(module, ModuleType) else None
        if spec is not None and spec.name == name and _source_cache.get(name, [None])[0] is not spec:
            _source_cache[name] = spec, _read_module_source(spec)
    return {name: source for name, (_, source) in _source_cache.items() if source and name in sys.modules}


def _read_module_source(spec: ModuleSpec) -> ModuleSource | None:
    locations = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if spec.origin is None and locations and is_user_file(locations[0]):
        return ModuleSource(f"{locations[0]}/__init__.py", b"", locations)
    if spec.origin and spec.origin.endswith(".py") and is_user_file(spec.origin) and spec.name != "mrflow":
        with suppress(OSError):
            return ModuleSource(spec.origin, Path(spec.origin).read_bytes(), locations)
    return None


class _InMemoryImporter(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    def __init__(self) -> None:
        self.run_id = ""
        self.sources: dict[str, ModuleSource] = {}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if (source := self.sources.get(name)) is None:
            return None
        lines = importlib.util.decode_source(source.content).splitlines(keepends=True)
        linecache.cache[source.file] = len(source.content), None, lines, source.file
        return importlib.util.spec_from_file_location(
            name, source.file, loader=self, submodule_search_locations=source.search_locations
        )

    def get_filename(self, name: str) -> str:
        return self.sources[name].file

    def get_data(self, path: str) -> bytes:
        for source in self.sources.values():
            if source.file == path:
                return source.content
        return Path(path).read_bytes()


_importer = _InMemoryImporter()


def install_modules(run_id: str, sources: dict[str, ModuleSource]) -> None:
    """Make imports in this worker resolve to `sources`. A new `run_id` or a changed source unloads the old modules."""
    if _importer not in sys.meta_path:
        sys.meta_path.insert(0, _importer)
    installed = _importer.sources
    if run_id != _importer.run_id or any(installed.get(name, source) != source for name, source in sources.items()):
        for name in {*installed, *sources}:
            sys.modules.pop(name, None)
        installed.clear()
        cache_tracking.reset_cached_reads()
    _importer.run_id = run_id
    installed.update(sources)
