"""A table of each format, with access through its own library, and a job that loads it."""

import os
from functools import cache
from pathlib import Path

import deltalake
import luigi
import polars as pl
import pyarrow as pa
from pyiceberg.catalog.sql import SqlCatalog

import mrflow

SCHEMA = {"id": pl.Int64, "day": pl.String, "version": pl.Int64, "is_deleted": pl.Boolean}
MODES = ["overwrite", "overwrite_partitions", "append", "merge"]
S3_KEYS = {"s3.access-key-id": "dummy", "s3.secret-access-key": "dummy", "s3.region": "us-east-1"}


@cache
def load_catalog(directory, warehouse, endpoint):
    properties = S3_KEYS | {"s3.endpoint": endpoint} if endpoint else {}
    catalog = SqlCatalog("test", uri=f"sqlite:///{directory}/catalog.db", warehouse=warehouse, **properties)
    catalog.create_namespace_if_not_exists("sales")
    return catalog


class DeltaStore:
    def __init__(self, root, endpoint):
        self.url = f"{root}/table"
        credentials = {"key": "dummy", "secret": "dummy", "client_kwargs": {"region_name": "us-east-1"}}
        self.storage_options = credentials | {"endpoint_url": endpoint} if endpoint else None

    def create_target(self, mode, **options):
        return mrflow.DeltaTarget(self.url, mode, storage_options=self.storage_options, **options)

    def load_table(self):
        return deltalake.DeltaTable(self.url, storage_options={"aws_allow_http": "true"})

    def scan_table(self):
        return mrflow.scan_delta(self.url, storage_options=self.storage_options)

    def read_frame(self):
        return pl.DataFrame(pa.table(self.load_table().scan()))

    def count_commits(self):
        return self.load_table().version() + 1

    def get_version(self):
        return self.load_table().version()

    def restore_version(self, version):
        self.load_table().restore(version)

    def expire_versions(self, versions):
        """Remove `versions` from the history. They must be its oldest."""
        self.load_table().create_checkpoint()
        for version in versions:
            Path(self.url, f"_delta_log/{version:020}.json").unlink()

    def append_frame(self, frame):
        deltalake.write_deltalake(self.url, frame.to_arrow(), mode="append")

    def delete_rows(self, predicate):
        self.load_table().delete(predicate)


class IcebergStore:
    def __init__(self, root, endpoint):
        self.catalog = load_catalog(os.getcwd(), f"{root}/warehouse", endpoint)

    def create_target(self, mode, **options):
        return mrflow.IcebergTarget(self.catalog, "sales.orders", mode, **options)

    def load_table(self):
        return self.catalog.load_table("sales.orders")

    def scan_table(self):
        return mrflow.scan_iceberg(self.load_table())

    def read_frame(self):
        return pl.DataFrame(self.load_table().scan().to_arrow())

    def count_commits(self):
        return len(self.load_table().snapshots())

    def get_version(self):
        return self.load_table().current_snapshot().snapshot_id

    def restore_version(self, version):
        self.load_table().manage_snapshots().set_current_snapshot(version).commit()

    def expire_versions(self, versions):
        self.load_table().maintenance.expire_snapshots().by_ids(versions).commit()

    def append_frame(self, frame):
        self.catalog.create_table_if_not_exists("sales.orders", frame.to_arrow().schema).append(frame.to_arrow())

    def delete_rows(self, predicate):
        self.load_table().delete(predicate)


STORE_CLASSES = {"delta": DeltaStore, "iceberg": IcebergStore}


def create_store(table_format, root="", endpoint=""):
    return STORE_CLASSES[table_format](root or os.getcwd(), endpoint)


def sort_rows(rows):
    return sorted(rows, key=repr)


def apply_to_model(mode, rows, new_rows):
    """Return the rows of a table with `rows` after a new task writes `new_rows`."""
    if mode == "merge":
        keys = {row[0] for row in new_rows}
        candidates = sorted((row for row in rows + new_rows if row[0] in keys), key=lambda row: row[2])
        winners = {row[0]: row for row in candidates}
        return [row for row in rows if row[0] not in keys] + [row for row in winners.values() if not row[3]]
    days = {row[1] for row in new_rows} if mode == "overwrite_partitions" else set()
    return [row for row in rows if mode != "overwrite" and row[1] not in days] + new_rows


class WriteTableRows(mrflow.Job):
    """A write of the file `name` to the table."""

    name = luigi.Parameter()
    mode = luigi.Parameter()
    store_arguments = luigi.TupleParameter()

    def output(self):
        merge_options = {"keys": "id", "order_by": "version", "delete_when": pl.col("is_deleted")}
        options = merge_options if self.mode == "merge" else {}
        return create_store(*self.store_arguments).create_target(self.mode, partition_by="day", **options)

    def flow(self):
        return mrflow.scan_parquet(f"in/{self.name}")


def make_load_task(store_arguments, name, mode, rows):
    Path("in").mkdir(exist_ok=True)
    pl.DataFrame(rows, SCHEMA, orient="row").write_parquet(f"in/{name}")
    return WriteTableRows(name=name, mode=mode, store_arguments=store_arguments)
