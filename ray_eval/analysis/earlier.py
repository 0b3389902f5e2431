"""Finds the stored results that a new result is compared with. See docs/fleets.md."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence

import polars as pl

from ray_eval.store.records import Result
from ray_eval.store.views import fullest

_Key = tuple[object, ...]


class EarlierResults:
    """Holds the stored results that are in the series of a job's results, or are its baselines."""

    def __init__(
        self, index: pl.DataFrame, results: Sequence[Result], baselines: Iterable[str]
    ) -> None:
        self._order_in_job = {result.model: number for number, result in enumerate(results)}
        self._in_job = {(result.model, result.whole_id) for result in results}
        names = list(set(baselines))
        series = list({result.series or result.model for result in results})
        usable = _across_idle_seeds(index, results).filter(pl.col("withdrawn").is_null())

        self._by_name: dict[_Key, list[Result]] = defaultdict(list)
        self._by_series: dict[_Key, dict[str, list[Result]]] = defaultdict(dict)
        # An id may name even a sample that a fuller result stands in for.
        for stored in Result.from_frame(usable.filter(pl.col("evaluation_id").is_in(names))):
            self._by_name[stored.evaluation_id, _text_key(stored)] = [stored]
        is_related = pl.coalesce("series", "model").is_in(series) | pl.col("model").is_in(names)
        for stored in Result.from_frame(fullest(usable).filter(is_related)):
            self._by_series[_series_key(stored)].setdefault(stored.model, []).append(stored)
            self._by_name[stored.model, _text_key(stored)].append(stored)

    def baseline(self, name: str, result: Result) -> Result | None:
        """Of the weights that now have this name, returns the one scored most like `result`."""
        named = self._by_name[name, _text_key(result)]
        current = [other for other in reversed(named) if other.revision == named[-1].revision]

        def likeness(other: Result) -> tuple[bool, ...]:
            return other.dtype == result.dtype, other.engine == result.engine

        return max(current, key=likeness, default=None)

    def replaced_by(self, result: Result) -> list[Result]:
        """Returns the results of the weights that had its name before."""
        return [
            other
            for other in self._by_series[_series_key(result)].get(result.model, [])
            if other.listed_at < result.listed_at
            and (other.model, other.whole_id) not in self._in_job
            and not is_predecessor(other, result)
        ]

    def before(self, result: Result) -> list[Result]:
        """Returns the results that come before it in its series, with the nearest last."""
        position = self._position(result)
        earlier = [other for other in self._others(result) if self._position(other) < position]
        return sorted(earlier, key=self._position) + self.replaced_by(result)

    def is_newest(self, result: Result) -> bool:
        position = self._position(result)
        return all(self._position(other) <= position for other in self._others(result))

    def _others(self, result: Result) -> list[Result]:
        """Returns the latest result of every other name in its series."""
        by_model = self._by_series[_series_key(result)]
        return [listed[-1] for model, listed in by_model.items() if model != result.model]

    def _position(self, result: Result) -> tuple[int, float]:
        """Orders by step. Without steps the job gives the order, after models that have left it."""
        if result.step is not None:
            return result.step, 0
        if result.model in self._order_in_job:
            return 1, self._order_in_job[result.model]
        return 0, result.listed_at.timestamp()


def is_predecessor(other: Result, result: Result) -> bool:
    """Says whether `other` is the same model's outdated result. Only a fix sets the two apart."""
    return bool(other.outdated) and (other.model, other.revision) == (result.model, result.revision)


def _across_idle_seeds(index: pl.DataFrame, results: Sequence[Result]) -> pl.DataFrame:
    """Gives the job's fingerprint to a corpus that format 2 hashed with an idle seed."""
    of_job = {_without_idle_seed(result): result for result in results}
    is_alike = pl.col("text_fingerprint").is_in([result.text_fingerprint for result in results])
    renamed = {}
    for stored in Result.from_frame(index.filter(is_alike).unique("corpus_fingerprint")):
        result = of_job.get(_without_idle_seed(stored))
        if result and result.corpus_options != stored.corpus_options:
            renamed[stored.corpus_fingerprint] = result.corpus_fingerprint
    for result in results:
        renamed.pop(result.corpus_fingerprint, None)
    return index.with_columns(pl.col("corpus_fingerprint").replace(renamed))


def _without_idle_seed(result: Result) -> _Key:
    options = json.loads(result.corpus_options or "{}")
    if not (result.shots or options.keys() & {"sample", "sample_per_domain"}):
        options.pop("seed", None)
    fields = result.text_field, result.id_field, result.domain_field, result.max_documents
    return result.text_fingerprint, fields, json.dumps(options)


def _text_key(result: Result) -> _Key:
    return result.corpus_fingerprint, result.windowing


def _series_key(result: Result) -> _Key:
    # One without a step, such as checkpoint-final, has no place among those that have one.
    return result.series or result.model, result.step is None, result.dtype, _text_key(result)
