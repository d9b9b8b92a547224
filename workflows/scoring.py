"""Scoring a table with a model that each worker loads once.

    mrflow run --module workflows.scoring Scores

The model is a file that the function reads, so a new model reruns the scoring.
"""

import functools
from typing import Any

import luigi
import numpy as np
import polars as pl

import mrflow

ROOT = "output/scoring"
MODEL_PATH = f"{ROOT}/model.npy"
FEATURES = ["visits", "minutes", "complaints"]


class Customers(luigi.Task):
    """A standard Luigi task that generates synthetic customers and what they spent."""

    def output(self) -> mrflow.FileTarget:
        return mrflow.FileTarget(f"{ROOT}/customers.csv")

    def run(self) -> None:
        rng = np.random.default_rng(0)
        features = rng.poisson([9, 40, 1], (50_000, 3))
        spend = features @ [3.0, 0.5, -8.0] + rng.normal(0, 1, len(features))
        with self.output().open("w") as file:
            file.write(pl.DataFrame(features, FEATURES).with_columns(spend=spend).with_row_index("id").write_csv())


class Model(luigi.Task):
    """A linear model of the spend, fitted to a sample."""

    def requires(self) -> Any:
        return Customers()

    def output(self) -> mrflow.FileTarget:
        return mrflow.FileTarget(MODEL_PATH, luigi.format.Nop)

    def run(self) -> None:
        sample = pl.read_csv(self.input().path, n_rows=1000)
        weights, *_ = np.linalg.lstsq(sample[FEATURES].to_numpy(), sample["spend"].to_numpy())
        with self.output().open("w") as file:
            np.save(file, weights)


@functools.cache
def load_model() -> Any:
    mrflow.incr_counter("scoring", "MODEL_LOADS")
    return np.load(MODEL_PATH)


def score_batch(customers: pl.DataFrame) -> pl.DataFrame:
    mrflow.incr_counter("scoring", "BATCHES")
    return customers.select("id", score=customers[FEATURES].to_numpy() @ load_model())


class Scores(mrflow.Job):
    def requires(self) -> Any:
        return {"customers": Customers(), "model": Model()}

    def output(self) -> mrflow.DatasetTarget:
        return mrflow.DatasetTarget(f"{ROOT}/scores", "parquet")

    def flow(self) -> mrflow.Table:
        customers = mrflow.scan_csv(self.input()["customers"])
        return customers.map_batches(score_batch, {"id": pl.Int64, "score": pl.Float64}, batch_size=1024)
