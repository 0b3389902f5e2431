"""Gates that stop at a verdict, or that meet documents again, on real tiny models."""

import pytest
import torch
from polars.testing import assert_frame_equal

import ray_eval
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.spec.job_file import make_job
from ray_eval.stats import sampling
from ray_eval.stopping import verdict
from ray_eval.store.schemas import COMPARISON_TABLES
from tests.support import tiny, two_models
from tests.support.corpora import write_jsonl
from tests.support.sampled import records

RECORDS = [record | {"text": f"{record['text']}{n}"} for n, record in enumerate(records(600))]
TOKENS = sum(len(record["text"]) for record in RECORDS)
NUDGES = {"base": 0, "near": 0.0005, "middling": 0.01, "far": 0.1}


def model(name):
    return two_models.nudged(tiny.model("llama", num_hidden_layers=1), NUDGES[name])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name in NUDGES:
        model(name).save_pretrained(folder / name)
        tiny.byte_tokenizer("eos").save_pretrained(folder / name)
    return {name: {"source": folder / name, "name": name} for name in NUDGES}


@pytest.fixture
def job(tmp_path, models, monkeypatch):
    monkeypatch.setattr(sampling, "FIRST_ROUND", 80)
    monkeypatch.setattr(verdict, "RARE", 0.05)  # which such a first round meets

    def make(*names, some=RECORDS, corpus=(), out="out", **gate):
        source = write_jsonl(tmp_path / "c.jsonl", some)
        return {
            "models": [models[name] for name in names],
            "gate": {"reference": models["base"], "early_stop": True} | gate,
            "corpora": {"source": source, "domain_field": "kind", **dict(corpus)},
            **{"engine": "torch", "device": "cpu", "executor": "local", "threads": 1},
            "out": tmp_path / out,
        }

    return make


def gated(job, **how):
    """The rows by candidate, and the tokens that were scored."""
    rows = {row["candidate"]: row for row in ray_eval.gate(job, **how).drop("run_id").to_dicts()}
    return rows, ray_eval.open(job["out"]).runs.sort("started_at").collect()["tokens"][-1]


@torch.no_grad()
def test_each_candidate_ends_by_itself_and_the_reference_with_the_last(job):
    texts, tokenizer = [record["text"] for record in RECORDS], tiny.byte_tokenizer("eos")
    true = two_models.token_rows(model("base"), model("middling"), texts, tokenizer)
    limits = {"max_kld": true["kld"].mean() * 1.1, "max_ppl_ratio": None}
    rows, scored = gated(made := job("near", "middling", "far", **limits))
    assert [rows[name]["verdict"] for name in rows] == ["pass", "pass", "fail"]
    near, middling, far = (row["tokens"] for row in rows.values())
    assert near == far < 0.2 * TOKENS < middling < TOKENS
    assert scored == near + far + 2 * middling
    row = rows["middling"]
    assert row["share_scored"] == middling / TOKENS
    assert row["kld_low"] < true["kld"].mean() < row["kld_high"]
    assert [(one["rank"], one["tied_with"]) for one in rows.values()] == [(1, []), (2, []), (3, [])]
    results = ray_eval.open(made["out"]).results.collect()
    assert dict(results["model", "tokens"].rows())["base"] == middling
    assert gated(made) == (rows, 0)

    # On to the whole, where a limit that is met exactly leads by itself.
    limits["max_kld"] = true["kld"].mean()
    rows, scored = gated(job("middling", **limits))
    assert (rows["middling"]["verdict"], rows["middling"]["share_scored"]) == ("inconclusive", 1)
    assert scored == 2 * (TOKENS - middling)
    two_models.check_means(rows["middling"], true)


def test_a_later_candidate_and_other_limits_reuse_what_is_stored(job):
    (row,) = gated(job("near"))[0].values()
    assert dry_run(make_job(job("far")))[0]["tokens_at_least"] <= row["tokens"]
    assert gated(job("far"))[1] == row["tokens"]
    rows, scored = gated(job("near", max_kld=1e-9))
    assert (rows["near"]["verdict"], scored) == ("fail", 0)
    assert gated(job("near"), rescore=True)[1] == 2 * row["tokens"]


def test_a_whole_comparison_that_is_stored_is_the_answer(job):
    whole, _ = gated(job("near", early_stop=False))
    assert gated(job("near")) == (whole, 0)
    rows, _ = gated(made := job("far"))
    results = ray_eval.open(made["out"]).latest.collect()
    controls = {row["model"]: row["control_ids"] for row in results.to_dicts()}
    assert controls == {"base": None, "near": None, "far": [whole["near"]["reference_id"]]}
    assert rows["far"]["share_scored"] < 0.2
    assert rows["far"]["reference_ppl"] == pytest.approx(whole["near"]["reference_ppl"])


def test_limits_on_domains_a_noise_floor_and_a_precision(job):
    made = job("near", domains={"*": {"max_kld": 0.05}}, noise_floor=True)
    rows, _ = gated(made)
    assert (rows["near"]["verdict"], rows["base"]["verdict"]) == ("pass", None)
    assert rows["base"]["tokens"] == rows["near"]["tokens"] < TOKENS / 2
    domains = ray_eval.open(made["out"]).comparison_domains.collect()
    assert domains["documents"].min() > 40

    rows, _ = gated(made := job("near", corpus={"precision": 0.05}, early_stop=False, out="other"))
    for row in ray_eval.open(made["out"]).results.collect().to_dicts():
        assert 1 < row["ppl_corpus_high"] / row["ppl"] <= 1.05


@pytest.mark.parametrize("how", [{}, {"corpus": {"precision": 0.5}, "early_stop": False}])
def test_a_sample_passes_only_once_it_would_meet_rare_damage_and_says_so(job, monkeypatch, how):
    """Six of 600 documents are all missed 45% of the time at first, then 18%, then 1.6%."""
    monkeypatch.setattr(verdict, "RARE", 0.01)
    (row,) = gated(job("near", **how))[0].values()
    assert row["verdict"] == "pass"
    assert row["documents"] == pytest.approx(300, abs=40)
    assert "guards against gross damage in 1.0% of the documents" in row["notes"][-1]


def test_a_precision_alone_guards_each_limited_domain(job):
    """5% of the small domain is one document, which a pass must be all but sure to meet."""
    some = [record | {"kind": "web" if n >= 20 else "code"} for n, record in enumerate(RECORDS)]
    how = {"corpus": {"precision": 0.5}, "early_stop": False, "domains": {"*": {"max_kld": 0.05}}}
    made = job("near", some=some, **how)
    (row,) = gated(made)[0].values()
    assert (row["verdict"], row["share_scored"] < 0.5) == ("pass", True)
    code = ray_eval.open(made["out"]).comparison_domains.filter(domain="code").collect()
    assert code["documents"].item() == 20


def test_a_gate_on_a_grown_corpus_scores_the_new_documents_alone(job):
    gated(job("middling", some=RECORDS[:50], early_stop=False))
    made = job("middling", some=RECORDS[:60][::-1], early_stop=False)
    rows, scored = gated(made)
    assert scored == 2 * sum(len(record["text"]) for record in RECORDS[50:60])
    ray_eval.gate(made | {"out": (fresh := made["out"].parent / "fresh")})
    for name in COMPARISON_TABLES.keys() - {"worst_tokens"}:
        own = {"comparison_id": rows["middling"]["comparison_id"]}
        both = (getattr(ray_eval.open(out), name).filter(**own) for out in (made["out"], fresh))
        tables = (one.drop("run_id", "created_at", strict=False).collect() for one in both)
        assert_frame_equal(*tables, rel_tol=1e-4, abs_tol=1e-5)


@pytest.mark.parametrize("broken", ["base", "far"])
def test_a_model_that_fails_leaves_no_verdict(job, tmp_path, broken):
    ruined = model(broken)
    ruined.lm_head.weight.data *= torch.nan
    ruined.save_pretrained(tmp_path / "ruined")
    tiny.byte_tokenizer("eos").save_pretrained(tmp_path / "ruined")
    made, source = job("near", "far"), {"source": tmp_path / "ruined", "name": broken}
    made["gate" if broken == "base" else "models"]["reference" if broken == "base" else 1] = source
    with pytest.raises(ray_eval.EvaluationError, match=f"^{broken} on c.jsonl") as failed:
        ray_eval.gate(made)
    assert failed.value.results["candidate"].to_list() == ["near"] * (broken == "far")
