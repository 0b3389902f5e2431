"""Reads from a store what its last run found, and what still stands of earlier ones."""

import contextlib
from collections.abc import Collection

import polars as pl

from ray_eval.analysis.boards import RESULT_NAMES
from ray_eval.analysis.frontier import candidates_of
from ray_eval.analysis.regressions import by_result, worst_regressions
from ray_eval.analysis.scores import complete_scores
from ray_eval.analysis.verdicts import REGRESSED, is_new_regression
from ray_eval.report.blocks import Opening, Point, quote
from ray_eval.report.formats import short
from ray_eval.report.gates import gate_opening
from ray_eval.report.openings import (
    REGRESSED_EARLIER,
    failure_points,
    opening_of,
    regression_points,
    stop_points,
)
from ray_eval.report.stored.failures import standing_failures
from ray_eval.report.stored.gate_runs import choice_of, gate_runs
from ray_eval.report.stored.selection import Selection
from ray_eval.spec.engine_options import SERVER
from ray_eval.store.files import StoreError
from ray_eval.store.records import Change, Comparison, Outcome, Result, Run
from ray_eval.store.scanning import naming_damage, scan
from ray_eval.store.store import Store
from ray_eval.store.views import CUT

_SUITE_NAMES = {"evaluation_id": pl.String, "model": pl.String}


def last_opening(selection: Selection) -> Opening | None:
    """Returns what the last run printed first, with the alerts that earlier runs left."""
    runs = last_runs(selection)
    if not runs:
        return None
    run = runs[0]
    new, old = split_regressions(selection)
    earlier = _earlier_points(old, selection)
    for other in runs[1:]:
        earlier += _left_by(other, selection)
    gate = None
    comparisons = _comparisons_of(run, selection)
    if run.gate_groups or comparisons:
        standing = next((one for one in gate_runs(selection) if one.run == run), None)
        choice = choice_of(standing, selection) if standing else None
        gate = gate_opening(comparisons, run, choice, selection.store)
    elif run.status == "gated":  # before format 5, a verdict did not name its run
        gate = Opening(["A candidate did not pass its gate."], "fail")
    return opening_of(run, outcomes_of(run, selection), new, gate, earlier)


def last_gate(selection: Selection) -> list[Comparison]:
    """Returns the comparisons of the last run, by corpus and rank."""
    return [one for run in last_runs(selection)[:1] for one in _comparisons_of(run, selection)]


def _comparisons_of(run: Run, selection: Selection) -> list[Comparison]:
    rows = selection.tables.comparisons.filter(run_id=run.run_id)
    order = "corpus", "reference_id", "is_noise_floor", "rank"
    return Comparison.from_frame(rows.sort(order).collect())


def verdicts_on(which: str, selection: Selection) -> list[Comparison]:
    """Takes a candidate's name, or the start of its id."""
    is_named = (pl.col("candidate") == which) | pl.col("evaluation_id").str.starts_with(which)
    return Comparison.from_frame(selection.last_judged.filter(is_named))


def outcomes_of(run: Run, selection: Selection) -> list[Outcome]:
    """Leaves out the failures of models that a later run has scored."""
    outcomes = [Outcome.from_row(row) for row in selection.rows("outcomes", run.run_id)]
    if not run.failed:
        return outcomes
    broken = {failure.model for failure in standing_failures(selection)}
    return [one for one in outcomes if one.outcome != "failed" or one.model in broken]


def split_regressions(selection: Selection) -> tuple[list[list[Change]], list[list[Change]]]:
    """Returns those of the last run, and those of earlier runs that still stand."""
    last = last_runs(selection)[:1]
    # A retry reports again what the attempt before it found.
    retried = [
        one.evaluation_id
        for run in last
        for one in outcomes_of(run, selection)
        if run.regressions and is_new_regression(one)
    ]
    is_new = pl.col("run_id").is_in([run.run_id for run in last])
    is_new |= pl.col("evaluation_id").is_in(retried)
    new = selection.changes.filter("is_regression", is_new)
    old = _standing_regressions(selection).filter(~is_new)
    return _by_result(new), _by_result(old)


def earlier_regressions(models: Collection[str], store: Store) -> list[Point]:
    """Returns what still stands against these models, for a run that has not yet ended."""
    # A damaged record of an earlier run is no reason to lose this one's summary.
    with contextlib.suppress(StoreError), naming_damage(store):
        if scan(store, "runs").select(pl.sum("regressions")).collect().item():
            selection = Selection(store)
            standing = _standing_regressions(selection).filter(pl.col("model").is_in(list(models)))
            return _earlier_points(_by_result(standing), selection)
    return []


def _by_result(regressions: pl.DataFrame) -> list[list[Change]]:
    return by_result(worst_regressions(Change.from_frame(regressions)))


def when_found(run_id: str | None, selection: Selection) -> str:
    runs = Run.from_frame(selection.runs.filter(run_id=run_id))
    if not runs:
        return "An earlier run found this."
    job = f"{quote(short(runs[0].job))}, " if runs[0].job else ""
    return f"This is from an earlier run: {job}{runs[0].started_at:%Y-%m-%d %H:%M} UTC."


def _earlier_points(regressions: list[list[Change]], selection: Selection) -> list[Point]:
    run_ids = {changes[0].model: changes[0].run_id for changes in reversed(regressions)}
    return [
        point._replace(text=f"{point.text} {when_found(run_ids[point.subject], selection)}")
        for point in regression_points(regressions, REGRESSED_EARLIER)
    ]


def _left_by(run: Run, selection: Selection) -> list[Point]:
    """Returns the alerts of another job's last run, other than its regressions."""
    points = [*stop_points(run), *failure_points(outcomes_of(run, selection))]
    if run.status == "gated":
        candidates = candidates_of(_comparisons_of(run, selection), run.gate_groups or 0)
        if candidates and all(one.verdict != "pass" for one in candidates):
            points.append(Point("gate unmet", "No candidate passed.", "#gates"))
    return [
        Point(
            f"{point.verdict} earlier",
            f"{point.text} {when_found(run.run_id, selection)}",
            point.link,
            point.subject or run.run_id,
        )
        for point in points
    ]


def last_runs(selection: Selection) -> list[Run]:
    """Returns the last run of each job, the newest first."""
    runs = selection.runs.sort("started_at", descending=True)
    return Run.from_frame(runs.unique("job", keep="first", maintain_order=True))


def _standing_regressions(selection: Selection) -> pl.DataFrame:
    """Returns what each job's last run found, and what each series' last step has."""
    changes = selection.changes
    of_last_runs = changes.filter(
        pl.col("run_id").is_in([one.run_id for one in last_runs(selection)])
    )
    last_listing = pl.col("listed_at").max().over("evaluation_id", "model")
    current = changes.filter(pl.col("listed_at") == last_listing)
    of_newest = current.join(selection.newest, RESULT_NAMES, "semi", maintain_order="left")
    of_earlier_text = current.join(_reported_before(selection), RESULT_NAMES, "semi")
    flagged = pl.concat([of_last_runs, of_newest, of_earlier_text, _of_suites(changes, selection)])
    # To make a model the baseline is to accept it.
    is_against_baseline = pl.col("against") == "baseline"
    baselines = (
        changes.filter(is_against_baseline).group_by("reference").agg(since=pl.max("run_id"))
    )
    flagged = flagged.join(
        baselines, left_on="model", right_on="reference", how="left", maintain_order="left"
    )
    is_accepted = (pl.col("since") > pl.col("run_id")).fill_null(False)
    return flagged.filter("is_regression", ~is_accepted).drop("since")


def _of_suites(changes: pl.DataFrame, selection: Selection) -> pl.DataFrame:
    """Returns the changes in the suites' scores of each series' last step."""
    scores = complete_scores(Result.from_frame(selection.newest), selection.suites)
    names = pl.DataFrame([(one.id, one.first.model) for one in scores], _SUITE_NAMES, orient="row")
    return changes.join(names, list(_SUITE_NAMES), "semi")


def _reported_before(selection: Selection) -> pl.DataFrame:
    """Returns the results that hold a last step's regression, which was not reported again.

    They have its weights on an earlier text, or are a server's last night that reported one.
    """
    regressed = selection.tables.outcomes.filter(verdict=REGRESSED).collect()
    flagged = selection.changes.filter("is_regression")
    newest = selection.newest.join(regressed, RESULT_NAMES, "semi")
    without_rows = newest.join(flagged, RESULT_NAMES, "anti")
    same_weights = selection.index.join(without_rows, ["model", "corpus", "revision"], "semi")
    place = ["model", "corpus", *CUT]
    nights = selection.index.join(
        without_rows.filter(engine=SERVER), place, "semi", nulls_equal=True
    )
    last = nights.join(flagged, RESULT_NAMES, "semi").sort("listed_at").unique(place, keep="last")
    return pl.concat([same_weights, last])
