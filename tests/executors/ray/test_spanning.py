import json
import os
import subprocess
import sys

import pytest
import torch

import ray_eval
from tests.conftest import REPOSITORY, needs_vllm
from tests.support import runs, tiny, two_models
from tests.support.corpora import letters
from tests.support.on_vllm import model_of

# vLLM's ranks meet at a port that is open on every interface, so they get a network of their own.
ONLY_LOOPBACK = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@needs_vllm
@pytest.mark.long
@pytest.mark.skipif(torch.cuda.is_available(), reason="it is for vLLM's CPU build")
@pytest.mark.skipif(os.geteuid() != 0, reason="a network of its own takes root")
def test_a_gate_on_the_real_vllm_with_ranks_on_two_nodes(tmp_path):
    texts, tokenizer = [letters(n) for n in range(30, 70, 4)], tiny.byte_tokenizer("eos")
    p, q = tiny.model("llama"), two_models.nudged(tiny.model("llama"))
    for name, model in ("p", p), ("q", q):
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
    reference, candidate = (model_of(tmp_path / name, tensor_parallel_size=2) for name in "pq")
    job = runs.job_in(tmp_path, texts, context=tiny.LIMIT) | {"device": "gpu", "executor": "ray"}
    job |= {"gate": {"reference": reference}, "models": [candidate]}
    (tmp_path / "job.json").write_text(json.dumps(job, default=str))
    (ranks := tmp_path / "ranks").mkdir()
    subprocess.run(
        [*ONLY_LOOPBACK, sys.executable, "-m", "tests.support.spanning", tmp_path],
        env=os.environ
        | {"RANKS": str(ranks), "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
        cwd=REPOSITORY,
        check=True,
        timeout=900,
    )
    assert sorted(rank.name for rank in ranks.iterdir()) == ["node-1", "node-2"]
    (row,) = ray_eval.open(job["out"]).comparisons.collect().to_dicts()
    two_models.check_means(row, two_models.token_rows(p, q, texts, tokenizer))
