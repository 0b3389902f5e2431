"""The sums and tables of confidence."""

import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.corpus.shards import Shard
from ray_eval.engines.base import Ability
from ray_eval.measures.base import Ask, Committed, Measure, Reduced
from ray_eval.measures.sums import ScoredShard, Sums, run_starts, tallies_of, text_frame_of
from ray_eval.spec.job import Job, temperatures_of
from ray_eval.stats.intervals import Estimate, Floats, clusters_of, exp, named, ratio_of_sums
from ray_eval.store.records import Result
from ray_eval.store.schemas import TABLES
from ray_eval.store.shard_reader import Filled
from ray_eval.store.store import Store

COSTLIEST = 50
_TABLES = "temperatures", "costliest_tokens"
_TOKENS_BEFORE = 24
_OF_DOCUMENT = "document", "document_id", "domain"
_QUANTILES = {"nll_median": 0.5, "nll_p90": 0.9, "nll_p99": 0.99, "nll_p999": 0.999}
_BINS_PER_E = 100  # so that a quantile is right to 0.5%
_LEAST_LOSS = 1e-6

DecodeNext = Callable[[Sequence[int], int], tuple[str, str]]
"""Gives the text of some tokens, and that of one more after them."""


@dataclass(frozen=True)
class Confidence(Measure):
    temperatures: tuple[float, ...]

    title = "confidence"
    needs = Ability.LOGITS

    @classmethod
    def covering(cls, job: Job, result: Result | None) -> Self | None:
        temperatures = {*temperatures_of(job), *_temperatures_in(result)}
        return cls(tuple(sorted(temperatures))) if temperatures else None

    @property
    def label(self) -> str:
        return "confidence"

    @property
    def settings(self) -> Sequence[object]:
        return self.temperatures

    def asker(self, shard: Shard, read: Filled) -> Ask:
        from ray_eval.measures.confidence.tempering import score_tempered

        return lambda engine, some: score_tempered(engine, read.windows[some], self.temperatures)

    def sum(self, scored: ScoredShard) -> Sums:
        summed = {"hits": (scored.all("top") == scored.tokens.ids[scored.places]).astype(float)}
        for name in "tempered_nll", "entropy":
            by_temperature = scored.all(name).astype(np.float64).T
            summed |= {f"{name}_{n}": values for n, values in enumerate(by_temperature)}
        return Sums(summed, tallies=_tallies(scored))

    def reduce(self, shards: Committed) -> Reduced:
        reduction = _Reduction(self.temperatures)
        for group in shards.read():
            reduction.add(group)
        tokenizer = shards.store.tokenizer(shards.corpus.tokenizer_fingerprint)
        columns, tables = reduction.finish(tokenizer.decode_next)
        columns["temperatures"] = json.dumps(self.temperatures)
        return Reduced(columns, {name: [table] for name, table in tables.items()})

    def is_in(self, result: Result, store: Store) -> bool:
        return set(self.temperatures) <= set(_temperatures_in(result))


def _temperatures_in(result: Result | None) -> list[float]:
    return list(json.loads(result.temperatures)) if result and result.temperatures else []


def _tallies(scored: ScoredShard) -> dict[str, Any]:
    text = np.flatnonzero(scored.is_text)
    bins = np.log(np.maximum(scored.nll[text], _LEAST_LOSS)) * _BINS_PER_E
    tokens = scored.tokens
    tops = scored.all("top")
    costliest = []
    for at in text[np.argsort(-scored.nll[text], kind="stable")[:COSTLIEST]]:
        place = scored.places[at]
        row = int(tokens.document_at(place))
        start = tokens.document_starts[row]
        costliest.append(
            {name: tokens.documents[name][row].as_py() for name in _OF_DOCUMENT}
            | {
                "position": int(place - start),
                "context": int(scored.contexts[at]),
                "token_id": int(tokens.ids[place]),
                "top": int(tops[at]),
                "nll": float(scored.nll[at]),
                "before": tokens.ids[max(place - _TOKENS_BEFORE, start) : place].tolist(),
            }
        )
    counts = Counter(np.rint(bins).astype(int).tolist())
    return {"fine_bins": list(counts.items()), "costliest": costliest}


class _Reduction:
    """Takes an evaluation's shards in order."""

    def __init__(self, temperatures: Sequence[float]) -> None:
        self._temperatures = temperatures
        self._spans: list[pl.DataFrame] = []
        self._bins: Counter[int] = Counter()
        self._costliest: list[dict[str, Any]] = []

    def add(self, shards: list[pa.Table]) -> None:
        tempered = [n for n in shards[0].column_names if n.startswith(("tempered_", "entropy_"))]
        wanted = ["document", "span", "tokens", "bytes", "nll", "hits", *tempered]
        self._spans.append(text_frame_of(shards, wanted))
        for tallies in map(tallies_of, shards):
            self._bins.update(dict(tallies["fine_bins"]))
            both = self._costliest + tallies["costliest"]
            self._costliest = sorted(both, key=lambda token: -token["nll"])[:COSTLIEST]

    def finish(self, decode_next: DecodeNext) -> tuple[dict[str, Any], dict[str, pl.DataFrame]]:
        """Returns its columns of `results`, and its tables."""
        spans = pl.concat(self._spans)
        if spans.is_empty():  # Chats may be only tool calls.
            return {}, {name: pl.DataFrame(schema=TABLES[name]) for name in _TABLES}
        starts = run_starts(spans, ["document", "span"])
        _, cluster = clusters_of(spans["document"].to_numpy()[starts])

        def by(name: str) -> Floats:
            sums = np.add.reduceat(spans[name].to_numpy(), starts)
            return np.bincount(cluster, sums).astype(float)

        def perplexity(name: str, of: str) -> dict[str, float | None]:
            return named(name, [exp(end) for end in ratio_of_sums(by(of), by("tokens")).ends])

        rows: list[dict[str, Any]] = []
        for number, temperature in enumerate(self._temperatures):
            nll = "nll" if temperature == 1 else f"tempered_nll_{number}"
            rows.append(
                {"temperature": temperature, "tokens": spans["tokens"].sum()}
                | {"nll": math.fsum(by(nll)), "entropy": math.fsum(by(f"entropy_{number}"))}
                | perplexity("ppl", nll)
                | perplexity("entropy_ppl", f"entropy_{number}")
                | {"bpb": ratio_of_sums(by(nll) / math.log(2), by("bytes")).value}
            )
        table = pl.DataFrame(rows, infer_schema_length=None)
        result = (
            perplexity("entropy_ppl", f"entropy_{self._temperatures.index(1)}")
            | named("top1_accuracy", _shares(ratio_of_sums(by("hits"), by("tokens"))))
            | dict(zip(("best_temperature", "best_temperature_ppl"), _best(table), strict=True))
            | self._quantiles()
        )
        costliest = pl.DataFrame([_with_texts(token, decode_next) for token in self._costliest])
        return result, {"temperatures": table, "costliest_tokens": costliest}

    def _quantiles(self) -> dict[str, float]:
        bins, counts = np.array(sorted(self._bins.items())).T
        found = np.quantile(bins, [*_QUANTILES.values()], weights=counts, method="inverted_cdf")
        highest = self._costliest[0]["nll"]
        losses = np.minimum(np.exp(found / _BINS_PER_E), highest).tolist()
        return dict(zip(_QUANTILES, losses, strict=True)) | {"nll_max": highest}


def _shares(estimate: Estimate) -> list[float | None]:
    return [None if end is None else min(max(end, 0), 1) for end in estimate.ends]


def _with_texts(token: dict[str, Any], decode_next: DecodeNext) -> dict[str, Any]:
    before, text = decode_next(token["before"], token["token_id"])
    top = decode_next(token["before"], token["top"])[1]
    return token | {"before": None, "text_before": before, "token": text, "top_token": top}


def _best(table: pl.DataFrame) -> tuple[float | None, float | None]:
    """Returns the temperature of the least loss and its perplexity, if it is among those tried.

    The loss is convex in 1/T, with the slope T × (loss − entropy), so a cubic fits it closely.
    """
    from scipy.interpolate import CubicHermiteSpline

    temperature, nll, entropy = table.reverse()["temperature", "nll", "entropy"].to_numpy().T
    slope = temperature * (nll - entropy)
    rounding = 1e-5 * table["tokens"][0]
    if not (slope[0] < -rounding and slope[-1] > rounding):
        return None, None
    curve = CubicHermiteSpline(1 / temperature, nll, slope)
    least = min(curve.derivative().roots(extrapolate=False), key=curve)
    return float(1 / least), exp(float(curve(least)) / table["tokens"][0])
