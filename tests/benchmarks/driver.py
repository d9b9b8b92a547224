"""Driver overhead at scale: `python -m tests.benchmarks.driver [MAPS REDUCERS]`.

The real driver runs a word count over sparse files, with 100 MB for each map partition. A stub backend processes no
data and returns a realistic commit record for each partition. The CPU time to create those records is excluded.
Partitions and commit records are pickled as they are for Dask, which is included. The input is not hashed, as on S3.
"""

import os
import pickle
import resource
import sys
import tempfile
import time
import uuid
from collections import deque
from contextlib import chdir, contextmanager
from operator import add
from pathlib import Path
from unittest import mock

import luigi
from msgspec.structs import replace

import mrflow
from mrflow.batch.pickling import dump_code
from mrflow.cluster.backends import BackendRegistry
from mrflow.cluster.base import AttemptRequest, AttemptResult
from mrflow.filesystem.local import LocalLocation
from mrflow.plan.physical import Shuffle
from mrflow.storage.artifacts import Artifact
from mrflow.storage.blocks import BlockIndex, encode_wide_index
from mrflow.storage.commit_records import CommitRecord, ExecutionMetadata
from mrflow.storage.layout import COMMIT_RECORD_SUFFIX
from mrflow.storage.metadata_files import load_document, save_document
from mrflow.worker.attempt import PartitionProgram
from mrflow.worker.partition_spec import MergeSpec, Partition
from tests.benchmarks import functions as udfs

SPLIT_BYTES = 100_000_000
SPLITS_PER_FILE = 100
RECORDS_PER_MAP = 1 << 20
CORE_COUNT = 1000
MAX_UNMERGED_MAPS = 200  # The maximum number of trailing map partitions that no merge includes.


class WordCount(mrflow.Job):
    source = luigi.Parameter()
    reducers = luigi.IntParameter()

    def output(self):
        return mrflow.DatasetTarget(f"{self.source}.out", format="text")

    def flow(self):
        return (
            mrflow.read_text(self.source)
            .flat_map(udfs.split_words)
            .map(udfs.pair_with_one)
            .reduce_by_key(add, self.reducers)
            .map(str)
        )


class StubBackend:
    """A backend that commits a modified copy of `template_record` for each attempt, without running it."""

    def __init__(self, template_record: CommitRecord, map_count):
        self.template_record, self.map_count = template_record, map_count
        self.unread_record_count = map_count * RECORDS_PER_MAP
        self.requests: deque[AttemptRequest] = deque()
        self.partition_count = self.stub_cpu_seconds = 0

    @contextmanager
    def open_phase(self, program: PartitionProgram, sentinel_path):
        self.program = program
        yield

    def has_capacity(self, pending_count):
        return len(self.requests) < CORE_COUNT

    def submit_attempt(self, request: AttemptRequest):
        dump_code(request.partition)
        self.requests.append(request)

    def wait_for_result(self):
        request, start_time = self.requests.popleft(), time.thread_time()
        record = self.create_commit_record(request.partition)
        save_document(self.program.settings.work_dir / record.path, record)
        pickled_record = pickle.dumps(record)
        self.stub_cpu_seconds += time.thread_time() - start_time
        self.partition_count += 1
        return AttemptResult(request, pickle.loads(pickled_record))

    def create_commit_record(self, partition: Partition) -> CommitRecord:
        directory, work = self.program.step_directory, partition.spec
        file = Artifact(path=f"{directory}/data_{uuid.uuid4().hex}.data", size=SPLIT_BYTES, checksum=uuid.uuid4().hex)
        counters, records_read, metadata = (
            dict.fromkeys(self.template_record.counters["framework"], 1000),
            {},
            ExecutionMetadata(),
        )
        if isinstance(work, MergeSpec):
            file.record_count, file.size = (
                sum(block.record_count for block in work.blocks),
                len(work.blocks) * SPLIT_BYTES,
            )
            counters["MAP_OUTPUT_RECORDS"] = 0
            self.write_index(file)
        elif isinstance(self.program.root, Shuffle):
            file.record_count, file.bucket_count = RECORDS_PER_MAP, self.program.root.partitioner.bucket_count
            counters["MAP_OUTPUT_RECORDS"] = RECORDS_PER_MAP
            metadata.hot_keys = {f"key {partition.index} {index}": 100 for index in range(5)}
            if partition.index >= self.map_count - MAX_UNMERGED_MAPS:
                self.write_index(file)
        else:
            operations = self.program.root.list_operations()
            leaf_index = next(index for index, operation in enumerate(operations) if not operation.inputs)
            records_read, self.unread_record_count = {str(leaf_index): self.unread_record_count}, 0
            counters["MAP_OUTPUT_RECORDS"], file.size = 0, 1
            (self.program.settings.work_dir / file.path).write(b"\n")
        path = partition.get_commit_record_path(directory)
        return replace(
            self.template_record,
            path=path,
            start_time=time.time(),
            files=[file],
            counters={"framework": counters},
            read_record_counts=records_read,
            metadata=metadata,
        )

    def write_index(self, block: Artifact):
        """Write only the index of `block`, because the driver reads no other part of a reducer's input block."""
        buckets = block.bucket_count = self.program.root.partitioner.bucket_count
        index = encode_wide_index(
            BlockIndex([block.size // buckets] * buckets, [block.record_count // buckets] * buckets, [0] * buckets)
        )
        with open((self.program.settings.work_dir / block.path).path, "wb") as file:
            file.seek(block.size - len(index))
            file.write(index)

    def list_active_attempts(self):
        return []

    def close(self):
        pass


def run_word_count(source, reducer_count):
    assert luigi.build([WordCount(source=source, reducers=reducer_count)], local_scheduler=True, log_level="WARNING")


def create_template_record():
    """Run a one-line job, and return the commit record of its map partition."""
    Path("tiny").write_text("a b a\n")
    run_word_count("tiny", 2)
    paths = Path("work").rglob(f"*{COMMIT_RECORD_SUFFIX}")
    records = (load_document(LocalLocation(str(path.absolute())), CommitRecord) for path in paths)
    return next(record for record in records if "MAP_INPUT_RECORDS" in record.counters["framework"])


def main(map_count=100_000, reducer_count=4000):
    settings = {"scheduler": "inline", "work_dir": "work", "split_size": str(SPLIT_BYTES), "keep_artifacts": "true"}
    for name, value in settings.items():
        luigi.configuration.get_config().set("mrflow", name, value)
    backend = StubBackend(create_template_record(), map_count)
    os.mkdir("input")
    for index in range(map_count // SPLITS_PER_FILE):
        with open(f"input/{index}.txt", "wb") as file:
            file.truncate(SPLIT_BYTES * SPLITS_PER_FILE)
    start_time = time.process_time()
    with (
        mock.patch.object(BackendRegistry, "get_backend", lambda *_: backend),
        mock.patch("mrflow.plan.sources.compute_checksum", str),
        mock.patch("mrflow.driver.partition_planning.assign_prefix_digests"),
    ):
        run_word_count("input", reducer_count)
    cpu_seconds = time.process_time() - start_time - backend.stub_cpu_seconds
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    merge_count = backend.partition_count - map_count - reducer_count
    partition_ms = 1000 * cpu_seconds / backend.partition_count
    print(f"{map_count:,} maps, {merge_count:,} merges and {reducer_count:,} reducers: ", end="")
    print(f"{cpu_seconds:.1f} s of CPU, {partition_ms:.2f} ms per partition, {peak_megabytes:.0f} MB peak RSS")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        main(*map(int, sys.argv[1:]))
