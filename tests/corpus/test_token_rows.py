"""A row of ids is scored where its trainer scores it, and is cut where its trainer cuts it."""

import itertools
import json
from typing import ClassVar

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from ray_eval import InputError
from tests.corpus.test_pretokenized import BOS, EOS, read, scored
from tests.support.corpora import write_jsonl

PAIRS = [("ab? ", "é!"), ("c", "de"), ("fgh", "ijkl")]
IDS = [[BOS, *(prompt + completion).encode(), EOS] for prompt, completion in PAIRS]
MASKS = [[0] * (1 + len(p)) + [1] * (len(c.encode()) + 1) for p, c in PAIRS]
LABELS = [
    [token if bit else -100 for token, bit in zip(*row, strict=True)]
    for row in zip(IDS, MASKS, strict=True)
]
LENGTHS = list(map(len, IDS))


def flat(rows):
    return list(itertools.chain(*rows))


def rows_with(**columns):
    columns["input_ids"] = IDS
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def flattened(field):
    collate = DataCollatorWithFlattening(
        return_seq_idx=True, return_flash_attn_kwargs=True, return_tensors="np"
    )
    batch = collate(rows_with(labels=LABELS))
    return [{name: batch[name].ravel().tolist() for name in ("input_ids", "labels", field)}]


def padded(**fields):
    return [{"input_ids": [*flat(IDS), EOS, EOS], "labels": [*flat(LABELS), -100, -100]} | fields]


PROMPTS, COMPLETIONS = zip(*PAIRS, strict=True)
CHATS = [[{"role": "user", "content": p}, {"role": "assistant", "content": c}] for p, c in PAIRS]
NUMBERS = flat([number] * length for number, length in enumerate(LENGTHS))
POSITIONS = flat(map(range, LENGTHS))
LAYOUTS = {
    "completion": rows_with(prompt=PROMPTS, completion=COMPLETIONS, completion_mask=MASKS),
    "assistant": rows_with(messages=CHATS, assistant_masks=MASKS),
    "text": rows_with(text=list(map("".join, PAIRS)), labels=LABELS),
    "both-masks": rows_with(
        completion_mask=[[1, *mask[1:]] for mask in MASKS],
        assistant_masks=[[0, 1, *mask[2:]] for mask in MASKS],
    ),
    "labels-and-mask": rows_with(labels=LABELS, completion_mask=[[1] * n for n in LENGTHS]),
    "torchtune": rows_with(labels=LABELS, mask=[[not bit for bit in mask] for mask in MASKS]),
    "booleans": rows_with(label_mask=[list(map(bool, mask)) for mask in MASKS]),
    "weights": rows_with(labels=LABELS, loss_weights=[list(map(float, mask)) for mask in MASKS]),
    "trl": [{"input_ids": flat(IDS), "completion_mask": flat(MASKS), "seq_lengths": LENGTHS}],
    "positions": flattened("position_ids"),
    "seq-idx": flattened("seq_idx"),
    "bounds": flattened("cu_seq_lens_q"),
    "llama-factory": padded(
        position_ids=[*POSITIONS, 0, 0], attention_mask=[1] * (len(POSITIONS) + 2), images=None
    ),
    "llama-factory-neat": padded(attention_mask=[*(number + 1 for number in NUMBERS), 0, 0]),
    "torchtune-packed": padded(seq_lens=[*LENGTHS, 2], input_pos=[*POSITIONS, 9, 9]),
    "torchtune-positions": padded(input_pos=[*POSITIONS, LENGTHS[-1], LENGTHS[-1] + 1]),
    "llm-foundry": padded(sequence_id=[*NUMBERS, -1, -1]),
}


def in_every_format(folder, name, records):
    table = pa.Table.from_pylist(records)
    pq.write_table(table, folder / f"{name}.parquet")
    with pa.ipc.new_stream(folder / f"{name}.arrow", table.schema) as stream:
        stream.write_table(table)
    write_jsonl(folder / f"{name}.jsonl", records)
    return [folder / f"{name}.{extension}" for extension in ("jsonl", "parquet", "arrow")]


class Transformed(list):
    """Has what a data set of `datasets` has after `with_transform`, which its table lacks."""

    format: ClassVar = {"type": "custom"}

    def to_polars(self):
        return pl.DataFrame({"input_ids": IDS})


def named_otherwise(folder):
    (packed,) = LAYOUTS["llama-factory-neat"]
    pair = {f"chosen_{name}": value for name, value in packed.items()}
    pair |= {"rejected_input_ids": [1, 2], "rejected_labels": [-100, 2]}
    pair["rejected_attention_mask"] = [1, 0]
    rows = list(zip(IDS, LABELS, strict=True))
    unrelated = {"teacher": {"attention_mask": [1, 0]}}
    other = {"input_ids": [1, 2], "attention_mask": [1, 0], "c_tokens": [1], "c_loss_mask": [0]}
    completion = {"completion_input_ids": flat(IDS), "completion_mask": flat(MASKS)}
    layouts = {
        "chosen_input_ids": [pair],
        "row.input_ids": [{"row": row} for row in LAYOUTS["trl"]],
        "row.ids": [{"row": {"ids": i, "labels": own}} for i, own in rows],
        "input_ids_chosen": [{f"{name}_chosen": value for name, value in packed.items()}],
        "a_ids": [{"a_ids": i, "a_labels": own} for i, own in rows],
        "row.a_ids": [{"row": {"a_ids": i, "labels": own, "a_labels": None}} for i, own in rows],
        "tokens": [{"tokens": i, "labels": own} | unrelated for i, own in rows],
        "completion_input_ids": [completion | {"seq_lengths": LENGTHS}],
        "tokens_input_ids": [{"tokens_input_ids": i, "tokens_labels": own} for i, own in rows],
        "pair.chosen_input_ids": [{"pair": pair}],
        "b_tokens": [{"b_tokens": i, "b_labels": own} | other for i, own in rows],
        "c_ids": [{"c_ids": i, "labels": own, "tokens": len(i)} for i, own in rows],
        "d_ids": [{"d_ids": i, "labels": own, "input_ids": None} for i, own in rows],
        "e_ids": [{"e_ids": i, "labels": own, "input_ids": i[:2]} for i, own in rows],
        "packed_ids": [
            {"packed_ids": flat(IDS), "labels": flat(LABELS), "seq_lengths": LENGTHS}
            | {"input_ids": [1, 2, 3]}
        ],
    }
    return [
        {"source": source, "tokens_field": field}
        for field, records in layouts.items()
        for source in in_every_format(folder, field.replace(".", "-"), records)
    ]


def test_every_layout_gives_the_loss_that_transformers_gives(llama, tmp_path):
    corpora = flat(in_every_format(tmp_path, *layout) for layout in LAYOUTS.items())
    corpora.append({"source": LAYOUTS["assistant"], "name": "in memory"})
    corpora.append({"source": Transformed(rows_with(labels=LABELS)), "name": "transformed"})
    corpora += named_otherwise(tmp_path)
    results = scored(tmp_path, llama, corpora)
    model = AutoModelForCausalLM.from_pretrained(llama)
    nll = sum(
        model(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=1).loss.item()
        for ids, labels in zip(IDS, LABELS, strict=True)
    )
    counts = results.select("documents", "documents_skipped", "tokens", "bytes")
    assert counts.rows() == [(3, 0, 12, 9)] * len(corpora)
    assert results["nll"].to_list() == pytest.approx([nll] * len(corpora))


@pytest.mark.parametrize("marks", [{"attention_mask": [1, 0]}, {"labels": [-100, 2]}])
def test_the_marks_of_other_ids_are_not_borrowed(tmp_path, marks):
    record = {"input_ids": [1, 2], "chosen_input_ids": list(b"ab"), "chosen_labels": None} | marks
    for parent, row in ("", record), ("row.", {"row": record}):
        for source in in_every_format(tmp_path, "rows", [row]):
            (document,) = read(source, tokens_field=f"{parent}chosen_input_ids")
            assert (document.text, document.tokens.scored) == ("ab", None)


@pytest.mark.parametrize("mask", ["chosen_mask", "chosen_loss_mask"])
def test_an_unknown_mask_of_the_scored_ids_is_refused_beside_other_ids(tmp_path, mask):
    record = {"input_ids": [1, 2], "chosen_ids": [1, 2], mask: [0, 1]}
    for source in in_every_format(tmp_path, "rows", [record]):
        with pytest.raises(InputError, match="mask, which trainers read in different ways"):
            read(source, tokens_field="chosen_ids")


@pytest.mark.parametrize("other", [1, [2], None])
@pytest.mark.parametrize("text", [{}, {"text": "ab"}])
def test_a_mask_is_not_given_to_a_field_that_it_does_not_fit(tmp_path, other, text):
    record = {"input_ids": list(b"ab"), "answer_loss_mask": [0, 1], "answer_tokens": other} | text
    for source in in_every_format(tmp_path, "rows", [record]):
        with pytest.raises(InputError, match="it has answer_loss_mask, which trainers read"):
            read(source)


@pytest.mark.parametrize(
    ("field", "record"),
    [
        (None, {"input_ids": [1, 2], "mask": [0, 1]}),
        (None, {"input_ids": [1, 2], "target_ids": [2, 3], "target_mask": [0, 1]}),
        (None, {"input_ids": [1, 2], "labels": [1, 2], "mask": [1, 0]}),
        ("target_ids", {"target_ids": [1, 2], "labels": [1, 2], "target_mask": [0, 1]}),
        ("row.input_ids", {"row": {"input_ids": [1, 2], "mask": [0, 1]}}),
        ("input_ids_chosen", {"input_ids_chosen": [1, 2], "mask_chosen": [0, 1]}),
    ],
)
def test_a_bare_mask_is_refused_unless_labels_say_the_same(tmp_path, field, record):
    for source in in_every_format(tmp_path, "rows", [record]):
        with pytest.raises(InputError, match=r"it has \w*mask, which trainers read"):
            read(source, tokens_field=field)


def test_the_documents_of_a_packed_row_are_numbered_after_it(tmp_path):
    record = {"id": "r", "input_ids": list(b"abcde"), "seq_lengths": [2, 3]}
    documents = read(write_jsonl(tmp_path / "rows.jsonl", [record]))
    assert [(one.id, one.text) for one in documents] == [("r/0", "ab"), ("r/1", "cde")]


@pytest.mark.parametrize(
    "fields",
    [{"attention_mask": [1, 1]}, {"special_tokens_mask": [0, 1]}, {"labels": 1}, {"labels": [1]}],
)
def test_text_is_scored_if_nothing_marks_the_ids(tmp_path, fields):
    for source in in_every_format(
        tmp_path, "rows", [{"text": "a", "input_ids": [98, 99]} | fields]
    ):
        assert [one.text for one in read(source)] == ["a"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [1, 2, 3], "completion_mask": [0, 1, 1]}, "its completion_mask leaves out"),
        ({"assistant_masks": [0, 1]}, "3 ids, and assistant_masks has 2"),
        ({"completion_mask": [0, 1, 2]}, "completion_mask holds more than 0 and 1"),
        ({"loss_weights": [0.0, 0.5, 1.0]}, "'loss_weights' is not a list of whole numbers"),
        ({"loss_mask": [0, 1, 1]}, "it has loss_mask"),
        ({"mask": [0, 1, 1]}, "it has mask"),
        ({"shift_labels": [2, 3, -100]}, "it has shift_labels"),
        ({"seq_lengths": [1, 1]}, "seq_lengths does not add up to its 3 ids"),
        ({"position_ids": [0, 1, 7]}, "position_ids jump"),
        ({"labels": [1, 2, 3], "attention_mask": [1, 2, 1]}, "attention_mask does not number"),
        ({"labels": [1, 2, 3], "attention_mask": [1, 0, 1]}, "padding between its ids"),
        ({"labels": [1, 2, 3], "images": ["cat.png"]}, "it has images"),
    ],
)
def test_a_field_that_cannot_be_followed_is_named(tmp_path, fields, message):
    record = {"text": "a", "input_ids": [1, 2, 3]} | fields
    for source in in_every_format(tmp_path, "rows", [record]):
        with pytest.raises(InputError, match=message):
            read(source)


def test_a_prompt_in_memory_keeps_its_parts_beside_ids_that_are_not_scored(llama, tmp_path):
    record = {"instruction": "a", "input": "b", "output": "c"}
    sources = [record], [record | {"input_ids": [1, 2], "labels": 0}]
    results = scored(tmp_path, llama, [{"source": source} for source in sources])
    assert results["nll"][0] == results["nll"][1]


def test_a_mask_in_a_csv_file_is_not_passed_over(tmp_path):
    source = tmp_path / "rows.csv"
    source.write_text("text,input_ids,completion_mask\nab,[97 98],[0 1]\n")
    with pytest.raises(InputError, match="'input_ids' is not a list"):
        read(source)
    source.write_text("text,input_ids\nab,[97 98]\n")
    assert [one.text for one in read(source)] == ["ab"]


def test_another_tokenizers_ids_do_not_replace_the_text_beside_them(tmp_path):
    text = "Eight boats left their quay before dawn, while seven others stayed."
    for shift in 0, 1:
        ids = [byte + shift * chr(byte).islower() for byte in json.dumps(text).encode()]
        source = write_jsonl(
            tmp_path / "a.jsonl", [{"text": text, "input_ids": ids, "labels": ids}]
        )
        if shift:
            with pytest.raises(InputError, match="nothing like its text"):
                read(source)
        else:
            assert [one.text for one in read(source)] == [f'"{text}"']
