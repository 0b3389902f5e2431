"""Finds the stored results that a new result is compared with. See docs/fleets.md."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from fnmatch import fnmatchcase

import polars as pl

from ray_eval.analysis.pairable import (
    are_of_one_corpus,
    differences,
    unlike_settings,
)
from ray_eval.engines import catalog
from ray_eval.spec.engine_options import SERVER
from ray_eval.store.identity import (
    STRIDE_COLUMNS,
    default_strides,
    scorer_of,
    selection_of,
)
from ray_eval.store.records import Result
from ray_eval.store.views import fullest

_ByModel = dict[str, list[Result]]
_NEVER = datetime.min.replace(tzinfo=UTC)
_LONG_NUMBER = re.compile(r"\d{3,}(?![a-z\d])|\d+k(?![a-z])", re.I)  # but no size, as in 125m


class EarlierResults:
    """Holds the stored results that are in the series of a job's results, or are its baselines."""

    def __init__(
        self, index: pl.DataFrame, results: Sequence[Result], baselines: Iterable[str]
    ) -> None:
        self._order_in_job = {result.model: number for number, result in enumerate(results)}
        self._in_job = {(result.model, result.whole_id) for result in results}
        self._corpora = {result.corpus for result in results}
        names = list(set(baselines))
        series = list({result.run for result in results})
        usable = index.filter(pl.col("withdrawn").is_null())

        self._stepped = index.drop_nulls(["series", "step"])["series"].unique().sort().to_list()
        self._by_name: _ByModel = defaultdict(list)
        self._by_series: dict[str, list[Result]] = defaultdict(list)
        self._by_weights: dict[str, list[Result]] = defaultdict(list)
        self._pairable: dict[object, _ByModel] = {}
        self._numbered: dict[str, list[str]] = defaultdict(list)  # names, without their numbers
        for name in set(usable.filter(pl.col("series").is_null())["model"]):
            self._numbered[_LONG_NUMBER.sub("*", name)].append(name)
        # An id may name even a sample that a fuller result stands in for.
        for stored in Result.from_frame(usable.filter(pl.col("evaluation_id").is_in(names))):
            self._by_name[stored.evaluation_id] = [stored]
        is_related = pl.coalesce("series", "model").is_in(series) | pl.col("model").is_in(names)
        for stored in Result.from_frame(fullest(usable).filter(is_related)):
            self._by_series[stored.run].append(stored)
            self._by_name[stored.model].append(stored)
            if stored.revision:
                self._by_weights[stored.revision].append(stored)
        self._samples: dict[str, list[Result]] = defaultdict(list)  # by the full result's id
        for stored in Result.from_frame(usable.filter(is_related).drop_nulls("sample_of")):
            self._samples[stored.whole_id].append(stored)

    def baseline(self, name: str, result: Result) -> Result | None:
        """Of the weights that now have this name, returns the one scored most like `result`."""
        named = _most_alike([one for one in self._by_name[name] if _may_pair(one, result)], result)
        current = [other for other in reversed(named) if other.revision == named[-1].revision]

        def likeness(other: Result) -> tuple[bool, ...]:
            return (
                not other.outdated,
                other.dtype == result.dtype,
                _rounding(other) == _rounding(result),
                other.engine == result.engine,
            )

        return max(current, key=likeness, default=None)

    def replaced_by(self, result: Result) -> list[Result]:
        """Returns the results of the weights that had its name before."""
        return [
            other
            for other in self._series(result).get(result.model, [])
            if other.listed_at < result.listed_at
            and (other.model, other.whole_id) not in self._in_job
            and (other.revision != result.revision or _are_cut_alike(other, result))
        ]

    def twins_of(self, result: Result) -> list[Result]:
        """Returns those that it replaced with the same numbers, as after an edit to a comment."""
        return [
            other
            for other in self.replaced_by(result)
            if _are_cut_alike(other, result) and math.isclose(other.nll, result.nll, rel_tol=1e-6)
        ]

    def renewed_at(self, result: Result) -> datetime:
        """Returns when another model last had its name. Earlier findings are news again."""
        twins = self.twins_of(result)
        own = {one.revision for one in [result, *twins]}
        others = [other for other in self.replaced_by(result) if other not in twins]
        others += [
            other
            for other in self._all_before(result)
            if other.model == result.model
            and other.revision not in own
            and are_of_one_corpus(other, result)
        ]
        return max((other.listed_at for other in others), default=_NEVER)

    def before(self, result: Result, more: Sequence[Result] = ()) -> list[Result]:
        """Returns those that come before it in its series, and `more`, with the nearest last."""
        position = self._position(result)
        earlier = [other for other in self._others(result) if self._position(other) < position]
        return sorted([*earlier, *more], key=self._position) + self.replaced_by(result)

    def after(self, result: Result) -> Result | None:
        """Returns the next step's result, if that step is not in the job."""
        if result.step is None:
            return None
        later = [other for other in self._others(result) if (other.step or 0) > result.step]
        following = min(later, key=self._position, default=None)
        return None if following and following.model in self._order_in_job else following

    def only_on_other_corpora(self, result: Result) -> list[Result]:
        """Returns earlier steps that lack its corpus. They may have it under another name."""
        known = {other.model for other in self.before(result)}
        return [
            other
            for other in self._all_before(result)
            if other.model not in known
            and other.corpus not in self._corpora
            and other.revision != result.revision
            and not _obstacles_in_series(other, result)
        ]

    def why_passed_over(self, previous: Result, result: Result) -> str | None:
        """Says why a step between the two, on its corpus, cannot be compared with it."""
        own = self._by_weights[result.revision]
        paired = self._series(result)
        for other in reversed(self._all_before(result)):
            if (
                self._position(other) > self._position(previous)
                and other.model not in paired
                and are_of_one_corpus(other, result)
                # Where it has that step's settings too, the comparison is made under those.
                and all(_obstacles_in_series(other, one) for one in [result, *own])
            ):
                return _how_they_differ(other, result)
        return None

    def why_none_before(self, result: Result) -> str | None:
        """Says what keeps it from the earlier results of its series, unless there are none."""
        for series in self._stepped if result.step is None else ():
            if series == result.series or fnmatchcase(result.model, series):  # as checkpoint-final
                return f"It has no step in the series {series}. Give it that 'series' and a 'step'."
        earlier = self._all_before(result)
        if not earlier:
            return (
                None
                if result.series or result.engine == SERVER
                else self._why_in_no_series(result.model)
            )
        other = max(reversed(earlier), key=lambda one: are_of_one_corpus(one, result))
        if _obstacles_in_series(other, result) and are_of_one_corpus(other, result):
            return _how_they_differ(other, result)
        return f"{other.model} was not scored on this text with these settings."

    def _why_in_no_series(self, name: str) -> str | None:
        """Names such as gpt-1000 and gpt-2000 may be steps, and may as well be sizes or dates."""
        alike = self._numbered[_LONG_NUMBER.sub("*", name)]
        first = min(alike, key=lambda one: (len(one), one), default=name)
        if first == name:
            return None
        return f"It is in no series. If it is a later checkpoint of {first}, give both as a glob."

    def on_other_text(self, result: Result) -> list[Result]:
        """Returns its weights' results, scored alike, on what may be versions of its corpus."""
        return [
            other
            for other in self._by_weights[result.revision]
            if other.corpus_fingerprint != result.corpus_fingerprint
            and (other.corpus == result.corpus or other.corpus not in self._corpora)
            and (other.windowing, scorer_of(other)) == (result.windowing, scorer_of(result))
        ]

    def samples_of(self, result: Result) -> list[Result]:
        """Returns the other results that scored a sample of its text."""
        samples = self._samples[result.whole_id]
        return [other for other in samples if other.evaluation_id != result.evaluation_id]

    def is_newest(self, result: Result) -> bool:
        position = self._position(result)
        return all(self._position(other) <= position for other in self._others(result))

    def _all_before(self, result: Result) -> list[Result]:
        """Returns the earlier results of its series, whatever their text and settings."""
        position = self._position(result)

        def is_earlier(other: Result) -> bool:
            if other.model != result.model:
                return _have_like_steps(other, result) and self._position(other) < position
            is_current = (other.model, other.whole_id) in self._in_job
            is_older = other.revision != result.revision and other.listed_at < result.listed_at
            return is_older and not is_current

        return sorted(filter(is_earlier, self._by_series[result.run]), key=self._position)

    def _series(self, result: Result) -> _ByModel:
        """Returns the results of its series that it may be paired with, in their order."""
        text = result.corpus, result.corpus_source, result.corpus_fingerprint
        strides = default_strides(*(getattr(result, name) for name in STRIDE_COLUMNS))
        windows = result.windowing, frozenset(strides), result.full_context_share == 0
        numerics = result.dtype, _rounding(result)
        key = result.run, result.step is None, numerics, result.outdated, text, windows
        if key not in self._pairable:
            by_model = defaultdict(list)
            for other in self._by_series[result.run]:
                is_related = _have_like_steps(other, result) and are_of_one_corpus(other, result)
                if is_related and not _obstacles_in_series(other, result):
                    by_model[other.model].append(other)
            self._pairable[key] = {name: _most_alike(own, result) for name, own in by_model.items()}
        return self._pairable[key]

    def _others(self, result: Result) -> list[Result]:
        """Returns the latest result of every other name in its series."""
        by_model = self._series(result)
        return [listed[-1] for model, listed in by_model.items() if model != result.model]

    def _position(self, result: Result) -> tuple[int, float]:
        """Orders by step. Without steps the job gives the order, after models that have left it."""
        if result.step is not None:
            return result.step, 0
        if result.model in self._order_in_job:
            return 1, self._order_in_job[result.model]
        return 0, result.listed_at.timestamp()


def why_outdated_apart(other: Result, result: Result) -> str | None:
    """A fix may have changed the prompts or the model's loading, which would pass for damage."""
    if other.outdated == result.outdated:
        return None
    old = other if other.outdated else result
    return f"The result of {old.model} is outdated: {old.outdated}. Run its job again."


def _how_they_differ(other: Result, result: Result) -> str:
    outdated = why_outdated_apart(other, result)
    if outdated:
        return outdated
    obstacles = "; ".join(_obstacles_in_series(other, result))
    return f"{other.model} and {result.model} differ in {obstacles}."


def _have_like_steps(other: Result, result: Result) -> bool:
    """One without a step, such as checkpoint-final, has no place among those that have one."""
    return (other.step is None) == (result.step is None)


def _are_cut_alike(other: Result, result: Result) -> bool:
    has_same_text = other.corpus_fingerprint == result.corpus_fingerprint
    return has_same_text and other.windowing == result.windowing


def _may_pair(other: Result, result: Result) -> bool:
    return are_of_one_corpus(other, result) and not unlike_settings(other, result)


def _obstacles_in_series(other: Result, result: Result) -> list[str]:
    obstacles = unlike_settings(other, result) + differences(other, result, ("dtype", "outdated"))
    if _rounding(other) != _rounding(result):
        obstacles.append(f"{_rounding(other)} against {_rounding(result)}")
    return obstacles


def _rounding(result: Result) -> str:
    """Names what, like a dtype, changes the loss of the same weights by more than a trace."""
    engine = catalog.of_result(result.engine)
    kernels = f"{engine.title}'s kernels" if engine.keeps_file_types else "plain kernels"
    cache = engine.cache_name(json.loads(result.engine_options or "{}")) or "the default"
    return f"{kernels} with {cache} cache"


def _most_alike(listed: list[Result], result: Result) -> list[Result]:
    """Keeps, of each set of weights, the results that were scored most like `result`."""
    best: dict[str, tuple[bool, ...]] = {}
    for other in listed:
        best[other.revision] = max(best.get(other.revision, ()), _likeness(other, result))
    return [other for other in listed if _likeness(other, result) == best[other.revision]]


def _likeness(other: Result, result: Result) -> tuple[bool, ...]:
    return (
        other.windowing == result.windowing,
        other.corpus_fingerprint == result.corpus_fingerprint,
        selection_of(other) == selection_of(result),
        other.corpus_source == result.corpus_source,
        other.corpus == result.corpus,
    )
