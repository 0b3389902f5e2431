"""A gate's two rounds: references leave their states, and candidates are measured against them."""

import json
from dataclasses import replace
from functools import partial

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.measures.divergence.measure import Divergence, ReferenceStates
from ray_eval.spec.job import EACH_DOMAIN, evaluations_per_model
from ray_eval.steps.assignment import Assignment, Task, sums_for, way_of
from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.outcomes import Outcomes
from ray_eval.steps.pairs import Pair, check_domains, check_tokens, pairs_of
from ray_eval.steps.plan import Round, assign
from ray_eval.steps.prepare import Prepared, prepare
from ray_eval.store.corpora import domains_in
from ray_eval.store.references import StoredHead, StoredStates
from ray_eval.store.shards import ShardFolder

MAX_STATE_BYTES = 2**28  # of one shard, which a worker holds in memory


def comparable_pairs(
    evaluations: list[Evaluation], context: Context
) -> tuple[list[Pair], Prepared]:
    """Those that lack a comparison. It refuses any that read the text differently."""
    prepared = prepare(context.stored.to_score(evaluations), context)
    lacking = context.stored.lacking_pairs(evaluations)
    pairs = [p for p in lacking if {p.reference.id, p.candidate.id} <= prepared.corpora.keys()]
    for pair in pairs:
        check_tokens(pair, prepared.tokenizers, prepared.corpora)
    if pairs:
        _check_domains(evaluations, context)
    return pairs, prepared


def references_of(pairs: list[Pair], context: Context, *, is_round: bool = False) -> Round:
    references = list({pair.reference.id: pair.reference for pair in pairs}.values())
    replaced = [str(context.stored.comparison(pair).get("created_at")) for pair in pairs]

    def assign_reference(e: Evaluation, corpus: TokenizedCorpus, context: Context) -> Assignment:
        assignment, states = _as_reference(e, corpus, context, is_round)
        if context.stored.rescore:
            states.start_afresh(replaced)
        return assignment

    return Round(references, assign_reference, "Reference", is_last=False)


def candidates_of(
    pairs: list[Pair], prepared: Prepared, of_references: Outcomes, *, is_round: bool = False
) -> Round:
    """Without those whose reference has failed."""
    ready = {p.candidate.id: p for p in pairs if p.reference.id not in of_references.failures}
    candidates = [pair.candidate for pair in ready.values()]
    return Round(candidates, partial(_as_candidate, ready, prepared, is_round), "Candidates")


def gate_outcomes(
    evaluations: list[Evaluation],
    prepared: Prepared,
    of_references: Outcomes,
    of_candidates: Outcomes,
    context: Context,
) -> Outcomes:
    theirs, ours = (prepared.failures | one.failures for one in (of_references, of_candidates))
    scored = of_references.scored | of_candidates.scored
    lacking = {pair.id for pair in context.stored.lacking_pairs(evaluations)}
    messages, compared, reasons = [], [], dict[str, str]()
    for pair in pairs_of(context.job, evaluations):
        reference, candidate = pair.reference.id, pair.candidate.id
        if pair.id in lacking and reference in theirs:
            messages.append(f"{pair.reference} failed: {theirs[reference]}")
            reasons |= {candidate: "its reference failed", reference: theirs[reference]}
        elif pair.id in lacking and candidate in ours:
            messages.append(f"{pair} failed: {ours[candidate]}")
            reasons |= {reference: "no candidate could be scored", candidate: ours[candidate]}
        else:
            compared.append(pair)
    unscored = {e.id for e in context.stored.lacking(evaluations)} - scored
    failures = {key: reasons[key] for key in unscored & reasons.keys()}
    return Outcomes(scored, failures, list(dict.fromkeys(messages)), compared)


def bytes_to_store(tasks: list[Task]) -> dict[str, int]:
    """By evaluation id, what each reference will keep beside its tables."""
    sizes, heads = {}, set()
    for task in tasks:
        if isinstance(states := task.assignment.shards, StoredStates):
            rows = task.tokens_left
            if not (states.head in heads or states.head.exists()):
                rows += task.evaluation.checkpoint.vocabulary or 0
            heads.add(states.head)
            sizes[task.evaluation.id] = rows * state_bytes(task.evaluation)
    return sizes


def _check_domains(evaluations: list[Evaluation], context: Context) -> None:
    """Those that the gate names, before any scoring is spent on a mistyped one."""
    assert context.job.gate
    if not context.job.gate.domains.keys() - {EACH_DOMAIN}:
        return
    prepared = prepare(evaluations[: evaluations_per_model(context.job)], context)
    known: set[str | None] = set()
    for corpus in {corpus.key: corpus for corpus in prepared.corpora.values()}.values():
        read = partial(domains_in, context.store, corpus)
        known.update(*context.executor.map(read, [range(len(corpus.parts))]))
    if not prepared.failures:
        check_domains(context.job.gate, known)


def _as_reference(
    evaluation: Evaluation, corpus: TokenizedCorpus, context: Context, is_round: bool
) -> tuple[Assignment, StoredStates]:
    plain, checkpoint = assign(evaluation, corpus, context), evaluation.checkpoint
    size = min(plain.shard_tokens, MAX_STATE_BYTES // state_bytes(evaluation))
    model = checkpoint.fingerprint, checkpoint.given.trust_remote_code
    settings = evaluation.engine, evaluation.dtype, evaluation.significant_options
    head = StoredHead(context.store, digest([model, settings, plain.versions])[:16])
    # Unless it replaces the result, it leaves alone the shards of a rescoring that is under way.
    needless = plain.shards.needless_after if context.stored.lacks(evaluation) else ()
    # A gate that replaced the result has left its states beside sums of all the result's measures.
    whole = replace(plain, measures=context.stored.all_measures(evaluation))
    # Those of some documents serve every sample that draws them.
    key = evaluation.whole.id + corpus.key[:8] * is_round
    states = StoredStates.beside(head, key, _way(whole, size), needless)
    if states.exists():
        plain = whole
    else:
        states = StoredStates.beside(head, key, _way(plain, size), needless)
    measures = *plain.measures, ReferenceStates(states)
    sums = sums_for(evaluation, plain.measures, context.store)
    return replace(plain, shard_tokens=size, measures=measures, shards=states, sums=sums), states


def _as_candidate(
    pairs: dict[str, Pair],
    prepared: Prepared,
    is_round: bool,
    evaluation: Evaluation,
    corpus: TokenizedCorpus,
    context: Context,
) -> Assignment:
    plain, pair = assign(evaluation, corpus, context), pairs[evaluation.id]
    theirs = prepared.corpora[pair.reference.id]
    reference, states = _as_reference(pair.reference, theirs, context, is_round)
    record = pair.record() | {
        "versions": json.dumps(plain.versions),
        "reference_versions": json.dumps(reference.versions),
    }
    replaces = context.stored.comparison(pair).get("created_at")
    tokenizer = reference.corpus.tokenizer_fingerprint
    divergence = Divergence(states, tokenizer, pair.reference.scoring, record, replaces)
    measures = *plain.measures, divergence
    size = reference.shard_tokens
    way = digest([_way(plain, size), states.path])[:16]
    folder = ShardFolder.of(context.store, pair.id, [], replaces, way)
    sums = sums_for(evaluation, measures, context.store)
    return replace(plain, shard_tokens=size, measures=measures, shards=folder, sums=sums)


def _way(plain: Assignment, size: int) -> str:
    """A gate's shards always list their tokens, so the loss's label makes no difference."""
    _, *others = plain.measures
    way = way_of(plain.corpus, size, plain.versions, plain.measures)
    return "-".join([way, *(measure.label for measure in others)])


def state_bytes(evaluation: Evaluation) -> int:
    """What a reference stores for a token. Its head takes as much for each vocabulary entry."""
    return evaluation.checkpoint.width * (4 if evaluation.dtype == "float32" else 2)
