"""Looks for a test set's n-grams in training text. Each step's answer is cached in the store."""

import functools
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.corpus import streams
from ray_eval.corpus.documents import Document
from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.readers import read_documents
from ray_eval.measures.overlap import ngrams
from ray_eval.measures.overlap.ngrams import Hashes, Index
from ray_eval.spec.job import Corpus
from ray_eval.spec.windows import Mask
from ray_eval.store.cache import Cache
from ray_eval.store.store import Store

_CACHE_VERSION = 1
_BATCHES_READ_AT_ONCE = 64
_FEWEST_HASHES_TO_MERGE = 2**20
_ARRAY_OVERHEAD = 16  # An empty array takes about as much memory as so many hashes.
_COLUMNS = {"document": int, "document_id": str, "words": int, "share": float, "duplicate_of": str}


@dataclass(frozen=True)
class TrainingBatch:
    """One task's share of the training text."""

    key: str
    corpus: Corpus
    pieces: list[Piece]


class _TestDocument(NamedTuple):
    number: int
    document: Document
    words: Hashes
    """All of its words, scored or not, as training text would hold them."""
    is_scored: Mask

    def content_hash(self) -> bytes:
        """Returns a hash of its words, or of its exact text if no word is scored."""
        if self.is_scored.any():
            return hashlib.sha256(self.words.tobytes()).digest()
        return hashlib.sha256(repr(self.document.texts).encode()).digest()

    def share_in(self, shared: Index, n: int) -> float | None:
        """Returns the share of its scored words that lie in these n-grams, if it is long enough."""
        hashes = ngrams.ngrams_of(self.words, n)
        if len(hashes) == 0 or not self.is_scored.any():
            return None
        return float(ngrams.covered(shared.contains(hashes), n)[self.is_scored].mean())


@dataclass(frozen=True)
class Search:
    store: Store
    test: CorpusFiles
    n: int

    def __hash__(self) -> int:
        return hash(self._cache)

    @functools.lru_cache(maxsize=1)  # noqa: B019 (a worker keeps it from one task to the next)
    def index(self) -> Index:
        """Returns the test set's n-grams."""

        def compute() -> pl.DataFrame:
            return _distinct(ngrams.ngrams_of(test.words, self.n) for test in self._documents())

        return Index(self._cache.get("index", compute)["hash"].to_numpy())

    def scan(self, batch: TrainingBatch) -> Hashes:
        """Returns the test set's n-grams that the batch has too."""

        def compute() -> pl.DataFrame:
            index = self.index()
            with about_training_text():
                blocks = ngrams.ngrams_in(_training_text(batch), self.n)
                return _distinct(hashes[index.contains(hashes)] for hashes in blocks)

        return self._cache.get(batch.key, compute)["hash"].to_numpy()

    def conclude(self, batches: list[TrainingBatch]) -> pl.DataFrame:
        """Returns a row for each test document."""
        shared = Index(_distinct(self._scans(batches))["hash"].to_numpy())
        first_with_content: dict[bytes, str] = {}
        rows = []
        for test in self._documents():
            name = str(test.number) if test.document.id is None else test.document.id
            content = test.content_hash()
            duplicate_of = first_with_content.get(content)
            first_with_content.setdefault(content, name)
            words = int(test.is_scored.sum())
            rows.append((test.number, name, words, test.share_in(shared, self.n), duplicate_of))
        return pl.DataFrame(rows, _COLUMNS, orient="row")

    def forget(self) -> None:
        self._cache.clear()

    @property
    def _cache(self) -> Cache:
        key = f"{self.test.text_fingerprint}-{self.n}-{_CACHE_VERSION}"
        return Cache(self.store, "overlaps", key)

    def _scans(self, batches: list[TrainingBatch]) -> Iterator[Hashes]:
        for start in range(0, len(batches), _BATCHES_READ_AT_ONCE):
            yield from self.store.each(self.scan, batches[start : start + _BATCHES_READ_AT_ONCE])

    def _documents(self) -> Iterator[_TestDocument]:
        documents = itertools.chain.from_iterable(
            read_documents(Piece.whole(file), self.test.given) for file in self.test.files
        )
        for number, document in enumerate(documents):
            if document.text:
                words = [np.concatenate(list(ngrams.words_in([text]))) for text in document.texts]
                is_scored = np.repeat(document.scored, [len(of_text) for of_text in words])
                yield _TestDocument(number, document, np.concatenate(words), is_scored)


@contextmanager
def about_training_text() -> Iterator[None]:
    """Makes an error's cure name the flags that read the training text, and not the test set's."""
    try:
        yield
    except InputError as error:
        flag = "--(?=text-field|format|encoding|skip-broken)"
        raise InputError(re.sub(flag, "--train-", str(error))) from None


def _distinct(arrays: Iterable[Hashes]) -> pl.DataFrame:
    """Returns the distinct hashes in order, in memory that depends only on their number."""
    merged = np.zeros(0, np.uint64)
    pending = []
    pending_size = 0
    for array in arrays:
        pending.append(array)
        pending_size += len(array) + _ARRAY_OVERHEAD
        if pending_size > max(len(merged), _FEWEST_HASHES_TO_MERGE):
            merged = _merge([merged, *pending])
            pending = []
            pending_size = 0
    return pl.DataFrame({"hash": _merge([merged, *pending])})


def _merge(arrays: list[Hashes]) -> Hashes:
    return pl.Series(np.concatenate(arrays)).sort().unique(maintain_order=True).to_numpy()


def _training_text(batch: TrainingBatch) -> Iterator[str]:
    """Yields a batch as one stream, so that a copy is found even if it spans several records."""
    block = []
    size = 0
    for piece in batch.pieces:
        read = _read_plain if piece.file.format == "text" else _read_records
        for text in read(piece, batch.corpus):
            block.append(text)
            size += len(text)
            if size >= 8 * ngrams.BLOCK_CHARS:
                yield "".join(block)
                block = []
                size = 0
        block.append("\n")
    yield "".join(block)


def _read_records(piece: Piece, corpus: Corpus) -> Iterator[str]:
    for document in read_documents(piece, corpus):
        yield "\n".join([*document.texts, ""])


def _read_plain(piece: Piece, corpus: Corpus) -> Iterator[str]:
    """Reads in blocks, since reading by line would be slow and would limit a line's length."""
    try:
        with streams.decoded(piece, corpus) as stream:
            while text := stream.read(ngrams.BLOCK_CHARS):
                if streams.first_undecoded(text) is not None:
                    raise streams.Unreadable(streams.not_text_message(corpus))
                yield text
    except streams.Unreadable as fault:
        raise InputError(f"{streams.Place(piece, fault.line)}: {fault.message}") from None
