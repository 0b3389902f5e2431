"""Tries the llama-cpp engine: on tiny files against Transformers, or on a user's file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM

from ray_eval.check.cases import Outcome, Subject, Trial, save_tiny
from ray_eval.check.gguf_file import write_gguf
from ray_eval.check.plain_llama_cpp import plain_passes
from ray_eval.check.trials import plain_pass, try_engine
from ray_eval.core import machine
from ray_eval.core.errors import EvaluationError
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.llama_cpp import DECLARATION

_UNROUNDED = {"cache_type_k": "f32", "cache_type_v": "f32"}


def try_tiny_files(folder: Path, device: str) -> list[Trial]:
    """Transformers gets the very weights that each file holds."""
    trials = []
    for kind in gguf.GGMLQuantizationType.F32, gguf.GGMLQuantizationType.Q4_0:
        is_quantized = kind != gguf.GGMLQuantizationType.F32
        (saved,) = save_tiny(folder / kind.name, ["llama"])
        saved = replace(saved, name=f"{saved.name} in {kind.name} GGUF", shares_prefixes=True)
        files = replace(
            saved, reference=_convert(saved.reference, kind), model=_convert(saved.model, kind)
        )
        exact = plain_pass(saved, "float32", "cpu")
        rounded = plain_pass(saved, "float32", "cpu", rounds_inputs=True) if is_quantized else exact
        options = {} if is_quantized else _UNROUNDED
        trials.append(_trial(files, device, options, "Transformers", exact, rounded))
    return trials


def try_file(subject: Subject, device: str) -> list[Trial]:
    """Transformers may lack its architecture, or the memory, so llama.cpp is its own yardstick."""
    try:
        exact, rounded, seconds = plain_passes(subject.model, subject.windows)
    except EvaluationError as error:
        raise EvaluationError(f"{subject.name}: {error}") from None
    passes = Outcome("plain pass", exact, seconds), Outcome("plain pass, rounded", rounded)
    return [_trial(subject, device, {}, "llama.cpp", *passes)]


def _convert(folder: str, kind: Any) -> str:
    """Returns the GGUF file, and rounds the folder's weights to what that holds."""
    path = Path(f"{folder}.gguf")
    write_gguf(folder, path, kind, has_tokenizer=False)
    model = AutoModelForCausalLM.from_pretrained(folder)
    for weight in model.parameters():
        if weight.dim() == 2:
            stored = gguf.quantize(weight.detach().numpy(), kind)
            weight.data = torch.tensor(gguf.dequantize(stored, kind))
    model.save_pretrained(folder)
    return str(path)


def _trial(
    subject: Subject,
    device: str,
    options: Mapping[str, Any],
    yardstick: str,
    exact: Outcome,
    rounded: Outcome,
) -> Trial:
    spec = EngineSpec(
        engine=DECLARATION.name,
        model=subject.model,
        dtype="float32",
        device=device,
        longest_window=max(subject.lengths),
        vocabulary=subject.vocabulary,
        threads=machine.cores(),
        options=options,
        shares_prefixes=True,
    )
    if device == "gpu" and DECLARATION.probe(subject.name, spec):
        spec = replace(spec, device="cpu")  # llama.cpp is built without a GPU unless one asks
    hardware = describe_hardware(spec.device, spec.threads)
    return Trial(subject, hardware, yardstick, exact, rounded, try_engine(subject, spec))
