"""Has LLM Compressor make 4-bit weights. It runs in an environment of its own: see the Makefile."""

import sys

from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM

source, target = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(source)
oneshot(model=model, recipe=QuantizationModifier(scheme="W4A16", ignore=["lm_head"]))
model.save_pretrained(target, save_compressed=True)
