"""Checks that a server's chat template prompts its model with the reference's tokens."""

import itertools
import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from ray_eval.corpus.chat_templates import with_functions
from ray_eval.corpus.chats import Chat
from ray_eval.corpus.messages import CALLS_AS_TEXT, Message, as_function
from ray_eval.corpus.selection import Batch, selected
from ray_eval.corpus.tokenizer import Tokenizer
from ray_eval.engines.served import Refused
from ray_eval.spec.job import Corpus
from ray_eval.steps.context import Context
from ray_eval.steps.pairs import Pair
from ray_eval.steps.prepare import batches_of
from ray_eval.store.records import TemplateCheck

if TYPE_CHECKING:
    from ray_eval.engines.server.engine import Client

MOST_CHATS = 32
_MOST_READ = 2000
_TOKENS_SHOWN = 8


def template_checks(
    pair: Pair, tokenizer: Tokenizer, client: "Client", context: Context
) -> list[TemplateCheck]:
    """Returns none if the server does not say how it renders a chat."""
    evaluation = pair.reference
    context.progress.status("Checking the chat template")
    batches = batches_of(evaluation.corpus, evaluation.windowing.rule.reading, context)
    read = partial(_varied_chats, evaluation.corpus.given, tokenizer, evaluation.windowing.size)
    chats = next(context.executor.map(read, [batches]))

    def check(named: tuple[str, Chat]) -> TemplateCheck | None:
        document_id, chat = named
        try:
            ids = client.api.render(_request(chat))
        except Refused as error:
            return TemplateCheck(document_id=document_id, verdict="inconclusive", reason=str(error))
        if ids is None:
            return None
        # Some templates state the date, and the server may be in another time zone.
        expected = [_ids(chat, tokenizer, days) for days in (0, -1, 1)]
        if ids in expected:
            return TemplateCheck(document_id=document_id, verdict="pass")
        reason = _first_difference(ids, expected[0], tokenizer)
        return TemplateCheck(document_id=document_id, verdict="fail", reason=reason)

    return [one for one in client.map(check, chats, evaluation.windowing.size) if one]


def _varied_chats(
    corpus: Corpus, tokenizer: Tokenizer, longest: int, batches: list[Batch]
) -> list[tuple[str, Chat]]:
    """Takes chats of each shape in turn, without their last scored turn and what follows it."""
    assert tokenizer.chat_template
    by_shape: dict[object, list[tuple[str, Chat]]] = {}
    for document_id, whole in itertools.islice(_chats(corpus, batches), _MOST_READ):
        last = max(number for number, is_scored in enumerate(whole.scored) if is_scored)
        keys = frozenset((message["role"], *message) for message in whole.messages[:last])
        alike = by_shape.setdefault((keys, *whole.variables), [])
        if last and len(alike) < MOST_CHATS:
            chat = tokenizer.chat_template.fitted(whole)
            chat = chat._replace(messages=chat.messages[:last], place=None)
            if len(_ids(chat, tokenizer, 0)) < longest:
                alike.append((document_id, chat))
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_shape.values()))
    return list(filter(None, in_turn))[:MOST_CHATS]


def _chats(corpus: Corpus, batches: list[Batch]) -> Iterator[tuple[str, Chat]]:
    documents = itertools.chain.from_iterable(selected(batch, corpus) for batch in batches)
    for number, document in enumerate(documents):
        if isinstance(document.context, Chat) and document.scored_chars:
            yield document.id or str(number), document.context


def _ids(chat: Chat, tokenizer: Tokenizer, days: int) -> list[int]:
    assert tokenizer.chat_template
    today = datetime.now(UTC) + timedelta(days)
    variables = {"strftime_now": today.strftime} | chat.variables
    text = tokenizer.chat_template.render(chat.messages, variables, add_generation_prompt=True)
    return list(next(tokenizer.ids_of([text])).tolist())


def _request(chat: Chat) -> dict[str, Any]:
    """Returns the chat as a client of OpenAI's API sends it."""
    request: dict[str, Any] = {"messages": list(map(_message, chat.messages))}
    if chat.tools:
        request["tools"] = [one if "function" in one else as_function(one) for one in chat.tools]
    variables = {key: value for key, value in chat.variables.items() if key != "tools"}
    return request | {"chat_template_kwargs": variables} if variables else request


def _message(message: Message) -> Message:
    def with_text_arguments(function: dict[str, Any]) -> dict[str, Any]:
        given = function.get("arguments") or {}
        text = (
            given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
        )
        return function | {"arguments": text}

    sent = {key: value for key, value in message.items() if key != CALLS_AS_TEXT}
    if message.get("tool_calls"):
        calls = with_functions(message["tool_calls"], with_text_arguments)
        nested = [call if "function" in call else as_function(call) for call in calls]
        sent["tool_calls"] = [{"id": "call", "type": "function"} | call for call in nested]
    return {"tool_call_id": "call"} | sent if message["role"] == "tool" else sent


def _first_difference(ids: list[int], expected: list[int], tokenizer: Tokenizer) -> str:
    place = len(os.path.commonprefix([ids, expected]))  # noqa: RUF071 (they are ids)

    shared = expected[max(place - _TOKENS_SHOWN, 0) : place]

    def text(tokens: list[int]) -> str:
        added = tokenizer.decode_next(shared, *tokens)[1]
        return f"{added!r} (id {tokens[0]})" if tokens else "nothing more"

    before = tokenizer.decode_next(shared)[0]
    where = f"At token {place:,}, after {before!r}," if place else "At the start,"
    following = slice(place, place + _TOKENS_SHOWN)
    own, other = text(ids[following]), text(expected[following])
    return f"{where} the server has {own} and the reference {other}."
