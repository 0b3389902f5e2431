"""Finished evaluations are listed in `results` under the names that this job gives them."""

import polars as pl

from ray_eval.steps.evaluation import Evaluation
from ray_eval.store import views
from ray_eval.store.index import indexed_results
from ray_eval.store.store import Row, Store


def publish(finished: list[Evaluation], store: Store) -> tuple[list[Row], pl.DataFrame]:
    """Their rows of `results`, and the index with those in it."""
    results = store.each(lambda e: store.list_under(e.id, e.names()), finished)
    stored, ours = (
        indexed_results(store),
        {(views.slot_of(row), row["sample_of"] or row["evaluation_id"]) for row in results},
    )
    current = views.latest(stored).select(*views.SLOT, whole=views.WHOLE_ID).iter_rows(named=True)
    taken = {
        views.slot_of(row) for row in current if (views.slot_of(row), row["whole"]) not in ours
    }
    texts = {(row["corpus"], row["text_fingerprint"]) for row in results}
    newest = stored.filter(~pl.col("is_earlier_text")).select("corpus", "text_fingerprint").unique()
    changed_back = {corpus for corpus, text in newest.rows() if (corpus, text) not in texts}
    # A name that has gone back to earlier weights, or to an earlier text.
    returned = [
        number
        for number, row in enumerate(results)
        if views.slot_of(row) in taken or row["corpus"] in changed_back
    ]
    for number in returned:
        results[number] = store.list_again(results[number])
    return results, indexed_results(store) if returned else stored
