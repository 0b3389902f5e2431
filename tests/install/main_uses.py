"""Tries each main use on real models, with its stores in a folder, and prints the figures."""

import json
import sys

from transformers import AutoModelForCausalLM

import ray_eval
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.torch.loading import load_model

SMALL = "EleutherAI/pythia-14m"
LARGER = "EleutherAI/pythia-70m"
CHATTY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROTOCOL = {"name": "sliding", "context": 256}
QUESTIONS = [
    {"context": "The capital of France is", "choices": ["Paris", "a horse"], "answer": 0},
    {"context": "Two and two make", "choices": ["soup", "four", "five"], "answer": 1},
]
CHAT = [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": "Hello!"}]


def figures(folder):
    def job(name, **keys):
        usual = {"models": SMALL, "corpora": "sample.jsonl", "protocols": PROTOCOL}
        how = {"engine": "torch", "executor": "local", "dtype": "float32"}
        return usual | how | {"out": f"{folder}/{name}"} | keys

    live = AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")
    gate = {"reference": LARGER}
    found = {
        "local": ray_eval.run(job("local"))["nll"],
        "ray": ray_eval.run(job("ray", executor="ray"))["nll"],
        "evaluator": ray_eval.Evaluator("sample.jsonl", SMALL, PROTOCOL)(live)["nll"],
        "gate": ray_eval.gate(job("gate", gate=gate))["kld"],
        "task": ray_eval.run(job("task", corpora={"source": QUESTIONS}))["nll"],
        "chat": ray_eval.run(job("chat", models=CHATTY, corpora=[[{"messages": CHAT}]]))["nll"],
    }
    return {use: column.item() for use, column in found.items()}


if __name__ == "__main__":
    # The newest Transformers would fetch kernels from the hub, unless it is told not to.
    assert not load_model(EngineSpec("torch", SMALL, "float32", "cpu", 256)).use_kernels
    print(json.dumps(figures(sys.argv[1])))
