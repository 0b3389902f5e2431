"""Tokenized corpora in the store. The description is written last, and marks one as whole."""

import itertools
import json
from collections.abc import Callable
from dataclasses import asdict

import pyarrow as pa

from ray_eval.corpus.tokens import Outline, Part, TokenizedCorpus, scored_in
from ray_eval.spec.windows import Specials
from ray_eval.store import layout
from ray_eval.store.files import StoreError
from ray_eval.store.store import Store

_KIND, _DESCRIPTION = "tokenized", "corpus.json"


def load_corpus(store: Store, key: str) -> TokenizedCorpus | None:
    if (content := store.read(layout.cache(_KIND, key, _DESCRIPTION))) is None:
        return None
    saved = json.loads(content)
    parts = tuple(Part(**part) for part in saved["parts"])
    sizes = store.sizes(layout.cache(_KIND, key))
    if any(sizes.get(part.name) != part.file_size for part in parts):
        return None
    specials = Specials(**saved["specials"])
    return TokenizedCorpus(key, saved["tokenizer_fingerprint"], specials, parts)


def save_corpus(store: Store, corpus: TokenizedCorpus) -> None:
    store.write(layout.cache(_KIND, corpus.key, _DESCRIPTION), json.dumps(asdict(corpus)).encode())


def part_writer(store: Store, key: str, batch: int) -> Callable[[pa.Table], tuple[str, int]]:
    numbers = itertools.count()

    def write(table: pa.Table) -> tuple[str, int]:
        name = f"{batch:06}-{next(numbers):06}.parquet"
        return name, store.write_parquet(layout.cache(_KIND, key, name), table)

    return write


def read_outline(store: Store, corpus: TokenizedCorpus, part: int) -> Outline:
    has_prompts = corpus.parts[part].targets < corpus.parts[part].tokens
    table = read_part(store, corpus, part, ["length", "scored"] if has_prompts else ["length"])
    return Outline(table["length"].to_numpy(), scored_in(table))


def read_part(
    store: Store, corpus: TokenizedCorpus, part: int, columns: list[str] | None = None
) -> pa.Table:
    file = layout.cache(_KIND, corpus.key, corpus.parts[part].name)
    if (table := store.read_parquet(file, columns)) is None:
        store.delete(file)
        raise StoreError(
            f"{store.locate(file)} is missing or damaged. Run the job again to make it anew."
        )
    return table
