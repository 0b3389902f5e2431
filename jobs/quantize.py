"""Rounds a model's weights to 8 and to 4 bits, to give `ray-eval gate` something to judge.

python jobs/quantize.py distilbert/distilgpt2 quantized

Each group of 32 weights shares a scale. The results are saved as ordinary floats, so they lose what
a quantized model loses, and are no smaller.
"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def rounded(weights, bits):
    groups = weights.reshape(-1, 32)
    scales = groups.abs().amax(1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    return ((groups / scales).round() * scales).reshape(weights.shape)


def main(source, folder):
    for bits in (8, 4):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        embeddings = model.get_input_embeddings().weight, model.get_output_embeddings().weight
        for weights in model.parameters():
            if weights.ndim == 2 and all(weights is not kept for kept in embeddings):
                weights.data = rounded(weights.data, bits)
        model.save_pretrained(folder / f"int{bits}")
        AutoTokenizer.from_pretrained(source).save_pretrained(folder / f"int{bits}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
