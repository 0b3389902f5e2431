"""How often the 95% intervals hold the true value, on simulated corpora. See docs/statistics.md."""

import argparse
import itertools
import math
import sys

import numpy as np
import polars as pl

from benchmarks.table import Table
from ray_eval.stats.intervals import measures
from ray_eval.stats.paired import paired_measures

DOCUMENTS, SIGMAS, TARGET = (8, 20, 60), (0.8, 1.4, 2), 0.93
LOSS, RISE, BYTES_PER_TOKEN = 3.0, 0.05, 4
BPB_PER_NAT = 1 / BYTES_PER_TOKEN / math.log(2)
TRUTHS = {
    "ppl": math.exp(LOSS + RISE),
    "bpb": (LOSS + RISE) * BPB_PER_NAT,
    "ppl_ratio": math.exp(RISE),
    "ppl_delta": math.exp(LOSS + RISE) - math.exp(LOSS),
    "bpb_delta": RISE * BPB_PER_NAT,
}


def simulated(draw, documents, sigma):
    """Returns two models' sums. A document's tokens share its difficulty, and its change."""
    tokens = np.ceil(draw.lognormal(5.5, sigma, documents))
    reference = draw.gamma(1.5 * tokens, LOSS * draw.gamma(100, 1 / 100, documents) / 1.5)
    nll = (
        reference + draw.normal(RISE, 0.03, documents) * tokens + draw.normal(0, 0.3 * tokens**0.5)
    )
    size = tokens + draw.poisson((BYTES_PER_TOKEN - 1) * tokens)
    sums = {"tokens": tokens, "nll": nll, "reference_nll": reference}
    unused = {"chars": size, "nll_squared": nll}
    return (
        sums | unused | {"document": np.arange(documents), "bytes": size, "reference_bytes": size}
    )


def coverage(documents, sigma, corpora):
    """Returns, for each measure, how often its interval held, and its median width."""
    draw = np.random.default_rng(0)
    rows = []
    for _ in range(corpora):
        spans = simulated(draw, documents, sigma)
        rows.append(paired_measures(pl.DataFrame(spans)) | measures(spans, None))
    found = {}
    for name, truth in TRUTHS.items():
        # An end that is too large for a float is None, and counts as a miss.
        low = np.array([row[f"{name}_low"] for row in rows], float)
        high = np.array([row[f"{name}_high"] for row in rows], float)
        found[name] = np.mean((low <= truth) & (truth <= high)), np.nanmedian(high - low)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpora", type=int, default=2000)
    corpora = parser.parse_args().corpora
    headers = (f"`{name}` ({truth:.3g})" for name, truth in TRUTHS.items())
    table = Table("documents", "σ", *headers, "target")
    for documents, sigma in itertools.product(DOCUMENTS, SIGMAS):
        found = coverage(documents, sigma, corpora).values()
        cells = (f"{held:.1%}, {width:.3g}" for held, width in found)
        verdict = table.verdict(f"{TARGET:.0%}", all(held >= TARGET for held, _ in found))
        table.add(str(documents), str(sigma), *cells, verdict)
    print(table)
    sys.exit(bool(table.misses))


if __name__ == "__main__":
    main()
