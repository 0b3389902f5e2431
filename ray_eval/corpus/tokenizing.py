"""Tokenizes a batch of documents, and writes them as parts of a tokenized corpus."""

import hashlib
import itertools
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from ray_eval.core.errors import InputError
from ray_eval.corpus import tokens
from ray_eval.corpus.chats import Chat
from ray_eval.corpus.documents import Document
from ray_eval.corpus.encoded import Encoded, bounds_of
from ray_eval.corpus.lm_eval.rendered import RenderedCorpus
from ray_eval.corpus.pretokenized import foreign_share
from ray_eval.corpus.segments import TEXT_PARTS, Segment, TurnPart
from ray_eval.corpus.selection import Batch, as_read
from ray_eval.corpus.task_tokens import encode_questions
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.corpus.tokens import Outline, Part, flat_column
from ray_eval.corpus.turns import ChatCutter
from ray_eval.spec.job import Corpus, scores_in_part
from ray_eval.spec.windows import Reading, Specials

# A document or a choice takes memory beyond its text: about as much as so many characters would.
DOCUMENT_OVERHEAD_CHARS = 32
CHOICE_OVERHEAD_CHARS = 256

_WHITESPACE = re.compile(r"\s+")

Write = Callable[[pa.Table], tuple[str, int]]
"""Stores a part, and returns its file's name and size."""


def write_parts(
    write: Write,
    batch: Batch,
    corpus: Corpus,
    reading: Reading,
    tokenizer: Tokenizer,
    on_progress: Callable[[float], None],
) -> list[Part]:
    """Tokenizes a batch, and holds one part of it in memory at a time."""
    writer = _PartWriter(write, corpus, reading, tokenizer, on_progress)
    with tokenizer.backend.kept_ready():
        return [writer.write_part(part) for part in _in_parts(as_read(batch, corpus, reading))]


def specials_for(corpus: Corpus, tokenizer: Tokenizer) -> Specials:
    return tokenizer.chat_specials if corpus.messages_field else tokenizer.specials


@dataclass(frozen=True)
class _PartWriter:
    write: Write
    corpus: Corpus
    reading: Reading
    tokenizer: Tokenizer
    on_progress: Callable[[float], None]

    def write_part(self, records: list[Document]) -> Part:
        """Writes a row for each record that has tokens to score."""
        # Empty texts are left out first, since some tokenizers make a token even of those.
        numbers = [number for number, record in enumerate(records) if record.scored_chars]
        documents = [records[number] for number in numbers]
        texts = [self._segments(document) for document in documents]
        self._check_alphabet(documents, texts)

        questions = None
        if self.corpus.task:
            rendered = [document.question for document in documents if document.question]
            questions = encode_questions(rendered, self.tokenizer, self.corpus.chat_template)
            encoded = questions.right_answers
        elif any(document.tokens for document in documents):
            encoded = self._join_given_ids(documents)
        else:
            encoded = self._encode(texts)

        table = self._table(numbers, documents, texts, encoded)
        if questions:
            table = table.append_column("question", questions.column)
        has_targets = table["targets"].to_numpy() > 0
        if not has_targets.all():  # Filtering copies the table.
            table = table.filter(has_targets)
        part = self._write(table, records, encoded)
        return replace(part, **questions.facts._asdict()) if questions else part

    def _segments(self, document: Document) -> list[Segment]:
        """Returns its text as the model sees it."""
        if isinstance(document.context, Chat):
            return self._chat_cutter.segments(document.context)
        content = Segment(document.text, TurnPart.CONTENT)
        # Without an empty prompt, a long text is not copied when its segments are joined.
        if not document.context:
            return [content]
        return [Segment(document.context, TurnPart.PROMPT), content]

    @cached_property
    def _chat_cutter(self) -> ChatCutter:
        assert self.tokenizer.chat_template
        return ChatCutter(self.tokenizer.chat_template, self.tokenizer.added_tokens())

    def _check_alphabet(self, documents: list[Document], texts: list[list[Segment]]) -> None:
        """Refuses an unknown character. Dropping it, or sharing an id, would flatter the model."""
        if not self.tokenizer.alphabet:
            return
        unknown = re.compile(f"[^{re.escape(self.tokenizer.alphabet)}]")
        for document, segments in zip(documents, texts, strict=True):
            if document.tokens:
                continue
            text = " ".join([_joined(segments), *document.options])
            match = unknown.search(text)
            if not match:
                continue
            character = match[0]
            name = self.corpus.name or self.corpus.source
            where = f", document {document.id!r}" if document.id else ""
            around = text[max(match.start() - 20, 0) : match.end() + 20]
            message = (
                f"{name}{where}: {character!r} (U+{ord(character):04X}) in "
                f"{around!r} is not in the model's table of characters. Remove it from the text, "
                "or add it to the model."
            )
            if character == "\n":
                message += " hf and gptq also put line ends between documents."
            raise InputError(message)

    def _encode(self, texts: list[list[Segment]]) -> Encoded:
        tokenizer = self.tokenizer
        is_chat = bool(self.corpus.messages_field)
        encoded = tokenizer.encode(
            [_joined(segments) for segments in texts],
            parse_special_tokens=self.reading.parses_special_tokens or is_chat,
            on_progress=self.on_progress,
        )
        if scores_in_part(self.corpus):
            encoded = encoded.in_segments(texts)
            if not is_chat:
                return replace(encoded, turn_parts=None)  # A completion is all text.
            bos = tokenizer.chat_specials.bos
            if bos is not None:
                return encoded.without_first(bos)  # It comes back as the windows' prefix.
            return encoded
        if isinstance(self.corpus, RenderedCorpus):  # lm-eval scores even an added BOS.
            bos, _, adds_bos = astuple(tokenizer.specials)
            before = (bos,) * adds_bos + tokenizer.adds_before
            if before or tokenizer.adds_after:
                return encoded.with_specials(before, tokenizer.adds_after)
        if self.reading.is_one_document and (tokenizer.adds_before or tokenizer.adds_after):
            return encoded.with_specials(tokenizer.adds_before, tokenizer.adds_after)
        return self._with_eos_if_packed(encoded)

    def _join_given_ids(self, documents: list[Document]) -> Encoded:
        encoded = Encoded.concatenate([one.tokens for one in documents if one.tokens])
        specials = self.tokenizer.specials
        if self.reading.is_one_document and specials.adds_bos and specials.bos is not None:
            return encoded.without_first(specials.bos)  # It comes back as the windows' prefix.
        return self._with_eos_if_packed(encoded)

    def _with_eos_if_packed(self, encoded: Encoded) -> Encoded:
        eos = self.tokenizer.specials.eos
        if self.reading.join == "eos" and eos is not None:
            return encoded.with_specials(before=(), after=(eos,))
        return encoded

    def _table(
        self,
        numbers: list[int],
        documents: list[Document],
        texts: list[list[Segment]],
        encoded: Encoded,
    ) -> pa.Table:
        bounds = bounds_of(encoded.lengths)
        targets = encoded.lengths
        if encoded.scored is not None:
            targets = np.diff(bounds_of(encoded.scored)[bounds])
        words = [
            sum(_count_words(text) for text, part in segments if part in TEXT_PARTS)
            for segments in texts
        ]
        specials = specials_for(self.corpus, self.tokenizer)
        text_hashes, tokens_hashes = _hashes(documents, encoded, specials)
        columns = {
            "record": pa.array(numbers, pa.int64()),
            "document_id": pa.array([document.id for document in documents], pa.string()),
            "domain": pa.array([document.domain for document in documents], pa.string()),
            "words": pa.array(words, pa.int64()),
            "length": encoded.lengths,
            "targets": targets,
            "text_hash": text_hashes,
            "tokens_hash": tokens_hashes,
            "ids": pa.ListArray.from_arrays(bounds, encoded.ids),
            "bytes": pa.ListArray.from_arrays(bounds, encoded.bytes),
            "chars": pa.ListArray.from_arrays(bounds, encoded.chars),
        }
        if encoded.scored is not None:
            columns["scored"] = pa.ListArray.from_arrays(bounds, encoded.scored)
        if encoded.turn_parts is not None:
            columns["turn_parts"] = pa.ListArray.from_arrays(bounds, encoded.turn_parts)
        return pa.table(columns)

    def _write(self, table: pa.Table, records: list[Document], encoded: Encoded) -> Part:
        ids = flat_column(table, "ids")
        outline = Outline.from_table(table)
        checksum = zlib.crc32(ids, zlib.crc32(outline.lengths.data))
        if outline.scored is not None:
            checksum = zlib.crc32(outline.scored.data, checksum)

        tool_chats = 0
        if self.tokenizer.chat_template and self.tokenizer.chat_template.tool_source:
            chats = [record.context for record in records if isinstance(record.context, Chat)]
            tool_chats = sum(bool(chat.tools) for chat in chats)
        skips = Counter(record.skip for record in records)
        name, file_size = self.write(table)
        records_name = ""
        if not self.reading.is_one_document:
            records_name, _ = self.write(_list_records(records, table["record"].to_pylist()))
        return Part(
            name=name,
            file_size=file_size,
            records=len(records),
            documents=len(table),
            tokens=len(ids),
            targets=int(table["targets"].to_numpy().sum()),
            highest_id=int(ids.max(initial=0)),
            checksum=checksum,
            broken=skips["broken"],
            excluded=skips["excluded"],
            unselected=skips["unselected"] + skips["too short"] + skips["empty"],
            bytes=int(flat_column(table, "bytes").sum()),
            bytes_read=encoded.fidelity.read,
            bytes_lost=encoded.fidelity.lost,
            bytes_changed=encoded.fidelity.changed,
            tool_chats=tool_chats,
            ids_unlike=foreign_share(records, self.tokenizer),
            records_name=records_name,
        )


def _list_records(records: list[Document], with_tokens: list[int]) -> pa.Table:
    """Says where each record is from, and why it is skipped, if it is."""
    reasons: list[str | None] = [
        one.skip or ("no tokens" if one.scored_chars else "empty") for one in records
    ]
    for number in with_tokens:
        reasons[number] = None
    columns = {
        "document_id": pa.array([one.id for one in records], pa.string()),
        "domain": pa.array([one.domain for one in records], pa.string()),
        "file_number": pa.array([one.file_number for one in records], pa.int64()),
        "rows": pa.array([one.rows for one in records], pa.int32()),
        "skipped": pa.array(reasons, pa.string()),
    }
    return pa.table(columns)


def _in_parts(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Yields groups that each take about the same memory to tokenize and to score."""
    part = []
    size = 0
    for document in documents:
        part.append(document)
        size += sum(map(len, document.texts + document.beside_texts)) + DOCUMENT_OVERHEAD_CHARS
        size += len(document.options) * CHOICE_OVERHEAD_CHARS
        if document.tokens:
            size += len(document.tokens.ids)
        if size >= tokens.PART_CHARS:
            yield part
            part = []
            size = 0
    if part:
        yield part


def _joined(segments: list[Segment]) -> str:
    return "".join([segment.text for segment in segments])


def _count_words(text: str) -> int:
    """Counts a block at a time, since a list of a long text's words would take gigabytes."""
    gaps = 0
    for start in range(0, len(text), tokens.PART_CHARS):
        gaps += _WHITESPACE.subn("", text[start : start + tokens.PART_CHARS])[1]
        if start and text[start - 1 : start + 1].isspace():
            gaps -= 1  # This gap was counted in both blocks.
    return gaps + 1


def _hashes(
    documents: list[Document], encoded: Encoded, specials: Specials
) -> tuple[pa.Array, pa.Array]:
    """Returns the two hashes by which a document is known in any corpus.

    The first covers its text alone. The second also covers all that a model sees of it.
    """
    text_hashes = []
    tokens_hashes = []
    special_tokens = repr(list(astuple(specials))).encode()
    spans = itertools.pairwise(bounds_of(encoded.lengths).tolist())
    for document, (start, end) in zip(documents, spans, strict=True):
        hasher = hashlib.blake2b(digest_size=8)
        for text in document.texts + document.beside_texts:
            hasher.update(len(text).to_bytes(8))
            for block in range(0, len(text), tokens.PART_CHARS):  # No long text is copied whole.
                hasher.update(text[block : block + tokens.PART_CHARS].encode())
        question = document.question
        of_text = hasher.copy()
        if question and question.rubric:  # Metrics that are defined otherwise are not paired.
            of_text.update(question.rubric.definition.encode())
        text_hashes.append(of_text.digest())

        hasher.update(special_tokens)
        hasher.update(encoded.ids[start:end].data)
        if encoded.scored is not None:
            hasher.update(encoded.scored[start:end].data)
        if encoded.turn_parts is not None:
            hasher.update(encoded.turn_parts[start:end].data)
        if question:  # Its other choices are scored too.
            hasher.update(ascii((question.pairs, question.options, question.answer)).encode())
        if question and question.rubric:
            hasher.update(ascii((question.rights, question.rubric.asks_greedy)).encode())
        tokens_hashes.append(hasher.digest())
    return _as_integers(text_hashes), _as_integers(tokens_hashes)


def _as_integers(digests: list[bytes]) -> pa.Array:
    return pa.array(np.frombuffer(b"".join(digests), "<u8"))
