"""What `overlap` found, and results with and without those documents."""

from collections.abc import Iterator

import polars as pl

from ray_eval.report.blocks import Block, Grid, Heading, Remark, interval, number
from ray_eval.store.store import Store
from ray_eval.store.views import cut_of, marked

_MOST_LISTED = 10


def overlap_report(found: pl.DataFrame) -> Iterator[Block]:
    if found.is_empty():
        yield Remark("The corpus has no text.")
        return
    flagged, length = found.filter("is_flagged"), found["ngram"][0]
    yield Heading(f"{found['corpus'][0]}: {len(flagged):,} of {len(found):,} documents flagged")
    shared = float((found["share"] * found["words"]).sum()) / float(found["words"].sum() or 1)
    yield Remark(f"{shared:.2%} of its words lie in runs of {length} that the training text has.")
    if repeats := found["duplicate_of"].count():
        yield Remark(f"Documents that repeat an earlier one: {repeats:,}.")
    if short := found["share"].null_count():
        yield Remark(f"Too short to look for: {short:,}. A lower --ngram takes in more.")
    worst = flagged.sort("share", descending=True, nulls_last=True, maintain_order=True)
    cells = [
        [r["document_id"], r["duplicate_of"] or "", f"{r['words']:,}", number(r["share"], 3)]
        for r in worst.head(_MOST_LISTED).to_dicts()
    ]
    if cells:
        more = [[f"and {len(worst) - len(cells):,} more"]] if len(worst) > len(cells) else []
        yield Grid(["document", "repeats", "words", "share"], cells + more, left=2, folding=(0, 1))


def held_out_report(results: pl.DataFrame) -> Iterator[Block]:
    groups: dict[str, list[list[str]]] = {}
    for row in results.to_dicts():
        cells = groups.setdefault(f"{row['corpus']} · {cut_of(row)}", [])
        for name, kind, of in (marked(row["model"], row), "all", ""), ("", "clean", "clean_"):
            count = row[f"{of}documents"]
            measures = *interval(row, f"{of}ppl", 2), *interval(row, f"{of}bpb", 4)
            cells.append([name, kind if count is None else f"{kind} {count:,}", *measures])
    for title, cells in groups.items():
        yield Heading(f"With and without the flagged documents: {title}")
        headers = "perplexity", "95% interval", "bits/byte", "95% interval"
        yield Grid(["model", "documents", *headers], cells, left=2)
    if results["clean_documents"].null_count():
        yield Remark("hf, gptq and llama-cpp join the documents, so none can be taken out.")


def other_checks_report(found: pl.DataFrame, store: Store) -> Iterator[Block]:
    """They leave documents out too, which would be a riddle if they went unnamed."""
    for own, text in found.select("overlap_id", "text_fingerprint").head(1).rows():
        for key in (k for k in store.keys("overlaps") if k.startswith(text) and k != own):
            rows = store.read_table("overlaps", key, ["train", "is_flagged"])
            if count := rows["is_flagged"].sum():
                yield Remark(
                    f"An earlier check against {rows['train'][0]} leaves out {count:,}. To "
                    f"withdraw it, delete {store.table_folder('overlaps', key)}."
                )
