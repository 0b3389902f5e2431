"""What a job's keys say about stopping early, and where that cannot be done."""

from ray_eval.core.errors import InputError
from ray_eval.measures.catalog import measures_for
from ray_eval.spec.job import Corpus, Job
from ray_eval.spec.windows import Windowing
from ray_eval.steps.assignment import why_not_by_document
from ray_eval.steps.evaluation import Sampling


def sampling_of(corpus: Corpus, job: Job) -> Sampling | None:
    if not (key := _asking_key(corpus, job)):
        return None
    for protocol in job.protocols:
        if why := why_not_by_document(Windowing(protocol.name, 2, None, protocol.max_windows), ()):
            raise InputError(
                f"{key} draws documents one by one, and {why}. Use a protocol that keeps them "
                f"apart and whole, such as sliding, or remove {key}."
            )
    for measure in (one for one in measures_for(job, {}) if not one.is_by_document):
        raise InputError(
            f"{key} cannot estimate {measure.title}. Ask for that in a job of its own, or use "
            "'sample' in its place."
        )
    limits_domains = job.gate and job.gate.early_stop and job.gate.domains
    is_by_domain = bool(corpus.precision_per_domain or limits_domains)
    return Sampling(corpus.seed, corpus.precision, corpus.precision_per_domain, is_by_domain)


def drawn_from(corpus: Corpus, job: Job) -> Corpus:
    """The whole that a sample stands for, whose fingerprint it shares."""
    if not _asking_key(corpus, job):
        return corpus
    seed = corpus.seed if corpus.sample or corpus.sample_per_domain or corpus.shots else 0
    return corpus.model_copy(update={"precision": None, "precision_per_domain": None, "seed": seed})


def _asking_key(corpus: Corpus, job: Job) -> str | None:
    keys = [key for key in ("precision", "precision_per_domain") if getattr(corpus, key)]
    return next(iter(keys), "early_stop" if job.gate and job.gate.early_stop else None)
