"""Every kind of corpus, whole, grown and sampled, through every way of running a job.

Each job has all four kinds. Its documents are held against plain Transformers loops, and `plan`
against what is then scored.
"""

import json
import os
import signal

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import ray_eval
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.spec.job_file import make_job
from ray_eval.steps.scorer import Scorer
from ray_eval.stopping import verdict
from tests.support import kinds, processes, runs

# A first round draws about 460 documents, so only a larger corpus gives a sample.
DOCUMENTS = {"whole": 60, "grown": 60, "precision": 800}
BEFORE_GROWING = 40
OF_THE_RUN = "created_at", "listed_at", "worker_seconds", "hardware", "^.*source$", "tokenizer"
LONG = pytest.mark.long


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return kinds.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def expected():
    return {kind: kinds.expected(kind, max(DOCUMENTS.values())) for kind in kinds.KINDS}


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    """A gate's first round meets damage in 1% of the documents, and so is its last."""
    monkeypatch.setattr(verdict, "RARE", 0.01)


def corpora(folder, extent):
    keys = {"precision": 0.1} if extent == "precision" else {}
    return kinds.write_corpora(folder, DOCUMENTS[extent], **keys)


@pytest.fixture
def job(tmp_path, models, command, executor, extent):
    """For a grown corpus, its first documents are in the store already."""
    job = {"models": [models["near"]], "out": str(tmp_path / "out"), "executor": "local"}
    job |= {"engine": "torch", "device": "cpu", "threads": 1}
    job |= {"gate": {"reference": models["base"]}} if command == "gate" else {}
    if extent == "grown":
        ray_eval.run(job | {"corpora": kinds.write_corpora(tmp_path, BEFORE_GROWING)})
    return job | {"corpora": corpora(tmp_path, extent), "executor": executor}


def planned(job):
    """Returns the tokens that it scores at the least and at the most, and those that it feeds."""
    rows = pl.DataFrame(dry_run(make_job(job | {"executor": "local"})))
    return rows.select("tokens_at_least", "tokens_to_score", "tokens_fed").sum().row(0)


def tokens_by_run(job):
    return ray_eval.open(job["out"]).runs.sort("started_at").collect()["tokens"].to_list()


def check_results(out, results, expected, extent):
    assert set(results["corpus"]) == set(kinds.KINDS)
    for row in results.iter_rows(named=True):
        true = {name: one[: DOCUMENTS[extent]] for name, one in expected[row["corpus"]].items()}
        name = row["model"].partition("/")[0]
        losses = true[name]
        stored = ray_eval.open(out).documents.filter(evaluation_id=row["evaluation_id"]).collect()
        assert stored["tokens"].to_list() == true["tokens"][stored["document"]].tolist()
        assert stored["nll"].to_numpy() == pytest.approx(losses[stored["document"]], rel=1e-5)
        ppl = np.exp(losses.sum() / true["tokens"].sum())
        if row["corpus"] == "chat":
            emitted = true[f"scored {name}"]
            assert stored["emitted_nll"].to_numpy() == pytest.approx(
                emitted[stored["document"]], rel=1e-5
            )
            loss = emitted.sum() / true["scored"].sum()
            assert row["emitted_loss_low"] < loss < row["emitted_loss_high"]
        if extent == "precision":
            assert row["share_scored"] < 1
            assert row["ppl_corpus_low"] < ppl < row["ppl_corpus_high"] < 1.1 * row["ppl"]
        else:
            assert (len(stored), row["ppl"]) == (DOCUMENTS[extent], pytest.approx(ppl, rel=1e-5))


def check_job(job, results, expected, extent):
    """Also holds its rows against those of a fresh run that nothing disturbed."""
    check_results(job["out"], results, expected, extent)
    fresh = job | {"out": f"{job['out']}-fresh", "executor": "local"}
    both = [rows.drop(OF_THE_RUN) for rows in (results, ray_eval.run(fresh))]
    assert_frame_equal(*both, rel_tol=1e-4)
    if "gate" not in job:
        return
    comparisons = ray_eval.gate(job)
    both = [rows.drop("run_id", "created_at") for rows in (comparisons, ray_eval.gate(fresh))]
    assert_frame_equal(*both, rel_tol=1e-2, abs_tol=1e-6)
    documents = ray_eval.open(job["out"]).comparison_documents.collect()
    for key, kind in comparisons["comparison_id", "corpus"].rows():
        own = documents.filter(comparison_id=key)
        true = expected[kind]["kld"][own["document"]]
        assert (own["kld"] * own["tokens"]).to_numpy() == pytest.approx(true, rel=1e-2, abs=1e-5)


def new_tokens(results, expected, extent):
    """Returns the tokens of these results that no earlier run had scored."""
    known = sum(expected[kind]["scored"][:BEFORE_GROWING].sum() for kind in results["corpus"])
    scored = results["emitted_tokens"].fill_null(results["tokens"])
    return scored.sum() - (known if extent == "grown" else 0)


@pytest.mark.parametrize("extent", DOCUMENTS)
@pytest.mark.parametrize("command", ["run", "gate"])
@pytest.mark.parametrize("executor", ["local"])
def test_a_job_that_is_interrupted_again_and_again(job, expected, extent, monkeypatch):
    def score_four(scorer, assignment, shard, *more):
        if len(shards) == 4 * attempt:
            raise KeyboardInterrupt
        score(scorer, assignment, shard, *more)
        shards.append(shard)

    score, shards, results, attempt = Scorer.score, [], None, 0
    with runs.using(shard_tokens=3000 if extent == "precision" else 250):
        least, most, fed = planned(job)
        with monkeypatch.context() as patch:
            patch.setattr(Scorer, "score", score_four)
            while results is None:
                attempt += 1
                left = planned(job)[0]
                assert left == least - sum(shard.targets for shard in shards)
                try:
                    results = ray_eval.run(job)
                except KeyboardInterrupt:
                    continue
        assert attempt > 1
        assert planned(job) == (0, 0, 0)
    assert sum(shard.targets for shard in shards) == least == new_tokens(results, expected, extent)
    if extent == "precision":
        assert most == sum(expected[kind]["scored"].sum() for kind in results["corpus"])
    else:
        assert (most, fed) == (least, sum(shard.fed for shard in shards))
    check_job(job, results, expected, extent)


@pytest.mark.parametrize(
    ("command", "extent"),
    [
        ("gate", "precision"),
        pytest.param("gate", "whole", marks=LONG),
        pytest.param("gate", "grown", marks=LONG),
        *(pytest.param("run", extent, marks=LONG) for extent in DOCUMENTS),
    ],
)
@pytest.mark.parametrize("executor", ["ray"])
def test_a_job_on_ray(job, expected, extent):
    least, _, _ = planned(job)
    results = ray_eval.run(job)
    assert tokens_by_run(job)[-1] == least == new_tokens(results, expected, extent)
    check_job(job, results, expected, extent)


@LONG
@pytest.mark.parametrize("extent", DOCUMENTS)
@pytest.mark.parametrize("command", ["run", "gate"])
@pytest.mark.parametrize("executor", ["local", "ray"])
def test_a_job_that_is_killed(job, expected, extent, tmp_path):
    def sets_of_sums():
        return len(list(tmp_path.glob("out/sums/*/*/index.parquet")))

    (tmp_path / "job.yaml").write_text(json.dumps(job))
    before, whole = sets_of_sums(), planned(job)[0]
    with processes.command("run", "job.yaml", cwd=tmp_path) as run:
        processes.wait_until(lambda: run.family() and sets_of_sums() > before)
        os.kill(run.process.pid, signal.SIGKILL)
    assert (run.status, run.survivors) == (-signal.SIGKILL, [])
    left = planned(job)[0]
    results = ray_eval.run(job)
    assert tokens_by_run(job)[-1] == left < whole
    check_job(job, results, expected, extent)


@pytest.mark.parametrize("extent", DOCUMENTS)
def test_the_evaluator(tmp_path, models, expected, extent):
    def evaluator(corpora):
        return ray_eval.Evaluator(corpora, kinds.tokenizer(), out=tmp_path / "out", series="near")

    if extent == "grown":
        evaluator(kinds.write_corpora(tmp_path, BEFORE_GROWING))(kinds.model("near"), step=0)
    results = evaluator(corpora(tmp_path, extent))(kinds.model("near"), step=1)
    check_results(tmp_path / "out", results, expected, extent)

    job = {"models": models["near"], "corpora": corpora(tmp_path, extent), "engine": "torch"}
    fresh = ray_eval.run(job | {"out": tmp_path / "fresh", "device": "cpu", "executor": "local"})
    same = "documents", "tokens", "bytes", "tokens_fed", "ppl", "bpb_high", "acc", "share_scored"
    assert_frame_equal(results.select(same), fresh.select(same), rel_tol=1e-5)
