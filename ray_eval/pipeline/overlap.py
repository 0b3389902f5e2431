"""Searches training text for a test set's documents, and writes the `overlaps` table."""

import json
import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.core.fingerprints import digest
from ray_eval.core.progress import Progress
from ray_eval.corpus import pieces
from ray_eval.corpus.listing import CorpusFiles, find_corpus, refusing_unreadable
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.executors.choice import Work, start_executor, text_bytes
from ray_eval.measures.overlap.search import Search, TrainingBatch, about_training_text
from ray_eval.models.cache import CheckpointCache
from ray_eval.pipeline.starting import early_lease
from ray_eval.spec.job import DEFAULT_OUT, Corpus, Job, is_of_lm_eval
from ray_eval.spec.job_file import make_job
from ray_eval.steps.executor import Executor
from ray_eval.steps.in_memory import written_out
from ray_eval.steps.rendering import rendered
from ray_eval.store.leases import using
from ray_eval.store.opening import open_store

GivenCorpus = Corpus | dict[str, Any] | str | os.PathLike[str] | pl.DataFrame

_SELECTION_KEYS = ("max_documents", "exclude_ids", "min_chars", "sample", "sample_per_domain")


def overlap(
    corpus: GivenCorpus,
    train: GivenCorpus | Sequence[GivenCorpus],
    *,
    out: str | os.PathLike[str] = DEFAULT_OUT,
    ngram: int = 13,
    max_share: float = 0.2,
    address: str | None = None,
) -> pl.DataFrame:
    """Finds the documents of `corpus` that repeat one another, or the training text.

    Returns and stores their rows of `overlaps`. A document is flagged if it is a repeat, or if more
    than `max_share` of its words lie in runs of `ngram` words that `train` has too.
    """
    if not (2 <= ngram <= 1000 and 0 <= max_share < 1):
        raise InputError("Give an n-gram of 2 to 1,000 words, and a share from 0 to below 1.")
    trains = list(train) if isinstance(train, list | tuple) else [train]
    if not trains:
        raise InputError("There is no training text. Give --train.")
    given = {"corpora": [corpus, *trains], "out": out, "address": address, "device": "cpu"}
    job = make_job(given | {"models": "none"})

    with Progress() as progress, early_lease(job):
        progress.status("Finding the corpora")
        job = _on_files(job, progress)
        test, training = _find_corpora(job)
        search = Search(open_store(job.out, job.patience, writes=True), test, ngram)
        batches = [batch for files in training for batch in _batches_of(files)]
        work = Work(text_bytes=sum(map(text_bytes, [test, *training])))
        cache = CheckpointCache(job.checkpoint_cache_gb)
        with (
            using(search.store),
            start_executor(job, search.store, cache, progress, work) as executor,
        ):
            documents = _search(search, batches, executor, progress)
    for files in test, *training:
        if files.has_changed():
            search.forget()
            raise InputError(f"{files.location} changed while it was read. Run the command again.")

    sources = sorted(str(files.location) for files in training)
    is_repeat = pl.col("duplicate_of").is_not_null()
    rows = documents.with_columns(
        corpus=pl.lit(test.name),
        text_fingerprint=pl.lit(test.text_fingerprint),
        train=pl.lit(json.dumps(sources, ensure_ascii=False)),
        ngram=ngram,
        is_flagged=is_repeat | (pl.col("share").fill_null(0) > max_share),
    )
    key = f"{test.text_fingerprint}-{digest(sources)[:8]}"
    search.store.write_table("overlaps", key, [rows])
    return search.store.read_table("overlaps", key)


def _on_files(job: Job, progress: Progress) -> Job:
    """A task of lm-eval is searched for without its examples, as one corpus."""
    test, *training = written_out(job).corpora
    if any(map(is_of_lm_eval, training)):
        raise InputError("A task of lm-eval cannot be the training text. Give files to --train.")
    if is_of_lm_eval(test):
        alone = job.model_copy(
            update={"corpora": (Corpus(source=test.source, name=test.name, shots=0),)}
        )
        store = partial(open_store, job.out, job.patience, writes=True)
        first, *others = rendered(alone, store, progress).corpora
        if others:
            raise InputError(f"{test.source} is several corpora. Search for one task at a time.")
        test = first
    return job.model_copy(update={"corpora": (test, *training)})


def _find_corpora(job: Job) -> tuple[CorpusFiles, list[CorpusFiles]]:
    """Returns the test set, which is the job's first corpus, and the training text."""
    corpora = [_without_selection(corpus) for corpus in job.corpora]
    with refusing_unreadable():
        test = find_corpus(corpora[0])
        with about_training_text():
            training = [find_corpus(corpus, only_text=True) for corpus in corpora[1:]]
    for files in test, *training:
        if files.holds_ids:
            raise InputError(
                f"{files.location} holds token ids. Give the text that they came from, or name its "
                "field if the records have it."
            )
    _check_apart(test, training)
    return test, training


def _without_selection(corpus: Corpus) -> Corpus:
    """Selects all of a corpus, so that the answer holds for any selection that is scored."""
    defaults = {key: Corpus.model_fields[key].default for key in _SELECTION_KEYS}
    return corpus.model_copy(update=defaults)


def _check_apart(test: CorpusFiles, training: list[CorpusFiles]) -> None:
    test_paths = {_real_path(file) for file in test.files}
    for corpus in training:
        for file in corpus.files:
            if _real_path(file) in test_paths:
                raise InputError(
                    f"The training text includes {file.location}, part of the test set, so all of "
                    "that would be flagged. Narrow --train with a glob."
                )


def _real_path(file: CorpusFile) -> str:
    return os.path.realpath(file.location.path) if file.location.is_local else file.location.url


def _batches_of(files: CorpusFiles) -> list[TrainingBatch]:
    key = digest([files.fingerprint, pieces.PIECE_BYTES])
    return [
        TrainingBatch(f"{key}-{number}", files.given, batch)
        for number, batch in enumerate(pieces.batches(files.files, files.given))
    ]


def _search(
    search: Search, batches: list[TrainingBatch], executor: Executor, progress: Progress
) -> pl.DataFrame:
    """Runs the search's steps, which pass their hashes through the store and not the driver."""
    progress.status(f"Indexing {search.test.name}")
    list(executor.map(_index, [search]))
    for done, _ in enumerate(executor.map(partial(_scan, search), batches), start=1):
        progress.status(f"Searching the training text: {done / len(batches):.0%}")
    return next(executor.map(search.conclude, [batches]))


def _index(search: Search) -> None:
    pieces.read_patiently([Piece.whole(search.test.files[-1])], 0, search.index)


def _scan(search: Search, batch: TrainingBatch) -> None:
    pieces.read_patiently(batch.pieces, search.store.patience, lambda: search.scan(batch))
