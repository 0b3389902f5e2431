"""Estimates how long scoring will take, from the results that the store has timed."""

import math

import polars as pl

from ray_eval.store.columns import Row

_SETUP = ["hardware", "engine", "dtype"]


class Rates:
    def __init__(self, stored: pl.DataFrame) -> None:
        keys = [*_SETUP, "flops_per_token"]
        timed = stored.filter(pl.col("worker_seconds") > 0).drop_nulls(["tokens_fed", *keys])
        groups = timed.unique("evaluation_id").group_by(keys)
        self._timings = groups.agg(pl.sum("worker_seconds", "tokens_fed")).sort(keys).to_dicts()

    def worker_seconds(self, planned: Row) -> float | None:
        """Scales the time of the model nearest in size on this hardware, engine and dtype."""
        if not planned["tokens_fed"]:
            return 0.0
        timings = [row for row in self._timings if all(row[key] == planned[key] for key in _SETUP)]
        if not timings:
            return None
        size = planned["flops_per_token"]
        nearest = min(timings, key=lambda row: abs(math.log(row["flops_per_token"] / size)))
        flops = nearest["tokens_fed"] * nearest["flops_per_token"]
        return float(planned["tokens_fed"] * size / flops * nearest["worker_seconds"])
