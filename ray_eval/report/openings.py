"""Says what a run asks of its reader: what regressed, what failed, and what may ship."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from ray_eval.analysis.verdicts import (
    FAILED,
    FIRST,
    NOT_COMPARED,
    REGRESSED,
    UNDECIDED,
    WORST_FIRST,
    is_new_regression,
)
from ray_eval.core.groups import grouped
from ray_eval.report.blocks import Opening, Point, quote
from ray_eval.report.formats import joined, noted, plural, short, some
from ray_eval.report.labels import marks_of
from ray_eval.report.regressions import corpus_of, what_regressed
from ray_eval.steps.outcomes import NO_CANDIDATE, REFERENCE_FAILED
from ray_eval.store.records import Change, Outcome, Run

REGRESSED_EARLIER = "regressed earlier"
_MOST_POINTS = 4  # of each kind

Regressions = Sequence[Sequence[Change]]
"""Has a group for each result that regressed."""


def opening_of(
    run: Run,
    outcomes: Sequence[Outcome],
    regressions: Regressions,
    gate: Opening | None,
    earlier: Sequence[Point],
) -> Opening | None:
    """Returns the run's answer, or None if it judged nothing, so that a leaderboard leads.

    `earlier` has what other runs found, and nothing has replaced since.
    """
    # An outcome has no change if that was reported before, or its reference was forgotten.
    flagged = [one for one in outcomes if one.verdict == REGRESSED]
    unreported = [one for one in flagged if run.regressions and is_new_regression(one)]
    regressed = _once([*regression_points(regressions), *_points_of(REGRESSED, unreported)])
    failed = failure_points(outcomes)
    own = {point.subject for point in (*regressed, *failed)}
    earlier = _once([*earlier, *_points_of(REGRESSED_EARLIER, flagged)], without=own)

    alarms = _alarms(run, outcomes, len(regressed), len(failed))
    standing = [_count_earlier(len(earlier))] if earlier else []
    points = [*stop_points(run), *_first(regressed), *_first(failed)]
    if gate:  # beside its verdicts, a doubt about an earlier result would be taken for one
        sentences = [*gate.sentences, *alarms, *standing]
        tone = "fail" if alarms else gate.tone
        return Opening(sentences, tone, gate.figure, points + _first(earlier))

    unsure = (one for one in outcomes if one.verdict == NOT_COMPARED)
    undecided = (one for one in outcomes if one.verdict == UNDECIDED)
    doubts = [*_points_of(NOT_COMPARED, unsure), *_points_of(UNDECIDED, undecided)]
    doubts = _once(doubts, without=own)
    waiting = _points_of("waiting", (one for one in outcomes if one.outcome == "waiting"))
    points += _first([*earlier, *doubts, *waiting], max(_MOST_POINTS - len(points), 2))
    tally = _tally(outcomes)
    if alarms:
        return Opening([*alarms, *standing, *tally], "fail", points=points)

    sentences = []
    if doubts:
        sentences.append(f"No new regression, but {plural(len(doubts), 'model')} may be worse.")
    elif tally:
        sentences.append("No new regression.")
    sentences += standing
    if waiting:
        sentences.append(f"{plural(len(waiting), 'model')} must wait for the next run.")
    tone = "inconclusive" if doubts or earlier or not tally else "pass"
    return Opening([*sentences, *tally], tone, points=points) if sentences else None


def regression_points(regressions: Regressions, verdict: str = REGRESSED) -> list[Point]:
    """Returns one point for each model, however many corpora show its regression."""
    points = []
    for changes, *others in grouped(regressions, lambda changes: changes[0].model):
        first = changes[0]
        name = quote(noted(short(first.model), marks_of(first)))
        sentences = [f"{name} on {quote(short(corpus_of(first)))}.", *what_regressed(changes)]
        corpora = dict.fromkeys(corpus_of(other[0]) for other in others)
        corpora.pop(corpus_of(first), None)
        if corpora:
            sentences.append(
                f"So did its results on {some([quote(short(one)) for one in corpora])}."
            )
        link = "#regressions" if verdict == REGRESSED else "#earlier"
        points.append(Point(verdict, " ".join(sentences), link, first.model))
    return points


def failure_points(outcomes: Sequence[Outcome]) -> list[Point]:
    """Returns a point for each model that failed, unless only because another did."""
    failed = [one for one in outcomes if one.outcome == FAILED]
    own = [one for one in failed if one.reason not in (REFERENCE_FAILED, NO_CANDIDATE)]
    return _points_of(FAILED, own or failed, "#failures")


def _points_of(verdict: str, outcomes: Iterable[Outcome], link: str = "") -> list[Point]:
    """Returns one point for each model, with the reason of its first outcome."""
    points = []
    for own in grouped(outcomes, lambda one: one.model):
        first, *others = dict.fromkeys(quote(short(one.corpus or "")) for one in own)
        where = f" on {first}" if own[0].corpus else ""
        reason = own[0].reason or ""
        text = f"{quote(short(own[0].model))}{where}: {quote(reason.rstrip('.'))}."
        if others:
            text += f" Also on {some(others)}."
        points.append(Point(verdict, text, link, own[0].model))
    return points


def _once(points: Iterable[Point], without: Collection[str] = ()) -> list[Point]:
    """Keeps the first point about each subject."""
    groups = grouped(points, lambda point: point.subject)
    return [first for first, *_ in groups if first.subject not in without]


def _count_earlier(count: int) -> str:
    verb = "stands" if count == 1 else "stand"
    return f"{plural(count, 'alert')} from an earlier run still {verb}."


def _first(points: list[Point], most: int = _MOST_POINTS) -> list[Point]:
    if len(points) <= most:
        return points
    shown, rest = points[: most - 1], points[most - 1 :]
    counts = Counter(point.verdict for point in rest)
    text = joined([f"{count:,} {verdict}" for verdict, count in counts.items()])
    return [*shown, Point("more", f"{text}. The page lists them.", rest[0].link)]


def has_stopped(run: Run) -> bool:
    return run.status not in ("ok", "regressed", "gated") and run.regressions is None


def stop_points(run: Run) -> list[Point]:
    if not has_stopped(run):
        return []
    return [Point(run.status, quote(run.error or "It was stopped, or is still running."))]


def _alarms(run: Run, outcomes: Sequence[Outcome], regressed: int, failed: int) -> list[str]:
    if has_stopped(run):
        return ["The last run has not finished."]
    clauses = [f"{plural(regressed, 'model')} regressed"] if regressed else []
    if failed:
        clauses.append(f"{plural(failed, 'model')} could not be scored")
    if not clauses:
        return []
    sentences = [f"{joined(clauses)}."]
    if any(one.reason == REFERENCE_FAILED for one in outcomes):
        sentences.append("The reference is among them." if failed > 1 else "It is the reference.")
    if regressed and run.compared == 0:
        sentences.append("An earlier attempt at this run found the regression.")
    return sentences


def _tally(outcomes: Sequence[Outcome]) -> list[str]:
    """Counts the new results by verdict, if any was compared."""
    counts = Counter(one.verdict for one in outcomes if one.verdict not in (None, FAILED))
    if counts.keys() <= {FIRST}:
        return []
    parts = [f"{counts[verdict]:,} {verdict}" for verdict in WORST_FIRST if counts[verdict]]
    return [f"New results: {', '.join(parts)}."]
