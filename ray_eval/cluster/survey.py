"""Settles each evaluation's engine and dtype by asking a node like those that will score."""

from dataclasses import replace
from typing import Any

import ray

from ray_eval import choosing
from ray_eval.choosing import Versions
from ray_eval.cluster.context import Context
from ray_eval.cluster.resources import Needs
from ray_eval.engines import options, vllm_settings
from ray_eval.engines.base import EngineSpec
from ray_eval.errors import InputError, suggest, summarize
from ray_eval.evaluation import Evaluation
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import Source


def settle(
    evaluations: list[Evaluation], context: Context
) -> tuple[list[Evaluation], dict[str, Versions]]:
    """The evaluations with no `auto` left, and the versions by engine."""
    resources, progress = context.resources, context.progress
    progress.status("Choosing engines")
    versions = _ask(ray.remote(choosing.versions_here), context)
    evaluations = [choosing.with_dtype(e, resources.device) for e in evaluations]
    if resources.is_one_machine and context.job.device == "auto":
        choosing.device_memo().write(resources.device)
    obstacles = _obstacles(evaluations, versions.get("vllm"), context)

    settled = []
    for asked, obstacle in zip(evaluations, obstacles, strict=True):
        evaluation, reason = choosing.with_engine(asked, obstacle)
        if resources.is_one_machine:  # a cluster may grow, once it is asked for workers
            resources.check_room(resources.worker_needs(options.width(evaluation.options)))
        where = f"{evaluation.engine} in {evaluation.dtype} on the {resources.device.upper()}"
        who = evaluation.checkpoint.given.series or evaluation.checkpoint.name
        progress.note(f"{who}: {where}{reason}.", once=True)
        settled.append(evaluation)
    return settled, versions


def _obstacles(evaluations: list[Evaluation], vllm: Versions | None, context: Context) -> list[str]:
    """For each, why vLLM cannot serve it, or nothing. Each architecture is asked about once."""
    if not vllm:
        return [choosing.NO_VLLM] * len(evaluations)
    device, is_local = context.resources.device, context.resources.is_one_machine
    memos = [choosing.obstacle_memo(evaluation, device, vllm) for evaluation in evaluations]
    # Only a yes is taken from memory, since an obstacle may have been put right.
    questions = {
        memo: (e.checkpoint.name, e.checkpoint.outline, e.spec(device, 1))
        for memo, e in zip(memos, evaluations, strict=True)
        if choosing.may_use_vllm(e) and not (is_local and memo.read() == "")
    }
    answers = _ask(_ask_vllm, context, list(questions.values()), context.cache) if questions else []
    obstacles = dict(zip(questions, answers, strict=True))
    for memo, obstacle in obstacles.items() if is_local else ():
        memo.write(obstacle)
    return [obstacles.get(memo, "") for memo in memos]


def _ask(task: Any, context: Context, *arguments: object) -> Any:
    # A sliver of a GPU brings the question to a node that has one.
    needs = Needs(gpus=0.01) if context.resources.device == "gpu" else Needs(cpus=0.01)
    context.resources.check_room(needs)
    call = task.options(**needs.options, max_retries=10).remote(*arguments)
    return next(context.resources.gather([call], needs))


# In a process of its own, because importing vLLM changes torch and the environment.
@ray.remote(max_calls=1)
def _ask_vllm(questions: list[tuple[str, Source, EngineSpec]], cache: CheckpointCache) -> list[str]:
    """For each model, why vLLM cannot serve it, or nothing."""
    obstacles = []
    for name, outline, spec in questions:
        with cache.hold(outline) as (model, revision):
            try:
                known = vllm_settings.option_names(spec)
                for key in spec.options.keys() - known:
                    raise InputError(
                        f"{name}: unknown engine option {key!r}. {suggest(key, known)}"
                    )
                vllm_settings.check_servable(replace(spec, model=model, revision=revision))
                obstacles.append("")
            except InputError:
                raise
            except Exception as error:  # vLLM refuses a model with errors of many types
                obstacles.append(f"vLLM cannot serve it here ({summarize(error)})")
    return obstacles
