"""File formats: input listing, split planning, and a reader and a writer for each format."""

from importlib import import_module
from typing import Any, NamedTuple

from mrflow.formats.base import Reader, Writer
from mrflow.formats.options import WriteOptions
from mrflow.stack_roles import StackRole

STACK_ROLE = StackRole.STORAGE

FORMATS = ("text", "tsv", "csv", "jsonl", "parquet", "records")
FORMATS_WITH_SCHEMAS = ("csv", "jsonl", "parquet")


class _LazyClass(NamedTuple):
    """A reference to a class by name, so that a format's libraries are imported only on first use."""

    module_name: str
    class_name: str

    def load_class(self) -> Any:
        return getattr(import_module(f"{__name__}.{self.module_name}"), self.class_name)


_READERS = {
    "text": _LazyClass("text", "TextReader"),
    "tsv": _LazyClass("csv.reader", "CsvReader"),
    "csv": _LazyClass("csv.reader", "CsvReader"),
    "jsonl": _LazyClass("jsonl", "JsonlReader"),
    "parquet": _LazyClass("parquet.reader", "ParquetReader"),
    "records": _LazyClass("records", "RecordsReader"),
    "whole": _LazyClass("whole_file", "WholeFileReader"),
}
_WRITERS = {
    "text": _LazyClass("text", "TextWriter"),
    "plain": _LazyClass("text", "UnquotedTsvWriter"),
    "tsv": _LazyClass("csv.writer", "TsvWriter"),
    "csv": _LazyClass("csv.writer", "CsvWriter"),
    "jsonl": _LazyClass("jsonl", "JsonlWriter"),
    "parquet": _LazyClass("parquet.writer", "ParquetWriter"),
    "csv_file": _LazyClass("csv.writer", "CsvFileWriter"),
    "tsv_file": _LazyClass("csv.writer", "TsvFileWriter"),
    "jsonl_file": _LazyClass("jsonl", "JsonlFileWriter"),
    "records": _LazyClass("records", "RecordsWriter"),
}


def create_reader(format: str, options: dict[str, Any]) -> Reader:
    options = dict(options)
    hive_partitioning = options.pop("hive_partitioning", True)
    reader: Reader = _READERS[format].load_class()(**options)
    reader.hive_partitioning = hive_partitioning
    return reader


def create_writer(options: WriteOptions) -> Writer:
    writer: Writer = _WRITERS[options.format].load_class()(options)
    return writer
