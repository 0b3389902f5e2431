"""Accuracy and its kin, from a row for each choice. See docs/tasks.md."""

from typing import Any

import numpy as np
import polars as pl

from ray_eval.stats.intervals import exp, named
from ray_eval.stats.metrics import are_shares, change_of, mean_of, mean_within

IS_RIGHT = pl.col("acc") > 0.5  # A task's own accuracy may give part of a point.
IS_FLIPPED = (pl.col("reference_acc") > 0.5) != IS_RIGHT
_RIGHT = "acc", "acc_norm"


def questions_of(choices: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each question. Choices that are all right are held against all text."""
    own = pl.col("is_answer")
    log_prob = pl.col("log_prob")
    odds = (log_prob - log_prob.max()).exp()
    has_rivals = ~own.all()
    return choices.group_by("document", maintain_order=True).agg(
        pl.first("document_id", "domain"),
        acc=(own & pl.col("is_picked")).any().cast(pl.Float64),
        acc_norm=(own & pl.col("is_picked_norm")).any().cast(pl.Float64),
        answer_share=pl.when(has_rivals)
        .then(odds.filter(own).sum() / odds.sum())
        .otherwise(log_prob.exp().sum().clip(0, 1)),
        chance=pl.when(has_rivals).then(own.sum() / pl.len()).otherwise(0.0),
        answer=pl.col("text").filter(own).first().fill_null(""),
        picked=pl.col("text").filter("is_picked").first(),
    )


def with_own_accuracy(questions: pl.DataFrame, values: pl.DataFrame) -> pl.DataFrame:
    """Takes `acc` and `acc_norm` from a task's own metrics, where they lie between 0 and 1."""
    for name in _RIGHT:
        own = values.filter(metric=name).select("document", own="value")
        if len(own) and are_shares(own["own"].to_numpy()):
            both = questions.join(own, "document", "left", maintain_order="left")
            questions = both.with_columns(pl.coalesce("own", name).alias(name)).drop("own")
    return questions


def task_measures(questions: pl.DataFrame) -> dict[str, Any]:
    """Each question has its answer's `nll`, and a `weight`: how many it stands for."""
    weights = questions["weight"].to_numpy()

    def mean(name: str) -> float:
        return float(np.average(questions[name].to_numpy(), weights=weights))

    share = mean_within(questions["answer_share"].to_numpy(), weights, 0)
    found: dict[str, Any] = {"questions": len(questions), "chance": mean("chance")}
    for name in _RIGHT:
        found |= named(name, mean_of(questions[name].to_numpy(), weights))
    return found | named("answer_share", share) | {"answer_ppl": exp(mean("nll"))}


def side_by_side(
    reference: pl.DataFrame, candidate: pl.DataFrame, documents: pl.DataFrame
) -> pl.DataFrame:
    """Joins the questions that `documents` lists, with its `weight` if it has one."""
    weight = pl.col("weight") if "weight" in documents else pl.lit(1.0)
    reference = reference.rename(lambda name: name if name == "document" else f"reference_{name}")
    listed = documents.select("document", weight=weight)
    return candidate.join(reference, "document").join(listed, "document").sort("document")


def paired_answers(both: pl.DataFrame) -> dict[str, Any]:
    """Returns the columns of a comparison, from questions side by side."""
    weights = both["weight"].to_numpy()
    found: dict[str, Any] = {
        name: float(np.average(both[name].to_numpy(), weights=weights))
        for name in ("reference_acc", "acc")
    }
    changes = {
        name: change_of(both[f"reference_{name}"].to_numpy(), both[name].to_numpy(), weights)
        for name in _RIGHT
    }
    for name, (ends, _) in changes.items():
        found |= named(f"{name}_delta", ends)
    moves = (both["answer_share"] - both["reference_answer_share"]).to_numpy()
    flipped = both.filter(IS_FLIPPED)
    gained = len(flipped.filter(IS_RIGHT))
    return found | {
        **named("answer_share_delta", mean_within(moves, weights, -1)),
        "flipped_to_right": gained,
        "flipped_to_wrong": len(flipped) - gained,
        "acc_p_value": changes["acc"][1],
    }
