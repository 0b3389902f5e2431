"""Lists finished evaluations in `results`, under the names that this job gives them."""

from dataclasses import replace

import polars as pl

from ray_eval.models.patterns import place_of_series, read_step
from ray_eval.steps.evaluation import Evaluation
from ray_eval.store import views
from ray_eval.store.index import indexed_results, with_results
from ray_eval.store.origins import write_corpus_files
from ray_eval.store.records import Result
from ray_eval.store.store import Store

_Listing = tuple[str, str, str]


def publish(
    finished: list[Evaluation], store: Store, known: pl.DataFrame | None = None
) -> tuple[list[Result], pl.DataFrame]:
    """Returns their results, and the store's index with those in it, or else the `known` rows.

    The views take the last listing for the current one. So a name that has gone back to earlier
    weights, or to an earlier text, is listed again.
    """
    corpora = {(one.corpus.fingerprint, one.corpus.name): one.corpus for one in finished}
    store.each(lambda corpus: write_corpus_files(store, corpus), corpora.values())
    results = store.each(lambda one: _list(one, store), finished)
    if known is not None:
        return results, with_results(known, results, store)
    index = indexed_results(store)
    displaced = _displaced(results, index)
    for number, (result, evaluation) in enumerate(zip(results, finished, strict=True)):
        if _listing(result) in displaced:
            source = evaluation.names()["corpus_source"]  # it may have been scored from a copy
            results[number] = store.list_again(replace(result, corpus_source=source))
    joining = _checkpoints_without_series(results, index)
    store.each(store.relabel, joining)
    respelled = _in_first_spelling(results, index)
    store.each(store.relabel, respelled.values())
    results = [respelled.get(number, result) for number, result in enumerate(results)]
    if displaced or joining or respelled:
        index = indexed_results(store)
    moved = _in_another_recipe(finished, results, index)
    store.each(store.relabel, moved)
    return results, indexed_results(store) if moved else index


def _list(evaluation: Evaluation, store: Store) -> Result:
    """A series that is only read from a listed name gives way to one that another job gave."""
    checkpoint = evaluation.checkpoint
    given = checkpoint.given
    names = evaluation.names()
    if not checkpoint.is_match and (given.step, given.series) == read_step(checkpoint.name):
        names |= {"series": None, "step": None}
    listed = store.list_under(evaluation.id, names)
    result = listed
    if given.series and not result.series:
        result = replace(result, series=given.series, step=given.step)
    if given.recipe:
        result = replace(result, recipe=given.recipe)
    if evaluation.is_default_context:
        result = replace(result, is_default_context=True)
    return result if result == listed else store.relabel(result)


def _displaced(results: list[Result], index: pl.DataFrame) -> set[_Listing]:
    """Finds the job's results that the views take for replaced, or for being on earlier text."""
    named = index.filter(pl.col("model").is_in([result.model for result in results]))
    in_job = set(map(_listing, results))
    own = named.filter(pl.Series([one in in_job for one in _listings(named)], dtype=pl.Boolean))
    current = views.latest(named).filter(~pl.col("is_earlier_text"))
    return set(_listings(views.latest(own))) - set(_listings(current))


def _checkpoints_without_series(results: list[Result], index: pl.DataFrame) -> list[Result]:
    """Returns, with their labels, stored checkpoints of the job's series that were given none."""
    series = {result.series for result in results} - {None}
    if not series:
        return []
    unlabelled = index.filter(pl.col("series").is_null())
    names = [name for name in set(unlabelled["model"]) if read_step(name)[1] in series]
    labelled = []
    for result in Result.from_frame(unlabelled.filter(pl.col("model").is_in(names))):
        step, own_series = read_step(result.model)
        step = step if result.step is None else result.step
        labelled.append(replace(result, series=own_series, step=step))
    return labelled


def _in_first_spelling(results: list[Result], index: pl.DataFrame) -> dict[int, Result]:
    """Returns, by their number, those whose series the store knows by another form of its path."""
    first: dict[str | None, str] = {}
    stored = index.filter(pl.col("series").str.contains("*", literal=True))
    for series, source in (
        stored.select("series", "model_source").unique(maintain_order=True).rows()
    ):
        first.setdefault(place_of_series(series, source), series)
    respelled = {}
    for number, result in enumerate(results):
        place = place_of_series(result.series or "", result.model_source)
        if place and first.get(place, result.series) != result.series:
            respelled[number] = replace(result, series=first[place])
    return respelled


def _in_another_recipe(
    finished: list[Evaluation], results: list[Result], index: pl.DataFrame
) -> list[Result]:
    """Returns, with the recipe that the job gives their run, its results that have another."""
    given = {
        result.run: result.recipe
        for result, evaluation in zip(results, finished, strict=True)
        if evaluation.checkpoint.given.recipe
    }
    wanted = pl.coalesce("series", "model").replace_strict(
        given, default=None, return_dtype=pl.String
    )
    moved = index.filter(pl.col("recipe") != wanted).with_columns(recipe=wanted)
    return Result.from_frame(moved)


def _listing(result: Result) -> _Listing:
    return result.model, result.corpus, result.whole_id


def _listings(rows: pl.DataFrame) -> list[_Listing]:
    return rows.select("model", "corpus", views.WHOLE_ID).rows()
