"""Scores in rounds, of only the documents that the store lacks and the answer needs."""

import itertools
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

from ray_eval.analysis.early_stop import sure_verdict
from ray_eval.analysis.relatives import Relatives
from ray_eval.measures.divergence.reduction import PairReduction
from ray_eval.spec.job import Gate
from ray_eval.stats.intervals import Floats
from ray_eval.stats.sampling import grown
from ray_eval.steps.context import Context
from ray_eval.steps.looks import Seen
from ray_eval.steps.outcomes import Outcomes
from ray_eval.steps.pairs import Pair
from ray_eval.steps.plan import Round
from ray_eval.steps.prepare import Prepared
from ray_eval.steps.rounds import Looks, examined, looks_at, score_lacking, score_lacking_pairs
from ray_eval.store.index import indexed_results


def evaluate_in_rounds(looks: Looks, prepared: Prepared, context: Context) -> Outcomes:
    outcomes, looks = Outcomes({e.id for e in looks}), _ready(looks, {}, context)
    for number in itertools.count(1):
        if not looks:
            break
        outcomes |= score_lacking(looks, prepared, _title(looks, number), context)
        looks = examined(_without(looks, outcomes), Seen.further, context)
    return outcomes


def gate_in_rounds(
    candidates: Looks, lacking: list[Pair], prepared: Prepared, context: Context
) -> tuple[Outcomes, Outcomes]:
    """How the references fared, and the candidates. All of a reference's take the same looks."""
    pairs = {pair.candidate.id: pair for pair in lacking if pair.candidate in candidates}
    # A noise floor is the reference again, and so makes the reference's result itself.
    unscored = context.stored.lacking([pair.reference for pair in pairs.values()])
    references = looks_at(Round([e for e in unscored if e.id not in pairs]), prepared, context)
    theirs, ours = Outcomes({e.id for e in references}), Outcomes(set(pairs))
    looks = _ready(references | candidates, pairs, context)
    gate = context.job.gate if context.job.gate and context.job.gate.early_stop else None
    for number in itertools.count(1):
        if not looks:
            break
        title, paired = _title(looks, number), {e: looks[e] for e in looks if e.id in pairs}
        of_references, of_candidates = score_lacking_pairs(paired, pairs, prepared, title, context)
        theirs, ours = theirs | of_references, ours | of_candidates
        alone = _without({e: looks[e] for e in looks if e.id not in pairs}, theirs)
        theirs |= score_lacking(alone, prepared, f"{title}, reference", context)
        stranded = {key for key, pair in pairs.items() if pair.reference.id in theirs.failures}
        ours = replace(ours, scored=ours.scored - stranded)
        looks = {
            e: one for e, one in _without(looks, theirs | ours).items() if e.id not in stranded
        }

        judged = {e: looks[e] for e in looks if e.id in pairs and pairs[e.id].reference.id != e.id}
        going = examined(judged, partial(_until_sure, gate), context)
        needed = {pairs[e.id].reference.id for e in going}
        for rule, is_needed in (_onwards, True), (partial(_until_sure, None), False):
            some = {e: looks[e] for e in looks if e not in judged and (e.id in needed) == is_needed}
            going |= examined(some, rule, context)
        looks = going
    return theirs, ours


def _ready(looks: Looks, pairs: dict[str, Pair], context: Context) -> Looks:
    """With their control variates, and listed in the job's order."""
    has_samples, now = any(e.sampling for e in looks), datetime.now(UTC)
    relatives = Relatives(indexed_results(context.store)) if has_samples else None
    ready = {}
    for number, (e, look) in enumerate(looks.items()):
        if relatives and e.sampling:
            reference = pairs[e.id].reference.whole.id if e.id in pairs else None
            baseline = e.checkpoint.given.baseline or context.job.watch.baseline
            look = replace(look, controls=relatives.of(look.record, [reference, baseline]))
        listed = {"listed_at": now + timedelta(microseconds=number)}
        ready[e] = replace(look, record=look.record | listed)
    return ready


def _until_sure(gate: Gate | None, seen: Seen) -> Floats | None:
    if seen.is_whole or seen.further() is not None:
        return _onwards(seen)
    if not gate:
        return None
    reduction = PairReduction(seen.shards.drawn)
    for group in seen.shards.read():
        reduction.add(group)
    is_sure = sure_verdict(gate, reduction.spans(), seen.losses, seen.domain_names)
    return None if is_sure else _onwards(seen)


def _onwards(seen: Seen) -> Floats | None:
    return None if seen.is_whole else grown(seen.rates, 2)


def _without(looks: Looks, outcomes: Outcomes) -> Looks:
    return {e: look for e, look in looks.items() if e.id not in outcomes.failures}


def _title(looks: Looks, number: int) -> str:
    return f"Round {number}" if any(e.sampling for e in looks) else "New documents"
