"""Works out what the store is missing of each target's round, as passes of models over text."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from ray_eval.core.errors import NothingToScore
from ray_eval.corpus.tokens import TokenizedCorpus
from ray_eval.spec.windows import Windowing
from ray_eval.steps.assignment import Assignment, Task, why_not_by_document
from ray_eval.steps.context import Context
from ray_eval.steps.cutting import plans_of, subset, take_inventories
from ray_eval.steps.evaluation import Evaluation
from ray_eval.steps.rounds import (
    DOCUMENT_COLUMNS,
    Documents,
    Round,
    is_nearly_all,
    missing_documents,
)
from ray_eval.steps.targets import Reference, Target
from ray_eval.store.corpora import inventory
from ray_eval.store.references import StoredStates

Wanted = dict[Target, Round]


@dataclass(frozen=True, eq=False)
class Pass:
    """One model scores some documents of a corpus."""

    id: str
    """The id of the result or comparison that fails if this does."""
    evaluation: Evaluation
    corpus: TokenizedCorpus
    documents: Documents
    assign: Callable[[TokenizedCorpus, Context], Assignment]
    target: Target | None
    """The target that wants the documents, unless only candidates need them."""
    after: str | None = None
    """The id of the pass that must not have failed."""

    @property
    def writes_result(self) -> bool:
        """Whether its target needs nothing but these very shards."""
        return bool(self.target) and self.documents is None and not self.evaluation.sampling


@dataclass(frozen=True)
class Stage:
    """Passes that can be scored side by side, once those of the stages before are done."""

    title: str
    passes: list[Pass]


def plan(wanted: Wanted, context: Context) -> list[Stage]:
    """Returns the passes that the store is missing, with references before their candidates."""
    passes: dict[str, Pass] = {}
    needed: dict[Reference, list[Documents]] = defaultdict(list)
    for target, documents in _missing_documents(wanted, context).items():
        reference = target.reference
        after = reference.evaluation.id if reference else None
        passes[target.id] = Pass(
            target.id, target.evaluation, target.corpus, documents, target.assign, target, after
        )
        if reference:
            needed[reference].append(documents)

    for reference, of_candidates in needed.items():
        documents = _missing_states(reference, _union(of_candidates), context)
        if _is_any(documents):
            # One pass leaves the states, and also scores what the reference's own result wants.
            key = reference.evaluation.id
            own = passes.get(key)
            passes[key] = Pass(
                id=key,
                evaluation=reference.evaluation,
                corpus=reference.corpus,
                documents=_union([documents, own.documents]) if own else documents,
                assign=partial(reference.assign, for_result=own is not None),
                target=own.target if own else None,
            )

    first = [one for one in passes.values() if not one.after]
    second = [one for one in passes.values() if one.after]
    return (
        [Stage("reference", first), Stage("candidates", second)] if second else [Stage("", first)]
    )


def tasks_of(passes: Sequence[Pass], context: Context) -> dict[Pass, Task]:
    """Cuts the passes into shards. Returns a task for each that is not finished."""
    assignments = [_assignment(one, context) for one in passes]
    plans = plans_of(
        [(one.corpus, one.windowing, one.shard_tokens) for one in assignments], context
    )
    tasks = {}
    for pass_, assignment, cut in zip(passes, assignments, plans, strict=True):
        evaluation = pass_.evaluation
        if not cut.shards:
            raise NothingToScore(
                f"{evaluation}: {assignment.corpus.tokens:,} token(s) leave nothing to score at a "
                f"context of {evaluation.windowing.context}. Give more text, or use a shorter "
                "context or another protocol."
            )
        left = assignment.shards_left(cut.shards)
        if left or not assignment.is_finished():
            listed_at = pass_.target.listed_at if pass_.target else None
            tasks[pass_] = Task(evaluation, assignment, cut, left, listed_at)
    return tasks


def _assignment(pass_: Pass, context: Context) -> Assignment:
    corpus = pass_.corpus
    if pass_.documents is not None:
        corpus = subset(corpus, pass_.documents, context)
    assignment = pass_.assign(corpus, context)
    if pass_.writes_result:
        return assignment
    return replace(assignment, writes_result=False, shards=assignment.shards.for_a_round())


def _missing_documents(wanted: Wanted, context: Context) -> Mapping[Target, Documents]:
    """Leaves out the targets that miss none."""
    may_skip = context.store.each(Round.may_skip_documents, wanted.values())
    targets = [target for target, may in zip(wanted, may_skip, strict=True) if may]
    take_inventories([(one.corpus, one.evaluation.windowing) for one in targets], context)
    rounds = [wanted[target] for target in targets]
    found = context.executor.map(missing_documents, rounds) if rounds else ()

    missing: dict[Target, Documents] = dict.fromkeys(wanted)
    copies: dict[int, pl.DataFrame] = {}  # a fleet's models mostly miss the same, and share a copy
    for target, documents in zip(targets, found, strict=True):
        if documents is not None:
            copy = copies.setdefault(int(documents.hash_rows().sum()), documents)
            missing[target] = copy if copy.equals(documents) else documents
    return {target: documents for target, documents in missing.items() if _is_any(documents)}


def _missing_states(reference: Reference, needed: Documents, context: Context) -> Documents:
    """Returns those of the needed documents that the reference has to score."""
    states = reference.states
    windowing = reference.evaluation.windowing
    if states.kept.lacks(states.head) or why_not_by_document(windowing):
        return needed
    if needed is None and states.set_for(reference.corpus.key, reference.shard_tokens).exists():
        return None  # that pass has only its unfinished or damaged shards left
    take_inventories([(reference.corpus, windowing)], context)
    find = partial(_without_states, states, reference.corpus, windowing)
    return next(context.executor.map(find, [needed]))


def _without_states(
    states: StoredStates, corpus: TokenizedCorpus, windowing: Windowing, needed: Documents
) -> Documents:
    every = inventory(states.head.store, corpus, windowing).filter(pl.col("tokens") > 0)
    missing = every.join(states.windows(), "tokens_hash", "anti", maintain_order="left")
    if needed is not None:
        missing = missing.join(needed, "document", "semi", maintain_order="left")
    elif is_nearly_all(missing, every):
        return None
    return missing.select(DOCUMENT_COLUMNS)


def _union(several: Iterable[Documents]) -> Documents:
    frames = []
    for documents in several:
        if documents is None:
            return None
        frames.append(documents)
    return pl.concat(frames).unique("document").sort("document")


def _is_any(documents: Documents) -> bool:
    return documents is None or not documents.is_empty()
