"""A corpus of the requests that lm-eval has rendered."""

from typing import Any

from pydantic import Field

from ray_eval.corpus.fields import Record
from ray_eval.corpus.lm_eval.exchange import Group
from ray_eval.corpus.prompts import RenderedQuestion, Rubric
from ray_eval.spec.job import Corpus


class RenderedCorpus(Corpus):
    """One task or pooled group, with its file in the store."""

    grading: str
    """A hash of how its metrics are computed."""
    asked: Corpus = Field(exclude=True)
    """The job's entry, which may be a group's."""
    file: Any = Field(exclude=True)
    """Its `Location`, which may be in memory."""
    grader: Any = Field(exclude=True)
    limit: int | None = Field(exclude=True)
    """The job's `max_documents`, which lm-eval has applied to each task of a group."""
    suites: tuple[Group, ...] = Field(exclude=True)
    """The groups that it is in, under their names in the results."""


def question_of(record: Record, place: object) -> RenderedQuestion:
    """Reads a line that `inside/requests.py` wrote."""
    pairs = [(record["contexts"][context], ending) for context, ending in record["requests"]]
    has_gap = all(ending.startswith(" ") and ending != " " for _, ending in pairs)
    if has_gap:
        pairs = [(context, ending[1:]) for context, ending in pairs]
    rubric = Rubric(record["rights"], record["asks_greedy"], record["definition"])
    gap = " " if has_gap else ""
    return RenderedQuestion(pairs, record["options"], record["answer"], place, gap, rubric)
