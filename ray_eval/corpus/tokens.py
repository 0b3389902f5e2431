"""A tokenized corpus: parts of a few megabytes in the store, and a description of them."""

import itertools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from ray_eval.corpus.listing import Piece
from ray_eval.corpus.readers import MAX_DOCUMENT_BYTES, Document, read_documents
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.errors import InputError
from ray_eval.job import Corpus
from ray_eval.windows import Ints, Reading, Specials

PART_CHARS = 2**21

_WHITESPACE = re.compile(r"\s+")


@dataclass(frozen=True)
class Part:
    """What the driver knows of one file of tokens."""

    name: str
    file_size: int
    records: int
    """Empty ones included."""
    documents: int
    tokens: int
    highest_id: int
    checksum: int
    """Of the ids, and of how they divide into documents."""


@dataclass(frozen=True)
class TokenizedCorpus:
    key: str
    tokenizer_fingerprint: str
    specials: Specials
    parts: tuple[Part, ...]

    @cached_property
    def token_starts(self) -> Ints:
        """Where each part begins among all the tokens, and where the last one ends."""
        return np.cumsum([0, *(part.tokens for part in self.parts)])

    @cached_property
    def record_starts(self) -> Ints:
        return np.cumsum([0, *(part.records for part in self.parts)])

    @property
    def tokens(self) -> int:
        return int(self.token_starts[-1])

    def parts_holding(self, start: int, end: int) -> range:
        first, last = np.searchsorted(self.token_starts, [start, end - 1], side="right") - 1
        return range(first, last + 1)


def write_parts(
    write: Callable[[pa.Table], tuple[str, int]],
    pieces: list[Piece],
    corpus: Corpus,
    reading: Reading,
    tokenizer: Tokenizer,
) -> list[Part]:
    """Tokenizes the pieces. `write` stores a part, and gives its file's name and size."""
    parts = []
    for records, table in _tokenize(pieces, corpus, reading, tokenizer):
        ids = table["ids"].combine_chunks().flatten().to_numpy()
        checksum = zlib.crc32(ids, zlib.crc32(table["length"].to_numpy()))
        highest = int(ids.max(initial=0))
        parts.append(Part(*write(table), records, len(table), len(ids), highest, checksum))
    return parts


def _tokenize(
    pieces: list[Piece], corpus: Corpus, reading: Reading, tokenizer: Tokenizer
) -> Iterator[tuple[int, pa.Table]]:
    """For each part, the records that it covers and a row for each that has tokens."""
    records = itertools.chain.from_iterable(read_documents(piece, corpus) for piece in pieces)
    documents: Iterable[Document] = itertools.islice(records, corpus.max_documents)
    frame: tuple[tuple[int, ...], tuple[int, ...]] = (), ()
    if reading.is_one_document:
        documents = [_joined(documents, reading, corpus)]
        frame = tokenizer.adds_before, tokenizer.adds_after
    elif reading.join == "eos" and tokenizer.specials.eos is not None:
        frame = (), (tokenizer.specials.eos,)

    for batch in _batches(documents):
        # Some tokenizers make a token even of an empty text.
        numbered = [(number, document) for number, document in enumerate(batch) if document.text]
        texts = [document.text for _, document in numbered]
        encoded = tokenizer.encode(texts, parse_special_tokens=reading.parses_special_tokens)
        if any(frame):
            encoded = encoded.framed(*frame)
        offsets = np.cumsum([0, *encoded.lengths])
        table = pa.table(
            {
                "record": pa.array([number for number, _ in numbered], pa.int64()),
                "document_id": pa.array([document.id for _, document in numbered], pa.string()),
                "domain": pa.array([document.domain for _, document in numbered], pa.string()),
                "words": pa.array([_WHITESPACE.subn("", t)[1] + 1 for t in texts], pa.int64()),
                "length": encoded.lengths,
            }
            | {
                name: pa.ListArray.from_arrays(offsets, pa.array(values, pa.int32()))
                for name in ("ids", "bytes", "chars")
                for values in [getattr(encoded, name)]
            }
        )
        yield len(batch), table.filter(encoded.lengths > 0)


def _joined(documents: Iterable[Document], reading: Reading, corpus: Corpus) -> Document:
    texts, size = [], 0
    for document in documents:
        texts.append(document.text)
        size += len(document.text.encode()) + 2
        if size > MAX_DOCUMENT_BYTES:
            raise InputError(
                f"{corpus.source}: hf, gptq and llama-cpp join a corpus into one document, of "
                f"{MAX_DOCUMENT_BYTES // 10**6} MB at most. Use --max-documents, or packed."
            )
    if not any(texts):
        return Document("")  # separators alone are not text
    if reading.join == "newline":
        return Document("\n".join(texts).removesuffix("\n"))
    return Document("\n\n".join(texts))


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document.text) + 32  # so that a part of tiny documents stays small too
        if size >= PART_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class Tokens:
    """Neighbouring parts in memory. Places are counted from the first token of the first."""

    def __init__(self, corpus: TokenizedCorpus, parts: range, tables: list[pa.Table]) -> None:
        table = pa.concat_tables(tables).combine_chunks()
        self.offset = int(corpus.token_starts[parts.start])
        self.ids, self.bytes, self.chars = (
            table[name].chunk(0).flatten().to_numpy() for name in ("ids", "bytes", "chars")
        )
        self.byte_starts: Ints = np.concatenate([[0], np.cumsum(self.bytes, dtype=np.int64)])
        self.document_starts: Ints = np.concatenate([[0], np.cumsum(table["length"].to_numpy())])

        before = np.repeat(corpus.record_starts[list(parts)], [len(part) for part in tables])
        numbers = pa.array(table["record"].to_numpy() + before)
        self.documents = pa.table(
            {
                "document": numbers,
                "document_id": table["document_id"].chunk(0).fill_null(numbers.cast(pa.string())),
                "domain": table["domain"],
                "document_words": table["words"],
                "document_tokens": table["length"],
            }
        )

    def document_at(self, places: Ints) -> Ints:
        return np.searchsorted(self.document_starts, places, side="right") - 1

    def describe(self, place: int) -> str:
        row = self.document_at(np.array([place]))[0]
        name = self.documents["document_id"][row].as_py()
        return f"token {place - self.document_starts[row]:,} of document {name!r}"
