"""What a reader should know before trusting a result."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ray_eval.stats.withholding import is_withheld
from ray_eval.store.store import is_task

FEW_DOCUMENTS = 0.25
FAR_WORSE = 10  # times the perplexity of a uniform guess

_OTHER_CAUSES = "another model's tokenizer among its files, damaged weights, or too narrow a dtype"


def warnings_about(results: Iterable[Mapping[str, Any]]) -> list[str]:
    """Each once, however many models it is true of."""
    found = (
        f"Warning: {row['corpus']} ({row['protocol']}): {warning}"
        for row in results
        for warning in _warnings(row)
    )
    return list(dict.fromkeys(found))


def doubts_about(row: Mapping[str, Any]) -> Iterator[str]:
    """What speaks against one model's figures."""
    if row["withdrawn"]:
        yield f"this result is withdrawn, since {row['withdrawn']}."
    if lost := row["bytes_lost"]:
        fate = "are left out" if is_withheld(row) else "flatter it"
        yield (
            f"its tokenizer drops or does not know {lost:,} bytes of the text, so measures by the "
            f"byte, character and word {fate}."
        )
    if changed := row["bytes_changed"]:
        yield f"its tokenizer's normalizer changes {changed:,} bytes before the model sees them."
    if (size := row["vocabulary"]) and row["nll"] / row["tokens"] > math.log(FAR_WORSE * size):
        is_foreign = row["tokenizer"] != row["model_source"]
        cause = f"that {row['tokenizer']} is not its tokenizer" if is_foreign else _OTHER_CAUSES
        yield f"it does far worse than guessing among {size:,} tokens. The likely cause is {cause}."


def _warnings(row: Mapping[str, Any]) -> Iterator[str]:
    if count := row["questions_truncated"]:
        yield f"{count:,} question(s) are cut at the front, to a context of {row['context']}."
    if row["full_context_share"] < FEW_DOCUMENTS and not is_task(row):
        yield (
            f"few documents ({row['full_context_share']:.0%}) are long enough to fill the context "
            f"of {row['context']} tokens, so the result says little about that context."
        )
    if row["documents_broken"]:
        yield f"{row['documents_broken']:,} broken record(s) were skipped."
    if "exclude_ids" in row["corpus_options"] and not row["documents_excluded"]:
        yield "none of the ids to leave out is in it. Check them against the id field."
    yield from (f"{row['model']}: {doubt}" for doubt in doubts_about(row))
    if row["nll_se"] is None:
        yield "there is too little text for an interval."
