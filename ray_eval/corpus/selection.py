"""Selects the documents that are scored: the first, the long enough, or a seeded sample."""

import bisect
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ray_eval.core.errors import InputError
from ray_eval.corpus import limits
from ray_eval.corpus.documents import Document
from ray_eval.corpus.encoded import Encoded
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.readers import read_documents
from ray_eval.spec.job import Corpus
from ray_eval.spec.windows import Reading

Group = str | None
"""What a sample is drawn from: a domain, or None for the whole corpus."""


@dataclass(frozen=True)
class Batch:
    """The pieces that one task reads."""

    pieces: list[Piece]
    first_record: int = 0
    drawn: Mapping[Group, frozenset[int]] | None = None
    """The sample, as ranks among this batch's eligible documents."""


@dataclass(frozen=True)
class Counts:
    records: int
    eligible: Counter[Group]


CountAll = Callable[[list[Batch]], Iterable[Counts]]


def selected(batch: Batch, corpus: Corpus) -> Iterator[Document]:
    """Yields a document for each record. Those that are left out say why."""
    documents: Iterable[Document] = itertools.chain.from_iterable(
        read_documents(piece, corpus) for piece in batch.pieces
    )
    documents = itertools.islice(documents, corpus.max_documents)
    excluded = frozenset(corpus.exclude_ids)
    min_chars = corpus.min_chars or (1 if _sample_size(corpus) else 0)
    ranks: Counter[Group] = Counter()
    for number, document in enumerate(documents, batch.first_record):
        if document.skip:
            yield document
        elif excluded and _id_of(document, number) in excluded:
            yield document.skipped("excluded")
        elif min_chars and document.scored_chars < min_chars:
            yield document.skipped("too short" if document.scored_chars else "empty")
        elif batch.drawn is None:
            yield document
        else:
            group = _group_of(document, corpus)
            is_drawn = ranks[group] in batch.drawn.get(group, ())
            yield document if is_drawn else document.skipped("unselected")
            ranks[group] += 1


def as_read(batch: Batch, corpus: Corpus, reading: Reading) -> Iterator[Document]:
    """Returns the selected documents as a protocol reads them, which may be joined into one."""
    documents = selected(batch, corpus)
    return _joined(documents, reading, corpus) if reading.is_one_document else documents


def count(batch: Batch, corpus: Corpus) -> Counts:
    records = 0
    eligible: Counter[Group] = Counter()
    for document in selected(batch, corpus):
        records += 1
        if not document.skip:
            eligible[_group_of(document, corpus)] += 1
    return Counts(records, eligible)


def coordinate(batches: list[Batch], corpus: Corpus, count_all: CountAll) -> list[Batch]:
    """Tells each batch what it cannot know alone: its first record's number, and its sample.

    Each of the two takes a pass over the corpus, and is skipped unless the selection needs it.
    """
    if corpus.exclude_ids and len(batches) > 1:  # An id may be a record's number.
        sizes = [counts.records for counts in count_all(batches[:-1])]
        firsts = itertools.accumulate(sizes, initial=0)
        batches = [Batch(batch.pieces, first) for batch, first in zip(batches, firsts, strict=True)]
    size = _sample_size(corpus)
    if not size:
        return batches

    eligible = [counts.eligible for counts in count_all(batches)]
    samples: list[dict[Group, frozenset[int]]] = [{} for _ in batches]
    for group in set().union(*eligible):
        bounds = list(itertools.accumulate((counts[group] for counts in eligible), initial=0))
        ranks = sorted(_draw(size, bounds[-1], [corpus.seed, group]))
        for sample, (start, end) in zip(samples, itertools.pairwise(bounds), strict=True):
            inside = ranks[bisect.bisect_left(ranks, start) : bisect.bisect_left(ranks, end)]
            if inside:
                sample[group] = frozenset(rank - start for rank in inside)
    return [replace(batch, drawn=sample) for batch, sample in zip(batches, samples, strict=True)]


def _draw(size: int, population: int, seed: object) -> Iterator[int]:
    """Yields the start of a Fisher–Yates shuffle. It uses a hash, which no upgrade can change."""
    swapped: dict[int, int] = {}
    key = json.dumps(seed)
    for place in range(min(size, population)):
        random = int.from_bytes(hashlib.sha256(f"{key} {place}".encode()).digest())
        other = place + random % (population - place)
        yield swapped.get(other, other)
        swapped[other] = swapped.pop(place, place)


def _joined(documents: Iterable[Document], reading: Reading, corpus: Corpus) -> Iterator[Document]:
    """Yields one document, and then the records that were left out of it, to be counted."""
    texts = []
    given_ids = []
    skipped: Counter[Document] = Counter()
    size = 0
    for document in documents:
        if document.skip:
            skipped[Document("", skip=document.skip)] += 1
            continue
        texts.append(document.text)
        if document.tokens:
            given_ids.append(document.tokens)
        size += len(document.text.encode()) + len("\n\n")
        if size > limits.RECORD_BYTES:
            raise InputError(
                f"{corpus.source}: hf, gptq and llama-cpp join a corpus into one document, of "
                f"{limits.RECORD_BYTES // 10**6} MB at most. Use --max-documents, or packed."
            )

    if not any(texts):
        yield Document("")  # Separators alone are not text.
    elif given_ids:  # Ids keep their own separators.
        tokens = Encoded.concatenate(given_ids)
        tokens = replace(tokens, lengths=tokens.lengths.sum(keepdims=True))
        yield Document("".join(texts), tokens=tokens)
    elif reading.join == "newline":
        yield Document("\n".join(texts).removesuffix("\n"))
    else:
        yield Document("\n\n".join(texts))
    yield from skipped.elements()


def _id_of(document: Document, number: int) -> str:
    return str(number) if document.id is None else document.id


def _sample_size(corpus: Corpus) -> int | None:
    return corpus.sample or corpus.sample_per_domain


def _group_of(document: Document, corpus: Corpus) -> Group:
    return document.domain if corpus.sample_per_domain else None
