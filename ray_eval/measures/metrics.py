"""The metrics that a task of lm-eval defines for itself. See docs/lm-eval.md."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from ray_eval.corpus.lm_eval.exchange import Aggregate, Responses
from ray_eval.measures.base import Committed, Measure, Reduced
from ray_eval.measures.sums import frame_of
from ray_eval.stats.metrics import mean_of
from ray_eval.store.columns import Row
from ray_eval.store.records import Metric
from ray_eval.store.schemas import SCHEMAS

NAMES = ["document", "document_id", "domain"]


class Graded(NamedTuple):
    values: pl.DataFrame
    """The rows of `question_metrics`."""
    reduced: Reduced


@dataclass(frozen=True)
class RollingMetrics(Measure):
    """Those of a task that scores whole documents."""

    title = "a task's own metrics"
    is_by_document = True

    def reduce(self, shards: Committed) -> Reduced:
        spans = pl.concat(frame_of(group, [*NAMES, "nll"]) for group in shards.read())
        documents = spans.group_by(NAMES, maintain_order=True).agg(pl.sum("nll"))
        responses = [[-nll] for nll in documents["nll"]]
        return graded(documents, responses, shards).reduced


def graded(questions: pl.DataFrame, responses: Sequence[Responses], shards: Committed) -> Graded:
    assert shards.grader
    numbered = dict(zip(questions["document"], responses, strict=True))
    grades = shards.grader.grade(numbered, is_sample=shards.drawn is not None)
    questions = questions.select(NAMES).with_columns(weight=weights_of(shards))
    sizes = questions.with_columns(size=pl.sum("weight").over("domain"))
    by_metric = {
        metric: sizes.with_columns(metric=pl.lit(metric), value=pl.Series(values, dtype=pl.Float64))
        for metric, values in grades.values.items()
    }

    rows = []
    for aggregate, value in grades.aggregates.items():
        own = by_metric[aggregate.metric] if aggregate.is_mean else sizes
        own = own.filter(pl.col("domain").is_in(aggregate.members).fill_null(True))
        rows.append(_row(aggregate, own, value))
    for row in rows:
        row["is_overall"] = row["task"] == shards.grader.loaded.name

    columns = {name: kind for name, kind in SCHEMAS["metrics"].items() if name != "evaluation_id"}
    nothing = sizes.clear().with_columns(metric=pl.lit(""), value=0.0)
    values = pl.concat([nothing, *by_metric.values()]).drop_nulls("value").drop("weight", "size")
    overall = [Metric.from_row(row).to_row() for row in rows if row["is_overall"]]
    tables = {"metrics": [pl.DataFrame(rows, columns)], "question_metrics": [values]}
    return Graded(values, Reduced({"metrics": overall}, tables))


def weights_of(shards: Committed) -> pl.Series | float:
    """Returns how many questions each stands for."""
    return shards.drawn.weights()["weight"] if shards.drawn else 1.0


def _row(aggregate: Aggregate, questions: pl.DataFrame, value: float | None) -> Row:
    ends: Sequence[float | None] = value, None, None
    if aggregate.is_mean:
        questions = questions.drop_nulls("value")
    if aggregate.is_mean and len(questions):
        within_member = pl.col("weight") / pl.sum("weight").over("domain")
        weights = questions.select(within_member * (pl.col("size") if aggregate.is_by_size else 1))
        ends = mean_of(questions["value"].to_numpy(), weights.to_series().to_numpy())
    estimate = dict(zip(("value", "low", "high"), ends, strict=True))
    return aggregate._asdict() | estimate | {"questions": len(questions)}
