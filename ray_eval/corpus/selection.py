"""Which of a corpus's documents are scored: the first, the long enough, a seeded sample."""

import bisect
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from ray_eval.corpus.documents import Document
from ray_eval.corpus.pieces import Piece
from ray_eval.corpus.readers import read_documents
from ray_eval.spec.job import Corpus

Group = str | None
"""What a sample is drawn from: a domain, or None for the whole corpus."""

_EXCLUDED, _UNSELECTED = Document("", skip="excluded"), Document("", skip="unselected")


@dataclass(frozen=True)
class Batch:
    """One task's work."""

    pieces: list[Piece]
    first_record: int = 0
    drawn: Mapping[Group, frozenset[int]] | None = None
    """The sample, as ranks among this batch's eligible documents."""


@dataclass(frozen=True)
class Census:
    records: int
    eligible: Counter[Group]


def selected(batch: Batch, corpus: Corpus) -> Iterator[Document]:
    """A document for each record. Those that are left out say why."""
    documents = itertools.chain.from_iterable(read_documents(p, corpus) for p in batch.pieces)
    excluded = frozenset(corpus.exclude_ids)
    shortest = corpus.min_chars or int(bool(_size(corpus)))
    seen: Counter[Group] = Counter()
    numbered = enumerate(itertools.islice(documents, corpus.max_documents), batch.first_record)
    for number, document in numbered:
        if document.skip:
            yield document
        elif excluded and (str(number) if document.id is None else document.id) in excluded:
            yield _EXCLUDED
        elif len(document.text) < shortest:
            yield _UNSELECTED
        elif batch.drawn is None:
            yield document
        else:
            group = _group(document, corpus)
            yield document if seen[group] in batch.drawn.get(group, ()) else _UNSELECTED
            seen[group] += 1


def count(batch: Batch, corpus: Corpus) -> Census:
    records, eligible = 0, Counter[Group]()
    for document in selected(batch, corpus):
        records += 1
        if not document.skip:
            eligible[_group(document, corpus)] += 1
    return Census(records, eligible)


def settle(
    batches: list[Batch], corpus: Corpus, count_all: Callable[[list[Batch]], Iterable[Census]]
) -> list[Batch]:
    """Tells each batch what it cannot know alone, at the cost of reading the corpus for it."""
    if corpus.exclude_ids and len(batches) > 1:  # an id may be a record's number
        firsts = itertools.accumulate((c.records for c in count_all(batches[:-1])), initial=0)
        batches = [Batch(b.pieces, first) for b, first in zip(batches, firsts, strict=True)]
    if not (size := _size(corpus)):
        return batches
    counts = [census.eligible for census in count_all(batches)]
    drawn: list[dict[Group, frozenset[int]]] = [{} for _ in batches]
    for group in set().union(*counts):
        ends = list(itertools.accumulate(eligible[group] for eligible in counts))
        ranks = sorted(_draw(size, ends[-1], [corpus.seed, group]))
        for own, start, end in zip(drawn, [0, *ends], ends, strict=False):
            inside = ranks[bisect.bisect_left(ranks, start) : bisect.bisect_left(ranks, end)]
            if inside:
                own[group] = frozenset(rank - start for rank in inside)
    return [replace(batch, drawn=own) for batch, own in zip(batches, drawn, strict=True)]


def _draw(size: int, among: int, seed: object) -> Iterator[int]:
    """The start of a Fisher–Yates shuffle, by a hash, which no library's upgrade can change."""
    moved: dict[int, int] = {}
    key = json.dumps(seed)
    for place in range(min(size, among)):
        random = int.from_bytes(hashlib.sha256(f"{key} {place}".encode()).digest())
        other = place + random % (among - place)
        yield moved.get(other, other)
        moved[other] = moved.pop(place, place)


def _size(corpus: Corpus) -> int | None:
    return corpus.sample or corpus.sample_per_domain


def _group(document: Document, corpus: Corpus) -> Group:
    return document.domain if corpus.sample_per_domain else None
