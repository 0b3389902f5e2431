"""Gives a gate's servers what only they need: generated tokens, and a check of their template.

This comes before the loop's rounds. The reference scores the tokens in a pass of its own.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.engines.base import Window
from ray_eval.engines.served import ServerError
from ray_eval.measures.divergence.measure import TOKENS_BEFORE
from ray_eval.measures.loss import Loss
from ray_eval.spec.windows import Windowing
from ray_eval.stats.sampled_kld import token_klds
from ray_eval.steps.assignment import Assignment, Task
from ray_eval.steps.context import Context
from ray_eval.steps.continuations import continuations
from ray_eval.steps.cutting import plans_of
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import Failures
from ray_eval.steps.pairs import Pair
from ray_eval.steps.prepare import Prepared, prepare
from ray_eval.steps.server_templates import template_checks
from ray_eval.store import corpora
from ray_eval.store.records import Paired, PairedDomain, TemplateCheck
from ray_eval.store.schemas import OF_EVERY_COMPARISON, SCHEMAS
from ray_eval.store.shards import ShardFolder
from ray_eval.store.sums import KeptSums, LostSums

if TYPE_CHECKING:
    from ray_eval.engines.server.engine import Client

_NO_TEXT = Paired(documents=0, bytes=0, cluster_unit="prompt", clusters=0)


Tables = dict[str, pl.DataFrame]


def generate_missing(
    evaluations: list[Evaluation],
    failures: Failures,
    score: Callable[[list[Task]], None],
    context: Context,
) -> dict[Pair, Tables]:
    """Returns each server's tables, for `write_generated`. Adds to the failures."""
    pairs = [
        pair
        for pair in context.stored.missing_pairs(evaluations)
        if pair.candidate.is_served and not _has_failed(pair, failures)
    ]
    if not pairs:
        return {}
    from ray_eval.engines.server.engine import Client

    prepared = prepare([pair.reference for pair in pairs], context)
    tables: dict[Pair, Tables] = {}
    continued = {}
    for _, own in itertools.groupby(pairs, lambda pair: pair.candidate.checkpoint.fingerprint):
        of_server = list(own)
        server = of_server[0].candidate.checkpoint.server
        assert server
        with contextlib.closing(Client(server)) as client:
            for pair in of_server:
                try:
                    tables[pair] = _template_table(pair, prepared, client, context)
                    if not server.why_not_sampled:
                        continued[pair] = _continued(pair, prepared, client, context)
                except ServerError as error:
                    failures[pair.id] = str(error)

    tasks = {pair: _task(pair, rows, context) for pair, rows in continued.items()}
    if tasks:
        score(list(tasks.values()))
    for pair, task in tasks.items():
        key = pair.reference.id
        losses = _losses_of(task, context)
        if losses is None:
            failures[key] = task.error or "its losses were damaged in the store. Run the job again."
        else:
            rows = _token_rows(continued[pair], losses, prepared.tokenizers[key])
            tables[pair]["generated_tokens"] = rows
    return tables


def write_generated(tables: dict[Pair, Tables], failures: Failures, context: Context) -> None:
    """This comes last, so that no text is left in a table without its comparison."""
    for pair, own in tables.items():
        if _has_failed(pair, failures):
            continue
        if not pair.scores_corpus:
            _write_comparison(pair, context)
        for name, rows in own.items():
            context.store.write_table(name, pair.id, [rows])


def _has_failed(pair: Pair, failures: Failures) -> bool:
    return any(one.id in failures for one in (pair, pair.reference, pair.candidate))


def _template_table(pair: Pair, prepared: Prepared, client: "Client", context: Context) -> Tables:
    if not pair.reference.corpus.given.messages_field:
        return {}
    checks = template_checks(pair, prepared.tokenizers[pair.reference.id], client, context)
    return {"template_checks": TemplateCheck.to_frame(checks)}


def _continued(pair: Pair, prepared: Prepared, client: "Client", context: Context) -> pl.DataFrame:
    rows = continuations(pair, prepared.corpora[pair.reference.id], client, context)
    ids = rows["token_id"].explode().to_numpy()
    if ids.min() < 0 or ids.max() >= (pair.reference.checkpoint.vocabulary or np.inf):
        raise ServerError("the server generates ids that the reference lacks. Check its model.")
    return rows


def _task(pair: Pair, continued: pl.DataFrame, context: Context) -> Task:
    """Returns a pass of the reference that ends with each generated token's loss in a cache."""
    reference = pair.reference
    store = context.store
    windows = [
        Window(np.array(prompt + ids), np.arange(len(prompt) + len(ids)) >= len(prompt))
        for prompt, ids in continued.select("ids", "token_id").rows()
    ]
    key = digest([pair.id, continued["ids", "token_id"].rows()])
    corpus = corpora.corpus_of_windows(store, key, windows)
    windowing = Windowing("single-pass", reference.windowing.size)
    size = reference.shard_tokens(context.executor.device)
    folder = ShardFolder.of(store, pair.id, [], None, digest([key, size, reference.versions])[:16])
    assignment = Assignment(
        evaluation_id=pair.id,
        corpus=corpus,
        windowing=windowing,
        shard_tokens=size,
        versions=reference.versions,
        measures=(Loss(keeps_tokens=True),),
        shards=folder.for_a_round(),
        replaces=None,
        sums=(KeptSums.of(store, key[:16], None),),
        writes_result=False,
    )
    (plan,) = plans_of([(corpus, windowing, size)], context)
    return Task(reference, assignment, plan, assignment.shards_left(plan.shards), None)


def _losses_of(task: Task, context: Context) -> pl.Series | None:
    """Returns the loss of each token in order, and deletes what the pass has left."""
    (sums,) = task.assignment.sums
    try:
        return None if task.error else sums.read_set(task.assignment.set_name)["losses"].explode()
    except LostSums:
        return None
    finally:
        context.store.delete(sums.path)
        corpora.discard_corpus(context.store, task.assignment.corpus)


def _token_rows(
    continued: pl.DataFrame, reference_nll: pl.Series, tokenizer: Tokenizer
) -> pl.DataFrame:
    texts = [_texts(prompt, ids, tokenizer) for prompt, ids in continued["ids", "token_id"].rows()]
    positions = pl.int_ranges(pl.col("token_id").list.len())
    tokens = continued.with_columns(position=positions, prompt_tokens=pl.col("ids").list.len())
    tokens = tokens.drop("ids", "tops").explode("position", "token_id", "nll")
    return tokens.hstack(pl.concat(texts)).with_columns(
        context=pl.col("prompt_tokens") + pl.col("position"),
        reference_nll=reference_nll,
        sampled_kld=token_klds(tokens["nll"].to_numpy(), reference_nll.to_numpy()),
    )


def _texts(prompt: list[int], generated: Sequence[int], tokenizer: Tokenizer) -> pl.DataFrame:
    ids = [*prompt, *generated]
    rows = [
        tokenizer.decode_next(ids[max(place - TOKENS_BEFORE, 0) : place], ids[place])
        for place in range(len(prompt), len(ids))
    ]
    return pl.DataFrame(rows, ["text_before", "token"], orient="row")


def _write_comparison(pair: Pair, context: Context) -> None:
    """Writes that of a server without prompt log-probs. It lists every domain, with no text."""
    store = context.store
    corpus = prepare([pair.reference], context).corpora[pair.reference.id]
    read = partial(corpora.domains_in, store, corpus)
    names = set().union(*context.executor.map(read, [range(len(corpus.parts))]))
    domains = [
        PairedDomain(domain=name, paired=_NO_TEXT, is_flagged=False)
        for name in sorted(names, key=str)
    ]
    tables = {name: pl.DataFrame(schema=SCHEMAS[name]) for name in OF_EVERY_COMPARISON}
    for name, rows in (tables | {"comparison_domains": PairedDomain.to_frame(domains)}).items():
        store.write_table(name, pair.id, [rows])
    server = pair.candidate.checkpoint.server
    assert server
    store.write_comparison(
        pair.record()
        | _NO_TEXT.to_row()
        | {
            "versions": json.dumps(pair.candidate.versions),
            "reference_versions": json.dumps(pair.reference.versions),
            "method": f"generated tokens from {server.snapshot.description}",
            "share_scored": 1.0,
            "created_at": datetime.now(UTC),
        }
    )
