"""Gates and regression checks judge all that the assistant emits. Perplexity stays the text's."""

import contextlib
import math
import re

import numpy as np
import polars as pl
import pytest
import torch
from typer.testing import CliRunner

import ray_eval
from ray_eval.cli.main import app
from ray_eval.stats import sampling
from ray_eval.stopping import verdict
from ray_eval.store import store
from tests.support import chat_templates, runs, tiny
from tests.support.chat_templates import CHATML, GEMMA, LLAMA_3, MISTRAL, QWEN_3, assistant, user
from tests.support.corpora import letters, write_jsonl
from tests.support.engines import Formula

TOKENIZER = chat_templates.tokenizer(QWEN_3)
IM_END = TOKENIZER.convert_tokens_to_ids("<|im_end|>")
CALL = len('f({"x": 1})') + 2  # tokens, with its two markers
PARTS = "content", "reasoning", "tool_call", "end_of_turn", "markup"


def by_token(end_of_turn=3.0):
    """A small letter of the first half of the alphabet costs 1, and any other token 2."""

    def loss(ids):
        is_early = (ids[1:] >= ord("a")) & (ids[1:] <= ord("m"))
        return np.where(ids[1:] == IM_END, end_of_turn, np.where(is_early, 1.0, 2.0))

    return Formula(loss)


def chat(*turns, **more):
    return {"messages": [user("q"), *turns], **more}


def calling(number, **more):
    return {"messages": [user(f"q{number}"), assistant(None, "f")], **more}


def test_each_part_has_its_own_loss_and_perplexity_is_the_texts(tmp_path):
    records = [chat(assistant("abz", reasoning_content="zz"), kind="said"), calling(0, kind="tool")]
    tables = runs.evaluate(tmp_path, records, TOKENIZER, by_token(), domain_field="kind")
    result = tables["result"]
    assert [result[name] for name in ("documents", "tokens", "bytes", "words")] == [2, 5, 5, 2]
    assert (result["nll"], result["ppl"]) == (8, pytest.approx(math.exp(8 / 5)))
    assert result["macro_ppl"] == result["ppl"]
    assert [result[f"{part}_tokens"] for part in PARTS] == [3, 2, CALL, 2, 12]
    losses = [result[f"{part}_loss"] for part in PARTS]
    assert losses == pytest.approx([4 / 3, 2, 2 - 1 / CALL, 3, 2])
    assert (result["emitted_tokens"], result["emitted_nll"]) == (19 + CALL, 37 + 2 * CALL)
    assert result["emitted_loss"] == pytest.approx((37 + 2 * CALL) / (19 + CALL))
    assert result["tokens_left_out"] == result["documents_skipped"] == 0

    sums = "tokens", "bytes", "nll", "emitted_tokens", "emitted_nll"
    for name in "documents", "spans", "domains":
        assert tables[name].select(sums).rows() == [
            (5, 5, 8, 12, 23),
            (0, 0, 0, 7 + CALL, 14 + 2 * CALL),
        ]
    assert bytes(tables["tokens"]["token_id"].to_list()) == b"zzabz"
    assert tables["histogram"]["tokens"].sum() == tables["positions"]["tokens"].sum() == 5


def test_the_texts_measures_are_the_same_under_every_template(tmp_path):
    inline = chat(assistant("<think>\nno é\n</think>\n\nyes"))
    cases = [(template, inline) for template in (CHATML, LLAMA_3, QWEN_3, MISTRAL, GEMMA)]
    cases.append((QWEN_3, chat(assistant("yes", reasoning_content="no é"))))
    for template, record in cases:
        tokenizer = chat_templates.tokenizer(template)
        result = runs.evaluate(tmp_path, [record], tokenizer, by_token())["result"]
        assert [result[n] for n in ("tokens", "bytes", "chars", "words", "nll")] == [8, 8, 7, 3, 15]
        assert result["end_of_turn_tokens"] == 1


def test_plain_text_and_completions_have_no_parts(tmp_path):
    for record in "abc", {"prompt": "q", "completion": "abc"}:
        tables = runs.evaluate(tmp_path, [record], TOKENIZER, by_token())
        assert tables["result"]["emitted_tokens"] is tables["documents"]["emitted_nll"][0] is None


def test_baselines_are_fitted_to_the_text_alone(tmp_path):
    records = [chat(assistant("abab", "f"))]
    tables = runs.evaluate(tmp_path, records, TOKENIZER, by_token(), job={"baselines": True})
    assert tables["baselines"].filter(baseline="unigram")["ppl"].item() == pytest.approx(2)


def job_for(folder, records, step, **corpus):
    model = runs.without_weights(folder / f"step-{step}", TOKENIZER, step=step)
    job = runs.job_in(folder, records, context=64, **corpus) | {"keep_tokens": False}
    return job | {"models": {"source": model, "series": "s", "step": step}}


@pytest.mark.parametrize("has_text", [True, False])
def test_a_step_that_cannot_end_its_turn_is_a_regression(tmp_path, has_text):
    said = [chat(assistant(letters(20, number))) for number in range(20)]
    records = said if has_text else [calling(number) for number in range(20)]
    for step, end_of_turn in (1, 3.0), (2, 30.0):
        with runs.using(by_token(end_of_turn)):
            (result,) = ray_eval.run(job_for(tmp_path, records, step)).to_dicts()
    tables = ray_eval.open(tmp_path / "out")
    assert tables.results.collect()["ppl"].n_unique() == 1
    (change,) = tables.changes.filter("is_overall", against="previous").collect().to_dicts()
    assert change["is_regression"]
    assert change["ppl_ratio"] == pytest.approx(math.exp(27 * 20 / result["emitted_tokens"]))


def test_chats_that_differ_only_in_a_tool_call_share_no_sums(tmp_path):
    def run(*names):
        with runs.using(engine := by_token()):
            records = [chat(assistant(None, name)) for name in names]
            ray_eval.run(job_for(tmp_path, records, 1))
        return len(engine.seen)

    assert (run("f"), run("f", "z")) == (1, 1)
    documents = ray_eval.open(tmp_path / "out").documents.collect()
    assert sorted(documents["emitted_nll"]) == [14 + 2 * CALL] * 2 + [15 + 2 * CALL]
    assert documents["text_hash"].n_unique() == 2


def test_a_sample_estimates_the_text_and_all_that_is_emitted_to_its_precision(tmp_path):
    # Long calls that all cost alike would hide the scatter of the few, short texts.
    draw = np.random.default_rng(0)
    is_early = draw.random(1500) < 0.5
    records = [chat(assistant("aaaa" if early else "zzzz"), kind="said") for early in is_early]
    records += [calling(number, kind="tool") for number in range(1500)]
    job = job_for(tmp_path, records, 1, precision=0.03, domain_field="kind")
    with runs.using(by_token(), 20_000):
        (result,) = ray_eval.run(job).to_dicts()

    assert result["share_scored"] < 1
    text_nll = 4 * (2 - is_early).sum()
    assert result["ppl_corpus_low"] < math.exp(text_nll / 6000) < result["ppl_corpus_high"]
    assert result["ppl_corpus_high"] < 1.03 * result["ppl"]
    emitted_loss = (text_nll + 1500 * (15 + 14 + 2 * CALL)) / (1500 * (11 + 7 + CALL))
    assert result["emitted_loss_low"] < emitted_loss < result["emitted_loss_high"]
    assert result["end_of_turn_loss"] == pytest.approx(3)
    tables = ray_eval.open(job["out"])
    calls = tables.domains.filter(domain="tool").collect().row(0, named=True)
    assert (calls["ppl"], calls["tool_call_loss"]) == (None, pytest.approx(2 - 1 / CALL))
    assert calls["share_scored"] < 1
    groups = tables.sample_groups.collect()
    assert groups["nll"].sum() / 6000 == pytest.approx(math.log(result["ppl"]))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models that differ only in the head's row for the end of turn, and their folders."""
    folder = tmp_path_factory.mktemp("models")
    made = {}
    for name in "stops", "rambles":
        sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 64}
        model = tiny.model("llama", num_hidden_layers=1, tie_word_embeddings=False, **sizes)
        if name == "rambles":
            model.lm_head.weight.data[IM_END] *= -5
        model.save_pretrained(folder / name)
        TOKENIZER.save_pretrained(folder / name)
        made[name] = model, str(folder / name)
    return made


@torch.no_grad()
def plain_loop(models, records):
    """Returns a row for each token after the generation prompt, up to the end of turn."""
    rows = []
    for messages in (record["messages"] for record in records):
        start = len(
            TOKENIZER.apply_chat_template(messages[:1], add_generation_prompt=True).input_ids
        )
        turn = messages[1] | {"content": messages[1]["content"] or ""}
        ids = TOKENIZER.apply_chat_template([messages[0], turn]).input_ids[:-1]
        p, q = (
            model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
            for model, _ in models.values()
        )
        for place in range(start, len(ids)):
            token, before = ids[place], place - 1
            kld = (p[before].exp() * (p[before] - q[before])).sum().item()
            rows.append((token, -p[before, token].item(), -q[before, token].item(), kld))
    return pl.DataFrame(rows, ["token", "reference_nll", "nll", "kld"], orient="row")


def test_a_gate_judges_all_that_is_emitted_against_a_plain_loop(tmp_path, models):
    records = [chat(assistant(letters(8, n).replace(" ", "a"))) for n in range(8)] + [calling(0)]
    job = runs.job_in(tmp_path, records, context=64)
    row = runs.compared(job, *(folder for _, folder in models.values()))["row"]

    true = plain_loop(models, records)
    ratio = (pl.col("nll") - pl.col("reference_nll")).mean().exp()
    assert row["tokens"] == len(true)
    assert row["kld"] == pytest.approx(true["kld"].mean(), rel=1e-3)
    assert row["ppl_ratio"] == pytest.approx(true.select(ratio).item(), rel=1e-4)
    parts = {part["turn_part"]: part for part in row["turn_parts"]}
    assert {name: part["tokens"] for name, part in parts.items()} == {
        "content": 64,
        "tool_call": CALL,
        "end_of_turn": 9,
        "markup": 54,
    }
    ends = true.filter(token=IM_END)
    assert parts["end_of_turn"]["ppl_ratio"] == pytest.approx(ends.select(ratio).item(), rel=1e-4)

    (result,) = ray_eval.run(job | {"models": models["rambles"][1], "confidence": True}).to_dicts()
    assert result["emitted_loss"] == pytest.approx(true["nll"].mean(), rel=1e-5)
    assert row["bpb"] == pytest.approx(result["bpb"])
    levels = math.exp(true["nll"].mean()), math.exp(true["reference_nll"].mean())
    assert (row["ppl"], row["reference_ppl"]) == pytest.approx(levels, rel=1e-4)
    assert row["ppl_delta"] == pytest.approx(row["ppl"] - row["reference_ppl"])
    untempered = ray_eval.open(job["out"]).temperatures.filter(temperature=1)
    assert untempered.collect()["ppl"].item() == pytest.approx(result["ppl"])


@pytest.mark.parametrize("early_stop", [False, True])
def test_a_gate_fails_a_broken_end_of_turn_that_the_mean_hides(tmp_path, monkeypatch, early_stop):
    monkeypatch.setattr(sampling, "FIRST_ROUND", 16)
    monkeypatch.setattr(verdict, "RARE", 0.2)
    sizes = {"vocab_size": len(TOKENIZER), "max_position_embeddings": 64}
    model = tiny.model("phi", num_hidden_layers=1, tie_word_embeddings=False, **sizes)
    for name, bias in ("stops", 0), ("wavers", -0.9), ("rambles", -10):
        model.lm_head.bias.data[IM_END] = bias
        model.save_pretrained(tmp_path / name)
        TOKENIZER.save_pretrained(tmp_path / name)
    records = [chat(assistant(letters(30, number))) for number in range(100)]
    limits = {"max_ppl_ratio": 2, "max_kld": 1, "early_stop": early_stop}
    job = runs.job_in(tmp_path, records, context=64)
    job["models"] = [tmp_path / "wavers", tmp_path / "rambles"]
    wavers, rambles = ray_eval.gate(
        job | {"gate": {"reference": tmp_path / "stops"} | limits}
    ).rows(named=True)
    assert (wavers["verdict"], len(wavers["checks"])) == ("pass", 2)
    assert (rambles["verdict"], rambles["share_scored"] < 0.5) == ("fail", early_stop)
    (failed,) = (check for check in rambles["checks"] if check["verdict"] != "pass")
    assert (failed["domain"], failed["limit"]) == ("(end of turn)", 10)
    assert math.log(failed["value"]) == pytest.approx(10, abs=0.05)


def test_format_2s_gates_on_chats_are_made_again_and_those_on_text_are_not(tmp_path, models):
    corpora = [
        [chat(assistant("a"))],
        [{"prompt": [user("q")], "completion": [assistant("b")]}],
        ["c"],
    ]
    stops, rambles = (folder for _, folder in models.values())
    job = runs.job_in(tmp_path, []) | {"gate": {"reference": stops}, "models": rambles}
    job["corpora"] = [write_jsonl(tmp_path / f"{n}.jsonl", one) for n, one in enumerate(corpora)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(store, "FORMAT_VERSION", 2)
        before = ray_eval.gate(job)
    after = ray_eval.gate(job)
    for key in "comparison_id", "reference_id", "evaluation_id":
        assert (before[key] == after[key]).to_list() == [False, False, True]


def test_every_command_takes_chats_that_are_only_tool_calls(tmp_path, models):
    def printed(*words, status=0):
        done = CliRunner().invoke(app, [*words, "--out", "out"], catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done.stdout

    corpus = write_jsonl(tmp_path / "calls.jsonl", [calling(number) for number in range(10)])
    stops, rambles = (folder for _, folder in models.values())
    job = ["--model", rambles, "--corpus", str(corpus), "--context", "64", "--engine", "torch"]
    job += ["--device", "cpu", "--executor", "local"]
    with contextlib.chdir(tmp_path):
        assert "tool call" in printed("run", "--model", stops, "--confidence", "--baselines", *job)
        printed("gate", "--reference", stops, *job, "--max-kld", "1e-9", status=3)
        assert re.search("part of a turn.*KLD.*end of turn", printed("show", rambles), re.S)
        first, second = ray_eval.open("out").results.collect()["evaluation_id"]
        assert "no perplexity" in printed("show", first)
        printed("compare", first, second)
        printed("query", "SELECT * FROM leaderboard")
        printed("report")
