"""Chooses each evaluation's engine and dtype, by what the machines that will score it can do."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.core.fingerprints import Memo
from ray_eval.core.versions import Versions
from ray_eval.engines import catalog, choice
from ray_eval.engines.base import Ability, EngineSpec
from ray_eval.engines.choice import Obstacles
from ray_eval.engines.declaration import Declaration, Request
from ray_eval.engines.hardware import Device, device_of
from ray_eval.measures.catalog import needs_of
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.sources import Source
from ray_eval.spec import engine_options
from ray_eval.spec.job import Job, Model, is_served, name_of
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.pairs import references_of

Installed = dict[str, Versions]


class _Probe(NamedTuple):
    """Asks an engine whether it can run one architecture."""

    engine: Declaration
    name: str
    outline: Source
    spec: EngineSpec
    memo: Memo
    """Keeps the answer on this machine. An empty answer means that it can."""


def check_model(model: Model, job: Job) -> None:
    """Refuses a model that no allowed engine takes, before any of its files are read."""
    engine = model.engine or job.engine
    request = Request(name_of(model), engine, model.engine_options, None, model.dtype or job.dtype)
    if is_served(model):
        request = replace(request, format=engine_options.SERVER)
    elif model.factory:
        request = replace(request, format="module")
    elif engine_options.is_gguf(model.source):
        request = replace(request, format="gguf")
    choice.candidates(request)


def asked_engine(checkpoint: Checkpoint, job: Job) -> str:
    """Returns the engine's name if the job alone decides it, and otherwise `auto`."""
    given = checkpoint.given
    request = _request_for(checkpoint, given.engine or job.engine, given.dtype or job.dtype)
    spec = EngineSpec("auto", "", "auto", "auto", 0, options=request.options, own=checkpoint.own)
    return choice.narrow(request, spec, needs_of(job))


def asked_dtype(checkpoint: Checkpoint, job: Job) -> str:
    """The job's dtype is meant for the models that it loads."""
    return "auto" if checkpoint.server else checkpoint.given.dtype or job.dtype


def choose_engines(evaluations: list[Evaluation], context: Context) -> list[Evaluation]:
    """Returns the evaluations with no `auto` left, which gives them their ids."""
    executor = context.executor
    if executor.is_one_machine:
        remembered = choose_from_memory(evaluations, executor.device)
        if remembered is not None and not any(map(_may_have_moved, evaluations, remembered)):
            remembered = context.stored.answering(remembered)
            if not context.stored.to_score(remembered):
                return remembered

    context.progress.status("Choosing engines")
    device, installed = _describe_workers(context)
    obstacles = _obstacles(evaluations, device, installed, context)
    needs = needs_of(context.job)
    references = references_of(context.job, evaluations)
    chosen = []
    for asked, own_obstacles, reference in zip(evaluations, obstacles, references, strict=True):
        evaluation, remark = _with_engine(asked, own_obstacles, device, installed)
        checkpoint = evaluation.checkpoint
        own_needs = _needs_of_server(needs, context.job, reference) if checkpoint.server else needs
        choice.check_able(checkpoint.name, evaluation.spec(device.kind, 1), own_needs)
        if checkpoint.server:
            where = checkpoint.server.snapshot.description
            if reference and checkpoint.server.why_not_sampled:
                remark = f". It has no sampled KLD: {checkpoint.server.why_not_sampled.rstrip('.')}"
        else:
            executor.check_room(engine_options.width(evaluation.options))
            in_dtype = "" if evaluation.keeps_file_types else f" in {evaluation.dtype}"
            where = f"{evaluation.engine}{in_dtype} on the {device.kind.upper()}"
        who = checkpoint.given.series or checkpoint.name
        context.progress.note(f"{who}: {where}{remark}.", once=True)
        chosen.append(evaluation)
    return context.stored.answering(chosen)


def choose_from_memory(evaluations: list[Evaluation], device: str) -> list[Evaluation] | None:
    """Returns what this machine would choose, or None if it would have to import an engine."""
    here = device_of(device)
    installed = catalog.installed()
    chosen = []
    for evaluation in evaluations:
        remembered = _from_memory(evaluation, here, installed)
        if remembered is None:
            return None
        chosen.append(remembered)
    return chosen


def likely_choices(evaluations: list[Evaluation], device: str) -> list[Evaluation]:
    """Returns what this machine would choose if every probe that it has not made succeeded."""
    here = device_of(device)
    installed = catalog.installed()
    return [
        _from_memory(evaluation, here, installed)
        or _with_engine(evaluation, {}, here, installed)[0]
        for evaluation in evaluations
    ]


def _needs_of_server(
    needs: dict[Ability, str], job: Job, reference: Evaluation | None
) -> dict[Ability, str]:
    """In a gate its likeliest tokens stand in for logits, and only a reference may need states."""
    if not job.gate:
        return needs
    return {} if reference else {one: needs[one] for one in needs.keys() - {Ability.LOGITS}}


def _may_have_moved(asked: Evaluation, remembered: Evaluation) -> bool:
    """Says whether an engine was passed over that may have been built again since."""
    best = choice.candidates(_request(asked))[0]
    is_passed_over = best.is_rebuilt_in_place and best.name != remembered.engine
    return is_passed_over and best.name in catalog.installed()


def _describe_workers(context: Context) -> tuple[Device, Installed]:
    executor = context.executor
    if executor.is_one_machine:
        return device_of(executor.device), catalog.installed()
    installed = executor.ask(catalog.installed)
    if executor.device == "cpu":
        return device_of("cpu"), installed
    return executor.ask(partial(device_of, executor.device)), installed


def _from_memory(evaluation: Evaluation, device: Device, installed: Installed) -> Evaluation | None:
    try:
        if evaluation.engine != "auto":
            # Its stored results can be found even if the engine is not installed.
            versions = {evaluation.engine: installed.get(evaluation.engine, {})}
            return _with_engine(evaluation, {}, device, versions)[0]
        obstacles = {}
        for probe in _probes(evaluation, device, installed):
            obstacle = probe.memo.read()
            if obstacle is None:
                return None
            obstacles[probe.engine.name] = obstacle
        return _with_engine(evaluation, obstacles, device, installed)[0]
    except InputError:  # the obstacle may have been removed since
        return None


def _with_engine(
    asked: Evaluation, obstacles: Obstacles, device: Device, installed: Installed
) -> tuple[Evaluation, str]:
    """Returns the evaluation with its engine, versions and dtype, and a remark on the choice."""
    engine, remark = choice.choose(_request(asked), device.kind, installed, obstacles)
    return replace(_on(engine, asked, device), versions=installed[engine.name]), remark


def _on(engine: Declaration, asked: Evaluation, device: Device) -> Evaluation:
    dtype = asked.dtype
    if dtype == "auto":
        dtype = engine.auto_dtype(_request(asked), device)
    checkpoint = asked.checkpoint
    options = engine.options_on(device, asked.options)
    if options != asked.options:
        given = checkpoint.given.model_copy(update={"engine_options": options})
        checkpoint = replace(checkpoint, given=given)
    return replace(asked, checkpoint=checkpoint, engine=engine.name, dtype=dtype)


def _request(evaluation: Evaluation) -> Request:
    return replace(
        _request_for(evaluation.checkpoint, evaluation.engine, evaluation.dtype),
        crosses_long_rope=evaluation.crosses_long_rope,
        crosses_dynamic_rope=evaluation.crosses_dynamic_rope,
    )


def _request_for(checkpoint: Checkpoint, engine: str, dtype: str) -> Request:
    return Request(
        name=checkpoint.name,
        engine=engine,
        options=checkpoint.given.engine_options,
        format=_format_of(checkpoint),
        dtype=dtype,
        is_match=checkpoint.is_match,
        config=checkpoint.config,
        own_dtype=checkpoint.own_dtype,
        quantization=checkpoint.quantization,
    )


def _format_of(checkpoint: Checkpoint) -> str:
    if checkpoint.server:
        return engine_options.SERVER
    if checkpoint.own:
        return "module"
    return "gguf" if checkpoint.is_gguf else "transformers"


def _probes(asked: Evaluation, device: Device, installed: Installed) -> list[_Probe]:
    """Returns the probes on which the choice depends."""
    checkpoint = asked.checkpoint
    probes = []
    for engine in choice.candidates(_request(asked)):
        if choice.unavailable(engine, device.kind, installed):
            continue
        if not engine.has_probe:
            break  # it will be chosen over any that follow
        spec = _on(engine, asked, device).spec(device.kind, 1)
        settings = spec.dtype, asked.options, spec.trust_remote_code
        key = [checkpoint.architecture, settings, device.kind, installed[engine.name]]
        memo = Memo(f"{engine.name}-obstacles", key)
        probes.append(_Probe(engine, checkpoint.name, checkpoint.outline, spec, memo))
    return probes


def _obstacles(
    evaluations: list[Evaluation], device: Device, installed: Installed, context: Context
) -> list[Obstacles]:
    """Runs the probes of each evaluation. Each architecture is asked about once."""
    executor = context.executor
    wanted = [_probes(evaluation, device, installed) for evaluation in evaluations]
    to_run = {probe.memo: probe for probes in wanted for probe in probes}
    if executor.is_one_machine and not context.stored.rescore:
        # Only a success is taken from memory, since an obstacle may have been removed.
        to_run = {memo: probe for memo, probe in to_run.items() if memo.read() != ""}

    answers = {}
    if to_run:
        ask = partial(_run_probes, list(to_run.values()), context.cache)
        alone = any(probe.engine.wants_own_process for probe in to_run.values())
        answers = dict(zip(to_run, executor.ask(ask, alone=alone), strict=True))
    if executor.is_one_machine:
        for memo, obstacle in answers.items():
            memo.write(obstacle)
    return [
        {probe.engine.name: answers.get(probe.memo, "") for probe in probes} for probes in wanted
    ]


def _run_probes(probes: list[_Probe], cache: CheckpointCache) -> list[str]:
    obstacles = []
    for probe in probes:
        with cache.hold(probe.outline) as (model, revision):
            spec = replace(probe.spec, model=model, revision=revision)
            obstacles.append(probe.engine.probe(probe.name, spec))
    return obstacles
