"""The product's stopping rules, run on known losses in place of a model."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from ray_eval.measures.divergence.verdicts import judge_spans
from ray_eval.stats.estimation import Sample
from ray_eval.stats.sampling import Design, grown, random_keys
from ray_eval.stopping.precision import Precision
from ray_eval.stopping.verdict import sure_verdict


@dataclass(frozen=True)
class Documents:
    tokens: np.ndarray
    sizes: np.ndarray
    domains: np.ndarray

    def design(self, seed, is_by_domain=False):
        keys = random_keys(np.arange(len(self.tokens), dtype=np.uint64), seed)
        return Design(keys, self.sizes, self.domains, is_by_domain)

    def sample(self, design, rates, nll, controls=()):
        """The rule is shown only the losses that it drew."""
        drawn, columns = design.drawn(rates), np.reshape(controls, (-1, len(nll))).T
        seen = np.where(drawn, nll, np.nan)
        return Sample(seen, drawn, design.probabilities(rates), self.tokens, self.domains, columns)


def to_precision(documents, nll, controls, precision, seed, is_by_domain=False):
    """Whether the bounds hold, whether the estimate is as near as asked, the share, and rounds.

    By domain, the first two are those of the last domain.
    """
    design, rounds = documents.design(seed, is_by_domain), 0
    rates, goals = design.first_rates(), (None, precision) if is_by_domain else (precision, None)
    while rates is not None:
        sample = documents.sample(design, rates, nll, controls)
        rates, rounds = Precision(*goals).rates_for_loss(rates, sample), rounds + 1
    rows = sample.by_domain()[-1] if is_by_domain else np.arange(len(nll))
    total, tokens = sample[rows].total, documents.tokens[rows].sum()
    error = (total.value - math.fsum(nll[rows])) / tokens
    holds = abs(error) <= total.margin() / tokens
    return holds, abs(math.expm1(error)) <= precision, sample.share, rounds


def to_verdict(documents, spans, gate, seed):
    """The verdict and the share. `spans` has a row for each document."""
    design = documents.design(seed)
    rates = design.first_rates()
    while not (sample := documents.sample(design, rates, spans["nll"].to_numpy())).is_drawn.all():
        drawn = spans.with_columns(weight=pl.Series(1 / sample.probabilities)).filter(
            sample.is_drawn
        )
        if verdict := sure_verdict(gate, drawn, sample, []):
            return verdict, sample.share
        rates = grown(rates, 2)
    return whole_verdict(spans, gate), 1.0


def whole_verdict(spans, gate):
    return judge_spans(gate, spans).verdict
