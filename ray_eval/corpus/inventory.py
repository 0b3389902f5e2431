"""A row for each document of a tokenized corpus, with what a protocol scores of it."""

import zlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.corpus.encoded import Narrow
from ray_eval.corpus.shards import tokens_fed, windows_of
from ray_eval.corpus.tokens import Outline, Part, TokenizedCorpus, Tokens
from ray_eval.spec.windows import Ints, Windowing


def inventory_of(
    corpus: TokenizedCorpus, part: int, table: pa.Table, windowing: Windowing
) -> pl.DataFrame:
    """Of one part, under a protocol that keeps documents apart."""
    tokens, lengths = Tokens(corpus, range(part, part + 1), [table]), table["length"].to_numpy()
    outline = Outline.from_table(table)
    cut = windows_of(corpus, part, outline, windowing).moved(-tokens.offset)
    document = tokens.document_at(cut.first_target)

    def scored(shares: Narrow) -> Ints:
        bounds = np.column_stack([cut.first_target, cut.end]).ravel()
        return np.add.reduceat(np.pad(shares, (0, 1)), bounds, dtype=np.int64)[::2]

    by_window = {
        "tokens": cut.targets,
        "bytes": scored(tokens.bytes),
        "chars": scored(tokens.chars),
        "tokens_fed": tokens_fed(cut, outline, windowing),
        "windows": None,
    }
    is_prefixed = windowing.prefix(corpus.specials) is not None
    return pl.DataFrame(tokens.documents).with_columns(
        **{n: np.bincount(document, v, len(table)).astype(np.int64) for n, v in by_window.items()},
        text_hash=pl.Series(table["text_hash"]),
        is_full=lengths + is_prefixed >= windowing.context,
        part=part,
    )


def part_of(
    corpus: TokenizedCorpus,
    tables: Iterable[tuple[int, pa.Table]],
    documents: Ints,
    write: Callable[[pa.Table], tuple[str, int]],
) -> Part:
    """These documents of some parts, as one part. They keep their numbers in the whole corpus."""
    taken, has_prompts = [], any(part.targets < part.tokens for part in corpus.parts)
    for part, table in tables:
        numbers = table["record"].to_numpy() + corpus.record_starts[part]
        numbered = table.set_column(table.column_names.index("record"), "record", [numbers])
        if has_prompts and "scored" not in table.column_names:
            ids = table["ids"].combine_chunks()
            every = pa.ListArray.from_arrays(ids.offsets, np.ones(len(ids.values), bool))
            numbered = numbered.append_column("scored", every)
        elif not has_prompts and "scored" in table.column_names:
            numbered = numbered.drop_columns("scored")
        taken.append(numbered.filter(np.isin(numbers, documents)))
    table = pa.concat_tables(taken, promote_options="permissive").combine_chunks()
    name, file_size = write(table)
    return replace(
        corpus.parts[0],  # whose counts of the text no round reads
        name=name,
        file_size=file_size,
        records=0,
        documents=len(table),
        tokens=int(table["length"].to_numpy().sum()),
        targets=int(table["targets"].to_numpy().sum()),
        checksum=zlib.crc32(table["tokens_hash"].to_numpy()),
        longest_choice=max(part.longest_choice for part in corpus.parts),
    )
