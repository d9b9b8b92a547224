from pathlib import Path

import numpy as np
import polars as pl
import pytest

import mrflow
from workflows import scoring


@pytest.mark.slow
def test_model_is_loaded_once_and_a_new_model_scores_again(settings):
    settings(split_size="200kB")
    counters = mrflow.run(scoring.Scores())["scoring"]
    assert counters["MODEL_LOADS"] == 1 and counters["BATCHES"] >= 50_000 / 1024
    customers = pl.read_csv(f"{scoring.ROOT}/customers.csv")
    scores = pl.read_parquet(f"{scoring.ROOT}/scores/part-*")
    assert (scores["score"] - customers["spend"]).abs().mean() < 1
    np.save(Path(scoring.MODEL_PATH), [1.0, 0.0, 0.0])
    mrflow.run(scoring.Scores())
    assert pl.read_parquet(f"{scoring.ROOT}/scores/part-*")["score"].to_list() == customers["visits"].to_list()
