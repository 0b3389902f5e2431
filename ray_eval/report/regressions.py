"""Words regressions, for the terminal, Markdown, the webhook, the page and a training loop."""

from collections.abc import Sequence

from ray_eval.analysis.verdicts import NOT_COMPARED, UNDECIDED, what_moved
from ray_eval.measures.turn_parts import is_part
from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Finding, Table, quote, table, unquoted
from ray_eval.report.formats import listed, noted, number, plural, points, rise, short, some
from ray_eval.report.labels import ResultsById, marks_of, outdated_mark
from ray_eval.spec.job import NO_DOMAIN
from ray_eval.store.columns import Interval
from ray_eval.store.records import Change, Outcome

AGAINST = {"previous": "the one before", "best": "best so far", "baseline": "baseline"}


def regression_finding(changes: Sequence[Change], compared: int, stored: ResultsById) -> Finding:
    """Reports one result's regressions, which a run found among `compared` comparisons."""
    first = changes[0]
    figures = [_perplexity_table(changes, stored)]
    if first.is_task:
        figures.append(_accuracy_table(changes, stored))
    # A retry reports what an earlier attempt found, among comparisons that it does not repeat.
    comparisons = plural(compared, "comparison") if compared else "comparisons"
    sure = f"The regression is significant after correcting for the run's {comparisons}."
    return Finding(
        [*what_regressed(changes), sure],
        verdict="regression",
        subject=cells.name(
            first.model, marks_of(first, stored.get(first.evaluation_id)), link=_link(changes)
        ),
        where=f"{short(corpus_of(first))} · {first.protocol_label}",
        figures=figures,
        link=cells.link_to_pair(first),
    )


def what_regressed(changes: Sequence[Change]) -> list[str]:
    """Says which measure of one result got worse, by how much and where."""
    first, *others = changes
    moved = " and ".join(_movement(first, measure) for measure in what_moved(first))
    where = "on average over the suite" if first.suite else _scope(first)
    against = f"{quote(short(first.reference))} ({AGAINST[first.against]})"
    sentences = [f"{moved[0].upper()}{moved[1:]} {where}, against {against}."]
    if others:
        places = [f"{_scope(one)} ({_brief(one, first.reference)})" for one in others]
        sentences.append(f"It also regressed {some(places)}.")
    if first.is_task and not any("acc_delta" in what_moved(one) for one in changes):
        title = "The score" if first.suite else "Accuracy"
        sentences.append(f"{title} did not regress: {_accuracy_change(first)}.")
    return sentences


def worst_domain(changes: Sequence[Change]) -> str:
    """Names the first domain that regressed, if any did."""
    domains = (one for one in changes if not one.is_overall and not is_part(one.domain))
    return next(map(_domain_name, domains), "")


def regression_notes(regressions: Sequence[Change]) -> list[str]:
    """Returns a line for each regression, for the log of a training loop."""
    return [
        f"Regression: {noted(one.model, marks_of(one))} on {corpus_of(one)}. "
        + unquoted(" ".join(what_regressed([one])))
        for one in regressions
    ]


def verdict_notes(outcomes: Sequence[Outcome]) -> list[str]:
    """Returns a line for each result that may be worse unseen, for the log of a training loop."""
    return [
        f"{one.model} on {one.corpus} is {one.verdict}. {one.reason}"
        for one in outcomes
        if one.verdict in (NOT_COMPARED, UNDECIDED)
    ]


def corpus_of(change: Change) -> str:
    return f"the suite {change.suite}" if change.suite else change.corpus


def _link(changes: Sequence[Change]) -> str:
    """Leads to the model, with its curve on the domain that regressed."""
    first = changes[0]
    if first.suite:
        return ""
    key = cells.key_of(first.evaluation_id, first.model, first.corpus)
    domain = worst_domain(changes)
    return cells.link_to_result(key, domain=domain) if domain else cells.link_to_result(key)


def _movement(change: Change, measure: str) -> str:
    if measure == "acc_delta":
        return _fall(change)
    subject = "the perplexity of the right answers" if change.is_task else "perplexity"
    if change.ppl_ratio.value is None:
        return f"{subject} rose by more than a number can hold"
    if change.ppl_ratio.value >= 10:
        factor = cells.with_interval(change.ppl_ratio, lambda ratio: f"{ratio:.3g}")
        return f"{subject} rose by a factor of {_in_words(factor)}"
    share = cells.with_interval(change.ppl_ratio, lambda ratio: f"{ratio - 1:.1%}")
    return f"{subject} rose by {_in_words(share)}"


def _fall(change: Change) -> str:
    value, low, high = change.acc_delta
    mirrored = Interval(value, high, low)  # the lowest change is the largest fall
    if change.suite:
        fall = cells.with_interval(mirrored, lambda delta: number(-delta, 4))
        return f"the score fell by {_in_words(fall)}"
    fall = cells.with_interval(mirrored, lambda delta: number(-100 * delta, 2))
    return f"accuracy fell by {_in_words(fall, ' points')}"


def _in_words(figure: Cell, unit: str = "") -> str:
    return noted(figure.text + unit, " to ".join(figure.ends or ()))


def _brief(change: Change, named: str) -> str:
    """Returns its size, and its reference unless that is the one already `named`."""
    if what_moved(change)[0] == "ppl_ratio":
        size = f"perplexity {rise(change.ppl_ratio.value)}"
    else:
        size = f"accuracy {points(change.acc_delta.value or 0)}"
    return size if change.reference == named else f"{size} against {quote(short(change.reference))}"


def _accuracy_change(change: Change) -> Cell:
    return cells.measured(change.acc_delta, "score_delta" if change.suite else "acc_delta")


def _scope(change: Change) -> str:
    if change.is_overall:
        return "overall"
    if is_part(change.domain):
        return f"in the turns' part {change.domain}"
    return f"in {quote(short(_domain_name(change)))}"


def _domain_name(change: Change) -> str:
    if change.is_overall:
        return "overall"
    return change.domain or NO_DOMAIN


def _perplexity_table(changes: Sequence[Change], stored: ResultsById) -> Table:
    rows = []
    for change in changes:
        value, low, high = map(rise, change.ppl_ratio)
        style = "strong fail" if "ppl_ratio" in what_moved(change) else ""
        perplexity = Cell(value, ends=(low, high), style=style, value=change.ppl_ratio.value)
        rows.append([*_sides(change, stored), perplexity, _p_value(change.p_value)])
    headers = "where", "against", "perplexity", "p, uncorrected"
    return table(headers, rows, names=2, folding=(0, 1))


def _accuracy_table(changes: Sequence[Change], stored: ResultsById) -> Table:
    if changes[0].suite:
        rows = [
            [
                *_sides(change, stored),
                _accuracy_change(change),
                _p_value(change.flips.acc_p_value),
            ]
            for change in changes
        ]
        return table(["where", "against", "score", "p, two-sided"], rows, names=2, folding=(0, 1))
    rows = [
        [
            *_sides(change, stored),
            _accuracy_change(change),
            _p_value(change.flips.acc_p_value),
            cells.counted(change.flips.flipped_to_wrong),
            cells.counted(change.flips.flipped_to_right),
        ]
        for change in changes
    ]
    headers = "where", "against", "accuracy", "p, two-sided", "now wrong", "now right"
    return table(headers, rows, names=2, folding=(0, 1, 2))


def _sides(change: Change, stored: ResultsById) -> list[Cell]:
    against = listed(AGAINST[change.against], outdated_mark(change.reference_id, stored))
    return [
        cells.name(_domain_name(change), style="strong" if change.is_overall else ""),
        cells.name(change.reference, against, link=cells.link_to_pair(change)),
    ]


def _p_value(p: float | None) -> Cell:
    if p is None:
        return Cell("–")
    return Cell("< 1e-15" if p < 1e-15 else f"{p:.2g}", value=p)
