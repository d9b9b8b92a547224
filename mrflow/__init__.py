"""MapReduce and cogroup as Luigi tasks: run by Dask, stored through fsspec, resumed by the same command."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from mrflow.tokens import PERSISTENT_DEFINITIONS

if TYPE_CHECKING:
    from mrflow.api.dataset import Dataset
    from mrflow.api.dataset_readers import (
        from_sequence,
        read,
        read_csv,
        read_files,
        read_jsonl,
        read_parquet,
        read_text,
    )
    from mrflow.api.hadoop_streaming import Streaming
    from mrflow.api.job import Job
    from mrflow.api.lakehouse.readers import scan_delta, scan_iceberg
    from mrflow.api.lakehouse.targets import DeltaTarget, IcebergTarget
    from mrflow.api.mapreduce import MapReduce
    from mrflow.api.runner import run
    from mrflow.api.table import Table
    from mrflow.api.table_functions import concat, sql
    from mrflow.api.table_readers import from_frame, scan, scan_csv, scan_jsonl, scan_ndjson, scan_parquet, scan_text
    from mrflow.counters import incr_counter
    from mrflow.errors import MrflowError
    from mrflow.tasks.step_tasks import Cogroup, Map, Reduce, Shuffle, SpillMerge
    from mrflow.tasks.targets import DatasetTarget, Files, FileTarget

__all__ = [
    "Cogroup",
    "Dataset",
    "DatasetTarget",
    "DeltaTarget",
    "FileTarget",
    "Files",
    "IcebergTarget",
    "Job",
    "Map",
    "MapReduce",
    "MrflowError",
    "Reduce",
    "Shuffle",
    "SpillMerge",
    "Streaming",
    "Table",
    "concat",
    "from_frame",
    "from_sequence",
    "incr_counter",
    "read",
    "read_csv",
    "read_files",
    "read_jsonl",
    "read_parquet",
    "read_text",
    "run",
    "scan",
    "scan_csv",
    "scan_delta",
    "scan_iceberg",
    "scan_jsonl",
    "scan_ndjson",
    "scan_parquet",
    "scan_text",
    "sql",
]

# The module of each public name, and of each name by which stored pickles refer to a definition.
_MODULES_BY_NAME = {
    name: module
    for module, names in {
        "mrflow.api.dataset": "Dataset",
        "mrflow.api.job": "Job",
        "mrflow.api.lakehouse.readers": "scan_delta scan_iceberg",
        "mrflow.api.lakehouse.targets": "DeltaTarget IcebergTarget",
        "mrflow.api.mapreduce": "MapReduce",
        "mrflow.api.table_functions": "concat sql",
        "mrflow.api.table_readers": "from_frame scan scan_csv scan_jsonl scan_ndjson scan_parquet scan_text",
        "mrflow.api.dataset_readers": "from_sequence read read_csv read_files read_jsonl read_parquet read_text",
        "mrflow.api.hadoop_streaming": "Streaming",
        "mrflow.api.runner": "run",
        "mrflow.api.statistics": "Stats Extremes Histogram",
        "mrflow.api.table": "Table",
        "mrflow.counters": "incr_counter",
        "mrflow.batch.groups": "Group _group_apart",
        "mrflow.batch.instance_pickling": "_named_tuples _instances",
        "mrflow.batch.pickling": "named_class _with_cache _cached_property _register",
        "mrflow.errors": "MrflowError",
        "mrflow.tasks.step_tasks": "Cogroup Map Reduce Shuffle SpillMerge",
        "mrflow.tasks.targets": "DatasetTarget Files FileTarget",
    }.items()
    for name in names.split()
}

if not TYPE_CHECKING:

    def __getattr__(name):
        """Import `name` on first use, so that `mrflow --help` does not wait for Luigi and numpy."""
        if name == "testing":
            return import_module("mrflow.testing")
        if name not in _MODULES_BY_NAME:
            raise AttributeError(f"module 'mrflow' has no attribute {name!r}")
        module = import_module(_MODULES_BY_NAME[name])
        globals()[name] = PERSISTENT_DEFINITIONS.get(name) or getattr(module, name)
        return globals()[name]

    def __dir__():
        return __all__

    if "luigi" in sys.modules:  # Register the --mrflow-* flags before Luigi parses its command line.
        import_module("mrflow.tasks.config")
