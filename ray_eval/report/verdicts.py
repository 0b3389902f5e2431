"""Words a gate's verdict on one candidate, with the check that decided it."""

import math
from collections.abc import Sequence

from ray_eval.analysis.gate import domains_of
from ray_eval.corpus.segments import TurnPart
from ray_eval.measures.divergence.verdicts import (
    GATE_VERDICTS,
    checks_to_decide,
    is_better_when_larger,
)
from ray_eval.measures.turn_parts import PART_DOMAINS
from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Finding, Table, quote, table, unquoted
from ray_eval.report.formats import listed, measure_of, noted, plural, short, some
from ray_eval.report.labels import (
    ResultsById,
    candidate_settings,
    comparison_title,
    marks_of,
    outdated_mark,
    reference_label,
)
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.columns import Interval
from ray_eval.store.records import Check, Comparison, Paired
from ray_eval.store.store import Store


def gate_finding(comparison: Comparison, stored: ResultsById, store: Store) -> Finding:
    """Gives a candidate's verdict, with the check that decided it."""
    shown = checks_to_show(comparison)
    reference = short(reference_label(comparison))
    reference = noted(reference, outdated_mark(comparison.reference_id, stored))
    sentences = [*reason_for(comparison, store), *notes_on(comparison)]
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


def checks_to_show(comparison: Comparison) -> list[Check]:
    """Returns those on all the text, and those of domains that did not pass, the worst first."""
    checks = sorted(comparison.checks or (), key=lambda check: GATE_VERDICTS.index(check.verdict))
    return [check for check in checks if check.domain is None or check.verdict != "pass"]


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


def notes_on(comparison: Comparison) -> list[str]:
    return [*comparison.notes, *map(quote, filter(None, [comparison.template_fault]))]


def reason_for(comparison: Comparison, store: Store) -> list[str]:
    if not comparison.checks:
        return ["No limit could be checked, so nothing has passed."]
    if comparison.verdict == "pass":
        return ["Every interval lies within its limit."]

    first, *others = deciding_checks(comparison)
    subject = f"The {quote(measure_of(first.measure).title)} {_scope(first.domain)}"
    opening = f"{subject}, {_estimate(first)},"
    if first.value is None:
        sentences = [f"{subject} was not measured."]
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
    if others:
        sentences.append(f"It also does not pass {plural(len(others), 'more check')}.")
    if any(check.needs_more_text for check in comparison.deciding_checks):
        needed = _text_needed(comparison, store)
        if needed:
            sentences.append(f"To decide it takes about {needed}.")
        else:
            sentences.append("There is too little text to tell how much more would decide it.")
    return sentences


def brief_reason(comparison: Comparison, store: Store) -> str:
    """Returns the reason in a few words, for a table's cell. A pass needs none."""
    if not comparison.checks:
        return "no limit could be checked"
    if comparison.verdict == "pass":
        return ""
    first, *others = deciding_checks(comparison)
    subject = measure_of(first.measure).title
    if first.domain:
        subject += f" in {short(first.domain)}"
    if first.value is None:
        reason = f"{subject} was not measured"
    elif first.measure == "chat_template":
        reason = "its chat template gives other tokens"
    elif comparison.verdict == "fail":
        reason = f"{subject} is {_estimate(first).text}, not {_limit(first)}"
    else:
        ends = " to ".join(_estimate(first).ends or ()) or _estimate(first).text
        reason = f"{subject} is {ends}, for a limit of {_limit(first)}"
    if others:
        reason += f" (and {len(others):,} more)"
    needed = _text_needed(comparison, store)
    return f"{reason}; needs about {unquoted(needed)}" if needed else reason


def deciding_checks(comparison: Comparison) -> list[Check]:
    """Puts first those on which an inconclusive verdict waits."""
    awaited = [check for check, _ in _awaited(comparison)]
    return [*awaited, *(check for check in comparison.deciding_checks if check not in awaited)]


def _awaited(comparison: Comparison) -> list[tuple[Check, float]]:
    return checks_to_decide([one for one in comparison.deciding_checks if one.needs_more_text])


def _text_needed(comparison: Comparison, store: Store) -> str:
    """Counts tokens, or a task's questions, for each awaited domain. The rest need not grow."""
    awaited = _awaited(comparison)
    if comparison.tokens_needed is None or not awaited:
        return ""
    paired: dict[str | None, Paired] = {None: comparison.paired}
    if any(check.domain for check, _ in awaited):
        for one in domains_of(comparison.comparison_id, store):
            paired[one.domain or NO_DOMAIN] = one.paired
    sizes = {
        name: one.documents if comparison.is_task else one.tokens for name, one in paired.items()
    }
    for part in comparison.turn_parts or ():
        sizes[PART_DOMAINS[TurnPart[part.turn_part.upper()]]] = part.tokens
    needed: dict[str | None, int] = {}
    for check, growth in awaited:
        needed.setdefault(check.domain, math.ceil((sizes[check.domain] or 0) * (growth - 1)))
    (domain, most), *others = sorted(needed.items(), key=lambda pair: -pair[1])
    unit = "more question" if comparison.is_task else "more token"
    words = [f"{plural(most, unit)} {_scope(domain)}"]
    return some(words + [f"{count:,} {_scope(domain)}" for domain, count in others])


def _scope(domain: str | None) -> str:
    return f"in {quote(short(domain))}" if domain else "overall"


def _estimate(check: Check) -> Cell:
    return cells.measured(Interval(check.value, check.low, check.high), check.measure)


def _limit(check: Check) -> str:
    bound = "≥" if is_better_when_larger(check) else "≤"
    return f"{bound} {measure_of(check.measure).write(check.limit)}"
