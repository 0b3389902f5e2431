"""Makes a document of a record: a text, a prompt with its completion, a chat or a question."""

import contextlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields, limits
from ray_eval.corpus.chats import (
    Chat,
    check_no_media,
    check_not_chat,
    read_beside,
    read_chat,
)
from ray_eval.corpus.encoded import Encoded
from ray_eval.corpus.fields import Record
from ray_eval.corpus.lm_eval.rendered import RenderedCorpus, question_of
from ray_eval.corpus.pieces import CorpusFile
from ray_eval.corpus.prompts import RenderedQuestion, render_question
from ray_eval.corpus.streams import Place
from ray_eval.spec.job import Corpus

Skip = Literal["broken", "excluded", "empty", "too short", "unselected"]


class Document(NamedTuple):
    text: str
    """What is scored. Of a chat, that is the assistant's reasoning and content."""
    id: str | None = None
    domain: str | None = None
    context: str | Chat = ""
    """The prompt, or the whole chat."""
    skip: Skip | None = None
    """Why it is not scored. It still keeps its number."""
    tokens: Encoded | None = None
    """The ids, if the corpus gives them. `text` is then what they decode to."""
    question: RenderedQuestion | None = None
    """The question, in a task. `text` is then its right answer."""
    file_number: int = 0
    rows: int = 1
    """How many rows of its file it lies after the document before: 0 within a packed row."""

    def skipped(self, why: Skip) -> "Document":
        """Returns only what says which record it was."""
        return Document("", self.id, self.domain, "", why, None, None, self.file_number, self.rows)

    @property
    def texts(self) -> list[str]:
        """Returns all of its texts, scored or not."""
        if isinstance(self.context, str):
            return [self.context, self.text]
        return self.context.contents

    @property
    def scored(self) -> list[bool]:
        """Says which of `texts` are scored."""
        if isinstance(self.context, str):
            return [False, True]
        return self.context.scored

    @property
    def beside_texts(self) -> list[str]:
        """Returns what a chat holds besides `texts`."""
        return [] if isinstance(self.context, str) else self.context.beside_content

    @property
    def scored_chars(self) -> int:
        """Returns the length of what is scored, with a chat's tool calls."""
        if isinstance(self.context, str):
            return len(self.text)
        return len(self.text) + len(self.context.scored_calls)

    @property
    def options(self) -> Sequence[str]:
        return self.question.options if self.question else ()


def make_document(record: Any, place: Place, corpus: Corpus) -> Document:
    """Makes a document of a record with fields, or of a bare text."""
    file = place.piece.file
    if isinstance(record, dict):
        document = _from_fields(record, place, corpus)
    elif fields.are_named(corpus):
        raise InputError("this is a bare text, which has no fields. Name none, or give records.")
    else:
        domain = _domain_name(file.domain)
        document = Document(record or "", file.document_id, domain, file_number=file.number)

    texts = [
        *document.texts,
        *document.beside_texts,
        *document.options,
        document.id,
        document.domain,
    ]
    try:
        size = sum(len(text.encode()) for text in texts if text)
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise InputError(f"{half} is half of a character. Fix or remove it.") from None
    if size > limits.RECORD_BYTES:
        raise InputError(limits.TOO_LONG)
    return document


def broken_document(record: Any, file: CorpusFile, corpus: Corpus) -> Document:
    """Stands for a broken record, and has its id if that can still be read."""
    identifier = file.document_id
    if isinstance(record, dict):
        with contextlib.suppress(InputError):
            identifier = _read_id(record, corpus)
    if identifier:  # It may hold half a character.
        identifier = identifier.encode(errors="backslashreplace").decode()
    return Document("", identifier, skip="broken", file_number=file.number)


def _domain_name(name: object) -> str | None:
    """Returns the name without the spaces round it, or None if that leaves nothing."""
    if name is None:
        return None
    return str(name).strip() or None


def _from_fields(record: Record, place: Place, corpus: Corpus) -> Document:
    context: str | Chat
    question = None
    if corpus.task:
        if isinstance(corpus, RenderedCorpus):
            question = question_of(record, place)
        else:
            question = render_question(record, place, corpus)
        context, text = question.pairs[question.answer]
    elif corpus.tokens_field:
        context = ""
        text = ""  # The ids are decoded once the tokenizer is known.
    elif corpus.messages_field:
        context = read_chat(record, corpus, place)
        text = context.scored_text
    else:
        context = _read_prompt(record, corpus)
        text = _read_text(record, fields.content_field(corpus))
    identifier = _read_id(record, corpus)
    file = place.piece.file
    domain = _read_domain(record, file, corpus)
    return Document(text, identifier, domain, context, question=question, file_number=file.number)


def _read_prompt(record: Record, corpus: Corpus) -> str:
    if not corpus.prompt_field:
        return ""
    beside = read_beside(record, corpus)
    check_no_media(beside, corpus)
    check_not_chat(beside, corpus)
    prompt = _read_text(record, corpus.prompt_field)
    if not corpus.input_field:
        return prompt
    parts = [prompt]
    if fields.get(record, corpus.input_field, None) is not None:
        parts.append(_read_text(record, corpus.input_field))
    return "".join(f"{part}\n\n" for part in parts if part)


def _read_text(record: Record, field: str) -> str:
    text = fields.get(record, field)
    if not isinstance(text, str | None):
        hint = " For a chat, use --messages-field." if isinstance(text, list) else ""
        raise InputError(
            f"the field {field!r} holds {fields.describe_type(text)}, not text. Fix the record, "
            f"or name another field with --text-field.{hint}"
        )
    return text or ""


def _read_id(record: Record, corpus: Corpus) -> str | None:
    if corpus.id_field:
        value = fields.get(record, corpus.id_field)
    else:
        value = fields.get(record, "id", None)
    return None if value is None else str(value)


def _read_domain(record: Record, file: CorpusFile, corpus: Corpus) -> str | None:
    domain = fields.get(record, corpus.domain_field) if corpus.domain_field else file.domain
    if isinstance(domain, dict | list):
        raise InputError(
            f"the field {corpus.domain_field!r} holds {fields.describe_type(domain)}, not a "
            "domain's name. A dot goes into a nested record, as in meta.source."
        )
    return _domain_name(domain)
