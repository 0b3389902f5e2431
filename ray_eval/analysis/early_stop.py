"""Whether a sample already shows a gate's verdict. See docs/sampling.md."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from ray_eval.analysis.verdicts import judge
from ray_eval.spec.job import Gate
from ray_eval.stats.estimation import Sample
from ray_eval.stats.paired import by_domain, paired_measures
from ray_eval.store.store import Row

EARLY_TAIL = 0.001
"""The chance of a wrong verdict that each early look may take. The last has 2.5%."""
_UNSEEN_HARM = 10  # times the mean, in documents that a look may have missed

# Each measure as a sum that is worse when larger, and its limit as such a sum for one token.
_HARM: dict[str, tuple[pl.Expr, Callable[[float], float]]] = {
    "ppl_ratio": (pl.col("nll") - pl.col("reference_nll"), math.log),
    "kld": (pl.col("kld"), float),
    "top1_agreement": (pl.col("flips"), lambda limit: 1 - limit),
}


def sure_verdict(
    gate: Gate, spans: pl.DataFrame, sample: Sample, domains: Sequence[str | None]
) -> str | None:
    """The verdict on the sample's spans, if all the documents would surely give it too."""
    judged = judge(gate, paired_measures(spans), by_domain(spans) if gate.domains else [])
    if (verdict := judged["verdict"]) == "inconclusive":
        return None
    sums = (harm.sum().alias(measure) for measure, (harm, _) in _HARM.items())
    documents = spans.group_by("document", maintain_order=True).agg(sums)
    parts = dict(zip((name or "(none)" for name in domains), sample.by_domain(), strict=False))

    def holds(check: Row) -> bool:
        harm = np.zeros(len(sample.tokens))
        harm[sample.is_drawn] = documents[check["measure"]]
        own = replace(sample, nll=harm, controls=sample.controls[:, :0])
        own = own[parts[check["domain"]]] if check["domain"] else own
        allowed = _HARM[check["measure"]][1](check["limit"]) * own.tokens.sum()
        room = (allowed - own.total.value) * (1 if verdict == "pass" else -1)
        # The whole corpus's verdict would rest on an interval too.
        needed = own.total.margin(EARLY_TAIL) + 1.96 * math.sqrt(own.source_variance(own.tokens))
        if verdict == "pass":  # a look meets any 1% of the documents 99 times in 100, and no more
            unseen = -math.log(0.01) / own.is_drawn.sum() * (1 - own.share)
            needed += unseen * _UNSEEN_HARM * abs(own.total.value)
        return bool(own.is_drawn.all() or room > needed)

    deciding = (check for check in judged["checks"] if check["verdict"] == verdict)
    if verdict == "fail":
        return "fail" if any(map(holds, deciding)) else None
    has_met_all = not gate.domains or spans["domain"].n_unique() == len(domains)
    return "pass" if has_met_all and all(map(holds, deciding)) else None
