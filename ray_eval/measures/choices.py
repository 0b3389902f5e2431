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
from ray_eval.measures.metrics import NAMES, graded, weights_of
from ray_eval.measures.sums import ScoredShard, Sums, frame_of
from ray_eval.measures.tops import score_with_tops
from ray_eval.stats.answers import questions_of, task_measures, with_own_accuracy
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
_RESPONSE = {"log_prob": pa.float64(), "is_greedy": pa.bool_()}


@dataclass(frozen=True)
class Choices(Measure):
    context: int
    shots: int
    is_graded: bool = False
    """Whether its task has metrics of its own, which need the response to every request."""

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
            scores = _scored(engine, windows[some], list(map(_asks_greedy, questions[some])))
            for own, place in zip(scores, read.cut.first_target[some], strict=True):
                if not all(np.isfinite(one["logprob"]).all() for one in own):
                    raise BadScores(
                        f"a log-prob is not finite in the choices at {tokens.describe(place)}. "
                        "Check that the model's files hold no NaN, or try a wider dtype."
                    )
            return list(map(self._judged, questions[some], windows[some], scores))

        return ask

    def sum(self, scored: ScoredShard) -> Sums:
        kinds = {"choices": _CHOICE} | ({"responses": _RESPONSE} if self.is_graded else {})
        columns = {
            name: pa.array([list(one[name]) for one in scored.scores], pa.list_(pa.struct(kind)))
            for name, kind in kinds.items()
        }
        return Sums(by_window=columns)

    def reduce(self, shards: Committed) -> Reduced:
        choices, questions, of_metrics = _gathered(shards)
        weighted = questions.with_columns(weight=weights_of(shards))
        by_domain = weighted.group_by("domain", maintain_order=True)
        domains = [{"domain": domain} | _measures(rows) for (domain,), rows in by_domain]
        whole = _measures(weighted) | {"shots": self.shots}
        if shards.drawn:  # as the result has it, with the help of control variates
            estimated = shards.drawn.estimates()
            whole |= {f"answer_{n}": estimated[n] for n in ("bpb", "bpb_low", "bpb_high")}
        tables = {
            "tasks": [pl.DataFrame([whole])],
            "task_domains": [pl.DataFrame(domains, infer_schema_length=None)],
            "choices": [choices],
        }
        return Reduced(whole | of_metrics.columns, {**tables, **of_metrics.tables})

    def _judged(
        self, question: dict[str, Any], windows: list[Window], scores: list[Scores]
    ) -> Scores:
        """Returns the right answer's scores, with an entry under `choices` for each choice."""
        choices = question["choices"][: question["count"]]
        log_probs = np.array([math.fsum(score["logprob"]) for score in scores])
        is_greedy = [
            _asks_greedy(question) and _would_write(*one)
            for one in zip(scores, windows, strict=True)
        ]
        # An ending without rivals counts as picked only if the model would write it.
        can_pick = np.array(is_greedy[: len(choices)]) | _has_rivals(question)
        contending = np.where(can_pick, log_probs[: len(choices)], -np.inf)
        picked = contending.argmax()
        picked_by_char = (contending / [choice["chars"] or 1 for choice in choices]).argmax()
        entries = [
            {
                "choice": number,
                "text": choice["text"],
                "tokens": choice["targets"],
                "chars": choice["chars"],
                "log_prob": log_probs[number],
                "is_answer": number in question["rights"],
                "is_picked": bool(can_pick[number] and number == picked),
                "is_picked_norm": bool(can_pick[number] and number == picked_by_char),
                "is_truncated": choice["shared"] + len(choice["rest"]) > self.context + 1,
            }
            for number, choice in enumerate(choices)
        ]
        responses = [
            dict(zip(_RESPONSE, one, strict=True)) for one in zip(log_probs, is_greedy, strict=True)
        ]
        return {
            "logprob": scores[question["answer"]]["logprob"],
            "choices": np.array(entries),
            "responses": np.array(responses),
        }


def _has_rivals(question: dict[str, Any]) -> bool:
    return bool(len(question["rights"]) < question["count"])


def _asks_greedy(question: dict[str, Any]) -> bool:
    return question["asks_greedy"] or not _has_rivals(question)


def _would_write(scores: Scores, window: Window) -> bool:
    """A server that names no ids has a negative `top`, and is judged by the log-probs."""
    is_best = (scores["top"] < 0) & (scores["logprob"] >= scores["top_logprob"])
    return bool(np.all(is_best | (scores["top"] == window.ids[window.targets])))


def window_of(choice: Choice, context: int) -> Window:
    """Returns its last tokens, which are all that the model gets."""
    kept = choice.ids[-context - 1 :]
    return Window(kept, np.arange(len(kept)) >= len(kept) - choice.targets)


def rightly_answered(shards: Committed) -> pl.Series:
    """Returns each question's accuracy."""
    return _gathered(shards)[1]["acc"]


def _gathered(shards: Committed) -> tuple[pl.DataFrame, pl.DataFrame, Reduced]:
    """Returns the tables of all the shards, and the task's own metrics."""
    tables = []
    responses: list[list[tuple[float, bool]]] = []
    for group in shards.read():
        tables.append(_tables_of(group))
        if shards.grader:
            spans = frame_of(group, ["document", "responses"])
            own = spans.unique("document", keep="first", maintain_order=True)["responses"]
            responses += [[tuple(one.values()) for one in listed] for listed in own.to_list()]
    choices, questions = map(pl.concat, zip(*tables, strict=True))
    if not shards.grader:
        return choices, questions, Reduced()
    values, of_metrics = graded(questions, responses, shards)
    return choices, with_own_accuracy(questions, values), of_metrics


def _tables_of(shards: list[pa.Table]) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Returns their rows of `choices`, and a row of numbers for each question."""
    spans = frame_of(shards, [*NAMES, "nll", "bytes", "choices"])
    answers = spans.group_by(NAMES, maintain_order=True).agg(
        pl.sum("nll", "bytes"), pl.first("choices")
    )
    choices = answers.select(*NAMES, "choices").explode("choices").unnest("choices")
    is_truncated = pl.col("choices").list.eval(pl.element().struct["is_truncated"]).list.any()
    questions = questions_of(choices).drop("answer", "picked")
    return choices, questions.hstack(answers.select("nll", "bytes", is_truncated=is_truncated))


def _measures(questions: pl.DataFrame) -> Row:
    nll = (questions["nll"] * questions["weight"]).to_numpy()
    size = (questions["bytes"] * questions["weight"]).to_numpy()
    return task_measures(questions) | {
        **named("answer_bpb", ratio_of_sums(nll / math.log(2), size).ends),
        "questions_truncated": questions["is_truncated"].sum(),
    }


def _scored(
    engine: Engine, questions: list[list[Window]], ask_greedy: list[bool]
) -> list[list[Scores]]:
    """Where that is asked, the scores also say what the model puts first."""
    asked = list(zip(questions, ask_greedy, strict=True))
    with_tops = [window for own, asks in asked if asks for window in own]
    plain = [window for own, asks in asked if not asks for window in own]
    of_plain = iter(score_sharing(engine, plain) if plain else [])
    of_tops = iter(score_with_tops(engine, with_tops) if with_tops else [])
    return [[next(of_tops if asks else of_plain) for _ in own] for own, asks in asked]
