"""What a reader should know before trusting a result."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

FEW_DOCUMENTS = 0.25


def warnings_about(results: Iterable[Mapping[str, Any]]) -> list[str]:
    """Each once, however many models it is true of."""
    found = (
        f"Warning: {row['corpus']} ({row['protocol']}): {warning}"
        for row in results
        for warning in _warnings(row)
    )
    return list(dict.fromkeys(found))


def _warnings(row: Mapping[str, Any]) -> Iterator[str]:
    if row["full_context_share"] < FEW_DOCUMENTS:
        yield (
            f"few documents ({row['full_context_share']:.0%}) are long enough to fill the context "
            f"of {row['context']} tokens, so the result says little about that context."
        )
    if row["documents_broken"]:
        yield f"{row['documents_broken']:,} broken record(s) were skipped."
    if "exclude_ids" in row["corpus_options"] and not row["documents_excluded"]:
        yield "none of the ids to leave out is in it. Check them against the id field."
    if row["nll_se"] is None:
        yield "there is too little text for an interval."
