"""Finds the models that failed and have not been scored since, and their places on the curves."""

import re
from dataclasses import dataclass

import polars as pl

from ray_eval.models.patterns import read_step
from ray_eval.report.stored.selection import Selection
from ray_eval.store.columns import Record
from ray_eval.store.recipes import ABANDONED

_LAST_NUMBER = re.compile(r"\d{1,15}(?=\D*$)")


@dataclass(frozen=True, kw_only=True)
class Failure(Record):
    model: str
    corpus: str | None
    """It is None if the model could not be opened, and so failed on every corpus."""
    protocol: str | None
    context: int | None
    reason: str | None
    series: str | None
    step: int | None


def standing_failures(selection: Selection) -> list[Failure]:
    """Returns those of the last run that tried a model on a corpus, the newest first."""
    tables = selection.tables
    tried = tables.outcomes.filter(pl.col("outcome") != "waiting")
    tried = tried.join(tables.runs.select("run_id", "started_at"), "run_id", maintain_order="left")
    time = pl.col("started_at")
    last_on_any = time.max().over("model")
    last = pl.when(pl.col("corpus").is_null()).then(last_on_any)
    failed = tried.filter(time == last.otherwise(time.max().over("model", "corpus")))
    failed = failed.filter(outcome="failed").sort(time, descending=True, maintain_order=True)
    rows = failed.collect().to_dicts()
    if not rows:
        return []

    # An outcome has no series or step, so they come from the results with names like its own.
    known = {}
    series_by_pattern = {}
    for result in selection.results:
        if result.series and result.step is not None and ABANDONED not in result.series:
            known[result.model] = result.series, result.step
            step, pattern = _step_and_pattern(result.model)
            if step == result.step:
                series_by_pattern[pattern] = result.series
    failures = []
    for row in rows:
        step, pattern = _step_and_pattern(row["model"])
        series, step = known.get(row["model"], (series_by_pattern.get(pattern), step))
        failures.append(
            Failure.from_row(row | {"series": series, "step": step if series else None})
        )
    return list(dict.fromkeys(failures))


def _step_and_pattern(name: str) -> tuple[int | None, str]:
    """Returns the number that may be a name's step, and the name with * for it."""
    step, pattern = read_step(name)
    if pattern:
        return step, pattern
    found = _LAST_NUMBER.search(name)
    if not found:
        return None, name
    return int(found[0]), f"{name[: found.start()]}*{name[found.end() :]}"
