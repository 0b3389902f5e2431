"""A chat reaches its template as it was written, unless the template would lose some of it."""

import copy
import re
import sys
from datetime import datetime
from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from ray_eval import Corpus, InputError
from ray_eval.corpus.chat_templates import ChatTemplate
from ray_eval.corpus.chats import read_chat
from ray_eval.corpus.turns import ChatCutter
from tests.support.chat_templates import user

SPECIALS = {"bos_token": "<BOS>", "eos_token": "<EOS>"}
REAL = sorted(Path(sys.prefix).glob("trl/trl/chat_templates/*.jinja"))


def cut(source, record, markers=()):
    chat = read_chat(copy.deepcopy(record), Corpus(source="c", messages_field="messages"), "line 1")
    template = ChatTemplate(source, tuple(SPECIALS.items()))
    return ChatCutter(template, [*markers, *SPECIALS.values()]).segments(chat)


def said(content, *calls, **more):
    return {"role": "assistant", "content": content, **more} | (
        {"tool_calls": list(calls)} if calls else {}
    )


def call(name="tide", arguments=None):
    function = {"name": name, "arguments": arguments or {"port": "ARGUMENT"}}
    return {"id": f"{name}12345", "type": "function", "function": function}


def reply(content, name="tide"):
    return {"role": "tool", "name": name, "tool_call_id": f"{name}12345", "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


STRINGS = "{{ m.content if m.content is string }}"
EACH_PART = "{% for part in m.content %}({{ part.text }}){% endfor %}"
CALL = "{% for c in m.tool_calls %}{{ c.function.name }}ARGUMENTS{% endfor %}" + STRINGS
BY_KEY = "{% if c.function.arguments is mapping %}:{{ c.function.arguments.port }}{% endif %}"
SHARED_CALL = {"from": "function_call", "value": '{"name":"f","arguments":{"port":1}}'}


@pytest.mark.parametrize(
    ("turn", "message", "expected"),
    [
        ("{{ 'call' if m.content is none else m.content }}", said(None, call()), "call"),
        ("{{ 'key' if 'content' in m }}" + STRINGS, {"role": "user"}, ""),
        ("{{ m.content }}", said(None, call()), ""),
        ("{{ '' + m.content }}", said(None, call()), ""),
        ("{{ m.content if m.content is string else m.content | join('+', 'text') }}", None, "a+b"),
        ("{{ m.content }}", None, "ab"),
        ("{{ m.content if m.content is string else m.content | tojson }}", None, "ab"),
        (STRINGS, None, "ab"),
        (EACH_PART, None, "(a)(b)"),
        (EACH_PART, said("a"), "(a)"),
        ("{{ m.content.hour if m.content is mapping else m.content }}", reply({"hour": 6}), "6"),
        ("{{ '' + m.content }}", reply({"hour": 6}), '{"hour": 6}'),
        (
            "{{ m.role[0] if m.content == 'd' }}" + STRINGS,
            {"role": "developer", "content": "d"},
            "dd",
        ),
        ("{{ m.content if m.role != 'developer' }}", {"role": "developer", "content": "d"}, "d"),
        (CALL.replace("ARGUMENTS", BY_KEY), said("", call("f", '{"port": 1}')), "f:1"),
        (
            CALL.replace("ARGUMENTS", "{{ '' + c.function.arguments }}"),
            *(said("", call("f", {"port": 1})), 'f{"port": 1}'),
        ),
        (CALL.replace("ARGUMENTS", BY_KEY), SHARED_CALL, "f:1"),
        (STRINGS, SHARED_CALL, SHARED_CALL["value"]),
    ],
)
def test_a_message_keeps_its_form_if_the_template_takes_it(turn, message, expected):
    source = "{% for m in messages %}" + turn + "|{% endfor %}"
    messages = [user("q"), message or said(parts("a", "b"))]
    rendered = "".join(text for text, _ in cut(source, {"messages": messages}))
    assert rendered.split("|")[1] == expected


def test_a_role_that_the_template_drops_is_refused():
    source = "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}{% endfor %}"
    messages = [user("q"), {"role": "context", "content": "c"}, said("a")]
    with pytest.raises(InputError, match="no place for the role 'context'"):
        cut(source, {"messages": messages})


PORT = {"port": {"type": "string", "description": "d"}}
SCHEMA = {"type": "object", "properties": PORT, "required": ["port"]}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "U0", "parameters": SCHEMA}}
]
SYSTEM = {"role": "system", "content": "U0"}
# Each text says what it is: U is given to the model, R is reasoning and A is content.
CHATS = [
    [SYSTEM, user("U1"), said("A1"), user("U2"), said("A2")],
    [SYSTEM, said("A1"), user("U2"), said("A2")],
    [user("U1"), said("A1"), said("A2"), user("U2")],
    [user("U1"), said("<think>\nR1\n</think>\n\nA1"), user("U2"), said("<think>R2</think>A2")],
    [user("U1"), said("A1", reasoning_content="R1"), user("U2"), said("A2", thinking="R2")],
    [user("U1"), said("", call(), reasoning_content="R1"), reply("U2"), said("A2")],
    [user("U1"), said("A1", call()), reply("U2"), said("A2")],
    [user("U1"), said("", call(), call("moon")), reply("U2"), reply("U3", "moon"), said("A2")],
    [user("U1"), said("", call()), reply("U2"), said("", call("moon")), reply("U3", "moon")],
]
MARKER = re.compile(r"<\|[\w:]+\|?>|<\w+\|>|<\uff5c.+?\uff5c>|\[/?[A-Z_]+\]|</?\w+>")


@pytest.mark.long
@pytest.mark.parametrize("file", REAL or [None], ids=lambda file: file and file.stem)
def test_real_templates_against_transformers(file):
    assert file, "The Makefile installs TRL's templates."
    source = file.read_text()
    tried = 0
    for messages in CHATS:
        for variables in {}, {"enable_thinking": False}:
            tools = TOOLS if any("tool_calls" in message for message in messages) else None
            given = {"strftime_now": datetime(2025, 1, 1).strftime, **SPECIALS, **variables}
            try:
                (expected,), _ = render_jinja_template(
                    [copy.deepcopy(messages)], tools, chat_template=source, **given
                )
            except Exception:
                expected = ""
            if "U2" not in expected:  # It refuses this chat, or reads only parts.
                continue
            tried += 1
            record = {"messages": messages, "tools": tools, "chat_template_kwargs": variables}
            segments = cut(source, record, MARKER.findall(source))
            assert "".join(text for text, _ in segments).startswith(expected)
            labels = {"U": "prompt", "R": "reasoning", "A": "content"}
            for text, part in segments:
                kinds = {labels[kind] for kind in re.findall(r"\b([URA])\d\b", text)}
                assert kinds <= {part.label}, (messages, text)
                assert "ARGUMENT" not in text or part.label == "tool_call", (messages, text)
    assert tried or ChatTemplate(source, ())._needs_parts
