"""Checks a gate's pairs once their text is tokenized, before any scoring is spent on them."""

from functools import partial

from ray_eval.spec.job import EACH_DOMAIN
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.pairs import (
    Pair,
    check_domains,
    check_tokens,
    check_vocabularies,
    have_same_ids,
    references_among,
)
from ray_eval.steps.prepare import Prepared, prepare
from ray_eval.steps.shared_tokens import check_strays, check_templates, count_strays
from ray_eval.store.corpora import domains_in


def comparable_pairs(
    evaluations: list[Evaluation], prepared: Prepared, context: Context
) -> tuple[list[Pair], dict[str, str]]:
    """Returns those that are missing and tokenized, and why any other candidate has failed now.

    It refuses a pair that reads the text differently.
    """
    tokenized = [
        pair
        for pair in context.stored.missing_pairs(evaluations)
        if {pair.reference.id, pair.candidate.id} <= prepared.corpora.keys()
    ]
    borrowers = [pair.candidate.reading_alone for pair in tokenized if pair.candidate.tokenized_as]
    alone = prepare(borrowers, context) if borrowers else prepared
    pairs = []
    failures = {}
    strays: dict[tuple[str, str], int] = {}  # one model's files share a tokenized corpus
    for pair in tokenized:
        key = pair.candidate.reading_alone.id
        own = alone if pair.candidate.tokenized_as else prepared
        if key in own.failures:
            failures[pair.candidate.id] = own.failures[key]
            continue
        tokenizers = prepared.tokenizers[pair.reference.id], own.tokenizers[key]
        reference, candidate = prepared.corpora[pair.reference.id], own.corpora[key]
        check_vocabularies(pair, *tokenizers)
        check_tokens(pair, reference, candidate)
        if not have_same_ids(reference, candidate):
            check_templates(pair, *tokenizers, context)
            both = reference.key, candidate.key
            if both not in strays:
                strays[both] = count_strays(reference, candidate, context.store, context.executor)
            check_strays(pair, strays[both], reference.tokens)
            if strays[both]:
                context.progress.note(
                    f"{pair.reference.corpus.name}: llama.cpp and Transformers differ in "
                    f"{strays[both]:,} of {reference.tokens:,} tokens. The reference's are used.",
                    once=True,
                )
        pairs.append(pair)
    if pairs:
        _check_domains(evaluations, context)
    return pairs, failures


def _check_domains(evaluations: list[Evaluation], context: Context) -> None:
    """Checks those that the gate names, since one may be mistyped."""
    gate = context.job.gate
    if not gate or not gate.domains.keys() - {EACH_DOMAIN}:
        return
    prepared = prepare(references_among(context.job, evaluations), context)
    known: set[str | None] = set()
    for corpus in {corpus.key: corpus for corpus in prepared.corpora.values()}.values():
        read = partial(domains_in, context.store, corpus)
        known.update(*context.executor.map(read, [range(len(corpus.parts))]))
    if not prepared.failures:
        check_domains(gate, known)
