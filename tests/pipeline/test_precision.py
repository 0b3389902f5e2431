"""Jobs that stop at a precision, on models whose loss has a closed form."""

import math

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.spec.job_file import make_job
from tests.support.engines import Formula, scrambled_loss
from tests.support.pages import written
from tests.support.sampled import Bench, loss, records, true_ppl

RECORDS = records(3000)
TOKENS = sum(len(record["text"]) for record in RECORDS)


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, RECORDS)


def check_bounds(row, true, precision):
    assert row["ppl_low"] < row["ppl_corpus_low"] < true < row["ppl_corpus_high"] < row["ppl_high"]
    assert row["ppl_corpus_high"] / row["ppl"] <= 1 + precision


def drawn(bench, row):
    return {bench.records[number]["text"] for number in bench.table("samples", row)["document"]}


def test_from_a_sample_to_a_finer_one_and_to_the_whole(bench):
    rough = bench.run(precision=0.08)
    assert rough["tokens"] == bench.scored == round(rough["share_scored"] * TOKENS) < TOKENS / 4
    check_bounds(rough, true_ppl(RECORDS), 0.08)
    texts = (RECORDS[n]["text"] for n in bench.table("documents", rough)["document"])
    assert rough["nll"] == pytest.approx(loss(list("".join(texts).encode())).sum())
    assert rough["bpb"] == pytest.approx(math.log2(rough["ppl"]))  # a token is a byte

    fine = bench.run(precision=0.025)
    assert 0 < bench.scored <= fine["tokens"] - rough["tokens"]
    check_bounds(fine, true_ppl(RECORDS), 0.025)
    fresh = Bench(bench.folder / "fresh", RECORDS).run(precision=0.025)
    assert fine["evaluation_id"] == fresh["evaluation_id"]
    for name in "tokens", "ppl", "ppl_corpus_low", "bpb_high":
        assert fine[name] == pytest.approx(fresh[name], rel=1e-9)

    whole = bench.run()
    assert bench.scored <= TOKENS - fine["tokens"]
    assert whole["ppl"] == whole["ppl_corpus_low"] == pytest.approx(true_ppl(RECORDS))
    assert (whole["share_scored"], whole["sample_of"]) == (1, None)
    assert whole["evaluation_id"] == fine["sample_of"] != fine["evaluation_id"]
    # Both intervals are about the source, and a sample's also has the error from sampling.
    widths = [row["ppl_high"] / row["ppl_low"] for row in (rough, fine, whole)]
    assert widths == sorted(widths, reverse=True)
    assert bench.table("changes").is_empty()
    assert bench.table("latest")["evaluation_id"].to_list() == [whole["evaluation_id"]]
    assert bench.run(precision=0.05) == whole


def test_the_order_goes_by_the_seed_and_the_text_alone(bench):
    first = drawn(bench, bench.run(precision=0.2))
    assert drawn(bench, bench.run("n", 1.5, tokenizer="none", precision=0.2)) == first
    assert len(drawn(bench, bench.run(precision=0.2, seed=1)) & first) < len(first) / 3
    bench.records = (RECORDS + records(150, seed=1))[::-1]
    grown = drawn(bench, bench.run(precision=0.2))
    assert len(grown & first) > 0.9 * len(first)
    assert bench.scored < 0.01 * TOKENS


def test_each_domain_gets_the_tokens_that_it_needs(bench):
    row = bench.run(precision_per_domain=0.08)
    domains = {one["domain"]: one for one in bench.table("domains", row).to_dicts()}
    for name, domain in domains.items():
        check_bounds(domain, true_ppl(RECORDS, kind=name), 0.08)
    assert domains["common"]["share_scored"] < 0.25 < 0.6 < domains["rare"]["share_scored"]
    check_bounds(row, true_ppl(RECORDS), 0.08)
    assert row["macro_ppl"] == pytest.approx(np.mean([one["ppl"] for one in domains.values()]))


def test_a_relative_saves_tokens_and_a_stranger_costs_no_truth(bench):
    alone = Bench(bench.folder / "alone", RECORDS).run("s-2", 1.05, precision=0.025)
    stranger = bench.run("stranger", 3, engine=Formula(scrambled_loss))
    misled = bench.run("other", 1.05, precision=0.025)
    assert misled["control_ids"] == [stranger["evaluation_id"]]
    assert misled["share_scored"] == pytest.approx(alone["share_scored"], abs=0.1)
    check_bounds(misled, true_ppl(RECORDS, 1.05), 0.025)

    earlier = bench.run("s-1", model={"series": "s", "step": 1})
    bench.run("later stranger", 4, engine=Formula(scrambled_loss))
    helped = bench.run("s-2", 1.051, model={"series": "s", "step": 2}, precision=0.01)
    assert helped["control_ids"] == [earlier["evaluation_id"]]
    # In a series, each of the two domains has a first round of its own.
    assert helped["share_scored"] < 0.3 < 0.4 < alone["share_scored"]
    check_bounds(helped, true_ppl(RECORDS, 1.051), 0.002)
    assert helped["ppl_low"] < earlier["ppl_low"] * helped["ppl"] / earlier["ppl"] * 1.002


def test_a_relative_on_the_earlier_text_still_helps(bench):
    earlier = bench.run("s-1")
    bench.records = [*RECORDS, {"text": "z" * 14, "kind": "common"}, *records(3, seed=1)]
    row = bench.run("s-2", 1.05, precision=0.025)
    assert row["control_ids"] == [earlier["evaluation_id"]]
    assert row["share_scored"] < 0.2
    assert bench.table("samples", row)["document"][-4:].to_list() == [3000, 3001, 3002, 3003]
    check_bounds(row, true_ppl(bench.records, 1.05), 0.025)
    bench.records = records(3000, seed=2)
    assert bench.run("s-2", 1.05, precision=0.2)["control_ids"] == []


def test_samples_and_wholes_are_compared_paired_ranked_and_marked(bench):
    bench.run("s-1", model={"series": "s", "step": 1})
    bench.run("s-2", 1.01, model={"series": "s", "step": 2}, precision_per_domain=0.01)
    bench.run("s-3", 1.02, model={"series": "s", "step": 3}, precision=0.01, seed=1)
    bench.run("twin", 1.000001, precision=0.01)
    for a, b, scales in ("s-1", "s-2", (1, 1.01)), ("s-2", "s-3", (1.01, 1.02)):
        (row,) = ray_eval.compare(a, b, bench.out).to_dicts()
        true = true_ppl(RECORDS, scales[1]) / true_ppl(RECORDS, scales[0])
        assert true - 0.003 < row["ppl_ratio_low"] < true < row["ppl_ratio_high"] < true + 0.003
        assert row["share_scored"] == pytest.approx(row["tokens"] / TOKENS)
        assert row["reference_ppl"] == pytest.approx(true_ppl(RECORDS, scales[0]), rel=1e-3)
    changes = bench.table("changes").filter("is_overall", against="previous")
    assert changes.select("is_regression", pl.col("share_scored") < 1).rows() == [(True, True)] * 2

    board = bench.table("leaderboard")
    assert board["model"].to_list() == ["s-1", "twin", "s-2", "s-3"]
    assert board["rank"].to_list()[2:] == [3, 4]
    assert (board["share_scored"] < 1).to_list() == [False, True, True, True]
    mark = f"{board['share_scored'][2]:.1%} sample"
    for command in ["show"], ["compare", "s-1", "s-2"]:
        assert mark in CliRunner().invoke(app, [*command, "--out", str(bench.out)]).stdout
    newest = f"has {board['bpb'][3]:.4f} ({board['share_scored'][3]:.1%} sample)"
    assert newest in written(bench.out).read_text()
    assert "% sample)" in (bench.out / "summary.md").read_text()


def test_luck_of_the_draw_does_not_rank_one_model_above_its_twin(bench):
    for seed in range(3):
        bench.run(f"twin {seed}", 1 + seed * 1e-9, precision=0.1, seed=seed)
    board = bench.table("leaderboard")
    assert board["bpb"].max() - board["bpb"].min() > 0.005
    assert board["rank"].to_list() == [1, 1, 1]


def test_a_small_corpus_is_scored_whole(bench):
    bench.records = RECORDS[:100]
    row = bench.run(precision=0.5)
    assert (row["share_scored"], row["ppl"]) == (1, pytest.approx(true_ppl(bench.records)))


def test_a_rescoring_draws_the_same_documents_and_scores_them_all(bench):
    before = bench.run(precision=0.04)
    after = bench.run(precision=0.04, rescore=True, engine=Formula(lambda ids: loss(ids[1:]) + 1))
    assert bench.scored == pytest.approx(before["tokens"], rel=0.01)  # less a few repeated texts
    assert after["ppl"] == pytest.approx(before["ppl"] * math.e)


def test_a_plan_gives_the_least_and_the_most(bench):
    (planned,) = dry_run(make_job(bench.job(precision=0.2)))
    row = bench.run(precision=0.2)
    assert (planned["tokens_at_least"], planned["tokens_to_score"]) == (row["tokens"], TOKENS)
    assert planned["evaluation_id"] == row["evaluation_id"]


def test_a_model_that_fails_in_a_round_is_named(bench):
    with pytest.raises(ray_eval.EvaluationError, match=r"^m on c.jsonl .* is nan"):
        bench.run(precision=0.1, engine=Formula(lambda ids: ids[1:] * math.nan))
    assert bench.table("outcomes")["outcome"].to_list() == ["failed"]


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"precision": 1}, "For 1%, give 0.01"),
        ({"precision_per_domain": 0.1, "domain_field": None}, "needs domains"),
        ({"job": {"protocols": "packed"}}, "packed joins documents"),
        ({"job": {"protocols": {"max_windows": 3}}}, "max_windows"),
        ({"job": {"confidence": True}}, "cannot estimate confidence"),
        ({"job": {"baselines": True}}, "cannot estimate baselines"),
    ],
)
def test_what_cannot_be_sampled_is_refused(bench, keys, told):
    with pytest.raises(ray_eval.InputError, match=told):
        bench.run(**{"precision": 0.1} | keys)
