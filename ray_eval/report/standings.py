"""Makes the findings that rank recipes, and those that rank models on a suite."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from ray_eval.analysis.compare import Compared
from ray_eval.analysis.compare_runs import compare_runs
from ray_eval.analysis.recipes import Recipe, Runs
from ray_eval.analysis.scores import Score
from ray_eval.analysis.standings import RecipeRanking, Standing, SuiteBoard
from ray_eval.core.errors import InputError
from ray_eval.report import cells
from ray_eval.report.blocks import Cell, Finding, Table, quote, table
from ray_eval.report.findings import chance_of_lead, is_significant, lead_over
from ray_eval.report.formats import (
    joined,
    noted,
    percent,
    plural,
    score_text,
    short,
)
from ray_eval.report.labels import marks_of
from ray_eval.report.seeds import scope_of
from ray_eval.store.files import StoreError
from ray_eval.store.store import Store

_MOST_NAMED = 3


def recipes_finding(ranking: RecipeRanking, place: str, title: str, store: Store) -> Finding:
    """`place` names the corpus or the suite, within a sentence."""
    standings = ranking.standings
    at = "" if ranking.step is None else f" at step {ranking.step:,}"
    sentences = _leader(f"On {place}{at}, the recipe", standings, ranking.recipes, store)
    counted = {one.runs.name: len(one.runs.scores) for one in standings}
    absent = [recipe.name for recipe in ranking.recipes if recipe.name not in counted]
    if absent:
        sentences.append(f"Not ranked, for having no result there: {_some(absent)}.")
    if ranking.step is not None:
        ranked = [recipe for recipe in ranking.recipes if recipe.name in counted and recipe.steps]
        behind = [run for recipe in ranked for run in recipe.runs_without(ranking.step)]
        if behind:
            sentences.append(f"Left out, for having no result there: {_some(behind)}.")
    note = (
        "Each recipe has the mean of its runs. A tie (=) means that it cannot be told from the "
        "first of its rank, allowing for the runs, the documents and the number of recipes."
    )
    figure = _table(standings, (), "recipe")
    return Finding(sentences, figures=[replace(figure, title=short(title + at), note=note)])


def suite_finding(board: SuiteBoard, place: str, title: str, store: Store) -> Finding:
    """Says which model is best on a suite, above a table of the models by its members."""
    if board.standings:
        sentences = _leader(f"On {place},", board.contenders, (), store, len(board.standings))
    else:
        sentences = [f"On {place}, no model has every member."]
    if board.unscored:
        sentences.append(no_score(board.unscored))
    figure = _table(board.contenders, board.unscored, "model")
    note = "The score is the mean bits per byte. Lower is better."
    if board.suite.is_of_tasks:
        note = "The score is the mean of (accuracy − chance) / (1 − chance). Higher is better."
    if len(board.contenders) < len(board.standings):
        note += " Each series is shown by its best checkpoint."
    return Finding(sentences, figures=[replace(figure, title=short(title), note=note)])


def no_score(scores: Sequence[Score]) -> str:
    names = list(dict.fromkeys(score.first.model for score in scores))
    return f"No score, for lack of a member: {_some(names)}."


def _leader(
    opening: str,
    standings: Sequence[Standing],
    recipes: Sequence[Recipe],
    store: Store,
    ranked: int = 0,
) -> list[str]:
    best = standings[0].runs
    opening += f" {quote(_marked(best))}"
    if len(standings) == 1:
        return [f"{opening} has {_score(best)}{_own_spread(best)}."]
    second = standings[1]
    try:
        compared = compare_runs(second.runs, best, recipes, store)
    except (InputError, StoreError) as error:
        return [f"{opening} ranks first, with {_score(best)}.", quote(str(error))]

    is_tied = second.rank == 1
    standing = "is best" if is_significant(compared) and not is_tied else "ranks first"
    among = plural(ranked or len(standings), "recipe" if recipes else "model")
    if recipes and not compared.is_of_recipes:
        among += " and the luck of a run"
    return [
        f"{opening} {standing}, with {_score(best)}: {lead_over(compared, _marked(second.runs))}.",
        chance_of_lead(compared, is_tied, among),
        *_scope(compared, recipes),
    ]


def _scope(compared: Compared, recipes: Sequence[Recipe]) -> list[str]:
    are_runs = compared.step is not None and compared.reference_step is not None
    return scope_of(compared) if recipes or are_runs else []


def _marked(runs: Runs) -> str:
    return noted(runs.name, _marks(runs.scores))


def _marks(scores: Sequence[Score]) -> str:
    """Returns the marks of the result that is the smallest sample, or else is outdated."""
    results = (result for score in scores for result in score.results)
    return marks_of(min(results, key=lambda one: (one.share_scored, not one.outdated)))


def _write(value: float | None, score: Score) -> str:
    return score_text(value, score.first.is_task and not score.suite)


def _score(runs: Runs) -> str:
    score = runs.scores[0]
    value = _write(runs.value, score)
    if not score.first.is_task:
        text = f"{value} bits per byte"
    else:
        text = f"a score of {value}" if score.suite else f"an accuracy of {value}"
    return f"{text} over {len(runs.scores)} runs" if len(runs.scores) > 1 else text


def _own_spread(runs: Runs) -> str:
    score = runs.scores[0]
    if len(runs.scores) > 1:
        low, high = (_write(pick(runs.values), score) for pick in (min, max))
        return f", which range from {low} to {high} by the luck of their seeds"
    if score.interval.low is None:
        return ""
    _, low, high = (_write(end, score) for end in score.interval)
    return f" (95% interval {low} to {high})"


def _table(standings: Sequence[Standing], unscored: Sequence[Score], kind: str) -> Table:
    """Gives recipes their runs' spread, models their intervals, and a suite its members."""
    ranked = [(one.runs, f"{one.rank}=" if one.is_tied else str(one.rank)) for one in standings]
    ranked += [(Runs(score.first.model, [score]), "–") for score in unscored]
    example = ranked[0][0].scores[0]
    members = example.suite.members if example.suite else ()

    def figure(value: float | None, style: str = "") -> Cell:
        return Cell(_write(value, example), style=style, value=value)

    def of_member(runs: Runs, corpus: str) -> Cell:
        values = [
            part.value
            for score in runs.scores
            for result, part in zip(score.results, score.parts, strict=True)
            if result.corpus == corpus and part.value is not None
        ]
        mean = statistics.fmean(values) if values else None
        return Cell(percent(mean) if example.first.is_task else _write(mean, example), value=mean)

    rows = []
    for runs, rank in ranked:
        row = [Cell(rank, style="rank"), cells.name(runs.name, _marks(runs.scores))]
        if kind == "recipe":
            spread = statistics.stdev(runs.values) if len(runs.scores) > 1 else None
            row += [figure(runs.value, "strong"), cells.counted(len(runs.scores)), figure(spread)]
        else:
            interval = runs.scores[0].interval
            row.append(cells.with_interval(interval, lambda end: _write(end, example), "strong"))
        rows.append([*row, *(of_member(runs, member.corpus) for member in members)])

    measure = "score" if example.suite else "accuracy"
    headers: list[str | Cell] = [Cell("rank", style="rank"), kind]
    headers.append(measure if example.first.is_task else "bits/byte")
    if kind == "recipe":
        headers += ["runs", "SD of runs"]
    for member in members:
        normalized = "norm" if member.measure == "acc_norm" else ""
        headers.append(Cell(noted(quote(short(member.corpus)), normalized)))
    return replace(table(headers, rows, names=2, folding=(1,)), repeated=2)


def _some(names: Sequence[str]) -> str:
    shown = [quote(short(name)) for name in names]
    if len(names) > _MOST_NAMED + 1:
        shown[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED:,} more"]
    return joined(shown)
