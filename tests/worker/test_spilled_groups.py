"""Groups larger than `memory`, which stream through every operator and writer with the same result as in memory."""

import json
from importlib import import_module
from pathlib import Path

import luigi
import pytest

import mrflow
from tests.helpers import build_and_read, build_task, make_job, read_part_files
from tests.worker.test_memory_bound import MEMORY, make_payload, measure_peak_memory

SPECIAL_STRINGS = ['a "quoted" one', "", "tab\tand, comma", "line\nend", "\u00e9\0"]


def make_skewed_groups(
    record_count=9000, make_value=lambda number: SPECIAL_STRINGS[number % 5] if number % 1000 < 5 else str(number)
):
    numbers = mrflow.from_sequence(range(record_count), 3)
    return numbers.map(lambda number: ("hot" if number % 50 else str(number % 7), make_value(number))).group_by_key(1)


def make_row(pair):
    return {"key": pair[0], "nested": {"values": pair[1]}, "again": pair[1]}


FLOWS_BY_FORMAT = {
    "tsv": make_skewed_groups,
    "csv": lambda: make_skewed_groups().values(),
    "jsonl": lambda: make_skewed_groups().cogroup(make_skewed_groups(make_value=float)).map(make_row),
    "parquet": lambda: make_skewed_groups(make_value=lambda number: number if number < 8000 else number / 2).map(
        make_row
    ),
}


@pytest.mark.parametrize("format", FLOWS_BY_FORMAT)
def test_spilled_group_is_written_like_in_memory_group(settings, format):
    def write_and_read_output(memory):
        settings(memory=memory, work_dir=f"work-{memory}")  # A shared work_dir would reuse the first run.
        return sorted(build_and_read(make_job(FLOWS_BY_FORMAT[format], memory, format)), key=repr)

    assert write_and_read_output("40KB") == write_and_read_output("100MB") != []


def test_spilled_group_is_written_completely_to_local_target(settings):
    class LocalTargetJob(mrflow.Job):
        def output(self):
            return luigi.LocalTarget("out")

        def flow(self):
            return make_skewed_groups(make_value=int)

    settings(memory="40KB")
    build_task(LocalTargetJob())
    expected_line = "\t".join(["hot", *(str(number) for number in range(9000) if number % 50)])
    assert expected_line in Path("out").read_text().splitlines()


def test_spilled_group_slices_concatenates_and_hashes_like_in_memory_group(settings):
    def compute_results(memory):
        settings(memory=memory, work_dir=f"work-{memory}")  # A shared work_dir would reuse the first run.
        groups = make_skewed_groups(make_value=int)
        results = groups.map_values(lambda group: (group[:3], len((1,) + group + group), hash(group)))  # noqa: RUF005
        return repr(sorted(build_and_read(make_job(lambda: results, memory))))

    assert compute_results("40KB") == compute_results("100MB")


def swap_pair(pair):
    return pair[::-1]


MATERIALIZING_OPERATIONS = {
    "persist": lambda groups: groups.filter(any).persist(),
    "sort": lambda groups: groups.sort_by_key(),
    "repartition": lambda groups: groups.repartition(3),
    "join": lambda groups: groups.join(groups.map_values(len).repartition(2)).map_values(
        lambda joined_values: joined_values[0]
    ),
    "nested groups": lambda groups: (
        groups.map(lambda pair: (0, pair)).group_by_key().filter(any).persist().flat_map(lambda pair: pair[1])
    ),
    "group as key": lambda groups: groups.filter(any).persist().map(swap_pair).distinct().map(swap_pair),
}


@pytest.mark.parametrize("operation", MATERIALIZING_OPERATIONS)
@pytest.mark.slow
def test_spilled_group_round_trips_through_materialization(settings, operation):
    expected = dict(make_skewed_groups().collect())
    settings(memory="40KB")
    collected = MATERIALIZING_OPERATIONS[operation](make_skewed_groups()).collect()
    assert dict(collected) == expected and len(collected) == len(expected)
    assert all(isinstance(group, tuple) for _, group in collected)
    assert dict(build_and_read(make_job(lambda: MATERIALIZING_OPERATIONS[operation](make_skewed_groups())))) == expected


def test_part_truncated_between_group_chunks_is_rejected(settings):
    settings(memory="40KB")
    build_task(make_job(lambda: make_skewed_groups().filter(lambda pair: pair[0] == "hot")))
    (data,) = read_part_files("out").values()
    Path("truncated").mkdir()
    Path("truncated/part-00000.records").write_bytes(data[: data.rindex(b"piece") - 16])
    with pytest.raises(mrflow.MrflowError, match="corrupt"):
        mrflow.read(mrflow.DatasetTarget("truncated", "records")).count()


@pytest.mark.parametrize("scenario", ["tsv", "jsonl", "records", "persist", "sort"])
@pytest.mark.slow
def test_spilled_group_is_never_fully_loaded(settings, scenario):
    def make_dataset(record_count):
        groups = make_skewed_groups(record_count, lambda number: make_payload(number, 2000))
        return (
            MATERIALIZING_OPERATIONS[scenario](groups).map_values(len)
            if scenario in MATERIALIZING_OPERATIONS
            else groups
        )

    def write_output(record_count):
        return build_task(
            make_job(
                lambda: make_dataset(record_count),
                str(record_count),
                "jsonl" if scenario in MATERIALIZING_OPERATIONS else scenario,
            )
        )

    settings(memory=MEMORY)
    write_output(1)  # Warm up, so that imports do not count toward the peak.
    import_module("mrflow.batch.keys.polars_hashing"), import_module("pyarrow.compute")
    _, peak_bytes = measure_peak_memory(lambda: write_output(20_000))
    assert peak_bytes < 3 * MEMORY
    if scenario in MATERIALIZING_OPERATIONS:
        assert ["hot", 19_600] in map(json.loads, b"".join(read_part_files("20000").values()).splitlines())
    else:
        assert sum(map(len, read_part_files("20000").values())) > 20_000 * 2000
