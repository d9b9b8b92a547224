"""The methods of `Table` that compute, store or write it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, Self

import luigi
import polars as pl

from mrflow.api.dataset import Dataset
from mrflow.api.script_output import write_from_script
from mrflow.api.table.aggregates import AggregateMethods
from mrflow.api.validation import get_call_site, make_usage_error, validate_integer
from mrflow.batch.fork_safety import mark_fork_unsafe
from mrflow.batch.polars_batch import PolarsBatch
from mrflow.errors import CallSite, truncated_repr
from mrflow.plan import physical as ops
from mrflow.plan.logical.column_lineage import infer_source_arrow_schema
from mrflow.plan.lowering import PhysicalPlan, lower_plan
from mrflow.plan.physical import frames as tables
from mrflow.plan.stage_planner import Planner
from mrflow.plan.steps import format_plan
from mrflow.tasks.sessions import get_current_session
from mrflow.tasks.targets import FileTarget

Path = str | os.PathLike[str]
# The options of Polars' actions that affect only how Polars runs, or that mrflow always applies.
_EXECUTION_OPTIONS = frozenset(
    "batch_size check_extension compression_level data_page_size engine maintain_order mkdir optimizations "
    "row_group_size statistics sync_on_close".split()
)
# Each other option is accepted with the one value that describes what mrflow does.
_FIXED_OPTIONS = {
    "background": False,
    "lazy": False,
    "compression": "uncompressed",
    "include_header": True,
    "separator": ",",
}


def _validate_options(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in _EXECUTION_OPTIONS and (name, value) not in _FIXED_OPTIONS.items():
            raise make_usage_error(
                f"{name}={truncated_repr(value)} is not supported. The Formats page of the manual describes the files "
                "that mrflow writes. For a small table, collect() gives a DataFrame with all of Polars' options."
            )


class ActionMethods(AggregateMethods):
    def rows(self) -> Dataset[dict[str, Any]]:
        """Return a `Dataset` with one dict per row."""
        call_site = get_call_site()
        fingerprint = get_current_session(call_site).record_checkpoint(self._lineage)
        operation = self._lower_plan().operation
        return Dataset(
            tables.ToRecords(call=call_site, inputs=(operation,), schema=self._node.schema, logical_input=fingerprint)
        )

    def collect(self, **options: Any) -> pl.DataFrame:
        """Compute the table and return it as a Polars `DataFrame` in the driver.

        Polars' execution `options`, such as `engine`, are accepted and not used.
        """
        _validate_options(options)
        batches = get_current_session(get_call_site()).collect_batches(self._build_materialization())
        mark_fork_unsafe()
        frames = [batch.frame for batch in batches if isinstance(batch, PolarsBatch)]
        return pl.concat(frames, rechunk=True) if frames else pl.DataFrame(schema=self._node.schema)

    def collect_batches(self, *, chunk_size: int | None = None, **options: Any) -> Iterator[pl.DataFrame]:
        """Compute the table, and return an iterator that loads it as `DataFrame`s of at most `chunk_size` rows."""
        _validate_options({name: value for name, value in options.items() if name != "lazy"})
        size = None if chunk_size is None else validate_integer("chunk_size", chunk_size)
        batches = get_current_session(get_call_site()).stream_batches(self._build_materialization())
        frames = (batch.frame for batch in batches if isinstance(batch, PolarsBatch))
        return (chunk for frame in frames for chunk in frame.iter_slices(size or max(1, frame.height)))

    def sink_batches(
        self, function: Callable[[pl.DataFrame], bool | None], *, chunk_size: int | None = None, **options: Any
    ) -> None:
        """Call `function` in the driver on each frame of `collect_batches`, until it returns True."""
        _validate_options(options)
        any(map(function, self.collect_batches(chunk_size=chunk_size)))

    def _build_materialization(self) -> ops.Materialize:
        call_site = get_call_site()
        fingerprint = get_current_session(call_site).record_checkpoint(self._lineage)
        return ops.Materialize(call=call_site, inputs=(self._lower_plan().operation,), logical_input=fingerprint)

    def __arrow_c_schema__(self) -> object:
        from mrflow.formats.arrow_stream import get_arrow_schema  # Deferred, because pyarrow is slow to import.

        return get_arrow_schema(self._node.schema).__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Compute the table, and export it as an Arrow stream that loads one batch at a time."""
        from mrflow.formats.arrow_stream import export_stream  # Deferred, because pyarrow is slow to import.

        return export_stream(self._node.schema, self.collect_batches(), requested_schema)

    def persist(self) -> Self:
        """Mark this table to be materialized when it is first computed, and return it.

        All columns are stored, and later actions and iterations reuse them.
        """
        node, call_site = self._node, get_call_site()
        fingerprint = get_current_session(call_site).record_checkpoint(self._lineage)
        self._node = persisted = self._lower_plan().persist_as_node(node, call_site)
        self._lineage = fingerprint or persisted.operation
        return self

    def explain(self, **options: Any) -> str:
        """Return a text description of the stages and steps that compute this table.

        It computes nothing, so it estimates the sizes that a run would measure. Polars' `options` are not used.
        """
        settings = get_current_session(get_call_site()).settings
        root = lower_plan(self._node, settings.memory, measure_size=lambda operation: None).operation
        planner = Planner(settings, resolve_source=lambda source: None)
        return format_plan(planner.plan_steps([ops.Materialize(call=CallSite("collect"), inputs=(root,))]))

    def write(self, target: luigi.Target | Path) -> None:
        """Compute the table and write it to `target`, from a script or notebook.

        A path stands for a `FileTarget`, whose format is that of its extension.
        In a job, return the table from `flow()` instead.
        """
        write_from_script(self, target)

    def sink_parquet(
        self, path: Path, *, compression: str | None = None, storage_options: Any = None, **options: Any
    ) -> None:
        """Compute the table and write it to one Parquet file, from a script or notebook."""
        _validate_options(options)
        codec = "none" if compression == "uncompressed" else compression
        self.write(FileTarget(path, "parquet", compression=codec, storage_options=storage_options))

    def sink_csv(self, path: Path, *, storage_options: Any = None, **options: Any) -> None:
        """Compute the table and write it to one CSV file, from a script or notebook."""
        _validate_options(options)
        self.write(FileTarget(path, "csv", storage_options=storage_options))

    def sink_ndjson(self, path: Path, *, storage_options: Any = None, **options: Any) -> None:
        """Compute the table and write it to one JSON Lines file, from a script or notebook."""
        _validate_options(options)
        self.write(FileTarget(path, "jsonl", storage_options=storage_options))

    def _lower_plan(self) -> PhysicalPlan:
        session = get_current_session(get_call_site())
        return lower_plan(self._node, session.settings.memory, session.measure_size)

    def _build_write_operation(self, sink: Callable[..., ops.Operation]) -> ops.Operation:
        """Return the operation that writes this table to the output that `sink` belongs to."""
        lowered = self._lower_plan()
        write = partial(tables.WriteTable, schema=self._node.schema, hashed_by=lowered.hashed_by)
        return sink(
            lowered.operation, write, partial(infer_source_arrow_schema, self._node), has_keys=bool(lowered.hashed_by)
        )

    def _to_record_operation(self) -> ops.Operation:
        return self.rows()._operation
