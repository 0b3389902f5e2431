"""Tokenized corpora in the store. The description is written last, and marks one as whole."""

import contextlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict

import numpy as np
import polars as pl
import pyarrow as pa

from ray_eval.core.fingerprints import digest
from ray_eval.corpus.inventory import inventory_of
from ray_eval.corpus.tokens import Outline, Part, TokenizedCorpus
from ray_eval.engines.base import Window
from ray_eval.spec.windows import Specials, Windowing
from ray_eval.store import layout
from ray_eval.store.cache import Cache
from ray_eval.store.files import StoreError
from ray_eval.store.store import Store

PARTS_PER_TASK = 64

_KIND = "tokenized"
_DESCRIPTION = "corpus.json"
_PROGRESS = "progress"
_WINDOWS_PER_PART = 256


def load_corpus(store: Store, key: str) -> TokenizedCorpus | None:
    """Returns None unless it is there, whole."""
    try:
        saved = json.loads(store.read(layout.cache(_KIND, key, _DESCRIPTION)) or b"")
    except ValueError:
        return None
    if saved.pop("checksum", None) != digest(saved):
        return None
    parts = tuple(Part(**part) for part in saved["parts"])
    sizes = store.sizes(layout.cache(_KIND, key))
    if any(sizes.get(part.name) != part.file_size for part in parts):
        return None
    if any(part.records_name and part.records_name not in sizes for part in parts):
        return None
    specials = Specials(**saved["specials"])
    return TokenizedCorpus(key, saved["tokenizer_fingerprint"], specials, parts)


def stored_corpora(store: Store) -> list[TokenizedCorpus]:
    keys = store.entries(layout.cache(_KIND))
    return list(filter(None, store.each(lambda key: load_corpus(store, key), keys)))


def save_corpus(store: Store, corpus: TokenizedCorpus) -> None:
    described = asdict(corpus) | {"checksum": digest(asdict(corpus))}
    store.write(layout.cache(_KIND, corpus.key, _DESCRIPTION), json.dumps(described).encode())
    store.delete(layout.cache(_KIND, corpus.key, _PROGRESS))


def corpus_of_windows(store: Store, key: str, windows: Sequence[Window]) -> TokenizedCorpus:
    """Stores each window as a document. It has no text, so each token counts as one byte."""
    write = part_writer(store, key, 0)
    parts = []
    for first in range(0, len(windows), _WINDOWS_PER_PART):
        some = windows[first : first + _WINDOWS_PER_PART]
        lengths = np.array([len(window.ids) for window in some])
        targets = np.array([window.targets.sum() for window in some])
        ones = [np.ones(length, np.uint8) for length in lengths]
        numbers = np.arange(len(some))
        columns = {
            **dict.fromkeys(["document_id", "domain"], pa.nulls(len(some), pa.string())),
            **dict.fromkeys(["text_hash", "tokens_hash"], (first + numbers).astype(np.uint64)),
            **{"record": numbers, "length": lengths, "targets": targets, "words": targets},
            "ids": [window.ids for window in some],
            "scored": [window.targets for window in some],
            "bytes": ones,
            "chars": ones,
        }
        name, size = write(pa.table(columns))
        sizes = len(some), len(some), int(lengths.sum()), int(targets.sum())
        parts.append(Part(name, size, *sizes))
    return TokenizedCorpus(key, "", Specials(None, None, False), tuple(parts))


def discard_corpus(store: Store, corpus: TokenizedCorpus) -> None:
    Cache(store, _KIND, corpus.key).clear()


def note_progress(store: Store, key: str, batch: int, share: float) -> None:
    """A task that is deep in one long document tells the driver through the store."""
    store.write(layout.cache(_KIND, key, _PROGRESS, batch), f"{share:.0%}".encode())


def progress_of(store: Store, key: str, batch: int) -> str | None:
    with contextlib.suppress(OSError):  # it is no reason to wait for the store
        return store.locate(layout.cache(_KIND, key, _PROGRESS, batch)).read().decode()
    return None


def part_writer(store: Store, key: str, batch: int) -> Callable[[pa.Table], tuple[str, int]]:
    numbers = itertools.count()

    def write(table: pa.Table) -> tuple[str, int]:
        name = f"{batch:06}-{next(numbers):06}.arrow"
        return name, store.write_arrow(layout.cache(_KIND, key, name), table)

    return write


def domains_in(store: Store, corpus: TokenizedCorpus, parts: range) -> set[str | None]:
    columns = (read_part(store, corpus, part, ["domain"])["domain"] for part in parts)
    return {domain for column in columns for domain in column.unique().to_pylist()}


def id_counts(store: Store, corpus: TokenizedCorpus, parts: Iterable[int]) -> Counter[int]:
    counts: Counter[int] = Counter()
    for part in parts:
        ids = read_part(store, corpus, part, ["ids"])["ids"].combine_chunks().flatten().to_numpy()
        found, numbers = np.unique(ids, return_counts=True)
        counts.update(dict(zip(found.tolist(), numbers.tolist(), strict=True)))
    return counts


def read_outline(store: Store, corpus: TokenizedCorpus, part: int) -> Outline:
    columns = Outline.columns(corpus.parts[part])
    return Outline.from_table(read_part(store, corpus, part, columns))


def read_part(
    store: Store, corpus: TokenizedCorpus, part: int, columns: list[str] | None = None
) -> pa.Table:
    return read_file(store, corpus, corpus.parts[part].name, columns)


def read_file(
    store: Store, corpus: TokenizedCorpus, name: str, columns: list[str] | None = None
) -> pa.Table:
    file = layout.cache(_KIND, corpus.key, name)
    table = store.read_arrow(file, columns)
    if table is None:
        store.delete(file)
        raise StoreError(
            f"{store.locate(file)} is missing or damaged. Run the job again to rebuild it."
        )
    return table


def inventory(store: Store, corpus: TokenizedCorpus, windowing: Windowing) -> pl.DataFrame:
    """Returns a row for each document, with what the protocol scores of it."""
    groups = groups_of_parts(corpus)
    return pl.concat(inventory_of_parts(store, corpus, windowing, parts) for parts in groups)


def groups_of_parts(corpus: TokenizedCorpus) -> list[list[int]]:
    parts = [number for number, part in enumerate(corpus.parts) if part.documents]
    return [parts[at : at + PARTS_PER_TASK] for at in range(0, len(parts), PARTS_PER_TASK)]


def inventory_of_parts(
    store: Store, corpus: TokenizedCorpus, windowing: Windowing, parts: list[int]
) -> pl.DataFrame:
    def take() -> pl.DataFrame:
        return pl.concat(
            inventory_of(corpus, part, read_part(store, corpus, part), windowing) for part in parts
        )

    name = f"inventory-{digest(vars(windowing))[:16]}-{parts[0]:06}"
    return Cache(store, _KIND, corpus.key).get(name, take)
