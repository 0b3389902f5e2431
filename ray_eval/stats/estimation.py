"""A whole corpus's loss from a sample of its documents. See docs/sampling.md."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ray_eval.spec.windows import Ints, Mask
from ray_eval.stats.intervals import Floats, freedom_of
from ray_eval.stats.paired import beyond_noise

TAIL = 0.0125
"""Half of a 95% interval's. The rest allows for stopping at a round that was narrow by luck."""
_FEWEST = 3
_DOCUMENTS_PER_SLOPE = 10


class Total(NamedTuple):
    """The corpus's loss in nats."""

    value: float
    variances: Floats
    """What each drawn document adds to the variance from sampling."""
    shares: Floats
    """Each document's part of the value, drawn or not."""
    freedom: float

    def margin(self, tail: float = TAIL) -> float:
        """Returns the distance from the value to either of its bounds."""
        from scipy.special import stdtrit

        if not self.freedom:
            return math.inf
        variance = self.variances.sum()
        if not variance:
            return 0
        # A variance that rests on a few odd documents has as few degrees of freedom.
        freedom = min(1 / np.square(self.variances / variance).sum(), self.freedom)
        return -float(stdtrit(freedom, tail)) * math.sqrt(variance)


class Spread(NamedTuple):
    variance: float
    margin: float


def source_spread(nll: Floats, shares: Floats, weights: Floats, total: float) -> Spread:
    """Says how a corpus's total varies over its source, from each drawn document's share of it."""
    from scipy.special import stdtrit

    left_out = (nll - total * shares) / np.maximum(1 - shares, 1e-6)  # as the jackknife has it
    variance = float(np.sum(weights * left_out**2))
    freedom = max(freedom_of(weights * shares), 1)
    return Spread(variance, float(stdtrit(freedom, 0.975)) * math.sqrt(variance))


@dataclass(frozen=True)
class Sample:
    """Its arrays have an entry for each document of the corpus."""

    nll: Floats
    """Only those of drawn documents are read."""
    is_drawn: Mask
    probabilities: Floats
    tokens: Ints
    domains: Ints
    controls: Floats
    """A column for each related model, with its loss."""

    def __getitem__(self, rows: Ints) -> Self:
        names = "nll", "is_drawn", "probabilities", "tokens", "domains", "controls"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def by_domain(self) -> list[Ints]:
        """Returns the rows of each domain."""
        ordered = np.argsort(self.domains, kind="stable")
        return np.split(ordered, np.cumsum(np.bincount(self.domains))[:-1])

    @property
    def share(self) -> float:
        return float(self.tokens[self.is_drawn].sum() / self.tokens.sum())

    @cached_property
    def total(self) -> Total:
        """The regression estimator: what a fit to the sample predicts for all the documents.

        The fit has a loss per token for each domain, and a slope for each control and for the cost
        of starting a document. A control that is no use gets a slope near 0.
        """
        from scipy.linalg import pinvh

        drawn = self.is_drawn
        if drawn.all():
            return Total(math.fsum(self.nll), np.zeros(len(drawn)), self.nll, math.inf)
        if not drawn.any():
            return Total(math.nan, np.zeros(0), np.zeros(len(drawn)), 0)
        groups = self._groups()
        own = groups[drawn]
        tokens = self.tokens[drawn]
        nll = self.nll[drawn]
        probabilities = self.probabilities[drawn]
        weights = 1 / probabilities
        seen = np.bincount(own, weights * tokens)

        def by_length(values: Floats) -> Floats:
            """Predicts every document's from its group's value per token in the sample."""
            return np.asarray(self.tokens * (np.bincount(own, weights * values) / seen)[groups])

        columns = [*self.controls.T, np.ones(len(drawn))][: len(own) // _DOCUMENTS_PER_SLOPE]
        beyond = [(one - by_length(one[drawn])) / (np.abs(one).mean() or 1) for one in columns]
        of_all = np.reshape(beyond, (len(beyond), len(drawn))).T
        fitted_to = of_all[drawn]
        trust = weights / tokens  # a loss varies more in a longer document
        moments = fitted_to.T * trust @ fitted_to
        inverse = pinvh(moments, atol=1e-12 * trust.sum()) if columns else moments
        shares = by_length(nll)
        shares += of_all @ inverse @ (fitted_to.T @ (trust * (nll - shares[drawn])))
        residuals = nll - shares[drawn]
        shares[drawn] += weights * residuals  # which add up to 0

        # Each residual as if its document had been left out of the fit, times its pull on the sum.
        leaning = fitted_to @ inverse * trust[:, None]
        leverage = weights * tokens / seen[own] + (leaning * fitted_to).sum(1)
        pull = weights * (np.bincount(groups, self.tokens) / seen)[own] + leaning @ of_all.sum(0)
        unknown = np.maximum((1 - probabilities) * pull**2, (pull - 1) ** 2)
        variances = unknown * (residuals / np.maximum(1 - leverage, 1e-6)) ** 2
        odd, unseen = self._odd_one(residuals, groups)
        variances[odd] = max(variances[odd], unseen)
        freedom = len(own) - len(seen) - len(columns) if len(own) >= _FEWEST else 0
        return Total(math.fsum(shares), variances, shares, max(freedom, 0))

    def source_variance(self, sizes: Ints) -> float:
        """Returns the total's variance over other corpora of this size from the same source."""
        return self._source(sizes).variance

    def source_margin(self, sizes: Ints) -> float:
        """Returns how far the total could move on such corpora, with 95% confidence."""
        return self._source(sizes).margin

    def _source(self, sizes: Ints) -> Spread:
        drawn = self.is_drawn
        shares = sizes[drawn] / max(sizes.sum(), 1)
        return source_spread(
            self.nll[drawn], shares, 1 / self.probabilities[drawn], self.total.value
        )

    def _odd_one(self, residuals: Floats, groups: Ints) -> tuple[int, float]:
        """Returns the oddest drawn document, and the variance that it would add at a usual length.

        A short one adds little, and yet shows that longer ones like it may have been missed.
        """
        excess = beyond_noise(residuals, self.tokens[self.is_drawn])
        unknown = (1 - self.probabilities) * (self.tokens / self.probabilities) ** 2
        usual = np.bincount(groups, unknown * self.tokens) / np.bincount(groups, self.tokens)
        added = excess**2 * usual[groups[self.is_drawn]] * (self.probabilities[self.is_drawn] < 1)
        return int(added.argmax()), float(added.max())

    def _groups(self) -> Ints:
        """Domains that have too few drawn documents are taken together, or with the commonest."""
        counts = np.bincount(self.domains, self.is_drawn)
        is_few = (counts < _FEWEST) & (counts < np.bincount(self.domains))
        shared = is_few.argmax() if counts[is_few].sum() >= _FEWEST else counts.argmax()
        groups = np.where(is_few, shared, np.arange(len(counts)))
        return np.unique(groups[self.domains], return_inverse=True)[1]
