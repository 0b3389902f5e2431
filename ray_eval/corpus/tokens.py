"""A tokenized corpus: parts of a few megabytes in the store, and a description of them."""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, get_args

import numpy as np
import pyarrow as pa

from ray_eval.core.errors import InputError
from ray_eval.corpus import limits
from ray_eval.corpus.documents import Chat, Document, Skip
from ray_eval.corpus.encoded import Encoded, Narrow, narrowest
from ray_eval.corpus.fidelity import Fidelity
from ray_eval.corpus.hashes import hashes_of
from ray_eval.corpus.pretokenized import unlike_share
from ray_eval.corpus.selection import Batch, selected
from ray_eval.corpus.task_tokens import encode_questions
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.spec.job import Corpus, scores_in_part
from ray_eval.spec.windows import Ints, Mask, Reading, Specials, Windowing

CACHE_VERSION = 6  # raise it when text is read otherwise, or is stored in another form
PART_CHARS = 2**21
MOST_LOST = 0.001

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
    targets: int
    """The tokens that are not a prompt's."""
    highest_id: int
    checksum: int
    """Of the ids, of how they divide into documents, and of which are scored."""
    broken: int
    excluded: int
    unselected: int
    bytes: int
    """Of the targets."""
    bytes_read: int
    bytes_lost: int
    bytes_changed: int
    tool_chats: int
    """Those that a `tool_use` template rendered."""
    ids_unlike: float = 0
    """Of a sample of ids that were given, the share that this tokenizer would not make."""
    longest_choice: int = 0
    """In tokens, of a task's."""
    longest_choice_at: str = ""


class Outline(NamedTuple):
    """As much of a part as it takes to cut its windows."""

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
        return cls(table["length"].to_numpy(), scored_in(table), questions)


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

    def skipped(self) -> dict[str, int]:
        """The records that were not scored, as columns of `results`."""
        counts = {
            f"documents_{why}": sum(getattr(part, why) for part in self.parts)
            for why in get_args(Skip)
        }
        empty = sum(part.records - part.documents for part in self.parts) - sum(counts.values())
        return counts | {"documents_skipped": empty}

    def unread(self) -> dict[str, int]:
        """What the tokenizer kept from the model, as columns of `results`."""
        names = "bytes_lost", "bytes_changed"
        return {name: sum(getattr(part, name) for part in self.parts) for name in names}

    def is_too_lossy(self, windowing: Windowing) -> bool:
        """Whether it gets no measure by the byte, character or word."""
        most = MOST_LOST * sum(part.bytes_read for part in self.parts)
        return self.unread()["bytes_lost"] > most and not windowing.rule.is_another_tools

    def parts_holding(self, start: int, end: int) -> range:
        first, last = np.searchsorted(self.token_starts, [start, end - 1], side="right") - 1
        return range(first, last + 1)


def write_parts(
    write: Callable[[pa.Table], tuple[str, int]],
    batch: Batch,
    corpus: Corpus,
    reading: Reading,
    tokenizer: Tokenizer,
    on_progress: Callable[[float], None],
) -> list[Part]:
    """Tokenizes a batch. `write` stores a part, and gives its file's name and size."""
    parts = []
    for records in _in_parts(as_read(batch, corpus, reading)):
        table, fidelity, of_choices = _tokenize(records, corpus, reading, tokenizer, on_progress)
        chats = (record.context for record in records if isinstance(record.context, Chat))
        has_tool_template = tokenizer.chat_template and tokenizer.chat_template.tool_source
        ids, scored = _flat(table, "ids"), scored_in(table)
        checksum = zlib.crc32(ids, zlib.crc32(table["length"].to_numpy()))
        skips = Counter(record.skip for record in records)
        part = Part(
            *write(table),
            records=len(records),
            documents=len(table),
            tokens=len(ids),
            targets=int(table["targets"].to_numpy().sum()),
            highest_id=int(ids.max(initial=0)),
            checksum=checksum if scored is None else zlib.crc32(scored.data, checksum),
            broken=skips["broken"],
            excluded=skips["excluded"],
            unselected=skips["unselected"],
            bytes=int(_flat(table, "bytes").sum()),
            bytes_read=fidelity.read,
            bytes_lost=fidelity.lost,
            bytes_changed=fidelity.changed,
            tool_chats=sum(bool(chat.tools) for chat in chats) if has_tool_template else 0,
            ids_unlike=unlike_share(records, tokenizer),
        )
        parts.append(replace(part, **of_choices))
    return parts


def as_read(batch: Batch, corpus: Corpus, reading: Reading) -> Iterator[Document]:
    documents = selected(batch, corpus)
    return _joined(documents, reading, corpus) if reading.is_one_document else documents


def specials_for(corpus: Corpus, tokenizer: Tokenizer) -> Specials:
    return tokenizer.chat_specials if corpus.messages_field else tokenizer.specials


def scored_in(part: pa.Table) -> Mask | None:
    """None where every token is to be scored."""
    return _flat(part, "scored") if "scored" in part.column_names else None


def _flat(part: pa.Table, column: str) -> Any:
    lists = part[column]
    whole = lists.chunk(0) if lists.num_chunks == 1 else lists.combine_chunks()
    return whole.flatten().to_numpy(zero_copy_only=False)


def _tokenize(
    records: list[Document],
    corpus: Corpus,
    reading: Reading,
    tokenizer: Tokenizer,
    on_progress: Callable[[float], None],
) -> tuple[pa.Table, Fidelity, dict[str, Any]]:
    """A row for each record that has tokens to score, and what choices add to the part's facts."""
    # Some tokenizers make a token even of an empty text.
    numbered = [(number, document) for number, document in enumerate(records) if document.text]
    texts = [_stretches(document, tokenizer) for _, document in numbered]
    questions, of_choices = dict[str, pa.Array](), dict[str, Any]()
    if given := [document.tokens for _, document in numbered if document.tokens]:
        encoded = _as_given(Encoded.joined(given), reading, tokenizer)
    else:
        for (_, document), text in zip(numbered, texts, strict=True) if tokenizer.alphabet else ():
            whole = " ".join(["".join(text), *document.options])
            _check_known(whole, document, corpus, tokenizer.alphabet or "")
        if corpus.task:
            posed = [document.question for _, document in numbered if document.question]
            encoded, questions["question"], of_choices = encode_questions(posed, tokenizer)
        else:
            encoded = _encode(texts, corpus, reading, tokenizer, on_progress)
    offsets = np.cumsum([0, *encoded.lengths])
    lists = {name: pa.array(getattr(encoded, name)) for name in ("ids", "bytes", "chars")}
    targets = encoded.lengths
    if encoded.scored is not None:
        lists["scored"] = pa.array(encoded.scored)
        targets = np.diff(np.append(0, np.cumsum(encoded.scored))[offsets])
    words = [sum(map(_count_words, filter(None, text[1::2]))) for text in texts]
    table = pa.table(
        {
            "record": pa.array([number for number, _ in numbered], pa.int64()),
            "document_id": pa.array([document.id for _, document in numbered], pa.string()),
            "domain": pa.array([document.domain for _, document in numbered], pa.string()),
            "words": pa.array(words, pa.int64()),
            "length": encoded.lengths,
            "targets": targets,
        }
        | hashes_of([one for _, one in numbered], encoded, specials_for(corpus, tokenizer))
        | {name: pa.ListArray.from_arrays(offsets, values) for name, values in lists.items()}
        | questions
    )
    return table if targets.all() else table.filter(targets > 0), encoded.fidelity, of_choices


def _count_words(text: str) -> int:
    """A stretch at a time, since a list of a long text's words would take gigabytes."""
    starts = range(0, len(text), PART_CHARS)
    gaps = sum(_WHITESPACE.subn("", text[at : at + PART_CHARS])[1] for at in starts)
    return gaps + 1 - sum(text[at - 1 : at + 1].isspace() for at in starts[1:])


def _check_known(text: str, document: Document, corpus: Corpus, alphabet: str) -> None:
    """An unknown character that cost nothing, or one shared id, would flatter the model."""
    if found := re.search(f"[^{re.escape(alphabet)}]", text):
        where = f", document {document.id!r}" if document.id else ""
        around = text[max(found.start() - 20, 0) : found.end() + 20]
        raise InputError(
            f"{corpus.source}{where}: {found[0]!r} (U+{ord(found[0]):04X}) in {around!r} is not in "
            "the model's table of characters. Remove it from the text, or add it to the model."
            + " hf and gptq also put line ends between documents."
            * (found[0] == "\n")
        )


def _stretches(document: Document, tokenizer: Tokenizer) -> list[str]:
    """Its text as the model sees it. Every second stretch is scored."""
    if isinstance(document.context, str):
        return [document.context, document.text]
    assert tokenizer.chat_template
    return tokenizer.chat_template.stretches(document.context)


def _encode(
    texts: list[list[str]],
    corpus: Corpus,
    reading: Reading,
    tokenizer: Tokenizer,
    on_progress: Callable[[float], None],
) -> Encoded:
    is_chat = bool(corpus.messages_field)
    encoded = tokenizer.encode(
        ["".join(filter(None, text)) for text in texts],  # which copies no lone text
        parse_special_tokens=reading.parses_special_tokens or is_chat,
        on_progress=on_progress,
    )
    if scores_in_part(corpus):
        bos, encoded = tokenizer.chat_specials.bos, encoded.scoring_only(texts)
        # A chat's BOS comes back as its prefix.
        return encoded.without_opening(bos) if is_chat and bos is not None else encoded
    if reading.is_one_document and (tokenizer.adds_before or tokenizer.adds_after):
        return encoded.framed(tokenizer.adds_before, tokenizer.adds_after)
    return _packed(encoded, reading, tokenizer)


def _as_given(encoded: Encoded, reading: Reading, tokenizer: Tokenizer) -> Encoded:
    specials = tokenizer.specials
    if reading.is_one_document and specials.adds_bos and specials.bos is not None:
        return encoded.without_opening(specials.bos)  # which comes back as the prefix
    return _packed(encoded, reading, tokenizer)


def _packed(encoded: Encoded, reading: Reading, tokenizer: Tokenizer) -> Encoded:
    if reading.join == "eos" and tokenizer.specials.eos is not None:
        return encoded.framed((), (tokenizer.specials.eos,))
    return encoded


def _joined(documents: Iterable[Document], reading: Reading, corpus: Corpus) -> Iterator[Document]:
    """One document, and then the records that were left out of it, to be counted."""
    texts, given, size, skips = [], [], 0, Counter[Document]()
    for document in documents:
        if document.skip:
            skips[document] += 1
            continue
        texts.append(document.text)
        given += [document.tokens] if document.tokens else []
        size += len(document.text.encode()) + 2
        if size > limits.RECORD_BYTES:
            raise InputError(
                f"{corpus.source}: hf, gptq and llama-cpp join a corpus into one document, of "
                f"{limits.RECORD_BYTES // 10**6} MB at most. Use --max-documents, or packed."
            )
    if not any(texts):
        yield Document("")  # separators alone are not text
    elif given:  # which keep their own separators
        whole = Encoded.joined(given)
        yield Document("".join(texts), tokens=replace(whole, lengths=whole.lengths.sum()[None]))
    elif reading.join == "newline":
        yield Document("\n".join(texts).removesuffix("\n"))
    else:
        yield Document("\n\n".join(texts))
    yield from skips.elements()


def _in_parts(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += sum(map(len, document.held)) + 32  # so that a part of tiny ones stays small too
        size += len(document.tokens.ids) if document.tokens else 0
        if size >= PART_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _running_sum(counts: Narrow) -> Narrow:
    """From zero. It goes a block at a time, since numpy would first widen them all."""
    sums = np.zeros(len(counts) + 1, narrowest(counts.sum()))
    for at in range(0, len(counts), PART_CHARS):
        sums[at + 1 : at + PART_CHARS + 1] = sums[at] + np.cumsum(counts[at : at + PART_CHARS])
    return sums


class Tokens:
    """Neighbouring parts in memory. Places are counted from the first token of the first."""

    def __init__(self, corpus: TokenizedCorpus, parts: range, tables: list[pa.Table]) -> None:
        table = pa.concat_tables(tables, promote_options="permissive").combine_chunks()
        self.offset = int(corpus.token_starts[parts.start])
        self.ids, self.bytes, self.chars = (
            _flat(table, name) for name in ("ids", "bytes", "chars")
        )
        self.scored = scored_in(table)
        self.questions = table["question"] if "question" in table.column_names else pa.array([])
        self.byte_starts = _running_sum(self.bytes)
        self.document_starts: Ints = np.concatenate([[0], np.cumsum(table["length"].to_numpy())])

        before = np.repeat(corpus.record_starts[list(parts)], [len(part) for part in tables])
        numbers = pa.array(table["record"].to_numpy() + before)
        self.documents = pa.table(
            {
                "document": numbers,
                "document_id": table["document_id"].chunk(0).fill_null(numbers.cast(pa.string())),
                "domain": table["domain"],
                "document_words": table["words"],
                "document_tokens": table["targets"],
                "tokens_hash": table["tokens_hash"],
            }
        )

    def document_at(self, places: Ints) -> Ints:
        return np.searchsorted(self.document_starts, places, side="right") - 1

    def describe(self, place: int) -> str:
        row = self.document_at(np.array([place]))[0]
        name = self.documents["document_id"][row].as_py()
        return f"token {place - self.document_starts[row]:,} of document {name!r}"
