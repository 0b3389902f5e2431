"""Finds the pairs of stored results that two names stand for."""

import polars as pl

from ray_eval.analysis.pairable import (
    READING,
    WINDOWS,
    are_of_one_corpus,
    differences,
    unlike_settings,
)
from ray_eval.core.errors import InputError, suggest
from ray_eval.spec.engine_options import SERVER
from ray_eval.store.identity import selection_of, slot_of
from ray_eval.store.records import Result, ViewedResult
from ray_eval.store.views import fullest, latest

_Pair = tuple[ViewedResult, ViewedResult]


def named_pairs(a: str, b: str, stored: pl.DataFrame) -> list[_Pair]:
    """Each name is a model's, or the start of an evaluation's id. `stored` has the oldest first."""
    references = results_named(a, stored)
    candidates = results_named(b, stored)
    if a == b and len(references) > 1:
        raise _ambiguous(references)
    return _match(references, candidates)


def runs_named(name: str, stored: pl.DataFrame) -> tuple[str, pl.DataFrame] | None:
    """Returns the whole name and the rows of a recipe or else a series, unless a model is meant.

    The name may be just some of its folders.
    """
    if not name or name in stored["model"]:
        return None
    known = {column: _names_in(stored, column) for column in ("recipe", "series")}
    for column, names in known.items():
        if name in names:
            return name, stored.filter(pl.col(column) == name)
    for column, names in known.items():
        found = sorted(one for one in names if f"/{name.strip('/')}/" in f"/{one}/")
        if len(found) > 1:
            raise InputError(f"Several runs match {name!r}. Give one of: {', '.join(found)}.")
        if found:
            return found[0], stored.filter(pl.col(column) == found[0])
    return None


def _names_in(stored: pl.DataFrame, column: str) -> set[str]:
    """Leaves out those that are only a model's own name, and abandoned steps."""
    return set(stored.drop_nulls("recipe").filter(pl.col(column) != pl.col("model"))[column])


def results_named(name: str, stored: pl.DataFrame) -> list[ViewedResult]:
    """Returns the results of the model with this name, or else the one whose id begins so."""
    rows = fullest(stored.filter(model=name))
    if (rows["engine"] == SERVER).any():  # It has a result for every night, and means the last.
        rows = latest(stored.filter(model=name))
    is_id = rows.is_empty()
    if is_id and name:
        rows = stored.filter(pl.col("evaluation_id").str.starts_with(name))
    if rows.is_empty():
        known = {*stored["model"], *_names_in(stored, "recipe")}
        cure = suggest(name, known) if known else "It is empty."
        raise InputError(
            f"The store has no evaluation or model {name!r}, and no such recipe. {cure}"
        )
    by_id = {result.evaluation_id: result for result in ViewedResult.from_frame(rows)}
    results = list(by_id.values())
    if is_id and len(results) > 1:
        raise _ambiguous(results)
    return results


def _match(references: list[ViewedResult], candidates: list[ViewedResult]) -> list[_Pair]:
    """Pairs the results that can be compared. Raises if none can, or if one has two partners."""
    every = [(a, b) for a in references for b in candidates]
    if len(every) > 1:  # two results may share documents whatever their corpora are called
        every = [(a, b) for a, b in every if are_of_one_corpus(a, b)]
    if not every:
        raise InputError(
            f"{references[0].model} and {candidates[0].model} have no corpus in common. Score both "
            "in one job."
        )
    pairs = _most_alike([(a, b) for a, b in every if not _obstacles(a, b)])
    if not pairs:
        a, b = min(every, key=lambda pair: len(_obstacles(*pair)))
        cure = "Score both in one job"
        if a.context != b.context:
            cure += f", with --context {min(a.context, b.context)}"
        obstacles = "; ".join(_obstacles(a, b))
        raise InputError(f"{a.model} and {b.model} differ in settings: {obstacles}. {cure}.")

    pairs = _prefer_one_reading(_prefer_current(pairs))
    partners = [[b for a, b in pairs if a is reference] for reference in references]
    partners += [[a for a, b in pairs if b is candidate] for candidate in candidates]
    for results in partners:
        if len(results) > 1:
            raise _ambiguous(results)
    return pairs


def _most_alike(pairs: list[_Pair]) -> list[_Pair]:
    """Keeps, for each corpus, the pairs with equal text and equal windows, where it has any.

    Failing equal text, each side has the text that it was last scored on.
    """

    def likeness(pair: _Pair) -> tuple[bool, bool, bool]:
        a, b = pair
        has_same_text = a.corpus_fingerprint == b.corpus_fingerprint
        return has_same_text, selection_of(a) == selection_of(b), not differences(a, b, WINDOWS)

    # A corpus may go by another name on each side, so a pair must be the best under both.
    best: dict[tuple[int, str], tuple[bool, bool, bool]] = {}
    last: dict[tuple[int, str], str] = {}
    for pair in pairs:
        for side, result in enumerate(pair):
            key = side, result.corpus
            if key not in best or likeness(pair) >= best[key]:
                best[key] = likeness(pair)
                last[key] = result.corpus_fingerprint

    def is_kept(pair: _Pair) -> bool:
        sides = [((side, result.corpus), result) for side, result in enumerate(pair)]
        is_last = all(last[key] == result.corpus_fingerprint for key, result in sides)
        is_best = all(best[key] == likeness(pair) for key, _ in sides)
        return is_best and (likeness(pair)[0] or is_last)

    return list(filter(is_kept, pairs))


def _prefer_current(pairs: list[_Pair]) -> list[_Pair]:
    """Keeps, for each corpus and protocol, the pairs that have the fewest outdated results."""

    def outdated(pair: _Pair) -> int:
        return sum(result.outdated is not None for result in pair)

    groups: dict[object, list[_Pair]] = {}
    for a, b in pairs:
        groups.setdefault((a.corpus, a.windowing, b.corpus, b.windowing), []).append((a, b))
    kept = []
    for group in groups.values():
        fewest = min(map(outdated, group))
        kept += [pair for pair in group if outdated(pair) == fewest]
    return kept


def _prefer_one_reading(pairs: list[_Pair]) -> list[_Pair]:
    """Chooses among pairs that differ only in their tokenizers, as after a gate that lent one.

    It prefers one tokenizer on both sides, and then each model's own.
    """

    def merit(pair: _Pair) -> tuple[bool, int]:
        a, b = pair
        own = sum(one.tokenizer == one.model_source for one in pair)
        return a.tokenizer_fingerprint == b.tokenizer_fingerprint, own

    def others(pair: _Pair) -> object:
        return tuple((slot_of(one), one.revision, one.corpus_fingerprint) for one in pair)

    best: dict[object, tuple[bool, int]] = {}
    for pair in pairs:
        best[others(pair)] = max(best.get(others(pair), (False, 0)), merit(pair))
    return [pair for pair in pairs if merit(pair) == best[others(pair)]]


def _obstacles(a: Result, b: Result) -> list[str]:
    """Describes the differences that forbid a comparison."""
    if (a.revision, a.quantization) == (b.revision, b.quantization):
        return differences(a, b, READING)  # one model may be compared under two protocols
    return unlike_settings(a, b)


def _ambiguous(results: list[ViewedResult]) -> InputError:
    lines = ["Several evaluations match. Give the id of one:"]
    for one in results:
        words = [one.model, one.corpus, one.protocol, one.context, one.stride]
        words += [one.engine, one.dtype, one.engine_options]
        if one.tokenizer != one.model_source:
            words.append(f"tokenizer {one.tokenizer}")
        if one.outdated:
            words.append("(outdated)")
        settings = " ".join(str(word) for word in words if word not in (None, "{}"))
        lines.append(f"  {one.evaluation_id}  {one.created_at:%Y-%m-%d %H:%M}  {settings}")
    return InputError("\n".join(lines))
