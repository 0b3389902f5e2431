"""A result that a later fix could have changed never stands in for a job's, and all others do."""

import json
from dataclasses import replace

import polars as pl
import pytest

import ray_eval
from ray_eval.steps import evaluation, workloads
from ray_eval.steps.fixes import fixes_to_model
from ray_eval.store import store as stores
from ray_eval.store.opening import open_store
from tests.models.test_adapters import save_adapter
from tests.support import tasks, tiny, token_files
from tests.support.corpora import letters, write_jsonl
from tests.support.finding import find_checkpoint
from tests.support.stored import add_result

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ARC = "hf://datasets/allenai/ai2_arc@0123"


@pytest.mark.parametrize(
    ("protocol", "source", "options", "is_outdated"),
    [
        ("sliding", "/c.jsonl", {}, False),
        ("sliding", "/c.jsonl", {"exclude_ids": {"count": 1}, "encoding": "tokens_field"}, False),
        ("sliding", "/megatron.bin", {}, False),
        ("sliding", "/c.jsonl", {"messages_field": "messages"}, True),
        ("sliding", "/c.jsonl", {"prompt_field": "prompt", "completion_field": "completion"}, True),
        ("sliding", "/c.jsonl", {"tokens_field": "input_ids"}, True),
        ("gptq", "/val.bin", {"token_dtype": "uint16"}, True),
        ("task", ARC, {"task": "arc-easy", "shots": 5}, False),
        ("task", ARC, {"task": "arc-easy", "shots_from": "mine.csv"}, True),
        ("task", ARC, {"task": {"context": "{question} "}}, True),
        ("task", "hf://datasets/cais/mmlu@0123", {"task": "mmlu"}, False),
        ("task", "hf://datasets/cais/mmlu@0123", {"task": "mmlu", "shots": 4}, True),
        ("task", "/arc.jsonl", {"task": "arc-easy"}, True),
    ],
)
def test_what_a_row_shows(tmp_path, protocol, source, options, is_outdated):
    columns = {"protocol": protocol, "corpus_source": source, "corpus_options": json.dumps(options)}
    for number in 3, 4:
        add_result(tmp_path, "m", [1, 2], format=number, **columns)
    found = ray_eval.open(tmp_path).results.select("format", pl.col("outdated").is_not_null())
    assert dict(found.collect().rows()) == {3: is_outdated, 4: False}


def run_as_format_3(job):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluation, "fixes_to_model", lambda *_: {})
        patch.setattr(evaluation, "fixes_to_corpus", lambda *_: {})
        patch.setattr(stores, "FORMAT_VERSION", 3)
        results = ray_eval.run(job)
    (job["out"] / "store.json").write_text('{"format": 3}')
    return results


def test_what_only_a_jobs_files_show(tmp_path, monkeypatch):
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=True)
    for kind in "plain", "tokens":
        save_adapter(tmp_path / kind, base, kind)
    experts = {"no_rope_layers": [1, 0], "intermediate_size_mlp": 64, "num_local_experts": 2}
    tiny.save(tmp_path / "llama4", "llama4_text", **experts)
    ids = [[*letters(20, seed).encode(), 256] for seed in range(3)]
    corpora = [
        write_jsonl(tmp_path / "text.jsonl", [letters(20), letters(30)]),
        write_jsonl(tmp_path / "quiz.jsonl", tasks.quiz(3)),
        token_files.llm_c(tmp_path / "stream.bin", [token for own in ids for token in own]),
        token_files.megatron(tmp_path / "indexed.bin", ids),
    ]
    models = [{"source": tmp_path / name, "name": name} for name in ("plain", "tokens", "llama4")]
    for step in 0, 1:  # A fix to one step leaves the other alone.
        models[step] |= {"series": "tuned", "step": step}
    job = {"models": models, "corpora": corpora, "out": tmp_path / "out"}
    job |= {"engine": "torch", "executor": "local"}
    old = run_as_format_3(job)

    new = ray_eval.run(job)
    changed = set(
        new.filter(new["evaluation_id"] != old["evaluation_id"])["model", "corpus"].rows()
    )
    assert changed == {
        (model, corpus)
        for model, corpus in old["model", "corpus"].rows()
        if model == "tokens" or corpus != "text.jsonl"
    }
    tables = ray_eval.open(job["out"])
    assert set(tables.results.drop_nulls("outdated").collect()["model", "corpus"].rows()) == changed
    assert set(tables.latest.collect()["evaluation_id"]) == set(new["evaluation_id"])
    changes = tables.changes.collect()
    assert set(changes["model", "reference"].rows()) == {("tokens", "plain")}

    # Only a fix to a model leaves its documents' sums stale.
    is_shared = (pl.col("model") == "llama4") & (pl.col("protocol") == "task")
    stale = new.filter((pl.col("model") == "tokens") | is_shared)
    assert tables.runs.collect().sort("started_at")["tokens"][-1] == stale["tokens"].sum()

    monkeypatch.setattr(workloads, "load_engine", None)
    assert ray_eval.run(job)["evaluation_id"].equals(new["evaluation_id"])


@pytest.mark.parametrize(
    ("config", "engine", "protocol", "is_fixed"),
    [
        ({"model_type": "doge"}, "torch", "task", True),
        ({"model_type": "llama4"}, "vllm", "task", False),
        ({"model_type": "llama4"}, "torch", "sliding", False),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "torch", "task", True),
        ({}, "torch", "task", False),
    ],
)
def test_which_models_shared_prefixes_could_change(llama, config, engine, protocol, is_fixed):
    found = find_checkpoint(ray_eval.Model(source=llama, trust_remote_code=True))
    checkpoint = replace(found, config=found.config | config)
    assert bool(fixes_to_model(checkpoint, engine, protocol)) == is_fixed


def test_a_reference_whose_loading_was_fixed_does_not_keep_its_old_head(tmp_path):
    base = tiny.save(tmp_path / "base", "llama", tie_word_embeddings=True)
    save_adapter(tmp_path / "adapter", base, "tokens")
    job = {"models": {"source": tmp_path / "adapter", "name": "copy"}, "out": tmp_path / "out"}
    job |= {"gate": {"reference": tmp_path / "adapter"}, "engine": "torch", "executor": "local"}
    job["corpora"] = write_jsonl(tmp_path / "text.jsonl", [letters(30, n) for n in range(20)])
    run_as_format_3(job)
    (old,) = job["out"].glob("cache/references/*/head")
    run_as_format_3(job | {"gate": {"reference": base}, "out": tmp_path / "other"})
    (untrained,) = (tmp_path / "other").glob("cache/references/*/head")
    old.write_bytes(untrained.read_bytes())  # as it was before the fix

    assert ray_eval.gate(job)["kld"].item() == pytest.approx(0, abs=1e-6)


def test_a_migration_from_format_3_withdraws_only_a_pass_on_outdated_results(tmp_path):
    model = tiny.save(tmp_path / "model", "llama")
    texts = [letters(30, seed) for seed in range(20)]
    corpora = [
        write_jsonl(tmp_path / "text.jsonl", texts),
        write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "a", "completion": t} for t in texts]),
    ]
    job = {"models": {"source": model, "name": "copy"}, "gate": {"reference": model}}
    job |= {"corpora": corpora, "out": tmp_path / "out", "engine": "torch", "executor": "local"}
    run_as_format_3(job)
    stored = pl.read_parquet(tmp_path / "out/comparisons/**/*.parquet").sort("corpus")
    assert stored["verdict"].to_list() == ["pass", "pass"]
    for writes in False, True:
        open_store(str(job["out"]), writes=writes)
        read = ray_eval.open(job["out"]).comparisons.sort("corpus").collect()
        assert read["verdict"].to_list() == [None, "pass"]
        assert read.drop("verdict", "checks").equals(stored.drop("verdict", "checks"))
    assert ray_eval.gate(job)["verdict"].to_list() == ["pass", "pass"]
