"""What the assistant emits, under each family's template, against parts written by hand."""

import pytest

from ray_eval import Corpus
from ray_eval.corpus.chat_templates import ChatTemplate
from ray_eval.corpus.chats import read_chat
from ray_eval.corpus.turns import ChatCutter
from tests.support.chat_templates import (
    CHATML,
    GEMMA,
    LLAMA_3,
    MARKERS,
    MISTRAL,
    QWEN_3,
    assistant,
    tool,
    user,
)

F = 'f({"x": 1})'
G = 'g({"x": 1})'
THINKS = "<think>\nhm\n</think>\n\n"
NO_THOUGHT = "markup:<think>\n\n</think>\n\n"
THOUGHT = ["markup:<think>\n", "reasoning:hm", "markup:\n</think>\n\n"]
IM_END = "end_of_turn:<|im_end|>"


def emitted(source, messages, tools=None, added=""):
    """Also checks that the segments make up the chat as it is rendered, and what is `added`."""
    template = ChatTemplate(source, (("bos_token", "<s>"), ("eos_token", "</s>")))
    corpus = Corpus(source="chats", messages_field="messages")
    chat = read_chat({"messages": messages, "tools": tools}, corpus, "line 1")
    segments = ChatCutter(template, [*MARKERS, "<s>", "</s>", "\n"]).segments(chat)
    rendered = template.render(template.fitted(chat).messages, chat.variables)
    assert "".join(text for text, _ in segments) == rendered + added
    return [f"{part.label}:{text}" for text, part in segments if part.label != "prompt"]


@pytest.mark.parametrize(
    ("template", "ending"),
    [(CHATML, "<|im_end|>"), (LLAMA_3, "<|eot_id|>"), (MISTRAL, "</s>"), (GEMMA, "<end_of_turn>")],
    ids=["ChatML", "Llama 3", "Mistral", "Gemma"],
)
def test_a_turn_is_its_content_and_its_ending_with_inline_reasoning_apart(template, ending):
    messages = [user("a"), assistant("a"), user("b"), assistant("no", weight=0)]
    messages += [user(ending), assistant(THINKS + "b")]
    end = f"end_of_turn:{ending}"
    assert emitted(template, messages) == ["content:a", end, *THOUGHT, "content:b", end]


@pytest.mark.parametrize(
    "thinking",
    [
        lambda content: assistant(THINKS + content),
        lambda content: assistant(f"hm</think>{content}"),
        lambda content: assistant(content, reasoning_content="hm\n"),
    ],
    ids=["inline", "without an opening", "field"],
)
def test_qwen_3_keeps_only_the_last_reasoning_however_it_is_given(thinking):
    found = emitted(QWEN_3, [user("q"), thinking("a"), user("r"), thinking("b")])
    assert found == ["content:a", IM_END, *THOUGHT, "content:b", IM_END]
    assert emitted(QWEN_3, [user("q"), thinking("")]) == [*THOUGHT, IM_END]


AGENT = [
    *(user("q"), assistant(None, "f"), tool(F), assistant("a")),
    *(user("r"), assistant(None, "f", weight=0), tool("1"), assistant("b", "f", "g")),
]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            LLAMA_3,
            [
                *(f"tool_call:{F}", "end_of_turn:<|eom_id|>"),
                *("content:a", "end_of_turn:<|eot_id|>"),
                *(f"tool_call:{F}{G}", "end_of_turn:<|eom_id|>"),
            ],
        ),
        (
            QWEN_3,
            [
                *(f"tool_call:<tool_call>{F}</tool_call>", IM_END, "content:a", IM_END),
                *(NO_THOUGHT, "content:b"),
                *(f"tool_call:\n<tool_call>{F}</tool_call>\n<tool_call>{G}</tool_call>", IM_END),
            ],
        ),
        (
            MISTRAL,
            [
                *(f"tool_call:[TOOL_CALLS]{F}", "end_of_turn:</s>"),
                *("content:a", "end_of_turn:</s>"),
                *(f"tool_call:[TOOL_CALLS]{F}{G}", "end_of_turn:</s>"),
            ],
        ),
        (CHATML, [IM_END, "content:a", IM_END, "content:b", IM_END]),
    ],
    ids=["Llama 3", "Qwen3", "Mistral", "a template without tools"],
)
def test_tool_calls_count_as_the_template_writes_them(template, expected):
    assert emitted(template, AGENT, [{"name": "f"}]) == expected


def test_reasoning_before_a_tool_call_may_quote_it():
    call = f"<tool_call>{F}</tool_call>"
    found = emitted(QWEN_3, [user("q"), assistant(None, "f", reasoning_content=call), tool("1")])
    assert found == [THOUGHT[0], f"reasoning:{call}", THOUGHT[2], f"tool_call:{call}", IM_END]


def test_what_the_generation_prompt_holds_is_not_emitted():
    source = QWEN_3.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")
    found = emitted(source, [user("q"), assistant("a"), user("r"), assistant(THINKS + "b")])
    assert found == ["content:a", IM_END, *THOUGHT[1:], "content:b", IM_END]


def test_sharegpts_function_call_is_a_tool_call():
    messages = [{"from": "human", "value": "q"}, {"from": "function_call", "value": F}]
    assert emitted(CHATML, messages) == [f"tool_call:{F}", IM_END]


def test_a_turn_that_only_the_next_role_ends():
    source = (
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}{% endfor %}"
    )
    messages = [user("q"), assistant(None, "f"), tool("1"), assistant("a")]
    assert emitted(source, messages, added="<|user|>") == [
        *("tool_call:f()", "end_of_turn:<|tool|>"),
        *("content:a", "end_of_turn:<|user|>"),
    ]


def test_what_follows_the_last_turns_ending_is_not_emitted():
    messages = [user("q"), assistant(None, "f")]
    found = emitted(QWEN_3 + "{{ eos_token if not add_generation_prompt }}", messages)
    assert found == [NO_THOUGHT, f"tool_call:<tool_call>{F}</tool_call>", IM_END]


def test_a_tools_reply_is_not_emitted_when_the_turns_text_follows_it():
    source = (
        "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>"
        "{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}"
        "{% if m.tool_calls %}<|tool|>{% for r in messages if r.role == 'tool' %}{{ r.content }}"
        "{% endfor %}{% endif %}{{ m.content }}{{ eos_token if m.content }}{% endfor %}"
    )
    assert emitted(source, [user("q"), assistant("a", "f"), tool("1")]) == [
        *("tool_call:f()", "end_of_turn:<|tool|>", "content:a", "end_of_turn:</s>")
    ]


def test_a_template_that_shows_only_the_first_call():
    source = LLAMA_3.replace("call in m.tool_calls", "call in m.tool_calls[:1]")
    found = emitted(source, [user("q"), assistant(None, "f", "g"), tool("1")])
    assert found == [f"tool_call:{F}", "end_of_turn:<|eom_id|>"]


def test_a_generation_prompt_that_begins_like_the_ending():
    source = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    found = emitted(source, [user("q"), assistant(None, "f"), tool("1"), assistant("a")])
    assert found == [IM_END, "content:a", IM_END]


def test_a_greeting_before_the_first_question():
    check = "{{ raise_exception('no question') if 'user' not in messages | map(attribute='role') }}"
    messages = [{"role": "system", "content": "s"}, assistant("a"), user("q"), assistant("b")]
    assert emitted(check + CHATML, messages) == ["content:a", IM_END, "content:b", IM_END]


def test_a_field_that_only_the_template_knows_is_emitted():
    source = CHATML.replace("{{ m.content }}", "{{ m.content }}{{ m.actions }}")
    found = emitted(source, [user("q"), assistant("a", actions="go"), user("r")])
    assert found == ["content:a", "markup:go", IM_END]
