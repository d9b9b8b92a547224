"""Mechanisms that limit driver load in large jobs: bucket scaling, in-block indexes, one merge pass, remote I/O."""

import gc
import os
import pickle
import weakref
from collections import Counter
from operator import add
from pathlib import Path

import pytest

import mrflow
from mrflow.api import dataset_builder
from mrflow.cluster import backends
from mrflow.filesystem.local import LocalLocation
from mrflow.fingerprint.serialized_function import SerializedFunction
from mrflow.plan import partitioner, sources
from tests.helpers import WordCountJob, build_and_read, build_task, flip_bit, get_job_history, make_job, write_file

WORDS = [f"w{number * number % 1500}" for number in range(6000)]


@pytest.fixture
def large_input(monkeypatch, settings):
    """Return the path of an input that is planned like hundreds of gigabytes, because BUCKET_BYTES is reduced."""
    for module in partitioner, dataset_builder:
        monkeypatch.setattr(module, "BUCKET_BYTES", 20)
    settings(split_size="3KB")
    write_file("small", "w1\nw4\nother\n")
    return write_file("in", "\n".join(WORDS))


def count_words(path):
    return mrflow.read_text(path).map(lambda word: (word, 1)).reduce_by_key(add)


def test_bucket_count_grows_with_input_size(large_input):
    def get_bucket_count(dataset):
        return dataset._operation.key_partitioner.bucket_count

    small, large = count_words("small"), count_words(large_input)
    assert (get_bucket_count(small), get_bucket_count(large), get_bucket_count(count_words("nonexistent"))) == (
        256,
        4096,
        256,
    )
    assert get_bucket_count(small.join(large)) == get_bucket_count(large.map(tuple).group_by_key()) == 4096
    expected = Counter(WORDS)
    assert dict(small.join(large.persist()).collect()) == {word: (1, expected[word]) for word in ("w1", "w4")}
    assert mrflow.read_text(large_input).sort_by(str).collect() == sorted(WORDS)


@pytest.mark.slow
def test_wide_shuffle_is_merged_once_and_commit_records_omit_index(large_input, settings):
    settings(merge_factor=3, split_size="600", spill_records=50)
    task = WordCountJob()
    assert dict(build_and_read(task)) == Counter(WORDS)
    counters = task.counters()["framework"]
    assert 0 < counters["MERGED_MAP_OUTPUTS"] <= counters["SHUFFLED_MAPS"] > 40
    assert not any(b'"index"' in path.read_bytes() for path in Path(".mrflow/steps").glob("[ms]*/*.receipt.json"))


def test_keyed_output_with_many_buckets_is_joined_without_shuffle(large_input):
    build_task(make_job(lambda: count_words(large_input), "counts"))
    join_task = make_job(lambda: mrflow.read("counts").join(mrflow.read("counts")))
    assert dict(build_and_read(join_task)) == {word: (count, count) for word, count in Counter(WORDS).items()}
    assert len(get_job_history(join_task).steps) == 1


@pytest.mark.parametrize("corruption", ["flipped", "zeroed"])
def test_block_with_corrupt_index_is_recomputed(large_input, corruption, caplog):
    dataset = count_words(large_input)
    assert dataset.count() == len(set(WORDS))
    block = next(Path(".mrflow").rglob("shuffle_*.data"))
    if corruption == "flipped":
        flip_bit(block, -40 * 2000 + 16)
    else:
        block.write_bytes(block.read_bytes()[: -40 * 4096].ljust(block.stat().st_size, b"\0"))
    assert dict(dataset.collect()) == Counter(WORDS)
    assert "is missing or corrupt" in caplog.text


def test_shared_cluster_workers_hash_input_and_upload_output(cluster, s3, settings, monkeypatch):
    def fail_on_driver_read(*_):
        raise AssertionError("The driver read file contents that only workers should read.")

    options = {"key": "dummy", "secret": "dummy", "endpoint_url": s3.endpoint}
    source = write_file(os.path.abspath("in"), "a\nb\na\n")
    settings(scheduler=cluster, work_dir=os.path.abspath("work"))
    monkeypatch.setattr(backends, "MIN_REMOTE_MAP_BYTES", 1)
    monkeypatch.setattr(sources, "compute_checksum", fail_on_driver_read)
    monkeypatch.setattr(LocalLocation, "stream_to", fail_on_driver_read)
    task = make_job(lambda: count_words(source), f"{s3.url}/out", storage_options=options)
    assert sorted(build_and_read(task)) == [("a", 2), ("b", 1)]


def test_large_lookup_table_is_unpickled_once_and_isolated_per_partition():
    table = {f"key {number}": (number, f"{number:040}") for number in range(30_000)}
    nested = {number: [] for number in range(30_000)}
    serialized = pickle.loads(pickle.dumps(SerializedFunction.from_value((table, table, nested), "a test")))
    (first, first_alias, first_nested), (second, _, second_nested) = serialized.load(), serialized.load()
    assert first == table and first is first_alias and first["key 7"] is second["key 7"]
    first.clear()
    first_nested[0].append(1)
    assert second == table and second_nested == nested
    assert mrflow.from_sequence(range(4), 4).map(lambda _: table.popitem()[1][0]).collect() == [29_999] * 4


def test_source_of_deleted_dataset_is_garbage_collected():
    dataset = mrflow.from_sequence(range(100), 2)
    source_ref = weakref.ref(dataset._operation.source)
    assert dataset.map(lambda number: (number % 2, 1)).reduce_by_key(add).count() == 2
    del dataset
    gc.collect()
    assert source_ref() is None
