"""A reference's states through the store to a candidate, on the torch engine."""

import copy
from itertools import combinations

import numpy as np
import polars as pl
import pytest
import torch

import ray_eval
from ray_eval import EvaluationError
from ray_eval.executors import in_process
from ray_eval.measures.divergence.measure import Divergence
from ray_eval.steps import workloads
from ray_eval.steps.scorer import Scorer
from tests.support import runs, tiny, two_models
from tests.support.architectures import ARCHITECTURES
from tests.support.corpora import letters
from tests.support.faults import Script
from tests.support.two_models import check_means, nudged

TEXTS = [letters(length) for length in range(40, 100, 3)]
RECORDS = [{"text": text, "kind": "ab"[n % 2]} for n, text in enumerate(TEXTS)]
TOKENIZER = tiny.byte_tokenizer("eos")


@pytest.fixture
def job(tmp_path):
    return runs.job_in(tmp_path, RECORDS, context=tiny.LIMIT, domain_field="kind")


@pytest.fixture
def saved(tmp_path_factory):
    def saved(model):
        model.save_pretrained(folder := tmp_path_factory.mktemp("model"))
        TOKENIZER.save_pretrained(folder)
        return folder

    return saved


@pytest.fixture
def compared(job, saved):
    def compared(p, q):
        return runs.compared(job, saved(p), saved(q)), two_models.token_rows(p, q, TEXTS, TOKENIZER)

    return compared


def states_in(job):
    return {file: file.stat().st_mtime_ns for file in sorted(job["out"].rglob("*.states"))}


def test_every_table_matches_a_plain_loop(compared):
    p = tiny.model("llama", vocab_size=5000, initializer_range=1.0)
    tables, tokens = compared(p, nudged(copy.deepcopy(p)))
    row = tables["row"]
    check_means(row, tokens)
    for number, document in enumerate(tables["comparison_documents"].to_dicts()):
        check_means(document, tokens.filter(document=number))
    for parity, domain in enumerate(tables["comparison_domains"].to_dicts()):
        check_means(domain, tokens.filter(pl.col("document") % 2 == parity))
    positions = tables["comparison_positions"].to_dicts()
    assert [position["context_from"] for position in positions] == [1, 2, 4, 8, 16]
    for position in positions:
        ends = position["context_from"], position["context_to"]
        check_means(position, tokens.filter(pl.col("context").is_between(*ends, closed="left")))

    quantiles = [row[f"kld_{name}"] for name in ("median", "p99", "p999", "max")]
    assert quantiles == pytest.approx(np.quantile(tokens["kld"], [0.5, 0.99, 0.999, 1]), rel=1e-3)
    sure = tokens.filter("is_sure")
    assert row["confident_tokens"] == len(sure)
    assert 0 < row["confident_flip_rate"] == pytest.approx(1 - sure["agrees"].mean())

    placed = tokens.with_columns(position=pl.int_range(pl.len()).over("document"))
    # Documents that begin alike give the same distributions, which are listed once.
    contexts = pl.Series([TEXTS[d][:at] for d, at in placed.select("document", "position").rows()])
    distinct = placed.filter(contexts.is_first_distinct())
    assert len(distinct) < len(placed)
    worst = distinct.sort("kld", descending=True).head(5).to_dicts()
    for found, token in zip(tables["worst_tokens"].to_dicts(), worst, strict=False):
        text, at = TEXTS[token["document"]], token["position"]
        assert (found["text_before"], found["token"]) == (text[max(at - 24, 0) : at], text[at])


def test_the_start_of_every_document_is_one_worst_token(compared):
    q = tiny.model("llama")
    q.model.embed_tokens.weight.data[TOKENIZER.eos_token_id] *= -1
    tables, tokens = compared(tiny.model("llama"), q)
    (start,) = tables["worst_tokens"].filter(text_before="")["kld"]
    assert start == pytest.approx(tokens["kld"][0], rel=1e-3)


@pytest.mark.parametrize("architecture", ["gemma2", "granite", "phi", "gpt2"])
def test_the_stored_head_keeps_its_cap_scale_and_bias(compared, architecture):
    p = nudged(tiny.model(architecture, **ARCHITECTURES[architecture]), 0.1)
    tables, tokens = compared(p, tiny.model("llama"))
    check_means(tables["row"], tokens)


@pytest.mark.parametrize("sizes", [(258, 5000), (4100, 2050)])
def test_vocabularies_may_differ_by_padding(compared, sizes):
    tables, tokens = compared(*(tiny.model("llama", vocab_size=size) for size in sizes))
    check_means(tables["row"], tokens)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_against_itself_has_no_divergence_even_at_25_nats(job, saved, dtype):
    model = saved(tiny.model("llama", vocab_size=5000, initializer_range=1.0))
    row = runs.compared(job | {"dtype": dtype}, model, model)["row"]
    assert ray_eval.open(job["out"]).tokens.collect()["nll"].max() > 25
    assert (row["ppl_ratio"], row["top1_agreement"], row["rms_dp"]) == (1, 1, 0)
    assert row["kld_max"] < 1e-6


def test_windows_meet_their_own_states_when_scored_one_by_one(compared, monkeypatch):
    score = Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda *given: score(*given[:3], one_by_one=True))
    tables, tokens = compared(tiny.model("llama"), nudged(tiny.model("llama")))
    check_means(tables["row"], tokens)


def test_a_nan_fails_the_candidate_and_names_the_document(compared, job):
    q = tiny.model("llama")
    q.model.embed_tokens.weight.data[ord("a")] = torch.nan
    with pytest.raises(EvaluationError, match=r"of document '0' is nan"):
        compared(tiny.model("llama"), q)
    (reason,) = ray_eval.open(job["out"]).outcomes.filter(outcome="failed").collect()["reason"]
    assert "is nan" in reason


@pytest.mark.parametrize("damage", ["flipped", "cut", "longer", "swapped", "head"])
def test_a_damaged_reference_is_noticed_and_only_that_part_made_anew(job, saved, damage):
    p, q = tiny.model("llama"), nudged(tiny.model("llama"))
    runs.compared(job, reference := saved(p), reference)
    files = list(before := states_in(job))
    alike = (two for two in combinations(files, 2) if len({f.stat().st_size for f in two}) == 1)
    states, other = next(alike)
    file = next(job["out"].rglob("head")) if damage == "head" else states
    content = bytearray((other if damage == "swapped" else file).read_bytes())
    if damage in ("flipped", "head"):
        content[1000] ^= 1
    file.write_bytes({"cut": content[:2], "longer": content * 2}.get(damage, content))

    if damage not in ("cut", "longer"):  # which show in a listing
        with pytest.raises(EvaluationError, match="missing or damaged"):
            runs.compared(job, reference, saved(q))
    row = runs.compared(job, reference, saved(q))["row"]
    check_means(row, two_models.token_rows(p, q, TEXTS, TOKENIZER))
    assert len(states_in(job).items() - before.items()) == 1


def test_a_rescoring_makes_the_reference_anew_once_even_if_it_is_interrupted(job, saved):
    def interrupt_candidate(scorer, assignment, *rest):
        if type(assignment.measures[-1]) is Divergence:
            raise KeyboardInterrupt
        score(scorer, assignment, *rest)

    both, score = (saved(tiny.model("llama")), saved(nudged(tiny.model("llama")))), Scorer.score
    runs.compared(job, *both)
    first = states_in(job)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scorer, "score", interrupt_candidate)
        with pytest.raises(KeyboardInterrupt):
            runs.compared(job, *both, rescore=True)
    second = states_in(job)
    assert first.keys() == second.keys()
    assert not first.items() & second.items()
    runs.compared(job, *both, rescore=True)
    assert states_in(job) == second


def test_a_gate_that_rescores_keeps_a_results_confidence_and_the_new_states(job, saved):
    both = [saved(tiny.model("llama")), saved(nudged(tiny.model("llama")))]
    before = ray_eval.run(job | {"models": both, "confidence": True})
    runs.compared(job, *both, rescore=True)
    after = ray_eval.run(job | {"models": both})
    assert (after["created_at"] > before["created_at"]).all()
    assert after["entropy_ppl"].to_list() == pytest.approx(before["entropy_ppl"].to_list())
    states = states_in(job)
    runs.compared(job, both[0], saved(nudged(tiny.model("llama"), seed=2)))
    assert states_in(job) == states


def test_a_reference_whose_states_are_stored_is_not_loaded(job, saved, tmp_path, monkeypatch):
    reference, candidate = saved(tiny.model("llama")), saved(nudged(tiny.model("llama")))
    runs.compared(job, reference, reference)
    monkeypatch.setattr(in_process, "HEAD_START_SECONDS", 0)
    monkeypatch.setattr(workloads, "load_engine", script := Script(tmp_path / "log", is_real=True))
    runs.compared(job, reference, candidate)
    assert [load["model"] for load in script.events("load")] == [str(candidate)]
