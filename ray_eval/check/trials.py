"""Runs a plain Transformers pass, and takes an engine through each of its paths."""

import resource
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig

from ray_eval.check.cases import Outcome, Subject, outcome_of_error
from ray_eval.engines import catalog
from ray_eval.engines.base import Ability, Engine, EngineSpec, NoHead, Scores, Window, score_sharing
from ray_eval.engines.torch.loading import attention_for, class_for, load_pretrained
from ray_eval.measures.confidence.tempering import score_tempered
from ray_eval.measures.divergence import kld
from ray_eval.spec import engine_options

PLAIN_PATH = "ordinary forward pass"


@torch.inference_mode()
def plain_pass(subject: Subject, dtype: str, device: str, rounds_inputs: bool = False) -> Outcome:
    """Computes `logprob`, `entropy` and `kld` from whole distributions, one window at a time."""
    model = _load_plain(subject, subject.model, dtype, device)
    reference = _load_plain(subject, subject.reference, dtype, device) if subject.is_tiny else None
    if rounds_inputs:
        for module in *model.modules(), *(reference.modules() if reference else ()):
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda _, inputs: _in_8_bits(inputs[0]))
    _log_softmax(model, subject.windows[0])  # the first call is not timed
    parts: dict[str, list[Tensor]] = {"logprob": [], "entropy": [], "kld": []}
    seconds = 0.0
    for window in subject.windows:
        began = time.perf_counter()
        log_q = _log_softmax(model, window)
        targets = torch.tensor(window.ids[window.targets], device=log_q.device)
        parts["logprob"].append(log_q.gather(1, targets[:, None])[:, 0].cpu())
        seconds += time.perf_counter() - began

        log_p = _log_softmax(reference, window) if reference else log_q
        terms = torch.where(log_p == log_q, 0, log_p.exp() * (log_p - log_q))
        parts["kld"].append(terms.sum(1).cpu())
        parts["entropy"].append(torch.special.entr(log_q.exp()).sum(1).cpu())
    values = {name: torch.cat(rows).numpy() for name, rows in parts.items()}
    return Outcome("8-bit activations" if rounds_inputs else PLAIN_PATH, values, seconds)


def _in_8_bits(activations: Tensor) -> Tensor:
    """Rounds them as llama.cpp does before it multiplies by a quantized matrix."""
    blocks = activations.unflatten(-1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return torch.flatten((blocks / step).round() * step, -2)


def _load_plain(subject: Subject, source: str, dtype: str, device: str) -> Any:
    access = {"revision": subject.revision, "trust_remote_code": subject.trust_remote_code}
    config = AutoConfig.from_pretrained(source, **access)
    model = load_pretrained(
        class_for(config),
        source,
        attn_implementation=attention_for(config),
        dtype=getattr(torch, dtype),
        # What the GPUs cannot hold waits in the host's memory.
        device_map="auto" if device == "gpu" else None,
        **access,
    )
    return model.eval()


def _log_softmax(model: Any, window: Window) -> Tensor:
    fed = torch.tensor(window.ids[None, :-1], device=model.device)
    logits: Tensor = model(input_ids=fed, use_cache=False).logits[0]
    is_scored = torch.tensor(window.targets[1:], device=logits.device)
    return logits[is_scored].float().log_softmax(1)


def try_engine(subject: Subject, spec: EngineSpec) -> list[Outcome]:
    obstacle = catalog.declaration(spec).probe(subject.name, spec)
    if obstacle:
        return [Outcome("all", status="skipped", remark=obstacle)]
    outcomes = []
    try:
        for outcome in _paths(subject, spec):
            outcomes.append(outcome)
    except NoHead:
        status = "failed" if subject.is_tiny else "skipped"
        remark = "its output head cannot be run separately"
        outcomes.append(Outcome("gate", status=status, remark=remark))
    except Exception as error:  # an engine fails with errors of many types
        outcomes.append(outcome_of_error("the rest" if outcomes else "all", error))
    return outcomes


class _HeadInMemory:
    """Keeps a reference's head, as a store would."""

    def write(self, content: bytes) -> None:
        self._content = content

    def read(self) -> bytes:
        return self._content


def _paths(subject: Subject, spec: EngineSpec) -> Iterator[Outcome]:
    abilities = catalog.declaration(spec).abilities(spec)
    has_states = Ability.STATES in abilities
    windows = subject.windows
    head = _HeadInMemory()
    of_reference = None
    with ExitStack() as loaded:
        engine = catalog.load_engine(replace(spec, model=subject.reference))
        loaded.callback(engine.close)
        is_swapped = subject.is_tiny and engine.can_swap
        if subject.is_tiny and has_states:
            of_reference = kld.score_keeping_states(engine, windows, head)
        if is_swapped:
            engine.swap(spec)
        elif subject.is_tiny:
            loaded.close()
            engine = catalog.load_engine(spec)
            loaded.callback(engine.close)
        yield _timed(engine, windows, spec, is_swapped)

        if subject.shares_prefixes:
            scores = score_sharing(engine, windows)
            yield Outcome("shared prefixes", {"logprob": _joined(scores, "logprob")})

        if Ability.LOGITS in abilities:
            scores = score_tempered(engine, windows, [1.0])
            entropy = _joined(scores, "entropy")[:, 0]
            yield Outcome("confidence", {"logprob": _joined(scores, "logprob"), "entropy": entropy})

        if has_states:
            of_reference = of_reference or kld.score_keeping_states(engine, windows, head)
            scores = kld.score_against(engine, windows, head, _joined(of_reference, "state"))
            yield Outcome("gate", {name: _joined(scores, name) for name in ("logprob", "kld")})

        if hasattr(engine, "fall_back"):
            engine.fall_back()
            yield _timed(engine, windows, spec, is_swapped=False)


def _timed(engine: Engine, windows: list[Window], spec: EngineSpec, is_swapped: bool) -> Outcome:
    engine.score(windows[:1])  # kernels are compiled at their first use
    began = time.perf_counter()
    values = {"logprob": _joined(engine.score(windows), "logprob")}
    seconds = time.perf_counter() - began
    fast_paths = list(getattr(engine, "fast_paths", ()))
    if is_swapped:
        fast_paths.append("weight swap")
    # llama.cpp's method lists its whole build.
    path = "scoring" if engine_options.is_gguf(spec.model) else engine.method
    return Outcome(path, values, seconds, _peak_bytes(spec), tuple(fast_paths))


def _peak_bytes(spec: EngineSpec) -> int | None:
    """Returns the peak memory of the fullest GPU, or on a CPU that of the process."""
    if engine_options.is_gguf(spec.model):
        return None  # llama.cpp is another process
    if spec.device == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if catalog.declaration(spec).has_ranks and engine_options.width(spec.options) > 1:
        return None  # its ranks are other processes
    return max(torch.cuda.max_memory_allocated(gpu) for gpu in range(torch.cuda.device_count()))


def _joined(scores: Sequence[Scores], name: str) -> np.ndarray:
    return np.concatenate([of_window[name] for of_window in scores])
