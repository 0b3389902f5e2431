"""Says which recipe each result's training run belongs to. See docs/recipes.md."""

import re

import polars as pl

RUN = pl.coalesce("series", "model")
ABANDONED = " (abandoned from step"
"""Is in the name of a series that holds the steps that a resumed run left behind."""

_SEED = r"(?:(?<![A-Za-z])(?i:seeds?)|(?<=[a-z])Seed)[-_=/ ]?\d+(?![A-Za-z\d]|\.\d+[bBmM])"
# It goes with the sign before it or, at the start of a folder's name, with the one after it.
_SEED_AND_SIGN = re.compile(rf"[-_., ]{_SEED}|/{_SEED}$|{_SEED}[-_, /]?")


def without_seed(run: str) -> str:
    """Returns a run's default recipe, such as runs/muon/step-* for runs/muon-seed1/step-*."""
    return _SEED_AND_SIGN.sub("", run) or "seed*"


def with_recipes(results: pl.DataFrame) -> pl.DataFrame:
    """Fills in `recipe` where no job gave one: from the run's other results, or from its name."""
    runs = results.select(RUN.unique()).to_series()
    default = RUN.replace(runs, pl.Series([without_seed(run) for run in runs], dtype=pl.String))
    of_run = pl.col("recipe").sort_by("listed_at").drop_nulls().last().over(RUN)
    is_abandoned = RUN.str.contains(ABANDONED, literal=True)
    return results.with_columns(
        recipe=pl.when(~is_abandoned).then(pl.coalesce("recipe", of_run, default))
    )
