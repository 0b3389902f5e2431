"""Groups scores into recipes and their runs, and chooses the step at which to compare them."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ray_eval.analysis.scores import Score
from ray_eval.stats.runs import Variance, seed_variance
from ray_eval.store.identity import scorer_of

Step = int | None


@dataclass(frozen=True)
class Runs:
    """Holds a recipe's scores at one step, one for each run. A lone model is a recipe of one."""

    name: str
    scores: Sequence[Score]

    @property
    def step(self) -> Step:
        return self.scores[0].first.step

    @property
    def values(self) -> list[float]:
        return [score.value for score in self.scores]

    @property
    def value(self) -> float:
        return statistics.fmean(self.values)

    @property
    def worseness(self) -> float:
        return statistics.fmean(score.worseness for score in self.scores)


class Recipe:
    """Holds a recipe's scores on one text."""

    def __init__(self, name: str, scores: Sequence[Score]) -> None:
        self.name = name
        # Beside numbered checkpoints, one such as checkpoint-final would count its run twice.
        scores = [score for score in scores if score.first.step is not None] or scores
        uses = Counter(map(_settings, scores))
        # A run that was scored in several ways counts once, in the way that most were.
        ordered = sorted(scores, key=lambda one: (uses[_settings(one)], one.first.listed_at))
        self._by_step: dict[Step, dict[str, Score]] = {}
        for score in ordered:
            self._by_step.setdefault(score.first.step, {})[score.first.run] = score
        self.runs = sorted({score.first.run for score in scores})

    @property
    def steps(self) -> list[int]:
        return sorted(step for step in self._by_step if step is not None)

    def count_at(self, step: int) -> int:
        return len(self._by_step.get(step, ()))

    def runs_without(self, step: int) -> list[str]:
        return [run for run in self.runs if run not in self._by_step.get(step, ())]

    def at(self, step: Step) -> Runs | None:
        """A recipe without steps has its scores at any. Copies of one checkpoint count once."""
        by_run = self._by_step.get(step if self.steps else None)
        if not by_run:
            return None
        distinct = {by_run[run].id: by_run[run] for run in sorted(by_run, reverse=True)}
        return Runs(self.name, sorted(distinct.values(), key=lambda score: score.first.run))


def recipes_in(scores: Iterable[Score]) -> list[Recipe]:
    """Takes comparable scores, whose results have their default recipes filled in."""
    by_name: dict[str, list[Score]] = {}
    for score in scores:
        if score.first.recipe and score.interval.value is not None:
            by_name.setdefault(score.first.recipe, []).append(score)
    return [Recipe(name, own) for name, own in by_name.items()]


def has_seeds(recipes: Iterable[Recipe]) -> bool:
    return any(len(recipe.runs) > 1 for recipe in recipes)


def last_common_step(recipes: Sequence[Recipe]) -> Step:
    """Returns the last step that all of their runs have or, failing that, that most have.

    Leaving out a run that stopped early would flatter a recipe that sometimes diverges.
    """
    stepped = [recipe for recipe in recipes if recipe.steps]
    shared = [step for step in _trained_steps(stepped) if all(r.count_at(step) for r in stepped)]
    return max(
        shared, key=lambda step: (sum(r.count_at(step) for r in stepped), step), default=None
    )


def step_to_rank_at(recipes: Sequence[Recipe]) -> Step:
    """Returns the last step that most recipes have in all their runs.

    So one recipe that has only begun does not hold the others back.
    """
    stepped = [recipe for recipe in recipes if recipe.steps]
    most = len(stepped) // 2 + 1

    def merit(step: int) -> tuple[int, int, int]:
        present = sum(recipe.count_at(step) > 0 for recipe in stepped)
        whole = sum(recipe.count_at(step) == len(recipe.runs) for recipe in stepped)
        return min(present, most), min(whole, most), step

    return max(_trained_steps(stepped), key=merit, default=None)


def seed_variances(recipes: Iterable[Recipe], step: Step) -> dict[str, Variance]:
    """Returns the variance between the runs of each recipe that has several at just this step."""
    at_step = (recipe.at(step) for recipe in recipes)
    variances = {
        one.name: seed_variance([one.values]) for one in at_step if one and one.step == step
    }
    return {name: variance for name, variance in variances.items() if variance}


def _trained_steps(recipes: Sequence[Recipe]) -> set[int]:
    """Leaves out step 0 unless there is no other, since it says nothing about training."""
    steps = {step for recipe in recipes for step in recipe.steps}
    return steps - {0} or steps


def _settings(score: Score) -> object:
    return score.first.windowing, scorer_of(score.first), score.first.corpus_fingerprint
