"""Stops once the estimate is as precise as the job asks. See docs/sampling.md."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from ray_eval.measures.choices import rightly_answered
from ray_eval.measures.emitted import text_sample
from ray_eval.spec.job import Corpus, Job
from ray_eval.stats.estimation import TAIL, Sample
from ray_eval.stats.intervals import Floats
from ray_eval.stats.sampling import grown
from ray_eval.stopping.base import Evidence, Rule

# A sample grows by one of these. No further at once, since a small one may overrate the need.
_GROWTHS = 2 ** (np.arange(1, 9) / 4)
_NONE_SEEN = -math.log(TAIL)  # the upper end of a Poisson count of 0


@dataclass(frozen=True)
class Precision(Rule):
    """It is relative for perplexity, and in points for a task's accuracy."""

    precision: float | None
    precision_per_domain: float | None

    key = "precision"
    corpus_keys = ("precision", "precision_per_domain")

    @classmethod
    def asked_for(cls, job: Job, corpus: Corpus) -> Self | None:
        if corpus.precision or corpus.precision_per_domain:
            return cls(corpus.precision, corpus.precision_per_domain)
        return None

    @property
    def settings(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def is_by_domain(self) -> bool:
        return bool(self.precision_per_domain)

    def next_rates(self, evidence: Evidence) -> Floats | None:
        if not evidence.is_task:
            return self.rates_for_loss(
                evidence.rates, evidence.losses, text_sample(evidence.shards)
            )
        wrong = np.zeros(len(evidence.losses.nll))
        wrong[evidence.losses.is_drawn] = 1 - rightly_answered(evidence.shards)
        return self.rates_for_accuracy(evidence.rates, replace(evidence.losses, nll=wrong))

    def rates_for_loss(
        self, rates: Floats, sample: Sample, text: Sample | None = None
    ) -> Floats | None:
        """Of chats, both the loss on all that is emitted and that on the `text` must be precise."""
        growth = np.ones(len(rates))
        for one in filter(None, [sample, text]):
            if self.precision:
                growth = np.maximum(growth, _growth(one, self.precision))
            if self.precision_per_domain:
                for domain, rows in enumerate(one.by_domain()):  # the text may lack some
                    own = _growth(one[rows], self.precision_per_domain)
                    growth[domain] = max(growth[domain], own)
        return None if (growth == 1).all() else grown(rates, growth)

    def rates_for_accuracy(self, rates: Floats, mistakes: Sample) -> Floats | None:
        """Takes each question for one token, whose loss is 1 if the answer is wrong."""
        ones = np.ones(len(mistakes.nll), np.int64)
        # Accuracy is estimated without control variates, and by domain only where that is asked.
        domains = mistakes.domains if self.precision_per_domain else np.zeros_like(ones)
        sample = replace(mistakes, tokens=ones, domains=domains, controls=mistakes.controls[:, :0])
        parts = [(sample, self.precision)]
        parts += [(sample[rows], self.precision_per_domain) for rows in sample.by_domain()]
        for part, precision in parts:
            # A few answers that are all alike would pass for certainty.
            drawn = part.is_drawn
            if precision and drawn.sum() * precision < _NONE_SEEN * (1 - drawn.mean()):
                return grown(rates, 2)
        return self.rates_for_loss(rates, sample)


def _growth(sample: Sample, precision: float) -> float:
    """Returns the least growth that promises to be enough, since every round has a cost."""
    allowed = math.log1p(precision) * sample.tokens.sum()
    margin = sample.total.margin()
    if margin <= allowed:
        return 1
    if math.isfinite(margin):
        probabilities = sample.probabilities[sample.is_drawn]
        odds_now = np.maximum(1 / probabilities - 1, 1e-9)
        for growth in _GROWTHS:
            odds_then = np.maximum(1 / (probabilities * growth) - 1, 0)
            variance_left = np.average(odds_then / odds_now, weights=sample.total.variances)
            if margin**2 * variance_left <= allowed**2:
                return float(growth)
    return float(_GROWTHS[-1])
