"""Makes GGUF files of SmolLM2-135M, to give `ray-eval gate` something to judge.

python jobs/quantize.py quants

It needs ray-eval[llama-cpp]. For other models, use llama.cpp's converter and llama-quantize.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import llama_cpp

from ray_eval.check.gguf_file import write_gguf

MODEL = "HuggingFaceTB/SmolLM2-135M"
KINDS = "F32", "F16", "Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0"
ERROR = 4  # ggml's level in the log


@llama_cpp.llama_log_callback
def print_errors(level, text, _):
    if level == ERROR:
        print(text.decode(errors="replace"), end="", file=sys.stderr)


def quantize(source, target, kind):
    """Calls what llama-quantize calls."""
    settings = llama_cpp.llama_model_quantize_default_params()
    prefix = "ALL" if kind == "F32" else "MOSTLY"
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_{prefix}_{kind}")
    if llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), settings):
        sys.exit(f"llama.cpp could not write {target}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--kinds", nargs="+", default=["Q8_0", "Q4_K_M", "Q4_0"], choices=KINDS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    llama_cpp.llama_log_set(print_errors, None)
    with tempfile.TemporaryDirectory() as scratch:
        original = Path(scratch, "original.gguf")
        write_gguf(MODEL, original)
        for kind in arguments.kinds:
            target = arguments.folder / f"{kind}.gguf"
            quantize(original, target, kind)
            print(f"{target}: {target.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
