"""Finds the earlier scores that a new score on a suite is checked against, and measures it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ray_eval.analysis.earlier import EarlierResults
from ray_eval.analysis.run_sums import members_of
from ray_eval.analysis.scores import Score
from ray_eval.stats.intervals import exp, named
from ray_eval.stats.runs import Contrast
from ray_eval.store.records import Change, Result
from ray_eval.store.store import Store


def scores_before(score: Score, earlier: EarlierResults) -> list[Score]:
    """Returns its series' earlier checkpoints that have every member, with the nearest last."""
    first, *others = (
        {(one.model, one.revision): one for one in earlier.before(result)}
        for result in score.results
    )
    complete = [key for key in first if all(key in own for own in others)]
    scores = [_like(score, [own[key] for own in (first, *others)]) for key in complete]
    return [one for one in scores if not one.missing]


def references_of(
    score: Score, before: Sequence[Score], baseline: str | None, earlier: EarlierResults
) -> Iterator[tuple[str, Score]]:
    """Yields each with what it is to the score."""
    if before:
        yield "previous", before[-1]
        yield "best", best_of(before)
    pinned = [earlier.baseline(baseline, result) for result in score.results] if baseline else []
    found = [result for result in pinned if result]
    if len(found) == len(score.results) and len({result.revision for result in found}) == 1:
        yield "baseline", _like(score, found)


def best_of(scores: Sequence[Score]) -> Score:
    return min(reversed(scores), key=lambda one: one.worseness)


def suite_change(reference: Score, score: Score, against: str, store: Store) -> Change:
    """Its ratio is the geometric mean of the members'. Raises `InputError` if one is unpaired."""
    members = members_of([reference], [score], store)
    nats = Contrast.mean([sums.nats_per_token() for sums in members], score.texts)
    p = nats.p_value
    row = score.as_result().to_row() | {
        "suite": score.name,
        "against": against,
        "reference": reference.first.model,
        "reference_id": reference.id,
        "is_overall": True,
        "clusters": sum(sums.clusters[1] for sums in members),
        "share_scored": min(sums.share_scored for sums in members),
        "p_value": None if p is None else p / 2 if nats.value > 0 else 1 - p / 2,
        **named("ppl_ratio", [exp(end) for end in nats.estimate().ends]),
    }
    if score.first.is_task:
        parts = [sums.in_suite(name) for sums, name in zip(members, score.measures, strict=True)]
        mean = Contrast.mean(parts, score.texts)
        row |= named("acc_delta", mean.estimate().ends) | {"acc_p_value": mean.p_value}
    return Change.from_row(row)


def _like(score: Score, results: Sequence[Result]) -> Score:
    """Makes a score of another model's results, which may have the corpora under other names."""
    pairs = zip(results, score.results, strict=True)
    return Score(tuple(replace(one, corpus=own.corpus) for one, own in pairs), score.suite)
