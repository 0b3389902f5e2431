"""Compares what two names stand for: models, results, runs or recipes. Nothing is scored."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.compare import Compared
from ray_eval.analysis.compare_runs import compare_runs
from ray_eval.analysis.matching import named_pairs, results_named, runs_named
from ray_eval.analysis.recipes import (
    Recipe,
    Side,
    Step,
    last_common_step,
    not_counted,
    recipes_in,
    shared_steps,
)
from ray_eval.analysis.scores import Score, are_comparable, comparable_groups, complete_scores
from ray_eval.core.errors import InputError
from ray_eval.spec.job import DEFAULT_OUT
from ray_eval.store import views
from ray_eval.store.identity import selection_of, with_identity
from ray_eval.store.opening import open_store
from ray_eval.store.recipes import RUN, with_recipes
from ray_eval.store.records import Member, Result, ViewedResult
from ray_eval.store.scanning import naming_damage, scan
from ray_eval.store.store import Store
from ray_eval.store.suites import ResolvedSuite, stored_suites


def compare(
    a: str, b: str, out: str | os.PathLike[str] = DEFAULT_OUT, *, step: int | None = None
) -> pl.DataFrame:
    """Compares B with A, and returns a row for each text that both scored, and for each suite.

    Each is a model's name, an evaluation's id, a series or a recipe. The last two are compared at
    `step`, by default their last common one. The columns are those of `comparisons`, and more that
    docs/tables.md lists. Raises `InputError` if the two are not comparable.
    """
    return Compared.to_frame(compare_names(a, b, open_store(os.fspath(out)), step))


def compare_names(a: str, b: str, store: Store, step: int | None = None) -> list[Compared]:
    comparer = _Comparer(store)
    reference, candidate = comparer.find(a), comparer.find(b)
    if not (reference.is_model and candidate.is_model):
        return comparer.recipes(reference, candidate, step)
    if step is not None:
        raise InputError(f"A step goes with recipes, and {a} and {b} are none. Leave it out.")
    return comparer.models(a, b)


class _Named(NamedTuple):
    name: str
    results: list[ViewedResult]
    is_model: bool

    @property
    def runs(self) -> set[str]:
        return {result.run for result in self.results}

    def at(self, step: Step, own: Recipe) -> Side | None:
        """A model is at its own step, whichever the recipe is asked for at."""
        return own.at(max(own.counts, default=None) if self.is_model else step)


class _Comparer:
    def __init__(self, store: Store) -> None:
        self._store = store
        with naming_damage(store):
            stored = scan(store, "results").sort("created_at", "evaluation_id").collect()
        self._stored = with_recipes(views.with_earlier_text(stored))
        self._suites = [_on_any_version(suite, stored) for suite in stored_suites(store)]
        self._with_seeds = functools.cache(self._read_with_seeds)

    def find(self, name: str) -> _Named:
        runs = runs_named(name, self._stored)
        if runs:
            return _Named(runs[0], _current(runs[1]), is_model=False)
        results = results_named(name, self._stored)
        return _Named(results[0].model, results, is_model=True)

    def models(self, a: str, b: str) -> list[Compared]:
        pairs = named_pairs(a, b, self._stored)
        scores = [(Score((one,)), Score((other,))) for one, other in pairs]
        references, candidates = (
            complete_scores(results, self._suites) for results in zip(*pairs, strict=True)
        )
        scores += [
            (one, other)
            for one in references
            for other in candidates
            if one.suite == other.suite
            and all(pair in pairs for pair in zip(one.results, other.results, strict=True))
        ]
        return [self._compare(Side.alone(one), Side.alone(other)) for one, other in scores]

    def recipes(self, a: _Named, b: _Named, step: Step) -> list[Compared]:
        """One of the two may be a model."""
        _check_apart(a, b)
        compared = []
        obstacle = (
            f"{a.name} and {b.name} were not scored on one text with the same settings. Score both "
            "in one job."
        )
        for of_a, of_b in _shared_texts(self._scores(a.results), self._scores(b.results)):
            recipes = Recipe(a.name, of_a, of_a + of_b), Recipe(b.name, of_b, of_a + of_b)
            at = last_common_step(recipes) if step is None else step
            reference, candidate = a.at(at, recipes[0]), b.at(at, recipes[1])
            if not (reference and candidate) or step not in (None, reference.step, candidate.step):
                obstacle = _why_no_step(recipes, step, of_b[0].name)
                continue
            found = replace(
                self._compare(reference, candidate),
                runs_left_out=(
                    *_absent(a, recipes[0], reference),
                    *_absent(b, recipes[1], candidate),
                ),
            )
            notes = [
                f"Not counted, {why}: {', '.join(names)}." for why, names in not_counted(recipes)
            ]
            found = replace(found, notes=(*notes, *found.notes))
            compared.append(found if step is not None else _noting_later_step(found, recipes, at))
        if not compared:
            raise InputError(obstacle)
        return compared

    def _compare(self, a: Side, b: Side) -> Compared:
        peers = self._with_seeds(b.step) if len(a.scores) == len(b.scores) == 1 else []
        on_its_text = (one for one in peers if are_comparable(one, b.scores[0]))
        return compare_runs(a, b, recipes_in(on_its_text), self._store)

    def _read_with_seeds(self, step: Step) -> list[Score]:
        """Returns the scores at this step of the recipes that have several runs there."""
        rows = self._stored.filter(pl.col("step").eq_missing(step))
        return self._scores(_current(rows.filter(RUN.n_unique().over("recipe") > 1)))

    def _scores(self, results: Sequence[Result]) -> list[Score]:
        return [*(Score((one,)) for one in results), *complete_scores(results, self._suites)]


def _current(rows: pl.DataFrame) -> list[ViewedResult]:
    current = views.latest(rows.sort("listed_at"))
    return ViewedResult.from_frame(current.filter(pl.col("withdrawn").is_null()))


def _on_any_version(suite: ResolvedSuite, stored: pl.DataFrame) -> ResolvedSuite:
    """Lets it have its members from before an edit, since a comparison takes shared documents."""
    text = ["corpus", "corpus_fingerprint"]
    file = ["corpus", "source", "selection"]
    versions = with_identity(stored).select(*file, "corpus_fingerprint").unique()
    members = versions.join(Member.to_frame(suite.members), text, "semi")
    edited = versions.join(members, file, "semi")
    return replace(suite, other_texts=frozenset(edited.select(text).rows()))


def _shared_texts(a: list[Score], b: list[Score]) -> list[tuple[list[Score], list[Score]]]:
    """Returns each side's scores on each text that both have, with suites and trials last.

    Where they have a text at one context, it leaves out that text at each model's own.
    """

    def text_of(score: Score) -> object:
        return score.name, score.first.protocol, selection_of(score.first)

    def has_one_context(group: list[Score]) -> bool:
        return len({score.first.context for score in group}) == 1

    of_a = set(a)
    groups = [
        own for own in comparable_groups([*a, *b]) if 0 < len(of_a.intersection(own)) < len(own)
    ]
    alike = {text_of(group[0]) for group in groups if has_one_context(group)}
    kept = [group for group in groups if has_one_context(group) or text_of(group[0]) not in alike]
    kept.sort(key=lambda own: (bool(own[0].suite), bool(own[0].first.max_documents)))
    return [
        ([one for one in group if one in of_a], [one for one in group if one not in of_a])
        for group in kept
    ]


def _check_apart(a: _Named, b: _Named) -> None:
    if a.name == b.name:
        raise InputError(f"Both names mean {a.name}. Give two recipes.")
    if a.runs & b.runs:
        raise InputError(
            f"The run {min(a.runs & b.runs)} is on both sides, so {b.name} cannot be compared with "
            f"{a.name}. Give two recipes that share no run, or two checkpoints."
        )


def _why_no_step(recipes: Sequence[Recipe], step: Step, text: str) -> str:
    def steps(recipe: Recipe) -> str:
        numbers = list(map(str, sorted(recipe.counts)))
        if len(numbers) > 8:
            numbers[3:-3] = ["…"]
        return f"{recipe.name} has {'the steps ' + ', '.join(numbers) if numbers else 'no steps'}"

    fault = "They have no step in common" if step is None else f"They do not both have step {step}"
    return (
        f"{fault} on {text}: {steps(recipes[0])}, and {steps(recipes[1])}. Score both at one step, "
        "or compare two checkpoints by name."
    )


def _absent(named: _Named, recipe: Recipe, side: Side) -> list[str]:
    """Returns its runs that have no result on this text, or none at this step."""
    on_other_text = named.runs.difference(recipe.runs, recipe.copies)
    return sorted(on_other_text.union(recipe.runs_without(side.step)))


def _noting_later_step(compared: Compared, recipes: Sequence[Recipe], step: Step) -> Compared:
    last = max(shared_steps(recipes), default=step)
    if last == step:
        return compared
    behind = tuple(run for recipe in recipes for run in recipe.runs_without(last))
    return replace(compared, later_step=last, runs_behind=behind)
