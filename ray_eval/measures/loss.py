"""Perplexity and bits per byte: sums in float64 and in the corpus's order, divided once."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.measures.base import Committed, Measure, Reduced
from ray_eval.measures.sums import (
    TOKEN_COLUMNS,
    ScoredShard,
    Sums,
    frame_of,
    run_starts,
    tallies_of,
)
from ray_eval.spec.job import Job
from ray_eval.stats.intervals import measures
from ray_eval.store.store import Row

_SUMS = ("tokens", "bytes", "chars", "nll", "nll_squared")
_PLACE = ("document", "document_id", "domain", "document_words", "document_tokens", "span")
_CONTEXT_BINS = 63
LOSS_BIN_NATS = 0.25
LOSS_BINS = 129  # the last has no upper end


@dataclass(frozen=True)
class Loss(Measure):
    keeps_tokens: bool

    title = "the loss"

    @classmethod
    def covering(cls, job: Job, result: Row) -> Self:
        return cls(job.keep_tokens or bool(result.get("has_tokens")))

    @property
    def label(self) -> str:
        return "tokens" * self.keeps_tokens

    def sum(self, scored: ScoredShard) -> Sums:
        nll, context_bins = scored.nll, scored.context_bins
        loss_bins = np.clip(nll / LOSS_BIN_NATS, 0, LOSS_BINS - 1).astype(np.int64)
        tallies = scored.facts | {
            "tokens_by_context": np.bincount(context_bins).tolist(),
            "nll_by_context": np.bincount(context_bins, nll).tolist(),
            "tokens_by_loss": np.bincount(loss_bins).tolist(),
        }
        listed = scored.token_lists() if self.keeps_tokens else {}
        return Sums({"nll": nll, "nll_squared": nll * nll}, listed, tallies)

    def reduce(self, shards: Committed) -> Reduced:
        reduction = _Reduction()
        for group in shards.read():
            reduction.add(group)
        columns, tables = reduction.finish(sum(part.targets for part in shards.corpus.parts))
        tokens = {"tokens": map(_token_rows, shards.read())} if self.keeps_tokens else {}
        whole = {name: [table] for name, table in tables.items()}
        return Reduced(columns | {"has_tokens": self.keeps_tokens}, {**tokens, **whole})

    def is_in(self, result: Row) -> bool:
        return result["has_tokens"] or not self.keeps_tokens


class _Reduction:
    """Takes an evaluation's shards in order, and gives its tables."""

    def __init__(self) -> None:
        self._spans: list[pl.DataFrame] = []
        self._tallies: dict[str, Any] = {
            "tokens_by_context": np.zeros(_CONTEXT_BINS, np.int64),
            "nll_by_context": np.zeros(_CONTEXT_BINS),
            "tokens_by_loss": np.zeros(LOSS_BINS, np.int64),
        }
        self._facts: dict[str, set[str]] = {"hardware": set(), "method": set()}
        self._seconds = 0.0
        self._weight_bytes: int | None = None

    def add(self, shards: list[pa.Table]) -> None:
        for tallies in map(tallies_of, shards):
            for name, total in self._tallies.items():
                total[: len(tallies[name])] += tallies[name]
            for name, seen in self._facts.items():
                seen.add(tallies[name])
            self._seconds += tallies["seconds"]
            self._weight_bytes = tallies["weight_bytes"]
        self._spans.append(frame_of(shards, [*_PLACE, *_SUMS, "context_bins"]))

    def finish(self, corpus_targets: int) -> tuple[dict[str, Any], dict[str, pl.DataFrame]]:
        """The measured columns of `results`, and the other tables."""
        spans = _add_runs(pl.concat(self._spans), ["document", "span"])
        left_out = pl.col("document_tokens") - pl.col("tokens")
        documents = _add_runs(spans, ["document"]).with_columns(
            tokens_left_out=left_out, words=pl.when(left_out == 0).then("document_words")
        )
        words = pl.when(pl.col("words").null_count() == 0).then(pl.col("words").sum())
        words_by_domain = dict(documents.group_by("domain").agg(words=words).iter_rows())
        domains = [
            {"domain": domain} | _measures(rows, words_by_domain[domain])
            for (domain,), rows in spans.group_by("domain", maintain_order=True)
        ]
        tokens_left_out = corpus_targets - int(spans["tokens"].sum())
        result = _measures(spans, None if tokens_left_out else int(documents["words"].sum()))
        compressed, weights = math.ceil(result["nll"] / math.log(2) / 8), self._weight_bytes
        result |= {
            "macro_ppl": _mean(domain["ppl"] for domain in domains),
            "macro_bpb": _mean(domain["bpb"] for domain in domains),
            "tokens_left_out": tokens_left_out,
            "worker_seconds": self._seconds,
            **{name: "; ".join(sorted(seen)) for name, seen in self._facts.items()},
            "compressed_bytes": compressed,
            "weight_bytes": weights,
            "description_bytes": None if weights is None else compressed + weights,
        }
        return result, {
            "domains": pl.DataFrame(domains, infer_schema_length=None),
            "documents": documents,
            "spans": spans,
            "positions": self._positions(documents),
            "histogram": self._histogram(),
        }

    def _positions(self, documents: pl.DataFrame) -> pl.DataFrame:
        bins = np.flatnonzero(self._tallies["tokens_by_context"])
        reached = documents["context_bins"].to_numpy()
        return pl.DataFrame(
            {
                "context_from": 1 << bins,
                "context_to": 2 << bins,
                "documents": [np.count_nonzero(reached & (1 << bin_)) for bin_ in bins],
                "tokens": self._tallies["tokens_by_context"][bins],
                "nll": self._tallies["nll_by_context"][bins],
            }
        )

    def _histogram(self) -> pl.DataFrame:
        edges = (np.arange(LOSS_BINS) * LOSS_BIN_NATS).tolist()
        tokens = self._tallies["tokens_by_loss"]
        return pl.DataFrame({"nll_from": edges, "nll_to": [*edges[1:], None], "tokens": tokens})


def _token_rows(shards: list[pa.Table]) -> pl.DataFrame:
    lists = frame_of(shards, ["document", "document_id", *TOKEN_COLUMNS])
    return lists.explode(*TOKEN_COLUMNS).rename(TOKEN_COLUMNS)


def _add_runs(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    starts = run_starts(rows, keys)
    return rows[starts].with_columns(
        **{name: np.add.reduceat(rows[name].to_numpy(), starts) for name in _SUMS},
        context_bins=np.bitwise_or.reduceat(rows["context_bins"].to_numpy(), starts),
    )


def _measures(spans: pl.DataFrame, words: int | None) -> dict[str, Any]:
    return measures({name: spans[name].to_numpy() for name in ("document", *_SUMS)}, words)


def _mean(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    known = [value for value in listed if value is not None]
    return statistics.fmean(known) if len(known) == len(listed) else None
