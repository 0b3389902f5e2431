"""The stopping rules on seeded corpora whose true values are known."""

import math

import numpy as np
import polars as pl
import pytest
from scipy import stats

import ray_eval
from benchmarks.replay import Documents, to_precision, to_verdict, whole_verdict
from ray_eval.measures.divergence.verdicts import judge_spans
from ray_eval.stats.estimation import Sample
from ray_eval.stats.sampling import random_keys

COUNT = 4000


def corpus(seed=0, is_named=False):
    """Heavy-tailed lengths, an earlier model's losses, this one's, and which 1% is hard."""
    draw = np.random.default_rng(seed)
    tokens = np.ceil(draw.lognormal(4, 1.2, COUNT)).astype(int)
    earlier = draw.normal(3, 0.3, COUNT) * tokens + draw.normal(0, 2, COUNT) * tokens**0.5
    nll = 0.98 * earlier + draw.normal(0, 0.3, COUNT) * tokens**0.5
    is_hard = np.arange(COUNT) % 100 == 0
    return Documents(tokens, 4 * tokens, is_hard * int(is_named)), earlier, nll, is_hard


def test_places_are_uniform_and_copies_have_their_own():
    places = random_keys(np.repeat(np.arange(50, dtype=np.uint64), 100), 0)
    assert stats.kstest(places, "uniform").pvalue > 0.01
    assert len(set(places)) == len(places)


def test_a_ratio_estimate_by_hand():
    """Four of eight documents of one length: the mean, and Cochran's variance times n / (n − 1)."""
    nll, is_drawn = np.array([10.0, 12, 14, 20, 0, 0, 0, 0]), np.arange(8) < 4
    alike = np.full(8, 0.5), np.full(8, 5), np.zeros(8, int), np.zeros((8, 0))
    total = Sample(nll, is_drawn, *alike).total
    assert total.value == pytest.approx(8 * 14)
    assert total.variances.sum() == pytest.approx(8**2 * 0.5 * nll[:4].var(ddof=1) / 4 * 4 / 3)


@pytest.mark.parametrize("orders", [150, pytest.param(2000, marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("control", "hard", "precision", "most"),
    [
        (None, None, 0.03, 0.8),
        ("related", None, 0.005, 0.25),
        ("wild", None, 0.03, 0.8),
        (None, "unnamed", 0.3, 1),
        ("related", "unnamed", 0.2, 1),
        ("related", "named", 0.05, 1),
        (None, "by domain", 0.05, 1),
    ],
)
def test_coverage(control, hard, precision, most, orders):
    documents, earlier, nll, is_hard = corpus(is_named=hard in ("named", "by domain"))
    wild = np.random.default_rng(1).pareto(0.8, COUNT)
    controls = {None: [], "related": [earlier], "wild": [wild]}[control]
    known = documents, nll * (1 + 9 * is_hard * bool(hard)), controls, precision
    found = [to_precision(*known, seed, hard == "by domain") for seed in range(orders)]
    holds, is_near, share, _ = np.mean(found, 0)
    assert min(holds, is_near) >= 0.94
    assert share < most


def harmed(seed, harm):
    """The corpus with a candidate that has this harm per token, by each of a gate's measures."""
    documents, earlier, *_ = corpus(seed)
    counts = dict.fromkeys(["tokens", "bytes", "reference_bytes"], documents.tokens)
    sums = harm * documents.tokens
    losses = {"nll": earlier + sums, "reference_nll": earlier, "kld": sums, "flips": sums}
    return documents, pl.DataFrame(counts | losses).with_columns(
        document=np.arange(COUNT), dp_squared=0
    )


def skewed_harm(seed, rare_harm):
    draw = np.random.default_rng([seed, 1])
    return draw.gamma(4, 0.01 / 4, COUNT) * (1 + rare_harm * (draw.random(COUNT) < 0.01))


def test_a_whole_gate_seldom_passes_at_a_limit_where_few_documents_carry_the_harm():
    limits = {"max_kld": 0.013, "max_ppl_ratio": math.exp(0.013), "min_top1_agreement": 0.987}
    gate = ray_eval.Gate(reference="r", **limits)
    passes = []
    for seed in range(400):
        checks = judge_spans(gate, harmed(seed, skewed_harm(seed, 30))[1]).checks
        passes.append([check.verdict == "pass" for check in checks])
    assert np.mean(passes, 0).max() <= 0.05


@pytest.mark.parametrize("corpora", [60, pytest.param(2000, marks=pytest.mark.long)])
@pytest.mark.parametrize("rare_harm", [0, pytest.param(30, marks=pytest.mark.long)])
def test_a_candidate_at_its_limit_seldom_passes_early(rare_harm, corpora):
    gate = ray_eval.Gate(reference="r", max_ppl_ratio=None, max_kld=0.01 * (1 + rare_harm / 100))
    passes = added = 0
    for seed in range(corpora):
        documents, spans = harmed(seed, skewed_harm(seed, rare_harm))
        if to_verdict(documents, spans, gate, seed)[0] == "pass":
            passes, added = passes + 1, added + (whole_verdict(spans, gate) != "pass")
    assert added <= 0.02 * corpora
    assert passes <= 0.05 * corpora


@pytest.mark.parametrize("orders", [60, pytest.param(2000, marks=pytest.mark.long)])
def test_gross_damage_in_one_document_of_500_seldom_passes_early(orders):
    gate = ray_eval.Gate(reference="r")
    documents, spans = harmed(0, 50.0 * (np.arange(COUNT) % 500 == 0))
    assert whole_verdict(spans, gate) != "pass"
    verdicts = [to_verdict(documents, spans, gate, seed)[0] for seed in range(orders)]
    assert verdicts.count("pass") <= 0.05 * orders


def test_a_pass_takes_four_times_the_first_round_and_a_fail_only_that():
    documents = Documents(*np.full((2, 50_000), 10), np.zeros(50_000, int))
    counts = dict.fromkeys(["tokens", "bytes", "reference_bytes"], documents.tokens)
    same = pl.DataFrame(counts).with_columns(
        document=np.arange(50_000), nll=30.0, reference_nll=30.0, kld=0.0, flips=0, dp_squared=0
    )
    for spans, verdict, drawn in (same, "pass", 1840), (same.with_columns(kld=5.0), "fail", 460):
        found = to_verdict(documents, spans, ray_eval.Gate(reference="r"), 0)
        assert found == (verdict, pytest.approx(drawn / 50_000, rel=0.1))
