"""Runs every trial, each in a process of its own, so that one's fault does not spoil the next."""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ray_eval.check.cases import Outcome, Subject, Trial, judge, outcome_of_error, save_tiny
from ray_eval.core import machine
from ray_eval.core.errors import EvaluationError, InputError
from ray_eval.engines import catalog
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.hardware import count_gpus, describe_hardware, device_of
from ray_eval.executors.one_question import ask_alone
from ray_eval.spec import engine_options

_LONG_WINDOWS = {"cpu": [256] * 2, "gpu": [1024] * 32}
_SHORT_WINDOWS = [40, 3]
_GGUF_ENGINE = "llama-cpp"


class _Baseline(NamedTuple):
    subjects: list[Subject]
    dtypes: list[str]
    hardware: str
    outcomes: dict[tuple[str, str], Outcome]
    """Holds the plain pass of each subject and dtype."""


class _Case(NamedTuple):
    engine: str
    dtype: str
    devices: int


def check(
    model: str | None, trust_remote_code: bool, verbose: bool, tell: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Returns a row for each model, engine, dtype and path. `tell` hears of each trial's start."""
    device = "gpu" if count_gpus() else "cpu"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        given = None
        if model is not None:
            given = stack.enter_context(_users_model(model, trust_remote_code, device))
        is_gguf = given is not None and engine_options.is_gguf(given.model)
        rows = []
        if not is_gguf:
            rows += _check_transformers_format(given, folder, device, verbose, tell)
        if is_gguf or (given is None and _GGUF_ENGINE in catalog.installed()):
            tell(_GGUF_ENGINE)
            rows += _check_gguf(given, folder, device, verbose)
    return rows


def _check_transformers_format(
    given: Subject | None, folder: Path, device: str, verbose: bool, tell: Callable[[str], None]
) -> list[dict[str, Any]]:
    tell("Transformers")
    baseline = ask_alone(partial(_plain_passes, given, folder, device), verbose)
    results = {}
    for dtype in baseline.dtypes:
        plain = [[baseline.outcomes[subject.name, dtype]] for subject in baseline.subjects]
        results[_Case("Transformers", dtype, 1)] = plain
    for case in _cases(baseline, device):
        where = f" on {case.devices} GPUs" if case.devices > 1 else ""
        tell(f"{case.engine} in {case.dtype}{where}")
        results[case] = _run_case(case, baseline.subjects, device, verbose)

    rows = []
    for index, subject in enumerate(baseline.subjects):
        exact = baseline.outcomes[subject.name, "float32"]
        for case, found in results.items():
            rounded = baseline.outcomes[subject.name, case.dtype]
            trial = Trial(subject, baseline.hardware, "Transformers", exact, rounded, found[index])
            rows += [_row(trial, case, outcome) for outcome in trial.outcomes]
    return rows


def _check_gguf(
    given: Subject | None, folder: Path, device: str, verbose: bool
) -> list[dict[str, Any]]:
    rows = []
    for trial in ask_alone(partial(_try_gguf, given, folder, device), verbose):
        rows.append(_row(trial, _Case(trial.yardstick, "float32", 1), trial.rounded))
        rows += [_row(trial, _Case(_GGUF_ENGINE, "float32", 1), one) for one in trial.outcomes]
    return rows


def _cases(baseline: _Baseline, device: str) -> Iterator[_Case]:
    """Yields each engine and dtype on one device, and one dtype of 16 bits on several."""
    power_of_two = 2 ** int(math.log2(count_gpus() or 1))
    several = math.gcd(baseline.subjects[0].attention_heads, power_of_two)
    for name in sorted(catalog.installed()):
        engine = catalog.named(name)
        if "transformers" not in engine.formats or device not in engine.devices:
            continue
        for dtype in baseline.dtypes:
            yield _Case(name, dtype, 1)
        if several > 1 and engine.width_option:
            yield _Case(name, baseline.dtypes[1], several)


def _run_case(
    case: _Case, subjects: list[Subject], device: str, verbose: bool
) -> list[list[Outcome]]:
    """Returns the outcomes of each subject."""
    specs = [_spec(subject, case, device) for subject in subjects]
    try:
        return ask_alone(partial(_try_all, subjects, specs), verbose)
    except EvaluationError as error:
        return [[outcome_of_error("all", error)] for _ in subjects]


def _spec(subject: Subject, case: _Case, device: str) -> EngineSpec:
    engine = catalog.named(case.engine)
    options = dict(engine.small_options) if subject.is_tiny else {}
    if engine.width_option:
        options[engine.width_option] = case.devices
    return EngineSpec(
        engine=case.engine,
        model=subject.model,
        dtype=case.dtype,
        device=device,
        longest_window=max(subject.lengths),
        vocabulary=subject.vocabulary,
        revision=subject.revision,
        threads=machine.cores() if device == "cpu" else 1,
        trust_remote_code=subject.trust_remote_code,
        options=options,
    )


def _row(trial: Trial, case: _Case, outcome: Outcome) -> dict[str, Any]:
    subject, hardware, yardstick, exact, rounded, _ = trial
    tokens = sum(int(window.targets.sum()) for window in subject.windows)
    row: dict[str, Any] = {
        "model": subject.name,
        **case._asdict(),
        "path": outcome.path,
        "fast_paths": outcome.fast_paths,
        "measure": None,
        "difference": None,
        "limit": None,
        "tokens_per_second": tokens / outcome.seconds if outcome.seconds else None,
        "peak_bytes": outcome.peak_bytes,
        "status": None,
        "remark": outcome.remark,
        "yardstick": yardstick,
        "hardware": hardware,
        "versions": catalog.installed().get(case.engine),
    }
    row |= judge(outcome, exact, rounded if rounded.values else exact)
    if outcome is rounded:
        row |= {"limit": None, "status": "reference" if outcome.values else "skipped"}
    return row


@contextmanager
def _users_model(source: str, trust_remote_code: bool, device: str) -> Iterator[Subject]:
    is_gguf = engine_options.is_gguf(source)
    if is_gguf and _GGUF_ENGINE not in catalog.installed():
        raise InputError(
            f"{source}: checking a GGUF file needs llama.cpp. Install ray-eval[llama-cpp]."
        )
    # Checking the tiny models needs none of these, nor their libraries.
    from ray_eval.core.files import Location
    from ray_eval.models.cache import CheckpointCache
    from ray_eval.models.finding import find_checkpoint
    from ray_eval.spec.job import Model

    cache = CheckpointCache(math.inf)
    model = Model(source=source, trust_remote_code=trust_remote_code)
    checkpoint = find_checkpoint(model, cache, Location)
    config = checkpoint.config
    longest = (checkpoint.context_limit or 2**20) + 1
    # A GGUF file's plain pass is on the CPU.
    lengths = _LONG_WINDOWS["cpu" if is_gguf else device] + _SHORT_WINDOWS
    with cache.hold(checkpoint.weights) as (files, revision):
        yield Subject(
            name=checkpoint.name,
            reference=files,
            model=files,
            vocabulary=checkpoint.vocabulary or 256,
            lengths=tuple(min(length, longest) for length in lengths),
            revision=revision,
            trust_remote_code=trust_remote_code,
            attention_heads=config.get("num_attention_heads") or config.get("n_head") or 1,
            shares_prefixes=is_gguf,
        )


# These run in the other processes.


def _plain_passes(given: Subject | None, folder: Path, device: str) -> _Baseline:
    from ray_eval.check.trials import PLAIN_PATH, plain_pass

    subjects = [given] if given else save_tiny(folder)
    narrow_dtypes = ["bfloat16", "float16"] if device_of(device).has_bfloat16 else ["float16"]
    outcomes = {}
    for subject in subjects:
        outcomes[subject.name, "float32"] = plain_pass(subject, "float32", device)
        for dtype in narrow_dtypes:
            try:
                outcomes[subject.name, dtype] = plain_pass(subject, dtype, device)
            except RuntimeError as error:  # a kernel lacks this dtype
                outcomes[subject.name, dtype] = outcome_of_error(PLAIN_PATH, error)
    hardware = describe_hardware(device, machine.cores(), count_gpus())
    return _Baseline(subjects, ["float32", *narrow_dtypes], hardware, outcomes)


def _try_gguf(given: Subject | None, folder: Path, device: str) -> list[Trial]:
    from ray_eval.check.gguf_trials import try_file, try_tiny_files

    return try_file(given, device) if given else try_tiny_files(folder, device)


def _try_all(subjects: list[Subject], specs: list[EngineSpec]) -> list[list[Outcome]]:
    from ray_eval.check.trials import try_engine

    return [try_engine(subject, spec) for subject, spec in zip(subjects, specs, strict=True)]
