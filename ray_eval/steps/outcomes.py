"""How a job's evaluations fared."""

from dataclasses import dataclass, field

from ray_eval.steps.context import Context
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.pairs import Pair, pairs_of

Failures = dict[str, str]
"""The reason, by the id of an evaluation or of a gate's pair."""

# These follow from another failure, and so get no message of their own.
REFERENCE_FAILED = "its reference failed"
NO_CANDIDATE = "no candidate could be scored"


@dataclass(frozen=True)
class Outcomes:
    """Evaluations go by their ids. One that is not named here was stored already."""

    scored: set[str] = field(default_factory=set)
    failures: Failures = field(default_factory=dict)
    """Why each that has no result has none."""
    messages: list[str] = field(default_factory=list)
    """A line for each thing that failed."""
    compared: list[Pair] = field(default_factory=list)
    uncompared: list[Pair] = field(default_factory=list)
    without_result: set[str] = field(default_factory=set)
    """The sides of comparisons that rest on generated tokens alone."""

    def finished(self, evaluations: list[Evaluation]) -> list[Evaluation]:
        unlisted = self.failures.keys() | self.without_result
        return [one for one in evaluations if one.id not in unlisted]


def outcomes_of(evaluations: list[Evaluation], failures: Failures, context: Context) -> Outcomes:
    """`failures` are the loop's, which has made everything else that was missing."""
    pairs = pairs_of(context.job, evaluations)
    subjects: list[Evaluation | Pair] = [*evaluations, *pairs]
    messages = [
        f"{one} failed: {failures[one.id]}"
        for one in subjects
        if failures.get(one.id) not in (None, REFERENCE_FAILED, NO_CANDIDATE)
    ]
    reasons = dict(failures)
    for pair in context.stored.missing_pairs(evaluations):
        if pair.candidate.id in failures:
            reasons.setdefault(pair.id, failures[pair.candidate.id])
        if pair.reference.id in failures:
            reasons.setdefault(pair.id, REFERENCE_FAILED)
        if pair.id in reasons and pair.candidate.id != pair.reference.id:
            reasons.setdefault(pair.candidate.id, reasons[pair.id])

    missing = {one.id for one in context.stored.missing(evaluations)}
    sides = {
        one.id
        for pair in pairs
        if not pair.scores_corpus
        for one in (pair.reference, pair.candidate)
    }
    return Outcomes(
        scored=(missing | context.tokens_scored.keys()) - reasons.keys(),
        failures={key: reasons[key] for key in missing & reasons.keys()},
        messages=list(dict.fromkeys(messages)),
        compared=[pair for pair in pairs if pair.id not in reasons],
        uncompared=[pair for pair in pairs if pair.id in reasons],
        without_result={key for key in sides if not context.store.result(key)},
    )
