"""Makes GGUF files of SmolLM2, for the benchmarks."""

import subprocess
import sys
from pathlib import Path

from ray_eval.check.gguf_file import describe_tokenizer, write_gguf

__all__ = ["SMOL", "describe_tokenizer", "smol_files", "write_gguf", "write_quantized"]

SMOL = "HuggingFaceTB/SmolLM2-135M"


def smol_files(folder, *kinds):
    """By kind, the files that the walk-through's script makes with the installed llama.cpp."""
    script = Path(__file__).parent.parent / "jobs/quantize.py"
    command = [sys.executable, script, folder, "--kinds", *kinds]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return {kind: folder / f"{kind}.gguf" for kind in kinds}


def write_quantized(name, folder, llama_cpp):
    """By kind, the float32 file and those that llama-quantize makes of it."""
    files = {kind: folder / f"{kind}.gguf" for kind in ("F32", "Q8_0", "Q4_0")}
    write_gguf(name, files["F32"])
    for kind in "Q8_0", "Q4_0":
        command = [llama_cpp / "llama-quantize", files["F32"], files[kind], kind]
        subprocess.run(command, check=True, capture_output=True)
    return files
