"""Runs the loop, and runs it again for each server whose model changed meanwhile."""

from dataclasses import replace

from ray_eval.core.errors import InputError
from ray_eval.engines.served import CHANGED
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.servers import find_server
from ray_eval.spec.job import Job
from ray_eval.steps.context import Context
from ray_eval.steps.engine_choice import choose_engines
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.loop import Checks, fill_store
from ray_eval.steps.outcomes import Outcomes, outcomes_of
from ray_eval.steps.pairs import references_among
from ray_eval.steps.servers import note_begun
from ray_eval.steps.stored import Stored
from ray_eval.store.store import Store

MOST_RESTARTS = 2


def score_each_model_whole(
    asked: list[Evaluation], chosen: list[Evaluation], context: Context, checks: Checks
) -> tuple[list[Evaluation], Outcomes]:
    """`chosen` are the `asked` with their engines. Returns those that it ended with."""
    job, store = context.job, context.store
    note_begun(job, chosen, store)
    failures = fill_store(chosen, context, checks)
    for _ in range(MOST_RESTARTS):
        renewed = _renewed(chosen, outcomes_of(chosen, failures, context), context)
        if not renewed:
            break
        _withdraw([one for one in chosen if one.checkpoint.fingerprint in renewed], store)
        asked = [
            replace(one, checkpoint=renewed[one.checkpoint.fingerprint], begun_as=None)
            if one.checkpoint.fingerprint in renewed
            else one
            for one in asked
        ]
        chosen = choose_engines(asked, context)
        again = _concerned(job, chosen, {one.fingerprint for one in renewed.values()})
        note_begun(job, again, store)
        failures |= fill_store(again, replace(context, stored=Stored(job, store, False)), checks)
    return chosen, outcomes_of(chosen, failures, context)


def _withdraw(evaluations: list[Evaluation], store: Store) -> None:
    """Keeps what the earlier model finished from being taken for last night's results."""
    for result in filter(None, (store.result(one.id) for one in evaluations)):
        store.relabel(replace(result, withdrawn=CHANGED))


def _concerned(job: Job, evaluations: list[Evaluation], fingerprints: set[str]) -> list[Evaluation]:
    """Returns these servers' evaluations after a gate's reference's, or all if that is one."""
    references = references_among(job, evaluations)
    if any(one.fingerprint in fingerprints for one in references):
        return evaluations
    return references + [one for one in evaluations if one.fingerprint in fingerprints]


def _renewed(
    evaluations: list[Evaluation], outcomes: Outcomes, context: Context
) -> dict[str, Checkpoint]:
    """Finds each server that changed again, and returns it by its earlier fingerprint."""
    job = context.job
    references = references_among(job, evaluations)
    renewed = {}
    for evaluation in evaluations:
        old = evaluation.checkpoint
        has_changed = outcomes.failures.get(evaluation.id, "").startswith(CHANGED)
        if not has_changed or old.fingerprint in renewed:
            continue
        context.progress.note(f"{old.name}: {CHANGED}, so it is scored afresh.")
        is_candidate = bool(job.gate) and evaluation not in references
        try:
            renewed[old.fingerprint] = find_server(
                old.given, job.patience, is_candidate=is_candidate
            )
        except InputError as error:
            context.progress.note(str(error))
    return renewed
