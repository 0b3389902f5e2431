"""Groups scores into recipes and their runs, and chooses the step at which to compare them."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Self

from ray_eval.analysis.scores import Score
from ray_eval.models.live import LIVE_MODULE
from ray_eval.stats.runs import Variance, seed_variance
from ray_eval.store.identity import scorer_of
from ray_eval.store.recipes import seed_in
from ray_eval.store.records import Result

Step = int | None


@dataclass(frozen=True)
class Side:
    """Holds a recipe's scores at one step, one for each run, or else one model's score."""

    name: str
    scores: Sequence[Score]

    @classmethod
    def alone(cls, score: Score) -> Self:
        return cls(score.first.model, [score])

    @property
    def step(self) -> Step:
        return self.scores[0].first.step

    @property
    def is_of_training(self) -> bool:
        """Is false for a model that has no step, no seed and no given recipe, and so no luck."""
        result = self.scores[0].first
        return result.step is not None or result.recipe != result.run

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
    """Holds a recipe's scores on one text, with each run counted once."""

    def __init__(self, name: str, scores: Sequence[Score], like: Sequence[Score] = ()) -> None:
        """Of a run's scores at one step, it keeps the one made as most of `like` were."""
        self.name = name
        counted, others = _numbered_or_final(scores)
        self.unnumbered = sorted({one.first.model for one in others if one.first.step is None})
        """Checkpoints such as checkpoint-final, which have no place among the others' steps."""
        uses = Counter(map(_settings, like or scores))

        def preference(score: Score) -> tuple[int, int, str, datetime]:
            name = score.first.model
            # The word is counted, since the run's own name may have it too.
            return -name.lower().count("best"), uses[_settings(score)], name, score.first.listed_at

        by_run: dict[str, dict[Step, Score]] = {}
        for score in sorted(counted, key=preference):
            by_run.setdefault(score.first.run, {})[score.first.step] = score
        self._unfinished = {one.first.run for one in others if one.first.step is not None}
        self._unfinished -= by_run.keys()
        self._by_run = _without_copies(_live_or_saved(by_run))
        self.runs = sorted(self._by_run)
        self.copies = sorted(by_run.keys() - self._by_run.keys())
        self.counts = Counter(
            step for own in self._by_run.values() for step in own if step is not None
        )
        """The number of runs at each step."""

    def runs_without(self, step: Step) -> list[str]:
        """A recipe that counts by final checkpoints is without the runs that have none."""
        if not self.counts:
            return sorted(self._unfinished)
        return [run for run in self.runs if step not in self._by_run[run]]

    def at(self, step: Step) -> Side | None:
        """A recipe without steps has its scores at any."""
        step = step if self.counts else None
        scores = [self._by_run[run][step] for run in self.runs if step in self._by_run[run]]
        # Runs that branch from one checkpoint are one run until then.
        distinct = {score.first.revision: score for score in scores}
        return Side(self.name, list(distinct.values())) if scores else None


def recipes_in(scores: Iterable[Score]) -> list[Recipe]:
    """Takes comparable scores, whose results have their default recipes filled in."""
    by_name: dict[str, list[Score]] = {}
    for score in scores:
        if score.first.recipe and score.interval.value is not None:
            by_name.setdefault(score.first.recipe, []).append(score)
    return [Recipe(name, own) for name, own in by_name.items()]


def has_seeds(recipes: Iterable[Recipe]) -> bool:
    return any(len(recipe.runs) > 1 for recipe in recipes)


def not_counted(recipes: Sequence[Recipe]) -> list[tuple[str, list[str]]]:
    """Returns each reason for which results of these recipes are left out, with their names."""
    reasons = {
        "for having no step": [name for recipe in recipes for name in recipe.unnumbered],
        "as copies of other runs, or as runs that may be scored both live and from files": [
            run for recipe in recipes for run in recipe.copies
        ],
    }
    return [(reason, names) for reason, names in reasons.items() if names]


def shared_steps(recipes: Sequence[Recipe]) -> list[int]:
    """Returns, in order, the steps at which each recipe that has steps has some run."""
    stepped = [recipe for recipe in recipes if recipe.counts]
    return [step for step in _trained_steps(stepped) if all(step in one.counts for one in stepped)]


def last_common_step(recipes: Sequence[Recipe]) -> Step:
    """Returns the last step that all of their runs have or, failing that, that most have.

    Leaving out a run that stopped early would flatter a recipe that sometimes diverges.
    """

    def runs_at(step: int) -> int:
        return sum(recipe.counts[step] for recipe in recipes)

    return max(reversed(shared_steps(recipes)), key=runs_at, default=None)


def step_to_rank_at(recipes: Sequence[Recipe]) -> Step:
    """Returns the last step that two or more recipes have reached, with most runs between them.

    A recipe has reached a step that half of its runs have. So a run or a small recipe that has only
    begun does not take the ranking back to its start.
    """
    stepped = [recipe for recipe in recipes if recipe.counts]
    most = sum(len(recipe.runs) for recipe in stepped) // 2 + 1

    def merit(step: int) -> tuple[int, int, int]:
        present = sum(step in recipe.counts for recipe in stepped)
        reached = [len(one.runs) for one in stepped if 2 * one.counts[step] >= len(one.runs)]
        return min(present, 2), min(len(reached), 2), min(sum(reached), most)

    return max(reversed(_trained_steps(stepped)), key=merit, default=None)


def seed_variances(recipes: Iterable[Recipe], step: Step, per_token: bool) -> dict[str, Variance]:
    """Returns the variance between the runs of each recipe that has several at just this step.

    It is that of their scores, or of their losses in nats per token.
    """
    variances = {}
    for recipe in recipes:
        side = recipe.at(step)
        if side and side.step == step:
            values = [one.first.mean_loss for one in side.scores] if per_token else side.values
            variances[recipe.name] = seed_variance([values])
    return {name: variance for name, variance in variances.items() if variance}


_Runs = dict[str, dict[Step, Score]]


def _numbered_or_final(scores: Sequence[Score]) -> tuple[list[Score], list[Score]]:
    """Returns the scores that count, and the others.

    Steps count if most runs have some. So a run that has only begun displaces no finished ones.
    """
    numbered = [score for score in scores if score.first.step is not None]
    finals = [score for score in scores if score.first.step is None]
    with_steps, runs = ({one.first.run for one in own} for own in (numbered, scores))
    return (numbered, finals) if 2 * len(with_steps) > len(runs) else (finals, numbered)


def _live_or_saved(runs: _Runs) -> _Runs:
    """Keeps the kind with more runs or steps, since nothing tells a live run from its own files."""
    live = {
        name: own
        for name, own in runs.items()
        if all(score.first.model_source == LIVE_MODULE for score in own.values())
    }
    saved = {name: own for name, own in runs.items() if name not in live}
    return max(
        saved, live, key=lambda kind: (len(kind), max(map(_last_step, kind.values()), default=0))
    )


def _without_copies(runs: _Runs) -> _Runs:
    """Drops a run whose last weights another run has too, as after its folder was moved.

    One with another seed in its name, or at step 0, may just have stopped where they both began.
    """
    kept = {}
    seeds_with: dict[str, list[list[int]]] = {}  # by the weights of the runs that are kept

    def last(name: str) -> Result:
        return runs[name][max(runs[name], key=lambda step: step or 0)].first

    newest_last = sorted(runs, key=lambda name: (_last_step(runs[name]), last(name).listed_at))
    for name in reversed(newest_last):
        seed = seed_in(name)
        twins = seeds_with.get(last(name).revision, [])
        if last(name).step == 0 or all(seed and other and seed != other for other in twins):
            kept[name] = runs[name]
            for score in runs[name].values():
                seeds_with.setdefault(score.first.revision, []).append(seed)
    return kept


def _last_step(run: dict[Step, Score]) -> int:
    return max(step or 0 for step in run)


def _trained_steps(recipes: Sequence[Recipe]) -> list[int]:
    """Leaves out step 0 unless there is no other, since it says nothing about training."""
    steps = {step for recipe in recipes for step in recipe.counts}
    return sorted(steps - {0} or steps)


def _settings(score: Score) -> object:
    return score.first.windowing, scorer_of(score.first), score.first.corpus_fingerprint
