"""How often two equal recipes are told apart, in simulation. See docs/statistics.md."""

import argparse
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.table import Table
from ray_eval.stats.paired import ALPHA
from ray_eval.stats.runs import Contrast, Sums, Variance

RUNS = (2, 2), (3, 3), (5, 5), (2, 3), (2, 5), (3, 5), (1, 3)
TARGET = 0.06


class Noise(NamedTuple):
    """Each is a standard deviation, in nats per token."""

    runs: float
    suiting: float = 0
    """Of how much better one recipe suits a document than the other does."""
    documents: int = 200
    sigma: float = 1
    """Of the logarithm of a document's length."""


NOISES = {
    "runs": Noise(0.02),
    "both": Noise(0.005, 0.05),
    "documents": Noise(0.002, 0.05),
    "both, 20 very uneven documents": Noise(0.02, 0.05, 20, 2),
}


def simulated(draw, runs, noise, difference=0):
    """Returns the contrast of two recipes whose runs are equally noisy."""
    tokens = np.ceil(draw.lognormal(5.5, noise.sigma, noise.documents))
    difficulty = draw.normal(3, 0.3, len(tokens))

    def recipe(count, change):
        losses = difficulty + change + draw.normal(0, noise.runs, (count, 1))
        losses += draw.normal(0, 0.3 / np.sqrt(tokens), losses.shape)
        return Sums(losses * tokens, np.broadcast_to(tokens, losses.shape))

    change = draw.normal(difference, noise.suiting, len(tokens))
    return Contrast.of(recipe(runs[0], 0), recipe(runs[1], change))


def share_told_apart(runs, noise, trials, difference=0, test=lambda contrast: contrast):
    draw = np.random.default_rng([*runs, noise.documents])
    contrasts = (simulated(draw, runs, noise, difference) for _ in range(trials))
    return np.mean([test(contrast).p_value < ALPHA for contrast in contrasts])


def documents_only(contrast):
    means = (side.mean(keepdims=True) for side in (contrast.reference, contrast.candidate))
    return Contrast(*means, contrast.of_documents)


def runs_only(contrast):
    return replace(contrast, of_documents=Variance(0, 1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10_000)
    trials = parser.parse_args().trials
    table = Table("runs", *NOISES, "target", "found")
    for runs in RUNS:
        alarms = [share_told_apart(runs, noise, trials) for noise in NOISES.values()]
        found = share_told_apart(runs, NOISES["runs"], trials, 4 * NOISES["runs"].runs)
        verdict = table.verdict(f"{TARGET:.0%}", max(alarms) <= TARGET)
        table.add("{} and {}".format(*runs), *(f"{a:.1%}" for a in alarms), verdict, f"{found:.0%}")
    for test in documents_only, runs_only:
        alarms = [share_told_apart((3, 3), noise, trials, test=test) for noise in NOISES.values()]
        name = test.__name__.replace("_", " ")
        table.add(f"3 and 3, {name}", *(f"{share:.1%}" for share in alarms), "", "")
    print(table)
    sys.exit(bool(table.misses))


if __name__ == "__main__":
    main()
