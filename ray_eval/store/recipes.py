"""Says which training run each result is from, and which recipe that has. See docs/recipes.md."""

import re
from collections.abc import Iterable

import polars as pl

RUN = pl.coalesce("final_of", "series", "model")
"""Takes the rows that `with_recipes` returns."""
IS_OF_TRAINING = pl.col("step").is_not_null() | (pl.col("recipe") != RUN)
"""Is false for a model that shows no sign of a run: no step, no seed, and no recipe given."""
ABANDONED = " (abandoned from step"
"""Is in the name of a series that holds the steps that a resumed run left behind."""

_SEED = r"(?:(?<![A-Za-z])(?i:seeds?)|(?<=[a-z])Seed)[-_=/ ]?\d+(?![A-Za-z\d]|\.\d)"
# It goes with the sign before it or, at the start of a folder's name, with the one after it.
_SEED_AND_SIGN = re.compile(rf"[-_., ]{_SEED}|/{_SEED}(?![-_, /])|{_SEED}[-_, /]?")
_KEYWORD = r"(?:global[-_]?)?(?:checkpoint|ckpt|model|step|iter(?:ation)?|update|epoch)s?[-_=.]?"
_FINAL_WORD = "(?:final|last|latest|best)"
_FINAL = rf"{_FINAL_WORD}(?:[-_]{_KEYWORD})?(?:\.[a-z]+)?"
# What follows a run's name in that of a series or of a final checkpoint.
_WHICH_CHECKPOINT = re.compile(rf"[-_./@](?:{_KEYWORD})?(?:\*.*|{_FINAL})$", re.I)
_HAS_FINAL_WORD = re.compile(rf"(?<![a-z]){_FINAL_WORD}(?![a-z])", re.I)


def without_seed(run: str) -> str:
    """Returns a run's default recipe, such as runs/muon/step-* for runs/muon-seed1/step-*."""
    return _SEED_AND_SIGN.sub("", run) or "seed*"


def seed_in(run: str) -> list[int]:
    return [int(re.sub(r"\D", "", seed)) for seed in re.findall(_SEED, run)]


def with_recipes(results: pl.DataFrame) -> pl.DataFrame:
    """Fills in `recipe` where no job gave one: from the run's other results, or from its name.

    It also adds `final_of`, the run of a checkpoint that is in no series, such as checkpoint-final.
    """
    stepped = results.drop_nulls(["series", "step"])["series"].unique()
    series = {name for name in stepped if ABANDONED not in name}
    finals = pl.col("model").replace_strict(
        _runs_of_finals(results, series), default=None, return_dtype=pl.String
    )
    results = results.with_columns(final_of=pl.when(pl.col("series").is_null()).then(finals))

    # A seed that kept only its final checkpoint has the recipe of the seeds that have a series.
    of_series = _by_stem(map(without_seed, series))
    defaults = {}
    for run in results.select(RUN.unique()).to_series():
        recipe = without_seed(run)
        has_only_final = recipe != run and run not in series
        defaults[run] = of_series.get(recipe, recipe) if has_only_final else recipe
    default = RUN.replace_strict(defaults, default=None, return_dtype=pl.String)
    given = pl.col("recipe").sort_by(pl.col("series").is_not_null()).drop_nulls().last().over(RUN)
    is_abandoned = RUN.str.contains(ABANDONED, literal=True)
    return results.with_columns(recipe=pl.when(~is_abandoned).then(pl.coalesce(given, default)))


def _runs_of_finals(results: pl.DataFrame, series: Iterable[str]) -> dict[str, str]:
    """Gives each the series beside it or else, if it has a seed or a recipe, its name's stem."""
    beside = _by_stem(series)
    trained = set(map(without_seed, beside))
    alone = results.filter(pl.col("series").is_null())
    with_recipe = set(alone.drop_nulls("recipe")["model"])
    runs = {}
    for name in alone["model"].unique():
        stem = _stem(name)
        folder, _, own = name.rpartition("/")
        if stem in beside:
            runs[name] = beside[stem]
        elif seed_in(folder) and without_seed(folder) in trained and _HAS_FINAL_WORD.search(own):
            runs[name] = beside.get(folder, folder)  # such as final_merged
        elif stem != name and (name in with_recipe or seed_in(stem)):
            runs[name] = stem
    return runs


def _stem(name: str) -> str:
    """Returns runs/a for both runs/a/checkpoint-* and runs/a/checkpoint-final."""
    return _WHICH_CHECKPOINT.sub("", name)


def _by_stem(names: Iterable[str]) -> dict[str, str]:
    """Leaves out a stem that several names have."""
    groups: dict[str, set[str]] = {}
    for name in names:
        groups.setdefault(_stem(name), set()).add(name)
    return {stem: own.pop() for stem, own in groups.items() if len(own) == 1}
