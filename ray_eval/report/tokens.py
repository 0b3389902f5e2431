"""Shows the tokens and passages in which two models differ most."""

import re
import unicodedata
from collections.abc import Iterator

import polars as pl

from ray_eval.analysis.passages import Passage, gains
from ray_eval.core.errors import visible
from ray_eval.report import cells
from ray_eval.report.blocks import Block, Cell, Table, table
from ray_eval.report.formats import number, small
from ray_eval.store.columns import Row
from ray_eval.store.records import Comparison
from ray_eval.store.store import Store

_WORST_TOKENS = 5
_CHARACTERS_BEFORE = 32
_CHARACTER = re.compile(r"\\x[0-9a-f]{2}|.", re.DOTALL)  # or a byte's escape, which is not cut
_PASSAGES_EACH_WAY = 3
_PASSAGE_BYTES = 48


def bracketed(token: str | None) -> str:
    return f"⟦{kept_apart(visible(token or ''))}⟧"


def in_context(token: Row) -> str:
    """Writes a token after the end of its `text_before`."""
    characters = _CHARACTER.findall(token["text_before"])
    return kept_apart("".join(characters[-_CHARACTERS_BEFORE:])) + bracketed(token["token"])


def kept_apart(text: str) -> str:
    """Ends right-to-left text with a mark, or it would draw in the brackets and digits after it."""
    is_right_to_left = any(unicodedata.bidirectional(one) in ("R", "AL", "AN") for one in text)
    return f"{text}\N{LEFT-TO-RIGHT MARK}" if is_right_to_left else text


def worst_tokens_table(tokens: pl.DataFrame) -> Table:
    """Shows the first rows of `worst_tokens`."""
    rows = []
    for token in tokens.filter(pl.col("kld") > 0).head(_WORST_TOKENS).to_dicts():
        texts = [
            in_context(token),
            f"{bracketed(token['reference_top_token'])} {token['reference_confidence']:.0%}",
            bracketed(token["top_token"]),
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
        text = "passage that moved most, its main piece in ⟦⟧"
        headers = "document", text if passages[0].is_by_token else "it begins", "bits", "now"
        yield table(headers, map(_gain, passages), names=2, folding=(0, 1))


def _gain(passage: Passage) -> list[str]:
    before, now = passage.bits
    text = _around_main(passage) if passage.is_by_token else kept_apart(passage.pieces[0].text)
    return [passage.document_id, text, number(before, 1), number(now, 1)]


def _around_main(passage: Passage) -> str:
    """The main piece is the one that moves furthest in the direction of the whole passage."""
    before, now = passage.bits
    main = max(passage.pieces, key=lambda one: (one.bits[1] - one.bits[0]) * (now - before))
    place = passage.pieces.index(main)
    sides = passage.pieces[:place], passage.pieces[place + 1 :]
    left, right = (kept_apart("".join(one.text for one in side)) for side in sides)
    return left + bracketed(main.text) + right
