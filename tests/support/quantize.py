"""Has LLM Compressor quantize a model. It runs in an environment of its own: see the Makefile."""

import subprocess
import sys
from pathlib import Path

PYTHON = Path(__file__).parents[2] / ".tools/quantizer/bin/python"


def original_and_quantized(folder, scheme):
    from tests.support import tiny

    shape = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    original = tiny.save(folder / "original", "llama", initializer_range=0.1, **shape)
    subprocess.run([PYTHON, __file__, original, scheme, folder / scheme], check=True, cwd=folder)
    tiny.byte_tokenizer("eos").save_pretrained(folder / scheme)
    return original, folder / scheme


if __name__ == "__main__":
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from transformers import AutoModelForCausalLM

    source, scheme, target = sys.argv[1:]
    model = AutoModelForCausalLM.from_pretrained(source)
    oneshot(model=model, recipe=QuantizationModifier(scheme=scheme, ignore=["lm_head"]))
    model.save_pretrained(target, save_compressed=True)
