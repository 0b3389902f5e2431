"""Accuracy and its kin, from a row for each choice. See docs/tasks.md."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from ray_eval.stats.intervals import Floats, exp, jackknife, named
from ray_eval.stats.paired import p_value

_Z = 1.959964
_RIGHT = "acc", "acc_norm"


def questions_of(choices: pl.DataFrame) -> pl.DataFrame:
    """Returns a row for each question. A lone choice is held against all possible text."""
    own = pl.col("is_answer")
    log_prob = pl.col("log_prob")
    odds = (log_prob - log_prob.max()).exp()
    has_rivals = pl.len() > 1
    return choices.group_by("document", maintain_order=True).agg(
        pl.first("document_id", "domain"),
        acc=(own & pl.col("is_picked")).any().cast(pl.Float64),
        acc_norm=(own & pl.col("is_picked_norm")).any().cast(pl.Float64),
        answer_share=pl.when(has_rivals)
        .then(odds.filter(own).sum() / odds.sum())
        .otherwise(log_prob.first().exp()),
        answer_nll=-log_prob.filter(own).sum(),
        chance=pl.when(has_rivals).then(1 / pl.len()).otherwise(0.0),
        answer=pl.col("text").filter(own).first(),
        picked=pl.col("text").filter("is_picked").first(),
    )


def task_measures(questions: pl.DataFrame) -> dict[str, Any]:
    """Each question has a `weight`: how many it stands for."""
    weights = questions["weight"].to_numpy()

    def mean(name: str) -> float:
        return float(np.average(questions[name].to_numpy(), weights=weights))

    share = _mean_within(questions["answer_share"].to_numpy(), weights, 0)
    found = {"questions": len(questions), "chance": mean("chance")}
    for name in _RIGHT:
        found |= named(name, _wilson(mean(name), _effective(weights)))  # type: ignore[arg-type]
    return found | named("answer_share", share) | {"answer_ppl": exp(mean("answer_nll"))}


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
    moves = {n: (both[n] - both[f"reference_{n}"]).to_numpy() for n in (*_RIGHT, "answer_share")}
    found: dict[str, Any] = {
        name: float(np.average(both[name].to_numpy(), weights=weights))
        for name in ("reference_acc", "acc")
    }
    for name in _RIGHT:
        found |= named(f"{name}_delta", _difference_of_shares(moves[name], weights))
    gained, lost = (int((moves["acc"] == move).sum()) for move in (1, -1))
    return found | {
        **named("answer_share_delta", _mean_within(moves["answer_share"], weights, -1)),
        "flipped_to_right": gained,
        "flipped_to_wrong": lost,
        "acc_p_value": _p_of_flips(moves["acc"], weights),
    }


def _effective(weights: Floats) -> float:
    """Returns how many questions of equal weight would tell as much."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def _wilson(share: float, count: float) -> Sequence[float]:
    pull = _Z**2 / count
    middle = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return share, min(max(middle - margin, 0), share), max(min(middle + margin, 1), share)


def _difference_of_shares(moves: Floats, weights: Floats) -> Sequence[float]:
    """Returns Bonett and Price's interval, which has a width even where no answer has flipped."""
    count = _effective(weights)
    up, down = (
        (np.average(moves == m, weights=weights) * count + 1) / (count + 2) for m in (1, -1)
    )
    margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    value = float(np.average(moves, weights=weights))
    return value, float(max(up - down - margin, -1)), float(min(up - down + margin, 1))


def _mean_within(values: Floats, weights: Floats, least: float) -> Sequence[float | None]:
    value, low, high = jackknife(np.divide, values * weights, weights, freedom=len(values) - 1).ends
    return value, low and max(low, least), high and min(high, 1)


def _p_of_flips(moves: Floats, weights: Floats) -> float:
    """Applies McNemar's exact two-sided test. Unequal weights must pass their own t test too."""
    from scipy.special import bdtr

    flips = int(np.count_nonzero(moves))
    fewer = min(int((moves == move).sum()) for move in (1, -1))
    exact = min(2 * float(bdtr(fewer, flips, 0.5)), 1) if flips else 1.0
    if np.ptp(weights) == 0:
        return exact
    weighted = jackknife(np.divide, moves * weights, weights, freedom=len(moves) - 1)
    return max(exact, p_value(weighted) or 0)
