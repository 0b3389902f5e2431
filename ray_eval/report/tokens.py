"""Shows the tokens and passages in which two models differ most."""

from collections.abc import Iterator

import polars as pl

from ray_eval.analysis.passages import Passage, gains
from ray_eval.core.errors import visible
from ray_eval.report import cells
from ray_eval.report.blocks import (
    Block,
    Cell,
    Table,
    table,
)
from ray_eval.report.formats import (
    number,
    small,
)
from ray_eval.store.records import Comparison
from ray_eval.store.store import Store

_WORST_TOKENS = 5
_CHARACTERS_BEFORE = 32
_PASSAGES_EACH_WAY = 3
_PASSAGE_BYTES = 48


def worst_tokens_table(tokens: pl.DataFrame) -> Table:
    """Shows the first rows of `worst_tokens`."""
    rows = []
    for token in tokens.filter(pl.col("kld") > 0).head(_WORST_TOKENS).to_dicts():
        texts = [
            f"{token['text_before'][-_CHARACTERS_BEFORE:]}⟦{visible(token['token'])}⟧",
            f"⟦{visible(token['reference_top_token'])}⟧ {token['reference_confidence']:.0%}",
            f"⟦{visible(token['top_token'])}⟧",
        ]
        kld = Cell(small(token["kld"]), value=token["kld"])
        code = [cells.name(text, style="code") for text in texts]
        rows.append([cells.name(token["document_id"]), *code, kld])
    headers = "document", "worst tokens, in ⟦⟧", "reference expects", "candidate", "KLD"
    return table(headers, rows, names=4, folding=(0, 1, 2, 3))


def gains_report(comparison: Comparison, store: Store) -> Iterator[Block]:
    reference = store.result(comparison.reference_id)
    candidate = store.result(comparison.evaluation_id)
    if not reference or not candidate:
        return
    passages = gains(reference, candidate, _PASSAGES_EACH_WAY, _PASSAGE_BYTES, store)
    if passages:
        headers = "document", "passage that moved most, its main piece in ⟦⟧", "bits", "now"
        yield table(headers, map(_gain, passages), names=2, folding=(0, 1))


def _gain(passage: Passage) -> list[str]:
    before, now = passage.bits
    # The main piece is the one that moves furthest in the direction of the whole passage.
    main = max(passage.pieces, key=lambda one: (one.bits[1] - one.bits[0]) * (now - before))
    texts = [f"⟦{visible(one.text)}⟧" if one is main else one.text for one in passage.pieces]
    return [passage.document_id, "".join(texts), number(before, 1), number(now, 1)]
