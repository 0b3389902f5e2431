"""Says which recipe each result's training run belongs to. See docs/recipes.md."""

import re
from collections import defaultdict

import polars as pl

RUN = pl.coalesce("series", "model")
IS_OF_TRAINING = pl.col("step").is_not_null() | (pl.col("recipe") != RUN)
"""Is false for a model that shows no sign of a run: no step, no seed, and no recipe given."""
ABANDONED = " (abandoned from step"
"""Is in the name of a series that holds the steps that a resumed run left behind."""

_SEED = r"(?:(?<![A-Za-z])(?i:seeds?)|(?<=[a-z])Seed)[-_=/ ]?\d+(?![A-Za-z\d]|\.\d)"
# It goes with the sign before it or, at the start of a folder's name, with the one after it.
_SEED_AND_SIGN = re.compile(rf"[-_., ]{_SEED}|/{_SEED}(?![-_, /])|{_SEED}[-_, /]?")
_FINAL = re.compile("final|last|latest|best", re.I)


def without_seed(run: str) -> str:
    """Returns a run's default recipe, such as runs/muon/step-* for runs/muon-seed1/step-*."""
    return _SEED_AND_SIGN.sub("", run) or "seed*"


def with_recipes(results: pl.DataFrame) -> pl.DataFrame:
    """Fills in `recipe` where no job gave one: from the run's other results, or from its name."""
    run = RUN.replace(_finals(results))
    runs = results.select(run.unique()).to_series()
    default = run.replace(runs, pl.Series([without_seed(one) for one in runs], dtype=pl.String))
    given = pl.col("recipe").drop_nulls().last().over(run)
    is_abandoned = RUN.str.contains(ABANDONED, literal=True)
    return results.with_columns(
        recipe=pl.when(~is_abandoned).then(pl.coalesce("recipe", given, default))
    )


def _finals(results: pl.DataFrame) -> dict[str, str]:
    """Returns the series of each model that a trainer saved beside it, without a step."""
    in_folder = defaultdict(list)
    for series in results.drop_nulls(["series", "step"])["series"].unique():
        folder, _, last = series.rpartition("/")
        in_folder[folder if "*" in last else series].append(series)
    finals = {}
    for name in results.filter(pl.col("series").is_null())["model"].unique():
        folder, _, last = name.rpartition("/")
        beside = in_folder.get(name) or (in_folder[folder] if _FINAL.search(last) else [])
        if len(beside) == 1:
            finals[name] = beside[0]
    return finals
