"""How long scoring will take, by what the store has seen."""

import math

import polars as pl

from ray_eval.store.store import Row

_ALIKE = ["hardware", "engine", "dtype", "flops_per_token"]


class Rates:
    def __init__(self, stored: pl.DataFrame) -> None:
        timed = stored.filter(pl.col("worker_seconds") > 0).drop_nulls(["tokens_fed", *_ALIKE])
        sums = (
            timed.unique("evaluation_id")
            .group_by(_ALIKE)
            .agg(pl.sum("worker_seconds", "tokens_fed"))
        )
        self._seen = sums.sort(_ALIKE).to_dicts()

    def worker_seconds(self, planned: Row) -> float | None:
        """From the model nearest in size that ran on this hardware, engine and dtype, if any."""
        if not planned["tokens_fed"]:
            return 0.0
        alike = (row for row in self._seen if all(row[n] == planned[n] for n in _ALIKE[:3]))
        size = planned["flops_per_token"]
        nearest = min(alike, key=lambda r: abs(math.log(r["flops_per_token"] / size)), default=None)
        if not nearest:
            return None
        times = planned["tokens_fed"] * size / (nearest["tokens_fed"] * nearest["flops_per_token"])
        return float(times * nearest["worker_seconds"])
