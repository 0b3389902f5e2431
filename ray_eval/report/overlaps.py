"""Reports what `overlap` found, and results with and without those documents."""

from collections.abc import Iterator, Sequence

import polars as pl

from ray_eval.analysis.held_out import HeldOut
from ray_eval.report.blocks import Block, Heading, Remark, quote, table
from ray_eval.report.formats import count, interval, number
from ray_eval.report.labels import marked
from ray_eval.store.store import Store

_MOST_LISTED = 10


def overlap_report(overlaps: pl.DataFrame) -> Iterator[Block]:
    if overlaps.is_empty():
        yield Remark("The corpus has no text.")
        return
    flagged = overlaps.filter("is_flagged")
    corpus = overlaps["corpus"][0]
    yield Heading(f"{corpus}: {len(flagged):,} of {len(overlaps):,} documents flagged")
    words = overlaps["words"]
    shared = float((overlaps["share"] * words).sum()) / float(words.sum() or 1)
    length = overlaps["ngram"][0]
    yield Remark(f"{shared:.2%} of its words lie in runs of {length} that the training text has.")
    repeats = overlaps["duplicate_of"].count()
    if repeats:
        yield Remark(f"Documents that repeat an earlier one: {repeats:,}.")
    too_short = overlaps["share"].null_count()
    if too_short:
        yield Remark(f"Too short to look for: {too_short:,}. A lower --ngram takes in more.")

    worst = flagged.sort("share", descending=True, nulls_last=True, maintain_order=True)
    rows = [
        [
            row["document_id"],
            row["duplicate_of"] or "",
            count(row["words"]),
            number(row["share"], 3),
        ]
        for row in worst.head(_MOST_LISTED).to_dicts()
    ]
    if len(worst) > _MOST_LISTED:
        rows.append([f"and {len(worst) - _MOST_LISTED:,} more"])
    if rows:
        yield table(["document", "repeats", "words", "share"], rows, names=2, folding=(0, 1))


def held_out_report(held_out: Sequence[HeldOut]) -> Iterator[Block]:
    tables: dict[str, list[list[str]]] = {}
    for one in held_out:
        result = one.result
        rows = tables.setdefault(f"{result.corpus} · {result.protocol_label}", [])
        every = f"all {result.documents:,}"
        rows.append([marked(result), every, *interval(result.ppl, 2), *interval(result.bpb, 4)])
        clean = "clean" if one.clean_documents is None else f"clean {one.clean_documents:,}"
        rows.append(["", clean, *interval(one.clean_ppl, 2), *interval(one.clean_bpb, 4)])
    headers = "model", "documents", "perplexity", "95% interval", "bits/byte", "95% interval"
    for title, rows in tables.items():
        yield Heading(f"With and without the flagged documents: {title}")
        yield table(headers, rows, names=2)
    if any(one.clean_documents is None for one in held_out):
        yield Remark("hf, gptq and llama-cpp join the documents, so none can be taken out.")


def other_checks_report(overlaps: pl.DataFrame, store: Store) -> Iterator[Block]:
    """Names the earlier checks of the same text, since they leave documents out too."""
    if overlaps.is_empty():
        return
    for key in store.keys("overlaps"):
        if key == overlaps["overlap_id"][0] or not key.startswith(overlaps["text_fingerprint"][0]):
            continue
        rows = store.read_table("overlaps", key, ["train", "is_flagged"])
        flagged = rows["is_flagged"].sum()
        if flagged:
            yield Remark(
                f"An earlier check against {quote(rows['train'][0])} leaves out {flagged:,}. To "
                f"withdraw it, delete {store.table_folder('overlaps', key)}."
            )
