"""vLLM's server and llama-server, with tiny models."""

import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch

import ray_eval
from benchmarks.real_servers import llama_server, vllm_server
from ray_eval import InputError
from ray_eval.steps import continuations
from tests.conftest import REPOSITORY, needs_vllm
from tests.support import chat_templates, gguf_models, reference, tasks, tiny
from tests.support.corpora import letters, write_jsonl

pytestmark = pytest.mark.long

LIMIT = 256
PROGRAMS = REPOSITORY / ".tools/llama.cpp/bin"
TEXTS = [letters(length) for length in (1, 40, LIMIT - 1, LIMIT, 2 * LIMIT, *range(100, 110))]
TOKENIZER = tiny.byte_tokenizer("adds-bos", merges=[("a", "b")])
TOKENIZER.chat_template = "{{ bos_token }}" + chat_templates.CHATML
EXACT = "-ctk", "f32", "-ctv", "f32", "--flash-attn", "off", "--threads", 1


@pytest.fixture(scope="module")
def model():
    return gguf_models.model(max_position_embeddings=LIMIT)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    corpus = write_jsonl(tmp_path / "c.jsonl", TEXTS)
    return {"corpora": corpus, "engine": "torch", "executor": "local", "out": tmp_path / "out"}


@pytest.fixture
def chats(tmp_path):
    turns = [
        [{"role": "user", "content": "q "}, {"role": "assistant", "content": t}] for t in TEXTS[5:]
    ]
    file = write_jsonl(tmp_path / "chats.jsonl", [{"messages": one} for one in turns])
    return {"source": file, "messages_field": "messages"}


@pytest.fixture(scope="module")
def vllm(folder):
    """Its own defaults cut the distribution, and it returns log-probs after doing so."""
    defaults = '{"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.3}'
    flags = "--override-generation-config", defaults, "--logprobs-mode", "processed_logprobs"
    with vllm_server(folder, "--api-key", "secret", *flags) as server:
        yield {"source": server.url, "api_key_env": "KEY"}


@needs_vllm
def test_vllm_scores_text_and_tasks_as_transformers_does(vllm, model, folder, job, tmp_path):
    (row,) = ray_eval.run(job | {"models": vllm}).to_dicts()
    assert row["nll"] == pytest.approx(
        sum(reference.evaluate(folder, "sliding", TEXTS, LIMIT)), 1e-5
    )
    assert row["method"].startswith("prompt log-probs from vllm-0.")
    records = tasks.quiz()
    ray_eval.run(job | {"models": vllm, "corpora": write_jsonl(tmp_path / "quiz.jsonl", records)})
    found = ray_eval.open(job["out"]).choices.collect()["log_prob"].to_numpy()
    expected = np.concatenate(tasks.log_probs(model, TOKENIZER, records, LIMIT))
    assert found == pytest.approx(expected, abs=1e-3)


@needs_vllm
def test_vllm_passes_against_its_own_weights(vllm, folder, job, chats):
    gate = {"reference": folder, "max_generated_tokens": 2400, "min_top1_agreement": 0.98}
    rows = ray_eval.gate(job | {"models": vllm, "gate": gate, "corpora": [job["corpora"], chats]})
    assert rows["verdict"].to_list() == ["pass", "pass"]
    assert rows["sampled_kld"].max() < 1e-7
    assert set(ray_eval.open(job["out"]).template_checks.collect()["verdict"]) == {"pass"}


@needs_vllm
def test_vllm_with_a_wrong_key_or_name(vllm, job):
    for changes, message in (
        ({"api_key_env": None}, "wants a key"),
        ({"served_model": "x"}, "no model"),
    ):
        with pytest.raises(InputError, match=message):
            ray_eval.run(job | {"models": vllm | changes})


@needs_vllm
def test_vllm_refuses_a_tokenizer_whose_ids_it_reads_otherwise(vllm, job, tmp_path):
    tiny.byte_tokenizer("adds-bos", merges=[("r", "i")]).save_pretrained(tmp_path / "other")
    with pytest.raises(InputError, match="has other token ids"):
        ray_eval.run(job | {"models": vllm | {"tokenizer": tmp_path / "other"}})


@needs_vllm
def test_vllm_that_returns_logits_is_refused(folder, job):
    refused = pytest.raises(InputError, match="returns logits")
    with vllm_server(folder, "--logprobs-mode", "raw_logits") as server, refused:
        ray_eval.run(job | {"models": server.url})


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    return gguf_models.write(model, tmp_path_factory.mktemp("gguf") / "m.gguf", tokenizer=TOKENIZER)


def gated(job, folder, url, **more):
    gate = {"reference": folder, "max_generated_tokens": 2400}
    (row,) = ray_eval.gate(job | {"models": url, "gate": gate} | more).to_dicts()
    return row


def test_llama_server_has_a_log_prob_for_every_token_though_half_are_no_utf_8(
    file, folder, job, tmp_path
):
    job["corpora"] = write_jsonl(tmp_path / "zh.jsonl", ["河水上涨了三米" * 9, *TEXTS[:5]])
    with llama_server(PROGRAMS, file, *EXACT, "-c", LIMIT, "--top-k", 3, "--seed", 1) as server:
        row = gated(job, folder, server.url)
        with pytest.raises(InputError, match="ignores or refuses `echo`"):
            ray_eval.run(job | {"models": server.url})
    tokens = ray_eval.open(job["out"]).generated_tokens.collect()
    assert (tokens["token"] == "\ufffd").mean() > 0.2
    assert (tokens["nll"] - tokens["reference_nll"]).abs().max() < 0.01
    assert (row["verdict"], row["sampled_tokens"] > 2300) == ("pass", True)


def test_llama_servers_own_template_is_checked(file, folder, job, chats, tmp_path):
    trimming = tmp_path / "trimming.jinja"
    trimming.write_text(TOKENIZER.chat_template.replace("m.content", "m.content | trim"))
    for flags, verdict in ((), "pass"), (("--chat-template-file", trimming), "fail"):
        with llama_server(PROGRAMS, file, *EXACT, *flags) as server:
            row = gated(job, folder, server.url, corpora=chats)
        assert row["verdict"] == verdict
    assert "the server has '<|im_end" in row["template_fault"]


@pytest.mark.parametrize("is_swapped", [False, True])
def test_llama_server_is_restarted_during_a_gate(
    file, model, folder, job, tmp_path, monkeypatch, is_swapped
):
    changed = gguf_models.model(max_position_embeddings=LIMIT)
    with torch.no_grad():
        changed.lm_head.weight *= 1.5
    second = gguf_models.write(
        changed if is_swapped else model, tmp_path / "m.gguf", tokenizer=TOKENIZER
    )
    has_begun, is_down = threading.Event(), threading.Event()
    check = continuations._check_draws
    monkeypatch.setattr(
        continuations, "_check_draws", lambda rows: (has_begun.set(), is_down.wait(), check(rows))
    )
    with ThreadPoolExecutor(1) as pool:
        with llama_server(PROGRAMS, file, *EXACT) as server:
            gating = pool.submit(gated, job, folder, server.url)
            has_begun.wait(120)
        is_down.set()
        with llama_server(PROGRAMS, second, *EXACT, port=urlsplit(server.url).port):
            row = gating.result()
    tokens = ray_eval.open(job["out"]).generated_tokens.collect()
    worst = tokens.group_by("prompt").max()["sampled_kld"]
    assert row["verdict"] == ("fail" if is_swapped else "pass")
    assert worst.min() > 1e-4 if is_swapped else worst.max() < 1e-4
