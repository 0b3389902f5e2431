"""Makes the findings of comparisons, regressions and gates.

Each is worded once. The terminal, Markdown, the webhook and the page all draw what this returns.
"""

import math
from collections.abc import Mapping, Sequence

from ray_eval.analysis.compare import Compared
from ray_eval.analysis.verdicts import NOT_COMPARED, UNDECIDED
from ray_eval.measures.divergence.verdicts import is_better_when_larger
from ray_eval.measures.turn_parts import is_part
from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Finding, Table, quote, table
from ray_eval.report.formats import MEASURES, listed, measure_of, noted, plural, rise, short
from ray_eval.report.labels import (
    candidate_settings,
    comparison_title,
    marks_of,
    reference_label,
)
from ray_eval.report.seeds import scope_of
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.stats.paired import ALPHA
from ray_eval.store.columns import Interval
from ray_eval.store.records import Change, Check, Comparison, Outcome, Result

WORST_FIRST = ("fail", "inconclusive", "pass")
AGAINST = {"previous": "the one before", "best": "best so far", "baseline": "baseline"}

ResultsById = Mapping[str, Result]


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


def regression_finding(changes: Sequence[Change], compared: int, stored: ResultsById) -> Finding:
    """Reports one result's regressions, which a run found among `compared` comparisons."""
    first = changes[0]
    places = []
    if first.is_overall:
        places.append("on average over the suite" if first.suite else "overall")
    parts = sum(is_part(change.domain) for change in changes)
    domains = sum(not change.is_overall for change in changes) - parts
    if domains:
        places.append(f"in {plural(domains, 'domain')}")
    if parts:
        places.append(f"in {plural(parts, 'part')} of the assistant's turns")

    limit = "the job's min_change" if first.min_change is None else f"{100 * first.min_change:g}%"
    moved = f"Perplexity rose by more than {limit}"
    figures = [_perplexity_table(changes, stored)]
    if first.is_task:
        fell = f"accuracy fell by more than {limit} of the questions"
        if first.suite:
            fell = f"the score fell by more than {limit} of its range"
        moved += f" on the right answers, or {fell},"
        figures.append(_accuracy_table(changes, stored))
    # A retry reports what an earlier attempt found, among comparisons that it does not repeat.
    comparisons = plural(compared, "comparison") if compared else "comparisons"
    sentences = [
        f"{moved} {' and '.join(places)}.",
        f"That is significant after correcting for the run's {comparisons}.",
    ]

    key = cells.key_of(first.evaluation_id, first.model, first.corpus)
    link = "" if first.suite else cells.link_to_result(key)
    marks = marks_of(first, stored.get(first.evaluation_id))
    return Finding(
        sentences,
        verdict="regression",
        subject=cells.name(first.model, marks, link=link),
        where=f"{short(_corpus(first))} · {first.protocol_label}",
        figures=figures,
        link=cells.link_to_pair(first),
    )


def regression_notes(regressions: Sequence[Change]) -> list[str]:
    """Returns a line for each regression, for the log of a training loop."""
    notes = []
    for change in regressions:
        value, low, high = map(rise, change.ppl_ratio)
        note = (
            f"Regression: the perplexity of {noted(change.model, marks_of(change))} on "
            f"{_corpus(change)} ({_where(change)}) is {value} ({low} to {high}) against "
            f"{change.reference} ({AGAINST[change.against]})."
        )
        if change.suite and change.is_task:
            note += f" Its score changed by {cells.measured(change.acc_delta, 'score_delta')}."
        notes.append(note)
    return notes


def verdict_notes(outcomes: Sequence[Outcome]) -> list[str]:
    """Returns a line for each result that may be worse unseen, for the log of a training loop."""
    return [
        f"{one.model} on {one.corpus} is {one.verdict}. {one.reason}"
        for one in outcomes
        if one.verdict in (NOT_COMPARED, UNDECIDED)
    ]


def _corpus(change: Change) -> str:
    return f"the suite {change.suite}" if change.suite else change.corpus


def _where(change: Change) -> str:
    if change.is_overall:
        return "overall"
    return change.domain or NO_DOMAIN


def _perplexity_table(changes: Sequence[Change], stored: ResultsById) -> Table:
    rows = []
    for change in changes:
        value, low, high = map(rise, change.ppl_ratio)
        style = "strong" if change.is_task else "strong fail"
        perplexity = Cell(value, ends=(low, high), style=style, value=change.ppl_ratio.value)
        rows.append([*_sides(change, stored), perplexity, _p_value(change.p_value)])
    headers = "where", "against", "perplexity", "p, uncorrected"
    return table(headers, rows, names=2, folding=(0, 1))


def _accuracy_table(changes: Sequence[Change], stored: ResultsById) -> Table:
    if changes[0].suite:
        rows = [
            [
                *_sides(change, stored),
                cells.measured(change.acc_delta, "score_delta"),
                _p_value(change.flips.acc_p_value),
            ]
            for change in changes
        ]
        return table(["where", "against", "score", "p, two-sided"], rows, names=2, folding=(0, 1))
    rows = [
        [
            *_sides(change, stored),
            cells.measured(change.acc_delta, "acc_delta"),
            _p_value(change.flips.acc_p_value),
            cells.counted(change.flips.flipped_to_wrong),
            cells.counted(change.flips.flipped_to_right),
        ]
        for change in changes
    ]
    headers = "where", "against", "accuracy", "p, two-sided", "now wrong", "now right"
    return table(headers, rows, names=2, folding=(0, 1, 2))


def _sides(change: Change, stored: ResultsById) -> list[Cell]:
    against = listed(AGAINST[change.against], _outdated_mark(change.reference_id, stored))
    return [
        cells.name(_where(change), style="strong" if change.is_overall else ""),
        cells.name(change.reference, against, link=cells.link_to_pair(change)),
    ]


def _outdated_mark(evaluation_id: str, stored: ResultsById) -> str:
    return "outdated" if evaluation_id in stored and stored[evaluation_id].outdated else ""


def _p_value(p: float | None) -> Cell:
    if p is None:
        return Cell("–")
    return Cell("< 1e-15" if p < 1e-15 else f"{p:.2g}", value=p)


def gate_finding(comparison: Comparison, stored: ResultsById) -> Finding:
    """Gives a candidate's verdict, with the check that decided it."""
    checks = sorted(comparison.checks or (), key=lambda check: WORST_FIRST.index(check.verdict))
    shown = [check for check in checks if check.domain is None or check.verdict != "pass"]
    reference = short(reference_label(comparison))
    reference = noted(reference, _outdated_mark(comparison.reference_id, stored))
    sentences = [*_gate_reason(comparison), *comparison.notes]
    if comparison.template_fault:
        sentences.append(quote(comparison.template_fault))
    return Finding(
        sentences,
        verdict=comparison.verdict or "",
        subject=candidate_cell(comparison, stored),
        where=f"against {reference} · {short(comparison_title(comparison))}",
        figures=[checks_table(shown)] if shown else [],
        link=cells.link_to_pair(comparison) if comparison.has_results else "",
    )


def candidate_cell(comparison: Comparison, stored: ResultsById) -> Cell:
    marks = marks_of(comparison, stored.get(comparison.evaluation_id))
    key = cells.key_of(comparison.evaluation_id, comparison.candidate, comparison.corpus)
    note = listed(marks, candidate_settings(comparison))
    link = cells.link_to_result(key) if comparison.has_results else ""
    return cells.name(comparison.candidate, note, link=link)


def checks_table(checks: Sequence[Check]) -> Table:
    rows = [
        [
            cells.name(check.domain or "overall"),
            cells.name(check.verdict, style=f"strong {check.verdict}"),
            Cell(measure_of(check.measure).title, is_name=True),
            _estimate(check),
            Cell(_limit(check), value=check.limit),
        ]
        for check in checks
    ]
    return table(["where", "verdict", "measure", "estimate", "limit"], rows, names=3)


def tokens_needed(comparison: Comparison) -> str:
    if comparison.tokens_needed is None:
        return "There is too little text to tell how much more would decide it."
    return f"About {comparison.tokens_needed:,} more tokens of such text would decide it."


def _gate_reason(comparison: Comparison) -> list[str]:
    if not comparison.checks:
        return ["No limit could be checked, so nothing has passed."]
    if comparison.verdict == "pass":
        return ["Every interval lies within its limit."]

    first, *others = comparison.deciding_checks
    where = f"in {quote(short(first.domain))}" if first.domain else "overall"
    title = quote(measure_of(first.measure).title)
    opening = f"The {title} {where}, {_estimate(first)},"
    if first.value is None:
        sentences = [f"The {title} {where} was not measured."]
    elif first.measure == "chat_template":
        sentences = ["The server's chat template does not give the reference's tokens."]
    elif comparison.verdict == "fail" and first.low is None:
        sentences = [f"{opening} is outside its limit of {_limit(first)}."]
    elif comparison.verdict == "fail":
        sentences = [f"{opening} lies wholly outside its limit of {_limit(first)}."]
    elif first.measure == "sampled_kld" and (first.high or math.inf) <= first.limit:
        sentences = [f"{opening} is within its limit, but that is not enough to pass."]
    else:
        sentences = [f"{opening} leaves it open whether the limit of {_limit(first)} is met."]
    if others and comparison.is_served:
        sentences.append(f"It also does not pass {plural(len(others), 'more check')}.")
    elif len(others) == 1:
        sentences.append("So does 1 more check.")
    elif others:
        sentences.append(f"So do {len(others):,} more checks.")
    if any(check.needs_more_text for check in comparison.deciding_checks):
        sentences.append(tokens_needed(comparison))
    return sentences


def _estimate(check: Check) -> Cell:
    return cells.measured(Interval(check.value, check.low, check.high), check.measure)


def _limit(check: Check) -> str:
    bound = "≥" if is_better_when_larger(check) else "≤"
    return f"{bound} {measure_of(check.measure).write(check.limit)}"
