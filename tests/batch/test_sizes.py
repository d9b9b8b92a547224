import pytest

from mrflow.batch.row_batch import RowBatch
from mrflow.batch.size_estimator import estimate_column_size


@pytest.mark.parametrize(
    "rare_value", [None, "x" * 500_000, [set() for _ in range(100_000)]], ids=["none", "text", "sets"]
)
def test_size_of_decoded_batch_includes_a_record_that_the_sample_misses(rare_value):
    records = [{"id": index, "items": [{"cents": index}], "rare": None} for index in range(1000)]
    records[1]["rare"] = rare_value
    actual, expected = RowBatch.decode(RowBatch(records).encode()).estimate_size(), estimate_column_size(records)
    assert 0.9 * expected < actual < 1.1 * expected


def test_size_of_dicts_includes_a_rare_long_key():
    records = [{"id": index} for index in range(100)]
    assert estimate_column_size([*records, {"k" * 10**6: 1}]) - estimate_column_size(records) in range(10**6, 2 * 10**6)
