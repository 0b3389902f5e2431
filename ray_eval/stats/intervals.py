"""Estimates with intervals, from sums by span. See docs/statistics.md."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ray_eval.windows import Ints

Floats = NDArray[np.float64]

MIN_DOCUMENTS = 8
MAX_BLOCKS = 20


class Ratio(NamedTuple):
    value: float | None = None
    error: float | None = None
    low: float | None = None
    high: float | None = None


def ratio_of_sums(numerators: Floats, denominators: Floats) -> Ratio:
    """The ratio over clusters, with its jackknife error and a 95% interval."""
    from scipy.special import stdtrit

    top, bottom, clusters = math.fsum(numerators), math.fsum(denominators), len(numerators)
    if not bottom:
        return Ratio()
    value = top / bottom
    if np.count_nonzero(denominators) < 2:
        return Ratio(value)
    without_each = (top - numerators) / (bottom - denominators)
    error = math.sqrt((clusters - 1) * without_each.var())
    margin = float(stdtrit(clusters - 1, 0.975)) * error
    return Ratio(value, error, value - margin, value + margin)


def clusters_of(documents: Ints) -> tuple[str, Ints]:
    """The unit of the clusters, and each span's cluster, for spans that come in order."""
    by_document = np.cumsum(np.diff(documents, prepend=documents[0]) != 0)
    if by_document[-1] + 1 >= MIN_DOCUMENTS:
        return "document", by_document
    spans = len(documents)
    return "block", np.arange(spans) * min(MAX_BLOCKS, spans) // spans


def measures(spans: dict[str, NDArray[Any]], words: int | None) -> dict[str, Any]:
    """The measures that `results` and `domains` share."""
    unit, cluster = clusters_of(spans["document"])
    nll_by, tokens_by, bytes_by = (
        np.bincount(cluster, spans[c]).astype(float) for c in ("nll", "tokens", "bytes")
    )
    per_token = ratio_of_sums(nll_by, tokens_by)
    per_byte = ratio_of_sums(nll_by / math.log(2), bytes_by)

    nll = math.fsum(nll_by)
    tokens, size, chars = (int(spans[name].sum()) for name in ("tokens", "bytes", "chars"))
    deviations = max(math.fsum(spans["nll_squared"]) - nll**2 / tokens, 0)
    return {
        "documents": len(np.unique(spans["document"])),
        "tokens": tokens,
        "bytes": size,
        "chars": chars,
        "words": words,
        "nll": nll,
        "nll_se": per_token.error,
        "nll_se_iid": math.sqrt(deviations / (tokens - 1) / tokens) if tokens > 1 else None,
        "ppl": _exp(per_token.value),
        "ppl_low": _exp(per_token.low),
        "ppl_high": _exp(per_token.high),
        "bits_per_token": nll / math.log(2) / tokens,
        "bpb": per_byte.value,
        "bpb_low": per_byte.low,
        "bpb_high": per_byte.high,
        "bpc": nll / math.log(2) / chars if chars else None,
        "word_ppl": _exp(nll / words) if words else None,
        "cluster_unit": unit,
        "clusters": len(nll_by),
    }


def _exp(nats: float | None) -> float | None:
    """None past the largest float, which text without spaces reaches for a word."""
    try:
        return None if nats is None else math.exp(nats)
    except OverflowError:
        return None
