"""A tokenized corpus: parts of a few megabytes in the store, and a description of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ray_eval.corpus.encoded import Narrow, bounds_of, narrowest
from ray_eval.corpus.segments import TEXT_PARTS
from ray_eval.spec.windows import Ints, Mask, Specials, Windowing

CACHE_VERSION = 13  # Raise it when text is read otherwise, or is stored in another form.
PART_CHARS = 2**21
MAX_LOST_SHARE = 0.001


@dataclass(frozen=True)
class Part:
    """What the driver knows of one file of tokens."""

    name: str
    file_size: int
    records: int
    """The number of records, with the empty and the skipped ones."""
    documents: int
    tokens: int
    targets: int
    """The number of tokens that are not a prompt's."""
    highest_id: int = 0
    checksum: int = 0
    """A checksum of the ids, of how they divide into documents, and of which are scored."""
    broken: int = 0
    excluded: int = 0
    unselected: int = 0
    bytes: int = 0
    """The size of the targets' text."""
    bytes_read: int = 0
    bytes_lost: int = 0
    bytes_changed: int = 0
    tool_chats: int = 0
    """The number of chats that a `tool_use` template rendered."""
    ids_unlike: float = 0
    """In a corpus of ids, the share of a sample that this tokenizer would not have made."""
    longest_choice: int = 0
    """In a task, the most tokens that a choice has."""
    longest_choice_at: str = ""
    records_name: str = ""
    """The file that lists its records, if they have scores of their own."""


class Outline(NamedTuple):
    """As much of a part as it takes to cut and count its windows."""

    lengths: Ints
    """The number of tokens in each document."""
    scored: Mask | None
    questions: pa.ChunkedArray | None
    """In a task, each question's choices."""

    @staticmethod
    def columns(part: Part) -> list[str]:
        """Returns the columns of a part's file that `from_table` needs."""
        columns = ["length"]
        if part.targets < part.tokens:
            columns.append("scored")
        if part.longest_choice:
            columns.append("question")
        return columns

    @classmethod
    def from_table(cls, table: pa.Table) -> "Outline":
        questions = table["question"] if "question" in table.column_names else None
        return cls(table["length"].to_numpy(), _scored_in(table), questions)


@dataclass(frozen=True)
class TokenizedCorpus:
    key: str
    tokenizer_fingerprint: str
    specials: Specials
    parts: tuple[Part, ...]

    @cached_property
    def token_starts(self) -> Ints:
        """Returns where each part begins among all the tokens, and where the last one ends."""
        return bounds_of([part.tokens for part in self.parts])

    @cached_property
    def record_starts(self) -> Ints:
        return bounds_of([part.records for part in self.parts])

    @property
    def tokens(self) -> int:
        return int(self.token_starts[-1])

    def skipped(self) -> dict[str, int]:
        """Counts the records that are not scored, as columns of `results`."""
        counts = {
            "documents_broken": sum(part.broken for part in self.parts),
            "documents_excluded": sum(part.excluded for part in self.parts),
            "documents_unselected": sum(part.unselected for part in self.parts),
        }
        unscored = sum(part.records - part.documents for part in self.parts)
        return counts | {"documents_skipped": unscored - sum(counts.values())}

    def unread(self) -> dict[str, int]:
        """Counts the bytes that the tokenizer kept from the model, as columns of `results`."""
        return {
            "bytes_lost": sum(part.bytes_lost for part in self.parts),
            "bytes_changed": sum(part.bytes_changed for part in self.parts),
        }

    def is_too_lossy(self, windowing: Windowing) -> bool:
        """Says whether so much is lost that it gets no measure by the byte, character or word."""
        allowed = MAX_LOST_SHARE * sum(part.bytes_read for part in self.parts)
        return self.unread()["bytes_lost"] > allowed and not windowing.rule.is_another_tools

    def parts_holding(self, start: int, end: int) -> range:
        first, last = np.searchsorted(self.token_starts, [start, end - 1], side="right") - 1
        return range(first, last + 1)


class Tokens:
    """Neighbouring parts in memory. Places are counted from the first token of the first."""

    def __init__(self, corpus: TokenizedCorpus, parts: range, tables: list[pa.Table]) -> None:
        table = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
        self.offset = int(corpus.token_starts[parts.start])
        self.ids = flat_column(table, "ids")
        self.bytes = flat_column(table, "bytes")
        self.chars = flat_column(table, "chars")
        self.scored = _scored_in(table)
        self.turn_parts = _turn_parts_in(table)
        self.questions = table["question"] if "question" in table.column_names else pa.array([])
        self.byte_starts = _narrow_bounds(self.bytes)
        self.document_starts = bounds_of(table["length"].to_numpy())

        first_records = np.repeat(corpus.record_starts[list(parts)], [len(part) for part in tables])
        numbers = pa.array(table["record"].to_numpy() + first_records)
        self.documents = pa.table(
            {
                "document": numbers,
                "document_id": table["document_id"].chunk(0).fill_null(numbers.cast(pa.string())),
                "domain": table["domain"],
                "document_words": table["words"],
                "document_tokens": table["targets"],
                "text_hash": table["text_hash"],
                "tokens_hash": table["tokens_hash"],
            }
        )

    def is_text(self, places: Ints | slice) -> Mask:
        """Says which of a chat's tokens are reasoning or content."""
        assert self.turn_parts is not None
        return np.isin(self.turn_parts[places], TEXT_PARTS)

    def document_at(self, places: Ints) -> Ints:
        return np.searchsorted(self.document_starts, places, side="right") - 1

    def describe(self, place: int) -> str:
        row = self.document_at(np.array([place]))[0]
        name = self.documents["document_id"][row].as_py()
        return f"token {place - self.document_starts[row]:,} of document {name!r}"


def flat_column(table: pa.Table, name: str) -> Any:
    """Returns the values of a column of lists, end to end."""
    lists = table[name]
    array = lists.chunk(0) if lists.num_chunks == 1 else lists.combine_chunks()  # which copies
    return array.flatten().to_numpy(zero_copy_only=False)


def _scored_in(table: pa.Table) -> Mask | None:
    return flat_column(table, "scored") if "scored" in table.column_names else None


def _turn_parts_in(table: pa.Table) -> Narrow | None:
    return flat_column(table, "turn_parts") if "turn_parts" in table.column_names else None


def _narrow_bounds(sizes: Narrow) -> Narrow:
    """Does as `bounds_of`, a block at a time, since numpy would first widen all the sizes."""
    bounds = np.zeros(len(sizes) + 1, narrowest(sizes.sum()))
    for start in range(0, len(sizes), PART_CHARS):
        stop = start + PART_CHARS
        bounds[start + 1 : stop + 1] = bounds[start] + np.cumsum(sizes[start:stop])
    return bounds
