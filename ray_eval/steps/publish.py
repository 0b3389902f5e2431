"""Lists finished evaluations in `results`, under the names that this job gives them."""

import polars as pl

from ray_eval.steps.evaluation import Evaluation
from ray_eval.store import views
from ray_eval.store.index import indexed_results, with_results
from ray_eval.store.records import Result
from ray_eval.store.store import Store


def publish(
    finished: list[Evaluation], store: Store, known: pl.DataFrame | None = None
) -> tuple[list[Result], pl.DataFrame]:
    """Returns their results, and the store's index with those in it, or else the `known` rows.

    The views take the last listing for the current one. So a name that has gone back to earlier
    weights, or to an earlier text, is listed again.
    """
    results = store.each(lambda one: store.list_under(one.id, one.names()), finished)
    if known is not None:
        return results, with_results(known, results, store)
    index = indexed_results(store)
    slots = _slots_of_other_results(results, index)
    corpora = _corpora_with_other_text(results, index)

    is_index_stale = False
    for number, result in enumerate(results):
        if result.slot in slots or result.corpus in corpora:
            results[number] = store.list_again(result)
            is_index_stale = True
    return results, indexed_results(store) if is_index_stale else index


def _slots_of_other_results(results: list[Result], index: pl.DataFrame) -> set[object]:
    in_job = {(result.slot, result.whole_id) for result in results}
    named = index.filter(pl.col("model").is_in([result.model for result in results]))
    latest = views.latest(named)
    slots = latest.select(views.SLOT).rows()
    ids = latest.select(views.WHOLE_ID).to_series()
    return {slot for slot, key in zip(slots, ids, strict=True) if (slot, key) not in in_job}


def _corpora_with_other_text(results: list[Result], index: pl.DataFrame) -> set[str]:
    in_job = {(result.corpus, result.text_fingerprint) for result in results}
    current = index.filter(~pl.col("is_earlier_text")).select("corpus", "text_fingerprint").unique()
    return {corpus for corpus, text in current.rows() if (corpus, text) not in in_job}
