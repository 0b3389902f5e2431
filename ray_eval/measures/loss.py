"""Perplexity and bits per byte: sums in float64 and in the corpus's order, divided once.

Of a chat, they are those of the text. All that its assistant emits is measured beside them.
"""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.measures import emitted
from ray_eval.measures.base import Committed, Measure, Reduced
from ray_eval.measures.samples import Drawn
from ray_eval.measures.sums import (
    TOKEN_COLUMNS,
    ScoredShard,
    Sums,
    frame_of,
    is_of_chats,
    run_starts,
    text_frame_of,
)
from ray_eval.spec.job import Job
from ray_eval.stats.intervals import measures
from ray_eval.store.columns import Row
from ray_eval.store.records import Result
from ray_eval.store.schemas import TABLES
from ray_eval.store.store import Store

_SUMS = ("tokens", "bytes", "chars", "nll", "nll_squared")
_PLACE = (
    "document",
    "document_id",
    "domain",
    "document_words",
    "document_tokens",
    "text_hash",
    "span",
)
_BINNED = ("context_bin", "context_bin_tokens", "context_bin_sums", "loss_bin", "loss_bin_tokens")
_FACTS = {
    "hardware": pa.string(),
    "method": pa.string(),
    "weight_bytes": pa.int64(),
    "parameters": pa.int64(),
}
_KEPT_PLACE = ("tokens_hash", "document", "span", "turn_part")
KEPT = (*_KEPT_PLACE, *_SUMS, "context_bins", *_BINNED, "seconds", *_FACTS)
"""The columns of a shard from which, with the corpus, the loss can be added up again."""
_WITHOUT_TEXT: Row = {  # Chats may be only tool calls.
    **dict.fromkeys(TABLES["domains"].keys() - {"evaluation_id", "domain"}),
    **dict.fromkeys(["tokens", "bytes", "chars", "words", "clusters"], 0),
    "nll": 0.0,
    "cluster_unit": "document",
    "share_scored": 1.0,
}
_CONTEXT_BINS = 63
LOSS_BIN_NATS = 0.25
LOSS_BINS = 129  # the last has no upper end


@dataclass(frozen=True)
class Loss(Measure):
    keeps_tokens: bool

    title = "the loss"
    is_by_document = True

    @classmethod
    def covering(cls, job: Job, result: Result | None) -> Self:
        return cls(job.keep_tokens or bool(result and result.has_tokens))

    @property
    def label(self) -> str:
        return "tokens" if self.keeps_tokens else ""

    def sum(self, scored: ScoredShard) -> Sums:
        nll = scored.nll
        facts = scored.facts
        loss_bins = np.clip(nll / LOSS_BIN_NATS, 0, LOSS_BINS - 1).astype(np.int64)
        seconds = np.full(len(nll), facts["seconds"] / len(nll))
        return Sums(
            {"nll": nll, "nll_squared": nll * nll, "seconds": seconds},
            scored.token_lists() if self.keeps_tokens else {},
            binned={"context_bin": (scored.context_bins, nll), "loss_bin": (loss_bins, None)},
            repeated={name: pa.scalar(facts[name], kind) for name, kind in _FACTS.items()},
        )

    def reduce(self, shards: Committed) -> Reduced:
        reduction = _Reduction()
        for group in shards.read():
            reduction.add(group)
        targets = sum(part.targets for part in shards.corpus.parts)
        columns, tables = reduction.finish(targets, shards.drawn)
        tokens = {"tokens": map(_token_rows, shards.read())} if self.keeps_tokens else {}
        whole = {name: [table] for name, table in tables.items()}
        return Reduced(columns | {"has_tokens": self.keeps_tokens}, {**tokens, **whole})

    def is_in(self, result: Result, store: Store) -> bool:
        return result.has_tokens or not self.keeps_tokens


class _Reduction:
    """Takes an evaluation's shards in order, and gives its tables."""

    def __init__(self) -> None:
        self._spans: list[pl.DataFrame] = []
        self._by_bin: dict[str, Any] = {
            "context_bin_tokens": np.zeros(_CONTEXT_BINS, np.int64),
            "context_bin_sums": np.zeros(_CONTEXT_BINS),
            "loss_bin_tokens": np.zeros(LOSS_BINS, np.int64),
        }
        self._facts: dict[str, set[str]] = {"hardware": set(), "method": set()}
        self._seconds = 0.0
        self._weight_bytes: int | None = None
        self._parameters: int | None = None

    def add(self, shards: list[pa.Table]) -> None:
        binned = text_frame_of(shards, list(_BINNED))
        for name, total in self._by_bin.items():
            bins = binned[name.rpartition("_")[0]].explode().to_numpy()
            values = binned[name].explode().to_numpy()
            total += np.bincount(bins, values, len(total)).astype(total.dtype)
        rows = frame_of(shards, [*self._facts, "weight_bytes", "seconds"])
        for name, seen in self._facts.items():
            seen.update(rows[name].unique())
        self._seconds += math.fsum(rows["seconds"].to_numpy())
        self._weight_bytes = rows["weight_bytes"][-1]
        self._parameters = self._parameters or _parameters_in(shards)
        columns = [*_PLACE, *_SUMS, "context_bins"]
        if is_of_chats(shards[0]):
            self._spans.append(emitted.with_sums_by_part(frame_of(shards, [*columns, "turn_part"])))
        else:
            self._spans.append(frame_of(shards, columns))

    def finish(self, targets: int, drawn: Drawn | None) -> tuple[Row, dict[str, pl.DataFrame]]:
        """Returns the measured columns of `results`, and the other tables."""
        spans = _add_runs(pl.concat(self._spans), ["document", "span"])
        scored = "emitted_tokens" if "emitted_tokens" in spans else "tokens"
        if drawn and "emitted_tokens" in spans:
            weights = drawn.weights().select("document", "weight")
            spans = spans.join(weights, "document", maintain_order="left")
        left_out = pl.col("document_tokens") - pl.col(scored)
        documents = _add_runs(spans, ["document"]).with_columns(
            tokens_left_out=left_out, words=pl.when(left_out == 0).then("document_words")
        )
        words = pl.when(pl.col("words").null_count() == 0).then(pl.col("words").sum())
        words_by_domain = dict(documents.group_by("domain").agg(words=words).iter_rows())
        domains = [
            {"domain": domain} | _measures(rows, words_by_domain[domain])
            for (domain,), rows in spans.group_by("domain", maintain_order=True)
        ]
        targets = int(documents["document_tokens"].sum()) if drawn else targets
        tokens_left_out = targets - int(spans[scored].sum())
        result = _measures(spans, None if tokens_left_out else int(documents["words"].sum()))
        compressed = math.ceil(result["nll"] / math.log(2) / 8)
        weight_bytes = self._weight_bytes
        result |= {
            "macro_ppl": _mean(domain["ppl"] for domain in domains if domain["tokens"]),
            "macro_bpb": _mean(domain["bpb"] for domain in domains if domain["tokens"]),
            "tokens_left_out": tokens_left_out,
            "worker_seconds": self._seconds,
            **{name: "; ".join(sorted(seen)) for name, seen in self._facts.items()},
            "compressed_bytes": compressed,
            "weight_bytes": weight_bytes,
            "parameters": self._parameters,
            "description_bytes": None if weight_bytes is None else compressed + weight_bytes,
        }
        of_sample = {}
        if drawn:
            text = drawn.of_text(documents["nll"].to_numpy())
            result, domains = drawn.estimated(text, result, domains)
            of_sample = {"samples": drawn.weights(), "sample_groups": drawn.groups(text)}
        return result, of_sample | {
            "domains": pl.DataFrame(domains, infer_schema_length=None),
            "documents": documents,
            "spans": spans,
            "positions": self._positions(documents),
            "histogram": self._histogram(),
        }

    def _positions(self, documents: pl.DataFrame) -> pl.DataFrame:
        bins = np.flatnonzero(self._by_bin["context_bin_tokens"])
        reached = documents["context_bins"].to_numpy()
        return pl.DataFrame(
            {
                "context_from": 1 << bins,
                "context_to": 2 << bins,
                "documents": [np.count_nonzero(reached & (1 << bin_)) for bin_ in bins],
                "tokens": self._by_bin["context_bin_tokens"][bins],
                "nll": self._by_bin["context_bin_sums"][bins],
            }
        )

    def _histogram(self) -> pl.DataFrame:
        edges = (np.arange(LOSS_BINS) * LOSS_BIN_NATS).tolist()
        tokens = self._by_bin["loss_bin_tokens"]
        return pl.DataFrame({"nll_from": edges, "nll_to": [*edges[1:], None], "tokens": tokens})


def _parameters_in(shards: list[pa.Table]) -> int | None:
    """Shards and sums from before format 6 lack the column, or have nulls beside newer rows."""
    counts = (pl.Series(one["parameters"]) for one in shards if "parameters" in one.column_names)
    return next((count for column in counts for count in column.drop_nulls()), None)


def _token_rows(shards: list[pa.Table]) -> pl.DataFrame:
    lists = text_frame_of(shards, ["document", "document_id", *TOKEN_COLUMNS])
    return lists.explode(*TOKEN_COLUMNS).rename(TOKEN_COLUMNS)


def _add_runs(rows: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    starts = run_starts(rows, keys)
    sums = [name for name in _SUMS + emitted.SUMS if name in rows]
    return rows[starts].with_columns(
        **{name: np.add.reduceat(rows[name].to_numpy(), starts) for name in sums},
        context_bins=np.bitwise_or.reduceat(rows["context_bins"].to_numpy(), starts),
    )


def _measures(spans: pl.DataFrame, words: int | None) -> dict[str, Any]:
    if "emitted_tokens" not in spans:
        return _of_text(spans, words)
    text = spans.filter(pl.col("tokens") > 0)
    of_text = _of_text(text, words) if len(text) else _WITHOUT_TEXT
    return of_text | emitted.emitted_measures(spans) | {"documents": spans["document"].n_unique()}


def _of_text(spans: pl.DataFrame, words: int | None) -> dict[str, Any]:
    return measures({name: spans[name].to_numpy() for name in ("document", *_SUMS)}, words)


def _mean(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    known = [value for value in listed if value is not None]
    return statistics.fmean(known) if known and len(known) == len(listed) else None
