import math

import numpy as np
import polars as pl
import pytest

from ray_eval import Gate
from ray_eval.measures.divergence import verdicts
from ray_eval.stats.paired import by_domain, holm, paired_measures
from ray_eval.store.records import Paired, PairedDomain

TRIALS = 1000
SIZES = {"documents": 10, "bytes": 4000, "cluster_unit": "document", "clusters": 10}


def judge(gate, row, domains):
    paired = Paired.from_row(row)
    return verdicts.judge(gate, paired, [PairedDomain.from_row(domain) for domain in domains])


def row_of(**measures):
    """Each measure is given as its value, and the ends of its interval."""
    given = {"ppl_ratio": (1, 1, 1), "kld": (0, 0, 0), "top1_agreement": (1, 1, 1)} | measures
    return (
        {"tokens": 1000, "is_flagged": False}
        | SIZES
        | {
            name + end: value
            for name, values in given.items()
            for end, value in zip(("", "_low", "_high"), values, strict=True)
        }
    )


@pytest.mark.parametrize(
    ("measures", "verdict"),
    [
        ({"ppl_ratio": (1.01, 1.0, 1.02), "kld": (0.04, 0.03, 0.05)}, "pass"),
        ({"ppl_ratio": (1.01, 0.99, 1.021)}, "inconclusive"),
        ({"ppl_ratio": (1.5, 1.02, 2)}, "inconclusive"),
        ({"ppl_ratio": (1.01, 0.99, 1.03), "kld": (0.06, 0.051, 0.07)}, "fail"),
        ({"kld": (0.0, None, None)}, "inconclusive"),
        ({"top1_agreement": (0.96, 0.94, 0.98)}, "inconclusive"),
        ({"top1_agreement": (0.9, 0.8, 0.949)}, "fail"),
    ],
)
def test_the_verdict_goes_by_whole_intervals(measures, verdict):
    gate = Gate(reference="m", min_top1_agreement=0.95)
    assert judge(gate, row_of(**measures), []).verdict == verdict


def test_a_domains_own_limit_replaces_the_one_for_each():
    domains = [row_of(kld=(0.2, 0.15, 0.25)) | {"domain": name} for name in ("code", "prose")]
    gate = Gate(reference="m", domains={"*": {"max_kld": 0.1}, "code": {"max_kld": 0.3}})
    judged = judge(gate, row_of(), domains)
    assert [(c.domain, c.verdict) for c in judged.checks[2:]] == [
        ("code", "pass"),
        ("prose", "fail"),
    ]
    assert judged.verdict == "fail"


def test_a_margin_of_three_times_the_distance_needs_nine_times_the_text():
    row = row_of(ppl_ratio=[math.exp(x) for x in (0.01, -0.02, 0.04)])
    needed = judge(Gate(reference="m", max_ppl_ratio=math.exp(0.02)), row, []).tokens_needed
    assert needed == pytest.approx(8000, abs=1)


def simulated(rng, documents=60, log_ratio=0.0, kld=0.01, flip_rate=0.01):
    """Documents of uneven length, some of which suffer several times as much as others."""
    tokens = np.ceil(rng.lognormal(5.5, 0.8, documents))
    harm = rng.lognormal(-(0.5**2) / 2, 0.5, documents)
    change = log_ratio * harm + rng.normal(0, 0.01, documents) + rng.normal(0, 0.3 / tokens**0.5)
    sums = {
        "document": np.arange(documents),
        "reference_nll": 3 * tokens,
        "nll": (3 + change) * tokens,
        "kld": rng.gamma(tokens / 10, 10 * kld * harm),  # a token's KLD has a long tail
        "flips": rng.poisson(flip_rate * harm * tokens),
    }
    counts = "tokens", "bytes", "reference_bytes", "confident", "confident_flips", "dp_squared"
    return pl.DataFrame(sums | dict.fromkeys(counts, tokens))


def share_that_passes(**truth):
    rng, gate = np.random.default_rng(0), Gate(reference="m", min_top1_agreement=0.95)
    rows = (paired_measures(simulated(rng, **truth)) for _ in range(TRIALS))
    return sum(judge(gate, row, []).verdict == "pass" for row in rows) / TRIALS


@pytest.mark.parametrize("documents", [20, 60])
@pytest.mark.parametrize(
    "truth", [{"log_ratio": math.log(1.02001)}, {"kld": 0.05001}, {"flip_rate": 0.05001}]
)
def test_a_candidate_just_past_a_limit_seldom_passes(truth, documents):
    assert share_that_passes(documents=documents, **truth) <= 0.05


def test_a_candidate_at_half_its_limits_nearly_always_passes():
    assert share_that_passes(log_ratio=0.005, kld=0.025, flip_rate=0.025) >= 0.9


def test_no_flip_in_a_short_text_does_not_prove_agreement():
    spans = simulated(np.random.default_rng(0), flip_rate=0)
    low = paired_measures(spans)["top1_agreement_low"]
    assert low ** spans["tokens"].sum() == pytest.approx(0.025, rel=1e-2)


def test_nor_do_flips_alone_prove_that_they_never_agree():
    spans = simulated(np.random.default_rng(0)).with_columns(flips="tokens")
    high = paired_measures(spans)["top1_agreement_high"]
    assert (1 - high) ** spans["tokens"].sum() == pytest.approx(0.025, rel=1e-2)


def test_holm():
    assert holm([0.04, None, 0.012, 0.016, 0.03]) == [False, False, True, True, False]


def test_twenty_unchanged_domains_are_seldom_flagged():
    rng, trials = np.random.default_rng(0), 200
    names = pl.Series("domain", np.repeat(np.arange(20), 30))
    columns = "document", "nll", "bytes", "reference_nll", "reference_bytes"
    nights = [by_domain(simulated(rng, 600).select(*columns, names)) for _ in range(trials)]
    assert sum(any(d["p_value"] < 0.05 for d in night) for night in nights) > 0.5 * trials
    assert sum(any(d["is_flagged"] for d in night) for night in nights) <= 0.07 * trials
