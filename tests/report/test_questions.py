"""The text of the questions that two models answer differently."""

import shutil

import numpy as np

import ray_eval
from ray_eval.analysis.texts import question_texts
from ray_eval.store.opening import open_store
from ray_eval.store.records import Result
from tests.support import runs, tiny
from tests.support.corpora import write_jsonl
from tests.support.engines import Formula
from tests.support.pages import said, written

ASKED = {
    "first": "A ferry left.\n\nQuestion: Où va-t-il?\nAnswer:",
    "long": f"{'It rained. ' * 30}\n\nQuestion: What fell?\nAnswer:",
}
RECORDS = [
    *({"id": n, "context": text, "choices": ["x", "y"], "answer": 0} for n, text in ASKED.items()),
    {"id": "blank", "context": ["So x", "So y"], "ending": "won.", "answer": 0},
    {"id": "same", "context": "Two\n\nwords:", "choices": ["k", "kkk"], "answer": 0},
]


def scored(folder, records=RECORDS, **corpus):
    """The model `x` never expects a y, and the model `y` never an x."""
    examples = [RECORDS[0] | {"context": f"Example {n}.\n\nAnswer:"} for n in "ab"]
    if corpus:
        corpus["shots_from"] = write_jsonl(folder / "examples.jsonl", examples)
    for name, other in "xy", "yx":
        model = runs.without_weights(folder / name, tiny.byte_tokenizer("adds-bos"), name=name)
        job = runs.job_in(folder, records, context=512, **corpus)
        engine = Formula(lambda ids, other=other: 1.0 + np.cumsum(ids == ord(other))[1:])
        with runs.using(engine, 2000):
            ray_eval.run(job | {"models": {"source": model, "name": name}, "keep_tokens": False})
    return folder / "out"


def questions(out):
    (flipped,) = ray_eval.compare("x", "y", out)["flipped"]
    return {one["document_id"]: one["question"] for one in flipped}


def test_a_flipped_question_has_its_text_while_the_store_has_it(tmp_path):
    out = scored(tmp_path)
    assert questions(out) == ASKED | {"blank": "So _ won."}
    printed = said(out, "compare", "x", "y")
    assert "first A ferry left. Question: Où va-t-il? Answer: x y" in printed
    assert ("long …" in printed, "fell?" in printed) == (True, True)

    shutil.rmtree(out / "cache")
    assert questions(out) == dict.fromkeys([*ASKED, "blank"])
    assert "first x y" in said(out, "compare", "x", "y")
    written(out)


def test_a_context_that_begins_another_has_its_blank(tmp_path):
    record = {"id": "blank", "context": ["So x", "So x y"], "ending": "won.", "answer": 0}
    result = ray_eval.open(scored(tmp_path, [record])).results.collect().row(0, named=True)
    texts = question_texts(Result.from_row(result), [0], open_store(str(tmp_path / "out")))
    assert texts == {0: "So x _ won."}


def test_examples_are_left_out_of_it(tmp_path):
    found = questions(scored(tmp_path, shots=2))
    assert found["first"] == "… Question: Où va-t-il?\nAnswer:"
    assert found["blank"] == "… So _ won."
