"""Time series queries on 50 million trades and 10 million quotes of 1,000 symbols, each sorted by time."""

import numpy as np
import polars as pl
from polars import col

SYMBOL_COUNT, FILE_COUNT = 1000, 10
ROW_COUNTS = {"trades": 50_000_000, "quotes": 10_000_000, "rates": 1_000_000}
DAY_MICROSECONDS = 86_400 * 10**6


def ensure_time_series(directory, scale):
    """Return a directory with a table for each of `ROW_COUNTS`. Each file has one day."""
    path, temp_path = directory / f"time-series-{scale:g}", directory / "time-series.tmp"
    for table_index, (name, row_count) in enumerate(() if path.exists() else ROW_COUNTS.items()):
        (temp_path / f"{name}.parquet").mkdir(parents=True, exist_ok=True)
        for day in range(FILE_COUNT):
            rng, size = np.random.default_rng([table_index, day]), int(row_count * scale) // FILE_COUNT
            times = np.sort(rng.integers(0, DAY_MICROSECONDS, size)) + (20_000 + day) * DAY_MICROSECONDS
            columns = {"time": times.astype("datetime64[us]"), "symbol": rng.integers(0, SYMBOL_COUNT, size)}
            columns["price" if name == "trades" else "bid"] = rng.integers(100, 100_000, size) / 100
            pl.DataFrame(columns).write_parquet(temp_path / f"{name}.parquet" / f"{day}.parquet")
    return path if path.exists() else temp_path.rename(path)


def join_as_of(scan, right):
    return scan("trades").join_asof(scan(right), on="time", by="symbol", check_sortedness=False)


def build_dynamic_window(scan):
    windows = scan("trades").group_by_dynamic("time", every="1h", group_by="symbol")
    return windows.agg(high=col("price").max(), total=col("price").sum(), trades=pl.len())


QUERIES = {
    "asof_join": lambda scan: join_as_of(scan, "quotes"),
    "asof_join_small": lambda scan: join_as_of(scan, "rates"),
    "dynamic_window": build_dynamic_window,
    "cumulative_sum": lambda scan: scan("trades").with_columns(total=col("price").cum_sum()),
}
