"""Tensor and pipeline parallelism on the real vLLM, with a process for each of two ranks."""

from contextlib import closing

import pytest
import torch

from ray_eval.engines.catalog import load_engine
from ray_eval.engines.vllm import settings
from tests.conftest import needs_vllm
from tests.support import flawed, reference, tiny, two_models
from tests.support.architectures import losses_of, random_windows
from tests.support.confidence import check_confidence
from tests.support.corpora import letters
from tests.support.on_vllm import (
    DEVICE,
    gate_rows,
    model_of,
    score_each,
    sharing_one_engine,
    spec_of,
)

pytestmark = [
    needs_vllm,
    pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it takes two GPUs, or none"),
]

TWO = {"tensor_parallel_size": 2, "max_num_batched_tokens": 48}
# The ranks' parts meet at id 160, and these letters' bytes lie on both sides of it.
TEXTS = [letters(n) + "déjà vu" * 3 for n in range(10, 50, 4)]


def on_two_ranks(folder, windows):
    p, q = folder / "p", folder / "q"
    engine, sharing = sharing_one_engine(spec_of(p, **TWO))
    scored = losses_of(engine, windows), engine.method
    with sharing:
        check_confidence(
            p, folder, **{k: v for k, v in model_of(p, **TWO).items() if k != "source"}
        )
        rows = gate_rows(
            folder, TEXTS, model_of(p, **TWO), [model_of(q, **TWO), model_of(q, "torch")]
        )
        rows += gate_rows(folder, TEXTS, model_of(p, "torch"), [model_of(q, **TWO)])
    type(engine).close(engine)
    return *scored, rows


@pytest.mark.long
def test_two_ranks_score_temper_and_gate_as_one_rank_and_a_plain_loop_do(apart, tmp_path):
    tokenizer, windows = tiny.byte_tokenizer("eos"), random_windows()
    p, q = tiny.model("phi"), two_models.nudged(tiny.model("phi"))
    for name, model in ("p", p), ("q", q):
        torch.nn.init.normal_(model.lm_head.bias, generator=torch.Generator().manual_seed(0))
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    losses, method, rows = apart(on_two_ranks, tmp_path, windows)
    ((of_one_rank, _),) = apart(score_each, [spec_of(tmp_path / "p")], windows)
    assert method == "tiled head"
    assert losses == pytest.approx(of_one_rank, abs=2e-5)
    assert losses == pytest.approx(reference.losses(p, windows), abs=1e-4)
    assert len(rows) == 3
    for row in rows:
        two_models.check_means(row, two_models.token_rows(p, q, TEXTS, tokenizer))


def through_a_pipeline(spec, windows):
    with closing(load_engine(spec)) as engine:
        if DEVICE == "cpu":  # it skips the warm-up, in which a GPU's stages get their buffers
            engine._llm.collective_rpc(lambda worker: worker.model_runner.profile_run())
        return losses_of(engine, windows), engine.method


@pytest.mark.long
def test_a_pipeline_of_two_stages_takes_prompt_logprobs(apart, tmp_path):
    model, windows = tiny.model("llama"), random_windows()
    model.save_pretrained(tmp_path)
    spec = spec_of(tmp_path, pipeline_parallel_size=2)
    if DEVICE == "cpu":
        with pytest.raises(RuntimeError, match="runs no pipeline in eager mode"):
            apart(settings.check_servable, spec)
    losses, method = apart(through_a_pipeline, spec, windows)
    assert method == "prompt log-probs"
    assert losses == pytest.approx(reference.losses(model, windows), abs=1e-4)


@pytest.mark.long
def test_a_rank_that_does_not_start_says_why(apart, tmp_path):
    folder = flawed.with_config(tiny.save(tmp_path, "llama"), vocab_size=300)
    with pytest.raises(RuntimeError, match="a rank failed with AssertionError"):
        apart(score_each, [spec_of(folder, **TWO)], random_windows())
