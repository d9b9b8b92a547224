"""The schemas of Parquet files by file version, so that a run reads only the footers of new and changed files."""

from __future__ import annotations

import posixpath
import time
from collections.abc import Callable
from contextlib import suppress

import pyarrow as pa

from mrflow.formats.file_listing import InputFile
from mrflow.formats.metadata_cache import metadata_cache
from mrflow.storage.metadata_files import Document, compute_digest, load_document, save_document

_MIN_STORED_FILE_COUNT = 16
_serialized_schemas: dict[str, bytes] = {}  # By file version, for this process, which plans each flow several times.


class _StoredSchemas(Document):
    schemas: list[bytes]
    indices: dict[str, int]  # From file version to an index of `schemas`.


def load_schemas(files: list[InputFile], read_schema: Callable[[InputFile], pa.Schema]) -> list[pa.Schema]:
    """Return the schema of each of `files`, calling `read_schema` for those that are not cached."""
    cache, start_time = metadata_cache.get(), time.time()
    keys = [compute_digest(file.location.url, file.info.version_token) for file in files]
    known = {key: _serialized_schemas[key] for key in keys if key in _serialized_schemas}
    cache_file, stored = None, None
    if cache and len(files) >= _MIN_STORED_FILE_COUNT:
        common_prefix = posixpath.dirname(posixpath.commonprefix([file.location.url for file in files]))
        cache_file = cache.directory / f"{compute_digest(common_prefix)}.schemas.json"
        if stored := load_document(cache_file, _StoredSchemas):
            known |= {key: stored.schemas[stored.indices[key]] for key in keys if key in stored.indices}
    unknown = {key: file for key, file in zip(keys, files, strict=True) if key not in known}
    schemas = files[0].location.parallel_map(read_schema, list(unknown.values())) if unknown else []
    known |= {key: bytes(schema.serialize()) for key, schema in zip(unknown, schemas, strict=True)}
    stable = {
        key: known[key] for key, file in zip(keys, files, strict=True) if file.info.has_stable_version(start_time)
    }
    _serialized_schemas.update(stable)
    indices = {schema: index for index, schema in enumerate(dict.fromkeys(known.values()))}
    if cache and cache.is_writable and cache_file and not stable.keys() <= (stored.indices.keys() if stored else set()):
        with suppress(OSError):  # A failure to write the cache is harmless.
            cache.directory.parent.make_private_directory()
            document = _StoredSchemas(schemas=list(indices), indices={key: indices[stable[key]] for key in stable})
            save_document(cache_file, document)
    decoded = {schema: pa.ipc.read_schema(pa.py_buffer(schema)) for schema in indices}
    return [decoded[known[key]] for key in keys]
