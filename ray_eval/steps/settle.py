"""Settles each evaluation's engine and dtype, by what the machines that will score it can do."""

import contextlib
from dataclasses import replace
from functools import partial

from ray_eval.core.errors import InputError
from ray_eval.core.fingerprints import Memo
from ray_eval.core.versions import Versions
from ray_eval.engines import catalog, choice
from ray_eval.engines.base import EngineSpec
from ray_eval.engines.hardware import Device, device_of
from ray_eval.measures.catalog import needs_of
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import Source
from ray_eval.spec import engine_options
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation

Installed = dict[str, Versions]


def settle(evaluations: list[Evaluation], context: Context) -> list[Evaluation]:
    """The evaluations with no `auto` left, and so with their ids."""
    executor, needs = context.executor, needs_of(context.job)
    device, is_here = executor.device, executor.is_one_machine
    known = settle_from_memory(evaluations, device) if is_here else None
    if known is not None and not context.stored.to_score(known := context.stored.answering(known)):
        return known

    context.progress.status("Choosing engines")
    installed = catalog.installed() if is_here else executor.ask(catalog.installed)
    is_known = is_here or device == "cpu"
    cards = device_of(device) if is_known else executor.ask(partial(device_of, device))
    obstacles = _obstacles([_with_dtype(e, cards) for e in evaluations], installed, context)
    settled = []
    for asked, obstacle in zip(evaluations, obstacles, strict=True):
        evaluation, remark = _with_engine(asked, obstacle, cards, installed)
        choice.check_able(evaluation.checkpoint.name, evaluation.spec(device, 1), needs)
        executor.check_room(engine_options.width(evaluation.options))
        who = evaluation.checkpoint.given.series or evaluation.checkpoint.name
        where = f"{evaluation.engine} in {evaluation.dtype} on the {device.upper()}"
        context.progress.note(f"{who}: {where}{remark}.", once=True)
        settled.append(evaluation)
    return context.stored.answering(settled)


def settle_from_memory(evaluations: list[Evaluation], device: str) -> list[Evaluation] | None:
    """What this machine would settle, if that can be told without importing vLLM."""
    settled = [_from_memory(evaluation, device_of(device)) for evaluation in evaluations]
    return None if None in settled else list(filter(None, settled))


def likely(evaluations: list[Evaluation], device: str) -> list[Evaluation]:
    """Where it cannot be told, vLLM is taken to serve the model."""
    cards = device_of(device)
    return [
        _from_memory(e, cards) or _with_engine(e, "", cards, catalog.installed())[0]
        for e in evaluations
    ]


def _from_memory(evaluation: Evaluation, device: Device) -> Evaluation | None:
    installed = catalog.installed()
    obstacle: str | None = ""
    if evaluation.engine == "auto" and evaluation.request.may_use_vllm:
        vllm = choice.vllm_among(installed)
        asked = _with_dtype(evaluation, device)
        obstacle = _memo(asked, device.kind, vllm).read() if vllm else choice.NO_VLLM
    with contextlib.suppress(InputError):  # the obstacle may have been put right
        if obstacle is not None:
            return _with_engine(evaluation, obstacle, device, installed)[0]
    return None


def _with_dtype(evaluation: Evaluation, device: Device) -> Evaluation:
    if evaluation.dtype != "auto":
        return evaluation
    own = evaluation.checkpoint.own_dtype
    return replace(evaluation, dtype=choice.auto_dtype(evaluation.request, own, device))


def _with_engine(
    asked: Evaluation, obstacle: str, device: Device, installed: Installed
) -> tuple[Evaluation, str]:
    """And with the dtype that goes with that engine."""
    engine, remark = choice.chosen(asked.request, obstacle)
    chosen = replace(asked, engine=engine, versions=installed.get(engine, {}))
    return _with_dtype(chosen, device), remark


def _obstacles(evaluations: list[Evaluation], installed: Installed, context: Context) -> list[str]:
    """For each, why vLLM cannot serve it, or nothing. Each architecture is asked about once."""
    if not (vllm := choice.vllm_among(installed)):
        return [choice.NO_VLLM] * len(evaluations)
    executor = context.executor
    memos = [_memo(evaluation, executor.device, vllm) for evaluation in evaluations]
    trusts_memory = executor.is_one_machine and not context.stored.rescore
    # Only a yes is taken from memory, since an obstacle may have been put right.
    questions = {
        memo: (e.checkpoint.name, e.checkpoint.outline, e.spec(executor.device, 1))
        for memo, e in zip(memos, evaluations, strict=True)
        if e.request.may_use_vllm and not (trusts_memory and memo.read() == "")
    }
    ask = partial(_ask_vllm, list(questions.values()), context.cache)
    obstacles = dict(
        zip(questions, executor.ask(ask, alone=True) if questions else [], strict=True)
    )
    for memo, obstacle in obstacles.items() if executor.is_one_machine else ():
        memo.write(obstacle)
    return [obstacles.get(memo, "") for memo in memos]


def _memo(evaluation: Evaluation, device: str, vllm: Versions) -> Memo:
    """Where this machine keeps why vLLM cannot serve the model, which is empty if it can."""
    checkpoint = evaluation.checkpoint
    settings = evaluation.dtype, evaluation.options, checkpoint.given.trust_remote_code
    return Memo("vllm-obstacles", [checkpoint.architecture, settings, device, vllm])


def _ask_vllm(questions: list[tuple[str, Source, EngineSpec]], cache: CheckpointCache) -> list[str]:
    obstacles = []
    for name, outline, spec in questions:
        with cache.hold(outline) as (model, revision):
            found = choice.obstacle_to_vllm(name, replace(spec, model=model, revision=revision))
        obstacles.append(found)
    return obstacles
