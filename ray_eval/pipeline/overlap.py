"""From a test set and training text to the `overlaps` table."""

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
from ray_eval.measures.overlap.search import Search, Stretch, about_training_text
from ray_eval.models.cache import CheckpointCache
from ray_eval.spec.job import DEFAULT_OUT, Corpus
from ray_eval.spec.job_file import make_job
from ray_eval.steps.executor import Executor
from ray_eval.steps.in_memory import written_out
from ray_eval.store.opening import open_store

GivenCorpus = Corpus | dict[str, Any] | str | os.PathLike[str] | pl.DataFrame

_SELECTION = ("max_documents", "exclude_ids", "min_chars", "sample", "sample_per_domain")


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
    job = written_out(make_job(given | {"models": "none"}))
    with Progress() as progress:
        progress.status("Finding the corpora")
        with refusing_unreadable():
            test = find_corpus(_unselected(job.corpora[0]))
            with about_training_text():
                training = [find_corpus(_unselected(c), only_text=True) for c in job.corpora[1:]]
        for files in (files for files in (test, *training) if files.holds_ids):
            raise InputError(
                f"{files.location} holds token ids. Give the text that they came from."
            )
        _check_apart(test, training)
        search = Search(open_store(job.out, job.patience, writes=True), test, ngram)

        stretches = [stretch for files in training for stretch in _stretches(files)]
        work = Work(text_bytes=sum(map(text_bytes, (test, *training))))
        with start_executor(
            job, search.store, CheckpointCache(job.checkpoint_cache_gb), progress, work
        ) as executor:
            found = _search(search, stretches, executor, progress)
    for files in (files for files in (test, *training) if files.has_changed()):
        search.forget()
        raise InputError(f"{files.location} changed while it was read. Run the command again.")

    sources = sorted(str(files.location) for files in training)
    key = f"{test.text_fingerprint}-{digest(sources)[:8]}"
    rows = found.with_columns(
        corpus=pl.lit(test.name),
        text_fingerprint=pl.lit(test.text_fingerprint),
        train=pl.lit(json.dumps(sources, ensure_ascii=False)),
        ngram=ngram,
        is_flagged=pl.col("duplicate_of").is_not_null()
        | (pl.col("share").fill_null(0) > max_share),
    )
    search.store.write_table("overlaps", key, [rows])
    return search.store.read_table("overlaps", key)


def _search(
    search: Search, stretches: list[Stretch], executor: Executor, progress: Progress
) -> pl.DataFrame:
    """The index and what each stretch holds go through the store, and not through the driver."""
    progress.status(f"Indexing {search.test.name}")
    list(executor.map(_index, [search]))
    for done, _ in enumerate(executor.map(partial(_scan, search), stretches), start=1):
        progress.status(f"Searching the training text: {done / len(stretches):.0%}")
    return next(executor.map(search.conclude, [stretches]))


def _index(search: Search) -> None:
    pieces.read_patiently([Piece.whole(search.test.files[-1])], 0, search.index)


def _scan(search: Search, stretch: Stretch) -> None:
    pieces.read_patiently(stretch.pieces, search.store.patience, lambda: search.scan(stretch))


def _check_apart(test: CorpusFiles, training: list[CorpusFiles]) -> None:
    def place(file: CorpusFile) -> str:
        return os.path.realpath(file.location.path) if file.location.is_local else file.location.url

    own = set(map(place, test.files))
    for file in (file for files in training for file in files.files if place(file) in own):
        raise InputError(
            f"The training text includes {file.location}, part of the test set, so all of "
            "that would be flagged. Narrow --train with a glob."
        )


def _unselected(corpus: Corpus) -> Corpus:
    """All of it is checked, so that the answer holds for any selection that is scored."""
    return corpus.model_copy(update={key: Corpus.model_fields[key].default for key in _SELECTION})


def _stretches(files: CorpusFiles) -> list[Stretch]:
    batches = enumerate(pieces.batches(files.files, files.given))
    key = digest([files.fingerprint, pieces.PIECE_BYTES])
    return [Stretch(f"{key}-{number}", files.given, batch) for number, batch in batches]
