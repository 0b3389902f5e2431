"""A job becomes evaluations. All that can be seen to be wrong without a worker is refused."""

import math
import uuid
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ray_eval.core.errors import InputError, suggest
from ray_eval.core.files import Location
from ray_eval.core.fingerprints import sharing_memory
from ray_eval.core.progress import Progress
from ray_eval.corpus.listing import CorpusFiles, find_corpus, refusing_unreadable, shots_in_name
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.fleet import Absent, find_fleet
from ray_eval.spec.job import Job, Protocol, Setting, scores_in_part, settings_of
from ray_eval.spec.windows import RULES, TASK, Windowing
from ray_eval.steps.engine_choice import asked_engine, check_model
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.in_memory import written_out
from ray_eval.steps.sampling import drawn_from, sampling_of
from ray_eval.store.cache import files_index, outline_folder
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from ray_eval.store.store import Store


class Resolved(NamedTuple):
    evaluations: list[Evaluation]
    absent: list[Absent]
    store: Store
    cache: CheckpointCache


def resolve(
    job: Job, progress: Progress, rescore: bool = False, *, is_dry: bool = False
) -> Resolved:
    progress.status("Finding models and corpora")
    # A rescoring trusts nothing that is remembered, since a command or factory may read any file.
    occasion = uuid.uuid4().hex if rescore else ""
    cache = CheckpointCache(job.checkpoint_cache_gb, job.patience, occasion)
    with sharing_memory(files_index(Location.parse(job.out)), afresh=rescore):
        evaluations, absent = expand(written_out(job), cache)
        store = open_store(job.out, job.patience, writes=True, migrates=not is_dry)
    _check_baselines(job, evaluations, absent, store)
    for model, outcome, reason in absent:
        fate = "is left for the next run" if outcome == "waiting" else "cannot be scored"
        progress.note(f"{model} {fate}: {reason.rstrip('.')}.")
    return Resolved(evaluations, absent, store, cache)


def expand(job: Job, cache: CheckpointCache) -> tuple[list[Evaluation], list[Absent]]:
    """Every combination in the job, by model, and a gate's reference first; and what must wait."""
    models = (job.gate.reference, *job.models) if job.gate else job.models
    for model in models:
        check_model(model, job)
    samplings = [sampling_of(corpus, job) for corpus in job.corpora]
    with refusing_unreadable():
        corpora = checked_corpora(job, [find_corpus(drawn_from(one, job)) for one in job.corpora])
        fleet = find_fleet(job, cache, partial(outline_folder, Location.parse(job.out)))
    # A gate's models must see the same windows, so the tightest limit holds for all.
    tightest = min(fleet.checkpoints, key=lambda one: one.context_limit or math.inf, default=None)
    evaluations, absent = [], list(fleet.absent)
    for checkpoint in fleet.checkpoints:
        try:
            given = checkpoint.given
            chosen = asked_engine(checkpoint, job), given.dtype or job.dtype
            limiting = tightest if job.gate and tightest else checkpoint
            cuts = [windowings_of(job, corpus, limiting) for corpus in corpora]
        except InputError as error:
            if job.gate or not checkpoint.is_match:
                raise
            absent.append(Absent(checkpoint.name, "failed", str(error)))
        else:
            evaluations += [
                Evaluation(checkpoint, corpus, cut, *chosen, sampling=sampling)
                for corpus, sampling, own in zip(corpora, samplings, cuts, strict=True)
                for cut in own
            ]
    return evaluations, absent


def checked_corpora(job: Job, corpora: list[CorpusFiles]) -> list[CorpusFiles]:
    for corpus in (corpus for corpus in corpora if scores_in_part(corpus.given)):
        for protocol in (p for p in job.protocols if RULES[p.name].reading.join != "none"):
            raise InputError(
                f"{corpus.name} holds prompts or chats, and {protocol.name} would concatenate "
                "them. Use a protocol that keeps documents apart, such as sliding."
            )
    for_tasks = any(one.shots or one.shots_from or one.answers for one in job.corpora)
    if (for_tasks or (job.gate and job.gate.max_acc_drop)) and not any(
        c.given.task for c in corpora
    ):
        raise InputError(
            "Shots, answers and a limit on accuracy go with a task, and no corpus is one. Give "
            "records with a context, choices and an answer, or set --task."
        )
    return _named_apart(corpora)


def windowings_of(job: Job, corpus: CorpusFiles, checkpoint: Checkpoint) -> list[Windowing]:
    """One for each of the job's settings. A task's are all alike, and so are scored once."""
    asked = [(protocol, setting) for protocol in job.protocols for setting in settings_of(protocol)]
    cuts = [_windowing(protocol, setting, checkpoint) for protocol, setting in asked]
    if not corpus.given.task:
        return cuts
    usual = Windowing(TASK, 0).rule.default_context
    named = [setting.context for _, setting in asked if setting.context]
    context = max(named, default=min(usual, checkpoint.context_limit or usual))
    return [Windowing(TASK, context)] * len(cuts)


def _check_baselines(
    job: Job, evaluations: list[Evaluation], absent: list[Absent], store: Store
) -> None:
    wanted = {model.baseline or job.watch.baseline or "" for model in job.models} - {""}
    known = {e.checkpoint.name for e in evaluations} | {one.model for one in absent}
    if wanted - known:
        stored = indexed_results(store)
        known |= set(stored["model"])
        for name in sorted(wanted - known - set(stored["evaluation_id"])):
            raise InputError(
                f"The baseline {name!r} is neither in the job nor stored. {suggest(name, known)}"
            )


def _windowing(protocol: Protocol, setting: Setting, checkpoint: Checkpoint) -> Windowing:
    rule, limit = RULES[protocol.name], checkpoint.context_limit
    context = setting.context or min(rule.default_context, limit or rule.default_context)
    if (most := checkpoint.longest_context) and context > most:
        raise InputError(
            f"{checkpoint.name} has a limit of {most} tokens, below the context of {context}. "
            f"Use a context of at most {most}."
        )
    stride = (setting.stride or context // 2) if rule.has_stride else None
    rule.check_stride(stride, context)
    return Windowing(protocol.name, context, stride, protocol.max_windows)


def _named_apart(corpora: list[CorpusFiles]) -> list[CorpusFiles]:
    """Two files called test.jsonl go by their whole paths."""
    uses = Counter(name for name, _ in {(corpus.name, corpus.location) for corpus in corpora})
    return [
        replace(corpus, name=corpus.given.name or f"{corpus.location}{shots_in_name(corpus.given)}")
        if uses[corpus.name] > 1
        else corpus
        for corpus in corpora
    ]
