"""Several vLLMs in one process, one after another, on a CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_eval
from tests.conftest import needs_vllm
from tests.support import reference, runs, tiny, vllm_process
from tests.support.corpora import letters
from tests.support.on_vllm import DEVICE, model_of

pytestmark = [needs_vllm, pytest.mark.skipif(DEVICE != "cpu", reason="it is about CPU kernels")]
TEXTS = [letters(48 + n) for n in range(10)]


def start_four_times(folder):
    set_threads = torch.set_num_threads
    set_threads(2)
    job = runs.job_in(folder, TEXTS, context=tiny.LIMIT) | {"models": model_of(folder / "model")}
    rows = [ray_eval.run(job | {"threads": threads}, rescore=True) for threads in (1, 1, 2)]
    set_threads(2)  # behind vLLM's back, as threadpoolctl would
    with pytest.raises(ray_eval.EvaluationError, match=r"with 1 thread.*wrong results with 2"):
        ray_eval.run(job, rescore=True)
    return [row.select("nll", "hardware").row(0) for row in rows]


@pytest.mark.long
def test_each_start_gives_the_right_loss_or_is_refused(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    folder = tiny.save(tmp_path / "model", "llama", **sizes)
    with vllm_process.started(vllm_process.without_avx512) as apart:
        found = apart(start_four_times, tmp_path)

    model = AutoModelForCausalLM.from_pretrained(folder)
    windows = reference.windows("sliding", TEXTS, AutoTokenizer.from_pretrained(folder), tiny.LIMIT)
    for nll, hardware in found:
        assert nll == pytest.approx(sum(reference.losses(model, windows)), rel=1e-5)
        assert hardware.endswith(", 1 thread")
