"""Says what a run asks of its reader: what regressed, what failed, and what may ship."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ray_eval.analysis.verdicts import (
    FAILED,
    FIRST,
    NOT_COMPARED,
    REGRESSED,
    UNDECIDED,
    WORST_FIRST,
)
from ray_eval.core.groups import grouped
from ray_eval.report.blocks import Opening, Point, quote
from ray_eval.report.formats import joined, noted, plural, short, some
from ray_eval.report.labels import marks_of
from ray_eval.report.regressions import corpus_of, what_regressed
from ray_eval.steps.outcomes import NO_CANDIDATE, REFERENCE_FAILED
from ray_eval.store.records import Change, Outcome, Run

REGRESSED_EARLIER = "regressed earlier"
MOST_POINTS = 6

Regressions = Sequence[Sequence[Change]]
"""Has a group for each result that regressed."""


def opening_of(
    run: Run,
    outcomes: Sequence[Outcome],
    regressions: Regressions,
    gate: Opening | None,
    earlier: Sequence[Point] = (),
) -> Opening | None:
    """Returns the run's answer, or None if it judged nothing, so that a leaderboard leads.

    `earlier` has what other runs found and nobody has mended.
    """
    regressed = list(regression_points(regressions))
    failed = list(failure_points(outcomes))
    new = {changes[0].model for changes in regressions}
    earlier = earlier or _points_of(
        REGRESSED_EARLIER,
        [one for one in outcomes if one.verdict == REGRESSED and one.model not in new],
    )
    doubted = [one for one in outcomes if one.model not in new]
    doubts = [
        point
        for verdict in (NOT_COMPARED, UNDECIDED)
        for point in _points_of(verdict, [one for one in doubted if one.verdict == verdict])
    ]

    alarms = _alarms(run, len(regressed), len(failed))
    tone = "fail" if alarms else ""
    if earlier:
        verb = "stands" if len(earlier) == 1 else "stand"
        alarms.append(f"{plural(len(earlier), 'alert')} from an earlier run still {verb}.")
    points = [*_stop(run), *_first(regressed), *_first(failed)]
    room = max(MOST_POINTS - len(points), 2)
    if gate:  # beside its verdicts, a doubt about an earlier result would be taken for one
        points += _first(list(earlier), room)
        return Opening([*gate.sentences, *alarms], tone or gate.tone, gate.figure, points)

    waiting = _points_of("waiting", [one for one in outcomes if one.outcome == "waiting"])
    points += _first([*earlier, *doubts, *waiting], room)
    tally = _tally(outcomes)
    if alarms:
        return Opening([*alarms, *tally], "fail", points=points)
    if doubts:
        sentence = f"No regression was found, but {plural(len(doubts), 'model')} may be worse."
        return Opening([sentence, *tally], "inconclusive", points=points)
    return Opening(["No new regression.", *tally], "pass", points=points) if tally else None


def regression_points(regressions: Regressions) -> Iterator[Point]:
    """Yields one point for each model, however many corpora show its regression."""
    for groups in grouped(regressions, lambda changes: changes[0].model):
        changes, *others = groups
        first = changes[0]
        name = quote(noted(short(first.model), marks_of(first)))
        sentences = [f"{name} on {quote(short(corpus_of(first)))}.", *what_regressed(changes)]
        corpora = dict.fromkeys(quote(short(corpus_of(other[0]))) for other in others)
        if corpora:
            sentences.append(f"So did its results on {some(list(corpora))}.")
        yield Point(REGRESSED, " ".join(sentences), "#regressions")


def failure_points(outcomes: Sequence[Outcome]) -> list[Point]:
    """Returns a point for each model that failed, unless only because another did."""
    failed = [one for one in outcomes if one.outcome == FAILED]
    own = [one for one in failed if one.reason not in (REFERENCE_FAILED, NO_CANDIDATE)]
    return _points_of(FAILED, own or failed, "#failures")


def _points_of(verdict: str, outcomes: Sequence[Outcome], link: str = "") -> list[Point]:
    """Returns one point for each model, with the reason of its first outcome."""
    points = []
    for own in grouped(outcomes, lambda one: one.model):
        first, *others = dict.fromkeys(quote(short(one.corpus or "")) for one in own)
        where = f" on {first}" if own[0].corpus else ""
        reason = own[0].reason or ""
        text = f"{quote(short(own[0].model))}{where}: {quote(reason.rstrip('.'))}."
        if others:
            text += f" Also on {some(others)}."
        points.append(Point(verdict, text, link))
    return points


def _first(points: list[Point], most: int = MOST_POINTS) -> list[Point]:
    if len(points) <= most:
        return points
    shown, rest = points[: most - 1], points[most - 1 :]
    counts = Counter(point.verdict for point in rest)
    text = joined([f"{count:,} {verdict}" for verdict, count in counts.items()])
    return [*shown, Point("more", f"{text}. The page lists them.", rest[0].link)]


def has_stopped(run: Run) -> bool:
    return run.status not in ("ok", "regressed", "gated") and run.regressions is None


def _stop(run: Run) -> list[Point]:
    if not has_stopped(run):
        return []
    return [Point(run.status, quote(run.error or "It was stopped, or is still running."))]


def _alarms(run: Run, regressed: int, failed: int) -> list[str]:
    if has_stopped(run):
        return ["The last run has not finished."]
    clauses = [f"{plural(regressed, 'model')} regressed"] if regressed else []
    if failed:
        clauses.append(f"{plural(failed, 'model')} could not be scored")
    if not clauses:
        return []
    sentences = [f"{joined(clauses)}."]
    if regressed and run.compared == 0:
        sentences.append("An earlier attempt at this run found the regression.")
    return sentences


def _tally(outcomes: Sequence[Outcome]) -> list[str]:
    """Counts the new results by verdict, if any was compared."""
    counts = Counter(one.verdict for one in outcomes if one.verdict not in (None, FAILED))
    if counts.keys() <= {FIRST}:
        return []
    parts = [f"{counts[verdict]:,} {verdict}" for verdict in WORST_FIRST if counts[verdict]]
    return [f"Against earlier results: {', '.join(parts)}."]
