"""Estimates with intervals, from sums by span. See docs/statistics.md."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from ray_eval.spec.windows import Ints

Floats = NDArray[np.float64]
Spans = pl.DataFrame | Mapping[str, NDArray[Any]]

MIN_DOCUMENTS = 8
MAX_BLOCKS = 20


class Estimate(NamedTuple):
    value: float | None = None
    error: float | None = None
    low: float | None = None
    high: float | None = None
    freedom: float = 0
    """The degrees of freedom of the interval's t."""

    @property
    def ends(self) -> tuple[float | None, float | None, float | None]:
        return self.value, self.low, self.high


def jackknife(statistic: Callable[..., Any], *by_cluster: Floats, freedom: float) -> Estimate:
    """Estimates a function of sums over clusters, with its error and 95% interval."""
    from scipy.special import stdtrit

    totals = [np.float64(math.fsum(sums)) for sums in by_cluster]
    clusters = len(by_cluster[0])
    with np.errstate(all="ignore"):  # without the only cluster that has any, it is 0 / 0
        value = float(statistic(*totals))
        without_each = statistic(*map(np.subtract, totals, by_cluster))
        error = math.sqrt((clusters - 1) * without_each.var())
    if not math.isfinite(value):
        return Estimate()
    if not math.isfinite(error):
        return Estimate(value)
    margin = float(stdtrit(freedom, 0.975)) * error
    return Estimate(value, error, value - margin, value + margin, freedom)


def freedom_of(sizes: Floats) -> float:
    """Returns Satterthwaite's: a few long documents say less than their number suggests.

    A cluster's variance grows with its size if tokens are independent, and with the square if they
    move as one. This takes the middle.
    """
    variances = sizes**1.5
    return float(min(variances.sum() ** 2 / ((variances**2).sum() or 1), len(sizes) - 1))


def ratio_of_sums(numerators: Floats, denominators: Floats) -> Estimate:
    """Takes losses or counts, which cannot be negative, and so neither can the interval."""
    found = jackknife(np.divide, numerators, denominators, freedom=freedom_of(denominators))
    return found._replace(low=found.low and max(found.low, 0.0))


def clusters_of(documents: Ints, *, is_sample: bool = False) -> tuple[str, Ints]:
    """Returns the unit of the clusters, and the cluster of each span. They come in order.

    Blocks say nothing of the documents that a sample left out.
    """
    by_document = np.cumsum(np.diff(documents, prepend=documents[0]) != 0)
    if is_sample or by_document[-1] + 1 >= MIN_DOCUMENTS:
        return "document", by_document
    spans = len(documents)
    return "block", np.arange(spans) * min(MAX_BLOCKS, spans) // spans


def cluster_sums(spans: Spans) -> tuple[str, Callable[[str], Floats]]:
    """Returns the unit of the clusters, and what gives a column's sum in each.

    A sample's spans have a `weight`. It is scaled to leave as much text as was seen.
    """
    has_weights = "weight" in spans
    weights = np.asarray(spans["weight"] if has_weights else 1.0)
    unit, cluster = clusters_of(np.asarray(spans["document"]), is_sample=weights.max() > 1)
    if weights.max() > 1:
        weights = weights / np.average(weights, weights=np.asarray(spans["bytes"]) + 1)
    return unit, lambda name: np.bincount(cluster, np.asarray(spans[name]) * weights).astype(float)


def measures(spans: dict[str, NDArray[Any]], words: int | None) -> dict[str, Any]:
    """Returns the measures that `results` and `domains` share."""
    unit, cluster = clusters_of(spans["document"])
    nll_by, tokens_by, bytes_by = (
        np.bincount(cluster, spans[c]).astype(float) for c in ("nll", "tokens", "bytes")
    )
    per_token = ratio_of_sums(nll_by, tokens_by)
    per_byte = ratio_of_sums(nll_by / math.log(2), bytes_by)

    nll = math.fsum(nll_by)
    tokens, size, chars = (int(spans[name].sum()) for name in ("tokens", "bytes", "chars"))
    deviations = max(math.fsum(spans["nll_squared"]) - nll**2 / tokens, 0)
    variance = deviations / (tokens - 1) if tokens > 1 else None
    return {
        "documents": len(np.unique(spans["document"])),
        "tokens": tokens,
        "bytes": size,
        "chars": chars,
        "words": words,
        "nll": nll,
        "nll_se": per_token.error,
        "nll_se_iid": variance and math.sqrt(variance / tokens),
        "nll_std": variance and math.sqrt(variance),
        "tokens_needed": tokens_needed(per_token.error and per_token.error**2 * tokens),
        "tokens_needed_iid": tokens_needed(variance),
        "ppl": exp(per_token.value),
        "ppl_low": exp(per_token.low),
        "ppl_high": exp(per_token.high),
        "bits_per_token": nll / math.log(2) / tokens,
        "bpb": per_byte.value,
        "bpb_low": per_byte.low,
        "bpb_high": per_byte.high,
        "bpc": nll / math.log(2) / chars if chars else None,
        "word_ppl": exp(nll / words) if words else None,
        "cluster_unit": unit,
        "clusters": len(nll_by),
        "share_scored": 1.0,
        **dict.fromkeys(["ppl_corpus_low", "ppl_corpus_high"], exp(per_token.value)),
    }


def tokens_needed(variance: float | None) -> int | None:
    """Returns how many give a 95% interval of ±1% on perplexity, which is ±0.01 nats."""
    return None if variance is None else min(round(variance * (1.96 / 0.01) ** 2), 2**62)


def named(name: str, ends: Sequence[float | None]) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), ends, strict=True))


def exp(nats: float | None) -> float | None:
    """Returns None past the largest float, which text without spaces reaches for a word."""
    try:
        return None if nats is None else math.exp(nats)
    except OverflowError:
        return None
