"""Lists the documents of a tokenized corpus, and makes a part of some of them."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.corpus.encoded import Narrow
from ray_eval.corpus.shards import are_full, tokens_fed, windows_of
from ray_eval.corpus.tokens import Outline, Part, TokenizedCorpus, Tokens
from ray_eval.spec.windows import Ints, Windowing


def inventory_of(
    corpus: TokenizedCorpus, part: int, table: pa.Table, windowing: Windowing
) -> pl.DataFrame:
    """Returns a row for each document of a part, with what the protocol scores of it.

    The protocol must keep documents apart.
    """
    tokens = Tokens(corpus, range(part, part + 1), [table])
    outline = Outline.from_table(table)
    windows = windows_of(corpus, part, outline, windowing).moved(-tokens.offset)
    document_of_window = tokens.document_at(windows.first_target)

    def sum_over_targets(by_token: Narrow) -> Ints:
        # Every second range is the gap between two windows' targets.
        bounds = np.column_stack([windows.first_target, windows.end]).ravel()
        return np.add.reduceat(np.pad(by_token, (0, 1)), bounds, dtype=np.int64)[::2]

    def sum_by_document(by_window: Ints) -> Ints:
        return np.bincount(document_of_window, by_window, len(table)).astype(np.int64)

    documents = pl.DataFrame(tokens.documents)
    if tokens.turn_parts is not None:
        is_text = tokens.is_text(slice(None)).view(np.int8)
        documents = documents.with_columns(text_tokens=sum_by_document(sum_over_targets(is_text)))
    return documents.with_columns(
        tokens=sum_by_document(windows.targets),
        bytes=sum_by_document(sum_over_targets(tokens.bytes)),
        chars=sum_by_document(sum_over_targets(tokens.chars)),
        tokens_fed=sum_by_document(tokens_fed(windows, outline, windowing)),
        windows=sum_by_document(np.ones(len(windows), np.int64)),
        text_hash=pl.Series(table["text_hash"]),
        is_full=are_full(outline.lengths, corpus, windowing),
        part=part,
    )


def part_of(
    corpus: TokenizedCorpus,
    tables: Iterable[tuple[int, pa.Table]],
    documents: Ints,
    write: Callable[[pa.Table], tuple[str, int]],
) -> Part:
    """Writes these documents of some parts as one part. They keep their numbers in the corpus."""
    has_prompts = any(part.targets < part.tokens for part in corpus.parts)
    taken = []
    for part, table in tables:
        numbers = table["record"].to_numpy() + corpus.record_starts[part]
        table = table.set_column(table.column_names.index("record"), "record", [numbers])
        table = _with_mask(table) if has_prompts else _without_mask(table)
        taken.append(table.filter(np.isin(numbers, documents)))
    table = pa.concat_tables(taken, promote_options="permissive").combine_chunks()
    name, file_size = write(table)
    # The other fields count what was read, which is only ever asked of the whole corpus.
    return replace(
        corpus.parts[0],
        name=name,
        file_size=file_size,
        records=0,
        records_name="",
        documents=len(table),
        tokens=int(table["length"].to_numpy().sum()),
        targets=int(table["targets"].to_numpy().sum()),
        checksum=zlib.crc32(table["tokens_hash"].to_numpy()),
        longest_choice=max(part.longest_choice for part in corpus.parts),
    )


def _with_mask(table: pa.Table) -> pa.Table:
    if "scored" in table.column_names:
        return table
    ids = table["ids"].combine_chunks()
    all_scored = pa.ListArray.from_arrays(ids.offsets, np.ones(len(ids.values), bool))
    return table.append_column("scored", all_scored)


def _without_mask(table: pa.Table) -> pa.Table:
    return table.drop_columns("scored") if "scored" in table.column_names else table
