"""The `records` format: a header followed by a block, which passes any Python value losslessly between jobs."""

from __future__ import annotations

from collections.abc import Iterator

from mrflow.batch.base import Batch, iter_slices
from mrflow.batch.row_batch import RowBatch
from mrflow.errors import CorruptArtifactError, InputError
from mrflow.formats.base import Chunk, Reader, ReadOptions, Writer
from mrflow.formats.file_listing import InputFile
from mrflow.formats.splits import Split
from mrflow.storage.blocks import encode_segment, read_segments
from mrflow.storage.metadata_files import FORMAT_VERSION, validate_format_version

_MAGIC = b"mrflow records "
HEADER = _MAGIC + bytes([FORMAT_VERSION])


class RecordsReader(Reader):
    def can_split(self, file: InputFile) -> bool:
        return False

    def read(self, split: Split, read_options: ReadOptions) -> Iterator[RowBatch]:
        """Yield the records of `split`. The rows of a table are converted to dicts."""
        for batch in read_batches(split.file):
            if isinstance(batch, RowBatch):
                yield batch
            else:
                yield from (
                    RowBatch(batch_slice.to_records())
                    for batch_slice in iter_slices(batch, read_options.batch_bytes // 8)
                )


def read_batches(file: InputFile) -> Iterator[Batch]:
    with file.open() as stream:
        header = stream.read(len(HEADER))
        if header[:-1] != _MAGIC:
            raise InputError(
                f"{file.display_name} is not in the 'records' format. Pass the format of its DatasetTarget."
            )
        validate_format_version(header[-1], file.display_name)
        try:
            yield from read_segments(stream, file.display_name)
        except CorruptArtifactError as error:
            raise InputError(str(error)) from None


class RecordsWriter(Writer):
    extension = ".records"

    def encode_header(self, columns: str) -> bytes:
        return HEADER

    def encode_batch(self, batch: RowBatch, columns: str) -> Chunk:
        segment = encode_segment(self.prepare_records(batch))
        if segment.groups:
            return Chunk.from_stream((bytes(fragment.data) for fragment in segment.prepend_group_chunks()), batch)
        return Chunk.from_bytes(bytes(segment.data), len(batch))
