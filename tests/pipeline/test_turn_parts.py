"""A broken part of a chat's turns is found at any length, and only like parts are compared."""

import math

import numpy as np
import polars as pl
import pytest

import ray_eval
from ray_eval.store import store
from tests.pipeline.test_emitted import CALL, IM_END, TOKENIZER, chat
from tests.support import chat_templates, runs
from tests.support.chat_templates import CHATML, QWEN_3, assistant, user
from tests.support.corpora import letters
from tests.support.engines import Formula
from tests.support.pages import said

OPENS_CALL = TOKENIZER.convert_tokens_to_ids("<tool_call>")


def costing(text=2.0, end=0.1, call=0.1):
    """Gives the loss on a letter, on the end of turn, and on the token that opens a call."""

    def loss(ids):
        targets = ids[1:]
        is_letter = (targets >= ord("a")) & (targets <= ord("z"))
        kinds = [is_letter, targets == IM_END, targets == OPENS_CALL]
        return np.select(kinds, [text, end, call], 0.5)

    return Formula(loss)


def chats(length, count=12):
    return [chat(assistant(letters(length, number), "f")) for number in range(count)]


def step(folder, records, number, engine, tokenizer=TOKENIZER):
    """Scores the next step, and returns its outcome and its changes."""
    model = runs.without_weights(folder / f"step-{number}", tokenizer, step=number)
    job = runs.job_in(folder, records, context=64) | {"keep_tokens": False}
    models = {"source": model, "name": f"step-{number}", "series": "s", "step": number}
    with runs.using(engine):
        ray_eval.run(job | {"models": models})
    tables = ray_eval.open(job["out"])
    own = pl.col("model") == f"step-{number}"
    outcome = tables.outcomes.filter(own).collect().row(0, named=True)
    return outcome, tables.changes.filter(own).collect()


@pytest.mark.parametrize(
    ("broken", "part", "tokens"), [("end", "(end of turn)", 1), ("call", "(tool call)", CALL + 1)]
)
def test_a_broken_part_regresses_though_long_answers_hide_it(tmp_path, broken, part, tokens):
    records = chats(750)
    step(tmp_path, records, 1, costing())
    outcome, changes = step(tmp_path, records, 2, costing(**{broken: 7.1}))
    assert outcome["verdict"] == "regressed"
    previous = changes.filter(against="previous")
    assert previous.select("domain", "is_regression").rows() == [(None, False), (part, True)]
    assert previous["ppl_ratio"][1] == pytest.approx(math.exp(7 / tokens))


def test_a_part_may_waver_but_not_decay_behind_the_texts_progress(tmp_path):
    records = chats(50)
    found = [
        step(tmp_path, records, number, costing(2 - number / 10, end))
        for number, end in enumerate([0.1, 1.1, 2.1])
    ]
    assert [outcome["verdict"] for outcome, _ in found[1:]] == ["no worse", "regressed"]
    flagged = found[2][1].filter("is_regression").select("against", "reference", "domain")
    assert flagged.rows() == [("best", "step-0", "(end of turn)")]


def test_a_single_broken_call_is_undecided(tmp_path):
    records = [*chats(50, 1), *(chat(assistant(letters(100, n))) for n in range(12))]
    step(tmp_path, records, 1, costing())
    outcome, changes = step(tmp_path, records, 2, costing(1.9, call=7.1))
    assert changes.filter("is_overall")["ppl_ratio_high"].max() < 1
    assert outcome["verdict"] == "undecided"


@pytest.mark.parametrize("templates", [(CHATML, QWEN_3), (QWEN_3, CHATML)])
@pytest.mark.parametrize(("text", "verdict"), [(2, "not compared"), (2.5, "regressed")])
def test_templates_are_compared_on_the_parts_that_both_have(tmp_path, templates, text, verdict):
    records = [chat(assistant("a" * n), user("go"), assistant(None, "f")) for n in range(5, 15)]
    first, second = map(chat_templates.tokenizer, templates)
    step(tmp_path, records, 1, costing(), first)
    outcome, changes = step(tmp_path, records, 2, costing(text), second)
    assert outcome["verdict"] == verdict
    ratio = math.exp(text - 2)  # over the letters alone
    assert changes["ppl_ratio"].to_list() == pytest.approx([ratio, ratio])


@pytest.mark.parametrize("text", [2, 2.5])
def test_a_result_on_the_text_alone_is_outdated_and_judges_no_step(tmp_path, text):
    """Its prompts may have been others too, so even a rise shows nothing."""
    records = chats(20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 2)
        patch.setattr("ray_eval.measures.emitted.emitted_measures", lambda _: {})
        step(tmp_path, records, 1, costing())
    outcome, _ = step(tmp_path, records, 2, costing(text, end=17.1))
    assert outcome["verdict"] == "not compared"
    assert "step-1 is outdated" in outcome["reason"]


def test_compare_covers_all_that_is_emitted_and_bits_per_byte_the_text(tmp_path):
    records = chats(20)
    step(tmp_path, records, 1, costing())
    step(tmp_path, records, 2, costing(end=17.1))
    (row,) = ray_eval.compare("step-1", "step-2", tmp_path / "out").to_dicts()
    results = ray_eval.open(tmp_path / "out").results.sort("step").collect()
    for measures in row, *row["domains"]:
        assert measures["tokens"] == results["emitted_tokens"][0]
        assert measures["ppl_ratio"] == pytest.approx(math.exp(17 * 12 / measures["tokens"]))
        levels = [measures["reference_ppl"], measures["ppl"]]
        assert levels == pytest.approx(results["emitted_loss"].exp().to_list())
        assert measures["ppl_delta"] == pytest.approx(levels[1] - levels[0])
        assert (measures["bytes"], measures["bpb_delta"]) == (results["bytes"][0], 0)
    ratios = {part["turn_part"]: part["ppl_ratio"] for part in row["turn_parts"]}
    assert ratios == pytest.approx(
        {"content": 1, "tool_call": 1, "end_of_turn": math.exp(17), "markup": 1}
    )


def test_recipes_are_ranked_by_their_text_and_compared_on_all_parts(tmp_path):
    job = runs.job_in(tmp_path, chats(50), context=64)
    costs = {
        "a-seed1": (2, 0.1),
        "a-seed2": (2.02, 0.1),
        "b-seed1": (1.99, 9),
        "b-seed2": (2.01, 9),
    }
    for name, (text, end) in costs.items():
        model = runs.without_weights(tmp_path / name, TOKENIZER, name=name)
        with runs.using(costing(text, end)):
            ray_eval.run(job | {"models": {"source": model, "name": name}})
    out = job["out"]
    finding = said(out, "show").partition(" rank recipe")[0]
    assert "The first is the recipe b" in finding
    assert "That is within chance." in finding
    assert "b is worse than a: the ppl ratio" in said(out, "compare", "a", "b")
    assert "beyond the seed noise, which is up to a ratio of" in said(
        out, "compare", "a-seed1", "b-seed1"
    )
