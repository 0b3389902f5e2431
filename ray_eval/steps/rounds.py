"""A round scores the documents that some looks lack, and ends with their sums in the store."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import polars as pl

from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.steps.assignment import Assignment, why_not_by_document
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.gate import candidates_of, references_of
from ray_eval.steps.looks import Look, Rule, examine, share_held, to_score
from ray_eval.steps.outcomes import Outcomes, outcomes_of
from ray_eval.steps.pairs import Pair
from ray_eval.steps.plan import Round, plan
from ray_eval.steps.prepare import Prepared
from ray_eval.steps.score import score
from ray_eval.steps.subsets import subset, take_inventories
from ray_eval.store.index import indexed_results

_LEAST_REUSED = 0.001  # of the tokens; less is not worth a copy of the other documents

T = TypeVar("T")
Looks = dict[Evaluation, Look]


def first_looks(round_: Round, prepared: Prepared, context: Context) -> Looks:
    """Of the evaluations that stop early, or that have documents in the store.

    Any other is scored in one go.
    """
    ready = [e for e in round_.evaluations if e.id in prepared.corpora]
    looks = looks_at(replace(round_, evaluations=ready), prepared, context)
    may_reuse = context.store.each(_may_reuse, looks.values())
    looks = {e: looks[e] for e, may in zip(ready, may_reuse, strict=True) if may or e.sampling}
    take_inventories(((prepared.corpora[e.id], e.windowing) for e in looks), context)
    return {
        e: looks[e]
        for e, held in _of_each(share_held, looks, context)
        if held is not None and (e.sampling or held >= _LEAST_REUSED)
    }


def explain_no_reuse(evaluations: list[Evaluation], context: Context) -> None:
    """Where a model has a result on another version or selection of the corpus."""
    stored, alike = context.stored, ("revision", "corpus", "protocol", "context")
    lacking = [] if stored.rescore else stored.lacking(evaluations)
    reasons = {
        e: why for e in lacking if (why := why_not_by_document(e.windowing, stored.measures(e)))
    }
    if not reasons:
        return
    known = indexed_results(context.store).group_by(alike).agg(pl.col("corpus_fingerprint"))
    texts = {tuple(key): set(fingerprints) for *key, fingerprints in known.iter_rows()}
    for e, why in reasons.items():
        if texts.get(tuple(map(e.record().get, alike)), set()) - {e.corpus.fingerprint}:
            told = f"{e.corpus.name} is scored in full, and no stored document is reused: {why}."
            context.progress.note(told, once=True)


def looks_at(round_: Round, prepared: Prepared, context: Context) -> Looks:
    looks = {}
    for e in round_.evaluations:
        assignment = round_.assign(e, prepared.corpora[e.id], context)
        looks[e] = Look(assignment, e.record(), e.sampling, is_afresh=context.stored.rescore)
    return looks


def wanted_by(looks: Looks, context: Context) -> dict[Evaluation, pl.DataFrame]:
    """The documents that each lacks, if any. A fleet's models mostly share one copy."""
    wanted, distinct = {}, dict[int, pl.DataFrame]()
    for evaluation, documents in _of_each(to_score, looks, context):
        if len(documents):
            known = distinct.setdefault(int(documents.hash_rows().sum()), documents)
            wanted[evaluation] = known if known.equals(documents) else documents
    return wanted


def examined(looks: Looks, rule: Rule, context: Context) -> Looks:
    """The next looks. An evaluation that has none has its result."""
    context.progress.status("Adding up")
    following = _of_each(partial(examine, rule), looks, context)
    return {evaluation: look for evaluation, look in following if look}


def score_lacking(looks: Looks, prepared: Prepared, title: str, context: Context) -> Outcomes:
    wanted = _begin(looks, context)
    return _score(Round(list(wanted), title=title), _subsets(wanted, prepared, context), context)


def score_lacking_pairs(
    looks: Looks, pairs: Mapping[str, Pair], prepared: Prepared, title: str, context: Context
) -> tuple[Outcomes, Outcomes]:
    """How the references fared, and the candidates, by whose ids the pairs are given."""
    wanted = with_references(_begin(looks, context), pairs)
    some = [pairs[e.id] for e in wanted if e in looks]
    prepared = _subsets(wanted, prepared, context)
    first = references_of(some, context, is_round=True)
    of_references = _score(replace(first, title=f"{title}, reference"), prepared, context)
    second = candidates_of(some, prepared, of_references, is_round=True)
    return of_references, _score(replace(second, title=f"{title}, candidates"), prepared, context)


def with_references(
    wanted: Mapping[Evaluation, pl.DataFrame], pairs: Mapping[str, Pair]
) -> dict[Evaluation, pl.DataFrame]:
    """A reference scores all that its candidates lack, and they all score that."""
    lacking: dict[str, list[pl.DataFrame]] = {}
    for candidate, documents in wanted.items():
        lacking.setdefault(pairs[candidate.id].reference.id, []).append(documents)
    shared = {key: pl.concat(all_).unique().sort("document") for key, all_ in lacking.items()}
    both = ((pairs[e.id].reference, e) for e in wanted)
    return {one: shared[pair[0].id] for pair in both for one in pair}


def _may_reuse(look: Look) -> bool:
    assignment = look.assignment
    if look.is_afresh or why_not_by_document(assignment.windowing, assignment.measures):
        return False
    # One that was begun in one go would lose its shards.
    return bool(assignment.sums[-1].sets()) and not assignment.shards.exists()


def _begin(looks: Looks, context: Context) -> dict[Evaluation, pl.DataFrame]:
    wanted = wanted_by(looks, context)
    for evaluation, documents in wanted.items():
        looks[evaluation].assignment.shards.note_round(documents.select("document").to_arrow())
    return wanted


def _subsets(
    wanted: Mapping[Evaluation, pl.DataFrame], prepared: Prepared, context: Context
) -> Prepared:
    corpora = {e.id: subset(prepared.corpora[e.id], some, context) for e, some in wanted.items()}
    return prepared._replace(corpora=corpora)


def _score(round_: Round, prepared: Prepared, context: Context) -> Outcomes:
    def assign(evaluation: Evaluation, corpus: TokenizedCorpus, context: Context) -> Assignment:
        whole = round_.assign(evaluation, corpus, context)
        return replace(whole, shards=whole.shards.for_a_round(), is_round=True)

    own = replace(round_, assign=assign, is_last=False)
    if tasks := plan(own, prepared, context):
        score(own, tasks, context)
    return replace(outcomes_of(own.evaluations, tasks, {}), scored=set())  # no result yet


def _of_each(
    function: Callable[[Look], T], looks: Looks, context: Context
) -> Iterator[tuple[Evaluation, T]]:
    found = context.executor.map(function, list(looks.values())) if looks else ()
    return zip(looks, found, strict=True)
