"""Takes a result from one store to another."""

from ray_eval.store import layout
from ray_eval.store.replacing import replacing
from ray_eval.store.schemas import TABLES
from ray_eval.store.store import Store


def copy_result(source: Store, target: Store, evaluation_id: str) -> None:
    """Its row comes last."""
    row = source.result(evaluation_id)
    assert row
    if not target.holds(tokenizer := layout.tokenizer(row["tokenizer_fingerprint"])):
        target.write(tokenizer, source.read(tokenizer) or b"")
    with replacing(target, "results", evaluation_id, ()) as store:
        for folder in (layout.table(name, evaluation_id) for name in TABLES if name != "results"):
            for file in (layout.inside(folder, name) for name in source.sizes(folder)):
                store.write(file, source.read(file) or b"")
        store.write_result(row)
