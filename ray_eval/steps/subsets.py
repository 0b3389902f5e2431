"""A corpus document by document, and some of its documents as a corpus of their own."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import polars as pl

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.inventory import inventory_of, part_of
from ray_eval.corpus.tokens import Part, TokenizedCorpus
from ray_eval.spec.windows import Ints, Windowing
from ray_eval.steps.context import Context
from ray_eval.store.cache import Cache
from ray_eval.store.corpora import load_corpus, part_writer, read_part, save_corpus
from ray_eval.store.store import Store

_PARTS_PER_TASK = 64
_PART_TOKENS = 2**19


def take_inventories(cuts: Iterable[tuple[TokenizedCorpus, Windowing]], context: Context) -> None:
    """Side by side and into the store, so that `inventory` has only to read."""
    started = []
    for corpus, windowing in {(c.key, w): (c, w) for c, w in cuts}.values():
        if len(groups := _groups(corpus)) > 1:
            count = partial(_count, context.store, corpus, windowing)
            started.append(context.executor.map(count, groups))
    for counts in started:
        list(counts)


def inventory(store: Store, corpus: TokenizedCorpus, windowing: Windowing) -> pl.DataFrame:
    return pl.concat(_inventory(store, corpus, windowing, parts) for parts in _groups(corpus))


def subset(corpus: TokenizedCorpus, wanted: pl.DataFrame, context: Context) -> TokenizedCorpus:
    """`wanted` has rows of the inventory. It is planned and scored as any corpus is."""
    key = digest([corpus.key, hashlib.sha256(wanted["document"].to_numpy().tobytes()).hexdigest()])
    if key not in context.corpora:
        if context.stored.rescore or not (made := load_corpus(context.store, key)):
            write = partial(_write_part, context.store, corpus, key)
            parts = context.executor.map(write, list(enumerate(_divided(wanted))))
            save_corpus(context.store, made := replace(corpus, key=key, parts=tuple(parts)))
        context.corpora[key] = made
    return context.corpora[key]


def _groups(corpus: TokenizedCorpus) -> list[list[int]]:
    parts = [number for number, part in enumerate(corpus.parts) if part.documents]
    return [parts[at : at + _PARTS_PER_TASK] for at in range(0, len(parts), _PARTS_PER_TASK)]


def _count(store: Store, corpus: TokenizedCorpus, windowing: Windowing, parts: list[int]) -> int:
    return len(_inventory(store, corpus, windowing, parts))


def _inventory(
    store: Store, corpus: TokenizedCorpus, windowing: Windowing, parts: list[int]
) -> pl.DataFrame:
    def take() -> pl.DataFrame:
        tables = ((part, read_part(store, corpus, part)) for part in parts)
        return pl.concat([inventory_of(corpus, *one, windowing) for one in tables])

    name = f"inventory-{digest(vars(windowing))[:16]}-{parts[0]:06}"
    return Cache(store, "tokenized", corpus.key).get(name, take)


def _divided(wanted: pl.DataFrame) -> Iterator[tuple[list[int], Ints]]:
    """For each new part, the parts that it is taken from, and its documents."""
    sizes = wanted.group_by("part", maintain_order=True).agg(pl.sum("document_tokens"), "document")
    before = pl.col("document_tokens").cum_sum() - pl.col("document_tokens")
    by = {"size": before // _PART_TOKENS, "task": pl.col("part") // _PARTS_PER_TASK}
    for some in sizes.with_columns(**by).partition_by(*by):
        yield some["part"].to_list(), some["document"].explode().to_numpy()


def _write_part(
    store: Store, corpus: TokenizedCorpus, key: str, numbered: tuple[int, tuple[list[int], Ints]]
) -> Part:
    number, (parts, documents) = numbered
    tables = ((part, read_part(store, corpus, part)) for part in parts)
    return part_of(corpus, tables, documents, part_writer(store, key, number))
