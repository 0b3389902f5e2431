"""Cuts tokenized corpora into shards, into documents, and into corpora of some documents.

The work is done in tasks, and the driver gets only descriptions back.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from ray_eval.core.fingerprints import digest
from ray_eval.corpus import shards
from ray_eval.corpus.inventory import part_of
from ray_eval.corpus.shards import Plan
from ray_eval.corpus.tokens import Part, TokenizedCorpus
from ray_eval.spec.windows import Ints, Windowing
from ray_eval.steps.context import Context
from ray_eval.store import corpora
from ray_eval.store.store import Store

_PART_TOKENS = 2**19

Cut = tuple[TokenizedCorpus, Windowing, int]
"""All that a plan of shards depends on. The last is the tokens of a shard."""


def plans_of(cuts: Sequence[Cut], context: Context) -> list[Plan]:
    """Checkpoints of one shape and tokenizer share their plan."""
    context.progress.status("Planning")
    keys = [(corpus.key, windowing, size) for corpus, windowing, size in cuts]
    started = {}
    for key, cut in dict(zip(keys, cuts, strict=True)).items():
        if key not in context.plans:
            corpus, windowing, _ = cut
            parts = range(len(corpus.parts))
            step = len(parts) if windowing.max_windows else corpora.PARTS_PER_TASK
            groups = [parts[at : at + step] for at in parts[::step]]
            started[key] = context.executor.map(partial(_plan, context.store, cut), groups)
    for key, plans in started.items():
        context.plans[key] = shards.merge(list(plans))
    return [context.plans[key] for key in keys]


def take_inventories(cuts: Iterable[tuple[TokenizedCorpus, Windowing]], context: Context) -> None:
    """Makes those of large corpora side by side, so that `inventory` has only to read them."""
    started = []
    for corpus, windowing in {(cut[0].key, cut[1]): cut for cut in cuts}.values():
        groups = corpora.groups_of_parts(corpus)
        if len(groups) > 1:
            take = partial(_take_inventory, context.store, corpus, windowing)
            started.append(context.executor.map(take, groups))
    for tasks in started:
        list(tasks)


def subset(corpus: TokenizedCorpus, documents: pl.DataFrame, context: Context) -> TokenizedCorpus:
    """Returns a corpus of these rows of the inventory, which is scored as any other is."""
    numbers = documents["document"].to_numpy().tobytes()
    key = digest([corpus.key, hashlib.sha256(numbers).hexdigest()])
    if key not in context.corpora:
        made = None if context.stored.rescore else corpora.load_corpus(context.store, key)
        if not made:
            write = partial(_write_part, context.store, corpus, key)
            parts = context.executor.map(write, list(enumerate(_new_parts(documents))))
            made = replace(corpus, key=key, parts=tuple(parts))
            corpora.save_corpus(context.store, made)
        context.corpora[key] = made
    return context.corpora[key]


def _plan(store: Store, cut: Cut, parts: range) -> Plan:
    corpus, windowing, size = cut
    outlines = ((part, corpora.read_outline(store, corpus, part)) for part in parts)
    return shards.plan_parts(corpus, outlines, windowing, size)


def _take_inventory(
    store: Store, corpus: TokenizedCorpus, windowing: Windowing, parts: list[int]
) -> None:
    corpora.inventory_of_parts(store, corpus, windowing, parts)


def _new_parts(documents: pl.DataFrame) -> Iterator[tuple[list[int], Ints]]:
    """Yields, for each new part, the parts that it is taken from and its documents."""
    tokens = pl.col("document_tokens")
    by_part = documents.group_by("part", maintain_order=True).agg(tokens.sum(), "document")
    grouped = by_part.with_columns(
        by_size=(tokens.cum_sum() - tokens) // _PART_TOKENS,
        by_task=pl.col("part") // corpora.PARTS_PER_TASK,
    )
    for group in grouped.partition_by("by_size", "by_task"):
        yield group["part"].to_list(), group["document"].explode().to_numpy()


def _write_part(
    store: Store, corpus: TokenizedCorpus, key: str, numbered: tuple[int, tuple[list[int], Ints]]
) -> Part:
    number, (parts, documents) = numbered
    tables = ((part, corpora.read_part(store, corpus, part)) for part in parts)
    return part_of(corpus, tables, documents, corpora.part_writer(store, key, number))
