"""Checks a new score on a suite against the earlier ones. See docs/recipes.md."""

from collections.abc import Sequence
from dataclasses import replace

from ray_eval.analysis.earlier import EarlierResults
from ray_eval.analysis.reviews import Review, changes_in
from ray_eval.analysis.run_sums import members_of
from ray_eval.analysis.scores import Score
from ray_eval.analysis.verdicts import NOT_COMPARED, REGRESSED, Verdict
from ray_eval.core.errors import InputError
from ray_eval.stats.intervals import exp, named
from ray_eval.stats.runs import Contrast
from ray_eval.store.files import StoreError
from ray_eval.store.records import Change, Result
from ray_eval.store.store import Store


def review_suite(
    score: Score, members: Sequence[Review], earlier: EarlierResults, store: Store
) -> Review:
    """Makes the kinds of checks that its members have just had, so none is made twice."""
    review = Review(score.as_result(), members[0].min_change, members[0].is_in_job)
    review.remarks = [one for member in members for one in member.remarks if one.name != REGRESSED]
    references = []
    changes = changes_in(members)
    previous = {change.reference for change in changes if change.against == "previous"}
    before = _scores_before(score, earlier) if previous else []
    if before:
        references += [("previous", before[-1]), ("best", _best(before))]
    passed_over = previous - {one.first.model for one in before}
    baseline = next((one.reference for one in changes if one.against == "baseline"), None)
    pinned = _baseline(baseline, score, earlier) if baseline else None
    if pinned:
        references.append(("baseline", pinned))
    elif baseline:
        passed_over.add(baseline)
    if passed_over:
        reason = f"{min(passed_over)} lacks a member of the suite."
        review.remarks.append(Verdict(NOT_COMPARED, reason))
    try:
        for against, reference in references:
            if reference.id != score.id:
                review.changes.append(_change(reference, score, against, store))
    except (InputError, StoreError) as error:
        review.remarks.append(Verdict(NOT_COMPARED, str(error)))
    return review


def best_so_far(score: Score, earlier: EarlierResults) -> Score:
    return _best([*_scores_before(score, earlier), score])


def _scores_before(score: Score, earlier: EarlierResults) -> list[Score]:
    """Returns its series' earlier checkpoints that have every member, with the nearest last."""
    first, *others = (
        {(one.model, one.revision): one for one in earlier.before(result)}
        for result in score.results
    )
    complete = [key for key in first if all(key in own for own in others)]
    scores = [_on_its_suite(score, [own[key] for own in (first, *others)]) for key in complete]
    return [one for one in scores if not one.missing]


def _baseline(name: str, score: Score, earlier: EarlierResults) -> Score | None:
    """Returns its score, unless it lacks a member."""
    found = list(filter(None, (earlier.baseline(name, result) for result in score.results)))
    is_whole = len(found) == len(score.results) and len({one.revision for one in found}) == 1
    return _on_its_suite(score, found) if is_whole else None


def _best(scores: Sequence[Score]) -> Score:
    return min(reversed(scores), key=lambda one: one.worseness)


def _change(reference: Score, score: Score, against: str, store: Store) -> Change:
    """Its ratio is the geometric mean of the members'. Raises `InputError` if one is unpaired."""
    members = members_of([reference], [score], store)
    nats = Contrast.mean([sums.nats_per_token() for sums in members], score.sources)
    p_of_a_rise = None
    if nats.p_value is not None:
        p_of_a_rise = nats.p_value / 2 if nats.value > 0 else 1 - nats.p_value / 2
    row = score.as_result().to_row() | {
        "suite": score.name,
        "against": against,
        "reference": reference.first.model,
        "reference_id": reference.id,
        "is_overall": True,
        "clusters": sum(sums.clusters[1] for sums in members),
        "share_scored": min(sums.share_scored for sums in members),
        "p_value": p_of_a_rise,
        **named("ppl_ratio", [exp(end) for end in nats.estimate().ends]),
    }
    if score.first.is_task:
        parts = [
            sums.as_member(name, score) for sums, name in zip(members, score.measures, strict=True)
        ]
        mean = Contrast.mean(parts, score.sources)
        row |= named("acc_delta", mean.estimate().ends) | {"acc_p_value": mean.p_value}
    return Change.from_row(row)


def _on_its_suite(score: Score, results: Sequence[Result]) -> Score:
    """Makes a score of another model's results, which may have the corpora under other names."""
    pairs = zip(results, score.results, strict=True)
    return Score(tuple(replace(one, corpus=own.corpus) for one, own in pairs), score.suite)
