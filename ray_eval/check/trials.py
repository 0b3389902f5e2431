"""Takes one engine through each of its paths."""

import resource
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch

from ray_eval.check.outcomes import Outcome, of_error
from ray_eval.check.subjects import Subject
from ray_eval.engines import catalog, choice
from ray_eval.engines.base import Engine, EngineSpec, NoHead, Scores, Window
from ray_eval.measures.confidence.tempering import score_tempered
from ray_eval.measures.divergence import kld
from ray_eval.spec import engine_options


class _HeadInMemory:
    """Stands where a store would keep a reference's head."""

    def write(self, content: bytes) -> None:
        self._content = content

    def read(self) -> bytes:
        return self._content


def try_engine(subject: Subject, spec: EngineSpec) -> list[Outcome]:
    if spec.engine == "vllm" and (obstacle := choice.obstacle_to_vllm(subject.name, spec)):
        return [Outcome("all", status="skipped", remark=obstacle)]
    outcomes: list[Outcome] = []
    try:
        with closing(catalog.load_engine(replace(spec, model=subject.reference))) as engine:
            outcomes += _paths(engine, subject, spec)
    except NoHead:
        status = "failed" if subject.is_tiny else "skipped"
        outcomes.append(
            Outcome("gate", status=status, remark="its output head cannot be run separately")
        )
    except Exception as error:  # an engine fails with errors of many types
        outcomes.append(of_error("the rest" if outcomes else "all", error))
    return outcomes


def _paths(engine: Engine, subject: Subject, spec: EngineSpec) -> Iterator[Outcome]:
    windows, head, kept = subject.windows, _HeadInMemory(), None
    if subject.is_tiny:
        kept = kld.score_keeping_states(engine, windows, head)
        engine.swap(spec)
    yield _timed(engine, windows, spec, ["weight swap"] * subject.is_tiny)

    scores = score_tempered(engine, windows, [1.0])
    entropy = _joined(scores, "entropy")[:, 0]
    yield Outcome("confidence", {"logprob": _joined(scores, "logprob"), "entropy": entropy})

    states = _joined(kept or kld.score_keeping_states(engine, windows, head), "state")
    scores = kld.score_against(engine, windows, head, states)
    yield Outcome("gate", {name: _joined(scores, name) for name in ("logprob", "kld")})

    if use_tap := getattr(engine, "use_tap", None):
        use_tap(False)
        yield _timed(engine, windows, spec, [])


def _timed(engine: Engine, windows: list[Window], spec: EngineSpec, more: list[str]) -> Outcome:
    engine.score(windows[:1])  # kernels are compiled at their first use
    began = time.perf_counter()
    logprobs = _joined(engine.score(windows), "logprob")
    seconds = time.perf_counter() - began
    fast_paths = *getattr(engine, "fast_paths", ()), *more
    return Outcome(engine.method, {"logprob": logprobs}, seconds, _peak_bytes(spec), fast_paths)


def _peak_bytes(spec: EngineSpec) -> int | None:
    """Of the fullest GPU, or of the process on a CPU."""
    if spec.device == "cpu":
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    if spec.engine == "vllm" and engine_options.width(spec.options) > 1:
        return None  # its ranks are other processes
    return max(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count())))


def _joined(scores: Sequence[Scores], name: str) -> np.ndarray:
    return np.concatenate([one[name] for one in scores])
