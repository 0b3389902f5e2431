"""Whole jobs on llama.cpp, against plain Transformers loops."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import ray_eval
from ray_eval.core.progress import Progress
from ray_eval.engines import catalog
from ray_eval.engines.llama_cpp import process
from ray_eval.pipeline.dry_run import dry_run
from ray_eval.spec.windows import RULES, TASK
from ray_eval.steps import workloads
from ray_eval.steps.engine_choice import choose_from_memory
from ray_eval.steps.resolve import resolve
from tests.support import gguf_models, reference, runs, tasks, tiny, two_models
from tests.support.corpora import letters, write_jsonl
from tests.support.gguf_models import EXACT, LONG_FROM, TOKENIZER, write

TEXTS = [letters(length) for length in range(60, 90)]


def exact(file, **keys):
    return {"source": file, "engine_options": EXACT, **keys}


@pytest.fixture
def job(tmp_path):
    file = write(gguf_models.model(), tmp_path / "m.gguf")
    corpus = write_jsonl(tmp_path / "c.jsonl", TEXTS)
    where = {"device": "cpu", "executor": "local", "threads": 1, "out": tmp_path / "out"}
    return {"models": exact(file), "corpora": corpus, **where}


def losses(model, protocol="sliding", texts=TEXTS, context=tiny.LIMIT):
    return reference.losses(model, reference.windows(protocol, texts, TOKENIZER, context))


def test_auto_takes_it_for_every_protocol_and_records_the_build(job):
    protocols = [name for name in RULES if name != TASK]
    results = ray_eval.run(job | {"protocols": protocols, "confidence": True})
    model = gguf_models.model()
    for protocol, row in zip(protocols, results.to_dicts(), strict=True):
        assert row["nll"] == pytest.approx(sum(losses(model, protocol)), rel=1e-5)
        assert (row["engine"], row["protocol"]) == ("llama-cpp", protocol)
    assert "llama-cpp-python" in json.loads(row["versions"])
    assert row["method"].startswith("llama.cpp ")
    assert " for CPU" in row["method"]
    assert row["parameters"] == model.num_parameters()

    entropies = []
    with torch.no_grad():
        for ids, scored in reference.windows("sliding", TEXTS, TOKENIZER, tiny.LIMIT):
            logits = model(torch.tensor([ids[:-1]])).logits[0, -scored:]
            entropies += torch.distributions.Categorical(logits=logits).entropy().tolist()
    found = results.filter(protocol="sliding")["entropy_ppl"].item()
    assert found == pytest.approx(np.exp(np.mean(entropies)), rel=1e-4)


def test_a_task_with_examples(job, tmp_path):
    model = gguf_models.model(max_position_embeddings=96)
    records = tasks.quiz(20)
    examples = tasks.quiz(3, seed=1)
    before = "".join(f"{e['context']} {e['choices'][e['answer']]}\n\n" for e in examples)
    corpus = {"source": write_jsonl(tmp_path / "t.jsonl", records), "shots": 3}
    corpus |= {"shots_from": write_jsonl(tmp_path / "dev.jsonl", examples)}
    ray_eval.run(job | {"models": exact(write(model, tmp_path / "m.gguf")), "corpora": corpus})
    expected = np.concatenate(tasks.log_probs(model, TOKENIZER, records, 96, before))
    found = ray_eval.open(job["out"]).choices.collect()["log_prob"]
    assert found.to_list() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("sides", ["gguf gguf", "folder gguf", "gguf folder"])
def test_a_gate_between_engines(job, tmp_path, sides):
    models = gguf_models.model(), two_models.nudged(gguf_models.model())
    entries = []
    for name, model, kind in zip("pq", models, sides.split(), strict=True):
        if kind == "gguf":
            entries.append(exact(write(model, tmp_path / f"{name}.gguf")))
        else:
            model.save_pretrained(tmp_path / name)
            TOKENIZER.save_pretrained(tmp_path / name)
            entries.append({"source": tmp_path / name, "engine": "torch"})
    job |= {"gate": {"reference": entries[0]}, "models": entries[1]}
    with runs.using(shard_tokens=1000):
        (row,) = ray_eval.gate(job).to_dicts()
    two_models.check_means(row, two_models.token_rows(*models, TEXTS, TOKENIZER))


def test_plan_tells_what_a_16_bit_reference_will_store(job, tmp_path):
    job |= {"gate": str(gguf_models.quantized(tmp_path / "m.gguf", "F16"))}
    planned = dry_run(ray_eval.Job(**job))
    ray_eval.gate(job)
    files = (job["out"] / "cache/references").rglob("*")
    stored = sum(f.stat().st_size for f in files if f.is_file() and f.suffix != ".parquet")
    assert planned[0]["bytes_to_store"] == pytest.approx(stored, rel=1e-3)


def test_only_options_that_change_the_number_change_the_id(job, tmp_path, monkeypatch):
    def id_with(**options):
        model = {"source": tmp_path / "m.gguf", "engine_options": options}
        return ray_eval.run(job | {"models": model})["evaluation_id"].item()

    ids = [id_with(), id_with(flash_attn=False), id_with(n_ubatch=8), id_with(cache_type_k="q8_0")]
    assert len(set(ids)) == 4
    monkeypatch.setattr(workloads, "load_engine", None)
    assert id_with(cache_type_k="F16", n_ubatch=512, flash_attn="auto", n_gpu_layers=0) == ids[0]
    assert id_with(flash_attn="off") == ids[1]


def test_a_sample_is_reused_by_the_whole_corpus(job):
    ray_eval.run(job | {"corpora": {"source": job["corpora"], "sample": 9}})
    (row,) = ray_eval.run(job).to_dicts()
    assert row["nll"] == pytest.approx(sum(losses(gguf_models.model())), rel=1e-5)
    assert ray_eval.open(job["out"]).runs.collect()["tokens_reused"].max() > 9 * 50


def test_a_rotary_scaling_allows_a_longer_context(job, tmp_path):
    job["protocols"] = {"context": 2 * tiny.LIMIT}
    with pytest.raises(ray_eval.InputError, match="has a limit of 32 tokens"):
        ray_eval.run(job)
    job["models"]["engine_options"] = EXACT | {"rope_freq_scale": 0.5}
    scaled = gguf_models.model(
        rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0}
    )
    expected = sum(losses(scaled, context=2 * tiny.LIMIT))
    assert ray_eval.run(job)["nll"].item() == pytest.approx(expected, rel=1e-5)


def test_each_context_has_its_own_rotary_factors(job, tmp_path):
    """lm-eval's windows have one token more than the context, which is not fed."""
    model = gguf_models.model("phi3")
    texts = [letters(2 * LONG_FROM + 50)]
    job |= {"models": exact(write(model, tmp_path / "phi.gguf"))}
    job |= {"corpora": write_jsonl(tmp_path / "long.jsonl", texts)}
    contexts = [LONG_FROM, 2 * LONG_FROM]
    results = ray_eval.run(job | {"protocols": {"name": "lm-eval", "context": contexts}})
    expected = [sum(losses(model, "lm-eval", texts, context)) for context in contexts]
    assert results["nll"].to_list() == pytest.approx(expected, rel=1e-5)


def test_a_gate_says_when_its_engines_give_short_windows_unlike_rotary_factors(job, tmp_path):
    model = gguf_models.model("phi3")
    model.save_pretrained(tmp_path / "phi")
    TOKENIZER.save_pretrained(tmp_path / "phi")
    job |= {"models": exact(write(model, tmp_path / "phi.gguf"))}
    job |= {"gate": {"reference": {"source": tmp_path / "phi", "engine": "torch"}}}
    job |= {"corpora": write_jsonl(tmp_path / "short.jsonl", [letters(20)] * 3)}
    protocols = {"name": "sliding", "context": [LONG_FROM, 2 * LONG_FROM]}
    within, beyond = ray_eval.gate(job | {"protocols": protocols}).sort("context").to_dicts()
    assert within["kld"] < 1e-5 < beyond["kld"]
    assert within["notes"] == []
    assert "LongRoPE" in beyond["notes"][0]


def test_a_gpus_kernels_give_another_id_and_a_new_build_is_asked_again(job, tmp_path):
    with Progress() as progress:
        (asked,) = resolve(ray_eval.Job(**job), progress).evaluations
    asked = replace(asked, engine="llama-cpp")
    (on_cpu,), (on_gpu,) = (choose_from_memory([asked], device) for device in ("cpu", "gpu"))
    assert on_cpu.id != on_gpu.id
    assert on_gpu.options["n_gpu_layers"] == -1

    job |= {"models": tmp_path / "m.gguf"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(process, "obstacle", lambda _: "this build lacks it")
        assert ray_eval.run(job, rescore=True)["engine"].item() == "torch"
    assert ray_eval.run(job)["engine"].item() == "llama-cpp"


@pytest.mark.long
def test_a_gate_stops_early_on_a_candidate_that_fails(job, tmp_path):
    texts = [letters(20, seed) for seed in range(2000)]
    models = gguf_models.model(), two_models.nudged(gguf_models.model(), 0.1)
    job |= {"gate": {"reference": job["models"], "early_stop": True}}
    job |= {"models": exact(write(models[1], tmp_path / "q.gguf"))}
    (row,) = ray_eval.gate(job | {"corpora": write_jsonl(tmp_path / "t.jsonl", texts)}).to_dicts()
    whole = two_models.token_rows(*models, texts, TOKENIZER)["kld"].mean()
    assert (row["verdict"], row["share_scored"] < 0.5) == ("fail", True)
    assert row["kld_low"] < whole < row["kld_high"]


def test_a_step_with_another_cache_is_not_compared(job, tmp_path):
    for step, cache in (1, "f16"), (2, "q4_0"):
        file = write(gguf_models.model(seed=step), tmp_path / f"step-{step}.gguf")
        model = {"source": file, "series": "s", "step": step}
        ray_eval.run(job | {"models": model | {"engine_options": {"cache_type_k": cache}}})
    last = ray_eval.open(job["out"]).outcomes.filter(model=str(file)).collect().row(0, named=True)
    assert last["verdict"] == "not compared"
    assert "q4_0 K and f16 V cache" in last["reason"]


def test_a_gate_says_which_options_passed(job, tmp_path):
    file = tmp_path / "m.gguf"
    models = [{"source": file, "engine_options": {"rope_freq_base": base}} for base in (5, 10000)]
    ray_eval.gate(job | {"gate": str(file), "models": models})
    summary = (job["out"] / "summary.md").read_text()
    assert f"that passes is ` {file} (rope_freq_base 10000) `." in summary


def test_a_gate_refuses_what_would_leave_its_answer_in_doubt(job, tmp_path):
    file = tmp_path / "m.gguf"
    other = write(gguf_models.model(seed=1), tmp_path / "other.gguf")
    job |= {"gate": str(file)}
    with pytest.raises(ray_eval.InputError, match="are both called 'm'"):
        ray_eval.gate(job | {"models": [{"source": one, "name": "m"} for one in (file, other)]})

    stretched = {"reference": {"source": file, "engine_options": {"rope_freq_scale": 0.5}}}
    with pytest.raises(ray_eval.InputError, match=r"other\.gguf has a limit of 32 tokens"):
        ray_eval.gate(job | {"gate": stretched, "models": other, "protocols": {"context": 64}})

    write(gguf_models.model(), tmp_path / "split.gguf", split_max_tensors=8)
    (tmp_path / "split-00001-of-00003.gguf").unlink()
    with pytest.raises(ray_eval.InputError, match=r"split-00001-of-00003\.gguf is not ready"):
        ray_eval.gate(job | {"models": tmp_path / "*.gguf"})


def test_gemma_4_is_refused_on_torch_before_any_work(job, tmp_path):
    file = write(gguf_models.model(), tmp_path / "gemma.gguf", named="gemma4")
    with pytest.raises(ray_eval.InputError, match="misreads a Gemma 4"):
        ray_eval.run(job | {"models": file, "engine": "torch"})


@pytest.mark.parametrize("executor", ["local", pytest.param("ray", marks=pytest.mark.long)])
def test_an_abort_fails_that_model_alone(job, tmp_path, executor):
    fatal = write(gguf_models.model(), tmp_path / "fatal.gguf", {"expert_count": 10**6})
    job |= {"models": [fatal, job["models"]], "executor": executor}
    with pytest.raises(ray_eval.EvaluationError, match=r"fatal.gguf.*GGML_ASSERT") as raised:
        ray_eval.run(job)
    expected = sum(losses(gguf_models.model()))
    assert raised.value.results["nll"].to_list() == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"engine_options": {"cache_type_k": "q3"}}, "no cache_type_k of 'q3'.* Use one of f32"),
        ({"engine_options": {"n_ubatch": 0}}, "Use a whole number, 1 or more"),
        ({"engine_options": {"rope_freq_scale": "half"}}, "Use a number"),
        ({"engine_options": {"n_ubach": 8}}, "Did you mean 'n_ubatch'"),
        ({"engine_options": {"cache_type_v": "q4_0", "flash_attn": False}}, "needs flash atten"),
        ({"engine_options": {"rope_scaling_type": "none", "rope_freq_scale": 0.5}}, "ignores"),
        ({"engine_options": {"rope_scaling_type": "yarn", "yarn_attn_factor": 2}}, "by itself"),
        ({"engine": "llama-cpp", "dtype": "bfloat16"}, "cannot compute in bfloat16"),
    ],
)
def test_bad_settings_are_refused_before_any_work(job, tmp_path, keys, message):
    with pytest.raises(ray_eval.InputError, match=message):
        ray_eval.run(job | {"models": {"source": tmp_path / "m.gguf", **keys}})


def test_a_truncated_file_is_refused_with_its_sizes(job, tmp_path):
    content = (tmp_path / "m.gguf").read_bytes()
    (tmp_path / "m.gguf").write_bytes(content[:-1000])
    with pytest.raises(ray_eval.InputError, match=f"m.gguf is truncated: .* {len(content):,} b"):
        ray_eval.run(job)


def test_an_architecture_that_the_build_lacks_is_named(job, tmp_path):
    file = write(gguf_models.model(), tmp_path / "new.gguf", named="llama9")
    with pytest.raises(ray_eval.InputError, match="lacks the architecture 'llama9'"):
        ray_eval.run(job | {"models": file, "engine": "llama-cpp"})


def test_without_the_extra_auto_says_so_and_an_option_is_refused(job, monkeypatch, capsys):
    others = {name: one for name, one in catalog.installed().items() if name != "llama-cpp"}
    monkeypatch.setattr(catalog, "installed", lambda: others)
    with pytest.raises(
        ray_eval.InputError, match=r"not installed, .* Install the extra 'llama-cpp'"
    ):
        ray_eval.run(job)
    assert ray_eval.run(job | {"models": job["models"]["source"]})["engine"].item() == "torch"
    assert "since llama.cpp is not installed" in capsys.readouterr().err
