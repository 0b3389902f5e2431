"""Scores all of a question's choices. The loss is that of the right one. See docs/tasks.md."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.core.errors import BadScores
from ray_eval.corpus.shards import Shard
from ray_eval.corpus.task_tokens import Choice, choices_of
from ray_eval.engines.base import Ability, Engine, Scores, Window, score_sharing
from ray_eval.measures.base import Ask, Committed, Measure, Reduced
from ray_eval.measures.sums import ScoredShard, Sums, frame_of
from ray_eval.measures.tops import score_with_tops
from ray_eval.stats.answers import questions_of, task_measures
from ray_eval.stats.intervals import named, ratio_of_sums
from ray_eval.store.columns import Row
from ray_eval.store.shard_reader import Filled

_CHOICE = {
    "choice": pa.int64(),
    "text": pa.string(),
    "tokens": pa.int64(),
    "chars": pa.int64(),
    "log_prob": pa.float64(),
    **dict.fromkeys(["is_answer", "is_picked", "is_picked_norm", "is_truncated"], pa.bool_()),
}
_NAMES = ["document", "document_id", "domain"]


@dataclass(frozen=True)
class Choices(Measure):
    context: int
    shots: int

    title = "an ending that the model must write"
    needs = Ability.LOGITS
    is_by_document = True

    @property
    def listing(self) -> str:
        return "choices"

    def asker(self, shard: Shard, read: Filled) -> Ask:
        tokens = read.tokens
        rows = tokens.document_at(read.cut.first_target)
        questions = tokens.questions.take(rows).to_pylist()
        windows = [
            [window_of(choice, self.context) for choice in choices_of(one, tokens.ids[start:])]
            for one, start in zip(questions, tokens.document_starts[rows], strict=True)
        ]

        def ask(engine: Engine, some: slice) -> list[Scores]:
            scores = _scored(engine, windows[some])
            for own, place in zip(scores, read.cut.first_target[some], strict=True):
                if not all(np.isfinite(one["logprob"]).all() for one in own):
                    raise BadScores(
                        f"a log-prob is not finite in the choices at {tokens.describe(place)}. "
                        "Check that the model's files hold no NaN, or try a wider dtype."
                    )
            return list(map(self._judged, questions[some], windows[some], scores))

        return ask

    def sum(self, scored: ScoredShard) -> Sums:
        choices = [list(one["choices"]) for one in scored.scores]
        return Sums(by_window={"choices": pa.array(choices, pa.list_(pa.struct(_CHOICE)))})

    def reduce(self, shards: Committed) -> Reduced:
        choices = []
        questions = []
        for group in shards.read():
            own_choices, own_questions = _tables_of(group)
            choices.append(own_choices)
            questions.append(own_questions)
        weighted = pl.concat(questions).with_columns(
            weight=shards.drawn.weights()["weight"] if shards.drawn else 1.0
        )
        by_domain = weighted.group_by("domain", maintain_order=True)
        domains = [{"domain": domain} | _measures(rows) for (domain,), rows in by_domain]
        whole = _measures(weighted) | {"shots": self.shots}
        if shards.drawn:  # as the result has it, with the help of control variates
            estimated = shards.drawn.estimates()
            whole |= {f"answer_{n}": estimated[n] for n in ("bpb", "bpb_low", "bpb_high")}
        tables = {
            "tasks": [pl.DataFrame([whole])],
            "task_domains": [pl.DataFrame(domains, infer_schema_length=None)],
            "choices": [pl.concat(choices)],
        }
        return Reduced(whole, tables)

    def _judged(
        self, question: dict[str, Any], windows: list[Window], scores: list[Scores]
    ) -> Scores:
        """Returns the right answer's scores, with an entry under `choices` for each choice."""
        choices = question["choices"]
        answer = question["answer"]
        log_probs = np.array([math.fsum(score["logprob"]) for score in scores])
        picked = log_probs.argmax()
        picked_by_char = (log_probs / [choice["chars"] for choice in choices]).argmax()
        # A lone ending counts as picked only if the model would write it.
        can_pick = len(choices) > 1 or _would_write(scores[0], windows[0])
        entries = [
            {
                "choice": number,
                "text": choice["text"],
                "tokens": choice["targets"],
                "chars": choice["chars"],
                "log_prob": log_probs[number],
                "is_answer": number == answer,
                "is_picked": can_pick and number == picked,
                "is_picked_norm": can_pick and number == picked_by_char,
                "is_truncated": choice["shared"] + len(choice["rest"]) > self.context + 1,
            }
            for number, choice in enumerate(choices)
        ]
        return {"logprob": scores[answer]["logprob"], "choices": np.array(entries)}


def _would_write(scores: Scores, window: Window) -> bool:
    """A server that names no ids has a negative `top`, and is judged by the log-probs."""
    is_best = (scores["top"] < 0) & (scores["logprob"] >= scores["top_logprob"])
    return bool(np.all(is_best | (scores["top"] == window.ids[window.targets])))


def window_of(choice: Choice, context: int) -> Window:
    """Returns its last tokens, which are all that the model gets."""
    kept = choice.ids[-context - 1 :]
    return Window(kept, np.arange(len(kept)) >= len(kept) - choice.targets)


def rightly_answered(shards: Committed) -> pl.Series:
    """Returns 1 or 0 for each question."""
    return pl.concat(_tables_of(group)[1]["acc"] for group in shards.read())


def _tables_of(shards: list[pa.Table]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns their rows of `choices`, and a row of numbers for each question."""
    spans = frame_of(shards, [*_NAMES, "nll", "bytes", "choices"])
    answers = spans.group_by(_NAMES, maintain_order=True).agg(
        pl.sum("nll", "bytes"), pl.first("choices")
    )
    choices = answers.select(*_NAMES, "choices").explode("choices").unnest("choices")
    is_truncated = pl.col("choices").list.eval(pl.element().struct["is_truncated"]).list.any()
    questions = questions_of(choices).drop("document_id", "answer", "picked")
    return choices, questions.hstack(answers.select("nll", "bytes", is_truncated=is_truncated))


def _measures(questions: pl.DataFrame) -> Row:
    nll = (questions["nll"] * questions["weight"]).to_numpy()
    size = (questions["bytes"] * questions["weight"]).to_numpy()
    return task_measures(questions) | {
        **named("answer_bpb", ratio_of_sums(nll / math.log(2), size).ends),
        "questions_truncated": questions["is_truncated"].sum(),
    }


def _scored(engine: Engine, questions: list[list[Window]]) -> list[list[Scores]]:
    """Where there is one ending, the scores also say what the model puts first."""
    lone = [own[0] for own in questions if len(own) == 1]
    rivals = [window for own in questions if len(own) > 1 for window in own]
    of_rivals = iter(score_sharing(engine, rivals) if rivals else [])
    of_lone = iter(score_with_tops(engine, lone) if lone else [])
    return [[next(of_rivals if len(own) > 1 else of_lone) for _ in own] for own in questions]
