"""Foresees what a job has to do, and starts the executor that suits that."""

from collections.abc import Iterator
from contextlib import contextmanager

from ray_eval.core.progress import Progress
from ray_eval.executors.choice import Work, joins_cluster, start_executor, text_bytes
from ray_eval.executors.sizing import device_here
from ray_eval.spec.job import Job
from ray_eval.steps.context import Context
from ray_eval.steps.engine_choice import choose_from_memory, likely_choices
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.resolve import Resolved
from ray_eval.steps.stored import Stored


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
    evaluations, _, store, cache = resolved
    stored = Stored(job, store, rescore)
    if joins_cluster(job):  # only its nodes can settle what is stored
        work = Work(text_bytes=_text_bytes(evaluations))
    elif goes_on:
        work = Work(likely_choices(evaluations, device_here(job)), _text_bytes(evaluations))
    else:
        work = _foreseen(evaluations, device_here(job), stored)
    work = work if scores else work._replace(to_score=())
    with start_executor(job, store, cache, progress, work, verbose) as executor:
        executor.check_files(evaluations)
        yield Context(job, store, cache, stored, executor, progress, limits_of(evaluations))


def limits_of(evaluations: list[Evaluation]) -> dict[str, int | None]:
    return {e.checkpoint.name: e.checkpoint.context_limit for e in evaluations}


def _foreseen(evaluations: list[Evaluation], device: str, stored: Stored) -> Work:
    known = choose_from_memory(evaluations, device)
    known = known and stored.answering(known)
    to_score = likely_choices(evaluations, device) if known is None else stored.to_score(known)
    to_score += stored.unchecked(known or ())  # which may prove wrong
    to_read = [*to_score, *filter(stored.lacking_of_text, known or ())]
    return Work(to_score, _text_bytes(to_read))


def _text_bytes(evaluations: list[Evaluation]) -> int:
    corpora = {evaluation.corpus.fingerprint: evaluation.corpus for evaluation in evaluations}
    return sum(map(text_bytes, corpora.values()))
