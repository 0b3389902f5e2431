"""What a job has yet to put in the store, and how each of those things is scored."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.measures.base import Measure
from ray_eval.measures.divergence.measure import (
    Divergence,
    ReferenceStates,
    ServerDivergence,
    kept_for,
)
from ray_eval.measures.loss import KEPT, Loss
from ray_eval.steps.assignment import Assignment, why_not_by_document
from ray_eval.steps.comparable import comparable_pairs
from ray_eval.steps.context import Context
from ray_eval.steps.control_variates import ControlVariates
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import NO_CANDIDATE, Failures
from ray_eval.steps.pairs import (
    Pair,
    references_among,
)
from ray_eval.steps.prepare import Prepared, prepare
from ray_eval.steps.rounds import Rates, Round
from ray_eval.store.index import indexed_results
from ray_eval.store.references import StoredHead, StoredStates
from ray_eval.store.shards import ShardFolder
from ray_eval.store.store import Store
from ray_eval.store.sums import KeptSums

MAX_STATE_BYTES = 2**28  # of one shard, which a worker holds in memory


@dataclass(frozen=True, eq=False)
class Reference:
    """A gate's reference on one corpus, which leaves its hidden states for its candidates."""

    evaluation: Evaluation
    corpus: TokenizedCorpus
    states: StoredStates
    shard_tokens: int

    def assign(self, corpus: TokenizedCorpus, context: Context, *, for_result: bool) -> Assignment:
        """Unless its own result needs these documents too, it measures only the loss."""
        evaluation = self.evaluation
        measures = context.stored.measures(evaluation) if for_result else (Loss(False),)
        plain = _assign(evaluation, corpus, measures, self.shard_tokens, context)
        states = self.states.set_for(corpus.key, self.shard_tokens)
        path = states.shard_folder(_way_of(plain))
        return replace(
            plain,
            measures=(*measures, ReferenceStates(states)),
            shards=ShardFolder(context.store, path, (path, *plain.shards.needless_after)),
            sums=plain.sums if for_result or not states.is_indexed() else (),
            states=states,
        )


@dataclass(frozen=True, eq=False)
class Target:
    """A result, or a candidate's result with its comparison."""

    evaluation: Evaluation
    corpus: TokenizedCorpus
    listed_at: datetime
    pair: Pair | None = None
    reference: Reference | None = None
    controls: tuple[str, ...] = ()
    """The ids of the results that are its control variates."""

    @property
    def id(self) -> str:
        return self.pair.id if self.pair else self.evaluation.id

    @property
    def is_candidate(self) -> bool:
        """Whether it is compared with a reference other than itself."""
        return self.pair is not None and self.pair.reference.id != self.evaluation.id

    def assign(self, corpus: TokenizedCorpus, context: Context) -> Assignment:
        """`corpus` is its own, or some of the documents of that."""
        evaluation = self.evaluation
        measures = context.stored.measures(evaluation)
        if not (self.pair and self.reference):
            return _assign(
                evaluation, corpus, measures, _shard_tokens(evaluation, context), context
            )

        reference = self.reference
        versions = {
            "versions": json.dumps(evaluation.versions),
            "reference_versions": json.dumps(reference.evaluation.versions),
        }
        stored = context.stored.comparison(self.pair)
        replaces = stored.created_at if stored else None
        tokenizer = reference.corpus.tokenizer_fingerprint
        kind = ServerDivergence if evaluation.is_served else Divergence
        divergence = kind(reference.states, tokenizer, self.pair.record() | versions, replaces)
        # With the reference's shards it has the reference's batches, and so rounds alike.
        size = (
            _shard_tokens(evaluation, context) if evaluation.is_served else reference.shard_tokens
        )
        plain = _assign(evaluation, corpus, (*measures, divergence), size, context)
        folder = ShardFolder.of(context.store, self.id, [], replaces, _way_of(plain))
        return replace(plain, shards=folder)

    def first_round(self, context: Context) -> Round:
        sampling = self.evaluation.sampling
        if sampling and not self.is_candidate:
            rules = tuple(rule for rule in sampling.rules if not rule.needs_reference)
            sampling = replace(sampling, rules=rules)
        given = self.evaluation.checkpoint.given
        is_checked = given.series or given.baseline or context.job.watch.baseline
        return Round(
            assignment=self.assign(self.corpus, context),
            record=self.evaluation.record() | {"listed_at": self.listed_at},
            sampling=sampling,
            controls=self.controls,
            is_afresh=context.stored.rescore,
            least_rates={} if is_checked and not context.job.gate else None,
        )


def targets_of(evaluations: list[Evaluation], context: Context) -> tuple[list[Target], Failures]:
    """Tokenizes for all that the store is missing. Also returns what has failed by then."""
    prepared = prepare(context.stored.to_score(evaluations), context)
    failures = dict(prepared.failures)
    missing = context.stored.missing(evaluations)
    pairs, unreadable = comparable_pairs(evaluations, prepared, context)
    failures |= unreadable
    in_use = {pair.reference.id for pair in pairs}
    pairs = [pair for pair in pairs if pair.scores_corpus]
    needed = {pair.reference.id: pair.reference for pair in pairs}
    references = {key: _reference(one, prepared, context) for key, one in needed.items()}
    if context.job.gate:
        # A candidate's result comes with its comparison, and a reference runs only for one.
        for evaluation in context.stored.missing(references_among(context.job, evaluations)):
            if evaluation.id not in in_use:
                failures.setdefault(evaluation.id, NO_CANDIDATE)
        missing = [evaluation for evaluation in missing if evaluation.id in references]
    if context.stored.rescore:
        rescored = _begin_rescoring(missing, pairs, context)
        missing = [evaluation for evaluation in missing if evaluation.id not in rescored]

    # Results are listed in the job's order, whichever happens to finish first.
    now = datetime.now(UTC)
    times = (now + timedelta(microseconds=number) for number in itertools.count())
    targets = []
    for evaluation in missing:
        if evaluation.id not in failures:
            targets.append(Target(evaluation, prepared.corpora[evaluation.id], next(times)))
    for pair in pairs:
        corpus = prepared.corpora[pair.candidate.id]
        reference = references[pair.reference.id]
        targets.append(Target(pair.candidate, corpus, next(times), pair, reference))
    return _with_controls(targets, context), failures


def enlargements(
    asked: dict[Evaluation, Rates], context: Context
) -> tuple[dict[Target, Round], Failures]:
    """Returns the rounds that replace stored samples with larger ones, and what has failed."""
    prepared = prepare(list(asked), context)
    targets = []
    for evaluation in asked:
        context.stored.reopen(evaluation)
        if evaluation.id not in prepared.failures:
            targets.append(Target(evaluation, prepared.corpora[evaluation.id], datetime.now(UTC)))
    rounds = {
        target: replace(target.first_round(context), least_rates=asked[target.evaluation])
        for target in _with_controls(targets, context)
    }
    return rounds, prepared.failures


def _begin_rescoring(missing: list[Evaluation], pairs: list[Pair], context: Context) -> set[str]:
    """Discards what these models have left for gates, since their weights may have changed.

    A reference's rescoring may be resumed. Returns the ids of those whose result is new already.
    """
    stored = context.stored
    references = {pair.reference.id: pair.reference for pair in pairs}
    heads = {key: _head_of(reference, context) for key, reference in references.items()}
    scored = [*missing, *(pair.candidate for pair in pairs)]
    other_heads = {_head_of(one, context) for one in scored} - set(heads.values())
    context.store.each(StoredHead.discard, other_heads)

    replaced = {pair.id: stored.comparison(pair) for pair in pairs}
    occasion = {key: one and str(one.created_at) for key, one in replaced.items()}
    rescored = set()
    for key, reference in references.items():
        began = heads[key].begin_rescoring(occasion)
        result = stored.result(reference)
        if result and result.created_at > began and stored.is_complete(reference):
            rescored.add(result.evaluation_id)
    return rescored


def end_rescoring(targets: list[Target]) -> None:
    """Marks the references' rescoring as over, so that the next one starts from nothing."""
    for head in {target.reference.states.head for target in targets if target.reference}:
        head.end_rescoring()


def _head_of(evaluation: Evaluation, context: Context) -> StoredHead:
    return StoredHead(context.store, evaluation.model_as_run)


def _reference(evaluation: Evaluation, prepared: Prepared, context: Context) -> Reference:
    kept = kept_for(context.job)
    scoring = digest([evaluation.scoring, kept])[:16] if kept.tops else evaluation.scoring
    states = StoredStates(_head_of(evaluation, context), scoring, evaluation.whole.id, kept)
    most = MAX_STATE_BYTES // kept.token_bytes(evaluation.state_bytes)
    size = min(_shard_tokens(evaluation, context), most)
    return Reference(evaluation, prepared.corpora[evaluation.id], states, size)


def _with_controls(targets: list[Target], context: Context) -> list[Target]:
    samples = [target.evaluation for target in targets if target.evaluation.sampling]
    if not samples or not context.store.finished():
        return targets
    variates = ControlVariates(indexed_results(context.store), samples)

    def with_own(target: Target) -> Target:
        evaluation = target.evaluation
        reference = target.pair.reference.whole.id if target.pair else None
        baseline = evaluation.checkpoint.given.baseline or context.job.watch.baseline
        return replace(target, controls=variates.of(evaluation, [reference, baseline]))

    return [with_own(target) if target.evaluation.sampling else target for target in targets]


def _assign(
    evaluation: Evaluation,
    corpus: TokenizedCorpus,
    measures: tuple[Measure, ...],
    shard_tokens: int,
    context: Context,
) -> Assignment:
    stored = context.stored.result(evaluation)
    replaces = stored.created_at if stored and context.stored.is_missing(evaluation) else None
    labels = [measure.label for measure in measures if measure.label]
    # Only shards that were made in one way are added together.
    settings = [setting for measure in measures for setting in measure.settings]
    way = digest([corpus.key, shard_tokens, evaluation.versions, settings])[:16]
    return Assignment(
        evaluation_id=evaluation.id,
        corpus=corpus,
        windowing=evaluation.windowing,
        shard_tokens=shard_tokens,
        versions=evaluation.versions,
        measures=measures,
        shards=ShardFolder.of(context.store, evaluation.id, labels, replaces, way),
        replaces=replaces,
        sums=_kept_sums(evaluation, measures, context.store),
        grader=evaluation.corpus.grader,
    )


def _way_of(plain: Assignment) -> str:
    """Returns a name for the same shards in another folder."""
    return digest([plain.shards.path, [measure.listing for measure in plain.measures]])[:16]


def _shard_tokens(evaluation: Evaluation, context: Context) -> int:
    return context.shard_tokens or evaluation.shard_tokens(context.executor.device)


def _kept_sums(
    evaluation: Evaluation, measures: Sequence[Measure], store: Store
) -> tuple[KeptSums, ...]:
    if why_not_by_document(evaluation.windowing):
        return ()
    plain = KeptSums.of(store, evaluation.scoring, KEPT)
    listings = [measure.listing for measure in measures if measure.listing]
    if not listings or why_not_by_document(evaluation.windowing, measures):
        return (plain,)
    return plain, KeptSums.of(store, digest([evaluation.scoring, listings])[:16], None)
