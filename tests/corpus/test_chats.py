"""Only completions and the assistant's turns are scored and counted."""

import polars as pl
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ray_eval
from ray_eval import InputError
from tests.support import flawed, runs, tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.engines import uniform

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = "{% for m in messages %}[{{ m.role[0] }}]{{ m.content | trim }}{{ eos_token }}{% endfor %}"


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def with_template(template, specials="eos"):
    tokenizer = tiny.byte_tokenizer(specials)
    tokenizer.chat_template = template
    return tokenizer


def loss(model, ids, scored):
    with torch.no_grad():
        logprobs = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
    return -sum(logprobs[place - 1, ids[place]].item() for place in scored)


@pytest.mark.parametrize("protocol", ["sliding", "chunked", "lm-eval"])
def test_a_completion_costs_what_it_costs_within_the_whole_text(tmp_path, gpt2, protocol):
    pairs = [(letters(a), letters(b, 1)) for a, b in [(0, 5), (3, 40), (70, 2), (15, 1), (9, 0)]]
    records = [{"prompt": prompt, "Completion": completion} for prompt, completion in pairs]
    tables = runs.evaluate(tmp_path, records, gpt2, None, protocol)

    whole = runs.evaluate(tmp_path, ["".join(p) for p in pairs], gpt2, None, protocol)
    rows = whole["tokens"].select("document", "position", "context", "nll").rows()
    wanted = [row for row in rows if row[1] >= len(pairs[row[0]][0])]
    found = tables["tokens"].select("document", "position", "context", "nll").rows()
    assert [row[:3] for row in found] == [row[:3] for row in wanted]
    assert [row[3] for row in found] == pytest.approx([row[3] for row in wanted], rel=1e-5)
    result = tables["result"]
    assert [result[n] for n in ("tokens", "bytes", "tokens_left_out")] == [48, 48, 0]
    assert result["documents_skipped"] == 1
    assert result["windows"] < whole["result"]["windows"]


def test_a_token_that_straddles_is_scored_for_the_bytes_of_the_completion(tmp_path):
    tokenizer = tiny.byte_tokenizer("eos", [("a", "b")])
    tables = runs.evaluate(tmp_path, [{"prompt": "éa", "completion": "b é"}], tokenizer, uniform())
    assert tables["tokens"]["token_id"].to_list() == [256, 32, 0xC3, 0xA9]
    assert [tables["result"][n] for n in ("bytes", "chars", "words")] == [4, 3, 2]


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_is_fed_as_its_template_renders_it(tmp_path, opening):
    llama = tiny.save(tmp_path / "model", "llama", with_template(opening + TURNS, "adds-bos"))
    records = [chat("ok", " ok\n", "[a]", "é"), chat("alone")]
    tables = runs.evaluate(tmp_path, records, llama, None, context=32)

    start = [257] if opening else []
    ids = [*start, *b"[u]ok", 256, *b"[a]ok", 256, *b"[u][a]", 256, *"[a]é".encode(), 256]
    scored = [len(start) + place for place in (9, 10, 22, 23)]
    expected = loss(AutoModelForCausalLM.from_pretrained(llama), ids, scored)
    result = tables["result"]
    assert result["nll"] == pytest.approx(expected, rel=1e-5)
    assert [result[n] for n in ("tokens", "bytes", "chars", "documents_skipped")] == [4, 4, 3, 1]


def test_a_real_template_against_a_plain_loop(tmp_path):
    messages = chat("Name a colour.", "Blue, I think.", "Another?", "Grün.")["messages"]
    theirs = AutoTokenizer.from_pretrained(INSTRUCT)
    ids, scored = theirs.apply_chat_template(messages)["input_ids"], []
    for turn in 1, 3:
        start = len(
            theirs.apply_chat_template(messages[:turn], add_generation_prompt=True).input_ids
        )
        scored += range(start, ids.index(theirs.eos_token_id, start))
    expected = loss(AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype="float32"), ids, scored)

    result = runs.evaluate(tmp_path, [{"messages": messages}], INSTRUCT, None, context=128)[
        "result"
    ]
    assert (result["tokens"], result["bytes"]) == (len(scored), len("Blue, I think.Grün.".encode()))
    assert result["nll"] == pytest.approx(expected, rel=1e-5)


def test_a_template_may_rewrite_a_turn_and_sees_a_fixed_date(tmp_path):
    template = "{{ strftime_now('%Y') }}" + TURNS.replace("m.content", "m.content.split('/')[-1]")
    tokenizer = with_template(template)
    assert runs.converted(tokenizer).chat_template.render([]) == "2025"
    tables = runs.evaluate(tmp_path, [chat("q", "thought/said")], tokenizer, uniform())
    assert bytes(tables["tokens"]["token_id"].to_list()) == b"said"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": "hello"}, "is not a list of messages"),
        ({"messages": [{"speaker": "gpt", "value": "a"}]}, "is not a list of messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not text .image"),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "Did you mean 'assistant'"),
        (chat(*"a" * 1001), "1,000 messages at most"),
        (chat(*"abcd"), "template cannot render this .*too many turns"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_chat_is_named(tmp_path, record, message):
    check = "{% if messages | length > 2 %}{{ raise_exception('too many turns') }}{% endif %}"
    with pytest.raises(InputError, match=rf"c\.jsonl, line 2: .*{message}"):
        runs.evaluate(tmp_path, [chat(*"ab"), record], with_template(check + TURNS), uniform())


@pytest.mark.parametrize("tools", [[{"name": "abc"}], '[{"name": "abc"}]'])
def test_tools_reach_the_template(tmp_path, tools):
    tokenizer = with_template("{{ tools[0].name }}" + TURNS)
    tables = runs.evaluate(tmp_path, [chat("q", "a") | {"tools": tools}], tokenizer, uniform())
    assert tables["tokens"]["position"].to_list() == [len("abc[u]q.[a]")]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def part(text):
    return {"type": "text", "text": text}


CONTEXT = [said("system", "s"), said("user", "q"), said("assistant", "no"), said("user", "r")]


@pytest.mark.parametrize("form", ["jsonl", "parquet", "frame"])
@pytest.mark.parametrize(
    "record",
    [
        {
            "messages": [
                *CONTEXT[:2],
                CONTEXT[2] | {"weight": 0},
                CONTEXT[3],
                said("assistant", "yes", weight=1),
            ]
        },
        {
            "messages": [
                *CONTEXT[:2],
                CONTEXT[2] | {"train": False},
                CONTEXT[3],
                said("assistant", "yes"),
            ]
        },
        {"prompt": CONTEXT, "completion": [said("assistant", "yes")]},
        {
            "prompt": [said(one["role"], [part(one["content"])]) for one in CONTEXT],
            "completion": [said("assistant", [part("y"), part("es")])],
        },
        {
            "system": "s",
            "conversations": [
                *(shared("human", "q"), shared("gpt", "no", weight=0)),
                *(shared("human", "r"), shared("gpt", "yes")),
            ],
        },
    ],
    ids=["weight", "train", "prompt and completion", "parts", "ShareGPT"],
)
def test_one_chat_in_each_form_that_people_save(tmp_path, record, form):
    source = write_jsonl(tmp_path / "chat.jsonl", [record])
    if form != "jsonl":
        source = pl.read_ndjson(source)
    if form == "parquet":
        source.write_parquet(source := tmp_path / "chat.parquet")
    job = {"corpora": [source], "protocols": {"context": 64}}
    tables = runs.evaluate(tmp_path, [], with_template(flawed.TURNS), engine := uniform(), job=job)
    ((ids, targets),) = engine.seen
    assert (bytes(ids.tolist()), bytes(ids[targets].tolist())) == (
        b"[s]s[u]q[a]no[u]r[a]yes",
        b"yes",
    )
    assert tables["result"]["bytes"] == 3


def test_alpacas_three_fields(tmp_path):
    records = [{"instruction": "Add", "input": given, "output": "4"} for given in ("2+2", "", None)]
    runs.evaluate(tmp_path, records, tiny.byte_tokenizer("none"), engine := uniform())
    fed = [bytes(window.ids.tolist()) for window in engine.seen]
    assert fed == [b"Add\n\n2+2\n\n4", b"Add\n\n4", b"Add\n\n4"]
    assert [window.targets.sum() for window in engine.seen] == [1, 1, 1]


def test_chats_with_tools_get_the_template_for_tools_which_is_in_their_id_alone(tmp_path):
    model = runs.without_weights(tmp_path / "m", tokenizer := flawed.with_tool_template())
    records = [chat("q", "a"), chat("q", "a") | {"tools": [{"name": "f"}]}]
    job = runs.job_in(tmp_path, records) | {"models": model}
    job["corpora"] = [job["corpora"], ["plain text"]]
    with runs.using(engine := uniform()):
        first = ray_eval.run(job)["evaluation_id"]
        (model / "additional_chat_templates/tool_use.jinja").write_text("tools" + flawed.TURNS)
        second = ray_eval.run(job)["evaluation_id"]
    expected = [
        tokenizer.apply_chat_template(r["messages"], r.get("tools")).input_ids for r in records
    ]
    assert [window.ids.tolist() for window in engine.seen[:2]] == expected
    assert bytes(engine.seen[-1].ids.tolist()) == b"tools[u]q[a]a"
    assert (first == second).to_list() == [False, True]
