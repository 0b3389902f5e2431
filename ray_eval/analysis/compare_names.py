"""Compares what two names stand for: models, results or recipes. Nothing is scored."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import polars as pl

from ray_eval.analysis.compare import Compared
from ray_eval.analysis.compare_runs import compare_runs
from ray_eval.analysis.matching import named_pairs, recipe_named, results_named
from ray_eval.analysis.recipes import Recipe, Runs, Step, last_common_step, recipes_in
from ray_eval.analysis.scores import Score, are_comparable, comparable_groups, complete_scores
from ray_eval.core.errors import InputError
from ray_eval.spec.job import DEFAULT_OUT
from ray_eval.store import views
from ray_eval.store.opening import open_store
from ray_eval.store.recipes import RUN, with_recipes
from ray_eval.store.records import Result, ViewedResult
from ray_eval.store.scanning import naming_damage, scan
from ray_eval.store.store import Store
from ray_eval.store.suites import stored_suites

_MOST_NAMED = 3


def compare(
    a: str, b: str, out: str | os.PathLike[str] = DEFAULT_OUT, *, step: int | None = None
) -> pl.DataFrame:
    """Compares B with A, and returns a row for each text that both scored, and for each suite.

    Each is a model's name, an evaluation's id or a recipe. Recipes are compared at `step`, by
    default their last common one. The columns are those of `comparisons`, and more that
    docs/tables.md lists. Raises `InputError` if the two are not comparable.
    """
    return Compared.to_frame(compare_names(a, b, open_store(os.fspath(out)), step))


def compare_names(a: str, b: str, store: Store, step: int | None = None) -> list[Compared]:
    comparer = _Comparer(store)
    recipes = [recipe_named(name, comparer.stored) for name in (a, b)]
    if any(recipes):
        return comparer.recipes([a, b], recipes, step)
    if step is not None:
        raise InputError(f"A step goes with recipes, and {a} and {b} are none. Leave it out.")
    return comparer.models(a, b)


class _Comparer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._suites = stored_suites(store)
        with naming_damage(store):
            stored = scan(store, "results").sort("created_at", "evaluation_id").collect()
        self.stored = with_recipes(views.with_earlier_text(stored))
        self._with_seeds = functools.cache(self._read_with_seeds)

    def models(self, a: str, b: str) -> list[Compared]:
        pairs = named_pairs(a, b, self.stored)
        scores = [(Score((one,)), Score((other,))) for one, other in pairs]
        ids = {(one.evaluation_id, other.evaluation_id) for one, other in pairs}
        references, candidates = map(self._on_suites, zip(*pairs, strict=True))
        scores += [
            (one, other)
            for one in references
            for other in candidates
            if one.suite == other.suite and ids.issuperset(zip(_ids(one), _ids(other), strict=True))
        ]
        return [self._compare(_alone(one), _alone(other)) for one, other in scores]

    def recipes(self, names: list[str], recipes: list[str | None], step: Step) -> list[Compared]:
        """One of the names may be a model's, which then has no recipe here."""
        sides = list(map(self._results_of, names, recipes))
        titles = [recipe or own[0].model for recipe, own in zip(recipes, sides, strict=True)]
        _check_apart(titles, sides)
        references, candidates = (self._scores(own) for own in sides)
        of_reference = set(references)
        compared = []
        obstacle = (
            f"{titles[0]} and {titles[1]} were not scored on one text with the same settings."
        )
        obstacle += " Score both in one job."
        groups = comparable_groups([*references, *candidates])
        for group in sorted(groups, key=lambda own: own[0].suite is not None):
            halves = [[one for one in group if (one in of_reference) == s] for s in (True, False)]
            if not all(halves):
                continue
            both = list(map(Recipe, titles, halves))
            at = last_common_step(both) if step is None else step
            # A model is at its own step, whichever the recipe is asked for at.
            a, b = (
                own.at(at if recipe else max(own.steps, default=None))
                for own, recipe in zip(both, recipes, strict=True)
            )
            if not (a and b) or (step is not None and step not in (a.step, b.step)):
                obstacle = _why_no_step(both, step, group[0].name)
                continue
            notes = [*_left_out(a, sides[0]), *_left_out(b, sides[1])]
            if step is None:
                notes += _held_back(both, at)
            found = self._compare(a, b)
            compared.append(replace(found, notes=(*notes, *found.notes)))
        if not compared:
            raise InputError(obstacle)
        return compared

    def _results_of(self, name: str, recipe: str | None) -> list[ViewedResult]:
        if recipe:
            return _current(self.stored.filter(recipe=recipe))
        return results_named(name, self.stored)

    def _compare(self, a: Runs, b: Runs) -> Compared:
        score = b.scores[0]
        peers = self._with_seeds(b.step) if len(a.scores) + len(b.scores) == 2 else []
        on_its_text = (one for one in peers if are_comparable(one, score))
        return compare_runs(a, b, recipes_in(on_its_text), self._store)

    def _read_with_seeds(self, step: Step) -> list[Score]:
        """Returns the scores at this step of the recipes that have several runs there."""
        rows = self.stored.filter(pl.col("step").eq_missing(step))
        return self._scores(_current(rows.filter(RUN.n_unique().over("recipe") > 1)))

    def _scores(self, results: Sequence[Result]) -> list[Score]:
        return [*(Score((result,)) for result in results), *self._on_suites(results)]

    def _on_suites(self, results: Sequence[Result]) -> list[Score]:
        return complete_scores(results, self._suites)


def _current(rows: pl.DataFrame) -> list[ViewedResult]:
    current = views.latest(rows.sort("listed_at"))
    return ViewedResult.from_frame(current.filter(pl.col("withdrawn").is_null()))


def _alone(score: Score) -> Runs:
    return Runs(score.first.model, [score])


def _ids(score: Score) -> list[str]:
    return [result.evaluation_id for result in score.results]


def _check_apart(titles: Sequence[str], sides: Sequence[Sequence[Result]]) -> None:
    if titles[0] == titles[1]:
        raise InputError(f"Both names mean the recipe {titles[0]}. Give two recipes.")
    shared = {one.run for one in sides[0]} & {one.run for one in sides[1]}
    if shared:
        raise InputError(
            f"The run {min(shared)} is on both sides, so {titles[1]} cannot be compared with "
            f"{titles[0]}. Give two recipes that share no run, or two checkpoints."
        )


def _why_no_step(recipes: Sequence[Recipe], step: Step, text: str) -> str:
    def steps(recipe: Recipe) -> str:
        numbers = list(map(str, recipe.steps))
        if len(numbers) > 8:
            numbers[3:-3] = ["…"]
        return f"{recipe.name} has {'the steps ' + ', '.join(numbers) if numbers else 'no steps'}"

    fault = "They have no step in common" if step is None else f"They do not both have step {step}"
    return (
        f"{fault} on {text}: {steps(recipes[0])}, and {steps(recipes[1])}. Score both at one step, "
        "or compare two checkpoints by name."
    )


def _left_out(runs: Runs, results: Iterable[Result]) -> Iterator[str]:
    """Names the recipe's runs that do not count."""
    every = {one.run for one in results if (one.step is None) == (runs.step is None)}
    absent = sorted(every - {score.first.run for score in runs.scores})
    if absent:
        at = "" if runs.step is None else f" at step {runs.step:,}"
        yield (
            f"Left out of {runs.name}, for having no result here{at} or the same weights as "
            f"another run: {_some(absent)}."
        )


def _held_back(recipes: Sequence[Recipe], step: Step) -> Iterator[str]:
    """Names the runs that end at the step, if both recipes have a later one."""
    later = set(recipes[0].steps).intersection(recipes[1].steps)
    if step is not None and max(later, default=step) > step:
        last = max(later)
        behind = [run for one in recipes for run in one.runs_without(last)]
        yield (
            f"Both recipes reach step {last:,}, but not in {_some(behind)}. To compare them there "
            f"without those runs, give --step {last}."
        )


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
