"""One of lm-eval's tasks with its questions, and how it turns log-probs into metrics."""

import ast
import hashlib
import inspect
import json
import math
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.api.metrics import brier_score, mean
from lm_eval.api.task import ConfigurableTask

from ray_eval.corpus.lm_eval.exchange import Responses, Settings

_UNEVEN = [0.125, 0.25, 0.875]


class Member:
    def __init__(self, task: Any, settings: Settings) -> None:
        """Sets its shots and seed as lm-eval's evaluator does, which keeps a task's own 0."""
        self.task = task
        self.name: str = task.task_name
        self.settings = settings
        own = task.get_config("num_fewshot")
        self.shots: int = (own or 0) if settings.shots is None or own == 0 else settings.shots
        task.set_config("num_fewshot", self.shots)
        task.set_fewshot_seed(settings.seed)

        docs = [doc for _, doc in task.doc_iterator(limit=settings.limit)]
        self.data_hash = _hash([*docs, *(task.fewshot_docs() or () if self.shots else ())])
        self._docs = [pickle.dumps(doc) for doc in docs]  # so that no call sees another's changes
        self._are_means: dict[str, bool] = {}

    def __len__(self) -> int:
        return len(self._docs)

    @property
    def is_text(self) -> bool:
        return bool(self.task.OUTPUT_TYPE == "loglikelihood_rolling")

    @property
    def has_own_grading(self) -> bool:
        """Says whether lm-eval's usual `process_results` is replaced."""
        return type(self.task) is not ConfigurableTask or callable(self.task.config.process_results)

    def doc(self, number: int) -> Any:
        return pickle.loads(self._docs[number])

    def results(self, number: int, responses: Responses) -> dict[str, Any]:
        """Returns a question's item for each metric, in the order of the task's file."""
        found = self.task.process_results(self.doc(number), list(responses))
        return {name: found[name] for name in [*self.task.aggregation(), *found] if name in found}

    def higher_is_better(self, metric: str) -> bool:
        return self.task.higher_is_better().get(metric) is not False

    def aggregate(self, metric: str, items: list[Any]) -> float | None:
        try:
            return _as_number(self._aggregation(metric)(items))
        except OverflowError:  # as a word's perplexity may, in text without spaces
            return None

    def looks_like_mean(self, metric: str) -> bool:
        """Tries its aggregation on three numbers, since a task may bring a mean of its own."""
        if metric not in self._are_means:
            try:
                is_mean = math.isclose(self._aggregation(metric)(_UNEVEN), np.mean(_UNEVEN))
            except Exception:  # It takes other items than numbers.
                is_mean = self._aggregation(metric) is brier_score
            self._are_means[metric] = is_mean
        return self._are_means[metric]

    def values_of_mean(self, metric: str, items: list[Any]) -> list[float | None] | None:
        """Returns each item's value, if their mean is what its aggregation gives.

        One that looks like a mean may yet leave some items out, or trim them.
        """
        if not self.looks_like_mean(metric):
            return None
        values = [self.value(metric, item) for item in items]
        known = [value for value in values if value is not None]
        aggregate = self.aggregate(metric, items) if known else None
        if aggregate is None or not math.isclose(aggregate, np.mean(known), abs_tol=1e-6):
            return None
        return values

    def value(self, metric: str, item: Any) -> float | None:
        """Returns what a question adds to a mean."""
        is_brier = self._aggregation(metric) is brier_score
        return self.aggregate(metric, [item]) if is_brier else _as_number(item)

    def has_own_aggregation(self, metric: str) -> bool:
        return not _is_of_core(self._aggregation(metric))

    def grading_code(self) -> list[object]:
        """Describes its metrics, with the code of each module that is not lm-eval's core."""
        functions = {**self.task.aggregation(), "": self.task.config.process_results}
        described: list[object] = [[name, self.higher_is_better(name)] for name in functions]
        for function in filter(callable, [*functions.values(), type(self.task)]):
            described += [getattr(function, "__name__", ""), _code_of(function)]
        return described

    def _aggregation(self, metric: str) -> Callable[[list[Any]], Any]:
        return self.task.aggregation().get(metric) or mean  # type: ignore[no-any-return]


def _as_number(value: Any) -> float | None:
    return float(value) if isinstance(value, Real | np.bool_) and math.isfinite(value) else None


def _is_of_core(function: Callable[..., Any]) -> bool:
    return getattr(function, "__module__", "").startswith(("lm_eval.api", "lm_eval.utils"))


def _code_of(function: Callable[..., Any]) -> str:
    """Returns its module's source, without comments."""
    function = function.func if isinstance(function, partial) else function
    module = inspect.getmodule(function)
    is_python = inspect.isfunction(function) or inspect.isclass(function)
    if not (module and is_python) or _is_of_core(function):
        return ""
    return ast.unparse(ast.parse(inspect.getsource(module)))


def _hash(docs: Iterable[Any]) -> str:
    hasher = hashlib.sha256()
    for doc in docs:
        hasher.update(json.dumps(doc, default=repr).encode())
    return hasher.hexdigest()
