"""Words the finding of a comparison: which of two is better, by how much and how surely."""

from ray_eval.analysis.compare import Compared
from ray_eval.report.blocks import Finding, quote
from ray_eval.report.formats import MEASURES
from ray_eval.report.seeds import scope_of
from ray_eval.stats.paired import ALPHA
from ray_eval.store.records import Comparison


def interval_phrase(comparison: Compared, low: str, high: str) -> str:
    if comparison.is_of_recipes:
        documents = "questions" if comparison.is_task else "documents"
        return f"95% interval {low} to {high}, allowing for runs and {documents}"
    return f"95% paired interval {low} to {high}"


def is_significant(comparison: Comparison) -> bool:
    return comparison.deciding_p_value is not None and comparison.deciding_p_value < ALPHA


def comparison_finding(comparison: Compared, reference: str, candidate: str) -> Finding:
    """Says whether the candidate is better. scripts/comparison.js says the same in the page."""
    measure = comparison.deciding_measure
    value, low, high = comparison.estimates[measure]
    if value is None:
        return Finding(["The difference is too large to give as a number."])
    title, write = MEASURES[measure]
    change = f"the {title} is {write(value)}"
    if low is not None and high is not None:
        change += f" ({interval_phrase(comparison, write(low), write(high))})"
    if comparison.is_one_recipe:
        opening = f"{quote(candidate)} and {quote(reference)} are from two runs of one recipe"
        return Finding(
            [
                f"{opening}: {change}.",
                "Neither seed is better than the other.",
                *scope_of(comparison),
            ]
        )

    if measure == "ppl_ratio":
        is_better = value < 1
    else:
        is_better = value > 0 if comparison.is_task else value < 0
    if not is_significant(comparison):
        relation, chance = "cannot be told from", "That is within chance"
    elif is_better:
        relation, chance = "is better than", "That is beyond chance"
    else:
        relation, chance = "is worse than", "That is beyond chance"
    if comparison.deciding_p_value is None:
        chance = "There is too little text for an interval"
    elif comparison.is_of_recipes:
        p = comparison.deciding_p_value
        chance += " (p < 0.001)" if p < 0.001 else f" (p = {p:.2g})"

    by = " by accuracy" if measure == "acc_delta" else ""
    sentence = f"{quote(candidate)} {relation} {quote(reference)}{by}: {change}."
    return Finding([sentence, f"{chance}.", *scope_of(comparison)])
