"""Adds a candidate's shards, which list each token's distance from the reference."""

from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.measures.samples import Drawn
from ray_eval.measures.sums import TOKEN_COLUMNS, run_starts
from ray_eval.stats.paired import by_domain, paired_measures

LISTED = ("kld", "reference_logprob", "reference_confidence", "top", "reference_top")
CONFIDENT = 0.9
WORST_TOKENS = 100

_QUANTILES = {"kld_median": 0.5, "kld_p99": 0.99, "kld_p999": 0.999, "kld_max": 1}
_PLACE = ["document", "document_id", "domain", "span"]
_COUNTS = ("tokens", "bytes", "flips", "confident", "confident_flips")
_REALS = ("nll", "reference_nll", "kld", "dp_squared")


class PairReduction:
    """Takes the shards in order, and gives the comparison's tables."""

    def __init__(self, drawn: Drawn | None) -> None:
        self._drawn = drawn
        self._cells: list[pl.DataFrame] = []  # sums by span and range of contexts
        self._klds: list[Any] = []
        self.worst = pl.DataFrame()

    def add(self, shards: list[pa.Table]) -> None:
        lists = [*TOKEN_COLUMNS, *LISTED]
        for shard in shards:
            rows = pl.DataFrame(shard.select([*_PLACE, *lists])).explode(lists)
            tokens = _measured(rows.rename(TOKEN_COLUMNS))
            self._klds.append(tokens["kld"].to_numpy().astype(np.float32))
            worst = pl.concat([self.worst, tokens], how="diagonal")
            self.worst = _worst(worst)
            keys = ["document", "span", "context_bin"]
            self._cells.append(_add_runs(tokens.sort(keys, maintain_order=True), keys))

    def spans(self) -> pl.DataFrame:
        return _add_runs(self._weighted_cells(), ["document", "span"])

    def finish(self) -> tuple[dict[str, Any], dict[str, pl.DataFrame]]:
        """Returns the measured columns of `comparisons`, and the other tables."""
        cells = self._weighted_cells()
        spans = self.spans()
        quantiles = np.quantile(np.concatenate(self._klds), list(_QUANTILES.values())).tolist()
        positions = [
            {"context_from": 1 << bin_, "context_to": 2 << bin_}
            | paired_measures(_add_runs(cells.filter(context_bin=bin_), ["document", "span"]))
            for bin_ in cells["context_bin"].unique().sort()
        ]
        each = pl.col("tokens")
        documents = _add_runs(spans, ["document"]).with_columns(
            ppl_ratio=((pl.col("nll") - pl.col("reference_nll")) / each).exp(),
            kld=pl.col("kld") / each,
            top1_agreement=1 - pl.col("flips") / each,
            rms_dp=(pl.col("dp_squared") / each).sqrt(),
        )
        measured = paired_measures(spans) | dict(zip(_QUANTILES, quantiles, strict=True))
        return measured | {"share_scored": self._drawn.sample.share if self._drawn else 1.0}, {
            "comparison_domains": pl.DataFrame(by_domain(spans), infer_schema_length=None),
            "comparison_positions": pl.DataFrame(positions, infer_schema_length=None),
            "comparison_documents": documents,
            "comparison_spans": spans.rename({"kld": "kld_sum"}),
        }

    def _weighted_cells(self) -> pl.DataFrame:
        cells = pl.concat(self._cells)
        if not self._drawn:
            return cells.with_columns(weight=1.0)
        weights = self._drawn.weights().select("document", "weight")
        return cells.join(weights, "document", maintain_order="left")


def _measured(tokens: pl.DataFrame) -> pl.DataFrame:
    reference_logprob = pl.col("reference_logprob").cast(pl.Float64)
    flips = pl.col("top") != pl.col("reference_top")
    confident = pl.col("reference_confidence") >= CONFIDENT
    return tokens.with_columns(
        tokens=1,
        context_bin=np.log2(tokens["context"].to_numpy()).astype(np.int64),
        reference_nll=-reference_logprob,
        kld=pl.col("kld").cast(pl.Float64),
        dp_squared=((-pl.col("nll")).exp() - reference_logprob.exp()) ** 2,
        flips=flips,
        confident=confident,
        confident_flips=confident & flips,
    ).cast(dict.fromkeys(_COUNTS, pl.Int64))


def _worst(tokens: pl.DataFrame) -> pl.DataFrame:
    """A context that recurs, such as the start of every document, is listed once."""
    alike = pl.struct("context", "top", "reference_top", pl.col("kld").round_sig_figs(3))
    ordered = tokens.sort("kld", descending=True, maintain_order=True)
    return ordered.filter(alike.is_first_distinct())[:WORST_TOKENS]


def _add_runs(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    starts = run_starts(rows, keys)
    sums = {name: np.add.reduceat(rows[name].to_numpy(), starts) for name in _COUNTS + _REALS}
    places = rows.select(*_PLACE, "context_bin", "^weight$")[starts]
    return places.with_columns(**sums, reference_bytes=sums["bytes"])
