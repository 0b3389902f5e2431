"""A job becomes evaluations. All that can be seen to be wrong without a worker is refused."""

import contextlib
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
from ray_eval.corpus.listing import CorpusFiles, find_corpus, prompting_in_name, refusing_unreadable
from ray_eval.measures.catalog import measures_for
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.checkpoint import Checkpoint
from ray_eval.models.fleet import Absent, find_fleet
from ray_eval.spec.job import Corpus, Job, Protocol, Setting, scores_in_part, settings_of
from ray_eval.spec.windows import RULES, TASK, Rule, Windowing
from ray_eval.steps.assignment import why_not_by_document
from ray_eval.steps.engine_choice import asked_dtype, asked_engine, check_model
from ray_eval.steps.evaluation import Evaluation, Sampling
from ray_eval.steps.in_memory import written_out
from ray_eval.steps.rendering import rendered
from ray_eval.steps.servers import resumed
from ray_eval.steps.suites import suites_of
from ray_eval.stopping.base import rules_for
from ray_eval.store.cache import files_index, outline_folder
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite


class Resolved(NamedTuple):
    evaluations: list[Evaluation]
    absent: list[Absent]
    store: Store
    cache: CheckpointCache
    suites: list[ResolvedSuite]


def resolve(
    job: Job, progress: Progress, rescore: bool = False, *, is_dry: bool = False
) -> Resolved:
    progress.status("Finding models and corpora")
    # A rescoring trusts nothing that is remembered, since a command or factory may read any file.
    occasion = uuid.uuid4().hex if rescore else ""
    cache = CheckpointCache(job.checkpoint_cache_gb, job.patience, occasion)
    unmigrated = partial(open_store, job.out, job.patience, writes=True, migrates=False)
    with sharing_memory(files_index(Location.parse(job.out)), afresh=rescore):
        on_files = rendered(written_out(job), unmigrated, progress, rescore)
        evaluations, absent, suites = expand(on_files, cache)
        store = open_store(job.out, job.patience, writes=True, migrates=not is_dry)
    _check_baselines(job, evaluations, absent, store)
    if not rescore:
        evaluations = [resumed(evaluation, store) for evaluation in evaluations]
    for model, outcome, reason in absent:
        fate = "is left for the next run" if outcome == "waiting" else "cannot be scored"
        progress.note(f"{model} {fate}: {reason.rstrip('.')}.")
    return Resolved(evaluations, absent, store, cache, suites)


def expand(
    job: Job, cache: CheckpointCache
) -> tuple[list[Evaluation], list[Absent], list[ResolvedSuite]]:
    """Returns every combination in the job, by model and with a gate's reference first.

    It also returns the models that cannot be scored now, and the suites.
    """
    models = (job.gate.reference, *job.models) if job.gate else job.models
    for model in models:
        check_model(model, job)
    samplings = [sampling_of(corpus, job) for corpus in job.corpora]
    with refusing_unreadable():
        corpora = checked_corpora(job, [_find_whole(corpus, job) for corpus in job.corpora])
        suites = suites_of(job, corpora)
        fleet = find_fleet(job, cache, partial(outline_folder, Location.parse(job.out)))

    # A gate's models must see the same windows, so the tightest limit holds for all.
    tightest = min(fleet.checkpoints, key=_tightness, default=None)
    evaluations = []
    absent = list(fleet.absent)
    for number, checkpoint in enumerate(fleet.checkpoints):
        limiting = tightest if job.gate and tightest else checkpoint
        try:
            engine = asked_engine(checkpoint, job)
            dtype = asked_dtype(checkpoint, job)
            for corpus in corpora:  # its own limit holds too, if the tightest has stretched its own
                windowings_of(job, corpus, checkpoint)
            evaluations += [
                Evaluation(
                    checkpoint,
                    corpus,
                    windowing,
                    engine,
                    dtype,
                    sampling=sampling,
                    seed=given.seed,
                    is_default_context=windowing in default_windowings(job, corpus, checkpoint),
                    model_number=number,
                )
                for given, corpus, sampling in zip(job.corpora, corpora, samplings, strict=True)
                for windowing in windowings_of(job, corpus, limiting)
            ]
        except InputError as error:
            if job.gate or not checkpoint.is_match:
                raise
            absent.append(Absent(checkpoint.name, "failed", str(error)))
    return evaluations, absent, suites


def sampling_of(corpus: Corpus, job: Job) -> Sampling | None:
    """This is the one place that refuses to sample, where documents cannot be drawn apart."""
    rules = rules_for(job, corpus)
    if not rules:
        return None
    key = next((name for name in rules[0].corpus_keys if getattr(corpus, name)), rules[0].key)
    for protocol in job.protocols:
        why = why_not_by_document(Windowing(protocol.name, 2, None, protocol.max_windows))
        if why:
            raise InputError(
                f"{key} draws documents one by one, and {why}. Use a protocol that keeps them "
                f"apart and whole, such as sliding, or remove {key}."
            )
    for measure in measures_for(job):
        if not measure.is_by_document:
            raise InputError(
                f"{key} cannot estimate {measure.title}. Ask for that in a job of its own, or use "
                "'sample' in its place."
            )
    return Sampling(corpus.seed, rules, any(rule.is_by_domain for rule in rules))


def whole_of(corpus: Corpus, job: Job) -> Corpus:
    """Returns it without the keys that leave its documents as they are, for its fingerprint."""
    keys = [key for rule in rules_for(job, corpus) for key in rule.corpus_keys]
    if not (corpus.sample or corpus.sample_per_domain or corpus.shots):
        keys.append("seed")
    return corpus.model_copy(update={key: type(corpus).model_fields[key].default for key in keys})


def checked_corpora(job: Job, corpora: list[CorpusFiles]) -> list[CorpusFiles]:
    joining = [one.name for one in job.protocols if RULES[one.name].reading.join != "none"]
    for corpus in corpora:
        if joining and scores_in_part(corpus.given):
            raise InputError(
                f"{corpus.name} holds prompts or chats, and {joining[0]} would concatenate "
                "them. Use a protocol that keeps documents apart, such as sliding."
            )
    has_task_keys = any(
        one.shots or one.shots_from or one.answers or one.chat_template for one in job.corpora
    )
    limits_accuracy = job.gate and job.gate.max_acc_drop
    if (has_task_keys or limits_accuracy) and not any(one.given.task for one in corpora):
        raise InputError(
            "Shots, answers, chat_template and a limit on accuracy go with a task, and no corpus "
            "is one. Give records with a context, choices and an answer, or set --task."
        )
    return _named_apart(corpora)


def windowings_of(job: Job, corpus: CorpusFiles, checkpoint: Checkpoint) -> list[Windowing]:
    """Returns one for each of the job's settings. A task's are all alike, and so scored once."""
    asked = [(protocol, setting) for protocol in job.protocols for setting in settings_of(protocol)]
    windowings = [_windowing(protocol, setting, checkpoint) for protocol, setting in asked]
    if not _has_own_protocol(corpus):
        return windowings
    rule = Windowing(TASK, 0).rule
    named = [setting.context for _, setting in asked if setting.context]
    context = max(named, default=_default_context(rule, checkpoint))
    context = min(context, _longest_context(rule, checkpoint) or context)
    return [Windowing(TASK if corpus.given.task else "lm-eval", context)] * len(windowings)


def default_windowings(job: Job, corpus: CorpusFiles, checkpoint: Checkpoint) -> list[Windowing]:
    """Returns those in which the job leaves the model its own default context."""
    protocols = tuple(protocol for protocol in job.protocols if not protocol.context)
    if _has_own_protocol(corpus) and protocols != job.protocols:
        return []
    return windowings_of(job.model_copy(update={"protocols": protocols}), corpus, checkpoint)


def _has_own_protocol(corpus: CorpusFiles) -> bool:
    return bool(corpus.given.task or corpus.grader)


def _find_whole(corpus: Corpus, job: Job) -> CorpusFiles:
    whole = whole_of(corpus, job)
    found = find_corpus(whole)
    if whole.seed == corpus.seed or found.grader:
        return found
    # Format 2 hashed a seed that drew nothing, except for a sample. Its results keep their ids.
    seeded = find_corpus(whole.model_copy(update={"seed": corpus.seed}))
    with contextlib.suppress(InputError):  # there is no store yet
        stored = indexed_results(open_store(job.out, job.patience))
        samples = stored.filter(format=2, seed=corpus.seed).drop_nulls("sample_of")
        has_samples = rules_for(job, corpus) and found.fingerprint in samples["corpus_fingerprint"]
        if seeded.fingerprint in stored["corpus_fingerprint"] and not has_samples:
            return seeded
    return found


def _check_baselines(
    job: Job, evaluations: list[Evaluation], absent: list[Absent], store: Store
) -> None:
    wanted = {model.baseline or job.watch.baseline or "" for model in job.models} - {""}
    known = {one.checkpoint.name for one in evaluations} | {one.model for one in absent}
    if wanted <= known:
        return
    stored = indexed_results(store)
    known |= set(stored["model"])
    unknown = wanted - known - set(stored["evaluation_id"])
    if unknown:
        name = min(unknown)
        raise InputError(
            f"The baseline {name!r} is neither in the job nor stored. {suggest(name, known)}"
        )


def _tightness(checkpoint: Checkpoint) -> tuple[float, bool]:
    return checkpoint.context_limit or math.inf, checkpoint.server is None


def _default_context(rule: Rule, checkpoint: Checkpoint) -> int:
    limits = rule.default_context, checkpoint.context_limit, _longest_context(rule, checkpoint)
    return min(filter(None, limits))


def _longest_context(rule: Rule, checkpoint: Checkpoint) -> int | None:
    """A server's limit also counts a last token that an engine would not feed."""
    most = checkpoint.longest_context
    return most - rule.unfed if most and checkpoint.server else most


def _windowing(protocol: Protocol, setting: Setting, checkpoint: Checkpoint) -> Windowing:
    rule = RULES[protocol.name]
    context = setting.context or _default_context(rule, checkpoint)
    most = _longest_context(rule, checkpoint)
    if most and context > most:
        raise InputError(
            f"{checkpoint.name} has a limit of {most} tokens, below the context of {context}. "
            f"Use a context of at most {most}."
        )
    stride = (setting.stride or context // 2) if rule.has_stride else None
    rule.check_stride(stride, context)
    return Windowing(protocol.name, context, stride, protocol.max_windows)


def _named_apart(corpora: list[CorpusFiles]) -> list[CorpusFiles]:
    """Two files that are both called test.jsonl go by their whole paths."""
    # A task of lm-eval is the same one in any group that leaves it as it is.
    of_tasks = {corpus.fingerprint: corpus.location for corpus in corpora if corpus.grader}
    places = {(one.name, of_tasks.get(one.fingerprint, one.location)) for one in corpora}
    uses = Counter(name for name, _ in places)
    named = []
    for corpus in corpora:
        long_name = corpus.given.name or f"{corpus.location}{prompting_in_name(corpus.given)}"
        named.append(replace(corpus, name=long_name) if uses[corpus.name] > 1 else corpus)
    return named
