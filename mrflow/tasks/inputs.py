"""The inputs of a job: the sources that its flow reads, and the targets that it only requires."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import luigi
import xxhash

from mrflow.config import Settings
from mrflow.dependencies.resolver import DependencyResolver, get_candidate_paths, to_stored_path
from mrflow.dependencies.static_dependencies import TrackingSpec
from mrflow.driver.run_context import RunContext
from mrflow.errors import MissingInputError, UnreadableInputError, redact_credentials
from mrflow.filesystem.local import LocalLocation
from mrflow.filesystem.path import Location
from mrflow.filesystem.remote_map import get_no_remote_mapper
from mrflow.filesystem.urls import parse_location
from mrflow.fingerprint.static_references import StaticReferences
from mrflow.formats.file_listing import list_files
from mrflow.plan.listing_cache import ListingCache
from mrflow.plan.sources import FileListing
from mrflow.plan.steps import Step, list_with_upstream
from mrflow.storage.dependency_records import (
    ABSENT,
    CWD_MARKER,
    PATH_DEPENDENCY_TYPES,
    DependencyRecord,
    DependencyType,
)
from mrflow.storage.manifest import Manifest, make_task_output_id, parse_task_output_id
from mrflow.storage.metadata_files import compute_digest
from mrflow.tasks.targets import DatasetTarget, get_target_location


def iter_required_tasks(task: luigi.Task) -> Iterator[Any]:
    """Yield the requirements of `task`, with each `WrapperTask` replaced by its own requirements."""
    for required in luigi.task.flatten(task.requires()):
        yield from iter_required_tasks(required) if isinstance(required, luigi.WrapperTask) else [required]


class SourceState(Enum):
    """The result of comparing a job's sources with those in a manifest."""

    UNCHANGED = auto()
    DELETED = auto()  # At least one source is entirely deleted, and the others are unchanged.
    CHANGED = auto()


@dataclass
class RequiredTarget:
    """A file target that is an output of a required task."""

    task: luigi.Task
    target: Any
    pattern: Location | None  # None if the target is accessible only through Luigi.

    @property
    def name(self) -> str:
        return self.target.path if isinstance(self.pattern, LocalLocation) else get_target_url(self.target)

    @property
    def task_output_id(self) -> str | None:
        """The ID of the task's output if the target is a shared table, or else None."""
        is_shared = isinstance(self.target, DatasetTarget) and self.target.replace == "partitions"
        return make_task_output_id(self.task.task_id, len(self.target.partition_by)) if is_shared else None

    @property
    def dependency_name(self) -> str:
        """The name in a dependency record. In a shared table, a job depends only on the required task's output."""
        return f"{self.name}#{self.task_output_id}" if self.task_output_id else self.name

    @cached_property
    def is_missing(self) -> bool:
        if self.pattern is None:
            return not self.target.exists()
        try:
            list_files(self.pattern)
        except MissingInputError:
            return True
        return False


def get_target_url(target: Any) -> str:
    return location.url if (location := get_target_location(target)) else redact_credentials(target.path)


class JobInputs:
    def __init__(self, job: luigi.Task, settings: Settings, outputs: list[Location], write_cache: bool) -> None:
        self._job = job
        owned_paths = [
            location.path for location in [settings.work_dir, *outputs] if isinstance(location, LocalLocation)
        ]
        self.resolver = DependencyResolver(settings.untracked, tuple(owned_paths), self._get_required_state)
        mapper_factory = (
            partial(RunContext.get_current().backends.get_remote_mapper, settings)
            if write_cache
            else get_no_remote_mapper
        )
        self._identify_listing = partial(
            FileListing.assign_content_digests,
            cache_directory=settings.work_dir / "inputs",
            save_cache=write_cache,
            get_remote_mapper=mapper_factory,
        )
        self.listings = ListingCache(self._identify_listing)

    @property
    def sources(self) -> list[FileListing]:
        """The file listings of the sources that the flow has created so far."""
        return list(self.listings.source_listings.values())

    @cached_property
    def required(self) -> list[RequiredTarget]:
        return [
            RequiredTarget(task, target, get_target_location(target))
            for task in iter_required_tasks(self._job)
            for target in luigi.task.flatten(task.output())
            if isinstance(target, luigi.target.FileSystemTarget)
        ]

    def create_tracking_spec(self, step: Step) -> TrackingSpec:
        """Return the dependency tracking spec of `step`, including the required targets that its code may read.

        Audit hooks report local files that Python opens, but not reads by native code or by a client library.
        """
        spec = TrackingSpec.from_step(step, self.resolver, job_module=type(self._job).__module__)
        spec.source_patterns += [listing.pattern for listing in self.sources]
        for required in self._iter_accessible_targets(step, spec.static_references) if step.has_user_code else ():
            if not isinstance(required.pattern, LocalLocation):
                spec.static_records.append(
                    self.resolver.create_record(DependencyType.REQUIRED, required.dependency_name)
                )
            else:
                spec.native_only_records.append(
                    self.resolver.create_record(DependencyType.REQUIRED, required.dependency_name)
                )
        return spec

    def _iter_accessible_targets(self, step: Step, references: StaticReferences) -> Iterator[RequiredTarget]:
        """Yield the required targets that the code of `step` may open.

        A task that provides a source is assumed to be required only for that, unless `references` suggest otherwise.
        """
        step_listings = [
            listing
            for upstream in list_with_upstream([step])
            for source in upstream.file_sources
            for listing in source.listings
        ]
        source_tasks = {required.task for required in self.required if self._is_read_as_source(required, self.sources)}
        for required in self.required:
            is_named = not references.strings.isdisjoint([required.target.path, os.path.normpath(required.target.path)])
            could_be_opened = references.reads_inputs or is_named or required.task not in source_tasks
            if could_be_opened and not self._is_read_as_source(required, step_listings):
                yield required

    @staticmethod
    def _is_read_as_source(required: RequiredTarget, listings: list[FileListing]) -> bool:
        """Return True if one of `listings` reads the required target, or a part of it."""
        pattern = required.pattern
        return pattern is not None and any(
            listing.pattern.identity == pattern.identity
            or (required.task_output_id and pattern.contains_location(listing.pattern))
            for listing in listings
        )

    def _get_required_state(self, name: str) -> str:
        required = next((target for target in self.required if name in (target.name, target.dependency_name)), None)
        if required is None:
            return ABSENT
        if required.pattern is None:
            return _get_luigi_target_state(required.target)
        try:
            listing = FileListing(required.pattern)
            if name != required.name:
                listing.files = [
                    file
                    for file in listing.files
                    if parse_task_output_id(file.location.path) == required.task_output_id
                ]
            self._identify_listing(listing)
        except MissingInputError:
            return ABSENT
        return listing.compute_digest()

    def find_changed(self, dependencies: Iterable[DependencyRecord]) -> list[DependencyRecord]:
        """Return those of `dependencies` that have changed, other than by the deletion of a required target."""
        return [
            record
            for record in self.resolver.find_changed_records(dependencies)
            if not self._is_on_deleted_target(record)
        ]

    def get_source_digests(self) -> dict[str, str]:
        """Return the digest of each source, under a name that stays valid when the project is moved."""
        return {
            to_stored_path(pattern.url)
            if isinstance(pattern := listing.pattern, LocalLocation)
            else pattern.url: listing.compute_digest()
            for listing in self.sources
        }

    def is_stored_source(self, url: str, manifest: Manifest) -> bool:
        names = self._get_relocatable_sources(manifest, [url])
        return any(
            url in (name.replace(CWD_MARKER, "/"), os.path.abspath(name.rpartition(CWD_MARKER)[2])) for name in names
        )

    def is_deleted_source(self, dependency: DependencyRecord, manifest: Manifest) -> bool:
        """Return True if `dependency` is a path that no longer exists and that a source in `manifest` covers."""
        path = os.path.abspath(dependency.name.rpartition(CWD_MARKER)[2])
        if dependency.type_tag not in PATH_DEPENDENCY_TYPES or glob.glob(path, recursive=True):
            return False
        names = self._get_relocatable_sources(manifest, [path])
        patterns = [LocalLocation(os.path.abspath(name.rpartition(CWD_MARKER)[2])) for name in names]
        return any(pattern.contains_location(LocalLocation(path)) for pattern in patterns)

    def compare_sources(self, manifest: Manifest) -> SourceState:
        """List the sources in `manifest` again and compare their digests, even if the flow has not reached them."""
        listings = [FileListing(required.pattern) for required in self.required if required.pattern] + self.sources
        known_listings = {listing.pattern.url: listing for listing in listings}
        state, stored_urls = SourceState.UNCHANGED, set()
        for name, expected_digest in self._get_relocatable_sources(manifest).items():
            urls = [os.path.abspath(path) for path in get_candidate_paths(name)] if CWD_MARKER in name else [name]
            stored_urls.update([*urls, os.path.abspath(name.rpartition(CWD_MARKER)[2])])
            for url in urls:
                if url not in known_listings and ("***" in url or url in manifest.sources_with_options):
                    return SourceState.CHANGED  # Only the rest of the flow has the credentials to list it.
                try:
                    listing = known_listings.get(url) or FileListing(parse_location(url))
                    if self.listings.get_listing(listing).compute_digest() != expected_digest:
                        return SourceState.CHANGED
                except MissingInputError:
                    state = SourceState.DELETED
        return state if stored_urls.issuperset(listing.pattern.url for listing in self.sources) else SourceState.CHANGED

    def _get_relocatable_sources(self, manifest: Manifest, missing_urls: Iterable[str] = ()) -> dict[str, str]:
        """Return `manifest.sources`. Infer the project directory for a legacy manifest, which does not mark it."""
        patterns = [listing.pattern for listing in self.sources] + [required.pattern for required in self.required]
        urls = [pattern.url for pattern in patterns if isinstance(pattern, LocalLocation)]
        urls += missing_urls
        if manifest.logical_fingerprints is None and manifest.sources.keys().isdisjoint(urls):
            for suffix in (url.removeprefix(os.getcwd()) for url in urls):
                for root in (name.removesuffix(suffix) for name in manifest.sources if name.endswith(suffix)):
                    return {
                        name.replace(f"{root}/", root + CWD_MARKER, 1): value
                        for name, value in manifest.sources.items()
                    }
        return manifest.sources

    def _is_on_deleted_target(self, dependency: DependencyRecord) -> bool:
        for required in self.required:
            if dependency.type_tag is DependencyType.REQUIRED:
                is_covered = dependency.name in (required.name, required.dependency_name)
            else:
                location = LocalLocation(os.path.abspath(dependency.name))
                is_covered = dependency.type_tag in PATH_DEPENDENCY_TYPES and bool(
                    required.pattern and required.pattern.contains_location(location)
                )
            if is_covered and required.is_missing:
                return True
        return False


def _get_luigi_target_state(target: Any) -> str:
    """Return the state of `target` through Luigi, for a class such as `S3Target` that owns its credentials."""
    try:
        if not target.exists():
            return ABSENT
        filesystem = target.fs
        if not filesystem.isdir(target.path):
            return _get_luigi_file_state(target, target.path)
        return compute_digest(
            [(path, _get_luigi_file_state(target, path)) for path in sorted(filesystem.listdir(target.path))]
        )
    except NotImplementedError:  # A Luigi filesystem need not support directories.
        return _get_luigi_file_state(target, target.path)
    except Exception as error:
        raise UnreadableInputError(
            redact_credentials(f"Cannot check the required target {target.path}: {error}")
        ) from error


def _get_luigi_file_state(target: Any, path: str) -> str:
    if hasattr(target.fs, "get_key"):
        return str(target.fs.get_key(path).e_tag)
    hasher = xxhash.xxh3_128()
    with (target if path == target.path else type(target)(path)).open("r") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk.encode(errors="surrogatepass") if isinstance(chunk, str) else chunk)
    return hasher.hexdigest()
