"""What a record holds: a text, a prompt with its completion, or a chat."""

import contextlib
import json
from typing import Any, Literal, NamedTuple

from ray_eval.core.errors import InputError, suggest
from ray_eval.corpus import fields, limits, streams
from ray_eval.corpus.pieces import CorpusFile, Piece
from ray_eval.spec.job import Corpus

_ROLES = ("assistant", "developer", "function", "ipython", "system", "tool", "user")

Skip = Literal["broken", "excluded", "unselected"]


class Place(NamedTuple):
    piece: Piece
    number: int | None

    def __str__(self) -> str:
        file = self.piece.file
        if self.number is None:
            return str(file.location)
        if file.format in ("parquet", "arrow"):
            return f"{file.location}, row {self.number}"
        before = streams.lines_before(self.piece) if self.piece.start else 0
        return f"{file.location}, line {before + self.number}"


class Chat(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[Any] | None
    place: Place


class Document(NamedTuple):
    text: str
    """What is scored. Of a chat, that is the assistant's turns."""
    id: str | None = None
    domain: str | None = None
    context: str | Chat = ""
    """The prompt, or the whole chat."""
    skip: Skip | None = None
    """Why it is not scored. It still keeps its number."""

    @property
    def held(self) -> list[str]:
        """All its text, scored or not."""
        if isinstance(self.context, str):
            return [self.context, self.text]
        return [message["content"] for message in self.context.messages]

    @property
    def scored(self) -> list[bool]:
        """For each text that it holds."""
        if isinstance(self.context, str):
            return [False, True]
        return [message["role"] == "assistant" for message in self.context.messages]


def document_of(record: Any, place: Place, corpus: Corpus) -> Document:
    file = place.piece.file
    if isinstance(record, dict):
        document = _of_fields(record, place, corpus)
    elif fields.are_named(corpus):
        raise InputError("this is a bare text, which has no fields. Name none, or give records.")
    else:
        document = Document(record or "", file.document_id, file.domain)
    try:
        size = sum(
            len(text.encode()) for text in (*document.held, document.id, document.domain) if text
        )
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise InputError(f"{half} is half of a character. Mend or remove it.") from None
    if size > limits.RECORD_BYTES:
        raise InputError(limits.TOO_LONG)
    return document


def _of_fields(record: dict[str, Any], place: Place, corpus: Corpus) -> Document:
    context: str | Chat = _text(record, corpus.prompt_field) if corpus.prompt_field else ""
    if corpus.messages_field:
        messages = _messages(record, corpus.messages_field)
        context = Chat(messages, _tools(record), place)
        text = "".join(m["content"] for m in messages if m["role"] == "assistant")
    else:
        text = _text(record, fields.content_field(corpus))
    found = (
        fields.get(record, corpus.id_field) if corpus.id_field else fields.get(record, "id", None)
    )
    identifier = None if found is None else str(found)
    return Document(text, identifier, _domain(record, place.piece.file, corpus), context)


def _text(record: dict[str, Any], field: str) -> str:
    text = fields.get(record, field)
    if not isinstance(text, str | None):
        chat = " A chat goes by --messages-field." if isinstance(text, list) else ""
        raise InputError(
            f"the field {field!r} holds {fields.kind(text)}, not text. Mend the record, or name "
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
    return None if domain is None else str(domain)


def _tools(record: dict[str, Any]) -> list[Any] | None:
    """Parquet files often hold them as JSON in a string."""
    tools = fields.get(record, "tools", None)
    with contextlib.suppress(ValueError, RecursionError):
        tools = json.loads(tools) if isinstance(tools, str) else tools
    if tools and not isinstance(tools, list):
        raise InputError(f"the field 'tools' holds {fields.kind(tools)}. Give a list of tools.")
    return tools or None


def _messages(record: dict[str, Any], field: str) -> list[dict[str, Any]]:
    given = fields.get(record, field)
    given = [] if given is None else given
    if not isinstance(given, list) or not all(
        isinstance(one, dict) and "role" in one and isinstance(one.get("content"), str | None)
        for one in given
    ):
        raise InputError(
            f"the field {field!r} is not a list of messages. Write each as "
            '{"role": "user", "content": "..."}.'
        )
    if len(given) > limits.MESSAGES:
        raise InputError(f"a chat may have {limits.MESSAGES:,} messages at most. Split it.")
    for role in (one["role"] for one in given if one["role"] not in _ROLES):
        raise InputError(f"{role!r} is not a role. {suggest(str(role), _ROLES)}")
    # Parquet gives each message the keys of all, and templates ask which keys there are.
    return [{"content": ""} | {k: v for k, v in one.items() if v is not None} for one in given]
