"""Foresees what a job has to do, starts the executor that suits that, and tells the user."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ray_eval.core.progress import Progress
from ray_eval.executors.choice import Work, joins_cluster, start_executor, text_bytes
from ray_eval.executors.sizing import device_here
from ray_eval.spec.job import Job
from ray_eval.steps.assignment import why_not_by_document
from ray_eval.steps.context import Context
from ray_eval.steps.engine_choice import choose_from_memory, likely_choices
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.resolve import Resolved, resolve
from ray_eval.steps.stored import Stored
from ray_eval.steps.workloads import workloads_of
from ray_eval.store.files import is_store
from ray_eval.store.index import indexed_results
from ray_eval.store.leases import using
from ray_eval.store.opening import open_store


@contextmanager
def resolving(
    job: Job, progress: Progress, rescore: bool = False, *, is_dry: bool = False
) -> Iterator[Resolved]:
    """Resolves the job, and keeps `clean` and `forget` from its store until the block ends."""
    with early_lease(job):
        resolved = resolve(job, progress, rescore, is_dry=is_dry)
        with using(resolved.store):
            yield resolved


def early_lease(job: Job) -> AbstractContextManager[None]:
    """Guards what resolving writes. It makes no store for a job that may yet be refused."""
    has_texts = not all(isinstance(corpus.source, str) for corpus in job.corpora)
    if has_texts or is_store(job.out):
        return using(open_store(job.out, job.patience, writes=True, migrates=False))
    return nullcontext()


@contextmanager
def started(
    job: Job,
    resolved: Resolved,
    progress: Progress,
    rescore: bool,
    verbose: bool,
    *,
    scores: bool = True,
    goes_on: bool = False,
) -> Iterator[Context]:
    """If the job `goes_on`, more models like these will come, though these may all be stored."""
    evaluations, _, store, cache, _ = resolved
    stored = Stored(job, store, rescore)
    if joins_cluster(job):  # only its nodes can choose the engines, and so tell what is stored
        work = Work(text_bytes=_text_bytes(evaluations))
    elif goes_on:
        work = Work(likely_choices(evaluations, device_here(job)), _text_bytes(evaluations))
    else:
        work = _foreseen(evaluations, device_here(job), stored)
    if not scores:
        work = work._replace(to_score=())
    with start_executor(job, store, cache, progress, work, verbose) as executor:
        executor.check_files(evaluations)
        models = count_models(evaluations)
        yield Context(job, store, cache, stored, executor, progress, models, keeps_workers=goes_on)


def count_models(evaluations: list[Evaluation]) -> int:
    return len({evaluation.checkpoint.name for evaluation in evaluations})


def look_ahead(evaluations: list[Evaluation], context: Context) -> None:
    """Tells the user what is stored, and the executor which model comes first."""
    to_score = context.stored.to_score(evaluations)
    reused = len({one.id for one in evaluations}) - len(to_score)
    if reused and to_score:
        context.progress.note(f"{reused:,} evaluation(s) already stored.")
    elif reused:
        context.progress.note("All results are stored; nothing to score.")
    # A gate's reference that has its result may also have all that its candidates need.
    missing = [one for one in context.stored.missing(to_score) if not one.is_served]
    executor = context.executor
    first = next(workloads_of(missing, executor.device, executor.threads), None)
    if first:
        executor.expect(first[0])


def explain_no_reuse(evaluations: list[Evaluation], context: Context) -> None:
    """Speaks up where a model has a result on another version or selection of the corpus."""
    stored = context.stored
    missing = [] if stored.rescore else stored.missing(evaluations)
    reasons = {one: why_not_by_document(one.windowing, stored.measures(one)) for one in missing}
    if not any(reasons.values()):
        return
    index = indexed_results(context.store)
    for evaluation, why in reasons.items():
        alike = index.filter(
            revision=evaluation.checkpoint.fingerprint,
            corpus=evaluation.corpus.name,
            protocol=evaluation.windowing.protocol,
            context=evaluation.windowing.context,
        )
        if why and (alike["corpus_fingerprint"] != evaluation.corpus.fingerprint).any():
            name = evaluation.corpus.name
            told = f"{name} is scored in full, and no stored document is reused: {why}."
            context.progress.note(told, once=True)


def _foreseen(evaluations: list[Evaluation], device: str, stored: Stored) -> Work:
    chosen = choose_from_memory(evaluations, device)
    if chosen is None:
        return Work(likely_choices(evaluations, device), _text_bytes(evaluations))
    chosen = stored.answering(chosen)
    to_score = stored.to_score(chosen)
    return Work(to_score, _text_bytes([*to_score, *filter(stored.missing_of_text, chosen)]))


def _text_bytes(evaluations: list[Evaluation]) -> int:
    corpora = {evaluation.corpus.fingerprint: evaluation.corpus for evaluation in evaluations}
    return sum(map(text_bytes, corpora.values()))
