"""Readers for a job's output directory and for its intermediate artifacts."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from mrflow.errors import InputError
from mrflow.filesystem.path import FileInfo, Location
from mrflow.formats import FORMATS, create_reader
from mrflow.formats.base import ReadOptions
from mrflow.formats.csv.writer import has_header
from mrflow.formats.file_listing import InputFile, format_location, list_files
from mrflow.formats.splits import Split
from mrflow.storage.artifacts import Artifact, verify_artifact
from mrflow.storage.blocks import read_block
from mrflow.storage.manifest import Manifest

_TSV_OPTIONS: dict[str, Any] = {"delimiter": "\t", "header": False}


def get_reader_options(format: str, manifest: Manifest | None) -> dict[str, Any]:
    """Return the reader options for a dataset in `format`. With a `manifest`, they disable dialect detection."""
    return _get_exact_options(format, manifest.has_header) if manifest else _TSV_OPTIONS if format == "tsv" else {}


def _get_exact_options(format: str, header: bool) -> dict[str, Any]:
    options: dict[str, dict[str, Any]] = {"text": {}, "tsv": _TSV_OPTIONS, "csv": {"delimiter": ",", "header": header}}
    return options[format] | {"exact": True} if format in options else {}


def read_output(directory: Location, format: str, manifest: Manifest | None) -> Iterator[Any]:
    reader = create_reader(format, get_reader_options(format, manifest))
    for file in list_files(directory):
        for batch in reader.read_records(Split(file), ReadOptions()):
            yield from batch
        if (current_info := file.location.get_info()) is None or current_info.content_token != file.info.content_token:
            raise InputError(
                f"{file.display_name} was replaced while it was read. Read {format_location(directory)} again."
            )


def read_artifact(root: Location, artifact: Artifact, format: str) -> Iterator[Any]:
    """Return the records of `artifact`: a block, or a part file in `format` that is still in the work directory."""
    if artifact.index or artifact.bucket_count:
        return chain.from_iterable(batch.to_records() for batch in read_block(root, artifact))
    verify_artifact(root, artifact)
    format = format if format in FORMATS else "text"
    options = _get_exact_options(format, has_header(artifact.columns))
    file = InputFile(root / artifact.path, FileInfo(artifact.size, ""), artifact.partition_values)
    return chain.from_iterable(create_reader(format, options).read_records(Split(file), ReadOptions()))
