"""Runs every trial, each in a process of its own, so that one's fault does not spoil the next."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ray_eval.check.outcomes import Outcome, judged, of_error
from ray_eval.check.subjects import Subject, save_tiny
from ray_eval.core import machine
from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.engines import catalog
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.hardware import count_gpus, describe_hardware, device_of
from ray_eval.executors.one_question import ask_alone
from ray_eval.spec import engine_options

Row = dict[str, Any]
Plain = dict[tuple[str, str], Outcome]
"""By subject and dtype."""

_WINDOWS = {"cpu": (256,) * 2, "gpu": (1024,) * 32}


def check(
    model: str | None, trust_remote_code: bool, verbose: bool, tell: Callable[[str], None]
) -> list[Row]:
    device = "gpu" if count_gpus() else "cpu"
    with tempfile.TemporaryDirectory() as folder, _found(model, trust_remote_code, device) as own:
        tell("Transformers")
        question = partial(_plain_passes, own, Path(folder), device)
        subjects, dtypes, hardware, plain = ask_alone(question, verbose)
        found = [
            ("Transformers", dtype, 1, {s.name: [plain[s.name, dtype]] for s in subjects})
            for dtype in dtypes
        ]
        for engine, dtype, width in _cases(dtypes, subjects[0].heads):
            tell(f"{engine} in {dtype}" + f" on {width} GPUs" * (width > 1))
            specs = [_spec(subject, engine, dtype, device, width) for subject in subjects]
            try:
                outcomes = ask_alone(partial(_try_all, subjects, specs), verbose)
            except EvaluationError as error:
                outcomes = {subject.name: [of_error("all", error)] for subject in subjects}
            found.append((engine, dtype, width, outcomes))
    return [
        {"model": subject.name, "engine": engine, "dtype": dtype, "devices": width}
        | _figures(outcome, subject, plain[subject.name, "float32"], plain[subject.name, dtype])
        | {"hardware": hardware, "versions": catalog.installed().get(engine)}
        for subject in subjects
        for engine, dtype, width, outcomes in found
        for outcome in outcomes[subject.name]
    ]


def _cases(dtypes: list[str], heads: int) -> Iterator[tuple[str, str, int]]:
    """Each engine and dtype on one device, and in 16 bits on several, which a large model needs."""
    several = math.gcd(heads, 2 ** int(math.log2(count_gpus() or 1)))
    for engine in catalog.installed():
        yield from ((engine, dtype, 1) for dtype in dtypes)
        if several > 1:
            yield engine, dtypes[1], several


def _spec(subject: Subject, engine: str, dtype: str, device: str, width: int) -> EngineSpec:
    spread = {"tensor_parallel_size" if engine == "vllm" else "pipeline_parallel_size": width}
    return EngineSpec(
        engine,
        subject.model,
        dtype,
        device,
        max(subject.lengths),
        subject.vocabulary,
        subject.revision,
        threads=machine.cores() if device == "cpu" else 1,
        trust_remote_code=subject.trust_remote_code,
        options=subject.options | spread,
    )


def _figures(outcome: Outcome, subject: Subject, exact: Outcome, rounded: Outcome) -> Row:
    tokens = sum(int(window.targets.sum()) for window in subject.windows)
    verdict = judged(outcome, exact, rounded if rounded.values else exact)
    if outcome is rounded:
        verdict |= {"limit": None, "status": "reference" if outcome.values else "skipped"}
    return (
        {"path": outcome.path, "fast_paths": outcome.fast_paths}
        | {"measure": None, "difference": None, "limit": None}
        | {"tokens_per_second": outcome.seconds and tokens / outcome.seconds}
        | {"peak_bytes": outcome.peak_bytes, "status": None, "remark": outcome.remark}
        | verdict
    )


@contextmanager
def _found(model: str | None, trust_remote_code: bool, device: str) -> Iterator[Subject | None]:
    if model is None:
        yield None
        return
    if engine_options.is_gguf(model):
        raise InputError(f"{model}: check takes a model in Transformers' format, and not GGUF.")
    from ray_eval.core.files import Location
    from ray_eval.models.cache import CheckpointCache
    from ray_eval.models.finding import find_checkpoint
    from ray_eval.spec.job import Model

    cache, given = (
        CheckpointCache(math.inf),
        Model(source=model, trust_remote_code=trust_remote_code),
    )
    found = find_checkpoint(given, cache, Location)
    longest = (found.context_limit or 2**20) + 1
    lengths = tuple(min(length, longest) for length in (*_WINDOWS[device], 40, 3))
    with cache.hold(found.weights) as (source, revision):
        heads = found.config.get("num_attention_heads") or found.config.get("n_head") or 1
        shape = found.vocabulary or 256, lengths
        yield Subject(found.name, source, source, *shape, revision, trust_remote_code, heads)


# These run in the other processes.


def _plain_passes(
    own: Subject | None, folder: Path, device: str
) -> tuple[list[Subject], list[str], str, Plain]:
    from ray_eval.check.plain import plain_pass

    subjects, plain = [own] if own else save_tiny(folder), Plain()
    dtypes = ["float32", *["bfloat16"] * device_of(device).has_bfloat16, "float16"]
    for subject in subjects:
        plain[subject.name, "float32"] = plain_pass(subject, "float32", device)
        for dtype in dtypes[1:]:
            try:
                plain[subject.name, dtype] = plain_pass(subject, dtype, device)
            except RuntimeError as error:  # a kernel that lacks this dtype
                plain[subject.name, dtype] = of_error("ordinary forward pass", error)
    return subjects, dtypes, describe_hardware(device, machine.cores(), count_gpus()), plain


def _try_all(subjects: list[Subject], specs: list[EngineSpec]) -> dict[str, list[Outcome]]:
    from ray_eval.check.trials import try_engine

    return {one.name: try_engine(one, spec) for one, spec in zip(subjects, specs, strict=True)}
