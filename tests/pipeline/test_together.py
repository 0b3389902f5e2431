"""Where features meet: seeds, failures, rescoring, forgetting and a gate's reference."""

import shutil

import polars as pl
import pytest

import ray_eval
from ray_eval.measures.loss import Loss
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.spec.job_file import make_job
from ray_eval.stats import sampling
from ray_eval.steps import resolve
from ray_eval.store import store
from ray_eval.store.forgetting import forget
from ray_eval.store.opening import open_store
from tests.support import kinds, runs, tiny
from tests.support.corpora import write_jsonl
from tests.support.engines import Formula
from tests.support.sampled import Bench, loss, records


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path, records(1500))


@pytest.mark.parametrize("is_format_2", [False, True])
def test_a_seed_that_drew_nothing_keeps_no_result_from_a_sample(bench, is_format_2):
    with pytest.MonkeyPatch.context() as patch:
        if is_format_2:  # which left the seed in the corpus's fingerprint
            patch.setattr(resolve, "whole_of", lambda corpus, _: corpus)
        first = bench.run("step-1", model={"series": "s", "step": 1}, seed=1)
    assert bench.run("step-1", model={"series": "s", "step": 1}, seed=1) == first
    shutil.rmtree(bench.folder / "step-1")
    sample = bench.run("step-2", 2.0, model={"series": "s", "step": 2}, seed=1, precision=0.05)
    assert sample["share_scored"] < 1
    assert set(bench.table("changes").filter("is_regression")["reference"]) == {"step-1"}


def test_a_job_without_the_seed_changes_no_id_that_format_2_gave(bench):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resolve, "whole_of", lambda corpus, _: corpus)
        whole = bench.run(seed=1)
    bench.run("other", 1.5)
    assert bench.run(seed=1, precision=0.05) == whole


@pytest.mark.parametrize("corpus", [{}, {"precision": 0.05}], ids=["whole", "sample"])
def test_format_2s_full_results_and_samples_under_a_seed_are_one_series(bench, corpus):
    def step(number, scale, **keys):
        model = {"series": "s", "step": number}
        return bench.run(f"step-{number}", scale, model=model, seed=1, **keys)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 2)
        sample = step(2, 1.1, precision=0.05)
        patch.setattr(resolve, "whole_of", lambda corpus, _: corpus)
        whole = step(1, 1.0)
    assert (step(1, 1.0), step(2, 1.1, precision=0.05)) == (whole, sample)
    changes = bench.table("changes", step(3, 2.0, **corpus)).filter("is_regression", "is_overall")
    assert set(changes["against", "reference"].rows()) == {
        ("previous", "step-2"),
        ("best", "step-1"),
    }


@pytest.mark.parametrize("corpus", [{}, {"precision": 0.05}], ids=["whole", "sample"])
def test_a_failure_in_adding_up_fails_that_model_alone(bench, monkeypatch, corpus):
    def fail_once(measure, shards):
        calls.append(measure)
        return 1 / 0 if len(calls) == 1 else reduce(measure, shards)

    calls, reduce = [], Loss.reduce
    monkeypatch.setattr(Loss, "reduce", fail_once)
    job = bench.job("a", **corpus)
    job["models"] = [job["models"], bench.job("b", 2.0)["models"]]
    with (
        runs.using(Formula(lambda ids: loss(ids[1:])), 2000),
        pytest.raises(ray_eval.EvaluationError, match=r"^a on .* adding them failed") as failed,
    ):
        ray_eval.run(job)
    assert failed.value.results["model"].to_list() == ["b"]
    assert dict(bench.table("outcomes")["model", "outcome"].rows()) == {
        "a": "failed",
        "b": "scored",
    }
    bench.run("a", **corpus)
    assert bench.scored == 0


def test_a_rescoring_that_ends_whole_leaves_no_table_of_the_sample(bench):
    even = Formula(lambda ids: 0 * ids[1:] + 2.0)
    sample = bench.run(engine=even, precision=0.001)
    assert len(bench.table("samples")) == sample["documents"] < 1500
    whole = bench.run(precision=0.001, rescore=True)
    assert (whole["evaluation_id"], whole["share_scored"]) == (sample["evaluation_id"], 1)
    assert bench.table("samples").is_empty()
    assert bench.table("sample_groups").is_empty()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    far = tiny.save(folder / "far", "llama", kinds.tokenizer(), num_hidden_layers=1)
    return kinds.save_models(folder) | {"far": {"source": far, "name": "far"}}


@pytest.fixture
def gate(tmp_path, models):
    def gate(candidate, texts, protocol="sliding", **keys):
        """Returns the tokens that were scored, which `plan` must have foreseen."""
        job = {
            "models": models[candidate],
            "gate": {"reference": models["base"], **keys},
            "corpora": write_jsonl(tmp_path / "c.jsonl", texts),
            "protocols": protocol,
            **{"engine": "torch", "device": "cpu", "executor": "local", "out": tmp_path / "out"},
        }
        planned = pl.DataFrame(dry_run(make_job(job)))["tokens_at_least"].sum()
        ray_eval.gate(job)
        scored = ray_eval.open(job["out"]).runs.sort("started_at").collect()["tokens"][-1]
        assert scored == planned
        return scored

    return gate


def size(texts):
    return len("".join(texts))


def test_a_reference_scores_each_document_once_for_all_candidates(gate):
    texts = kinds.texts(30, 0)
    assert gate("near", texts[:20]) == 2 * size(texts[:20])
    assert gate("far", texts[::-1]) == size(texts[20:]) + size(texts)
    assert gate("near", texts) == size(texts[20:])
    assert gate("near", texts, noise_floor=True) == size(texts)


def test_each_rescoring_with_a_new_candidate_scores_the_reference_again(tmp_path, models):
    texts = kinds.texts(10, 0)
    job = runs.job_in(tmp_path, texts) | {"gate": {"reference": models["base"]}}
    for candidate in "near", "far":
        ray_eval.gate(job | {"models": models[candidate]}, rescore=True)
    assert ray_eval.open(job["out"]).runs.collect()["tokens"].to_list() == [2 * size(texts)] * 2


def test_a_forgotten_reference_leaves_no_head(gate, tmp_path):
    gate("near", kinds.texts(10, 0))
    assert list(tmp_path.glob("out/cache/references/*/head"))
    forget(open_store(str(tmp_path / "out"), writes=True), "base", dry_run=False)
    assert not list(tmp_path.glob("out/cache/references/*"))


def test_a_damaged_index_of_states_is_made_again(gate, tmp_path):
    gate("near", texts := kinds.texts(10, 0))
    (index,) = tmp_path.glob("out/cache/references/*/*/index.parquet")
    index.write_bytes(index.read_bytes()[:-9])
    assert gate("far", texts) == 2 * size(texts)


def test_a_sample_needs_no_states_beyond_those_of_a_whole_gate(gate, tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "FIRST_ROUND", 80)
    gate("near", texts := kinds.texts(300, 0))
    scored = gate("far", texts, early_stop=True)
    far = ray_eval.open(tmp_path / "out").results.filter(model="far").collect()
    assert scored == far["tokens"].item() < size(texts) / 2


@pytest.mark.parametrize("protocol", ["sliding", "packed"])
@pytest.mark.parametrize("forgotten", ["base", "near"])
def test_a_gate_after_one_side_is_forgotten(gate, tmp_path, protocol, forgotten):
    both = gate("near", texts := kinds.texts(30, 0), protocol)
    forget(open_store(str(tmp_path / "out")), forgotten, dry_run=False)
    # By document, the candidate has kept each token's distance from the reference.
    is_half = forgotten == "near" or protocol == "sliding"
    assert gate("near", texts, protocol) == (both / 2 if is_half else both)
