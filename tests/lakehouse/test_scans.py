"""Tables that their own libraries wrote, deleted from and evolved."""

import datetime as dt
import json
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import deltalake
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestWriterV2
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, StringType

import mrflow
from tests.helpers import build_and_list_computed, make_job
from tests.lakehouse.tables import create_store

FRAME = pl.DataFrame(
    {
        "id": [1, 2, 3],
        "time": [dt.datetime(2026, 1, day, tzinfo=dt.UTC) for day in (1, 2, 3)],
        "price": pl.Series([Decimal("1.50"), None, Decimal("-2")], dtype=pl.Decimal(9, 2)),
        "items": [[{"name": "a", "count": 1}, None], None, []],
    }
)


def assert_scan_matches_library(store):
    assert_frame_equal(store.scan_table().collect().sort("id"), store.read_frame().sort("id"))


def test_scan_omits_deleted_rows(store):
    store.append_frame(FRAME)
    store.append_frame(FRAME.with_columns(pl.col("id") + 3))
    store.delete_rows("id = 2")
    assert sorted(store.scan_table().collect()["id"]) == [1, 3, 4, 5, 6]
    assert_scan_matches_library(store)
    store.delete_rows("id > 0")
    assert store.scan_table().collect().schema == FRAME.schema


def test_new_version_reruns_only_new_files_that_a_filter_needs(table_format, store, settings):
    settings(split_size=100)
    job = make_job(lambda: create_store(table_format).scan_table().filter(pl.col("id") >= 10), format="parquet")
    store.append_frame(pl.DataFrame({"id": [10]}))
    split_count = len(build_and_list_computed(job)["map-1"])
    store.append_frame(pl.DataFrame({"id": [1]}))
    assert build_and_list_computed(job) == {}
    store.append_frame(pl.DataFrame({"id": [11]}))
    assert not job.complete()
    assert build_and_list_computed(job) == {"map-1": list(range(split_count, 2 * split_count))}
    assert pl.read_parquet("out/part-*")["id"].to_list() == [10, 11]


def test_scan_keeps_its_version(store):
    store.append_frame(FRAME)
    table = store.scan_table()
    assert len(table.collect()) == 3
    store.append_frame(FRAME)
    assert (len(store.scan_table().collect()), len(table.collect())) == (6, 3)


def test_earlier_versions_are_read():
    delta, iceberg = create_store("delta"), create_store("iceberg")
    for store in delta, iceberg, delta, iceberg:
        store.append_frame(FRAME)
    table = iceberg.load_table()
    assert len(mrflow.scan_delta("table", version=0).collect()) == 3
    assert len(mrflow.scan_iceberg(table.metadata_location, table.snapshots()[0].snapshot_id).collect()) == 3
    with pytest.raises(mrflow.MrflowError, match="no snapshot_id=1"):
        mrflow.scan_iceberg(table, 1)


def test_delta_partition_values_come_from_the_log():
    frame = pl.DataFrame({"key": ["a/b=%41 c", None], "day": [None, dt.date(2026, 1, 2)], "id": [1, 2]})
    deltalake.write_deltalake("table", frame.to_arrow(), partition_by=["key", "day"])
    deltalake.write_deltalake("table", frame.with_columns(id=3, note=7).to_arrow(), mode="append", schema_mode="merge")
    expected = pl.concat([frame, frame.with_columns(id=pl.lit(3, pl.Int64), note=7)], how="diagonal")
    assert_frame_equal(mrflow.scan_delta("table").collect(), expected, check_row_order=False, check_column_order=False)


def write_delta_log(fields, add_action, reader_features, configuration):
    protocol = {"minReaderVersion": 3, "minWriterVersion": 7}
    metadata = {"id": str(uuid.uuid4()), "format": {"provider": "parquet", "options": {}}, "partitionColumns": []}
    size = Path("table/data.parquet").stat().st_size
    file = {"path": "data.parquet", "size": size, "partitionValues": {}, "modificationTime": 0, "dataChange": True}
    schema = json.dumps({"type": "struct", "fields": fields})
    actions = [
        {"protocol": protocol | {"readerFeatures": reader_features, "writerFeatures": reader_features}},
        {"metaData": metadata | {"schemaString": schema, "configuration": configuration}},
        {"add": file | add_action},
    ]
    Path("table/_delta_log").mkdir()
    Path(f"table/_delta_log/{0:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_delta_column_mapping_is_applied():
    Path("table").mkdir()
    pq.write_table(pa.table({"stored": [1], "id": [2]}), "table/data.parquet")
    metadata = {"delta.columnMapping.id": 1, "delta.columnMapping.physicalName": "stored"}
    field = {"name": "id", "type": "long", "nullable": True, "metadata": metadata}
    configuration = {"delta.columnMapping.mode": "name", "delta.columnMapping.maxColumnId": "2"}
    write_delta_log([field], {}, ["columnMapping"], configuration)
    assert mrflow.scan_delta("table").filter(id=1).collect().to_dicts() == [{"id": 1}]
    with pytest.raises(mrflow.MrflowError, match="column mapping"):
        mrflow.from_frame(pl.DataFrame({"id": [1]})).write(mrflow.DeltaTarget("table", "append"))


def test_delta_file_that_the_library_cannot_remove_is_not_replaced():
    Path("table").mkdir()
    pq.write_table(pa.table({"id": [1]}), "table/data.parquet")
    field = {"name": "id", "type": "long", "nullable": True, "metadata": {}}
    write_delta_log([field], {"path": "%64ata.parquet"}, [], {})
    with pytest.raises(mrflow.MrflowError, match="escapes that path differently"):
        mrflow.from_frame(pl.DataFrame({"id": [2]})).write(mrflow.DeltaTarget("table", "overwrite"))
    assert mrflow.scan_delta("table").collect()["id"].to_list() == [1]


def test_delta_deletion_vector_is_applied():
    from base64 import b85encode
    from string import ascii_letters, ascii_lowercase, ascii_uppercase, digits

    from pyroaring import BitMap

    Path("table").mkdir()
    pq.write_table(pa.table({"id": range(6)}), "table/data.parquet", row_group_size=2)
    bitmap = (1681511377).to_bytes(4, "little") + (1).to_bytes(8, "little") + bytes(4) + BitMap([1, 4]).serialize()
    base85_alphabet = digits + ascii_uppercase + ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~"
    to_z85 = str.maketrans(base85_alphabet, digits + ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#")
    encoded = b85encode(bitmap, pad=True).decode().translate(to_z85)
    vector = {"storageType": "i", "pathOrInlineDv": encoded, "sizeInBytes": len(bitmap), "cardinality": 2}
    field = {"name": "id", "type": "long", "nullable": True, "metadata": {}}
    write_delta_log([field], {"deletionVector": vector, "stats": '{"numRecords":6}'}, ["deletionVectors"], {})
    table = mrflow.scan_delta("table")
    assert table.filter(pl.col("id") > 1).collect()["id"].to_list() == [2, 3, 5]
    assert table.select(pl.len()).collect().item() == 4


def test_iceberg_columns_are_matched_by_id():
    store = create_store("iceberg")
    store.append_frame(FRAME.cast({"id": pl.Int32}).with_columns(note=pl.lit("dropped")))
    with store.load_table().update_schema() as update:
        update.rename_column("price", "cost").rename_column("items.element.name", "label").delete_column("note")
        update.update_column("id", LongType())
    with store.load_table().update_schema() as update:
        update.add_column("note", StringType()).add_column(("items", "element", "name"), StringType())
    first_row = store.scan_table().collect().row(0, named=True)
    assert (first_row["cost"], first_row["note"]) == (Decimal("1.50"), None)
    assert first_row["items"] == [{"label": "a", "count": 1, "name": None}, None]
    assert_scan_matches_library(store)


def test_iceberg_position_deletes_are_applied(monkeypatch):
    store = create_store("iceberg")
    store.append_frame(FRAME)
    (task,) = store.load_table().scan().plan_files()
    pq.write_table(pa.table({"file_path": [task.file.file_path, "other"], "pos": [1, 0]}), "deletes.parquet")
    delete_file = DataFile.from_args(
        content=DataFileContent.POSITION_DELETES,
        file_path=str(Path("deletes.parquet").resolve()),
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=2,
        file_size_in_bytes=Path("deletes.parquet").stat().st_size,
    )
    # pyiceberg has no interface for writing delete files, so this one is appended in a manifest of deletes.
    monkeypatch.setattr(ManifestWriterV2, "content", lambda self: 1)
    with store.load_table().transaction() as transaction, transaction.update_snapshot().fast_append() as producer:
        producer.append_data_file(delete_file)
    assert store.scan_table().collect()["id"].to_list() == [1, 3]


def test_missing_table_and_missing_library_are_errors(monkeypatch):
    with pytest.raises(mrflow.errors.MissingInputError):
        mrflow.scan_delta("table")
    monkeypatch.delitem(sys.modules, "mrflow.formats.lakehouse.delta")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(mrflow.MrflowError, match=r"pip install 'mrflow\[delta\]'"):
        mrflow.scan_delta("table")
