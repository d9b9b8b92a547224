"""The private column format against Arrow arrays, for the conversions that each shuffled record goes through.

python -m tests.benchmarks.columns
"""

import random
import timeit
from functools import partial

import pyarrow as pa

from mrflow.batch.primitive_columns import decode_column, try_build_column

BATCH_LENGTH, BUCKET_LENGTH = 4096, 256


def make_arrow_array(values):
    """Arrow would convert `True` to 1 and 1 to 1.0, so it needs the same type check as the private format."""
    assert len(set(map(type, values))) == 1
    if type(values[0]) is not tuple:
        return pa.array(values, {str: pa.string(), int: pa.int64(), float: pa.float64()}[type(values[0])])
    fields = [make_arrow_array(field) for field in zip(*values, strict=True)]
    return pa.StructArray.from_arrays(fields, list(map(str, range(len(fields)))))


def to_values(array):
    return (
        list(zip(*map(to_values, array.flatten()), strict=True))
        if array.type.num_fields
        else array.to_numpy(zero_copy_only=False).tolist()
    )


def round_trip_arrow(values):
    batch = pa.record_batch([make_arrow_array(values)], ["values"])
    payloads = [batch.slice(start, BUCKET_LENGTH).serialize() for start in range(0, len(values), BUCKET_LENGTH)]
    return to_values(pa.concat_arrays([pa.ipc.read_record_batch(payload, batch.schema)[0] for payload in payloads]))


def round_trip_column(values):
    column = try_build_column(values)
    buckets = [column.slice(start, start + BUCKET_LENGTH) for start in range(0, len(values), BUCKET_LENGTH)]
    payloads = [memoryview(b"".join(bucket.encode())) for bucket in buckets]
    return column.concatenate([decode_column(payload, 0, BUCKET_LENGTH)[0] for payload in payloads]).to_list()


def main():
    numbers = random.Random(0).choices(range(10**6), k=BATCH_LENGTH)
    texts = [f"user{number}" for number in numbers]
    cases = {"int": numbers, "float": [number / 7 for number in numbers], "str": texts}
    print("| ns per value | Private | Arrow |\n|---|---|---|")
    for name, values in (cases | {"(str, int)": list(zip(texts, numbers, strict=True))}).items():
        assert round_trip_column(values) == round_trip_arrow(values) == values
        seconds = [
            min(timeit.repeat(partial(function, values), number=20, repeat=20))
            for function in (round_trip_column, round_trip_arrow)
        ]
        print(f"| {name} |", " | ".join(f"{total / 20 / BATCH_LENGTH * 1e9:.0f}" for total in seconds), "|")


if __name__ == "__main__":
    main()
