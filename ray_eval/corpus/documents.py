"""What a record holds: a text, a prompt with its completion, or a chat."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.encoded import Encoded
from ray_eval.corpus.messages import is_scored, messages_in
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.corpus.tasks.posing import posed
from ray_eval.corpus.tasks.questions import Posed
from ray_eval.spec.job import Corpus

Skip = Literal["broken", "excluded", "unselected"]


class Place(NamedTuple):
    piece: Piece
    number: int | None

    def __str__(self) -> str:
        file = self.piece.file
        if self.number is None or file.format == "tokens":
            return str(file.location)
        if file.format in ("parquet", "arrow"):
            return f"{file.location}, row {self.number}"
        before = streams.lines_before(self.piece) if self.piece.start else 0
        return f"{file.location}, line {before + self.number}"


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    place: Place
    scored: list[bool]
    """For each message."""


class Document(NamedTuple):
    text: str
    """What is scored. Of a chat, that is the assistant's turns."""
    id: str | None = None
    domain: str | None = None
    context: str | Chat = ""
    """The prompt, or the whole chat."""
    skip: Skip | None = None
    """Why it is not scored. It still keeps its number."""
    tokens: Encoded | None = None
    """Where the corpus gives ids, of which `text` is the spelling."""
    question: Posed | None = None
    """Of a task. The text is then its right answer."""

    @property
    def held(self) -> list[str]:
        """All its text, scored or not."""
        if isinstance(self.context, str):
            return [self.context, self.text]
        return [message["content"] for message in self.context.messages]

    @property
    def options(self) -> Sequence[str]:
        return self.question.options if self.question else ()

    @property
    def scored(self) -> list[bool]:
        """For each text that it holds."""
        if isinstance(self.context, str):
            return [False, True]
        return self.context.scored


def document_of(record: Any, place: Place, corpus: Corpus) -> Document:
    file = place.piece.file
    if isinstance(record, dict):
        document = _of_fields(record, place, corpus)
    elif fields.are_named(corpus):
        raise InputError("this is a bare text, which has no fields. Name none, or give records.")
    else:
        document = Document(record or "", file.document_id, domain_named(file.domain))
    try:
        texts = *document.held, *document.options, document.id, document.domain
        size = sum(len(text.encode()) for text in texts if text)
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise InputError(f"{half} is half of a character. Fix or remove it.") from None
    if size > limits.RECORD_BYTES:
        raise InputError(limits.TOO_LONG)
    return document


def _of_fields(record: dict[str, Any], place: Place, corpus: Corpus) -> Document:
    context: str | Chat
    if question := posed(record, place, corpus) if corpus.task else None:
        context, text = question.pairs[question.answer]
    elif corpus.tokens_field:
        context = text = ""  # until its ids are spelled
    elif corpus.messages_field:
        before = messages_in(record, corpus.prompt_field) if corpus.prompt_field else []
        own = messages_in(record, corpus.messages_field)
        scored = [False] * len(before) + list(map(is_scored, own))
        context = Chat(before + own, _tools(record), place, scored)
        text = "".join(message["content"] for message in own if is_scored(message))
    else:
        context, text = _prompt(record, corpus), _text(record, fields.content_field(corpus))
    found = (
        fields.get(record, corpus.id_field) if corpus.id_field else fields.get(record, "id", None)
    )
    identifier = None if found is None else str(found)
    domain = _domain(record, place.piece.file, corpus)
    return Document(text, identifier, domain, context, question=question)


def domain_named(name: object) -> str | None:
    """Spaces round a name are no part of it, and an empty name is none."""
    return None if name is None else str(name).strip() or None


def _prompt(record: dict[str, Any], corpus: Corpus) -> str:
    prompt = _text(record, corpus.prompt_field) if corpus.prompt_field else ""
    if not corpus.input_field:
        return prompt
    has_input = fields.get(record, corpus.input_field, None) is not None
    parts = prompt, _text(record, corpus.input_field) if has_input else ""
    return "".join(f"{part}\n\n" for part in parts if part)


def _text(record: dict[str, Any], field: str) -> str:
    text = fields.get(record, field)
    if not isinstance(text, str | None):
        chat = " For a chat, use --messages-field." if isinstance(text, list) else ""
        raise InputError(
            f"the field {field!r} holds {fields.kind(text)}, not text. Fix the record, or name "
            f"another field with --text-field.{chat}"
        )
    return text or ""


def _domain(record: dict[str, Any], file: CorpusFile, corpus: Corpus) -> str | None:
    domain = fields.get(record, corpus.domain_field) if corpus.domain_field else file.domain
    if isinstance(domain, dict | list):
        raise InputError(
            f"the field {corpus.domain_field!r} holds {fields.kind(domain)}, not a domain's name. "
            "A dot goes into a nested record, as in meta.source."
        )
    return domain_named(domain)


def _tools(record: dict[str, Any]) -> list[Any] | None:
    """Parquet files often hold them as JSON in a string."""
    tools = fields.get(record, "tools", None)
    with contextlib.suppress(ValueError, RecursionError):
        tools = json.loads(tools) if isinstance(tools, str) else tools
    if tools and not isinstance(tools, list):
        raise InputError(f"the field 'tools' holds {fields.kind(tools)}. Give a list of tools.")
    return tools or None
