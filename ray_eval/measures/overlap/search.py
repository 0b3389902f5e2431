"""Looks for a test set's runs of words in training text. Each step's answer is cached."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import polars as pl

from ray_eval.core.errors import InputError
from ray_eval.corpus import streams
from ray_eval.corpus.documents import Document
from ray_eval.corpus.listing import CorpusFiles
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.readers import read_documents
from ray_eval.corpus.streams import Place
from ray_eval.measures.overlap import ngrams
from ray_eval.measures.overlap.ngrams import Hashes, Index
from ray_eval.spec.job import Corpus
from ray_eval.spec.windows import Mask
from ray_eval.store.cache import Cache
from ray_eval.store.store import Store

_VERSION = 1


@dataclass(frozen=True)
class Stretch:
    """One task's share of the training text."""

    key: str
    corpus: Corpus
    pieces: list[Piece]


@dataclass(frozen=True)
class Search:
    store: Store
    test: CorpusFiles
    length: int

    def __hash__(self) -> int:
        return hash(self._cache)

    @property
    def _cache(self) -> Cache:
        key = f"{self.test.text_fingerprint}-{self.length}-{_VERSION}"
        return Cache(self.store, "overlaps", key)

    @functools.lru_cache(maxsize=1)  # noqa: B019 (a worker keeps it from one task to the next)
    def index(self) -> Index:
        def hash_all() -> pl.DataFrame:
            return _distinct(
                ngrams.runs_of(words, self.length) for _, _, words, _ in self._documents()
            )

        return Index(self._cache.get("index", hash_all)["hash"].to_numpy())

    def scan(self, stretch: Stretch) -> Hashes:
        """The test set's runs that are in it."""

        def find() -> pl.DataFrame:
            index, runs = self.index(), ngrams.runs_in(_text(stretch), self.length)
            with about_training_text():
                return _distinct(some[index.holds(some)] for some in runs)

        return self._cache.get(stretch.key, find)["hash"].to_numpy()

    def conclude(self, stretches: list[Stretch]) -> pl.DataFrame:
        """A row for each test document."""
        groups = (stretches[at : at + 64] for at in range(0, len(stretches), 64))
        found = _distinct(hashes for some in groups for hashes in self.store.each(self.scan, some))
        shared, firsts, rows = Index(found["hash"].to_numpy()), dict[bytes, tuple[int, str]](), []
        for number, document, words, is_scored in self._documents():
            name = str(number) if document.id is None else document.id
            content = words.tobytes() if is_scored.any() else repr(document.texts).encode()
            first, twin = firsts.setdefault(hashlib.sha256(content).digest(), (number, name))
            share = None
            if len(runs := ngrams.runs_of(words, self.length)) and is_scored.any():
                share = float(ngrams.covered(shared.holds(runs), self.length)[is_scored].mean())
            count = int(is_scored.sum())
            rows.append((number, name, count, share, None if first == number else twin))
        columns = {"document": int, "document_id": str, "words": int, "share": float}
        return pl.DataFrame(rows, columns | {"duplicate_of": str}, orient="row")

    def forget(self) -> None:
        self._cache.clear()

    def _documents(self) -> Iterator[tuple[int, Document, Hashes, Mask]]:
        """Each with all its words, as training text would hold them, and which are scored."""
        pieces = map(Piece.whole, self.test.files)
        records = (one for piece in pieces for one in read_documents(piece, self.test.given))
        for number, document in enumerate(records):
            if document.text:
                parts = [np.concatenate([*ngrams.words_in([text])]) for text in document.texts]
                is_scored = np.repeat(document.scored, [len(part) for part in parts])
                yield number, document, np.concatenate(parts), is_scored


@contextmanager
def about_training_text() -> Iterator[None]:
    """An error's cure names the flags that read the training text, and not the test set's."""
    try:
        yield
    except InputError as error:
        flag = "--(?=text-field|format|encoding|skip-broken)"
        raise InputError(re.sub(flag, "--train-", str(error))) from None


def _distinct(arrays: Iterable[Hashes]) -> pl.DataFrame:
    """In order, and in memory that goes by how many are distinct."""
    held, fresh = [np.zeros(0, np.uint64)], 0
    for array in arrays:
        held.append(array)
        if (fresh := fresh + len(array) + 16) > max(len(held[0]), 2**20):
            held, fresh = [_merged(held)], 0
    return pl.DataFrame({"hash": _merged(held)})


def _merged(arrays: list[Hashes]) -> Hashes:
    return pl.Series(np.concatenate(arrays)).sort().unique(maintain_order=True).to_numpy()


def _text(stretch: Stretch) -> Iterator[str]:
    """One stream, so that a copy is found even where the training text has it in several rows."""
    block, size = [], 0
    for piece in stretch.pieces:
        for text in (_plain if piece.file.format == "text" else _records)(piece, stretch.corpus):
            block.append(text)
            if (size := size + len(text)) >= 8 * ngrams.BLOCK_CHARS:
                yield "".join(block)
                block, size = [], 0
        block.append("\n")
    yield "".join(block)


def _records(piece: Piece, corpus: Corpus) -> Iterator[str]:
    return ("\n".join([*document.texts, ""]) for document in read_documents(piece, corpus))


def _plain(piece: Piece, corpus: Corpus) -> Iterator[str]:
    """Not by line, which would be slow, and would limit the length of one."""
    try:
        with streams.decoded(piece, corpus) as decoded:
            while text := decoded.read(ngrams.BLOCK_CHARS):
                if streams.first_undecoded(text) is not None:
                    raise streams.Unreadable(streams.not_text_message(corpus))
                yield text
    except streams.Unreadable as fault:
        raise InputError(f"{Place(piece, fault.line)}: {fault.message}") from None
