"""Adds a candidate's shards, which list each token's distance from the reference.

Of chats, they hold all that the assistant emits. Only the measures per byte are the text's.
What a server does not give is NaN in the sums, and so null in every measure.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.corpus.segments import EMITTED_PARTS
from ray_eval.measures.samples import Drawn
from ray_eval.measures.sums import IS_TEXT, TOKEN_COLUMNS, is_of_chats, run_starts
from ray_eval.measures.turn_parts import OF_TEXT
from ray_eval.stats.paired import by_domain, paired_measures
from ray_eval.store.columns import Row
from ray_eval.store.records import PairedTurnPart

LISTED = ("kld", "reference_logprob", "reference_confidence", "top", "reference_top")
CONFIDENT = 0.9
WORST_TOKENS = 100

_QUANTILES = {"kld_median": 0.5, "kld_p99": 0.99, "kld_p999": 0.999, "kld_max": 1}
_PLACE = ["document", "document_id", "domain", "span"]
_COUNTS = ("tokens", "bytes", "confident")
_REALS = ("nll", "reference_nll", "kld", "dp_squared", "flips", "confident_flips")


class PairReduction:
    """Takes the shards in order, and gives the comparison's tables."""

    def __init__(self, drawn: Drawn | None) -> None:
        self._drawn = drawn
        self._cells: list[pl.DataFrame] = []  # sums by span, range of contexts and part of a turn
        self._klds: list[Any] = []
        self.worst = pl.DataFrame()

    def add(self, shards: list[pa.Table]) -> None:
        lists = [*TOKEN_COLUMNS, *LISTED]
        for shard in shards:
            turn_part = ["turn_part"] if is_of_chats(shard) else []
            rows = pl.DataFrame(shard.select([*_PLACE, *turn_part, *lists])).explode(lists)
            tokens = _measured(rows.rename(TOKEN_COLUMNS))
            self._klds.append(tokens["kld"].to_numpy().astype(np.float32))
            worst = pl.concat([self.worst, tokens], how="diagonal")
            self.worst = _worst(worst)
            keys = ["document", "span", "context_bin", *turn_part]
            self._cells.append(_add_runs(tokens.sort(keys, maintain_order=True), keys))

    def spans(self) -> pl.DataFrame:
        """Returns the sums that a verdict rests on."""
        return _judged_spans(self._weighted_cells())

    def turn_parts(self) -> list[PairedTurnPart]:
        """Returns the measures of each part of a chat's turns, and none for other text."""
        cells = self._weighted_cells()
        return list(_turn_parts(cells)) if "turn_part" in cells else []

    def finish(self) -> tuple[dict[str, Any], dict[str, pl.DataFrame]]:
        """Returns the measured columns of `comparisons`, and the other tables."""
        cells = self._weighted_cells()
        spans = _add_runs(cells, ["document", "span"])
        quantiles = pl.Series(np.quantile(np.concatenate(self._klds), list(_QUANTILES.values())))
        positions = [
            {"context_from": 1 << bin_, "context_to": 2 << bin_}
            | _measures(cells.filter(context_bin=bin_))
            for bin_ in cells["context_bin"].unique().sort()
        ]
        each = pl.col("tokens")
        documents = _add_runs(spans, ["document"]).with_columns(
            ppl_ratio=((pl.col("nll") - pl.col("reference_nll")) / each).exp(),
            kld=pl.col("kld") / each,
            top1_agreement=1 - pl.col("flips") / each,
            rms_dp=(pl.col("dp_squared") / each).sqrt(),
        )
        domains = by_domain(_judged_spans(cells))
        measured = _measures(cells) | dict(zip(_QUANTILES, quantiles.fill_nan(None), strict=True))
        if "turn_part" in cells:
            own_cells = cells.partition_by("domain", as_dict=True)
            domains = [row | _of_text(own_cells[row["domain"],]) for row in domains]
            measured["turn_parts"] = [part.to_row() for part in _turn_parts(cells)]
        return measured | {"share_scored": self._drawn.sample.share if self._drawn else 1.0}, {
            "comparison_domains": pl.DataFrame(domains, infer_schema_length=None),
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


def _measures(cells: pl.DataFrame) -> Row:
    measures = paired_measures(_judged_spans(cells))
    return measures | _of_text(cells) if "turn_part" in cells else measures


def _judged_spans(cells: pl.DataFrame) -> pl.DataFrame:
    spans = _add_runs(cells, ["document", "span"])
    if "turn_part" not in cells:
        return spans
    # Only a chat's text has bytes, and the tests of significance must weigh all of it.
    return spans.with_columns(bytes="tokens", reference_bytes="tokens")


def _of_text(cells: pl.DataFrame) -> Row:
    text = cells.filter(IS_TEXT)
    if text.is_empty():
        return dict.fromkeys(OF_TEXT) | {"bytes": 0}
    measures = paired_measures(_add_runs(text, ["document", "span"]))
    return {name: measures[name] for name in OF_TEXT}


def _turn_parts(cells: pl.DataFrame) -> Iterator[PairedTurnPart]:
    for part in EMITTED_PARTS:
        own = cells.filter(turn_part=part.value)
        if len(own):
            yield PairedTurnPart.from_row(
                paired_measures(_judged_spans(own)) | {"turn_part": part.label}
            )


def _measured(tokens: pl.DataFrame) -> pl.DataFrame:
    reference_logprob = pl.col("reference_logprob").cast(pl.Float64)
    are_known = pl.min_horizontal("top", "reference_top") >= 0
    differ = pl.col("top") != pl.col("reference_top")
    flips = pl.when(are_known).then(differ.cast(pl.Float64)).otherwise(np.nan)
    confident = pl.col("reference_confidence") >= CONFIDENT
    return tokens.with_columns(
        tokens=1,
        context_bin=np.log2(tokens["context"].to_numpy()).astype(np.int64),
        reference_nll=-reference_logprob,
        kld=pl.col("kld").cast(pl.Float64),
        dp_squared=((-pl.col("nll")).exp() - reference_logprob.exp()) ** 2,
        flips=flips,
        confident=confident,
        confident_flips=flips * confident,
    ).cast(dict.fromkeys(_COUNTS, pl.Int64))


def _worst(tokens: pl.DataFrame) -> pl.DataFrame:
    """A context that recurs, such as the start of every document, is listed once."""
    harm = pl.col("kld").fill_nan((pl.col("nll") - pl.col("reference_nll")).abs())
    alike = pl.struct("context", "top", "reference_top", harm.round_sig_figs(3))
    ordered = tokens.sort(harm, descending=True, maintain_order=True)
    return ordered.filter(alike.is_first_distinct())[:WORST_TOKENS]


def _add_runs(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    starts = run_starts(rows, keys)
    sums = {name: np.add.reduceat(rows[name].to_numpy(), starts) for name in _COUNTS + _REALS}
    places = rows.select(*_PLACE, "context_bin", "^(weight|turn_part)$")[starts]
    return places.with_columns(**sums, reference_bytes=sums["bytes"])
