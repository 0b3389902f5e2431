"""Each field of a chat's record reaches the model, however it is saved, or is refused by name."""

import json
import math
from datetime import datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_eval import InputError
from tests.support import runs, tiny
from tests.support.chat_templates import user
from tests.support.corpora import read, write_jsonl
from tests.support.engines import uniform

# It prints all that it is given, so a null that was added or lost shows.
SHOWS_ALL = (
    "{{ tools | tojson if tools }}{{ '[fast]' if think is false }}{{ '[?]' if think is none }}"
    "{% for m in messages %}[{{ m.role[0] }}]{{ '[null]' if m.content is none else m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
)


def said(content, **more):
    return {"role": "assistant", "content": content, **more}


def calling(content, **arguments):
    return said(content, tool_calls=[{"function": {"name": "f", "arguments": arguments}}])


def shared(speaker, value):
    return {"from": speaker, "value": value}


def fed(tmp_path, source, **keys):
    """What the model is given of each chat, and what of that is scored."""
    tokenizer = tiny.byte_tokenizer("eos")
    tokenizer.chat_template = SHOWS_ALL
    job = {"corpora": [{"source": source, **keys}], "protocols": {"context": 512}}
    runs.evaluate(tmp_path, [], tokenizer, engine := uniform(), job=job, shard_tokens=10_000)
    return [
        (bytes(ids.tolist()).decode(), bytes(ids[targets].tolist()).decode())
        for ids, targets in engine.seen
    ]


def as_json_columns(records):
    """As `datasets` keeps fields whose records have unequal keys."""

    def column(values):
        if any(isinstance(value, list) for value in values):
            dumped = [value and [json.dumps(item) for item in value] for value in values]
            return pa.array(dumped, pa.list_(pa.string())).cast(pa.list_(pa.json_()))
        return pa.array([value and json.dumps(value) for value in values], pa.json_())

    names = {name for record in records for name in record}
    return pa.table({name: column([record.get(name) for record in records]) for name in names})


def saved(folder, records, form):
    padded = pa.Table.from_struct_array(pa.array(records)) if "padded" in form else None
    table = as_json_columns(records) if "JSON type" in form else padded
    if form.endswith("Parquet"):
        pq.write_table(table, folder / "c.parquet")
        return folder / "c.parquet"
    if form.endswith("Arrow"):
        with pa.ipc.new_stream(folder / "c.arrow", table.schema) as stream:
            stream.write(table)
        return folder / "c.arrow"
    if form.endswith("frame"):
        return pl.DataFrame(table)
    if form == "CSV":
        cells = [{name: json.dumps(value) for name, value in one.items()} for one in records]
        pl.DataFrame(cells).write_csv(folder / "c.csv")
        return folder / "c.csv"
    return records if form == "list" else write_jsonl(folder / "c.jsonl", records)


EXACT = [
    "JSON Lines",
    "CSV",
    "list",
    "JSON type in Parquet",
    "JSON type in Arrow",
    "JSON type frame",
]


@pytest.mark.parametrize("form", [*EXACT, "padded Parquet", "padded Arrow", "padded frame"])
def test_chats_with_unequal_keys_are_the_same_in_every_form(tmp_path, form):
    records = [
        {
            "messages": [user("q"), calling(None, x=1)],
            "tools": [{"type": "f", "x": 1}],
            "chat_template_kwargs": {"think": False},
        },
        {
            "messages": [user("r"), calling("a", y="é")],
            "tools": [{"type": "f", "y": {"z": 2}}],
            "chat_template_kwargs": {"other": 1},
        },
        {"messages": [user("s"), said("b")]},
    ]
    assert [text for text, _ in fed(tmp_path, saved(tmp_path, records, form))] == [
        '[{"type": "f", "x": 1}][fast][u]q[a][null]{"name": "f", "arguments": {"x": 1}}',
        '[{"type": "f", "y": {"z": 2}}][u]r[a]a{"name": "f", "arguments": {"y": "é"}}',
        "[u]s[a]b",
    ]


@pytest.mark.parametrize("form", EXACT)
def test_a_null_or_a_type_that_was_written_is_kept(tmp_path, form):
    records = [{"messages": [user("q"), calling("", x=value)]} for value in (None, 1, 1.5, "1")]
    found = [text.split('"x": ')[1] for text, _ in fed(tmp_path, saved(tmp_path, records, form))]
    assert found == ["null}}", "1}}", "1.5}}", '"1"}}']


@pytest.mark.parametrize("form", ["JSON type in Parquet", "JSON type frame"])
def test_any_field_may_have_arrows_json_type(tmp_path, form):
    records = [{"text": "a", "meta": {"source": "x"}}, {"text": "b", "meta": {"source": 2, "n": 1}}]
    job = {"corpora": [{"source": saved(tmp_path, records, form), "domain_field": "meta.source"}]}
    tables = runs.evaluate(tmp_path, [], tiny.byte_tokenizer("eos"), uniform(), job=job)
    assert tables["documents"].select("domain", "bytes").rows() == [("x", 1), ("2", 1)]


def test_a_value_of_the_json_type_that_is_not_json_is_named(tmp_path):
    pq.write_table(pa.table({"messages": pa.array(["[{"], pa.json_())}), tmp_path / "c.parquet")
    with pytest.raises(InputError, match=r"c\.parquet: the column 'messages' has the type JSON"):
        read(tmp_path / "c.parquet")


AS_CHAT = {"prompt_field": "instruction", "input_field": "input", "messages_field": "output"}
ALPACA = {"instruction": "q", "input": "r", "output": "a"}
EXCHANGE = [user("q"), said("a")]
CALL = '{"name": "f", "arguments": {"x": 1}}'
METADATA = {"timestamp": "noon", "finish_reason": "length", "model": "m", "weight": "0"}
PAIR = {
    "conversations": [shared("human", "p"), shared("gpt", "b"), shared("human", "q")],
    "chosen": shared("gpt", "a"),
    "rejected": shared("gpt", "z"),
}


@pytest.mark.parametrize("form", ["JSON Lines", "padded Parquet"])
@pytest.mark.parametrize(
    ("record", "keys", "given", "scored"),
    [
        ({"system": "s", "messages": EXCHANGE}, {}, "[s]s[u]q[a]a", "a"),
        (
            {"system": "s", "prompt": [user("q")], "completion": [said("a")]},
            {},
            "[s]s[u]q[a]a",
            "a",
        ),
        (
            {"system": "s", "prompt": [shared("human", "q")], "completion": [shared("gpt", "a")]},
            *({}, "[s]s[u]q[a]a", "a"),
        ),
        (
            {"system": "s", "messages": [{"role": "system", "content": "own"}, *EXCHANGE]},
            *({}, "[s]own[u]q[a]a", "a"),
        ),
        (
            ALPACA | {"system": "s", "history": [["p", "b"]]},
            AS_CHAT,
            "[s]s[u]p[a]b[u]q\nr[a]a",
            "ba",
        ),
        (ALPACA | {"input": "", "output": "[]"}, AS_CHAT, "[u]q[a][]", "[]"),
        ({"history": [["p", "b"]], "messages": EXCHANGE}, {}, "[u]p[a]b[u]q[a]a", "ba"),
        ({"history": [["q", "a"]], "messages": EXCHANGE * 2}, {}, "[u]q[a]a[u]q[a]a", "aa"),
        ({"history": EXCHANGE}, {"messages_field": "history"}, "[u]q[a]a", "a"),
        ({"history": {"m": EXCHANGE}}, {"messages_field": "history.m"}, "[u]q[a]a", "a"),
        ({"d": {"history": EXCHANGE}}, {"messages_field": "d.history"}, "[u]q[a]a", "a"),
        (
            *({"system": "q", "a": "a"}, {"prompt_field": "system", "messages_field": "a"}),
            *("[u]q[a]a", "a"),
        ),
        ({"kto_tag": True, "messages": EXCHANGE * 2}, {}, "[u]q[a]a[u]q[a]a", "a"),
        (
            *(PAIR, {"prompt_field": "conversations", "messages_field": "chosen"}),
            *("[u]p[a]b[u]q[a]a", "a"),
        ),
        ({"prompt": "q", "chosen": EXCHANGE, "messages": EXCHANGE}, {}, "[u]q[a]a", "a"),
        (
            {"conversations": [{"from": "human", "content": "q"}, {"from": "gpt", "content": "a"}]},
            *({}, "[u]q[a]a", "a"),
        ),
        (
            {"conversations": [shared("human", "q"), shared("function_call", CALL)]},
            *({}, f"[u]q[a]{CALL}", CALL),
        ),
        (
            {
                "functions": [{"name": "f"}],
                "messages": [user("q"), said("", function_call=json.loads(CALL))],
            },
            *({}, '[{"type": "function", "function": {"name": "f"}}]' + f"[u]q[a]{CALL}", CALL),
        ),
        (
            {"input": {"messages": [user("q")], "tools": [{"type": "f"}]}, "best": [said("a")]},
            {"prompt_field": "input.messages", "messages_field": "best"},
            *('[{"type": "f"}][u]q[a]a', "a"),
        ),
        ({"messages": [user("q"), said(None, refusal="no")]}, {}, "[u]q[a]no", "no"),
        ({"messages": [user("q"), said("", refusal="no")]}, {}, "[u]q[a]no", "no"),
        ({"messages": [user("q"), said("", refusal=False), *EXCHANGE]}, {}, "[u]q[a][u]q[a]a", "a"),
        (
            {"messages": [user("q"), said(None, **METADATA), *EXCHANGE]},
            {},
            "[u]q[a][null][u]q[a]a",
            "a",
        ),
        ({"messages": [user("q"), said("", language="en"), *EXCHANGE]}, {}, "[u]q[a][u]q[a]a", "a"),
        ({"messages": [user("q"), said("b", loss_weight=0.0), *EXCHANGE]}, {}, None, "a"),
        ({"messages": [user("q"), said("b", masked=True), *EXCHANGE]}, {}, None, "a"),
        (
            {"messages": [user("q"), {"role": "context", "content": "c"}, said("a")]},
            *({}, "[u]q[c]c[a]a", "a"),
        ),
        (
            {"messages": EXCHANGE, "chat_template_kwargs": {"tools": [{"type": "f"}]}},
            *({}, '[{"type": "f"}][u]q[a]a', "a"),
        ),
    ],
)
def test_a_field_is_honoured(tmp_path, form, record, keys, given, scored):
    found = fed(tmp_path, saved(tmp_path, [record], form), **keys)
    assert found == [(given or "[u]q[a]b[u]q[a]a", scored)]


@pytest.mark.parametrize("spell", [json.dumps, repr], ids=["JSON", "pandas"])
def test_a_prompt_and_completion_of_messages_in_a_csv_file(tmp_path, spell):
    cells = {"prompt": [user("q")], "completion": [said("b"), *EXCHANGE], "kto_tag": True}
    pl.DataFrame([{name: spell(cell) for name, cell in cells.items()}]).write_csv(
        tmp_path / "c.csv"
    )
    assert fed(tmp_path, tmp_path / "c.csv") == [("[u]q[a]b[u]q[a]a", "a")]


@pytest.mark.parametrize("answer", ['{"role": "user", "name": "Bo"}', '[{"from": "Rome"}]'])
def test_an_answer_in_json_is_no_message(tmp_path, answer):
    source = write_jsonl(tmp_path / "c.jsonl", [ALPACA | {"output": answer, "system": math.nan}])
    assert fed(tmp_path, source, **AS_CHAT) == [(f"[u]q\nr[a]{answer}", answer)]


def test_json_that_was_exported_from_a_table_loses_its_padding(tmp_path):
    def record(name):
        tool = {"type": "f", "parameters": {"properties": {name: {"type": "string"}}}}
        return {"messages": [user("q"), calling("", **{name: 1})], "tools": [tool]}

    records = [record("x"), record("y")]
    pl.DataFrame(pa.Table.from_pylist(records)).write_ndjson(tmp_path / "export.jsonl")
    assert '"y":null' in (tmp_path / "export.jsonl").read_text()
    assert fed(tmp_path, tmp_path / "export.jsonl") == fed(tmp_path, records)


def test_records_as_pandas_gives_them(tmp_path):
    meta = {"when": datetime(2025, 1, 1), "counts": [np.int64(1)]}
    records = [{"messages": EXCHANGE, "system": one, "meta": meta} for one in ("s", math.nan)]
    assert [text for text, _ in fed(tmp_path, records)] == ["[s]s[u]q[a]a", "[u]q[a]a"]


PLAIN = {"prompt": "q", "completion": "a"}
CHAT = {"messages": EXCHANGE}


@pytest.mark.parametrize("form", ["JSON Lines", "padded Parquet"])
@pytest.mark.parametrize(
    ("first", "change", "message"),
    [
        (ALPACA, {"system": "s"}, "'system'.*--input-field input --messages-field output"),
        (ALPACA, {"history": [["p", "b"]]}, "'history'"),
        (ALPACA, {"tools": '[{"name": "f"}]'}, "'tools'"),
        (PLAIN, {"system": "s"}, "'system'.*--prompt-field prompt --messages-field completion"),
        (PLAIN, {"image": {"path": "a.png"}}, "'image'"),
        (CHAT, {"images": ["a.png"]}, "'images'"),
        (CHAT, {"audios": ["a.wav"]}, "'audios'"),
        (CHAT, {"history": "long ago"}, "'history'"),
        (CHAT, {"tools": "f"}, "'tools'"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "'chat_template'"),
        (CHAT, {"chat_template_kwargs": "fast"}, "'chat_template_kwargs'"),
        (CHAT, {"messages": [user("q"), said("a", weight=0.5)]}, "'weight' is 0.5"),
        (CHAT, {"messages": [user("q"), said("a", train_detail=[1])]}, "'train_detail'"),
        (CHAT, {"messages": [user("q"), said(None, audio={"id": "a"})]}, "'audio'"),
        (CHAT, {"messages": [user("q"), {"role": "bot", "content": "a"}]}, "'bot' is not a role"),
        (CHAT, {"messages": [{"role": "user", "text": "q"}, said("a")]}, "'text', and no"),
        (CHAT, {"messages": [user("q"), said("", parts=["a"])]}, "'parts', and no"),
        (CHAT, {"messages": [{"role": "user", "msg": "q"}, said("a")]}, "'msg', and no"),
        (CHAT, {"messages": [user("") | {"msg": "q"}, said("a")]}, "'msg', and no"),
        (CHAT, {"messages": [user("q"), said(None, tool_calls=[], b="a")]}, "'b', and no"),
        (CHAT, {"messages": [user("q"), said(None, reasoning="r", answer="a")]}, "'answer', and"),
        (CHAT, {"messages": [user("q"), said(None, tool_name="f")]}, "'tool_name', and no"),
        (CHAT, {"messages": [{"role": "system", "rules": "s"}, *EXCHANGE]}, "'rules', and no"),
        (CHAT, {"messages": [{"role": "Human", "content": "q"}, said("a")]}, "mean 'human'"),
        ({"conversations": [shared("gpt", "a")]}, PAIR, "'chosen'.*--messages-field chosen"),
    ],
)
def test_a_field_is_refused_by_name_in_any_record(tmp_path, form, first, change, message):
    with pytest.raises(InputError, match=f"(line|row) 2: .*{message}"):
        read(saved(tmp_path, [first, first | change], form))


def test_fields_that_are_empty_or_already_in_the_prompt_are_no_obstacle(tmp_path):
    empty = ALPACA | {"system": "", "history": [], "tools": "null", "images": None}
    rendered = PLAIN | {"tools": [{"name": "f"}], "chat_template_kwargs": {"think": False}}
    for record, texts in (empty, ["q\n\nr\n\n", "a"]), (rendered, ["q", "a"]):
        (document,) = read(write_jsonl(tmp_path / "c.jsonl", [record]))
        assert document.texts == texts


@pytest.mark.parametrize("name", ["system", "System", " Image"])
def test_a_field_that_the_job_uses_is_not_refused_however_it_is_spelt(tmp_path, name):
    source = write_jsonl(tmp_path / "c.jsonl", [{name: "q", "completion": "a"}])
    (document,) = read(source, prompt_field=name, completion_field="completion")
    assert document.texts == ["q", "a"]


@pytest.mark.parametrize("form", ["JSON Lines", "CSV", "padded Parquet"])
def test_variables_that_pandas_has_made_into_columns_are_refused(tmp_path, form):
    record = CHAT | {"chat_template_kwargs.think.long": False}
    with pytest.raises(InputError, match=r"'chat_template_kwargs\.think\.long' is a column"):
        read(saved(tmp_path, [record], form))


def test_a_field_beside_a_nested_prompt_is_refused_too(tmp_path):
    source = write_jsonl(tmp_path / "c.jsonl", [{"d": PLAIN | {"system": "s"}}])
    with pytest.raises(InputError, match="'system' has no place"):
        read(source, prompt_field="d.prompt", completion_field="d.completion")


@pytest.mark.parametrize("role", ["assistant", "model"])
def test_an_assistants_message_after_a_plain_prompt_in_a_csv_file(tmp_path, role):
    pl.DataFrame({"prompt": "q", "completion": json.dumps([said("a", role=role)])}).write_csv(
        tmp_path / "c.csv"
    )
    assert fed(tmp_path, tmp_path / "c.csv") == [("[u]q[a]a", "a")]


def test_a_prompt_that_the_chat_repeats_is_not_shown_twice(tmp_path):
    source = write_jsonl(tmp_path / "c.jsonl", [{"prompt": "q", "chosen": EXCHANGE}])
    with pytest.raises(InputError, match="'chosen' repeats 'prompt'"):
        read(source, prompt_field="prompt", messages_field="chosen")
