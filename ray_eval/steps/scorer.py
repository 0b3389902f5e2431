"""Loads an engine, and takes shards from token ids to committed sums."""

import itertools
import operator
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ray_eval.core.errors import BadScores, EvaluationError
from ray_eval.core.files import Location
from ray_eval.corpus.shards import Shard
from ray_eval.corpus.tokens import Tokens
from ray_eval.engines import catalog
from ray_eval.engines.base import Engine, NoHead, Scores, parameter_count
from ray_eval.measures.base import Ask, Measure
from ray_eval.measures.sums import ScoredShard, shard_table
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.sources import Converted, Restored, size_on_disk, weight_bytes
from ray_eval.spec.windows import Ints
from ray_eval.stats.intervals import Floats
from ray_eval.steps.assignment import Assignment
from ray_eval.steps.workloads import Workload
from ray_eval.store.shard_reader import Filled, ShardReader
from ray_eval.store.store import Store


class Scorer:
    """Holds one engine, which it uses only through `on_engine_thread`.

    Several threads may call it. One's shard is then read or written while the engine has another's.
    """

    def __init__(
        self,
        store: Store,
        cache: CheckpointCache,
        on_engine_thread: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> None:
        self._reader = ShardReader(store)
        self._cache = cache
        self._on_engine_thread = on_engine_thread
        self._engine: Engine | None = None
        self._unused: Workload | None = None
        self._weight_bytes: int | None = None

    @property
    def can_swap(self) -> bool:
        return bool(self._engine and self._engine.can_swap)

    def is_ahead(self, workload: Workload) -> bool:
        """Says whether it has loaded this one, and scored nothing since."""
        return workload == self._unused

    def load(self, workload: Workload) -> None:
        """Starts the engine or gives it new weights, unless this one was loaded ahead of need."""
        self._on_engine_thread(lambda: self._load(workload))

    def use(self, engine: Engine, weight_bytes: int) -> None:
        """Takes an engine that is running already."""
        self._engine = engine
        self._weight_bytes = weight_bytes

    def close(self) -> None:
        engine = self._engine
        self._engine = self._unused = None
        if engine:
            self._on_engine_thread(engine.close)

    def score(self, assignment: Assignment, shard: Shard, one_by_one: bool = False) -> None:
        """`one_by_one` notes each window before it is scored, to find the one that is fatal."""
        engine = self._engine
        assert engine
        self._unused = None
        folder = assignment.shards
        if folder.holds(shard):
            return  # by another driver, or by a worker that was given up on
        filled = self._reader.read(assignment.corpus, assignment.windowing, shard)
        cut, tokens, windows = filled
        measures = assignment.measures
        asks = _asks(measures, shard, filled)

        def ask_engine() -> tuple[dict[int, list[Scores]], float]:
            began = time.monotonic()
            answers: dict[int, list[Scores]] = {number: [] for number in asks}
            for first in range(len(windows) if one_by_one else 1):
                if one_by_one:
                    folder.note_suspect(shard, _name(tokens, cut.first_target[first]))
                some = slice(first, first + 1 if one_by_one else None)
                for number, ask in asks.items():
                    answers[number] += _answer(measures[number], ask, engine, some)
            return answers, time.monotonic() - began

        answers, seconds = self._on_engine_thread(ask_engine)
        facts = {
            "hardware": engine.hardware,
            "method": engine.method,
            "seconds": seconds,
            "weight_bytes": self._weight_bytes,
            "parameters": parameter_count(engine),
        }
        last = answers[max(answers)]
        scored = ScoredShard(shard, tokens, windows, last, *_losses(filled, last), facts)
        sums = [
            measure.sum(replace(scored, scores=answers.get(number, last)))
            for number, measure in enumerate(measures)
        ]
        folder.commit(shard, shard_table(scored, sums))

    def _load(self, workload: Workload) -> None:
        if self.is_ahead(workload):
            return
        self._unused = None
        weights = workload.weights
        installed = catalog.installed().get(workload.spec.engine)
        if installed != workload.versions and not workload.spec.server:
            raise EvaluationError(
                f"one node has {installed} and another {workload.versions}. "
                "Install the same on all."
            )
        if self._engine and not self._engine.can_swap:
            raise EvaluationError("this engine cannot swap weights.")
        with self._cache.hold(weights) as (model, revision):
            spec = replace(workload.spec, model=model, revision=revision)
            if self._engine:
                self._engine.swap(spec)
            else:
                self._engine = workload.load_engine(spec)
            if spec.own:
                self._weight_bytes = spec.own.weight_bytes
            elif isinstance(weights, Converted | Restored):
                self._weight_bytes = weight_bytes(Location(model).files()) or size_on_disk(weights)
            else:
                self._weight_bytes = size_on_disk(weights)
        self._unused = workload


def _asks(measures: tuple[Measure, ...], shard: Shard, filled: Filled) -> dict[int, Ask]:
    """Returns the passes over the windows, by their measure's number. Any one gives the loss."""
    asks = [measure.asker(shard, filled) for measure in measures]
    own = {number: ask for number, ask in enumerate(asks) if ask}
    return own or {0: lambda engine, some: engine.score(filled.windows[some])}


def _answer(measure: Measure, ask: Ask, engine: Engine, some: slice) -> list[Scores]:
    try:
        return ask(engine, some)
    except NoHead as error:
        assert measure.needs
        reason = str(error) or (
            "this engine cannot apply the model's output head apart from its body. Check that its "
            "files hold no NaN, or try another engine with --engine."
        )
        raise BadScores(f"{measure.title} needs {measure.needs.value}, and {reason}") from None


def _losses(filled: Filled, scores: list[Scores]) -> tuple[Ints, Ints, Floats]:
    """Returns the place, the context and the loss of each scored token."""
    cut, tokens, windows = filled
    logprobs = [np.asarray(score["logprob"], np.float64) for score in scores]
    for first, count, given in itertools.zip_longest(cut.first_target, cut.targets, logprobs):
        if given is None or given.shape != (count,):
            size = 0 if given is None else given.size
            raise BadScores(
                f"the engine gave {size} of {count} log-probs for {_name(tokens, first)}."
            )
    window = np.repeat(np.arange(len(cut)), cut.targets)
    fed_before = np.cumsum(cut.lengths) - cut.lengths
    contexts = np.flatnonzero(np.concatenate([one.targets for one in windows])) - fed_before[window]
    places = (cut.end - cut.lengths)[window] + contexts
    nll = -np.concatenate(logprobs)
    if not np.isfinite(nll).all():
        bad = np.isfinite(nll).argmin()
        raise BadScores(
            f"the log-prob of {tokens.describe(places[bad])} is {-nll[bad]}. Check that the "
            "model's files lack no weight and hold no NaN, or try a wider dtype."
        )
    return places, contexts, nll


def _name(tokens: Tokens, first_target: int) -> str:
    return f"the window that scores from {tokens.describe(first_target)}"
