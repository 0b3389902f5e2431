"""Scores all of a question's choices. The loss is that of the right one. See docs/tasks.md."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.core.errors import BadScores
from ray_eval.corpus.shards import Shard
from ray_eval.corpus.task_tokens import choices_of
from ray_eval.engines.base import Ability, Engine, Scores, Window, by_window, score_sharing
from ray_eval.measures.base import Ask, Committed, Measure, Reduced
from ray_eval.measures.sums import ScoredShard, Sums, frame_of
from ray_eval.stats.answers import questions_of, task_measures
from ray_eval.stats.intervals import named, ratio_of_sums
from ray_eval.store.columns import Row
from ray_eval.store.shard_reader import Filled

if TYPE_CHECKING:
    from torch import Tensor

    from ray_eval.engines.head import Gather, Tiles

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
            [self._window(*choice) for choice in choices_of(one, tokens.ids[start:])]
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
            return list(map(self._judged, questions[some], scores))

        return ask

    def sum(self, scored: ScoredShard) -> Sums:
        choices = [list(one["choices"]) for one in scored.scores]
        return Sums(by_window={"choices": pa.array(choices, pa.list_(pa.struct(_CHOICE)))})

    def reduce(self, shards: Committed) -> Reduced:
        choices, answers = tables_of(shards)
        weights = shards.drawn.weights() if shards.drawn else answers.with_columns(weight=1.0)
        questions = questions_of(choices)
        for more in answers.drop(_NAMES[1:]), weights.select("document", "weight"):
            questions = questions.join(more, "document", maintain_order="left")
        by_domain = questions.group_by("domain", maintain_order=True)
        domains = [{"domain": domain} | _measures(rows) for (domain,), rows in by_domain]
        whole = _measures(questions) | {"shots": self.shots}
        if shards.drawn:  # as the result has it, with the help of control variates
            estimated, _ = shards.drawn.estimated({}, [])
            whole |= {f"answer_{n}": estimated[n] for n in ("bpb", "bpb_low", "bpb_high")}
        rows = {"tasks": [whole], "task_domains": domains}
        tables = {name: [pl.DataFrame(own, infer_schema_length=None)] for name, own in rows.items()}
        return Reduced(whole, tables | {"choices": [choices]})

    def _window(self, ids: Any, targets: int) -> Window:
        kept = ids[-self.context - 1 :]
        return Window(kept, np.arange(len(kept)) >= len(kept) - targets)

    def _judged(self, question: dict[str, Any], scores: list[Scores]) -> Scores:
        """The right answer's scores, with an entry under `choices` for each choice."""
        choices, answer = question["choices"], question["answer"]
        sums = np.array([math.fsum(one["logprob"]) for one in scores])
        picked, by_char = sums.argmax(), (sums / [one["chars"] for one in choices]).argmax()
        is_written = len(choices) > 1 or bool(scores[0]["is_top"].all())
        entries = [
            {"choice": n, "text": one["text"], "tokens": one["targets"], "chars": one["chars"]}
            | {"log_prob": sums[n], "is_answer": n == answer}
            | {
                "is_picked": is_written and n == picked,
                "is_picked_norm": is_written and n == by_char,
            }
            | {"is_truncated": one["shared"] + len(one["rest"]) > self.context + 1}
            for n, one in enumerate(choices)
        ]
        return {"logprob": scores[answer]["logprob"], "choices": np.array(entries)}


def tables_of(shards: Committed) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The `choices` table, and a row for each right answer."""
    spans = pl.concat(
        frame_of(group, [*_NAMES, "nll", "bytes", "choices"]) for group in shards.read()
    )
    answers = spans.group_by(_NAMES, maintain_order=True).agg(
        pl.sum("nll", "bytes"), pl.first("choices")
    )
    choices = answers.select(*_NAMES, "choices").explode("choices").unnest("choices")
    is_truncated = pl.col("choices").list.eval(pl.element().struct["is_truncated"]).list.any()
    return choices, answers.with_columns(is_truncated=is_truncated).drop("choices")


def _measures(questions: pl.DataFrame) -> Row:
    nll, size = ((questions[name] * questions["weight"]).to_numpy() for name in ("nll", "bytes"))
    return task_measures(questions) | {
        **named("answer_bpb", ratio_of_sums(nll / math.log(2), size).ends),
        "questions_truncated": questions["is_truncated"].sum(),
    }


def _scored(engine: Engine, questions: list[list[Window]]) -> list[list[Scores]]:
    """Where there is one ending, `is_top` says which of its tokens the model puts first."""
    lone = [own[0] for own in questions if len(own) == 1]
    rivals = [window for own in questions if len(own) > 1 for window in own]
    of_rivals, of_lone = iter(score_sharing(engine, rivals) if rivals else ()), iter(list[Scores]())
    if lone:
        rows = engine.reduce_logits(lone, _with_tops).cpu().numpy()
        of_lone = iter(by_window(lone, logprob=rows[:, 0], is_top=rows[:, 1]))
    return [[next(of_rivals if len(own) > 1 else of_lone) for _ in own] for own in questions]


def _with_tops(tiles: "Tiles", targets: "Tensor", gather: "Gather") -> "Tensor":
    import torch

    from ray_eval.engines.head import RunningSoftmax

    softmax = RunningSoftmax(targets, finds_top=True)
    for first, logits in tiles:
        softmax.add(first, logits)
    softmax.merge(gather)
    return torch.stack([softmax.logprobs(), (softmax.top == targets).float()], 1)
