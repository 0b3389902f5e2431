"""The product's stopping rules, run on known losses in place of a model."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from ray_eval.analysis.early_stop import sure_verdict
from ray_eval.analysis.verdicts import judge
from ray_eval.stats.estimation import Sample
from ray_eval.stats.paired import paired_measures
from ray_eval.stats.sampling import Design, grown, places_of
from ray_eval.stats.stopping import next_look


@dataclass(frozen=True)
class Documents:
    tokens: np.ndarray
    sizes: np.ndarray
    domains: np.ndarray

    def design(self, seed, is_by_domain=False):
        places = places_of(np.arange(len(self.tokens), dtype=np.uint64), seed)
        return Design(places, self.sizes, self.domains, is_by_domain)

    def sample(self, design, look, nll, controls=()):
        """The rule is shown only the losses that it drew."""
        drawn, columns = design.drawn(look), np.reshape(controls, (-1, len(nll))).T
        seen = np.where(drawn, nll, np.nan)
        return Sample(seen, drawn, design.chances(look), self.tokens, self.domains, columns)


def to_precision(documents, nll, controls, precision, seed, is_by_domain=False):
    """Whether the bounds hold, whether the estimate is as near as asked, the share, and looks.

    By domain, the first two are those of the last domain.
    """
    design, looks = documents.design(seed, is_by_domain), 0
    look, goals = design.first_look(), (None, precision) if is_by_domain else (precision, None)
    while look is not None:
        sample = documents.sample(design, look, nll, controls)
        look, looks = next_look(look, sample, *goals), looks + 1
    rows = sample.by_domain()[-1] if is_by_domain else np.arange(len(nll))
    total, tokens = sample[rows].total, documents.tokens[rows].sum()
    error = (total.value - math.fsum(nll[rows])) / tokens
    holds = abs(error) <= total.margin() / tokens
    return holds, abs(math.expm1(error)) <= precision, sample.share, looks


def to_verdict(documents, spans, gate, seed):
    """The verdict and the share. `spans` has a row for each document."""
    design = documents.design(seed)
    look = design.first_look()
    while not (sample := documents.sample(design, look, spans["nll"].to_numpy())).is_drawn.all():
        drawn = spans.with_columns(weight=pl.Series(1 / sample.chances)).filter(sample.is_drawn)
        if verdict := sure_verdict(gate, drawn, sample, []):
            return verdict, sample.share
        look = grown(look, 2)
    return whole_verdict(spans, gate), 1.0


def whole_verdict(spans, gate):
    return judge(gate, paired_measures(spans), [])["verdict"]
